"""Export and import, from Python. test_embctl.py has them from the command line."""

import json
import os
import shutil
import struct
import subprocess
import sys
import threading

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import embcache
from harness.exports import exported, manifest
from harness.player import scan_all
from harness.training import counting_table, counts, everything, train, unpooled

SMALL = {"cache.size": "1MiB"}
TABLES = {
    "plain": dict(dim=1, optimizer="sgd", init="normal", init_scale=1 / 3, seed=2**64 - 1),
    "a/../b": dict(dim=17, optimizer="adagrad", dtype="bf16", initial_accumulator=0.1),
    "": dict(dim=1, optimizer="rowwise_adagrad", dtype="fp16"),
    'é😀"\\\n': dict(dim=256, optimizer="adam", state_dtype="bf16"),
    "\1" * 255: dict(dim=3, optimizer="partial_rowwise_adam", ttl_steps=4),
    "sparse": dict(dim=8, optimizer="sparse_adam", dtype="fp16", state_dtype="bf16"),
}


def take_steps(client, numbers):
    tables = [client.table(name, **spec) for name, spec in TABLES.items()]
    for number in numbers:
        random = np.random.default_rng(number)
        chosen = tables[number % 2 :]  # so that step counts differ
        batch = client.lookup([unpooled(t, random.integers(-900, 900, 300)) for t in chosen])
        gradients = [random.standard_normal(output.shape) for output in batch.outputs]
        client.step([(batch, gradients)], lr=0.05, lr_decay=0.1)


def test_the_safetensors_library_reads_every_row_and_the_declaration(client, tmp_path):
    take_steps(client, range(6))
    client.table("unused", dim=5, optimizer="adam")
    moved = client.export(tmp_path / "new" / "out", shard_bytes=50_000)
    out = tmp_path / "new" / "out"
    files = list(out.glob("*.safetensors"))
    assert moved.tables == 7 < len(files) == len(list(out.iterdir())) - 1
    assert moved.rows == sum(table.rows for table in client.tables())
    assert moved.bytes == sum(file.stat().st_size for file in files)
    assert max(file.stat().st_size for file in files) <= 50_000 + 4096
    assert moved.step_count == manifest(out)["step_count"] == 6
    for name in TABLES:
        theirs, ours = exported(out, name), scan_all(client.open_table(name))
        assert {n: (a.shape, a.tobytes()) for n, a in theirs.items()} == {
            n: (a.shape, a.tobytes()) for n, a in ours.items()
        }
    assert exported(out, "unused")["exp_avg"].shape == (0, 5)
    with safe_open(next(out.glob("plain-*")), "numpy") as file:
        metadata = file.metadata()
    assert (metadata["table"], metadata["optimizer"], metadata["step"]) == ("plain", "sgd", "3")
    assert (float(metadata["init_scale"]), int(metadata["seed"])) == (1 / 3, 2**64 - 1)


def test_moving_to_an_empty_daemon_and_training_on_gives_the_same_bits(make_daemon, tmp_path):
    stayed, moved = make_daemon(SMALL).connect(), make_daemon(SMALL).connect("other")
    take_steps(stayed, range(9))
    assert stayed.stats()["rows_read"] > 0
    assert stayed.export(tmp_path, shard_bytes=300_000) == moved.import_(tmp_path)
    assert everything(moved) == everything(stayed)
    for client in (stayed, moved):
        take_steps(client, range(9, 16))
    assert everything(moved) == everything(stayed)
    assert sorted(moved.tables(), key=repr) == sorted(stayed.tables(), key=repr)


def test_an_export_is_one_cut_while_training_goes_on(make_daemon, tmp_path):
    daemon = make_daemon({"cache.size": "4MiB", "server.request_memory": "16MiB"})
    trainer, exporter = daemon.connect(), daemon.connect()
    tables, keys = [counting_table(trainer, name) for name in "ab"], np.arange(4000)

    def step(*_):
        batch = trainer.lookup([unpooled(table, keys) for table in tables])
        trainer.step([(batch, [np.ones((len(keys), 64))] * 2)], lr=1.0)

    step()
    assert exporter.export(tmp_path, shard_bytes=100_000, progress=step).step_count == 1
    assert trainer.step_count > 20
    for name in "ab":
        assert exported(tmp_path, name)["weight"].tolist() == [[-1.0] * 64] * len(keys)


def test_since_exports_the_newer_rows_which_bring_a_copy_up_to_date(daemon, client, tmp_path):
    table = client.table("t", dim=300, optimizer="adam")
    for keys in (np.arange(3000), np.arange(0, 1500, 2)):
        train(client, table, keys)
    client.snapshot("two")
    for keys in (np.arange(1, 2500, 2), [5000]):
        train(client, table, keys)
    client.export(tmp_path / "base", snapshot="two")
    assert client.export(tmp_path / "more", since=3).rows == 1251
    assert client.export(tmp_path / "none", since=5).rows == 0
    assert exported(tmp_path / "more", "t")["stamps"].tolist() == [3] * 1250 + [4]
    assert [manifest(tmp_path / name)["whole"] for name in ("base", "more")] == [True, False]
    copy = daemon.connect("copy")
    assert [copy.import_(tmp_path / n).step_count for n in ("base", "more", "none")] == [2, 4, 4]
    assert everything(copy) == everything(client)


def test_weights_alone_start_a_table_afresh_with_any_optimizer(daemon, client, tmp_path):
    table = client.table("t", dim=4, optimizer="adam", seed=5)
    train(client, table, [1, -1])
    client.export(tmp_path / "weights", state=False)
    client.export(tmp_path / "all")
    assert set(exported(tmp_path / "weights", "t")) == {"keys", "stamps", "weight"}
    declared = daemon.connect("declared")
    declared.table("t", dim=4, optimizer="adagrad")
    for copy, name, options, optimizer in [
        (daemon.connect("empty"), "weights", {}, "adam"),
        (daemon.connect("changed"), "weights", {"optimizer": "adagrad"}, "adagrad"),
        (declared, "all", {"state": False}, "adagrad"),
    ]:
        copy.import_(tmp_path / name, **options)
        rows = copy.open_table("t").read([1, -1], stamps=True)
        assert (rows.pop("weight") == table.read([1, -1])["weight"]).all()
        assert not any(array.any() for array in rows.values())
        (info,) = copy.tables()
        assert (info.optimizer, info.step, copy.step_count) == (optimizer, 0, 0)


def test_tables_and_keys_can_be_chosen_and_exports_merged(daemon, client, tmp_path):
    other, merged = daemon.connect("other"), daemon.connect("merged")
    for source, keys in ((client, [-3, -2, 1, 2]), (other, [4, 5]), (other, [5])):
        train(source, counting_table(source, "a"), keys)
        train(source, counting_table(source, "b"), keys)
    assert client.export(tmp_path / "first", tables=[counting_table(client, "a")]).tables == 1
    assert client.export(tmp_path / "nothing", tables=[]).tables == 0
    other.export(tmp_path / "second")
    assert merged.import_(tmp_path / "first", keep=lambda keys: keys < 2).rows == 3
    assert merged.import_(tmp_path / "second", table="a", keep=lambda keys: keys == 5).rows == 1
    assert [(t.name, t.step, t.rows) for t in merged.tables()] == [("a", 2, 4)]
    assert counts(merged.open_table("a"), [-3, -2, 1, 2, 4, 5]) == [1, 1, 1, 0, 0, 2]
    with pytest.raises(embcache.NotFoundError, match='no table "b"'):
        merged.import_(tmp_path / "first", table="b")
    with pytest.raises(embcache.InvalidError, match="keep must return 4 booleans"):
        merged.import_(tmp_path / "first", keep=lambda keys: keys)


def test_a_model_without_tables_keeps_its_step_count(daemon, client, tmp_path):
    client.advance(7)
    client.export(tmp_path)
    copy = daemon.connect("copy")
    copy.import_(tmp_path)
    assert copy.step_count == 7


def test_plain_torch_weights_import_as_keys_from_0(client, tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file as save_torch

    path = tmp_path / "w.safetensors"
    every_half = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    weights = [every_half[every_half.isfinite()].reshape(-1, 64)]
    weights += [torch.randn(9000, 7).to(dtype) for dtype in (torch.float32, torch.bfloat16)]
    weights += [torch.randn(9000, 7, dtype=torch.float64), torch.zeros(0, 7)]
    for number, weight in enumerate(weights):
        save_torch({"bag.weight": weight, "bias": torch.zeros(3)}, path, {"format": "pt"})
        assert client.import_(path, table=str(number), optimizer="adam").rows == len(weight)
        table = client.open_table(str(number))
        assert len(table) == len(weight)
        assert (
            table.read(range(len(weight)))["weight"].tobytes() == weight.float().numpy().tobytes()
        )
    for zipped in (True, False):
        torch.save(weights[1], path, _use_new_zipfile_serialization=zipped)
        with pytest.raises(embcache.InvalidError, match=r"torch.save\(\).*save_file"):
            client.import_(path, table="1")


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.int32, np.uint32])
def test_another_file_may_bring_keys_and_state(client, tmp_path, dtype):
    keys = np.array([-1, 7]).astype(dtype)
    rows = {"weight": np.float32([[1, 2], [3, 4]]), "sum": np.float32([5, 6])}
    save_file({"keys": keys, **rows}, tmp_path / "f")
    table = client.table("t", dim=2, optimizer="rowwise_adagrad")
    client.import_(tmp_path / "f", table=table)
    np.testing.assert_equal(table.read(keys), rows)
    assert len(table) == 2


def raw(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def tensor(shape, offsets, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


GOOD = np.ones((3, 2), np.float32)
LATE_NAN = np.r_[np.ones((600_000, 2), np.float32), np.float32([[1, np.nan]])]
BAD_FILES = [
    (b"", "is empty"),
    (b"1,2\n3,4\n5,6\n", "not a safetensors file"),
    (b"\x93NUMPY\1\0 and so on", "NumPy file"),
    (b"\x1f\x8b\x08\0 and so on", "gzip"),
    (b"version https://example.invalid/spec/v1\n", "Git LFS"),
    (raw({"w": tensor([3, 2], [0, 24])})[:20], "cut short in its header"),
    (raw({"w": tensor([3, 2], [0, 24])}, bytes(23)), "cut short"),
    (raw({"w": tensor([3, 2], [0, 24])}, bytes(25)), "1 bytes follow"),
    (raw({"w": tensor([3, 2], [0, 20])}, bytes(20)), "offsets"),
    (raw({"w": tensor([2**63, 2], [0, 0])}), "offsets"),
    (raw({"w": tensor([1, 2], [0, 8]), "v": tensor([1, 2], [4, 12])}, bytes(12)), "offsets"),
    (raw({"w": tensor([-1, 2], [0, 8])}, bytes(8)), "whole number"),
    (raw(b'{"w": {"x": ' + b"[" * 9999), "nesting"),
    (raw(b'{"\\ud800": {}}'), "half a pair"),
    (raw(b'{"w": {},}'), "expected a string at byte 9"),
    (raw({"__metadata__": {"embcache_format": "3"}}), "export format 3"),
    ({"weight": LATE_NAN}, r"weight\[600000, 1\] is nan"),
    ({"weight": np.full((1, 2), 1e300)}, "is inf"),
    ({"weight": np.ones((3, 5), np.float32)}, 'dim 5, but table "t" has dim 2'),
    ({"weight": np.ones((1, 4097), np.float32)}, "dim from 1 to 4096"),
    ({"weight": np.ones((3, 2, 1), np.float32)}, r"\[rows, dim\]"),
    ({"weight": np.ones((3, 2), np.int8)}, "not I8"),
    ({"bias": np.ones(3, np.float32)}, "no tensor of shape"),
    ({"a": GOOD, "b": GOOD}, 'name the tensor to import: it has "a", "b"'),
    ({"weight": GOOD, "ids": np.arange(3)}, '"ids" may hold the keys'),
    ({"weight": GOOD, "keys": np.arange(2)}, '"keys" must have 3 rows'),
    ({"weight": GOOD, "keys": np.ones(3)}, '"keys" must be of I64'),
    ({"weight": GOOD, "sum": -GOOD}, "cannot be negative"),
]


def test_a_bad_file_is_named_with_its_fault_and_changes_nothing(client, tmp_path):
    train(client, client.table("t", dim=2, optimizer="adagrad"), [0, 1])
    before, path = everything(client), tmp_path / "bad"
    for content, message in BAD_FILES:
        path.write_bytes(content) if isinstance(content, bytes) else save_file(content, path)
        with pytest.raises(embcache.Error, match=f"^{path}: .*{message}"):
            client.import_(path, table="t")
    save_file({"a": GOOD, "b": 2 * GOOD}, path)
    os.mkfifo(tmp_path / "pipe")
    for where, options, message in [
        (path, {"tensor": "a"}, "name the table"),
        (path, {"tensor": "a", "table": "new"}, "declare it first"),
        (path, {"tensor": "c", "table": "t"}, 'no tensor "c", but "a", "b"'),
        (tmp_path / "absent", {}, "No such file"),
        (tmp_path / "pipe", {}, "regular file"),
        (tmp_path, {}, "has no manifest.json"),
    ]:
        with pytest.raises(embcache.Error, match=message):
            client.import_(where, **options)
    assert everything(client) == before
    client.import_(path, table="t", tensor="b")
    assert client.open_table("t").read([2])["weight"].tolist() == [[2, 2]]


def replace(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def test_a_damaged_export_changes_nothing_wherever_the_damage_is(daemon, client, tmp_path):
    table = client.table("t", dim=2, optimizer="adam")
    train(client, counting_table(client, "a"), [1])
    train(client, table, range(6))
    client.export(tmp_path / "good", shard_bytes=120)
    table.write([5], weight=[[9, 9]])
    client.export(tmp_path / "later", shard_bytes=120)
    work, copy = tmp_path / "work", daemon.connect("copy")
    listing = work / "manifest.json"
    last = (
        work / [s["file"] for s in manifest(tmp_path / "good")["shards"] if s["table"] == "t"][-1]
    )

    def refused(message):
        with pytest.raises(embcache.Error, match=message):
            copy.import_(work)
        assert everything(copy) == {"step count": 0}
        shutil.copytree(tmp_path / "good", work, dirs_exist_ok=True)

    shutil.copytree(tmp_path / "good", work)
    sound = last.read_bytes()
    for at in [*range(len(sound[:4096].rstrip())), *range(4095, len(sound))]:
        last.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        with pytest.raises(embcache.Error, match=last.name):
            copy.import_(work)
    refused(last.name)
    last.unlink()
    refused(f"{last.name}: .*No such file")
    shutil.copy(tmp_path / "later" / last.name, last)
    refused("not the shard that manifest.json describes")
    replace(listing, b'"t-0', b'"../good/t-0')
    refused("a file in the same folder")
    replace(listing, b'"embcache_format": 1', b'"embcache_format": 2')
    refused("export format 2")
    replace(listing, b'"step_count": 2', b'"step_count": 3')
    refused("not the shard")
    listing.write_text(json.dumps({**manifest(work), "shards": manifest(work)["shards"][:2]}))
    refused("lists 2 shards")
    listing.write_text(listing.read_text(), encoding="utf-16")
    refused("UTF-16")
    copy.table("t", dim=2, optimizer="adam", seed=1)
    with pytest.raises(embcache.ConflictError, match="has seed 1"):
        copy.import_(work)
    assert [(t.name, t.rows) for t in copy.tables()] == [("t", 0)]


def test_an_export_still_imports_after_other_programs_saved_it_again(daemon, client, tmp_path):
    take_steps(client, range(2))
    client.export(tmp_path)
    for path in tmp_path.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
        save_file({name: a.copy() for name, a in load_file(path).items()}, path, metadata)
    text = json.dumps({"note": [-1.5e3, {}], **manifest(tmp_path)}, indent="\t", sort_keys=True)
    (tmp_path / "manifest.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    copy = daemon.connect("copy")
    copy.import_(tmp_path)
    assert everything(copy) == everything(client)


def test_a_failed_export_leaves_nothing_and_overwrites_nothing(daemon, client, tmp_path):
    train(client, counting_table(client), range(100))
    (tmp_path / "mine").write_text("mine")
    out = tmp_path / "out"
    for folder, options, error in [
        (tmp_path, {}, embcache.ConflictError),
        (tmp_path / "mine", {}, embcache.ConflictError),
        (out, {"snapshot": "absent"}, embcache.NotFoundError),
        (out, {"tables": ["counts", "absent"]}, embcache.NotFoundError),
        (out, {"since": -1}, embcache.InvalidError),
        (out, {"shard_bytes": 999, "progress": lambda p: 1 / (p.rows < 50)}, ZeroDivisionError),
    ]:
        with pytest.raises(error):
            client.export(folder, **options)
        assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert not client.alive


def test_an_export_fails_when_its_daemon_dies(daemon, client, tmp_path):
    counting_table(client, dim=1024).write(range(5000), np.ones((5000, 1024)))
    once = threading.Lock()
    with pytest.raises(embcache.DisconnectedError):
        client.export(tmp_path, progress=lambda _: once.acquire(False) and daemon.kill())
    assert not list(tmp_path.iterdir())


def test_memory_does_not_grow_with_the_rows_and_progress_reaches_them_all(daemon, client, tmp_path):
    counting_table(client, dim=1024).write(range(20_000), np.ones((20_000, 1024), np.float32))
    program = """if True:
        import re, sys, embcache
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        seen, before = {}, peak()
        note = lambda now: seen.update({now.phase: now.rows == now.total_rows == 20_000})
        embcache.connect(sys.argv[1]).export(sys.argv[2], progress=note)
        embcache.connect(sys.argv[1], "copy").import_(sys.argv[2], progress=note)
        assert seen == {"exporting": True, "checking": True, "importing": True}, seen
        print(peak() - before)
    """
    grown_kib = int(
        subprocess.check_output([sys.executable, "-c", program, daemon.socket, tmp_path])
    )
    assert grown_kib < 40_000  # of 80,000
    assert len(daemon.connect("copy").open_table("counts")) == 20_000

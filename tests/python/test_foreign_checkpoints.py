"""Importing what other programs saved: Hugging Face folders, split tables, and fp8."""

import json
import resource
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import embcache
from harness.player import scan_all
from harness.training import everything

INDEX = "model.safetensors.index.json"
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def save(path, tensors):
    save_file({name: tensor.clone().contiguous() for name, tensor in tensors.items()}, path)
    return path


def save_sharded(folder, tensors, files=3):
    """Deals the tensors out over the files, so that none lies beside its scales."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"model-{n + 1:05}-of-{files:05}.safetensors" for n in range(files)]
    places = {name: names[n % files] for n, name in enumerate(tensors)}
    for file in names:
        save(folder / file, {name: tensors[name] for name in tensors if places[name] == file})
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": places}))
    return folder


@pytest.fixture
def load(client):
    """Imports into a new table, and gives its rows and the report."""

    def run(path, tensor=None, optimizer="sgd", **options):
        name = str(len(client.tables()))
        moved = client.import_(path, table=name, tensor=tensor, optimizer=optimizer, **options)
        rows = scan_all(client.open_table(name))
        assert moved.rows == len(rows["keys"])
        return rows, moved

    return run


@pytest.fixture
def refuse(client):
    def run(path, message, tensor=None, optimizer="adagrad"):
        before = everything(client)
        with pytest.raises(embcache.Error, match=message):
            client.import_(path, table="refused", tensor=tensor, optimizer=optimizer)
        assert everything(client) == before

    return run


def assert_rows(rows, weight, keys=None):
    np.testing.assert_array_equal(rows["keys"], np.arange(len(weight)) if keys is None else keys)
    np.testing.assert_array_equal(rows["weight"], weight.float().numpy())


def fp8(rows, dim, dtype=E4M3):
    return (torch.randn(rows, dim) * 50).to(dtype)


# Folders


@pytest.mark.parametrize("most_bytes", [20_000, 10**9])
def test_what_transformers_saves_imports_by_its_folder_or_its_index(
    load, refuse, tmp_path, most_bytes
):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=500, **sizes)).bfloat16()
    model.save_pretrained(tmp_path, max_shard_size=most_bytes)
    name = "model.embed_tokens.weight"
    for path in (tmp_path, f"{tmp_path}/", tmp_path / (INDEX if most_bytes < 10**9 else ".")):
        rows, moved = load(path, name)
        assert_rows(rows, model.state_dict()[name])
        assert (moved.used, set(moved.left_out)) == ((name,), set(model.state_dict()) - {name})
    refuse(tmp_path, f'name the tensor to import: it has "{name}", .* and 12 more')
    refuse(tmp_path / "config.json", "no weight_map; name its folder")


def test_the_hubs_cache_imports_through_its_links_with_only_the_files_needed(
    load, refuse, tmp_path
):
    weight, model = torch.randn(5, 4), tmp_path / "models--someone--model"
    made = save_sharded(tmp_path / "made", {"a.weight": weight, "b.weight": 2 * weight}, 2)
    revision = model / "snapshots" / "0123abc"
    for folder in (revision, model / "blobs", model / "refs"):
        folder.mkdir(parents=True)
    (model / "refs" / "main").write_text(revision.name)
    for number, file in enumerate(sorted(made.iterdir())):
        (revision / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(model / "blobs" / str(number))
    (model / "blobs" / "1").unlink()
    (revision / "manifest.json").write_text("{}")
    for path in (model, revision, revision / INDEX):
        assert_rows(load(path, "a.weight")[0], weight)
        refuse(path, "model-00002-of-00002.safetensors: cannot open it", "*.weight")


def test_a_folder_without_an_index_must_have_all_its_files(load, refuse, tmp_path):
    parts = {f"t.{n}": torch.randn(2, 4) for n in range(3)}
    (save_sharded(tmp_path, parts) / INDEX).unlink()
    (tmp_path / "._model-00001-of-00003.safetensors").write_text("from macOS")
    assert_rows(load(tmp_path, "t.*")[0], torch.cat(list(parts.values())))
    copy = shutil.copy(tmp_path / "model-00001-of-00003.safetensors", tmp_path / "x.safetensors")
    refuse(tmp_path, 'tensor "t.0" is both in', "t.*")
    copy.unlink()
    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    refuse(tmp_path, "only 2 of the 3 files", "t.*")


def test_a_folder_that_is_no_checkpoint_says_what_it_is(client, refuse, tmp_path):
    torch.save({"weight": torch.ones(2, 2)}, tmp_path / "pytorch_model.bin")
    refuse(tmp_path, r"pytorch_model.bin: .*torch.save\(\)")
    (tmp_path / "model.safetensors").write_text("version https://example.invalid/spec/v1\n")
    refuse(tmp_path, "model.safetensors: .*git lfs pull")
    client.table("model", dim=2, optimizer="sgd").write([1], weight=[[1, 2]])
    client.export(tmp_path / "export")
    (tmp_path / "export" / "manifest.json").unlink()
    refuse(tmp_path / "export", "an export that never finished")
    (tmp_path / "export" / "model-00000.safetensors").write_bytes(bytes(5000))
    refuse(tmp_path / "export", "an export that never finished")


def test_an_index_is_read_however_it_was_saved_and_never_believed(load, refuse, tmp_path):
    parts = {f"é.{n}": torch.randn(2, 4) for n in range(4)}
    index = save_sharded(tmp_path, parts, 2) / INDEX
    places = json.loads(index.read_text())["weight_map"]
    text = json.dumps({"weight_map": places, "more": [np.nan, -np.inf]}, indent="\t")
    index.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_rows(load(tmp_path, "é.*")[0], torch.cat(list(parts.values())))
    index.write_text(text, encoding="utf-16")
    refuse(tmp_path, "index.json: .*UTF-16")
    index.write_text(text[:50])
    refuse(tmp_path, "index.json: expected")
    for changed, message in [
        (places | {"é.0": places["é.1"]}, 'no tensor "é.0", though model.safetensors.index.json'),
        (places | {"é.0": "../x.safetensors"}, "no file in its folder"),
        (places | {"é.0": str(tmp_path / places["é.0"])}, "no file in its folder"),
        ({n: f for n, f in places.items() if n != "é.2"}, '"é.2" is not in the index'),
    ]:
        index.write_text(json.dumps({"weight_map": changed}))
        refuse(tmp_path, message, "é.*")


# Split tables


def test_a_star_takes_all_that_match_in_natural_order(load, tmp_path):
    numbers = ["0", "1", "02", "3", "9", "10", "011", "100"]
    sizes = [3, 0, 1, 9000, 0, 0, 5000, 2]
    parts = {f"ngram.shard_{n}.weight": torch.randn(size, 96) for n, size in zip(numbers, sizes)}
    parts["ngram.shard_9.weight"] = torch.randn(4, 96).half()
    sums = {name.replace("weight", "sum"): torch.rand(len(part)) for name, part in parts.items()}
    save_sharded(tmp_path, {"ngram.shard_1.weights": torch.ones(1, 96), **sums, **parts})
    rows, moved = load(tmp_path, "ngram.shard_*.weight", "rowwise_adagrad")
    assert_rows(rows, torch.cat(list(parts.values())))
    np.testing.assert_array_equal(rows["sum"], torch.cat(list(sums.values())))
    assert [name for name in moved.used if name in parts] == list(parts)
    assert (set(moved.used), moved.left_out) == ({*parts, *sums}, ("ngram.shard_1.weights",))


def test_a_table_may_lie_in_more_files_than_can_be_open(load, tmp_path):
    parts = {f"t.{n}": torch.full((1, 2), float(n)) for n in range(300)}
    save_sharded(tmp_path, parts, len(parts))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        assert_rows(load(tmp_path, "t.*")[0], torch.cat(list(parts.values())))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_split_table_is_refused_unless_all_its_parts_come_together(load, refuse, tmp_path):
    star, weight = "ngram.shard_*.weight", torch.randn(12, 4)
    parts = {f"ngram.shard_{n}.weight": part for n, part in enumerate(weight.split(4))}
    series = sorted(save_sharded(tmp_path / "series", parts).glob("*.safetensors"))
    refuse(series[1], "one file of several", star)
    refuse(series, "one file of several", star)
    refuse(series, "would overwrite the rows of an earlier path")
    (alone,) = save_sharded(tmp_path / "alone", parts, 1).glob("*.safetensors")
    assert_rows(load(alone, star)[0], weight)
    (loose := tmp_path / "loose").mkdir()
    files = [save(loose / f"{name}.safetensors", {name: parts[name]}) for name in parts]
    refuse(files, "would overwrite the rows of an earlier path", star)
    assert_rows(load(loose, star)[0], weight)
    files[1].unlink()
    refuse(loose, 'missing between "ngram.shard_0.weight" and "ngram.shard_2.weight"', star)


def test_files_with_keys_come_together_and_all_are_reported(load, tmp_path):
    weight, keys = torch.randn(6, 4), torch.arange(6) * 10
    files = [
        save(tmp_path / name, {f"{name}.weight": rows, f"{name}.keys": own, name: torch.ones(1)})
        for name, rows, own in zip("ab", weight.split(3), keys.split(3), strict=True)
    ]
    rows, moved = load(files)
    assert_rows(rows, weight, keys)
    assert list(moved.used) == ["a.keys", "a.weight", "b.keys", "b.weight"]
    assert list(moved.left_out) == ["a", "b"]


def test_parts_that_do_not_go_together_are_refused(refuse, tmp_path):
    good = torch.ones(3, 4)
    for more, message in [
        ({"t.1.weight": torch.ones(3, 5)}, '"t.1.weight" has dim 5, but "t.0.weight" has dim 4'),
        ({"t.1.weight": torch.ones(4)}, r'"t.1.weight" must have the shape \[rows, dim\]'),
        ({"t.1.weight": good / 0}, r'00002.safetensors: in tensor "t.1.weight", weight\[0, 0\]'),
        ({"t.1.weight": good, "t.1.sum": good}, '"sum" beside it, but "t.0.weight" has none'),
    ]:
        refuse(save_sharded(tmp_path, {"t.0.weight": good, **more}, 2), message, "t.*.weight")
    refuse(tmp_path, r'no tensor "u\.\*", but "t.0.weight", "t.1.weight"$', "u.*")


# fp8


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_fp8_value_is_read_as_torch_reads_it(load, refuse, tmp_path, dtype):
    values = torch.arange(256).byte().view(dtype)
    finite = values.float().isfinite()
    weight = values[finite].view(-1, 2)
    rows, _ = load(save(tmp_path / "f", {"weight": weight}))
    assert rows["weight"].tobytes() == weight.float().numpy().tobytes()
    for value in values[~finite]:
        refuse(save(tmp_path / "f", {"weight": value.view(1, 1)}), "must be finite")


@pytest.mark.parametrize(
    ("names", "shape", "grid", "block", "dtype"),
    [
        (("e.weight", "e.weight_scale"), (5, 8), (), (5, 8), torch.float32),
        (("e.weight", "e.weight_scale"), (5, 8), (1,), (5, 8), torch.bfloat16),
        (("e.weight", "e.scale_weight"), (5, 8), (1, 1), (5, 8), torch.float16),
        (("e.weight", "e.weight_scale"), (20_000, 64), (20_000, 1), (1, 64), torch.float32),
        (("weight", "weight_scale"), (8, 8), (8,), (1, 8), torch.float32),
        (("weight", "scale"), (5, 8), (1, 8), (5, 1), torch.float32),
        (("table", "scales"), (5, 24), (5, 2), (1, 12), torch.float64),
        (("e.table", "e.table_scale"), (5, 80), (5, 3), (1, 32), torch.float32),
        (("e.weight", "e.scale"), (5000, 256), (5000, 8), (1, 32), torch.float8_e8m0fnu),
        (("e.weight", "e.weight_scale"), (5, 64), (5, 2), (1, 32), torch.uint8),
        (("e.weight", "e.weight_scale_inv"), (301, 256), (3, 2), (128, 128), torch.float32),
        (("e.weight", "e.weight_scale_inv"), (1000, 160), (8, 2), (128, 128), torch.float32),
    ],
)
def test_fp8_is_scaled_by_tensor_row_or_block(load, tmp_path, names, shape, grid, block, dtype):
    weight = fp8(*shape, E5M2 if len(grid) == 1 else E4M3)
    if dtype.itemsize == 1:
        stored = torch.randint(0, 200, grid, dtype=torch.uint8).view(dtype)
        scales = stored.view(torch.float8_e8m0fnu).float()
    else:
        stored = (torch.rand(grid) + 0.1).to(dtype)
        scales = stored.float()
    scales = scales.reshape(grid[0] if grid else 1, -1)
    scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    path = save(
        tmp_path / "f", {names[0]: weight, names[1]: stored, "e.input_scale": torch.ones(1)}
    )
    for tensor in (None, names[0]):
        rows, moved = load(path, tensor)
        assert_rows(rows, weight.float() * scales[: shape[0], : shape[1]])
        assert (set(moved.used), moved.left_out) == (set(names), ("e.input_scale",))


@pytest.mark.parametrize("kind", ["own", "one for all", "a row of one grid"])
def test_shards_have_their_own_scales_or_share_their_modules(load, tmp_path, kind):
    weight, scales = fp8(33, 8), torch.rand(33, 1)
    tensors = {f"ngram.shard_{n}.weight": part for n, part in enumerate(weight.split(3))}
    if kind == "own":
        tensors |= {f"ngram.shard_{n}.weight_scale": s for n, s in enumerate(scales.split(3))}
    else:
        tensors["ngram.weight_scale"] = scales = scales[0] if kind == "one for all" else scales
    for pattern in ("ngram.shard_*.weight", "ngram.*"):
        rows, moved = load(save_sharded(tmp_path, tensors), pattern)
        assert_rows(rows, weight.float() * scales)
        assert not moved.left_out


def test_shared_scales_are_never_stretched_over_other_rows(load, refuse, tmp_path):
    star, last = "ngram.shard_*.weight", "ngram.shard_1.weight"
    tensors = {"ngram.shard_0.weight": fp8(4, 4), last: fp8(4, 4)}
    tensors["ngram.weight_scale"] = torch.tensor([[2.0], [3.0]])
    file, folder = save(tmp_path / "one", tensors), save_sharded(tmp_path / "hub", tensors, 2)
    assert_rows(
        load(file, star)[0],
        torch.cat([tensors[f"ngram.shard_{n}.weight"].float() * (2 + n) for n in range(2)]),
    )
    refuse(file, "shares the scales", last)
    refuse(folder, "shares the scales", last)
    refuse(min(folder.glob("*.safetensors")), "shares the scales", "ngram.shard_0.weight")
    refuse(save(file, tensors | {last: fp8(2, 4)}), "may be for a shard, or for a block of 3", star)


def test_a_block_that_the_shapes_leave_open_comes_from_the_config(load, refuse, tmp_path):
    weight, scales = fp8(4, 160), torch.rand(4, 2)
    save(tmp_path / "model.safetensors", {"e.weight": weight, "e.weight_scale": scales})
    refuse(tmp_path, 'for 1 by 80 values or for 1 by 128: state which as "weight_block_size"')
    for size, stated in [
        (128, {"weight_block_size": [1, 128]}),
        (80, {"config_groups": {"group_0": {"weights": {"block_structure": [1, 80]}}}}),
    ]:
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": stated}))
        assert_rows(load(tmp_path)[0], weight.float() * scales.repeat_interleave(size, 1)[:, :160])


def test_scales_never_become_the_table_and_are_never_dropped(refuse, tmp_path):
    weight, scales = fp8(6, 8), torch.rand(6, 1)
    for tensors, message in [
        ({"e": weight, "s": scales}, 'name the tensor to import: it has "e", "s"'),
        ({"e.weight": weight, "row_scales": scales}, '"row_scales" may hold the scales of'),
        ({"weight": weight, "s": scales}, '"s" may hold the scales of "weight"'),
        ({"e.weight": weight.view(torch.int8), "e.weight_scale": scales}, "not I8"),
        ({"e": weight.view(torch.int32), "biases": scales}, "not I32"),
        ({"e.weight_scale": scales}, "other than scales"),
        ({"weight": weight, "scale": scales, "scales": scales}, 'both "scale" and "scales"'),
        ({"weight": weight, "scale": scales[:5]}, '5 by 1 scales in "scale" do not fit 6 rows'),
        ({"weight": weight, "scale": scales[:3, 0]}, "do not fit"),
        ({"weight": weight, "scale": torch.ones(6, 9)}, "do not fit"),
        ({"weight": weight, "scale": torch.ones(0, 0)}, "do not fit"),
        ({"weight": weight, "scale": scales.int()}, "must be floats"),
        ({"weight": weight, "scale": scales / 0}, "must be finite"),
    ]:
        refuse(save(tmp_path / "f", tensors), message)
    save_sharded(tmp_path, {"e.weight": weight, "e.weight_scale": scales}, 2)
    refuse(tmp_path / "model-00001-of-00002.safetensors", "no scales .* name the whole folder")


# Keys and state


def test_a_matrix_takes_its_own_keys_and_no_others(load, refuse, tmp_path):
    weight, own, other = torch.randn(3, 2), torch.tensor([5, 7, 9]), torch.tensor([1, 3, 8])
    longer = torch.ones(4, 2)
    for name, beside, keys in [
        ("users.weight", {"users.keys": own, "keys": other, "items.keys": other}, own),
        ("users.weight", {"keys": other}, None),
        ("users.weight", {"keys": other[:2], "weight": weight[:2]}, None),
        ("a.users.weight", {"users.keys": other, "a.keys": other}, None),
        ("users_weight", {"users_keys": own, "items_keys": other}, own),
        ("users", {"users.keys": own, "items": weight, "keys": other}, own),
        ("users", {"keys": own, "items": longer}, own),
        ("users", {"keys": torch.arange(1, 5), "items": longer}, None),
        ("users", {"keys": other, "weight": weight}, None),
    ]:
        assert_rows(load(save(tmp_path / "f", {name: weight, **beside}), name)[0], weight, keys)
    for keys in ("users.keys", "keys"):
        assert_rows(load(save(tmp_path / "f", {"users.weight": weight, keys: own}))[0], weight, own)
    save(tmp_path / "f", {"users": weight, "items": weight, "keys": own})
    refuse(tmp_path / "f", 'may hold the keys of "users" or of "items"', "users")


@pytest.mark.parametrize("key", [0, -1, 123])
def test_a_repeated_key_is_refused_however_far_apart(load, refuse, tmp_path, key):
    keys, weight = torch.randperm(300_000) - 1, torch.zeros(300_001, 1)
    if not key:
        assert load(save(tmp_path / "f", {"keys": keys, "weight": weight[1:]}))[1].rows == len(keys)
    keys = torch.cat([keys, torch.tensor([key])])
    save(tmp_path / "f", {"users.keys": keys, "users.weight": weight})
    refuse(tmp_path / "f", rf"key {key} is repeated, at users.keys\[300000\]", "users.weight")
    save(tmp_path / "f", {"keys": torch.tensor([key, key]), "weight": weight[:2]})
    refuse(tmp_path / "f", "is repeated")


def test_state_beside_a_named_matrix_is_taken_and_reported(load, tmp_path):
    names = ["users.exp_avg", "users.exp_avg_sq", "users.sum", "users.weight"]
    tensors = {name: torch.rand(3, 2) for name in names}
    path = save(tmp_path / "f", tensors)
    for tensor in (None, "users.weight"):
        for optimizer, used in (("adagrad", names[2:]), ("adam", [*names[:2], names[3]])):
            rows, moved = load(path, tensor, optimizer)
            assert (moved.used, set(moved.left_out)) == (tuple(used), set(names) - set(used))
            for name in used:
                np.testing.assert_array_equal(rows[name.removeprefix("users.")], tensors[name])
    rows, moved = load(path, None, "adagrad", state=False)
    assert moved.used == ("users.weight",) and not rows["sum"].any()

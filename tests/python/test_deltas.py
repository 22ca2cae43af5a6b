"""Deltas: what they hold, when one is refused, and the rules for importing them."""

import functools
import json
import shutil
import subprocess

import numpy as np
import pytest

import embcache
from embcache._native import library, named_options
from harness import builds
from harness.exports import absent_keys, exported, manifest
from harness.player import scan_all
from harness.training import counting_table, counts, everything, push_out, train

SMALL = {"cache.size": "1MiB"}


class Chain:
    """Exports of one model, each after the one before."""

    def __init__(self, client, folder, **options):
        self.client, self.folder, self.options, self.links = client, folder, options, []

    def add(self, **options):
        after = {"after": self.links[-1]} if self.links else {}
        link = self.folder / f"link-{len(self.links)}"
        self.client.export(link, **after | self.options | options)
        self.links.append(link)
        return link


@pytest.fixture
def chain(client, tmp_path):
    return Chain(client, tmp_path)


def keys_of(client, name):
    return sorted(scan_all(client.open_table(name)).get("keys", np.arange(0)).tolist())


def shard_of(keys, shards):
    """As embcache.torch has it, without the wait for torch."""
    owners = np.empty(len(keys), np.int64)
    library().shard_of(keys.ctypes.data, len(keys), shards, owners.ctypes.data)
    return owners


def refused(copy, path, message, error=embcache.ConflictError, **options):
    before = everything(copy)
    with pytest.raises(error, match=message):
        copy.import_(path, **options)
    assert everything(copy) == before


# ---- What a delta holds ----


def test_a_delta_has_just_what_changed_whatever_the_stamps(make_daemon, tmp_path):
    daemon = make_daemon(SMALL)
    client, chain = (c := daemon.connect()), Chain(c, tmp_path)
    table, idle = counting_table(client, "t"), counting_table(client, "idle")
    for keys in np.arange(9000).reshape(9, -1):
        train(client, table, keys)
    train(client, idle, [1])
    chain.add()
    train(client, table, [3, 8999, 20000])
    table.write([5], np.ones((1, 64)), stamps=[0])
    donor = daemon.connect("donor")
    train(donor, counting_table(donor, "t"), [7, -7])
    donor.export(tmp_path / "donor")
    client.import_(tmp_path / "donor")
    table.delete([4, 20000, 30000])
    push_out(client)
    client.open_table("filler").drop()
    delta = chain.add()
    assert exported(delta, "t")["keys"].tolist() == [3, 5, 7, 8999, -7]
    assert absent_keys(delta, "t") == {4: 0, 20000: 0}
    assert len(exported(delta, "idle")["keys"]) == 0
    assert manifest(delta)["parent"] == manifest(chain.links[0])["position"]
    assert (manifest(delta)["embcache_format"], manifest(chain.links[0])["embcache_format"]) == (
        2,
        1,
    )
    assert client.export(tmp_path / "nothing", after=delta).rows == 0
    copy = daemon.connect("copy")
    for link in chain.links:
        copy.import_(link)
    assert everything(copy) == everything(client)


def test_tables_come_go_and_come_back_otherwise(daemon, client, chain):
    for name in ("gone", "again", "altered"):
        train(client, counting_table(client, name), [1, 2])
    copy = daemon.connect("copy")
    own = counting_table(copy, "own")
    train(copy, own, [9])
    copy.import_(chain.add())
    for name in ("gone", "again"):
        client.open_table(name).drop()
    train(client, client.table("again", dim=3, optimizer="adam"), [2, 3])
    train(client, counting_table(client, "new"), [4])
    client.open_table("altered").alter(ttl_steps=1)
    train(client, client.open_table("altered"), [7])
    copy.import_(chain.add())
    assert sorted(manifest(chain.links[1])["dropped"]) == ["again", "gone"]
    assert counts(own, [9]) == [1]
    own.drop()
    assert everything(copy) == everything(client)
    assert counting_table(copy, "altered").describe().ttl_steps == 1


def test_a_row_written_with_an_old_stamp_expires_in_the_copy_too(daemon, client, chain):
    table, copy = counting_table(client, "t", ttl_steps=5), daemon.connect("copy")
    for _ in range(4):
        train(client, table, [1, 2])
    copy.import_(chain.add())
    table.write([1], np.ones((1, 64)), stamps=[1])
    for _ in range(2):
        train(client, table, [3])
    copy.import_(chain.add())
    assert keys_of(copy, "t") == keys_of(client, "t") == [2, 3]


def test_a_count_does_not_outlive_its_key_being_admitted_and_expiring(daemon, client, chain):
    table, copy = counting_table(client, "t", admit_after=2, max_rows=2), daemon.connect("copy")
    train(client, table, [1])
    copy.import_(chain.add())
    train(client, table, [1])
    for key in (2, 3):
        table.write([key], np.ones((1, 64)))
        train(client, table, [key])
    copy.import_(chain.add())
    assert keys_of(copy, "t") == [2, 3]
    assert copy.tables() == client.tables() and copy.tables()[0].waiting == 0


def test_the_parents_manifest_is_enough(client, chain, tmp_path):
    table = counting_table(client)
    train(client, table, [1, 2])
    kept = shutil.copy(chain.add() / "manifest.json", tmp_path / "kept.json")
    for shard in chain.links[0].glob("*.safetensors"):
        shard.unlink()
    train(client, table, [2])
    assert client.export(tmp_path / "a", after=chain.links[0]).rows == 1
    assert client.export(tmp_path / "b", after=kept).rows == 1


def test_a_snapshot_is_a_parent_and_so_is_the_one_that_a_fork_came_from(daemon, client, tmp_path):
    table = counting_table(client, "t")
    train(client, table, [1, 2, 3])
    client.snapshot("base")
    client.export(tmp_path / "base", snapshot="base")
    for name in ("tuned", "twin"):
        client.fork(name, snapshot="base")
    train(client, table, [3])
    client.snapshot("later")
    assert client.export(tmp_path / "a", snapshot="later", after_snapshot="base").rows == 1
    reader = daemon.connect(snapshot="later")
    assert reader.export(tmp_path / "read", after_snapshot="base").rows == 1
    assert manifest(tmp_path / "read")["position"] == manifest(tmp_path / "a")["position"]
    with pytest.raises(embcache.ConflictError, match="export all"):
        client.export(tmp_path / "b", snapshot="base", after_snapshot="later")
    client.delete_snapshot("base")
    tuned = daemon.connect("tuned")
    train(tuned, tuned.open_table("t"), [2, 4])
    tuned.open_table("t").delete([1])
    tuned = daemon.restart().connect("tuned")
    assert tuned.export(tmp_path / "tuning", after_snapshot="base").rows == 2
    with pytest.raises(embcache.ConflictError, match="another history"):
        tuned.export(tmp_path / "c", after=tmp_path / "a")
    copy, twin = daemon.connect("copy"), daemon.connect("twin")
    copy.import_(tmp_path / "base")
    for model in (copy, twin):
        model.import_(tmp_path / "tuning")
        assert everything(model) == everything(tuned)
        refused(model, tmp_path / "a", "does not continue")
    refused(daemon.connect(), tmp_path / "tuning", "imported nothing of its history")


def test_a_backup_trains_on_as_its_original_with_counts_and_a_bound(daemon, client, tmp_path):
    def go_on(model, steps):
        table = counting_table(model, "t", dim=2, admit_after=2, max_rows=500)
        for step in steps:
            train(model, table, np.unique(np.random.default_rng(step).integers(0, 3000, 150)))
        return table

    go_on(client, range(30)).alter(max_rows=400)
    go_on(client, range(30, 35))
    client.export(tmp_path)
    copy = daemon.connect("copy")
    copy.import_(tmp_path, replace=True)
    tables = [go_on(model, range(35, 60)).describe() for model in (client, copy)]
    assert tables[0] == tables[1] and tables[0].waiting > 0
    assert everything(copy) == everything(client)


# ---- Parents that cannot serve ----


def test_a_parent_that_a_restore_or_a_crash_took_back_is_refused(daemon, client, tmp_path):
    def export(name, after=None):
        return daemon.connect().export(tmp_path / name, after=after and tmp_path / after)

    def step(key):
        train(model := daemon.connect(), counting_table(model), [key])

    step(1)
    client.snapshot("s")
    export("committed")
    step(2)
    export("lost")
    daemon.kill()
    daemon.start()
    for key in (3, 4):
        step(key)
        assert export(f"after {key}", "committed").rows == key - 2
        with pytest.raises(embcache.ConflictError, match="another history.*export all"):
            export("refused", "lost")
    daemon.restart()
    assert export("after a stop", "after 4").rows == 0
    daemon.connect().restore("s")
    step(5)
    with pytest.raises(embcache.ConflictError, match="another history.*export all"):
        export("refused", "after 3")
    assert export("after a restore", "committed").rows == 1
    assert not (tmp_path / "refused").exists()


def test_compact_forgets_deletions_and_nothing_else(client, chain, tmp_path):
    table = counting_table(client, "t")
    train(client, table, np.arange(100))
    chain.add()
    train(client, table, [5])
    client.compact()
    assert exported(chain.add(), "t")["keys"].tolist() == [5]
    table.delete([6])
    chain.add()
    client.compact()
    with pytest.raises(embcache.ConflictError, match="older than the deletions.*export all"):
        client.export(tmp_path / "refused", after=chain.links[1])
    assert absent_keys(chain.add(), "t") == {}


def test_or_all_makes_a_full_export_only_if_the_parent_cannot_serve(client, chain, monkeypatch):
    """Python has no argument for this flag of the C library's."""
    monkeypatch.setattr("embcache._files.named_options", functools.partial(named_options, or_all=1))
    train(client, table := counting_table(client), [1, 2])
    chain.add()
    assert manifest(chain.add())["parent"]
    table.delete([1])
    client.compact()
    link = chain.add()
    assert manifest(link)["whole"] and exported(link, "counts")["keys"].tolist() == [2]


def test_a_delta_has_one_parent(client, chain, tmp_path):
    client.snapshot("s")
    parent = chain.add()
    for options, error in [
        ({"after": parent, "after_snapshot": "s"}, embcache.InvalidError),
        ({"after": parent, "since": 1}, embcache.InvalidError),
        ({"after": tmp_path / "missing"}, embcache.NotFoundError),
        ({"after_snapshot": "missing"}, embcache.NotFoundError),
    ]:
        with pytest.raises(error):
            client.export(tmp_path / "refused", **options)
    assert not (tmp_path / "refused").exists()


# ---- Importing ----


def four_links(client, chain):
    table = counting_table(client, "t")
    for key in range(4):
        train(client, table, [key, 9])
        table.delete([key - 2])
        chain.add()
    return chain.links


def test_a_delta_must_continue_from_the_last_import(daemon, client, chain, tmp_path):
    links, copy = four_links(client, chain), daemon.connect("copy")
    refused(copy, links[1], "import its parent first")
    copy.import_(links[0])
    refused(copy, links[2], "a gap")
    copy.import_(links[1])
    copy.import_(links[2])
    refused(copy, links[1], "an older link")
    refused(copy, links[3], "only a full export", embcache.InvalidError, replace=True)
    refused(copy, next(links[3].glob("t-*")), "name that delta's folder", embcache.InvalidError)
    stranger = Chain(daemon.connect("stranger"), tmp_path / "stranger")
    refused(copy, four_links(stranger.client, stranger)[3], "nothing of its history")
    copy.open_table("t").write([9], np.ones((1, 64)))
    before = everything(copy)
    assert copy.import_(links[2]).rows == 0
    assert everything(copy) == before
    copy.open_table("t").drop()
    refused(copy, links[3], "no earlier export of that table")


def test_what_was_imported_is_committed_with_the_rows(daemon, client, chain):
    links, copy = four_links(client, chain), daemon.connect("copy")
    expected = everything(client)
    copy.import_(links[0])
    copy.snapshot("first")
    copy.import_(links[1])
    copy.commit()
    copy.import_(links[2])
    daemon.kill()
    copy = daemon.start().connect("copy")
    refused(copy, links[3], "a gap")
    copy.import_(links[2])
    copy.restore("first")
    refused(copy, links[2], "a gap")
    copy.import_(links[1:])
    assert everything(copy) == expected


def test_a_damaged_delta_changes_nothing(daemon, client, chain):
    links, copy = four_links(client, chain), daemon.connect("copy")
    copy.import_(links[:3])
    listing, keys = links[3] / "manifest.json", next(links[3].glob("t.keys-*"))
    sound, whole = manifest(links[3]), keys.read_bytes()
    changed_table = {**sound["tables"][0], "row_watermark": [1, "0"]}
    for change in [{"key_files": []}, {"dropped": ["t"]}, {"tables": [changed_table]}]:
        listing.write_text(json.dumps(sound | change))
        refused(copy, links[3], "manifest.json: it is damaged", embcache.CorruptError)
    listing.write_text(json.dumps(sound, sort_keys=True))
    for damaged in (whole[:-1], whole[:-24] + b"\7" + whole[-23:]):
        keys.write_bytes(damaged)
        refused(copy, links[3], keys.name, embcache.CorruptError)
    keys.write_bytes(whole)
    copy.import_(links[3])
    assert everything(copy) == everything(client)


@pytest.mark.parametrize("at_once", [0, 1, 2])
def test_a_drop_is_not_hidden_by_a_link_of_other_tables(daemon, client, chain, at_once):
    kept, gone = (counting_table(client, name) for name in ("kept", "gone"))
    train(client, gone, [1])
    chain.add()
    train(client, kept, [1])
    chain.add(tables=["kept"])
    gone.drop()
    chain.add()
    copy = daemon.connect("copy")
    for links in [*chain.links[:at_once], chain.links[at_once:], chain.links[2]]:
        copy.import_(links)
    assert everything(copy) == everything(client)


@pytest.mark.parametrize("between", [None, ["kept"]])
def test_a_table_from_an_older_backup_outlasts_the_chain(daemon, client, chain, tmp_path, between):
    kept, old = (counting_table(client, name) for name in ("kept", "old"))
    train(client, old, [1])
    client.export(tmp_path / "backup")
    old.drop()
    (copy := daemon.connect("copy")).import_(tmp_path / "backup", table="old")
    for tables in (None, between, None):
        train(client, kept, [1])
        copy.import_(chain.add(tables=tables))
    assert counts(copy.open_table("old"), [1]) == [1]


def test_one_table_can_follow_alone(daemon, client, chain):
    tables, copy = [counting_table(client, name) for name in "ab"], daemon.connect("copy")
    for key in range(3):
        for table in tables:
            train(client, table, [key])
        copy.import_(chain.add(), table="a")
    assert [(info.name, info.rows) for info in copy.tables()] == [("a", 3)]
    refused(copy, chain.links[1], "older link", table="a")
    refused(copy, chain.links[2], 'table "b"|does not continue')
    refused(copy, chain.links[2], 'no table "c"', embcache.NotFoundError, table="c")


def test_a_table_that_follows_alone_is_dropped_in_its_turn(daemon, client, chain):
    tables, copy = [counting_table(client, name) for name in "ab"], daemon.connect("copy")
    train(client, tables[1], [1])
    copy.import_(chain.add())
    train(client, tables[1], [2])
    chain.add()
    tables[1].drop()
    refused(copy, chain.add(), "gap", table="b")
    for link in chain.links[1:]:
        for name in "abb":
            copy.import_(link, table=name)
    assert [info.name for info in copy.tables()] == ["a"]


@pytest.mark.parametrize("together", [False, True])
def test_shards_with_bounds_of_their_own_follow_into_one_model(daemon, tmp_path, together):
    chains = [Chain(daemon.connect(f"shard{n}"), tmp_path / str(n), state=False) for n in range(3)]
    copy, random = daemon.connect("copy"), np.random.default_rng(0)
    for number in range(8):
        keys = np.unique(random.integers(0, 5000, 400))
        for shard, chain in enumerate(chains):
            own = keys[shard_of(keys, 3) == shard]
            if number == 5:
                chain.client.open_table("again").drop()
            for name, spec in ("t", {"max_rows": 200}), ("again", {}):
                table = counting_table(chain.client, name, dim=2, **spec)
                train(chain.client, table, own[: 60 + 40 * shard])
                table.delete(own[:3])
        links = [chain.add() for chain in chains]
        for paths in [links] if together else links:
            copy.import_(paths)
        for name in ("t", "again"):
            assert keys_of(copy, name) == sorted(sum((keys_of(c.client, name) for c in chains), []))
            assert len(copy.open_table(name)) == len(keys_of(copy, name))
    assert len(keys_of(copy, "t")) <= 600


def test_a_shard_that_sends_a_whole_table_replaces_only_its_own_rows(daemon, tmp_path):
    chains = [Chain(daemon.connect(f"shard{n}"), tmp_path / str(n)) for n in range(2)]
    copy, keys = daemon.connect("copy"), np.arange(40)
    owned = [keys[shard_of(keys, 2) == shard] for shard in range(2)]
    tables = [counting_table(chain.client, "t", ttl_steps=4) for chain in chains]
    for steps in (4, 2):
        for chain, table, own in zip(chains, tables, owned, strict=True):
            for _ in range(steps):
                train(chain.client, table, own if steps == 4 else own[:1])
        copy.import_([chain.add() for chain in chains])
    tables[0].write(owned[0][1:3], np.ones((2, 64)), stamps=[3, 3])
    for chain, table, own in zip(chains, tables, owned, strict=True):
        train(chain.client, table, own[:1])
    links = [chain.add() for chain in chains]
    assert [manifest(link)["tables"][0]["whole"] for link in links] == [True, False]
    copy.import_(links)
    assert keys_of(copy, "t") == sorted({*keys} - {*owned[0][1:3]})


def test_imports_that_overtake_each_other_are_all_in_the_next_delta(
    daemon, client, chain, tmp_path
):
    for key in (1, 2):
        donor = daemon.connect(f"donor{key}")
        train(donor, counting_table(donor, "t"), [key])
        donor.export(tmp_path / str(key))
    counting_table(client, "t")
    copy, other = daemon.connect("copy"), daemon.connect()
    copy.import_(chain.add())

    def overtake(progress):
        if progress.phase == "importing":
            other.import_(tmp_path / "2")
            other.export(tmp_path / "between", after=chain.links[0])

    client.import_(tmp_path / "1", progress=overtake)
    copy.import_([tmp_path / "between", chain.add(after=tmp_path / "between")])
    assert keys_of(copy, "t") == [1, 2]


def test_a_delta_may_be_larger_than_the_cache_and_than_a_key_file(make_daemon, tmp_path):
    daemon = make_daemon(SMALL)
    client, copy, keys = daemon.connect(), daemon.connect("copy"), np.arange(280_000)
    chain, table = Chain(client, tmp_path, shard_bytes=2**20), counting_table(client, "t", dim=1)
    table.write(keys, np.zeros((len(keys), 1)))
    copy.import_(chain.add())
    table.write(keys[::2], np.ones((len(keys) // 2, 1)))
    table.delete(keys[1::2])
    copy.import_(chain.add())
    assert [file["rows"] for file in manifest(chain.links[1])["key_files"]] == [131_072, 8928]
    assert everything(copy) == everything(client)


# ---- Exports with `since` ----


def without_history(folder):
    """Leaves what the first release wrote."""
    fields = "embcache_format step_count snapshot whole shard_count shards".split()
    (folder / "manifest.json").write_text(json.dumps({f: manifest(folder)[f] for f in fields}))


@pytest.mark.parametrize("state", [True, False])
@pytest.mark.parametrize("history", [True, False])
def test_since_allows_overlaps_but_no_gap_or_going_back(daemon, client, tmp_path, history, state):
    table, copy = counting_table(client, "t"), daemon.connect("copy")
    for name, since in ("full", 0), ("first", 3), ("second", 6), ("overlapping", 4):
        for _ in range(3):
            train(client, table, [client.step_count, 99])
        client.export(tmp_path / name, since=since, state=state)
        if not history:
            without_history(tmp_path / name)
    copy.import_(tmp_path / "full")
    refused(copy, tmp_path / "second", "there is a gap")
    for name in ("first", "first", "overlapping"):
        copy.import_(tmp_path / name)
    refused(copy, tmp_path / "second", "older")
    assert counts(copy.open_table("t"), np.arange(100)) == counts(table, np.arange(100))
    assert daemon.connect("empty").import_(tmp_path / "second", state=state).rows == 5


def test_since_is_refused_after_a_restore_or_from_another_model(daemon, client, tmp_path):
    table, copy = counting_table(client, "t"), daemon.connect("copy")
    train(client, table, [1])
    client.snapshot("s")
    train(client, table, [2])
    client.export(tmp_path / "full")
    copy.import_(tmp_path / "full")
    client.restore("s")
    for model in (client, daemon.connect("stranger")):
        for key in range(3, 6):
            train(model, counting_table(model, "t"), [key])
        model.export(folder := tmp_path / str(id(model)), since=2)
        refused(copy, folder, "another history")


@pytest.mark.parametrize("spec", [{"ttl_steps": 3}, {"max_rows": 3}])
@pytest.mark.parametrize("kind", ["since", "after"])
def test_a_row_that_expires_between_exports_of_weights_goes(daemon, client, tmp_path, kind, spec):
    table, copy = counting_table(client, "t", **spec), daemon.connect("copy")
    for key in (1, 2, 3):
        train(client, table, [key])
    client.export(tmp_path / "full", state=False)
    copy.import_(tmp_path / "full")
    train(client, table, [4])
    parent = {"since": 3, "after": tmp_path / "full"}
    client.export(tmp_path / "more", state=False, **{kind: parent[kind]})
    copy.import_(tmp_path / "more")
    assert keys_of(copy, "t") == keys_of(client, "t") == [2, 3, 4]
    assert len(copy.open_table("t")) == 3


def test_weights_without_stamps_never_take_expiry_wrongly(daemon, client, tmp_path):
    chain, copy = Chain(client, tmp_path, state=False), daemon.connect("copy")
    table, fresh = counting_table(client, "t"), daemon.connect("fresh")
    for key in (1, 2, 3):
        train(client, table, [key])
    copy.import_(chain.add())
    client.export(tmp_path / "with state")
    fresh.import_(tmp_path / "with state", state=False)
    table.alter(ttl_steps=3)
    train(client, table, [4])
    copy.import_(chain.add())
    assert keys_of(copy, "t") == [2, 3, 4]
    client.export(tmp_path / "delta", after=tmp_path / "with state")
    refused(fresh, tmp_path / "delta", "without their stamps", state=False)


def test_embctl_exports_verifies_and_imports_a_delta(daemon, client, tmp_path):
    def embctl(*arguments, status=0):
        command = builds.built("embctl"), "--socket", daemon.socket, "--json", *arguments
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == status, run.stderr
        return json.loads(run.stdout)

    table = counting_table(client, "t")
    train(client, table, [1, 2, 3])
    client.snapshot("s")
    embctl("export", "full")
    train(client, table, [3])
    table.delete([1])
    assert embctl("export", "delta", "--after", "full")["rows"] == 1
    assert embctl("export", "same", "--after-snapshot", "s")["whole"] is False
    embctl("export", "both", "--after", "full", "--after-snapshot", "s", status=2)
    assert embctl("verify", "delta")["rows"] == 1
    embctl("-m", "copy", "restore", "--from", "delta", status=1)
    assert embctl("-m", "copy", "import", "delta", status=1)["error"]["code"] == "conflict"
    assert [embctl("-m", "copy", "import", n)["rows"] for n in ("full", "delta", "same")] == [
        3,
        1,
        0,
    ]
    assert everything(daemon.connect("copy")) == everything(client)

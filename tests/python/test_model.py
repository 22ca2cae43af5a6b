"""The model test: random scripts match the reference, and give the same bits however they are run.

EMBCACHE_MODEL_SEEDS=100:200 runs other seeds.
"""

import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embcache
from harness.player import Player, check, replay, scan_all
from harness.script import write_script
from harness.training import counting_table, everything, train

SEEDS = range(*map(int, os.environ.get("EMBCACHE_MODEL_SEEDS", "0:1").split(":")))
ROOMY = {"cache.size": "256MiB", "server.threads": 1}
TIGHT = {"cache.size": "1MiB", "server.threads": 7}
TIERED = {"cache.size": "1MiB", "cache.host_size": "1MiB", "server.threads": 2}
DEEP = {"cache.size": "1MiB", "server.threads": 32, "server.request_memory": "64MiB"}
# In a test build, every pass then stops after each of its tasks, and other work runs between.
SHORT_TURNS = {"EMBC_FAULT_SABOTAGE": "turns"}
COMMITS = ("commit", "compact", "snapshot", "restore", "restart")


def prefetcher(seed):
    """Prefetches what later requests will look up, what none will, and more than fits."""
    dice = random.Random(f"prefetch {seed}")

    def meddle(player, rest):
        names = {table.name for table in player.client.tables()}
        for request in rest[:6]:
            if request.kind == "lookup" and dice.random() < 0.4:
                features = request.arguments["features"]
                if all(feature["table"] in names for feature in features):
                    client = player.clients[request.client]
                    client.prefetch(player.features(features, client))
        if names and dice.random() < 0.05:
            table = player.client.open_table(dice.choice(sorted(names)))
            count = dice.choice([10, min(20_000, (3 << 20) // (4 * table.dim))])
            keys = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
            player.client.prefetch([embcache.Feature(table, keys, None, pooling="none")])

    return meddle


def forecaster(seed):
    """Announces all lookups to come, a little out of order, behind up to 1,024 that never come."""
    dice = random.Random(f"forecast {seed}")
    depths = itertools.cycle([1024, 0, 16, 128])
    announced = set()

    def meddle(player, rest):
        names = {table.name for table in player.client.tables()}
        lookups = [
            request
            for request in rest
            if request.kind == "lookup"
            and id(request) not in announced
            and all(feature["table"] in names for feature in request.arguments["features"])
        ]
        if not lookups:
            return
        places = {id(request): at + dice.randrange(4) for at, request in enumerate(lookups)}
        lookups.sort(key=lambda request: places[id(request)])
        client = player.clients[lookups[0].client]
        table = client.open_table(dice.choice(sorted(names))) if names else None
        for first in range(next(depths) if table is not None else 0):
            keys = np.arange(first, first + 12, dtype=np.uint64)
            client.prefetch([embcache.Feature(table, keys, None, pooling="none")])
        for request in lookups:
            announced.add(id(request))
            client = player.clients[request.client]
            client.prefetch(player.features(request.arguments["features"], client))

    return meddle


def crowder(seed):
    """Has another model take some or all of a 1 MiB cache, which a short script would not fill."""
    dice = random.Random(f"crowd {seed}")

    def meddle(player, _):
        if dice.random() < 0.15:
            with player.daemon.connect("crowd") as client:
                first, count = dice.randrange(200), dice.choice([32, 56, 64])
                train(client, counting_table(client, dim=4096), np.arange(first, first + count))

    return meddle


def resizer(seed):
    dice = random.Random(f"resize {seed}")

    def meddle(player, _):
        if dice.random() < 0.08:
            sizes = {
                "cache.size": dice.choice(["1MiB", "1MiB", "1500KiB", "3MiB", "64MiB"]),
                "cache.host_size": dice.choice([0, 0, "1MiB", "2MiB", "32MiB"]),
            }
            assert "reloaded" in player.daemon.reload(sizes)

    return meddle


def committer(seed, restarts=True):
    """Commits and restarts, except where that would move the point that a crash goes back to."""
    dice = random.Random(f"commit {seed}")

    def meddle(player, rest):
        ahead = (request.kind for request in rest if request.kind in (*COMMITS, "crash"))
        if dice.random() < 0.1 and next(ahead, None) != "crash":
            if restarts and not player.batches and dice.random() < 0.5:
                player.restart()
            else:
                player.commit()

    return meddle


def forker(seed):
    """Reads and forks the script's snapshots. Whatever befalls one side, the other is whole."""
    dice = random.Random(f"fork {seed}")
    readers, forks, names = [], {}, (f"fork-{number}" for number in itertools.count())

    def meddle(player, _):
        daemon, snapshots = player.daemon, [s.name for s in player.client.snapshots()]
        if snapshots and (not forks or dice.random() < 0.1):
            snapshot, name = dice.choice(snapshots), next(names)
            reader = daemon.connect(player.model, snapshot=snapshot)
            player.client.fork(name, snapshot)
            forks[name] = everything(daemon.connect(name))
            readers.append((reader, daemon.pid, forks[name]))
            with player.client.scan(snapshot) as scan:
                assert reader.tables() == scan.tables
        if readers and dice.random() < 0.2:
            reader, pid, expected = readers.pop(0)
            if pid == daemon.pid:
                assert everything(reader) == expected
                assert_reads_what_it_scans(reader)
            reader.close()
        if forks and dice.random() < 0.2:
            name = dice.choice(sorted(forks))
            with daemon.connect(name) as fork:
                assert everything(fork) == forks.pop(name)
                for info in fork.tables():
                    table = fork.open_table(info.name)
                    train(fork, table, scan_all(table).get("keys", [1])[:8], 0.01, lr=0.01)
                if dice.random() < 0.3:
                    fork.drop_model()
                else:
                    fork.commit()
                    forks[name] = everything(fork)

    return meddle


def assert_reads_what_it_scans(client):
    for info in client.tables():
        table = client.open_table(info.name)
        if rows := scan_all(table):
            np.testing.assert_equal(table.read(rows.pop("keys"), stamps=True), rows)


def run_everywhere(make_daemon, seed, length, settings, **options):
    script = write_script(seed, length)
    roomy = Player(make_daemon(ROOMY | settings, **options))
    answers = check(roomy, script)

    def traffic(config, *meddlers):
        player = Player(make_daemon(config | settings, **options))
        replay(player, script, answers, [meddler(seed) for meddler in meddlers])
        # Less the rows that restarts alone make it read.
        return player.traffic() - roomy.traffic()

    tight = traffic(TIGHT, crowder)
    assert min(tight["evictions"], tight["rows_read"]) > 100, "evicted rows must come back"
    tiered = traffic(TIERED, prefetcher, crowder, committer)
    assert min(tiered[name] for name in ("host_hits", "host_evictions", "plans_reused")) > 0
    traffic(TIGHT, prefetcher, crowder, resizer, forker)
    deep = traffic(DEEP | {"cache.host_size": ["1MiB", 0][seed // 1000 % 2]}, forecaster, crowder)
    assert deep["plans_reused"] > 0


@pytest.mark.parametrize("seed", SEEDS)
def test_script_matches_the_reference_and_gives_the_same_bits_everywhere(make_daemon, seed):
    run_everywhere(make_daemon, seed, 150, {})


@pytest.mark.parametrize("isa", ["portable", "avx2"])
def test_script_matches_the_reference_on_other_instruction_sets(make_daemon, isa):
    if isa == "avx2" and "avx2" not in open("/proc/cpuinfo").read():
        pytest.skip("this CPU has no AVX2")
    daemon = make_daemon(TIGHT | {"cache.device": "cpu"}, env={"EMBCACHE_ISA": isa})
    check(Player(daemon), write_script(SEEDS[0] + 1000, 50))


def test_script_under_sanitizers(make_daemon):
    settings = {"cache.device": "cpu"}
    run_everywhere(make_daemon, SEEDS[0] + 2000, 40, settings, variant="asan", env=SHORT_TURNS)


@pytest.mark.emulator
def test_script_on_the_emulated_gpu(make_daemon):
    run_everywhere(make_daemon, SEEDS[0] + 3000, 50, {"cache.device": "cuda"}, variant="check")


def test_models_that_share_a_small_cache_get_the_bits_that_they_get_alone(make_daemon):
    seeds = [SEEDS[0] + 4000 + model for model in range(3)]
    scripts = {seed: write_script(seed, 40, restarts=False) for seed in seeds}
    alone = make_daemon(ROOMY)
    answers = {seed: check(Player(alone, f"m{seed}"), scripts[seed]) for seed in seeds}
    settings = TIGHT | {"storage.commit_interval": "1s"}
    shared = make_daemon(settings, variant="check", env=SHORT_TURNS)

    def run(seed):
        player = Player(shared, f"m{seed}")
        meddlers = [prefetcher(seed), committer(seed, restarts=False)]
        if seed == seeds[0]:
            meddlers += [crowder(seed), resizer(seed)]
        replay(player, scripts[seed], answers[seed], meddlers)
        return player.traffic()["rows_read"]

    with ThreadPoolExecutor(len(seeds)) as pool:
        assert sum(pool.map(run, seeds)) > 100

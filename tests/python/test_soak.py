"""256 clients, a third of them misbehaving. `make soak` runs this for 10 minutes."""

import os
import resource
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np

import embcache
from harness.daemon import PATIENCE_S, wait_until
from harness.misbehaviour import WAYS, misbehave
from harness.training import counting_table, counts, ones, unpooled

SECONDS = float(os.environ.get("EMBCACHE_SOAK_SECONDS", 2))
CLIENTS, BAD_CLIENTS, MODELS = 256, 85, 24
ROWS = 1500
SETTINGS = {
    "cache.size": "8MiB",
    "cache.host_size": "4MiB",
    "server.request_memory": "2GiB",
    "storage.commit_interval": "20s",
}


def behave(daemon, number, stop):
    """Trains a table of its own, checks every output, and gives the number of its steps."""
    random = np.random.default_rng(number)
    expected = np.zeros(ROWS)
    steps = 0
    while steps == 0 or not stop.is_set():
        with embcache.connect(daemon.socket, f"m{number % MODELS}", PATIENCE_S) as client:
            table = counting_table(client, f"t{number}", dim=(16, 33, 64)[number % 3])
            for _ in range(random.integers(1, 200)):
                keys = random.integers(ROWS, size=200)
                if random.random() < 0.5:
                    client.prefetch([unpooled(table, keys)])
                batch = client.lookup([unpooled(table, keys)])
                assert (batch.outputs[0] == -expected[keys, None]).all()
                client.step([(batch, ones(batch))], lr=1.0)
                np.add.at(expected, keys, 1)
                steps += 1
                if stop.is_set():
                    break
            assert counts(table, np.arange(ROWS)) == expected.tolist()
            assert len(table) == np.count_nonzero(expected)
    return steps


def keep_misbehaving(daemon, number, stop):
    random = np.random.default_rng(number)
    rounds = 0
    while rounds == 0 or not stop.wait(random.random()):
        misbehave(daemon, WAYS[number % len(WAYS)], random)
        rounds += 1
    return rounds


def client_resources(daemon):
    """The daemon's sockets and shared buffers, be they open or mapped."""
    process = Path(f"/proc/{daemon.pid}")
    targets = [os.path.realpath(link) for link in (process / "fd").iterdir()]
    held = "".join(targets) + (process / "maps").read_text()
    return held.count("socket:"), held.count("memfd:")


def assert_flat(samples, what, slack):
    """The first quarter of the run is left for caches to fill."""
    quarters = [int(np.median(quarter)) for quarter in np.array_split(samples, 4)]
    print(f"{what}, median of each quarter: {quarters}")
    assert quarters[3] <= 1.05 * quarters[1] + slack


def test_good_clients_get_right_results_among_bad_ones_and_nothing_piles_up(make_daemon):
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    daemon = make_daemon(SETTINGS)
    overview = daemon.connect("")
    idle = overview.stats()["request_bytes"], client_resources(daemon)
    stop = threading.Event()
    resident_mib, descriptors = [], []
    with ThreadPoolExecutor(CLIENTS) as pool:
        try:
            good = [pool.submit(behave, daemon, n, stop) for n in range(BAD_CLIENTS, CLIENTS)]
            bad = [pool.submit(keep_misbehaving, daemon, n, stop) for n in range(BAD_CLIENTS)]
            end = time.monotonic() + SECONDS
            while time.monotonic() < end and not wait(good + bad, 1, FIRST_EXCEPTION).done:
                resident_mib.append(daemon.resident_bytes() >> 20)
                descriptors.append(daemon.descriptors())
        finally:
            stop.set()
    steps = [client.result() for client in good]
    rounds = sum(client.result() for client in bad)
    print(f"\n{sum(steps)} right steps, at least {min(steps)} a client, among {rounds} misdeeds")
    wait_until(
        lambda: (overview.stats()["request_bytes"], client_resources(daemon)) == idle,
        "all that the clients held to come back",
    )
    if SECONDS >= 120:
        assert overview.stats()["rows_read"] > 0
        assert_flat(resident_mib, "resident MiB", slack=8)
        assert_flat(descriptors, "descriptors", slack=16)

"""The DLRM example as a whole job: on several ranks and hosts, killed, resumed and resized.

A launch by torchrun takes many seconds, so most jobs here fork their ranks. `make test-jobs` runs
every combination under torchrun, and more kills.
"""

import contextlib
import itertools
import json
import os
import random
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from harness import examples
from harness.daemon import PATIENCE_S, wait_until
from harness.examples import assert_runs_match, recorded
from harness.ranks import FULL, run_ranks

SMALL = {"cache.size": "1MiB", "server.threads": 1}
# The first 2,500 examples are 16 steps, and with Adam outgrow two caches.
ROWS = 10_000 if FULL else 2_500


@pytest.fixture
def job(test_data, tmp_path):
    """job(name, *options) gives the arguments of a run that records under that name."""

    def arguments(name, *options):
        record = tmp_path / f"{name}-{{rank}}.npz"
        common = ["--rows", ROWS, "--device", "cpu", "--model", name, "--record", record]
        return [str(value) for value in (test_data("criteo-10k.tsv"), *common, *options)]

    arguments.result = lambda name, ranks=1: recorded(tmp_path / f"{name}-{{rank}}.npz", ranks)
    return arguments


@pytest.fixture
def fleet(make_daemon, tmp_path_factory):
    """fleet(count) gives a daemon for each rank, and the option that names their sockets."""

    def start(count, prefixes=None, **settings):
        links = tmp_path_factory.mktemp("s")
        daemons = [
            make_daemon(SMALL | settings, prefix=prefixes[rank] if prefixes else ())
            for rank in range(count)
        ]
        for rank, daemon in enumerate(daemons):
            (links / str(rank)).symlink_to(daemon.socket)
        return daemons, ["--socket", f"{links}/{{rank}}"]

    return start


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def torchrun(
    options, arguments, log, prefix=(), interface="lo", script=examples.FOLDER / "dlrm.py"
):
    """Yields the launcher, and at the end of the block waits for it to succeed."""
    if not any(option.startswith("--master-addr") for option in options):
        options = [*options, "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*prefix, sys.executable, "-m", "torch.distributed.run", *options, script, *arguments]
    env = os.environ | {"GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1"}
    with log.open("w") as output:
        launcher = subprocess.Popen(command, env=env, stdout=output, stderr=output)
    try:
        yield launcher
        assert launcher.wait(3 * PATIENCE_S) == 0
    finally:
        launcher.terminate()
        launcher.wait()
        print(log.read_text()[-6000:])


SOME = {2: [("adam", True)], 3: [("adagrad", True)]}
ALL = list(itertools.product(("adagrad", "adam"), (False, True)))


@pytest.mark.parametrize("ranks", [2, 3, 4] if FULL else SOME)
def test_ranks_match_one_process_on_the_joined_batches(daemon, fleet, job, tmp_path, ranks):
    daemons, sockets = fleet(ranks)
    ways = {f"{kind}-{view}": (kind, view) for kind, view in (ALL if FULL else SOME[ranks])}
    runs = [
        job(name, "--optimizer", kind, *sockets, *["--bucket-view"] * view)
        for name, (kind, view) in ways.items()
    ]
    if FULL:
        launch = [f"--nproc-per-node={ranks}"]
        with torchrun(launch, [json.dumps(runs)], tmp_path / "log", script=examples.__file__):
            pass
        for name, rank in itertools.product(ways, range(ranks)):
            assert daemons[rank].connect(f"{name}.{rank}").stats()["rows_written"]
    else:
        run_ranks(ranks, examples.run, "dlrm", *runs[0])
    for kind in {kind for kind, _ in ways.values()}:
        examples.run("dlrm", *job(kind, "--optimizer", kind, "--socket", daemon.socket))
    for name, (kind, _) in ways.items():
        assert_runs_match(job.result(name, ranks), job.result(kind))


def run_until_killed(arguments, killer, victim, step, delay):
    """Rank `killer` kills `victim` (None: itself) `delay` seconds after `step` has begun."""
    dlrm = examples.load("dlrm")
    timer = threading.Timer(delay, os.kill, (victim or os.getpid(), signal.SIGKILL))
    counter, plain_step = itertools.count(), dlrm.Job.step

    def counted_step(self, batch):
        number = next(counter)
        if dist.get_rank() == killer and number == step:
            timer.start()
        if dist.get_rank() == killer and number == step + 3:
            timer.join()
        return plain_step(self, batch)

    dlrm.Job.step = counted_step
    with pytest.raises((SystemExit, RuntimeError)):
        dlrm.main(arguments)


@pytest.mark.parametrize("ranks", [1, 2])
def test_killing_a_daemon_or_a_rank_at_random_then_resuming_gives_the_same_bits(
    fleet, job, tmp_path, ranks
):
    # Commits of the daemons' own fall between the checkpoints, at other steps on each shard.
    daemons, sockets = fleet(ranks, **{"storage.commit_interval": "200ms"})
    options = [*sockets, "--optimizer", "adam"]
    run_ranks(ranks, examples.run, "dlrm", *job("calm", *options))
    arguments = job(
        "killed", *options, "--checkpoints", tmp_path / "saved", "--checkpoint-every", 2
    )
    for kind in ["daemon", "rank"] * (5 if FULL else 1):
        rank, step, delay = random.randrange(ranks), random.randrange(1, 3), random.random() / 4
        print(f"killing {kind} {rank}, {delay:.3f} s after step {step}")
        victim = daemons[rank].pid if kind == "daemon" else None
        dying = [rank] * (kind == "rank")
        run_ranks(ranks, run_until_killed, arguments, rank, victim, step, delay, dying=dying)
        if victim:
            assert daemons[rank].wait() == -signal.SIGKILL
            daemons[rank].start()
    run_ranks(ranks, examples.run, "dlrm", *arguments)
    assert_runs_match(job.result("killed", ranks), job.result("calm", ranks), tolerance=0)


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


@pytest.mark.skipif(not FULL, reason="`make test-jobs` runs it")
@pytest.mark.parametrize("kind", ["daemon", "rank"])
def test_torchrun_restarts_from_the_last_checkpoint(fleet, job, tmp_path, kind):
    daemons, sockets = fleet(2)
    options = [*sockets, "--epochs", 3]
    run_ranks(2, examples.run, "dlrm", *job("calm", *options))
    arguments = job(
        "killed", *options, "--checkpoints", tmp_path / "saved", "--checkpoint-every", 5
    )
    watcher, step = daemons[1].connect("killed.1"), random.randrange(6, 12)
    launch = ["--nproc-per-node=2", "--max-restarts=3"]
    with torchrun(launch, arguments, tmp_path / "log") as launcher:
        wait_until(lambda: watcher.step_count >= step or launcher.poll() is not None, "some steps")
        time.sleep(random.random() / 50)
        if kind == "rank":
            os.kill(random.choice(children(launcher.pid)), signal.SIGKILL)
        else:
            daemons[1].kill()
            daemons[1].start()
    log = (tmp_path / "log").read_text()
    assert re.search(r"resuming at step [1-9]", log) and "connectFullMesh" not in log
    assert_runs_match(job.result("killed", 2), job.result("calm", 2), tolerance=0)


def test_portable_checkpoint_of_two_ranks_resumes_on_three_and_on_one(fleet, job, tmp_path):
    def run(name, ranks, sockets, *options):
        arguments = job(name, *sockets, "--optimizer", "adam", *options)
        run_ranks(ranks, examples.run, "dlrm", *arguments)
        return job.result(name, ranks)

    daemons, sockets = fleet(2)
    whole = run("whole", 2, sockets)
    saving = ["--checkpoints", tmp_path / "saved", "--checkpoint-every", 10, "--portable"]
    saved = run("first", 2, sockets, *saving, "--steps", 10)
    assert saved["C3.exp_avg_sq"].any()
    for daemon in daemons:
        daemon.stop()
        shutil.rmtree(daemon.store)

    daemons, sockets = fleet(3)
    resuming = ["--checkpoints", tmp_path / "saved", "--checkpoint-every", 1000]
    # The run on one rank finds a shard of the three in its store, and must replace it.
    for ranks in (3, 1):
        assert_runs_match(run("next", ranks, sockets, *resuming, "--steps", 10), saved, tolerance=0)
        assert_runs_match(run("next", ranks, sockets, *resuming), whole)


@pytest.fixture
def hosts():
    """Two network namespaces at 10.0.0.1 and 10.0.0.2, and the command that enters each."""

    def ip(line):
        return subprocess.run(["ip", *line.split()], check=True, capture_output=True)

    names = [f"embcache-{secrets.token_hex(4)}" for _ in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("this user cannot make network namespaces with iproute2")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.0.0.{number}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]


def test_job_runs_on_two_hosts_with_a_daemon_and_store_each(hosts, daemon, fleet, job, tmp_path):
    examples.run("dlrm", *job("one", "--socket", daemon.socket))
    _, sockets = fleet(2, hosts)
    arguments = job("two", *sockets, "--checkpoints", tmp_path / "saved", "--checkpoint-every", 8)
    with contextlib.ExitStack() as stack:
        for rank, host in enumerate(hosts):
            options = ["--nnodes=2", f"--node-rank={rank}", "--master-addr=10.0.0.1"]
            stack.enter_context(torchrun(options, arguments, tmp_path / f"log{rank}", host, "wire"))
    assert_runs_match(job.result("two", 2), job.result("one"))
    counter = [*hosts[0], "cat", "/sys/class/net/wire/statistics/rx_bytes"]
    assert int(subprocess.check_output(counter)) > 1 << 20

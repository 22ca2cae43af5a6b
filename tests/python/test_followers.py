"""embctl publish and follow. `make followers` runs the campaigns for long."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import threading
import time

import numpy as np
import pytest

from harness.daemon import wait_until
from harness.replicas import Embctl, Reader, ShardedTrainer, links, step_of
from harness.training import counting_table, counts, everything, train

KILLS = int(os.environ.get("EMBCACHE_KILLS", "0")) // 2
SEED = int(os.environ.get("EMBCACHE_KILL_SEED", "1"))
SMALL = {"cache.size": "1MiB"}


def own_network():
    prefix = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("this machine allows no network namespaces")
    return prefix


@contextlib.contextmanager
def reading(readers):
    done, failures = threading.Event(), []

    def read():
        try:
            while not done.wait(0.005):
                for reader in readers:
                    reader.look()
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=read)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert not failures


@pytest.mark.parametrize("shards", [1, 2])
def test_kill_campaign_in_which_followers_serve_only_published_steps(make_daemon, tmp_path, shards):
    trainer = ShardedTrainer([make_daemon(SMALL) for _ in range(shards)], SEED)
    random, every, published = trainer.random, 1 if shards == 1 else 3, set()
    pace = ["--every", "20ms"] if shards == 1 else ["--every-steps", every]
    publishers = [
        Embctl(daemon, "publish", tmp_path, "--chain", 12, *pace)
        if shards == 1
        else Embctl(daemon, "publish", tmp_path, "--chain", 12, *pace, "--shard", f"{i}/{shards}")
        for i, daemon in enumerate(trainer.daemons)
    ]
    prefixes = [(), own_network()]
    replicas = [make_daemon(SMALL, prefix=prefix) for prefix in prefixes]
    followers = [
        Embctl(daemon, "follow", tmp_path, "--every", "10ms", prefix=prefix)
        for daemon, prefix in zip(replicas, prefixes, strict=True)
    ]
    readers = [Reader(daemon) for daemon in replicas]

    def restart(victim):
        victim.kill()
        published.update(map(step_of, links(tmp_path)))
        for _ in range(random.integers(6)):
            trainer.step()
        victim.start()

    def converge():
        """A shard may miss a step, so the trainer goes on until both followers have one."""
        began = time.monotonic()
        while (waited := time.monotonic() - began) < 120:
            trainer.step()
            with contextlib.suppress(TimeoutError):
                if trainer.clients[0].step_count % every == 0:
                    return wait_until(
                        lambda: all(r.look() == trainer.state for r in ends), "", 1 + waited / 4
                    )
        pytest.fail("\n".join(process.log for process in publishers + followers))

    ends = [Reader(daemon) for daemon in replicas]
    victims = [None, *publishers, *followers, *replicas]
    work = [trainer.step, trainer.delete, trainer.save, trainer.restore, trainer.compact]
    with contextlib.ExitStack() as stack:
        for process in publishers + followers:
            stack.enter_context(process)
        stack.enter_context(reading(readers))
        for number in range(KILLS or len(victims)):
            for choice in random.choice(len(work), 20, p=[0.7, 0.2, 0.05, 0.03, 0.02]):
                work[choice]()
                time.sleep(random.uniform(0, 0.02))
            victim = victims[random.integers(len(victims)) if KILLS else number]
            restart(victim) if victim else trainer.crash()
            if number % 3 == 2:
                converge()
        converge()
        wait_until(
            lambda: len({link.name[:6] for link in links(tmp_path)}) <= 2 * shards, "pruning"
        )

    published.update(map(step_of, links(tmp_path)))
    published.update(line["step_count"] for process in publishers for line in process.reports)
    assert all(step % every == 0 for step in published)
    for reader, follower in zip(readers, followers, strict=True):
        assert len(reader.seen) > 3
        assert all(trainer.states[state] & published for state in reader.seen)
        assert {line["full"] for line in follower.reports} == {False, True}
        print(f"{len(reader.seen)} states seen, of {len(follower.reports)} links served")


@pytest.fixture
def pair(daemon, client, tmp_path):
    """A function that trains and publishes, and a follower. Both run under the sanitizers."""
    table = counting_table(client)

    def publish(*options):
        train(client, table, np.arange(50) + 10 * client.step_count)
        (report,) = Embctl(daemon, "publish", tmp_path / "out", *options, variant="asan").once()
        return report

    return publish, Embctl(daemon, "follow", tmp_path / "out", model="copy", variant="asan")


def test_a_chain_ends_when_it_is_long_or_undone_and_old_ones_go(daemon, client, pair, tmp_path):
    publish, follower = pair
    assert [publish("--chain", 2)["full"] for _ in range(2)] == [True, False]
    assert [line["lag_steps"] for line in follower.once()] == [1, 0]
    assert Embctl(daemon, "publish", tmp_path / "out").once() == follower.once() == []
    client.snapshot("early")
    assert [publish("--chain", 2)["chain"] for _ in range(6)] == [1, 2, 2, 2, 3, 3]
    assert [step_of(link) for link in links(tmp_path / "out")] == [4, 5, 6, 7, 8]
    assert [(line["step_count"], line["full"]) for line in follower.once()] == [
        (7, True),
        (8, False),
    ]
    client.restore("early")
    assert publish()["full"] and follower.once()[0]["step_count"] == 3
    daemon.kill()
    assert everything(daemon.start().connect("copy"))["step count"] == 3


def test_without_a_limit_a_chain_ends_when_its_deltas_outweigh_its_full_export(
    daemon, client, tmp_path
):
    table, publisher = counting_table(client), Embctl(daemon, "publish", tmp_path)
    train(client, table, range(4000))
    fulls = []
    for keys in [[1]] * 18 + [range(2000)] * 3:
        train(client, table, keys)
        fulls.append(publisher.once()[0]["full"])
    assert fulls == [True] + [False] * 19 + [True]


def test_a_half_copied_link_is_waited_for(daemon, client, pair, tmp_path):
    publish, _ = pair
    synced, copy = tmp_path / "synced", daemon.connect("copy")
    follower = Embctl(daemon, "follow", synced, model="copy", variant="asan")
    assert "no full export" in follower.once(status=1)[0]["error"]["message"]
    for options in ((), (), ("--chain", 1)):
        before = everything(copy)
        publish(*options)
        whole = links(tmp_path / "out")[-1]
        (link := synced / whole.name).mkdir(parents=True)
        shard = next(whole.glob("*.safetensors"))
        sound = shard.read_bytes()
        for name, content in [
            ("manifest.json", (whole / "manifest.json").read_bytes()[:40]),
            ("manifest.json", (whole / "manifest.json").read_bytes()),
            (shard.name, sound[:5000]),
            (shard.name, sound[:5000].ljust(len(sound), b"\0")),
        ]:
            (link / name).write_bytes(content)
            assert link.name in follower.once(status=1)[0]["error"]["message"]
            assert everything(copy) == before
        shutil.copytree(whole, link, dirs_exist_ok=True)
        shutil.copytree(whole, synced / f"{whole.name} (1)")
        assert len(follower.once()) == 1
        assert everything(copy) == everything(client)


def test_links_that_arrive_out_of_order_are_taken_in_order(daemon, client, pair, tmp_path):
    publish, follower = pair
    for _ in range(3):
        publish()
    late = links(tmp_path / "out")[1]
    late.rename(tmp_path / "late")
    assert [(line["step_count"], line["lag_steps"]) for line in follower.once()] == [(1, 2)]
    (tmp_path / "late").rename(late)
    assert [line["step_count"] for line in follower.once()] == [2, 3]
    assert everything(daemon.connect("copy")) == everything(client)


@pytest.mark.parametrize(
    "options", [(), ("--weights-only",), ("--weights-only", "--dtype", "bf16")]
)
def test_a_follower_gets_new_and_dropped_tables_and_expiry(daemon, client, pair, options):
    publish, follower = pair
    copy, gone = daemon.connect("copy"), counting_table(client, "gone")
    train(client, gone, [1])
    publish(*options)
    follower.once()
    served = copy.open_table("counts")
    gone.drop()
    brief = counting_table(client, "brief", ttl_steps=2)
    for key in range(3):
        train(client, brief, [key])
        assert not publish(*options)["full"]
        follower.once()
    assert [info.name for info in copy.tables()] == ["counts", "brief"]
    assert counts(copy.open_table("brief"), range(3)) == [0, 1, 1]
    assert counts(served, range(200)) == counts(client.open_table("counts"), range(200))


def test_a_follower_of_weights_may_declare_its_tables_without_state(daemon, client, tmp_path):
    copy = daemon.connect("copy")
    ours, theirs = (
        client.table("t", dim=4, optimizer="adam"),
        copy.table("t", dim=4, optimizer="sgd"),
    )
    for key in range(3):
        train(client, ours, [key])
        Embctl(daemon, "publish", tmp_path, "--weights-only", "--chain", 1).once()
        Embctl(daemon, "follow", tmp_path, model="copy").once()
        np.testing.assert_equal(theirs.read(range(4)), {"weight": ours.read(range(4))["weight"]})


@pytest.mark.parametrize("first", [("--weights-only",), ("--dtype", "bf16")])
def test_a_publisher_with_other_options_begins_a_chain(daemon, client, pair, first):
    publish, follower = pair
    train(client, counting_table(client), [1000], gradient=0.123)
    assert [publish(*first)["full"] for _ in range(2)] == [True, False]
    follower.once()
    assert [publish()["full"] for _ in range(2)] == [True, False]
    follower.once()
    assert everything(daemon.connect("copy")) == everything(client)


def test_a_model_with_rows_of_its_own_is_not_followed_by_mistake(daemon, client, pair, tmp_path):
    publish, _ = pair
    publish()
    train(client, counting_table(client), [1])
    before = everything(client)
    (refusal,) = Embctl(daemon, "follow", tmp_path / "out").once(status=1)
    assert "--replace" in refusal["error"]["message"] and everything(client) == before
    Embctl(daemon, "follow", tmp_path / "out", "--replace").once()
    assert client.step_count == 1


@pytest.mark.parametrize("own", ["weights", "training", "table"])
def test_a_model_that_once_imported_is_not_followed_by_mistake(daemon, client, pair, tmp_path, own):
    publish, follower = pair
    for _ in range(3):
        publish()
    client.export(tmp_path / "start", state=own != "weights")
    (model := daemon.connect("copy")).import_(tmp_path / "start")
    if own == "table":
        counting_table(model, "mine").write([1], np.ones((1, 64)))
    for _ in range({"weights": 3, "training": 1, "table": 0}[own]):
        train(model, counting_table(model), [1000])
    before = everything(model)
    assert "--replace" in follower.once(status=1)[0]["error"]["message"]
    assert everything(model) == before
    assert Embctl(daemon, "follow", tmp_path / "out", "--replace", model="copy").once()[0]["full"]
    assert follower.once() == [] and everything(model) == everything(client)


def test_a_follower_does_not_go_back_while_its_own_link_is_lost(daemon, client, pair, tmp_path):
    publish, follower = pair
    for _ in range(3):
        publish()
    follower.once()
    copy, served, link = daemon.connect("copy"), everything(client), links(tmp_path / "out")[-1]
    link.rename(tmp_path / "away")
    assert "is missing" in follower.once(status=1)[0]["error"]["message"]
    (tmp_path / "away").rename(link)
    publish()
    sound = (link / "manifest.json").read_bytes()
    (link / "manifest.json").write_bytes(sound[:50])
    assert link.name in follower.once(status=1)[0]["error"]["message"]
    (link / "manifest.json").write_bytes(sound)
    link.rename(tmp_path / "away")
    assert "is missing" in follower.once(status=1)[0]["error"]["message"]
    assert everything(copy) == served
    (tmp_path / "away").rename(link)
    assert [(line["step_count"], line["full"]) for line in follower.once()] == [(4, False)]


def test_a_follower_goes_back_with_a_trainer_that_is_restored(daemon, client, pair, tmp_path):
    publish, follower = pair
    publish()
    client.snapshot("early")
    publish()
    follower.once()
    client.restore("early")
    Embctl(daemon, "publish", tmp_path / "out").once()
    assert [(line["step_count"], line["full"]) for line in follower.once()] == [(1, True)]


def test_a_publisher_of_an_unchanged_model_checks_its_options_and_its_chain(
    daemon, client, pair, tmp_path
):
    publish, follower = pair
    folder = tmp_path / "out"
    for _ in range(2):
        publish()
    assert Embctl(daemon, "publish", folder, "--every-steps", 2).once() == []
    for dtype, message in [("bf16", "name a new folder"), ("fp64", 'not "fp64"')]:
        (refusal,) = Embctl(daemon, "publish", folder, "--dtype", dtype).once(status=1)
        assert message in refusal["error"]["message"]
    shutil.rmtree(links(folder)[0])
    assert [line["full"] for line in Embctl(daemon, "publish", folder).once()] == [True]
    follower.once()
    assert everything(daemon.connect("copy")) == everything(client)


def test_both_report_their_lag_outlast_their_daemon_and_end_on_a_signal(daemon, tmp_path):
    folder, files = tmp_path / "out", [tmp_path / name for name in ("publish", "follow")]

    def gauges(path):
        lines = path.read_text().splitlines() if path.exists() else []
        return {line.split("{")[0]: float(line.split()[1]) for line in lines if line[0] != "#"}

    with (
        Embctl(daemon, "publish", folder, "--every", "0.02", "--metrics", files[0]) as publisher,
        Embctl(daemon, "follow", folder, "--metrics", files[1], model="copy") as follower,
    ):
        wait_until(lambda: "default" in publisher.log, "the publisher to miss its model")
        assert "another embctl" in Embctl(daemon, "publish", folder).once(1)[0]["error"]["message"]
        for step in (1, 2):
            client = daemon.restart().connect()
            train(client, counting_table(client), [1])
            for path in files:
                name = f"embcache_{path.name}_step"
                wait_until(lambda p=path, n=name, s=step: gauges(p).get(n) == s, name)
        now = gauges(files[1])
        assert 0 <= time.time() - now["embcache_follow_link_timestamp_seconds"] < 600
        assert 0 <= now["embcache_follow_lag_seconds"] <= follower.reports[-1]["lag_seconds"] + 60
        for process in (publisher.process, follower.process):
            process.terminate()
            assert process.wait() == -signal.SIGTERM


def test_shards_are_served_only_together_and_as_one_whole_model(daemon, tmp_path):
    shards = [daemon.connect(f"job.{i}") for i in range(2)]
    publishers = [
        Embctl(
            daemon, "publish", tmp_path, "--shard", f"{i}/2", "--every-steps", 2, model=f"job.{i}"
        )
        for i in range(2)
    ]
    follower, copy = Embctl(daemon, "follow", tmp_path, variant="asan"), daemon.connect()

    def steps(*publishing):
        for i, shard in enumerate(shards):
            shard.table(f"embcache.torch: shard {i} of 2", dim=1, optimizer="sgd")
            for _ in range(2):
                train(shard, counting_table(shard), [i])
        for i in publishing:
            publishers[i].once()

    steps(0)
    assert "every shard" in follower.once(status=1)[0]["error"]["message"]
    steps(1, 0)
    steps(1)
    assert [line["step_count"] for line in follower.once()] == [4]
    for shard in shards:
        shard.snapshot("six")
    steps(0)
    assert follower.once() == [] and counts(copy.open_table("counts"), [0, 1]) == [4, 4]
    for shard in shards:
        shard.restore("six")
        train(shard, counting_table(shard), [2], gradient=0)
        train(shard, counting_table(shard), [2], gradient=0)
    publishers[1].once()  # step 8 again, which must not be joined to the other's undone one
    assert follower.once() == []
    steps(0, 1)
    steps(0, 1)
    assert follower.once()[-1]["step_count"] == 12
    assert [info.name for info in copy.tables()] == ["counts"]
    assert counts(copy.open_table("counts"), [0, 1]) == [10, 10]


def test_a_table_that_one_shard_has_whole_is_followed_too(daemon, tmp_path):
    shards, copy = [daemon.connect(f"job.{i}") for i in range(2)], daemon.connect()
    whole = [counting_table(shard, "whole", max_rows=20) for shard in shards][1]
    for turn in range(4):
        train(shards[1], whole, np.arange(8) + 8 * turn)
        shards[0].advance(turn + 1)
        for i in (0, 1, 0):
            pace = "--shard", f"{i}/2", "--every-steps", 1
            Embctl(daemon, "publish", tmp_path, *pace, model=f"job.{i}").once()
        Embctl(daemon, "follow", tmp_path).once()
        assert counts(copy.open_table("whole"), range(40)) == counts(whole, range(40))
    assert len(copy.open_table("whole")) == len(whole) < 32


class Job:
    """Two shards, each of which trains the key that is its number."""

    def __init__(self, daemon, folder):
        self.daemon, self.folder = daemon, folder

    def step(self, *publishing, options=()):
        for i in range(2):
            with self.daemon.connect(f"job.{i}") as shard:
                train(shard, counting_table(shard), [i])
        for i in publishing:
            self.publisher(i, *options).once()

    def publisher(self, i, *options):
        pace = "--shard", f"{i}/2", "--every-steps", 1, *options
        return Embctl(self.daemon, "publish", self.folder, *pace, model=f"job.{i}")

    def follow(self, status=0):
        return Embctl(self.daemon, "follow", self.folder, variant="asan").once(status)


def test_a_shard_that_publishes_late_joins_no_undone_step(daemon, client, tmp_path):
    job, shards = Job(daemon, tmp_path), [daemon.connect(f"job.{i}") for i in range(2)]
    job.step()
    for shard in shards:
        shard.snapshot("early")
    job.step(0)
    for i, shard in enumerate(shards):
        shard.restore("early")
        train(shard, counting_table(shard), [i], gradient=100)
    job.publisher(1).once()
    assert "every shard" in job.follow(status=1)[0]["error"]["message"]
    job.step(0, 1)
    job.follow()
    assert counts(client.open_table("counts"), [0, 1]) == [102, 102]


def test_a_compact_that_rules_a_delta_out_begins_a_chain(daemon, client, pair):
    publish, follower = pair
    publish()
    follower.once()
    counting_table(client).delete([1])
    client.compact()
    assert [publish()["full"] for _ in range(2)] == [True, False]
    follower.once()
    assert everything(daemon.connect("copy")) == everything(client)


def test_labelled_shards_publish_in_int4_and_only_as_what_they_are(daemon, client, tmp_path):
    job = Job(daemon, tmp_path)
    for i in range(2):
        daemon.connect(f"job.{i}").table(f"embcache.torch: shard {i} of 2", dim=1, optimizer="sgd")
    job.step(0, 1, 0, options=("--weights-only", "--dtype", "int4"))
    job.follow()
    assert counts(client.open_table("counts"), [0, 1]) == [1, 1]
    pace = "--shard", "1/3", "--every-steps", 1
    (refusal,) = Embctl(daemon, "publish", tmp_path, *pace, model="job.1").once(status=1)
    assert "holds shard 1 of 2, and --shard is 1/3" in refusal["error"]["message"]


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_follower_lags_while_any_shard_is_ahead(daemon, tmp_path, ahead):
    job, metrics = Job(daemon, tmp_path), tmp_path / ".metrics"
    job.step(0, 1, 0)
    job.step(ahead)
    assert [line["lag_steps"] for line in job.follow()] == [1]
    with Embctl(daemon, "follow", tmp_path, "--metrics", metrics):
        lagging = re.compile(r"lag_seconds\S+ (0\.[5-9]|[1-9])")
        wait_until(lambda: metrics.exists() and lagging.search(metrics.read_text()), "the lag")


def test_the_last_chain_that_all_shards_joined_outlasts_those_of_one(daemon, tmp_path):
    job = Job(daemon, tmp_path)
    job.step(0, 1, 0)
    for _ in range(8):
        job.step(0, options=("--chain", 1))
    assert len({link.name[:6] for link in links(tmp_path)}) == 3
    assert [line["step_count"] for line in job.follow()] == [1]


def test_a_follower_goes_on_when_one_shard_alone_replaces_a_table(daemon, client, tmp_path):
    job = Job(daemon, tmp_path)
    for _ in range(2):
        job.step(0, 1, 0)
    job.follow()
    daemon.connect("job.0").open_table("counts").drop()
    for _ in range(2):
        job.step(0, 1)
    assert [(line["step_count"], line["full"]) for line in job.follow()] == [(3, True), (4, False)]
    assert counts(client.open_table("counts"), [0, 1]) == [2, 4]


def test_shards_that_are_forks_of_one_model_are_refused(daemon, client, tmp_path):
    base, job = daemon.connect("base"), Job(daemon, tmp_path)
    base.snapshot("start")
    for i in range(2):
        base.fork(f"job.{i}", snapshot="start")
    job.step(0, 1, 0)
    assert "forks of one" in job.follow(status=1)[0]["error"]["message"]
    assert client.tables() == []


def test_a_publisher_that_cannot_write_holds_no_trainer_up(daemon, client, tmp_path):
    table, folder = counting_table(client), tmp_path / "out"
    train(client, table, [1])
    prefix = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override"]
    with Embctl(daemon, "publish", folder, "--every-steps", 1, prefix=prefix) as publisher:
        wait_until(lambda: publisher.reports, "a link")
        folder.chmod(0o555)
        held = 0
        for _ in range(6):
            began = time.monotonic()
            train(client, table, [1])
            held += time.monotonic() - began > 1.5  # a hold that is not ended lasts two seconds
            time.sleep(0.15)
        wait_until(lambda: "cannot create" in publisher.log, "its failure")
    assert held <= 1


def test_a_publisher_that_has_stopped_holds_no_trainer_up(daemon, client, tmp_path):
    table = counting_table(client)
    train(client, table, [1])
    with Embctl(daemon, "publish", tmp_path, "--every-steps", 2) as publisher:
        clients = Embctl(daemon, "clients").command

        def requests():
            return sum(
                c["requests"]
                for c in json.loads(subprocess.check_output(clients))
                if c["pid"] == publisher.process.pid
            )

        wait_until(lambda: requests() > 5, "its hold")
        publisher.process.send_signal(signal.SIGSTOP)
        for _ in range(2):
            train(client, table, [1])
        publisher.process.send_signal(signal.SIGCONT)
        train(client, table, [1])
        wait_until(lambda: publisher.reports, "a link")
    assert [step_of(link) for link in links(tmp_path)] == [4]

"""After kill -9 or a power loss, a model opens at its newest commit. `make crashes` runs long."""

import os
import signal

import pytest

import embcache
from harness.campaign import Campaign
from harness.daemon import StartFailed, wait_until
from harness.ledger import History, Job
from harness.power import Power

# Of each kind, shared by four campaigns that can run side by side.
KILLS = -(-int(os.environ.get("EMBCACHE_KILLS", "0")) // 4)
SEED = int(os.environ.get("EMBCACHE_KILL_SEED", "1"))
SMALL = {"cache.size": "1MiB"}
CUDA = pytest.mark.emulator


def powered(make_daemon, settings=SMALL, sabotage=None):
    daemon = make_daemon(settings, variant="check", start=False)
    power = Power(daemon.folder)
    daemon.configure({"storage.path": power.root / "var" / "store"})
    # The journal links to each file, which must not keep recycled files from being written over.
    daemon.env |= power.env | {"EMBC_FAULT_SABOTAGE": f"link-check,{sabotage}"}
    return daemon, power


def run_campaign(campaign, kills):
    campaign.run(kills)
    print(f"\n{kills} kills, {campaign.checks} full checks:", dict(sorted(campaign.kills.items())))
    assert campaign.now.steps > 0
    assert campaign.rows_read > 0
    assert set(campaign.kills) - {"a random time"}


@pytest.mark.parametrize(
    ("device", "host_size", "kills"),
    [
        pytest.param("cpu", 0, 12, id="cpu"),
        pytest.param("cpu", "1MiB", 4, id="cpu-ram"),
        pytest.param("cuda", 0, 4, id="gpu", marks=CUDA),
        pytest.param("cuda", "1MiB", 4, id="gpu-ram", marks=CUDA),
    ],
)
def test_kill_campaign(make_daemon, device, host_size, kills):
    settings = SMALL | {"cache.device": device, "cache.host_size": host_size}
    daemon = make_daemon(settings, variant="check", start=False)
    run_campaign(Campaign(daemon, f"{SEED} {device} {host_size}"), KILLS or kills)


@pytest.mark.parametrize("part", range(4 if KILLS else 1))
def test_power_loss_campaign(make_daemon, part):
    daemon, power = powered(make_daemon)
    run_campaign(Campaign(daemon, SEED + part, power), KILLS or 7)


JOB = Job(rows=64, batch=16)


def train(client, history, steps=1):
    for _ in range(steps):
        JOB.train(client, JOB.tables(client), history.steps)
        history = history.then(history.steps)
    return history


def die_in(daemon, call):
    with pytest.raises(embcache.DisconnectedError):
        call()
    assert daemon.wait() == -signal.SIGKILL


def after_a_commit(daemon, power):
    client = daemon.start().connect()
    history = train(client, History(JOB))
    client.commit()
    daemon.kill()
    power.cut()
    return [history]


def when_a_rename_outruns_new_files(daemon, power):
    client = daemon.start(env={"EMBC_FAULT_KILL": "commit.renamed:1"}).connect()
    history = train(client, History(JOB))
    die_in(daemon, client.commit)
    power.cut(lambda change, _: change == "replaced")
    return [History(JOB), history]


def when_a_sweep_outruns_a_rename(daemon, power):
    client = daemon.start(env={"EMBC_FAULT_KILL": "commit.renamed:3"}).connect()
    early = train(client, History(JOB))
    client.snapshot("early")
    late = train(client, early)
    client.commit()
    die_in(daemon, lambda: client.restore("early"))
    client = daemon.start().connect()
    wait_until(
        lambda: len([*daemon.store.rglob("*.sst")]) == client.stats()["sst_files"], "the sweep"
    )
    daemon.kill()
    power.cut(lambda change, _: change == "removed")
    return [early, late]


def when_a_model_outruns_its_files(daemon, power):
    die_in(daemon, daemon.start(env={"EMBC_FAULT_KILL": "model.renamed:1"}).connect)
    power.cut(lambda _, name: name == "default")
    return [History(JOB)]


def opens_whole(make_daemon, story, sabotage=None):
    daemon, power = powered(make_daemon, sabotage=sabotage)
    allowed = {history.steps: history for history in story(daemon, power)}
    try:
        client = daemon.start().connect()
        allowed[client.step_count].check(client)
    except (StartFailed, embcache.CorruptError, KeyError):
        return False
    return True


SYNCS = {
    "sync-store": after_a_commit,
    "sync-format": after_a_commit,
    "sync-owner": after_a_commit,
    "sync-new-model": when_a_model_outruns_its_files,
    "sync-models": after_a_commit,
    "sync-sst": after_a_commit,
    "sync-run-names": when_a_rename_outruns_new_files,
    "sync-commit": after_a_commit,
    "sync-rename": after_a_commit,
    "sync-open": when_a_sweep_outruns_a_rename,
}


@pytest.mark.parametrize("story", dict.fromkeys(SYNCS.values()))
def test_power_loss_leaves_a_whole_commit(make_daemon, story):
    assert opens_whole(make_daemon, story)


@pytest.mark.parametrize("sync", SYNCS)
def test_power_loss_shows_each_sync_that_is_taken_out(make_daemon, sync):
    assert not opens_whole(make_daemon, SYNCS[sync], sync)


@pytest.mark.parametrize("point", ["model.drafted", "model.dropping"])
def test_a_model_is_made_and_dropped_whole_or_not_at_all(make_daemon, point):
    daemon = make_daemon(variant="check", env={"EMBC_FAULT_KILL": f"{point}:1"})
    die_in(daemon, lambda: daemon.connect().drop_model())
    daemon.start(env={"EMBC_FAULT_KILL": None})
    assert list((daemon.store / "models").iterdir()) == []
    assert daemon.connect().step_count == 0

"""Rows and dense state are saved together, and never silently come apart."""

import copy
import shutil

import pytest
import torch
from torch import nn

import embcache
from embcache.torch import Checkpoints, Embedding
from harness.twins import Trainer, assert_same, declare, keys_for, rows_of


class Run:
    """A job whose every part has state: a scheduler, a scaler and the random generator."""

    def __init__(self, client, folder, **options):
        self.trainer = t = Trainer.cached(declare(client, optimizer="adam"))
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(t.sparse, 7)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2, growth_factor=3.0)
        parts = dict(sparse=t.sparse, dense=t.dense, scheduler=self.scheduler, scaler=self.scaler)
        self.checkpoints = Checkpoints(folder, t.model, **parts, **options)
        torch.manual_seed(1)

    @property
    def table(self):
        return self.trainer.model.bag.table

    def train(self, steps):
        t = self.trainer
        for _ in range(steps):
            t.zero_grad()
            self.scaler.scale(t.model(keys_for(int(torch.randint(1000, ()))))).backward()
            self.scaler.step(t.sparse)
            self.scaler.step(t.dense)
            self.scaler.update()
            self.scheduler.step()
        return self

    def state(self):
        moments = [rows_of(self.table, array=name) for name in ("exp_avg", "exp_avg_sq")]
        return [*self.trainer.weights(), *moments, self.table.step, len(self.table)]


@pytest.fixture
def undisturbed(daemon, tmp_path):
    return Run(daemon.connect("undisturbed"), tmp_path / "unused").train(6).state()


def test_resuming_after_a_crash_gives_the_same_bits(daemon, undisturbed, tmp_path):
    run = Run(daemon.connect(), tmp_path)
    assert run.checkpoints.restore() is None
    run.train(3).checkpoints.save(step=3, note={"any": [1, "value"]})
    run.train(2).table.client.commit()  # the store is now ahead of the checkpoint
    daemon.kill()
    run = Run(daemon.start().connect(), tmp_path)
    assert run.checkpoints.restore() == {"step": 3, "note": {"any": [1, "value"]}}
    assert_same(run.train(3).state(), undisturbed)


@pytest.mark.parametrize("portable", [False, True])
def test_going_back_in_mid_step_forgets_all_since(client, undisturbed, tmp_path, portable):
    run = Run(client, tmp_path)
    first = run.train(3).checkpoints.save(portable=portable)
    if portable:
        client.delete_snapshot(client.snapshots()[0].name)
    run.train(4).checkpoints.save()
    run.trainer.model(keys_for(0)).backward()
    run.checkpoints.restore(first)
    run.trainer.step()
    assert_same(run.train(3).state(), undisturbed)


def test_portable_checkpoint_needs_no_store(make_daemon, client, undisturbed, tmp_path):
    Run(client, tmp_path / "here").train(3).checkpoints.save(portable=True)
    run = Run(make_daemon().connect(), (tmp_path / "here").rename(tmp_path / "moved"))
    assert run.checkpoints.restore() == {}
    assert_same(run.train(3).state(), undisturbed)


def test_last_few_are_kept_and_nothing_else_is_removed(client, tmp_path):
    client.snapshot("mine")
    (tmp_path / "notes").mkdir()
    run = Run(client, tmp_path, keep=3)
    saved = [run.train(1).checkpoints.save() for _ in range(5)]
    assert run.checkpoints.list() == saved[2:]
    assert sorted(tmp_path.iterdir()) == [*saved[2:], tmp_path / "notes"]
    assert [snapshot.step_count for snapshot in client.snapshots()] == [0, 3, 4, 5]


def test_save_that_fails_half_way_is_ignored_and_then_cleared_away(client, tmp_path):
    run = Run(client, tmp_path)
    run.train(1).checkpoints.save(step=1)
    with pytest.raises(embcache.InvalidError, match="progress cannot be saved"):
        run.train(1).checkpoints.save(step=lambda: 2)
    assert run.checkpoints.restore() == {"step": 1}
    run.train(2).checkpoints.save()
    assert [snapshot.step_count for snapshot in client.snapshots()] == [1, 3]
    assert len(list(tmp_path.iterdir())) == 2


def truncate(pattern):
    def damage(run, folder):
        (path,) = folder.glob(pattern)
        path.write_bytes(path.read_bytes()[:20])

    return damage


def lose_snapshot(run, folder):
    run.table.client.delete_snapshot(run.table.client.snapshots()[0].name)


def lose_rows(run, folder):
    lose_snapshot(run, folder)
    shutil.rmtree(folder / "rows-0")


def cut_rows(run, folder):
    lose_snapshot(run, folder)
    path = max((folder / "rows-0").iterdir(), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[:-1])


def grow_model(run, folder):
    run.trainer.model.extra = nn.Linear(1, 1)


DAMAGE = [
    (truncate("embcache.json"), False, "embcache.json is damaged"),
    (truncate("*.distcp"), False, "checkpoint .*000001"),
    (truncate(".metadata"), False, "checkpoint .*000001"),
    (lose_snapshot, False, "not portable, and shard 0 has no snapshot"),
    (lose_rows, True, "rows of saved shard 0 are missing"),
    (cut_rows, True, "rows-0"),
    (grow_model, False, "model.extra"),
]


@pytest.mark.parametrize(("damage", "portable", "message"), DAMAGE)
def test_unusable_checkpoint_is_named_and_changes_nothing(
    client, tmp_path, damage, portable, message
):
    run = Run(client, tmp_path)
    folder = run.train(1).checkpoints.save(portable=portable)
    before = run.train(1).state()
    damage(run, folder)
    with pytest.raises(embcache.Error, match=message):
        run.checkpoints.restore()
    assert_same(run.state(), before)


def test_checkpoint_with_a_layer_that_the_model_lacks_is_refused(client, tmp_path):
    t = Trainer.cached(declare(client))
    t.model.extra = nn.Linear(1, 1)
    Checkpoints(tmp_path, t.model).save()
    del t.model.extra
    t.train([0])
    with pytest.raises(embcache.ConflictError, match=r"model\.extra\.bias.* which the model lacks"):
        Checkpoints(tmp_path, t.model).restore()
    assert client.step_count == 1


def test_frozen_parameters_can_be_left_out(client, tmp_path):
    t = Trainer.cached(declare(client))
    t.model.base = nn.Linear(512, 512).requires_grad_(False)
    checkpoints = Checkpoints(tmp_path, t.model, save_frozen=False)
    folder, expected = checkpoints.save(), t.weights()
    assert sum(path.stat().st_size for path in folder.iterdir()) < 512 * 512
    t.train([0])
    t.model.base.weight.fill_(3.0)
    checkpoints.restore()
    assert_same([*t.weights(), t.model.base.weight.unique().item()], [*expected, 3.0])


def test_evaluator_that_follows_the_advice_leaves_the_trainer_alone(daemon, client, tmp_path):
    t = Trainer.cached(declare(client))
    t.train([0])
    client.snapshot("saved")
    state, expected = copy.deepcopy(t.model.state_dict()), t.weights()
    t.train([1])
    with pytest.raises(embcache.ConflictError, match=r"To evaluate .* embcache.connect\(snapshot"):
        Trainer.cached(declare(daemon.connect())).model.load_state_dict(state)
    evaluator = Trainer.cached(declare(embcache.connect(daemon.socket, snapshot="saved")))
    evaluator.model.load_state_dict(state)
    assert_same(evaluator.weights(), expected)
    t.train([2])
    assert client.step_count == 3


def test_checkpoint_is_evaluated_while_its_job_trains_on_and_prunes_it(client, tmp_path):
    run, expected, folders = Run(client, tmp_path), [], []
    for epoch in range(2):
        folders.append(run.train(2).checkpoints.save(epoch=epoch))
        expected.append(copy.deepcopy(run.trainer.weights()))
    evaluators = []
    for epoch, path in enumerate([folders[0], tmp_path]):
        evaluators.append(
            Trainer.cached(declare(Checkpoints.connect(path, client), optimizer="adam"))
        )
        checkpoints, generator = Checkpoints(tmp_path, evaluators[-1].model), torch.get_rng_state()
        assert checkpoints.restore() == {"epoch": epoch}
        assert torch.equal(torch.get_rng_state(), generator)
        with pytest.raises(embcache.ConflictError, match="not that of a checkpoint"):
            checkpoints.restore(folders[1 - epoch])
        with pytest.raises(embcache.DeniedError):
            checkpoints.save()
    for _ in range(2):
        run.train(1).checkpoints.save()
    assert client.step_count == 6 and not any(folder.exists() for folder in folders)
    for evaluator, weights in zip(evaluators, expected):
        assert_same(evaluator.weights(), weights)
    with pytest.raises(embcache.NotFoundError, match="not a complete checkpoint"):
        Checkpoints.connect(tmp_path / "nothing", client)


def test_checkpoint_of_a_table_declared_otherwise_is_refused(daemon, client, tmp_path):
    Checkpoints(tmp_path, Embedding(declare(client))).save(portable=True)
    other = Embedding(declare(daemon.connect("other"), dim=3))
    with pytest.raises(embcache.ConflictError, match='"rows" has dim 3, but .* has dim 8'):
        Checkpoints(tmp_path, other).restore()


def test_trained_rows_without_a_checkpoint_are_not_taken_for_a_fresh_start(client, tmp_path):
    with pytest.raises(
        embcache.ConflictError, match='no checkpoint, but table "rows" is at step 2'
    ):
        Run(client, tmp_path).train(2).checkpoints.restore()


def test_state_dict_loads_only_onto_the_rows_that_it_was_saved_with(client, tmp_path):
    t = Trainer.cached(declare(client))
    t.train([0])
    client.snapshot("before")
    t.train([1])
    client.snapshot("saved")
    torch.save([t.model.state_dict(), t.sparse.state_dict()], tmp_path / "state")
    model_state, optimizer_state = torch.load(tmp_path / "state", weights_only=True)
    expected = t.weights()

    t.train([2])
    for strict in (True, False):
        with pytest.raises(embcache.ConflictError, match="at step 2, but the table is at step 3"):
            t.model.load_state_dict(model_state, strict=strict)
    with pytest.raises(embcache.ConflictError, match="Restore the snapshot"):
        t.sparse.load_state_dict(optimizer_state)

    client.restore("before")
    t.train([2])
    with pytest.raises(embcache.ConflictError, match="at step 2, but has other rows"):
        t.model.load_state_dict(model_state)

    client.restore("saved")
    t.model.load_state_dict(model_state, assign=True)
    t.sparse.load_state_dict(optimizer_state)
    assert_same(t.weights(), expected)


def test_plain_torchs_weight_is_never_dropped_in_silence(client):
    table = declare(client)
    ours, theirs = Trainer.cached(table).model, Trainer.plain(table).model
    with pytest.raises(embcache.InvalidError, match="bag.weight.*from_pretrained"):
        ours.load_state_dict(theirs.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="Missing key.*bag.weight"):
        theirs.load_state_dict(ours.state_dict())

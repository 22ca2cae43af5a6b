"""snapshot_on_save(): state_dict() and load_state_dict() stand for the rows too."""

import copy
import warnings

import pytest
import torch

import embcache
from embcache.torch import Checkpoints, Embedding, snapshot_on_save
from harness.twins import DIM, Trainer, assert_same, declare, rows_of


@pytest.fixture
def t(client):
    trainer = Trainer.cached(declare(client))
    trainer.model.second = Embedding(declare(client, "second"))
    snapshot_on_save(trainer.model, keep=2)
    return trainer


def save(t, seed):
    t.train([seed])
    return copy.deepcopy(t.model.state_dict()), t.weights()


def assert_loads(t, saved):
    t.model.load_state_dict(saved[0])
    assert_same(t.weights(), saved[1])


def test_state_survives_a_crash_and_names_its_own_history(daemon, t):
    first, second = save(t, 0), save(t, 1)
    assert_loads(t, first)
    other = save(t, 2)  # at the same step as the second
    daemon.kill()
    t = Trainer.cached(declare(client := daemon.start().connect()))
    t.model.second = Embedding(declare(client, "second"))
    with pytest.raises(embcache.ConflictError, match='Restore the snapshot "state_dict-'):
        t.model.load_state_dict(second[0])
    snapshot_on_save(t.model)
    for saved in (second, other, first):
        assert_loads(t, saved)


def test_calls_with_no_change_between_them_make_one_snapshot(daemon, client, t):
    table = t.model.bag.table
    changes = [
        lambda: t.train([0]),
        lambda: table.write([0], torch.ones(1, DIM)),
        lambda: daemon.connect().open_table("rows").write([0], torch.zeros(1, DIM)),
    ]
    names = set()
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(3):
            t.model.state_dict()
            t.model.bag(torch.arange(1000).view(-1, 1))
            names |= {snapshot.name for snapshot in client.snapshots()}
        assert len(names) == count


def test_last_few_are_kept_and_an_older_one_raises_with_that_cause(client, t):
    client.snapshot("mine")
    saves = [save(t, seed) for seed in range(4)]
    t.train([4])
    assert [snapshot.step_count for snapshot in client.snapshots()] == [0, 3, 4]
    with pytest.raises(embcache.NotFoundError, match="keeps only the last 2"):
        t.model.load_state_dict(saves[1][0])
    assert client.step_count == 5
    for saved in saves[2:]:
        assert_loads(t, saved)


@pytest.mark.parametrize("in_place", [False, True])
def test_fetching_a_template_loses_no_snapshot(client, t, in_place):
    saves = [save(t, seed) for seed in range(2)]
    for seed in range(5):
        t.train([seed])
        template, (state, weights) = t.model.state_dict(), saves[seed % 2]
        for key in template:
            template[key] = template[key].copy_(state[key]) if in_place else state[key]
        assert_loads(t, (template, weights))
    assert len(client.snapshots()) <= (2 if in_place else 5)


def test_last_save_stays_when_the_best_is_loaded_after_it(t):
    best, last = save(t, 0), save(t, 1)
    assert_loads(t, best)
    t.train([2])
    assert_loads(t, last)


def test_reading_into_the_state_without_loading_it_raises_at_the_next_step(t):
    state, _ = save(t, 0)
    t.train([1])
    for key, tensor in t.model.state_dict().items():
        tensor.copy_(state[key])
    with pytest.raises(embcache.ConflictError, match="but not the rows"):
        t.train([2])


def test_optimizer_whose_model_was_never_loaded_raises_at_its_step(t):
    state = t.sparse.state_dict()
    t.train([0])
    t.sparse.load_state_dict(state)
    start = rows_of(t.model.bag.table)
    with pytest.raises(embcache.ConflictError, match="at step 0, but the table is at step 1"):
        t.train([1])
    assert_same(rows_of(t.model.bag.table), start)


def test_saving_rows_that_are_in_no_snapshot_warns_once(client, tmp_path):
    t = Trainer.cached(declare(client))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        t.model.state_dict()
        t.train([0])
        Checkpoints(tmp_path, t.model).save()
        t.model.state_dict()
        assert not [w for w in seen if "snapshot_on_save" in str(w.message)]
        for seed in range(2):
            t.train([seed])
            t.model.state_dict()
    assert len([w for w in seen if "snapshot_on_save" in str(w.message)]) == 1

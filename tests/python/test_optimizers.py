"""The library's description of each optimizer, against the reference and the manual."""

import re

import numpy as np
import pytest

import embcache
from embcache._optimizers import optimizer_traits
from embcache._records import _names
from harness import builds, reference
from harness.training import train


def test_the_reference_and_the_manual_have_every_optimizer_of_the_library(client):
    described = {
        name: {
            state: "row" if rowwise else "element"
            for state, rowwise in optimizer_traits(number).states.items()
        }
        for number, name in enumerate(_names("optimizer"))
    }
    assert described == reference.STATES
    manual = (builds.ROOT / "docs/optimizers.md").read_text()
    table = manual[manual.index("| `optimizer` |") : manual.index("| Hyperparameter |")]
    assert re.findall(r"^\| `(\w+)` ", table, re.MULTILINE)[1:] == list(described)


def test_only_the_states_that_hold_squares_refuse_a_negative_value(client):
    for optimizer, states in reference.STATES.items():
        table = client.table(optimizer, dim=1, optimizer=optimizer)
        rows = table.read([1])
        for state, kind in states.items():
            assert rows[state].shape == ((1,) if kind == "row" else (1, 1))
            negative = {**rows, state: np.full_like(rows[state], -1)}
            if state in ("sum", "exp_avg_sq"):
                with pytest.raises(embcache.InvalidError, match=state):
                    table.write([1], **negative)
            else:
                table.write([1], **negative)
                assert table.read([1])[state] == -1


FTRL_SETTINGS = [
    {},
    {"l1": 0.4, "l2": 0.3},
    {"l1": 0.05, "ftrl_beta": 1.0, "weight_decay": 0.1},
]


@pytest.mark.parametrize("settings", FTRL_SETTINGS)
def test_ftrl_follows_keras(client, monkeypatch, tmp_path, settings):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    keras = pytest.importorskip("keras")
    keys, random = np.arange(20), np.random.default_rng(0)
    table = client.table("t", dim=37, optimizer="ftrl", init_scale=0.5, initial_accumulator=0.1)
    variable = keras.Variable(table.read(keys)["weight"])
    optimizer = keras.optimizers.Ftrl(
        0.05,
        l1_regularization_strength=settings.get("l1", 0.0),
        l2_regularization_strength=settings.get("l2", 0.0),
        beta=settings.get("ftrl_beta", 0.0),
        weight_decay=settings.get("weight_decay"),
    )
    for _ in range(40):
        gradient = random.normal(0, 0.2, (20, 37)).astype(np.float32)
        optimizer.apply([keras.ops.convert_to_tensor(gradient)], [variable])
        batch = client.lookup([embcache.Feature(table, keys, pooling="none")])
        client.step([(batch, [gradient])], lr=0.05, **settings)
    rows = table.read(keys)
    _, _, accumulator, linear = optimizer.variables
    for name, theirs in {"weight": variable, "sum": accumulator, "linear": linear}.items():
        np.testing.assert_allclose(rows[name], theirs.value.detach(), rtol=1e-4, atol=1e-5)
    assert (rows["weight"] == 0).any() == ("l1" in settings)


def test_ftrl_keeps_its_rows_at_rate_zero_and_takes_zero_over_zero_as_zero(client):
    table = client.table("t", dim=3, optimizer="ftrl")
    before = table.read([1])
    train(client, table, [1], 1.0, lr=0.0, max_norm=1e-6)
    reference.assert_same_bits(table.read([1]), before)
    for key, gradient in enumerate([0.0, 1e-30], 2):
        train(client, table, [key], gradient, lr=0.1)
        assert (table.read([key])["weight"] == 0).all()


@pytest.mark.parametrize("optimizer", ["adam", "partial_rowwise_adam", "sparse_adam"])
def test_with_per_row_step_a_row_moves_as_if_it_had_the_table_to_itself(client, optimizer):
    shared = client.table("shared", dim=20, optimizer=optimizer, init="zeros", per_row_step=True)
    alone = client.table("alone", dim=20, optimizer=optimizer, init="zeros")
    for step in range(60):
        train(client, shared, [1, 2] if step % 7 == 6 else [1], 1e-3 * step, lr=0.1, eps=1e-3)
        if step % 7 == 6:
            train(client, alone, [2], 1e-3 * step, lr=0.1, eps=1e-3)
    rows = shared.read([2, 1, 3])
    assert rows.pop("step").tolist() == [8, 60, 0]
    for name, expected in alone.read([2]).items():
        np.testing.assert_allclose(rows[name][:1], expected, rtol=1e-5)


def test_new_states_and_options_survive_a_restart_and_a_backup(daemon, tmp_path):
    def contents(client):
        return {info.name: (info, *client.open_table(info.name).scan()) for info in client.tables()}

    client = daemon.connect()
    for table in (
        client.table("wide", dim=4096, optimizer="adam", per_row_step=True),
        client.table("ftrl", dim=5, optimizer="ftrl", state_dtype="bf16"),
    ):
        train(client, table, range(9))
        train(client, table, range(4))
    before = contents(client)
    assert before["wide"][1]["step"].tolist() == [2] * 4 + [1] * 5
    client.export(tmp_path / "backup")
    daemon.stop()
    daemon.start()
    copy = daemon.connect("copy")
    copy.import_(tmp_path / "backup")
    np.testing.assert_equal(contents(daemon.connect()), before)
    np.testing.assert_equal(contents(copy), before)


def test_bad_options_are_refused_by_name_and_change_nothing(client):
    for options, name in [
        ({"optimizer": "sgd", "per_row_step": True}, "per_row_step"),
        ({"optimizer": "ftrl", "per_row_step": True}, "per_row_step"),
        ({"optimizer": "adam", "per_row_step": "yes"}, "per_row_step"),
    ]:
        with pytest.raises(embcache.InvalidError, match=name):
            client.table("t", dim=2, **options)
    assert client.tables() == []
    client.table("adam", dim=2, optimizer="adam", per_row_step=True)
    with pytest.raises(embcache.ConflictError, match="per_row_step 1, but 0"):
        client.table("adam", dim=2, optimizer="adam")
    table = client.table("t", dim=2, optimizer="ftrl")
    for name in ("l1", "l2", "ftrl_beta"):
        for value in (-1, np.nan, np.inf, "1"):
            with pytest.raises(embcache.InvalidError, match=name):
                train(client, table, [1], **{name: value})
    assert (len(table), client.step_count) == (0, 0)

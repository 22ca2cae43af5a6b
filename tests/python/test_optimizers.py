"""The library's description of each optimizer, against the reference and the manual."""

import re

import numpy as np
import pytest

import embcache
from embcache._optimizers import optimizer_traits
from embcache._records import _names
from harness import builds, reference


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

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reweigh import BanditLog

GOOD = {
    "contexts": np.arange(8.0).reshape(4, 2),
    "actions": [0, 1, 1, 0],
    "rewards": [1.0, 0.0, -2.0, 3.0],
    "probabilities": [[0.5, 0.5, 0], [0.2, 0.7, 0.1], [0.1, 0.9, 0], [1, 0, 0]],
}


def test_propensities_are_the_played_actions_probabilities():
    log = BanditLog(**GOOD)
    assert log.propensities.tolist() == [0.5, 0.7, 0.9, 1]
    assert (log.n_actions, log.action_labels, log.feature_names) == (3, (0, 1, 2), ("x0", "x1"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"probabilities": None}, "never guessed"),
        ({"probabilities": None, "propensities": [1, 0, 1, 1]}, r"row 1: the propensity"),
        ({"probabilities": None, "propensities": [1, 1, 1.2, 1]}, r"row 2: the propensity"),
        ({"probabilities": None, "propensities": [1, 1, 1, np.nan]}, r"row 3: the propensity"),
        ({"propensities": [0.5, 0.6, 0.9, 1]}, "row 1: .* probabilities say 0.7"),
        ({"probabilities": [[0.5, 0.4, 0]] * 4}, "row 0: .* not a distribution"),
        ({"probabilities": [[1.5, -0.5, 0]] * 4}, "row 0: .* not a distribution"),
        ({"rewards": [1, np.inf, 0, 0]}, "row 1: the reward"),
        ({"rewards": [1, 2]}, "rewards must have shape"),
        ({"actions": [0, 3, 0, 0]}, "row 1: action 3"),
        ({"actions": [0, 0.5, 0, 0]}, "row 1: actions must be whole"),
        ({"actions": ["a", "b", "a", "b"]}, "indices into action_labels"),
        ({"actions": [2, 1, 1, 0]}, "row 0: the propensity"),
        ({"masks": [[1, 0, 1]] * 4}, "row 1: .* mask forbids"),
        ({"batches": [0, 1, 0, 1]}, "row 2: batch 0 follows 1"),
        ({"contexts": [[0, np.inf]] * 4}, "row 0: context column 1"),
        ({"contexts": np.zeros((3, 2))}, "3 contexts for 4 actions"),
        ({"action_labels": [1, "1", 2]}, "'1' appears 2 times"),
        ({"feature_names": ["a", "a"]}, "'a' appears 2 times"),
        ({"actions": []}, "empty"),
    ],
)
def test_bad_input_is_refused_with_its_row(change, message):
    with pytest.raises(ValueError, match=message):
        BanditLog(**GOOD | change)


def test_a_log_is_frozen_and_leaves_the_callers_arrays_alone():
    rewards = np.zeros(4)
    log = BanditLog(**GOOD | {"rewards": rewards})
    rewards[0] = 9
    assert log.rewards[0] == 0
    with pytest.raises(ValueError, match="read-only"):
        log.rewards[0] = 1
    with pytest.raises(AttributeError):
        log.rewards = rewards


@given(st.integers(-6, 6), st.integers(-6, 6), st.integers(1, 5))
def test_slices_and_blocks_keep_identity_and_round_numbers(start, stop, size):
    log = BanditLog(**GOOD, action_labels=["a", "b", "c"])
    part, expected = log[start:stop], list(range(4))[start:stop]
    assert (part.run_id, part.action_labels) == (log.run_id, ("a", "b", "c"))
    assert part.rewards.tolist() == GOOD["rewards"][start:stop]
    assert [block.first_round for block in part.blocks(size)] == expected[::size]


@pytest.mark.parametrize("rows", [slice(None, None, 2), 1, np.array([2, 1]), np.ones(4, bool)])
def test_rows_cannot_be_reordered_or_thinned(rows):
    with pytest.raises(ValueError, match="time order"):
        BanditLog(**GOOD)[rows]


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_stay_raw(frame):
    columns = {"age": [30.0, None, 50.0, 20.0], "city": ["Oslo", "Lima", None, "Oslo"]}
    log = BanditLog(**GOOD | {"contexts": frame(columns)})
    assert log.contexts["city"].tolist() == columns["city"]
    np.testing.assert_array_equal(log.contexts["age"], [30, np.nan, 50, 20])
    assert log[3:].categories == {"city": ("Lima", "Oslo")}
    assert log.contexts[0, 1] == "Oslo"


def test_a_log_travels_to_worker_processes():
    assert pickle.loads(pickle.dumps(BanditLog(**GOOD)[1:])).first_round == 1


def test_notebook_view_escapes_names():
    html = BanditLog(**GOOD, feature_names=["<b>", "y"], action_labels=["<i>", 1, 2])._repr_html_()
    assert "&lt;b&gt;" in html
    assert "<i>" not in html

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reweigh
from reweigh.evaluation import TreeLearner, learn
from reweigh.evaluation.learners.tree._sql import case_expression

LABELS = np.array(["it's", "'; DROP TABLE rows; --", "日本"])
TOWNS = ["Paris", "O'Neil", "01234", "a\\b", None]


def table(rng, rows, towns):
    spend = np.where(rng.random(rows) < 0.2, np.nan, rng.normal(size=rows).round(1) / 3)
    towns = pd.Series(rng.choice(np.array(towns, dtype=object), rows), dtype=object)
    return pd.DataFrame({'last "spend"': spend, "select": towns, "member": rng.random(rows) < 0.5})


@settings(max_examples=25, deadline=None, derandomize=True)
@given(seed=st.integers(0, 9999), depth=st.integers(1, 3), numbered=st.booleans())
@pytest.mark.filterwarnings("ignore:.*are new to the policy")
def test_duckdb_gives_the_very_actions_of_predict(seed, depth, numbered):
    rng = np.random.default_rng(seed)
    played = rng.integers(3, size=90)
    outcomes = {"action": played if numbered else LABELS[played], "reward": rng.normal(size=90)}
    log = reweigh.read_log(table(rng, 90, TOWNS).assign(**outcomes), propensity="1/3")
    policy = learn(log, TreeLearner(depth), scores="is")
    rows = table(rng, 300, [*TOWNS, "Lyon", "PARIS", " paris", "1234"])
    served = (
        duckdb.connect().register("rows", rows).sql(f"SELECT {case_expression(policy)} FROM rows")
    )
    assert [action for (action,) in served.fetchall()] == policy.predict(rows).tolist()


def test_only_a_tree_can_be_exported():
    log = reweigh.BanditLog(None, [0, 1] * 20, np.arange(40.0) % 3, propensities=[0.5] * 40)
    with pytest.raises(ValueError, match="--learner tree"):
        case_expression(learn(log, "softmax"))

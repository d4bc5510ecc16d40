"""Categories as they arrive when a policy is served: respelled, new, or one row at a time."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reweigh import BanditLog
from reweigh.data.columns import as_columns
from reweigh.evaluation import TreeLearner, compare, evaluate, learn
from reweigh.models.features import CategoryFeature, NumberFeature
from reweigh.models.featurizer import Featurizer, NewValues

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def log_of(cities, codes, seed=0):
    """Action 1 pays in the first city, 2 elsewhere under the first code, and otherwise 0 does."""
    rng = np.random.default_rng(seed)
    city, code, actions = (
        rng.integers(2, size=600),
        rng.integers(2, size=600),
        rng.integers(3, size=600),
    )
    best = np.where(city == 0, 1, np.where(code == 0, 2, 0))
    contexts = {"city": np.array(cities)[city], "code": np.array(codes)[code]}
    return BanditLog(contexts, actions, 1.0 * (actions == best), np.full((600, 3), 1 / 3))


@pytest.fixture(scope="module")
def policy():
    return learn(log_of(["Paris", "Rome"], ["01234", "75001"]), TreeLearner(depth=2), scores="is")


def test_another_spelling_gives_the_clean_result(policy):
    clean = log_of(["Paris", "Rome"], ["01234", "75001"], seed=1)
    respelled = log_of(["PARIS", " rome"], [1234, 75001], seed=1)
    assert policy.predict(respelled.contexts).tolist() == policy.predict(clean.contexts).tolist()
    found = evaluate(policy, respelled, method="snips")
    assert (found.value, [w for w in found.warnings if "new to" in w]) == (1, [])


def test_a_spelling_that_fits_two_categories_is_new():
    encoder = Featurizer([CategoryFeature("c", ["US", "us", "007", "7", "True"])])
    encoded = encoder.transform({"c": ["us", "Us", "7", "07", "TRUE"]})
    assert [row.nonzero()[0].tolist() for row in encoded] == [[1], [], [3], [], [4]]
    assert encoder.transform({"c": [True, False]})[:, 4].tolist() == [1, 0]


def test_many_new_values_are_warned_of(policy):
    log = log_of(["Paris, FR", "Rome"], ["01234", "75001"], seed=1)
    said = "% of the values in column 'city' are new to the {}, such as 'Paris, FR'"
    with pytest.warns(UserWarning, match=said.format("policy")):
        policy.predict(log.contexts)
    assert any(said.format("policy") in each for each in evaluate(policy, log).warnings)
    against = compare("uniform", log, baseline=policy)
    assert any(said.format("baseline") in each for each in against.warnings)


@pytest.mark.parametrize("rounds", [100, 3000])
@pytest.mark.parametrize("categories", [5, 80, 400, 10**6])
def test_the_usual_trickle_of_rare_categories_is_not(categories, rounds):
    rng = np.random.default_rng(0)
    for _ in range(10):
        seen, served = (
            as_columns({"c": [f"v{v}" for v in rng.zipf(1.3, size) % categories]})
            for size in (rounds, 500)
        )
        assert NewValues(Featurizer.fit(seen)).add(served).warnings() == []


ROWS = st.fixed_dictionaries(
    {
        "city": st.sampled_from(["Paris", "PARIS", "Oslo", None]),
        "age": st.sampled_from([31, 2.5, True, None, "40"]),
        "code": st.sampled_from([1234, "01234", 7.0, None]),
    }
)


@given(ROWS, st.sampled_from([list, pd.DataFrame, pl.DataFrame, pa.Table.from_pylist]))
def test_one_row_is_encoded_as_it_is_among_others(row, table):
    code, age = CategoryFeature("code", ["01234", "7"], True), NumberFeature("age", 35.0, True)
    encoder = Featurizer([code, age, CategoryFeature("city", ["Paris", "Rome"])])
    among = encoder.transform(table([row, row]))[:1]
    np.testing.assert_array_equal(encoder.transform(table([row])), among)

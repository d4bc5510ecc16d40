import gymnasium as gym
import numpy as np
import pytest

import reweigh
from reweigh.agents import Uniform

MUSHROOMS = {"smell": ["none", "foul", "none", "foul"], "target": ["edible", "poisonous"] * 2}
EATING = {"edible": {"eat": 5, "pass": 0}, "poisonous": {"eat": [5, -35], "pass": 0}}


def table(data, **settings):
    return gym.make("reweigh/Table-v0", data=data, holdout=0, **settings)


def test_one_pass_serves_every_row_once_in_the_seeds_order():
    env = table({"row": np.arange(50), "target": np.arange(50) % 3}, replace=False)
    first, again, other = (
        reweigh.collect(env, Uniform(3), rounds=50, seed=seed) for seed in (0, 0, 1)
    )
    assert sorted(first.contexts[:, 0]) == list(range(50))
    assert (first.contexts == again.contexts).all()
    assert (first.contexts != other.contexts).any()
    np.testing.assert_array_equal(first.rewards, first.actions == first.contexts[:, 0] % 3)
    with pytest.warns(UserWarning, match="served once"):
        reweigh.collect(env, Uniform(3), rounds=51)


@pytest.mark.parametrize("payoffs", [["low", "high"], "low,high", [[1, 0], [2, 5], [3, 1]]])
def test_each_action_may_have_its_own_payoff(payoffs):
    columns = {"low": [1, 2, 3], "high": [0, 5, 1]} if isinstance(payoffs[0], str) else {}
    env = table({"x": [0, 1, 2], **columns}, payoffs=payoffs)
    log = reweigh.collect(env, Uniform(2), rounds=60)
    paid = np.array([[1, 0], [2, 5], [3, 1]])
    assert log.feature_names == ("x",)
    np.testing.assert_array_equal(log.rewards, paid[log.contexts[:, 0].astype(int), log.actions])
    assert env.unwrapped.optimal_value == pytest.approx(3)


def test_payoffs_by_class_give_the_mushroom_bandit():
    env = table(MUSHROOMS, payoffs=EATING)
    assert env.unwrapped.optimal_value == pytest.approx(2.5)
    assert env.unwrapped.value("uniform") == pytest.approx(-2.5)
    log = reweigh.collect(env, Uniform(2), rounds=4_000)
    assert log.action_labels == ("eat", "pass")
    assert (log.rewards == -35).mean() == pytest.approx(1 / 8, abs=4 * np.sqrt(7 / 64 / 4000))


@pytest.mark.parametrize(
    ("payoffs", "cause"),
    [
        ({"edible": {"eat": 5}}, "'poisonous' has None"),
        (["eat"], "no column 'eat'"),
        ([[1, 2]], r"shape \(4, actions\)"),
        ([[1, np.nan]] * 4, "row 0: a payoff is missing"),
    ],
)
def test_payoffs_that_do_not_fit_are_refused(payoffs, cause):
    with pytest.raises(ValueError, match=cause):
        table(MUSHROOMS, payoffs=payoffs)


@pytest.mark.filterwarnings("error")
def test_a_context_that_pays_otherwise_in_the_holdout_is_no_sign_of_drift():
    data = {"x": [1, 1, 1], "target": ["a", "b", "c"]}
    env = gym.make("reweigh/Table-v0", data=data, holdout=1 / 3)
    reweigh.collect(env, Uniform(3), rounds=5)
    assert env.unwrapped.holdout_value("uniform") == pytest.approx(1 / 3)

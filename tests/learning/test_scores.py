import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge

import reweigh
from reweigh import BanditLog
from reweigh.agents import EpsilonGreedy
from reweigh.evaluation import Scores

G = np.array([[0.5, 0.5], [0.75, 0.25], [0.9, 0.1]])
LOG = BanditLog(actions=[0, 1, 1], rewards=[1, 2, -3], probabilities=G)
PLAIN = np.array([[2, 0], [0, 8], [0, -30]])


def uniform_log(n, rewards=None, batch=1):
    rng = np.random.default_rng(0)
    contexts, actions = rng.normal(size=(n, 2)), rng.integers(2, size=n)
    if rewards is None:
        rewards = 3 * contexts[:, 0] + actions + 0.1 * rng.normal(size=n)
    return BanditLog(
        contexts, actions, rewards, np.full((n, 2), 0.5), batches=np.arange(n) // batch
    )


def test_importance_weighted_scores_by_hand():
    assert Scores("is").matrix(LOG) == pytest.approx(PLAIN)
    assert Scores("is", clip=5).matrix(LOG) == pytest.approx(np.array([[2, 0], [0, 8], [0, -15]]))


def test_doubly_robust_scores_by_hand():
    # The third round's means are 1 and 2, each shrunk halfway to their own mean, 1.5.
    expected = [[1, 1], [1, 1 + (2 - 1) * 4], [1.25, 1.75 + (-3 - 1.75) * 10]]
    assert Scores("dr").matrix(LOG) == pytest.approx(np.array(expected))


def test_time_weights_by_hand():
    weights = np.array([1, 1 / 2, 1 / 3])
    found = Scores("is", time_weights=1).matrix(LOG)
    assert found == pytest.approx(PLAIN * weights[:, None] / weights.mean())
    weights = 1 / np.array([4, (4 + 4) / 2, (4 + 4 + 16 / 3) / 3])
    found = Scores("is", time_weights=True).matrix(LOG)
    assert found == pytest.approx(PLAIN * weights[:, None] / weights.mean())


def test_time_weights_from_chosen_propensities_ignore_the_round_itself():
    log = BanditLog(actions=[0, 1, 1, 0], rewards=[1] * 4, propensities=[0.5, 0.25, 0.5, 0.5])
    weights = Scores("is", time_weights=True).matrix(log).sum(axis=1) * log.propensities
    assert weights[0] / weights == pytest.approx(np.array([4, 4, 8, 7]) / 4)


def test_pessimism_takes_off_standard_errors():
    spread = 2 * np.std([1, 2, -3])
    found = Scores("is", pessimism=2).matrix(LOG)
    assert found == pytest.approx(PLAIN - spread / np.sqrt([[1.5, 1.5], [2.25, 1], [2.7, 1]]))
    chosen_only = BanditLog(None, LOG.actions, LOG.rewards, propensities=LOG.propensities)
    found = Scores("is", pessimism=2).matrix(chosen_only)
    assert found == pytest.approx(PLAIN - spread / np.sqrt([1, 2]))


def test_unbiased_under_an_adaptive_logger_and_a_wrong_model():
    env, wrong = (
        gym.make("reweigh/MultiArmed-v0", means=[0.7, 0.3]),
        DummyRegressor(strategy="constant", constant=2),
    )
    logs = [
        reweigh.collect(env, EpsilonGreedy(2), rounds=100, batch_size=5, seed=s) for s in range(300)
    ]
    found = np.array([Scores(regressor=wrong).matrix(log).mean(axis=0) for log in logs])
    errors = found.std(axis=0) / np.sqrt(len(logs))
    assert (abs(found.mean(axis=0) - [0.7, 0.3]) < 3.5 * errors).all()


def test_the_default_regressor_removes_what_the_context_explains():
    log = uniform_log(2000)
    advantage = np.diff(Scores().matrix(log)[200:])
    assert advantage.mean() == pytest.approx(1, abs=0.03)
    assert advantage.std() < 0.25  # twice the noise; without a model it is over 6


@settings(max_examples=15)
@given(st.integers(25, 199), st.sampled_from([1, 7, 25]))
def test_a_reward_changes_no_other_score_up_to_the_end_of_its_batch(row, batch):
    log, scores = uniform_log(200, batch=batch), Scores(regressor=Ridge())
    other = uniform_log(200, log.rewards + 50 * (np.arange(200) == row), batch)
    changed = (scores.matrix(log) != scores.matrix(other)).any(axis=1)
    assert np.flatnonzero(changed[: (row // batch + 1) * batch]).tolist() == [row]


@pytest.mark.parametrize("batch", [1, 50, 300])
def test_doubly_robust_scores_follow_a_shift_and_a_rescaling(batch):
    log = uniform_log(300, batch=batch)
    moved = Scores().matrix(uniform_log(300, 1000 + 5 * log.rewards, batch))
    assert moved == pytest.approx(1000 + 5 * Scores().matrix(log))


def test_all_fits_together_see_a_multiple_of_the_log():
    seen = []

    class Counting(BaseEstimator):
        def fit(self, contexts, rewards):
            seen.append(len(rewards))
            return self

        def predict(self, contexts):
            return np.zeros(len(contexts))

    Scores(regressor=Counting()).matrix(uniform_log(50_000))
    assert 50_000 < sum(seen) <= 3 * 50_000


def test_the_seed_reaches_a_regressor_that_has_none():
    log, scores = uniform_log(100), Scores(regressor=ExtraTreesRegressor(2))
    assert np.array_equal(scores.matrix(log, seed=1), scores.matrix(log, seed=1))
    assert not np.array_equal(scores.matrix(log, seed=1), scores.matrix(log, seed=2))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kind": "ips"}, "'is' or 'dr'"),
        ({"kind": "is", "regressor": Ridge()}, "only 'dr'"),
        ({"regressor": Ridge}, "regressor"),
        ({"clip": 0.1}, "clip"),
        ({"time_weights": -1}, "time_weights"),
        ({"pessimism": float("nan")}, "pessimism"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        Scores(**options)

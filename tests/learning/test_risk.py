import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reweigh
from reweigh import BanditLog
from reweigh.agents import BetaThompsonSampling, EpsilonGreedy, ThompsonSampling
from reweigh.evaluation import empirical_risk

LOG = BanditLog(actions=[0, 1, 1], rewards=[1, 2, -3], propensities=[0.5, 0.25, 0.8])
POLICY = np.array([[1, 0], [0.5, 0.5], [0.2, 0.8]])


def test_hand_worked_value():
    # The terms Y·f/g are 2, 4 and -3.
    assert empirical_risk(POLICY, LOG) == pytest.approx(-(2 + 4 - 3) / 2 / 3)
    reference = np.array([[0.1, 0.9], [0.7, 0.3], [0, 1]])
    assert empirical_risk(POLICY, LOG, reference) == pytest.approx(-(0.2 + 1.2 - 3) / 3)


def test_the_default_reference_is_one_over_k_on_masked_rows_too():
    log = BanditLog(actions=[0], rewards=[6], propensities=[0.5], masks=[[1, 1, 0]])
    assert empirical_risk([[1, 0, 0]], log) == pytest.approx(-4)
    assert empirical_risk([[1, 0, 0]], log, "uniform") == pytest.approx(-6)


@pytest.mark.parametrize("agent", [EpsilonGreedy, ThompsonSampling, BetaThompsonSampling])
def test_unbiased_under_adaptive_agents_where_the_unweighted_mean_is_not(agent):
    means, shares = np.array([0.8, 0.5, 0.3]), np.array([0.2, 0.3, 0.5])
    skewed, rounds, runs = np.array([0.1, 0.2, 0.7]), 100, 300
    env = gym.make("reweigh/MultiArmed-v0", means=list(means))
    policy, reference = np.tile(shares, (rounds, 1)), np.tile(skewed, (rounds, 1))
    found = []
    for seed in range(runs):
        log = reweigh.collect(env, agent(3), rounds=rounds, batch_size=10, seed=seed)
        unweighted = -np.mean(log.rewards * shares[log.actions])
        found.append(
            [empirical_risk(policy, log), empirical_risk(policy, log, reference), unweighted]
        )
    truth = -np.array([np.mean(shares * means), *[skewed @ (shares * means)] * 2])
    z = (np.mean(found, axis=0) - truth) / (np.std(found, axis=0) / np.sqrt(runs))
    assert abs(z[0]) < 3.5
    assert abs(z[1]) < 3.5
    assert abs(z[2]) > 5


def test_a_log_of_several_blocks_gives_the_formula():
    rng, n = np.random.default_rng(0), 150_000
    log = BanditLog(None, rng.integers(2, size=n), rng.normal(size=n), None, rng.uniform(0.1, 1, n))
    policy, reference = rng.dirichlet([1, 1], size=(2, n))
    shares = (policy * reference)[np.arange(n), log.actions]
    expected = -np.mean(shares * log.rewards / log.propensities)
    assert empirical_risk(policy, log, reference) == pytest.approx(expected)


@given(st.floats(0, 1))
def test_linear_in_the_policy(share):
    other = POLICY[:, ::-1]
    expected = share * empirical_risk(POLICY, LOG) + (1 - share) * empirical_risk(other, LOG)
    assert empirical_risk(share * POLICY + (1 - share) * other, LOG) == pytest.approx(expected)


def test_a_reference_must_be_a_distribution():
    with pytest.raises(ValueError, match="row 0.*not a distribution"):
        empirical_risk(POLICY, LOG, np.ones((3, 2)))

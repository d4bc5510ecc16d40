import gymnasium as gym
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.neighbors import KNeighborsRegressor

import reweigh
from reweigh.agents import (
    AutoAgent,
    BetaThompsonSampling,
    Deployed,
    EpsilonGreedy,
    LinUCB,
    SquareCB,
    ThompsonSampling,
    Uniform,
    check_agent,
)
from reweigh.evaluation import TreeLearner, learn

BUILT_IN = [
    AutoAgent,
    EpsilonGreedy,
    ThompsonSampling,
    BetaThompsonSampling,
    SquareCB,
    LinUCB,
    Uniform,
]
ORIGIN = np.zeros((1, 1))


def taught(agent, actions, rewards):
    agent.update(np.zeros((len(actions), 1)), actions, rewards, np.ones(len(actions)))
    return agent


@pytest.mark.parametrize("agent_type", BUILT_IN)
def test_built_in_agents_keep_the_contract(agent_type):
    agent = agent_type(4)
    check_agent(agent)
    assert agent.get_state()["rounds"] == 0


@pytest.mark.parametrize("agent_type", BUILT_IN)
@settings(max_examples=12)
@given(seed=st.integers(0, 1000), n_actions=st.integers(1, 7), scale=st.integers(-6, 6))
@example(seed=0, n_actions=1, scale=-6)
@example(seed=0, n_actions=7, scale=6)
def test_rows_are_distributions_on_the_allowed_actions(agent_type, seed, n_actions, scale):
    rng, agent = np.random.default_rng(seed), agent_type(n_actions)
    contexts = rng.normal(size=(30, 3)) * 10.0**scale
    agent.update(contexts, rng.integers(n_actions, size=30), rng.random(30), np.ones(30))
    mask = rng.random((30, n_actions)) < 0.5
    mask[:, -1] = True
    given = agent.probabilities(contexts, mask)
    np.testing.assert_allclose(given.sum(axis=1), 1, atol=1e-12)
    np.testing.assert_array_equal(given > 0, mask)


def test_epsilon_follows_the_formula():
    assert EpsilonGreedy(3).probabilities(ORIGIN) == pytest.approx(np.full((1, 3), 1 / 3))
    agent = taught(EpsilonGreedy(3), [1] * 999, [1.0] * 999)
    assert agent.probabilities(ORIGIN)[0] == pytest.approx([0.05, 0.9, 0.05])
    assert agent.probabilities(ORIGIN, [[1, 0, 1]])[0] == pytest.approx([0.9, 0, 0.1])
    assert agent.probabilities(ORIGIN, [[0, 0, 1]])[0] == pytest.approx([0, 0, 1])


def test_square_cb_follows_the_formula():
    # Three rewards of 1 with a penalty of 1 predict 3/4, and t = 4.
    agent = taught(SquareCB(2, gamma=2), [0] * 3, [1.0] * 3)
    assert agent.probabilities(ORIGIN)[0] == pytest.approx([0.8, 1 / (2 + 2 * 2 * 0.75)])


@pytest.mark.parametrize(("alpha", "best"), [(1.4, 0), (1.6, 1)])
def test_linucb_plays_the_highest_bound_above_its_floor(alpha, best):
    # The bounds are 3/4 + α/2 and α, and the uniform share is 4^-1/2.
    agent = taught(LinUCB(2, alpha=alpha, floor_decay=0.5), [0] * 3, [1.0] * 3)
    assert agent.probabilities(ORIGIN)[0, best] == pytest.approx(0.75)


def test_a_regressor_fits_what_ridge_cannot():
    env = gym.make("reweigh/Quadratic-v0")
    agents = [EpsilonGreedy(2), EpsilonGreedy(2, regressor=KNeighborsRegressor())]
    for agent in agents:
        reweigh.collect(env, agent, rounds=2000, batch_size=100)
    linear, nonlinear = (env.unwrapped.value(agent) for agent in agents)
    assert linear < 1.5 < 1.7 < nonlinear


def test_a_random_regressor_is_seeded_and_restored():
    check_agent(EpsilonGreedy(2, regressor=ExtraTreesRegressor(2)))
    env = gym.make("reweigh/Quadratic-v0")
    agents = [EpsilonGreedy(2, regressor=ExtraTreesRegressor(2), seed=seed) for seed in (0, 0, 1)]
    a, b, c = (reweigh.collect(env, each, rounds=200, batch_size=50).actions for each in agents)
    assert (a == b).all()
    assert (a != c).any()


def test_a_deployed_policy_explores_by_epsilon():
    env = gym.make("reweigh/Linear-v0", n_actions=3)
    policy = learn(reweigh.collect(env, Uniform(3), rounds=300), TreeLearner(1), scores="is")
    check_agent(Deployed(policy))
    log = reweigh.collect(env, Deployed(policy, epsilon=0.2), rounds=50, seed=1)
    assert log.probabilities == pytest.approx(0.1 + 0.7 * policy.probabilities(log.contexts))


@pytest.mark.parametrize("limits", [{0: 0.05}, {0: 0, 1: 0.3}, {0: 0.1, 1: 0.5, 2: 0.45}])
def test_a_deployed_policy_explores_within_its_budget(limits):
    log = reweigh.collect(gym.make("reweigh/Linear-v0", n_actions=3), Uniform(3), rounds=600)
    policy = learn(log, "softmax", scores="is", max_share=limits)
    check_agent(agent := Deployed(policy, epsilon=0.3))
    own, given = (each.probabilities(log.contexts) for each in (policy, agent))
    for action, limit in limits.items():
        assert given[:, action].mean() <= max(limit, own[:, action].mean()) + 1e-9
        assert given[:, action].min() == pytest.approx(0.45 * limit) or limit > 0.1
    offered = agent.probabilities(log.contexts, candidates=[2, 0, 1])
    assert offered == pytest.approx(given[:, [2, 0, 1]])


def test_ridge_stays_accurate_over_ten_million_badly_scaled_rows():
    rng, agent = np.random.default_rng(0), EpsilonGreedy(1)
    scales = np.array([1e-4, 1.0, 1e6])
    contexts = (rng.random((500_000, 3)) + np.array([0, 1e4, 0])) * scales
    rewards = contexts @ (1 / scales) + rng.random(500_000)
    for _ in range(20):
        agent.update(contexts, np.zeros(500_000), rewards)
    rows = np.sqrt(20) * np.column_stack([np.ones(500_000), contexts, rewards])
    factor = np.linalg.qr(np.vstack([np.eye(4, 5), rows]), mode="r")
    exact = np.linalg.solve(factor[:4, :4], factor[:4, 4])
    online = agent.get_state()["state"][0, -2, :4]  # where stored states hold the coefficients
    np.testing.assert_allclose(online, exact, rtol=1e-5)


@pytest.mark.parametrize(
    ("contexts", "actions", "rewards", "message"),
    [
        ([[0.0], [np.nan]], [0, 0], [1, 1], "row 1: .* finite numbers"),
        ([[0.0], [0.0]], [0, 2], [1, 1], "row 1: .* actions from 0 to 1"),
        ([[0.0], [0.0]], [0, 0], [1, np.inf], "row 1: .* finite rewards"),
        ([[0.0], [0.0]], [0], [1], "as many actions"),
        ([[0.0, 1.0]], [0], [1], "learned from 1 features"),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(contexts, actions, rewards, message):
    agent = taught(EpsilonGreedy(2), [1], [1.0])
    before = agent.get_state()
    with pytest.raises(ValueError, match=message):
        agent.update(contexts, actions, rewards, None)
    np.testing.assert_equal(agent.get_state(), before)


class Careless:
    n_actions = 2

    def __init__(self, answer):
        self.answer, self.calls = answer, 0

    def probabilities(self, contexts, mask=None):
        self.calls += 1
        return self.answer(self, contexts)

    def update(self, contexts, actions, rewards, propensities):
        pass


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda _, x: np.full((len(x), 2), 0.6), "not a distribution"),
        (lambda _, x: np.full(2, 0.5), "must have shape"),
        (lambda me, x: np.eye(2)[[me.calls % 2] * len(x)], "two answers"),
        (lambda _, x: np.full((len(x), 2), 0.5), "mask forbids"),
    ],
)
def test_check_agent_names_the_broken_rule(answer, message):
    with pytest.raises(ValueError, match=message):
        check_agent(Careless(answer))

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import reweigh
from reweigh.agents import AutoAgent, Deployed, EpsilonGreedy, Uniform
from reweigh.evaluation import TreeLearner, evaluate, learn, replay


class Shop(gym.Env):
    """Action 1 pays on plan 2, and action 0 on the others."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        plan=spaces.Discrete(3, start=1),
        user=spaces.Dict(age=spaces.Box(0, 1, (1,)), taste=spaces.Box(0, 1, (2,))),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        numbers = self.np_random.random(3, dtype=np.float32)
        self.shown = {
            "plan": self.np_random.integers(1, 4),
            "user": {"age": numbers[:1], "taste": numbers[1:]},
        }
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == (self.shown["plan"] == 2)), True, False, {}


def observations():
    return [Shop().reset(seed=seed)[0] for seed in range(12)]


@pytest.fixture(scope="module")
def log():
    return reweigh.collect(Shop(), EpsilonGreedy(2), rounds=600)


@pytest.fixture(scope="module")
def tree(log):
    return learn(log, TreeLearner(depth=1))


def test_a_log_and_its_tree_keep_names_and_categories(log, tree, tmp_path):
    log.save(tmp_path / "log.parquet")
    for each in (log, reweigh.read_log(tmp_path / "log.parquet")):
        assert each.feature_names == ("plan", "user.age", "user.taste.0", "user.taste.1")
        assert each.categories == {"plan": ("1", "2", "3")}
    assert "plan" in str(tree)


def test_predict_and_decide_take_the_envs_own_observation(tree):
    decider = reweigh.Decider(Deployed(tree, epsilon=1e-9), seed=0)
    for shown in observations():
        assert tree.predict(shown).tolist() == [shown["plan"] == 2]
        assert decider.decide(shown).action == (shown["plan"] == 2)


def test_a_learned_policy_plays_the_env(tree):
    assert reweigh.collect(Shop(), tree, rounds=50, seed=1).rewards.all()


@pytest.mark.parametrize("kind", [EpsilonGreedy, AutoAgent])
def test_a_trained_agent_takes_observations_and_logs(kind, log):
    agent = kind(2)
    reweigh.collect(Shop(), agent, rounds=600, seed=1)
    for shown in observations():
        assert agent.probabilities(shown).argmax() == (shown["plan"] == 2)
    assert evaluate(agent, log).value > 0.8
    uniform = reweigh.collect(Shop(), Uniform(2), rounds=600)
    assert replay(kind(2), uniform, seed=0).rewards[-50:].mean() > 0.7


def test_a_resumed_run_is_the_same_run(log, tmp_path):
    path = tmp_path / "log.parquet"
    reweigh.collect(Shop(), EpsilonGreedy(2), rounds=250, out=path)
    resumed = reweigh.collect(Shop(), EpsilonGreedy(2), rounds=600, out=path, resume=True)
    np.testing.assert_array_equal(resumed.contexts, log.contexts)
    np.testing.assert_array_equal(resumed.propensities, log.propensities)

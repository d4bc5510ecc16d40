import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import reweigh
from reweigh import agents
from reweigh.agents import EpsilonGreedy, ThompsonSampling, Uniform


def linear(**settings):
    return gym.make("reweigh/Linear-v0", **{"n_actions": 3, "n_features": 2} | settings)


def assert_same_rounds(a, b):
    np.testing.assert_equal(a.to_dict(), b.to_dict())


class Plain:
    """An agent with nothing but the two methods."""

    def __init__(self, row=(0.2, 0.3, 0.5)):
        self.row, self.batches = row, []

    def probabilities(self, contexts):
        return np.tile(self.row, (len(contexts), 1))

    def update(self, contexts, actions, rewards, propensities):
        self.batches.append(len(actions))


@pytest.mark.parametrize("batch_size", [1, 7])
@pytest.mark.parametrize(
    ("agent", "name"),
    [
        ("EpsilonGreedy", "Linear"),
        ("EpsilonGreedy", "Digits"),
        ("ThompsonSampling", "Quadratic"),
        ("ThompsonSampling", "Margin"),
        ("BetaThompsonSampling", "MultiArmed"),
        ("SquareCB", "Logistic"),
        ("LinUCB", "Wheel"),
        ("Uniform", "Linear"),
    ],
)
def test_the_compiled_loop_gives_the_log_of_stepping_through_gymnasium(agent, name, batch_size):
    env = gym.make(f"reweigh/{name}-v0")
    fast, slow = (getattr(agents, agent)(int(env.action_space.n)) for _ in range(2))
    options = {"rounds": 300, "batch_size": batch_size, "seed": 3}
    assert_same_rounds(
        reweigh.collect(env, fast, **options), reweigh.collect(gym.Wrapper(env), slow, **options)
    )
    np.testing.assert_equal(fast.get_state(), slow.get_state())


def test_subclasses_wrappers_and_patches_are_never_bypassed():
    class Generous(type(linear().unwrapped)):
        def step(self, action):
            context, _, *rest = super().step(action)
            return context, 9.0, *rest

    class Stubborn(EpsilonGreedy):
        def probabilities(self, contexts, mask=None):
            return np.eye(3)[[2] * len(contexts)]

    patched = EpsilonGreedy(3)
    patched.probabilities = Stubborn(3).probabilities
    for env in (Generous(3), gym.wrappers.TransformReward(linear(), lambda _: 9.0)):
        assert set(reweigh.collect(env, EpsilonGreedy(3), rounds=20).rewards) == {9}
    for agent in (Stubborn(3), patched):
        assert set(reweigh.collect(linear(), agent, rounds=20).actions) == {2}


def test_the_seed_decides_the_log_and_streams_are_separate():
    first, again, other = (
        reweigh.collect(linear(), EpsilonGreedy(3), rounds=200, seed=seed) for seed in (1, 1, 2)
    )
    assert_same_rounds(first, again)
    assert first.run_id == again.run_id != other.run_id
    assert not np.isin(first.contexts, other.contexts).any()
    quiet = reweigh.collect(linear(noise=0.0), Uniform(3), rounds=200, seed=1)
    np.testing.assert_array_equal(quiet.contexts, first.contexts)


@pytest.mark.parametrize("agent", [EpsilonGreedy, ThompsonSampling, agents.SquareCB, agents.LinUCB])
def test_played_frequencies_match_the_logged_probabilities(agent):
    log = reweigh.collect(linear(), agent(3), rounds=60_000)
    given, played = log.probabilities, np.eye(3)[log.actions]
    for cells in (given < 0.1, given >= 0.1, np.repeat(log.contexts[:, :1] > 0, 3, axis=1)):
        surplus = ((played - given) * cells).sum(axis=0)
        assert (abs(surplus) <= 4 * np.sqrt((given * (1 - given) * cells).sum(axis=0))).all()


def test_the_agent_is_updated_after_each_batch():
    agent = Plain()
    log = reweigh.collect(gym.Wrapper(linear()), agent, rounds=10, batch_size=4)
    assert agent.batches == [4, 4, 2]
    assert log.batches.tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 2, 2]


@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_vector_envs_give_exactly_the_rounds_asked_and_no_reset_step(mode):
    sync = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": mode}} if mode else {}
    env = gym.make_vec("reweigh/Quadratic-v0", 4, noise=0.0, **sync)
    log = reweigh.collect(env, EpsilonGreedy(2), rounds=30)
    square = log.contexts[:, 0] ** 2
    np.testing.assert_allclose(log.rewards, np.where(log.actions == 0, square, 2 - square))
    np.testing.assert_allclose(log.regrets, np.maximum(square, 2 - square) - log.rewards)
    assert log.batches.tolist() == [row // 4 for row in range(30)]


def test_any_gymnasium_env_with_one_round_episodes_will_do():
    class Doors(gym.Env):
        observation_space = gym.spaces.Discrete(3)
        action_space = gym.spaces.Discrete(3, start=1)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.shut = int(self.np_random.integers(3))
            return self.shut, {}

        def action_masks(self):
            return np.arange(3) != self.shut

        def step(self, action):
            return self.shut, action, True, False, {}

    for env in (Doors(), gym.vector.SyncVectorEnv([Doors] * 2)):
        log = reweigh.collect(env, Uniform(3), rounds=40)
        assert log.action_labels == (1, 2, 3)
        np.testing.assert_array_equal(log.rewards, log.actions + 1)
        np.testing.assert_array_equal(log.masks, log.contexts == 0)


@pytest.mark.parametrize(
    ("env", "agent", "message"),
    [
        (lambda: gym.make("CartPole-v1"), Uniform(2), "CartPole-v1 is a multi-step env"),
        (lambda: gym.make_vec("CartPole-v1", 2), Uniform(2), "CartPole.* is a multi-step env"),
        (lambda: gym.make("Pendulum-v1"), Uniform(2), "is a number from -2 to 2"),
        (linear, Plain((0.5, 0.5, 0.5)), "row 0: the probabilities of Plain are not"),
        (linear, Plain((np.nan, 0.5, 0.5)), "not a distribution"),
        (linear, Plain((0.5, 0.5)), r"Plain must have shape \(1, 3\)"),
        (linear, Uniform(4), "has 4 actions, but reweigh/Linear-v0 has 3"),
        (linear, object(), "not an agent"),
    ],
)
def test_what_cannot_be_logged_is_refused_by_name(env, agent, message):
    with pytest.raises(ValueError, match=message):
        reweigh.collect(env(), agent, rounds=10)


def test_a_log_too_large_is_refused_before_it_is_played(tmp_path):
    with pytest.raises(ValueError, match="past the limit"):
        reweigh.collect(linear(), Uniform(3), rounds=10**12)
    with pytest.raises(ValueError, match="GB of disk"):
        reweigh.collect(linear(), Uniform(3), rounds=10**15, out=tmp_path / "log.parquet")


def test_a_callback_stops_at_its_look_and_a_failing_one_costs_nothing():
    class Stop(reweigh.Callback):
        every = 25

        def on_rounds(self, block):
            return block.first_round + len(block) >= 60

    class Broken:
        def on_rounds(self, block):
            raise ConnectionError("gone")

    with pytest.warns(RuntimeWarning, match="Broken failed"):
        log = reweigh.collect(
            linear(), EpsilonGreedy(3), rounds=500, batch_size=10, callbacks=[Broken(), Stop()]
        )
    assert_same_rounds(log, reweigh.collect(linear(), EpsilonGreedy(3), rounds=75, batch_size=10))


def test_importing_loads_no_heavy_library():
    heavy = {"torch", "wandb", "numba", "sklearn", "scipy", "duckdb", "matplotlib", "pandas"}
    code = f"import sys, reweigh.cli; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_regrets_are_not_logged_in_other_units_than_the_rewards():
    scaled = gym.wrappers.TransformReward(linear(), lambda reward: 100 * reward)
    assert reweigh.collect(scaled, Uniform(3), rounds=5).regrets is None

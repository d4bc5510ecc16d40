import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector as wrappers

import reweigh
from reweigh.agents import EpsilonGreedy


class Masked(reweigh.BanditEnv):
    def sample_contexts(self, n, rng):
        return rng.uniform(size=(n, 1))

    def mean_rewards(self, contexts):
        return contexts * [1, -1, 2]

    def allowed_actions(self, contexts):
        return contexts > [0, 0, 0.5]


def drifting(mode):
    return gym.make_vec("reweigh/Drift-v0", 4, period=10, autoreset_mode=mode)


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.NormalizeObservation,
        wrappers.FlattenObservation,
        wrappers.RecordEpisodeStatistics,
        lambda env: wrappers.RescaleObservation(env, 0.0, 1.0),
        lambda env: wrappers.DtypeObservation(env, np.float32),
        lambda env: wrappers.TransformObservation(env, np.negative),
    ],
)
def test_gymnasiums_wrappers_take_the_next_step_mode(wrap):
    logs = [
        reweigh.collect(env, reweigh.agents.Uniform(5), rounds=30)
        for env in (wrap(drifting("NextStep")), gym.make("reweigh/Drift-v0", period=10))
    ]
    np.testing.assert_array_equal(logs[0].rewards, logs[1].rewards)
    np.testing.assert_array_equal(logs[0].regrets, logs[1].regrets)


def test_the_next_step_mode_spends_every_other_step_on_the_reset():
    lazy, eager, actions = drifting(AutoresetMode.NEXT_STEP), drifting("SameStep"), np.arange(4)
    shown = lazy.reset(seed=1)[0]
    eager.reset(seed=1)
    for _ in range(5):
        following, rewards, *_ = eager.step(actions)
        last, paid, ended, _, info = lazy.step(actions)
        np.testing.assert_equal((last, paid, info["reward"]), (shown, rewards, rewards))
        shown, nothing, ended_again, *_ = lazy.step(actions)
        np.testing.assert_array_equal(shown, following)
        assert ended.all() and not ended_again.any() and not nothing.any()


def test_the_disabled_mode_waits_for_a_reset_of_all():
    env = drifting("Disabled")
    env.reset(seed=0)
    ended = env.step(np.arange(4))[2]
    with pytest.raises(gym.error.ResetNeeded):
        env.step(np.arange(4))
    with pytest.raises(ValueError, match="end together"):
        env.reset(options={"reset_mask": np.arange(4) < 2})
    env.reset(options={"reset_mask": ended})
    assert env.step(np.arange(4))[2].all()
    with pytest.raises(ValueError, match="one of .*NextStep"):
        drifting("later")


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("native", [True, False])
def test_infos_as_a_list_give_the_same_log(mode, native):
    def make():
        if native:
            return Masked.vector(3, autoreset_mode=mode)
        return gym.vector.SyncVectorEnv([Masked] * 3, autoreset_mode=mode)

    listed, plain = (
        reweigh.collect(env, EpsilonGreedy(3), rounds=40)
        for env in (wrappers.DictInfoToList(make()), make())
    )
    np.testing.assert_array_equal(listed.masks, listed.contexts > [0, 0, 0.5])
    for part in ("actions", "rewards", "regrets"):
        np.testing.assert_array_equal(getattr(listed, part), getattr(plain, part))
    assert listed.regrets.max() > 0

import gymnasium as gym
import numpy as np
import pytest
from stubs import Always

import reweigh
from reweigh.agents import EpsilonGreedy, Uniform


class Swap(reweigh.BanditEnv):
    """Arm 0 pays 1 before round 30, and arm 1 from then on."""

    def sample_contexts(self, n, rng):
        return rng.uniform(size=(n, 1))

    def mean_rewards(self, contexts, t):
        return np.column_stack([t < 30, t >= 30])


@pytest.mark.parametrize("make", [Swap, lambda: Swap.vector(5)])
def test_values_are_about_the_rounds_asked_or_else_those_played(make):
    env = make()
    assert env.drifts
    assert env.value(Always(1, 0)) == env.optimal_value == 1
    for _ in range(2):
        log = reweigh.collect(env, Uniform(2), rounds=100)
        np.testing.assert_array_equal(log.rewards, log.actions == (np.arange(100) >= 30))
        np.testing.assert_array_equal(log.regrets, 1 - log.rewards)
        assert env.value(Always(1, 0)) == pytest.approx(0.3, abs=1e-4)
    values = [
        env.value(Always(1, 0), rounds) for rounds in (29, 30, range(20, 60), [0, 0, 0, 10**9])
    ]
    assert values == pytest.approx([1, 0, 0.25, 0.75])
    assert env.optimal_value_in(range(10**12)) == 1


@pytest.mark.parametrize("rounds", [-1, 0.5, [], range(0), range(-1, 4), "all"])
def test_bad_rounds_are_refused(rounds):
    with pytest.raises(ValueError, match="rounds must be"):
        Swap().value("uniform", rounds)


@pytest.mark.filterwarnings("ignore:the mean rewards")
def test_an_env_with_its_own_clock_is_not_disturbed_by_asking():
    class Counting(Swap):
        t = 0

        def sample_contexts(self, n, rng):
            self.t += n
            return np.zeros((n, 1))

        def mean_rewards(self, contexts):
            return super().mean_rewards(contexts, np.full(len(contexts), self.t))

    asked, left = Counting(2, 1), Counting(2, 1)
    assert asked.optimal_value == asked.value(Always(1, 0)) == 1
    logs = [reweigh.collect(env, Uniform(2), rounds=100) for env in (asked, left)]
    np.testing.assert_array_equal(logs[0].rewards, logs[1].rewards)
    with pytest.warns(UserWarning, match="present state alone"):
        assert asked.value(Always(1, 0)) == left.value(Always(1, 0)) == 0


@pytest.mark.parametrize("change", ["switch", "slide"])
def test_the_built_in_env_pays_what_it_states(change):
    env, agent = gym.make("reweigh/Drift-v0", change=change, period=700), EpsilonGreedy(5)
    log = reweigh.collect(env, agent, rounds=2000)
    stepped = reweigh.collect(gym.Wrapper(env), EpsilonGreedy(5), rounds=2000)
    np.testing.assert_array_equal(log.rewards, stepped.rewards)
    bare = env.unwrapped
    means = bare.mean_rewards(log.contexts, np.arange(2000))
    best = means.max(axis=1)
    np.testing.assert_allclose(log.regrets, best - means[np.arange(2000), log.actions])
    assert bare.optimal_value == pytest.approx(best.mean(), abs=4 * best.std() / 2000**0.5)
    start, before, after = (bare.mean_rewards(log.contexts, t) for t in (0, 699, 700))
    np.testing.assert_array_equal(
        start, gym.make("reweigh/Linear-v0").unwrapped.mean_rewards(log.contexts)
    )
    assert abs(start - after).mean() > 0.5
    assert abs(before - (start if change == "switch" else after)).max() < 0.02

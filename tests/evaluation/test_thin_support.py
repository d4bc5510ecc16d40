import gymnasium as gym
import numpy as np
import pytest

import reweigh
from reweigh.agents import EpsilonGreedy
from reweigh.evaluation import compare, evaluate


def test_a_jackpot_that_was_hardly_played_is_never_missed_in_silence():
    env = gym.make("reweigh/Wheel-v0", delta=0.99)
    truth, silent_misses, bounded_misses = env.unwrapped.optimal_value, 0, 0
    for seed in range(40):
        log = reweigh.collect(env, EpsilonGreedy(5), rounds=2000, seed=seed)[1500:]
        best = np.eye(5)[env.unwrapped.mean_rewards(log.contexts).argmax(axis=1)]
        plain, bounded = evaluate(best, log), evaluate(best, log, reward_range=(0, 51))
        silent_misses += not (plain.lower <= truth <= plain.upper or plain.warnings)
        bounded_misses += not bounded.lower <= truth <= bounded.upper
    assert max(silent_misses, bounded_misses) <= 2 + 3 * np.sqrt(40 * 0.05 * 0.95)


@pytest.mark.parametrize("method", ["stabilized", "ips", "snips", "dr", "dm"])
def test_a_policy_does_not_differ_from_itself(method):
    log = reweigh.collect(gym.make("reweigh/Linear-v0"), EpsilonGreedy(5), rounds=200)
    lead = compare("uniform", log, "uniform", method=method)
    assert (lead.value, lead.lower, lead.upper, lead.verdict) == (0, 0, 0, "undecided")
    assert "choose alike" in lead.warnings[0]

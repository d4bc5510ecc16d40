import gymnasium as gym
import numpy as np
import pytest

from reweigh import BanditLog, collect
from reweigh.agents import BetaThompsonSampling, EpsilonGreedy, Uniform
from reweigh.evaluation import BestArmStop, best_arm, confidence_path, evaluate


def arms(*means, **settings):
    return gym.make("reweigh/MultiArmed-v0", means=means, **settings)


def first_arm(log):
    return np.tile(np.eye(log.n_actions)[0], (len(log), 1))


def test_the_path_holds_at_every_round_at_once():
    env, missed = arms(0.4, 0.5), 0
    for seed in range(150):
        log = collect(env, EpsilonGreedy(2), rounds=1500, seed=seed)
        path = confidence_path(first_arm(log), log, reward_range=(0, 1), alpha=0.2)
        missed += ((path.lower > 0.4) | (path.upper < 0.4)).any()
    assert missed <= 30
    assert path.upper[-1] - path.lower[-1] < 0.6


@pytest.mark.parametrize("shared", [False, True])
def test_each_point_is_the_interval_of_that_prefix(shared):
    played = collect(arms(0.4, 0.5), Uniform(2), rounds=250, batch_size=10)
    log = BanditLog(
        None,
        played.actions,
        played.rewards,
        played.probabilities,
        batches=played.batches,
        shared_draws=shared,
    )
    path = confidence_path("uniform", log, reward_range=(0, 1), every=100)
    assert path.rounds.tolist() == [100, 200, 250]
    for rounds, lower, upper in zip(path.rounds, path.lower, path.upper, strict=True):
        found = evaluate("uniform", log[:rounds], method="anytime", reward_range=(0, 1))
        assert (lower, upper) == pytest.approx((found.lower, found.upper))


@pytest.mark.parametrize("mean", [0.02, 0.4, 0.97])
@pytest.mark.parametrize("rounds", [200, 10_000])
def test_it_is_no_wider_than_vowpal_wabbits(mean, rounds):
    peer = pytest.importorskip("estimators.bandits.cs").Interval()
    log = collect(arms(mean, 0.5), EpsilonGreedy(2), rounds=rounds)
    for action, reward, propensity in np.transpose(
        [log.actions, log.rewards, log.propensities]
    ).tolist():
        peer.add_example(propensity, reward, float(action == 0))
    lower, upper = peer.get()
    found = evaluate(first_arm(log), log, method="anytime", reward_range=(0, 1))
    assert 0.9 < (found.upper - found.lower) / (upper - lower) <= 1.01


def test_only_a_logger_without_a_floor_is_warned_of():
    for floor in (0, 1):
        full = collect(
            arms(0.2, 0.6), BetaThompsonSampling(2, floor=floor), rounds=3000, batch_size=10
        )
        log = BanditLog(None, full.actions, full.rewards, propensities=full.propensities)
        warnings = evaluate(first_arm(log), log).warnings
        assert any("no exploration floor" in warning for warning in warnings) == (floor == 0)


@pytest.mark.parametrize("reward_range", [None, (0, 1)])
def test_collection_stops_at_the_best_arm(reward_range):
    stop = BestArmStop(reward_range=reward_range)
    log = collect(arms(0.2, 0.7, 0.4), Uniform(3), rounds=20_000, callbacks=[stop])
    assert len(log) < 5000
    assert (stop.result.best, stop.result.contenders) == (1, (1,))
    again = best_arm(log, reward_range=reward_range)
    assert again.estimates[1].lower == pytest.approx(stop.result.estimates[1].lower)
    assert best_arm(log[:-100], reward_range=reward_range).best is None
    assert str(again).startswith("Arm 1 is the best.")


@pytest.mark.parametrize("reward_range", [None, (0, 1)])
def test_arm_intervals_hold_under_continuous_looking(reward_range):
    env, missed = arms(0.5, 0.5, noise=None if reward_range else 1.0), 0
    for seed in range(40):
        stop = BestArmStop(alpha=0.1, reward_range=reward_range)
        wrong = False
        for block in collect(env, EpsilonGreedy(2), rounds=1000, seed=seed).blocks(50):
            wrong |= stop.on_rounds(block)
            wrong |= any(not e.lower <= 0.5 <= e.upper for e in stop.result.estimates.values())
        missed += wrong
    assert missed <= 4


def test_a_tolerance_ends_a_tie():
    log = collect(arms(0.5, 0.5), Uniform(2), rounds=20_000)
    assert best_arm(log).best is None
    assert best_arm(log, tolerance=0.1).best in (0, 1)

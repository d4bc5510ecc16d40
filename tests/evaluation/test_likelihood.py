import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm, poisson

import reweigh
from reweigh import BanditLog
from reweigh.evaluation import evaluate
from reweigh.evaluation.estimators._stabilized import TimeWeights, _least_bound, floor_decay, reach


@settings(max_examples=40, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999), size=st.integers(2, 40), threshold=st.floats(0.5, 4))
def test_the_search_finds_the_least_bound_on_a_fine_grid(seed, size, threshold):
    rng = np.random.default_rng(seed)
    errors, unseen = rng.exponential(size=size), rng.exponential(size=(3, 2))
    errors = (errors - errors.mean()) * rng.choice([-1, 1])
    stakes = np.geomspace(1e-4, 1 - 1e-9, 20_000)[:, None] / -errors.min()
    excess = np.maximum(stakes * unseen[:, 1] - unseen[:, 0], 0).sum(axis=1)
    bounds = (threshold - np.log1p(stakes * errors).sum(axis=1) + excess) / stakes[:, 0]
    assert _least_bound(errors, unseen, threshold) == pytest.approx(bounds.min(), rel=2e-3)


def test_many_normal_terms_give_the_textbook_interval():
    errors = norm.ppf((np.arange(5000) + 0.5) / 5000)
    expected = 1.96 * np.linalg.norm(errors)
    assert reach(errors, np.zeros((0, 2)), 0.05) == pytest.approx(expected, rel=0.005)


def test_counts_of_rare_clicks_are_covered_at_every_rate():
    """By summing over the counts, so with no sampling error."""
    rounds, ends = 4000, []
    for clicks in range(60):
        rewards = np.random.default_rng(clicks).permutation(rounds) < clicks
        log = BanditLog(None, np.zeros(rounds, int), rewards, np.tile([1.0, 0], (rounds, 1)))
        found = evaluate("constant:0", log)
        ends.append((found.lower * rounds, found.upper * rounds))
    (lower, upper), means = np.transpose(ends), np.arange(0.05, 30, 0.05)[:, None]
    chances = poisson.pmf(np.arange(60), means)
    too_high, too_low = ((chances * miss).sum(axis=1) for miss in (lower > means, upper < means))
    assert max(too_high.max(), too_low.max()) <= 0.04
    assert (too_high + too_low).max() <= 0.07


def time_weights(chances):
    logger = np.column_stack([chances, 1 - chances])
    return TimeWeights(len(logger)).next(np.eye(1, 2), logger, np.ones(len(logger), dtype=bool))


def test_a_steady_logger_gives_equal_time_weights():
    assert time_weights(np.full(1000, 0.2)) == pytest.approx(math.sqrt(0.2 / 1000))


@pytest.mark.parametrize("decay", [1 / 3, 0.5, 0.7])
def test_a_decaying_logger_gives_nearly_the_least_variance(decay):
    chances = 0.5 * np.arange(1, 10_001) ** -decay
    weights = time_weights(chances)
    assert (weights**2 / chances).sum() == pytest.approx(1, abs=0.1)
    assert (weights**2 / chances).sum() / weights.sum() ** 2 < 1.05 / chances.sum()


@pytest.mark.parametrize("decay", [0, 1 / 3, 0.7])
def test_the_floors_decay_is_read_from_the_log_and_a_warm_up_is_none(decay):
    rounds = np.arange(1, 5001)
    rare = np.where(rounds < 200, 0.5, 0.1 * rounds**-decay)
    log = reweigh.BanditLog(None, [1] * 5000, [0] * 5000, np.column_stack([rare, 1 - rare]))
    assert floor_decay(log) == pytest.approx(decay, abs=0.02)


def test_an_arm_that_sinks_to_the_floor_late_is_weighted_nearly_at_best():
    rounds = np.arange(1, 10_001)
    chances = np.maximum(0.3 * np.exp(-rounds / 200), rounds**-0.7 / 3).clip(max=0.3)
    logger, always = np.column_stack([chances, 1 - chances]), np.ones(10_000, dtype=bool)
    hedged = TimeWeights(10_000, 0.7).next(np.eye(1, 2), logger, always)
    excess = [
        (h**2 / chances).sum() / h.sum() ** 2 * chances.sum()
        for h in (hedged, time_weights(chances))
    ]
    assert excess[0] < 1.4 < 1.7 < excess[1]

import numpy as np
import pytest
from scipy.stats import binom

from reweigh import BanditLog
from reweigh.evaluation import TreeLearner
from reweigh.learning.learn import PolicyRecipe
from reweigh.pipeline.job import Job
from reweigh.studies.built_in._awkward_logs import returning_customers


def judged(log, holdout, depth=1):
    return Job(PolicyRecipe(TreeLearner(depth), "is"), holdout=holdout).run(log)


def logged(seed, effect):
    rng = np.random.default_rng(seed)
    x, actions = rng.normal(size=(1500, 3)), rng.integers(2, size=1500)
    rewards = effect * (actions == (x[:, 0] > 0)) + rng.normal(size=1500)
    return BanditLog(x, actions, rewards, propensities=[0.5] * 1500)


def test_a_rolling_holdout_is_narrower_and_finds_no_gain_in_noise():
    rolling = [judged(logged(seed, 0), "rolling").comparison for seed in range(24)]
    assert sum(each.verdict == "better" for each in rolling) <= binom.isf(0.003, 24, 0.025)
    last = [judged(logged(seed, 0), 0.25).comparison for seed in range(7)]  # widths vary little
    ratios = [
        (a.upper - a.lower) / (b.upper - b.lower) for a, b in zip(rolling, last, strict=False)
    ]
    assert np.median(ratios) <= 0.65


def test_a_rolling_holdout_writes_the_policy_of_every_round_and_says_what_was_judged():
    outcome = judged(logged(0, 1), "rolling")
    assert (outcome.learned_rounds, outcome.comparison.rounds) == (1500, 1200)
    assert outcome.comparison.lower <= 0.5 <= outcome.comparison.upper
    text = outcome.text("policy.rwp")
    assert text.startswith("Ship the policy.\nThe policy is better than always playing")
    assert "was not itself judged" in text


def test_each_point_of_the_budget_curve_has_its_own_interval():
    recipe = PolicyRecipe("softmax", max_share={1: 0.2})
    outcome = Job(recipe).run(logged(0, 1), curves=True)
    shares, estimates = zip(*outcome.budgets, strict=True)
    assert shares[0] == 0 and shares[4] == pytest.approx(0.2, abs=0.06)
    own, unscaled = outcome.estimate, estimates[4]
    assert (unscaled.lower, unscaled.upper) == pytest.approx((own.lower, own.upper))


def test_memorising_customers_wins_nothing():
    logs = (
        returning_customers(np.random.default_rng(s), assigned_once=True).log for s in range(10)
    )
    wins = sum(judged(log, 0.25, depth=2).comparison.verdict == "better" for log in logs)
    assert wins <= binom.isf(0.002, 10, 0.025)


def test_the_days_that_are_needed_go_by_all_the_traffic_and_not_the_held_out_units():
    rng, n = np.random.default_rng(0), 4000
    times = np.datetime64("2025-01-01T00:00") + np.arange(n) * np.timedelta64(6, "m")
    rounds = rng.normal(size=(n, 1)), rng.integers(2, size=n), rng.normal(size=n)
    log = BanditLog(*rounds, propensities=[0.5] * n, time=times, unit=rng.integers(900, size=n))
    plan = judged(log, 0.25).comparison.plan
    assert abs(plan.rounds_needed / plan.days_needed - 240) < 1

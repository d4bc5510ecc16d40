import numpy as np
import pytest
from scipy.stats import binom

from reweigh import BanditLog, read_log
from reweigh.evaluation import TreeLearner
from reweigh.io.stored.log_file import open_log
from reweigh.learning.learn import PolicyRecipe
from reweigh.pipeline.job import Job
from reweigh.policy.overlap import first_fresh_row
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


@pytest.mark.parametrize("units", [False, True])
def test_a_long_stored_log_is_sampled_to_learn_and_judged_whole(tmp_path, monkeypatch, units):
    rng, rounds = np.random.default_rng(0), 6000
    x, actions = rng.normal(size=rounds), rng.integers(2, size=rounds)
    table = {"x": x, "action": actions, "reward": actions * x + rng.normal(size=rounds)}
    table |= {"propensity": np.full(rounds, 0.5), "who": rng.integers(3000, size=rounds)}
    options = {"features": "x", "unit": "who" if units else None}
    read_log(table, **options).save(tmp_path / "log.parquet")
    monkeypatch.setattr("reweigh.data.log.STRETCH", 1000)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    log = open_log(tmp_path / "log.parquet", may_hold=False)
    outcome = Job(PolicyRecipe(TreeLearner(1), "is", max_rounds=800)).run(log)
    summary, lead = outcome.summary(), outcome.comparison
    assert summary["sampled_rounds"] == 800 and "a random sample of 800" in outcome.text("")
    assert summary["learned_rounds"] + summary["evaluated_rounds"] == rounds
    assert summary["evaluated_rounds"] == pytest.approx(1500, abs=150 * units)
    assert lead.lower < (2 * np.pi) ** -0.5 < lead.upper and lead.verdict == "better"
    piece = read_log({name: cells[2000:2300] for name, cells in table.items()}, features="x")
    assert [first_fresh_row(outcome.policy, each) for each in (log[2000:2003], piece)] == [3, 300]
    if not units:  # all the training rounds count as seen, in any file
        again = read_log({name: cells[1000:] for name, cells in table.items()}, **options)
        assert [first_fresh_row(outcome.policy, each) for each in (log, again)] == [4500, 3500]

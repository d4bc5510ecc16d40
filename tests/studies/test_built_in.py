import json
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest

import reweigh
from reweigh.agents import EpsilonGreedy, Uniform, _agent
from reweigh.evaluation import WeightedEstimator
from reweigh.studies._results import Results
from reweigh.studies._run import conduct
from reweigh.studies.built_in import BUILT_IN, _rates, _weights


@cache
def built_in(name):
    return BUILT_IN[name](large=False)


def invented(loss, **levels):
    """A table with `loss(**row)` for each combination, give or take 1% from seed to seed."""
    keys = (dict(zip(levels, values, strict=True)) for values in product(*levels.values()))
    return Results.of(
        [
            key | {name: x * factor for name, x in loss(**key).items()}
            for key in keys
            for factor in (0.99, 1.0, 1.01)
        ]
    )


def test_rates_is_the_stated_experiment():
    study = built_in("rates")
    assert study.seeds == 400
    assert [(each["beta"], each["gap"]) for each in study.settings] == list(
        product((0.2, 1 / 3, 0.5), (0.02, 0.04, 0.08, 0.16, 0.32, 0.64))
    )
    assert study.settings[0]["lengths"] == [512, 1024, 2048, 4096, 8192, 16384]
    env = _rates.DecoyEnv(0.16, 0)
    np.testing.assert_allclose(np.sort(env.means), [[0.32, 0.48, 0.9]] * 8)
    values = [env.value(policy) for policy in _rates.all_maps().policies]
    assert (len(values), min(values), max(values)) == pytest.approx((256, 0.32, 0.48))


def test_the_rates_logger_is_greedy_on_per_context_means_and_compiled(monkeypatch):
    calls, play = [], _agent.play_batches
    monkeypatch.setattr(_agent, "play_batches", lambda *x: calls.append(1) or play(*x))
    log = reweigh.collect(_rates.DecoyEnv(0.64, 1), EpsilonGreedy(3, beta=0.5), rounds=1000)
    assert calls
    totals, counts = np.zeros((2, 8, 3))
    for t, context in enumerate(log.contexts.argmax(axis=1)):
        means = totals[context] / np.maximum(counts[context], 1)
        if t > 1:
            assert means[log.probabilities[t].argmax()] == means.max()
            assert log.probabilities[t].min() == pytest.approx((t + 1) ** -0.5 / 2)
        totals[context, log.actions[t]] += log.rewards[t]
        counts[context, log.actions[t]] += 1


@pytest.mark.parametrize("seed", range(3))
def test_a_rates_cell_matches_iswerm_worked_by_hand(seed):
    env = _rates.DecoyEnv(0.08, seed)
    log = reweigh.collect(env, EpsilonGreedy(3, beta=0.2), rounds=2048, seed=seed)
    for row in built_in("rates").measure({"beta": 0.2, "gap": 0.08, "lengths": [512, 2048]}, seed):
        seen, totals = log[: row["rounds"]], np.zeros((8, 3))
        places = seen.contexts.argmax(axis=1), seen.actions
        np.add.at(totals, places, seen.rewards / seen.propensities)
        wrong = totals[:, 1:].argmax(axis=1) != env.means[:, 1:].argmax(axis=1)
        assert row["regret"] == pytest.approx(0.08 * wrong.mean())


def test_rates_takes_the_worst_gap_and_says_where_the_theorem_is_missed():
    def loss(beta, gap, rounds):
        envelope = rounds ** (-0.4 if beta == 0.2 else -0.1)
        return {"regret": envelope * (1 if gap == rounds else 0.1), "control_regret": 1.0}

    table = invented(loss, beta=[0.2, 0.5], gap=[10, 100], rounds=[10, 100])
    conclusion = built_in("rates").conclude(table)
    worst = conclusion.tables["worst_case"]
    assert [row["slope"] for row in worst] == pytest.approx([-0.4, -0.1])
    assert [row["control_slope"] for row in worst] == pytest.approx([0, 0])
    assert conclusion.headline.endswith("from the theorem's at β = 0.5.")
    assert not conclusion.as_hoped


@pytest.mark.parametrize(("share", "hoped"), [(1.1, True), (0.5, False)])
def test_margin_says_whether_the_bound_is_kept(share, hoped):
    def loss(beta, nu, rounds):
        return {"regret": rounds ** (-share * (1 - beta) * (1 + nu) / (2 + nu))}

    conclusion = built_in("margin").conclude(
        invented(loss, beta=[0.5], nu=[1, 2], rounds=[10, 100])
    )
    assert [row["bound"] for row in conclusion.tables["slopes"]] == pytest.approx([-1 / 3, -3 / 8])
    assert conclusion.as_hoped == hoped


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_excess_risk_vanishes_under_uniform_play_and_not_under_greedy(task):
    problem = _weights.LinearFitProblem(task, "wrong")
    risks = []
    for agent in (Uniform(2), EpsilonGreedy(2)):
        log = reweigh.collect(problem.env, agent, rounds=20_000)
        fitted = WeightedEstimator(problem.estimator(), weighting="none").fit(log)
        risks.append(problem.excess_risk(fitted))
    assert 0 < risks[0] < 0.002 < 0.02 < risks[1]  # eight coefficients cost about 8σ²/T


def test_doubly_robust_reports_a_loss():
    def loss(env, rounds, learner):
        return {"regret": {"a": 0.5, "b": 2.0}[env] if learner == "doubly robust" else 1.0}

    table = invented(loss, env="ab", rounds=[10], learner=["ISWERM", "doubly robust"])
    conclusion = built_in("doubly-robust").conclude(table)
    assert "better in 1 of 2 cases, worse in 1" in conclusion.headline
    assert not conclusion.as_hoped


def test_classes_are_ranked_by_their_worst_case():
    regrets = {"depth 1": (1, 8), "depth 2": (3, 2), "depth 4": (5, 1), "growing": (1, 1.5)}
    table = invented(
        lambda env, rounds, learner, chosen: {"regret": regrets[learner][rounds > 10]},
        **{"env": "a", "rounds": [10, 100], "learner": regrets, "chosen": ["depth 1"]},
    )
    headline = built_in("classes").conclude(table).headline
    assert "has 1.5 times" in headline
    assert "depth 2, has 3.0 times" in headline


@pytest.mark.parametrize(("weighted", "hoped"), [(0.014, True), (0.02, False)])
def test_zhan_is_held_to_the_papers_figure_by_the_papers_own_scores(weighted, hoped):
    regrets = {"is": 0.01, "dr": 0.03, "dr, weights t^-0.5": weighted, "default": 0.004}
    table = invented(
        lambda env, rounds, learner: {"regret": regrets[learner] * 20_000 / rounds},
        **{"env": "a", "rounds": [5000, 20_000, 80_000], "learner": regrets},
    )
    conclusion = built_in("zhan").conclude(table)
    assert f"(dr, weights t^-0.5) has the regret {weighted}" in conclusion.headline
    assert conclusion.as_hoped == hoped


def test_a_longer_horizon_favours_more_exploration():
    regrets = {"ε-greedy β=0.2": (0.5, 0.01), "ε-greedy β=1": (0.1, 0.1)}
    table = invented(
        lambda env, agent: dict(zip(("logged_regret", "regret"), regrets[agent], strict=True)),
        **{"env": "a", "agent": regrets},
    )
    table.columns["agent.beta"] = np.repeat([0.2, 1], 3)
    choices = built_in("tradeoff").conclude(table).tables["choices"]
    assert [choice["best_beta"] for choice in choices] == [1, 0.2, 0.2]
    assert [choice["total"] for choice in choices] == pytest.approx([0.2, 0.6, 1.5])


@pytest.mark.parametrize(
    "name", ["rates", "margin", "weights", "doubly-robust", "classes", "tradeoff", "zhan"]
)
def test_each_study_runs_on_one_seed_and_has_a_larger_setting(name):
    study, large = built_in(name), BUILT_IN[name](large=True)
    assert large.seeds > study.seeds
    assert large.settings[0]["lengths"][-1] > study.settings[0]["lengths"][-1]
    short = [each | {"lengths": [60, 120][-len(each["lengths"]) :]} for each in study.settings]
    result = conduct(replace(study, settings=short), None, 1, 0, 1, None, (), "test")
    assert result.summary["cells"] == len(short)
    assert "only 1 seed" in result.summary["warnings"][0]
    assert "nan" not in " ".join(result.summary["findings"]).split()
    assert json.loads(json.dumps(result.summary, allow_nan=False)) == result.summary

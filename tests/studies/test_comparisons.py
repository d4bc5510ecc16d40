"""Grids that compare agents and estimators."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import reweigh
from reweigh.agents import ThompsonSampling, Uniform
from reweigh.evaluation import evaluate
from reweigh.studies import run_study
from reweigh.studies._results import Results
from reweigh.studies.grid._conclusion import Standings, _accuracy, _ranking
from reweigh.studies.grid._measure import _curve

AGENTS = {"envs": "linear", "agents": ["uniform", "thompson"], "learners": [], "rounds": [50, 300]}


def estimates(grid):
    return pd.DataFrame(run_study(grid, seeds=1, jobs=1).tables["estimates"])


def runs(**regrets):
    rows = (
        {"env": "e", "agent": name, "rounds": 10, "logged_regret": x, "logged_value": 1 - x}
        for name, values in regrets.items()
        for x in values
    )
    return Results.of([*rows])


def test_agents_alone_are_ranked_plotted_and_their_logs_kept(tmp_path):
    result = run_study(AGENTS | {"keep_logs": True}, out=tmp_path, seeds=3, jobs=1)
    env = gym.make("reweigh/Linear-v0")
    logs = {
        kind: [reweigh.collect(env, kind(5), rounds=300, seed=seed) for seed in range(3)]
        for kind in (ThompsonSampling, Uniform)
    }
    best, other = (np.array([log.regrets.sum() for log in each]) for each in logs.values())
    first, second = result.summary["agents"][2:]
    assert (first["agent"], first["rank"], second["verdict"]) == ("thompson", 1, "behind")
    assert first["cumulative_regret"] == pytest.approx(best.mean())
    interval = stats.ttest_rel(other, best).confidence_interval()
    assert (second["behind_lower"], second["behind_upper"]) == pytest.approx(interval)
    assert result.summary["findings"][0].startswith("linear: thompson has a cumulative regret")

    (axes,) = result.figures["regret"].axes
    rounds, drawn = axes.lines[1].get_data()
    wanted = np.mean([log.regrets.cumsum() for log in logs[ThompsonSampling]], axis=0)
    np.testing.assert_allclose(drawn, wanted[np.array(rounds) - 1])
    assert (rounds[-1], len(axes.collections)) == (300, 2)  # a band for each agent
    assert pq.read_table(tmp_path / "curves.parquet").num_rows == 6 * len(rounds)

    kept = tmp_path / result.table["log"][-1]
    np.testing.assert_array_equal(reweigh.read_log(kept).actions, logs[ThompsonSampling][2].actions)
    kept.unlink()
    again = run_study(AGENTS, out=tmp_path, seeds=3, jobs=1, keep_logs=True)
    assert (again.summary["reused_cells"], kept.is_file()) == (5, True)


def test_a_log_is_kept_inside_the_folder_whatever_its_label(tmp_path):
    grid = AGENTS | {"agents": [{"name": "uniform", "label": x} for x in ("../../a", "a")]}
    run_study(grid, out=tmp_path, seeds=1, jobs=1, keep_logs=True)
    assert len(list(tmp_path.glob("logs/linear-a-*.parquet"))) == 2


def test_each_seed_may_draw_a_problem_that_its_agents_share():
    envs = ["linear", {"name": "linear", "problem_seed": 4}]
    grid = AGENTS | {"envs": envs, "new_problems": True, "rounds": 50}
    table = pd.DataFrame(run_study(grid, seeds=2, jobs=1).table).set_index(["env", "agent", "seed"])
    drawn = table.xs("linear")["problem_seed"]
    first, second = drawn.unique()
    assert drawn.tolist() == [first, first, second, second]
    for label, problem in (("linear", int(second)), ("linear problem_seed=4", 4)):
        env = gym.make("reweigh/Linear-v0", problem_seed=problem)
        log = reweigh.collect(env, Uniform(5), rounds=50, seed=1)
        assert table["logged_regret"].to_dict()[label, "uniform", 1] == log.regrets.mean()


def test_pairing_separates_agents_that_the_seeds_would_hide():
    luck = np.array([0.0, 50, 100])
    _, ranked = _ranking(
        runs(a=luck + np.array([1, 1.1, 0.9]), b=luck, c=luck + np.array([3, -2, 1]), d=luck)
    )
    assert [(row["agent"], row["rank"], row["verdict"]) for row in ranked] == [
        ("b", 1, "leader"),
        ("d", 1, "undecided"),
        ("c", 3, "undecided"),
        ("a", 4, "behind"),
    ]


def test_equal_agents_are_seldom_told_apart():
    draws = np.random.default_rng(0).normal(size=(200, 6, 8))
    standings = (Standings(dict(zip("abcdef", each, strict=True)), "regret") for each in draws)
    assert np.mean([each.close != each.others for each in standings]) < 0.08


def test_an_env_that_states_no_regret_is_ranked_by_reward():
    def doubled():
        return gym.wrappers.TransformReward(gym.make("reweigh/Linear-v0"), lambda x: 2 * x)

    result = run_study(AGENTS | {"envs": doubled, "rounds": 150}, seeds=1, jobs=1)
    assert "thompson has a total reward of" in result.summary["findings"][0]
    assert result.figures["regret"].axes[0].get_ylabel() == "Cumulative reward"


def test_an_agent_alone_is_given_its_regret():
    grid = {"envs": {"name": "multiarmed", "label": "arms", "means": [0, 1]}, "learners": []}
    result = run_study(grid | {"agents": "uniform", "rounds": 10}, seeds=1, jobs=1)
    regret = 10 * result.table["logged_regret"][0]
    assert result.summary["findings"] == [f"arms: uniform has a cumulative regret of {regret:.3g}."]


def test_the_best_learner_is_set_beside_the_optimum_under_its_own_costs():
    learners = {"name": "softmax", "scores": "is", "vary": {"action_costs": ["1=0.1", "1=0.5"]}}
    grid = {"envs": {"name": "multiarmed", "means": [0.2, 0.8]}, "learners": learners}
    result = run_study(grid | {"agents": "uniform", "rounds": 300}, seeds=1, jobs=1)
    assert "where the optimum is 0.7." in result.summary["findings"][0]


@given(st.integers(1, 3000))
def test_a_curve_accounts_for_every_round(rounds):
    values = np.arange(rounds)
    curve = _curve(reweigh.BanditLog(None, [0] * rounds, values, propensities=[1] * rounds))
    assert curve["round"][-1] == rounds
    assert curve["cumulative_reward"].tolist() == values.cumsum()[curve["round"] - 1].tolist()


class LoggedMean:
    """Ignores the policy, and claims to be within 0.1."""

    name = "naive"

    def start(self, question):
        self.mean = question.log.rewards.mean()
        return self

    def add(self, rounds):
        pass

    def interval(self, alpha):
        return self.mean, self.mean - 0.1, self.mean + 0.1


def test_estimators_are_scored_against_the_truth():
    grid = {
        "envs": {"name": "multiarmed", "means": [0.2, 0.8]},
        "agents": "uniform",
        "estimators": ["ips", {"name": LoggedMean, "label": "mine"}],
        "policies": "optimal",
        "rounds": 200,
    }
    result = run_study(grid, seeds=60, jobs=1)
    ips, mine = result.summary["estimators"]
    error = np.sqrt((2 * 0.8 - 0.8**2) / 200)  # of a mean of 2·1{A=1}·Y
    assert abs(ips["bias"]) < 3.5 * error / np.sqrt(60)
    assert ips["rmse"] == pytest.approx(error, rel=3.5 / np.sqrt(120))
    assert ips["width"] == pytest.approx(2 * 1.96 * error, rel=0.03)
    assert ips["coverage_lower"] < 0.95 < ips["coverage_upper"]
    assert mine["bias_lower"] < -0.3 < mine["bias_upper"]
    assert (mine["true_value"], mine["coverage"], mine["width"]) == pytest.approx((0.8, 0, 0.2))
    assert "is that of ips" in result.summary["findings"][0]
    assert "below its level for mine (0%)." in result.summary["findings"][0]
    assert "learner" not in result.table


def test_an_estimate_is_evaluates_and_its_truth_is_that_of_the_same_rounds():
    grid = {
        "envs": {"name": "drift", "period": 100},
        "estimators": {"name": "snips", "alpha": 0.2},
        "policies": ["constant:3", "uniform"],
        "rounds": [100, 250],
    }
    rows = estimates(grid).query("policy == 'constant:3'")
    env = gym.make("reweigh/Drift-v0", period=100).unwrapped
    log = reweigh.collect(env, reweigh.agents.EpsilonGreedy(5), rounds=250)
    assert rows["lower"][1] == evaluate("constant:3", log, method="snips", alpha=0.2).lower
    optimal = estimates(grid | {"policies": "optimal"})["true_value"]
    assert optimal[0] == pytest.approx(env.optimal_value_in(0))
    assert optimal[0] * 0.2 < optimal[1] < optimal[0] * 0.7  # it is right in 40% of the rounds


def test_accuracy_matches_a_hand_worked_case():
    answers = [(1.5, 1.2, 2.0, None), (0.0, -1.0, 1.0, None), (3.0, -np.inf, np.inf, "thin")]
    names = ("estimate", "lower", "upper", "warning")
    rows = [dict(zip(names, each, strict=True), true_value=1.0, level=0.95) for each in answers]
    found = _accuracy(Results.of(rows))
    wanted = {"bias": 0.5, "rmse": 1.75**0.5, "coverage": 2 / 3, "width": 1.4, "unbounded": 1 / 3}
    assert {name: found[name] for name in wanted} == pytest.approx(wanted)
    assert found["warned"] == pytest.approx(1 / 3)


def test_the_headline_names_the_winner_and_its_lead():
    result = run_study(AGENTS, seeds=4, jobs=1)
    regrets = result.table["logged_regret"][result.table["rounds"] == 300] * 300
    uniform, thompson = regrets[::2], regrets[1::2]
    low, high = stats.ttest_rel(uniform, thompson).confidence_interval()
    assert result.summary["headline"] == (
        "In linear, thompson beats uniform by "
        f"{(uniform - thompson).mean():.0f} [{low:.0f}, {high:.0f}] in cumulative regret. "
        "Each run had 300 rounds."
    )


def test_the_headline_claims_no_win_among_equals():
    twins = [{"name": "uniform", "label": label} for label in "ab"]
    grid = {"envs": ["margin", "linear"], "agents": twins, "estimators": ["ips", "snips"]}
    said = run_study(grid | {"policies": "uniform", "rounds": 50}, seeds=3, jobs=1).summary
    assert "a is first in 2 of 2 envs, and clearly in 0" in said["headline"]
    assert "in mean squared error" in said["headline"] and "beats" not in said["headline"]

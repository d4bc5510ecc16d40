"""Does a class that grows with T keep up with the best fixed class?"""

from collections import Counter

from reweigh.evaluation import NestedLearner, TreeLearner
from reweigh.studies._bands import BANDS, plot_curves
from reweigh.studies.grid._grid import grid_study
from reweigh.studies.runner._results import Record, Results
from reweigh.studies.runner._statistics import paired_verdict
from reweigh.studies.runner._study import Conclusion, Study

_GROWING = "growing"
_TREES = {
    "depth 1": TreeLearner(1, threads=1),
    "depth 2": TreeLearner(2, threads=1),
    "depth 4": TreeLearner(4, search="hybrid", threads=1),
}


def build(large: bool) -> Study:
    learners = {**_TREES, _GROWING: NestedLearner(_TREES)}
    grid = {
        "name": "classes",
        "envs": [
            {"label": "margin", "name": "margin", "n_features": 2},
            {"label": "quadratic", "name": "quadratic"},
            {"label": "linear", "name": "linear", "n_actions": 4, "n_features": 2, "noise": 0.5},
        ],
        "learners": [{"label": k, "name": x, "scores": "dr"} for k, x in learners.items()],
        "rounds": [125, 500, 2000, 8000, *([32_000] if large else [])],
        "seeds": 100 if large else 20,
    }
    about = (
        "The logger is ε-greedy with β = 1/3, and the scores are doubly robust. The fixed classes "
        "are trees of depth 1, 2 (both exact) and 4 (hybrid search). The growing class is "
        "NestedLearner over the three. Depth 1 holds the best policy of Margin-v0, depth 2 that of "
        "Quadratic-v0, and no tree that of Linear-v0."
    )
    return grid_study(grid, about=about, conclude=conclude)


def conclude(table: Results) -> Conclusion:
    cases = [key | _compare(rows) for key, rows in table.groups("env", "rounds")]
    worst = {
        name: max(case[name] / case[case["best_fixed"]] for case in cases)
        for name in (_GROWING, *_TREES)
    }
    behind = [case for case in cases if case["verdict"] == "worse"]
    places = "; ".join(f"{case['env']} at T = {case['rounds']:,}" for case in behind)
    safest = min(_TREES, key=worst.__getitem__)
    headline = (
        f"At its worst, the growing class has {worst[_GROWING]:.1f} times the regret of the best "
        f"fixed class; the safest fixed class, {safest}, has {worst[safest]:.1f} times."
    )
    findings = [
        *(_choices(env, cases) for env in table.levels("env")),
        f"The growing class is clearly behind the best fixed one in {len(behind)} of {len(cases)} "
        f"cases{f' ({places})' if behind else ''}. That one is picked with hindsight.",
    ]
    figure = plot_curves(table, "regret", "Regret", panel="env", lines=["learner"])
    figures = {"classes": (figure, f"Regret against the best policy of all. {BANDS}")}
    hoped = worst[_GROWING] < worst[safest] and not behind
    return Conclusion(headline, findings, {"comparisons": cases}, figures, as_hoped=hoped)


def _compare(rows: Results) -> Record:
    regrets = {key["learner"]: each["regret"] for key, each in rows.groups("learner")}
    best = min(_TREES, key=lambda name: regrets[name].mean())
    return {
        **{name: values.mean() for name, values in regrets.items()},
        "best_fixed": best,
        "most_chosen": Counter(rows.where(learner=_GROWING)["chosen"]).most_common(1)[0][0],
        "verdict": paired_verdict(regrets[_GROWING], regrets[best]),
    }


def _choices(env: str, cases: list[Record]) -> str:
    first, *_, last = (case for case in cases if case["env"] == env)
    return (
        f"{env.capitalize()}: the best fixed class is {first['best_fixed']} at T = "
        f"{first['rounds']:,} and {last['best_fixed']} at T = {last['rounds']:,}. The growing "
        f"class most often takes {first['most_chosen']}, then {last['most_chosen']}."
    )

"""Grids that compare learners: `doubly-robust`, `classes` and `zhan`."""

from collections import Counter

import numpy as np

from reweigh.envs._synthetic import MarginEnv
from reweigh.evaluation import NestedLearner, Scores, TreeLearner
from reweigh.studies._plots import BANDS, plot_curves
from reweigh.studies._results import Record, Results, mean_band, paired_verdict
from reweigh.studies._study import Conclusion, Study
from reweigh.studies.grid._reading import grid_study

_ISWERM, _DOUBLY_ROBUST = "ISWERM", "doubly robust"
_GROWING = "growing"
_TREES = {
    "depth 1": TreeLearner(1, threads=1),
    "depth 2": TreeLearner(2, threads=1),
    "depth 4": TreeLearner(4, search="hybrid", threads=1),
}
_THEIR_BEST, _THEIR_ROUNDS = 0.015, 20_000
_DECAYS = (0.25, 0.5, 1.0)


class ShiftedEnv(MarginEnv):
    """Margin-v0 with 10 added to every reward, which changes no policy's regret."""

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        return super().mean_rewards(contexts) + 10


def doubly_robust_study(large: bool) -> Study:
    """Do doubly robust scores beat plain ISWERM in finite samples, and when not?"""
    clicks = {"n_actions": 2, "n_features": 1, "intercept": -4.0, "problem_seed": 1}
    grid = {
        "name": "doubly-robust",
        "envs": [
            {"label": "right model, low noise", "name": "margin", "noise": 0.1},
            {"label": "right model, high noise", "name": "margin"},
            {"label": "rewards + 10", "name": ShiftedEnv},
            {"label": "idle features", "name": "margin", "n_features": 20},
            {"label": "wrong model", "name": "quadratic"},
            {"label": "rare clicks", "name": "logistic", **clicks},
        ],
        "learners": [
            {"label": label, "name": "tree", "depth": 2, "scores": scores}
            for label, scores in ((_ISWERM, "is"), (_DOUBLY_ROBUST, "dr"))
        ],
        "rounds": [125, 500, 2000, *([8000, 32_000] if large else [])],
        "seeds": 400 if large else 100,
    }
    about = (
        "The logger is ε-greedy with β = 1/3. The best tree of depth 2 is found on each log twice: "
        "on importance-weighted scores, and on doubly robust ones whose ridge model sees earlier "
        "rounds only. The envs are Margin-v0, whose means are linear (with noise 0.1; with noise "
        "1; with 10 added; with 19 features that carry nothing), Quadratic-v0, and Logistic-v0 "
        "with two arms and about 2% clicks. In each, the best policy of all is such a tree."
    )
    return grid_study(grid, about=about, conclude=_conclude_doubly_robust)


def _conclude_doubly_robust(table: Results) -> Conclusion:
    cases = [key | _compare_scores(rows) for key, rows in table.groups("env", "rounds")]
    verdicts = [case["verdict"] for case in cases]
    headline = (
        f"Doubly robust scores are better in {verdicts.count('better')} of {len(cases)} cases, "
        f"worse in {verdicts.count('worse')}, and undecided in {verdicts.count('undecided')}."
    )
    findings = [
        f"{env.capitalize()}, doubly robust regret as a share of ISWERM's: "
        + "; ".join(
            f"{case['ratio']:.2f} at T = {case['rounds']:,} ({case['verdict']})"
            for case in cases
            if case["env"] == env
        )
        + "."
        for env in table.levels("env")
    ]
    findings.append("Each verdict is a paired 95% interval, not corrected for the number of cases.")
    figure = plot_curves(table, "regret", "Regret", panel="env", lines=["learner"])
    figures = {"doubly-robust": (figure, f"Regret of the learned tree. {BANDS}")}
    hoped = "worse" not in verdicts and "better" in verdicts
    return Conclusion(headline, findings, {"comparisons": cases}, figures, as_hoped=hoped)


def _compare_scores(rows: Results) -> Record:
    plain, robust = (rows.where(learner=name)["regret"] for name in (_ISWERM, _DOUBLY_ROBUST))
    return {
        "iswerm": plain.mean(),
        "doubly_robust": robust.mean(),
        "ratio": robust.mean() / plain.mean(),
        **mean_band(robust - plain).columns("difference"),
        "verdict": paired_verdict(robust, plain),
    }


def classes_study(large: bool) -> Study:
    """Does a class that grows with T keep up with the best fixed class?"""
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
    return grid_study(grid, about=about, conclude=_conclude_classes)


def _conclude_classes(table: Results) -> Conclusion:
    cases = [key | _compare_classes(rows) for key, rows in table.groups("env", "rounds")]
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


def _compare_classes(rows: Results) -> Record:
    regrets = rows.by("learner", "regret")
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


def zhan_study(large: bool) -> Study:
    """The synthetic experiment of Zhan, Ren, Athey and Zhou (Management Science, 2024)."""
    scores: dict[str, str | Scores] = {
        "is": "is",
        "dr": "dr",
        **{f"dr, weights t^-{beta:g}": Scores("dr", time_weights=beta) for beta in _DECAYS},
        "default": "auto",
    }
    grid = {
        "name": "zhan",
        "envs": "quadratic",
        "agents": {"label": "thompson", "name": "thompson", "floor": 1.0, "floor_decay": 0.5},
        "batch_size": 100,
        "learners": [
            {"label": k, "name": "tree", "depth": 2, "scores": x} for k, x in scores.items()
        ],
        "rounds": [1250, 5000, _THEIR_ROUNDS, *([80_000] if large else [])],
        "seeds": 200 if large else 40,
    }
    about = (
        "After Zhan, Ren, Athey and Zhou, “Policy learning with adaptively collected data”. Linear "
        "Thompson sampling, whose model is wrong, plays Quadratic-v0 in batches of 100, and gives "
        "each action at least t^-0.5/K. The best tree of depth 2 is found on each log: on "
        "importance-weighted scores; on doubly robust ones with a linear model of earlier batches, "
        "with and without weights that fall with the round; and on the default scores."
    )
    return grid_study(grid, about=about, conclude=_conclude_zhan)


def _conclude_zhan(table: Results) -> Conclusion:
    rounds = min(table.levels("rounds"), key=lambda count: abs(count - _THEIR_ROUNDS))
    regrets = table.where(rounds=rounds).by("learner", "regret")
    bands = {name: mean_band(values) for name, values in regrets.items()}
    theirs = min((name for name in bands if name.startswith("dr")), key=lambda k: bands[k].mean)
    headline = (
        f"At T = {rounds:,}, the best of the paper's kind of scores ({theirs}) has the regret "
        f"{bands[theirs].text('.2g')}, where theirs has about {_THEIR_BEST}. The default scores "
        f"have {bands['default'].text('.2g')}."
    )
    against = {
        name: f"; against dr, {paired_verdict(regrets[name], regrets['dr'])}" for name in bands
    }
    against["dr"] = ""
    findings = [
        f"{name}: regret {band.text('.2g')}{against[name]}." for name, band in bands.items()
    ]
    findings.append("Each verdict is a paired 95% interval, not corrected for their number.")
    means = table.means(["learner", "rounds"], regret="regret")
    figure = plot_curves(table, "regret", "Regret", panel="env", lines=["learner"])
    figures = {"zhan": (figure, f"Regret of the learned tree, by its scores. {BANDS}")}
    hoped = not bands[theirs].lower > _THEIR_BEST
    return Conclusion(headline, findings, {"regrets": means}, figures, as_hoped=hoped)

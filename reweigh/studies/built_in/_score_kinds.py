"""Do doubly robust scores beat plain ISWERM in finite samples, and when not?"""

import numpy as np

from reweigh.envs._bandit_env import drawn_in_bulk
from reweigh.envs._margin import MarginEnv
from reweigh.studies._bands import BANDS, plot_curves
from reweigh.studies.grid._grid import grid_study
from reweigh.studies.runner._results import Record, Results
from reweigh.studies.runner._statistics import mean_band, paired_verdict
from reweigh.studies.runner._study import Conclusion, Study

_PLAIN, _ROBUST = "ISWERM", "doubly robust"


@drawn_in_bulk
class ShiftedEnv(MarginEnv):
    """Margin-v0 with 10 added to every reward, which changes no policy's regret."""

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        return super().mean_rewards(contexts) + 10


def build(large: bool) -> Study:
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
            for label, scores in ((_PLAIN, "is"), (_ROBUST, "dr"))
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
    return grid_study(grid, about=about, conclude=conclude)


def conclude(table: Results) -> Conclusion:
    cases = [key | _compare(rows) for key, rows in table.groups("env", "rounds")]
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


def _compare(rows: Results) -> Record:
    plain, robust = (rows.where(learner=name)["regret"] for name in (_PLAIN, _ROBUST))
    return {
        "iswerm": plain.mean(),
        "doubly_robust": robust.mean(),
        "ratio": robust.mean() / plain.mean(),
        **mean_band(robust - plain).columns("difference"),
        "verdict": paired_verdict(robust, plain),
    }

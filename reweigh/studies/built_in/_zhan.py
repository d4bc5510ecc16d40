"""The synthetic experiment of Zhan, Ren, Athey and Zhou, "Policy learning with adaptively
collected data" (Management Science, 2024)."""

from reweigh.evaluation import Scores
from reweigh.studies._bands import BANDS, plot_curves
from reweigh.studies.grid._grid import grid_study
from reweigh.studies.runner._results import Results
from reweigh.studies.runner._statistics import mean_band, paired_verdict
from reweigh.studies.runner._study import Conclusion, Study

_THEIR_BEST, _THEIR_ROUNDS = 0.015, 20_000
_PLAIN, _ROBUST, _DEFAULT = "is", "dr", "default"
_DECAYS = (0.25, 0.5, 1.0)


def build(large: bool) -> Study:
    scores: dict[str, str | Scores] = {
        _PLAIN: "is",
        _ROBUST: "dr",
        **{f"dr, weights t^-{beta:g}": Scores("dr", time_weights=beta) for beta in _DECAYS},
        _DEFAULT: "auto",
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
    return grid_study(grid, about=about, conclude=conclude)


def conclude(table: Results) -> Conclusion:
    rounds = min(table.levels("rounds"), key=lambda count: abs(count - _THEIR_ROUNDS))
    regrets = {
        key["learner"]: rows["regret"] for key, rows in table.where(rounds=rounds).groups("learner")
    }
    bands = {name: mean_band(values) for name, values in regrets.items()}
    theirs = min((name for name in bands if name.startswith(_ROBUST)), key=lambda k: bands[k].mean)
    headline = (
        f"At T = {rounds:,}, the best of the paper's kind of scores ({theirs}) has the regret "
        f"{bands[theirs].text('.2g')}, where theirs has about {_THEIR_BEST}. The default scores "
        f"have {bands[_DEFAULT].text('.2g')}."
    )
    findings = [
        f"{name}: regret {band.text('.2g')}"
        + (
            "."
            if name == _ROBUST
            else f"; against dr, {paired_verdict(regrets[name], regrets[_ROBUST])}."
        )
        for name, band in bands.items()
    ]
    findings.append("Each verdict is a paired 95% interval, not corrected for their number.")
    means = [
        key | mean_band(rows["regret"]).columns("regret")
        for key, rows in table.groups("learner", "rounds")
    ]
    figure = plot_curves(table, "regret", "Regret", panel="env", lines=["learner"])
    figures = {"zhan": (figure, f"Regret of the learned tree, by its scores. {BANDS}")}
    hoped = not bands[theirs].lower > _THEIR_BEST
    return Conclusion(headline, findings, {"regrets": means}, figures, as_hoped=hoped)

"""Agents against the round, and estimators against the length of the log."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from reweigh.report.plots.style import GREY, label_rounds, literal
from reweigh.studies import _bands as bands
from reweigh.studies.runner._results import Results

_MOST_PANELS = 24


def plot_play(curves: Results) -> Figure:
    """Cumulative regret in each env, or the cumulative reward in one that states no regret."""
    figure, panels = bands.new_panels(curves.levels("env"))
    for axes, (_, shown) in zip(panels, curves.groups("env"), strict=True):
        regrets = shown.columns.get("cumulative_regret", np.array([np.nan]))
        name = "reward" if np.isnan(regrets).any() else "regret"
        for index, (key, rows) in enumerate(shown.groups("agent")):
            runs = rows.by_seed(f"cumulative_{name}", "round")
            style = bands.line_style(index) | {"markevery": 0.2, "label": literal(key["agent"], 44)}
            bands.draw_curve(axes, rows.levels("round"), runs, **style)
        label_rounds(axes)
        axes.set_ylabel(f"Cumulative {name}")
    bands.shared_legend(figure, panels[0])
    return figure


def plot_accuracy(scored: Results, name: str, case: Sequence[str]) -> Figure:
    """The column `name`, "rmse" or "coverage", with a panel for each of the first cases."""
    varied = [column for column in case if len(scored.levels(column)) > 1] or case
    cases = list(scored.groups(*varied))
    titles = [", ".join(key.values()) for key, _ in cases[:_MOST_PANELS]]
    figure, panels = bands.new_panels(titles)
    for axes, (_, shown) in zip(panels, cases, strict=False):
        logarithmic = name == "rmse" and bool((shown[name] > 0).all())
        bands.set_log_axes(axes, shown.levels("rounds"), log_values=logarithmic)
        for index, (key, rows) in enumerate(shown.groups("estimator")):
            places = rows["rounds"] * 1.02**index  # a little apart, or bars hide one another
            style = bands.line_style(index)
            axes.plot(
                places, rows[name], markersize=3.5, label=literal(key["estimator"], 44), **style
            )
            ends = rows[f"{name}_lower"], rows[f"{name}_upper"]
            axes.vlines(places, *ends, color=style["color"], alpha=0.5)
        if name == "coverage":
            for level in shown.levels("level"):
                axes.axhline(level, color=GREY, linestyle="--", linewidth=1)
        elif logarithmic:
            bands.label_log_values(axes)
    if len(cases) > len(panels):
        figure.suptitle(f"The first {len(panels)} of {len(cases):,} cases", fontsize=10)
    figure.supylabel({"rmse": "RMSE", "coverage": "Coverage"}[name], fontsize=10)
    bands.shared_legend(figure, panels[0])
    return figure

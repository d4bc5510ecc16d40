"""A study's plots: curves against the number of rounds, with error bands."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from reweigh.report.rendering import COLOURS, GREY, INK, label_rounds, literal, new_figure
from reweigh.studies._results import Results, mean_band

BANDS = "Bands are 95% intervals for the mean over seeds."
_MARKERS = "os^Dv"
_MOST_PANELS = 24


def draw_curve(axes: Axes, rounds: Sequence[int], runs: np.ndarray, **style: Any) -> None:
    """The mean of `runs`, which has a row a seed and a column for each of `rounds`."""
    mean, lower, upper = np.array([mean_band(column) for column in runs.T]).T
    if axes.get_yscale() == "log":  # zero has no place on the axis
        mean = np.where(mean > 0, mean, np.nan)
        lower = np.maximum(lower, mean / 10)
    (line,) = axes.plot(rounds, mean, **{"marker": "o", "markersize": 3.5, **style})
    axes.fill_between(rounds, lower, upper, color=line.get_color(), alpha=0.18, linewidth=0)
    if len(rounds) == 1:
        axes.vlines(rounds, lower, upper, color=line.get_color(), alpha=0.5)


def draw_rate(
    axes: Axes, rounds: Sequence[int], runs: np.ndarray, slope: float, label: str, index: int
) -> None:
    """A curve, and a dashed line of that slope through its middle, as a bound has no constant."""
    style, means = line_style(index), runs.mean(axis=0)
    draw_curve(axes, rounds, runs, label=label.replace("-", "−"), **style)
    if (means > 0).all():
        line = np.array(rounds) ** slope
        line *= np.exp(np.log(means / line).mean())
        axes.plot(rounds, line, "--", color=style["color"], linewidth=1)


def set_log_axes(axes: Axes, rounds: Sequence[int], *, log_values: bool = True) -> None:
    axes.set_xscale("log")
    axes.set_xlabel("Rounds, T")
    shown = rounds[:: -(-len(rounds) // 6)]
    axes.set_xticks(shown, [f"{count:,}" for count in shown])
    axes.xaxis.set_minor_locator(NullLocator())
    if log_values:
        axes.set_yscale("log")


def label_log_values(axes: Axes) -> None:
    """Plain numbers on a log y axis, at 1, 2 and 5 where it spans little. Call after drawing."""
    low, high = axes.get_ylim()
    steps = (1,) if high > 300 * low else (1, 2, 5) if high > 4 * low else range(1, 10)
    axes.yaxis.set_major_locator(LogLocator(subs=list(steps)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())


def new_panels(titles: Sequence[str]) -> tuple[Figure, list[Axes]]:
    columns = 2 if len(titles) == 4 else min(len(titles), 3)
    rows = -(-len(titles) // columns)
    width = 1.4 + (3.0 if columns == 3 else 4.2) * columns
    figure, panels = new_figure(rows, columns, width=width, height=0.7 + 2.9 * rows)
    for axes, title in zip(panels, titles, strict=False):
        axes.set_title(literal(title, 40), fontsize=10, color=INK)
    for spare in panels[len(titles) :]:
        spare.remove()
    return figure, panels[: len(titles)]


def line_style(index: int) -> dict[str, Any]:
    lap, colour = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour], "marker": _MARKERS[lap % len(_MARKERS)]}


def shared_legend(figure: Figure, axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    columns = max(int(12 * figure.get_figwidth() / (max(map(len, labels)) + 8)), 1)
    figure.set_figheight(figure.get_figheight() + 0.2 * ((len(labels) - 1) // columns))
    figure.legend(
        handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
    )


def plot_curves(
    table: Results, value: str, label: str, *, panel: str, lines: Sequence[str], log: bool = True
) -> Figure:
    """`value` against rounds: a panel for each level of `panel`, and a curve for each `lines`."""
    figure, panels = new_panels(table.levels(panel))
    for axes, (_, shown) in zip(panels, table.groups(panel), strict=True):
        rounds = shown.levels("rounds")
        logarithmic = log and bool((shown[value] > 0).any())
        set_log_axes(axes, rounds, log_values=logarithmic)
        for index, (key, rows) in enumerate(shown.groups(*lines)):
            name = ", ".join(literal(level, 44) for level in key.values())
            # Single points stand a little apart, or their bars would hide one another.
            places = rounds if len(rounds) > 1 else [rounds[0] * 1.01**index]
            draw_curve(axes, places, rows.by_seed(value), label=name, **line_style(index))
        if len(rounds) == 1:
            axes.set_xticks([])
            axes.set_xlabel(f"After {rounds[0]:,} rounds")
        if logarithmic:
            label_log_values(axes)
    figure.supylabel(label, fontsize=10)
    shared_legend(figure, panels[0])
    return figure


def plot_play(curves: Results) -> Figure:
    """Cumulative regret in each env, or the cumulative reward in one that states no regret."""
    figure, panels = new_panels(curves.levels("env"))
    for axes, (_, shown) in zip(panels, curves.groups("env"), strict=True):
        regrets = shown.columns.get("cumulative_regret", np.array([np.nan]))
        name = "reward" if np.isnan(regrets).any() else "regret"
        for index, (key, rows) in enumerate(shown.groups("agent")):
            runs = rows.by_seed(f"cumulative_{name}", "round")
            style = line_style(index) | {"markevery": 0.2, "label": literal(key["agent"], 44)}
            draw_curve(axes, rows.levels("round"), runs, **style)
        label_rounds(axes)
        axes.set_ylabel(f"Cumulative {name}")
    shared_legend(figure, panels[0])
    return figure


def plot_accuracy(scored: Results, name: str, case: Sequence[str]) -> Figure:
    """The column `name`, "rmse" or "coverage", with a panel for each of the first cases."""
    varied = [column for column in case if len(scored.levels(column)) > 1] or case
    cases = list(scored.groups(*varied))
    titles = [", ".join(key.values()) for key, _ in cases[:_MOST_PANELS]]
    figure, panels = new_panels(titles)
    for axes, (_, shown) in zip(panels, cases, strict=False):
        logarithmic = name == "rmse" and bool((shown[name] > 0).all())
        set_log_axes(axes, shown.levels("rounds"), log_values=logarithmic)
        for index, (key, rows) in enumerate(shown.groups("estimator")):
            places = rows["rounds"] * 1.02**index  # a little apart, or bars hide one another
            style = line_style(index)
            axes.plot(
                places, rows[name], markersize=3.5, label=literal(key["estimator"], 44), **style
            )
            ends = rows[f"{name}_lower"], rows[f"{name}_upper"]
            axes.vlines(places, *ends, color=style["color"], alpha=0.5)
        if name == "coverage":
            for level in shown.levels("level"):
                axes.axhline(level, color=GREY, linestyle="--", linewidth=1)
        elif logarithmic:
            label_log_values(axes)
    if len(cases) > len(panels):
        figure.suptitle(f"The first {len(panels)} of {len(cases):,} cases", fontsize=10)
    figure.supylabel({"rmse": "RMSE", "coverage": "Coverage"}[name], fontsize=10)
    shared_legend(figure, panels[0])
    return figure

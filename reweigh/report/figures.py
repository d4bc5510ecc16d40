"""The report's plots. A `plot_` function gives a figure, and a `draw_` one fills given axes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from reweigh.data.log import BanditLog, require_log
from reweigh.data.places import by_bin
from reweigh.evaluation._curve import GainCurve
from reweigh.evaluation._estimate import Estimate
from reweigh.evaluation._response import DoseResponse
from reweigh.evaluation.diagnostics._diagnosis import GammaWindow
from reweigh.evaluation.diagnostics._exploration import Exploration
from reweigh.evaluation.diagnostics._sampling import stream
from reweigh.protocols import AnyPolicy
from reweigh.report.explanation import feature_effects
from reweigh.report.rendering import (
    BLUE,
    COLOURS,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PALE,
    RED,
    label_rounds,
    legend,
    literal,
    new_figure,
    short_number,
)
from reweigh.report.summaries import Mark, PolicyProfile, Timeline, difference_mark, value_marks

_BARS = 12


def plot_rewards(log: BanditLog) -> Figure:
    """Draw the logger's mean reward over time, and its cumulative regret in a simulation.

    Args:
        log: The rounds.

    Returns:
        The figure.
    """
    timeline = Timeline(log)
    columns = 1 if timeline.regrets is None else 2
    figure, axes = new_figure(1, columns, width=5.2 * columns)
    draw_rewards(axes[0], timeline)
    if timeline.regrets is not None:
        draw_regrets(axes[1], timeline)
    return figure


def plot_probabilities(log: BanditLog) -> Figure:
    """Draw each action's mean probability over time: the ten likeliest, and the rest as one.

    Args:
        log: The rounds. If it has only the chosen propensities, shares of the plays are drawn.

    Returns:
        The figure.
    """
    figure, (axes,) = new_figure()
    draw_probabilities(axes, Timeline(log))
    return figure


def plot_gamma(log: BanditLog) -> Figure:
    """Draw γ_t over time on log-log axes, where exploration that decays like t^-β has slope β.

    Args:
        log: The rounds.

    Returns:
        The figure.
    """
    exploration = Exploration(require_log(log))
    for block in stream(log):
        exploration.add(block)
    figure, (axes,) = new_figure()
    draw_gamma(axes, exploration.path(), not log.has_probabilities)
    return figure


def plot_weights(log: BanditLog, policy: AnyPolicy | None = None) -> Figure:
    """Draw the tail of the importance weights.

    Args:
        log: The rounds.
        policy: Whose weights they are. By default they are those of uniform play.

    Returns:
        The figure.
    """
    figure, (axes,) = new_figure()
    draw_weights(axes, PolicyProfile(log, policy))
    return figure


def plot_policy(policy: AnyPolicy, log: BanditLog) -> Figure:
    """Draw the policy's share of each action beside the logger's, and the features that it goes by.

    A feature's bar is how far the policy moves when that feature is shuffled, as a share of how
    far it moves when all are. That describes the policy, and not what causes reward. Only
    features on which the log shows the best action to depend are drawn.

    Args:
        policy: Any policy that `evaluate` takes.
        log: The rounds in which it is asked.

    Returns:
        The figure.
    """
    profile = PolicyProfile(by_bin(log), policy)
    effects = feature_effects(policy, log)
    columns = 2 if effects else 1
    figure, axes = new_figure(1, columns, width=5.2 * columns)
    draw_shares(axes[0], profile)
    if effects:
        draw_effects(axes[1], effects)
    return figure


def plot_estimate(estimate: Estimate) -> Figure:
    """Draw an estimate's interval beside the logger's value, or a comparison's beside zero.

    Args:
        estimate: What `evaluate` or `compare` returned.

    Returns:
        The figure.
    """
    if estimate.verdict is None:
        return plot_marks(value_marks(estimate, {}))
    shown = filter(None, (estimate, estimate.against_greedy))
    return plot_marks([difference_mark(comparison) for comparison in shown], differences=True)


def plot_curve(curve: GainCurve) -> Figure:
    """Draw an uplift curve with its band, beside the line that a random order would give.

    Args:
        curve: What `curve` returned.

    Returns:
        The figure.
    """
    figure, (axes,) = new_figure(height=3.0)
    if not curve.valid:
        _say(axes, "A fault that the warnings name\nmakes this curve unreliable.")
        return figure
    shares, values, lower, upper = (
        np.append(0, each) for each in (curve.shares, curve.value, curve.lower, curve.upper)
    )
    # An unbounded end runs off the plot, and never looks like a narrow band.
    ends = np.concatenate([values, lower, upper, [curve.whole.value]])
    low, high = ends[np.isfinite(ends)].min(), ends[np.isfinite(ends)].max()
    margin = 0.08 * (high - low or 1)
    band = np.clip([lower, upper], low - 10 * margin, high + 10 * margin)
    axes.fill_between(shares, *band, color=BLUE, alpha=0.2, linewidth=0)
    axes.plot(shares, values, "o-", markersize=4, color=BLUE, label="by rank")
    axes.plot([0, 1], [0, curve.whole.value], color=GREY, ls="--", lw=1.2, label="in random order")
    axes.axhline(0, color=INK, lw=1, ls=":")
    axes.set(xlabel="Top share of rounds moved to the policy", ylim=(low - margin, high + margin))
    axes.set_ylabel(f"Gain in {literal(curve.whole.outcome)} a round")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    _legend_above(axes)
    return figure


def plot_marks(marks: Sequence[Mark], *, differences: bool = False) -> Figure:
    """An infinite end is an arrow to the edge, never a short bar."""
    figure, (axes,) = new_figure(height=0.9 + 0.4 * len(marks))
    limits = _limits(marks, differences)
    for row, mark in enumerate(marks):
        text = mark.text(mark.value)
        if mark.estimate is not None:
            bounds = mark.estimate.lower, mark.estimate.upper
            ends = np.clip(bounds, *limits)
            axes.plot(ends, [row, row], color=mark.colour, lw=2.5, solid_capstyle="butt")
            for end, bound, arrow in zip(ends, bounds, "<>", strict=True):
                marker = arrow if math.isinf(bound) else "|"
                axes.plot(end, row, marker=marker, ms=9, mew=2, color=mark.colour, clip_on=False)
            text += "" if np.isfinite(bounds).all() else " (unbounded)"
        axes.plot(mark.value, row, "o", color=mark.colour)
        place = mark.value if math.isfinite(mark.value) else sum(limits) / 2
        axes.text(place, row - 0.2, text, ha="center", va="bottom", size=9, color=INK)
    if differences:
        axes.axvline(0, color=INK, lw=1, ls=":")
    axes.set_yticks(range(len(marks)), [literal(mark.name) for mark in marks])
    axes.set(xlim=limits, ylim=(len(marks) - 0.5, -0.75))
    axes.set_xlabel("Difference in mean reward" if differences else "Mean reward")
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.grid(axis="y", visible=False)
    return figure


def _limits(marks: Sequence[Mark], with_zero: bool) -> tuple[float, float]:
    numbers = [mark.value for mark in marks] + [0.0] * with_zero
    numbers += [end for m in marks if m.estimate for end in (m.estimate.lower, m.estimate.upper)]
    finite = [number for number in numbers if math.isfinite(number)] or [0.0]
    low, high = min(finite), max(finite)
    margin = 0.15 * (max(high - low, 1e-9 * abs(low)) if high > low else abs(low) or 1)
    return low - margin, high + margin


def draw_rewards(axes: Axes, timeline: Timeline) -> None:
    edges, sizes = timeline.edges, np.diff(timeline.edges)
    so_far = np.cumsum(timeline.rewards * sizes) / np.cumsum(sizes)
    axes.stairs(timeline.rewards, edges, baseline=None, color=BLUE, lw=1.4, label="in a window")
    axes.plot(edges[1:], so_far, color=ORANGE, label="so far")
    axes.set_ylabel("Mean reward")
    label_rounds(axes)
    _legend_above(axes)


def draw_regrets(axes: Axes, timeline: Timeline) -> None:
    assert timeline.regrets is not None
    axes.plot(timeline.edges, np.r_[0, np.cumsum(timeline.regrets)], color=RED)
    axes.set_ylabel("Cumulative regret")
    label_rounds(axes)


def draw_probabilities(axes: Axes, timeline: Timeline) -> None:
    log, shares = timeline.log, timeline.shares
    shown = np.sort(np.argsort(-shares.sum(axis=0), kind="stable")[: len(COLOURS)])
    bands = [(literal(timeline.labels[a], 16), shares[:, a]) for a in shown]
    if rest := len(timeline.labels) - len(shown):
        bands.append((f"{rest:,} other{'s' * (rest > 1)}", 1 - shares[:, shown].sum(axis=1)))
    floor = np.zeros(len(shares))
    for (name, share), colour in zip(bands, (*COLOURS, PALE), strict=False):
        top = floor + share
        axes.stairs(top, timeline.edges, baseline=floor, fill=True, color=colour, label=name or " ")
        floor = top
    name = "Mean probability" if log.has_probabilities else "Share of plays"
    axes.set(ylabel=name, ylim=(0, 1), xlim=timeline.edges[[0, -1]])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    label_rounds(axes)
    legend(axes, loc="center left", bbox_to_anchor=(1, 0.5), reverse=True, handlelength=1)


def draw_gamma(axes: Axes, path: Sequence[GammaWindow], lower_bound: bool) -> None:
    middles = np.array([(window.start + 1 + window.stop) / 2 for window in path])
    means, peaks = np.array([(window.mean, window.max) for window in path]).T
    for values, name, colour in ((peaks, "largest", ORANGE), (means, "mean", BLUE)):
        seen = np.where(np.isfinite(values), np.minimum(values, 1e100), np.nan)
        axes.plot(middles, seen, ".-", markersize=3, color=colour, label=name)
    top = axes.get_xaxis_transform()
    for name, marker, rows in (
        ("infinite", "x", np.isinf(peaks)),
        ("above 1e100", "^", np.isfinite(peaks) & (peaks > 1e100)),
    ):
        if rows.any():
            height = np.full(rows.sum(), 0.97)
            axes.plot(middles[rows], height, marker, color=RED, transform=top, label=name)
    finite = np.minimum(np.r_[1, means[np.isfinite(means)], peaks[np.isfinite(peaks)]], 1e100)
    _log_scales(axes, (middles[0] / 1.2, middles[-1] * 1.2), (finite.min() / 1.3, finite.max() * 2))
    if np.isinf(means).all():
        axes.set_yticks([2 * 0.97], ["∞"])
    axes.set(xlabel="Round", ylabel="γ (lower bound)" if lower_bound else "γ")
    _legend_above(axes)


def draw_weights(axes: Axes, profile: PolicyProfile) -> None:
    used = profile.counts > 0
    if not used.any():
        _say(axes, "Every weight is 0:\nthe policy never plays a logged action.")
        return
    weights = profile.smallest[used]
    rounds = np.cumsum(profile.counts[used][::-1])[::-1] / len(profile.log)
    mass = np.cumsum(profile.totals[used][::-1])[::-1] / profile.totals.sum()
    for shares, name, colour in ((mass, "of all weight", ORANGE), (rounds, "of rounds", BLUE)):
        axes.step(weights, shares, ".-", markersize=4, color=colour, label=name)
    lowest = min(rounds[-1], mass[-1], 0.1)
    _log_scales(axes, (weights[0] / 1.5, weights[-1] * 1.5), (lowest / 2, 1.5))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
    axes.set(xlabel="Importance weight f/g", ylabel="Share at or above")
    _legend_above(axes)


def draw_shares(axes: Axes, profile: PolicyProfile) -> None:
    order = np.argsort(-np.maximum(profile.shares, profile.logged_shares), kind="stable")
    shown = order[:_BARS][np.argsort(-profile.shares[order[:_BARS]], kind="stable")]
    rows = [(literal(name, 22), own, logged) for name, own, logged in profile.shares_of(shown)]
    if (unknown := 1 - profile.shares.sum()) > 1e-4:
        rows.append(("not in the log", unknown, 0))
    names, policy, logger = zip(*rows, strict=True)
    places = np.arange(len(rows))
    axes.barh(places - 0.2, policy, 0.4, color=BLUE, label="policy")
    axes.barh(places + 0.2, logger, 0.4, color="#b4bbc4", label="logger")
    _bar_axes(axes, names, "Share of rounds")
    _legend_above(axes)


def draw_effects(axes: Axes, effects: Mapping[str, float]) -> None:
    names = sorted((name for name in effects if effects[name] > 0), key=lambda n: -effects[n])
    if not names:
        _say(axes, "No single feature moves the policy.")
        return
    names = names[:_BARS]
    axes.barh(range(len(names)), [effects[name] for name in names], 0.6, color=GREEN)
    _bar_axes(axes, [literal(name, 22) for name in names], "Effect of shuffling")


def draw_response(axes: Axes, response: DoseResponse) -> None:
    values, lower, upper = np.array([(e.value, e.lower, e.upper) for e in response.points]).T
    known = np.isfinite(upper - lower)
    if not (response.valid and known.any()):
        _say(axes, "This log cannot bound what any one amount earns.\nSee the warnings.")
        return
    values, lower, upper = np.where(known, [values, lower, upper], np.nan)
    axes.fill_between(response.amounts, lower, upper, color=BLUE, alpha=0.2, linewidth=0)
    axes.vlines(response.amounts, lower, upper, color=BLUE, alpha=0.3, linewidth=1)
    axes.plot(response.amounts, values, "o-", markersize=4, color=BLUE, label="one amount for all")
    axes.axhline(
        response.points[0].logged_value, color=GREY, linestyle="--", lw=1.2, label="logger"
    )
    axes.set(xlabel="Amount", ylabel=f"Mean {literal(response.points[0].outcome)}")
    _legend_above(axes)


def draw_budgets(axes: Axes, budgets: Sequence[tuple[float, Estimate]], own: float) -> None:
    shares, values, lower, upper = np.array([(s, e.value, e.lower, e.upper) for s, e in budgets]).T
    axes.fill_between(shares, lower, upper, color=BLUE, alpha=0.2, linewidth=0)
    axes.plot(shares, values, "o-", markersize=4, color=BLUE, label="policy")
    axes.axhline(budgets[0][1].logged_value, color=GREY, linestyle="--", lw=1.2, label="logger")
    axes.axvline(own, color=ORANGE, linestyle=":", label="your budget")
    axes.set_xlabel("Share of rounds that get a limited action")
    axes.set_ylabel(f"Mean {literal(budgets[0][1].outcome)}")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    _legend_above(axes)


def _legend_above(axes: Axes) -> None:
    legend(axes, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0)


def _bar_axes(axes: Axes, names: Sequence[str], quantity: str) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel=quantity, ylim=(max(len(names), 4) - 0.4, -0.6))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
    axes.grid(axis="y", visible=False)


def _log_scales(axes: Axes, xlim: tuple[float, float], ylim: tuple[float, float]) -> None:
    axes.set(xlim=xlim, ylim=ylim)
    axes.set(xscale="log", yscale="log")
    for axis, (low, high) in ((axes.xaxis, xlim), (axes.yaxis, ylim)):
        if high / low < 3:
            axis.set_major_locator(MaxNLocator(5))
        else:
            axis.set_major_locator(
                LogLocator(subs=(1, 2, 5) if high / low < 100 else (1,), numticks=7)
            )
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(FuncFormatter(short_number))


def _say(axes: Axes, text: str) -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, text, ha="center", va="center", color=GREY, transform=axes.transAxes)

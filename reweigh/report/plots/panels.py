"""Each panel, drawn on given axes from data that is already summed."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from reweigh.evaluation._estimate import Estimate
from reweigh.evaluation.diagnostics._exploration import GammaWindow
from reweigh.report.plots.data import PolicyProfile, Timeline
from reweigh.report.plots.style import (
    BLUE,
    COLOURS,
    GREEN,
    GREY,
    ORANGE,
    PALE,
    RED,
    label_rounds,
    legend,
    literal,
    short_number,
)

_BARS = 12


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
    shown, rest = order[:_BARS], order[_BARS:]
    shown = shown[np.argsort(-profile.shares[shown], kind="stable")]
    rows = [
        (literal(profile.labels[a], 22), profile.shares[a], profile.logged_shares[a]) for a in shown
    ]
    if len(rest):
        name = f"{len(rest):,} other{'s' * (len(rest) > 1)}"
        rows.append((name, profile.shares[rest].sum(), profile.logged_shares[rest].sum()))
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

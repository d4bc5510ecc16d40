"""Does excess risk fall faster when close calls are rarer?"""

from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise

import numpy as np
from matplotlib.figure import Figure

from reweigh import collect
from reweigh.agents import EpsilonGreedy
from reweigh.envs._margin import MarginEnv
from reweigh.evaluation import TreeLearner, learn
from reweigh.report.plots.style import legend
from reweigh.studies import _bands as bands
from reweigh.studies.runner._results import Record, Results, Row
from reweigh.studies.runner._statistics import Band, log_slope, resampled
from reweigh.studies.runner._study import Conclusion, Setting, Study


def build(large: bool) -> Study:
    lengths = [2**power for power in range(9, 18 if large else 15)]
    return Study(
        name="margin",
        about=(
            "Margin-v0: one feature, two arms whose gap has P(gap ≤ s) = s^ν, and unit noise. The "
            "logger is ε-greedy with ε = t^-β. ISWERM picks the best threshold rule, a class that "
            "holds the best policy, on prefixes of one run. The bound on its excess risk has the "
            "exponent -(1-β)(1+ν)/(2+ν); with no margin it would be -(1-β)/2."
        ),
        settings=[
            {"beta": beta, "nu": nu, "lengths": lengths}
            for beta in ((0.2, 1 / 3, 0.5) if large else (1 / 3,))
            for nu in (0.5, 1.0, 2.0, 4.0)
        ],
        seeds=1000 if large else 300,
        measure=measure,
        conclude=conclude,
    )


@cache
def _env(nu: float) -> MarginEnv:
    """One for all cells, since its truth is costly to set up. `collect` reseeds it."""
    return MarginEnv(nu=nu)


def measure(setting: Setting, seed: int) -> Iterator[Row]:
    env, agent = _env(setting["nu"]), EpsilonGreedy(2, beta=setting["beta"])
    log = collect(env, agent, rounds=setting["lengths"][-1], seed=seed)
    for rounds in setting["lengths"]:
        policy = learn(log[:rounds], TreeLearner(1, threads=1), scores="is")
        yield {"rounds": rounds, "regret": env.optimal_value - env.value(policy)}


def conclude(table: Results) -> Conclusion:
    slopes = [_slope(rows, **key) for key, rows in table.groups("beta", "nu")]
    ordered = all(
        later["slope"] < earlier["slope"]
        for earlier, later in pairwise(slopes)
        if earlier["beta"] == later["beta"]
    )
    slower = sum(row["slope_lower"] > row["bound"] for row in slopes)
    headline = (
        f"The slope {'steepens' if ordered else 'does not steepen'} with each step in ν. "
        + (
            f"{slower} of {len(slopes)} slopes are clearly slower than the bound's exponent."
            if slower
            else "No slope is clearly slower than the bound's exponent."
        )
    )
    caption = f"Regret of the learned threshold. Dashed lines have the bound's slope. {bands.BANDS}"
    return Conclusion(
        headline,
        list(map(_sentence, slopes)),
        {"slopes": slopes},
        {"margin": (_plot(table, slopes), caption)},
        as_hoped=ordered and not slower,
    )


def _slope(rows: Results, beta: float, nu: float) -> Record:
    slope = resampled(partial(log_slope, np.array(rows.levels("rounds"))), rows.by_seed("regret"))
    bound = -(1 - beta) * (1 + nu) / (2 + nu)
    return {"beta": beta, "nu": nu, **slope.columns("slope"), "bound": bound}


def _sentence(row: Record) -> str:
    slope, bound = Band(row["slope"], row["slope_lower"], row["slope_upper"]), row["bound"]
    remark = ""
    if slope.lower > bound:
        remark = " Over these lengths it is slower than the theory."
    elif slope.upper < bound:
        remark = " That is faster, which an upper bound allows."
    return (
        f"β = {row['beta']:.2g}, ν = {row['nu']:g}: slope {slope.text('.3f')}; "
        f"the bound has {bound:.3f}.{remark}"
    )


def _plot(table: Results, slopes: list[Record]) -> Figure:
    nus, rounds = table.levels("nu"), table.levels("rounds")
    figure, panels = bands.new_panels([f"ν = {nu:g}" for nu in nus])
    for axes, nu in zip(panels, nus, strict=True):
        bands.set_log_axes(axes, rounds)
        for index, row in enumerate(row for row in slopes if row["nu"] == nu):
            runs = table.where(beta=row["beta"], nu=nu).by_seed("regret")
            label = f"β = {row['beta']:.2g}: slope {row['slope']:.2f}, bound {row['bound']:.2f}"
            style = bands.line_style(index)
            bands.draw_curve(axes, rounds, runs, label=label.replace("-", "−"), **style)
            bands.draw_rate(axes, rounds, runs.mean(axis=0), row["bound"], style["color"])
        bands.label_log_values(axes)
        legend(axes, loc="lower left", fontsize=8)
    figure.supylabel("Regret", fontsize=10)
    return figure

"""What the `rates` study's results say."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from reweigh.report.plots.style import GREY, legend, new_figure
from reweigh.studies import _bands as bands
from reweigh.studies.runner._results import Record, Results
from reweigh.studies.runner._statistics import Band, log_slope, resampled
from reweigh.studies.runner._study import Conclusion

TOLERANCE = 0.05


def conclude(table: Results) -> Conclusion:
    worst = [_worst_case(key["beta"], rows) for key, rows in table.groups("beta")]
    fixed = [key | _fixed_case(rows) for key, rows in table.groups("beta", "gap")]
    missed = [f"{row['beta']:.2g}" for row in worst if not row["agrees"]]
    headline = (
        f"The worst-case slope is more than {TOLERANCE} from the theorem's at β = "
        f"{', '.join(missed)}."
        if missed
        else f"The worst-case slope is within {TOLERANCE} of the theorem's at every β."
    )
    controls = ", ".join(f"{row['control_slope']:.3f}" for row in worst)
    findings = [
        *map(_slope_sentence, worst),
        f"A learner that ignores the data has slopes {controls}.",
        *_fixed_sentences(fixed),
    ]
    figures = {
        "rates": (
            _plot_worst_case(table, worst),
            f"The largest mean regret over Δ. Dashed lines have the theorem's slope. {bands.BANDS}",
        ),
        "rates-fixed": (
            _plot_fixed(table),
            f"Each fixed Δ, until no run errs. The worst case is their upper edge. {bands.BANDS}",
        ),
    }
    tables = {"worst_case": worst, "fixed_instances": fixed}
    return Conclusion(headline, findings, tables, figures, as_hoped=not missed)


def _runs(rows: Results, value: str) -> np.ndarray:
    """Of shape (seeds, gaps, lengths)."""
    return np.stack([each.by_seed(value) for _, each in rows.groups("gap")], axis=1)


def _worst_slope(rounds: np.ndarray, means: np.ndarray) -> float:
    return log_slope(rounds, means.max(axis=0))


def _worst_case(beta: float, rows: Results) -> Record:
    slope_of = partial(_worst_slope, np.array(rows.levels("rounds")))
    slope, theory = resampled(slope_of, _runs(rows, "regret")), -(1 - beta) / 2
    return {
        "beta": beta,
        **slope.columns("slope"),
        "theory": theory,
        "control_slope": slope_of(_runs(rows, "control_regret").mean(axis=0)),
        "agrees": abs(slope.mean - theory) <= TOLERANCE,
    }


def _fixed_case(rows: Results) -> Record:
    rounds, means = np.array(rows.levels("rounds")), rows.by_seed("regret").mean(axis=0)
    erred = means > 0
    return {
        "slope": log_slope(rounds[erred], means[erred]) if erred.sum() > 1 else np.nan,
        "first_regret": means[0],
        "last_regret": means[-1],
    }


def _slope_sentence(row: Record) -> str:
    slope = Band(row["slope"], row["slope_lower"], row["slope_upper"])
    return f"β = {row['beta']:.2g}: slope {slope.text('.3f')}; the theorem has {row['theory']:.3f}."


def _fixed_sentences(fixed: list[Record]) -> Iterator[str]:
    gaps = sorted({row["gap"] for row in fixed})
    faster = {
        gap: [
            row["last_regret"] == 0 or row["slope"] < -(1 - row["beta"]) / 2
            for row in fixed
            if row["gap"] == gap
        ]
        for gap in gaps
    }
    if easy := [f"{gap:g}" for gap in gaps if all(faster[gap])]:
        yield f"The fixed instances Δ = {', '.join(easy)} fall faster than the bound at every β."
    if hard := [f"{gap:g}" for gap in gaps if not any(faster[gap])]:
        yield (
            f"Δ = {', '.join(hard)} fall more slowly at every β. They start under the worst case, "
            "since a mistake costs only Δ, and speed up only once T is enough to tell the arms "
            "apart."
        )


def _hardest(runs: np.ndarray) -> np.ndarray:
    """At each length, the runs of the gap whose mean is largest."""
    return runs[:, runs.mean(axis=0).argmax(axis=0), np.arange(runs.shape[2])]


def _plot_worst_case(table: Results, worst: list[Record]) -> Figure:
    figure, (axes,) = new_figure(width=6.4, height=4.2)
    rounds = table.levels("rounds")
    bands.set_log_axes(axes, rounds)
    for index, row in reversed(list(enumerate(worst))):
        runs = _hardest(_runs(table.where(beta=row["beta"]), "regret"))
        label = f"β = {row['beta']:.2g}: slope {row['slope']:.2f}, theory {row['theory']:.2f}"
        style = bands.line_style(index)
        bands.draw_curve(axes, rounds, runs, label=label.replace("-", "−"), **style)
        bands.draw_rate(axes, rounds, runs.mean(axis=0), row["theory"], style["color"])
    control = _hardest(_runs(table.where(beta=worst[0]["beta"]), "control_regret"))
    label = f"Ignoring the data: slope {worst[0]['control_slope']:z.2f}"
    bands.draw_curve(axes, rounds, control, label=label.replace("-", "−"), color=GREY)
    axes.plot([], [], "--", color=GREY, linewidth=1, label="Theory: slope −(1−β)/2")
    axes.set_title("ISWERM on ε-greedy logs, with ε = $t^{-β}$", fontsize=11)
    axes.set_ylabel("Worst-case regret of the learned policy")
    bands.label_log_values(axes)
    legend(axes, loc="upper right", bbox_to_anchor=(1, 0.93))
    return figure


def _plot_fixed(table: Results) -> Figure:
    named = {
        "beta": np.array([f"β = {beta:.2g}" for beta in table["beta"]]),
        "gap": np.array([f"Δ = {gap:g}" for gap in table["gap"]]),
    }
    table = Results(table.columns | named)
    return bands.plot_curves(table, "regret", "Regret", panel="beta", lines=["gap"])

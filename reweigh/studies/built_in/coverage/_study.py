"""How often the default interval holds the truth, and how wide it is beside plain IPS's."""

from collections.abc import Mapping
from itertools import pairwise, product
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from reweigh._core.log import BanditLog, header_of, held_log, rounds_of
from reweigh.evaluation.intervals._pass import Pass, Question
from reweigh.evaluation.intervals._plays import Play, Player
from reweigh.studies.built_in.coverage._logs import DECAYS, Target, simulate
from reweigh.studies.plots._bands import new_panels
from reweigh.studies.plots._style import COLOURS, INK
from reweigh.studies.runner._results import Results
from reweigh.studies.runner._study import Conclusion, Study

_HORIZONS = (3000, 30_000)
_Z = 1.959964
_COVERAGE = 0.93
_WIDTH = {"all": 1.25, "chosen": 1.4}
_CELL = ("logger", "arms", "rewards", "horizon", "target", "logged")


def build(large: bool) -> Study:
    return Study(
        name="coverage",
        about=(
            "How often the default 95% interval holds a policy's true value, on logs from "
            "ε-greedy and Thompson sampling, and how wide it is beside the textbook IPS interval."
        ),
        settings=settings(),
        seeds=2000 if large else 500,
        measure=measure,
        conclude=conclude,
        row_names=_CELL[3:],
    )


def settings() -> list[dict[str, Any]]:
    loggers, rewards = (*DECAYS, "thompson"), ("gaussian", "clicks")
    main = product(loggers, ("tied", "separated"), rewards, [_HORIZONS[1]])
    contextual = product(loggers, ["contextual"], rewards, [_HORIZONS[0]])
    shared = product(["shared coin"], ("tied", "separated"), rewards, [_HORIZONS[0]])
    names = ("logger", "arms", "rewards", "rounds")
    return [dict(zip(names, each, strict=True)) for each in (*main, *contextual, *shared)]


def measure(setting: Mapping[str, Any], seed: int) -> list[dict[str, Any]]:
    """One log serves every target, both kinds of propensities and, by its prefix, both horizons."""
    full, targets = simulate(setting, seed)
    chosen = held_log(header_of(full), rounds_of(full)._replace(probabilities=None))
    horizons = [horizon for horizon in _HORIZONS if horizon <= len(full)]
    players = [_remembering(target) for target in targets.values()]
    rows = []
    for logged, log in (("all", full), ("chosen", chosen)):
        running = Pass(log, [Question(each) for each in players], "stabilized", None)
        earned = np.empty((len(targets), len(log)))
        for start, stop in pairwise([0, *horizons]):
            block = log[start:stop]
            running.add(block)
            earned[:, start:stop] = [play(block).weights * block.rewards for play in players]
            found = zip(targets.items(), running.estimates(0.05), earned[:, :stop], strict=True)
            for (name, target), estimate, terms in found:
                ips_reach = float(_Z * terms.std(ddof=1) / np.sqrt(stop))
                rows.append(
                    {
                        "horizon": stop,
                        "target": name,
                        "logged": logged,
                        "covers": estimate.lower <= target.value <= estimate.upper,
                        "width": min(estimate.upper - estimate.lower, 1e300),
                        "ips_covers": bool(abs(terms.mean() - target.value) <= ips_reach),
                        "ips_width": 2 * ips_reach,
                    }
                )
    return rows


def _remembering(target: Target) -> Player:
    plays: dict[int, Play] = {}

    def play(block: BanditLog) -> Play:
        if block.first_round not in plays:
            plays[block.first_round] = Play.of(target.probabilities(block.contexts), block)
        return plays[block.first_round]

    return play


def conclude(table: Results) -> Conclusion:
    cells = [{**key, **_summary(rows)} for key, rows in table.groups(*_CELL)]
    repeats = min(cell["repeats"] for cell in cells)
    error = np.sqrt(0.95 * 0.05 / repeats)
    low = [cell for cell in cells if cell["coverage"] < _COVERAGE]
    fair = [cell for cell in cells if cell["ips_coverage"] >= _COVERAGE]
    wide = [cell for cell in fair if (cell["width_ratio"] or 0) > _WIDTH[cell["logged"]]]
    headline = (
        f"In its worst of {len(cells)} cells the default interval covers "
        f"{min(cell['coverage'] for cell in cells):.1%}, and plain IPS's covers "
        f"{min(cell['ips_coverage'] for cell in cells):.1%}."
    )
    findings = [
        f"{len(low)} cells cover less than {_COVERAGE:.0%}. With {repeats:,} repeats a cell's "
        f"standard error is {error:.1%}.",
        f"Plain IPS covers {_COVERAGE:.0%} in {len(fair)} cells. In {len(wide)} of them the median "
        f"width is above {_WIDTH['all']} times IPS's ({_WIDTH['chosen']} with chosen only).",
    ]
    caption = f"A point is a cell. The dashed line marks {_COVERAGE:.0%}."
    figures = {"coverage": (_plot(cells), caption)}
    return Conclusion(headline, findings, {"coverage": cells}, figures, not (low or wide))


def _summary(rows: Results) -> dict[str, Any]:
    width, ips_width = float(np.median(rows["width"])), float(np.median(rows["ips_width"]))
    return {
        "repeats": len(rows),
        "coverage": float(rows["covers"].mean()),
        "ips_coverage": float(rows["ips_covers"].mean()),
        "width_ratio": min(width / ips_width, 1e300) if ips_width else None,
    }


def _plot(cells: list[dict[str, Any]]) -> Figure:
    figure, panels = new_panels(["All probabilities logged", "Chosen propensities only"])
    for axes, logged in zip(panels, _WIDTH, strict=True):
        points = [(c["ips_coverage"], c["coverage"]) for c in cells if c["logged"] == logged]
        axes.plot(*np.transpose(points), "o", markersize=3.5, color=COLOURS[0], alpha=0.6)
        axes.axhline(_COVERAGE, linestyle="--", linewidth=1, color=INK)
        axes.set(xlabel="Coverage of plain IPS", ylabel="Coverage of the default")
    return figure

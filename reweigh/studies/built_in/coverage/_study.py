"""How often the default interval holds the truth, and how wide it is beside plain IPS's."""

from itertools import product

import numpy as np
from matplotlib.figure import Figure

from reweigh.data.log import header_of, held_log, rounds_of
from reweigh.evaluation import compare, evaluate
from reweigh.evaluation._evaluation import Evaluation
from reweigh.evaluation._judging import Judging
from reweigh.evaluation._weights import at_played
from reweigh.report.plots.style import COLOURS, INK
from reweigh.studies._bands import new_panels
from reweigh.studies.built_in.coverage._awkward import CASES
from reweigh.studies.built_in.coverage._logs import DECAYS, simulate
from reweigh.studies.runner._results import Record, Results
from reweigh.studies.runner._study import Conclusion, Setting, Study

_HORIZONS = (3000, 30_000)
_Z = 1.959964
_COVERAGE, _FALSE_WINS = 0.93, 0.04
_CLEAN = "clean"
_WIDTH = {"all": 1.25, "chosen": 1.4}
_CELL = ("logger", "arms", "rewards", "horizon", "target", "logged")


def build(large: bool) -> Study:
    return Study(
        name="coverage",
        about=(
            "How often the default 95% interval holds a policy's true value, on logs from "
            "ε-greedy and Thompson sampling and on logs shaped like real ones, and how wide it is "
            "beside the textbook IPS interval."
        ),
        settings=settings(),
        seeds=2000 if large else 500,
        measure=measure,
        conclude=conclude,
        row_names=_CELL[3:],
    )


def settings() -> list[Record]:
    loggers, rewards = (*DECAYS, "thompson"), ("gaussian", "clicks")
    main = product(loggers, ("tied", "separated"), rewards, [_HORIZONS[1]])
    contextual = product(loggers, ["contextual"], rewards, [_HORIZONS[0]])
    shared = product(["shared coin"], ("tied", "separated"), rewards, [_HORIZONS[0]])
    names = ("logger", "arms", "rewards", "rounds")
    clean = [dict(zip(names, each, strict=True)) for each in (*main, *contextual, *shared)]
    return [{"case": _CLEAN, **each} for each in clean] + [{"case": name} for name in CASES]


def measure(setting: Setting, seed: int) -> list[Record]:
    if setting["case"] == _CLEAN:
        return _measure_clean(setting, seed)
    log, policy, value, lead, bounds = CASES[setting["case"]](np.random.default_rng(seed))
    estimate, comparison = (ask(policy, log, reward_range=bounds) for ask in (evaluate, compare))
    row = {
        "covers": estimate.lower <= value <= estimate.upper,
        "covers_lead": comparison.lower <= lead <= comparison.upper,
        "false_win": comparison.verdict == "better" and lead <= 0,
        "true_win": comparison.verdict == "better" and lead > 0,
        "warned": bool(estimate.warnings),
    }
    return [row]


def _measure_clean(setting: Setting, seed: int) -> list[Record]:
    """One log serves every target, both kinds of propensities and, by its prefix, both horizons."""
    full, targets = simulate(setting, seed)
    chosen = held_log(header_of(full), rounds_of(full)._replace(probabilities=None))
    policies = {name: target.probabilities(full.contexts) for name, target in targets.items()}
    earned = [at_played(f, full) / full.propensities * full.rewards for f in policies.values()]
    rows = []
    for (logged, log), stop in product((("all", full), ("chosen", chosen)), _HORIZONS):
        if stop > len(log):
            continue
        # What `evaluate` does, for all the targets in one pass.
        cut = {name: f[:stop] for name, f in policies.items()}
        evaluation = Evaluation(cut, log[:stop], Judging(baseline=None))
        estimates = evaluation.estimation().read().result(0.05)
        found = zip(targets.items(), estimates, earned, strict=True)
        for (name, target), estimate, terms in found:
            ips_reach = float(_Z * terms[:stop].std(ddof=1) / np.sqrt(stop))
            rows.append(
                {
                    "horizon": stop,
                    "target": name,
                    "logged": logged,
                    "covers": estimate.lower <= target.value <= estimate.upper,
                    "width": min(estimate.upper - estimate.lower, 1e300),
                    "warned": bool(evaluation.audit.findings),
                    "ips_covers": bool(abs(terms[:stop].mean() - target.value) <= ips_reach),
                    "ips_width": 2 * ips_reach,
                }
            )
    return rows


def conclude(table: Results) -> Conclusion:
    cells = [{**key, **_summary(rows)} for key, rows in table.where(case=_CLEAN).groups(*_CELL)]
    awkward = [
        {**key, **_awkward_summary(rows)}
        for key, rows in table.groups("case")
        if key["case"] != _CLEAN
    ]
    wrong = [
        cell
        for cell in awkward
        if min(cell["coverage"], cell["lead_coverage"]) < _COVERAGE
        or cell["false_wins"] > _FALSE_WINS
    ]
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
        f"Of {len(awkward)} logs shaped like real ones, {len(wrong)} cover less than "
        f"{_COVERAGE:.0%} or give more than {_FALSE_WINS:.0%} false wins.",
    ]
    caption = f"A point is a cell. The dashed line marks {_COVERAGE:.0%}."
    figures = {"coverage": (_plot(cells), caption)}
    tables = {"awkward": awkward, "coverage": cells}
    return Conclusion(headline, findings, tables, figures, not (low or wide or wrong))


def _awkward_summary(rows: Results) -> Record:
    shares = {
        "coverage": "covers",
        "lead_coverage": "covers_lead",
        "false_wins": "false_win",
        "true_wins": "true_win",
        "warned": "warned",
    }
    return {"repeats": len(rows)} | {name: float(rows[c].mean()) for name, c in shares.items()}


def _summary(rows: Results) -> Record:
    width, ips_width = float(np.median(rows["width"])), float(np.median(rows["ips_width"]))
    return {
        "repeats": len(rows),
        "coverage": float(rows["covers"].mean()),
        "alarms": float(rows["warned"].mean()),
        "ips_coverage": float(rows["ips_covers"].mean()),
        "width_ratio": min(width / ips_width, 1e300) if ips_width else None,
    }


def _plot(cells: list[Record]) -> Figure:
    figure, panels = new_panels(["All probabilities logged", "Chosen propensities only"])
    for axes, logged in zip(panels, _WIDTH, strict=True):
        points = [(c["ips_coverage"], c["coverage"]) for c in cells if c["logged"] == logged]
        axes.plot(*np.transpose(points), "o", markersize=3.5, color=COLOURS[0], alpha=0.6)
        axes.axhline(_COVERAGE, linestyle="--", linewidth=1, color=INK)
        axes.set(xlabel="Coverage of plain IPS", ylabel="Coverage of the default")
    return figure

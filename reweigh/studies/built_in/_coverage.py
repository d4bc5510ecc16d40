"""How often the default interval holds the truth, and how wide it is beside plain IPS's."""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import NamedTuple, cast

import numpy as np
from matplotlib.figure import Figure

from reweigh.agents import BetaThompsonSampling, EpsilonGreedy, ThompsonSampling
from reweigh.data.log import BanditLog, header_of, held_log, rounds_of
from reweigh.envs._synthetic import LinearEnv
from reweigh.evaluation import compare, evaluate
from reweigh.evaluation._evaluation import Evaluation
from reweigh.evaluation._judging import Judging
from reweigh.evaluation._weights import at_played
from reweigh.online.collecting.run import collect
from reweigh.online.collecting.sources import AnyEnv
from reweigh.pipeline.catalog import make_env
from reweigh.policy.selectors import best_allowed
from reweigh.report.rendering import COLOURS, INK
from reweigh.studies._plots import new_panels
from reweigh.studies._results import Record, Results
from reweigh.studies._study import Conclusion, Setting, Study
from reweigh.studies.built_in._awkward_logs import CASES

_HORIZONS = (3000, 30_000)
_Z = 1.959964
_COVERAGE, _FALSE_WINS = 0.93, 0.04
_CLEAN = "clean"
_WIDTH = {"all": 1.25, "chosen": 1.4}
_CELL = ("logger", "arms", "rewards", "horizon", "target", "logged")
_DECAYS = {"β=1/3": 1 / 3, "β=1/2": 1 / 2, "β=0.7": 0.7}
_ARMS = 3
_MEANS = {
    ("gaussian", "tied"): (1.0, 1.0, 1.0),
    ("gaussian", "separated"): (0.5, 1.0, 1.5),
    ("clicks", "tied"): (0.02, 0.02, 0.02),
    ("clicks", "separated"): (0.01, 0.02, 0.03),
}
_THOMPSON_BATCH = 100
_SHARED_BATCH = 10
_SHARED_REFIT = 100


def coverage_study(large: bool) -> Study:
    return Study(
        name="coverage",
        about=(
            "How often the default 95% interval holds a policy's true value, on logs from "
            "ε-greedy and Thompson sampling and on logs shaped like real ones, and how wide it is "
            "beside the textbook IPS interval."
        ),
        settings=_settings(),
        seeds=2000 if large else 500,
        measure=measure,
        conclude=conclude,
        row_names=_CELL[3:],
    )


def _settings() -> list[Record]:
    loggers, rewards = (*_DECAYS, "thompson"), ("gaussian", "clicks")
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
    full, targets = _clean_log(setting, seed)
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


class Target(NamedTuple):
    probabilities: Callable[[np.ndarray], np.ndarray]
    value: float


def _clean_log(setting: Setting, seed: int) -> tuple[BanditLog, dict[str, Target]]:
    logger, rewards, arms, rounds = (setting[k] for k in ("logger", "rewards", "arms", "rounds"))
    if arms == "contextual":
        env, targets = _contextual_problem(rewards)
        return _collect(env, logger, False, rounds, seed), targets
    means = _MEANS[rewards, arms]
    rng = np.random.default_rng([seed, 1])
    if logger == "shared coin":
        played = _shared_coin_log(np.array(means), rewards == "clicks", rounds, rng)
    else:
        env = make_env(
            "reweigh/MultiArmed-v0", means=means, noise=None if rewards == "clicks" else 1.0
        )
        played = _collect(env, logger, rewards == "clicks", rounds, seed)
    # A context that the logger ignores and that predicts nothing, for the third target to use.
    log = BanditLog(
        rng.uniform(-1, 1, (rounds, 1)),
        played.actions,
        played.rewards,
        played.probabilities,
        batches=played.batches,
        shared_draws=played.shared_draws,
    )
    return log, {
        "best": Target(partial(_always, _ARMS - 1), means[-1]),
        "worst": Target(partial(_always, 0), means[0]),
        "contextual": Target(_by_sign, (means[0] + means[-1]) / 2),
    }


def _collect(env: AnyEnv, logger: str, beta_prior: bool, rounds: int, seed: int) -> BanditLog:
    if logger in _DECAYS:
        return collect(env, EpsilonGreedy(_ARMS, beta=_DECAYS[logger]), rounds=rounds, seed=seed)
    agent = (BetaThompsonSampling if beta_prior else ThompsonSampling)(_ARMS)
    return collect(env, agent, rounds=rounds, batch_size=_THOMPSON_BATCH, seed=seed)


@cache
def _contextual_problem(rewards: str) -> tuple[AnyEnv, dict[str, Target]]:
    shape = {"n_actions": _ARMS, "n_features": 2}
    if rewards == "clicks":
        env = make_env("reweigh/Logistic-v0", intercept=-4.1, **shape)
    else:
        env = make_env("reweigh/Linear-v0", noise=0.5, **shape)
    problem = cast(LinearEnv, env.unwrapped)
    coefficients = problem.coefficients
    rules: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "best": lambda contexts: best_allowed(contexts @ coefficients.T, None),
        "worst": lambda contexts: best_allowed(contexts @ -coefficients.T, None),
        "contextual": _by_sign,
    }
    # A midpoint grid: the env's own sampled truth would err by a good part of a standard error.
    axis = np.sqrt(3) * (np.arange(-400, 400) + 0.5) / 400
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    means = problem.mean_rewards(grid)
    return env, {
        name: Target(rule, float(np.vdot(rule(grid), means)) / len(grid))
        for name, rule in rules.items()
    }


def _always(arm: int, contexts: np.ndarray) -> np.ndarray:
    return np.broadcast_to(np.eye(_ARMS)[arm], (len(contexts), _ARMS))


def _by_sign(contexts: np.ndarray) -> np.ndarray:
    return np.eye(_ARMS).take((contexts[:, 0] > 0) * (_ARMS - 1), axis=0)


def _shared_coin_log(
    means: np.ndarray, clicks: bool, rounds: int, rng: np.random.Generator
) -> BanditLog:
    """As DQN over parallel envs: one toss decides whether a whole batch explores."""
    batches = np.arange(rounds) // _SHARED_BATCH
    epsilon = (1.0 + batches * _SHARED_BATCH) ** (-1 / 3)
    explores = rng.random(batches[-1] + 1)[batches] < epsilon
    actions = rng.integers(_ARMS, size=rounds)
    paid = rng.random((rounds, 1)) < means if clicks else means + rng.normal(size=(rounds, 1))
    logged = np.repeat(epsilon[:, None] / _ARMS, _ARMS, axis=1)
    rewards, totals, counts = np.empty(rounds), np.zeros(_ARMS), np.ones(_ARMS)
    for start in range(0, rounds, _SHARED_REFIT):
        rows = np.arange(start, min(start + _SHARED_REFIT, rounds))
        greedy = (totals / counts).argmax()
        logged[rows, greedy] += 1 - epsilon[rows]
        actions[rows] = np.where(explores[rows], actions[rows], greedy)
        rewards[rows] = paid[rows, actions[rows]]
        totals += np.bincount(actions[rows], rewards[rows], _ARMS)
        counts += np.bincount(actions[rows], minlength=_ARMS)
    return BanditLog(None, actions, rewards, logged, batches=batches, shared_draws=True)

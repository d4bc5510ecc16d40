"""Does ISWERM's excess risk fall as the theorems say?

`rates` is about the worst case, T^(-(1-β)/2). `margin` is about problems with few close calls.
"""

from collections.abc import Iterator
from functools import cache, cached_property, partial
from itertools import pairwise, product
from typing import cast

import numpy as np
from matplotlib.figure import Figure

from reweigh import collect
from reweigh.agents import EpsilonGreedy
from reweigh.envs._bandit_env import BanditEnv
from reweigh.envs._synthetic import MarginEnv, coin_flips
from reweigh.envs._truth import Population, equally_likely
from reweigh.evaluation import FiniteLearner, TreeLearner, learn
from reweigh.protocols import PolicyLike
from reweigh.report.rendering import GREY, legend, new_figure
from reweigh.studies import _plots as plots
from reweigh.studies._results import Band, Record, Results, Row, log_slope, resampled
from reweigh.studies._study import Conclusion, Setting, Study

BETAS = (0.2, 1 / 3, 0.5)
GAPS = tuple(0.02 * 2**k for k in range(6))
_N_CONTEXTS = 8
# On indicators this large, ridge's penalty and intercept vanish: it predicts per-context means.
_CONTEXTS = 1e4 * np.eye(_N_CONTEXTS)
TOLERANCE = 0.05


class DecoyEnv(BanditEnv):
    """Eight contexts and three Bernoulli arms: arm 0 pays 0.9, and the others 0.4 ± gap/2.

    The logger settles on arm 0, so it plays the two arms that matter only when it explores.
    """

    def __init__(self, gap: float, problem_seed: int) -> None:
        super().__init__(3, _N_CONTEXTS, low=0.0, high=_CONTEXTS.max(), problem_seed=problem_seed)
        lead = np.random.default_rng([problem_seed, 2]).choice([-gap, gap], _N_CONTEXTS) / 2
        self.means = np.column_stack([np.full(_N_CONTEXTS, 0.9), 0.4 + lead, 0.4 - lead])

    def sample_contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return _CONTEXTS.take((rng.random(n) * _N_CONTEXTS).astype(int), axis=0)

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        return self.means.take(contexts.argmax(axis=1), axis=0)

    def sample_rewards(self, means: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return coin_flips(means, rng)

    @cached_property
    def _population(self) -> Population:
        return equally_likely(_CONTEXTS)


class TabularPolicy:
    """The policy that plays `arms[c]` in context c."""

    def __init__(self, arms: tuple[int, ...]) -> None:
        self._rows = np.eye(3)[list(arms)]

    def probabilities(self, contexts: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        return self._rows.take(np.asarray(contexts).argmax(axis=1), axis=0)


@cache
def all_maps() -> FiniteLearner:
    return FiniteLearner(TabularPolicy(arms) for arms in product((1, 2), repeat=_N_CONTEXTS))


def _measure_rates(setting: Setting, seed: int) -> Iterator[Row]:
    env, learner = DecoyEnv(setting["gap"], seed), all_maps()
    agent = EpsilonGreedy(3, beta=setting["beta"])
    log = collect(env, agent, rounds=setting["lengths"][-1], seed=seed)
    best = env.value(TabularPolicy(tuple(1 + env.means[:, 1:].argmax(axis=1))))
    blind = np.random.default_rng([seed, 3])
    for rounds in setting["lengths"]:
        learned = cast(PolicyLike, learn(log[:rounds], learner, scores="is").rule)
        guessed = learner.policies[blind.integers(len(learner.policies))]
        yield {
            "rounds": rounds,
            "regret": best - env.value(learned),
            "control_regret": best - env.value(guessed),
        }


def rates_study(large: bool) -> Study:
    lengths = [2**power for power in range(9, 17 if large else 15)]
    gaps = (0.01, *GAPS) if large else GAPS  # the hardest gap shrinks as T grows
    return Study(
        name="rates",
        about=(
            "Eight equally likely contexts and three Bernoulli arms. Arm 0 pays 0.9 and is outside "
            "the class; arms 1 and 2 pay 0.4 ± Δ/2, and each run draws the better one for each "
            "context. The logger is ε-greedy on per-context means, with ε = t^-β. ISWERM picks "
            "among all 256 maps to arms 1 and 2, on prefixes of one run. Regret is against the "
            "best map (excess risk is a third of it), averaged over runs; the worst case is its "
            "maximum over a fixed grid of Δ. The control picks a map at random."
        ),
        settings=[{"beta": b, "gap": gap, "lengths": lengths} for b in BETAS for gap in gaps],
        seeds=1000 if large else 400,
        measure=_measure_rates,
        conclude=_conclude_rates,
    )


def _conclude_rates(table: Results) -> Conclusion:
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
            f"The largest mean regret over Δ. Dashed lines have the theorem's slope. {plots.BANDS}",
        ),
        "rates-fixed": (
            _plot_fixed(table),
            f"Each fixed Δ, until no run errs. The worst case is their upper edge. {plots.BANDS}",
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
    slope = Band.of(row, "slope")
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
    plots.set_log_axes(axes, rounds)
    for index, row in reversed(list(enumerate(worst))):
        runs = _hardest(_runs(table.where(beta=row["beta"]), "regret"))
        label = f"β = {row['beta']:.2g}: slope {row['slope']:.2f}, theory {row['theory']:.2f}"
        plots.draw_rate(axes, rounds, runs, row["theory"], label, index)
    control = _hardest(_runs(table.where(beta=worst[0]["beta"]), "control_regret"))
    label = f"Ignoring the data: slope {worst[0]['control_slope']:z.2f}"
    plots.draw_curve(axes, rounds, control, label=label.replace("-", "−"), color=GREY)
    axes.plot([], [], "--", color=GREY, linewidth=1, label="Theory: slope −(1−β)/2")
    axes.set_title("ISWERM on ε-greedy logs, with ε = $t^{-β}$", fontsize=11)
    axes.set_ylabel("Worst-case regret of the learned policy")
    plots.label_log_values(axes)
    legend(axes, loc="upper right", bbox_to_anchor=(1, 0.93))
    return figure


def _plot_fixed(table: Results) -> Figure:
    named = {
        "beta": np.array([f"β = {beta:.2g}" for beta in table["beta"]]),
        "gap": np.array([f"Δ = {gap:g}" for gap in table["gap"]]),
    }
    table = Results(table.columns | named)
    return plots.plot_curves(table, "regret", "Regret", panel="beta", lines=["gap"])


def margin_study(large: bool) -> Study:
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
        measure=_measure_margin,
        conclude=_conclude_margin,
    )


@cache
def _margin_env(nu: float) -> MarginEnv:
    """One for all cells, since its truth is costly to set up. `collect` reseeds it."""
    return MarginEnv(nu=nu)


def _measure_margin(setting: Setting, seed: int) -> Iterator[Row]:
    env, agent = _margin_env(setting["nu"]), EpsilonGreedy(2, beta=setting["beta"])
    log = collect(env, agent, rounds=setting["lengths"][-1], seed=seed)
    for rounds in setting["lengths"]:
        policy = learn(log[:rounds], TreeLearner(1, threads=1), scores="is")
        yield {"rounds": rounds, "regret": env.optimal_value - env.value(policy)}


def _conclude_margin(table: Results) -> Conclusion:
    slopes = [_margin_slope(rows, **key) for key, rows in table.groups("beta", "nu")]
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
    caption = f"Regret of the learned threshold. Dashed lines have the bound's slope. {plots.BANDS}"
    return Conclusion(
        headline,
        list(map(_margin_sentence, slopes)),
        {"slopes": slopes},
        {"margin": (_plot_margin(table, slopes), caption)},
        as_hoped=ordered and not slower,
    )


def _margin_slope(rows: Results, beta: float, nu: float) -> Record:
    slope = resampled(partial(log_slope, np.array(rows.levels("rounds"))), rows.by_seed("regret"))
    bound = -(1 - beta) * (1 + nu) / (2 + nu)
    return {"beta": beta, "nu": nu, **slope.columns("slope"), "bound": bound}


def _margin_sentence(row: Record) -> str:
    slope, bound = Band.of(row, "slope"), row["bound"]
    remark = ""
    if slope.lower > bound:
        remark = " Over these lengths it is slower than the theory."
    elif slope.upper < bound:
        remark = " That is faster, which an upper bound allows."
    return (
        f"β = {row['beta']:.2g}, ν = {row['nu']:g}: slope {slope.text('.3f')}; "
        f"the bound has {bound:.3f}.{remark}"
    )


def _plot_margin(table: Results, slopes: list[Record]) -> Figure:
    nus, rounds = table.levels("nu"), table.levels("rounds")
    figure, panels = plots.new_panels([f"ν = {nu:g}" for nu in nus])
    for axes, nu in zip(panels, nus, strict=True):
        plots.set_log_axes(axes, rounds)
        for index, row in enumerate(row for row in slopes if row["nu"] == nu):
            runs = table.where(beta=row["beta"], nu=nu).by_seed("regret")
            label = f"β = {row['beta']:.2g}: slope {row['slope']:.2f}, bound {row['bound']:.2f}"
            plots.draw_rate(axes, rounds, runs, row["bound"], label, index)
        plots.label_log_values(axes)
        legend(axes, loc="lower left", fontsize=8)
    figure.supylabel("Regret", fontsize=10)
    return figure

"""One cell of a grid: an agent's log, and what the learners and estimators make of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from copy import deepcopy
from functools import cache, partial
from typing import NamedTuple, cast

import numpy as np

from reweigh._support.labels import label_text
from reweigh._support.validation import as_mask
from reweigh.data.amounts import Grid
from reweigh.data.log import BanditLog
from reweigh.envs._bandit_env import BanditEnv, best_at_start, means_at_start
from reweigh.envs._truth import as_amounts_in
from reweigh.evaluation import evaluate
from reweigh.evaluation._costs import ActionCosts, fixed_costs
from reweigh.evaluation.diagnostics._audit import Audit
from reweigh.evaluation.estimators._methods import METHODS, as_method
from reweigh.online.collecting.run import collect
from reweigh.online.collecting.sources import AnyEnv
from reweigh.pipeline import catalog
from reweigh.pipeline.experiment import (
    knowing_env,
    rounds_in_question,
    true_values,
    value_in,
    with_metrics,
)
from reweigh.pipeline.job import Job
from reweigh.pipeline.options import Options, Step, dotted, option_named
from reweigh.pipeline.outcome import Outcome
from reweigh.policy.adapt import as_policy
from reweigh.policy.matching import CONSTANT, action_indices
from reweigh.policy.selectors import best_allowed
from reweigh.protocols import AgentLike, AnyPolicy, Learner, PolicyLike, Sb3Model
from reweigh.studies._results import Record, Row, is_plain
from reweigh.studies._study import CURVES, Setting, SideRows, single_threaded

ESTIMATES = "estimates"
TRIAL_ROUNDS = 10_000
_CURVE_POINTS = 50
_SB3_NAMES = {"minibatch_size": "batch_size", "batch_size": "update_every"}


class GridEntry(NamedTuple):
    """One thing that a grid lists. `maker` is a name, a factory, or the thing itself.

    `settings` go to the maker, and `options` to the call that uses what it makes. Each use gets
    its own copy of both.
    """

    label: str
    maker: str | catalog.Factory | Learner
    settings: Record
    options: Record

    def columns(self, kind: str) -> dict[str, object]:
        given = dotted(self.settings | self.options, ["scores"])
        plain = {f"{kind}.{key}": x for key, x in given.items() if is_plain(x)}
        return {kind: self.label, **plain}

    def as_env(self, seed: int, new_problems: bool) -> tuple[AnyEnv, Record]:
        """And the settings that were drawn for it."""
        drawn = {}
        if new_problems and "problem_seed" not in self.settings:
            # Not the seed itself, from which an agent might draw the problem's very coefficients.
            stream = np.random.SeedSequence(seed).spawn(3)[2]
            drawn["problem_seed"] = int(stream.generate_state(1)[0] >> 1)
        maker = cast(str | catalog.Factory, self.maker)
        return catalog.make_env(maker, **drawn | deepcopy(self.settings)), drawn

    def as_agent(self, env: AnyEnv, seed: int) -> tuple[AgentLike | Sb3Model, Record]:
        """And the arguments of `collect`."""
        settings, options = deepcopy(self.settings), dict(self.options)
        if self.maker in catalog.SB3_AGENTS:  # these have their batches built in
            if "batch_size" in options:
                settings["batch_size"] = options.pop("batch_size")
            settings = {_SB3_NAMES.get(key, key): value for key, value in settings.items()}
        maker = cast(str | catalog.Factory, self.maker)
        return catalog.make_agent(maker, env, seed, **settings), options

    def as_job(self, seed: int) -> Job:
        """A learner learns from all of a log, unless something is asked of held-out rounds."""
        threads = {"threads": 1} if self.maker == "tree" else {}  # other cells have the cores
        learner = catalog.make_learner(self.maker, seed, **threads | deepcopy(self.settings))
        given = deepcopy(self.options) | {"learner": learner, "seed": seed}
        if not any(option_named(key, Step.HOLD_OUT | Step.COMPARE) for key in self.options):
            given["holdout"] = 0
        return Job.of(Options(Step.JOB, given))

    def guarded_metrics(self) -> Sequence[str]:
        return Options(Step.JOB, self.options).guarded_metrics()

    def as_estimator(self, seed: int) -> Record:
        """The arguments of `evaluate`."""
        if isinstance(self.maker, str) and (self.maker in METHODS or ":" not in self.maker):
            method = catalog.build(self.label, lambda: str(self.maker), **self.settings)
        else:
            method = catalog.make(self.maker, seed, **deepcopy(self.settings))
        as_method(method)
        return {"method": method, **catalog.with_regressor(deepcopy(self.options))}

    def as_target(self, env: BanditEnv) -> PolicyLike | str:
        """A policy that both `evaluate` and the env's `value` take."""
        name = self.maker
        if isinstance(name, str) and not (":" in name and self.settings.keys() - {"trust"}):
            target = catalog.build(self.label, _target_named, name, env, **self.settings)
        else:
            target = catalog.make(name, None, **deepcopy(self.settings))
        return cast(PolicyLike | str, as_policy(target))


def _target_named(name: str, env: BanditEnv, /, trust: Sequence[str] = ()) -> AnyPolicy:
    if env.action_range and name == "optimal":
        return _BandAround(env.action_range, partial(best_at_start, env))
    if env.action_range and name.startswith(CONSTANT):
        amount = as_amounts_in(Grid.over(env.action_range), name.removeprefix(CONSTANT), 1)
        return _BandAround(env.action_range, lambda contexts: amount.repeat(len(contexts)))
    if name == "optimal":
        return _OptimalPolicy(env)
    if name.startswith(CONSTANT):
        return _OneAction(env, name.removeprefix(CONSTANT))
    return catalog.policy_named(name, trust)


class _OptimalPolicy:
    """The best action in each context, as the env starts."""

    def __init__(self, env: BanditEnv) -> None:
        self._env = env

    def probabilities(self, contexts: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        means = means_at_start(self._env, contexts)
        return best_allowed(means, as_mask(mask, *means.shape))


class _BandAround:
    """An amount for each context, as a log judges it."""

    def __init__(
        self, action_range: tuple[float, float], amounts: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self.grid, self._amounts = Grid.over(action_range), amounts

    def probabilities(self, contexts: np.ndarray) -> np.ndarray:
        return self.grid.around(self._amounts(contexts))


class _OneAction:
    def __init__(self, env: BanditEnv, label: str) -> None:
        self._row = np.arange(env.n_actions) == action_indices(np.array([label]), env.action_labels)

    def probabilities(self, contexts: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        return np.tile(1.0 * self._row, (len(contexts), 1))


def measure(setting: Setting, seed: int) -> Iterator[Row | SideRows | BanditLog]:
    entries, lengths = setting["entries"], setting["lengths"]
    env, drawn = entries["env"][0].as_env(seed, setting["new_problems"])

    def play(played: AnyEnv) -> BanditLog:
        agent, options = entries["agent"][0].as_agent(played, seed)
        with single_threaded():  # again, for the libraries that making the agent has loaded
            return collect(played, agent, rounds=lengths[-1], seed=seed, **options)

    with closing(env):
        metrics = [name for entry in entries["learner"] for name in entry.guarded_metrics()]
        yield (log := with_metrics(env, metrics, play))
        yield SideRows(CURVES, _curve(log))
        audit = cache(lambda rounds: Audit(log[:rounds]))  # one serves every learner
        for entry in entries["learner"]:
            for rounds in lengths:
                found = _learned(entry.as_job(seed), env, log[:rounds], audit)
                yield drawn | entry.columns("learner") | _logged(log[:rounds]) | found
        if not entries["learner"]:
            yield from (drawn | _logged(log[:rounds]) for rounds in lengths)
        if entries["estimator"] and (known := knowing_env(env)):
            for target in entries["policy"]:
                yield from _estimates(target, entries["estimator"], known, log, lengths, seed)


def _logged(log: BanditLog) -> Record:
    return {
        "rounds": len(log),
        "logged_value": log.rewards.mean(),
        "logged_regret": None if log.regrets is None else log.regrets.mean(),
    }


def _curve(log: BanditLog) -> Row:
    """Means over windows that start short, where an agent changes fastest."""
    edges = np.unique(np.ceil(len(log) * np.linspace(0, 1, _CURVE_POINTS + 1) ** 1.5)).astype(int)
    curve = {"round": edges[1:]}
    for name, values in (("reward", log.rewards), ("regret", log.regrets)):
        if values is not None:
            sums = np.add.reduceat(values, edges[:-1])
            curve |= {name: sums / np.diff(edges), f"cumulative_{name}": sums.cumsum()}
    return curve


def _learned(job: Job, env: AnyEnv, log: BanditLog, audit: Callable[[int], Audit]) -> Record:
    recipe, judged, verdict = job.recipe, None, {}
    with single_threaded():
        if job.holdout:
            outcome = job.run(log)
            policy, verdict = outcome.policy, _verdict(outcome)
            judged = None if outcome.rolling else outcome.judged
        else:
            policy = recipe.fit(log, audit(len(log)), (), recipe.deadline())
    rounds, costs = rounds_in_question(log, judged), fixed_costs(recipe.costs, log)
    worth = _worth(policy, env, rounds, costs, recipe.seed)
    return worth | {"chosen": policy.selection["chosen"]} | verdict


def _verdict(outcome: Outcome) -> Record:
    estimate, lead = outcome.estimate, outcome.comparison
    assert estimate is not None and lead is not None
    found = {"estimate": estimate, "difference": lead}
    found |= {f"difference[{name}]": each for name, each in lead.metrics.items()}
    found |= {f"difference[{lead.by}={label_text(k)}]": x for k, x in lead.segments.items()}
    row: Record = {"verdict": lead.verdict}
    for name, each in found.items():
        row |= {name: each.value, f"{name}_lower": each.lower, f"{name}_upper": each.upper}
    return row


def _worth(policy: PolicyLike, env: AnyEnv, rounds: range, costs: np.ndarray, seed: int) -> Record:
    if truth := true_values(env, policy, rounds, costs):
        value = truth.pop("true_value")
        return {"value": value, "regret": truth["optimal_value"] - value, **truth}
    # A seed takes an env that drifts back to its first round.
    if not (isinstance(env.unwrapped, BanditEnv) and env.unwrapped.drifts):
        rounds = range(TRIAL_ROUNDS)
    played = collect(env, policy, rounds=rounds.stop, seed=seed + 2**31)
    trial = ActionCosts(costs, played).net(played[rounds.start :])
    regret = None if trial.regrets is None else trial.regrets.mean()
    return {"value": trial.rewards.mean(), "regret": regret}


def _estimates(
    target: GridEntry,
    estimators: Sequence[GridEntry],
    env: BanditEnv,
    log: BanditLog,
    lengths: Sequence[int],
    seed: int,
) -> Iterator[SideRows]:
    policy, truth = target.as_target(env), None
    for rounds in lengths:
        if truth is None or env.drifts:
            truth = value_in(env, policy, range(rounds))
        for entry in estimators:
            arguments = entry.as_estimator(seed)
            with single_threaded():  # the truth is gross of any costs that a policy carries
                found = evaluate(policy, log[:rounds], costs={}, **arguments)
            row = {
                **target.columns("policy"),
                **entry.columns("estimator"),
                "rounds": rounds,
                "true_value": truth,
                "estimate": found.value,
                "lower": found.lower,
                "upper": found.upper,
                "level": 1 - found.alpha,
                "warning": next(iter(found.warnings), None),
            }
            yield SideRows(ESTIMATES, row)

"""One cell of a grid: an agent's log, and what the learners and estimators make of it."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from reweigh import collect
from reweigh._support.labels import label_text
from reweigh.data.log import BanditLog
from reweigh.evaluation._costs import as_costs, net_of_costs
from reweigh.evaluation.diagnostics._audit import Audit
from reweigh.online.collecting.sources import AnyEnv
from reweigh.protocols import PolicyLike
from reweigh.studies.experiment._experiment import learn_and_judge
from reweigh.studies.experiment._metrics import with_metrics
from reweigh.studies.experiment._outcome import Outcome
from reweigh.studies.experiment._true_values import knowing_env, rounds_in_question, true_values
from reweigh.studies.grid._entries import Entry
from reweigh.studies.grid._estimators import estimates
from reweigh.studies.runner._cells import single_threaded
from reweigh.studies.runner._results import Record, Row
from reweigh.studies.runner._study import CURVES, Setting, SideRows

TRIAL_ROUNDS = 10_000
_CURVE_POINTS = 50


class CellEntries(NamedTuple):
    env: Entry
    agent: Entry
    learners: Sequence[Entry]
    estimators: Sequence[Entry]
    policies: Sequence[Entry]


def env_for(entry: Entry, seed: int, new_problems: bool) -> tuple[AnyEnv, Record]:
    """The env, and the settings that were drawn for it."""
    drawn = {}
    if new_problems and "problem_seed" not in entry.settings:
        # Not the seed itself, from which an agent might draw the problem's very coefficients.
        stream = np.random.SeedSequence(seed).spawn(3)[2]
        drawn["problem_seed"] = int(stream.generate_state(1)[0] >> 1)
    return entry.make_env(**drawn), drawn


def measure(setting: Setting, seed: int) -> Iterator[Row | SideRows | BanditLog]:
    cell, lengths = setting["entries"], setting["lengths"]
    env, drawn = env_for(cell.env, seed, setting["new_problems"])

    def play(played: AnyEnv) -> BanditLog:
        agent = cell.agent.make_agent(played, seed)
        with single_threaded():  # again, for the libraries that making the agent has loaded
            return collect(
                played, agent, rounds=lengths[-1], seed=seed, **cell.agent.play_options()
            )

    with closing(env):
        metrics = [name for entry in cell.learners for name in entry.procedure().metrics()]
        yield (log := with_metrics(env, metrics, play))
        yield SideRows(CURVES, _curve(log))
        for entry in cell.learners:
            for rounds in lengths:
                found = _learned(entry, env, log[:rounds], seed)
                yield drawn | entry.columns("learner") | _logged(log[:rounds]) | found
        if not cell.learners:
            yield from (drawn | _logged(log[:rounds]) for rounds in lengths)
        if cell.estimators and (known := knowing_env(env)):
            yield from estimates(cell.estimators, cell.policies, known, log, lengths, seed)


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


def _learned(entry: Entry, env: AnyEnv, log: BanditLog, seed: int) -> Record:
    procedure = entry.procedure()
    recipe, judged, verdict = procedure.recipe(entry.make_learner(seed), seed), None, {}
    with single_threaded():
        if procedure.holdout:
            outcome = learn_and_judge(log, recipe, procedure.holdout, (), procedure.judging())
            policy, verdict = outcome.policy, _verdict(outcome)
            judged = None if outcome.rolling else outcome.judged
        else:
            policy = recipe.fit(log, Audit(log), (), recipe.deadline())
    worth = _worth(policy, env, rounds_in_question(log, judged), as_costs(recipe.costs, log), seed)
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
    if not getattr(env.unwrapped, "drifts", False):
        rounds = range(TRIAL_ROUNDS)
    played = collect(env, policy, rounds=rounds.stop, seed=seed + 2**31)
    trial = net_of_costs(played[rounds.start :], costs)
    regret = None if trial.regrets is None else trial.regrets.mean()
    return {"value": trial.rewards.mean(), "regret": regret}

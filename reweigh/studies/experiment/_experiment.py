"""The main job: collect, learn from the earlier rounds, and judge on the later ones."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.wrappers import TimeLimit

from reweigh import evaluation
from reweigh._collecting.run import collect_described
from reweigh._collecting.sources import bare_env
from reweigh._core.callbacks import Notifier
from reweigh._core.log import BanditLog
from reweigh._support.validation import real_number, whole_number
from reweigh.envs import BanditEnv
from reweigh.studies.experiment._catalog import make_agent, make_env, make_learner

if TYPE_CHECKING:
    from reweigh._core.policy import LearnedPolicy
    from reweigh.evaluation import Estimate
    from reweigh.evaluation.diagnostics._diagnosis import Diagnosis

_GROUPS = ("env", "agent", "learner")


@dataclass(frozen=True)
class Outcome:
    """A policy learned from the start of a log, and what the rest of the log says of it."""

    log: BanditLog
    policy: "LearnedPolicy"
    learned_rounds: int
    diagnosis: "Diagnosis"
    estimate: "Estimate | None" = None
    comparison: "Estimate | None" = None
    truth: dict[str, float] = field(default_factory=dict)

    @property
    def warnings(self) -> list[str]:
        judged = [each.warnings for each in (self.estimate, self.comparison) if each]
        # These findings undo the verdict; the others are advice for the next log.
        grave = [str(f) for f in self.diagnosis.findings if f.serious or f.code.endswith("drift")]
        notes = [grave, self.log.warnings, self.policy.selection["warnings"], *judged]
        return list(dict.fromkeys(note for group in notes for note in group))

    def summary(self) -> dict[str, Any]:
        """Flat JSON values. What was not judged is None."""
        estimate = self.estimate.to_dict() if self.estimate else {}
        lead = self.comparison.to_dict() if self.comparison else {}
        return {
            "rounds": len(self.log),
            "learned_rounds": self.learned_rounds,
            "evaluated_rounds": len(self.log) - self.learned_rounds,
            "n_actions": self.log.n_actions,
            "features": list(self.log.feature_names),
            "chosen": self.policy.selection["chosen"],
            **{
                key: estimate.get(key) for key in ("logged_value", "value", "lower", "upper", "ess")
            },
            "baseline": estimate.get("logged_value"),
            "difference": lead.get("value"),
            "difference_lower": lead.get("lower"),
            "difference_upper": lead.get("upper"),
            "verdict": lead.get("verdict"),
            "verdict_against_greedy": (lead.get("against_greedy") or {}).get("verdict"),
            **self.truth,
            "warnings": self.warnings,
        }

    def write_report(self, path: Path, command: str) -> None:
        from reweigh.studies.report._log_report import write_report

        write_report(
            path,
            self.log,
            command=command,
            diagnosis=self.diagnosis,
            policy=self.policy,
            estimate=self.estimate,
            comparisons=[self.comparison] if self.comparison else [],
            truth=self.truth,
        )


@dataclass(frozen=True)
class Experiment:
    env: str = "reweigh/Digits-v0"
    agent: str = "epsilon-greedy"
    learner: str = "auto"
    rounds: int = 20_000
    batch_size: int = 1
    holdout: float = 0.25
    seed: int = 0
    out: str | Path | None = None
    env_settings: Mapping[str, Any] = field(default_factory=dict)
    agent_settings: Mapping[str, Any] = field(default_factory=dict)
    learner_settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Experiment":
        plain = [each.name for each in fields(cls) if not each.name.endswith("_settings")]
        given: dict[str, Any] = {f"{group}_settings": {} for group in _GROUPS}
        for key, value in dict(config).items():
            group, _, setting = key.partition(".")
            if key in plain:
                given[key] = value
            elif group in _GROUPS and setting:
                given[f"{group}_settings"][setting] = value
            else:
                raise ValueError(
                    f"unknown key {key!r} in the config: use {', '.join(plain)}, "
                    "or a setting such as 'agent.beta' or 'env.noise'"
                )
        return cls(**given)

    def config(self) -> dict[str, Any]:
        """The inverse of `from_config`, without `out`."""
        flat = {name: value for name, value in vars(self).items() if name != "out"}
        for group in _GROUPS:
            flat |= {f"{group}.{k}": value for k, value in flat.pop(f"{group}_settings").items()}
        return flat

    def collect(
        self, out: Path | None, callbacks: Sequence[Any], resume: bool = False
    ) -> tuple[Any, BanditLog]:
        """The env, and its log."""
        env = make_env(self.env, **self.env_settings)
        agent = make_agent(self.agent, env, whole_number("seed", self.seed), **self.agent_settings)
        # A user's agent does not describe itself, and a resumed run must have the same settings.
        own = {"agent_factory": self.agent, "agent_settings": dict(self.agent_settings)}
        arguments = (self.rounds, self.batch_size, self.seed, out, callbacks, resume)
        return env, collect_described(env, agent, *arguments, own if ":" in self.agent else {})

    def run(self, callbacks: Sequence[Any], command: str) -> Outcome:
        learner = make_learner(self.learner, **self.learner_settings)
        _earlier_share(whole_number("rounds", self.rounds, 1), self.holdout)
        folder = None if self.out is None else Path(self.out)
        env, log = self.collect(folder and folder / "log.parquet", callbacks)
        outcome = learn_and_judge(log, learner, self.holdout, callbacks, seed=self.seed)
        outcome.truth.update(_truth(env, outcome.policy))
        if folder is not None:
            outcome.policy.save(folder / "policy.rwp")
            outcome.write_report(folder / "report.html", command)
        return outcome


def run_experiment(config: Mapping[str, Any], *, callbacks: Iterable[Any] = ()) -> dict[str, Any]:
    """Do what `reweigh run` does, from a flat config to a flat summary, as a sweep needs.

    The keys are env, agent, learner, rounds, batch_size, holdout, seed and out, and settings such
    as "env.noise", "agent.beta" or "learner.depth". Files are written only if `out` is given.
    """
    experiment = Experiment.from_config(config)
    return experiment.run(list(callbacks), f"run_experiment({experiment.config()!r})").summary()


def learn_and_judge(
    log: BanditLog,
    learner: Any,
    holdout: float,
    callbacks: Sequence[Any],
    judging: Mapping[str, Any] | None = None,
    **learning: Any,
) -> Outcome:
    """Learn from all but the last `holdout` share of `log`, and judge that policy on the rest."""
    cut = _cut_between_batches(log, _earlier_share(len(log), holdout))
    diagnosis = evaluation.check(log)
    disorder = [each for each in diagnosis.findings if each.code == "not_in_time_order"]
    if disorder and cut < len(log):
        raise ValueError(f"{disorder[0]} As it is, its last rows are no fair test of a policy.")
    policy = evaluation.learn(log[:cut], learner, callbacks=callbacks, **learning)
    if cut == len(log):
        return Outcome(log, policy, cut, diagnosis)
    estimate = evaluation.evaluate(policy, log[cut:], **(judging or {}))
    comparison = evaluation.compare(policy, log[cut:], **(judging or {}))
    Notifier(callbacks).on_end("evaluate", {"policy": estimate, "against_logger": comparison})
    return Outcome(log, policy, cut, diagnosis, estimate, comparison)


def _earlier_share(rounds: int, holdout: float) -> int:
    if real_number("holdout", holdout, 0, 1) == 0:
        return rounds
    if holdout == 1 or rounds < 2:
        raise ValueError(
            f"a holdout of {holdout} leaves none of {rounds:,} round(s) to learn from; "
            "a holdout of 0 learns from all, and gives no interval"
        )
    return min(max(round(rounds * (1 - holdout)), 1), rounds - 1)


def _cut_between_batches(log: BanditLog, wanted: int) -> int:
    if wanted == len(log):
        return wanted
    starts = np.flatnonzero(np.diff(log.batches)) + 1
    if len(starts):
        return int(starts[np.abs(starts - wanted).argmin()])
    if log.shared_draws:
        raise ValueError("the log is one batch of dependent rounds, so none can be held out")
    warnings.warn(
        f"The log is a single batch, so it is cut within it, at {wanted:,}.", stacklevel=2
    )
    return wanted


def _truth(env: Any, policy: Any) -> dict[str, float]:
    """Nothing for an env that knows no truth, or whose wrappers may have changed it."""
    bare = bare_env(env.env if type(env) is TimeLimit else env)
    if not isinstance(bare, BanditEnv):
        return {}
    truth = {"true_value": bare.value(policy), "optimal_value": bare.optimal_value}
    if getattr(bare, "holdout_rows", 0):
        truth["holdout_value"] = bare.holdout_value(policy)  # type: ignore[attr-defined]
    return truth

"""The main job on an env: collect, learn, judge, and compare with the truth."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gymnasium.wrappers import TimeLimit

from reweigh._collecting.run import collect_described
from reweigh._collecting.sources import bare_env
from reweigh._core.log import BanditLog
from reweigh._support.validation import whole_number
from reweigh.envs import BanditEnv
from reweigh.studies.experiment._catalog import make_agent, make_env, make_learner

if TYPE_CHECKING:
    from reweigh.studies.experiment._outcome import Outcome

_GROUPS = ("env", "agent", "learner")


@dataclass(frozen=True)
class Experiment:
    env: str = "reweigh/Digits-v0"
    agent: str = "epsilon-greedy"
    learner: str = "auto"
    rounds: int = 20_000
    batch_size: int = 1
    holdout: float | str = 0.25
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

    def run(self, callbacks: Sequence[Any], command: str) -> "Outcome":
        from reweigh.evaluation.learners._learn import PolicyRecipe
        from reweigh.studies.experiment._experiment import cuts_of, learn_and_judge

        learner = make_learner(self.learner, **self.learner_settings)
        cuts_of(whole_number("rounds", self.rounds, 1), self.holdout)
        folder = None if self.out is None else Path(self.out)
        env, log = self.collect(folder and folder / "log.parquet", callbacks)
        outcome = learn_and_judge(
            log, PolicyRecipe(learner, seed=self.seed), self.holdout, callbacks
        )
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


def _truth(env: Any, policy: Any) -> dict[str, float]:
    """Nothing for an env that knows no truth, or whose wrappers may have changed it."""
    bare = bare_env(env.env if type(env) is TimeLimit else env)
    if not isinstance(bare, BanditEnv):
        return {}
    truth = {"true_value": bare.value(policy), "optimal_value": bare.optimal_value}
    if getattr(bare, "holdout_rows", 0):
        truth["holdout_value"] = bare.holdout_value(policy)  # type: ignore[attr-defined]
    return truth

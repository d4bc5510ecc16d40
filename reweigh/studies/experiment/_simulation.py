"""The main job on an env: collect, learn, judge, and compare with the truth."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from reweigh._support.files import require_writable, sole_writer
from reweigh._support.strict_json import Document
from reweigh._support.validation import whole_number
from reweigh.callbacks import Callback
from reweigh.data.log import BanditLog
from reweigh.online.collecting.run import collect_described
from reweigh.online.collecting.sources import AnyEnv, env_names
from reweigh.studies.experiment._catalog import make_agent, make_env, make_learner
from reweigh.studies.experiment._metrics import with_metrics
from reweigh.studies.experiment._procedure import Procedure
from reweigh.studies.experiment._true_values import rounds_in_question, true_values
from reweigh.studies.experiment._written import dotted

if TYPE_CHECKING:
    from reweigh.learning.learn import PolicyRecipe
    from reweigh.studies.experiment._outcome import Outcome

_GROUPS = ("env", "agent", "learner")
_KEYS = (*_GROUPS, "rounds", "batch_size", "delay", "seed")
_STAGES = ("collect", "learn", "study")


@dataclass(frozen=True)
class Experiment:
    env: str = "reweigh/Digits-v0"
    agent: str = "epsilon-greedy"
    learner: str = "auto"
    rounds: int = 20_000
    batch_size: int = 1
    delay: int = 0
    seed: int = 0
    out: str | Path | None = None
    env_settings: Mapping[str, object] = field(default_factory=dict)
    agent_settings: Mapping[str, object] = field(default_factory=dict)
    learner_settings: Mapping[str, object] = field(default_factory=dict)
    procedure: Procedure = field(default_factory=Procedure)

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> "Experiment":
        given: Document = {f"{group}_settings": {} for group in _GROUPS}
        procedure = {}
        for key, value in dotted(dict(config), _GROUPS).items():
            group, _, setting = key.partition(".")
            if key in _GROUPS and not isinstance(value, str):
                raise ValueError(f"{key} must be a name, or a dict of settings, not {value!r}")
            if key in (*_KEYS, "out"):
                given[key] = value
            elif group in _GROUPS and setting:
                given[f"{group}_settings"][setting] = value
            elif Procedure.takes(key):
                procedure[key] = value
            elif not (key in _STAGES and isinstance(value, Mapping)):  # as a tracker adds those
                raise ValueError(
                    f"unknown key {key!r} in the config: use "
                    f"{', '.join([*_KEYS, *Procedure.keys(), 'out'])}, "
                    "or a setting such as 'agent.beta' or 'env.noise'"
                )
        return cls(**given, procedure=Procedure.from_config(procedure))

    def config(self) -> Document:
        """The inverse of `from_config`, without `out`."""
        settings = {
            f"{group}.{key}": value
            for group in _GROUPS
            for key, value in getattr(self, f"{group}_settings").items()
        }
        return {key: getattr(self, key) for key in _KEYS} | self.procedure.config() | settings

    def make_env(self) -> AnyEnv:
        return make_env(self.env, **self.env_settings)

    def collect(
        self, env: AnyEnv, out: Path | None, callbacks: Sequence[Callback], resume: bool = False
    ) -> BanditLog:
        agent = make_agent(self.agent, env, whole_number("seed", self.seed), **self.agent_settings)
        # A user's agent does not describe itself, and a resumed run must have the same settings.
        own = {"agent_factory": self.agent, "agent_settings": dict(self.agent_settings)}
        arguments = (self.rounds, self.batch_size, self.seed, out, callbacks, resume)
        return collect_described(
            env, agent, *arguments, own if ":" in self.agent else {}, self.delay
        )

    def run(self, callbacks: Sequence[Callback], command: str) -> "Outcome":
        learner = make_learner(self.learner, **self.learner_settings)
        recipe, env = self.procedure.recipe(learner, self.seed), self.make_env()
        self.procedure.require_fits(env_names(env)[0], whole_number("rounds", self.rounds, 1))
        if self.out is None:
            return self._outcome(env, recipe, None, callbacks)
        folder = Path(self.out)
        with sole_writer(folder / "policy.rwp", folder):
            report = require_writable(folder / "report.html")
            outcome = self._outcome(env, recipe, folder / "log.parquet", callbacks)
            outcome.policy.save(folder / "policy.rwp")
            outcome.write_report(report, command)
        return outcome

    def _outcome(
        self, env: AnyEnv, recipe: "PolicyRecipe", out: Path | None, callbacks: Sequence[Callback]
    ) -> "Outcome":
        from reweigh.evaluation._costs import as_costs
        from reweigh.studies.experiment._experiment import learn_and_judge

        metrics = self.procedure.metrics()
        log = with_metrics(env, metrics, lambda played: self.collect(played, out, callbacks))
        if metrics and out is not None:
            log.save(out)
        judging = self.procedure.judging(budget_curve=out is not None)
        outcome = learn_and_judge(log, recipe, self.procedure.holdout, callbacks, judging)
        rounds = rounds_in_question(log, None if outcome.rolling else outcome.judged)
        outcome.truth.update(true_values(env, outcome.policy, rounds, as_costs(recipe.costs, log)))
        return outcome


def run_experiment(config: Mapping[str, object], *, callbacks: Iterable[Callback] = ()) -> Document:
    """Do what `reweigh run` does, from a config to a flat summary, as a sweep needs.

    Args:
        config: A key for each of that command's options, such as `agent`, `scores` or `max_share`.
            Settings of the env, agent, learner and scores are dotted, as "agent.beta", or nested,
            as `"agent": {"name": "thompson", "floor": 0.5}`. Files are written only given `out`.
        callbacks: These follow the collecting, the learning and the judging.

    Returns:
        What `reweigh run --json` prints.

    Examples:
        >>> config = {"env": "margin", "rounds": 400, "learner": "softmax", "scores": "is"}
        >>> run_experiment(config)["evaluated_rounds"]
        100
    """
    experiment = Experiment.from_config(config)
    return experiment.run(list(callbacks), f"run_experiment({experiment.config()!r})").summary()

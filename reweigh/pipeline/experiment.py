"""The job on a simulated log: collect, learn, judge, and compare with the env's truth."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, SupportsFloat, cast

import gymnasium
import numpy as np
from gymnasium.wrappers import TimeLimit

import reweigh
from reweigh._support.documents import Document
from reweigh._support.files import PathLike, require_writable, sole_writer
from reweigh._support.labels import listed
from reweigh._support.validation import whole_number
from reweigh.callbacks import Callback
from reweigh.data.candidates import label_places
from reweigh.data.log import BanditLog, header_of, held_log, rounds_of
from reweigh.envs._bandit_env import BanditEnv, less_costs
from reweigh.envs._tables import TabularEnv
from reweigh.online.collecting.run import collect_described
from reweigh.online.collecting.sources import AnyEnv, bare_env, env_layout, env_name, env_names
from reweigh.pipeline.catalog import make_agent, make_env
from reweigh.pipeline.options import Options, Step
from reweigh.policy.adapt import adapt
from reweigh.protocols import PolicyLike

if TYPE_CHECKING:
    from reweigh.pipeline.outcome import Outcome

_STAGES = ("collect", "learn", "study")  # a tracker adds a dict to the config under each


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
    given = {
        key: value
        for key, value in dict(config).items()
        if not (key in _STAGES and isinstance(value, Mapping))
    }
    out = cast(PathLike | None, given.pop("out", None))
    options = Options(Step.RUN, given)
    for key in ("env", "agent", "learner"):
        if not isinstance(options[key], str):
            raise ValueError(f"{key} must be a name, or a dict of settings, not {options[key]!r}")
    folder, command = None if out is None else Path(out), f"run_experiment({dict(options)!r})"
    return simulate(options, folder, list(callbacks), command).summary()


def simulate(
    options: Options, folder: Path | None, callbacks: Sequence[Callback], command: str
) -> "Outcome":
    """The log, the policy and the report are written to the folder, if there is one."""
    # `reweigh collect` uses this file too, and needs no learner.
    from reweigh.evaluation._costs import fixed_costs
    from reweigh.pipeline.job import Job

    job, env, metrics = Job.of(options), env_of(options), options.guarded_metrics()
    job.require_fits(env_names(env)[0], whole_number("rounds", options["rounds"], 1))
    with sole_writer(folder / "policy.rwp", folder) if folder else nullcontext():
        report = folder and require_writable(folder / "report.html")
        out = folder and folder / "log.parquet"
        log = with_metrics(env, metrics, lambda each: collect_log(options, each, out, callbacks))
        if metrics and out:
            log.save(out)
        outcome = job.run(log, callbacks, curves=folder is not None)
        rounds = rounds_in_question(log, None if outcome.rolling else outcome.judged)
        truth = true_values(env, outcome.policy, rounds, fixed_costs(job.recipe.costs, log))
        outcome = replace(outcome, truth=truth)
        if folder and report:
            outcome.policy.save(folder / "policy.rwp")
            outcome.write_report(report, command)
    return outcome


def env_of(options: Options) -> AnyEnv:
    return make_env(options["env"], **options.settings("env"))


def collect_log(
    options: Options,
    env: AnyEnv,
    out: Path | None,
    callbacks: Sequence[Callback],
    resume: bool = False,
) -> BanditLog:
    playing, settings = options.arguments(Step.COLLECT), options.settings("agent")
    del playing["env"]
    name = playing.pop("agent")
    agent = make_agent(name, env, whole_number("seed", options["seed"]), **settings)
    if options["warm_start"]:
        _warm_start(agent, reweigh.read_log(options["warm_start"], since=options["since"]), env)
    elif options["since"] is not None:
        raise ValueError("--since picks the recent rounds of --warm-start, and none is given")
    # A user's agent does not describe itself, and a resumed run must have the same settings.
    own = {"agent_factory": name, "agent_settings": settings} if ":" in name else {}
    return collect_described(
        env, agent, out=out, callbacks=callbacks, resume=resume, settings=own, **playing
    )


def _warm_start(agent: object, log: BanditLog, env: AnyEnv) -> None:
    """With the env's own actions and columns, as far as the log knows them by those names."""
    from reweigh.agents._agent import ModelAgent

    if not isinstance(agent, ModelAgent):
        raise ValueError(
            f"--warm-start is for the built-in agents that learn, and not a {type(agent).__name__}"
        )
    layout = env_layout(env)
    is_named = label_places(log.action_labels, layout.labels).max() >= 0
    by_label = is_named and not (layout.header.grid or layout.shows_candidates(adapt(agent)))
    shared = [name for name in layout.header.feature_names if name in log.feature_names]
    agent.warm_start(
        log, action_labels=layout.labels if by_label else None, feature_names=shared or None
    )


def with_metrics(
    env: AnyEnv, names: Sequence[str], play: Callable[[AnyEnv], BanditLog]
) -> BanditLog:
    """The log that `play` makes of the env, with those entries of each step's `info`."""
    if not names:
        return play(env)
    if not isinstance(env, gymnasium.Env):
        raise ValueError("a guardrail needs a single env, and not a vector of them")
    log = play(noting := _NotedInfos(env, names))
    header = header_of(log)
    header = replace(header, roles=replace(header.roles, metrics=tuple(noting.noted)))
    extras = {name: np.array(values[: len(log)]) for name, values in noting.noted.items()}
    return held_log(header, rounds_of(log)._replace(extras=extras))


class _NotedInfos(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, names: Sequence[str]) -> None:
        super().__init__(env)
        self.noted: dict[str, list[float]] = {name: [] for name in names}

    def step(self, action: int) -> tuple[object, SupportsFloat, bool, bool, dict[str, object]]:
        *_, info = outcome = self.env.step(action)
        for name, values in self.noted.items():
            if not isinstance(info.get(name), Real | np.bool_):
                raise ValueError(
                    f"a guardrail is about {name!r}, but the info of {env_name(self.env)}'s step "
                    f"has no such number; it has {listed(list(info), 20)}"
                )
            values.append(float(info[name]))
        return outcome


def knowing_env(env: AnyEnv) -> BanditEnv | None:
    """None for an env that knows no truth, or whose wrappers may have changed it."""
    bare = bare_env(env.env if type(env) is TimeLimit else env)
    return bare if isinstance(bare, BanditEnv) else None


def rounds_in_question(log: BanditLog, judged: BanditLog | None = None) -> range:
    """Those that were held out from a policy, or else those that it would serve next.

    These are a third as many as it learned from, as under the default holdout.
    """
    if judged is not None:
        return range(len(log) - len(judged), len(log))
    return range(len(log), len(log) + max(len(log) // 3, 1))


def true_values(
    env: AnyEnv, policy: PolicyLike, rounds: range, costs: np.ndarray
) -> dict[str, float]:
    """Net of the actions' costs. Nothing, if the env knows no truth."""
    if (known := knowing_env(env)) is None:
        return {}
    known = less_costs(known, costs) if costs.any() else known
    optimum = known.optimal_value_in(rounds) if known.drifts or costs.any() else known.optimal_value
    truth = {"true_value": value_in(known, policy, rounds), "optimal_value": optimum}
    if isinstance(known, TabularEnv) and known.holdout_rows:
        truth["holdout_value"] = known.holdout_value(policy)
    return truth


def value_in(env: BanditEnv, policy: PolicyLike | str, rounds: range) -> float:
    # A user's own `value` may take no rounds.
    return env.value(policy, rounds) if env.drifts else env.value(policy)

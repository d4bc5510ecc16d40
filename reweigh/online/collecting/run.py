"""Running a bandit, and logging the exact probability of each choice."""

import hashlib
import inspect
import shutil
import warnings
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import gymnasium
from gymnasium.vector import VectorEnv

from reweigh._support.documents import fingerprint
from reweigh._support.files import PathLike, require_log_path, sole_writer
from reweigh._support.validation import require_cells, whole_number
from reweigh.callbacks import Callback, Notifier
from reweigh.data.kernel import warm_starts
from reweigh.data.lineage import learned_from, training_name, world_of
from reweigh.data.log import BanditLog, rounds_of, with_header
from reweigh.envs._layout import OfferLayout
from reweigh.io.stored.checkpoint import Checkpoint
from reweigh.online.collecting.player import AgentPlayer, Player
from reweigh.online.collecting.recorder import Recorder
from reweigh.online.collecting.sources import AnyEnv, bare_env, env_layout, env_name, inner_env
from reweigh.policy.adapt import adapt, is_sb3
from reweigh.protocols import AgentLike, PolicyLike, Sb3Model


def collect(
    env: AnyEnv,
    agent: AgentLike | PolicyLike | Sb3Model,
    *,
    rounds: int,
    batch_size: int = 1,
    seed: int = 0,
    out: PathLike | None = None,
    callbacks: Iterable[Callback] = (),
    resume: bool = False,
    delay: int = 0,
) -> BanditLog:
    """Let an agent play an env. Each action is drawn from the very vector that is logged.

    Args:
        env: A Gymnasium env or vector env whose episodes last one round. Its actions are
            Discrete, or a Box of one number.
        agent: An agent, which is updated in place; a stable-baselines3 model; or a fixed policy.
        rounds: How many rounds to play.
        batch_size: The rounds between updates. With a vector env, it is rounded up to whole steps.
        seed: The seed of the env and of the draws.
        out: A Parquet file that the rounds stream to, by way of a checkpoint beside it.
        callbacks: These follow the run, and may stop it.
        resume: Whether to go on from the checkpoint. Given an env and an agent made as before,
            that ends with the log of an unbroken run.
        delay: A round's reward is held back until so many more rounds have been played, and
            reaches the agent at its next update. The log has each reward in its own round, and
            the agent gets those that are left when the run ends.

    Returns:
        The log. If anything is raised, the rounds so far are the exception's `partial_log`.

    Examples:
        >>> import gymnasium as gym
        >>> from reweigh.agents import Uniform
        >>> log = collect(gym.make("reweigh/Quadratic-v0"), Uniform(2), rounds=100)
        >>> len(log), float(log.propensities[0])
        (100, 0.5)
    """
    return collect_described(
        env, agent, rounds, batch_size, seed, out, callbacks, resume, {}, delay
    )


def collect_described(
    env: AnyEnv,
    agent: AgentLike | PolicyLike | Sb3Model,
    rounds: int,
    batch_size: int,
    seed: int,
    out: PathLike | None,
    callbacks: Iterable[Callback],
    resume: bool,
    settings: Mapping[str, object],
    delay: int = 0,
) -> BanditLog:
    """`collect`, for a caller that knows further `settings` which a resumed run must share."""
    path = None if out is None else require_log_path(out)
    rounds, layout = whole_number("rounds", rounds, 1), env_layout(env)
    config = {
        "env": env_name(env),
        "env_settings": _plain_settings(env),
        "agent": _agent_name(agent),
        "learned_from": training_name(agent),
        "batch_size": whole_number("batch_size", batch_size, 1),
        "delay": whole_number("delay", delay),
        "seed": whole_number("seed", seed),
        "num_envs": env.num_envs if isinstance(env, VectorEnv) else 1,
        **settings,
    }
    if warm_starts(agent):  # one log's numbered actions can be given names in several ways
        config["agent_actions"] = adapt(agent).action_labels
    player: Player
    if is_sb3(agent):
        from reweigh.integrations.sb3._collect import ModelPlayer

        player = ModelPlayer(env, agent, layout, batch_size, seed, delay, resume)
    else:
        player = AgentPlayer(env, agent, layout, batch_size, seed, delay)
    layout = player.layout
    if resume and path is None:
        raise ValueError("resume needs `out`, the file of the run to go on with")
    _require_room(rounds, len(layout.labels) + len(layout.names) + 5, path)
    run_id = _planned_id(env, config)
    if warm_starts(agent) and any(
        each.is_hashed and each.start < rounds and world_of(each.run_id) == world_of(run_id)
        for each in learned_from(agent)
    ):
        warnings.warn(
            "The agent was warm-started from a log of this env and seed, so it will meet the same "
            "contexts and noise again, which flatters it. Use another seed.",
            stacklevel=3,
        )
    header = replace(layout.header, run_id=run_id, shared_draws=player.shared_draws)
    with nullcontext() if path is None else sole_writer(path):
        checkpoint = None if path is None else Checkpoint.start(path, header, config, resume)
        if checkpoint is not None and checkpoint.rounds:
            if checkpoint.rounds > rounds:
                raise ValueError(
                    f"cannot resume to {rounds:,} rounds: "
                    f"the checkpoint holds {checkpoint.rounds:,}"
                )
            assert isinstance(player, AgentPlayer)  # a model has refused to resume
            header = checkpoint.header
            player.resume(checkpoint)
        final = not isinstance(layout, OfferLayout)
        recorder = Recorder(header, Notifier(callbacks), path, checkpoint, final)
        try:
            player.play(rounds, recorder, {**config, "rounds": rounds})
            log = recorder.finish(lambda log: layout.finished(_with_final_id(env, log)))
        except BaseException as error:
            if recorder.recorded:
                player.remember(recorder.rescue(error, layout.finished), header.run_id)
            raise
        player.remember(log, header.run_id)
        recorder.notifier.on_end("collect", log)
    return log


def _require_room(rounds: int, width: int, out: Path | None) -> None:
    if out is None:
        require_cells(rounds, width, "the log", "Collect it to a file, with `out`.")
    elif 8 * rounds * width > (free := shutil.disk_usage(out.parent).free):
        raise ValueError(
            f"{rounds:,} rounds need at least {8e-9 * rounds * width:,.2f} GB of disk, "
            f"and {out.parent} has {free / 1e9:,.2f} GB free"
        )


def _agent_name(agent: object) -> str:
    # Another's repr may hold an address, which differs from run to run.
    return repr(agent) if type(agent).__module__.startswith("reweigh.") else type(agent).__name__


def _planned_id(env: AnyEnv, config: Mapping[str, object]) -> str:
    """A run's id. Its first half names the contexts and the noise, and its second all else."""
    parameters = inspect.signature(type(inner_env(env))).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    settings = {
        name: value
        for name, value in _plain_settings(env).items()
        if not (_is_plain(defaults.get(name)) and value == defaults[name])
    }
    world = fingerprint(env_name(env), settings, config["seed"])
    unsaid = ("delay", 0), ("learned_from", None)  # stored runs were named without these
    named = {name: value for name, value in config.items() if (name, value) not in unsaid}
    return f"{world}-{fingerprint({**named, 'env_settings': settings})}"


def _with_final_id(env: AnyEnv, log: BanditLog) -> BanditLog:
    """A user's env or wrapper may keep its settings anywhere, so its rounds tell its runs apart."""
    if _is_described(env):
        return log
    digests = [hashlib.blake2b() for _ in range(4)]
    for block in log.blocks():
        for digest, array in zip(digests, rounds_of(block)[:4], strict=True):
            digest.update(array.tobytes())
    rest = fingerprint(log.run_id, *(digest.digest() for digest in digests))
    return with_header(log, run_id=f"{world_of(log.run_id)}-{rest}")


def _plain_settings(env: AnyEnv) -> dict[str, object]:
    """Those that were given to `gymnasium.make`, and that can be shown and stored."""
    return {name: value for name, value in sorted(_settings(env).items()) if _is_plain(value)}


def _is_described(env: AnyEnv) -> bool:
    """Whether it is one of ours, unchanged, with settings that are all plain."""
    bare = bare_env(env.env if type(env) is gymnasium.Wrapper else env)
    plain = all(value is None or _is_plain(value) for value in _settings(env).values())
    registered = (spec := env.unwrapped.spec) is not None and spec.namespace == "reweigh"
    return plain and type(bare).__module__.startswith("reweigh.envs.") and registered


def _settings(env: AnyEnv) -> Mapping[str, object]:
    return {} if env.unwrapped.spec is None else env.unwrapped.spec.kwargs


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= 100 and all(map(_is_plain, value))
    return isinstance(value, str | int | float)

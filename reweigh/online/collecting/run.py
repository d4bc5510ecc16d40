"""Running a bandit, and logging the exact probability of each choice."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import cast

from reweigh._support.files import PathLike, require_log_path, sole_writer
from reweigh._support.validation import require_cells, whole_number
from reweigh.callbacks import Callback, Notifier
from reweigh.data.lineage import remember
from reweigh.data.log import BanditLog, with_header
from reweigh.data.rounds import Header
from reweigh.io.stored.checkpoint import AgentState, Checkpoint
from reweigh.models.observations import named_after
from reweigh.online.collecting.identity import final_id, plain_settings, planned_id
from reweigh.online.collecting.offers import with_candidates_of
from reweigh.online.collecting.player import Player
from reweigh.online.collecting.recorder import Recorder
from reweigh.online.collecting.sources import AnyEnv, env_name, env_names, env_spaces
from reweigh.policy.adapt import is_sb3
from reweigh.protocols import AgentLike, PolicyLike, Sb3Model, Stateful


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
        env: A Gymnasium env or vector env with discrete actions, whose episodes last one round.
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
    with nullcontext() if path is None else sole_writer(path):
        return _collect(
            env, agent, rounds, batch_size, seed, path, callbacks, resume, settings, delay
        )


def _collect(
    env: AnyEnv,
    agent: AgentLike | PolicyLike | Sb3Model,
    rounds: int,
    batch_size: int,
    seed: int,
    path: Path | None,
    callbacks: Iterable[Callback],
    resume: bool,
    settings: Mapping[str, object],
    delay: int,
) -> BanditLog:
    rounds = whole_number("rounds", rounds, 1)
    labels, features = env_names(env)
    config = {
        "env": env_name(env),
        "env_settings": plain_settings(env),
        "agent": _agent_name(agent),
        "batch_size": whole_number("batch_size", batch_size, 1),
        "delay": whole_number("delay", delay),
        "seed": whole_number("seed", seed),
        "num_envs": getattr(env, "num_envs", 1),
        **settings,
    }
    sb3 = is_sb3(agent)
    if resume and sb3:
        raise ValueError("a stable-baselines3 agent cannot resume: its state is not plain arrays")
    if sb3 and batch_size != 1:
        raise ValueError(
            "a stable-baselines3 agent updates on its own schedule: "
            "set its n_steps or train_freq, not the batch size"
        )
    if sb3 and delay:
        raise ValueError(
            "a stable-baselines3 agent learns from each step at once: it takes no delay"
        )
    if resume and path is None:
        raise ValueError("resume needs `out`, the file of the run to go on with")
    _require_room(rounds, len(labels) + len(features) + 5, path)
    if sb3:
        from reweigh.integrations.sb3._collect import collect_model, shares_draws
    shared_draws = bool(sb3 and shares_draws(env, agent))
    header = Header(labels, features, planned_id(env, config), shared_draws=shared_draws)
    header = named_after(header, env_spaces(env)[0])
    player = None if sb3 else Player(env, cast(PolicyLike, agent), header, batch_size, seed, delay)
    checkpoint = None if path is None else Checkpoint.start(path, header, config, resume)
    header = header if checkpoint is None else checkpoint.header
    if player is not None and checkpoint is not None and checkpoint.rounds:
        _catch_up(player, agent, checkpoint, rounds)

    notifier = Notifier(callbacks)
    recorder = Recorder(header, notifier, path, checkpoint)
    config["rounds"] = rounds
    try:
        if player is None:
            collect_model(
                env,
                agent,
                rounds=rounds,
                seed=seed,
                sink=recorder.add,
                notifier=notifier,
                config=config,
            )
        else:
            notifier.on_start("collect", rounds, config)
            _play(player, agent, header.run_id, rounds, recorder, notifier)
        log = recorder.finish(partial(_completed, env))
    except BaseException as error:
        if player is not None and (block := player.take_block()) is not None:
            recorder.keep(block)
            remember(agent, header.run_id, player.played)
        recorder.rescue(error)
        raise
    remember(agent, log.run_id, len(log), formerly=header.run_id)
    notifier.on_end("collect", log)
    return log


def _completed(env: AnyEnv, log: BanditLog) -> BanditLog:
    return with_candidates_of(env, with_header(log, run_id=final_id(env, log)))


def _play(
    player: Player, agent: object, run: str, rounds: int, recorder: Recorder, notifier: Notifier
) -> None:
    if hasattr(agent, "get_state"):
        recorder.snapshot = lambda: AgentState.of(cast(Stateful, agent), player.learned)
    while player.played < rounds:
        look = notifier.rounds_to_next_look(player.played) or rounds
        player.play(min(player.played + look, rounds), rounds)
        remember(agent, run, player.played)
        if (block := player.take_block()) is not None and recorder.add(block):
            break
    player.finish()


def _catch_up(player: Player, agent: object, checkpoint: Checkpoint, rounds: int) -> None:
    if checkpoint.rounds > rounds:
        raise ValueError(
            f"cannot resume to {rounds:,} rounds: the checkpoint holds {checkpoint.rounds:,}"
        )
    if checkpoint.agent is not None:
        cast(Stateful, agent).set_state(checkpoint.agent.arrays)
    player.catch_up(checkpoint.log(), 0 if checkpoint.agent is None else checkpoint.agent.rounds)
    remember(agent, checkpoint.header.run_id, player.played)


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

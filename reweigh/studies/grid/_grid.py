"""A grid: every learner on the logs of every agent in every env."""

import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from reweigh import collect, evaluation
from reweigh._collecting.sources import AnyEnv
from reweigh._core.protocols import PolicyLike
from reweigh._support.validation import whole_number
from reweigh.studies.experiment._simulation import _truth
from reweigh.studies.grid._conclusion import conclude
from reweigh.studies.grid._entries import Entry, read_entries
from reweigh.studies.runner._cells import single_threaded
from reweigh.studies.runner._results import Results, Row
from reweigh.studies.runner._study import Conclusion, Setting, Study

_DEFAULTS = {
    "name": "grid",
    "agents": "epsilon-greedy",
    "learners": "auto",
    "rounds": (1000, 4000),
    "batch_size": 1,
    "seeds": 10,
}
_TRIAL_ROUNDS = 10_000
_ABOUT = (
    "Each agent plays each env once for each seed. Each learner learns from the first T rounds of "
    "that log. A policy's value is the env's own truth or, where the env knows none, its mean "
    f"reward over {_TRIAL_ROUNDS:,} fresh rounds."
)


def read_grid(path: Path) -> Study:
    try:
        return grid_study({"name": path.stem} | tomllib.loads(path.read_text("utf-8-sig")))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def grid_study(
    grid: Mapping[str, object],
    *,
    about: str = _ABOUT,
    conclude: Callable[[Results], Conclusion] = conclude,
) -> Study:
    """Check the grid, and make each of its parts once, so that a slip costs no long run."""
    keys = ["envs", *_DEFAULTS]
    if unknown := [key for key in grid if key not in keys]:
        raise ValueError(f"unknown key {unknown[0]!r} in the grid: use {', '.join(keys)}")
    if "envs" not in grid:
        raise ValueError('the grid needs envs, such as envs = ["linear"]')
    grid = {**_DEFAULTS, **grid}
    shared = {
        "lengths": _lengths(grid["rounds"]),
        "batch_size": whole_number("batch_size", grid["batch_size"], 1),
    }
    seeds = whole_number("seeds", grid["seeds"], 1)
    envs, agents, learners = (read_entries(k, grid[f"{k}s"]) for k in ("env", "agent", "learner"))
    _try_out(envs, agents, learners)
    files = {id(entry): entry.file_digests() for entry in (*envs, *agents, *learners)}
    settings = [
        {
            **env.columns("env"),
            **agent.columns("agent"),
            **shared,
            "entries": (env, agent, *learners),
            "files": [files[id(entry)] for entry in (env, agent, *learners)],
        }
        for env in envs
        for agent in agents
    ]
    row_names = ("learner", "rounds")
    return Study(str(grid["name"]), about, settings, seeds, measure, conclude, row_names)


def measure(setting: Setting, seed: int) -> Iterator[Row]:
    env_entry, agent_entry, *learners = setting["entries"]
    lengths = setting["lengths"]
    with closing(env_entry.make_env()) as env:
        agent = agent_entry.make_agent(env, seed)
        with single_threaded():  # again, for the libraries that making the agent has loaded
            log = collect(
                env, agent, rounds=lengths[-1], batch_size=setting["batch_size"], seed=seed
            )
        for entry in learners:
            for rounds in lengths:
                learner, scores = entry.make_learner()
                seen = log[:rounds]
                with single_threaded():
                    policy = evaluation.learn(seen, learner, scores=scores, seed=seed)
                yield {
                    **entry.columns("learner"),
                    "rounds": rounds,
                    "logged_value": seen.rewards.mean(),
                    "logged_regret": None if seen.regrets is None else seen.regrets.mean(),
                    **_worth(policy, env, seed),
                    "chosen": policy.selection["chosen"],
                }


def _worth(policy: PolicyLike, env: AnyEnv, seed: int) -> dict[str, float | None]:
    truth = _truth(env, policy)
    if not truth:
        trial = collect(env, policy, rounds=_TRIAL_ROUNDS, seed=seed + 2**31)
        regret = None if trial.regrets is None else trial.regrets.mean()
        return {"value": trial.rewards.mean(), "regret": regret}
    value = truth.pop("true_value")
    return {"value": value, "regret": truth["optimal_value"] - value, **truth}


def _lengths(rounds: object) -> list[int]:
    listed = rounds if isinstance(rounds, list | tuple | range) else [rounds]
    if not listed:
        raise ValueError("rounds is empty: give a number, or a list of them")
    return sorted({whole_number("rounds", count, 1) for count in listed})


def _try_out(envs: Sequence[Entry], agents: Sequence[Entry], learners: Sequence[Entry]) -> None:
    for learner in learners:
        with _blaming("learner", learner):
            learner.make_learner()
    for entry in envs:
        with _blaming("env", entry):
            env = entry.make_env()
        with closing(env):
            for agent in agents:
                with _blaming("agent", agent):
                    agent.make_agent(env, 0)


@contextmanager
def _blaming(kind: str, entry: Entry) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        hint = ""
        for key, value in entry.settings.items():
            if isinstance(value, list):
                hint = f" To try each value in turn, write vary = {{{key} = {value}}}."
            elif key in _DEFAULTS or key == "envs":
                hint = f" In TOML, the grid's own {key} must stand above the first [[table]]."
        message = f"the {kind} {entry.label!r}: {str(error).rstrip('.')}.{hint}"
        raise ValueError(message) from error

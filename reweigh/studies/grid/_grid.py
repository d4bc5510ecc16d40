"""A grid: every learner and estimator on the logs of every agent in every env."""

import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from reweigh._support.validation import whole_number
from reweigh.online.collecting.sources import env_names
from reweigh.studies.experiment._procedure import Procedure
from reweigh.studies.experiment._true_values import knowing_env
from reweigh.studies.grid._conclusion import conclude
from reweigh.studies.grid._entries import PLAY_KEYS, Entry, read_entries
from reweigh.studies.grid._estimators import target_policy
from reweigh.studies.grid._measure import TRIAL_ROUNDS, CellEntries, env_for, measure
from reweigh.studies.runner._results import Results
from reweigh.studies.runner._study import Conclusion, Study

_DEFAULTS = {
    "name": "grid",
    "agents": "epsilon-greedy",
    "learners": "auto",
    "estimators": (),
    "policies": ("optimal", "uniform"),
    "rounds": (1000, 4000),
    **PLAY_KEYS,
    "seeds": 10,
    "new_problems": False,
    "keep_logs": False,
}
_LISTS = ("reward_range", "guardrail", "guardrails", "trust")
_ABOUT = {
    "agents": "Each agent plays each env once for each seed, on the same contexts and noise.",
    "new_problems": "Each seed draws a new problem.",
    "learners": "Each learner learns from the first T rounds of each log. A policy's value is the "
    f"env's own truth or, where the env knows none, its mean reward over {TRIAL_ROUNDS:,} fresh "
    "rounds. If the env drifts, that is in the held-out rounds, or else in the next T/3.",
    "estimators": "Each estimator judges each policy on the first T rounds of each log, and is "
    "compared with the policy's true value in those rounds.",
}


def read_grid(path: Path) -> Study:
    try:
        return grid_study({"name": path.stem} | tomllib.loads(path.read_text("utf-8-sig")))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def grid_study(
    grid: Mapping[str, object],
    *,
    about: str | None = None,
    conclude: Callable[[Results], Conclusion] = conclude,
) -> Study:
    """Check the grid, and make each of its parts once, so that a slip costs no long run."""
    play = {key: _numbers(grid, key) for key in PLAY_KEYS if key in grid}
    grid = _completed(grid)
    shared = {"lengths": sorted(_numbers(grid, "rounds")), "new_problems": grid["new_problems"]}
    envs = read_entries("env", grid["envs"])
    agents = read_entries("agent", grid["agents"], play)
    learners = read_entries("learner", grid["learners"])
    estimators = read_entries("estimator", grid["estimators"])
    policies = read_entries("policy", grid["policies"]) if estimators else []
    cells = [
        CellEntries(env, agent, learners, estimators, policies) for env in envs for agent in agents
    ]
    for first in range(0, len(cells), len(agents)):
        _try_out(cells[first], agents, _numbers(grid, "rounds"), bool(grid["new_problems"]))
    rest = [*learners, *estimators, *policies]
    files = {id(entry): entry.file_digests() for entry in (*envs, *agents, *rest)}
    settings = [
        {
            **cell.env.columns("env"),
            **cell.agent._replace(options={}).columns("agent"),
            **cell.agent.options,
            **shared,
            "entries": cell,
            "files": [files[id(entry)] for entry in (cell.env, cell.agent, *rest)],
        }
        for cell in cells
    ]
    return Study(
        str(grid["name"]),
        about or " ".join(sentence for key, sentence in _ABOUT.items() if grid[key]),
        settings,
        whole_number("seeds", grid["seeds"], 1),
        measure,
        conclude,
        row_names=("learner", "rounds"),
        keep_logs=bool(grid["keep_logs"]),
        inputs=[path for entry in (*envs, *agents, *rest) for path in entry.files()],
    )


def _completed(grid: Mapping[str, object]) -> dict[str, object]:
    keys = ["envs", *_DEFAULTS]
    if unknown := [key for key in grid if key not in keys]:
        hint = f", or set {unknown[0]} in a learner's table" * Procedure.takes(str(unknown[0]))
        raise ValueError(f"unknown key {unknown[0]!r} in the grid: use {', '.join(keys)}{hint}")
    if "envs" not in grid:
        raise ValueError('the grid needs envs, such as envs = ["linear"]')
    if "policies" in grid and not grid.get("estimators"):
        raise ValueError('policies are for estimators to judge: add, say, estimators = ["ips"]')
    whole = {**_DEFAULTS, **({"learners": ()} if grid.get("estimators") else {}), **grid}
    for key in ("envs", "agents", "policies", "rounds", *PLAY_KEYS):
        if isinstance(listed := whole[key], list | tuple | range) and not listed:
            raise ValueError(f"{key} is empty: list at least one")
    for key in ("new_problems", "keep_logs"):
        if not isinstance(whole[key], bool):
            raise ValueError(f"{key} must be true or false, not {whole[key]!r}")
    return whole


def _numbers(grid: Mapping[str, object], key: str) -> list[int]:
    listed = given if isinstance(given := grid[key], list | tuple | range) else [given]
    return list(dict.fromkeys(whole_number(key, count, PLAY_KEYS.get(key, 1)) for count in listed))


def _try_out(
    cell: CellEntries, agents: list[Entry], lengths: list[int], new_problems: bool
) -> None:
    with _blaming("env", cell.env):
        env, _ = env_for(cell.env, 0, new_problems)
    with closing(env):
        for entry in agents:
            with _blaming("agent", entry):
                for key, value in entry.options.items():
                    whole_number(key, value, PLAY_KEYS[key])
                entry.make_agent(env, 0)
        for entry in cell.learners:
            with _blaming("learner", entry):
                entry.make_learner(0)
                entry.procedure().require_fits(env_names(env)[0], min(lengths))
        for entry in cell.estimators:
            with _blaming("estimator", entry):
                entry.make_estimator(0)
        for entry in cell.policies:
            if (known := knowing_env(env)) is None:
                raise ValueError(
                    f"estimators are compared with the truth, which the env {cell.env.label!r} "
                    "does not know: it must be a BanditEnv, without wrappers"
                )
            with _blaming("policy", entry):
                known.value(target_policy(entry, known))


@contextmanager
def _blaming(kind: str, entry: Entry) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        hint = ""
        for key, value in (entry.settings | entry.options).items():
            if isinstance(value, list) and key not in _LISTS:
                hint = f" To try each value in turn, write vary = {{{key} = {value}}}."
            elif key in entry.settings and key in ("envs", *_DEFAULTS):
                hint = f" In TOML, the grid's own {key} must stand above the first [[table]]."
        message = f"the {kind} {entry.label!r}: {str(error).rstrip('.')}.{hint}"
        raise ValueError(message) from error

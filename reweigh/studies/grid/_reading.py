"""From a grid as it is written to a study: each agent in each env is one of its settings."""

import hashlib
import inspect
import os
import sys
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from types import ModuleType

from reweigh._support.files import PathLike
from reweigh._support.validation import whole_number
from reweigh.online.collecting.sources import env_names
from reweigh.pipeline import catalog
from reweigh.pipeline.catalog import name_of
from reweigh.pipeline.experiment import knowing_env
from reweigh.pipeline.options import OPTIONS, Step, dotted, option_named
from reweigh.studies._results import Record, Results
from reweigh.studies._study import Conclusion, Study
from reweigh.studies.grid._conclusion import conclude
from reweigh.studies.grid._measure import TRIAL_ROUNDS, GridEntry, measure

_PLURALS = {
    "env": "envs",
    "agent": "agents",
    "learner": "learners",
    "estimator": "estimators",
    "policy": "policies",
}
_PLAY = {"batch_size": 1, "delay": 0}  # options of `collect`, whose defaults are the least
_SB3_SCHEDULES = {"update_every", "n_steps", "train_freq"}
_EVALUATE_KEYS = ("alpha", "reward_range", "regressor")
_DEFAULTS = {
    "name": "grid",
    "agents": "epsilon-greedy",
    "learners": "auto",
    "estimators": (),
    "policies": ("optimal", "uniform"),
    "rounds": (1000, 4000),
    **_PLAY,
    "seeds": 10,
    "new_problems": False,
    "keep_logs": False,
}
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
    play = {key: _numbers(grid, key) for key in _PLAY if key in grid}
    grid = _completed(grid)
    lengths, new_problems = sorted(_numbers(grid, "rounds")), bool(grid["new_problems"])
    listed = {kind: _entries(kind, grid[plural], play) for kind, plural in _PLURALS.items()}
    for env in listed["env"]:
        _try_out(env, listed, lengths[0], new_problems)
    files = {id(entry): _files(entry) for entries in listed.values() for entry in entries}
    # So that editing a file reruns the cells that use it.
    digests = {key: [*map(_digest, paths)] for key, paths in files.items()}
    settings = []
    for env, agent in product(listed["env"], listed["agent"]):
        used = listed | {"env": [env], "agent": [agent]}
        settings.append(
            {
                **env.columns("env"),
                **agent._replace(options={}).columns("agent"),
                **agent.options,
                "lengths": lengths,
                "new_problems": new_problems,
                "entries": used,
                "files": [digests[id(entry)] for entries in used.values() for entry in entries],
            }
        )
    return Study(
        str(grid["name"]),
        about or " ".join(sentence for key, sentence in _ABOUT.items() if grid[key]),
        settings,
        whole_number("seeds", grid["seeds"], 1),
        measure,
        conclude,
        row_names=("learner", "rounds"),
        keep_logs=bool(grid["keep_logs"]),
        inputs=[path for paths in files.values() for path in paths],
    )


def _completed(grid: Mapping[str, object]) -> dict[str, object]:
    keys = ["envs", *_DEFAULTS]
    if unknown := [key for key in grid if key not in keys]:
        hint = f", or set {unknown[0]} in a learner's table" * _is_for_job(str(unknown[0]))
        raise ValueError(f"unknown key {unknown[0]!r} in the grid: use {', '.join(keys)}{hint}")
    if "envs" not in grid:
        raise ValueError('the grid needs envs, such as envs = ["linear"]')
    if "policies" in grid and not grid.get("estimators"):
        raise ValueError('policies are for estimators to judge: add, say, estimators = ["ips"]')
    whole = {**_DEFAULTS, **({"learners": ()} if grid.get("estimators") else {}), **grid}
    for key in ("envs", "agents", "policies", "rounds", *_PLAY):
        if isinstance(listed := whole[key], list | tuple | range) and not listed:
            raise ValueError(f"{key} is empty: list at least one")
    for key in ("new_problems", "keep_logs"):
        if not isinstance(whole[key], bool):
            raise ValueError(f"{key} must be true or false, not {whole[key]!r}")
    return whole if whole["estimators"] else whole | {"policies": ()}


def _numbers(grid: Mapping[str, object], key: str) -> list[int]:
    listed = given if isinstance(given := grid[key], list | tuple | range) else [given]
    return list(dict.fromkeys(whole_number(key, count, _PLAY.get(key, 1)) for count in listed))


def _entries(kind: str, listed: object, play: Mapping[str, list[int]]) -> list[GridEntry]:
    items = listed if isinstance(listed, list | tuple) else [listed]
    entries = [entry for item in items for entry in _varied(kind, item)]
    if kind == "agent":
        entries = [each for entry in entries for each in _with_play_options(entry, play)]
    labels = [entry.label for entry in entries]
    if repeated := next((label for label in labels if labels.count(label) > 1), None):
        raise ValueError(
            f"two {_PLURALS[kind]} are called {repeated!r}: drop one, or give it a label"
        )
    return entries


def _varied(kind: str, item: object) -> Iterator[GridEntry]:
    """An entry for each combination of the values in the item's `vary` table."""
    settings: Record = dict(item) if isinstance(item, Mapping) else {"name": item}
    maker, label, vary = (settings.pop(key, None) for key in ("name", "label", "vary"))
    if maker is None:
        raise ValueError(f"each of the {_PLURALS[kind]} needs a name, which {item!r} lacks")
    if kind in ("env", "agent") and not (isinstance(maker, str) or callable(maker)):
        raise ValueError(
            f"each run makes its {kind} afresh, so give a name, a class or a factory, not {maker!r}"
        )
    vary = dotted(vary, ["scores"]) if isinstance(vary, Mapping) else {} if vary is None else vary
    if kind == "learner":
        settings = dotted(settings, ["scores"])
    if not isinstance(vary, Mapping) or not all(
        isinstance(values, list | tuple | range) and values for values in vary.values()
    ):
        raise ValueError(f"vary takes lists, such as vary = {{beta = [0.2, 0.5]}}, not {vary!r}")
    if both := settings.keys() & vary.keys():
        raise ValueError(f"the {kind} {name_of(maker)!r} both sets and varies {min(both)!r}")
    for values in product(*vary.values()):
        varied = dict(zip(vary, values, strict=True))
        named = varied if label else settings | varied
        details = (f"{key}={name_of(value)}" for key, value in named.items())
        given = settings | varied
        options = {key: given.pop(key) for key in list(given) if _is_option(kind, maker, key)}
        yield GridEntry(" ".join([name_of(label or maker), *details]), maker, given, options)


def _with_play_options(entry: GridEntry, shared: Mapping[str, list[int]]) -> Iterator[GridEntry]:
    """The agent under each of the grid's own values of every option that it does not set."""
    offered = {key: shared.get(key, [default]) for key, default in _PLAY.items()}
    if entry.maker in catalog.SB3_AGENTS and (
        "batch_size" not in shared or entry.settings.keys() & _SB3_SCHEDULES
    ):
        del offered["batch_size"]  # it keeps to its own schedule
    unset = {key: values for key, values in offered.items() if key not in entry.options}
    for values in product(*unset.values()):
        chosen = dict(zip(unset, values, strict=True))
        details = [f"{key}={value}" for key, value in chosen.items() if len(unset[key]) > 1]
        yield entry._replace(
            label=" ".join([entry.label, *details]), options=entry.options | chosen
        )


def _is_option(kind: str, maker: object, key: str) -> bool:
    """Whether a key is for `collect`, `learn` or `evaluate`. The maker has the first claim."""
    if kind == "learner" and key == "scores":
        return True
    known = {"agent": _PLAY, "estimator": _EVALUATE_KEYS}.get(kind, ())
    if not (key in known or (kind == "learner" and _is_for_job(key))):
        return False
    if isinstance(maker, str) and ":" in maker and not maker.endswith(".rwp"):
        maker = catalog.import_factory(maker)
    elif isinstance(maker, str) and kind in ("agent", "learner"):
        ours = catalog.agent_classes() if kind == "agent" else catalog.learner_factories()
        maker = ours.get(maker)
    if not callable(maker):
        return True
    # An agent's `**settings` would swallow its batch size, and it would play with another.
    takes_all = kind != "agent" and catalog.takes_any_keyword(maker)
    return not (takes_all or key in catalog.keywords_of(maker))


def _is_for_job(key: str) -> bool:
    return option_named(key, Step.JOB) not in (None, "learner", "seed")  # the grid gives those two


def _try_out(
    env_entry: GridEntry, listed: dict[str, list[GridEntry]], rounds: int, new_problems: bool
) -> None:
    with _blaming("env", env_entry):
        env, _ = env_entry.as_env(0, new_problems)
    with closing(env):
        for entry in listed["agent"]:
            with _blaming("agent", entry):
                for key, value in entry.options.items():
                    whole_number(key, value, _PLAY[key])
                entry.as_agent(env, 0)
        for entry in listed["learner"]:
            with _blaming("learner", entry):
                entry.as_job(0).require_fits(env_names(env)[0], rounds)
                entry.guarded_metrics()
        for entry in listed["estimator"]:
            with _blaming("estimator", entry):
                entry.as_estimator(0)
        for entry in listed["policy"]:
            if (known := knowing_env(env)) is None:
                raise ValueError(
                    f"estimators are compared with the truth, which the env {env_entry.label!r} "
                    "does not know: it must be a BanditEnv, without wrappers"
                )
            with _blaming("policy", entry):
                known.value(entry.as_target(known))


@contextmanager
def _blaming(kind: str, entry: GridEntry) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        hint = ""
        for key, value in (entry.settings | entry.options).items():
            if isinstance(value, list) and not _takes_list(key):
                hint = f" To try each value in turn, write vary = {{{key} = {value}}}."
            elif key in entry.settings and key in ("envs", *_DEFAULTS):
                hint = f" In TOML, the grid's own {key} must stand above the first [[table]]."
        message = f"the {kind} {entry.label!r}: {str(error).rstrip('.')}.{hint}"
        raise ValueError(message) from error


def _takes_list(key: str) -> bool:
    name = option_named(key, Step.JOB)
    return key == "reward_range" or (name is not None and OPTIONS[name].repeats)


def _files(entry: GridEntry) -> list[PathLike]:
    """Those that the entry names or is defined in."""
    parts = (entry.maker, *entry.settings.values(), *entry.options.values())
    return [*filter(os.path.isfile, (path for each in parts for path in _paths(each)))]


def _paths(value: object) -> Iterator[PathLike]:
    module: ModuleType | None = None
    if isinstance(value, partial):
        for part in (value.func, *value.args, *value.keywords.values()):
            yield from _paths(part)
    elif isinstance(value, str | os.PathLike):
        yield value
        name, colon, _ = str(value).partition(":")
        module = sys.modules.get(name) if colon else None
    else:
        module = inspect.getmodule(value)
    # A script's own functions are sent whole to workers, and so are hashed whole.
    if module and (isinstance(value, str) or module.__name__ != "__main__"):
        yield vars(module).get("__file__") or ""


def _digest(path: PathLike) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

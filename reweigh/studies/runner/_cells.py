"""One cell of a study: what identifies it, how it is run, and where it is kept."""

import hashlib
import io
import json
import sqlite3
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cache, lru_cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import cloudpickle
from threadpoolctl import ThreadpoolController

import reweigh
from reweigh.studies.runner._results import FORMAT_VERSION, Record, is_plain
from reweigh.studies.runner._study import Measure, Setting

_LIBRARIES = ("numpy", "scipy", "numba", "scikit-learn", "gymnasium")
# Thread limits, warning filters and torch's generator belong to a process, not to a thread.
_ONE_AT_A_TIME = threading.Lock()


class Cell(NamedTuple):
    key: str
    measure: Measure
    setting: Setting
    seed: int
    code: str  # the `code_digest` of the process that planned it

    def columns(self) -> Record:
        plain = {name: value for name, value in self.setting.items() if is_plain(value)}
        return {**plain, "seed": self.seed}


@cache
def code_digest() -> str:
    """Changes with reweigh's source, since a checkout changes between versions, or a library's."""
    digest = hashlib.sha256(" ".join(map(version, _LIBRARIES)).encode())
    for path in sorted(Path(reweigh.__file__).parent.rglob("*.py"), key=Path.as_posix):
        digest.update(path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()


def setting_digest(study: str, setting: Setting) -> str:
    text = json.dumps([study, code_digest(), setting], default=_object_digest)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class _SteadyPickler(cloudpickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        """Leave out the random tag of a script's own class, which is new in each process."""
        tags = vars(cloudpickle.cloudpickle).get("_DYNAMIC_CLASS_TRACKER_BY_ID", ())
        return "" if isinstance(value, str) and value in tags else None


def _object_digest(value: object) -> str:
    # These bytes are only hashed. Where they vary for equal objects, the cell is just run again.
    try:
        _SteadyPickler(stream := io.BytesIO()).dump(value)
    except Exception as error:
        raise ValueError(f"{value!r} cannot be sent to a worker: {error}") from error
    return hashlib.sha256(stream.getvalue()).hexdigest()


def run_cell(cell: Cell) -> tuple[str, str]:
    """The cell's key, and its rows and warnings as JSON."""
    if cell.code != code_digest():
        raise ValueError(
            "a worker's results could differ from this machine's: install the same reweigh, "
            f"{', '.join(_LIBRARIES)} on both, and restart the worker"
        )
    with _ONE_AT_A_TIME, single_threaded(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("always", RuntimeWarning)
        try:
            rows = list(cell.measure(cell.setting, cell.seed))
        except Exception as error:
            named = ", ".join(f"{name}={value}" for name, value in cell.columns().items())
            error.add_note(f"(in the study's cell {named})")
            raise
    notes = list(dict.fromkeys(str(each.message) for each in caught))
    return cell.key, json.dumps({"rows": rows, "warnings": notes}, default=lambda x: x.item())


def single_threaded() -> AbstractContextManager[object]:
    """A context in which sums are rounded alike, however many cores the process was given."""
    import_module("sklearn")  # only libraries that are loaded can be limited
    return _thread_pools(len(sys.modules)).limit(limits=1)


@lru_cache(maxsize=1)
def _thread_pools(_modules_loaded: int) -> ThreadpoolController:
    return ThreadpoolController()


class KeptCells:
    """Finished cells by key. Each is written whole or not at all."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def get(self, key: str) -> Record | None:
        found = self._database.execute("SELECT result FROM cells WHERE key = ?", [key]).fetchone()
        return None if found is None else json.loads(found[0])

    def put(self, key: str, result: str) -> None:
        self._database.execute("INSERT OR REPLACE INTO cells VALUES (?, ?)", [key, result])


@contextmanager
def kept_cells(path: Path | None) -> Iterator[KeptCells]:
    """The cells in that file, or with None a store that lasts only for the block."""
    try:
        with closing(sqlite3.connect(path or ":memory:", isolation_level=None)) as database:
            # One study at a time, and no wait for the disk after each cell.
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; "
                "PRAGMA synchronous = NORMAL"
            )
            (found,) = database.execute("PRAGMA user_version").fetchone()
            if found not in (0, FORMAT_VERSION):
                raise ValueError(
                    f"{path} has format version {found}, and this reweigh reads version "
                    f"{FORMAT_VERSION}: upgrade reweigh, or choose another folder"
                )
            database.execute("CREATE TABLE IF NOT EXISTS cells (key TEXT PRIMARY KEY, result TEXT)")
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            yield KeptCells(database)
    except sqlite3.Error as error:
        raise ValueError(
            f"cannot keep cells in {path}: {error}. If no other study is running in that folder, "
            "delete the file to start afresh"
        ) from error

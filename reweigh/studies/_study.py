"""What a study is, and what identifies and runs one cell of it."""

import hashlib
import io
import json
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib import import_module
from importlib.metadata import version
from typing import Any, NamedTuple

import cloudpickle
from matplotlib.figure import Figure
from threadpoolctl import ThreadpoolController

from reweigh._support.documents import fingerprint
from reweigh._support.files import PathLike
from reweigh._support.spreading import source_digest
from reweigh.data.log import BanditLog
from reweigh.studies._results import Record, Results, Row, is_plain

CURVES = "curves"
"""The side table of an agent's `reward`, `regret` and `cumulative_regret`, against `round`."""
_LIBRARIES = ("numpy", "scipy", "numba", "scikit-learn", "gymnasium")
# Thread limits, warning filters and torch's generator belong to a process, not to a thread.
_ONE_AT_A_TIME = threading.Lock()


class SideRows(NamedTuple):
    """Rows for another table than the results, by column. One value stands for all of them."""

    table: str
    columns: Row


Setting = Mapping[str, Any]
Measurement = Callable[[Setting, int], Iterable[Row | SideRows | BanditLog]]


@dataclass(frozen=True)
class Conclusion:
    """What the results say. `tables` go into the report and, under their keys, into the JSON."""

    headline: str
    findings: Sequence[str] = ()
    tables: Mapping[str, Sequence[Row]] = field(default_factory=dict)
    figures: Mapping[str, tuple[Figure, str]] = field(default_factory=dict)  # with captions
    as_hoped: bool | None = None


@dataclass(frozen=True)
class Study:
    """A cell is one setting under one seed, and `measure(setting, seed)` gives its rows.

    Those rows must depend on nothing else. Every setting meets the same seeds, so comparisons
    are paired. The seed and the setting's plain values become columns of the table.
    """

    name: str
    about: str
    settings: Sequence[Setting]
    seeds: int
    measure: Measurement
    conclude: Callable[[Results], Conclusion]
    row_names: Sequence[str] = ("rounds",)  # the columns that tell a cell's rows apart
    keep_logs: bool | None = None  # None if `measure` does not give its log
    inputs: Sequence[PathLike] = ()  # the files that `measure` reads


class Cell(NamedTuple):
    key: str
    measure: Measurement
    setting: Setting
    seed: int
    code: str  # the `code_digest` of the process that planned it
    keep_log: bool = False

    def columns(self) -> Record:
        plain = {name: value for name, value in self.setting.items() if is_plain(value)}
        return {**plain, "seed": self.seed}

    def log_name(self) -> str:
        """Within the study's folder. The digest keeps an edited setting's log from an old one's."""
        labels = " ".join(str(self.setting.get(kind, "")) for kind in ("env", "agent"))
        words = "-".join(re.findall(r"[A-Za-z0-9]+(?:\.\d+)?", labels))[:80]
        return f"logs/{words}-{self.key[:10]}-seed{self.seed}.parquet"


class FinishedCell(NamedTuple):
    key: str
    result: str  # its rows, its rows for other tables and its warnings, as JSON
    log: BanditLog | None


@cache
def code_digest() -> str:
    """Changes with reweigh's source, or with a library's version."""
    return fingerprint(source_digest(), *map(version, _LIBRARIES))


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


def run_cell(cell: Cell) -> FinishedCell:
    if cell.code != code_digest():
        raise ValueError(
            "a worker's results could differ from this machine's: install the same reweigh, "
            f"{', '.join(_LIBRARIES)} on both, and restart the worker"
        )
    with _ONE_AT_A_TIME, single_threaded(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("always", RuntimeWarning)
        try:
            found = list(cell.measure(cell.setting, cell.seed))
        except Exception as error:
            named = ", ".join(f"{name}={value}" for name, value in cell.columns().items())
            error.add_note(f"(in the study's cell {named})")
            raise
    notes = list(dict.fromkeys(str(each.message) for each in caught))
    rows: list[Row] = [each for each in found if not isinstance(each, SideRows | BanditLog)]
    beside = [each for each in found if isinstance(each, SideRows)]
    result = {"rows": rows, "beside": beside, "warnings": notes}
    log = next((each for each in found if cell.keep_log and isinstance(each, BanditLog)), None)
    return FinishedCell(cell.key, json.dumps(result, default=lambda x: x.tolist()), log)


def single_threaded() -> AbstractContextManager[object]:
    """A context in which sums are rounded alike, however many cores the process was given."""
    import_module("sklearn")  # only libraries that are loaded can be limited
    return _thread_pools(len(sys.modules)).limit(limits=1)


@lru_cache(maxsize=1)
def _thread_pools(_modules_loaded: int) -> ThreadpoolController:
    return ThreadpoolController()

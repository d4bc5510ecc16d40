"""DuckDB, set up so that users' names and paths stay text and nothing leaves the machine."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import duckdb
import numpy as np

from reweigh._support.files import PathLike, scratch_folder

_P = ParamSpec("_P")
_Result = TypeVar("_Result")


# Starting an engine takes longer than reading a small log, so the last few are kept. They hold no
# tables and no threads, which also lets the process fork.
_IDLE: deque[duckdb.DuckDBPyConnection] = deque(maxlen=3)
_OFFLINE = "autoinstall_known_extensions", "autoload_known_extensions"
_INTERRUPTED = "Query interrupted"  # the RuntimeError that DuckDB makes of Ctrl-C
_WAKE = """
    RESET threads; RESET async_threads; SET enable_progress_bar = false;
    ATTACH ':memory:' AS scratch; USE scratch
"""
_REST = """
    DETACH scratch; RESET temp_directory; RESET memory_limit;
    SET threads = 1; SET async_threads = 0
"""


@contextmanager
def connect(**config: str | int) -> Iterator[duckdb.DuckDBPyConnection]:
    """An empty database. `config` may set `threads`, `memory_limit` and `temp_directory`."""
    try:
        engine = _IDLE.pop()
    except IndexError:
        engine = duckdb.connect(config=dict.fromkeys(_OFFLINE, False))
    try:
        with engine.cursor() as connection:
            connection.execute(_WAKE)
            for name, value in config.items():
                connection.execute(f"SET {name} = ?", [value])
            yield connection
    except (KeyboardInterrupt, RuntimeError) as error:
        if isinstance(error, RuntimeError) and str(error) != _INTERRUPTED:
            raise
        engine.close()  # some tidying up may have been cut short
        raise KeyboardInterrupt from None
    finally:
        try:
            engine.execute(_REST)
            _IDLE.append(engine)
        except duckdb.Error:  # one that has spilled to its folder cannot be given another
            engine.close()


def quoted(name: str) -> str:
    """`name` as an SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def literal_path(path: PathLike) -> str:
    """A query parameter that DuckDB's readers take as this one local file, not as a pattern."""
    return re.sub(r"[*?\[]", r"[\g<0>]", str(Path(path).absolute()))


def fetched_column(cells: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A column from `fetchnumpy` as a plain array, with NaN, NaT or None in place of NULL."""
    column = np.ma.getdata(cells).astype(dtype)
    if np.ma.is_masked(cells):
        column[np.ma.getmaskarray(cells)] = None
    return column


@contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.IOException as error:
        # DuckDB names the scratch file, and ends with the cause.
        raise OSError(str(error).splitlines()[0].rpartition(": ")[2]) from error


class Workspace:
    """A database and a folder that last as long as one read."""

    def __init__(self, database: duckdb.DuckDBPyConnection, folder: Path) -> None:
        self.database, self._folder, self._names = database, folder, 0

    def new_name(self) -> str:
        self._names += 1
        return f"source{self._names}"

    def new_file(self) -> Path:
        return self._folder / self.new_name()


def in_workspace(read: Callable[Concatenate[Workspace, _P], _Result]) -> Callable[_P, _Result]:
    """Give `read` a workspace. Past its memory limit, DuckDB moves what it holds to the folder."""

    @wraps(read)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
        try:
            with (
                scratch_folder() as folder,
                connect(temp_directory=str(folder), memory_limit="300MB", threads=1) as database,
            ):
                database.execute("SET SESSION TimeZone = 'UTC'")
                # Prefetching holds a whole row group, which pandas makes a million rows long.
                database.execute("SET SESSION disable_parquet_prefetching = true")
                return read(Workspace(database, folder), *args, **kwargs)
        except (duckdb.IOException, duckdb.InvalidInputException, duckdb.DataError) as error:
            raise ValueError(f"the table cannot be read: {str(error).splitlines()[0]}") from error
        except duckdb.OutOfMemoryException as error:
            cause = str(error).splitlines()[0]
            raise ValueError(f"the table is too large to read: {cause}") from error

    return run

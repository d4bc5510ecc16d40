"""DuckDB, set up so that users' names and paths stay text and nothing leaves the machine."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np

from reweigh._support.files import PathLike


def connect(
    database: PathLike = ":memory:", **config: str | int | bool
) -> duckdb.DuckDBPyConnection:
    settings = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    connection = duckdb.connect(str(database), config={**settings, **config})
    connection.execute("SET enable_progress_bar = false")
    return connection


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

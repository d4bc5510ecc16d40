"""Writing a file so that a crash or a full disk never damages what was there."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


def require_writable(path: PathLike) -> Path:
    """Fail before long work starts, not after it, if `path` cannot become a file."""
    target = Path(path)
    if target.is_dir():
        raise ValueError(f"cannot write {target}: it is a folder, and a file name is needed")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"cannot write {target}: {error}") from error
    return target


def require_log_path(path: PathLike) -> Path:
    """A log is always written as Parquet, so its name must not promise something else."""
    if Path(path).suffix.lower() in (".csv", ".tsv", ".txt", ".json", ".jsonl", ".gz", ".xlsx"):
        raise ValueError(f"a log is written as Parquet: name it .parquet, not {Path(path).name}")
    return require_writable(path)


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only once it is whole and on disk."""
    target = require_writable(path).resolve()
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def remove_stale_scratch(path: PathLike) -> None:
    """Delete what a killed `atomic_path` left beside `path`, folders named after it included."""
    target = Path(path).resolve()
    for stale in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.tmp*"):
        if stale.is_dir():
            shutil.rmtree(stale)
        else:
            stale.unlink()

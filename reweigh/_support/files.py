"""Writing a file so that a crash, a full disk or a second writer never damages what was there."""

import glob
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

PathLike = str | os.PathLike[str]

_read_only: ContextVar[tuple[Path, ...]] = ContextVar("read_only", default=())


class WriteError(OSError):
    """A failed write, under the name that the user knows. It keeps the cause's `errno`."""

    def __str__(self) -> str:
        return f"cannot write {self.filename}: {self.strerror}"


def require_writable(path: PathLike) -> Path:
    """Fail before long work starts, not after it, if `path` cannot become a file."""
    # Only a real write finds a read-only mount, a full disk or too long a name.
    try:
        with _scratch_beside(path) as scratch:
            scratch.write_bytes(b"\0")
    except WriteError as error:
        raise ValueError(str(error)) from error
    return Path(path)


def require_log_path(path: PathLike) -> Path:
    """A log is always written as Parquet, so its name must not promise something else."""
    if Path(path).suffix.lower() in (".csv", ".tsv", ".txt", ".json", ".jsonl", ".gz", ".xlsx"):
        raise ValueError(f"a log is written as Parquet: name it .parquet, not {Path(path).name}")
    return require_writable(path)


@contextmanager
def read_only(inputs: Iterable[PathLike]) -> Iterator[None]:
    """Refuse to replace these files meanwhile, or to write in these folders, by whatever name."""
    present = [*map(Path, filter(os.path.exists, inputs))]
    linked = [path for folder in present for path in folder.rglob("*") if path.is_symlink()]
    token = _read_only.set((*_read_only.get(), *present, *linked))
    try:
        yield
    finally:
        _read_only.reset(token)


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only once it is whole and on disk."""
    with _scratch_beside(path) as scratch:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(Path(path).resolve())


@contextmanager
def sole_writer(path: PathLike, name: PathLike | None = None) -> Iterator[None]:
    """Refuse any other run that asks for the file `path`, until this one ends or dies.

    For a folder, pass a file in it, and the folder as the `name` that the refusal gives.
    """
    from filelock import FileLock, Timeout

    target = require_writable(path).resolve()
    marker = target.with_name(f".{target.name}.lock")
    lock = FileLock(marker, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise ValueError(
            f"{name or path} is locked: another run is writing it. Wait for that one to end, "
            "or write somewhere else"
        ) from None
    try:
        remove_stale_scratch(target)
        yield
    finally:
        # Before the release, since after it the marker may be another run's.
        with suppress(OSError):
            marker.unlink()
        lock.release()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder among the system's temporary files, which is gone afterwards."""
    with tempfile.TemporaryDirectory(prefix="reweigh-") as folder:
        yield Path(folder)


def file_stamp(path: Path) -> tuple[int, int]:
    """It changes when the file is written."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def remove_stale_scratch(path: PathLike) -> None:
    """Delete what a killed `atomic_path` left beside `path`, folders named after it included."""
    target = Path(path).resolve()
    for stale in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.tmp*"):
        if stale.is_dir():
            shutil.rmtree(stale, ignore_errors=True)
        else:
            stale.unlink(missing_ok=True)


@contextmanager
def _scratch_beside(path: PathLike) -> Iterator[Path]:
    try:
        if Path(path).exists() and not Path(path).is_file():
            kind = "a folder" if Path(path).is_dir() else "a device or a pipe"
            raise ValueError(f"cannot write {path}: it is {kind}, and a file name is needed")
        target = Path(path).resolve()
        _refuse_input(path, target)
        if not target.parent.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
        scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
        try:
            yield scratch
        finally:
            scratch.unlink(missing_ok=True)
    except (WriteError, ChildProcessError):  # the second is about the workers, and not the file
        raise
    except OSError as error:
        raise WriteError(error.errno, error.strerror or str(error), os.fspath(path)) from error


def _refuse_input(path: PathLike, target: Path) -> None:
    for given in filter(Path.exists, _read_only.get()):
        if target.exists() and target.samefile(given):
            raise ValueError(f"{path} is also an input, and would be overwritten")
        if any(folder.exists() and folder.samefile(given) for folder in target.parents):
            raise ValueError(
                f"{path} is in the folder {given}, which is an input: its files would be "
                "overwritten or added to. Write somewhere else"
            )

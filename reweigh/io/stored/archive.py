"""The container of policies, checkpoints and deciders: a zip of one JSON document and arrays."""

import io
import json
import sqlite3
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.files import PathLike, atomic_path

_DOCUMENT = "document.json"


class FormatError(ValueError):
    """A file of ours that cannot be opened, with the reason."""


def require_version(path: PathLike, kind: str, version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise FormatError(f"{path} is damaged: {version!r} is not a format version")
    if version > newest:
        raise FormatError(
            f"{path} is a {kind} of format version {version}, from a newer reweigh; this one "
            f"reads up to version {newest}. Upgrade reweigh to open it"
        )


@contextmanager
def blamed_on(path: PathLike, kind: str) -> Iterator[None]:
    """Turn whatever a damaged file makes its reader raise into one clear error."""
    try:
        yield
    except FormatError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise FormatError(f"cannot open the {kind} {path}: {error.strerror}") from error
    except (
        sqlite3.DatabaseError,
        zipfile.BadZipFile,
        zlib.error,
        ArithmeticError,
        AttributeError,
        EOFError,
        LookupError,
        MemoryError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise FormatError(f"{path} is damaged, or is not a reweigh {kind}: {error}") from error


def write_archive(
    path: PathLike, kind: str, version: int, content: Mapping[str, object], *, compress: bool = True
) -> None:
    """Store JSON values with arrays nested anywhere among them."""
    with atomic_path(path) as scratch:
        _write(scratch, kind, version, content, compress)


def archive_bytes(kind: str, version: int, content: Mapping[str, object]) -> bytes:
    _write(stream := io.BytesIO(), kind, version, content, True)
    return stream.getvalue()


def _write(
    target: Path | io.BytesIO,
    kind: str,
    version: int,
    content: Mapping[str, object],
    compress: bool,
) -> None:
    arrays: list[np.ndarray] = []

    def set_aside(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray) or value.dtype == object:
            raise ValueError(f"a {kind} holds only JSON and plain arrays, not {value!r:.80}")
        arrays.append(value)
        return {"$array": len(arrays) - 1}

    document = {"format": f"reweigh {kind}", "format_version": version, **content}
    text = json.dumps(document, default=set_aside)
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with zipfile.ZipFile(target, "w", method) as archive:
        with archive.open(_DOCUMENT, "w") as member:
            member.write(text.encode())
        for index, array in enumerate(arrays):
            with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_archive(path: PathLike, kind: str, newest: int) -> Document:
    with blamed_on(path, kind):
        return archive_content(path, kind, newest)


def archive_content(source: PathLike | io.BytesIO, kind: str, newest: int) -> Document:
    path = "its catalogue" if isinstance(source, io.BytesIO) else source
    with zipfile.ZipFile(source) as archive:

        def restore(entry: dict[str, object]) -> object:
            if entry.keys() != {"$array"}:
                return entry
            with archive.open(f"{entry['$array']:d}.npy") as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
                member.read()  # the checksum is compared only at the end of a member
            return array

        text = archive.read(_DOCUMENT)
        stated = json.loads(text)
        if stated["format"] != f"reweigh {kind}":
            raise FormatError(f"{path} is a {stated['format']}, not a {kind}")
        require_version(path, kind, stated["format_version"], newest)
        return dict(json.loads(text, object_hook=restore))

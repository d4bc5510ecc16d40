"""A log as Parquet that any tool can read, with its header as JSON in the file's metadata."""

import base64
import io
import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import duckdb
import numpy as np

from reweigh._support.documents import Document, fingerprint
from reweigh._support.files import PathLike, atomic_path, file_stamp, require_log_path
from reweigh._support.labels import Label, label_text
from reweigh._support.validation import rows_from
from reweigh.data.arrays import validated_rounds
from reweigh.data.candidates import Candidates, Catalogue
from reweigh.data.extras import DTYPES, type_of
from reweigh.data.log import (
    BanditLog,
    header_of,
    held_log,
    require_log,
    rounds_of,
    sample_of,
    stored_log,
)
from reweigh.data.rounds import Header, Numbering, Rounds, as_written, column_names
from reweigh.io.duck import connect, disk_errors, fetched_column, literal_path, quoted
from reweigh.io.legacy import upgraded_log
from reweigh.io.stored.archive import (
    FormatError,
    archive_bytes,
    archive_content,
    blamed_on,
    require_version,
)
from reweigh.io.stored.checkpoint import Checkpoint, checkpoint_folder, is_checkpoint

FORMAT_VERSION = 4
_CELLS_AT_ONCE = 4_000_000  # a larger log is written, and read, in pieces
_ROW_GROUP_CELLS = 1_000_000
_SCRATCH = "COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0"  # for pieces that are read once
_BLANK = "reweigh crc32 00000000"
_CHECKSUM_DIGITS = 8
_CHECKSUM = re.compile(rb".*reweigh crc32 (.{8})", re.DOTALL)
_BYTES_AT_ONCE = 1 << 20


def write_log(log: BanditLog, path: PathLike, pieces: "Pieces | None" = None) -> None:
    """`pieces` may hold some of this log's rounds already."""
    sample = sample_of(require_log(log))
    layout = _layout(log)
    metadata = {
        "format": "reweigh log",
        "format_version": FORMAT_VERSION,
        "header": header_of(log).to_json(),
        "first_round": log.first_round,
        "rounds": len(log),
        "columns": layout,
        "extra_types": {name: type_of(column) for name, column in sample.extras.items()},
    }
    catalogue = header_of(log).catalogue
    entries = {"candidates": _packed(catalogue)} if catalogue else {}
    with (
        atomic_path(require_log_path(path)) as scratch,
        tempfile.TemporaryDirectory(dir=scratch.parent, prefix=scratch.name) as folder,
        connect(threads=1) as connection,
        disk_errors(),
    ):
        if len(log) <= _piece_length(layout):
            rows, digest = _registered(connection, log), _Digest().add(log)
        else:
            (pieces := pieces or Pieces(Path(folder))).write(log, is_whole=True)
            source = "FROM read_parquet($pieces, hive_partitioning = false)"
            rows = _Query(source, {"pieces": [*map(literal_path, pieces.paths)]})
            digest = pieces.digest
        entries["reweigh"] = json.dumps(metadata | {"digest": str(digest)})
        _write_sealed(connection, rows, layout, scratch, entries)


class Pieces:
    """DuckDB cannot append to Parquet, so a long log is written in pieces, to be strung together.

    A run writes them as it goes. Once it is resumed, it keeps those that it finds undamaged.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._layout = folder, dict[str, list[str]]()
        self.paths: list[Path] = []
        self.digest = _Digest()

    def write(self, log: BanditLog, is_whole: bool = False) -> None:
        """Those that are still lacking. Until the log `is_whole`, its last rounds may wait."""
        if (layout := _layout(log)) != self._layout:  # as when an env first gives a mask
            self._layout, self.paths, self.digest = layout, [], _Digest()
        length = _piece_length(layout)
        for start in range(len(self.paths) * length, len(log), length):
            if len(piece := log[start : start + length]) < length and not is_whole:
                return
            path = self._folder / f"piece-{fingerprint(layout, start, len(piece))}.parquet"
            with connect(threads=1) as connection, disk_errors():
                if (digest := _digest_up_to(connection, path)) is None:
                    rows, digest = _registered(connection, piece), self.digest.add(piece)
                    entries = {"digest": json.dumps(digest.sums)}
                    _write_sealed(connection, rows, layout, path, entries, _SCRATCH)
            self.paths, self.digest = [*self.paths, path], digest


def _digest_up_to(connection: duckdb.DuckDBPyConnection, piece: Path) -> "_Digest | None":
    """Of the rounds up to the end of that piece, unless it is absent or damaged."""
    with suppress(OSError, ValueError, duckdb.Error):
        if _matches_checksum(piece, if_absent=False):
            return _Digest(json.loads(_entry(connection, piece, "digest") or ""))
    return None


def _layout(log: BanditLog) -> dict[str, list[str]]:
    return column_names(header_of(log), sample_of(log))


def _piece_length(layout: Mapping[str, Sequence[str]]) -> int:
    return max(_CELLS_AT_ONCE // sum(map(len, layout.values())), 1)


def _entry(connection: duckdb.DuckDBPyConnection, path: Path, key: str) -> bytes | None:
    query = "SELECT value FROM parquet_kv_metadata(?) WHERE key = ?"
    found = connection.execute(query, [literal_path(path), key.encode()]).fetchone()
    return found[0] if found else None


def open_log(path: PathLike, may_hold: bool = True, is_fresh: bool = False) -> BanditLog | None:
    """The log, or the unfinished run, that reweigh stored at `path`; None if it is neither.

    A table that another tool has since edited counts as neither. A short log is read into memory,
    if it `may_hold`. A file that `is_fresh` was just written, so its checksum is not compared.
    """
    path = Path(path)
    folder = path if path.exists() else checkpoint_folder(path)
    if is_checkpoint(folder):
        found = Checkpoint.open(folder)
        return found.log(
            f"This run is unfinished: {folder} holds its first {found.rounds:,} rounds."
        )
    if not path.is_file():
        return None
    with path.open("rb") as file:
        if file.read(4) != b"PAR1" and path.suffix != ".parquet":
            return None
    with _read_errors(path), connect() as connection:
        name = [literal_path(path)]
        query = "SELECT created_by, num_rows FROM parquet_file_metadata(?)"
        [(writer, rows)] = connection.execute(query, name).fetchall()
        # Other tools copy the metadata, with its checksum, into the files that they write.
        rewritten = not (writer or "DuckDB").startswith("DuckDB")
        if not (rewritten or is_fresh or _matches_checksum(path, if_absent=True)):
            raise FormatError(f"{path} is damaged: its bytes do not match its checksum")
        if (entry := _entry(connection, path, "reweigh")) is None:
            return None
        metadata = json.loads(entry)
        require_version(path, "log", metadata["format_version"], FORMAT_VERSION)
        metadata = upgraded_log(metadata)
        described = connection.execute(
            "DESCRIBE FROM read_parquet(?, hive_partitioning = false)", name
        )
        columns = [column for group in metadata["columns"].values() for column in group]
        reshaped = rows != metadata["rounds"] or [c[0] for c in described.fetchall()] != columns
        catalogue = _unpacked(entry) if (entry := _entry(connection, path, "candidates")) else None
        if reshaped:
            return _as_edited(path, catalogue)
        reader, start = _Reader(path, metadata, catalogue), metadata["first_round"]
        try:
            if rows * len(columns) > 4 * _CELLS_AT_ONCE or not may_hold:
                log = stored_log(reader.header, reader, rows, start)
            else:
                log = held_log(reader.header, reader(start, start + rows), start)
            edited = rewritten and metadata["digest"] not in (str(_Digest().add(log)), None)
        except FormatError:
            if not rewritten:
                raise
            return _as_edited(path, catalogue)
        return _as_edited(path, catalogue) if edited else log


def mean_reward(log: BanditLog, path: PathLike) -> float:
    """Of a log that was just written there. Its `blocks` would read every column."""
    [name] = _layout(log)["rewards"]
    query = f"SELECT avg({quoted(name)}) FROM read_parquet(?, hive_partitioning = false)"
    with connect(threads=1) as connection:
        return float(connection.execute(query, [literal_path(path)]).fetchall()[0][0])


def _as_edited(path: Path, catalogue: Catalogue | None) -> BanditLog | None:
    """It is to be read as any other table, which would lose a catalogue."""
    if catalogue is not None:
        raise FormatError(
            f"{path} is a log with candidates that another tool has edited. Make the changes in "
            "the tables of log.to_dict() and log.candidates.to_dict(), and read those"
        )
    return None


def _packed(catalogue: Catalogue) -> str:
    return base64.b64encode(archive_bytes("catalogue", 1, catalogue.state())).decode()


def _unpacked(text: bytes) -> Catalogue:
    return Catalogue.from_state(archive_content(io.BytesIO(base64.b64decode(text)), "catalogue", 1))


class _Digest(NamedTuple):
    """Of the stored values in their order, whatever blocks they come in."""

    sums: Mapping[str, int] = {}

    def add(self, log: BanditLog) -> "_Digest":
        sums = dict(self.sums)
        for block in log.blocks():
            rounds = rounds_of(block)._replace(source_rows=None)
            extras = {f"extra {name}": column for name, column in rounds.extras.items()}
            for name, array in (rounds.arrays() | extras).items():
                if array.dtype == object:
                    array = np.frombuffer("".join(map("{!a},".format, array)).encode(), np.uint8)
                elif array.dtype.kind == "f":  # neither a NaN nor a zero need keep its sign
                    array = array + 0.0
                    array[np.isnan(array)] = np.nan
                sums[name] = zlib.crc32(np.ravel(array).view(np.uint8).data, sums.get(name, 0))
        return _Digest(sums)

    def __str__(self) -> str:
        return fingerprint(sorted(self.sums.items()))


def _stored_values(header: Header, part: str, position: int) -> Sequence[Label] | None:
    """What a column's codes are written as, if it is a column of codes."""
    if part == "actions" and header.grid is None:
        whole = all(type(label) is int and abs(label) < 2**63 for label in header.action_labels)
        return header.action_labels if whole else [*map(label_text, header.action_labels)]
    return header.categories.get(header.feature_names[position]) if part == "contexts" else None


class _Query(NamedTuple):
    sql: str
    parameters: Mapping[str, object]


def _registered(connection: duckdb.DuckDBPyConnection, block: BanditLog) -> _Query:
    """Hand the block's arrays to DuckDB. The query gives its rows as they are stored."""
    arrays: dict[str, np.ndarray] = {}
    selected, parameters = [], dict[str, object]()
    rounds = as_written(header_of(block), rounds_of(block))
    columns = {part: np.atleast_2d(array.T) for part, array in rounds.arrays().items()}
    extras = [rounds.extras[name] for name in header_of(block).roles.names]
    for part, names in _layout(block).items():
        pairs = zip(names, extras if part == "extras" else columns[part], strict=True)
        for position, (name, column) in enumerate(pairs):
            key = f"c{len(arrays)}"
            arrays[key] = np.ascontiguousarray(column)
            expression = f"{key}::VARCHAR" if column.dtype == object else key
            if (values := _stored_values(header_of(block), part, position)) is not None:
                kind = "BIGINT" if values and isinstance(values[0], int) else "VARCHAR"
                expression = f"(${key}::{kind}[])[{key}::BIGINT + 1]"
                parameters[key] = list(values)
            selected.append(f"{expression} AS {quoted(name)}")
    connection.register("block", arrays)
    return _Query(f"SELECT {', '.join(selected)} FROM block", parameters)


def _write_sealed(
    connection: duckdb.DuckDBPyConnection,
    rows: _Query,
    layout: Mapping[str, Sequence[str]],
    path: Path,
    entries: Mapping[str, str],
    encoding: str = "COMPRESSION snappy",
) -> None:
    """With `entries` in its metadata, and then a CRC-32 of the whole file in place of `_BLANK`."""
    entries = {**entries, "checksum": _BLANK}
    listed = ", ".join(f"{key}: ${key}" for key in entries)
    group = max(_ROW_GROUP_CELLS // sum(map(len, layout.values())), 2048)
    options = f"FORMAT parquet, ROW_GROUP_SIZE {group}, {encoding}, KV_METADATA {{{listed}}}"
    parameters = {**rows.parameters, **entries, "target": str(path)}
    connection.execute(f"COPY ({rows.sql}) TO $target ({options})", parameters)
    with path.open("rb+") as file:
        place = _checksum_place(file)
        assert place is not None
        checksum = _checksum(file, place)
        file.seek(place)
        file.write(checksum)


class _Reader:
    """Reads and validates any stretch of a stored log, by round number."""

    def __init__(self, path: Path, metadata: Document, catalogue: Catalogue | None) -> None:
        self._path, self._stamp = path.absolute(), file_stamp(path)
        header = Header.from_json(metadata["header"])
        numbering = Numbering(header.run_id, metadata["first_round"])
        self.header = replace(header, catalogue=catalogue, numbering=numbering)
        self._layout, self._first_round = metadata["columns"], metadata["first_round"]
        self._extra_types = metadata["extra_types"]

    def __call__(self, start: int, stop: int) -> Rounds:
        first_row, rows = start - self._first_round, stop - start
        names = ", ".join(quoted(name) for group in self._layout.values() for name in group)
        query = (
            f"SELECT {names}"
            " FROM read_parquet(?, file_row_number = true, hive_partitioning = false)"
            " WHERE file_row_number >= ? AND file_row_number < ?"
        )
        with _read_errors(self._path), connect() as connection:
            if file_stamp(self._path) != self._stamp:
                raise FormatError(f"{self._path} has changed since this log was opened from it")
            where = [literal_path(self._path), first_row, first_row + rows]
            table = connection.execute(query, where).fetchnumpy()
            stored = zip(self.header.roles.names, self._layout.get("extras", ()), strict=True)
            extras = {
                name: fetched_column(table.pop(column), DTYPES[self._extra_types[name]])
                for name, column in stored
            }
            parts = {p: self._matrix(table, p, rows) for p in self._layout if p != "extras"}
            for part in ("actions", "rewards", "propensities", "batches", "regrets"):
                if part in parts:
                    parts[part] = parts[part][:, 0]
            offers = self._offers(parts)
            with rows_from(first_row):
                rounds = validated_rounds(
                    n_actions=self.header.width, grid=self.header.grid, **parts
                )
            return rounds._replace(offers=offers, extras=extras)

    def _offers(self, parts: dict[str, np.ndarray]) -> np.ndarray | None:
        """Take them out of `parts`, and turn the played actions into places."""
        catalogue = self.header.catalogue
        if "offers" not in parts or catalogue is None:
            return None
        offers = parts.pop("offers").astype(np.int32)
        played = (
            Candidates(catalogue, offers).columns_in(catalogue.labels) == parts["actions"][:, None]
        )
        parts["actions"] = np.where(played.any(axis=1), played.argmax(axis=1), -1)
        return offers

    def _matrix(self, table: dict[str, np.ndarray], part: str, rows: int) -> np.ndarray:
        names = self._layout[part]
        matrix = np.empty((rows, len(names)), dtype=np.int64 if part == "batches" else np.float64)
        for position, name in enumerate(names):
            cells = table.pop(name)
            present, cells = ~np.ma.getmaskarray(cells), np.ma.getdata(cells)
            values = _stored_values(self.header, part, position)
            if values is None or tuple(values) == tuple(range(len(values))) != ():
                matrix[:, position] = cells if present.all() else np.where(present, cells, np.nan)
            else:
                codes = {value: code for code, value in enumerate(values)}
                matrix[:, position] = np.nan
                matrix[present, position] = [codes[cell] for cell in cells[present].tolist()]
        return matrix


@contextmanager
def _read_errors(path: Path) -> Iterator[None]:
    with blamed_on(path, "log"):
        try:
            yield
        except duckdb.Error as error:
            raise ValueError(str(error).splitlines()[0]) from error


def _matches_checksum(path: Path, if_absent: bool) -> bool:
    with path.open("rb") as file:
        if (place := _checksum_place(file)) is None:
            return if_absent
        checksum = _checksum(file, place)
        file.seek(place)
        return file.read(_CHECKSUM_DIGITS) == checksum


def _checksum_place(file: BinaryIO) -> int | None:
    """Where the digits are. A Parquet file ends with its metadata, their length, and PAR1."""
    end = file.seek(-8, os.SEEK_END)
    start = file.seek(max(end - int.from_bytes(file.read(4), "little"), 0))
    entry = _CHECKSUM.match(file.read())
    return None if entry is None else start + entry.start(1)


def _checksum(file: BinaryIO, place: int) -> bytes:
    """Of every byte but the digits."""
    total = file.seek(0)
    while block := file.read(min(_BYTES_AT_ONCE, place - file.tell())):
        total = zlib.crc32(block, total)
    return b"%08x" % zlib.crc32(file.read()[_CHECKSUM_DIGITS:], total)

"""The files of spreadsheets and of statistics packages."""

import csv
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from reweigh._support.labels import YES_NO, label_text, listed, name_key
from reweigh._support.validation import missing_extra
from reweigh.data.table import Categorical, as_cells
from reweigh.io.duck import Workspace
from reweigh.io.readers.delimited import delimited_table
from reweigh.io.readers.frames import memory_table
from reweigh.io.readers.source_table import SourceTable, tidy_name

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
DATA_SETS = (".dta", ".sav", ".zsav", ".sas7bdat", ".xpt")
_HEAD_ROWS = 200


def workbook_table(
    space: Workspace, path: Path, expected: Collection[str], keep_empty_rows: bool
) -> SourceTable:
    """The first sheet that names the most of `expected`, read as its CSV would be."""
    import fastexcel

    def rows_of(name: str) -> list[tuple[str | None, ...]]:
        sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
        return space.database.from_arrow(sheet).fetchall() if sheet.height else []

    def fit(rows: list[tuple[str | None, ...]]) -> tuple[int, bool]:
        cells = {name_key(cell) for row in rows[:_HEAD_ROWS] for cell in row if cell}
        return len(cells.intersection(map(name_key, expected))), bool(cells)

    try:
        book = fastexcel.read_excel(path.absolute())
        sheets = ((name, rows_of(name)) for name in book.sheet_names)
        chosen, rows = max(sheets, key=lambda sheet: fit(sheet[1]))
    except fastexcel.FastExcelError as error:
        raise ValueError(f"{path} is no workbook: {str(error).splitlines()[0]}") from error
    if not rows:
        raise ValueError(f"{path} is empty")
    copy = space.new_file()
    with copy.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n", quoting=csv.QUOTE_ALL)
        # With no line break in a cell, a line's number is its row's.
        writer.writerows([" ".join((cell or "").splitlines()) for cell in row] for row in rows)
    table = delimited_table(space, copy, "utf-8", expected, keep_empty_rows)
    locate, others = table.locate, [name for name in book.sheet_names if name != chosen]
    assert locate is not None
    warning = f"Only the sheet {chosen!r} of {path} is read, and not {listed(others)}."
    return replace(
        table,
        origin=str(path),
        unit="row",
        locate=lambda line: (str(path), locate(line)[1]),
        warnings=[warning] * bool(others),
    )


def data_set_table(space: Workspace, path: Path) -> SourceTable:
    """A file of Stata, SPSS or SAS. A column whose values all have labels is read as those."""
    try:
        import pyreadstat
    except ImportError as error:
        raise missing_extra("pyreadstat", "stats") from error

    read = {
        ".dta": pyreadstat.read_dta,
        ".sas7bdat": pyreadstat.read_sas7bdat,
        ".xpt": pyreadstat.read_xport,
    }.get(path.suffix.lower(), pyreadstat.read_sav)
    try:
        data, about = read(str(path.absolute()), output_format="dict")
        labelled = about.variable_value_labels
        if read is pyreadstat.read_sas7bdat and (catalogue := _formats_beside(path)):
            formats = pyreadstat.read_sas7bcat(catalogue, output_format="dict")[1].value_labels
            labelled = {name: formats.get(own, {}) for name, own in about.variable_to_label.items()}
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    columns = {name: as_cells(cells) for name, cells in data.items()}
    codes, warnings = {}, []
    for name, labels in labelled.items():
        values = {cell for cell in columns[name].tolist() if cell == cell and cell is not None}
        used = {labels[value]: value for value in sorted(values & labels.keys())}
        if values and len(used) == len(values):
            texts = [labels.get(cell) for cell in columns[name].tolist()]
            columns[name] = np.array(texts, dtype=object).view(Categorical)
            if _are_amounts(used):
                codes[tidy_name(name)] = used
        elif used:
            warnings.append(
                f"In column {name!r} of {path} only some values have labels of their own, so all "
                f"are read as they are, even {coding(used)}."
            )
    table = memory_table(space, columns, str(path))
    return replace(table, codes=codes, warnings=warnings)


def _formats_beside(path: Path) -> str | None:
    """SAS keeps value labels in a file of their own."""
    names = path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")
    return next((str(name.absolute()) for name in names if name.is_file()), None)


def coding(codes: Mapping[str, float]) -> str:
    return listed(
        [f"{label_text(code)} for {label!r}" for label, code in codes.items()], quote=False
    )


def _are_amounts(codes: Mapping[str, object]) -> bool:
    """Whether they can stand for their labels as numbers. "No" is 0, even if its code is 2."""
    are_numbers = not any(isinstance(code, str) for code in codes.values())
    return are_numbers and not {label.strip().lower() for label in codes} <= YES_NO.keys()

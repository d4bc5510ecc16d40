"""The files of spreadsheets and of statistics packages."""

import csv
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from reweigh._support.labels import YES_NO, label_text, listed
from reweigh._support.validation import missing_extra
from reweigh.data.table import Categorical, as_cells
from reweigh.io.duck import Workspace
from reweigh.io.readers.delimited import delimited_table
from reweigh.io.readers.frames import memory_table
from reweigh.io.readers.source_table import SourceTable, tidy_name

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
DATA_SETS = (".dta", ".sav", ".zsav", ".sas7bdat", ".xpt")


def workbook_table(
    space: Workspace, path: Path, expected: Collection[str], keep_empty_rows: bool
) -> SourceTable:
    """The first sheet. It is read as the CSV that it would be saved as."""
    import fastexcel

    try:
        book = fastexcel.read_excel(path.absolute())
        sheet = book.load_sheet(0, header_row=None, skip_rows=0, dtypes="string")
    except fastexcel.FastExcelError as error:
        raise ValueError(f"{path} is no workbook: {str(error).splitlines()[0]}") from error
    if not sheet.height:
        raise ValueError(f"{path}: its first sheet, {sheet.name!r}, is empty")
    rows, copy = space.database.from_arrow(sheet).fetchall(), space.new_file()
    with copy.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n", quoting=csv.QUOTE_ALL)
        # With no line break in a cell, a line's number is its row's.
        writer.writerows([" ".join((cell or "").splitlines()) for cell in row] for row in rows)
    table = delimited_table(space, copy, "utf-8", expected, keep_empty_rows)
    locate, others = table.locate, book.sheet_names[1:]
    assert locate is not None
    warning = f"Only the sheet {sheet.name!r} of {path} is read, and not {listed(others)}."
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
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    columns = {name: as_cells(cells) for name, cells in data.items()}
    codes, warnings = {}, []
    for name, labels in about.variable_value_labels.items():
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


def coding(codes: Mapping[str, float]) -> str:
    return listed(
        [f"{label_text(code)} for {label!r}" for label, code in codes.items()], quote=False
    )


def _are_amounts(codes: Mapping[str, object]) -> bool:
    """Whether they can stand for their labels as numbers. "No" is 0, even if its code is 2."""
    are_numbers = not any(isinstance(code, str) for code in codes.values())
    return are_numbers and not {label.strip().lower() for label in codes} <= YES_NO.keys()

"""Numbers as people write them, and the cleaning of text."""

import math
import re
from functools import lru_cache

import duckdb
from duckdb.func import SPECIAL
from duckdb.sqltypes import BOOLEAN, DOUBLE, VARCHAR

from reweigh._support.labels import NUMBER_WORDS, PADDING, tidy_text

CURRENCIES = "$€£¥₹"
COMMON_WORDS = {
    "'nan'::DOUBLE": ("", "NA"),
    "1": ("True", "true", "TRUE"),
    "0": ("False", "false", "FALSE"),
}
_YES_NO = {"yes": 1.0, "no": 0.0}
_LOOKALIKES = str.maketrans(
    "０１２３４５６７８９．，−–－’'\xa0\u202f\u2009", "0123456789.,---     "
)
_NO_NUMBER = re.compile(r"[:/_a-df-zA-DF-Z]")
_NEGATIVE = re.compile(r"\((.*)\)|(.*[0-9])-")  # as accountants write it
_EXPONENT = r"[eE][-+]?\d+"
_PLAIN = {
    mark: re.compile(rf"\s*[-+]?(\d+[{mark}]?\d*|[{mark}]\d+)({_EXPONENT})?\s*", re.ASCII)
    for mark in ".,"
}
_GROUPED = {
    mark: re.compile(
        rf"[-+]?([1-9]\d{{0,2}}(([{group}]\d{{3}})+|( \d{{3}})+){lakhs}|\d+)"
        rf"([{mark}]\d*)?({_EXPONENT}| ?%)?",
        re.ASCII,
    )
    for mark, group, lakhs in ((".", ",", r"|[1-9]\d?(,\d\d)+,\d{3}"), (",", ".", ""))
}


def text_sql(cell: str, line_ends: bool = False) -> str:
    """As `tidy_text`, with NULL if nothing is left. With `line_ends`, each becomes a line feed."""
    padding = " || ".join(f"chr({ord(character)})" for character in PADDING)
    untidy = f"{cell} < '!' OR ({cell})[-1] < '!' OR strlen({cell}) != length({cell})"
    text = cell
    if line_ends:
        untidy += f" OR contains({cell}, chr(13))"
        text = rf"regexp_replace({cell}, '\r\n?', chr(10), 'g')"
    tidy = f"nullif(nfc_normalize(trim({text}, {padding})), '')"
    return f"CASE WHEN {untidy} THEN {tidy} ELSE {cell} END"


@lru_cache(maxsize=4096)
def spelled_number(cell: str, decimal: str, currency: str = "", yes_no: bool = False) -> float:
    """The cell's number. NaN means that the cell is missing, and infinity that it is no number.

    It may have thousands separators, that currency's sign, or a percent sign.
    """
    text = tidy_text(cell)
    if (word := text.lower()) in NUMBER_WORDS:
        return NUMBER_WORDS[word]
    if _NO_NUMBER.search(text):
        return _YES_NO.get(word, math.inf) if yes_no else math.inf
    if _PLAIN[decimal].fullmatch(cell):
        return float(cell.replace(",", "."))
    text = text.translate(_LOOKALIKES)
    if currency:
        sign = rf"^([-+(]?) *[{currency}] *| *[{currency}] *([-)]?)\Z"
        text = re.sub(sign, r"\1\2", text, count=1)
    if negative := _NEGATIVE.fullmatch(text):
        text = negative.expand(r"-\1\2")
    if not _GROUPED[decimal].fullmatch(text):
        return math.inf
    text = text.replace(" ", "").replace("," if decimal == "." else ".", "")
    return float(text.replace(",", ".").replace("%", "e-2"))


def add_spelled_numbers(database: duckdb.DuckDBPyConnection) -> None:
    """Let this database run `number_sql`."""
    database.create_function(
        "spelled_number",
        lambda cell, decimal, currency, yes_no: spelled_number(cell, decimal, currency, yes_no),
        [VARCHAR, VARCHAR, VARCHAR, BOOLEAN],
        DOUBLE,
        null_handling=SPECIAL,
    )


def number_sql(cell: str, decimal: str, currency: str, yes_no: bool, false_numbers: bool) -> str:
    """As `spelled_number`, which sees only the cells that DuckDB cannot read itself."""
    spelled = f"spelled_number({cell}, '{decimal}', '{currency}', {yes_no})"
    plain = cell if decimal == "." else f"replace({cell}, ',', '.')"
    foreign = ["_", "+-"] * false_numbers + ["."] * (decimal == ",")
    misread = "".join(f"contains({cell}, '{mark}') OR " for mark in foreign)
    words = " ".join(f"WHEN {cell} IN {cells} THEN {sql}" for sql, cells in COMMON_WORDS.items())
    return (
        f"coalesce(CASE WHEN {misread}false THEN NULL ELSE try_cast({plain} AS DOUBLE) END, "
        f"CASE {words} WHEN {cell} IS NOT NULL THEN {spelled} END, 'nan'::DOUBLE)"
    )

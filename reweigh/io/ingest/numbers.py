"""Numbers as people write them: which columns hold them, and with which decimal mark."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import duckdb
from duckdb.func import SPECIAL
from duckdb.sqltypes import BOOLEAN, DOUBLE, VARCHAR

from reweigh._support.labels import MISSING, NUMBER_WORDS, PADDING, YES_NO, listed, shown, tidy_text
from reweigh.io.duck import Workspace
from reweigh.io.readers.source_table import SourceTable

_CURRENCIES = "$€£¥₹"
_COMMON_WORDS = {
    "'nan'::DOUBLE": ("", "NA"),
    "1": ("True", "true", "TRUE"),
    "0": ("False", "false", "FALSE"),
}
_LONGEST_WORD = max(map(len, NUMBER_WORDS))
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
_SURE_POINT = re.compile(r"\.(?!\d{3}$)|^[-+]?0?\.|\d{4}\.", re.MULTILINE)  # unlike 1.234
_PADDED = re.compile(r"\.\d\d0")
_SAMPLE_CELLS, _ROWS_ALONG = 200_000, 2048
_TEXTUAL = ("cell", "string", "value")
_CURRENCY = re.compile(f"[{_CURRENCIES}]")
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(\D|$)")
_MEASURE = re.compile(r"\D{0,4}\d[\d.,' ]*[.,]\d+\D{0,6}")


def text_sql(cell: str) -> str:
    """As `tidy_text`, with NULL if nothing is left."""
    padding = " || ".join(f"chr({ord(character)})" for character in PADDING)
    untidy = f"{cell} < '!' OR ({cell})[-1] < '!' OR strlen({cell}) != length({cell})"
    tidy = f"nullif(nfc_normalize(trim({cell}, {padding})), '')"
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
        return YES_NO.get(word, math.inf) if yes_no else math.inf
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


@contextmanager
def spelled_numbers(database: duckdb.DuckDBPyConnection) -> Iterator[None]:
    """Let this database run `number_sql`."""
    database.create_function(
        "spelled_number",
        lambda cell, decimal, currency, yes_no: spelled_number(cell, decimal, currency, yes_no),
        [VARCHAR, VARCHAR, VARCHAR, BOOLEAN],
        DOUBLE,
        null_handling=SPECIAL,
    )
    try:
        yield
    finally:
        database.remove_function("spelled_number")  # or it would outlive the database


def plain_sql(cell: str, decimal: str, false_numbers: bool) -> str:
    """The cell's number, if DuckDB can read it rightly itself."""
    plain = cell if decimal == "." else f"replace({cell}, ',', '.')"
    foreign = ["_", "+-"] * false_numbers + ["."] * (decimal == ",")
    misread = "".join(f"contains({cell}, '{mark}') OR " for mark in foreign)
    return f"CASE WHEN {misread}false THEN NULL ELSE try_cast({plain} AS DOUBLE) END"


def number_sql(cell: str, plain: str, decimal: str, currency: str, yes_no: bool) -> str:
    """As `spelled_number`, which sees only the cells that the column `plain` has no number for."""
    spelled = f"spelled_number({cell}, '{decimal}', '{currency}', {yes_no})"
    words = " ".join(f"WHEN {cell} IN {cells} THEN {sql}" for sql, cells in _COMMON_WORDS.items())
    other = f"coalesce(CASE {words} WHEN {cell} IS NOT NULL THEN {spelled} END, 'nan'::DOUBLE)"
    return f"CASE WHEN {plain} NOTNULL THEN {plain} ELSE {other} END"  # coalesce would copy it


@dataclass
class _Spellings:
    texts: Counter[str] = field(default_factory=Counter)
    numbers: Counter[str] = field(default_factory=Counter)
    votes: Counter[str] = field(default_factory=Counter)  # cells that need one decimal mark
    ambiguous: list[str] = field(default_factory=list)  # such as 1,234
    has_whole: bool = False  # a number but 0 with no mark, as 850 is beside 1.570
    currency: str = ""

    @property
    def mark(self) -> str | None:
        return max(".,", key=self.votes.__getitem__) if self.votes else None


@dataclass
class Profile:
    """A column's first cells, and their lines."""

    cells: Sequence[str | None] = ()
    lines: Sequence[int] = ()

    @cached_property
    def is_plain(self) -> bool:
        """Whether they are numbers as a program writes them, which spares a look at each."""
        cells = set(filter(None, self.cells)).difference(*_COMMON_WORDS.values())
        text = "\n" + "\n".join(cells).replace(" ", "")
        if not text.isascii() or "_" in text or "\t" in text or re.search(r"\n0\d", text):
            return False
        if "." in text and not _SURE_POINT.search(text):
            return False
        try:
            return math.inf not in map(abs, map(float, cells))
        except ValueError:
            return False

    @property
    def is_empty(self) -> bool:
        return all(math.isnan(spelled_number(cell, ".")) for cell in self.cells if cell)

    @cached_property
    def spellings(self) -> _Spellings:
        found = _Spellings()
        for cell, repeats in Counter(filter(None, self.cells)).items():
            if len(text := tidy_text(cell)) > _LONGEST_WORD and _NO_NUMBER.search(text):
                found.texts[text] += repeats
                continue
            bare = _CURRENCY.sub("", cell)
            point = spelled_number(bare, ".")
            comma = (
                spelled_number(bare, ",")
                if "." in cell or "," in cell or not cell.isascii()
                else point
            )
            if math.isnan(point) and cell == bare:
                continue
            by_point, by_comma = math.isfinite(point), math.isfinite(comma)
            (found.numbers if by_point or by_comma else found.texts)[text] += repeats
            if by_point != by_comma:
                found.votes["." if by_point else ","] += repeats
            elif by_point and point != comma:
                found.ambiguous.append(cell)
            elif by_point and point:
                found.has_whole = True
            if cell != bare and (by_point or by_comma) and not found.currency:
                found.currency = _CURRENCY.findall(cell)[0]
        return found


def profiles_of(
    space: Workspace, table: SourceTable, positions: Sequence[int], along: Sequence[int]
) -> dict[int, Profile]:
    """Profiles from the first rows, or from later ones for a column that starts out empty.

    The columns that come `along` have no say in which rows those are.
    """
    profiles = {position: Profile() for position in (*positions, *along)}
    wanted = [at for at in positions if table.types[at] in _TEXTUAL]
    along = [at for at in along if at not in positions or table.types[at] == "category"]
    limit = max(_SAMPLE_CELLS // len(wanted), 200) if wanted else _ROWS_ALONG
    missing = ", ".join(f"'{word}'" for word in MISSING)
    while wanted or along:
        filled = " OR ".join(f"lower(trim(c{at})) NOT IN ({missing})" for at in wanted)
        columns = ", ".join(f"c{at}::VARCHAR AS c{at}" for at in (*wanted, *along))
        condition = f"WHERE flaw IS NULL AND ({filled or 'true'}) LIMIT {limit}"
        head = table.select(space, f"line, {columns}", condition).fetchnumpy()
        lines = head["line"].tolist()
        profiles |= {at: Profile(head[f"c{at}"].tolist(), lines) for at in (*wanted, *along)}
        empty = [at for at in wanted if profiles[at].is_empty]
        wanted, along = empty if len(empty) < len(wanted) else [], []
    return profiles


def number_styles(
    table: SourceTable, profiles: dict[int, Profile], decimal: str | None, warnings: list[str]
) -> dict[int, tuple[str, str]]:
    """The decimal mark and the currency of each of a table's numeric columns."""
    plain, styles = all(profile.is_plain for profile in profiles.values()), {}
    for at, profile in profiles.items():
        mark = decimal if table.types[at] != "value" else "."
        mark = mark or ("." if plain else _decimal_mark(table, at, profiles, warnings))
        styles[at] = mark, "" if profile.is_plain else profile.spellings.currency
    return styles


def _decimal_mark(
    table: SourceTable, position: int, profiles: dict[int, Profile], warnings: list[str]
) -> str:
    """The column's own mark, or else the one that the table's other numbers agree on."""
    profile, others = profiles[position].spellings, (each.spellings for each in profiles.values())
    if not profile.ambiguous:
        return profile.mark or next(filter(None, (other.mark for other in others)), ".")
    # One mistyped 12,34 must not turn a column of 1,234s into small numbers.
    if profile.mark is not None and profile.votes[profile.mark] > len(profile.ambiguous):
        return profile.mark
    text = tidy_text(profile.ambiguous[0])
    line = profiles[position].lines[profiles[position].cells.index(profile.ambiguous[0])]
    place = table.place(line, table.names[position])
    marks = {other.mark for other in others if other.mark is not None}
    # A program that pads its decimals with zeros gives some to whole numbers too.
    is_grouped = profile.has_whole and any(map(_PADDED.search, profile.ambiguous))
    if not marks and "," not in text and not is_grouped:
        return "."
    if len(marks) != 1:
        raise ValueError(
            f"{place}: {shown(text)} may have a decimal mark or a thousands separator, and the "
            "table does not tell which. Pass --decimal . or --decimal ,"
        )
    mark = marks.pop()
    if profile.mark is None and mark not in text:
        warnings.append(
            f"{place}: {shown(text)} is read as having a thousands separator, since the other "
            f"columns use {mark!r} for decimals."
        )
    return mark


def holds_numbers(name: str, profiles: Sequence[Profile], warnings: list[str]) -> bool:
    """Whether a feature is numeric. If so, its stray text will be refused, cell by cell."""
    if all(profile.is_plain for profile in profiles):
        return True
    numbers, texts = Counter[str](), Counter[str]()
    for profile in profiles:
        numbers.update(profile.spellings.numbers)
        texts.update(profile.spellings.texts)
    padded = [text for text in numbers if text.isdigit() and text[0] == "0" and len(text) > 1]
    if padded and all(text.isdigit() for text in numbers):
        warnings.append(
            f"Column {name!r} has leading zeros, as in {shown(padded[0])}, so its values are read "
            "as categories."
        )
        return False
    share = numbers.total() / max(numbers.total() + texts.total(), 1)
    # A scale such as 1, 2, "3+" has few values, and its text is no accident.
    scale = len(numbers) <= 12 and share < 0.9 and min(texts.values(), default=0) > 2
    if not texts or (share >= 0.5 and not scale):
        return True
    if share >= 0.05:
        warnings.append(
            f"Column {name!r} mixes numbers with text ({listed(list(texts), 3)}), so its values "
            "are read as categories."
        )
    elif _mostly(_MEASURE.fullmatch, texts) and not _mostly(_DATE.match, texts):
        warnings.append(
            f"Column {name!r} has values such as {shown(next(iter(texts)))}, which are read as "
            "categories. If they are amounts, remove what is not part of the number."
        )
    return False


def _mostly(matches: Callable[[str], object], texts: Counter[str]) -> bool:
    return 2 * sum(bool(matches(text)) for text in texts) > len(texts)

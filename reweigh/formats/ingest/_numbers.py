"""Numbers as people write them, in SQL, and the decision whether a column holds numbers."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from reweigh._support.wording import listed, shown
from reweigh.formats.readers._source_table import SourceTable, Workspace

_SAMPLE_CELLS = 200_000
_TEXTUAL = ("cell", "string", "value")
_MISSING = "'', 'na', 'n/a', '#n/a', '<na>', 'nan', 'null', 'none', '\\n', '-', '--', '—', '?', '.'"
_PADDING = " \t\n\0\xa0\u200b\u202f\u3000\ufeff"
_CURRENCIES = "$€£¥₹"
_LOOKALIKES = ("０１２３４５６７８９．，−–－’\xa0\u202f\u2009", "0123456789.,---    ")
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(\D|$)")
_MEASURE = re.compile(r"\D{0,4}\d[\d.,' ]*[.,]\d+\D{0,6}")


def text_sql(cell: str) -> str:
    """The cell without padding, or NULL if nothing is left."""
    padding = " || ".join(f"chr({ord(character)})" for character in _PADDING)
    return f"nullif(nfc_normalize(trim({cell}, {padding})), '')"


def number_sql(cell: str, decimal: str, currency: str = "") -> str:
    """The cell's number. NaN means that the cell is missing, and infinity that it is no number."""
    plain = cell if decimal == "." else f"replace({cell}, ',', '.')"
    # DuckDB's own cast would take 1_000 and +-1.
    foreign = ["_", "+-"] + ["."] * (decimal == ",")
    guard = " OR ".join(f"contains({cell}, '{mark}')" for mark in foreign)
    return (
        f"coalesce(CASE WHEN NOT ({guard}) THEN try_cast({plain} AS DOUBLE) END, "
        f"CASE WHEN {cell} IS NULL THEN 'nan'::DOUBLE END, "
        f"{_spelled_sql(cell, decimal, currency)}, "
        f"CASE WHEN lower(trim({cell})) IN ('true', 'false') "
        f"THEN (lower(trim({cell})) = 'true')::DOUBLE "
        f"WHEN lower(coalesce({text_sql(cell)}, '')) IN ({_MISSING}) THEN 'nan'::DOUBLE "
        "ELSE 'inf'::DOUBLE END)"
    )


def _spelled_sql(cell: str, decimal: str, currency: str) -> str:
    """Thousands separators, a currency sign, a percent sign, and accountants' negatives."""
    group = "," if decimal == "." else "."
    text = f"translate({text_sql(cell)}, '{_LOOKALIKES[0]}''', '{_LOOKALIKES[1]} ')"
    if currency:
        text = (
            rf"regexp_replace({text}, '^([-+(]?) *[{currency}] *| *[{currency}] *([-)]?)$', '\1\2')"
        )
    text = rf"regexp_replace({text}, '^(?:\((.*)\)|(.*\d)-)$', '-\1\2')"
    grouped = rf"[1-9]\d{{0,2}}(?:(?:[{group}]\d{{3}})+|(?: \d{{3}})+)"
    if decimal == ".":
        grouped += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # lakhs and crores
    whole = rf"^[-+]?(?:{grouped}|\d+)(?:[{decimal}]\d*)?(?:[eE][-+]?\d+| ?%)?$"
    text = f"translate(regexp_extract({text}, '{whole}'), '{decimal}{group} ', '.')"
    return f"try_cast(replace({text}, '%', 'e-2') AS DOUBLE)"


@dataclass
class Profile:
    """What the first cells of a column look like."""

    texts: Counter[str] = field(default_factory=Counter)
    numbers: Counter[str] = field(default_factory=Counter)
    votes: Counter[str] = field(default_factory=Counter)  # cells that need one decimal mark
    ambiguous: list[tuple[int, str]] = field(default_factory=list)  # such as 1,234, by line
    currency: str = ""

    @property
    def mark(self) -> str | None:
        return max(".,", key=self.votes.__getitem__) if self.votes else None


def profiles_of(
    space: Workspace, table: SourceTable, positions: Iterable[int]
) -> dict[int, Profile]:
    """Profiles from the first rows, or from later ones for a column that starts out empty."""
    profiles = {position: Profile() for position in positions}
    wanted = [position for position in profiles if table.types[position] in _TEXTUAL]
    limit = max(_SAMPLE_CELLS // max(len(wanted), 1), 200)
    cells = {position: f"c{position}" for position in wanted}
    while cells:
        filled = " OR ".join(f"lower(trim({cell})) NOT IN ({_MISSING})" for cell in cells.values())
        head = f"FROM ({table.query}) WHERE flaw IS NULL AND ({filled}) LIMIT {limit}"
        _count(space, table, head, cells, profiles)
        empty = {
            p: cell for p, cell in cells.items() if not (profiles[p].texts or profiles[p].numbers)
        }
        cells = empty if len(empty) < len(cells) else {}
    return profiles


def _count(
    space: Workspace,
    table: SourceTable,
    head: str,
    cells: dict[int, str],
    profiles: dict[int, Profile],
) -> None:
    point, comma = (number_sql("bare", mark) for mark in ".,")
    query = f"""
        WITH long AS (
            SELECT line, unnest({list(cells)}) AS position,
                   unnest([{", ".join(cells.values())}]) AS cell
            FROM ({head})
        ), counted AS (
            SELECT position, cell, count(*) AS repeats, min(line) AS first FROM long
            WHERE cell IS NOT NULL GROUP BY position, cell
        ), parsed AS (
            SELECT *, {point} AS point, {comma} AS comma
            FROM (SELECT *, regexp_replace(cell, '[{_CURRENCIES}]', '') AS bare FROM counted)
        )
        SELECT position, {text_sql("cell")}, repeats, first, isnan(point) AND cell = bare,
               isfinite(point), isfinite(comma), point != comma, cell != bare
        FROM parsed ORDER BY first
    """
    rows = space.database.execute(query, table.parameters).fetchall()
    for position, text, repeats, line, missing, by_point, by_comma, differ, priced in rows:
        profile = profiles[position]
        if missing:
            continue
        (profile.numbers if by_point or by_comma else profile.texts)[text] += repeats
        if by_point != by_comma:
            profile.votes["." if by_point else ","] += repeats
        elif by_point and differ:
            profile.ambiguous.append((line, text))
        if priced and (by_point or by_comma) and not profile.currency:
            profile.currency = next(sign for sign in text if sign in _CURRENCIES)


def decimal_mark(
    table: SourceTable, position: int, profiles: dict[int, Profile], warnings: list[str]
) -> str:
    """The column's own mark, or else the one that the table's other numbers agree on."""
    profile = profiles[position]
    if not profile.ambiguous:
        return profile.mark or next(filter(None, (other.mark for other in profiles.values())), ".")
    # One mistyped 12,34 must not turn a column of 1,234s into small numbers.
    if profile.mark is not None and profile.votes[profile.mark] > len(profile.ambiguous):
        return profile.mark
    line, text = profile.ambiguous[0]
    place = table.place(line, table.names[position])
    marks = {other.mark for other in profiles.values() if other.mark is not None}
    if not marks and "," not in text:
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
    numbers, texts = Counter[str](), Counter[str]()
    for profile in profiles:
        numbers.update(profile.numbers)
        texts.update(profile.texts)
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
    elif _mostly(_DATE.match, texts):
        warnings.append(dates_warning(name))
    elif _mostly(_MEASURE.fullmatch, texts):
        warnings.append(
            f"Column {name!r} has values such as {shown(next(iter(texts)))}, which are read as "
            "categories. If they are amounts, remove what is not part of the number."
        )
    return False


def dates_warning(name: str) -> str:
    return (
        f"Column {name!r} holds dates, which are read as categories. Order the rows by it with "
        "--time, or leave it out with --ignore."
    )


def _mostly(matches: Callable[[str], object], texts: Counter[str]) -> bool:
    return 2 * sum(bool(matches(text)) for text in texts) > len(texts)

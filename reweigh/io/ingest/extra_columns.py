"""A table's id, time, unit, metrics and kept columns, in types that lose nothing."""

import numpy as np

from reweigh._support.labels import shown
from reweigh.data.extras import CLUE, DTYPES, EXACT_BELOW, INTEGER_TEXT, LOST_DIGITS, Extras, Roles
from reweigh.data.kinds import NUMBER, Kinds
from reweigh.io.duck import fetched_column
from reweigh.io.ingest.typed_table import Field, TypedTable

# How a spreadsheet, or any float, spells a long number. The first test spares most ids the others.
_ROUNDED = (
    "CASE WHEN contains({0}, '+') OR contains({0}, '.') THEN "
    r"regexp_full_match({0}, '-?\d([.,]\d+)?[eE]\+\d+') OR (regexp_full_match({0}, '-?\d+\.0')"
    f" AND abs(try_cast({{0}} AS DOUBLE)) >= {EXACT_BELOW}) WHEN {{0}} NOTNULL THEN false END"
)
# Other words for "missing", such as "none", may be one of a kept column's labels.
_NO_VALUE = r"'na', 'n/a', '#n/a', '<na>', 'nan', 'null', '\n'"


def key_field(name: str, role: str, owner: str) -> Field:
    demand = f"every {owner} needs its {role}, to the last digit"
    advice = LOST_DIGITS.capitalize()
    return Field(name, False, f"NOT {_ROUNDED}", demand, advice, _ROUNDED, verbatim=True)


def key_sql(text: str) -> str:
    """A whole number that went through a float is still that id."""
    whole = rf"regexp_replace({text}, '^({INTEGER_TEXT})\.0+$', '\1')"
    return f"(CASE WHEN contains({text}, '.') THEN {whole} ELSE {text} END)"


def extra_fields(roles: Roles, kinds: Kinds) -> list[Field]:
    named = (("id", roles.id), ("unit", roles.unit))
    keys = [key_field(name, role, "round") for role, name in named if name is not None]
    demand = "a metric must be a number or empty"
    metrics = [Field(name, True, "NOT isinf({})", demand, yes_no=True) for name in roles.metrics]
    others = [
        Field(name, True)
        if name.startswith(CLUE)
        else Field(
            name, None if kinds.get(name, NUMBER) == NUMBER else False, "true", with_text=True
        )
        for name in (*filter(None, [roles.time]), *roles.keep)
    ]
    return keys + metrics + others


def repeated_id_error(name: str, id: object, first: str, second: str) -> ValueError:
    return ValueError(
        f"{second}, column {name!r}: the id {shown(id)} appears twice, first at {first}, so one "
        "round would be counted twice. Remove the copy. If the column says who a round is about, "
        "name it in --unit"
    )


class ExtraColumns:
    """Settles each column's type over the whole table, and then reads it from each chunk."""

    def __init__(self, cells: TypedTable, roles: Roles, moment: str | None) -> None:
        """`moment` is SQL for the time in seconds, if it is a date that is beyond doubt."""
        self._cells = cells
        self._columns: dict[str, tuple[str, str]] = {}  # by name: the type, and SQL for the value
        for name in roles.names:
            if name in roles.metrics or name.startswith(CLUE):
                self._columns[name] = "number", cells.slot(name)
            elif name == roles.time and moment is not None:
                self._columns[name] = "time", f"make_timestamp(round(1e6 * ({moment}))::BIGINT)"
            else:
                self._columns[name] = self._narrowest(name, is_key=name in (roles.id, roles.unit))
        if roles.id is not None and (repeat := cells.first_repeat(self._columns[roles.id][1])):
            raise repeated_id_error(roles.id, *repeat)

    @property
    def selected(self) -> dict[str, str]:
        return {f"extra{index}": value for index, (_, value) in enumerate(self._columns.values())}

    def of(self, chunk: dict[str, np.ndarray]) -> Extras:
        return {
            name: fetched_column(chunk[f"extra{index}"], DTYPES[kind])
            for index, (name, (kind, _)) in enumerate(self._columns.items())
        }

    def _narrowest(self, name: str, is_key: bool) -> tuple[str, str]:
        cells, number = self._cells, self._cells.slot(name)
        text = number if is_key else cells.text_slot(name)
        moment, may_be_dates = cells.iso_slot(name), not (is_key or cells.is_numeric(name))
        if may_be_dates and cells.always(f"{text} IS NULL OR {moment} IS NOT NULL"):
            return "time", f"make_timestamp({moment})"
        if cells.types(name) & {"string", "category"} and not cells.is_numeric(name):
            return "text", text
        whole = key_sql(text)
        fits = f"try_cast({whole} AS BIGINT) IS NOT NULL"
        if cells.always(f"{fits} AND regexp_full_match({whole}, '{INTEGER_TEXT}')"):
            return "integer", f"{whole}::BIGINT"
        long = rf"regexp_full_match({text}, '-?\d+') AND abs({number}) >= {EXACT_BELOW}"
        word = f"isnan({number}) AND lower({text}) NOT IN ({_NO_VALUE})"
        lossy = f"isinf({number}) OR {long} OR {word}"
        if cells.is_numeric(name) and cells.always(f"({lossy}) IS NOT TRUE"):
            return "number", number
        return "text", whole if is_key else text

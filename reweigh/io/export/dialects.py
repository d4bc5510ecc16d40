"""Reading a raw column in SQL just as the featurizer does, in any of several dialects."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import sqlglot
from sqlglot import exp

from reweigh._support.labels import NUMBER_WORDS, PADDING, matched, tidy_text
from reweigh.models.features import CategoryFeature, NumberFeature, level_key, level_lookups
from reweigh.models.featurizer import Featurizer
from reweigh.models.token_features import CodeFeature

_MOST_DIGITS = 15
_LAST_CASED = 0x1F000


class Pattern(NamedTuple):
    """The same texts as a regular expression, and as SQLite's globs."""

    regex: str
    globs: Sequence[str]


def exactly(*texts: str) -> Pattern:
    return _pattern(texts)


def spellings(level: str, levels: Sequence[str]) -> Pattern:
    """Without their padding."""
    text, tidied = tidy_text(level), [*map(tidy_text, levels)]
    key = level_key(text)
    alone = level_lookups(tuple(levels))[1].get(key) == levels.index(level)
    if not alone:  # another level differs from it only in case or in zeros
        near = matched([text, f"{text}.0", text.removesuffix(".0")], tidied, any_case=False)
        return exactly(*_forms(*(each for each in near if tidied[near[each]] == text)))
    if isinstance(key, float):
        return _number(int(key))
    return _pattern([*map(_in_any_case, _forms(text, key, key.replace("i\u0307", "İ")))])


def _forms(*texts: str) -> list[str]:
    """With their accents joined to the letters, and apart."""
    return [unicodedata.normalize(form, text) for text in texts for form in ("NFC", "NFD")]


def _number(number: int) -> Pattern:
    digits = str(abs(number))
    zeros = _MOST_DIGITS - len(digits)
    signs = {-1: ["-"], 0: ["", "-"], 1: [""]}[(number > 0) - (number < 0)]
    return Pattern(
        "|".join(f"{sign}0{{0,{zeros}}}{digits}([.]0)?" for sign in signs),
        [
            f"{sign}{'0' * count}{digits}{end}"
            for sign in signs
            for count in range(zeros + 1)
            for end in ("", ".0")
        ],
    )


def _in_any_case(text: str) -> list[str]:
    """The characters that may stand at each place. For a sigma, that depends on the place."""
    return [
        " \xa0"
        if character in " \xa0"
        else "".join(
            other
            for other in _by_case().get(character.casefold(), character)
            if (text[:place] + other + text[place + 1 :]).lower() == text.lower()
        )
        for place, character in enumerate(text)
    ]


@cache
def _by_case() -> dict[str, str]:
    alike: dict[str, str] = {}
    for character in map(chr, range(_LAST_CASED)):
        alike[character.casefold()] = alike.get(character.casefold(), "") + character
    return alike


def _pattern(texts: Sequence[Sequence[str]]) -> Pattern:
    """Each text lists the characters that may stand at each of its places."""
    distinct = dict.fromkeys(map(tuple, texts))

    def written(special: str, escaped: str) -> list[str]:
        return [
            "".join(f"[{one}]" if one[1:] else re.sub(special, escaped, one) for one in text)
            for text in distinct
        ]

    regex = "|".join(written(r"[][\\^$.|?*+(){}]", r"\\\g<0>"))
    return Pattern(regex, written(r"[*?[]", r"[\g<0>]"))


_NO_NUMBER = "'reweigh: this is no number: '"


@dataclass(frozen=True)
class SqlDialect:
    """Its templates are in the dialect itself, about the column `:x`."""

    name: str
    text: str = "CAST(:x AS TEXT)"
    number: str = "CAST(:x AS DOUBLE)"  # it must fail on text that is no number
    is_decimal: str = ""  # whether the column is of a type that writes 3 as 3.00, if one does
    code_point: str = r"\x{{{:x}}}"  # in a regular expression
    has_booleans: bool = True
    # The label of the highest score. Some databases copy the subject of a CASE into each branch.
    best: str = "CASE {highest}\n{cases}END"

    def column(self, name: str) -> exp.Expr:
        return exp.column(name, quoted=True)

    def read(self, template: str, column: exp.Expr) -> exp.Expr:
        return exp.replace_placeholders(sqlglot.parse_one(template, read=self.name), x=column)

    def is_among(self, text: exp.Expr, words: Sequence[str]) -> exp.Expr:
        if self.name == "duckdb":  # which makes a join of each long IN
            return self.matches(text.copy(), exactly(*words), padded=False)
        return text.isin(*words)

    def matches(self, text: exp.Expr, pattern: Pattern, padded: bool) -> exp.Expr:
        codes = "".join(self.code_point.format(ord(each)) for each in PADDING if each not in " \0")
        padding = f"[ {codes}]*" * padded
        regex = f"{padding}({pattern.regex}){padding}" if pattern.regex else padding
        # MySQL would otherwise ignore case.
        flag = exp.Literal.string("c") if self.name == "mysql" else None
        return exp.RegexpLike(this=text, expression=exp.Literal.string(f"^{regex}$"), flag=flag)


class _Sqlite(SqlDialect):
    def column(self, name: str) -> exp.Expr:
        # It takes a name in double quotes for a string, if no column has it. Backticks fail.
        return exp.var(super().column(name).sql("mysql"))

    def matches(self, text: exp.Expr, pattern: Pattern, padded: bool) -> exp.Expr:
        if padded:
            padding = exp.func("CHAR", *(str(ord(each)) for each in PADDING if each != "\0"))
            text = exp.Trim(this=text, expression=padding)
        globs = [*map(exp.Literal.string, pattern.globs)]
        if not any("[" in glob for glob in pattern.globs):
            return exp.Collate(this=text, expression=exp.var("BINARY")).isin(*globs)
        return exp.or_(*(exp.Glob(this=text.copy(), expression=glob) for glob in globs))


# SQLite and MySQL cast any text to a number, and cannot raise. But a bad JSON path stops them.
DIALECTS = {
    dialect.name: dialect
    for dialect in (
        # This is the default, and TRY_CAST makes it fail on SQLite and PostgreSQL.
        SqlDialect(
            "duckdb",
            "TRY_CAST(:x AS TEXT)",
            is_decimal="TYPEOF(:x) LIKE 'DECIMAL%'",
            best="[{labels}][LIST_POSITION([\n  {scores}\n], {highest})]",
        ),
        _Sqlite(
            "sqlite",
            number="IIF(TYPEOF(:x) <> 'text' OR CAST(:x AS REAL) = :x, CAST(:x AS REAL), "
            f"JSON_ARRAY_LENGTH('[]', {_NO_NUMBER} || :x))",
            has_booleans=False,
        ),
        SqlDialect(
            "postgres",
            number="CAST(CAST(:x AS TEXT) AS DOUBLE PRECISION)",  # a boolean has no direct cast
            is_decimal="PG_TYPEOF(:x) = PG_TYPEOF(1.0)",
            code_point=r"\u{:04x}",
        ),
        SqlDialect(
            "mysql",
            number="IF(REGEXP_LIKE(CAST(:x AS CHAR), "
            "'^ *[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]+)? *$'), CAST(:x AS DOUBLE), "
            f"JSON_LENGTH('[]', CONCAT({_NO_NUMBER}, :x)))",
            is_decimal="CHARSET(:x) = 'binary'",
            has_booleans=False,
        ),
        SqlDialect("bigquery", number="CAST(CAST(:x AS STRING) AS FLOAT64)"),
        SqlDialect(
            "snowflake",
            number="TO_DOUBLE(TO_VARIANT(:x))",
            is_decimal="TYPEOF(TO_VARIANT(:x)) <> 'VARCHAR'",
            code_point="{:c}",
        ),
        SqlDialect(
            "spark",
            "CAST(:x AS STRING)",
            f"COALESCE(TRY_CAST(:x AS DOUBLE), RAISE_ERROR({_NO_NUMBER} || :x))",
            is_decimal="TYPEOF(:x) LIKE 'decimal%'",
            best="ELEMENT_AT(ARRAY({labels}), "
            "INT(ARRAY_POSITION(ARRAY(\n  {scores}\n), {highest})))",
        ),
    )
}


def above(encoder: Featurizer, place: int, threshold: float, sql: SqlDialect) -> exp.Expr:
    """A condition that is true where an encoded column is above that, and else false or NULL."""
    feature, test = encoder.origins[place]
    last = max(at for at, (own, _) in enumerate(encoder.origins) if own is feature)
    is_flag, column = feature.flag_missing and place == last, sql.column(feature.name)
    if isinstance(feature, NumberFeature):
        return _number_above(column, feature, None if is_flag else threshold, sql)
    if isinstance(feature, CodeFeature) and (is_flag or test in feature.category.levels):
        feature = feature.category
    if not isinstance(feature, CategoryFeature):
        asked = f"whether {feature.sides(test, threshold)[1]}" if test else feature.label(test)
        raise ValueError(
            f"this policy goes by {asked}, which SQL would not read just as `predict` does. Export "
            "it with --format onnx, or work out such a column in your query, and learn from that "
            f"in place of {feature.name!r}"
        )
    if is_flag or test is None:
        blank = _is_spelled(column, exactly(""), feature.levels, sql)
        return exp.or_(column.is_(exp.null()), blank)
    return _is_level(column, test, feature.levels, sql)


def filled_number(feature: NumberFeature, sql: SqlDialect) -> exp.Expr:
    values = {text: feature.fill if math.isnan(x) else x for text, x in NUMBER_WORDS.items()}
    column = sql.column(feature.name)
    number = sql.read(sql.number, column)
    return _by_word(column, {text: double(x) for text, x in values.items()}, sql).else_(number)


def _number_above(
    column: exp.Expr, feature: NumberFeature, threshold: float | None, sql: SqlDialect
) -> exp.Expr:
    """With no threshold, whether it is missing. The column may hold numbers, booleans or text."""
    sides = {}
    for text, value in NUMBER_WORDS.items():
        filled = feature.fill if math.isnan(value) else value
        sides[text] = exp.convert(
            bool(math.isnan(value) if threshold is None else filled > threshold)
        )
    case, number = _by_word(column, sides, sql), sql.read(sql.number, column)
    return case.else_(number.is_(exp.null()) if threshold is None else number > double(threshold))


def _by_word(column: exp.Expr, answers: dict[str, exp.Expr], sql: SqlDialect) -> exp.Case:
    """For the cells of a column of numbers that are words, or NULL."""
    word, case = sql.read(f"COALESCE(LOWER(TRIM({sql.text})), '')", column), exp.case()
    for answer in dict.fromkeys(answers.values()):
        case = case.when(
            sql.is_among(word, [text for text in answers if answers[text] == answer]), answer
        )
    return case


def _is_level(column: exp.Expr, level: str, levels: Sequence[str], sql: SqlDialect) -> exp.Expr:
    text, tidy = sql.read(sql.text, column), tidy_text(level)
    if not tidy or (tidy != level and [*map(tidy_text, levels)].count(tidy) > 1):
        return sql.matches(text, exactly(level), padded=False)  # only its padding tells it apart
    ways = [_is_spelled(column, spellings(level, levels), [x for x in levels if x != level], sql)]
    if sql.is_decimal and re.fullmatch(r"-?[0-9]+", digits := _as_number(level, levels)):
        zeros = sql.matches(text, Pattern(f"{digits}[.]0+", ()), padded=False)
        ways.append(exp.and_(sql.read(sql.is_decimal, column), zeros))
    bit = {"true": "1", "false": "0"}.get(str(level_key(level)))
    if bit and not sql.has_booleans and float(bit) not in map(level_key, levels):
        ways.append(sql.matches(text, exactly(bit), padded=False))
    return exp.or_(*ways)


def _as_number(level: str, levels: Sequence[str]) -> str:
    """The level as a column of numbers has it, which is without leading zeros."""
    key = level_key(level)
    alone = isinstance(key, float) and key in level_lookups(tuple(levels))[1]
    return f"{key:.0f}" if alone else level


def _is_spelled(
    column: exp.Expr, pattern: Pattern, others: Sequence[str], sql: SqlDialect
) -> exp.Expr:
    """A cell that is exactly one of the `others` is that, whatever else it looks like."""
    text = sql.read(sql.text, column)
    rivals = [other for other in others if re.fullmatch(pattern.regex, tidy_text(other))]
    unless = [exp.not_(sql.matches(text, exactly(each), padded=False)) for each in rivals]
    return exp.and_(sql.matches(text, pattern, padded=True), *unless)


def double(number: float) -> exp.Expr:
    """With an exponent, so that it is not read as a decimal and rounded."""
    written = repr(abs(float(number)))
    literal = exp.Literal(this=written if "e" in written else f"{written}e0", is_string=False)
    return -literal if number < 0 else literal

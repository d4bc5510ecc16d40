"""Reading a column in each dialect of SQL. sqlglot writes it; here is what it cannot know."""

from dataclasses import dataclass

import sqlglot
from sqlglot import exp

from reweigh._support.labels import PADDING
from reweigh.learning.tree.spellings import Pattern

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

    def column(self, name: str) -> exp.Expr:
        return exp.column(name, quoted=True)

    def read(self, template: str, column: exp.Expr) -> exp.Expr:
        return exp.replace_placeholders(sqlglot.parse_one(template, read=self.name), x=column)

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
        SqlDialect("duckdb", "TRY_CAST(:x AS TEXT)", is_decimal="TYPEOF(:x) LIKE 'DECIMAL%'"),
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
        ),
    )
}

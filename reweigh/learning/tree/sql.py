"""A learned tree as one SQL expression that makes the same choices."""

import math
import re
import warnings
from collections.abc import Sequence

from sqlglot import exp

from reweigh._support.labels import NUMBER_WORDS, tidy_text
from reweigh.learning.tree.dialects import DIALECTS, SqlDialect
from reweigh.learning.tree.nodes import Leaf, Node, Split
from reweigh.learning.tree.policy import TreePolicy
from reweigh.learning.tree.spellings import Pattern, exactly, spellings
from reweigh.models.featurizer import (
    CategoryFeature,
    Featurizer,
    NumberFeature,
    level_key,
    level_lookups,
)
from reweigh.policy.policy import LearnedPolicy, encoder_of


def case_expression(policy: object, dialect: str) -> str:
    if (sql := DIALECTS.get(dialect.lower())) is None:
        raise ValueError(f"the dialect must be one of {', '.join(DIALECTS)}, not {dialect!r}")
    if not (isinstance(policy, LearnedPolicy) and isinstance(policy.rule, TreePolicy)):
        raise ValueError("only a tree can be written as SQL: learn one with --learner tree")
    if any(leaf.fallbacks for leaf in policy.rule.leaves):
        warnings.warn(
            "The tree was learned where some actions were not allowed. The SQL knows of no masks, "
            "and gives each row's first choice.",
            stacklevel=2,
        )
    numeric = all(not isinstance(label, str) for label in policy.action_labels)
    labels = [exp.convert(x if numeric else str(x)).sql(sql.name) for x in policy.action_labels]
    encoder, root = encoder_of(policy), policy.rule.root

    def case(node: Node, indent: str) -> str:
        if isinstance(node, Leaf):
            return labels[node.ranking[0]]
        inner, above = indent + "  ", _above(node, encoder, sql).sql(sql.name)
        high, low = case(node.high, inner), case(node.low, inner)
        return f"CASE\n{inner}WHEN {above} THEN {high}\n{inner}ELSE {low}\n{indent}END"

    return f"CASE WHEN TRUE THEN {case(root, '')} END" if isinstance(root, Leaf) else case(root, "")


def _above(split: Split, encoder: Featurizer, sql: SqlDialect) -> exp.Expr:
    """A condition that is true for the split's high side, and false or NULL for the other."""
    feature, test = encoder.origins[split.feature]
    last = max(place for place, (own, _) in enumerate(encoder.origins) if own is feature)
    is_flag, column = feature.flag_missing and split.feature == last, sql.column(feature.name)
    if isinstance(feature, NumberFeature):
        return _number_above(column, feature, None if is_flag else split.threshold, sql)
    assert isinstance(feature, CategoryFeature)
    if is_flag or test is None:
        blank = _is_spelled(column, exactly(""), feature.levels, sql)
        return exp.or_(column.is_(exp.null()), blank)
    return _is_level(column, test, feature.levels, sql)


def _number_above(
    column: exp.Expr, feature: NumberFeature, threshold: float | None, sql: SqlDialect
) -> exp.Expr:
    """With no threshold, whether it is missing. The column may hold numbers, booleans or text."""
    word = sql.read(f"COALESCE(LOWER(TRIM({sql.text})), '')", column)
    sides: dict[bool, list[str]] = {}
    for text, value in NUMBER_WORDS.items():
        filled = feature.fill if math.isnan(value) else value
        above = math.isnan(value) if threshold is None else filled > threshold
        sides.setdefault(bool(above), []).append(text)
    case = exp.case()
    for above, texts in sides.items():
        case = case.when(word.isin(*texts), exp.convert(above))
    number = sql.read(sql.number, column)
    return case.else_(number.is_(exp.null()) if threshold is None else number > _double(threshold))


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


def _double(number: float) -> exp.Expr:
    """With an exponent, so that it is not read as a decimal and rounded."""
    written = repr(abs(float(number)))
    literal = exp.Literal(this=written if "e" in written else f"{written}e0", is_string=False)
    return -literal if number < 0 else literal

"""A learned tree as one SQL expression that makes the same choices."""

import warnings
from collections.abc import Sequence

from reweigh._core.encoder import Encoder, Feature, level_key, level_lookups
from reweigh._core.policy import LearnedPolicy, encoder_of
from reweigh._support.labels import Label
from reweigh.evaluation.learners.tree._nodes import Leaf, Node, Split
from reweigh.evaluation.learners.tree._policy import TreePolicy


def case_expression(policy: object) -> str:
    if not (isinstance(policy, LearnedPolicy) and isinstance(policy.rule, TreePolicy)):
        raise ValueError("only a tree can be written as SQL: learn one with --learner tree")
    if any(leaf.fallbacks for leaf in policy.rule.leaves):
        warnings.warn(
            "The tree was learned where some actions were not allowed. The SQL knows of no masks, "
            "and gives each row's first choice.",
            stacklevel=2,
        )
    numeric = all(not isinstance(label, str) for label in policy.action_labels)
    labels = [repr(label) if numeric else _text(label) for label in policy.action_labels]
    root = policy.rule.root
    if isinstance(root, Leaf):
        return f"CASE WHEN TRUE THEN {labels[root.ranking[0]]} END"
    return _case(root, encoder_of(policy), labels, "")


def _case(node: Node, encoder: Encoder, labels: Sequence[str], indent: str) -> str:
    if isinstance(node, Leaf):
        return labels[node.ranking[0]]
    inner = indent + "  "
    high, low = (_case(child, encoder, labels, inner) for child in (node.high, node.low))
    return f"CASE\n{inner}WHEN {_above(node, encoder)} THEN {high}\n{inner}ELSE {low}\n{indent}END"


def _above(split: Split, encoder: Encoder) -> str:
    """A condition that is true for the split's high side, and false or NULL for the other."""
    feature, test = encoder.origins[split.feature]
    is_flag = feature.flag_missing and split.feature + 1 == _end_of(feature, encoder)
    column = '"' + feature.name.replace('"', '""') + '"'
    if feature.levels is None:
        number = f"NULLIF(CAST({column} AS DOUBLE), CAST('NaN' AS DOUBLE))"
        if is_flag:
            return f"{number} IS NULL"
        return f"COALESCE({number}, {_double(feature.fill)}) > {_double(split.threshold)}"
    text = f"CAST({column} AS VARCHAR)"
    if is_flag or test is None:
        return f"{column} IS NULL"
    if (key := level_key(test)) not in level_lookups(tuple(feature.levels))[1]:
        return f"{text} = {_text(test)}"
    if isinstance(key, float):
        return f"TRY_CAST({text} AS DOUBLE) = {key:.0f}"
    return f"LOWER(TRIM({text})) = {_text(key)}"


def _end_of(feature: Feature, encoder: Encoder) -> int:
    return 1 + max(place for place, (own, _) in enumerate(encoder.origins) if own is feature)


def _double(number: float) -> str:
    """With an exponent, so that it is not read as a decimal and rounded."""
    written = repr(float(number))
    return written if "e" in written else f"{written}e0"


def _text(value: Label) -> str:
    return "'" + str(value).replace("'", "''") + "'"

"""A tree or a linear policy as one SQL expression that makes the same choices."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial, singledispatch

import numpy as np
from sqlglot import exp

from reweigh.data.columns import Columns
from reweigh.io.export.dialects import DIALECTS, SqlDialect, above, double, filled_number
from reweigh.models.basis import Basis
from reweigh.models.features import NumberFeature
from reweigh.models.featurizer import Featurizer
from reweigh.models.fitted import MAX_LOGIT, LayeredModel, Model, SparseModel
from reweigh.policy.ensemble import Ensemble
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.scorers import LinearPolicy
from reweigh.policy.tree import Leaf, Node, TreePolicy

_MOST_OPERANDS = 50  # of one sum or function, since databases limit those and their depth
_MOST_RIVALS = 5  # in a softmax, which needs a line for each pair of actions
_ADVICE = "Export it with --format onnx, or learn a policy with --learner tree or --learner softmax"


def case_expression(policy: LearnedPolicy, dialect: str) -> str:
    if (sql := DIALECTS.get(dialect.lower())) is None:
        raise ValueError(f"the dialect must be one of {', '.join(DIALECTS)}, not {dialect!r}")
    for is_unfit, reason in (
        (
            not policy.by_label,
            "chooses among candidates by their features, which one row does not hold. For a "
            "policy that names its actions, learn it without --candidates",
        ),
        (policy.amounts, "draws an amount from a band, which the SQL would not"),
        (policy.support, "is kept to where its log has support, which the SQL would not be"),
        (policy.budget, "keeps to a budget by a hash or a draw, which SQL cannot repeat"),
        (policy.page, "fills the slots of a page together, which one row cannot"),
        (policy.is_stochastic, "is stochastic, and SQL has no draw that a seed can repeat"),
        (
            policy.reward_scale and policy.weighed_costs.names,
            "weighs costs that are in columns, and SQL would not refuse a blank one",
        ),
    ):
        if is_unfit:
            raise ValueError(f"this policy {reason}. It can be exported with --format onnx")
    expression = _expression(policy.rule, _SqlWriter(policy, sql))
    leaves = policy.rule.leaves if isinstance(policy.rule, TreePolicy) else ()
    if policy.offers_vary or any(leaf.fallbacks for leaf in leaves):
        warnings.warn(
            "The policy was learned where some actions were not allowed. The SQL knows of no "
            "masks, and gives each row's first choice. A model from --format onnx takes a mask.",
            stacklevel=2,
        )
    return expression


class _SqlWriter:
    """It works on text, since a long sum repeats each column's expression for every action."""

    def __init__(self, policy: LearnedPolicy, sql: SqlDialect) -> None:
        self._sql, self._encoder, labels = sql, policy.featurizer.contexts, policy.featurizer.known
        self._columns: dict[int, str] = {}
        numeric = all(not isinstance(label, str) for label in labels)
        self.labels = [exp.convert(x if numeric else str(x)).sql(sql.name) for x in labels]

    def above(self, column: int, threshold: float) -> str:
        return above(self._encoder, column, threshold, self._sql).sql(self._sql.name)

    def number(self, value: float) -> str:
        return double(value).sql(self._sql.name)

    def extreme(self, name: str, operands: Sequence[str]) -> str:
        """GREATEST or LEAST."""
        if len(operands) > _MOST_OPERANDS:
            operands = [self.extreme(name, part) for part in _halves(operands)]
        name = {"GREATEST": "MAX", "LEAST": "MIN"}[name] if self._sql.name == "sqlite" else name
        return f"{name}({', '.join(operands)})" if operands[1:] else operands[0]

    def clipped(self, text: str, low: float, high: float) -> str:
        raised = self.extreme("GREATEST", [text, self.number(low)])
        return self.extreme("LEAST", [raised, self.number(high)])

    def column(self, place: int) -> str:
        """The value of an encoded column."""
        if place not in self._columns:
            feature, test = self._encoder.origins[place]
            if not feature.is_read:  # a time that is held
                own = Featurizer([feature]).transform(Columns(np.empty((1, 0)), ()))[0]
                self._columns[place] = self.number(own[feature.tests.index(test)])
            elif isinstance(feature, NumberFeature) and test is None:
                self._columns[place] = filled_number(feature, self._sql).sql(self._sql.name)
            else:
                self._columns[place] = f"CASE WHEN {self.above(place, 0)} THEN 1 ELSE 0 END"
        return self._columns[place]

    def ramp(self, basis: Basis, index: int, shift: float = 0.0) -> str:
        start, stop, height = basis.start[index], basis.stop[index], basis.height[index]
        if not height:
            return self.number(shift)
        held = self.clipped(self.column(basis.column[index]), start, stop)
        slope, least = self.number(height / (stop - start)), self.number(shift - height / 2)
        return f"(({held} - {self.number(start)}) * {slope} + {least})"

    def lines(
        self, term: Callable[[int], str], weights: np.ndarray, intercepts: np.ndarray
    ) -> list[str]:
        """For each action, a weighted sum of the terms. One that has no weight is not written."""
        terms = {row: term(row) for row in np.flatnonzero(weights.any(axis=1)).tolist()}
        return [
            _total(
                [
                    self.number(intercept),
                    *(
                        f"{self.number(own[row])} * {text}"
                        for row, text in terms.items()
                        if own[row]
                    ),
                ]
            )
            for own, intercept in zip(weights.T, intercepts, strict=True)
        ]

    def best(self, scores: Sequence[str]) -> str:
        """Ties go to the first."""
        cases = (f"  WHEN {s} THEN {label}\n" for s, label in zip(scores, self.labels, strict=True))
        return self._sql.best.format(
            highest=self.extreme("GREATEST", scores),
            cases="".join(cases),
            scores=",\n  ".join(scores),
            labels=", ".join(self.labels),
        )


@singledispatch
def _expression(rule: object, writer: _SqlWriter) -> str:
    raise ValueError(
        f"only a tree or a linear policy can be written as SQL, and this is a "
        f"{type(rule).__name__}. {_ADVICE}"
    )


@_expression.register
def _tree(rule: TreePolicy, writer: _SqlWriter) -> str:
    def case(node: Node, indent: str) -> str:
        if isinstance(node, Leaf):
            return writer.labels[node.ranking[0]]
        inner, is_high = indent + "  ", writer.above(node.feature, node.threshold)
        high, low = case(node.high, inner), case(node.low, inner)
        return f"CASE\n{inner}WHEN {is_high} THEN {high}\n{inner}ELSE {low}\n{indent}END"

    text = case(rule.root, "")
    return f"CASE WHEN TRUE THEN {text} END" if isinstance(rule.root, Leaf) else text


@_expression.register
def _linear(rule: LinearPolicy, writer: _SqlWriter) -> str:
    return writer.best(writer.lines(writer.column, rule.weights, rule.intercepts))


@_expression.register
def _ensemble(rule: Ensemble, writer: _SqlWriter) -> str:
    if rule.tokens or rule.corrections:
        part = "weighs the tokens of a column" if rule.tokens else "remembers repeated contexts"
        raise ValueError(f"this policy {part}, and so is not linear, as SQL needs. {_ADVICE}")
    offsets, members = rule.offsets[:-1], rule.blend.members
    # By itself a link keeps the actions' order, unless costs come after it.
    is_alone = len(members) == len(members[0].models) == 1 and not offsets.any()
    scores = [[writer.number(offset)] for offset in offsets]
    for member in members:
        share = writer.number(member.weight / len(member.models))
        for model in member.models:
            if (means := _means(model, is_alone, writer)) is None:
                raise ValueError(
                    f"this policy's model {member.name!r} is not linear, as SQL needs. {_ADVICE}"
                )
            for own, mean in zip(scores, means, strict=True):
                own.append(f"{share} * {mean}")
    return writer.best([*map(_total, scores)])


def _means(model: Model, is_alone: bool, writer: _SqlWriter) -> list[str] | None:
    """Of a line in ramps of the columns, or in products of two, with its link."""
    if isinstance(model, SparseModel):
        term, weights = partial(_product, model, writer), model.weights.astype(float)
        intercepts = np.zeros(weights.shape[1])
    elif isinstance(model, LayeredModel) and not model.weights[1:] and model.basis.centres is None:
        term, weights = partial(writer.ramp, model.basis), model.weights[0].astype(float)
        intercepts = model.biases[0].astype(float)
    else:
        return None
    link, actions = model.link, np.arange(len(intercepts))
    if link.kind == "direct" or (link.kind == "competing" and is_alone):
        return writer.lines(term, weights, intercepts)
    if link.kind == "competing" and len(actions) > _MOST_RIVALS:
        return None
    if link.kind == "bounded":
        steepness, intercept = link.sigmoid_scale
        weights, intercepts = weights / steepness, intercepts / steepness + intercept

    def odds(weights: np.ndarray, intercepts: np.ndarray) -> list[str]:
        lines = writer.lines(term, weights, intercepts)
        return [f"EXP({writer.clipped(line, -MAX_LOGIT, MAX_LOGIT)})" for line in lines]

    def against(own: int) -> str:
        rivals = actions != own
        gaps = weights[:, rivals] - weights[:, [own]], intercepts[rivals] - intercepts[own]
        return f"/ {_total(['1', *odds(*gaps)])}"

    if link.kind == "competing":
        shares = [*map(against, actions.tolist())]
    elif link.kind == "log":
        shares = [f"* {each}" for each in odds(weights, intercepts)]
    else:
        shares = [f"/ (1 + {each})" for each in odds(-weights, -intercepts)]
    return [f"({writer.number(link.low)} + {writer.number(link.span)} {each})" for each in shares]


def _product(model: SparseModel, writer: _SqlWriter, term: int) -> str:
    return " * ".join(writer.ramp(model.ramps, at, model.shift[at]) for at in model.pairs[:, term])


def _total(terms: Sequence[str]) -> str:
    parts = map(_total, _halves(terms)) if len(terms) > _MOST_OPERANDS else terms
    return f"({' + '.join(parts)})"


def _halves(items: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    return items[: len(items) // 2], items[len(items) // 2 :]

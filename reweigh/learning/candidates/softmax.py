"""ISWERM over a softmax of the candidates' features and their products with the context."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from reweigh._support.strict_json import Document
from reweigh._support.validation import require_cells
from reweigh.learning.candidates.encoding import shared
from reweigh.learning.inputs import advantages, checked_scores
from reweigh.learning.softmax import SoftmaxLearner, climb, spreads_of
from reweigh.models.pairs import Pairs
from reweigh.policy.candidate_policy import CandidateRule
from reweigh.policy.ranking import Judged

_TERMS_SHOWN = 12


@dataclass(eq=False)
class BilinearRule(CandidateRule):
    """Likes a candidate by [x, 1] · weights · c, with both standardised.

    x is the context and the features in `context_like`. c is the candidate's features, and then a
    0 or a 1 for each of the `named` commonest actions.
    """

    named: int
    context_like: np.ndarray
    centres: list[np.ndarray]  # of x and of c
    scales: list[np.ndarray]
    weights: np.ndarray
    stochastic: bool = False

    @classmethod
    def fit(cls, learner: SoftmaxLearner, pairs: Pairs, scores: np.ndarray, named: int) -> Self:
        sides = _sides(pairs, named, context_like := np.flatnonzero(shared(pairs)))
        spreads = [spreads_of(side) for side in sides]
        scales = [np.divide(1, each, out=np.zeros_like(each), where=each > 0) for each in spreads]
        scales[1][context_like] = 0
        centres = [side.mean(axis=0) for side in sides]
        rule = cls(named, context_like, centres, scales, np.empty(0), bool(learner.stochastic))
        logits = _BilinearLogits(rule._standardised(pairs))
        scores, allowed = checked_scores(scores, len(pairs), pairs.mask)
        weights = climb(logits, advantages(scores, allowed), allowed, learner.penalty, None)
        return replace(rule, weights=weights.reshape(logits.shape))

    def judge(self, pairs: Pairs) -> Judged:
        standard = self._standardised(pairs)
        return standard.products(standard.contexts @ self.weights), None

    def describe(self, contexts: Sequence[str], features: Sequence[str]) -> str:
        left = [f"{name} * " for name in (*contexts, *(features[j] for j in self.context_like))]
        right = [*features, *(f"(recurring action {rank + 1})" for rank in range(self.named))]
        order = np.argsort(-np.abs(self.weights), axis=None, kind="stable")[:_TERMS_SHOWN]
        lines = [
            f"  {self.weights[i, j]:+.3g} * {[*left, ''][i]}{right[j]}"
            for i, j in zip(*np.unravel_index(order, self.weights.shape), strict=True)
            if self.weights[i, j]
        ]
        verb = (
            "Draw from the softmax of" if self.stochastic else "Play the candidate with the highest"
        )
        return "\n".join([f"{verb} sum of standardised terms, of which the largest are", *lines])

    def _standardised(self, pairs: Pairs) -> Pairs:
        sides = _sides(pairs, self.named, self.context_like)
        contexts, features = (
            (side - centre) * scale
            for side, centre, scale in zip(sides, self.centres, self.scales, strict=True)
        )
        return replace(
            pairs, contexts=np.column_stack([contexts, np.ones(len(pairs))]), features=features
        )

    def _state(self) -> Document:
        return dict(vars(self))

    @classmethod
    def _from_state(cls, state: Document) -> Self:
        rule = cls(**state)
        if rule.weights.shape != (len(rule.scales[0]) + 1, len(rule.scales[1])):
            raise ValueError("the softmax's weights have the wrong shape")
        return rule


def _sides(pairs: Pairs, named: int, context_like: np.ndarray) -> list[np.ndarray]:
    firsts = pairs.at(pairs.mask.argmax(axis=1))
    return [
        np.hstack([pairs.contexts, pairs.features[:, context_like][firsts]]),
        np.hstack([pairs.features, pairs.identities[:, None] == np.arange(named)]),
    ]


class _BilinearLogits:
    def __init__(self, pairs: Pairs) -> None:
        self._pairs = pairs
        self.shape = pairs.contexts.shape[1], pairs.features.shape[1]
        require_cells(*self.shape, "the softmax's weights", "Use fewer features.")

    def of(self, weights: np.ndarray) -> np.ndarray:
        pairs, matrix = self._pairs, weights.reshape(self.shape)
        if self.shape[0] < self.shape[1]:  # the narrower side is the one that is gathered
            return replace(pairs, features=pairs.features @ matrix.T).products(pairs.contexts).T
        return pairs.products(pairs.contexts @ matrix).T

    def gradient(self, slopes: np.ndarray) -> np.ndarray:
        return (self._pairs.contexts.T @ self._pairs.sums(slopes.T)).ravel()

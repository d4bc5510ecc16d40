"""One outcome as a level that the context sets, plus what each action adds to it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from reweigh.learning.auto.families.sparse.dictionary import Dictionary, Terms
from reweigh.learning.auto.families.sparse.posterior import (
    NormalEquations,
    posterior_means,
)
from reweigh.learning.auto.links import Link

_NEW_LEVEL_TERMS, _NEW_EFFECT_TERMS = 120, 320  # from one screening
_LEVEL_SWEEPS, _EFFECT_SWEEPS = 60, 300
_WARM_TURNS = "effects", "level"
_COLD_TURNS = "level", "level", "effects", "level", *_WARM_TURNS
_NEGLIGIBLE = 0.01  # of a coefficient's standard error


@dataclass(frozen=True)
class Observations:
    """Cells with weight, and one outcome of them."""

    context: np.ndarray
    action: np.ndarray
    outcome: np.ndarray
    weight: np.ndarray
    surprise: np.ndarray  # (actions, cells): 1 for the action played, less each action's chance
    cluster: np.ndarray  # cells that share a number are adjacent, and may share their noise


@dataclass(frozen=True)
class TermSum:
    """For each output, the sum of its terms, each less its `centre` and times its `size`."""

    terms: Terms
    centre: np.ndarray
    size: np.ndarray
    outputs: int

    @classmethod
    def zero(cls, outputs: int) -> Self:
        none = np.zeros(outputs, dtype=np.int64)
        return cls(
            Terms(none, none, np.arange(outputs)), np.zeros(outputs), np.zeros(outputs), outputs
        )

    def at(self, dictionary: Dictionary, contexts: np.ndarray) -> np.ndarray:
        """A row for each output."""
        sizes = np.zeros((self.outputs, len(self.size)), np.float32)
        sizes[self.terms.output, np.arange(len(self.size))] = self.size
        blocks = dictionary.blocks(self.terms, contexts, self.centre)
        return np.hstack([sizes @ values for _, values in blocks])


class SparseRegression:
    """Fits the level and the effects in turn, each by a Newton step on the other's residuals.

    Effects are regressed on the `surprise` of each action, which the logger's randomness makes
    independent of the context and the time. So an error in the level, or a trend, adds noise to
    them but no bias (Robinson's transformation, or the R-learner).
    """

    def __init__(
        self, dictionary: Dictionary, seen: Observations, link: Link, rng: np.random.Generator
    ) -> None:
        self._dictionary, self._seen, self._link, self._rng = dictionary, seen, link, rng

    def fit(self, start: tuple[TermSum, TermSum] | None) -> tuple[TermSum, TermSum]:
        seen = self._seen
        level, effects = start or (TermSum.zero(1), TermSum.zero(len(seen.surprise)))
        if start is None:
            mean = np.average(seen.outcome, weights=seen.weight)
            level = replace(level, size=np.array([_output_for(self._link, mean)]))
        shared, own = (part.at(self._dictionary, seen.context) for part in (level, effects))
        everywhere, played = np.ones_like(shared), (seen.action, np.arange(len(seen.action)))
        for turn in _WARM_TURNS if start else _COLD_TURNS:
            outputs = shared[0] + own[played]
            if turn == "level":
                level = self._step(
                    level, shared, everywhere, outputs, _NEW_LEVEL_TERMS, _LEVEL_SWEEPS
                )
                shared = level.at(self._dictionary, seen.context)
            else:
                effects = self._step(
                    effects, own, seen.surprise, outputs, _NEW_EFFECT_TERMS, _EFFECT_SWEEPS
                )
                own = effects.at(self._dictionary, seen.context)
        return level, effects

    def _step(
        self,
        old: TermSum,
        values: np.ndarray,
        exposure: np.ndarray,
        outputs: np.ndarray,
        count: int,
        sweeps: int,
    ) -> TermSum:
        """Replace `old`, whose `values` reach the cells' `outputs` through `exposure`."""
        dictionary, seen = self._dictionary, self._seen
        means = self._link.means(outputs.astype(float))
        residual, curvature = _slopes(self._link, means, seen.outcome)
        residual, curvature = seen.weight * residual, seen.weight * curvature
        noise = 1.0 if self._link.kind == "logit" else max(np.mean(residual**2 / curvature), 1e-6)
        unit = np.sqrt(noise) if self._link.kind == "direct" else 1.0
        pulls = exposure * np.float32(residual)
        variances = exposure**2 @ np.float32(curvature * noise) + 1e-9
        new, totals = dictionary.screen(seen.context, pulls, variances, count)
        both = np.hstack([old.terms, new])
        kept = np.sort(np.unique(both, axis=1, return_index=True)[1])
        terms = Terms(*np.ascontiguousarray(both[:, kept]))
        centre, spread = dictionary.moments(terms)
        root = np.sqrt(curvature / noise)
        errors = residual / noise / root
        gram, pull, doubt = self._evidence(
            terms,
            centre,
            exposure * np.float32(root),
            errors,
            root * (exposure * values).sum(axis=0),
        )
        scale = unit / spread
        start = np.r_[old.size, np.zeros(len(kept) - len(old.size))] / scale
        evidence = NormalEquations(gram * np.outer(scale, scale), pull * scale, doubt)
        kinds = dictionary.kinds(terms.first, terms.second)
        size = scale * posterior_means(evidence, start, kinds, totals, sweeps, self._rng)
        kept = (np.abs(size) * np.sqrt(gram.diagonal()) > _NEGLIGIBLE) | (terms.first == 0)
        return TermSum(terms.take(kept), centre[kept], size[kept], old.outputs)

    def _evidence(
        self,
        terms: Terms,
        centre: np.ndarray,
        scales: np.ndarray,
        errors: np.ndarray,
        fitted: np.ndarray,
    ) -> NormalEquations:
        """Least squares for `fitted + errors`, with a sandwich variance for each term's pull."""
        gram, pull, spread = np.zeros((len(centre), len(centre))), *np.zeros((2, len(centre)))
        errors, target = errors.astype(np.float32), (fitted + errors).astype(np.float32)
        for rows, values in self._dictionary.blocks(terms, self._seen.context, centre, scales):
            gram += values @ values.T
            pull += values @ target[rows]
            values *= errors[rows]
            starts = np.flatnonzero(np.diff(self._seen.cluster[rows], prepend=-1))
            if len(starts) < values.shape[1]:
                values = np.add.reduceat(values, starts, axis=1)
            spread += np.einsum("ij,ij->i", values, values)
        return NormalEquations(gram, pull, np.maximum(spread / (gram.diagonal() + 1e-12), 1.0))


def _output_for(link: Link, mean: float) -> float:
    if link.kind == "direct":
        return mean
    mean = max(mean, 1e-6)
    return float(np.log(mean if link.kind == "log" else mean / max(1 - mean, 1e-6)))


def _slopes(link: Link, means: np.ndarray, outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normal, gamma or binomial log-likelihood's slope in each output, and its curvature."""
    if link.kind == "logit":
        return outcomes - means, means * (1 - means) + 1e-4
    return outcomes - means if link.kind == "direct" else outcomes / means - 1, np.ones(len(means))

"""The methods that rest on their reward model.

The direct method takes its word on a policy. OffCEM (Saito, Ren and Joachims, 2023) weighs groups
of similar actions, and takes its word only within each group.
"""

import heapq
import math
from dataclasses import replace
from typing import Self

import numpy as np

from reweigh._support.labels import listed, matched
from reweigh._support.sampling import spread_sample
from reweigh.data.candidates import Catalogue
from reweigh.data.log import BanditLog, header_of
from reweigh.evaluation._weights import ImportanceWeights, Weigher, at_played
from reweigh.evaluation.estimators._moments import Moments, student
from reweigh.evaluation.estimators._protocol import Interval, Question, WeightedRounds
from reweigh.evaluation.estimators._stabilized import StabilizedTally
from reweigh.models.featurizer import Featurizer
from reweigh.models.linear import LinearModel

_TRUSTS_MODEL = (
    "Method 'dm' trusts its reward model. Its interval leaves out that model's bias, and "
    "misses the truth if the model is wrong. Decide by method 'stabilized'."
)
_ASSUMPTION = (
    "Method 'offcem' assumes that its reward model is right about the differences between actions "
    "in one group. Its interval leaves out any bias from that."
)
_REFUTED = (
    "There is no verdict: the log contradicts that assumption. Where the policy's own "
    "choices were played, they earned {:.2g} a round {} than the model says. Use more groups, a "
    "better `regressor`, or the default method."
)
_ALARM = 2.5  # standard errors
_SAMPLE, _ROWS_AT_ONCE = 20_000, 50_000
_MOST_GROUPS = 10_000


class DirectTally:
    """The mean of Σ_a f·μ, for a model that is fitted to the whole log first."""

    def __init__(self, question: Question) -> None:
        self._against, self._rewards = question.against, question.rewards
        self._recipe, self._model = question.predictor.recipe, question.predictor.fitted
        self._moments = Moments(4)  # 1, Σ_a f·μ, Y - μ, w
        self._direction = np.zeros(())

    def add(self, rounds: WeightedRounds) -> None:
        block, policy = rounds.log, rounds.difference
        if self._against == "logger":
            played = 1.0 * (block.actions[:, None] == np.arange(block.n_actions))
            policy = policy._replace(matrix=policy.matrix - played, weights=policy.weights - 1)
        self.count(block, policy)

    def count(self, block: BanditLog, policy: ImportanceWeights) -> np.ndarray:
        """Add these shares of each action's prediction, and return the predictions."""
        pairs = self._recipe.pairs_of(block)
        means = self._model.forecast(pairs).means
        if isinstance(self._model, LinearModel):
            self._direction = self._direction + self._model.direction(pairs, policy.matrix)
        values = policy.expectation(means - self._rewards.origin)
        residuals = block.rewards - at_played(means, block)
        self._moments.add([values, residuals, policy.weights], block)
        return means

    def merge(self, later: Self) -> None:
        self._moments.merge(later._moments)
        self._direction = self._direction + later._direction

    def interval(self, alpha: float) -> Interval:
        rewards, moments = self._rewards, self._moments
        rounds, total = moments.sums[:2]
        value = total / rounds + rewards.origin * (self._against == "nothing")
        spare = rounds - self._model.parameters
        if spare < 1 or rewards.is_constant:
            return Interval(value, warnings=(_TRUSTS_MODEL,))
        if isinstance(self._model, LinearModel):
            leverage = self._model.leverage(self._direction / rounds)
        else:  # that of a model which shares nothing between contexts
            leverage = moments.products[3, 3] / rounds**2
        variance, draws = moments.variance(np.array([-total / rounds, 1, 0, 0]) / rounds)
        variance += leverage * moments.variance(np.array([0, 0, 1, 0]))[0] / spare
        found = student(value, variance, min(spare + 1, draws), alpha)
        return found._replace(warnings=(_TRUSTS_MODEL,))


class GroupedTally:
    """It is shown policies that were spread over their groups, and judges those as usual.

    The model then adds what the true policies gain by their choice within each group.
    """

    def __init__(self, question: Question) -> None:
        self._between = StabilizedTally(question)
        self._within = DirectTally(replace(question, against="policy"))
        self._misfit = Moments(2)

    def add(self, rounds: WeightedRounds) -> None:
        self._between.add(rounds)
        block, spread = rounds.log, rounds.difference.matrix
        own = rounds.target.ungrouped
        assert own is not None
        if rounds.other and rounds.other.ungrouped is not None:
            own = own - rounds.other.ungrouped
        choice = ImportanceWeights.of(own - spread, block)
        residuals = block.rewards - at_played(self._within.count(block, choice), block)
        self._misfit.add([choice.weights * residuals], block)

    def merge(self, later: Self) -> None:
        self._between.merge(later._between)
        self._within.merge(later._within)
        self._misfit.merge(later._misfit)

    def interval(self, alpha: float) -> Interval:
        between, within = self._between.interval(alpha), self._within.interval(alpha)
        # The model's error within groups is all but independent of the rewards' between them.
        doubt = within.upper - within.value if within.value else 0.0
        value = between.value + within.value
        lower = value - math.hypot(between.value - between.lower, doubt)
        upper = value + math.hypot(between.upper - between.value, doubt)
        rounds, total = self._misfit.sums
        variance, _ = self._misfit.variance(np.array([-total / rounds, 1]))
        notes = [_ASSUMPTION]
        # The unbiased estimate is this one plus the misfit.
        if refuted := bool(total**2 > _ALARM**2 * variance > 0):
            notes.append(_REFUTED.format(abs(total) / rounds, "more" if total > 0 else "less"))
        return Interval(value, lower, upper, tuple(notes), valid=not refuted)


class ActionGroups:
    """By the values of one of the candidates' columns, or by nearness in all of `features`."""

    def __init__(self, log: BanditLog, features: tuple[str, ...], by: str) -> None:
        header = header_of(log)
        if header.catalogue is None or not features:
            raise ValueError(
                "method 'offcem' groups actions by their features, and this log has none. "
                "Give them with --candidates"
            )
        catalogue = header.catalogue.with_features(features)
        if by and not by.isdigit():
            if by not in (found := matched([by], features)):
                raise ValueError(
                    f"the candidates have no column {by!r}; they have {listed(features, 20)}"
                )
            values = catalogue.features.matrix[:, found[by]]
            self._of_row = np.unique(values, return_inverse=True)[1]
        else:
            count = int(by) if by else math.ceil(math.sqrt(header.width))
            if not 1 <= count <= _MOST_GROUPS:
                raise ValueError(
                    f"the number of groups must be from 1 to {_MOST_GROUPS:,}, not {by}"
                )
            self._of_row = _clusters(catalogue, count)
        self.count = int(self._of_row.max()) + 1

    def weigher(self, weigh: Weigher) -> Weigher:
        def spread(block: BanditLog) -> ImportanceWeights:
            own = weigh(block)
            unknown = None if isinstance(own.unknown, float) else own.unknown
            within = ImportanceWeights.of(self._spread(own.matrix, block), block, unknown)
            return within._replace(ungrouped=own.matrix)

        return spread

    def _spread(self, policy: np.ndarray, block: BanditLog) -> np.ndarray:
        """Each group's mass is shared as the logger shares its own, or evenly if that is unlogged.

        The first makes the weight f(group)/g(group). The second has that as its mean within the
        group, so no probability is guessed.
        """
        offers = block.candidates
        assert offers is not None
        shares = 1.0 * offers.mask if block.probabilities is None else block.probabilities
        groups = (self._of_row[offers.rows] + self.count * np.arange(len(block))[:, None]).ravel()
        if self.count > offers.shape[1]:
            groups = np.unique(groups, return_inverse=True)[1]
        policy = np.broadcast_to(policy, offers.shape)
        mass, total = (
            np.bincount(groups, each.ravel())[groups].reshape(offers.shape)
            for each in (policy * offers.mask, shares)
        )
        # What the logger could not play stays where it is, and so is seen to have no support.
        return np.where(
            offers.mask & (total > 0), mass * shares / np.maximum(total, 1e-300), policy
        )


def _clusters(catalogue: Catalogue, count: int) -> np.ndarray:
    """The widest group is halved along its main axis until there are enough. No reward is seen."""
    sample = catalogue.features[spread_sample(catalogue, _SAMPLE)]
    encoder = Featurizer.fit(sample)
    points = encoder.transform(sample)
    is_number = [test is None for _, test in encoder.origins]
    scale = 1 / np.where(is_number & (points.std(axis=0) > 0), points.std(axis=0), 1)
    points = points * scale

    def entry(rows: np.ndarray) -> tuple[float, int, np.ndarray]:
        return -float(points[rows].var(axis=0).sum() * len(rows)), int(rows[0]), rows

    groups = [entry(np.arange(len(points)))]
    while len(groups) < count and groups[0][0] < -1e-9:
        rows = heapq.heappop(groups)[2]
        centred = points[rows] - points[rows].mean(axis=0)
        side = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1] > 0
        heapq.heappush(groups, entry(rows[side]))
        heapq.heappush(groups, entry(rows[~side]))
    centres = np.array([points[rows].mean(axis=0) for *_, rows in groups])
    step, nearest = _ROWS_AT_ONCE * 40 // max(len(centres), 40), []
    for start in range(0, len(catalogue), step):
        own = encoder.transform(catalogue.features[start : start + step]) * scale
        nearest.append((own @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1))
    return np.concatenate(nearest)

"""How heavy a policy's weights are, and how much of it lies where the logger never went."""

from dataclasses import dataclass

import numpy as np

from reweigh._support.labels import Label
from reweigh.data.log import BanditLog, header_of, rounds_of
from reweigh.data.rounds import played_actions
from reweigh.evaluation.weights._importance import (
    ImportanceWeights,
    allowed_counts,
    inverse,
    weigher,
)
from reweigh.protocols import AnyPolicy

_HEAVIEST = 5


@dataclass(frozen=True)
class HeavyRow:
    round: int  # counted from 0, in time order
    action: Label
    propensity: float
    reward: float
    weight: float
    share: float  # of all the weight


class WeightTally:
    """The sum, the effective sample size and the heaviest of a policy's weights."""

    def __init__(self) -> None:
        self.rounds = 0
        self._sum = self._squares = 0.0
        self._heaviest: list[tuple[float, int, Label, float, float]] = []

    def add(self, block: BanditLog, weights: np.ndarray) -> None:
        self.rounds += len(block)
        self._sum += float(weights.sum())
        self._squares += float(weights @ weights)
        bar = self._heaviest[-1][0] if len(self._heaviest) == _HEAVIEST else 0.0
        rows = np.flatnonzero(weights > bar)
        left, header = weights[rows], header_of(block)
        for _ in range(min(len(rows), _HEAVIEST)):
            row = int(rows[place := left.argmax()])
            left[place] = 0
            label = header.true_labels[played_actions(header, rounds_of(block[row : row + 1]))[0]]
            facts = float(block.propensities[row]), float(block.rewards[row])
            self._heaviest.append((float(weights[row]), block.first_round + row, label, *facts))
        self._heaviest = sorted(self._heaviest, key=lambda row: -row[0])[:_HEAVIEST]

    @property
    def mean(self) -> float:
        return self._sum / self.rounds

    @property
    def ess(self) -> float:
        return self._sum**2 / self._squares if self._squares else 0.0

    def heaviest(self) -> tuple[HeavyRow, ...]:
        return tuple(
            HeavyRow(number, label, propensity, reward, weight, weight / self._sum)
            for weight, number, label, propensity, reward in self._heaviest
        )


def action_plays(block: BanditLog) -> np.ndarray:
    header = header_of(block)
    return np.bincount(played_actions(header, rounds_of(block)), None, len(header.true_labels))


def action_totals(matrix: np.ndarray, block: BanditLog) -> np.ndarray:
    """The sum over a block's rounds for each true action, of a matrix that goes by place."""
    header = header_of(block)
    if header.offer_size is None or (offers := block.candidates) is None:
        return np.full(len(matrix), len(block) / len(matrix)) @ matrix
    actions = offers.catalogue.actions[offers.rows]
    return np.bincount(actions.ravel(), (matrix * offers.mask).ravel(), len(header.true_labels))


class SupportTally:
    """Where the choices of a policy lie, or those in which two policies differ."""

    def __init__(self, log: BanditLog) -> None:
        self.rounds = 0
        self._by_action = np.zeros(len(header_of(log).true_labels))
        self._impossible = 0.0

    def add(
        self, block: BanditLog, policy: ImportanceWeights, closed: np.ndarray | None = None
    ) -> None:
        """`closed` marks further choices that had no chance, in a log that does not say."""
        self.rounds += len(block)
        matrix = policy.matrix if isinstance(policy.mass, float) else np.abs(policy.matrix)
        self._by_action += action_totals(matrix, block)
        self._impossible += float(np.sum(policy.unknown))
        if block.probabilities is not None:
            if not block.probabilities.min():
                self._impossible += float(np.where(block.probabilities, 0, matrix).sum())
            return
        # After a propensity of 1, nothing was left for the other actions.
        forced = block.propensities == 1
        if forced.any():
            others = policy.mass - policy.unknown - np.abs(policy.chosen)
            self._impossible += float(others.sum(where=forced & (others > 1e-9)))
        if closed is not None:
            self._impossible += float((closed * matrix)[~forced].sum())
        if block.masks is not None:
            self._impossible += float(np.where(block.masks | forced[:, None], 0, matrix).sum())

    @property
    def shares(self) -> np.ndarray:
        """Of the rounds, that each action is given."""
        return self._by_action / self.rounds

    def unplayed(self, played: np.ndarray) -> np.ndarray:
        """The shares of the actions that `played` does not mark.

        Offers from a large catalogue go by place, and there most actions go unplayed by chance.
        """
        return np.where(played, 0, self.shares) if len(played) == len(self.shares) else np.zeros(0)

    @property
    def impossible(self) -> float:
        """The share of the choices that is known to have had no chance under the logger."""
        return self._impossible / self.rounds


class PolicyTally:
    """Both tallies for one policy. With none, it weighs uniform play, with no (n, K) matrix."""

    def __init__(self, log: BanditLog, policy: AnyPolicy | None) -> None:
        self.is_uniform = policy is None or (isinstance(policy, str) and policy == "uniform")
        self._weigh = None if policy is None or self.is_uniform else weigher(policy, log)
        self.weights, self.support = WeightTally(), SupportTally(log)

    def add(self, block: BanditLog) -> np.ndarray:
        """Count a block, and return its weights."""
        if self._weigh is None:
            allowed = allowed_counts(rounds_of(block), block.n_actions)
            weights = inverse(block.propensities) / allowed
        else:
            self.support.add(block, policy := self._weigh(block))
            weights = policy.weights
        self.weights.add(block, weights)
        return weights

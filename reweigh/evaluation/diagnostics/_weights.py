"""The importance weights f/g of one policy on a log."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from reweigh._core.log import BanditLog, rounds_of
from reweigh._core.matching import PolicyOnLog
from reweigh._support.labels import Label
from reweigh.evaluation.diagnostics._sampling import allowed_counts, inverse

_HEAVIEST = 5


@dataclass(frozen=True)
class HeavyRow:
    round: int  # counted from 0, in time order
    action: Label
    propensity: float
    reward: float
    weight: float
    share: float  # of all the weight


class Weights:
    """Sums over the blocks of one log. With no policy, f is uniform over the allowed actions."""

    def __init__(self, log: BanditLog, policy: Any = None) -> None:
        self.is_uniform = policy is None or (isinstance(policy, str) and policy == "uniform")
        self._policy = None if self.is_uniform else PolicyOnLog(policy, log)
        self._rounds = len(log)
        self._sum = self._squares = self._unsupported = 0.0
        self._heaviest: list[tuple[float, int, Label, float, float]] = []
        self.shares = np.zeros(log.n_actions)  # of the rounds, that the policy gives each action

    def add(self, block: BanditLog) -> np.ndarray:
        """Count a block, and return its weights."""
        weights = self._chances(block) * inverse(block.propensities)
        self._sum += float(weights.sum())
        self._squares += float(weights @ weights)
        rows = np.arange(len(block))
        if len(self._heaviest) == _HEAVIEST:
            rows = rows[weights > self._heaviest[-1][0]]
        for row in rows[np.argsort(-weights[rows], kind="stable")[:_HEAVIEST]].tolist():
            label = block.action_labels[block.actions[row]]
            facts = float(block.propensities[row]), float(block.rewards[row])
            self._heaviest.append((float(weights[row]), block.first_round + row, label, *facts))
        self._heaviest = sorted(self._heaviest, key=lambda row: -row[0])[:_HEAVIEST]
        return weights

    def _chances(self, block: BanditLog) -> np.ndarray | float:
        """The policy's probability of each played action."""
        if self._policy is None:
            return 1 / allowed_counts(rounds_of(block), block.n_actions)
        given, unknown = self._policy.on(block)
        self.shares += given.sum(axis=0) / self._rounds
        if unknown is not None:
            self._unsupported += float(unknown.sum())
        if block.probabilities is not None:
            self._unsupported += float(given.sum(where=block.probabilities == 0))
        else:
            # After a propensity of 1, nothing was left for the other actions.
            closed = np.repeat(block.propensities[:, None] == 1, block.n_actions, axis=1)
            closed[np.arange(len(block)), block.actions] = False
            closed = closed if block.masks is None else closed | ~block.masks
            self._unsupported += float(given.sum(where=closed))
        return given[np.arange(len(block)), block.actions]

    @property
    def mean(self) -> float:
        return self._sum / self._rounds

    @property
    def ess(self) -> float:
        return self._sum**2 / self._squares if self._squares else 0.0

    @property
    def unsupported_share(self) -> float:
        """How much of a given policy's play is known to have had no chance under the logger."""
        return self._unsupported / self._rounds

    def heaviest(self) -> tuple[HeavyRow, ...]:
        return tuple(
            HeavyRow(number, label, propensity, reward, weight, weight / self._sum)
            for weight, number, label, propensity, reward in self._heaviest
            if weight > 0
        )

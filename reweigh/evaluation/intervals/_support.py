"""How much of a policy lies where the log says nothing, and how heavy its weights are."""

import math

import numpy as np

from reweigh._core.log import BanditLog
from reweigh.evaluation.intervals._moments import Moments
from reweigh.evaluation.intervals._plays import Play
from reweigh.evaluation.intervals._survey import UNBOUNDED, Survey

_ALARM = 4.5  # standard errors
_ROUNDING = 0.02  # a mean weight may be off by this much if propensities were rounded
_FEW_ROUNDS = 30
_FEW_PLAYS = 5
_SELDOM = 0.1
_HEAVY_SHARE = 0.1


class Support:
    def __init__(self, survey: Survey, subject: str = "policy") -> None:
        self._survey, self._subject = survey, subject
        self._moments = Moments(2)  # of h and of h(Σ|f| - |w|), whose mean is 0 under full support
        self._impossible = 0.0
        self._needed: np.ndarray | float = 0.0
        self._labels: tuple = ()
        self.any_mass = False  # stays False for the difference of two policies that always agree

    def add(self, block: BanditLog, play: Play, time_weights: np.ndarray | float = 1.0) -> None:
        terms = np.empty((2, len(block)))
        terms[0] = time_weights
        np.subtract(play.mass, np.abs(play.weights), out=terms[1])
        terms[1] *= time_weights
        self._moments.add(terms, block)
        self._labels = block.action_labels
        self.any_mass = self.any_mass or bool(np.any(play.mass) or np.any(play.unknown))
        impossible = play.unknown + _forbidden_mass(block, play)
        if np.any(impossible):
            self._impossible += float((terms[0] * impossible).sum())
        if block.probabilities is None and not self._survey.played.all():
            self._needed += np.abs(play.matrix).sum(axis=0) * (len(block) / len(play.matrix))

    @property
    def shortfall(self) -> float:
        """How far the mean weight lies below what full support would give."""
        return self._moments.sums[1] / self._moments.sums[0]

    def findings(self) -> tuple[float, list[str]]:
        """The share of the policy's choices that has no support, and the reasons."""
        total = self._moments.sums[0]
        impossible, shortfall = self._impossible / total, self.shortfall
        error = math.sqrt(self._moments.variance(np.array([-shortfall, 1]) / total))
        share, found = impossible, []
        if impossible > 0:
            found.append(
                f"No support: {_percent(impossible)} of the {self._subject}'s choices are actions "
                "that the logger could not play there."
            )
        unplayed = np.where(self._survey.played, 0, self._needed) / self._survey.rounds
        # With very many actions some go unplayed by chance, and the weights then still add up.
        if unplayed.any() and shortfall - impossible + _ALARM * error > unplayed.sum() / 2:
            share += unplayed.sum()
            names = ", ".join(repr(self._labels[action]) for action in unplayed.nonzero()[0][:5])
            found.append(
                f"No support: {_percent(unplayed.sum())} of the {self._subject}'s choices are "
                f"actions that were never played in these rounds, such as {names}."
            )
        # A few rounds say little of their own spread, so the alarm also allows for one of them.
        alarm = max(_ALARM * error, _ROUNDING, _ALARM / self._survey.rounds)
        if shortfall - share > max(_ALARM * error, _ROUNDING):
            share = shortfall + 2 * error
            found.append(
                f"No support: the {self._subject}'s mean weight falls {shortfall:.2g} short of "
                "what full support gives, so it goes where the logger seldom or never went, or "
                "the propensities are wrong."
            )
        elif -shortfall > alarm:
            found.append(
                f"The {self._subject}'s mean weight is {-shortfall:.2g} above what true "
                "propensities give. Check how they were logged and whether rows were filtered."
            )
        if share > 0 and self._survey.range == UNBOUNDED:
            found[-1] += " Rewards there could be anything; reward_range would bound them."
        # The share is itself a mean over sampled contexts.
        return float(share + 2 * math.sqrt(share * max(1 - share, 0) / self._survey.rounds)), found


class SeldomChoices:
    """The policy's choices that the logger seldom makes, and how often any of them was played."""

    def __init__(self) -> None:
        self._mass, self._plays, self._rounds = 0.0, 0, 0

    def add(self, block: BanditLog, play: Play) -> None:
        self._rounds += len(block)
        if block.probabilities is not None and self._plays < _FEW_PLAYS:
            seldom = (block.probabilities < _SELDOM) & (block.probabilities > 0)
            self._mass += float((np.abs(play.matrix) * seldom).sum())
            self._plays += int(np.count_nonzero(play.chosen[block.propensities < _SELDOM]))

    def warnings(self) -> tuple[str, ...]:
        share = self._mass / self._rounds
        if self._plays >= _FEW_PLAYS or share < 0.002:
            return ()
        return (
            f"Thin support: {_percent(share)} of the policy's choices are ones that the logger "
            f"seldom makes, and only {self._plays} of them were played. The interval holds only if "
            "their rewards are like the others'; with reward_range it allows for any.",
        )


class WeightTail:
    """The effective sample size of a policy's weights, and the heaviest of them."""

    def __init__(self) -> None:
        self._sum = self._squares = self._heaviest = 0.0
        self._rounds = self._heaviest_row = 0

    def add(self, weights: np.ndarray) -> None:
        self._sum += float(weights.sum())
        self._squares += float(weights @ weights)
        row = int(weights.argmax())
        if weights[row] > self._heaviest:
            self._heaviest, self._heaviest_row = float(weights[row]), self._rounds + row
        self._rounds += len(weights)

    @property
    def ess(self) -> float:
        return self._sum**2 / self._squares if self._squares else 0.0

    def warnings(self, subject: str = "policy") -> list[str]:
        found = []
        if self._heaviest > max(_HEAVY_SHARE * self._sum, 10):
            found.append(
                f"One huge weight: row {self._heaviest_row} has weight {self._heaviest:,.0f}, "
                f"{self._heaviest / self._sum:.0%} of the {subject}'s total. Check its propensity."
            )
        if self.ess < _FEW_ROUNDS:
            found.append(
                f"The {subject}'s effective sample size is only {self.ess:.1f} of "
                f"{self._rounds:,} rounds. Log more rounds, or explore more where it goes."
            )
        return found


def _forbidden_mass(block: BanditLog, play: Play) -> np.ndarray | float:
    possible = block.masks if block.probabilities is None else block.probabilities
    if possible is None or possible.min() > 0:
        return 0.0
    return np.where(possible, 0, np.abs(play.matrix)) @ np.ones(block.n_actions)


def _percent(share: float) -> str:
    return f"{100 * min(share, 1):.3g}%"

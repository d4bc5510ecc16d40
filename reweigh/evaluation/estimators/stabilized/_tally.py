"""The default interval. The numbered steps are those of docs/method.md."""

from typing import NamedTuple

import numpy as np

from reweigh.data.extras import KEPT_SHARE
from reweigh.data.log import BanditLog, header_of, rounds_of
from reweigh.data.units import INFERRED
from reweigh.evaluation.estimators._moments import GROUPS, unit_groups
from reweigh.evaluation.estimators._protocol import Interval, Question, WeightedRounds
from reweigh.evaluation.estimators._survey import UNBOUNDED
from reweigh.evaluation.estimators.stabilized._likelihood import reach
from reweigh.evaluation.estimators.stabilized._scores import ONE, Calibrated, ScoreSums
from reweigh.evaluation.estimators.stabilized._time_weights import TimeWeights, floor_decay
from reweigh.evaluation.estimators.stabilized._unseen import (
    PossiblePlays,
    ResidualTails,
)
from reweigh.evaluation.weights._importance import at_played, logger_probabilities

_MINOR_PLAY = 0.025  # of a policy's whole weight
_GROUPS_WHILE_GROWING = 251  # every look at a growing log goes through them all, for every arm


class _Part(NamedTuple):
    """A policy, or one sign of the difference between two. A lead is one part less another."""

    sign: int
    scores: ScoreSums
    plays: PossiblePlays


class StabilizedTally:
    def __init__(self, question: Question) -> None:
        log = question.log
        self._against, self._survey = question.against, question.survey
        has_units = header_of(log).roles.unit is not None
        # Units that were only inferred may widen the interval, but never narrow it.
        self._by_draw_too = log.shared_draws or header_of(log).roles.unit == INFERRED
        clusterings = 1 + (has_units and self._by_draw_too)
        signs = [1] if question.against == "nothing" else [1, -1]
        self._parts = [_Part(sign, ScoreSums(clusterings), PossiblePlays()) for sign in signs]
        self._residuals = ResidualTails()
        steady = question.steady and not has_units
        self._time = None
        if steady:
            self._time = (
                TimeWeights(None) if question.growing else TimeWeights(len(log), floor_decay(log))
            )
        self._most_groups = _GROUPS_WHILE_GROWING if question.growing else GROUPS
        self._draws, self._batch = 0, None

    def add(self, rounds: WeightedRounds) -> None:
        block, difference = rounds.log, rounds.difference.matrix
        logger, new_draws = logger_probabilities(block), self._new_draws(block)
        # 1. Scores, from a reward model of other rounds.
        rewards = block.rewards - self._survey.origin
        predictions = rounds.predictions - self._survey.origin
        self._residuals.add(rewards - at_played(predictions, block))
        # 2. Time weights. A round also stands for those like it that the logger dropped.
        weights = np.ones(len(block))
        if self._time:
            weights = self._time.next(difference, logger, new_draws)
        weights /= np.nan_to_num(rounds_of(block).extras.get(KEPT_SHARE, 1.0), nan=1)
        # 3. Groups of rounds that are independent of one another.
        groups = self._groups(block, new_draws)
        for part in self._parts:
            policy = np.maximum(part.sign * difference, 0)
            if part.sign < 0 and self._against == "logger":  # its weights are 1, so Γ is Y
                policy, predictions = logger, np.zeros_like(predictions)
            part.scores.add(
                policy, block.actions, block.propensities, rewards, predictions, weights, groups
            )
            part.plays.add(policy, logger, predictions, weights, block)

    def interval(self, alpha: float) -> Interval:
        survey = self._survey
        fits = [(part, part.scores.calibrated()) for part in self._parts]
        # Taken about the mean reward, which so stands in for any action that the log lacks.
        usual = survey.mean - survey.origin
        value = sum(part.sign * (fit.value - fit.mass * usual) for part, fit in fits)
        value += survey.mean * (self._against == "nothing")
        uninformed = any(fit.mass > 0.5 and part.scores.ess < 2 for part, fit in fits)
        if survey.range == UNBOUNDED and (uninformed or survey.low == survey.high):
            return Interval(value)
        errors = np.sum([part.sign * part.scores.by_group @ fit.influence for part, fit in fits], 0)
        sizes = self._parts[0].scores.by_group[..., ONE]
        # 4. The plays that could have been drawn, with the worst rewards that they could have had.
        down, up = np.concatenate([self._unseen(*each) for each in fits], axis=1) / [
            1,
            sizes[0].sum(),
        ]
        # 5. Empirical likelihood, for each end.
        clusterings = [each[size > 0] for each, size in zip(errors, sizes, strict=True)]
        lower = value - max(reach(each, down, alpha) for each in clusterings)
        upper = value + max(reach(-each, up, alpha) for each in clusterings)
        return Interval(value, lower, upper, (), float(max(map(np.linalg.norm, clusterings))))

    def _new_draws(self, block: BanditLog) -> np.ndarray:
        """Which rounds were drawn with another coin than the one before."""
        if not block.shared_draws:
            return np.ones(len(block), dtype=bool)
        opens = np.append(block.batches[0] != self._batch, np.diff(block.batches) != 0)
        self._batch = block.batches[-1]
        return opens

    def _groups(self, block: BanditLog, new_draws: np.ndarray) -> np.ndarray:
        """Draws are dealt into groups in turn, which bounds memory and keeps their variance."""
        draws = self._draws - 1 + np.cumsum(new_draws)
        self._draws = int(draws[-1]) + 1
        by_draw, by_unit = draws % self._most_groups, unit_groups(block)
        if by_unit is None:
            return by_draw[None]
        return np.stack([by_unit, by_draw] if self._by_draw_too else [by_unit])

    def _unseen(self, part: _Part, fit: Calibrated) -> np.ndarray:
        """Expected counts and total losses, of plays that would lower and raise the estimate."""
        bins, is_drawn = part.plays.histogram()
        counts, masses, predicted = bins.T
        losses = usual = masses * self._residuals.worst(counts[::-1].cumsum()[::-1])
        if self._survey.range != UNBOUNDED:
            imputed = (self._survey.origin + fit.intercept) * masses + fit.slope * predicted
            losses = ((np.outer(self._survey.range, masses) - imputed) * [[-1], [1]]).clip(0)
            if self._survey.stated_range is None:
                # Of many uneven chances some are tiny, and that is no reason to expect a click.
                is_minor = is_drawn & (masses < _MINOR_PLAY * counts * masses.sum())
                losses = np.where(is_minor, np.minimum(losses, usual), losses)
        return np.stack([np.column_stack([counts, each]) for each in losses[:: part.sign]])

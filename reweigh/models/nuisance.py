"""The logger and the reward of a log whose propensities were not recorded.

Such a log's estimate is biased by the product of the two models' errors, so neither may underfit.
Each grows in stages, as far as that helps it in the folds that it has not seen: a line, steps,
products of two features, small trees, a curve in each feature, and then larger trees. Last come
the tokens of any texts, lists, codes and dates.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import expit, logit

from reweigh.data.extras import fixed_lots, mix
from reweigh.data.log import BanditLog, columns_of, header_of
from reweigh.data.units import unit_hashes
from reweigh.models.basis import Scaling, additive_basis, two_valued
from reweigh.models.featurizer import Featurizer
from reweigh.models.fitted import MAX_LOGIT, BranchingTrees
from reweigh.models.pairs import Pairs
from reweigh.models.regressors import ActionRegressors
from reweigh.models.ridge import Ridge
from reweigh.models.screening import clear_steps, clear_tokens
from reweigh.models.tokens import Tokens, token_ridge
from reweigh.models.trees import NODES, BranchGrower
from reweigh.protocols import RewardModel

_MOST_ROWS, _ROWS_A_TREE = 200_000, 12_000
_WORTH = 2.0  # the held-out deviance that a stage must gain
_LEAST_PENALTY, _PENALTY_STEP = 0.01, 4
_MOST_RAMPS, _MOST_PAIRED, _MOST_CLEAR = 120, 8, 20
_CLEAR = 4.5  # standard errors
_SMALL, _MIDDLING = 3, 15  # splits
_MOST_TREES, _PATIENCE, _STRIDE = 150, 8, 4
_MOST_SHOWN, _ALPHA, _TOKEN_PENALTIES = 60, 0.01, 256 / 2.5 ** np.arange(10)
_UNSHRUNK, _BACKFITS = 16, 4
_PRIOR_PLAYS, _LEAST_CHANCE = 2.0, 1e-9

Terms = Callable[[np.ndarray], np.ndarray]
Tree = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class Confounders(NamedTuple):
    names: Sequence[str | None]
    dense: np.ndarray  # the encoded features and, last, the time
    tokens: Tokens | None


def fitted_logger(log: BanditLog) -> np.ndarray:
    """Every action's calibrated chance in each round, by a model of the other folds."""
    (_, features, tokens), folds = confounders(log), _folds(log)
    allowed = np.ones((len(log), log.n_actions), bool) if log.masks is None else log.masks
    if log.masks is not None:
        features = np.column_stack([features, allowed])
    played = log.actions[:, None] == np.arange(log.n_actions)
    chances = np.zeros(allowed.shape)
    seen = np.flatnonzero(played.any(axis=0))
    for action in seen[int(len(seen) == 2) :]:
        rows = _thinned(np.flatnonzero(allowed[:, action]))
        model = StagedModel(
            features[rows], tokens and tokens[rows], 1.0 * played[rows, action], folds[rows]
        )
        chances[:, action] = expit(model.held_out(features, tokens, folds))
    if len(seen) == 2:
        chances[:, seen[0]] = 1 - chances[:, seen[1]]
    chances = _normalised(chances, allowed)
    for own, plays, rows in zip(chances.T, played.T, allowed.T, strict=True):
        own[rows] = _calibrated(own[rows], plays[rows]) if plays.any() else 0
    return _normalised(chances, allowed)


def fitted_rewards(log: BanditLog, regressor: RewardModel | None = None) -> np.ndarray:
    """Every action's mean reward in each round, by a model of the other folds.

    One model serves all the actions, and each action has another for what that one leaves.
    """
    (_, features, tokens), folds, rewards = confounders(log), _folds(log), log.rewards
    means = np.full((len(log), log.n_actions), rewards.mean())
    if not (scale := rewards.std()) or not folds.any():
        return means
    if regressor is not None:
        pairs = Pairs.fixed(features, log.n_actions, None)
        for own in folds == np.unique(folds)[:, None]:
            model = ActionRegressors(regressor, log.n_actions, 0)
            model.add(pairs[~own], log.actions[~own], rewards[~own])
            model.refit()
            means[own] = model.forecast(pairs[own]).means
        return means
    rows, flags = _thinned(np.arange(len(log))), np.eye(log.n_actions)[:, int(log.n_actions == 2) :]
    targets, actions = (rewards[rows] - rewards.mean()) / scale, log.actions[rows]
    start = np.zeros((folds.max() + 1, len(rows)))
    flagged = np.hstack([features[rows], flags[actions]])
    shared = StagedModel(flagged, tokens and tokens[rows], targets, folds[rows], start)
    for action, flag in enumerate(flags):
        standard = shared.held_out(
            np.hstack([features, np.tile(flag, (len(log), 1))]), tokens, folds
        )
        if (own := actions == action).any():
            inputs = features[rows[own]], tokens and tokens[rows[own]]
            rest = StagedModel(*inputs, targets[own], folds[rows[own]], shared.outputs[:, own])
            standard += rest.held_out(features, tokens, folds)
        means[:, action] += scale * standard
    return means.clip(rewards.min(), rewards.max())


def confounders(log: BanditLog) -> Confounders:
    """A token has a dense column if chance cannot explain its tie to the actions or the rewards."""
    columns, header = columns_of(log), header_of(log)
    featurizer = Featurizer.fit(columns, header.kinds)
    if tokens := featurizer.tokens(columns):
        common = np.argsort(-np.bincount(log.actions), kind="stable")[:_MOST_CLEAR]
        pulls = np.column_stack([log.actions[:, None] == common, log.rewards])
        featurizer = featurizer.showing(clear_tokens(tokens, pulls, _MOST_SHOWN, _ALPHA))
    dense = np.column_stack([featurizer.transform(columns), time_ranks(log)])
    return Confounders([*featurizer.names, header.roles.time], dense, tokens)


def time_ranks(log: BanditLog) -> np.ndarray:
    """For each round, the share of the rounds that are no later. Without a time, that is all."""
    if (name := header_of(log).roles.time) is None:
        return np.ones(len(log))
    _, places, counts = np.unique(log.extras[name], return_inverse=True, return_counts=True)
    return counts.cumsum()[places] / len(log)


class StagedModel:
    """A model for each fold, which is fitted to the others. All of them take the same steps.

    It is logistic, unless it is given each fold's `start` for every row, and adds to that.

    Attributes:
        outputs: Of each fold's model, for every row.
    """

    def __init__(
        self,
        features: np.ndarray,
        tokens: Tokens | None,
        targets: np.ndarray,
        folds: np.ndarray,
        start: np.ndarray | None = None,
    ) -> None:
        self._features, self._targets, self._folds = features, targets, folds
        self._is_logistic = start is None
        count = folds.max() + 1 if start is None else len(start)
        self._others = [np.flatnonzero(folds != fold) for fold in range(count)]
        self._start = np.zeros((count, len(targets))) if start is None else start
        sums = ((targets - self._start) * (folds != np.arange(count)[:, None])).sum(axis=1)
        levels = (sums + self._is_logistic / 2) / [len(rows) + 1 for rows in self._others]
        self._coefficients = (logit(levels) if self._is_logistic else levels)[:, None]
        self.outputs = self._start + self._coefficients
        self._terms: list[Terms] = [_constant]
        self._penalties = np.array([_LEAST_PENALTY])
        self._trees: list[list[Tree]] = []
        if len((scaling := Scaling.fit(features)).column):
            self._grow(scaling)
        self._weights = np.zeros((tokens.width if tokens else 0, count))
        for columns, own in tokens.by_owner() if tokens else ():
            self._weights[columns] = self._add_tokens(own)

    def held_out(
        self, features: np.ndarray, tokens: Tokens | None, folds: np.ndarray
    ) -> np.ndarray:
        """Each row's output, less any start, by the model that did not see its fold."""
        outputs, folds = np.empty(len(features)), folds.clip(max=len(self._others) - 1)
        for fold, coefficients in enumerate(self._coefficients):
            own = np.flatnonzero(folds == fold)
            for rows in np.array_split(own, len(own) // _ROWS_A_TREE + 1):
                outputs[rows] = self._design(features[rows]) @ coefficients
                if self._trees:
                    trees = BranchingTrees.of(*(each[fold] for each in self._trees))
                    outputs[rows] += trees.means(features[rows])[:, 0]
        if tokens:
            outputs += tokens.times(self._weights)[np.arange(len(folds)), folds]
        return outputs

    def _grow(self, scaling: Scaling) -> None:
        features = self._features
        slopes = self._add_terms(scaling.scores, 0.0)
        # All folds choose the next two kinds of term, so only such as chance cannot explain.
        if steps := clear_steps(
            features, scaling.column, np.multiply(*self._slopes(0, self.outputs))
        ):
            self._add_terms(partial(_steps, steps), _WORTH)
        if len(clear := self._clear_products(scaling)):
            self._add_terms(partial(_products, scaling, clear, (0.5, 2)), _WORTH)
        if pairs := [*combinations(np.argsort(-slopes, kind="stable")[:_MOST_PAIRED], 2)]:
            self._add_terms(partial(_products, scaling, np.array(pairs), (1,)), _WORTH)
        grower = BranchGrower(features, scaling.column)
        self._add_trees(grower, _SMALL)
        if len(numbers := np.flatnonzero(~two_valued(features))):
            self._add_terms(additive_basis(features, numbers, _MOST_RAMPS).expand, _WORTH)
        if self._add_trees(grower, _MIDDLING):
            self._add_trees(grower, NODES)

    def _clear_products(self, scaling: Scaling) -> np.ndarray:
        """Pairs of columns whose product goes with the errors."""
        errors = np.multiply(*self._slopes(0, self.outputs))[:, None]
        scores = np.tanh(scaling.scores(self._features))
        squares = (scores * errors).T ** 2 @ scores**2
        ties = np.triu(np.abs((scores * errors).T @ scores) / np.sqrt(squares + 1e-12))
        return np.argwhere(ties > max(_CLEAR, np.sort(ties, axis=None)[-_MOST_CLEAR:][0]))

    def _design(self, features: np.ndarray) -> np.ndarray:
        return np.hstack([terms(features) for terms in self._terms])

    def _add_terms(self, terms: Terms, worth: float) -> np.ndarray:
        """Ease their penalty until that hurts, with a step of Newton's each time.

        Gives the sizes of their coefficients.
        """
        added = terms(self._features)
        design, earlier = np.hstack([self._design(self._features), added]), self._penalties
        outputs, ridges, misses = self.outputs, list[Ridge](), 0
        bar = last = self._deviance(outputs)
        bar -= worth
        penalty = weight = float(self._slopes(0, outputs)[1].sum() * added.var(axis=0).mean())
        while penalty > _LEAST_PENALTY and misses < 2:
            penalties = np.append(earlier, np.full(added.shape[1], penalty))
            if self._is_logistic or not ridges:
                ridges = [self._newton(design, outputs, fold) for fold in range(len(outputs))]
            fits = np.vstack([each.penalise(penalties).solve().coefficients() for each in ridges])
            outputs = self._start + fits @ design.T
            deviance = self._deviance(outputs)
            misses += deviance > last - (penalty < weight / 100) * _WORTH / 10
            last, penalty = deviance, penalty / _PENALTY_STEP
            if deviance < bar:
                bar, self.outputs = deviance, outputs
                self._coefficients, self._penalties = fits, penalties
        if len(self._penalties) == len(earlier):
            return np.zeros(added.shape[1])
        self._terms.append(terms)
        return np.abs(self._coefficients[:, len(earlier) :].mean(axis=0))

    def _newton(self, design: np.ndarray, outputs: np.ndarray, fold: int) -> Ridge:
        rows, (residuals, weights) = self._others[fold], self._slopes(fold, outputs)
        working = outputs[fold] - self._start[fold] + residuals
        return Ridge(np.ones(design.shape[1])).add(design[rows], working[rows], None, weights[rows])

    def _add_trees(self, grower: BranchGrower, splits: int) -> bool:
        """Boost trees with at most so many splits, and say whether any were kept."""
        offered = np.zeros((NODES, len(grower.columns)), dtype=bool)
        offered[:splits] = True
        outputs, trees, kept = self.outputs.copy(), list[list[Tree]](), 0
        lots = fixed_lots(len(self._targets))
        best = first = self._deviance(outputs)
        best_outputs = self.outputs
        while len(trees) < min(kept + _PATIENCE, _MOST_TREES):
            lots, step = mix(lots), []
            for fold, others in enumerate(self._others):
                share = np.uint64(max(2, len(others) // _ROWS_A_TREE))
                rows = others[lots[others] % share == 0]
                residuals, weights = self._slopes(fold, outputs, rows)
                column, threshold, child, value = grower.grow(rows, residuals, weights, offered)
                step.append((column, threshold, child, _STRIDE * value))
                outputs[fold] += BranchingTrees.of(step[-1]).means(self._features)[:, 0]
            trees.append(step)
            if (deviance := self._deviance(outputs)) < best - _WORTH / 10:
                best, best_outputs, kept = deviance, outputs.copy(), len(trees)
        if best > first - _WORTH:
            return False
        self._start = self._start + best_outputs - self.outputs
        self.outputs, self._trees = best_outputs, self._trees + trees[:kept]
        return True

    def _add_tokens(self, tokens: Tokens) -> np.ndarray:
        """As `_add_terms`. Gives the tokens' weights, with a column for each fold."""
        before, bar = self.outputs, self._deviance(self.outputs) - _WORTH
        folds, outputs, misses = np.arange(len(before)), before, 0
        kept, best = np.zeros((tokens.width, len(folds))), None
        for penalty in _TOKEN_PENALTIES * self._slopes(0, before)[1].mean():
            residuals, weights = np.array(
                [self._slopes(fold, outputs) for fold in folds.tolist()]
            ).swapaxes(0, 1)
            weights *= self._folds != folds[:, None]
            fitted = token_ridge(tokens, (outputs - before + residuals).T, weights.T, penalty)
            last, outputs = self._deviance(outputs), before + tokens.times(fitted).T
            if (deviance := self._deviance(outputs)) < bar:
                bar, self.outputs, kept, best = deviance, outputs, fitted, penalty
            if (misses := misses + (deviance > last)) == 2:
                break
        if best is None or self._is_logistic:
            self._start = self._start + self.outputs - before
            return kept
        return self._backfit(tokens, before, weights.T, best / _UNSHRUNK)

    def _backfit(
        self, tokens: Tokens, rest: np.ndarray, weights: np.ndarray, penalty: float
    ) -> np.ndarray:
        """Fit the tokens and the terms in turn, so that an action keeps no credit that is theirs.

        The penalty is slight: what it leaves of a rare level's reward is bias, and not mere noise.
        """
        design, start = self._design(self._features), self._start
        for _ in range(_BACKFITS):
            fitted = token_ridge(tokens, (self._targets - rest).T, weights, penalty)
            self._start = start + tokens.times(fitted).T
            ridges = (self._newton(design, rest, fold) for fold in range(len(rest)))
            fits = [each.penalise(self._penalties).solve().coefficients() for each in ridges]
            self._coefficients = np.vstack(fits)
            rest = start + self._coefficients @ design.T
        self.outputs = self._start + self._coefficients @ design.T
        return fitted

    def _slopes(
        self, fold: int, outputs: np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """The residuals and the weights whose least squares are a step of Newton's."""
        own, targets = outputs[fold, rows], self._targets[rows]
        if not self._is_logistic:
            return targets - own, np.ones(len(own))
        chances = expit(own.clip(-MAX_LOGIT, MAX_LOGIT))
        weights = chances * (1 - chances)
        return (targets - chances) / weights, weights

    def _deviance(self, outputs: np.ndarray) -> float:
        """Of each row under the model that did not see it."""
        own = outputs[self._folds, np.arange(len(self._folds))]
        if self._is_logistic:
            return 2 * float(np.logaddexp(0, own * (1 - 2 * self._targets)).sum())
        return len(own) * math.log(np.mean((self._targets - own) ** 2) + 1e-6)


def _constant(features: np.ndarray) -> np.ndarray:
    return np.ones((len(features), 1))


def _steps(thresholds: dict[int, float], features: np.ndarray) -> np.ndarray:
    return 1.0 * (features.take([*thresholds], axis=1) > [*thresholds.values()])


def _products(
    scaling: Scaling, pairs: np.ndarray, steepness: Sequence[float], features: np.ndarray
) -> np.ndarray:
    """Of scores that level off, since two long tails would multiply into wild outputs."""
    used, places = np.unique(pairs, return_inverse=True)
    scores = scaling.scores(features).take(used, axis=1)
    bounded = [np.tanh(each * scores) for each in steepness]
    lefts, rights = ([each.take(side, axis=1) for each in bounded] for side in places.T)
    return np.hstack([left * right for left in lefts for right in rights])


def _folds(log: BanditLog) -> np.ndarray:
    """A short log has more. Each action's rounds are dealt out evenly, and a unit lies in one."""
    count = 10 if len(log) < 1000 else 5 if len(log) < 15_000 else 3 if len(log) < 50_000 else 2
    if (keys := unit_hashes(log)) is None:
        keys = mix(np.arange(1, len(log) + 1, dtype=np.uint64) + np.uint64(2**40))
    _, firsts, units = np.unique(keys, return_index=True, return_inverse=True)
    return log.actions[firsts].argsort(kind="stable").argsort()[units] % count


def _thinned(rows: np.ndarray) -> np.ndarray:
    return rows[np.sort(mix(rows.astype(np.uint64)).argsort()[:_MOST_ROWS])]


def _normalised(chances: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    chances = np.maximum(chances, _LEAST_CHANCE) * allowed
    return chances / chances.sum(axis=1, keepdims=True)


def _calibrated(chances: np.ndarray, played: np.ndarray) -> np.ndarray:
    """The share of plays among rounds of like chances, by isotonic regression.

    So a long run without a play gets next to no chance, however smooth the model. The model's own
    word counts for a few plays, so that a short run does not.
    """
    _, level, sizes = np.unique(chances, return_inverse=True, return_counts=True)
    edges = isotonic_regression(np.bincount(level, played) / sizes, weights=sizes).blocks
    block = edges.searchsorted(level, "right") - 1
    rounds, plays, expected = (np.bincount(block, each)[block] for each in (None, played, chances))
    prior = _PRIOR_PLAYS * rounds / np.maximum(plays, expected)
    return (plays + prior * chances) / (rounds + prior)

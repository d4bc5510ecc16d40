"""The first stage, where there are tokens: a sparse linear model, whose sums become features.

Each round's sums are from a fit that did not see it, and the later contexts' are from the earlier
ones alone. So the dense families neither trust those sums too much, nor are judged too kindly.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from reweigh.learning.default import losses
from reweigh.learning.default.linear import RidgeFamily, minimise, with_shared
from reweigh.learning.default.rounds import PooledRounds
from reweigh.learning.default.search import CONSTANT, Entry, Family, Fit, Holdout, Tuned
from reweigh.learning.default.workers import Workers
from reweigh.models.basis import NO_RAMPS, Basis, additive_basis, side_by_side, varying_columns
from reweigh.models.fitted import LayeredModel, Link, Model
from reweigh.models.screening import clear_tokens, excess, tied_squares
from reweigh.models.token_layer import TokenLayer
from reweigh.models.tokens import Tokens, marking

TOKENS = "tokens"
_FEWEST_CONTEXTS, _SAMPLED = 40, (12_000, 80_000)
_SCREENED_CELLS, _TUNED_CELLS = 400_000, 120_000
_MOST_COLUMNS, _MOST_RAMPS, _MOST_SHOWN = 128, 256, 16
_ALPHA, _CLEAR, _SURELY = 0.02, 3.0, 4.0
_STEPS, _TOLERANCE, _SHARPENINGS = 40, 0.1, 2
_FAR = 1e3  # beyond any sum

Pooling = Callable[[np.ndarray], PooledRounds]
"""Pools the rounds, with these further columns after the dense ones."""


@dataclass(frozen=True)
class Stack:
    layer: TokenLayer  # fitted on all rounds
    unseen: list[tuple[np.ndarray, TokenLayer]]  # rounds, and a layer that was not fitted on them
    marks: int = 0  # of its last columns, which only tell contexts apart, and are for no model
    model: Tuned | None = None  # the sparse model itself, as one of the widened rows

    def columns(self, tokens: Tokens) -> np.ndarray:
        rounds = np.concatenate([rounds for rounds, _ in self.unseen])
        columns = [layer.columns(tokens[rounds]) for rounds, layer in self.unseen]
        return np.vstack(columns)[rounds.argsort()]


class Refitted(Family):
    """A model that has been fitted on all rounds already."""

    def __init__(self, model: Model, pooled: PooledRounds) -> None:
        super().__init__(pooled)
        self._model = model

    def fit(
        self, pooled: PooledRounds, link: Link, penalty: float, start: Fit | None = None
    ) -> Fit:
        return Fit(self._model)


class TokenFamily(Family):
    """Linear in the tokens and in a basis, with a part that all actions share and one for each.

    `variances` has each token's prior for each action's part, and last for the shared one.
    """

    def __init__(
        self, basis: Basis, tokens: Tokens, variances: np.ndarray, pooled: PooledRounds
    ) -> None:
        self._basis, self._tokens = basis, tokens[pooled.openers()].in_single_precision()
        ramps = basis.expand(pooled.features, np.float32)
        self._centre, self._spread = ramps.mean(axis=0), np.sqrt(ramps.var(axis=0).sum() + 1e-12)
        ones = np.ones((len(ramps), 1), np.float32)
        self._dense = np.hstack([(ramps - self._centre) / self._spread, ones])
        # Each feature's tokens together get as much room as the basis does.
        owners, (rows, parts) = tokens.vocabulary.owners, (self._tokens.rows, self._tokens.parts)
        self._room = 1 / (np.bincount(owners, self._tokens.squares())[owners, None] + 1e-12)
        self._variances = variances
        # A word's n-grams come together, so each bends the loss as much as all of them do.
        bends = parts.T @ (rows.power(2).mean(axis=0) * parts.sum(axis=1))
        self._bends = np.append(bends, (self._dense**2).mean(axis=0))

    def penalties(self, link: Link) -> np.ndarray:
        return 4.0 ** np.arange(0 if link.kind == "competing" else 4, -8, -1)

    def fit(
        self, pooled: PooledRounds, link: Link, penalty: float, start: Fit | None = None
    ) -> Fit:
        penalties, step = self._penalties_and_steps(pooled, link, penalty)
        loss = losses.loss_of(pooled, link)[0]
        contexts = np.unique(pooled.context[pooled.weight > 0])
        tokens, dense, width = self._tokens[contexts], self._dense[contexts], self._tokens.width

        def objective(scaled: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = scaled.reshape(step.shape) * step
            weights, gradient = with_shared(parameters), penalties * parameters
            total = float(np.vdot(gradient, parameters)) / 2
            outputs = tokens.times(weights[:width]) + dense @ weights[width:]
            total += losses.to_slopes(outputs, contexts, loss, losses.NO_CURVATURE)
            pull = np.vstack([tokens.sums(outputs), dense.T @ outputs])
            gradient[:, :-1] += pull
            gradient[:, -1] += pull @ np.ones(pull.shape[1], np.float32)
            return total, (gradient * step).ravel()

        begun = np.zeros_like(step) if start is None else start.parameters / step
        scaled = minimise(objective, begun.ravel(), _STEPS, _TOLERANCE)
        weights = with_shared(parameters := scaled.reshape(step.shape) * step)
        slopes = weights[width:-1] / self._spread
        bias = weights[-1] - self._centre @ slopes
        return Fit(LayeredModel(self._basis, [slopes], [bias], link), parameters)

    def means(self, fit: Fit, contexts: slice) -> np.ndarray:
        assert isinstance(fit.model, LayeredModel)
        weights, width = with_shared(np.asarray(fit.parameters)), self._tokens.width
        outputs = self._tokens[contexts].times(weights[:width])
        return fit.model.link.means(outputs + self._dense[contexts] @ weights[width:])

    def _penalties_and_steps(
        self, pooled: PooledRounds, link: Link, penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        played = np.bincount(pooled.action, pooled.weight, pooled.n_actions)
        width = self._tokens.width
        variances = np.ones((len(self._bends), pooled.n_actions + 1))
        variances[:width], curvature = self._variances, np.append(played, played.sum())
        if link.kind == "competing":  # a shared part would move nothing
            variances[:, :-1], variances[:, -1], curvature[:] = 1, 0, 0.01 * played.sum()
        variances[:width] *= self._room
        penalties = penalty / (variances + 1e-9)
        penalties[-1] = 1
        steps = 1 / np.sqrt(np.outer(self._bends, curvature) + penalties)
        return penalties.astype(np.float32), steps.astype(np.float32)


def stacked(tokens: Tokens, pool: Pooling, workers: Workers) -> Stack | None:
    """None if the tokens are of no use. A feature that is only noise is left out altogether."""
    marks, none = marking(tokens.width), np.empty(0, dtype=int)
    pooled = pool(tokens.times(marks)).discounting_repeats(1.0)
    screened = workers.result(
        workers.submit(partial(_screened, tokens, _holdout(pooled, _SCREENED_CELLS)))
    )
    basis, variances, shown, plain = screened or (NO_RAMPS, marks[:, :0], none, CONSTANT)
    if len(used := np.flatnonzero(variances.any(axis=1))):
        if len(used) < tokens.width:  # so that noise does not make repeats look like new contexts
            kept = np.isin(np.arange(tokens.width), [*used, *shown])
            pooled = pool(tokens.times(marks * kept[:, None])).discounting_repeats(1.0)
        family = partial(TokenFamily, basis, tokens.only(used), variances[used])
        found = _Stacker(family, pooled, workers, tokens.width, used, shown).stack(plain)
        if found is not None:
            return found
    # Contexts that recur can be known by heart, though their tokens say nothing of new ones.
    recurs = 2 * pooled.n_contexts < len(tokens)
    layer = TokenLayer(marks if recurs else marks[:, :0], shown)
    everyone = [(np.arange(len(tokens)), layer)]
    return Stack(layer, everyone, layer.weights.shape[1]) if recurs or len(shown) else None


def _holdout(pooled: PooledRounds, cells: int) -> Holdout:
    """Of a sample that has about so many contexts times actions."""
    quarter = int(np.clip(cells // pooled.n_actions, *_SAMPLED)) // 4
    return Holdout(pooled.sample(3 * quarter, quarter))


def _screened(
    tokens: Tokens, holdout: Holdout
) -> tuple[Basis, np.ndarray, np.ndarray, Entry] | None:
    """From the earlier contexts: the dense basis, the tokens' priors, and those that stand out."""
    pooled = holdout.pooled
    if pooled.n_contexts < _FEWEST_CONTEXTS:
        return None
    dense, basis, plain = pooled.features[:, :-2], NO_RAMPS, CONSTANT
    if len(columns := np.sort(varying_columns(dense)[:_MOST_COLUMNS])):
        basis = additive_basis(dense, columns, _MOST_RAMPS)
        plain = Entry("additive", partial(RidgeFamily, basis))
    own, tokens = pooled.between(0, pooled.later), tokens[pooled.openers()[: pooled.later]]
    played = pooled.context[own], pooled.action[own]
    pulls = np.zeros((pooled.later, pooled.n_actions))
    pulls[played] = pooled.weight[own] * (
        pooled.reward[own] - holdout.tune(plain).all_means()[played]
    )
    shares = np.bincount(played[1], pooled.weight[own], pooled.n_actions) / pooled.weight[own].sum()
    variances = _variances(tied_squares(tokens, pulls, pooled.unit[: pooled.later]), shares)
    modifiers = None  # a pair's tokens are products already
    if pooled.n_actions > 1:
        level, modifiers = pulls.sum(axis=1, keepdims=True), dense[: pooled.later, columns]
        pulls = np.hstack([pulls - level * shares, level])
    shown = np.sort(clear_tokens(tokens, pulls, _MOST_SHOWN, _ALPHA, modifiers))
    return basis, variances[tokens.vocabulary.owners], shown, plain


def _variances(squares: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """For each feature, how much its tokens move each action's own part and the shared one.

    They are by the method of moments, and only their ratios count. All are 0 for mere noise.
    """
    by_action, together = squares[..., :-1], squares[..., -1:]
    apart, alone = by_action.sum(axis=2, keepdims=True), shares @ shares
    is_clear = np.any(
        [gap > _CLEAR * error for gap, error in map(excess, (apart, together))], axis=0
    )
    shared, doubt = (each.clip(0) / max(1 - alone, 1e-3) for each in excess(together - apart))
    usual, error = (each / alone for each in excess(apart))
    own, errors = (each / (shares**2 + 1e-12) for each in excess(by_action))
    usual, own = (usual - shared).clip(0), (own - shared).clip(0)
    own = (usual + error) * (own + 2 * errors) / (usual + 2 * errors)
    shared = shared + doubt
    return is_clear * np.hstack([own, shared]) / np.maximum(own.mean(axis=1, keepdims=True), shared)


@dataclass
class _Stacker:
    make_family: Callable[[PooledRounds], TokenFamily]
    pooled: PooledRounds
    workers: Workers
    width: int  # of all the tokens
    used: np.ndarray
    shown: np.ndarray

    def stack(self, plain: Entry) -> Stack | None:
        """None if the later contexts are predicted as well by `plain`, or if time runs out."""
        workers, pooled = self.workers, self.pooled
        if (best := workers.result(workers.submit(partial(self._best, plain)))) is None:
            return None
        family, link = self.make_family(pooled), best.entry.link
        contexts = np.arange(pooled.n_contexts)
        count = 4 if pooled.n_contexts * pooled.n_actions <= _SCREENED_CELLS else 2  # of folds
        dealt = np.unique(pooled.unit, return_inverse=True)[1] % count
        folds = np.where(contexts < pooled.later, dealt, count)

        def fit(kept: np.ndarray, start: Fit | None) -> Fit:
            some = replace(pooled, weight=pooled.weight * kept[pooled.context])
            return family.fit(some, link, best.penalty, start)

        # A fit that began at another's end would keep a trace of the rounds that it must not see.
        tasks: list[tuple[np.ndarray, Fit | None]] = [
            ((folds != fold) & (folds < count), None) for fold in range(count)
        ]
        tasks += [(folds < count, best.fit), (folds >= 0, best.fit)]
        futures = [workers.submit(partial(fit, *task)) for task in tasks]
        if len(fits := [*filter(None, map(workers.result, futures))]) < len(tasks):
            return None
        layers, models = zip(*map(self._split, fits), strict=True)
        of_round = folds[pooled.context[pooled.rounds.group]]
        unseen = [(np.flatnonzero(of_round == fold), layers[fold]) for fold in range(count + 1)]
        entry = Entry(TOKENS, partial(Refitted, models[-1]), link)
        return Stack(layers[-1], unseen, 0, replace(best, entry=entry, fit=Fit(models[-2])))

    def _best(self, plain: Entry) -> Tuned | None:
        """Where the actions clearly compete, no other link is tried."""
        holdout = _holdout(self.pooled, _TUNED_CELLS)
        pooled, family = holdout.pooled, self.make_family(holdout.pooled)

        def tune(link: Link) -> Tuned:
            return holdout.tune(Entry(TOKENS, self.make_family, link), family)

        (direct, *others), without = losses.plain_links(pooled), holdout.tune(plain)
        tuned = [tune(direct)]
        if pooled.n_actions > 1:
            # So many weights fit any earlier reward, so only the later ones can show the noise.
            later = pooled.take(np.arange(pooled.later, pooled.n_contexts))
            link = losses.first_competing_link(later, tuned[0].means)
            for _ in range(_SHARPENINGS):
                tuned.append(rival := tune(link))
                if holdout.lead(rival.means, without.means) < _CLEAR:
                    break
                link = losses.refined_competing_link(link, later, rival.means)
        if holdout.lead(holdout.best(tuned).means, tuned[0].means) < _SURELY:
            tuned += map(tune, others)
        best = holdout.best(tuned)
        return best if holdout.risk(best.means) < holdout.risk(without.means) else None

    def _split(self, fit: Fit) -> tuple[TokenLayer, LayeredModel]:
        """Its sums of tokens, and the rest of it as a model of the rows with those.

        Unless the actions compete, the sums' mean is a column apart, since it favours none.
        """
        model, count = fit.model, self.pooled.n_actions
        assert isinstance(model, LayeredModel)
        weights, adding = np.zeros((self.width, count), np.float32), np.eye(count)
        weights[self.used] = with_shared(np.asarray(fit.parameters))[: len(self.used)]
        if count > 1 and model.link.kind != "competing":
            level = weights.mean(axis=1, keepdims=True)
            weights = np.hstack([weights - level, level])
            adding = np.vstack([adding, np.ones(count)])
        first, far = self.pooled.features.shape[1] - 2 + len(self.shown), np.full(len(adding), _FAR)
        basis = side_by_side(model.basis, Basis(first + np.arange(len(far)), -far, far, 2 * far))
        rest = replace(model, basis=basis, weights=[np.vstack([model.weights[0], adding])])
        return TokenLayer(weights, self.shown), rest

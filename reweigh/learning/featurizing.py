"""Which of a log's possible features a learner gets, as the rounds that it learns from show.

A date has several parts and a text thousands of tokens, and each column of noise costs a learner
something. So these get a dense column only where they bear on the rewards.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from reweigh.data.columns import Columns, select_columns
from reweigh.data.dates import UNIX_TIMES
from reweigh.data.kinds import BOTH, CODE, DATE, FEWEST_CODES, MAX_LEVELS, NUMBER, kind_of_numbers
from reweigh.data.log import BanditLog, columns_of, header_of
from reweigh.data.places import offers_of
from reweigh.data.units import centred
from reweigh.data.views import evenly_spaced
from reweigh.models.basis import Scaling
from reweigh.models.features import Feature, NumberFeature
from reweigh.models.featurizer import Featurizer
from reweigh.models.pairs import PairFeaturizer, Pairs, context_keys, named_count
from reweigh.models.screening import (
    bins_of,
    chance_of_ranges,
    chance_together,
    is_rough,
    telling_tokens,
)
from reweigh.models.token_features import (
    MISSING,
    TREND,
    CodeFeature,
    DateFeature,
    Limits,
    ListFeature,
)
from reweigh.models.tokens import Tokens
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.support import supported

_MOST_ROUNDS, _MOST_CELLS, _FEWEST_ROUNDS = 60_000, 3_000_000, 20
_MOST_ADJUSTED, _MOST_SHOWN_CELLS, _COMMONEST = 64, 20_000_000, 16
_ALPHA, _SET_ALPHA, _TIME_ALPHA = 0.05, 0.01, 0.0005
_PROBED, _HARDLY_ANY, _WAVES = 4000, 0.01, 4

IsPrior = Callable[[str], bool]
"""Whether the parts of the log's time, which has this name, look as if they preceded the action."""


class Screen:
    """A sample of a log, and what each round says of which action is the better."""

    def __init__(self, log: BanditLog, featurizer: PairFeaturizer) -> None:
        self._whole, self._featurizer = len(log), featurizer
        cells = min(log.n_actions, 300) + len(featurizer.contexts.names) // 4
        self._log = evenly_spaced(log, min(_MOST_ROUNDS, _MOST_CELLS // cells))
        self._columns, self._offers = columns_of(self._log), offers_of(self._log)
        self._stated = header_of(log).kinds

    def featurizer(self, shown: int | None, is_prior: IsPrior, with_time: bool) -> PairFeaturizer:
        """With up to so many tokens `shown`. None is for the default learner, which reads all."""
        contexts, actions = self._featurizer.contexts, self._featurizer.actions
        time, numbers = self._time() if with_time else None, self._doubtful_numbers(shown)
        kinds = {*contexts.kinds.values(), *(actions.kinds.values() if actions else ())}
        has_tokens = contexts.has_tokens or (actions and actions.has_tokens)
        has_dates = time or any(kind.endswith(DATE) for kind in kinds)
        has_choices = has_dates or numbers or (shown and has_tokens) or _few_tokens(contexts)
        if len(self._log) < _FEWEST_ROUNDS or not has_choices:
            return self._featurizer
        pairs = self._featurizer.pairs(self._columns, self._offers)
        left, dense = self._residuals(pairs), pairs.contexts
        most, known = min(shown or 0, _MOST_SHOWN_CELLS // self._whole), self._featurizer.known
        if actions is not None:
            rows = self._offers.rows[np.arange(len(left)), self._log.actions]
            played = self._offers.catalogue.features[rows]
            actions = _with_telling_parts(actions, played, left, dense)
            if most and (tokens := actions.tokens(played)) is not None:
                telling = telling_tokens(tokens, left, most, _ALPHA, dense)
                actions = actions.showing(np.union1d(telling, actions.commonest(_COMMONEST)))
            pairs = PairFeaturizer(contexts, known, actions).pairs(self._columns, self._offers)
        effects, unweighted = self._effects(pairs, left)
        # A model of the rewards needs what moves their level too. A policy class does not.
        pulls = effects if shown else np.hstack([unweighted, left])
        contexts = _with_telling_parts(contexts, self._columns, pulls, dense)
        features = [*self._with_codes(contexts, numbers, dense, unweighted)]
        features += self._own_time(time, dense, effects, shown is None, is_prior) if time else []
        contexts = Featurizer(features)
        few = _few_tokens(contexts)
        if (most or few) and (tokens := contexts.tokens(self._columns)) is not None:
            chosen = _telling_sets(tokens, few, pulls, dense)
            chosen += [telling_tokens(tokens, effects, most, _ALPHA, dense)] if most else []
            contexts = contexts.showing(np.unique([t for each in chosen for t in each]))
        return PairFeaturizer(contexts, known, actions)

    def _residuals(self, pairs: Pairs) -> np.ndarray:
        """Of the rewards, in one column, beyond a line in the context and each action's mean."""
        rewards, actions = self._log.rewards, self._log.actions
        left = rewards / (np.abs(rewards).max() or 1)
        left = centred(actions, left) if pairs.by_label else left
        return _beyond(left[:, None], pairs.contexts)

    def _effects(self, pairs: Pairs, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each residual, times how its action differs from its offer. The first is also weighted,
        so that its mean is the same under any logger."""
        log, sizes = self._log, pairs.mask.sum(axis=1, keepdims=True)
        if grid := header_of(log).grid:  # a few slow waves, since neighbouring amounts earn alike
            waves = np.cos(np.pi * np.outer(grid.positions, np.arange(1, _WAVES + 1)))
            gaps = waves[log.actions] - waves.mean(axis=0)
        elif pairs.by_label:
            common = np.argsort(-np.bincount(log.actions), kind="stable")[:300]
            gaps = (log.actions[:, None] == common) - pairs.mask[:, common] / sizes
        else:
            pairs = pairs.widened(np.empty(0, dtype=int), named_count(pairs, log.actions))
            gaps = pairs.features[pairs.at(log.actions)] - pairs.sums(pairs.mask / sizes)
            gaps = gaps[:, :_MOST_ADJUSTED]
        return left * gaps / (log.propensities[:, None] * sizes), left * gaps

    def _doubtful_numbers(self, shown: int | None) -> list[str]:
        """The columns of whole numbers that are codes only if the rewards go by them as by codes.

        The default learner judges for itself those that look like codes.
        """
        kinds, found = self._featurizer.contexts.kinds, []
        for name, values in zip(self._columns.names, self._columns.matrix.T, strict=True):
            if kinds[name] == NUMBER + BOTH + CODE:
                found += [name] * (shown is not None)
            elif kinds[name] == NUMBER and name not in self._stated and not (values % 1 > 0).any():
                found += [name] * (FEWEST_CODES <= len(np.unique(values)) <= len(values) / 10)
        return found

    def _with_codes(
        self, contexts: Featurizer, names: list[str], dense: np.ndarray, pulls: np.ndarray
    ) -> Iterator[Feature]:
        # A context that repeats would make any of its numbers look like a code.
        keys = context_keys(dense) + self._log.actions.astype(np.uint64)
        once = np.unique(keys, return_index=True)[1]
        for feature in contexts.features:
            if (name := feature.name) not in names:
                yield feature
            elif isinstance(feature, NumberFeature):
                yield feature
                if is_rough((values := self._columns[name])[once], pulls[once]):
                    yield replace(CodeFeature.fit(name, values, None, Limits()), flag_missing=False)

    def _time(self) -> Columns | None:
        """The log's own, if that is a date and no mere count."""
        name = header_of(self._log).roles.time
        if name is None or (times := self._columns.extras.get(name)) is None:
            return None
        column = select_columns([name], self._columns)
        if times.dtype.kind == "M":
            is_recent = (column[name] > UNIX_TIMES[0]) & (column[name] < UNIX_TIMES[1])
            return column if is_recent.all() else None
        return column if kind_of_numbers(column[name]).endswith(DATE) else None

    def _own_time(
        self, time: Columns, dense: np.ndarray, effects: np.ndarray, trend: bool, is_prior: IsPrior
    ) -> list[DateFeature]:
        """Its parts that surely change the actions' effects, beyond what the features do."""
        (name,), values, kept = time.names, time.matrix[:, 0], []
        effects = _beyond(effects, dense)
        for part in DateFeature.fit(name, values, None, None):
            numbers = part.numbers(part.seconds(values, None))
            if part.part != MISSING and (trend or part.part != TREND):
                kept += [replace(part, is_own=True)] * (
                    chance_of_ranges(numbers, effects, dense) < _TIME_ALPHA
                )
            if part.part == TREND:  # in a short log, it would pass for a cycle
                effects = _beyond(effects, bins_of(numbers).toarray())
        return kept if kept and is_prior(name) else []


def showing_support(featurizer: PairFeaturizer, log: BanditLog) -> PairFeaturizer:
    """With the tokens too that tell where an action lacks support."""
    if (tokens := (contexts := featurizer.contexts).tokens(columns_of(log))) is None:
        return featurizer
    telling = telling_tokens(tokens, 1.0 * supported(log), _MOST_ADJUSTED, _ALPHA)
    return PairFeaturizer(contexts.showing(np.union1d(contexts.shown, telling)), featurizer.known)


def from_now_on(policy: LearnedPolicy, log: BanditLog) -> LearnedPolicy:
    """With the trend in the log's own time held at its end, as all later rounds have it.

    Its cycles are held too if they hardly change what it plays, so that it does not need a time.
    """
    featurizer = policy.featurizer
    if not (times := featurizer.contexts.times):
        return policy
    last = select_columns([*times], columns_of(log[-1:])).matrix[0]

    def holding(cycles: bool) -> LearnedPolicy:
        features = [
            replace(each, held=float(each.seconds(last, None)[0]))
            if isinstance(each, DateFeature) and each.is_own and (cycles or each.part == TREND)
            else each
            for each in featurizer.contexts.features
        ]
        return replace(policy, featurizer=featurizer.with_contexts(Featurizer(features)))

    timed, timeless, sample = holding(False), holding(True), evenly_spaced(log, _PROBED)
    ours, theirs = (
        each.offered(columns_of(sample), offers_of(sample)).scored().scores.argmax(axis=1)
        for each in (timed, timeless)
    )
    return timed if (ours != theirs).mean() > _HARDLY_ANY else timeless


def _with_telling_parts(
    featurizer: Featurizer, columns: Columns, pulls: np.ndarray, dense: np.ndarray
) -> Featurizer:
    """Without the parts of dates that say nothing."""

    def tells(part: DateFeature) -> bool:
        numbers = Featurizer([part]).transform(columns)[:, 0]
        return chance_of_ranges(numbers, pulls, dense) < _ALPHA

    kept = [
        each
        for each in featurizer.features
        if not isinstance(each, DateFeature) or each.part == MISSING or tells(each)
    ]
    return Featurizer(kept)


def _few_tokens(featurizer: Featurizer) -> list[np.ndarray]:
    """A code's levels or a list's items, for each that has no more than a category may have."""
    found, kinds = [], featurizer.kinds
    for place, each in enumerate(featurizer.features):
        if isinstance(each, CodeFeature | ListFeature) and BOTH not in kinds[each.name]:
            own = np.flatnonzero(featurizer.vocabulary.owners == place)
            found.append(own[: each.n_levels] if isinstance(each, CodeFeature) else own)
    return [each for each in found if 0 < len(each) <= MAX_LEVELS]


def _telling_sets(
    tokens: Tokens, sets: list[np.ndarray], pulls: np.ndarray, dense: np.ndarray
) -> list[np.ndarray]:
    """Those that bear on the pulls, by themselves, with a feature, or with each other."""
    modifiers = np.hstack([dense, *(tokens.flags(each[:_COMMONEST]).toarray() for each in sets)])
    return [s for s in sets if chance_together(tokens.flags(s), pulls, modifiers) < _SET_ALPHA]


def _beyond(targets: np.ndarray, features: np.ndarray) -> np.ndarray:
    """What a line in the first of these features leaves."""
    features = features[:, : min(_MOST_ADJUSTED, len(features) // 10)]
    design = np.column_stack([Scaling.fit(features).scores(features), np.ones(len(features))])
    gram = design.T @ design + np.eye(design.shape[1])
    return targets - design @ np.linalg.solve(gram, design.T @ targets)

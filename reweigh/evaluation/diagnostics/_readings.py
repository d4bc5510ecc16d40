"""The tests of features, on what a learner could read out of a text, a list, a code or a date.

Such a column's values seldom repeat, so its common levels show nothing. Half of the rounds find the
tokens, and the sums of tokens, that best tell the reward and the action. The other half test those
as they would any number.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from reweigh.data.candidates import Catalogue
from reweigh.data.columns import Columns, select_columns
from reweigh.data.extras import fixed_lots
from reweigh.data.kinds import CATEGORY, CODE, MAX_LEVELS, NUMBER, Kinds, kinds_of
from reweigh.data.rounds import Rounds
from reweigh.evaluation.diagnostics._features import (
    Dependent,
    FeatureTests,
    dependent_action_features,
    feature_tests,
)
from reweigh.evaluation.diagnostics._sampling import Sample
from reweigh.models.featurizer import Featurizer
from reweigh.models.screening import chance_together, chances, is_rough
from reweigh.models.token_features import MISSING, DateFeature
from reweigh.models.tokens import Tokens, one_a_row, token_ridge

_FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_CANDIDATES = 40, 24_000, 50_000
_ACTIONS, _SUREST, _HEAVIEST, _HINT = 3, 2, 10.0, 0.1


def all_feature_tests(
    sample: Sample, n_actions: int, alpha: float, stated: Kinds, unvouched: Collection[str] = ()
) -> FeatureTests:
    """`feature_tests`, of the columns as they are and as they can be read."""
    tests = [feature_tests(sample, n_actions, alpha, unvouched)]
    if sample.rounds.size < _FEWEST_ROUNDS or not sample.contexts.names:
        return tests[0]
    order = fixed_lots(sample.rounds.size).argsort()[:_MOST_ROUNDS]
    found, tested = np.sort(order[::2]), np.sort(order[1::2])
    targets = _targets(sample.rounds.take(found))
    if readable := _like_codes(sample.contexts[found], targets) | _readable(
        sample.contexts, stated
    ):
        featurizer = Featurizer.fit(select_columns([*readable], sample.contexts[order]), readable)
        if (parts := _date_parts(featurizer, sample.contexts)).names:
            tests.append(
                feature_tests(sample._replace(contexts=parts), n_actions, alpha, unvouched)
            )
        columns = []
        for name, tokens in _tokens(featurizer, sample.contexts[np.append(found, tested)]):
            summaries = _summaries(tokens[: len(found)], targets, tokens[len(found) :])
            columns += [(name, each) for each in summaries.T]
        if columns:
            half = Sample(
                sample.rounds.take(tested),
                sample.parts[tested],
                _table(columns),
                sample.numbers[tested],
            )
            tests.append(feature_tests(half, n_actions, alpha, unvouched))
    telling = dict.fromkeys(name for each in tests for name in each.telling)
    return FeatureTests(_one_each([one for each in tests for one in each.dependent]), [*telling])


def all_dependent_action_features(
    rounds: Rounds, catalogue: Catalogue, alpha: float, stated: Kinds
) -> list[Dependent]:
    """Likewise for the candidates. A sum of tokens is to tell the played one from the others."""
    dependent = dependent_action_features(rounds, catalogue, alpha)
    if (
        rounds.offers is None
        or catalogue.is_fixed
        or not (readable := _readable(catalogue.features, stated))
    ):
        return dependent
    rounds = rounds.take(slice(None, None, rounds.offers.size // _MOST_CANDIDATES + 1))
    assert rounds.offers is not None
    used, offers = np.unique(np.append(rounds.offers, -1), return_inverse=True)
    table, offers = catalogue.features[used[1:]], offers[:-1].reshape(rounds.offers.shape) - 1
    featurizer = Featurizer.fit(select_columns([*readable], table), readable)
    parts = _date_parts(featurizer, table)
    columns = [*zip(parts.names, parts.matrix.T, strict=True)]
    round_of, place = np.nonzero(offers[::2] >= 0)
    is_played = place == rounds.actions[::2][round_of]
    weights = (is_played / rounds.propensities[::2][round_of]).clip(max=_HEAVIEST * len(offers.T))
    for name, tokens in _tokens(featurizer, table):
        summaries = _summaries(tokens[offers[::2][round_of, place]], weights[:, None], tokens)
        columns += [(name, each) for each in summaries.T]
    if columns:
        read = replace(catalogue, actions=catalogue.actions[used[1:]], features=_table(columns))
        dependent += dependent_action_features(
            rounds._replace(offers=offers).take(slice(1, None, 2)), read, alpha
        )
    return _one_each(dependent)


def _readable(columns: Columns, stated: Kinds) -> dict[str, str]:
    """The kinds of those columns of which a learner makes more than a number or a few levels."""
    return {
        name: kind
        for name, kind in kinds_of(columns, stated).items()
        if kind != NUMBER
        if kind != CATEGORY
        or len(np.unique(columns.matrix[:, columns.names.index(name)])) > MAX_LEVELS
    }


def _like_codes(columns: Columns, targets: np.ndarray) -> dict[str, str]:
    """The numbers whose single values may say what their ranges do not, as a status's do."""
    found = {}
    for name, values in zip(columns.names, columns.matrix.T, strict=True):
        if name not in columns.categories and 2 < len(seen := np.unique(values)) <= len(values) / 3:
            levels = one_a_row(seen.searchsorted(values), len(seen))
            if chance_together(levels, targets[:, 1:]) < _HINT or is_rough(values, targets[:, :1]):
                found[name] = CODE
    return found


def _date_parts(featurizer: Featurizer, contexts: Columns) -> Columns:
    parts = [f for f in featurizer.features if isinstance(f, DateFeature) and f.part != MISSING]
    matrix = Featurizer(parts).transform(contexts) if parts else np.empty((len(contexts), 0))
    return Columns(matrix, [part.name for part in parts])


def _tokens(featurizer: Featurizer, contexts: Columns) -> list[tuple[str, Tokens]]:
    found = (
        (f.name, Featurizer([f]).tokens(contexts))
        for f in featurizer.features
        if not isinstance(f, DateFeature)
    )
    return [(name, tokens) for name, tokens in found if tokens is not None]


def _targets(rounds: Rounds) -> np.ndarray:
    """The reward, and how far each of the commonest actions was played beyond its chance."""
    plays = np.bincount(rounds.actions)
    common = np.argsort(-plays, kind="stable")[: 1 if len(plays) == 2 else _ACTIONS]
    weights = np.minimum(1 / rounds.propensities, _HEAVIEST * len(plays))[:, None]
    rewards = rounds.rewards / (np.abs(rounds.rewards).max() or 1)
    return np.column_stack([rewards, (rounds.actions[:, None] == common) * weights])


def _summaries(known: Tokens, targets: np.ndarray, others: Tokens) -> np.ndarray:
    """For the `others`: a prediction of each target, and the tokens that go most surely with it."""
    whole = np.flatnonzero(known.vocabulary.is_whole)
    targets, flags = targets - targets.mean(axis=0), known.flags(whole)
    sums = others.times(token_ridge(known, targets, np.ones((len(known), 1)), 1.0))
    surest = [
        whole[chances(flags, target[:, None]).argsort(kind="stable")[:_SUREST]]
        for target in targets.T
    ]
    return np.hstack([sums, others.flags(np.unique(surest)).toarray()])


def _table(columns: list[tuple[str, np.ndarray]]) -> Columns:
    """Several of its columns bear one name."""
    names, values = zip(*columns, strict=True)
    return Columns(np.column_stack(values), names)


def _one_each(dependent: list[Dependent]) -> list[Dependent]:
    """A column is an outcome if any reading plainly is one, and harmless only if all are."""
    found: dict[str, Dependent] = {}
    for each in sorted(dependent, key=lambda each: -each.surprise):
        surest = found.setdefault(each.name, each)
        found[each.name] = surest._replace(
            is_outcome=surest.is_outcome or (each.is_outcome and not each.is_harmless),
            is_harmless=surest.is_harmless and each.is_harmless,
        )
    return [*found.values()]

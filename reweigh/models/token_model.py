"""The reward model that adds tokens to another, for what that one leaves."""

import numpy as np
from scipy.sparse import csr_array, vstack

from reweigh.data.extras import fixed_lots
from reweigh.models.forecast import Forecast, OfflineModel
from reweigh.models.pairs import Pairs
from reweigh.models.tokens import Tokens, one_a_row, token_ridge

_FEWEST_ROWS, _MOST_ROWS, _MOST_ACTIONS = 100, 40_000, 50  # of which each has weights of its own
_PENALTIES = 64.0 / 4 ** np.arange(6)
_WORTH = 6.0  # the held-out deviance that a ridge must gain


class WithTokens(OfflineModel):
    """For each wide feature, one ridge for all the actions, and then one for each.

    A ridge is kept only if it predicts rounds that it did not see.
    """

    def __init__(self, dense: OfflineModel, n_actions: int) -> None:
        self._dense, self._n_actions, self._kept = dense, n_actions, 0
        self._rounds: list[tuple[Pairs, np.ndarray, np.ndarray]] = []
        self._weights: np.ndarray | None = None

    @property
    def parameters(self) -> int:
        return self._dense.parameters

    def add(self, pairs: Pairs, places: np.ndarray, rewards: np.ndarray) -> None:
        self._dense.add(pairs, places, rewards)
        if room := _MOST_ROWS - self._kept:
            self._rounds.append((pairs[:room], places[:room], rewards[:room]))
            self._kept += min(len(pairs), room)

    def refit(self) -> None:
        self._dense.refit()
        self.fitted_range = self._dense.fitted_range
        if self._kept < _FEWEST_ROWS:
            return
        pairs, places, rewards = zip(*self._rounds, strict=True)
        played, tokens = np.concatenate(places), _joined([p.tokens for p in pairs if p.tokens])
        means = np.vstack([self._dense.forecast(each).means for each in pairs])
        left = np.concatenate(rewards) - means[np.arange(len(played)), played]
        self._weights = np.zeros((tokens.width, self._n_actions))
        for groups in [0 * played, played][: 1 + (self._n_actions <= _MOST_ACTIONS)]:
            members = groups[:, None] == np.arange(self._n_actions if groups is played else 1)
            for columns, own in tokens.by_owner():
                self._weights[columns] += (weights := _tuned(own, left, members))
                left = left - own.times(weights)[members]

    def forecast(self, pairs: Pairs) -> Forecast:
        means = self._dense.forecast(pairs).means
        if self._weights is not None and pairs.tokens is not None:
            means = means + pairs.tokens.times(self._weights)
        return Forecast.of_means(means)


def _joined(blocks: list[Tokens]) -> Tokens:
    rows, width = csr_array(vstack([each.rows @ each.parts for each in blocks])), blocks[0].width
    return Tokens(rows, one_a_row(np.arange(width), width), blocks[0].vocabulary)


def _tuned(tokens: Tokens, left: np.ndarray, members: np.ndarray) -> np.ndarray:
    """A ridge for each group's `members`, or zeros. A quarter of the rows choose the penalty."""
    is_held = fixed_lots(len(left)) % np.uint64(4) == 0
    held, fitted, targets = tokens[is_held], 1.0 * (members & ~is_held[:, None]), left[:, None]
    errors = [float(left[is_held] @ left[is_held])]
    for penalty in _PENALTIES:
        means = held.times(token_ridge(tokens, targets, fitted, penalty))[members[is_held]]
        errors.append(float(((left[is_held] - means) ** 2).sum()))
        if errors[-1] > errors[-2]:
            break
    if not min(errors) < errors[0] * (1 - _WORTH / len(held)):
        return np.zeros((tokens.width, members.shape[1]))
    return token_ridge(tokens, targets, 1.0 * members, _PENALTIES[np.argmin(errors) - 1])

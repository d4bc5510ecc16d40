"""The reward models that estimates and scores lean on by default: ridge on standard scores."""

import math
from abc import abstractmethod

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.data.columns import Columns, Contexts
from reweigh.models.basis import Scaling
from reweigh.models.featurizer import Featurizer
from reweigh.models.forecast import Forecast, OfflineModel
from reweigh.models.pairs import Pairs
from reweigh.models.ridge import Ridge

_REACH = 10.0  # in standard deviations; one wild feature must not make one wild prediction
_ROWS_AT_ONCE, _CELLS_AT_ONCE, _NARROW = 4096, 2**17, 32


class DesignMatrix(Featurizer):
    """Gives a constant and standard scores, which are added up in turn if there are too many.

    It takes the columns of `plain`, and its scaling from the rows of `sample`, never from rewards.
    """

    def __init__(self, plain: Featurizer, sample: Columns, max_width: int) -> None:
        room = max_width - 1
        super().__init__(plain.features if room > 0 else ())
        scaling = Scaling.fit(super().transform(sample), _REACH)
        self.width = 1 + min(len(scaling.column), room)
        crowding = max(len(scaling.column) / max(room, 1), 1)
        self._scaling = scaling._replace(scale=scaling.scale * math.sqrt(crowding))

    def transform(self, contexts: Contexts) -> np.ndarray:
        columns = self.select(contexts)
        if self.width == 1:
            return np.ones((len(columns), 1))
        rows = np.empty((len(columns), self.width))
        used, centre, scale, reach = self._scaling
        step = max(_CELLS_AT_ONCE // len(self.names), _ROWS_AT_ONCE)
        for start in range(0, len(columns), step):
            part = slice(start, start + step)
            encoded = super().transform(columns[part])
            encoded = encoded if len(used) == encoded.shape[1] else encoded.take(used, axis=1)
            _fill_design(encoded, centre, 1 / scale, reach, rows[part])
        return rows


@compiled(fastmath={"nnan", "nsz"})
def _fill_design(
    encoded: np.ndarray, centre: np.ndarray, factor: np.ndarray, reach: float, rows: np.ndarray
) -> None:
    """A constant, and standard scores that are dealt out among the other columns of `rows`."""

    def score(row: int, j: int) -> float:
        return min(max((encoded[row, j] - centre[j]) * factor[j], -reach), reach)

    room = rows.shape[1] - 1
    for row in range(len(rows)):
        rows[row, 0] = 1
        for j in range(room):
            rows[row, j + 1] = score(row, j)
    for row in range(len(rows) if len(centre) > room else 0):
        for j in range(room, len(centre)):
            rows[row, j % room + 1] += score(row, j)


class LinearModel(OfflineModel):
    """Its first column is a constant. It knows how uncertain any sum of its forecasts is."""

    def __init__(self, penalty: np.ndarray, groups: int) -> None:
        self._ridge = Ridge(penalty, groups)
        self._coefficients = np.zeros((groups, len(penalty)))
        self._origin: float | None = None  # so that a large common offset costs no digits
        self._seen = (math.inf, -math.inf)

    @property
    def parameters(self) -> int:
        """Of the actions that were played."""
        return int(np.count_nonzero(self._ridge.grams[:, 0, 0])) * self._coefficients.shape[1]

    def add(self, pairs: Pairs, places: np.ndarray, rewards: np.ndarray) -> None:
        if self._origin is None:
            self._origin = float(rewards[0])
        self._seen = min(self._seen[0], rewards.min()), max(self._seen[1], rewards.max())
        self._add(pairs, places, rewards - self._origin)

    def merge(self, later: "LinearModel") -> "LinearModel":
        """Take in the rounds that another has been given. Both must have had some."""
        assert self._origin is not None and later._origin is not None
        shift = np.eye(1, self._coefficients.shape[1])[0] * (self._origin - later._origin)
        self._ridge.merge(later._ridge.of_residuals(shift, self._ridge.penalty))
        self._seen = min(self._seen[0], later._seen[0]), max(self._seen[1], later._seen[1])
        return self

    def refit(self) -> None:
        self._coefficients = self._ridge.solve(self._prior()).coefficients()
        self._coefficients[:, 0] += self._origin or 0.0
        self.fitted_range = self._seen

    @abstractmethod
    def direction(self, pairs: Pairs, shares: np.ndarray) -> np.ndarray:
        """How the sum of these shares of the forecasts turns on the coefficients."""

    def leverage(self, direction: np.ndarray) -> float:
        """The variance of direction · coefficients, for noise of variance 1."""
        return self._ridge.leverage(direction)

    @abstractmethod
    def _add(self, pairs: Pairs, places: np.ndarray, targets: np.ndarray) -> None: ...

    def _prior(self) -> np.ndarray | None:
        return None


class ActionRidge(LinearModel):
    """Each action's coefficients are shrunk towards those of one fit to all the actions."""

    def __init__(self, width: int, n_actions: int) -> None:
        super().__init__(np.array([1.0] + [width] * (width - 1)), n_actions)

    def forecast(self, pairs: Pairs) -> Forecast:
        return Forecast.of_means(pairs.contexts @ self._coefficients.T.copy())

    def at(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The mean of one action in each context."""
        return np.vecdot(rows, self._coefficients[actions])

    def direction(self, pairs: Pairs, shares: np.ndarray) -> np.ndarray:
        rows = pairs.contexts
        return shares.T @ (rows if len(shares) > 1 else rows.sum(0, keepdims=True))

    def _add(self, pairs: Pairs, places: np.ndarray, targets: np.ndarray) -> None:
        add = self._ridge.add_narrow if pairs.contexts.shape[1] <= _NARROW else self._ridge.add
        add(pairs.contexts, targets, places)

    def _prior(self) -> np.ndarray:
        penalty = self._ridge.penalty.copy()
        penalty[0, 0] = 0  # a free intercept, so that shifting the rewards changes nothing
        return self._ridge.pooled(penalty).solve().coefficients()[0]


class PairRidge(LinearModel):
    """One model for all candidates, on every product of a context's and a candidate's columns."""

    def __init__(self, left: int, right: int) -> None:
        # A term's penalty is the number of its kind, and the intercept has none.
        penalties = np.full((left, right), float(left * right))
        penalties[0], penalties[:, 0], penalties[0, 0] = right, left, 0
        super().__init__(penalties.ravel(), 1)

    def forecast(self, pairs: Pairs) -> Forecast:
        weights = self._coefficients.reshape(pairs.contexts.shape[1], -1)
        return Forecast.of_means(pairs.products(pairs.contexts @ weights))

    def direction(self, pairs: Pairs, shares: np.ndarray) -> np.ndarray:
        return (pairs.contexts.T @ pairs.sums(shares)).reshape(1, -1)

    def _add(self, pairs: Pairs, places: np.ndarray, targets: np.ndarray) -> None:
        played = pairs.at(places)
        for start in range(0, len(pairs), _ROWS_AT_ONCE):
            own = slice(start, start + _ROWS_AT_ONCE)
            terms = pairs.contexts[own, :, None] * pairs.features[played[own], None]
            self._ridge.add(terms.reshape(len(terms), -1), targets[own])

"""A Bayesian linear model for each action, kept as sums of squares."""

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtrs

from reweigh._support.compiling import compiled
from reweigh._support.validation import require_cells

_LANES = 64  # rows solved side by side


class Posteriors:
    """With LL' the precision and r the moments, a row x has the mean (L⁻¹x)·(L⁻¹r).

    L is triangular, so the first k terms of that sum are the model on the first k columns alone.
    """

    def __init__(self, n_actions: int, penalty: np.ndarray) -> None:
        """`penalty` is the coefficients' prior precision, for noise of variance 1."""
        width = len(penalty)
        require_cells(2 * n_actions * width, width, "the agent's reward models")
        self.penalty = penalty
        self.grams, self.moments = np.zeros((n_actions, width, width)), np.zeros((n_actions, width))
        self._roots, self._rotated = np.zeros_like(self.grams), np.zeros_like(self.moments)
        self._stale = np.ones(n_actions, dtype=bool)

    def add(
        self,
        design: np.ndarray,
        actions: np.ndarray,
        targets: np.ndarray,
        discount: float = 1.0,
        weights: np.ndarray | float = 1.0,
    ) -> None:
        """Each round multiplies the weights of those before it by `discount`. The prior stays."""
        if discount < 1:
            self.grams *= discount ** len(actions)
            self.moments *= discount ** len(actions)
            self._stale[:] = True
        roots = np.sqrt(weights * discount ** np.arange(len(actions))[::-1])
        for action in np.unique(actions):
            own = actions == action
            rows = design[own] * roots[own, None]
            self.grams[action] += rows.T @ rows
            self.moments[action] += (targets[own] * roots[own]) @ rows
            self._stale[action] = True

    def solve(self, prior: np.ndarray | None = None) -> None:
        """Bring `forecast` up to date. It is then of the departures from `prior` coefficients."""
        moments = self.moments if prior is None else self.moments - self.grams @ prior
        for action, moment in enumerate(moments):
            if self._stale[action]:
                self._roots[action] = _root(self.grams[action] + self.penalty)
            self._rotated[action] = dtrtrs(self._roots[action].T, moment, trans=1)[0]
        self._stale[:] = False

    def coefficients(self) -> np.ndarray:
        pairs = zip(self._roots, self._rotated, strict=True)
        return np.array([dtrtrs(root.T, rotated)[0] for root, rotated in pairs])

    def forecast(self, design: np.ndarray, widths: list[int]) -> np.ndarray:
        """Means and leverages of the models on so many columns: shape (2, widths, rows, K)."""
        out = np.empty((2, len(widths), len(design), len(self.grams)))
        _substitute(self._roots, self._rotated, design, np.array(widths), out)
        return out

    def played_means(
        self, design: np.ndarray, actions: np.ndarray, widths: list[int]
    ) -> np.ndarray:
        """The means of `forecast` for one action a row, at far less cost: shape (widths, rows)."""
        means = np.empty((len(widths), len(design)))
        for action in np.unique(actions):
            own, upper = actions == action, self._roots[action].T
            kept = np.arange(len(upper))[:, None] < widths
            coefficients = dtrtrs(upper, self._rotated[action, :, None] * kept)[0]
            means[:, own] = (design[own, : len(upper)] @ coefficients).T
        return means

    def narrowed(self, width: int, prior: np.ndarray, firmness: float) -> "Posteriors":
        """Models on the first so many columns, of what `prior` coefficients on all leave."""
        penalty = self.penalty[:width, :width].copy()
        penalty[1:] *= firmness
        narrow = Posteriors(len(self.grams), penalty)
        narrow.grams[:] = self.grams[:, :width, :width]
        narrow.moments[:] = self.moments[:, :width] - self.grams[:, :width] @ prior
        narrow.solve()
        return narrow

    def pooled(self, prior: np.ndarray, firmness: float) -> np.ndarray:
        """The coefficients of one model for all actions, with a penalty so many times as firm."""
        gram = self.grams.sum(axis=0)
        upper = _root(gram + firmness * self.penalty).T
        rotated = dtrtrs(upper, self.moments.sum(axis=0) - gram @ prior, trans=1)[0]
        return prior + dtrtrs(upper, rotated)[0]


def _root(precision: np.ndarray) -> np.ndarray:
    # Rounding in large sums of collinear features could otherwise outweigh the penalty.
    precision.flat[:: len(precision) + 1] *= 1 + 1e-11
    upper, failed = dpotrf(precision.T, overwrite_a=True)
    if failed:
        raise ValueError("the features are too large for a linear model: rescale them")
    return upper.T


@compiled(fastmath={"contract"}, error_model="numpy")
def _substitute(
    roots: np.ndarray, rotated: np.ndarray, design: np.ndarray, widths: np.ndarray, out: np.ndarray
) -> None:
    """Sums keep their order, so no digit of a probability depends on the rows asked with it."""
    for start in range(0, len(design), _LANES):
        columns = design[start : start + _LANES, : widths[-1]].T.copy()
        count = columns.shape[1]
        solved, rest = np.empty_like(columns), np.empty(count)
        for action in range(len(roots)):
            means, leverages, part = np.zeros(count), np.zeros(count), 0
            for i in range(widths[-1]):
                line = roots[action, i]
                for row in range(count):
                    rest[row] = columns[i, row]
                for j in range(0, i - 3, 4):
                    a, b, c, d = line[j], line[j + 1], line[j + 2], line[j + 3]
                    for row in range(count):
                        rest[row] = (
                            rest[row]
                            - a * solved[j, row]
                            - b * solved[j + 1, row]
                            - c * solved[j + 2, row]
                            - d * solved[j + 3, row]
                        )
                for j in range(i - i % 4, i):
                    for row in range(count):
                        rest[row] -= line[j] * solved[j, row]
                for row in range(count):
                    solved[i, row] = term = rest[row] / line[i]
                    means[row] += term * rotated[action, i]
                    leverages[row] += term * term
                while part < len(widths) and widths[part] == i + 1:
                    for row in range(count):
                        out[0, part, start + row, action] = means[row]
                        out[1, part, start + row, action] = leverages[row]
                    part += 1

"""What an env's actions truly pay, and so what a policy earns over its contexts and rounds."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.validation import as_floats
from reweigh.data.amounts import Grid
from reweigh.data.columns import Columns
from reweigh.envs._layout import Layout, grid_to_play
from reweigh.policy.adapt import Chooser, PredictedAmounts, adapt
from reweigh.policy.matching import uniform

ROWS_AT_ONCE, _CELLS_AT_ONCE = 8192, 2**22
_POINTS = 2**16  # pairs of a context and a round, at the least, unless fewer are all of them
_NODES = np.array([-1, 1]) / 12**0.5  # Gauss's, for the mean over a cell
_ZOOMS, _ZOOM = 3, np.linspace(-1, 1, 21)

RoundNumbers: TypeAlias = int | Sequence[int] | np.ndarray
Measure: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Of contexts, and the number of each one's round."""


class Population(NamedTuple):
    """Contexts, and the share of all rounds that each stands for."""

    contexts: np.ndarray
    shares: np.ndarray

    def average(self, measure: Measure, rounds: range | np.ndarray, n_actions: int) -> float:
        """Each context goes with some of the `rounds`, which are evenly covered."""
        size, values, shares = len(self.shares), [], []
        points = size * min(len(rounds), -(-_POINTS // size))
        step = min(ROWS_AT_ONCE, max(_CELLS_AT_ONCE // n_actions, 1))
        for start in range(0, points, step):
            point = np.arange(start, min(start + step, points))
            picks = ((point + 0.5) * (len(rounds) / points)).astype(np.int64)
            at = rounds.start + rounds.step * picks if isinstance(rounds, range) else rounds[picks]
            values.append(measure(self.contexts[point % size], at))
            shares.append(self.shares[point % size])
        return float(np.average(np.concatenate(values), weights=np.concatenate(shares)))


def equally_likely(contexts: np.ndarray) -> Population:
    return Population(contexts, np.full(len(contexts), 1 / len(contexts)))


class ActionTruth(NamedTuple):
    """Each action's mean reward, and which of them are allowed."""

    means: Measure
    masks: Callable[[np.ndarray], np.ndarray | None]
    costs: np.ndarray | float = 0.0

    def optimum(self, contexts: np.ndarray, rounds: np.ndarray) -> np.ndarray:
        return best_means(self.means(contexts, rounds) - self.costs, self.masks(contexts))

    def earnings(self, policy: object, layout: Layout, env_name: str) -> Measure:
        if (judged := _judged(policy)) is not None:
            grid_to_play(judged, None, env_name)  # which refuses a policy of amounts
        return partial(self.earned, judged, layout)

    def earned(
        self, judged: Chooser | None, layout: Layout, contexts: np.ndarray, rounds: np.ndarray
    ) -> np.ndarray:
        means, masks = self.means(contexts, rounds) - self.costs, self.masks(contexts)
        if judged is None:
            return (uniform(len(means), means.shape[1], masks) * means).sum(axis=1)
        return (layout.ask(judged, contexts, masks) * means).sum(axis=1)


class AmountTruth(NamedTuple):
    """The mean reward of any amount. To a policy that draws one, the cells are the actions."""

    grid: Grid
    means_at: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # amounts come second
    masks: Callable[[np.ndarray], np.ndarray | None]  # which refuses any
    stated_optima: Callable[[np.ndarray], np.ndarray | None]

    def means(self, contexts: np.ndarray, rounds: np.ndarray) -> np.ndarray:
        """Over each of the grid's places."""
        nodes = self.grid.at(np.arange(len(self.grid.widths)), _NODES[:, None]).ravel()
        means = self.means_at(contexts, np.broadcast_to(nodes, (len(contexts), len(nodes))), rounds)
        return means.reshape(len(means), len(_NODES), -1).mean(axis=1)

    def optima(self, contexts: np.ndarray, rounds: np.ndarray) -> np.ndarray:
        """The best amounts."""
        if (stated := self.stated_optima(contexts)) is not None:
            return stated
        tried, reach = np.tile(self.grid.edges, (len(contexts), 1)), self.grid.widths[0]
        for _ in range(1 + _ZOOMS):
            places = self.means_at(contexts, tried, rounds).argmax(axis=1, keepdims=True)
            best = np.take_along_axis(tried, places, axis=1)
            tried, reach = (best + reach * _ZOOM).clip(*self.grid.ends), reach / 10
        return best[:, 0]

    def optimum(self, contexts: np.ndarray, rounds: np.ndarray) -> np.ndarray:
        means = self.means_at(contexts, self.optima(contexts, rounds)[:, None], rounds)
        return best_means(means, self.masks(contexts))

    def earnings(self, policy: object, layout: Layout, env_name: str) -> Measure:
        if PredictedAmounts.suits(policy):
            return partial(self._earned_at, PredictedAmounts(policy), layout)
        judged = _judged(policy)
        grid = (judged and grid_to_play(judged, self.grid, env_name)) or self.grid
        cells = ActionTruth(self._replace(grid=grid).means, self.masks)
        return partial(cells.earned, judged, layout.on_grid(grid))

    def _earned_at(
        self, policy: PredictedAmounts, layout: Layout, contexts: np.ndarray, rounds: np.ndarray
    ) -> np.ndarray:
        shown = layout.named_for(adapt(policy), contexts)
        columns = shown if isinstance(shown, Columns) else Columns(shown, layout.names)
        amounts = as_amounts_in(self.grid, policy.predict(columns), len(contexts))
        return self.means_at(contexts, amounts[:, None], rounds)[:, 0]


def _judged(policy: object) -> Chooser | None:
    """None for "uniform"."""
    if isinstance(policy, str) and policy == "uniform":
        return None
    if not (judged := adapt(policy)).has("probabilities"):
        raise ValueError(f"a policy needs a `probabilities` method, which {policy!r:.60} lacks")
    return judged


def as_round_numbers(rounds: RoundNumbers) -> range | np.ndarray:
    if isinstance(rounds, Integral):
        rounds = range(int(rounds), int(rounds) + 1)
    numbers = rounds if isinstance(rounds, range) else np.asarray(rounds)
    ends = np.array([*numbers[:1], *numbers[-1:]]) if isinstance(numbers, range) else numbers
    if ends.ndim != 1 or not ends.size or ends.dtype.kind not in "iu" or ends.min() < 0:
        raise ValueError(
            f"rounds must be a round's number from 0, or several, as in range(100), not {rounds!r}"
        )
    return numbers


def best_means(means: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    allowed = means if masks is None else np.where(masks, means, -np.inf)
    # numpy reduces over long rows much faster than over short ones.
    return np.ascontiguousarray(allowed.T).max(axis=0, initial=-np.inf)


def as_amounts_in(grid: Grid, actions: ArrayLike, count: int) -> np.ndarray:
    amounts = as_floats("the action", actions).ravel()
    if len(amounts) != count or not grid.holds(amounts).all():
        raise ValueError(f"each action must be one number {grid}, not {actions!r:.200}")
    return amounts

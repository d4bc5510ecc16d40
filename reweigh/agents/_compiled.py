"""The models that learn after every round, and the compiled loops that run them with a strategy.

Such a model is a named tuple of its settings, whose methods work on one state array with an entry
for each action. An agent's own methods and `collect`'s loop both run them.
"""

from collections.abc import Callable, Mapping, Sized
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from numba import typeof
from numba.core.dispatcher import Dispatcher
from numba.extending import overload

from reweigh._support.compiling import compiled, jitable
from reweigh._support.validation import LARGEST, require_cells
from reweigh.agents._best_chance import WORK_ROWS
from reweigh.agents._strategies import AS_JITABLE, Strategy, explore
from reweigh.data.columns import Contexts
from reweigh.models.forecast import Forecast, as_rows

BAD_CONTEXT, BAD_ACTION, BAD_REWARD = 1, 2, 3
_DIAGONAL = -3
_MEANS, _DEVIATIONS = WORK_ROWS, WORK_ROWS + 1  # rows of the work array that strategies leave alone


class Lines(NamedTuple):
    """A ridge regression with an intercept for each action.

    Where d counts the features and the intercept, an action's state has the shape (d + 3, d + 1):

        rows 0..d-1   the unit upper triangle U of X'X + λI = U'DU, with the rotated targets last
        row d         the diagonal D, then the penalised sum of squared residuals
        row d + 1     the coefficients (intercept first), then the number of rows added
        row d + 2     scratch space

    Rows are added by Givens rotations without square roots (Gentleman, 1973). That takes d² steps
    a round where solving sums of squares takes d³, and it stays accurate on unscaled features.
    """

    penalty: float
    noise: float  # the deviation of a reward around its mean, or 0 to estimate it
    with_deviations: bool  # they take most of the time, so only a strategy that reads them pays

    def empty(self, n_actions: int, n_features: int) -> np.ndarray:
        require_cells(n_actions * n_features, n_features, "the agent's ridge models")
        state = np.zeros((n_actions, n_features + 4, n_features + 2))
        state[:, _DIAGONAL, :-1] = self.penalty
        return state

    def probabilities(
        self,
        state: np.ndarray,
        strategy: Strategy,
        t: int,
        context: np.ndarray,
        allowed: np.ndarray,
        out: np.ndarray,
        work: np.ndarray,
    ) -> None:
        means, deviations = work[_MEANS, : len(state)], work[_DEVIATIONS, : len(state)]
        variance = self.noise**2 if self.noise > 0 else _noise_variance(state)
        for action in range(len(state)):
            means[action] = _predict(state[action], context)
        if self.with_deviations:
            for action in range(len(state)):
                leverage = _leverage(state[action], context, work[0])
                deviations[action] = np.sqrt((variance if variance > 0 else 1.0) * leverage)
        forecast = Forecast(means, means, deviations, np.sqrt(variance), 0.0)
        explore(strategy, forecast, t, allowed, out, work)

    def learn(
        self, state: np.ndarray, contexts: np.ndarray, actions: np.ndarray, rewards: np.ndarray
    ) -> None:
        for row in range(len(actions)):
            _add_row(state[int(actions[row])], contexts[row], rewards[row])
        few = len(actions) < len(state)
        for index in range(len(actions) if few else len(state)):
            _solve(state[int(actions[index]) if few else index])


class Counts(NamedTuple):
    """Each action's successes and failures, from these, whatever the context."""

    successes: float
    failures: float

    def empty(self, n_actions: int, n_features: int) -> np.ndarray:
        return np.tile(self, (n_actions, 1, 1))

    def probabilities(
        self,
        state: np.ndarray,
        strategy: Strategy,
        t: int,
        context: np.ndarray,
        allowed: np.ndarray,
        out: np.ndarray,
        work: np.ndarray,
    ) -> None:
        explore(strategy, state[:, 0], t, allowed, out, work)

    def learn(
        self, state: np.ndarray, contexts: np.ndarray, actions: np.ndarray, rewards: np.ndarray
    ) -> None:
        for row in range(len(actions)):
            state[int(actions[row]), 0, 0] += rewards[row]
            state[int(actions[row]), 0, 1] += 1 - rewards[row]


class NoModel(NamedTuple):
    def empty(self, n_actions: int, n_features: int) -> np.ndarray:
        return np.zeros((n_actions, 1, 1))

    def probabilities(
        self,
        state: np.ndarray,
        strategy: Strategy,
        t: int,
        context: np.ndarray,
        allowed: np.ndarray,
        out: np.ndarray,
        work: np.ndarray,
    ) -> None:
        explore(strategy, None, t, allowed, out, work)

    def learn(
        self, state: np.ndarray, contexts: np.ndarray, actions: np.ndarray, rewards: np.ndarray
    ) -> None:
        pass


Arithmetic: TypeAlias = Lines | Counts | NoModel


def distribution(model: Arithmetic, *arguments: object) -> None:
    """`model.probabilities(...)` in compiled code."""
    raise NotImplementedError("only compiled code can call this")


def learn(model: Arithmetic, *arguments: object) -> None:
    """`model.learn(...)` in compiled code."""
    raise NotImplementedError("only compiled code can call this")


overload(distribution, **AS_JITABLE)(lambda model, *_: model.instance_class.probabilities)
overload(learn, **AS_JITABLE)(lambda model, *_: model.instance_class.learn)


class CompiledModel:
    """One of those with its state, whose size the first rounds set."""

    steady_for, takes_text = 1, False

    def __init__(self, arithmetic: Arithmetic, n_actions: int) -> None:
        self.arithmetic, self._n_actions = arithmetic, n_actions
        self.reads_contexts = isinstance(arithmetic, Lines)
        self.reward_range = (0.0, 1.0) if isinstance(arithmetic, Counts) else (-LARGEST, LARGEST)
        self.state: np.ndarray | None = None

    def read(self, contexts: Contexts) -> tuple[np.ndarray, np.ndarray]:
        """The rows, and the state so far or else an empty one that is not yet kept."""
        state = self.state
        if self.reads_contexts:
            rows = as_rows(contexts, None if state is None else state.shape[2] - 2)
        else:
            rows = np.zeros((len(cast(Sized, contexts)), 0))
        if state is None:
            state = self.arithmetic.empty(self._n_actions, rows.shape[1])
        return rows, state

    def get_state(self) -> dict[str, np.ndarray]:
        return {} if self.state is None else {"state": self.state.copy()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        if "state" in state:
            self.state = np.array(state["state"], dtype=np.float64, order="C")
            _, _, width = shape = self.state.shape
            if shape != self.arithmetic.empty(self._n_actions, width - 2).shape:
                raise ValueError(f"a state of shape {shape} is another model's")


_ENTRY_POINTS: dict[tuple[object, ...], Callable[..., Any]] = {}


def call(function: Dispatcher, kinds: object, *arguments: object) -> Any:
    """Call `play_rows` or `learn_rows`, with arguments whose types follow from `kinds`.

    numba would look each type up anew, which for named tuples is a fifth of a decision's time.
    Nothing checks them now, so the arrays must be fresh, or otherwise known to be contiguous.
    """
    if (entry := _ENTRY_POINTS.get(key := (function, kinds))) is None:
        entry = _ENTRY_POINTS[key] = function.compile(tuple(map(typeof, arguments)))
    return entry(*arguments)


@compiled()
def new_work(n_actions: int, n_features: int) -> np.ndarray:
    return np.empty((_DEVIATIONS + 1, max(n_actions, n_features + 1)))


@compiled(error_model="numpy")
def play_rows(
    model: Arithmetic,
    state: np.ndarray,
    strategy: Strategy,
    t: int,
    contexts: np.ndarray,
    masks: np.ndarray,
    out: np.ndarray,
) -> int:
    """Fill `out` with g_t. Gives the first row whose context is not finite, or -1."""
    work = new_work(len(state), contexts.shape[1])
    for row in range(len(contexts)):
        if not _all_finite(contexts[row]):
            return row
        allowed = masks[min(row, len(masks) - 1)]
        distribution(model, state, strategy, t, contexts[row], allowed, out[row], work)
    return -1


@compiled(error_model="numpy")
def explore_rows(
    strategy: Strategy, forecast: Forecast, t: int, masks: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with g_t, given the forecast of a model that is not compiled."""
    means, centres, deviations, noise, evenness = forecast
    work = new_work(out.shape[1], 0)
    for row in range(len(out)):
        own = Forecast(means[row], centres[row], deviations[row], noise, evenness)
        explore(strategy, own, t, masks[min(row, len(masks) - 1)], out[row], work)


@compiled(error_model="numpy")
def find_fault(
    n_actions: int,
    contexts: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    low: float,
    high: float,
) -> tuple[int, int]:
    """What is wrong with a batch, and in which row; (0, 0) if nothing is."""
    for row in range(len(actions)):
        if not _all_finite(contexts[row]):
            return BAD_CONTEXT, row
        if not (0 <= actions[row] < n_actions and actions[row] == int(actions[row])):
            return BAD_ACTION, row
        if not (np.isfinite(rewards[row]) and low <= rewards[row] <= high):
            return BAD_REWARD, row
    return 0, 0


@compiled(error_model="numpy")
def learn_rows(
    model: Arithmetic,
    state: np.ndarray,
    contexts: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    low: float,
    high: float,
) -> tuple[int, int]:
    """As `find_fault`. A sound batch is learned from."""
    fault, row = find_fault(len(state), contexts, actions, rewards, low, high)
    if not fault:
        learn(model, state, contexts, actions, rewards)
    return fault, row


@jitable
def _all_finite(values: np.ndarray) -> bool:
    finite = True
    for value in values:
        finite &= np.isfinite(value)
    return finite


@compiled(error_model="numpy", inline="always")
def _add_row(line: np.ndarray, features: np.ndarray, target: float) -> None:
    """Take in one observation. The coefficients are stale until `_solve`."""
    d = line.shape[1] - 1
    row, weight = d + 2, 1.0
    line[row, 0] = 1.0
    for j in range(1, d):
        line[row, j] = features[j - 1]
    line[row, d] = target
    for i in range(d):
        x = line[row, i]
        if x == 0.0:
            continue
        grown = line[d, i] + weight * x * x
        keep, take = line[d, i] / grown, weight * x / grown
        line[d, i] = grown
        weight *= keep
        for j in range(i + 1, d + 1):
            entry = line[row, j]
            line[row, j] = entry - x * line[i, j]
            line[i, j] = keep * line[i, j] + take * entry
    line[d, d] += weight * line[row, d] ** 2
    line[d + 1, d] += 1.0


@compiled(error_model="numpy", inline="always")
def _solve(line: np.ndarray) -> None:
    d = line.shape[1] - 1
    for i in range(d - 1, -1, -1):
        total = line[i, d]
        for j in range(d - 1, i, -1):
            total -= line[i, j] * line[d + 1, j]
        line[d + 1, i] = total


@compiled(error_model="numpy", inline="always")
def _predict(line: np.ndarray, features: np.ndarray) -> float:
    d = line.shape[1] - 1
    total = line[d + 1, 0]
    for j in range(1, d):
        total += line[d + 1, j] * features[j - 1]
    return total


@compiled(error_model="numpy", inline="always")
def _leverage(line: np.ndarray, features: np.ndarray, scratch: np.ndarray) -> float:
    """x'(X'X + λI)⁻¹x: the prediction's posterior variance for noise of variance 1."""
    d = line.shape[1] - 1
    scratch[0] = 1.0
    for j in range(1, d):
        scratch[j] = features[j - 1]
    total = 0.0
    for i in range(d):
        x = scratch[i]
        total += x * x / line[d, i]
        for j in range(i + 1, d):
            scratch[j] -= x * line[i, j]
    return total


@jitable
def _noise_variance(state: np.ndarray) -> float:
    """Pooled over the actions, or 0. The prior is one residual the size of a typical reward."""
    last = state.shape[2] - 1
    residual, explained, rows = 0.0, 0.0, 0.0
    for action in range(len(state)):
        residual += state[action, last, last]
        rows += state[action, last + 1, last]
        for term in range(last):
            explained += state[action, last, term] * state[action, term, last] ** 2
    return (residual + (residual + explained) / rows) / (rows + 1) if residual > 0 else 0.0

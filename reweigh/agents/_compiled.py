"""The public methods of an agent whose arithmetic is compiled."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence, Sized
from functools import cache
from typing import ClassVar, cast

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.compiling import compile_for, compiled, jitable
from reweigh._support.validation import (
    LARGEST,
    RowError,
    as_floats,
    as_mask,
    real_number,
    require_cells,
    require_probabilities,
)
from reweigh.agents._agent import Agent
from reweigh.agents.models import _online_ridge as ridge
from reweigh.agents.models._model import as_rows, require_width
from reweigh.data.columns import Columns, Contexts
from reweigh.data.kernel import Arithmetic, HasKernel, Kernel
from reweigh.data.lineage import Lineage, learned_from, runs_as_state, runs_in_state
from reweigh.data.rounds import Header
from reweigh.data.table import Frame
from reweigh.models.observations import one_hot

_BAD_CONTEXT, _BAD_ACTION, _BAD_REWARD = 1, 2, 3


class CompiledAgent(Agent, HasKernel):
    """Checks arguments and hands them to `_arithmetic`, which `collect`'s own loop also runs."""

    _arithmetic: ClassVar[Arithmetic]
    reward_range = (-LARGEST, LARGEST)
    _uses_contexts = True
    _learns = True
    _runs_compiled = True
    _layout: Mapping[str, Sequence[str] | None] | None = None  # a Dict env's columns and levels
    _shown_if_set: tuple[str, ...] = ()  # stored runs are known by a repr that lacks these

    def __init__(self, n_actions: int, *settings: float) -> None:
        super().__init__(n_actions)
        self._settings = np.array(settings, dtype=np.float64)
        self._all_allowed = np.ones((1, n_actions), dtype=bool)
        self._state: np.ndarray | None = None
        self._rounds = 0
        if self._learns:
            self.learned_from: tuple[Lineage, ...] = ()

    def _kernel(self) -> Kernel | None:
        # Looked up on the very class, so that a subclass's own methods are always called.
        if "_arithmetic" not in vars(type(self)) or not self._runs_compiled:
            return None
        return Kernel(self._arithmetic, self._settings, self.reward_range, self._advance)

    def _learn_layout(self, header: Header) -> None:
        if self._uses_contexts and "probabilities" not in vars(type(self)):
            self._adopt_layout({name: header.categories.get(name) for name in header.feature_names})

    def _adopt_layout(self, layout: Mapping[str, Sequence[str] | None]) -> None:
        self._layout, self.feature_names = layout, tuple(layout)

    def _flat(self, contexts: Contexts) -> Contexts:
        """A Dict env's observation, or its columns, as the vector that was learned from."""
        if not self._layout or not isinstance(contexts, Mapping | Columns | Frame):
            return contexts
        return one_hot(contexts, list(self._layout), self._layout)

    def _advance(self, contexts: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, int]:
        features = self._features(contexts)
        self._state = self._state_for(features.shape[1])
        self._rounds += count
        return features, self._state, self._rounds - count

    def _new_state(self, n_features: int) -> np.ndarray:
        return np.zeros((self.n_actions, 1, 1))

    def _state_for(self, n_features: int) -> np.ndarray:
        """The state so far, or an empty one that is not yet kept."""
        return self._new_state(n_features) if self._state is None else self._state

    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        features = self._features(contexts)
        require_probabilities(len(features), self.n_actions)
        allowed = as_mask(mask, len(features), self.n_actions)
        out = np.empty((len(features), self.n_actions))
        bad_row = _probabilities_kernel(self._arithmetic)(
            self._state_for(features.shape[1]),
            self._settings,
            self._rounds + 1,
            features,
            self._all_allowed if allowed is None else allowed,
            out,
        )
        if bad_row >= 0:
            raise self._refusal(_BAD_CONTEXT, bad_row, features[bad_row])
        return out

    def update(
        self,
        contexts: Contexts,
        actions: ArrayLike,
        rewards: ArrayLike,
        propensities: ArrayLike | None = None,
    ) -> None:
        features, played, paid = self._batch(self._features(contexts), actions, rewards)
        state = self._state_for(features.shape[1])
        fault, row = _update_kernel(self._arithmetic)(
            state, features, played, paid, *self.reward_range
        )
        if fault:
            raise self._refusal(fault, row, (features, played, paid)[fault - 1][row])
        self._state = state
        self._rounds += len(played)

    def get_state(self) -> dict[str, np.ndarray]:
        """Take a snapshot.

        Returns:
            All that the agent has learned, and from which runs, as plain arrays.
        """
        learned = {} if self._state is None else {"state": self._state.copy()}
        learned |= {"layout": np.array(json.dumps(self._layout))} if self._layout else {}
        return {"rounds": np.array(self._rounds), **learned, **runs_as_state(learned_from(self))}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Go back to a snapshot.

        Args:
            state: What `get_state` returned, for an agent with the same settings.
        """
        learned = np.array(state["state"], dtype=np.float64) if "state" in state else None
        if learned is not None and (
            learned.ndim != 3 or learned.shape != self._new_state(learned.shape[2] - 2).shape
        ):
            raise ValueError(f"a state of shape {learned.shape} does not belong to {self!r}")
        self._state, self._rounds = learned, int(state["rounds"])
        if "layout" in state:
            self._adopt_layout(json.loads(str(state["layout"])))
        if self._learns:
            self.learned_from = runs_in_state(state)

    def __repr__(self) -> str:
        settings = [
            f"{name}={getattr(self, name)!r}"
            for name, argument in inspect.signature(type(self)).parameters.items()
            if hasattr(self, name)
            and not (name in self._shown_if_set and getattr(self, name) == argument.default)
        ]
        return f"{type(self).__name__}({', '.join(settings)})"

    def _features(self, contexts: Contexts) -> np.ndarray:
        if not self._uses_contexts:
            return np.zeros((len(cast(Sized, contexts)), 0))
        features = as_rows(self._flat(contexts))
        if self._state is not None:
            require_width(self._state.shape[2] - 2, features.shape[1])
        return features

    def _batch(
        self, features: np.ndarray, actions: ArrayLike, rewards: ArrayLike
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        played, paid = as_floats("actions", actions).copy(), as_floats("rewards", rewards).copy()
        if not played.shape == paid.shape == (len(features),):
            raise ValueError(
                f"{len(features)} contexts need as many actions and rewards, "
                f"not shapes {played.shape} and {paid.shape}"
            )
        return features, played, paid

    def _refusal(self, fault: int, row: int, value: object) -> ValueError:
        low, high = self.reward_range
        needs = {
            _BAD_CONTEXT: "contexts that are finite numbers",
            _BAD_ACTION: f"actions from 0 to {self.n_actions - 1}",
            _BAD_REWARD: f"finite rewards in [{low:g}, {high:g}]",
        }
        return RowError(row, f"{type(self).__name__} needs {needs[fault]}, not {value}")


class RidgeAgent(CompiledAgent):
    """An agent that keeps one online ridge model, with an intercept, for each action."""

    def __init__(self, n_actions: int, penalty: float, *settings: float) -> None:
        super().__init__(n_actions, *settings)
        self.penalty = real_number("penalty", penalty, 0, strict=True)

    def _new_state(self, n_features: int) -> np.ndarray:
        require_cells(self.n_actions * n_features, n_features, "the agent's ridge models")
        return ridge.new_models(self.n_actions, n_features, self.penalty)


@jitable
def learn_ridge(
    models: np.ndarray, contexts: np.ndarray, actions: np.ndarray, rewards: np.ndarray
) -> None:
    for row in range(len(actions)):
        ridge.add_row(models[int(actions[row])], contexts[row], rewards[row], 1.0)
    few = len(actions) < len(models)
    for index in range(len(actions) if few else len(models)):
        ridge.solve(models[int(actions[index]) if few else index])


@jitable
def predict_all(models: np.ndarray, context: np.ndarray, out: np.ndarray) -> None:
    for action in range(len(models)):
        out[action] = ridge.predict(models[action], context)


@jitable
def noise_variance(models: np.ndarray) -> float:
    """Pooled over the actions, or 0. The prior is one residual the size of a typical reward."""
    last = models.shape[2] - 1
    residual, explained, rows = 0.0, 0.0, 0.0
    for action in range(len(models)):
        residual += models[action, last, last]
        rows += models[action, last + 1, last]
        for term in range(last):
            explained += models[action, last, term] * models[action, term, last] ** 2
    return (residual + (residual + explained) / rows) / (rows + 1) if residual > 0 else 0.0


@jitable
def _all_finite(values: np.ndarray) -> bool:
    finite = True
    for value in values:
        finite &= np.isfinite(value)
    return finite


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
            return _BAD_CONTEXT, row
        if not (0 <= actions[row] < n_actions and actions[row] == int(actions[row])):
            return _BAD_ACTION, row
        if not (np.isfinite(rewards[row]) and low <= rewards[row] <= high):
            return _BAD_REWARD, row
    return 0, 0


@cache
def _probabilities_kernel(arithmetic: Arithmetic) -> Callable[..., int]:
    distribution = arithmetic.distribution

    def probabilities(
        state: np.ndarray,
        settings: np.ndarray,
        t: int,
        contexts: np.ndarray,
        masks: np.ndarray,
        out: np.ndarray,
    ) -> int:
        work = np.empty((8, max(out.shape[1], contexts.shape[1] + 1)))
        for row in range(len(contexts)):
            if not _all_finite(contexts[row]):
                return row
            allowed = masks[min(row, len(masks) - 1)]
            distribution(state, settings, t, contexts[row], allowed, out[row], work)
        return -1

    return compile_for(arithmetic.distribution, probabilities)


@cache
def _update_kernel(arithmetic: Arithmetic) -> Callable[..., tuple[int, int]]:
    learn = arithmetic.learn

    def update(
        state: np.ndarray,
        contexts: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        low: float,
        high: float,
    ) -> tuple[int, int]:
        fault, row = find_fault(len(state), contexts, actions, rewards, low, high)
        if not fault:
            learn(state, contexts, actions, rewards)
        return fault, row

    return compile_for(arithmetic.distribution, update)

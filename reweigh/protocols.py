"""The contracts that your own agents, policies, learners and reward models meet.

Nothing needs to inherit from these. They are for readers and for type checkers.

A context matrix is typed `Any` here, so that an implementation may declare whichever it takes:
a NumPy array, or named columns.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from reweigh.data.lineage import Lineage, Trained
from reweigh.data.table import Frame

__all__ = [
    "AgentLike",
    "CandidatesLike",
    "Learner",
    "Lineage",
    "PolicyLike",
    "RewardModel",
    "Stateful",
    "Trained",
]


class CandidatesLike(Protocol):
    """The actions on offer in n rounds, each of which has S places.

    `candidates["price"]` is that feature, with shape (n, S). An empty place has None or NaN.
    """

    @property
    def mask(self) -> np.ndarray:
        """Which places hold a candidate, with shape (n, S)."""
        ...

    @property
    def actions(self) -> np.ndarray:
        """The label in each place."""
        ...

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the features."""
        ...

    def __getitem__(self, name: str, /) -> np.ndarray: ...

    def to_dict(self) -> dict[str, np.ndarray]:
        """Give the offers as a table, ready for any data frame's constructor.

        Returns:
            A row for each round and candidate: `round`, counted from 0, `action` and the features.
        """
        ...


@runtime_checkable
class PolicyLike(Protocol):
    """A map from contexts to distributions over actions.

    Where some actions are forbidden, `probabilities` is also passed an (n, K) boolean `mask`, as
    its second argument. With an attribute `action_labels`, the policy meets a log by label and not
    by position. With `feature_names`, it is given named columns.

    If it takes a keyword `candidates`, and there are some, it is given a `CandidatesLike` and
    answers with a column for each place. An agent's `update` must then take that keyword too.

    With an attribute `action_range`, it plays amounts: its columns are `n_actions` equal cells of
    that range, or 100, and the amount is uniform within one. `update` gets amounts and densities.
    """

    def probabilities(self, contexts: Any, /) -> ArrayLike:
        """Say what the policy does.

        Args:
            contexts: A row for each round.

        Returns:
            An (n, K) matrix whose rows sum to 1.
        """
        ...


@runtime_checkable
class AgentLike(PolicyLike, Protocol):
    """A policy that learns. `probabilities` gives its present g_t, and changes nothing."""

    def update(
        self, contexts: Any, actions: np.ndarray, rewards: np.ndarray, propensities: np.ndarray, /
    ) -> None:
        """Learn from a batch of rounds.

        Args:
            contexts: A row for each round.
            actions: The index of each played action.
            rewards: What each round paid.
            propensities: The probability that each played action had.
        """
        ...


@runtime_checkable
class Stateful(Protocol):
    """An agent that can be saved as plain arrays. Any other is restored by replaying its log."""

    def get_state(self) -> Mapping[str, np.ndarray]:
        """Take a snapshot.

        Returns:
            All that the agent has learned, as arrays that hold no Python objects.
        """
        ...

    def set_state(self, state: Mapping[str, np.ndarray], /) -> None:
        """Go back to a snapshot.

        Args:
            state: What `get_state` returned, for an agent with the same settings.
        """
        ...


@runtime_checkable
class Learner(Protocol):
    """A class of policies, with a search for its best member.

    Where some actions are forbidden, `fit` is also passed an (n, K) boolean `mask`, as its third
    argument. With `raw_contexts = True` it gets the log's named columns, and not encoded ones.
    """

    def fit(self, contexts: Any, scores: np.ndarray, /) -> PolicyLike:
        """Find the policy with the highest total score.

        Args:
            contexts: A finite matrix, with a row for each round.
            scores: An (n, K) matrix of what each action is estimated to earn in each round.

        Returns:
            The policy, which takes contexts of the same form.
        """
        ...


@runtime_checkable
class RewardModel(Protocol):
    """A regressor with scikit-learn's interface. Copies of it are fitted, and never itself."""

    def fit(self, features: np.ndarray, rewards: np.ndarray, /) -> object:
        """Learn the mean reward of one action.

        Args:
            features: A matrix of encoded contexts.
            rewards: What each of those rounds paid.

        Returns:
            Anything; it is not used.
        """
        ...

    def predict(self, features: np.ndarray, /) -> ArrayLike:
        """Predict rewards.

        Args:
            features: A matrix of encoded contexts.

        Returns:
            The mean reward for each row.
        """
        ...

    def get_params(self, deep: bool = True) -> Mapping[str, object]:
        """Give the settings from which `sklearn.base.clone` makes a copy.

        Args:
            deep: Whether to include the settings of nested estimators.

        Returns:
            The constructor's arguments, by name.
        """
        ...


@runtime_checkable
class Sb3Model(Protocol):
    """A stable-baselines3 model, as far as the parts that cannot import it know one."""

    def get_vec_normalize_env(self) -> object: ...


@runtime_checkable
class FittedClassifier(Protocol):
    """A scikit-learn classifier whose classes are actions."""

    classes_: np.ndarray

    def predict(self, features: Any, /) -> ArrayLike: ...


class GivesAmounts(Protocol):
    """A regressor, say, as a policy whose actions are numbers."""

    def predict(self, contexts: Any, /) -> ArrayLike: ...


AnyPolicy: TypeAlias = (
    PolicyLike
    | Sb3Model
    | FittedClassifier
    | GivesAmounts
    | Callable[..., ArrayLike]
    | ArrayLike
    | Frame
    | str
)
"""All that can be judged on a log: also an (n, K) matrix or frame, a label for each round, a fitted
scikit-learn classifier, "uniform", "constant:LABEL" and "column:NAME". For a log of amounts, also
whatever gives an amount for each round."""


def require_reward_model(regressor: object) -> RewardModel:
    if isinstance(regressor, type) or not isinstance(regressor, RewardModel):
        raise ValueError(
            f"regressor must be a scikit-learn regressor such as Ridge(), not {regressor!r}"
        )
    return regressor

"""`adapt`: any policy or agent behind one interface. Nothing else asks what such an object has."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.labels import Label, as_labels, label_text, listed
from reweigh._support.validation import (
    SUM_TOLERANCE,
    as_distributions,
    as_floats,
    refuse_rows,
    rows_from,
)
from reweigh.data.amounts import CELLS, Grid
from reweigh.data.candidates import Candidates
from reweigh.data.columns import Columns, Contexts, as_contexts, default_names, select_columns
from reweigh.data.kernel import HasKernel
from reweigh.data.lineage import Lineage, learned_from
from reweigh.models.observations import one_hot
from reweigh.protocols import FittedClassifier, PolicyLike, Stateful

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

Given = TypeVar("Given")
Shown = np.ndarray | Columns
_CELLS_AT_ONCE = 2_000_000


class Choice(NamedTuple):
    probabilities: np.ndarray  # a column for each place; rows sum to 1 - unknown
    unknown: np.ndarray | None  # (n,) mass on actions that have no place, or None if none can be

    @classmethod
    def of(cls, given: np.ndarray) -> "Choice":
        unknown = 1 - given.sum(axis=1)
        unknown[unknown <= SUM_TOLERANCE] = 0
        return cls(given, unknown if unknown.any() else None)


class KnowsOffers(ABC):
    """A policy of ours, whose answers need no check, and which may find nothing to play."""

    @abstractmethod
    def _shares(self, contexts: Contexts, offers: Candidates) -> np.ndarray:
        """The chance of each place, with zeros for an offer of which it knows no action."""


def adapt(given: object) -> "Chooser":
    """It refuses nothing, so that each caller can say what it needed."""
    return given if isinstance(given, Chooser) else Chooser(cast(PolicyLike, as_policy(given)))


def is_sb3(model: object) -> bool:
    return any(base.__module__.startswith("stable_baselines3") for base in type(model).__mro__)


def as_policy(policy: Given) -> Given | PolicyLike:
    """A stable-baselines3 model or a classifier as a policy; anything else as it is."""
    if hasattr(policy, "probabilities"):
        return policy
    if isinstance(policy, FittedClassifier):
        return _PredictedActions(policy)
    if is_sb3(policy):
        from reweigh.integrations.sb3 import as_policy

        return as_policy(policy)
    return policy


class Chooser:
    """A policy or an agent: what it can do, and its answers, checked.

    Its names are read anew each time, since an agent may learn them from its first round.
    """

    def __init__(self, source: PolicyLike) -> None:
        self.source, self.name = source, type(source).__name__

    @property
    def action_labels(self) -> Sequence[Label] | None:
        """With None, its columns go by position."""
        return getattr(self.source, "action_labels", None)

    @property
    def feature_names(self) -> Sequence[str] | None:
        """With None, it reads contexts by position."""
        return getattr(self.source, "feature_names", None)

    @cached_property
    def grid(self) -> Grid | None:
        """If it plays amounts, its columns are the places of this."""
        if isinstance(own := getattr(self.source, "grid", None), Grid):
            return own
        ends = getattr(self.source, "action_range", None)
        return None if ends is None else Grid.over(ends, self.n_actions or CELLS)

    @property
    def n_actions(self) -> int | None:
        return getattr(self.source, "n_actions", None)

    @property
    def n_features(self) -> int | None:
        return getattr(self.source, "n_features", None)

    @property
    def reward_range(self) -> tuple[float, float] | None:
        return getattr(self.source, "reward_range", None)

    def has(self, method: str) -> bool:
        return callable(getattr(self.source, method, None))

    @cached_property
    def updates(self) -> bool:
        return self.has("update")

    @cached_property
    def is_stateful(self) -> bool:
        return isinstance(self.source, Stateful)

    @cached_property
    def takes_mask(self) -> bool:
        return len(arguments_of(self.source.probabilities)) > 1

    @cached_property
    def takes_candidates(self) -> bool:
        """Whether its methods have that argument, unless an attribute of this name says no."""
        methods = ["probabilities", "update"][: 1 + self.updates]
        return getattr(self.source, "takes_candidates", True) and all(
            self.has(name) and "candidates" in arguments_of(getattr(self.source, name))
            for name in methods
        )

    def shown(self, contexts: Shown) -> Shown:
        """Numeric columns as an array, unless it goes by their names."""
        if not isinstance(contexts, Columns) or contexts.categories:
            return contexts
        built_in = isinstance(self.source, HasKernel) and self.takes_candidates
        if built_in or self.feature_names is not None:
            return contexts
        return contexts.matrix.view(_NamedArray).with_names(contexts.names)

    def observed(self, observations: np.ndarray, names: Sequence[str]) -> Shown:
        """An env's observations by name if it knows those names, and else by position."""
        wanted = self.feature_names
        known = wanted is not None and set(wanted) <= set(names)
        return Columns(observations, names) if known else observations

    def observed_dict(self, observations: Columns) -> Shown:
        """As `observed`, for Dict observations: by position they are Gymnasium's flat vectors."""
        wanted = self.feature_names
        if wanted is not None and tuple(wanted) != default_names(len(wanted)):
            return observations
        return one_hot(observations, observations.names, observations.categories)

    def stated(self, contexts: Contexts, mask: ArrayLike | None) -> ArrayLike:
        """Its own answer, unchecked. It is given a mask only if there is one."""
        if isinstance(self.source, type):
            raise ValueError(f"{self.source.__name__} is a class, and an instance of it is needed")
        if mask is None:
            return self.source.probabilities(contexts)
        try:
            return self.source.probabilities(contexts, mask)  # type: ignore[call-arg]
        except TypeError as error:
            if self.takes_mask:
                raise
            raise ValueError(
                f"some actions are masked, so {self.name}.probabilities must take a "
                "second argument, mask"
            ) from error

    def ask(self, contexts: Shown, mask: np.ndarray | None, labels: Sequence[Label]) -> Choice:
        """Its distribution over `labels`, whatever order its own labels are in."""
        own = self.action_labels
        if own is None or tuple(own) == tuple(labels):
            return Choice(self._checked(contexts, mask, len(labels)), None)
        column = {label_text(label): index for index, label in enumerate(labels)}
        columns = np.array([column.get(label_text(label), -1) for label in own])
        shared = columns >= 0
        if not shared.any():
            raise ValueError(
                f"the policy's actions {list(own[:10])} and the actions {list(labels[:10])} "
                "have no label in common"
            )
        if mask is not None:
            mask = np.where(shared, mask[:, columns], True)
        given = self._checked(contexts, mask, len(own))
        matched = np.zeros((len(given), len(labels)))
        matched[:, columns[shared]] = given[:, shared]
        return Choice(matched, None if shared.all() else given[:, ~shared].sum(axis=1))

    def by_label(
        self, contexts: Shown, mask: np.ndarray | None, labels: Sequence[Label]
    ) -> np.ndarray:
        """As `ask`, where it must stay within `labels` and the mask."""
        given, unknown = self.ask(contexts, mask, labels)
        if unknown is not None:
            refuse_rows(
                unknown > 0, lambda _: f"the policy plays an action outside {list(labels[:10])}"
            )
        if mask is not None:
            as_distributions("the policy", given, len(given), len(labels), mask)
        return given

    def ask_on_offer(self, contexts: Shown, candidates: Candidates) -> Choice:
        """Its distribution over the places. One that takes no candidates goes by label."""
        rows, places = candidates.shape
        if isinstance(self.source, KnowsOffers):
            return Choice.of(self.source._shares(contexts, candidates))
        if self.takes_candidates:
            options: dict[str, object] = {"candidates": candidates}
            if not candidates.mask.all() and "mask" in arguments_of(self.source.probabilities):
                options["mask"] = candidates.mask
            given = self.source.probabilities(self.shown(contexts), **options)
            return Choice(as_distributions(self.name, given, rows, places, candidates.mask), None)
        labels = self.action_labels or candidates.catalogue.labels
        columns, step = candidates.columns_in(labels), _CELLS_AT_ONCE // len(labels) + 1
        gathered = np.empty((rows, places))
        for start in range(0, rows, step):
            part, own = slice(start, start + step), columns[start : start + step]
            with rows_from(start):
                given = self._checked(contexts[part], offers_as_mask(own, len(labels)), len(labels))
            gathered[part] = np.take_along_axis(given, own, axis=1) * (own >= 0)
        return Choice.of(gathered)

    def on_offer(self, contexts: Shown, candidates: Candidates) -> np.ndarray:
        """As `ask_on_offer`, where it must stay within the offer."""
        given, unknown = self.ask_on_offer(contexts, candidates)
        if unknown is not None:
            refuse_unplayable(unknown > 0, candidates)
        return given

    def distribution_to_draw(
        self,
        contexts: Shown,
        mask: np.ndarray | None,
        labels: Sequence[Label],
        candidates: Candidates | None = None,
    ) -> np.ndarray:
        """An agent's g_t, checked, as a new array that the agent cannot change afterwards."""
        own_mask = None if mask is None else mask.copy()
        if candidates is not None:
            stated: ArrayLike = self.on_offer(contexts, candidates)
        elif self.action_labels is not None:
            stated = self.by_label(contexts, own_mask, labels)
        else:
            stated = self.stated(contexts, own_mask)
        given = as_distributions(self.name, stated, len(contexts), len(labels), mask)
        totals = given.sum(axis=1, keepdims=True)
        # float32 rows miss 1 a little, and the log must hold what is really drawn from.
        return np.where(np.abs(totals - 1) > 1e-12, given / totals, np.minimum(given, 1))

    def distribution_on(self, grid: Grid, contexts: Shown) -> np.ndarray:
        """As `distribution_to_draw`, for a grid that refines its own."""
        own = cast(Grid, self.grid)
        given = self.distribution_to_draw(contexts, None, own.labels)
        if own is grid or own == grid:
            return given
        wider = grid.onto(own).argmax(axis=1)
        return given[:, wider] * (grid.widths / np.bincount(wider, grid.widths)[wider])

    def density(self, contexts: Contexts, amounts: ArrayLike) -> np.ndarray:
        if self.grid is None:
            raise ValueError(f"this {self.name} plays a set of actions, which have no density")
        return self.grid.densities(np.asarray(self.stated(contexts, None)), amounts)

    def _checked(self, contexts: Shown, mask: np.ndarray | None, n_actions: int) -> np.ndarray:
        given = self.stated(self.shown(contexts), mask)
        return as_distributions("the policy", given, len(contexts), n_actions)


class LearnerTraits(NamedTuple):
    name: str
    raw_contexts: bool
    takes_mask: bool
    takes_candidates: bool


def adapt_learner(learner: object) -> LearnerTraits:
    if isinstance(learner, type) or not callable(fit := getattr(learner, "fit", None)):
        raise ValueError(
            "a learner is an object with fit(contexts, scores), such as TreeLearner(2), "
            f"not {learner!r}"
        )
    if hasattr(learner, "__sklearn_tags__"):
        raise ValueError(
            f"{type(learner).__name__} is a scikit-learn estimator, not a learner: wrap a "
            "classifier in ClassifierLearner, or pass a regressor as Scores(regressor=...)"
        )
    return LearnerTraits(
        type(learner).__name__ if type(learner).__repr__ is object.__repr__ else repr(learner),
        bool(getattr(learner, "raw_contexts", False)),
        "mask" in arguments_of(fit),
        getattr(learner, "takes_candidates", "candidates" in arguments_of(fit)),
    )


def class_support(estimator: "BaseEstimator", features: np.ndarray) -> np.ndarray:
    """A column for each of the estimator's classes; the highest is its prediction."""
    if hasattr(estimator, "predict_proba"):
        return estimator.predict_proba(features)[:, : len(estimator.classes_)]
    # One-against-one margins are a column a pair, not a class.
    by_pair = "ovo" in (v for v in estimator.get_params().values() if isinstance(v, str))
    if hasattr(estimator, "decision_function") and not by_pair:
        margins = estimator.decision_function(features)
        return np.column_stack([-margins, margins]) if margins.ndim == 1 else margins
    return estimator.predict(features)[:, None] == estimator.classes_


def offers_as_mask(columns: np.ndarray, n_labels: int) -> np.ndarray | None:
    """For a policy that goes by label, from each place's column among its labels, or -1."""
    mask = np.zeros((len(columns), n_labels), dtype=bool)
    mask[np.nonzero(columns >= 0)[0], columns[columns >= 0]] = True
    mask[~mask.any(axis=1)] = True  # whatever it then plays is not on offer
    return None if mask.all() else mask


def refuse_unplayable(rounds: np.ndarray, candidates: Candidates) -> None:
    refuse_rows(
        rounds,
        lambda row: (
            f"the policy knows actions by their labels alone, and can play none of "
            f"{listed(candidates.take([row]).to_dict()['action'].tolist())}"
        ),
    )


def arguments_of(method: Callable[..., object]) -> Collection[str]:
    return (
        _arguments(method.__func__) if inspect.ismethod(method) else _arguments.__wrapped__(method)
    ).keys() - {"self"}


@lru_cache(maxsize=256)
def _arguments(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


class _NamedArray(np.ndarray):
    """Numeric columns as a true array for users' policies. It still answers `contexts["age"]`."""

    names: tuple[str, ...] = ()

    def with_names(self, names: tuple[str, ...]) -> "_NamedArray":
        self.names = names
        return self

    def __getitem__(self, key: Any) -> Any:
        plain = self.view(np.ndarray)
        return Columns(plain, self.names)[key] if isinstance(key, str) else plain[key]


class _PredictedActions:
    """A fitted scikit-learn classifier as a policy: it plays the class that it predicts."""

    def __init__(self, classifier: FittedClassifier) -> None:
        self._classifier = classifier
        self.action_labels = as_labels(classifier.classes_)
        self.feature_names = _fitted_names(classifier)

    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        features = _as_fitted(contexts, self.feature_names)
        likings = 1.0 * (
            np.reshape(self._classifier.predict(features), (-1, 1)) == self._classifier.classes_
        )
        if mask is not None and hasattr(self._classifier, "predict_proba"):
            likings = np.where(mask, likings + self._classifier.predict_proba(features), -1)
        return np.eye(len(self.action_labels))[likings.argmax(axis=1)]


class PredictedAmounts:
    """A function of the contexts, or an object whose `predict` is one, that gives amounts."""

    def __init__(self, source: object) -> None:
        self._source, self._predict = source, getattr(source, "predict", source)
        self._fitted_names = _fitted_names(source)
        self._chooser = Chooser(cast(PolicyLike, source))

    @staticmethod
    def suits(given: object) -> bool:
        is_policy = (
            hasattr(given, "probabilities")
            or is_sb3(given)
            or isinstance(given, type | PredictedAmounts)
        )
        return not is_policy and callable(getattr(given, "predict", given))

    @property
    def learned_from(self) -> tuple[Lineage, ...]:
        return learned_from(self._source)

    def predict(self, contexts: Columns) -> np.ndarray:
        shown: object = self._chooser.shown(contexts)
        if hasattr(self._source, "__sklearn_tags__"):
            shown = _as_fitted(contexts, self._fitted_names)
        given = as_floats("the policy's amounts", cast(Callable[..., object], self._predict)(shown))
        if given.shape not in ((len(contexts),), (len(contexts), 1)):
            raise ValueError(
                f"the policy must give an amount for each of {len(contexts):,} rows, not shape "
                f"{given.shape}"
            )
        return given.ravel()


def _fitted_names(estimator: object) -> tuple[str, ...] | None:
    names = getattr(estimator, "feature_names_in_", None)
    return None if names is None else tuple(map(str, names))


def _as_fitted(contexts: Contexts, names: Sequence[str] | None) -> ArrayLike:
    """A frame for a scikit-learn estimator that was fitted on one, and else an array."""
    table = as_contexts(contexts)
    if names is None:
        return np.asarray(table) if isinstance(table, Columns) else table
    frames = import_module("pandas" if find_spec("pandas") else "polars")
    return frames.DataFrame(select_columns(names, table).to_dict())

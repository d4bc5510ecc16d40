"""The policy that a team already has: a column, one action, a list of actions, or a classifier."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.labels import Label, as_labels, label_text, matched
from reweigh._support.validation import refuse_rows
from reweigh._support.wording import listed
from reweigh.data.columns import Columns, Contexts, as_contexts, select_columns
from reweigh.data.log import BanditLog, columns_of, header_of, sample_of
from reweigh.protocols import FittedClassifier

COLUMN, CONSTANT = "column:", "constant:"


def column_name(log: BanditLog, name: str, use: str) -> str:
    """The log's own spelling of the name of a feature or an extra column."""
    names = [*header_of(log).roles.shown, *log.feature_names]
    if name not in (places := matched([name], names)):
        raise ValueError(
            f"the log has no column {name!r} {use}; it has {listed(names, 20)}. "
            "Name the column in `keep` (--keep) when the log is read"
        )
    return names[places[name]]


def column_of(block: BanditLog, name: str) -> np.ndarray:
    return block.extras[name] if name in sample_of(block).extras else columns_of(block)[name]


def action_indices(named: np.ndarray, labels: Sequence[Label], opening: bool = True) -> np.ndarray:
    """Where each of these actions is among `labels`, or -1. A log's `opening` must have some."""
    cells = named.tolist()
    absent = np.array(
        [cell is None or type(cell).__name__ == "NAType" or cell != cell for cell in cells]
    )
    refuse_rows(absent, lambda _: "the policy names no action")
    texts = {cell: label_text(cell) for cell in set(cells)}
    places = matched(texts.values(), [label_text(label) for label in labels])
    if not places and opening:
        raise ValueError(
            f"the policy's actions {listed(sorted(texts.values()), 10)} and the log's "
            f"{listed(labels, 10)} have no label in common"
        )
    return np.array([places.get(texts[cell], -1) for cell in cells])


class PredictedActions:
    """A fitted scikit-learn classifier as a policy: it plays the class that it predicts."""

    def __init__(self, classifier: FittedClassifier) -> None:
        self._classifier = classifier
        self.action_labels = as_labels(classifier.classes_)
        names = getattr(classifier, "feature_names_in_", None)
        self.feature_names = None if names is None else tuple(map(str, names))

    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        table = as_contexts(contexts)
        features: ArrayLike = np.asarray(table) if isinstance(table, Columns) else table
        if self.feature_names is not None:
            frames = import_module("pandas" if find_spec("pandas") else "polars")
            features = frames.DataFrame(select_columns(self.feature_names, table).to_dict())
        likings = 1.0 * (
            np.reshape(self._classifier.predict(features), (-1, 1)) == self._classifier.classes_
        )
        if mask is not None and hasattr(self._classifier, "predict_proba"):
            likings = np.where(mask, likings + self._classifier.predict_proba(features), -1)
        return np.eye(len(self.action_labels))[likings.argmax(axis=1)]

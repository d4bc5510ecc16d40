"""What a service sees of a policy's graph: its inputs and outputs, and their values."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.labels import Label, label_text, listed
from reweigh.data.columns import Columns, as_texts
from reweigh.data.kinds import CATEGORY, DATE, LIST
from reweigh.io.export.cells import ISO_DATE
from reweigh.io.export.features import column_types
from reweigh.io.export.tensors import Port
from reweigh.models.features import as_levels
from reweigh.models.featurizer import Featurizer
from reweigh.models.token_features import DateFeature
from reweigh.policy.learned import LearnedPolicy

_FORMS = {DATE: "date, such as 2025-03-31T14:00:00Z", LIST: 'list, such as ["a","b"] or a|b'}
_FLAG, _NUMBER, _TEXT = map(np.dtype, (bool, float, object))


class Interface:
    """A raw column keeps its name, and any other input that would share it gains an underscore."""

    def __init__(self, policy: LearnedPolicy, draws: bool, required: Collection[str]) -> None:
        """`required` names inputs that would otherwise be optional."""
        self.policy, self._required, self.inputs = policy, required, list[Port]()
        featurizer, catalogue = policy.featurizer, policy.catalogue
        offered = None if catalogue is None else catalogue.labels
        self.labels = featurizer.known if policy.by_label else offered
        self.label_type = _label_type(self.labels or policy.action_labels)
        takes_offers = not (policy.by_label or policy.grid)
        places: int | str = "S" if takes_offers else len(self.labels or ())
        self.action = Port(
            "action", _NUMBER if policy.grid else self.label_type, ("n",), "what to play"
        )
        self.probabilities = Port(
            "probabilities", _NUMBER, ("n", places), "the chance that each action had"
        )
        for name in {self.action.name, self.probabilities.name} & {*policy.feature_names}:
            raise ValueError(
                f"the policy reads a column {name!r}, which is also the name of an output. Rename "
                "that column, and learn the policy again"
            )
        self.columns = {
            name: self._add(name, dtype, ("n",), _about(featurizer.contexts.kinds[name], dtype))
            for name, dtype in column_types(featurizer.contexts).items()
        }
        self.features: dict[str, Port] = {}
        self.candidates = None
        if takes_offers and featurizer.actions is not None:
            for name, dtype in column_types(featurizer.actions).items():
                about = f"each candidate's {_about(featurizer.actions.kinds[name], dtype)}"
                unset = None if catalogue is None else np.empty((0, 0), dtype)
                self.features[name] = self._add(name, dtype, ("n", "S"), about, unset)
            is_whole = catalogue is not None and not policy.offers_vary
            offer = self.typed(self.labels or ())[None] if is_whole else None
            about = "the labels of the actions on offer"
            self.candidates = self._add("candidates", self.label_type, ("n", "S"), about, offer)
        size = 1 if takes_offers else int(places)
        everything = None if policy.offers_vary else np.ones((1, size), bool)
        self.mask = None
        if not (policy.grid and self.columns):  # for amounts, it only counts the rows
            about = "which actions are allowed"
            self.mask = self._add("mask", _FLAG, ("n", places), about, everything)
        about = "a draw from [0, 1), which decides the action"
        self.uniform = self._add("uniform", _NUMBER, ("n",), about, np.empty(0)) if draws else None
        if unknown := sorted({*required} - {port.name for port in self.inputs}):
            names = [port.name for port in self.inputs]
            raise ValueError(f"this graph has no input {listed(unknown)}, only {listed(names, 50)}")

    def typed(self, labels: Sequence[Label] | np.ndarray) -> np.ndarray:
        is_text = self.label_type == _TEXT
        return np.array([*map(label_text, labels)] if is_text else labels, self.label_type)

    def summary(self) -> Document:
        grid = self.policy.grid
        return {
            "inputs": [*map(_described, self.inputs)],
            "outputs": [*map(_described, (self.action, self.probabilities))],
            "action_labels": self.labels and self.typed(self.labels).tolist(),
        } | ({"edges": [*grid.edges], "heaps": [*grid.heaps]} if grid else {})

    def _add(
        self,
        name: str,
        dtype: np.dtype,
        sizes: tuple[str | int, ...],
        about: str,
        default: np.ndarray | None = None,
    ) -> Port:
        while name in {port.name for port in (*self.inputs, self.action, self.probabilities)}:
            name += "_"
        port = Port(name, dtype, sizes, about, None if name in self._required else default)
        self.inputs.append(port)
        return port


def as_inputs(featurizer: Featurizer, columns: Columns) -> dict[str, np.ndarray]:
    """Its columns as a service would send them."""
    found, columns = {}, featurizer.select(columns)
    dated = {f.name: f for f in featurizer.features if isinstance(f, DateFeature) and f.is_read}
    for (name, dtype), values in zip(
        column_types(featurizer).items(), columns.matrix.T, strict=True
    ):
        texts = columns.categories.get(name)
        if dtype == _NUMBER:
            is_unused = texts is not None and featurizer.kinds[name] == CATEGORY
            found[name] = (
                values if is_unused else Featurizer.of({name: None}).transform(columns)[:, 0]
            )
            continue
        cells = as_texts(*as_levels(values, texts), missing="")
        if name in dated:
            seconds = dated[name].seconds(values, texts)
            for row in np.flatnonzero(~np.isnan(seconds)):
                if not re.fullmatch(ISO_DATE, cells[row], re.ASCII):
                    cells[row] = str(np.datetime64(int(seconds[row] // 1), "s"))
        elif texts is None and (category := featurizer.categories.get(name)):
            level = category.indices(values, None)  # a boolean arrives as a number
            cells[level >= 0] = np.array(category.levels, object)[level[level >= 0]]
        found[name] = cells
    return found


def _label_type(labels: Sequence[Label]) -> np.dtype:
    """That of `predict`'s actions, or text if those are of several types."""
    kinds = {*map(type, labels)}
    dtype = np.array(labels).dtype if len(kinds) == 1 or kinds == {int, float} else _TEXT
    return dtype if dtype.kind in "bif" else _TEXT


def _about(kind: str, dtype: np.dtype) -> str:
    if dtype == _NUMBER:
        return "column that is not used" if kind == CATEGORY else "number; NaN if missing"
    return f'{_FORMS.get(kind, kind)}; "" if missing'


def _described(port: Port) -> Document:
    return {
        "name": port.name,
        "type": port.type_name,
        "shape": [*port.sizes],
        "optional": port.default is not None,
        "about": port.about,
    }

import os
from collections.abc import Sequence
from functools import cached_property
from typing import TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from reweigh._core.columns import Columns, Contexts, as_columns
from reweigh._core.encoder import Encoder
from reweigh._core.protocols import PolicyLike, Sb3Model
from reweigh._support.files import PathLike
from reweigh._support.labels import Label, name_key
from reweigh._support.registry import lookup
from reweigh._support.validation import real_number, refuse_rows, require_cells, whole_number
from reweigh.envs._bandit_env import BanditEnv, drawn_in_bulk
from reweigh.envs._truth import Population

LabelledData: TypeAlias = PathLike | Contexts | tuple[Contexts, ArrayLike]


@drawn_in_bulk
class TableEnv(BanditEnv):
    """A classification table as a bandit: the reward is 1 for the right label, and else 0.

    `data` is a file, a frame or an array. `target` names its label column, or holds the labels.
    A `holdout` share of the rows is kept back, and the rest are served with replacement. Text
    columns are served one-hot, and a missing number as its column's median.
    """

    def __init__(
        self,
        data: LabelledData | None = None,
        target: str | ArrayLike = "target",
        *,
        holdout: float = 0.25,
        noise: float = 0.0,
        feature_names: Sequence[str] | None = None,
        problem_seed: int = 0,
    ) -> None:
        columns, labels, answers = _split_target(data, target)
        encoder = Encoder.fit(columns)
        features = encoder.transform(columns) + 0.0  # -0.0 becomes 0.0, as rows are found by bytes
        kept_back = round(len(features) * real_number("holdout", holdout, 0, 1))
        if kept_back >= len(features):
            raise ValueError(f"holdout={holdout} leaves none of the {len(features)} rows to serve")
        require_cells(len(features), len(labels), "the table's rewards", "Is the target a class?")
        low, high = features.min(axis=0), features.max(axis=0)
        super().__init__(
            len(labels),
            features.shape[1],
            low=low,
            high=np.where(high > low, high, np.nextafter(low + 1, np.inf)),
            noise=noise,
            action_labels=labels,
            feature_names=feature_names or encoder.names,
            problem_seed=whole_number("problem_seed", problem_seed),
        )
        order = np.random.default_rng([problem_seed, 0]).permutation(len(features))
        self._served, self._kept_back = (
            _merge_repeats(features[rows], answers[rows], len(labels))
            for rows in (order[kept_back:], order[:kept_back])
        )
        self.holdout_rows = kept_back
        self._rows = features[order[kept_back:]]
        self._means_of = {
            context.tobytes(): means
            for part in (self._kept_back, self._served)
            for context, means in zip(part.contexts, cast(np.ndarray, part.means), strict=True)
        }

    def sample_contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return self._rows[rng.integers(len(self._rows), size=n)]

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        """Each label's share among the table's rows with these very features."""
        try:
            rows = np.asarray(contexts, dtype=np.float64)
            return np.array([self._means_of[row.tobytes()] for row in rows])
        except KeyError:
            raise ValueError("a table's rewards are known only for its own rows") from None

    def sample_rewards(self, means: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        from scipy.special import ndtr

        # One call draws both the label and the noise, so that bulk draws equal single ones.
        normals = rng.standard_normal((len(means), 2))
        return (ndtr(normals[:, :1]) < means) + self.noise * normals[:, 1:]

    def holdout_value(self, policy: PolicyLike | Sb3Model | str) -> float:
        """The policy's accuracy on the rows that are never served."""
        if not self.holdout_rows:
            raise ValueError("no rows were kept back: make the env with a holdout above 0")
        return self._value_on(self._kept_back, policy)

    @cached_property
    def _population(self) -> Population:
        return self._served


def _merge_repeats(features: np.ndarray, answers: np.ndarray, n_labels: int) -> Population:
    contexts, inverse, counts = np.unique(features, axis=0, return_inverse=True, return_counts=True)
    votes = np.zeros((len(contexts), n_labels))
    np.add.at(votes, (inverse.ravel(), answers), 1)
    return Population(contexts, counts / max(len(features), 1), votes / counts[:, None])


def _split_target(
    data: LabelledData | None, target: str | ArrayLike
) -> tuple[Columns, list[Label], np.ndarray]:
    """The features, the distinct labels, and each row's index among them."""
    if data is None:
        raise ValueError(
            "Table-v0 needs `data`, a file, a frame or an array, and `target`, its label column"
        )
    if isinstance(data, tuple):
        data, target = cast(tuple[Contexts, ArrayLike], data)
    if isinstance(data, str | os.PathLike):
        data = lookup("read_columns")(data)
    table = as_columns(cast(Contexts, data))
    if isinstance(target, str):
        table, target = _take_column(table, target)
    answers = as_columns({"target": target})
    if len(answers) != len(table):
        raise ValueError(f"the table has {len(table)} rows, but the target has {len(answers)}")
    refuse_rows(np.isnan(answers.matrix[:, 0]), lambda _: "the target is missing")
    distinct, indices = np.unique(answers["target"], return_inverse=True)
    if len(distinct) < 2:
        raise ValueError(f"the target needs at least two labels, and has {distinct.tolist()}")
    labels = [int(v) if isinstance(v, float) and v.is_integer() else v for v in distinct.tolist()]
    return table, labels, indices


def _take_column(table: Columns, wanted: str) -> tuple[Columns, np.ndarray]:
    alike = [name for name in table.names if name_key(name) == name_key(wanted)]
    if wanted not in alike and len(alike) != 1:
        raise ValueError(f"the table has no column {wanted!r}: set target to one of {table.names}")
    name = wanted if wanted in alike else alike[0]
    rest = Columns(
        np.delete(table.matrix, table.names.index(name), axis=1),
        [other for other in table.names if other != name],
        {other: levels for other, levels in table.categories.items() if other != name},
    )
    return rest, table[name]


make_vector = TableEnv.vector

"""Tables played as bandits: each row is a context, and says what each action pays."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from reweigh._support.files import PathLike
from reweigh._support.labels import Label, as_names, label_text, name_key
from reweigh._support.validation import (
    as_floats,
    real_number,
    refuse_rows,
    require_cells,
    whole_number,
)
from reweigh.data.amounts import Grid
from reweigh.data.columns import Columns, Contexts, as_columns, select_columns
from reweigh.data.kinds import is_plain
from reweigh.envs._bandit_env import BanditEnv, Population
from reweigh.envs._texts import text_space
from reweigh.models.featurizer import Featurizer
from reweigh.protocols import PolicyLike, Sb3Model

LabelledData: TypeAlias = PathLike | Contexts | tuple[Contexts, ArrayLike]
ByClass: TypeAlias = Mapping[Label, Mapping[Label, float | Sequence[float]]]
Payoffs: TypeAlias = str | Sequence[str] | ArrayLike | ByClass
AmountRange: TypeAlias = tuple[float, float] | Literal["target"]

_MOST_FRACTIONS = 20  # among classes


class TabularEnv(BanditEnv):
    """Finitely many observations, of which `holdout_rows` are kept back and the rest served."""

    _kept_back: Population

    def __init__(
        self, observations: np.ndarray, n_actions: int | None, holdout_rows: int, **settings: Any
    ) -> None:
        count, width = observations.shape
        if holdout_rows >= count:
            raise ValueError(f"the holdout leaves none of the table's {count} contexts to serve")
        low, high = observations.min(axis=0), observations.max(axis=0)
        high = np.where(high > low, high, np.nextafter(low + 1, np.inf))
        super().__init__(n_actions, width, low=low, high=high, **settings)
        order = np.random.default_rng([self.problem_seed, 0]).permutation(count)
        self._kept_rows, self._served_rows = np.split(order, [holdout_rows])
        self.holdout_rows = holdout_rows

    def holdout_value(self, policy: PolicyLike | Sb3Model | str) -> float:
        """The policy's mean payoff, or its accuracy, in the contexts that are never served."""
        if not self.holdout_rows:
            raise ValueError("no rows were kept back: make the env with a holdout above 0")
        return self._value_on(self._kept_back, policy)


class TableEnv(TabularEnv):
    """A table as a bandit. Unless `payoffs` says otherwise, the right label pays 1 and others 0.

    `data` is a file, a frame or an array. `target` names its label column, or holds the labels.
    `payoffs` is a column name for each action, an (n, K) array, or `{class: {action: payoff}}`, in
    which a list holds equally likely payoffs. A `holdout` share of the rows is kept back, and the
    rest are served with replacement, or once each unless `replace`. A missing number is
    served as its column's median. Categories are served one-hot, unless the table has texts, lists,
    dates or codes: then an observation is a Dict of the columns as they are.

    With an `action_range`, or "target" for the target's own, the action is a number. It pays minus
    its distance to the target, as a share of the range. Many fractions in the target imply that.
    """

    def __init__(
        self,
        data: LabelledData | None = None,
        target: str | ArrayLike = "target",
        *,
        payoffs: Payoffs | None = None,
        action_range: AmountRange | None = None,
        replace: bool = True,
        holdout: float = 0.25,
        noise: float = 0.0,
        feature_names: Sequence[str] | None = None,
        problem_seed: int = 0,
    ) -> None:
        table = _payoff_table(data, target, payoffs, action_range)
        columns, labels, kinds, self._outcomes, ends = table
        served = _as_served(columns)
        features = served.matrix + 0.0  # -0.0 becomes 0.0, as rows are found by bytes
        super().__init__(
            features,
            None if ends else len(labels),
            round(len(features) * real_number("holdout", holdout, 0, 1)),
            noise=noise,
            action_range=ends,
            action_labels=None if ends else labels,
            feature_names=feature_names or served.names,
            problem_seed=whole_number("problem_seed", problem_seed),
        )
        cells = features
        if served.categories:
            self.observation_space = self._dict_space(served)  # type: ignore[assignment]
            cells = self._as_rows(np.asarray(served))
        payoffs_of, merged = self._outcomes.mean(axis=2), _with_targets if ends else _merge_repeats
        self._population, self._kept_back = (
            merged(features[rows], cells[rows], payoffs_of[kinds[rows]])
            for rows in (self._served_rows, self._kept_rows)
        )
        self._rows, self._kinds = cells[self._served_rows], kinds[self._served_rows]
        self._replace, self._by_label = bool(replace), payoffs is None and replace and not ends
        self._known = _by_context(self._kept_back) | _by_context(self._population)

    def holdout_value(self, policy: PolicyLike | Sb3Model | str) -> float:
        kept = copy(self)  # a context that is also served has other targets here
        kept._known = self._known | _by_context(self._kept_back)
        return TabularEnv.holdout_value(kept, policy)

    def sample_contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return self._rows[rng.integers(len(self._rows), size=n)]

    def mean_rewards(self, contexts: np.ndarray, amounts: ArrayLike | None = None) -> np.ndarray:
        """Each action's mean payoff, or an amount's, among the rows with these very features."""
        if self.action_range is None:
            return np.array(self._looked_up(contexts))
        column = as_floats("amounts", amounts).reshape(-1, 1)
        return self._means_at(contexts, column, np.zeros(1))[:, 0]

    def best_amounts(self, contexts: np.ndarray) -> np.ndarray:
        medians = [targets[len(targets) // 2] for targets in self._looked_up(contexts)]
        return np.clip(medians, *cast(Grid, self._grid).ends)

    def _means_at(
        self, contexts: np.ndarray, amounts: np.ndarray, rounds: np.ndarray
    ) -> np.ndarray:
        pairs = zip(amounts, self._looked_up(contexts), strict=True)
        distances = [np.abs(own[:, None] - each).sum(axis=1) / len(each) for own, each in pairs]
        return -np.array(distances) / cast(Grid, self._grid).length

    def _amounts_paid(self, means: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        assert self._noise_rng is not None and self._grid is not None
        noise = self.noise * self._noise_rng.standard_normal(len(amounts))
        return noise - np.abs(amounts - self._targets_due) / self._grid.length

    def _looked_up(self, contexts: np.ndarray) -> list[np.ndarray]:
        """For each, the actions' means, or its rows' targets in order."""
        try:
            rows = self._as_rows(contexts).astype(self._rows.dtype, copy=False)
            return [self._known[_key(row)] for row in rows]
        except KeyError:
            raise ValueError("a table's rewards are known only for its own rows") from None

    def sample_rewards(self, means: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        from scipy.special import ndtr

        # One call draws both the label and the noise, so that bulk draws equal single ones.
        normals = rng.standard_normal((len(means), 2))
        return (ndtr(normals[:, :1]) < means) + self.noise * normals[:, 1:]

    def _dict_space(self, served: Columns) -> spaces.Dict:
        parts = [
            text_space(served.categories[name])
            if name in served.categories
            else spaces.Box(low, high, (1,), np.float64)
            for name, low, high in zip(served.names, *np.array([self.low, self.high]), strict=True)
        ]
        return spaces.Dict([*zip(self.feature_names, parts, strict=True)])

    def _draw_outcomes(
        self, rounds: np.ndarray, noise_rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self._by_label:
            return super()._draw_outcomes(rounds, noise_rng)
        from scipy.special import ndtr

        rows = self._next_rows(rounds)
        if self.action_range is not None:
            self._targets_due = self._outcomes[self._kinds[rows], 0, 0]
            return self._rows[rows], np.empty((len(rows), 0)), np.empty((len(rows), 0))
        normals = noise_rng.standard_normal((len(rounds), 2))
        choices = self._outcomes.shape[2]
        outcome = np.minimum(ndtr(normals[:, 0]) * choices, choices - 1).astype(int)
        rewards = self._outcomes[self._kinds[rows], :, outcome] + self.noise * normals[:, 1:]
        return self._rows[rows], self.mean_rewards(self._rows[rows]), rewards

    def _next_rows(self, rounds: np.ndarray) -> np.ndarray:
        count = len(self._rows)
        if self._replace:
            return self.np_random.integers(count, size=len(rounds))
        if rounds[0] == 0:
            self._order = self.np_random.permutation(count)
        return self._order[rounds % count]

    def _count_played(self, n: int) -> None:
        if (
            not self._replace
            and self._rounds_since_seed <= len(self._rows) < self._rounds_since_seed + n
        ):
            warnings.warn(
                f"All {len(self._rows):,} rows have been served once, and now come round again. "
                "For one pass, play no more rounds than that.",
                stacklevel=2,
            )
        super()._count_played(n)


class DigitsEnv(TableEnv):
    """The 1,797 handwritten digits bundled with scikit-learn, as 64 pixels from 0 to 16.

    They are the work of E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
    """

    def __init__(self, *, holdout: float = 0.25, noise: float = 0.0, problem_seed: int = 0) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        super().__init__(
            digits.data,
            digits.target,
            holdout=holdout,
            noise=noise,
            feature_names=digits.feature_names,
            problem_seed=problem_seed,
        )


TableVector, DigitsVector = TableEnv.vector, DigitsEnv.vector


def _as_served(table: Columns) -> Columns:
    """Encoded, but where some column needs its tokens, all that hold text are left as they are."""
    texts = {} if all(map(is_plain, table.categories.values())) else table.categories
    others = select_columns([name for name in table.names if name not in texts], table)
    encoder = Featurizer.fit(others)
    encoded = Columns(encoder.transform(others), encoder.names)
    if not texts:
        return encoded
    raw = select_columns([*texts], table)
    names = [*raw.names, *encoded.names[: len(encoder.origins)]]
    return Columns(np.hstack([raw.matrix, encoded.matrix])[:, : len(names)], names, texts)


def _key(context: np.ndarray) -> tuple[object, ...] | bytes:
    return tuple(context) if context.dtype == object else context.tobytes()


def _by_context(part: Population) -> dict[tuple[object, ...] | bytes, np.ndarray]:
    return dict(zip(map(_key, part.contexts), cast(np.ndarray, part.means), strict=True))


def _with_targets(features: np.ndarray, cells: np.ndarray, targets: np.ndarray) -> Population:
    """As `_merge_repeats`, with each context's targets in place of its means."""
    _, firsts, inverse, counts = np.unique(np.nan_to_num(features, nan=-1), True, True, True, 0)
    ordered = targets[np.lexsort([targets[:, 0], inverse.ravel()]), 0]
    each = np.fromiter(np.split(ordered, counts.cumsum()), object, len(counts))
    return Population(cells[firsts], counts / max(len(features), 1), each)


def _merge_repeats(features: np.ndarray, cells: np.ndarray, payoffs: np.ndarray) -> Population:
    """`features` are the `cells` as numbers."""
    _, firsts, inverse, counts = np.unique(np.nan_to_num(features, nan=-1), True, True, True, 0)
    totals = np.zeros((len(firsts), payoffs.shape[1]))
    np.add.at(totals, inverse.ravel(), payoffs)
    return Population(cells[firsts], counts / max(len(features), 1), totals / counts[:, None])


class PayoffTable(NamedTuple):
    """Action a pays one of the equally likely `outcomes[kinds[row], a]`.

    For amounts in an `action_range`, the only outcome is the target.
    """

    features: Columns
    actions: Sequence[Label]
    kinds: np.ndarray
    outcomes: np.ndarray
    action_range: tuple[float, float] | None = None


def _payoff_table(
    data: LabelledData | None,
    target: str | ArrayLike,
    payoffs: Payoffs | None,
    action_range: AmountRange | None,
) -> PayoffTable:
    if data is None:
        raise ValueError(
            "Table-v0 needs `data`, a file, a frame or an array, and `target`, its label column"
        )
    if isinstance(data, tuple):
        data, target = cast(tuple[Contexts, ArrayLike], data)
    table = read_table(data)
    if payoffs is not None and action_range is not None:
        raise ValueError("amounts in an action_range are paid by the target, and take no payoffs")
    if payoffs is not None and not isinstance(payoffs, Mapping):
        return _by_row(table, payoffs)
    table, classes, kinds = _split_target(table, target)
    if payoffs is not None:
        actions, kinds, outcomes = _by_class(classes, kinds, payoffs)
        require_cells(len(table), len(actions), "the table's rewards")
        return PayoffTable(table, actions, kinds, outcomes)
    if action_range is not None or sum(type(each) is float for each in classes) > _MOST_FRACTIONS:
        targets = as_floats("the target of amounts", classes)
        refuse_rows(np.isinf(targets[kinds]), lambda _: "the target is infinite")
        is_own = action_range is None or (
            isinstance(action_range, str) and action_range == "target"
        )
        ends = (targets.min(), targets.max()) if is_own else cast(Sequence[float], action_range)
        return PayoffTable(table, (), kinds, targets[:, None, None], Grid.over(ends).ends)
    advice = 'If the target is an amount, give action_range="target".'
    require_cells(len(table), len(classes), "the table's rewards", advice)
    return PayoffTable(table, classes, kinds, np.eye(len(classes))[..., None])


def _by_row(table: Columns, payoffs: str | Sequence[str] | ArrayLike) -> PayoffTable:
    actions: Sequence[Label] = ()
    if np.asarray(payoffs).dtype.kind == "U":
        actions, columns = as_names(cast(Sequence[str], payoffs)), []
        for name in actions:
            table, column = take_column(table, name, "payoffs")
            columns.append(column)
        payoffs = np.column_stack(columns)
    paid = as_floats("payoffs", payoffs)
    if paid.ndim != 2 or len(paid) != len(table):
        raise ValueError(f"payoffs must have shape ({len(table)}, actions), not {paid.shape}")
    refuse_rows(~np.isfinite(paid).all(axis=1), lambda _: "a payoff is missing or infinite")
    return PayoffTable(
        table, actions or range(paid.shape[1]), np.arange(len(paid)), paid[..., None]
    )


def _by_class(
    classes: list[Label], kinds: np.ndarray, payoffs: ByClass
) -> tuple[list[Label], np.ndarray, np.ndarray]:
    stated = {label_text(label): row for label, row in payoffs.items()}
    rows = [stated.get(label_text(label)) for label in classes]
    actions = list(rows[0]) if isinstance(rows[0], Mapping) else []
    cells = []
    for label, row in zip(classes, rows, strict=True):
        if not isinstance(row, Mapping) or not row or row.keys() != set(actions):
            raise ValueError(
                f"payoffs must map every class to the same actions' payoffs, as in {{class: "
                f"{{action: payoff}}}}, but the class {label!r} has {row!r}"
            )
        cells += [as_floats("payoffs", row[action]).ravel() for action in actions]
    if not all(cell.size and np.isfinite(cell).all() for cell in cells):
        raise ValueError("a payoff must be a finite number, or a list of equally likely ones")
    length = math.lcm(*map(len, cells))
    require_cells(len(cells), length, "the lists of payoffs, made equally long,")
    outcomes = np.reshape([np.resize(cell, length) for cell in cells], (len(classes), -1, length))
    return actions, kinds, outcomes


def _split_target(
    table: Columns, target: str | ArrayLike
) -> tuple[Columns, list[Label], np.ndarray]:
    """The features, the distinct labels, and each row's index among them."""
    if isinstance(target, str):
        table, target = take_column(table, target, "target")
    labels, indices = distinct_labels(target, "target")
    if len(indices) != len(table):
        raise ValueError(f"the table has {len(table)} rows, but the target has {len(indices)}")
    if len(labels) < 2:
        raise ValueError(f"the target needs at least two labels, and has {labels}")
    return table, labels, indices


def distinct_labels(cells: ArrayLike, name: str) -> tuple[list[Label], np.ndarray]:
    """And each cell's index among them."""
    column = as_columns({name: cells})
    refuse_rows(np.isnan(column.matrix[:, 0]), lambda _: f"the {name} is missing")
    distinct, indices = np.unique(column[name], return_inverse=True)
    return [
        int(v) if isinstance(v, float) and v.is_integer() else v for v in distinct.tolist()
    ], indices


def take_column(table: Columns, wanted: str, setting: str) -> tuple[Columns, np.ndarray]:
    alike = [name for name in table.names if name_key(name) == name_key(wanted)]
    if wanted not in alike and len(alike) != 1:
        raise ValueError(
            f"the table has no column {wanted!r}: set {setting} to one of {table.names}"
        )
    name = wanted if wanted in alike else alike[0]
    rest = Columns(
        np.delete(table.matrix, table.names.index(name), axis=1),
        [other for other in table.names if other != name],
        {other: levels for other, levels in table.categories.items() if other != name},
    )
    return rest, table[name]


def read_table(data: LabelledData, text_columns: Sequence[str] = ()) -> Columns:
    if not isinstance(data, str | os.PathLike):
        return as_columns(cast(Contexts, data))
    from reweigh.io.ingest.typed_table import read_columns  # it loads DuckDB

    return as_columns(read_columns(data, as_text=text_columns))

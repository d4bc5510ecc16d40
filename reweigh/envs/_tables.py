"""Tables played as bandits: each row is a context, and says what each action pays."""

import warnings
from collections.abc import Sequence
from copy import copy
from typing import Any, Self, cast

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from reweigh._support.validation import (
    as_floats,
    real_number,
    whole_number,
)
from reweigh.data.amounts import Grid
from reweigh.data.columns import Columns, select_columns
from reweigh.data.kinds import is_plain
from reweigh.envs._bandit_env import BanditEnv
from reweigh.envs._payoffs import AmountRange, LabelledData, Payoffs, payoff_table
from reweigh.envs._texts import text_space
from reweigh.envs._truth import Population
from reweigh.models.featurizer import Featurizer
from reweigh.protocols import PolicyLike, Sb3Model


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
        return self._serving_holdout().value(policy)

    def _serving_holdout(self) -> Self:
        """A copy, which has played no round."""
        kept = copy(self)
        kept._population, kept._opening_round = self._kept_back, None
        return kept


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
        table = payoff_table(data, target, payoffs, action_range)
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
        payoffs_of = self._outcomes.mean(axis=2)
        (self._population, served_pay), (self._kept_back, self._kept_pay) = (
            _merge_repeats(features[rows], cells[rows], payoffs_of[kinds[rows]], bool(ends))
            for rows in (self._served_rows, self._kept_rows)
        )
        self._rows, self._kinds = cells[self._served_rows], kinds[self._served_rows]
        self._replace, self._by_label = bool(replace), payoffs is None and replace and not ends
        self._known = self._kept_pay | served_pay

    def _serving_holdout(self) -> Self:
        kept = super()._serving_holdout()
        kept._known = self._kept_pay  # a context that is also served has other targets here
        return kept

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


def _merge_repeats(
    features: np.ndarray, cells: np.ndarray, payoffs: np.ndarray, are_targets: bool
) -> tuple[Population, dict[object, np.ndarray]]:
    """`features` are the `cells` as numbers. Also each context's mean payoffs, or its targets."""
    _, firsts, inverse, counts = np.unique(np.nan_to_num(features, nan=-1), True, True, True, 0)
    if are_targets:
        ordered = payoffs[np.lexsort([payoffs[:, 0], inverse.ravel()]), 0]
        kept = np.fromiter(np.split(ordered, counts.cumsum()), object, len(counts))
    else:
        np.add.at(totals := np.zeros((len(firsts), payoffs.shape[1])), inverse.ravel(), payoffs)
        kept = totals / counts[:, None]
    population = Population(cells[firsts], counts / max(len(features), 1))
    return population, dict(zip(map(_key, population.contexts), kept, strict=True))

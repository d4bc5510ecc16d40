import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.validation import real_number, whole_number
from reweigh.envs._bandit_env import BanditEnv, drawn_in_bulk
from reweigh.envs._payoffs import LabelledData, Payoffs, payoff_table
from reweigh.envs._truth import Population
from reweigh.models.featurizer import Featurizer
from reweigh.protocols import PolicyLike, Sb3Model


@drawn_in_bulk
class TableEnv(BanditEnv):
    """A table as a bandit. Unless `payoffs` says otherwise, the right label pays 1 and others 0.

    `data` is a file, a frame or an array. `target` names its label column, or holds the labels.
    `payoffs` is a column name for each action, an (n, K) array, or `{class: {action: payoff}}`, in
    which a list holds equally likely payoffs. A `holdout` share of the rows is kept back, and the
    rest are served with replacement, or once each unless `replace`. Text columns are served
    one-hot, and a missing number as its column's median.
    """

    def __init__(
        self,
        data: LabelledData | None = None,
        target: str | ArrayLike = "target",
        *,
        payoffs: Payoffs | None = None,
        replace: bool = True,
        holdout: float = 0.25,
        noise: float = 0.0,
        feature_names: Sequence[str] | None = None,
        problem_seed: int = 0,
    ) -> None:
        columns, labels, kinds, self._outcomes = payoff_table(data, target, payoffs)
        encoder = Featurizer.fit(columns)
        features = encoder.transform(columns) + 0.0  # -0.0 becomes 0.0, as rows are found by bytes
        kept_back = round(len(features) * real_number("holdout", holdout, 0, 1))
        if kept_back >= len(features):
            raise ValueError(f"holdout={holdout} leaves none of the {len(features)} rows to serve")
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
            _merge_repeats(features[rows], self._outcomes.mean(axis=2)[kinds[rows]])
            for rows in (order[kept_back:], order[:kept_back])
        )
        self.holdout_rows = kept_back
        self._rows, self._kinds = features[order[kept_back:]], kinds[order[kept_back:]]
        self._replace, self._by_label = bool(replace), payoffs is None and replace
        self._means_of = {
            context.tobytes(): means
            for part in (self._kept_back, self._served)
            for context, means in zip(part.contexts, cast(np.ndarray, part.means), strict=True)
        }

    def sample_contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return self._rows[rng.integers(len(self._rows), size=n)]

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        """Each action's mean payoff among the table's rows with these very features."""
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
        """The policy's mean payoff, or its accuracy, on the rows that are never served."""
        if not self.holdout_rows:
            raise ValueError("no rows were kept back: make the env with a holdout above 0")
        return self._value_on(self._kept_back, policy)

    @cached_property
    def _population(self) -> Population:
        return self._served

    def _draw_outcomes(
        self, rounds: np.ndarray, noise_rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self._by_label:
            return super()._draw_outcomes(rounds, noise_rng)
        from scipy.special import ndtr

        rows, normals = self._next_rows(rounds), noise_rng.standard_normal((len(rounds), 2))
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


def _merge_repeats(features: np.ndarray, payoffs: np.ndarray) -> Population:
    contexts, inverse, counts = np.unique(features, axis=0, return_inverse=True, return_counts=True)
    totals = np.zeros((len(contexts), payoffs.shape[1]))
    np.add.at(totals, inverse.ravel(), payoffs)
    return Population(contexts, counts / max(len(features), 1), totals / counts[:, None])


make_vector = TableEnv.vector

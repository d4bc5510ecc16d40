import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from reweigh._support.labels import Label
from reweigh._support.validation import real_number, require_cells, whole_number
from reweigh.data.columns import Columns, default_names
from reweigh.data.extras import mix
from reweigh.envs._bandit_env import drawn_in_bulk
from reweigh.envs._on_offer import OfferEnv
from reweigh.envs._truth import Population, RoundNumbers, equally_likely

_REACH = math.sqrt(3)
_TRUTH_ROUNDS, _TRUTH_CELLS = 2**16, 2**23


@drawn_in_bulk
class CatalogueEnv(OfferEnv):
    """Each round offers `n_actions` of the `n_items` that are on sale, each for `lifetime` rounds.

    An item's mean reward is c·w + x·Wc for its features c and the context x, plus an effect of its
    own with the deviation `item_noise`. Features are uniform with variance 1, and each of the two
    terms has a variance of about 1/2.
    """

    def __init__(
        self,
        n_actions: int = 10,
        n_features: int = 5,
        *,
        n_action_features: int = 5,
        n_items: int = 200,
        lifetime: int = 2000,
        item_noise: float = 0.2,
        noise: float = 1.0,
        problem_seed: int = 0,
    ) -> None:
        self._context_width = whole_number("n_features", n_features, 1)
        whole_number("n_action_features", n_action_features, 1)
        self.n_items = whole_number("n_items", n_items, whole_number("n_actions", n_actions, 1))
        self.lifetime = whole_number("lifetime", lifetime, 1)
        self.item_noise = real_number("item_noise", item_noise, 0)
        require_cells(n_features + n_actions, 1000 * n_action_features, "a thousand observations")
        self._own_names = [f"c{j}" for j in range(n_action_features)]
        names = self._names(default_names(n_features), self._own_names, n_actions)
        super().__init__(
            n_actions,
            len(names),
            low=-_REACH,
            high=_REACH,
            noise=noise,
            feature_names=names,
            problem_seed=problem_seed,
        )
        rng = np.random.default_rng([problem_seed, 0])
        self.coefficients = rng.standard_normal((1 + n_features, n_action_features))
        self.coefficients /= np.sqrt(2 * n_action_features * np.r_[1, [n_features] * n_features])[
            :, None
        ]
        self._salts = rng.integers(2**63, size=n_action_features + 1).astype(np.uint64)

    def sample_contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return self._observations(np.zeros(n, dtype=np.int64), rng)

    def mean_rewards(self, contexts: np.ndarray, rounds: np.ndarray | None = None) -> np.ndarray:
        own = self._traits(self.items_in(contexts))
        # Not BLAS, whose rounding depends on how many rows it is given.
        tastes = np.einsum("np,pq->nq", contexts[:, : self._context_width], self.coefficients[1:])
        liked = np.einsum("nq,nsq->ns", tastes + self.coefficients[0], own[..., 1:])
        return liked + self.item_noise * own[..., 0]

    def _traits(self, items: np.ndarray) -> np.ndarray:
        """Each item's own effect and then its features, which follow from its number alone."""
        bits = mix(mix(items.astype(np.uint64))[..., None] + self._salts) >> np.uint64(11)
        return _REACH * (bits / 2**52 - 1)

    def _observations(self, rounds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One item is drawn from each of `n_actions` equal parts of those on sale."""
        contexts, draws = np.hsplit(
            rng.random((len(rounds), self._context_width + self.n_actions)), [self._context_width]
        )
        edges = np.arange(self.n_actions + 1) * self.n_items // self.n_actions
        items = (rounds * self.n_items // self.lifetime)[:, None] + edges[:-1]
        items += (draws * np.diff(edges)).astype(np.int64)
        return self._folded(_REACH * (2 * contexts - 1), items, self._traits(items)[..., 1:])

    def _draw_outcomes(
        self, rounds: np.ndarray, noise_rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        means = self.mean_rewards(contexts := self._observations(rounds, self.np_random))
        return contexts, means, self.sample_rewards(means, noise_rng)

    def contexts_of(self, observations: np.ndarray) -> Columns:
        return Columns(observations[:, : self._context_width], default_names(self._context_width))

    def _described(self, items: np.ndarray) -> tuple[Sequence[Label], Columns]:
        features = Columns(self._traits(items)[:, 1:], self._own_names)
        return [f"item {item}" for item in items.tolist()], features

    @cached_property
    def _population(self) -> Population:
        return equally_likely(self._example)

    def _true_average(
        self,
        population: Population,
        rounds: RoundNumbers | None,
        measure: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> float:
        """Over offers from what was on sale in those rounds."""
        asked = self._rounds_asked(rounds)
        count = min(_TRUTH_ROUNDS, _TRUTH_CELLS // self.n_features + 1)
        numbers = np.array([asked[(2 * i + 1) * len(asked) // (2 * count)] for i in range(count)])
        contexts = self._observations(numbers, np.random.default_rng([self.problem_seed, 1]))
        return float(measure(contexts, self.mean_rewards(contexts) - self._action_costs).mean())


make_vector = CatalogueEnv.vector

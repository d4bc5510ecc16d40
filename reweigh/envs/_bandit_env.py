"""The base class of every bandit environment."""

import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property, wraps
from typing import NamedTuple, TypeVar, cast

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from numpy.typing import ArrayLike

from reweigh._support.labels import Label, as_labels
from reweigh._support.validation import (
    as_floats,
    as_mask,
    real_number,
    require_cells,
    whole_number,
)
from reweigh.data.amounts import Grid
from reweigh.data.arrays import action_count
from reweigh.data.columns import Contexts, default_names
from reweigh.envs._layout import Layout, OfferLayout
from reweigh.envs._texts import TextLayout, holds_text
from reweigh.envs._truth import (
    ROWS_AT_ONCE,
    ActionTruth,
    AmountTruth,
    Measure,
    Population,
    RoundNumbers,
    as_amounts_in,
    as_round_numbers,
    best_means,
    equally_likely,
)
from reweigh.protocols import PolicyLike, Sb3Model

_TRUTH_CONTEXTS, _TRUTH_FEWER = 2**18, 2**15  # the second for texts and for amounts

Constructor = TypeVar("Constructor", bound=Callable[..., None])


class PotentialOutcomes(NamedTuple):
    """Rounds before any action is chosen: what each action would bring."""

    contexts: np.ndarray
    masks: np.ndarray | None
    rewards: np.ndarray  # (n, K); amounts have no columns, since each is paid when it is played
    regrets: np.ndarray


def _accepting_render_mode(constructor: Constructor) -> Constructor:
    """Let an `__init__` take the `render_mode=None` that Gymnasium's tools pass to every env."""
    parameters = inspect.signature(constructor).parameters.values()
    if any(each.name == "render_mode" or each.kind == each.VAR_KEYWORD for each in parameters):
        return constructor

    @wraps(constructor)
    def construct(
        self: object, *arguments: object, render_mode: str | None = None, **settings: object
    ) -> None:
        if render_mode is not None:
            # On a TypeError, stable-baselines3 asks again without a mode.
            raise TypeError(
                f"{type(self).__name__} draws nothing, so its render_mode must be None, "
                f"not {render_mode!r}"
            )
        constructor(self, *arguments, **settings)

    return cast(Constructor, construct)


class BanditEnv(gymnasium.Env, ABC):
    """A contextual bandit in which one round is one episode.

    A subclass writes `sample_contexts` and `mean_rewards`, and if it likes `allowed_actions` and
    `sample_rewards`. It may give any of the arguments as a class attribute instead. Every
    subclass accepts `render_mode=None`. One whose contexts hold text states an `observation_space`
    with `Text` in it. Its contexts are then an array of texts, or for a `Dict` a dict of columns.

    With an `action_range`, the action is a number. `mean_rewards(contexts, amounts)` then gives a
    mean for each row, and `sample_rewards` may take the `amounts` as its third argument.

    Args:
        n_actions: K. By default it is read off `mean_rewards`.
        n_features: The length of a context. By default it is read off `sample_contexts`.
        action_range: In place of `n_actions`, the lowest and the highest amount.
        low: The least value of each feature, for the observation space.
        high: The greatest.
        noise: The standard deviation of the rewards around their means.
        action_labels: The actions' names. By default they are 0 to K - 1.
        feature_names: The features' names. By default they are x0, x1 and so on.
        problem_seed: Fixes the problem, and the sample on which `value` is measured.

    Examples:
        >>> class Threshold(BanditEnv):
        ...     def sample_contexts(self, n, rng):
        ...         return rng.uniform(size=(n, 1))
        ...     def mean_rewards(self, contexts):
        ...         return np.column_stack([contexts, 1 - contexts])
        >>> env = Threshold(noise=0.1)
        >>> env.n_actions, round(env.value("uniform"), 2), round(env.optimal_value, 2)
        (2, 0.5, 0.75)
    """

    action_range: tuple[float, float] | None = None
    noise: float = 0.0
    problem_seed: int = 0
    low: float | np.ndarray = -1e30
    high: float | np.ndarray = 1e30
    _round: PotentialOutcomes | None = None
    _sampled_like: np.ndarray | None = None
    _noise_rng: np.random.Generator | None = None
    _rounds_since_seed = 0
    _opening_round: tuple[np.ndarray, np.ndarray] | None = None  # its context, and its means
    _stated_optimum: float | None = None
    _action_costs: np.ndarray | float = 0.0
    _offer_layout: OfferLayout | None = None

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = _accepting_render_mode(cls.__init__)  # type: ignore[method-assign]

    @_accepting_render_mode
    def __init__(
        self,
        n_actions: int | None = None,
        n_features: int | None = None,
        *,
        action_range: tuple[float, float] | None = None,
        low: float | np.ndarray | None = None,
        high: float | np.ndarray | None = None,
        noise: float | None = None,
        action_labels: Sequence[Label] | None = None,
        feature_names: Sequence[str] | None = None,
        problem_seed: int | None = None,
    ) -> None:
        if action_range is not None:
            self.action_range = Grid.over(action_range).ends
        if self.action_range is not None and (n_actions, action_labels) != (None, None):
            raise ValueError("amounts in an action_range take no n_actions or action_labels")
        if n_actions is not None:
            self.n_actions = action_count(n_actions)
        if n_features is not None:
            self.n_features = whole_number("n_features", n_features, 1)
            require_cells(100, self.n_features, "a hundred of the env's contexts")
        if low is not None:
            self.low = low
        if high is not None:
            self.high = high
        if noise is not None:
            self.noise = real_number("noise", noise, 0)
        if action_labels is not None:
            self.action_labels = as_labels(action_labels)
        if feature_names is not None:
            self.feature_names = tuple(feature_names)
        if problem_seed is not None:
            self.problem_seed = whole_number("problem_seed", problem_seed)

    @abstractmethod
    def sample_contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Draw independent contexts.

        Args:
            n: How many.
            rng: The only source of randomness to use.

        Returns:
            A matrix of shape (n, features).
        """

    @abstractmethod
    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        """Give each action's expected reward.

        An env that drifts takes a further argument, `rounds`: an array with the number of each
        row's round, counted from 0 at the last seeded `reset`.

        Args:
            contexts: Rows as `sample_contexts` gives them.

        Returns:
            A matrix of shape (n, K).
        """

    def sample_rewards(self, means: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw every action's reward, of which only the played one is revealed.

        Args:
            means: What `mean_rewards` gave.
            rng: The only source of randomness to use.

        Returns:
            A matrix of the same shape. By default it is the means plus Gaussian `noise`.
        """
        return means + self.noise * rng.standard_normal((len(means), 1)[: means.ndim])

    def best_amounts(self, contexts: np.ndarray) -> np.ndarray | None:
        """Give the optimum, if the action is a number and the env does not drift.

        Args:
            contexts: Rows as `sample_contexts` gives them.

        Returns:
            The best amount for each row. With None, a search on ever finer grids finds it.
        """
        return None

    def allowed_actions(self, contexts: np.ndarray) -> np.ndarray | None:
        """Say which actions may be played.

        Args:
            contexts: Rows as `sample_contexts` gives them.

        Returns:
            Booleans of shape (n, K), or None if every action is always allowed.
        """
        return None

    @classmethod
    def vector(
        cls,
        num_envs: int = 1,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
        **settings: object,
    ) -> gymnasium.vector.VectorEnv:
        """Make the natively vectorised form. This method is fit to be a `vector_entry_point`.

        Args:
            num_envs: The rounds that each step plays.
            autoreset_mode: By default a step also shows the next rounds. Gymnasium's wrappers for
                observations need "NextStep", in which every other step only resets.
            **settings: The arguments of this class.

        Returns:
            A vector env.
        """
        from reweigh.envs._vector import BanditVectorEnv

        env = cls(**settings)  # type: ignore[arg-type]
        return BanditVectorEnv(env, num_envs, autoreset_mode)

    def value(
        self, policy: PolicyLike | Sb3Model | str, rounds: RoundNumbers | None = None
    ) -> float:
        """Measure a policy's true mean reward on the contexts that are served.

        Args:
            policy: A policy, an agent, a stable-baselines3 model, or "uniform". For amounts it
                may also be a function or a regressor, whose very amounts are then played.
            rounds: For an env that `drifts`, the round to judge it in, or those to average over,
                such as `range(1500, 2000)`. They count from 0, as the rows of a log from
                `collect` do, and may lie in the future. By default they are all that have been
                played since the env was last seeded, or round 0. Any other env ignores this.

        Returns:
            The value. It is exact for finitely many contexts, and otherwise an average over a
            large sample that `problem_seed` fixes. Asking changes nothing.
        """
        layout = self._offer_layout or Layout(self.action_labels, self.feature_names)
        if self._text_layout:
            layout = TextLayout(self.action_labels, self.observation_space)
        earnings = _truth_of(self).earnings(policy, layout, type(self).__name__)
        return self._true_average(earnings, rounds)

    def optimal_value_in(self, rounds: RoundNumbers | None) -> float:
        """Measure what the best action for each context and round earns.

        Args:
            rounds: As for `value`.

        Returns:
            The value, by the same measure as `value`. If the env drifts in those rounds, no
            fixed policy may reach it. A log's regrets are measured against the same actions.
        """
        return self._true_average(_truth_of(self).optimum, rounds)

    @property
    def optimal_value(self) -> float:
        """The value of the best possible policy: `optimal_value_in` the rounds played so far."""
        return self.optimal_value_in(None) if self._stated_optimum is None else self._stated_optimum

    @optimal_value.setter
    def optimal_value(self, stated: float) -> None:
        self._stated_optimum = stated

    @cached_property
    def drifts(self) -> bool:
        """Whether the means depend on the round, because `mean_rewards` takes `rounds`."""
        return _takes(self.mean_rewards, "rounds", 1 if self._grid is None else 2)

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        """Start a round.

        Args:
            seed: Fixes this round, which becomes round 0, and all that follow.
            options: Not used.

        Returns:
            The context, and an info with `action_mask` if some actions may be forbidden.
        """
        seed_rounds(self, seed)
        self._round = draw_rounds(self, 1)
        masks = self._round.masks
        info: dict[str, object] = {} if masks is None else {"action_mask": masks[0].astype(np.int8)}
        return observation_of(self, self._round.contexts[0]), info

    def step(self, action: ArrayLike) -> tuple[np.ndarray, float, bool, bool, dict[str, object]]:
        """Play the round.

        Args:
            action: An index from 0 to K - 1, or an amount.

        Returns:
            The same context, the reward, True, False, and an info with `regret` and `reward`.
        """
        if self._round is None:
            raise gymnasium.error.ResetNeeded("a round is one episode: call reset before each step")
        if self._grid is not None:
            chosen = as_amounts_in(self._grid, action, 1)
        elif (index := int(cast(int, action))) == action and 0 <= index < self.n_actions:
            chosen = np.array([index])
        else:
            raise ValueError(f"the action must be from 0 to {self.n_actions - 1}, not {action!r}")
        played, self._round = self._round, None
        reward, regret = (each.item() for each in pay(self, played, chosen))
        info: dict[str, object] = {"regret": regret, "reward": reward}
        return observation_of(self, played.contexts[0]), reward, True, False, info

    def action_masks(self) -> np.ndarray:
        """Give the current round's mask, under the name that sb3-contrib looks for.

        Returns:
            K booleans, true for each allowed action.
        """
        if self._round is None or self._round.masks is None:
            return np.ones(self.n_actions, dtype=bool)
        return self._round.masks[0].copy()

    # These are worked out on first use, so a subclass may set its fields after `__init__`.
    @cached_property
    def n_features(self) -> int:
        """The length of a context."""
        return int(self._example[0].size)

    @cached_property
    def n_actions(self) -> int:
        """The number of actions, K, or of the cells in a range of amounts."""
        if self._grid is not None:
            return self._grid.cells
        example = self._example if self._text_layout is None else self._as_sampled(self._example)
        return action_count(np.shape(self._stated_means(example, np.zeros(2, np.int64)))[-1])

    @cached_property
    def action_labels(self) -> tuple[Label, ...]:
        """The actions' names."""
        return self._grid.labels if self._grid else tuple(range(self.n_actions))

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        """The features' names."""
        return self._text_layout.names if self._text_layout else default_names(self.n_features)

    @cached_property
    def action_space(self) -> spaces.Discrete | spaces.Box:  # type: ignore[override]
        """The indices from 0 to K - 1, or one number in the `action_range`."""
        if self._grid is not None:
            return spaces.Box(*self._grid.ends, (1,), np.float64)
        return spaces.Discrete(self.n_actions)

    @cached_property
    def observation_space(self) -> spaces.Box:  # type: ignore[override]
        """Contexts, between `low` and `high`."""
        return spaces.Box(self.low, self.high, (self.n_features,), dtype=np.float64)

    @cached_property
    def _grid(self) -> Grid | None:
        return None if self.action_range is None else Grid.over(self.action_range)

    @cached_property
    def _text_layout(self) -> TextLayout | None:
        """It has no actions. The default space is not asked, since that asks for an example."""
        if inspect.getattr_static(self, "observation_space") is BanditEnv.observation_space:
            return None
        space = self.observation_space
        return TextLayout((), space) if holds_text(space) else None

    @cached_property
    def _example(self) -> np.ndarray:
        return self._as_rows(self.sample_contexts(2, np.random.default_rng(0)))

    @cached_property
    def _population(self) -> Population:
        count = _TRUTH_FEWER if self._text_layout or self._grid else _TRUTH_CONTEXTS
        require_cells(count, self.n_features, "the sample for the env's true values")
        stand_in = copy(self)
        contexts = stand_in._contexts(count, np.random.default_rng([self.problem_seed, 1]))
        self._sampled_like = stand_in._sampled_like
        return equally_likely(contexts)

    def _true_average(self, measure: Measure, rounds: RoundNumbers | None) -> float:
        population, numbers = self._population, self._rounds_asked(rounds)
        if not self.drifts:
            numbers = range(1)
            self._warn_of_hidden_drift()
        return population.average(measure, numbers, self.n_actions)

    def _rounds_asked(self, rounds: RoundNumbers | None) -> range | np.ndarray:
        """By default those played since the env was last seeded, or round 0."""
        if rounds is None:
            return range(max(self._rounds_since_seed, 1))
        return as_round_numbers(rounds)

    def _warn_of_hidden_drift(self) -> None:
        if self._opening_round is None:
            return
        context, means = self._opening_round
        now = self._means_at_start(context)
        if not np.allclose(now, means, rtol=1e-5, atol=1e-5 * np.abs(means).max(), equal_nan=True):
            warnings.warn(
                f"the mean rewards of {type(self).__name__} have changed since its first round, "
                "and this value is about its present state alone. To be judged over its rounds, "
                "an env that drifts must write mean_rewards(self, contexts, rounds)",
                stacklevel=4,
            )

    def _means_at_start(self, contexts: np.ndarray) -> np.ndarray:
        return _truth_of(self).means(contexts, np.zeros(len(contexts), dtype=np.int64))

    def _means_at(
        self, contexts: np.ndarray, amounts: np.ndarray, rounds: np.ndarray
    ) -> np.ndarray:
        """Of several amounts for each context."""
        means, step = np.empty(amounts.shape), max(ROWS_AT_ONCE // len(contexts), 1)
        for start in range(0, amounts.shape[1], step):
            count = (own := amounts[:, start : start + step]).shape[1]
            shown = self._as_sampled(contexts.repeat(count, axis=0))
            stated = self._stated_means(shown, rounds.repeat(count), own.flatten())
            found = self._shaped("mean_rewards", stated, own.size)
            means[:, start : start + step] = found.reshape(own.shape)
        return means

    def _optima(self, contexts: np.ndarray) -> np.ndarray | None:
        stated = self.best_amounts(self._as_sampled(contexts))
        return None if stated is None else self._shaped("best_amounts", stated, len(contexts))

    def _amounts_paid(self, means: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        assert self._noise_rng is not None
        more = (amounts.copy(),) if self._samples_by_amount else ()
        sampled = self.sample_rewards(means.copy(), self._noise_rng, *more)
        return self._shaped("sample_rewards", sampled, len(means))

    @cached_property
    def _samples_by_amount(self) -> bool:
        return _takes(self.sample_rewards, "amounts", 2)

    def _draw_outcomes(
        self, rounds: np.ndarray, noise_rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """These rounds' contexts, and every action's mean and reward."""
        contexts = self._contexts(len(rounds), self.np_random)
        if self._grid is not None:
            return contexts, np.empty((len(rounds), 0)), np.empty((len(rounds), 0))
        means = self._means(contexts, rounds)
        sampled = self.sample_rewards(means, noise_rng)
        return contexts, means, self._shaped("sample_rewards", sampled, len(rounds), self.n_actions)

    def _count_played(self, n: int) -> None:
        self._rounds_since_seed += n

    def _contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        sampled = self._as_rows(self.sample_contexts(n, rng))
        if self._text_layout:
            if len(sampled) != n:
                raise ValueError(f"sample_contexts must return {n} contexts, not {len(sampled)}")
            return sampled
        self._sampled_like = sampled[:0]
        contexts = sampled.reshape(len(sampled), -1)
        contexts = self._shaped("sample_contexts", contexts, n, self.n_features)
        return contexts.astype(self.observation_space.dtype, copy=False)

    def _as_rows(self, contexts: Contexts) -> np.ndarray:
        if self._text_layout:
            return self._text_layout.rows(contexts)
        if isinstance(contexts, Mapping) or (rows := np.asarray(contexts)).dtype.kind == "U":
            raise ValueError(
                f"the contexts of {type(self).__name__} are no matrix of numbers. For text, state "
                "an observation_space with gymnasium.spaces.Text in it, alone or in a Dict"
            )
        return rows

    def _as_sampled(self, contexts: np.ndarray) -> np.ndarray:
        """Observations in the type and shape that the subclass itself gave them."""
        if self._text_layout:
            return cast(np.ndarray, self._text_layout.as_sampled(contexts))
        if (like := self._sampled_like) is None:
            return contexts
        dtype = like.dtype if like.dtype.kind in "biu" else contexts.dtype
        return contexts.astype(dtype, copy=False).reshape(len(contexts), *like.shape[1:])

    def _stated_means(
        self, contexts: np.ndarray, rounds: np.ndarray, *amounts: np.ndarray
    ) -> np.ndarray:
        return self.mean_rewards(contexts, *amounts, *[rounds] * self.drifts)

    def _means(self, contexts: np.ndarray, rounds: np.ndarray) -> np.ndarray:
        means = self._stated_means(self._as_sampled(contexts), rounds)
        return self._shaped("mean_rewards", means, len(contexts), self.n_actions)

    def _masks(self, contexts: np.ndarray) -> np.ndarray | None:
        allowed = self.allowed_actions(self._as_sampled(contexts))
        if allowed is not None and self._grid is not None:
            raise ValueError(f"the action of {type(self).__name__} is a number, which has no mask")
        return as_mask(allowed, len(contexts), self.n_actions)

    def _shaped(self, method: str, values: ArrayLike, *shape: int) -> np.ndarray:
        matrix = as_floats(f"the result of {method}", values)
        if matrix.shape != shape:
            raise ValueError(
                f"{type(self).__name__}.{method} must return shape {shape}, not {matrix.shape}"
            )
        return matrix


def _truth_of(env: BanditEnv) -> ActionTruth | AmountTruth:
    """Copies are asked, so that an env which counts its calls does not count these."""
    if env._grid is None:
        return ActionTruth(lambda *rows: copy(env)._means(*rows), env._masks, env._action_costs)
    return _amount_truth_of(env)


def _amount_truth_of(env: BanditEnv) -> AmountTruth:
    grid = cast(Grid, env._grid)
    return AmountTruth(grid, lambda *rows: copy(env)._means_at(*rows), env._masks, env._optima)


def draws_in_bulk(env: BanditEnv) -> bool:
    """Ours give the same rounds, drawn singly or many at once. A user's subclass may not."""
    return type(env).__module__.startswith("reweigh.")


def less_costs(env: BanditEnv, costs: np.ndarray) -> BanditEnv:
    """A copy whose true values are net of what each action costs."""
    net = copy(env)
    net._action_costs = costs
    return net


def means_at_start(env: BanditEnv, contexts: np.ndarray) -> np.ndarray:
    """Each action's mean reward in round 0, for contexts as a log holds them."""
    return env._means_at_start(env._as_rows(contexts))


def best_at_start(env: BanditEnv, contexts: np.ndarray) -> np.ndarray:
    """Likewise the best amounts."""
    rounds = np.zeros(len(contexts), dtype=np.int64)
    return _amount_truth_of(env).optima(env._as_rows(contexts), rounds)


def observation_of(env: BanditEnv, context: np.ndarray) -> np.ndarray:
    """As Gymnasium shows it, in a copy."""
    texts = env._text_layout
    return context.copy() if texts is None else cast(np.ndarray, texts.observation(context))


def seed_rounds(env: BanditEnv, seed: int | None) -> None:
    """Seed as `reset` does, without drawing a round. A seed starts again from round 0."""
    gymnasium.Env.reset(env, seed=seed)
    if seed is not None or env._noise_rng is None:
        env._noise_rng, env._rounds_since_seed = env.np_random.spawn(1)[0], 0


def draw_rounds(env: BanditEnv, n: int) -> PotentialOutcomes:
    """The next rounds. They count only once they are paid."""
    assert env._noise_rng is not None
    contexts, means, rewards = env._draw_outcomes(
        env._rounds_since_seed + np.arange(n), env._noise_rng
    )
    masks = env._masks(contexts)
    if not env._rounds_since_seed:
        opening = env._means_at_start(contexts[:1]) if env._grid else means[:1].copy()
        env._opening_round = contexts[:1].copy(), opening
    return PotentialOutcomes(contexts, masks, rewards, best_means(means, masks)[:, None] - means)


def pay(
    env: BanditEnv, drawn: PotentialOutcomes, actions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rewards and the regrets of playing those rounds, which then count."""
    rows = np.arange(len(actions))
    if env._grid is None:
        cells = rows * env.n_actions + actions
        rewards, regrets = drawn.rewards.take(cells), drawn.regrets.take(cells)
    else:
        contexts, rounds = drawn.contexts, env._rounds_since_seed + rows
        tried = np.column_stack([actions, _amount_truth_of(env).optima(contexts, rounds)])
        means, best = env._means_at(contexts, tried, rounds).T
        rewards, regrets = env._amounts_paid(means, actions), np.maximum(best - means, 0)
    env._count_played(len(actions))
    return rewards, regrets


def _takes(method: Callable[..., object], name: str, place: int) -> bool:
    """Whether it has an argument in that place that it needs, or that has this name."""
    return any(
        each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        and (each.default is each.empty or each.name == name)
        for each in list(inspect.signature(method).parameters.values())[place : place + 1]
    )

"""A model as a policy, and what is known of it: how it sees its env, and what it has played."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from gymnasium import ObservationWrapper, spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from numpy.typing import ArrayLike
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import make_proba_distribution
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, VecTransposeImage
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from reweigh._support.files import PathLike
from reweigh._support.labels import Label, as_labels
from reweigh._support.validation import as_mask, refuse_rows
from reweigh.data.amounts import Grid
from reweigh.data.columns import Columns, Contexts, as_contexts, default_names, select_columns
from reweigh.data.lineage import Lineage
from reweigh.data.log import BanditLog, held_log, rounds_of
from reweigh.data.rounds import Header, Rounds, content_id, join_rounds
from reweigh.envs._layout import ByPlace, Layout, OfferLayout, grid_of
from reweigh.integrations.sb3._amounts import AmountLaw, acting_network, normal_of, with_bounds
from reweigh.integrations.sb3._draws import algorithm_of, require_known
from reweigh.models.observations import as_logged, one_hot
from reweigh.policy.policy import Policy
from reweigh.policy.selectors import best_allowed

_ROWS_AT_ONCE, _STEPS_A_BLOCK = 8192, 1024
_CLIP = 10.0  # of VecNormalize, by default


def as_policy(
    model: BaseAlgorithm,
    *,
    deterministic: bool = True,
    vec_normalize: VecNormalize | Literal[False] | None = None,
    observation_space: spaces.Space | None = None,
) -> Policy:
    """Freeze a copy of a model as it is now.

    The copy is refused on the rounds that `collect` or a LogCallback saw this very object play. Of
    other training, or of any before `model.save`, nothing is known.

    Args:
        model: PPO, A2C, DQN, SAC or MaskablePPO.
        deterministic: Whether to play the best allowed action, as `model.predict` can. Otherwise
            the policy has the model's own distribution, without any floor. A single amount is
            played, as it is judged, as a uniform draw from a narrow band around it.
        vec_normalize: For a model that was loaded without its env, the statistics that it was
            trained under, or False to say that there were none.
        observation_space: For such a model, the env's own space. It tells how an image's numbers
            are ordered in a context.

    Returns:
        A policy that takes raw contexts, and `candidates` too if the model's env has those.

    Examples:
        >>> from stable_baselines3 import A2C
        >>> as_policy(A2C("MlpPolicy", "reweigh/Linear-v0"))
        Policy(A2C, deterministic, 5 actions)
    """
    require_known(model)
    if vec_normalize not in (None, False) and not isinstance(vec_normalize, VecNormalize):
        raise ValueError(f"vec_normalize must be a VecNormalize, not {vec_normalize!r}")
    normalizer = model.get_vec_normalize_env() if vec_normalize is None else vec_normalize or None
    if normalizer is None and vec_normalize is None:
        _warn_of_lost_normalisation(model)
    if observation_space is None:
        env = model.get_env()
        observation_space = _former_space(model) if env is None else raw_space(env)
    elif spaces.flatdim(observation_space) != spaces.flatdim(model.observation_space):
        raise ValueError(f"the model sees {model.observation_space}, not {observation_space}")
    policy = ModelPolicy(model, deterministic, normalizer, observation_space)
    layout = training_of(model).last_layout(model)
    return ByPlace(policy, layout) if isinstance(layout, OfferLayout) else policy


class ModelPolicy(Policy):
    grid: Grid | None = None

    def __init__(
        self,
        model: BaseAlgorithm,
        deterministic: bool,
        normalizer: VecNormalize | None,
        space: spaces.Space,
    ) -> None:
        env = model.get_env()
        self._name = algorithm_of(model).__name__
        self._space = space
        self._actions = _unseeded(model.action_space)
        self.action_labels, self.feature_names = (None, None) if env is None else _stated_names(env)
        own = training_of(model).rescaled_to or grid_of(model.action_space, self._name)
        if (grid := with_bounds(own, model)) is not None:
            self.grid, self.action_range, self.action_labels = grid, grid.ends, grid.labels
        self._n_actions = len(grid.labels) if grid else int(model.action_space.n)
        names = self.feature_names or default_names(spaces.flatdim(space))
        self._layout = Layout(range(self._n_actions), names, space)
        self._deterministic = deterministic
        self._epsilon = min(model.exploration_rate, 1.0) if isinstance(model, DQN) else None
        self._normalizer = copy.deepcopy(normalizer)  # the statistics, and not the env
        self.learned_from = training_of(model).lineages()
        # The live distribution holds part of a gradient's graph, which cannot be copied.
        network = acting_network(model)
        stand_ins: dict[int, object] = {id(network.optimizer): None}
        if self._epsilon is None:
            stand_ins[id(network.action_dist)] = make_proba_distribution(self._actions)
        self._network = copy.deepcopy(network, stand_ins)
        self._network.set_training_mode(False)

    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        rows = self._rows(contexts)
        allowed = as_mask(mask, len(rows), self._n_actions)
        values = np.empty((len(rows), 2 if self.grid else self._n_actions))
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            values[part] = self._values(rows[part])
        if self.grid is not None:
            if mask is not None:
                raise ValueError(f"this {self._name} plays amounts, which take no mask")
            law = AmountLaw(self.grid, cast(spaces.Box, self._actions), values)
            return self.grid.around(law.modes()) if self._deterministic else law.chances()
        if self._deterministic:
            return best_allowed(values, allowed)
        allowed = np.ones(values.shape, dtype=bool) if allowed is None else allowed
        if self._epsilon is not None:
            even = allowed / allowed.sum(axis=1, keepdims=True)
            return (1 - self._epsilon) * best_allowed(values, allowed) + self._epsilon * even
        logits = torch.from_numpy(np.where(allowed, values, -np.inf))
        return logits.softmax(dim=1).numpy()

    def save(self, path: PathLike) -> None:
        raise ValueError(f"a policy file cannot hold a {self._name} network: use model.save")

    def __repr__(self) -> str:
        kind = "deterministic" if self._deterministic else "stochastic"
        actions = f"amounts {self.grid}" if self.grid else f"{self._n_actions} actions"
        return f"Policy({self._name}, {kind}, {actions})"

    def _rows(self, contexts: Contexts) -> np.ndarray:
        names, observed = self._layout.names, self._layout.header
        if observed.feature_names != names and isinstance(contexts, Mapping | Columns):
            with suppress(ValueError):  # the columns may also be those of the flat vector
                contexts = one_hot(contexts, observed.feature_names, observed.categories)
        raw = as_contexts(contexts)
        if isinstance(raw, Columns) and self.feature_names is None and not raw.categories:
            raw = raw.matrix  # with no names to go by, columns go by position
        columns = select_columns(names, raw)
        if columns.categories:
            text = next(iter(columns.categories))
            raise ValueError(f"{self._name} takes only numbers, but column {text!r} holds text")
        require_finite(columns.matrix)
        return columns.matrix

    def _values(self, rows: np.ndarray) -> np.ndarray:
        """Q-values, logits, or the mean and the deviation of a normal."""
        observations = as_observations(self._space, rows)
        if self._normalizer is not None:
            observations = self._normalizer.normalize_obs(observations)
        # This also puts an image's channels where the network has them.
        tensor, _ = self._network.obs_to_tensor(observations)
        with torch.no_grad():
            if self._epsilon is not None:
                return self._network.q_net(tensor).cpu().numpy()
            if self.grid is None:
                values = self._network.get_distribution(tensor).distribution.logits
            else:
                values = normal_of(self._network, tensor)
        # That object keeps its last answer, and what a policy holds names it in a Decider.
        self._network.action_dist = make_proba_distribution(self._actions)
        return values.cpu().numpy()


def _unseeded(space: spaces.Space) -> spaces.Space:
    """Without its generator, whose state is no part of a policy."""
    if isinstance(space, spaces.Box):
        return spaces.Box(space.low, space.high, dtype=space.dtype)
    return spaces.Discrete(spaces.flatdim(space))


def _former_space(model: BaseAlgorithm) -> spaces.Space:
    """A loaded model's observations as its env gave them, before SB3 put the channels first."""
    return _untransposed(model.observation_space, model._last_obs)


def _untransposed(space: spaces.Space, seen: VecEnvObs | None) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        parts = [(key, _untransposed(part, seen and seen[key])) for key, part in space.items()]
        return spaces.Dict(parts)
    if not (isinstance(space, spaces.Box) and is_image_space(space)) or space.shape[0] == 1:
        return space
    # SB3 transposes without copying, so the channels of such an image still lie side by side.
    if seen is not None and seen.strides[1] == seen.itemsize:
        return spaces.Box(0, 255, (*space.shape[1:], space.shape[0]), np.uint8)
    warnings.warn(
        f"This model has no env, so its images are taken to have the shape {space.shape}, with "
        "the channels first. Pass the env's own as observation_space=: if its channels come last, "
        "the policy is otherwise not the one trained.",
        stacklevel=4,
    )
    return space


def _warn_of_lost_normalisation(model: BaseAlgorithm) -> None:
    if not isinstance(model, DQN | SAC):
        doubt = model._last_original_obs is not None and "was"
    else:  # it keeps an original observation in any case
        unscaled = model.get_env() is not None or not _may_be_scaled(model._last_obs)
        doubt = not unscaled and "may have been"
    if doubt:
        warnings.warn(
            f"This model {doubt} trained under VecNormalize, and no longer has it. If that scaled "
            "the observations, pass it as vec_normalize=, or the policy is not the one trained. "
            "If not, pass vec_normalize=False.",
            stacklevel=3,
        )


def _may_be_scaled(seen: VecEnvObs | None) -> bool:
    if isinstance(seen, dict):
        return any(map(_may_be_scaled, seen.values()))
    return seen is not None and seen.dtype == np.float32 and np.abs(seen).max() <= _CLIP


class PlayedRounds:
    """A log that grows step by step. It holds no model, so a model's `Training` can hold it."""

    def __init__(self, layout: Layout, shared_draws: bool) -> None:
        self.layout, self.header = layout, replace(layout.header, shared_draws=shared_draws)
        self._blocks: list[Rounds] = []
        self._steps: list[Rounds] = []
        self._log: BanditLog | None = None
        self._lineage: Lineage | None = None

    def __bool__(self) -> bool:
        return bool(self._blocks or self._steps)

    def add(self, rounds: Rounds) -> None:
        self._steps.append(rounds)
        self._log = self._lineage = None
        if len(self._steps) == _STEPS_A_BLOCK:  # a step's small arrays are mostly overhead
            self._blocks, self._steps = [*self._blocks, join_rounds(self._steps)], []

    def log(self) -> BanditLog:
        if self._log is None:
            rounds = join_rounds(self._blocks + self._steps)
            self._blocks, self._steps = [rounds], []
            rounds = as_logged(self.header, rounds)
            log = held_log(replace(self.header, run_id=content_id(rounds, rounds.size)), rounds)
            self._log = log if self._plays_empty_places(rounds) else self.layout.finished(log)
        return self._log

    def lineage(self) -> Lineage:
        if self._lineage is None:
            log = self.log()
            if isinstance(self.layout, OfferLayout) and log.candidates is None:
                # The logs that the model is judged on do not have these columns.
                rounds = rounds_of(log)._replace(contexts=np.empty((len(log), 0)))
                log = held_log(Header(log.action_labels, (), log.run_id), rounds)
            self._lineage = Lineage.of(log)
        return self._lineage

    def _plays_empty_places(self, rounds: Rounds) -> bool:
        """A model that ignores masks may, and no log of candidates can say so."""
        if not isinstance(self.layout, OfferLayout) or rounds.probabilities is None:
            return False
        return bool(rounds.probabilities[self.layout.items_in(rounds.contexts) < 0].any())


@dataclass
class Training:
    """What we know of a model. It is not on the model, since `save` pickles every attribute."""

    callback_logs: list[PlayedRounds] = field(default_factory=list)
    collected: list[Lineage] = field(default_factory=list)
    lent: Layout | None = None  # of the env that `collect` last lent it
    lent_at: float = 0  # the model's `start_time` then, which each call of `learn` sets
    floor: float | None = None  # in `collect`, for a model that was made by name
    rescaled_to: Grid | None = None  # what the -1 to 1 of such a model stands for

    def lineages(self) -> tuple[Lineage, ...]:
        return *self.collected, *(each.lineage() for each in self.callback_logs if each)

    def last_layout(self, model: BaseAlgorithm) -> Layout | None:
        """Of the env that the model last learned in."""
        env = model.get_env()
        if env is None or (self.lent is not None and model.start_time == self.lent_at):
            return self.lent
        return layout_of(env)


_TRAININGS: "WeakKeyDictionary[BaseAlgorithm, Training]" = WeakKeyDictionary()


def training_of(model: BaseAlgorithm) -> Training:
    return _TRAININGS.setdefault(model, Training())


def layout_of(env: VecEnv) -> Layout:
    """Its offers can be read only if all its envs have the same ones, and show them unchanged."""
    space, grid = raw_space(env), grid_of(env.action_space, "the model's env")
    width, n_actions = spaces.flatdim(space), spaces.flatdim(env.action_space)
    first, *others = env.get_attr("_offer_layout") if env.has_attr("_offer_layout") else [None]
    if (
        first is not None
        and all(other == first for other in others)
        and (len(first.labels), len(first.names)) == (n_actions, width)
        and not any(env.env_is_wrapped(ObservationWrapper))
    ):
        return first
    labels, names = _stated_names(env)
    return Layout(labels or range(n_actions), names or default_names(width), space).on_grid(grid)


def _stated_names(env: VecEnv) -> tuple[tuple[Label, ...] | None, tuple[str, ...] | None]:
    """The env's action labels and feature names, where it has ones that fit its spaces."""
    labels, names = _stated(env, "action_labels"), _stated(env, "feature_names")
    return (
        as_labels(labels) if len(labels) == spaces.flatdim(env.action_space) else None,
        tuple(map(str, names)) if len(names) == spaces.flatdim(raw_space(env)) else None,
    )


def _stated(env: VecEnv, name: str) -> Sequence[object]:
    stated = env.get_attr(name, [0])[0] if env.has_attr(name) else None
    return () if stated is None else stated


def raw_space(env: VecEnv) -> spaces.Space:
    """The observations as the env gives them, before SB3 normalises or transposes them."""
    space = env.observation_space
    while isinstance(env, VecEnvWrapper):
        if isinstance(env, VecNormalize | VecTransposeImage):
            space = env.venv.observation_space
        env = env.venv
    return space


def as_rows(space: spaces.Space, observations: VecEnvObs, count: int) -> np.ndarray:
    """A batch of observations as a new matrix, laid out as `collect` lays out any env's."""
    if isinstance(space, spaces.Dict):
        return np.hstack([as_rows(part, observations[key], count) for key, part in space.items()])
    if isinstance(space, spaces.Box):
        if observations.shape[1:] != space.shape:  # an image, whose channels SB3 put first
            observations = np.moveaxis(observations, 1, -1)
        return np.array(observations, dtype=np.float64).reshape(count, -1)
    each = iterate(batch_space(space, count), observations)
    return np.array([spaces.flatten(space, one) for one in each], dtype=np.float64)


def raw_rows(model: BaseAlgorithm, seen: VecEnvObs) -> np.ndarray:
    """The contexts that the env has just shown, given what the model saw of them."""
    env, normalizer = model.get_env(), model.get_vec_normalize_env()
    raw = seen if normalizer is None else normalizer.get_original_obs()
    return as_rows(raw_space(env), raw, env.num_envs)


def as_observations(space: spaces.Space, rows: np.ndarray) -> VecEnvObs:
    """The inverse of `as_rows`."""
    if isinstance(space, spaces.Box):
        return rows.reshape(len(rows), *space.shape).astype(space.dtype)
    each = [spaces.unflatten(space, row) for row in rows]
    batch: VecEnvObs = create_empty_array(space, len(rows))
    return concatenate(space, each, batch)


def require_finite(contexts: np.ndarray, first_row: int = 0) -> None:
    refuse_rows(
        ~np.isfinite(contexts).all(axis=1),
        lambda _: "a context is missing or infinite, which a stable-baselines3 model cannot take",
        first_row,
    )

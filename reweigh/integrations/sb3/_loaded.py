"""What a loaded model still tells of the env that it was trained in, by its last observation."""

import warnings

import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

_CLIP = 10.0  # of VecNormalize, by default


def former_space(model: BaseAlgorithm) -> spaces.Space:
    """The env's own observations, before SB3 put an image's channels first."""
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


def warn_of_lost_normalisation(model: BaseAlgorithm) -> None:
    if not isinstance(model, DQN):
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

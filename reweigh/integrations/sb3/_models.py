"""stable-baselines3 agents by name, set up for episodes of one round."""

import inspect
import math
from typing import cast

from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn import ReLU

from reweigh._support.sampling import spawn_streams
from reweigh._support.validation import real_number, whole_number
from reweigh.integrations._missing_extra import missing_extra
from reweigh.integrations.sb3._collect import own_randomness
from reweigh.integrations.sb3._envs import SourceVecEnv, playing_width
from reweigh.integrations.sb3._floor import FLOORS_IN_COLLECT, require_floor_fits
from reweigh.online.collecting.sources import AnyEnv, env_name, open_source

_EXPLORED_SHARE = 0.05  # the default floor, times the number of actions
_SIDE_BY_SIDE = 16  # an on-policy model stands still during a rollout, so this only saves time
_LEAST = {"learning_starts": 0, "verbose": 0, "gradient_steps": -1, "sde_sample_freq": -1}
_SHARES = ("exploration_", "gamma", "gae_lambda", "tau")


def make_model(name: str, env: AnyEnv, seed: int, /, **settings: object) -> BaseAlgorithm:
    """`settings` are the algorithm's own, and `floor`, `normalize`, `n_envs` and `update_every`."""
    algorithm = _algorithm(name)
    _require_settings(name, algorithm, settings)
    env_seed, draws = spawn_streams(seed)
    source = open_source(env, env_seed)
    asked = cast(int | None, settings.pop("n_envs", None))
    every = cast(int | None, settings.pop("update_every", None))
    if every and (own := settings.keys() & {"n_steps", "train_freq"}):
        raise ValueError(f"{min(own)} also sets the rounds between updates: give only one of them")
    side_by_side = 1 if algorithm is DQN else math.gcd(every or 0, _SIDE_BY_SIDE)
    width = playing_width(source, asked or side_by_side)
    if asked not in (None, width):
        kind = "vector env" if isinstance(env, VectorEnv) else "env"
        raise ValueError(f"n_envs must be {width} for the {kind} {env_name(env)}, not {asked}")
    played = SourceVecEnv(env, source, width)
    space, n_actions = played.observation_space, int(played.action_space.n)
    floor = real_number("floor", settings.pop("floor", _EXPLORED_SHARE / n_actions) or 0, 0, 1)
    require_floor_fits(floor, n_actions)
    if settings.pop("normalize", True):
        numbers = isinstance(space, spaces.Box) and not is_image_space(space)
        played = VecNormalize(played, norm_obs=numbers, gamma=0.0)
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    chosen = {"policy": policy, "device": "cpu", **_defaults(algorithm, width, every), **settings}
    # A fresh tanh network is an odd function, and stays blind to rewards that are even in x.
    chosen["policy_kwargs"] = {
        "activation_fn": ReLU,
        **cast(dict, settings.get("policy_kwargs") or {}),
    }
    try:
        with own_randomness():
            model = algorithm(env=played, seed=int(draws.spawn(1)[0].integers(2**31)), **chosen)
    except (AssertionError, TypeError, ValueError, NotImplementedError, RuntimeError) as error:
        raise ValueError(f"cannot make {name!r} for {env_name(env)}: {error}") from error
    if not (model.verbose or model.tensorboard_log):
        model.set_logger(Logger(None, []))  # the default one leaves a temporary folder behind
    FLOORS_IN_COLLECT[model] = floor
    return model


def _algorithm(name: str) -> type[BaseAlgorithm]:
    if name != "maskable-ppo":
        return {"ppo": PPO, "a2c": A2C, "dqn": DQN}[name]
    try:
        from sb3_contrib import MaskablePPO
    except ImportError as error:
        raise missing_extra("sb3-contrib", "sb3") from error
    return MaskablePPO


def _defaults(algorithm: type[BaseAlgorithm], width: int, every: int | None) -> dict[str, object]:
    """Nothing follows a round, so nothing is discounted, and updates can come often."""
    if algorithm is DQN:
        return {
            "gamma": 0.0,
            "learning_rate": 2e-3,
            "learning_starts": 200,
            "buffer_size": 100_000,
            "batch_size": 128,
            "train_freq": -(-every // width) if every else max(16 // width, 1),
            "exploration_fraction": 0.2,
        }
    n_steps = -(-(every or (32 if algorithm is A2C else 256)) // width)
    normalize = n_steps * width > 1  # one round has no spread to scale by
    if algorithm is A2C:
        return {
            "gamma": 0.0,
            "learning_rate": 7e-4,
            "n_steps": n_steps,
            "normalize_advantage": normalize,
            "ent_coef": 0.01,
        }
    return {
        "gamma": 0.0,
        "learning_rate": 2e-3,
        "n_steps": n_steps,
        "batch_size": 128 if n_steps * width % 128 == 0 else n_steps * width,
        "normalize_advantage": normalize,
        "n_epochs": 4,
        "ent_coef": 0.01,
    }


def _require_settings(
    name: str, algorithm: type[BaseAlgorithm], settings: dict[str, object]
) -> None:
    """SB3 finds most bad values only when it first trains."""
    defaults = {
        key: parameter.default
        for key, parameter in inspect.signature(algorithm).parameters.items()
        if key not in ("env", "seed") and not key.startswith("_")
    }
    defaults |= {"floor": None, "normalize": True, "n_envs": 1, "update_every": 1}
    for key, value in settings.items():
        if key not in defaults:
            raise ValueError(
                f"{name!r} has no setting {key!r}; its settings are: {', '.join(defaults)}"
            )
        default = defaults[key]
        if isinstance(default, bool):
            if not isinstance(value, bool):
                raise ValueError(f"{key} must be true or false, not {value!r}")
        elif isinstance(default, int):
            whole_number(key, value, _LEAST.get(key, 1))
        elif isinstance(default, float) and not callable(value):
            real_number(key, value, 0, 1 if key.startswith(_SHARES) else math.inf)
        elif key.endswith("_kwargs") and not isinstance(value, dict | None):
            raise ValueError(f"{key} must be a dict, not {value!r}")
        elif key in ("target_kl", "clip_range_vf") and value is not None:
            real_number(key, value, 0)

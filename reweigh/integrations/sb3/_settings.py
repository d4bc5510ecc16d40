"""A model's settings, as they stand after its defaults."""

import inspect

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import TrainFreq

from reweigh.integrations.sb3._action_draws import algorithm_of


def resolved_settings(model: BaseAlgorithm) -> dict[str, object]:
    """Those of the algorithm's arguments that the model still holds, as JSON values."""
    names = inspect.signature(algorithm_of(model)).parameters.keys() & vars(model).keys()
    settings = {name: _plain(vars(model)[name]) for name in sorted(names - {"env", "policy"})}
    for name in names & {"learning_rate", "clip_range", "clip_range_vf"}:
        if callable(schedule := vars(model)[name]):
            settings[name] = float(schedule(1.0))  # at the start of training
    return settings | {
        "policy": type(model.policy).__name__,
        "net_arch": _plain(model.policy.net_arch),
        "normalize": model.get_vec_normalize_env() is not None,
    }


def _plain(value: object) -> object:
    if isinstance(value, TrainFreq):
        return value.frequency
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, type):
        return value.__name__
    return value if isinstance(value, str | int | float | None) else str(value)

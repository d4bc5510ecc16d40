"""Contextual bandits as Gymnasium environments. Make them by id, with `gymnasium.make`."""

import gymnasium

from reweigh.envs._bandit_env import BanditEnv

__all__ = ["BanditEnv"]

_NAMES = {
    "_amounts": ["Dose", "Pricing"],
    "_offers": ["Catalogue", "Offers"],
    "_synthetic": ["Drift", "Linear", "Logistic", "Margin", "MultiArmed", "Quadratic", "Wheel"],
    "_tables": ["Digits", "Table"],
}

for _name, _module in sorted((name, module) for module in _NAMES for name in _NAMES[module]):
    gymnasium.register(
        f"reweigh/{_name}-v0",
        entry_point=f"{__name__}.{_module}:{_name}Env",
        vector_entry_point=f"{__name__}.{_module}:{_name}Vector",
    )

"""Contextual bandits as Gymnasium environments. Make them by id, with `gymnasium.make`."""

import gymnasium

from reweigh.envs._bandit_env import BanditEnv

__all__ = ["BanditEnv"]

_MODULES = {
    "Catalogue": "_catalogue",
    "Digits": "_digits",
    "Drift": "_drift",
    "Linear": "_linear",
    "Logistic": "_logistic",
    "Margin": "_margin",
    "MultiArmed": "_multi_armed",
    "Offers": "_offers",
    "Quadratic": "_quadratic",
    "Table": "_table",
    "Wheel": "_wheel",
}

for _name, _module in _MODULES.items():
    gymnasium.register(
        f"reweigh/{_name}-v0",
        entry_point=f"{__name__}.{_module}:{_name}Env",
        vector_entry_point=f"{__name__}.{_module}:make_vector",
    )

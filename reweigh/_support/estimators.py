"""Users' scikit-learn estimators."""

from typing import TypeVar

Estimator = TypeVar("Estimator")


def seeded_clone(estimator: Estimator, seed: int) -> Estimator:
    """An unfitted copy, with `seed` in each `random_state` that the user left unset."""
    from sklearn.base import clone

    model = clone(estimator)
    settings = model.get_params()
    unset = [name for name in settings if name.endswith("random_state") and settings[name] is None]
    model.set_params(**dict.fromkeys(unset, seed % 2**31))
    return model

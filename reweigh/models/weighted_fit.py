"""Fitting a user's scikit-learn estimator with sample weights."""

import inspect

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, is_classifier
from sklearn.dummy import DummyClassifier
from sklearn.pipeline import Pipeline

from reweigh._support.sampling import seeded_clone


def weight_keyword(estimator: BaseEstimator) -> str:
    """The name under which the estimator's `fit` takes sample weights."""
    if isinstance(estimator, type) or not hasattr(estimator, "__sklearn_tags__"):
        raise ValueError(f"an instance of a scikit-learn estimator is needed, not {estimator!r}")
    if isinstance(estimator, Pipeline) and not get_config()["enable_metadata_routing"]:
        name, last = estimator.steps[-1]
        return f"{name}__{weight_keyword(last)}"
    parameters = inspect.signature(estimator.fit).parameters.values()
    if not any(p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in parameters):
        raise ValueError(f"{type(estimator).__name__}.fit takes no sample_weight, which is needed")
    return "sample_weight"


def fit_weighted(
    estimator: BaseEstimator,
    features: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    seed: int,
) -> BaseEstimator:
    """A fitted copy, in which `seed` stands in for every `random_state` that was left unset."""
    if is_classifier(estimator) and (targets == targets[0]).all():
        estimator = DummyClassifier()  # many classifiers refuse a single class
    model = seeded_clone(estimator, seed)
    model.fit(features, targets, **{weight_keyword(model): weights})
    return model

"""Online ridge regression with an intercept, as compiled functions over a plain array.

A model is one array of shape (d + 3, d + 1), where d counts the features and the intercept:

    rows 0..d-1   the unit upper triangle U of X'X + λI = U'DU, with the rotated targets last
    row d         the diagonal D, then the penalised sum of squared residuals
    row d + 1     the coefficients (intercept first), then the number of rows added
    row d + 2     scratch space

Rows are added by Givens rotations without square roots (Gentleman, 1973). Unlike Sherman-Morrison
updates of an inverse, these stay accurate over long runs and on badly scaled features.
"""

import numpy as np

from reweigh._support.compiling import compiled

DIAGONAL, COEFFICIENTS = -3, -2


def new_models(count: int, n_features: int, penalty: float) -> np.ndarray:
    """`count` empty models, stacked."""
    models = np.zeros((count, n_features + 4, n_features + 2))
    models[:, DIAGONAL, :-1] = penalty
    return models


@compiled(error_model="numpy", inline="always")
def add_row(model: np.ndarray, features: np.ndarray, target: float, weight: float) -> None:
    """Take in one observation. The coefficients are stale until `solve`."""
    d = model.shape[1] - 1
    row = d + 2
    model[row, 0] = 1.0
    for j in range(1, d):
        model[row, j] = features[j - 1]
    model[row, d] = target
    for i in range(d):
        x = model[row, i]
        if x == 0.0:
            continue
        grown = model[d, i] + weight * x * x
        keep, take = model[d, i] / grown, weight * x / grown
        model[d, i] = grown
        weight *= keep
        for j in range(i + 1, d + 1):
            entry = model[row, j]
            model[row, j] = entry - x * model[i, j]
            model[i, j] = keep * model[i, j] + take * entry
    model[d, d] += weight * model[row, d] ** 2
    model[d + 1, d] += 1.0


@compiled(error_model="numpy", inline="always")
def solve(model: np.ndarray) -> None:
    d = model.shape[1] - 1
    for i in range(d - 1, -1, -1):
        total = model[i, d]
        for j in range(d - 1, i, -1):
            total -= model[i, j] * model[d + 1, j]
        model[d + 1, i] = total


@compiled(error_model="numpy", inline="always")
def predict(model: np.ndarray, features: np.ndarray) -> float:
    d = model.shape[1] - 1
    total = model[d + 1, 0]
    for j in range(1, d):
        total += model[d + 1, j] * features[j - 1]
    return total


@compiled(error_model="numpy", inline="always")
def leverage(model: np.ndarray, features: np.ndarray, scratch: np.ndarray) -> float:
    """x'(X'X + λI)⁻¹x: the prediction's posterior variance for noise of variance 1."""
    d = model.shape[1] - 1
    scratch[0] = 1.0
    for j in range(1, d):
        scratch[j] = features[j - 1]
    total = 0.0
    for i in range(d):
        x = scratch[i]
        total += x * x / model[d, i]
        for j in range(i + 1, d):
            scratch[j] -= x * model[i, j]
    return total

"""The best mixture of several predictors."""

import numpy as np
from scipy.optimize import nnls


def least_squares_blend(gram: np.ndarray) -> np.ndarray:
    """Minimise b·gram·b over distributions b, where `gram` holds the products of their errors.

    Adding 1 to every entry changes nothing there, and makes the solution proportional to that of
    a non-negative least squares problem.
    """
    gram = gram / max(gram.diagonal().min(), 1e-12)
    root = np.linalg.cholesky(gram + 1 + 1e-8 * np.diag(1 + gram.diagonal()))
    blend = nnls(root.T, np.linalg.solve(root, np.ones(len(gram))))[0]
    return blend / blend.sum()

"""The one solver, against scikit-learn and plain linear algebra."""

import numpy as np
import pytest
from sklearn import linear_model

from reweigh.models.basis import Scaling
from reweigh.models.ridge import Ridge

RNG = np.random.default_rng(0)
DESIGN = np.column_stack([np.ones(200), RNG.normal(size=(200, 4))])
TARGETS, GROUPS, WEIGHTS = RNG.normal(3, size=200), RNG.integers(3, size=200), RNG.random(200)
PENALTY = np.array([0.0, 2, 2, 2, 2])


def test_merged_halves_solve_as_the_whole_does():
    first, second = (
        Ridge(PENALTY, 3).add(DESIGN[half], TARGETS[half], GROUPS[half], WEIGHTS[half])
        for half in (slice(80), slice(80, None))
    )
    ridge = first.merge(second).solve()
    for group in range(3):
        rows, targets, weights = (each[group == GROUPS] for each in (DESIGN, TARGETS, WEIGHTS))
        fitted = linear_model.Ridge(2.0).fit(rows[:, 1:], targets, weights)
        assert ridge.coefficients()[group] == pytest.approx([fitted.intercept_, *fitted.coef_])
        squares = weights @ (targets - fitted.predict(rows[:, 1:])) ** 2
        assert ridge.residual_squares()[group] == pytest.approx(squares)


def test_the_spread_is_that_of_the_posterior_on_each_width():
    ridge = Ridge(PENALTY).add(DESIGN, TARGETS).solve()
    for width, means, leverages in zip([2, 5], *ridge.forecast(DESIGN, [2, 5]), strict=True):
        rows = DESIGN[:, :width]
        covariance = np.linalg.inv(rows.T @ rows + np.diag(PENALTY[:width]))
        assert means[:, 0] == pytest.approx(rows @ covariance @ rows.T @ TARGETS)
        assert leverages[:, 0] == pytest.approx(np.vecdot(rows @ covariance, rows))
    assert ridge.variances()[0] == pytest.approx(covariance.diagonal())
    assert ridge.leverage(DESIGN[:1]) == pytest.approx(leverages[0, 0])


@pytest.mark.parametrize("width", [1, 4, 5])
def test_rows_added_in_tiles_and_penalised_anew_solve_alike(width):
    rows = np.random.default_rng(1).integers(200, size=1500)  # each group fills a few tiles
    given, penalty = (DESIGN[rows, :width], TARGETS[rows], GROUPS[rows]), PENALTY[:width]
    tiled = Ridge(30 * penalty, 3).add_narrow(*given).solve().penalise(penalty)
    at_once = Ridge(penalty, 3).add(*given).solve()
    assert tiled.solve().coefficients() == pytest.approx(at_once.coefficients())
    assert tiled.residual_squares() == pytest.approx(at_once.residual_squares())


def test_scaling_passes_over_gaps_and_constants_and_does_not_overflow():
    features = np.array([[1e300, 7, 1], [-1e300, 7, np.nan], [1e300, 7, 3], [-1e300, 7, np.nan]])
    scores = Scaling.fit(features).scores(np.array([[1e300, 0, 1], [0, 0, 1e308]]))
    assert scores == pytest.approx(np.array([[1, -1], [0, 5]]))

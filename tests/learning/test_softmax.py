import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit

from reweigh.evaluation import SoftmaxLearner


def linear_problem(rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 3))
    means = X @ rng.normal(size=(3, 4))
    return X, means, means + rng.normal(size=means.shape)


def test_recovers_a_linear_truth():
    X, means, scores = linear_problem(5000)
    value = (SoftmaxLearner().fit(X, scores).probabilities(X) * means).sum(axis=1).mean()
    assert value > 0.99 * means.max(axis=1).mean()


@pytest.mark.parametrize("penalty", [0.1, 1, 10])
def test_reaches_a_hand_worked_optimum(penalty):
    # With weights ±w and gains ±1, the objective is 2(2σ(2w) - 1) - penalty·w².
    w = brentq(lambda w: 8 * expit(2 * w) * expit(-2 * w) - 2 * penalty * w, 0, 50)
    policy = SoftmaxLearner(penalty=penalty, stochastic=True).fit([[-1], [1]], np.eye(2))
    assert policy.probabilities([[1]])[0, 1] == pytest.approx(expit(2 * w), abs=1e-3)


def test_finds_an_action_that_is_best_only_in_a_corner():
    X = np.linspace(-1, 1, 500)[:, None]
    scores = np.column_stack([np.zeros(500), 20 * (X[:, 0] - 0.8), -0.1 - X[:, 0] / 5])
    played = SoftmaxLearner(penalty=0.001).fit(X, scores).predict([[-0.95], [0.2], [0.95]])
    assert played.tolist() == [2, 0, 1]


def test_the_units_of_the_features_and_constant_columns_do_not_matter():
    X, _, scores = linear_problem(300)
    moved = np.column_stack([X * [1e6, 1e-6, -1] + [0, 0, 1e6], np.full(300, 0.1)])
    first, second = (
        SoftmaxLearner(stochastic=True).fit(x, scores).probabilities(x) for x in (X, moved)
    )
    assert second == pytest.approx(first, abs=1e-3)


def test_is_deterministic_unless_asked():
    X, _, scores = linear_problem(100)
    plain, soft = (SoftmaxLearner(stochastic=flag).fit(X, scores) for flag in (False, True))
    assert np.array_equal(plain.probabilities(X), np.eye(4)[soft.probabilities(X).argmax(axis=1)])
    with pytest.raises(ValueError, match="seed"):
        soft.predict(X)


def test_prints_each_actions_strongest_term_first():
    X = np.random.default_rng(0).normal(size=(200, 2)) * [1, 1000]
    lines = str(SoftmaxLearner().fit(X, np.eye(2)[(X[:, 1] > 0).astype(int)])).splitlines()
    assert lines[2].split()[2:6:3] == ["+", "x1"]


def test_a_negative_penalty_is_refused():
    with pytest.raises(ValueError, match="penalty"):
        SoftmaxLearner(penalty=-1)

import numpy as np
import pytest
from sklearn.tree import DecisionTreeRegressor

from reweigh import BanditLog
from reweigh.evaluation import compare, evaluate


class Clipped:
    name = "clipped"

    def start(self, question):
        return ClippedTally(question.against)


class ClippedTally:
    def __init__(self, against):
        self.against, self.terms = against, []

    def add(self, rounds):
        weights = np.minimum(rounds.weights, 3) - (self.against == "logger")
        self.terms += list(weights * rounds.log.rewards)

    def interval(self, alpha):
        mean = np.mean(self.terms)
        return mean, mean - alpha, mean + alpha


def test_a_users_estimator_answers_and_gets_a_verdict():
    log = BanditLog(
        None, [1, 0, 0, 0] * 25, [8.0, 1, 2, 1] * 25, None, [0.25, 0.75, 0.75, 0.75] * 25
    )
    value, lead = (
        ask("constant:1", log, method=Clipped(), alpha=0.1) for ask in (evaluate, compare)
    )
    assert (value.method, value.value, value.upper) == ("clipped", 6, 6.1)
    assert (lead.value, lead.verdict) == (3, "better")


def test_bounds_out_of_order_are_refused(monkeypatch):
    monkeypatch.setattr(ClippedTally, "interval", lambda self, alpha: (0, 1, -1))
    log = BanditLog(None, [0, 1] * 5, np.arange(10.0), propensities=[0.5] * 10)
    with pytest.raises(ValueError, match="method 'clipped' gave"):
        evaluate("uniform", log, method=Clipped())


@pytest.mark.parametrize("method", ["stabilized", "dr"])
def test_a_regressor_that_fits_the_curve_narrows_the_interval(method):
    rng = np.random.default_rng(0)
    x, actions = rng.uniform(-1, 1, (4000, 1)), rng.integers(4, size=4000)
    rewards = 3 * np.cos(2 * np.pi * x[:, 0]) + actions + 0.1 * rng.normal(size=4000)
    log = BanditLog(x, actions, rewards, propensities=[0.25] * 4000)
    ridge, tree = (
        compare("constant:3", log, "constant:0", method=method, regressor=regressor, alpha=0.01)
        for regressor in (None, DecisionTreeRegressor(random_state=0))
    )
    assert tree.lower <= 3 <= tree.upper
    assert tree.upper - tree.lower < 0.5 * (ridge.upper - ridge.lower)

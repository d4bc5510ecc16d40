import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reweigh
from reweigh.learning.objectives import PenalisedRisk, PlainRisk, SelfNormalisedRisk
from reweigh.learning.scores import corrected, rescale


def test_self_normalising_divides_only_what_is_weighted():
    log = reweigh.BanditLog(None, [0, 1], [1.0, 3.0], propensities=[0.5, 0.25])
    scores, logged = corrected(np.array([[2.0, 4.0], [0.0, 1.0]]), log, log.rewards, None)
    rescale(scores, logged, 0.5)
    # The model says (3 + 1) / 2. The residuals -1 and 2 have the weights 0.5 / 0.5 and 1 / 0.25.
    value = 2 + (1 * -1 + 4 * 2) / (1 + 4)
    risk = SelfNormalisedRisk(scores, logged).of(np.array([[0.5, 0.5], [0, 1]]))
    assert risk == pytest.approx(-value / 2)


@given(seed=st.integers(0, 10**6), rounds=st.integers(2, 8))
def test_the_gains_are_the_slopes_of_the_risk(seed, rounds):
    rng = np.random.default_rng(seed)
    actions, rewards = rng.integers(3, size=rounds), rng.normal(size=rounds)
    log = reweigh.BanditLog(None, actions, rewards, rng.dirichlet([5] * 3, rounds))
    scores, logged = corrected(rng.normal(size=(rounds, 3)), log, rewards, None)
    chances, move = rng.dirichlet([1] * 3, rounds), 1e-7 * rng.normal(size=(rounds, 3))
    for risk in PlainRisk(scores), SelfNormalisedRisk(scores, logged), PenalisedRisk(scores, 0.7):
        fall = (risk.of(chances - move) - risk.of(chances + move)) / 2
        gains = risk.gains(chances)(np.arange(rounds), chances)
        assert np.vdot(gains, move) / rounds == pytest.approx(fall, rel=1e-4, abs=1e-13)

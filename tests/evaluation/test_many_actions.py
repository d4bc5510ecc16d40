"""Runs of actions that are alike are counted together, which must change no answer."""

import numpy as np
import pytest

from reweigh import BanditLog
from reweigh.evaluation import compare, evaluate

ROUNDS, ACTIONS = 4000, 128


def figures(estimate):
    planned = estimate.plan[3:6:2] if estimate.plan else ()  # the rounds that a lead needs
    return estimate.value, estimate.lower, estimate.upper, *planned


@pytest.mark.parametrize("features", [True, False])
@pytest.mark.parametrize(
    ("policy", "baseline"),
    [
        ("uniform", None),
        ("constant:127", None),
        ("constant:60", "logger"),
        ("constant:60", "uniform"),
    ],
)
def test_a_policy_by_name_is_judged_as_its_matrix_is(policy, baseline, features):
    rng = np.random.default_rng(0)
    chances = np.linspace(1, 2, ACTIONS) / (1.5 * ACTIONS)
    actions, x = rng.choice(ACTIONS, ROUNDS, p=chances), rng.normal(size=(ROUNDS, 1))
    rewards = x[:, 0] + 0.1 * (actions == 60) + rng.normal(size=ROUNDS)
    log = BanditLog(x if features else None, actions, rewards, propensities=chances[actions])
    row = np.full(ACTIONS, 1 / ACTIONS) if policy == "uniform" else np.eye(ACTIONS)[int(policy[9:])]
    named, spelled_out = (
        compare(each, log, baseline) if baseline else evaluate(each, log)
        for each in (policy, np.tile(row, (ROUNDS, 1)))
    )
    assert np.isfinite(figures(named)).all()
    assert figures(named) == pytest.approx(figures(spelled_out), rel=1e-6)

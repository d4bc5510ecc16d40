"""Files that name an agent as it was once spelled go on with that same agent."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from sklearn.linear_model import Ridge
from stubs import Interrupt

import reweigh
from reweigh.agents import AutoAgent, EpsilonGreedy, LinUCB, SquareCB, ThompsonSampling

FIXTURES = Path(__file__).parents[1] / "formats" / "fixtures"
pytestmark = pytest.mark.filterwarnings("error:.*name of another policy")


@pytest.mark.parametrize(
    ("make", "stored"),
    [
        (
            lambda: EpsilonGreedy(10, epsilon=0.2, regressor=Ridge(2, tol=0.1)),
            "EpsilonGreedy(n_actions=10, beta=0.3333333333333333, epsilon=0.2, penalty=1.0, "
            "regressor=Ridge(alpha=2, tol=0.1), seed=0)",
        ),
        (
            lambda: SquareCB(10, floor=1, model="kernel"),
            "SquareCB(n_actions=10, gamma=1.0, floor=1.0, floor_decay=0.5, penalty=1.0, "
            "model='kernel')",
        ),
        (
            lambda: LinUCB(10),
            "LinUCB(n_actions=10, alpha=1.0, floor=1.0, floor_decay=0.3333333333333333, "
            "penalty=1.0)",
        ),
    ],
)
def test_a_checkpoint_resumes_with_the_same_settings_alone(make, stored, tmp_path, monkeypatch):
    env, kind = gym.make("reweigh/Catalogue-v0"), type(make())
    options = {"rounds": 100, "batch_size": 10, "out": tmp_path / "log.parquet"}
    with monkeypatch.context() as then:
        then.setattr(kind, "__repr__", lambda _: stored)
        then.setattr(LinUCB, "takes_candidates", False)  # it played them by place
        then.setattr("reweigh.online.collecting.recorder._CHECKPOINT_SECONDS", -1)
        unbroken = reweigh.collect(env, make(), rounds=100, batch_size=10)
        with pytest.raises(KeyboardInterrupt):
            reweigh.collect(env, make(), **options, callbacks=[Interrupt(50)])
    with pytest.raises(ValueError, match=r"cannot resume: .* was made with agent"):
        reweigh.collect(env, kind(10, penalty=2), **options, resume=True)
    resumed = reweigh.collect(env, make(), **options, resume=True)
    assert resumed.run_id == unbroken.run_id
    np.testing.assert_array_equal(resumed.propensities, unbroken.propensities)


@pytest.mark.parametrize(
    ("file", "agent", "given", "call", "name"),
    [
        ("v2/journal.db", ThompsonSampling(2), None, {}, "ThompsonSampling-1c091809"),
        ("journals/journal_v3.db", ThompsonSampling(2), "May", {"time": 7}, "May"),
        (
            "v3/journal.db",
            AutoAgent(3),
            None,
            {"candidates": {"action": ["new"], "price": [1]}},
            "AutoAgent-851a31e2",
        ),
    ],
)
def test_a_journal_goes_on_under_the_same_version(file, agent, given, call, name, tmp_path):
    path = shutil.copy(FIXTURES / file, tmp_path)
    with reweigh.Decider(agent, seed=0, journal=path, version=given) as decider:
        decider.report(decider.decide([1], id="next", **call).id, 1)
        assert {*decider.log(unreported=0).extras["policy_version"]} == {name}


def test_a_state_that_does_not_say_that_it_is_for_candidates_still_loads():
    agent, copy = AutoAgent(10), AutoAgent(10)
    log = reweigh.collect(gym.make("reweigh/Catalogue-v0"), agent, rounds=20)
    copy.set_state({k: array for k, array in agent.get_state().items() if k != "for_candidates"})
    np.testing.assert_array_equal(*(each.probabilities(log.contexts) for each in (agent, copy)))

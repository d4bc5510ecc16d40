import gymnasium as gym
import numpy as np
import pytest

import reweigh
from reweigh import agents
from reweigh.data.log import rounds_of
from reweigh.evaluation import check, compare, evaluate
from reweigh.evaluation.diagnostics._dependence import OrderTally
from reweigh.evaluation.diagnostics._sampling import DrawnRounds
from reweigh.pipeline.job import Job

MEANS = [0.1, 0.5, 0.9]


def played(agent, seed=0, rounds=3000, **settings):
    env = gym.make("reweigh/MultiArmed-v0", means=MEANS, **settings)
    return reweigh.collect(env, agent(3), rounds=rounds, seed=seed)


def drawn(log):
    return DrawnRounds(0, rounds_of(log), np.arange(len(log)), 0, log.n_actions)


def order_finding(log):
    test = OrderTally(3)
    test.add(drawn(log))
    return test.result()


def sorted_by(log, column, sign=1):
    rows = np.argsort(sign * getattr(log, column), kind="stable")
    return reweigh.BanditLog(
        None, log.actions[rows], log.rewards[rows], None, log.propensities[rows]
    )


@pytest.mark.parametrize("agent", [agents.Uniform, agents.EpsilonGreedy, agents.ThompsonSampling])
def test_a_log_in_time_order_raises_no_alarm(agent):
    logs = (played(agent, seed, rounds) for seed in range(40) for rounds in (5, 60, 3000))
    assert {order_finding(log) for log in logs} == {None}


@pytest.mark.parametrize("noise", [None, 1.0])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("column", ["actions", "rewards"])
def test_the_order_of_a_fixed_design_does_not_matter(column, sign, noise):
    log = sorted_by(played(agents.Uniform, noise=noise), column, sign)
    assert f"by {column[:-1]}" in order_finding(log).message
    estimate = evaluate("uniform", log)
    assert estimate.value == pytest.approx(log.rewards.mean())
    assert estimate.lower < np.mean(MEANS) < estimate.upper
    assert compare("uniform", log).verdict == "undecided"
    assert check(log).verdict == "sound"
    assert Job().run(log).recommended == "constant:2"


@pytest.mark.parametrize("column", ["actions", "rewards"])
def test_the_sorted_export_of_a_logger_that_learned_is_named(column):
    log = sorted_by(played(agents.EpsilonGreedy), column)
    for warnings in (evaluate("uniform", log).warnings, check(log).warnings):
        assert any("time order" in warning for warning in warnings)
    with pytest.raises(ValueError, match="time order"):
        Job().run(log)


@pytest.mark.parametrize("column", ["actions", "rewards"])
def test_the_finding_does_not_depend_on_the_blocks(column):
    log, test = sorted_by(played(agents.EpsilonGreedy), column), OrderTally(3)
    for block in log.blocks(7):
        test.add(drawn(block))
    assert test.result() == order_finding(log) is not None

"""Which rewards an agent learns from and a log holds, where some come late and some never."""

import time
from datetime import datetime, timedelta

import numpy as np
import pytest

from reweigh import Decider, read_log
from reweigh.agents import BetaThompsonSampling, Uniform
from reweigh.evaluation import compare

START, MINUTE = datetime(2024, 5, 1), timedelta(minutes=1)
NOT_LEARNING = "agent is not learning"


class Recorder:
    """Keeps each reward by its context, which is the round's number."""

    def __init__(self):
        self.learned = {}

    def probabilities(self, contexts, mask=None):
        return np.full((len(contexts), 2), 0.5)

    def update(self, contexts, actions, rewards, propensities):
        assert int(contexts[0, 0]) not in self.learned
        self.learned[int(contexts[0, 0])] = rewards[0]


@pytest.fixture(params=[None, "live.db"])
def journal(request, tmp_path):
    return request.param and tmp_path / request.param


def test_a_site_that_reports_only_clicks_teaches_its_agent(journal):
    agent, rng = BetaThompsonSampling(2), np.random.default_rng(0)
    decider = Decider(agent, seed=0, journal=journal, window=20, missing_reward=0)
    for step in range(1500):
        decision = decider.decide(None, time=step)
        if rng.random() < [0.05, 0.2][decision.action]:
            decider.report(decision.id, True)
        if step == 20:
            assert agent.get_state()["rounds"] == 0
    log = decider.log()
    counts = [
        [np.sum((log.actions == a)[:-1] & (log.rewards == r)[:-1]) for r in (1, 0)] for a in (0, 1)
    ]
    assert (len(log), agent.get_state()["state"][:, 0].tolist()) == (
        1480,
        np.add(counts, 1).tolist(),
    )
    assert agent.probabilities([[0]])[0, 1] > 0.95


@pytest.mark.parametrize("options", [{}, {"missing_reward": 0}, {"window": 20}])
@pytest.mark.parametrize(("rate", "amounts"), [(0.1, False), (0.95, False), (0.3, True)])
def test_an_agent_never_learns_from_the_successes_alone(options, rate, amounts):
    decider, rng = Decider(agent := Recorder(), seed=0, **options), np.random.default_rng(0)
    with pytest.warns(UserWarning, match=NOT_LEARNING):
        for step in range(400):
            decider.decide([step], id=step, time=step)
            if step and rng.random() < rate:
                decider.report(step, rng.lognormal() if amounts else 1)
    assert agent.learned == {}


def test_old_clicks_stay_unlearned_when_a_site_starts_to_report_its_failures():
    decider = Decider(agent := Recorder(), seed=0)
    with pytest.warns(UserWarning, match=NOT_LEARNING):
        for step in range(2000):
            decider.decide([step], id=step)
            if step % 4 == 1 or step >= 1000:
                decider.report(step, step % 4 == 1)
    assert min(agent.learned) > 850 and agent.learned.keys() >= {*range(1000, 2000)}


def test_failures_that_come_after_the_window_do_not_vouch_for_the_clicks():
    decider = Decider(agent := Recorder(), seed=0, window=5)
    with pytest.warns(UserWarning, match=NOT_LEARNING):
        for step in range(100):
            decider.decide([step], id=step, time=step)
            decider.report(step, step % 2, time=step if step % 2 else step + 6)
    assert agent.learned == {}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("lost", "low"), [(0.6, -1), (0.02, 1)])
def test_lost_reports_do_not_stop_an_agent_that_hears_of_its_failures(lost, low):
    decider, rng = Decider(agent := Recorder(), seed=0), np.random.default_rng(0)
    paid = {step: rng.uniform(low, 2) for step in range(500) if rng.random() > lost}
    for step in range(500):
        decider.decide([step], id=step)
        if step in paid:
            decider.report(step, paid[step])
    assert agent.learned == paid


@pytest.mark.filterwarnings(f"ignore:The {NOT_LEARNING}")
def test_rewards_in_any_order_are_all_learned_in_the_end():
    decider, rng = Decider(agent := Recorder(), seed=0), np.random.default_rng(0)
    paid = {decider.decide([step]).id: 1 + step // 300 for step in range(400)}
    for id in rng.permutation(400):
        decider.report(id, paid[id])
    assert agent.learned == paid


def test_late_rewards_count_for_neither_the_agent_nor_the_log(journal):
    decider = Decider(agent := Recorder(), seed=0, journal=journal, window="3m", missing_reward=-1)
    for step in range(4):
        decider.decide([step], id=step, time=START + step * MINUTE)
    decider.report(0, 5, time=START + 3 * MINUTE)
    decider.report(3, 6, time=START + 3 * MINUTE)
    assert (agent.learned, decider.pending) == ({}, [1, 2])
    decider.report(1, 7, time=START + 4.5 * MINUTE)
    decider.decide([4], id=4, time=START + 7 * MINUTE)
    assert decider.pending == [4]
    decider.report(2, 8)
    assert [*agent.learned.values()] == decider.log().rewards.tolist() == [5, -1, -1, 6]
    assert "2 came late" in decider.log().warnings[0]


def test_a_reward_that_is_reported_too_late_for_the_agent_is_warned_of():
    decider = Decider(Recorder(), seed=0, window=2, missing_reward=0)
    for step in range(4):
        decider.decide([step], time=step)
    with pytest.warns(UserWarning, match="report sooner"):
        decider.report(0, 1, time=1)
    assert decider.log().rewards.tolist() == [1, 0]


def test_the_window_carries_to_readers_restarts_and_saved_deciders(tmp_path):
    path = tmp_path / "live.db"
    early = Decider(first := Recorder(), seed=0, journal=path)
    for step in range(6):
        early.decide([step], id=step, time=step)
    early.report(1, 1)
    Decider(Uniform(2), seed=0, journal=path, window=2, missing_reward=0)
    early.decide([6], id=6, time=6)
    early.report(6, 1, time=6)
    Decider(second := Recorder(), seed=0, journal=path).save(tmp_path / "live.rwd")
    loaded = Decider.load(tmp_path / "live.rwd", third := Recorder())
    assert first.learned == second.learned == third.learned == {0: 0, 1: 1, 2: 0, 3: 0}
    for log in (read_log(path), early.log(), loaded.log()):
        assert log.rewards.tolist() == [0, 1, 0, 0, 0]
    assert read_log(path, window=4).rewards.tolist() == [0, 1, 0]
    assert read_log(path, missing_reward=9).rewards.tolist() == [9, 1, 9, 9, 9]
    assert read_log(path, rewards={"id": [2], "reward": [3]}).rewards.tolist() == [0, 0, 3, 0, 0]


def test_a_window_or_a_missing_reward_that_cannot_work_is_refused(journal):
    with pytest.raises(ValueError, match="needs rewards in"):
        Decider(BetaThompsonSampling(2), seed=0, window="1h", missing_reward=-1)
    decider = Decider(Uniform(2), seed=0, journal=journal, window=10)
    with pytest.raises(ValueError, match="needs a unit"):
        decider.decide([0])
    assert decider.decide([0], id="a", time=0).id == decider.pending[0]


@pytest.mark.parametrize("error", [timedelta(days=3650), -timedelta(days=3650)])
@pytest.mark.parametrize("by_clock", [False, True])
def test_one_wrong_clock_spoils_no_other_decision(error, by_clock, tmp_path, monkeypatch):
    path, sales = tmp_path / "live.db", {"id": [0], "reward": [1]}
    decider = Decider(agent := Recorder(), seed=0, journal=path, window="5m", missing_reward=0)
    for step in range(40):
        now = START + step * MINUTE + error * (step == 10)
        monkeypatch.setattr(time, "time_ns", lambda now=now: int(now.timestamp()) * 10**9)
        decider.decide([step], id=step, time=None if by_clock else now)
        if step == 10 and error.days > 0:
            assert decider.log().extras["id"].tolist() == [0, 1, 2, 3, 4]
        if step % 2 and step > 2:
            decider.report(step - 2, 1, time=None if by_clock else now)
    log = read_log(path)
    rewards = dict(zip(log.extras["id"].tolist(), log.rewards.tolist(), strict=True))
    for found, closed in ((rewards, 35), (agent.learned, 34)):
        found.pop(10, None)
        assert found == {step: step % 2 for step in range(closed) if step != 10}
    assert {*read_log(path, rewards=sales).extras["id"].tolist()} - {10} == rewards.keys()


def test_a_long_pause_is_believed_once_a_second_decision_confirms_it():
    decider = Decider(agent := Recorder(), seed=0, window="1h", missing_reward=0)
    for step, days in enumerate([0, 400, 400]):
        assert agent.learned == {}
        decider.decide([step], time=START + timedelta(days))
    assert (agent.learned, len(decider.log())) == ({0: 0}, 1)


def test_reported_metrics_are_the_logs(tmp_path):
    decider = Decider(Uniform(2), seed=0, journal=tmp_path / "live.db", window=1, missing_reward=0)
    for step in range(402):
        decision = decider.decide({"spend": 1}, time=step)
        if step % 2:
            for _ in range(2):
                decider.report(decision.id, 1, metrics={"refund": decision.action == 1, "spend": 3})
    for log in (decider.log(), read_log(tmp_path / "live.db")):
        assert log.extras["refund"].tolist() == (log.rewards * log.actions).tolist()
        assert log.extras["spend_"].tolist() == (3 * log.rewards).tolist()
        lead = compare("constant:1", log, baseline="constant:0", guardrails="refund <= 0.1")
        assert lead.guardrails[0].status == "broken"


def test_a_metric_that_a_report_leaves_out_is_missing():
    decider = Decider(Uniform(2), seed=0)
    for moment, metrics in ((2, {"wait": 2.5}), (1, {"wait": None}), (0, None)):
        decider.report(decider.decide([0], time=moment).id, 1, metrics=metrics)
    np.testing.assert_equal(decider.log().extras["wait"], [np.nan, np.nan, 2.5])

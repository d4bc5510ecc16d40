import json
import multiprocessing
import os
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from overlap import first_fresh_row

from reweigh import Decider, load_policy, read_log
from reweigh.agents import BetaThompsonSampling, Deployed, EpsilonGreedy, Uniform
from reweigh.evaluation import TreeLearner, learn

FORK = multiprocessing.get_context("fork")
DAY = timedelta(days=1)


class Tally:
    """Adds up its rewards, and counts the lessons of this very object."""

    def __init__(self):
        self.total, self.lessons = 0.0, 0

    def probabilities(self, contexts, mask=None):
        return np.full((len(contexts), 2), 0.5)

    def update(self, contexts, actions, rewards, propensities):
        self.total, self.lessons = self.total + rewards.sum(), self.lessons + 1

    def get_state(self):
        return {"total": np.array(self.total)}

    def set_state(self, state):
        self.total = float(state["total"])


def paid_to(worker, step):
    return (worker + step / 1000) * (step % 3 == 2)


def work(path, worker, acknowledgements):
    """Serves until it is killed. A context names its worker, and fixes its reward."""
    decider, out = (
        Decider(EpsilonGreedy(3), seed=0, journal=path),
        os.open(acknowledgements, os.O_WRONLY | os.O_APPEND),
    )
    for step in range(10**6):
        decision = decider.decide([worker, step], id=f"{worker}-{step}" if step % 2 else None)
        os.write(out, f"{json.dumps([*decision, worker, step, False])}\n".encode())
        if step % 3:
            decider.report(decision.id, paid_to(worker, step))
            os.write(out, f"{json.dumps([*decision, worker, step, True])}\n".encode())


def test_what_was_acknowledged_survives_kill_9_under_two_processes(path, tmp_path, monkeypatch):
    monkeypatch.setattr("reweigh.online.serving.training._REWARDS_BETWEEN_SNAPSHOTS", 7)
    warm = Decider(EpsilonGreedy(3), seed=0)  # so that the workers need not compile
    warm.report(warm.decide([0, 0]).id, 0)
    (said := tmp_path / "said.jsonl").touch()
    rng, running = np.random.default_rng(0), []
    try:
        for worker in range(24):
            size = said.stat().st_size
            running.append(FORK.Process(target=work, args=(path, worker, said)))
            running[-1].start()
            if len(running) == 2:
                while worker % 4 and said.stat().st_size == size and running[0].is_alive():
                    time.sleep(0.001)
                time.sleep(rng.uniform(0, 0.04))
                victim = running.pop(rng.integers(2))
                victim.kill()
                victim.join()
                assert victim.exitcode == -signal.SIGKILL
    finally:
        for process in running:
            process.kill()
            process.join()
    log = read_log(path, missing_reward=-1)
    rows = {id: row for row, id in enumerate(log.extras["id"].tolist())}
    assert len(rows) == len(np.unique(log.contexts, axis=0)) == len(log)
    lines = said.read_text().split("\n")[:-1]
    assert len(lines) > 20
    for id, action, probability, worker, step, reported in map(json.loads, lines):
        row = rows[str(id)]
        assert (log.actions[row], log.propensities[row]) == (action, probability)
        assert log.contexts[row].tolist() == [worker, step]
        assert log.rewards[row] == paid_to(worker, step) or (
            log.rewards[row] == -1 and not reported
        )
    restarted, taught, paid = EpsilonGreedy(3), EpsilonGreedy(3), log.rewards >= 0
    Decider(restarted, seed=0, journal=path)
    taught.update(log.contexts[paid], log.actions[paid], log.rewards[paid])
    assert restarted.get_state()["rounds"] == paid.sum()
    coefficients = (agent.get_state()["state"][:, -2] for agent in (restarted, taught))
    np.testing.assert_allclose(*coefficients, atol=1e-6)


@pytest.mark.filterwarnings("ignore:The agent is not learning")
def test_forks_and_threads_have_their_own_ids_and_draws_and_all_agents_learn_all(path):
    shared = Decider(agent := Tally(), seed=0, journal=path)
    shared.decide([9])

    def serve(worker, decider=shared):
        for _ in range(50):
            decider.report(decider.decide([worker]).id, 1)

    forks = [FORK.Process(target=serve, args=(worker,)) for worker in (0, 1)]
    for process in forks:
        process.start()
    with ThreadPoolExecutor(4) as pool:
        own = [Decider(Tally(), seed=0, journal=path) for _ in range(2)]
        list(pool.map(serve, (2, 3, 4, 5), (shared, shared, *own)))
    for process in forks:
        process.join()
    shared.report(0, 1)
    log = read_log(path)
    assert (len(log), agent.total, log.warnings) == (301, 301, ())
    assert len({log.actions[log.contexts[:, 0] == worker].tobytes() for worker in range(6)}) == 6


def test_a_restart_learns_only_the_rewards_since_the_snapshot(path, monkeypatch):
    monkeypatch.setattr("reweigh.online.serving.training._REWARDS_BETWEEN_SNAPSHOTS", 10)
    decider = Decider(first := Tally(), seed=0, journal=path)
    for reward in range(43):
        decider.report(decider.decide([0]).id, reward)
    Decider(second := Tally(), seed=0, journal=path)
    Decider(first, seed=0, journal=path)
    assert [(each.total, each.lessons) for each in (first, second)] == [(903, 43), (903, 3)]
    trained = Tally()
    trained.total = 100.0
    decider.swap(trained)
    assert trained.total == 1003


def test_an_agent_that_cannot_set_its_state_learns_all_again(path, tmp_path, monkeypatch):
    class ReadOnly(Tally):
        set_state = None

    monkeypatch.setattr("reweigh.online.serving.training._REWARDS_BETWEEN_SNAPSHOTS", 2)
    decider = Decider(ReadOnly(), seed=0, journal=path)
    for reward in range(5):
        decider.report(decider.decide([0]).id, reward)
    decider.save(tmp_path / "live.rwd")
    Decider(restarted := ReadOnly(), seed=0, journal=path)
    Decider.load(tmp_path / "live.rwd", loaded := ReadOnly())
    assert restarted.total == loaded.total == 10


def test_two_first_decisions_at_once_cannot_mix_tables_of_candidates_with_labels(path):
    class Interrupted:
        def probabilities(self, contexts, mask=None):
            other.decide([0], candidates={"action": ["a", "b"], "price": [1, 2]})
            return np.full((1, 2), 0.5)

    class OnOffer:
        def probabilities(self, contexts, candidates=None):
            return np.full((1, 2), 0.5)

    other = Decider(OnOffer(), seed=0, journal=path, action_labels=["a", "b"], feature_names=["x"])
    with pytest.raises(ValueError, match="cannot hold both kinds"):
        Decider(Interrupted(), seed=0, journal=path).decide([0])
    assert len(read_log(path, missing_reward=0)) == 1


def test_ids_are_not_reissued_after_a_power_cut_has_lost_the_last_decisions(path):
    issued = [Decider(Uniform(2), seed=0, journal=path).decide([0]).id for _ in range(2)]
    with sqlite3.connect(path) as database:
        database.execute("DELETE FROM decisions")
    with pytest.warns(UserWarning, match="lost the last 2 of 2"):
        assert (
            Decider(Uniform(2), seed=0, journal=path).decide([0]).id > max(issued) > issued[0] == 0
        )


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("drR"), st.integers(0, 3), st.integers(0, 1))))
def test_any_calls_with_repeats_and_restarts_keep_each_ids_first_content(tmp_path_factory, calls):
    path = tmp_path_factory.mktemp("calls") / "live.db"
    decider, made, paid = Decider(agent := Tally(), seed=0, journal=path), {}, {}
    for kind, id, value in calls:
        try:
            if kind == "R":
                decider = Decider(agent := Tally(), seed=0, journal=path)
            elif kind == "d":
                decision = decider.decide([value], id=id)
                assert made.setdefault(id, (value, decision)) == (value, decision)
            else:
                decider.report(id, value)
                assert id in made and paid.setdefault(id, value) == value
        except ValueError:
            assert made[id][0] != value if kind == "d" else id not in made or paid[id] != value
    assert decider.pending == [id for id in made if id not in paid]
    for id in decider.pending:
        decider.report(id, 0)
    assert (agent.total, agent.lessons) == (sum(paid.values()), len(made))


def test_a_reward_that_the_agent_refuses_is_not_stored(path):
    decider = Decider(BetaThompsonSampling(2), seed=0, journal=path)
    decider.decide(None, id="a")
    with pytest.raises(ValueError, match="rewards in"):
        decider.report("a", 5)
    assert decider.pending == ["a"]
    Decider(Uniform(2), seed=0, journal=path).report("a", 5)
    with pytest.warns(UserWarning, match="does not learn from those"):
        assert decider.decide(None).probability == pytest.approx(0.5, abs=0.01)


def test_a_full_disk_names_the_journal_and_a_retry_counts_once(path):
    decider = Decider(agent := Tally(), seed=0, journal=path)
    ids = [decider.decide([0]).id for _ in range(200)]
    database = decider._database._link.database
    database.execute("PRAGMA max_page_count = 1")
    with pytest.raises(OSError, match="cannot write .*live #1.*full"):
        for id in ids:
            decider.report(id, 1)
    database.execute("PRAGMA max_page_count = 100000")
    for id in ids:
        decider.report(id, 1)
    assert (agent.total, decider.pending) == (200, [])


def test_each_decision_keeps_its_time_unit_candidates_and_version(path):
    labels, noon = ["a", "b", "c"], datetime(2024, 5, 1, 14, tzinfo=timezone(timedelta(hours=2)))
    decider = Decider(Uniform(3), seed=0, action_labels=labels, journal=path, version="May")
    decider.decide({"x": 1}, id="007", time=noon, unit=2**62 + 1, candidates=["c", "a"])
    decider.decide({"x": 2}, [1, 1, 0], id=7, time="2024-05-01 11:00", candidates=iter("bc"))
    log = read_log(path, missing_reward=0)
    assert log.probabilities.tolist() == [[0, 1, 0], [0.5, 0, 0.5]]
    assert log.masks.tolist() == [[0, 1, 0], [1, 0, 1]]
    assert {name: [*map(str, column)] for name, column in log.extras.items()} == {
        "id": ["7", "007"],
        "time": ["2024-05-01T11:00:00.000000", "2024-05-01T12:00:00.000000"],
        "unit": ["decision 7", str(2**62 + 1)],
        "policy_version": ["May", "May"],
    }
    assert (log.contexts["x"].tolist(), "sorted" in log.warnings[0]) == ([2, 1], True)
    with pytest.raises(ValueError, match="times so far are dates"):
        decider.decide([1], time=3)


def test_a_policy_with_a_new_action_and_a_new_feature_is_swapped_in(drinks_policy, path, tmp_path):
    decider = Decider(Uniform(2), seed=0, action_labels=["tea", "milk"], journal=path)
    first = decider.decide({"age": 30}, id="first")
    drinks_policy.save(tmp_path / "policy.rwp")
    decider.swap(Deployed(drinks_policy, epsilon=0.25))
    decider.decide({"age": 40, "city": "Oslo"})
    restarted = Deployed(load_policy(tmp_path / "policy.rwp"), epsilon=0.25)
    Decider(restarted, seed=0, journal=path).decide({"city": "Lima"})
    assert Decider(Uniform(2), seed=0, journal=path).decide([30], id="first") == first
    log = read_log(path, missing_reward=0)
    assert log.action_labels == ("tea", "milk", "juice")
    assert log.probabilities.tolist() == [[0.5, 0.5, 0], [0.25, 0, 0.75], [0.75, 0, 0.25]]
    assert log.contexts["city"].tolist() == [None, "Oslo", "Lima"]
    np.testing.assert_equal(log.contexts["age"], [30, 40, np.nan])
    old, new, again = log.extras["policy_version"]
    assert old != new == again


def test_a_window_leaves_out_late_rewards_and_open_rounds(path):
    decider, start = Decider(Uniform(2), seed=0, journal=path), datetime(2024, 5, 1)
    for day in range(6):
        decider.decide([day], id=day, time=start + day * DAY)
    decider.report(0, 1)
    decider.report(1, 2, time=start + 3 * DAY)
    decider.report(2, 3, time=start + 6.5 * DAY)
    decider.report(5, 4)
    log = read_log(path, window="2d", missing_reward=0)
    assert log.rewards.tolist() == [1, 2, 0, 0, 0]
    assert "1 came late" in log.warnings[0] and "1 of 6 rounds are left out" in log.warnings[1]
    assert read_log(path).rewards.tolist() == [1, 2, 3, 4]
    sales = {"order": [4, 4], "reward": [1, 2]}
    joined = read_log(path, rewards=sales, id="order", missing_reward=0)
    assert joined.rewards.tolist() == [0, 0, 0, 0, 3, 0]
    assert joined.extras["order"].tolist() == [*range(6)] and "id" not in joined.extras


def test_yesterdays_csv_and_todays_journal_form_one_log(path, tmp_path):
    (csv := tmp_path / "old.csv").write_text("action,reward,propensity,age\nemail,1,0.4,30\n")
    decider = Decider(Uniform(2), seed=0, action_labels=["email", "text"], journal=path)
    for age in (40, 50):
        decider.report(decider.decide({"age": age}).id, age)
    log = read_log([csv, path])
    assert (log.rewards.tolist(), log.contexts["age"].tolist()) == ([1, 40, 50], [30, 40, 50])
    decider.log().save(tmp_path / "copy.parquet")
    with pytest.raises(ValueError, match="counted twice"):
        read_log([tmp_path / "copy.parquet", path])


def test_what_learned_from_a_journal_knows_its_rounds_as_it_grows(path):
    decider, rng = (
        Decider(agent := EpsilonGreedy(2), seed=0, journal=path),
        np.random.default_rng(0),
    )
    for step in range(90):
        id = decider.decide(rng.normal(size=2)).id
        if step % 10:
            decider.report(id, rng.normal())
        if step == 59:
            policy = learn(read_log(path), TreeLearner(1), scores="is")
    later = read_log(path, missing_reward=0)
    assert (first_fresh_row(policy, later), first_fresh_row(agent, later)) == (60, 90)


def test_other_files_are_refused_and_left_as_they_are(tmp_path):
    (text := tmp_path / "log.csv").write_text("action,reward\n" * 50)
    with sqlite3.connect(other := tmp_path / "other.db") as database:
        database.execute("CREATE TABLE mine (x)")
    Decider(Uniform(2), seed=0, journal=(newer := tmp_path / "newer.db")).close()
    with pytest.raises(ValueError, match="holds no decisions"):
        read_log(newer)
    database = sqlite3.connect(newer)
    database.execute("PRAGMA user_version = 99")
    database.close()
    for file, message in (
        (text, "not a reweigh"),
        (other, "not a reweigh"),
        (newer, "newer reweigh"),
    ):
        before = file.read_bytes()
        with pytest.raises(ValueError, match=message):
            Decider(Uniform(2), seed=0, journal=file)
        with pytest.raises(ValueError, match="no column" if file is text else message):
            read_log(file, action="offer")
        assert file.read_bytes() == before


class Flaky(Tally):
    def __init__(self, failures):
        super().__init__()
        self.failures = list(failures)

    def update(self, *batch):
        failure = self.failures.pop(0) if self.failures else None
        if failure != "before":
            super().update(*batch)
        if failure:
            raise RuntimeError(failure)


@pytest.mark.parametrize("failure", ["before", "after"])
def test_a_report_that_fails_in_the_agent_counts_once_on_the_retry(failure, path):
    decider = Decider(agent := Flaky([None, failure]), seed=0, journal=path)
    decider.report(decider.decide([0]).id, 10)
    with pytest.raises(RuntimeError):
        decider.report(decider.decide([0]).id, 1)
    decider.report(1, 1)
    assert (agent.total, decider.log().rewards.tolist()) == (11, [10, 1])


def test_an_agent_without_a_state_is_never_given_a_round_twice():
    class Stateless(Flaky):
        get_state = None

    decider = Decider(agent := Stateless(["after"]), seed=0)
    with pytest.raises(RuntimeError):
        decider.report(decider.decide([0]).id, 1)
    decider.report(0, 1)
    decider.decide([0])
    assert agent.total == 1

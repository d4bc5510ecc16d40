import numpy as np
import pandas as pd
import polars as pl
import pytest

from reweigh import BanditLog, Decider, read_log
from reweigh.agents import AutoAgent, Deployed, EpsilonGreedy, ThompsonSampling, Uniform
from reweigh.evaluation import TreeLearner, learn

HALF = "cut \ud83d"  # of an emoji


class Counting:
    """An agent with no get_state."""

    def __init__(self, n_actions):
        self.wins = np.ones(n_actions)

    def probabilities(self, contexts, mask=None):
        weights = np.tile(self.wins, (len(contexts), 1)) * (1 if mask is None else mask)
        return weights / weights.sum(axis=1, keepdims=True)

    def update(self, contexts, actions, rewards, propensities):
        np.add.at(self.wins, actions, rewards)


def serve(decider, rounds):
    """Decide, and report each pair of decisions late and in reverse."""
    ids = []
    for step in range(rounds):
        ids.append(decider.decide({"a": step % 3, "b": 0.5}, mask=[1, 1, step % 2]).id)
        if step % 2:
            decider.report(ids[-1], 1.0)
            decider.report(ids[-2], step % 4 / 4)
    return ids


def test_the_log_is_in_decision_order_with_the_probabilities_that_were_served():
    decider = Decider(EpsilonGreedy(2), seed=0, action_labels=["a", "b"])
    decisions = [decider.decide([float(n)]) for n in range(3)]
    for id, reward in ((2, 5.0), (0, -1.0), (1, True)):
        decider.report(id, reward)
    log = decider.log()
    assert log.rewards.tolist() == [-1, 1, 5]
    assert log.contexts.tolist() == [[0], [1], [2]]
    assert [log.action_labels[a] for a in log.actions] == [each.action for each in decisions]
    assert log.propensities.tolist() == [each.probability for each in decisions]


def test_unreported_decisions_are_never_dropped_in_silence():
    decider = Decider(EpsilonGreedy(2), seed=0)
    decider.decide([0.0])
    decider.report(decider.decide([1.0]).id, 3.0)
    assert decider.pending == [0]
    with pytest.warns(UserWarning, match="1 of 2 decisions"):
        assert "left out" in decider.log().warnings[0]
    assert decider.log(unreported=0).rewards.tolist() == [0, 3]


@pytest.mark.parametrize("agent", [ThompsonSampling, Counting])
@pytest.mark.parametrize("journal", [None, "live.db"])
def test_a_restored_decider_has_the_log_and_the_agent_that_were_saved(agent, journal, tmp_path):
    first = Decider(agent(3), seed=4, journal=journal and tmp_path / journal)
    first.save(tmp_path / "live.rwd")
    assert Decider.load(tmp_path / "live.rwd", agent(3)).pending == []
    assert serve(first, 21) == list(range(21))
    first.save(tmp_path / "live.rwd")
    second = Decider.load(tmp_path / "live.rwd", agent(3))
    np.testing.assert_equal(*(d.log(unreported=9).to_dict() for d in (first, second)))
    for decider in (first, second):
        decider.report(20, 3.0)
        decider.decide({"b": 1, "a": 2})
    np.testing.assert_equal(*(d.log(unreported=0).probabilities for d in (first, second)))


def test_loaded_deciders_share_no_ids_and_no_draws_unless_given_one_seed(tmp_path):
    first, path = Decider(Uniform(3), seed=0), tmp_path / "live.rwd"
    serve(first, 2)
    first.save(path)
    deciders = [first, *(Decider.load(path, Uniform(3), seed=s) for s in (None, None, 0, 0))]
    ids = [serve(decider, 40) for decider in deciders]
    assert len({id for own in ids for id in own}) == 200
    assert len({decider.log().actions.tobytes() for decider in deciders}) == 4
    with pytest.raises(ValueError, match="no decision with the id 2"):
        deciders[1].report(ids[0][0], 1.0)


def test_two_snapshots_of_one_decider_do_not_join_but_two_deciders_do(tmp_path):
    first, other = Decider(Uniform(3), seed=0), Decider(Uniform(3), seed=1)
    serve(first, 4)
    serve(other, 4)
    first.save(tmp_path / "live.rwd")
    first.log().save(tmp_path / "early.parquet")
    later = Decider.load(tmp_path / "live.rwd", Uniform(3))
    later.decide([0, 0])
    serve(later, 2)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="counted twice"):
        read_log([tmp_path / "early.parquet", later.log()])
    assert len(read_log([tmp_path / "early.parquet", other.log()])) == 8


def test_a_features_type_is_settled():
    decider = Decider(Deployed(Counting(2), n_actions=2), seed=0)
    for age, zip in [("30", "10115"), (None, "01067"), (41.5, 20095), (" 7e1", None), ("", "x")]:
        decider.decide({"age": age, "zip": zip})
    with pytest.raises(ValueError, match="'age' holds numbers, so it cannot be 'old'"):
        decider.decide({"age": "old", "zip": "x"})
    contexts = decider.log(unreported=0).contexts
    np.testing.assert_equal(contexts["age"], [30, np.nan, 41.5, 70, np.nan])
    assert contexts["zip"].tolist() == ["10115", "01067", "20095", None, "x"]


def test_a_first_call_that_fails_settles_nothing():
    decider = Decider(EpsilonGreedy(2), seed=0)
    with pytest.raises(ValueError, match="numbers"):
        decider.decide({"a": None, "typo": 1})
    decider.report(decider.decide({"a": 1}).id, np.True_)
    assert (decider.log().contexts.tolist(), decider.log().rewards.tolist()) == ([[1]], [1])


def test_a_context_comes_in_any_form_and_its_other_entries_are_kept():
    decider, big = Decider(EpsilonGreedy(2), seed=0, feature_names=["time", "b"]), 2**62 + 1
    row = {"b": np.float32(2), "time": np.True_, "visit": big}
    frames = pd.DataFrame([row]), pl.DataFrame([row | {"b": 2, "time": 1}])
    for context in (row, pd.Series(row), *frames, {k: [v] for k, v in row.items()}):
        decider.decide(context, time=5)
    log = decider.log(unreported=0)
    assert log.contexts.tolist() == [[1, 2]] * 5
    assert (log.extras["visit"].tolist(), log.extras["time_"].tolist()) == ([big] * 5, [5] * 5)


def test_a_learned_policy_is_served_on_raw_contexts(tmp_path):
    log = BanditLog(
        contexts={"city": ["Oslo", "Lima"] * 2, "age": [30] * 4},
        actions=[0, 0, 1, 1],
        rewards=[1, 0, 0, 1],
        propensities=[0.5] * 4,
        action_labels=["tea", "juice"],
    )
    policy = learn(log, TreeLearner(1), scores="is")
    assert Decider(policy, seed=0).decide({"age": 1, "city": "Lima"}) == (0, "juice", 1.0)
    decider = Decider(Deployed(policy, epsilon=0.2), seed=0)
    for context in ({"age": None, "city": "Oslo"}, ["Lima", 44]):
        decider.decide(context)
    decider.save(tmp_path / "live.rwd")
    served = Decider.load(tmp_path / "live.rwd", Deployed(policy)).log(unreported=0)
    assert served.probabilities == pytest.approx(np.array([[0.8, 0.2], [0.2, 0.8]]))
    assert served.contexts["city"].tolist() == ["Oslo", "Lima"]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda d: d.report(0, 2.0), "already has its reward"),
        (lambda d: d.report(7, 1.0), "no decision with the id 7"),
        (lambda d: d.report(1, float("nan")), "finite number"),
        (lambda d: d.report(1, 1e160), "finite number in"),
        (lambda d: d.report(1, 10**400), "finite number in"),
        (lambda d: d.report(1, 1, metrics={"spend": np.inf}), "the metric 'spend'"),
        (lambda d: d.report(1, 1, metrics=[3]), "dict of numbers"),
        (lambda d: d.report(1, 1, metrics={HALF: 1}), "lone surrogate"),
        (lambda d: d.report(0, 1, metrics={"spend": 1}), "with other metrics"),
        (lambda d: d.decide([1e160]), "must be finite and within"),
        (lambda d: d.decide({"a": HALF}), "lone surrogate"),
        (lambda d: d.decide({"a": 1, "note": HALF}), "lone surrogate"),
        (lambda d: d.decide({"a": 1, HALF: 1}), "lone surrogate"),
        (lambda d: d.decide([1], id=HALF), "lone surrogate"),
        (lambda d: d.decide([1], unit=HALF), "lone surrogate"),
        (lambda d: d.swap(Uniform(2), version=HALF), "lone surrogate"),
        (lambda d: d.swap(Uniform(2), action_labels=[0, HALF]), "lone surrogate"),
        (lambda d: d.decide({"b": 1}), "lacks the feature 'a'"),
        (lambda d: d.decide([1, 2]), "one context of 1 features"),
        (lambda d: d.decide([1], mask=[0, 0]), "allows no action"),
        (lambda d: d.decide([np.inf]), "must be finite"),
        (lambda d: d.decide([1], id=1.5), "whole number or text"),
        (lambda d: d.decide([1], time="yesterday"), "must be a datetime"),
        (lambda d: d.decide([1], candidates=[5]), "not one of the actions"),
        (lambda d: d.decide([1], candidates={"action": [0]}), "a list of action labels"),
        (lambda d: d.decide([3], id=1), "differs in its context"),
        (lambda d: d.decide([2], [1, 0], id=1), "differs in its mask"),
        (lambda d: d.decide([2], id="1", unit="u"), "differs in its unit"),
        (lambda d: d.decide([2], id=1, time=3), "differs in its time"),
        (lambda d: d.decide([2], id=1, candidates=[0, 1]), "differs in its candidates"),
        (lambda d: d.swap(EpsilonGreedy(3)), "has 3 actions"),
        (lambda d: d.swap(Uniform(2), action_labels=["x", "y"]), "another journal"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(misuse, message):
    decider = Decider(EpsilonGreedy(2), seed=0)
    decider.report(decider.decide({"a": 1}).id, 1.0)
    decider.decide({"a": 2})
    with pytest.raises(ValueError, match=message):
        misuse(decider)
    assert decider.pending == [1]
    assert decider.log(unreported=0).rewards.tolist() == [1, 0]


@pytest.mark.parametrize("cell", [HALF, 1e160])
def test_a_candidate_that_would_stop_the_agent_or_the_log_is_refused(cell):
    decider = Decider(AutoAgent(2), seed=0)
    with pytest.raises(ValueError, match="surrogate|finite"):
        decider.decide([0], candidates={"action": ["a", "b"], "kind": [cell, cell]})
    decider.report(decider.decide([0], candidates={"action": ["a", "b"], "kind": [1, 2]}).id, 1)
    assert len(decider.log()) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("agent", [AutoAgent, ThompsonSampling])
def test_an_agent_goes_on_after_the_most_extreme_numbers_that_are_accepted(agent):
    decider = Decider(agent(2), seed=0)
    for step, extreme in enumerate([0, 1e-200, 1, 1e50, -1e50] * 14):
        decider.report(decider.decide([extreme, step]).id, extreme)
    assert decider.log().probabilities.sum(axis=1) == pytest.approx([1] * 70)
    with pytest.raises(ValueError, match="finite rewards in"):
        agent(2).update([[0.0]], [0], [1e160])

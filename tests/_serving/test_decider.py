import numpy as np
import pytest

from reweigh import BanditLog, Decider
from reweigh._core.log import rounds_of
from reweigh.agents import Deployed, EpsilonGreedy, ThompsonSampling
from reweigh.evaluation import TreeLearner, learn


class Counting:
    """An agent with no get_state."""

    def __init__(self, n_actions):
        self.wins = np.ones(n_actions)

    def probabilities(self, contexts, mask=None):
        weights = np.tile(self.wins, (len(contexts), 1)) * (1 if mask is None else mask)
        return weights / weights.sum(axis=1, keepdims=True)

    def update(self, contexts, actions, rewards, propensities):
        np.add.at(self.wins, actions, rewards)


def serve(decider, start, stop):
    """Decide, and report each pair of decisions late and in reverse."""
    for id in range(start, stop):
        decider.decide({"a": id % 3, "b": 0.5}, mask=[1, 1, id % 2])
        if id % 2:
            decider.report(id, 1.0)
            decider.report(id - 1, id % 4 / 4)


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
@pytest.mark.parametrize("pause", [0, 21])
def test_a_restored_decider_goes_on_as_if_unbroken(agent, pause, tmp_path):
    unbroken, first = Decider(agent(3), seed=4), Decider(agent(3), seed=4)
    serve(unbroken, 0, 40)
    serve(first, 0, pause)
    first.save(tmp_path / "live.rwd")
    second = Decider.load(tmp_path / "live.rwd", agent(3))
    serve(second, pause, 40)
    np.testing.assert_equal(rounds_of(second.log())._asdict(), rounds_of(unbroken.log())._asdict())
    assert second.log().feature_names == ("a", "b")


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
        (lambda d: d.report(0, 1.0), "already has its reward"),
        (lambda d: d.report(7, 1.0), "no decision with the id 7"),
        (lambda d: d.report(1, float("nan")), "finite number"),
        (lambda d: d.decide({"b": 1}), "lacks the feature 'a'"),
        (lambda d: d.decide([1, 2]), "one context of 1 features"),
        (lambda d: d.decide([1], mask=[0, 0]), "allows no action"),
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

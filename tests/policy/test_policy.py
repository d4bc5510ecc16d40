import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from reweigh import BanditLog, Policy, load_policy
from reweigh.evaluation import ClassifierLearner, SoftmaxLearner, TreeLearner, evaluate, learn


class Fixed(Policy):
    def __init__(self, row, labels=None):
        self.row, self.action_labels = row, labels

    def probabilities(self, contexts, mask=None):
        return np.tile(self.row, (len(contexts), 1))


@pytest.fixture(scope="module")
def policy():
    """Tea in Oslo; elsewhere juice up to age 40 and 7 above it."""
    rng = np.random.default_rng(0)
    age, city = rng.integers(20, 60, 900).astype(float), rng.choice(["Oslo", "Lima", "Pune"], 900)
    best, actions = np.where(city == "Oslo", 0, 1 + (age > 40)), rng.integers(3, size=900)
    log = BanditLog(
        contexts={"age": age, "city": city},
        actions=actions,
        rewards=(actions == best) - 0.5,
        propensities=np.full(900, 1 / 3),
        action_labels=["tea", "juice", 7],
    )
    return learn(log, TreeLearner(2), scores="is")


def test_frames_go_by_name_and_arrays_by_position(policy):
    frame = pd.DataFrame({"extra": [0] * 3, " City": ["Oslo", "Lima", "Pune"], "age": [25, 25, 55]})
    assert policy.predict(frame).tolist() == ["tea", "juice", 7]
    assert policy.predict([[25, "Oslo"], [55, "Lima"]]).tolist() == ["tea", 7]


def test_new_categories_and_missing_values_are_served(policy):
    assert policy.predict({"age": [55, None], "city": ["Kyiv", "Oslo"]}).tolist() == [7, "tea"]


@pytest.mark.parametrize(
    ("contexts", "message"),
    [
        ({"age": [1]}, "needs the column 'city'"),
        (np.zeros((2, 3)), r"shape \(rows, 2\)"),
        ({"age": ["3", "old"], "city": ["a", "b"]}, "row 1: column 'age' must be a number"),
    ],
)
def test_contexts_that_do_not_fit_are_refused(policy, contexts, message):
    with pytest.raises(ValueError, match=message):
        policy.predict(contexts)


def test_a_tree_is_shown_in_the_users_names(policy):
    assert "city is" in str(policy)
    assert policy.proven_optimal
    assert any("juice" in text.get_text() for text in policy.plot().axes[0].texts)


def test_a_stochastic_policy_needs_a_seed_and_draws_from_its_probabilities():
    policy, contexts = Fixed([0.25, 0, 0.75], ("a", "b", "c")), np.zeros((10_000, 1))
    with pytest.raises(ValueError, match="needs a seed"):
        policy.predict(contexts)
    drawn = policy.predict(contexts, seed=1)
    assert set(drawn) == {"a", "c"}
    assert abs((drawn == "a").mean() - 0.25) < 4 * np.sqrt(0.25 * 0.75 / 10_000)
    np.testing.assert_array_equal(drawn, policy.predict(contexts, seed=1))


def test_a_policy_meets_a_log_by_label():
    log = BanditLog(
        None, [0, 1, 2], [1, 10, 100], propensities=[1 / 3] * 3, action_labels=[1, "b", "z"]
    )
    found = evaluate(Fixed([0.5, 0.3, 0.2], ("b", "new", "1")), log, method="ips")
    assert found.value == pytest.approx(0.2 * 1 + 0.5 * 10)
    assert "30" in found.warnings[0] and "No support" in found.warnings[0]


def test_a_users_policy_reads_named_numbers_by_name_or_as_an_array():
    class Either:
        def probabilities(self, contexts):
            assert (contexts["b"] == contexts[:, 1]).all()
            return np.eye(2)[(contexts @ [0, 1] > 0).astype(int)]

    log = BanditLog({"a": [0, 0], "b": [-1, 1]}, [0, 1], [1, 10], propensities=[0.5, 0.5])
    assert evaluate(Either(), log, method="ips").value == 11


@pytest.mark.parametrize("prefix", ["", "prob_"])
def test_a_frame_of_probabilities_goes_by_label(prefix):
    log = BanditLog(actions=[0], rewards=[1], propensities=[0.5], action_labels=["b", "z"])
    frame = pd.DataFrame({f"{prefix}z": [0.9], f"{prefix}b": [0.1]})
    assert evaluate(frame, log, method="ips").value == pytest.approx(0.1 / 0.5)
    with pytest.raises(ValueError, match="a column named after each action"):
        evaluate(pd.DataFrame([[0.9, 0.1]]), log)


def test_a_policy_that_takes_no_mask_is_named_on_a_masked_log():
    class Maskless:
        def probabilities(self, contexts):
            return np.ones((len(contexts), 1))

    log = BanditLog(actions=[0], rewards=[1], propensities=[1], masks=[[1]])
    with pytest.raises(ValueError, match="Maskless.probabilities must take"):
        evaluate(Maskless(), log)


@pytest.mark.parametrize(
    "learner", [TreeLearner(1), SoftmaxLearner(), ClassifierLearner(LogisticRegression())]
)
def test_a_learner_fitted_on_a_frame_serves_frames_by_name(learner, tmp_path):
    frame = pd.DataFrame({"a": [0, 1], "b": [1, 0]})
    learner.fit(frame, np.eye(2)).save(tmp_path / "rule.rwp")
    rule = load_policy(
        tmp_path / "rule.rwp", trusted=["sklearn.linear_model._logistic.LogisticRegression"]
    )
    assert rule.predict(frame[["b", "a"]]).tolist() == rule.predict(frame.values).tolist() == [0, 1]

"""What all the policy classes promise alike."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import reweigh
from reweigh.evaluation import ClassifierLearner, SoftmaxLearner, TreeLearner, learn

LEARNERS = [
    TreeLearner(2),
    SoftmaxLearner(),
    SoftmaxLearner(stochastic=True),
    ClassifierLearner(LogisticRegression()),
]
TRUSTED = ["sklearn.linear_model._logistic.LogisticRegression", "sklearn.dummy.DummyClassifier"]
pytestmark = pytest.mark.parametrize("learner", LEARNERS, ids=repr)


def random_mask(rng, shape):
    mask = rng.random(shape) < 0.5
    mask[np.arange(shape[0]), rng.integers(shape[1], size=shape[0])] = True
    return mask


@settings(max_examples=20)
@given(seed=st.integers(0, 10**6), rows=st.integers(1, 30), actions=st.integers(1, 4))
def test_plays_only_allowed_actions(learner, seed, rows, actions):
    rng = np.random.default_rng(seed)
    X, scores = rng.normal(size=(rows, 2)), rng.integers(-1, 2, size=(rows, actions))
    training, serving = random_mask(rng, scores.shape), random_mask(rng, scores.shape)
    for mask in (None, training):
        played = learner.fit(X, scores, mask).probabilities(X, serving)
        assert not played[~serving].any()
        assert played.sum(axis=1) == pytest.approx(1)


def test_forbidden_scores_row_shifts_and_units_change_nothing(learner):
    rng = np.random.default_rng(0)
    X, scores = rng.normal(size=(200, 2)), rng.normal(size=(200, 3))
    mask = random_mask(rng, scores.shape)
    moved = np.where(mask, 1000 * scores - 5000 * rng.random((200, 1)), -np.inf)
    first, second = (learner.fit(X, s, mask).probabilities(X, mask) for s in (scores, moved))
    assert second == pytest.approx(first, abs=1e-3)


def test_a_rarely_allowed_action_is_preferred_if_it_is_best(learner):
    rng = np.random.default_rng(0)
    X, scores = rng.normal(size=(1000, 1)), np.tile([-3.0, -2.0, -1.0], (1000, 1))
    mask = np.ones((1000, 3), bool)
    mask[100:, 2] = False
    policy = learner.fit(X, scores, mask)
    assert (policy.probabilities(X).argmax(axis=1) == 2).all()
    assert (policy.probabilities(X, [1, 1, 0]).argmax(axis=1) == 1).all()


@pytest.mark.parametrize("masked", [False, True])
def test_survives_a_file(learner, masked, tmp_path):
    rng = np.random.default_rng(0)
    X, scores = rng.normal(size=(100, 2)), rng.normal(size=(100, 3))
    mask = random_mask(rng, scores.shape)
    policy = learner.fit(X, scores, mask if masked else None)
    policy.save(tmp_path / "policy.rwp")
    loaded = reweigh.load_policy(tmp_path / "policy.rwp", trusted=TRUSTED)
    assert np.array_equal(loaded.probabilities(X, mask), policy.probabilities(X, mask))
    assert str(loaded) == str(policy)


def test_learns_from_a_log_with_categories(learner):
    rng = np.random.default_rng(0)
    plans, actions = rng.choice(["free", "pro"], 600), rng.integers(2, size=600)
    log = reweigh.BanditLog(
        {"plan": plans},
        actions,
        (actions == (plans == "pro")) - 1.0,
        propensities=np.full(600, 0.5),
        action_labels=["email", "call"],
    )
    played = learn(log, learner, scores="is").probabilities({"plan": ["free", "pro"]})
    assert played.argmax(axis=1).tolist() == [0, 1]


def test_serves_no_rows_and_refuses_the_wrong_width(learner):
    policy = learner.fit([[0], [1]], np.eye(2))
    assert policy.probabilities(np.empty((0, 1))).shape == (0, 2)
    with pytest.raises(ValueError, match="takes 1 features"):
        policy.probabilities([[0, 1]])


@pytest.mark.parametrize(
    ("contexts", "scores", "mask", "message"),
    [
        ([[0], [1]], [[0, 1]], None, r"shape \(2, K\)"),
        ([[0], [1]], [0, 1], None, r"shape \(2, K\)"),
        ([[0], [1]], [[0, 1], [0, np.nan]], None, "row 1: the score in column 1"),
        ([[0], [np.nan]], np.eye(2), None, "row 1: a context is missing"),
        ([[0], [1]], np.eye(2), [[1, 1], [0, 0]], "row 1: the mask allows no action"),
        (np.empty((0, 1)), np.empty((0, 2)), None, "no rows"),
    ],
)
def test_bad_input_is_named(learner, contexts, scores, mask, message):
    with pytest.raises(ValueError, match=message):
        learner.fit(contexts, scores, mask)

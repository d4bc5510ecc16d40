import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from reweigh.evaluation import ClassifierLearner


@given(seed=st.integers(0, 10**6), actions=st.integers(2, 5), shift=st.sampled_from([-9, 0, 9]))
def test_a_free_classifier_finds_each_contexts_best_action_whatever_the_signs(seed, actions, shift):
    rng = np.random.default_rng(seed)
    X, scores = np.arange(60)[:, None] % 4, rng.standard_t(2, size=(60, actions)) + shift
    best = [scores[x::4].sum(axis=0).argmax() for x in range(4)]
    policy = ClassifierLearner(DecisionTreeClassifier()).fit(X, scores)
    assert policy.predict(X[:4]).tolist() == best


def test_one_large_loss_outweighs_many_small_wins():
    scores = [[0, 1], [0, 1], [0, 1], [0, -10]]
    policy = ClassifierLearner(LogisticRegression()).fit(np.zeros((4, 1)), scores)
    assert policy.predict([[0]]).tolist() == [0]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "estimator",
    [
        LGBMClassifier(n_estimators=20, max_depth=2, verbose=-1, n_jobs=1),
        make_pipeline(StandardScaler(), LogisticRegression()),
        RidgeClassifier(),
        SVC(),
        SVC(decision_function_shape="ovo"),
    ],
    ids=["lightgbm", "pipeline", "margins", "svc", "one against one"],
)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_learns_from_negative_scores(estimator, masked):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, size=(600, 2))
    means = np.column_stack([np.full(600, -9), X[:, 0], -X[:, 0], X[:, 1] - 1]) - 5
    mask = rng.random((600, 4)) < (0.7 if masked else 1)
    mask[:, 0] = True
    policy = ClassifierLearner(estimator).fit(X, means + rng.normal(0, 0.1, means.shape), mask)
    regret = np.where(mask, means, -99).max(axis=1) - (policy.probabilities(X, mask) * means).sum(1)
    assert regret.mean() < 0.03  # against 0.5 for the best single action


def test_a_mask_first_met_in_service_gets_the_next_best():
    policy = ClassifierLearner(DecisionTreeClassifier()).fit([[0], [1]], [[3, 1, 2], [1, 3, 0]])
    assert policy.predict([[0], [1]], [[0, 1, 1], [1, 0, 1]]).tolist() == [2, 0]


def test_the_seed_fills_an_unset_random_state_and_the_estimator_is_left_alone():
    rng = np.random.default_rng(0)
    X, scores = rng.normal(size=(100, 3)), rng.normal(size=(100, 3))
    forest = RandomForestClassifier(3)
    a, b, c = (ClassifierLearner(forest, seed=s).fit(X, scores).predict(-X) for s in (0, 0, 1))
    assert np.array_equal(a, b)
    assert not np.array_equal(a, c)
    assert forest.random_state is None
    assert not hasattr(forest, "classes_")


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (KNeighborsClassifier(), "takes no sample_weight"),
        (make_pipeline(StandardScaler(), KNeighborsClassifier()), "takes no sample_weight"),
        (Ridge(), "not a classifier"),
        (LogisticRegression, "instance"),
    ],
)
def test_an_unfit_estimator_is_refused(estimator, message):
    with pytest.raises(ValueError, match=message):
        ClassifierLearner(estimator)

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor

from reweigh import BanditLog
from reweigh.evaluation import ForwardSplit, WeightedEstimator


def adaptive_log(rounds, seed, outcome, batch=100):
    """ε-greedy on each action's mean reward in four bins of x, which is uniform on [0, 1]."""
    rng = np.random.default_rng(seed)
    x = rng.random(rounds)
    bins, sums, counts = (4 * x).astype(int), np.zeros((4, 2)), np.ones((4, 2))
    actions, rewards, probabilities = np.zeros(rounds, int), np.zeros(rounds), np.zeros((rounds, 2))
    for start in range(0, rounds, batch):
        now, epsilon = slice(start, start + batch), min((start + 1) ** -0.25, 0.5)
        greedy = (sums / counts).argmax(axis=1)[bins[now]]
        probabilities[now] = np.where(np.eye(2)[greedy], 1 - epsilon, epsilon)
        actions[now] = rng.random(batch) < probabilities[now, 1]
        rewards[now] = outcome(np.where(actions[now], x[now] ** 2, 0.25), rng)
        np.add.at(sums, (bins[now], actions[now]), rewards[now])
        np.add.at(counts, (bins[now], actions[now]), 1)
    return BanditLog(x, actions, rewards, probabilities, batches=np.arange(rounds) // batch)


def noisy(means, rng):
    return means + rng.normal(0, 0.1, len(means))


def clicks(means, rng):
    return rng.random(len(means)) < means


def line(model):
    return model.predict([[0], [1]], 1)


def test_under_a_wrong_model_only_iswerm_converges_to_the_best_fit():
    # The line nearest to x² on [0, 1] is x - 1/6. The logger plays action 1 mostly where x > 1/2.
    errors = {}
    for rounds in (1000, 16_000):
        logs = [adaptive_log(rounds, seed, noisy) for seed in range(20)]
        for weighting in ("iswerm", "none"):
            model = WeightedEstimator(LinearRegression(), weighting=weighting)
            errors[weighting, rounds] = np.array([line(model.fit(log)) for log in logs])
            errors[weighting, rounds] -= [-1 / 6, 5 / 6]
    size = {key: np.sqrt(np.mean(error**2)) for key, error in errors.items()}
    late = errors["iswerm", 16_000]
    assert (np.abs(late.mean(axis=0)) < 3 * late.std(axis=0) / np.sqrt(20)).all()
    assert size["iswerm", 16_000] < size["iswerm", 1000] / 2
    assert size["none", 16_000] > max(size["none", 1000], 10 * size["iswerm", 16_000])


def test_the_best_fit_is_that_under_the_reference():
    class MostlyWhereXIsHigh:
        def probabilities(self, contexts):
            return np.column_stack([1 - contexts[:, 0], contexts[:, 0]])

    # Under the density 2x, the mean of x² is 1/2.
    model = WeightedEstimator(DummyRegressor(), reference=MostlyWhereXIsHigh())
    fits = [model.fit(adaptive_log(4000, seed, noisy)).predict([[0]], 1) for seed in range(20)]
    assert np.mean(fits) == pytest.approx(1 / 2, abs=3 * np.std(fits) / np.sqrt(20))


def test_a_wrong_classifier_gets_the_click_rate_under_the_reference():
    logs = [adaptive_log(4000, seed, clicks) for seed in range(20)]
    weighted, plain = (
        [model.fit(log).predict_proba([[0]], 1)[0, 1] for log in logs]
        for model in (WeightedEstimator(DummyClassifier(), weighting=w) for w in ("iswerm", "none"))
    )
    assert np.mean(weighted) == pytest.approx(1 / 3, abs=3 * np.std(weighted) / np.sqrt(20))
    assert np.mean(plain) > 0.45


@pytest.fixture
def small():
    probabilities = [[0.5, 0.5], [0.8, 0.2], [0.1, 0.9], [0.25, 0.75]]
    contexts = {"plan": ["free", "pro", "pro", "free"]}
    return BanditLog(contexts, [0, 0, 1, 0], [1, 0, 1, 1], probabilities, action_labels=["a", "b"])


@pytest.mark.parametrize(
    ("weighting", "expected"),
    [
        ("iswerm", [1, 0.625, 5 / 9, 2]),
        ("sqrt", np.sqrt([1, 0.625, 5 / 9, 2])),
        ("floor", [1, 2.5, 5, 2]),
        ("sqrt-floor", np.sqrt([1, 2.5, 5, 2])),
        ("none", [1, 1, 1, 1]),
    ],
)
def test_weights_are_the_hand_worked_ones(small, weighting, expected):
    model = WeightedEstimator(DummyRegressor(), weighting=weighting)
    assert model.weights(small) == pytest.approx(expected)
    mean = np.average([1, 0, 1], weights=np.array(expected)[[0, 1, 3]])
    assert model.fit(small).predict({"plan": ["pro"]})[0] == pytest.approx([mean, 1])


def test_the_score_is_weighted_whatever_the_fit_was(small):
    weights = [1, 0.625, 5 / 9, 2]
    for estimator, losses in [
        (DummyRegressor(), [1 / 9, 4 / 9, 0, 1 / 9]),
        (DummyClassifier(), -np.log([2 / 3, 1 / 3, 1, 2 / 3])),
        (RidgeClassifier(alpha=1e9), [0, 1, 0, 0]),
    ]:
        score = WeightedEstimator(estimator, weighting="none").fit(small).score(small)
        assert score == pytest.approx(-np.average(losses, weights=weights))


def test_one_shared_model_sees_the_action_as_a_feature():
    rng = np.random.default_rng(0)
    x, actions = rng.random(30), rng.integers(3, size=30)
    log = BanditLog(x, actions, 2 * x + actions**2, propensities=rng.uniform(0.1, 0.5, 30))
    model = WeightedEstimator(LinearRegression(), per_action=False).fit(log)
    assert model.predict([[1]])[0] == pytest.approx([2, 3, 6])
    assert model.predict([[0], [1]], [2, 0]) == pytest.approx([4, 2])


def test_other_outcomes_and_classes_that_an_action_never_met(small):
    model = WeightedEstimator(LogisticRegression()).fit(small, ["buy", "leave", "stay", "buy"])
    assert model.predict({"plan": ["free"]}).tolist() == [["buy", "stay"]]
    given = model.predict_proba({"plan": ["free"]})[0]
    assert given[0, 2] == 0
    assert given[1].tolist() == [0, 0, 1]


def test_an_action_never_played_is_warned_of(small):
    with pytest.warns(RuntimeWarning, match=r"\['b'\]"):
        WeightedEstimator(Ridge()).fit(small[:2])


def test_grid_search_takes_a_log_and_scores_forward_in_time():
    log = adaptive_log(3000, 0, noisy)
    grid = {"estimator__alpha": [1e6, 0.1]}
    search = GridSearchCV(WeightedEstimator(Ridge()), grid, cv=ForwardSplit(2)).fit(log)
    assert search.best_params_ == {"estimator__alpha": 0.1}
    by_hand = WeightedEstimator(Ridge(0.1)).fit(log[:2000]).score(log[2000:])
    assert search.cv_results_["split1_test_score"][1] == pytest.approx(by_hand)


def test_bad_input_is_named(small):
    chosen_only = BanditLog(None, [0, 1], [0.5, 1], propensities=[0.5, 0.5])
    for model, log, message in [
        (WeightedEstimator(Ridge(), weighting="floor"), chosen_only, "probability of every action"),
        (WeightedEstimator(Ridge(), weighting="ips"), small, "weighting must be one of"),
        (WeightedEstimator(KNeighborsRegressor()), small, "sample_weight"),
        (WeightedEstimator(LogisticRegression()), chosen_only, "not classes"),
        (WeightedEstimator(Ridge()), np.zeros((3, 2)), "BanditLog is needed"),
        (WeightedEstimator(Ridge(), reference=[[0, 1], [1, 0]]), chosen_only, "no probability"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(log)
    with pytest.raises(ValueError, match="row 0: the action 'c'"):
        WeightedEstimator(Ridge()).fit(small).predict({"plan": ["pro"]}, "c")

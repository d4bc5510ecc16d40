import numpy as np
import pytest

from reweigh import BanditLog
from reweigh.evaluation import FiniteLearner, NestedLearner, TreeLearner, learn


class Fixed:
    """A class of one policy, which notes how many rows it is fitted on."""

    def __init__(self, action):
        self.action, self.sizes = action, []

    def fit(self, contexts, scores):
        self.sizes.append(len(scores))
        return self

    def probabilities(self, contexts):
        return np.tile(np.eye(2)[self.action], (len(contexts), 1))


def test_the_later_rows_choose_and_all_rows_refit():
    first, second = Fixed(0), Fixed(1)
    scores = np.array([[9, 0]] * 6 + [[0, 1]] * 2)
    assert NestedLearner([first, second]).fit(np.zeros((8, 1)), scores) is second
    assert (first.sizes, second.sizes) == ([6], [6, 8])


@pytest.mark.parametrize(("tolerance", "kept"), [(0, 1), (0.49, 1), (0.51, 0)])
def test_the_simpler_class_wins_within_the_tolerance(tolerance, kept):
    scores = np.array([[0, 0], [0, 0], [0, 3], [0, -1]])  # a gain of 1, with a standard error of 2
    nested = NestedLearner([Fixed(0), Fixed(1)], holdout=0.5, tolerance=tolerance)
    assert nested.fit(np.zeros((4, 1)), scores).action == kept


def test_the_class_grows_with_the_data():
    def chosen(rounds, seed):
        rng = np.random.default_rng(seed)
        contexts, actions = rng.normal(size=(rounds, 3)), rng.integers(2, size=rounds)
        gap = np.where(contexts[:, 0] > 0, 1, np.where(contexts[:, 1] > 0.5, 0.6, -1))
        rewards = gap * (actions - 0.5) + rng.normal(size=rounds)
        log = BanditLog(contexts, actions, rewards, np.full((rounds, 2), 0.5))
        nested = NestedLearner({depth: TreeLearner(depth) for depth in (1, 2)})
        return learn(log, nested, scores="is").selection["chosen"]

    assert [chosen(80, seed) for seed in range(10)].count("1") >= 7
    assert [chosen(8000, seed) for seed in range(3)] == ["2"] * 3


def test_learn_reports_values_in_units_of_reward():
    log = BanditLog(None, [0, 1] * 4, [1, 3] * 4, propensities=[0.5] * 8)
    selection = learn(log, NestedLearner({"a": Fixed(0), "b": Fixed(1)}), scores="is").selection
    assert selection["candidates"] == [{"name": "a", "value": 1}, {"name": "b", "value": 3}]


def test_too_few_rows_keep_the_first_class():
    assert NestedLearner([Fixed(0), Fixed(1)]).fit(np.zeros((2, 1)), [[0, 1]] * 2).action == 0


@pytest.mark.parametrize(
    ("learners", "options", "cause"),
    [
        ([], {}, "at least one"),
        (["tree"], {}, "fit"),
        ([Fixed(0)], {"holdout": 1}, "holdout"),
        ([Fixed(0), FiniteLearner([Fixed(0)])], {}, "raw contexts"),
    ],
)
def test_bad_arguments_are_named(learners, options, cause):
    with pytest.raises(ValueError, match=cause):
        NestedLearner(learners, **options)

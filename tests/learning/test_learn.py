import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from reweigh import BanditLog, Callback, Policy
from reweigh.evaluation import (
    FiniteLearner,
    NestedLearner,
    Scores,
    TreeLearner,
    empirical_risk,
    evaluate,
    learn,
)


class Always(Policy):
    def __init__(self, action, labels=None):
        self.action, self.action_labels = action, labels

    def probabilities(self, contexts, mask=None):
        return np.tile(np.eye(2)[self.action], (len(contexts), 1))


class Spy:
    """A user's learner, which knows nothing of masks."""

    def fit(self, contexts, scores):
        self.contexts, self.scores = contexts, scores
        return Always(int(scores.sum(axis=0).argmax()))


def confounded(n=4000, shift=0.0, **options):
    """Action 1 is better by 0.2 everywhere, but was mostly played where all rewards are low."""
    rng = np.random.default_rng(0)
    rich = rng.integers(2, size=n)
    ones = np.where(rich, 0.1, 0.9)
    actions = (rng.random(n) < ones).astype(int)
    rewards = shift + rich + 0.2 * actions + 0.1 * rng.normal(size=n)
    return BanditLog(rich[:, None], actions, rewards, np.c_[1 - ones, ones], **options)


def quadrants(n, shift=0.0):
    rng = np.random.default_rng(0)
    contexts, actions = rng.normal(size=(n, 3)), rng.integers(2, size=n)
    best = (contexts[:, 0] > 0) & (contexts[:, 1] > 0)
    rewards = shift + (actions == best) + 0.5 * rng.normal(size=n)
    return BanditLog(contexts, actions, rewards, np.full((n, 2), 0.5)), best


@pytest.mark.parametrize("scores", ["is", "dr", "auto"])
def test_right_on_a_confounded_log_where_the_naive_choice_is_wrong(scores):
    log = confounded()
    assert log.rewards[log.actions == 0].mean() > log.rewards[log.actions == 1].mean() + 0.5
    policy = learn(log, FiniteLearner([Always(0), Always(1)]), scores=scores)
    assert policy.predict([[0], [1]]).tolist() == [1, 1]


@pytest.mark.parametrize("skewed", [False, True])
def test_iswerm_hands_the_learner_exactly_the_empirical_risk(skewed):
    log, spy, rng = confounded(50), Spy(), np.random.default_rng(1)
    reference = rng.dirichlet([1, 1], size=50) if skewed else None
    learn(log, spy, scores="is", reference=reference)
    for policy in rng.dirichlet([1, 1], size=(3, 50)):
        risk = -(policy * spy.scores).sum() / 50
        assert risk == pytest.approx(empirical_risk(policy, log, reference))


@pytest.mark.parametrize("learner", ["auto", Spy()])
def test_a_reference_changes_the_best_action(learner):
    log = confounded(shift=10)
    policy = learn(log, learner, reference=np.tile([0.6, 0.4], (len(log), 1)))
    assert policy.predict([[0], [1]]).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("learner", "scores"), [("auto", "auto"), (Spy(), "auto"), (Spy(), "dr"), (Spy(), "is")]
)
@pytest.mark.parametrize(("cost", "best"), [(0.1, "call"), (0.35, "mail")])
def test_costs_are_taken_off(learner, scores, cost, best):
    log = confounded(20_000, action_labels=["mail", "call"])
    for costs in ({"call": cost}, [1, 1 + cost]):
        policy = learn(log, learner, scores=scores, costs=costs)
        assert policy.predict([[0], [1]]).tolist() == [best, best]


@pytest.mark.parametrize("nesting", [0, 1, 2])
def test_a_finite_class_meets_the_log_by_label(nesting):
    members = [Always(1, ("call", "mail")), Always(0, ("call", "mail"))]
    learner = FiniteLearner(members)
    for _ in range(nesting):
        learner = NestedLearner([learner])
    policy = learn(confounded(action_labels=["mail", "call"]), learner, scores="is")
    assert policy.rule is members[1]
    assert policy.predict([[0]]).tolist() == ["call"]


def test_a_tree_gets_good_scores_by_default_wherever_the_zero_lies():
    (log, best), (shifted, _) = quadrants(600), quadrants(600, shift=100)
    chosen = learn(log, TreeLearner(2)).predict(log.contexts)
    assert (chosen == best).mean() > 0.95
    assert np.array_equal(learn(shifted, TreeLearner(2)).predict(log.contexts), chosen)
    assert (learn(shifted, TreeLearner(2), scores="is").predict(log.contexts) == best).mean() < 0.9


@pytest.mark.parametrize("learner", ["auto", "tree", "softmax", NestedLearner([TreeLearner(1)])])
def test_masks_are_respected_and_unplayed_actions_avoided(learner):
    rng = np.random.default_rng(0)
    masks = np.c_[rng.random(90) < 0.5, np.ones((90, 3), bool)]
    actions = np.where(masks[:, 0] & (rng.random(90) < 0.5), 0, rng.integers(1, 3, size=90))
    rewards = -1 - actions + 0.02 * rng.normal(size=90)
    log = BanditLog(rng.normal(size=(90, 1)), actions, rewards, None, [0.25] * 90, masks=masks)
    policy = learn(log, learner)
    assert np.array_equal(policy.predict(log.contexts, masks), np.where(masks[:, 0], 0, 1))
    assert "never played (3)" in policy.selection["warnings"][0]


def test_frames_with_categories_and_missing_values():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"city": rng.choice(["Oslo", "Rome"], 90), "age": rng.normal(size=90)})
    frame.loc[::7, "age"] = np.nan
    actions = rng.integers(2, size=90)
    log = BanditLog(frame, actions, actions == (frame.city == "Rome"), propensities=[0.5] * 90)
    fresh = pd.DataFrame({"age": [np.nan, 0.5], "city": ["Rome", "Oslo"]})
    assert learn(log).predict(fresh).tolist() == [1, 0]


def test_the_policy_remembers_its_rounds():
    log = confounded()
    policy = learn(log[:3000])
    with pytest.raises(ValueError, match=r"log\[3000:\]"):
        evaluate(policy, log)
    assert evaluate(policy, log[3000:]).value == pytest.approx(0.7, abs=0.06)


def test_callbacks_follow_the_candidates():
    events = []

    class Listener(Callback):
        def on_start(self, stage, total, config):
            events.append((stage, config["learner"]))

        def on_step(self, stage, record):
            events.append((stage, record["name"]))

        def on_end(self, stage, result):
            events.append((stage, result))

    policy = learn(quadrants(90)[0], callbacks=[Listener()])
    names = [each["name"] for each in json.loads(json.dumps(policy.selection))["candidates"]]
    assert {"constant", "linear", "additive"} <= set(names)
    assert events == [("learn", each) for each in ["auto", *names, policy]]


def test_given_scores_and_no_learner_it_chooses_among_policy_classes():
    log, best = quadrants(1500)
    policy = learn(log, scores=Scores("dr", clip=10))
    assert policy.selection["chosen"].startswith("TreeLearner(depth=2")
    assert (policy.predict(log.contexts) == best).mean() > 0.95


class ReturnsNothing:
    def fit(self, contexts, scores):
        return None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"learner": "forest"}, "'forest'"),
        ({"learner": TreeLearner}, "fit"),
        ({"learner": Ridge()}, "ClassifierLearner"),
        ({"learner": ReturnsNothing()}, "must return a policy"),
        ({"scores": "ips"}, "'ips'"),
        ({"costs": [1]}, "2 finite numbers"),
        ({"costs": [1, np.inf]}, "2 finite numbers"),
        ({"costs": {"fax": 1}}, "'fax'"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        learn(confounded(20), **options)


def test_a_log_past_the_size_limit_is_refused():
    log = BanditLog(None, [0] * 1000, [1] * 1000, propensities=[0.5] * 1000, n_actions=600_000)
    with pytest.raises(ValueError, match="past the limit"):
        learn(log)

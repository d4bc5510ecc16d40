"""What works on fixed actions works on candidates, new ones included."""

import numpy as np
import pytest
from sklearn.tree import DecisionTreeClassifier

import reweigh
from reweigh.evaluation import (
    ClassifierLearner,
    FiniteLearner,
    NestedLearner,
    SoftmaxLearner,
    TreeLearner,
    empirical_risk,
    evaluate,
    learn,
)
from reweigh.studies import write_report


def log_of(shop):
    return reweigh.read_log(
        shop.table, id="id", offered="offer", candidates=shop.catalogue, features=["taste"]
    )


@pytest.fixture(scope="module")
def shop(shop_of):
    return shop_of(2000)


@pytest.fixture(scope="module")
def log(shop):
    return log_of(shop)


@pytest.fixture(scope="module")
def launch(shop_of):
    """Another shop, none of whose items the log has."""
    shop = shop_of(1000, seed=1)
    shop.by_round["action"] = "new " + shop.by_round["action"]
    return shop


def share_of_the_gain(policy, launch):
    picks = policy.predict(launch.table[["id", "taste"]], candidates=launch.by_round)
    earned, chance = launch.earned([pick[4:] for pick in picks]), launch.means.mean()
    return (earned - chance) / (launch.means.max(axis=1).mean() - chance)


class LeastSquares:
    """It knows nothing of candidates, or of masks."""

    def fit(self, contexts, scores):
        self.weights = np.linalg.lstsq(np.c_[contexts, np.ones(len(contexts))], scores)[0]
        return self

    def probabilities(self, contexts):
        predicted = np.c_[contexts, np.ones(len(contexts))] @ self.weights
        return np.eye(predicted.shape[1])[predicted.argmax(axis=1)]


class Highest:
    def __init__(self, name):
        self.name = name

    def probabilities(self, contexts, candidates):
        values = candidates[self.name]
        return np.eye(values.shape[1])[np.nanargmax(values, axis=1)]


class BestFeature:
    def fit(self, contexts, scores, candidates):
        rules = [Highest("style"), Highest("quality")]
        return max(rules, key=lambda r: np.vdot(r.probabilities(contexts, candidates), scores))


# The highest quality alone gains 1 / E sqrt(1 + taste²) = 0.74 of what the best policy does.
@pytest.mark.parametrize(
    ("learner", "least"),
    [
        ("softmax", 0.95),
        ("tree", 0.8),
        (LeastSquares(), 0.8),
        (ClassifierLearner(DecisionTreeClassifier(max_depth=2)), 0.7),
        (NestedLearner([TreeLearner(1), SoftmaxLearner()]), 0.95),
        (BestFeature(), 0.68),
        (FiniteLearner([Highest("style"), Highest("quality")]), 0.68),
    ],
)
def test_every_learner_plays_items_that_it_never_saw(log, launch, learner, least):
    assert share_of_the_gain(learn(log, learner, scores="is"), launch) > least


def test_a_criterions_score_is_that_of_the_candidate_it_picks(log):
    learner = LeastSquares()
    seen = {}
    fit = learner.fit
    learner.fit = lambda contexts, scores: seen.update(scores=scores) or fit(contexts, scores)
    policy = learn(log, learner, scores="is")
    total = np.vdot(learner.probabilities(np.asarray(log.contexts)), seen["scores"])
    places = log.candidates.mask.shape[1]
    assert total / len(log) * places == pytest.approx(-empirical_risk(policy, log) * 300)


def test_a_tree_of_criteria_reads_in_the_users_words_and_is_saved_whole(log, shop, tmp_path):
    policy = learn(log, "tree", scores="dr")
    assert "if taste" in str(policy) and "the highest style" in str(policy)
    policy.save(tmp_path / "tree.rwp")
    again = reweigh.load_policy(tmp_path / "tree.rwp")
    assert str(again) == str(policy) and again.proven_optimal
    assert again.predict(shop.table).tolist() == policy.predict(shop.table).tolist()


def test_the_order_of_an_offer_changes_no_choice(log, shop):
    policy = learn(log, LeastSquares(), scores="is")
    backwards = shop.table.assign(offer=[offer[::-1] for offer in shop.table["offer"]])
    assert policy.predict(backwards).tolist() == policy.predict(shop.table).tolist()


@pytest.fixture(scope="module")
def market(shop_of):
    """Few items, so that the best of them takes a large share of the rounds."""
    shop = shop_of(1500, items=12, offer=6)
    shop.best = shop.catalogue["action"][shop.catalogue["quality"].idxmax()]
    return shop


@pytest.mark.parametrize("learner", ["auto", "softmax"])
def test_a_budget_holds_and_the_policy_still_plays_new_items(market, launch, learner, tmp_path):
    policy = learn(log_of(market), learner, max_share={market.best: 0.1})
    policy.save(tmp_path / "policy.rwp")
    policy = reweigh.load_policy(tmp_path / "policy.rwp")
    wanted = market.labels[np.arange(1500), market.means.argmax(axis=1)] == market.best
    assert wanted.mean() > 0.25
    assert (policy.predict(market.table) == market.best).mean() == pytest.approx(0.1, abs=0.005)
    assert share_of_the_gain(policy, launch) > 0.8


@pytest.mark.parametrize("learner", ["auto", "softmax", LeastSquares()])
def test_a_dear_item_is_avoided_and_the_policy_is_judged_net(market, learner):
    log = log_of(market)
    policy = learn(log[:1000], learner, costs={market.best: 50})
    assert (policy.predict(market.table) == market.best).mean() < 0.01
    picks = policy.predict(market.table[1000:])
    truth = market.earned(picks, slice(1000, None)) - 50 * (picks == market.best).mean()
    estimate = evaluate(policy, log[1000:], alpha=0.01)
    assert estimate.lower < truth < estimate.upper


def test_the_report_says_who_gets_which_kind_of_item(log, tmp_path):
    policy = learn(log[:1500], "softmax", scores="is")
    write_report(tmp_path / "report.html", log[1500:], policy=policy, command="")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "This tree imitates the policy" in page and "the highest style" in page

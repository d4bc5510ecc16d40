import io
import re

import numpy as np
import pytest

from reweigh import BanditLog
from reweigh.evaluation import TreeLearner, learn


@pytest.fixture(scope="module")
def policy():
    """Each of six customers is offered each action once, and takes one of them."""
    wanted = np.repeat([0, 0, 0, 0, 1, 2], 3)
    actions = np.tile([0, 1, 2], 6)
    contexts = {
        "plan": np.repeat(["free", "free", "team", "team", "pro", "pro"], 3),
        "age": np.repeat([20, 40, 20, 40, 20, 40], 3),
    }
    log = BanditLog(
        contexts,
        actions,
        1.0 * (actions == wanted),
        propensities=np.full(18, 1 / 3),
        action_labels=["wait", r"$\off$", "call"],
    )
    return learn(log, TreeLearner(2), scores="is")


def test_prints_rules_in_the_users_names(policy):
    assert str(policy).splitlines() == [
        "if plan is not pro: play wait  (12 rows)",
        "if plan is pro:",
        r"    if age <= 30: play $\off$  (3 rows)",
        "    if age > 30: play call  (3 rows)",
        "Proven optimal on the training scores among trees of depth 2.",
    ]


def test_a_new_category_follows_the_is_not_branch(policy):
    assert policy.predict({"plan": ["trial"], "age": [50]}).tolist() == ["wait"]


def test_the_plot_shows_each_rule_and_keeps_labels_as_text(policy):
    figure = policy.plot()
    texts = {text.get_text() for text in figure.axes[0].texts}
    assert texts >= {"plan is pro", "age <= 30", "play wait\n12 rows", "play $\\off$\n3 rows"}
    figure.savefig(io.BytesIO())  # would raise if the label were read as a formula


def test_prints_what_a_leaf_falls_back_to():
    tree = TreeLearner(1).fit([[0], [0]], [[1, 0, 5], [1, 0, 5]], [[1, 1, 1], [1, 1, 0]])
    assert str(tree).startswith("play 2, else 0  (2 rows)")


@pytest.mark.parametrize("pair", [(0.4711, 0.4829), (1_700_000_000, 1_700_000_001)])
def test_the_printed_threshold_is_the_served_one(pair):
    tree = TreeLearner(1).fit(np.array(pair)[:, None], np.eye(2))
    assert float(re.search(r"<= (\S+):", str(tree))[1]) == tree.root.threshold


@pytest.mark.parametrize("damage", [{"feature": 5}, {"low": {"ranking": [0, 0]}}])
def test_a_damaged_tree_is_refused(damage):
    tree = TreeLearner(1).fit([[0], [1]], np.eye(2))
    state = tree.state()
    for key, value in damage.items():
        state["root"][key] = state["root"][key] | value if key == "low" else value
    with pytest.raises(ValueError, match="tree"):
        tree.from_state(state)

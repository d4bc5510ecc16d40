import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.sparse import eye, kron

import reweigh
from reweigh.evaluation import learn

LABELS, LIMITS = ["none", "mail", "gift"], {"mail": 0.3, "gift": 0.1}


def means(x):
    return np.column_stack([0 * x[:, 0], 1 + x[:, 0], 2 + x[:, 0] / 2 + x[:, 1]])


def logged(contexts, expected, noise):
    rng, rounds = np.random.default_rng(1), len(expected)
    actions = rng.integers(3, size=rounds)
    rewards = expected[np.arange(rounds), actions] + noise * rng.normal(size=rounds)
    return reweigh.BanditLog(
        contexts, actions, rewards, None, [1 / 3] * rounds, action_labels=LABELS
    )


def best_within_limits(expected):
    rounds = len(expected)
    shares, one_each = (
        kron(np.ones((1, rounds)), eye(3)) / rounds,
        kron(eye(rounds), np.ones((1, 3))),
    )
    found = linprog(-expected.ravel(), shares, [1, *LIMITS.values()], one_each, np.ones(rounds))
    return -found.fun / rounds


@pytest.fixture(scope="module")
def log():
    x = np.random.default_rng(0).normal(size=(4000, 2))
    return logged(x, means(x), 0.5)


@pytest.mark.parametrize(("learner", "share_of_best"), [("auto", 0.97), ("softmax", 0.93)])
def test_on_new_rows_it_keeps_the_limits_and_nears_the_linear_programme(
    log, learner, share_of_best, tmp_path
):
    learn(log, learner, max_share=LIMITS).save(tmp_path / "policy.rwp")
    new = np.random.default_rng(2).normal(size=(3000, 2))
    chances = reweigh.load_policy(tmp_path / "policy.rwp").probabilities(new)
    limits = np.array([*LIMITS.values()])
    error = np.sqrt(limits * (1 - limits) * (1 / len(new) + 1 / len(log)))
    assert (np.abs(chances.mean(axis=0)[1:] - limits) <= 3 * error).all()
    value = np.vdot(chances, means(new)) / len(new)
    assert value >= share_of_best * best_within_limits(means(new))


def test_a_group_that_is_larger_than_the_budget_shares_it():
    member = np.arange(3000) % 2
    expected = np.outer(1 + member, [0, 0.2, 1])
    policy = learn(logged({"member": member}, expected, 0.1), max_share={"gift": 0.2, "mail": 0})
    assert policy.probabilities({"member": [0, 1]}) == pytest.approx(
        np.array([[1, 0, 0], [0.6, 0, 0.4]]), abs=0.01
    )


@pytest.mark.parametrize(
    ("learner", "limits", "message"),
    [
        ("tree", LIMITS, "cannot keep to max_share"),
        ("auto", {"voucher": 0.1}, "voucher"),
        ("auto", {"gift": 20}, "max_share"),
        ("auto", dict.fromkeys(LABELS, 0.3), "adds up to 0.9"),
    ],
)
def test_limits_that_cannot_be_met_are_refused(log, learner, limits, message):
    with pytest.raises(ValueError, match=message):
        learn(log, learner, max_share=limits)

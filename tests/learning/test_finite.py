from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reweigh import BanditLog
from reweigh.evaluation import FiniteLearner, learn


class Lookup:
    """A row of probabilities for each value of the first feature."""

    def __init__(self, table):
        self.table = np.asarray(table, dtype=float)
        self.rows_asked = 0

    def probabilities(self, contexts, mask=None):
        self.rows_asked += len(contexts)
        given = self.table[np.asarray(contexts)[:, 0].astype(int)] * (1 if mask is None else mask)
        return given / given.sum(axis=1, keepdims=True)


class Always:
    def __init__(self, label, labels):
        self.action_labels = labels
        self.row = np.eye(len(labels))[labels.index(label)]

    def probabilities(self, contexts, mask=None):
        return np.tile(self.row, (len(contexts), 1))


@given(seed=st.integers(0, 10**6), rows=st.integers(1, 200), masked=st.booleans())
def test_totals_are_the_plain_sums(seed, rows, masked):
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.integers(4, size=rows), rng.choice([0, np.nan], rows)])
    scores = rng.normal(size=(rows, 3))
    mask = (rng.random((rows, 3)) < 0.5) | [True, False, False] if masked else None
    members = [Lookup(rng.random((4, 3))) for _ in range(5)]
    expected = [(member.probabilities(X, mask) * scores).sum() for member in members]
    learner = FiniteLearner(members)
    assert learner.totals(X, scores, mask) == pytest.approx(expected)
    assert learner.fit(X, scores, mask) is members[np.argmax(expected)]


def test_256_members_are_each_asked_about_8_rows():
    rng = np.random.default_rng(0)
    X, scores = rng.integers(8, size=(4000, 1)), rng.normal(size=(4000, 2))
    members = [Lookup(np.eye(2)[list(choice)]) for choice in product([0, 1], repeat=8)]
    best = [scores[X[:, 0] == x].sum(axis=0).argmax() for x in range(8)]
    assert FiniteLearner(members).fit(X, scores).table.argmax(axis=1).tolist() == best
    assert {member.rows_asked for member in members} == {8}


def test_rows_that_differ_only_beside_a_huge_column_stay_apart():
    X = np.column_stack([[0, 1] * 10, np.full(20, 1e30)])
    assert FiniteLearner([Lookup(np.eye(2))]).totals(X, np.eye(2)[[0, 1] * 10]).tolist() == [20]


def test_the_first_of_equals_wins():
    members = [Lookup([[1, 0]]), Lookup([[0, 1]])]
    assert FiniteLearner(members).fit([[0]], [[1, 1]]) is members[0]


def test_members_meet_a_log_by_label():
    log = BanditLog(None, [0, 1], [1.0, 0.0], propensities=[0.5, 0.5], action_labels=["a", "b"])
    members = [Always("b", ("b", "a")), Always("a", ("b", "a"))]
    assert learn(log, FiniteLearner(members), scores="is").rule is members[1]


def test_members_that_order_their_labels_differently_need_the_columns_named():
    learner = FiniteLearner([Always("a", ("a", "b")), Always("b", ("b", "a"))])
    assert learner.totals([[0]], [[1, 5]], action_labels=["a", "b"]).tolist() == [1, 5]
    with pytest.raises(ValueError, match="action_labels"):
        learner.fit([[0]], [[1, 5]])


def test_a_member_that_breaks_the_mask_is_named_with_the_row():
    mask = np.ones((20, 2), bool)
    mask[13, 0] = False
    learner = FiniteLearner([Always(1, (0, 1)), Always(0, (0, 1))])
    with pytest.raises(ValueError, match=r"policy 1 .* row 13: .* mask forbids"):
        learner.fit(np.zeros((20, 1)), np.ones((20, 2)), mask)


@pytest.mark.parametrize(
    ("members", "message"), [([], "at least one"), ([3], "policy 0 .* no `probabilities`")]
)
def test_a_bad_class_is_refused(members, message):
    with pytest.raises(ValueError, match=message):
        FiniteLearner(members)

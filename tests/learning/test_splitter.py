import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.dummy import DummyRegressor
from sklearn.model_selection import cross_val_score

from reweigh import BanditLog
from reweigh.evaluation import ForwardSplit


def test_cuts_plain_rows_evenly():
    splits = [(a.tolist(), b.tolist()) for a, b in ForwardSplit(2).split(np.zeros(6))]
    assert splits == [([0, 1], [2, 3]), ([0, 1, 2, 3], [4, 5])]


@given(sizes=st.lists(st.integers(1, 40), min_size=5, max_size=12), n_splits=st.integers(1, 4))
def test_trains_on_all_earlier_batches_and_no_others(sizes, n_splits):
    batches = np.repeat(np.arange(len(sizes)), sizes)
    zeros = np.zeros(len(batches))
    log = BanditLog(None, zeros, zeros, propensities=zeros + 1, batches=batches)
    splits = list(ForwardSplit(n_splits).split(log))
    assert len(splits) == n_splits
    for train, test in splits:
        assert train.tolist() == list(range(test[0]))
        assert batches[train].max() < batches[test].min()
    assert np.concatenate([splits[0][0], *(t for _, t in splits)]).tolist() == list(range(len(log)))


def test_scikit_learn_passes_it_the_groups():
    errors = cross_val_score(
        DummyRegressor(),
        np.zeros((4, 1)),
        [1, 1, 1, 4],
        groups=[0, 0, 0, 1],
        cv=ForwardSplit(1),
        scoring="neg_mean_absolute_error",
    )
    assert errors.tolist() == [-3]


@pytest.mark.parametrize(
    ("groups", "message"), [([0, 0, 1, 1], "need 3 batches"), ([0, 2, 1, 3], "row 2: .* order")]
)
def test_batches_that_cannot_be_cut_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        list(ForwardSplit(2).split(np.zeros(4), groups=groups))

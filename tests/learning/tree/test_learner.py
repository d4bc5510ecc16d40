import _thread
import math
import threading
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reweigh.evaluation import TreeLearner
from reweigh.learning.tree import search as _tree_search
from reweigh.learning.tree.scan import TRUE, scan
from reweigh.learning.tree.sorted_rows import make_table
from reweigh.learning.tree.sweep import sweep


def total(policy, X, scores, mask=None):
    return (policy.probabilities(X, mask) * scores).sum()


def brute_force(X, scores, depth, min_leaf=1):
    """The best total, and minus the fewest leaves that reach it."""
    best = (scores.sum(axis=0).max(), -1)
    for column in X.T if depth else ():
        if depth == 1:
            order = np.argsort(column)
            below = scores[order].cumsum(axis=0)
            totals = (below.max(axis=1) + (below[-1] - below).max(axis=1))[:-1]
            rows = np.arange(1, len(X))
            legal = (np.diff(column[order]) > 0) & (np.minimum(rows, len(X) - rows) >= min_leaf)
            best = max(best, (max(totals[legal], default=-np.inf), -2))
            continue
        for value in np.unique(column)[:-1]:
            low = column <= value
            if min(low.sum(), (~low).sum()) >= min_leaf:
                a, b = (brute_force(X[s], scores[s], depth - 1, min_leaf) for s in (low, ~low))
                best = max(best, (a[0] + b[0], a[1] + b[1]))
    return best


def policytree_problem(n, p):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    left, right = np.where(X[:, 1] <= 0.5, 0, 1), np.where(X[:, 2] <= -0.5, 2, 3)
    return X, np.eye(5)[np.where(X[:, 0] <= 0, left, right)] + rng.normal(size=(n, 5))


def random_mask(rng, rows, actions):
    mask = rng.random((rows, actions)) < 0.55
    mask[np.arange(rows), rng.integers(actions, size=rows)] = True
    return mask


@pytest.mark.parametrize(
    ("depth", "n", "p", "optimum"),
    [(2, 1000, 10, 1007.7313), (2, 10_000, 10, 10014.3061), (3, 500, 5, 532.7124)],
)
def test_reaches_the_optima_of_policytree(depth, n, p, optimum):
    X, scores = policytree_problem(n, p)
    tree = TreeLearner(depth).fit(X, scores)
    assert total(tree, X, scores) == pytest.approx(optimum, abs=1e-4)
    assert tree.proven_optimal


@settings(max_examples=120)
@given(
    seed=st.integers(0, 10**6),
    depth=st.integers(1, 3),
    rows=st.integers(1, 22),
    actions=st.integers(1, 10),
    levels=st.sampled_from([1, 2, 4, 100]),
    min_leaf=st.sampled_from([1, 1, 2, 3, 5]),
)
def test_is_the_smallest_of_the_best_trees(seed, depth, rows, actions, levels, min_leaf):
    rng = np.random.default_rng(seed)
    X = rng.integers(levels, size=(rows, 2 if depth == 3 else 3))
    scores = rng.integers(-3, 3, size=(rows, actions))
    tree = TreeLearner(depth, min_leaf=min_leaf).fit(X, scores / 10)  # tenths tie only roughly
    assert (total(tree, X, scores), -len(tree.leaves)) == brute_force(X, scores, depth, min_leaf)
    assert min(leaf.rows for leaf in tree.leaves) >= min(min_leaf, rows)


@settings(max_examples=25)
@given(seed=st.integers(0, 10**6), min_leaf=st.integers(1, 25), signal=st.integers(0, 2))
def test_depth_two_is_exact_where_bounds_prune(seed, min_leaf, signal):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(100, 2)).round(2)
    scores = rng.standard_t(2, size=(100, 3)) + signal * np.eye(3)[(X > 0).sum(axis=1)]
    tree = TreeLearner(2, min_leaf=min_leaf).fit(X, scores)
    assert total(tree, X, scores) == pytest.approx(brute_force(X, scores, 2, min_leaf)[0])


@pytest.mark.parametrize("min_leaf", [1, 4, 9])
@pytest.mark.parametrize("seed", range(3))
def test_depth_three_is_exact_where_bounds_prune(seed, min_leaf):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 2)).round(1)
    scores = rng.normal(size=(60, 3)) + seed * np.eye(3)[(X > 0).sum(axis=1)]
    tree = TreeLearner(3, min_leaf=min_leaf).fit(X, scores)
    assert total(tree, X, scores) == pytest.approx(brute_force(X, scores, 3, min_leaf)[0])


@pytest.mark.parametrize("min_leaf", [1, 40])
def test_is_exact_where_bounds_fail_and_it_sweeps(min_leaf, monkeypatch):
    swept = []
    monkeypatch.setattr(_tree_search, "sweep", lambda *args: swept.append(1) or sweep(*args))
    rng = np.random.default_rng(1)
    X, scores = rng.normal(size=(700, 2)), rng.normal(size=(700, 3)) + np.array([1, 0, 0])
    tree = TreeLearner(2, min_leaf=min_leaf).fit(X, scores)
    assert total(tree, X, scores) == pytest.approx(brute_force(X, scores, 2, min_leaf)[0])
    assert swept


@given(
    seed=st.integers(0, 10**6),
    actions=st.integers(2, 6),
    levels=st.sampled_from([2, 3, 9, 1000]),
    min_leaf=st.integers(1, 9),
)
def test_a_sweep_agrees_with_scans_at_every_cut(seed, actions, levels, min_leaf):
    rng = np.random.default_rng(seed)
    table = make_table(rng.integers(levels, size=(50, 3)), rng.random((50, actions)))
    spans = np.array([[0, cut, cut - 1, cut + 1, 0, 0] for cut in range(1, table.distinct[0])])
    stop = np.zeros(1, np.uint8)
    scanned = scan(table, spans, 0, 1, min_leaf, stop)[:, TRUE]
    assert np.array_equal(sweep(table, 0, 0, 1, min_leaf, stop)[1:], scanned)


@given(seed=st.integers(0, 10**6), depth=st.integers(1, 2), actions=st.integers(2, 4))
def test_under_masks_no_tree_of_rankings_serves_better(seed, depth, actions):
    rng = np.random.default_rng(seed)
    X, scores = rng.integers(6, size=(25, 2)), rng.normal(size=(25, actions))
    mask = random_mask(rng, 25, actions)
    earned = [
        [row[next(a for a in ranking if allowed[a])] for ranking in permutations(range(actions))]
        for row, allowed in zip(scores, mask, strict=True)
    ]
    tree = TreeLearner(depth).fit(X, np.where(mask, scores, np.nan), mask)
    assert not tree.probabilities(X, mask)[~mask].any()
    assert total(tree, X, scores, mask) == pytest.approx(brute_force(X, np.array(earned), depth)[0])


def test_with_many_masked_actions_it_is_exact_for_a_shared_fallback_and_says_so():
    rng = np.random.default_rng(0)
    X, scores, mask = rng.normal(size=(80, 2)), rng.normal(size=(80, 8)), random_mask(rng, 80, 8)
    advantage = np.where(mask, scores, np.nan)
    advantage -= np.nanmean(advantage, axis=1, keepdims=True)
    fallback = np.where(mask, np.nanmean(advantage, axis=0), -np.inf).argmax(axis=1)
    earned = np.where(mask, scores, scores[np.arange(80), fallback][:, None])
    tree = TreeLearner(2).fit(X, scores, mask)
    assert total(tree, X, scores, mask) == pytest.approx(brute_force(X, earned, 2)[0])
    assert "share one order of fallbacks after choice 1" in str(tree)


def test_a_mask_first_met_in_service_gets_the_leafs_next_best():
    tree = TreeLearner(1).fit([[0], [1]], [[3, 1, 2], [1, 3, 0]])
    assert tree.predict([[0], [1]], [[0, 1, 1], [1, 0, 1]]).tolist() == [2, 0]


@pytest.mark.parametrize(("depth", "rows"), [(2, 3000), (3, 200)])
def test_any_number_of_threads_breaks_ties_alike(depth, rows):
    rng = np.random.default_rng(0)
    X = np.tile(rng.normal(size=(rows, 2)), 2)
    scores = rng.integers(2, size=(rows, 3)) + (rng.random((rows, 1)) < 0.3) * np.array([1, 0, 0])
    trees = [TreeLearner(depth, threads=threads).fit(X, scores) for threads in (1, 2, 3, 16)]
    assert len({tree.root for tree in trees}) == 1


@pytest.mark.parametrize(("scale", "shift"), [(1e-300, 0), (1e300, 0), (1, 1e6), (3, -7)])
def test_the_units_of_the_scores_do_not_matter(scale, shift):
    X, scores = policytree_problem(300, 3)
    moved = TreeLearner(2).fit(X, scores * scale + shift)
    assert np.array_equal(moved.predict(X), TreeLearner(2).fit(X, scores).predict(X))


@pytest.mark.parametrize("huge", [1e9, 1e18, 1e300])
@pytest.mark.parametrize("depth", [2, 3])
def test_huge_negative_scores_do_not_drown_the_others(huge, depth):
    X, scores = policytree_problem(120, 3)
    ruinous = (X[:, :1] > 0) == (np.arange(5) < 2)  # so that no single action escapes them
    mild, harsh = (np.where(ruinous, -size, scores) for size in (1000, huge))
    trees = [TreeLearner(depth).fit(X, given) for given in (mild, harsh)]
    assert total(trees[1], X, mild) == pytest.approx(total(trees[0], X, mild), abs=1e-9)


@pytest.mark.parametrize(
    "pair", [(1.0, np.nextafter(1, 2)), (-1.7e308, 1.7e308), (0, 5e-324), (1.7e9, 1.7e9 + 1)]
)
def test_any_two_distinct_values_can_be_told_apart(pair):
    X = np.array(pair)[:, None]
    assert TreeLearner(1).fit(X, np.eye(2)).predict(X).tolist() == [0, 1]


def test_without_features_it_plays_the_best_action():
    X = np.empty((3, 0))
    assert TreeLearner(3).fit(X, [[0, 1], [0, 1], [1, 0]]).predict(X).tolist() == [1, 1, 1]


def test_hybrid_search_lies_between_the_exact_depths_and_claims_no_proof():
    X, scores = policytree_problem(200, 3)
    hybrid = TreeLearner(3, search="hybrid").fit(X, scores)
    two, three = (total(TreeLearner(depth).fit(X, scores), X, scores) for depth in (2, 3))
    assert two < total(hybrid, X, scores) <= three
    assert not hybrid.proven_optimal
    assert "hybrid" in str(hybrid)


def test_a_hopeless_search_is_refused_with_the_ways_out():
    X, scores = policytree_problem(30_000, 30)
    with pytest.raises(ValueError, match=r"too long.*time_limit.*hybrid"):
        TreeLearner(3).fit(X, scores)
    assert TreeLearner(3, search="hybrid").estimated_seconds(X, scores) < 3600


def test_a_long_search_warns_before_it_starts():
    X, _ = policytree_problem(3000, 10)
    with pytest.warns(RuntimeWarning, match=r"minutes.*time_limit.*hybrid"):
        assert TreeLearner(3).fit(X, np.zeros((3000, 5))).proven_optimal


@pytest.mark.parametrize("limit", [1e-6, 0.2])
@pytest.mark.parametrize("min_leaf", [1, 50])
def test_a_time_limit_gives_a_sound_tree_without_proof(limit, min_leaf):
    X, scores = policytree_problem(10_000, 10)
    tree = TreeLearner(3, time_limit=limit, min_leaf=min_leaf).fit(X, scores)
    assert not tree.proven_optimal
    assert "stopped" in str(tree)
    assert total(tree, X, scores) > total(TreeLearner(1).fit(X, scores), X, scores)
    assert min(leaf.rows for leaf in tree.leaves) >= min_leaf


@pytest.mark.parametrize("limit", [3600, math.inf])
def test_a_time_limit_that_is_not_reached_changes_nothing(limit):
    X, scores = policytree_problem(150, 3)
    tree = TreeLearner(3, time_limit=limit).fit(X, scores)
    assert tree.proven_optimal
    assert tree.root == TreeLearner(3).fit(X, scores).root


def test_ctrl_c_ends_the_search_and_its_threads():
    X, scores = policytree_problem(20_000, 20)  # hours of work
    TreeLearner(3).fit(X[:50], scores[:50])
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        TreeLearner(3, time_limit=math.inf).fit(X, scores)
    assert not [t for t in threading.enumerate() if t.name.startswith("reweigh-tree")]


@pytest.mark.parametrize(
    "options",
    [
        {"depth": 0},
        {"depth": 4},
        {"depth": 2.0},
        {"min_leaf": 0},
        {"time_limit": 0},
        {"time_limit": math.nan},
        {"search": "greedy"},
        {"threads": 0},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        TreeLearner(**options)

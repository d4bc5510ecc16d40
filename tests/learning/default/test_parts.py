import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reweigh.learning.default.design import Design, LongDesign
from reweigh.learning.default.linear import RidgeFamily, minimise
from reweigh.learning.default.losses import NO_CURVATURE, loss_of, refined_competing_link, to_slopes
from reweigh.learning.default.rounds import pool, standardise
from reweigh.learning.default.search import best_blend
from reweigh.learning.default.sparse import NormalEquations, posterior_means
from reweigh.learning.default.trees import BranchingTreeFamily, LevelTreeFamily
from reweigh.models import basis as bases
from reweigh.models.fitted import BranchingTrees, Link
from reweigh.models.pairs import context_keys

LINKS = [
    Link(),
    Link("bounded", -0.5, 2.5, 0.05),
    Link("competing", -1.0, 2.0, 0.0, [0.0], [-1.0, 2.0]),
]


def test_rounds_are_pooled_in_order_of_first_appearance():
    features = np.array([[5.0], [0.0], [5.0], [-0.0]])
    rewards, propensities = np.array([1.0, 2, 3, 4]), np.array([0.5, 0.1, 0.25, 1])
    pooled = pool(features, np.array([1, 1, 1, 0]), rewards, propensities, 2, None)
    assert pooled.context[pooled.rounds.group].tolist() == [0, 1, 0, 1]
    assert pooled.action.tolist() == [1, 0, 1]
    assert pooled.reward.tolist() == [2, 4, 2]
    assert pooled.importance.tolist() == [3, 1, 10]
    assert pooled.repeat_variance() == 2
    # If half the residual variance is noise, two rounds are worth 1 / (1/2 + 1/4).
    assert pooled.discounting_repeats(4.0).weight == pytest.approx([4 / 3, 1, 1])


def test_context_keys_are_those_that_saved_policies_hold():
    def key(row):
        total = 0
        for position, value in enumerate(row, 1):
            bits = (int(np.float64(value).view(np.uint64)) + position * 0x9E3779B97F4A7C15) % 2**64
            for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
                bits = (bits ^ bits >> 32) * factor % 2**64
            total += bits ^ bits >> 32
        return total % 2**64

    assert context_keys(np.array([[1.5, -2.0]])).tolist() == [key([1.5, -2.0])]
    all_binary_rows = (np.arange(2**14)[:, None] >> np.arange(14)) & 1
    assert len(set(context_keys(all_binary_rows))) == 2**14


@given(st.floats(-1e3, 1e3), st.floats(1e-2, 1e6))
def test_standardised_rewards_are_the_same_to_the_bit(shift, scale):
    rewards = np.random.default_rng(0).normal(size=100)
    assert np.array_equal(standardise(shift + scale * rewards)[0], standardise(rewards)[0])


@pytest.mark.parametrize("link", LINKS)
def test_a_losss_slopes_are_its_differences(link):
    rng = np.random.default_rng(0)
    pooled = pool(
        np.c_[[0.0, 0, 1, 2]], np.array([1, 3, 0, 2]), rng.normal(size=4), np.ones(4), 4, None
    )
    outputs, loss = rng.normal(size=(3, 4)).astype(np.float32), loss_of(pooled, link)[0]

    def value(at):
        return to_slopes(at, np.arange(3), loss, NO_CURVATURE)

    steps = 0.01 * np.eye(12, dtype=np.float32).reshape(12, 3, 4)
    numeric = [(value(outputs + step) - value(outputs - step)) / 0.02 for step in steps]
    value(outputs)
    assert outputs.ravel() == pytest.approx(numeric, abs=1e-3)


def test_the_competing_links_range_is_learned():
    rng, rounds = np.random.default_rng(0), 50_000
    shares, actions = rng.dirichlet([0.3] * 3, rounds), rng.integers(3, size=rounds)
    won = rng.random(rounds) < shares[np.arange(rounds), actions]
    rewards = rng.normal(-0.5 + 3 * won, 0.8)
    pooled = pool(np.c_[1.0 * np.arange(rounds)], actions, rewards, np.ones(rounds), 3, None)
    link = refined_competing_link(LINKS[2], pooled, -1 + 2 * shares)
    assert (link.low, link.span) == pytest.approx((-0.5, 3), abs=0.05)


def test_descent_solves_a_quadratic():
    rng = np.random.default_rng(0)
    root, pull = rng.normal(size=(40, 20)), rng.normal(size=20)
    gram = root.T @ root / 40
    found = minimise(lambda x: (x @ gram @ x / 2 - pull @ x, gram @ x - pull), 0 * pull, 99, 1e-14)
    assert found == pytest.approx(np.linalg.solve(gram, pull), abs=1e-4)


def test_a_sparse_posterior_keeps_what_stands_out_and_shrinks_the_noise():
    rng, truth = np.random.default_rng(0), np.r_[0.2, -0.1, np.zeros(198)]
    measured = rng.normal(truth, 0.01)
    evidence = NormalEquations(1e4 * np.eye(200), 1e4 * measured, np.ones(200))
    found = posterior_means(evidence, 0 * truth, np.zeros(200, int), np.array([200]), 300, rng)
    assert found[:2] == pytest.approx(truth[:2], abs=0.03)
    assert np.linalg.norm(found[2:]) < 0.1 * np.linalg.norm(measured[2:])


@given(st.integers(0, 1000))
def test_no_point_of_a_grid_beats_the_best_blend(seed):
    rng = np.random.default_rng(seed)
    errors, weights = rng.normal(size=(30, 3)), rng.random(30)
    grid = np.array([(a, b, 20 - a - b) for a in range(21) for b in range(21 - a)]) / 20
    blend = best_blend(errors, weights)
    assert blend.sum() == pytest.approx(1)
    assert weights @ (errors @ blend) ** 2 <= 1.01 * (weights @ (errors @ grid.T) ** 2).min()


def curved_rounds(n_actions=2):
    rng = np.random.default_rng(0)
    features, actions = rng.normal(1e6, 1, size=(300, 2)), rng.integers(n_actions, size=300)
    rewards = standardise(
        np.sin(features[:, 0]) * (actions == n_actions - 1) + rng.normal(0, 0.2, 300)
    )[0]
    return pool(features, actions, rewards, np.full(300, 0.5), n_actions, None)


def test_an_unpenalised_linear_model_is_least_squares_for_each_action():
    pooled = curved_rounds()
    family = RidgeFamily(bases.linear_basis(pooled.features, np.arange(2)), pooled)
    found = family.fit(pooled, Link(), 1e-6).model.means(pooled.features)
    design = np.c_[pooled.features - 1e6, np.ones(300)]
    for action in range(2):
        own = pooled.action == action
        expected = design @ np.linalg.lstsq(design[own], pooled.reward[own])[0]
        assert found[:, action] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("link", LINKS[::2])
def test_stored_models_predict_what_was_fitted(link):
    pooled, columns = curved_rounds(), np.arange(2)
    ramps = bases.additive_basis(pooled.features, columns, 100)
    families = [
        RidgeFamily(ramps, pooled),
        RidgeFamily(bases.kernel_basis(ramps, pooled.features[:100]), pooled),
        LevelTreeFamily(columns, np.random.default_rng(0), pooled),
    ]
    for family in families:
        fit = family.fit(pooled, link, 0.05, family.fit(pooled, link, 0.1))
        assert fit.model.means(pooled.features) == pytest.approx(
            family.means(fit, slice(None)), abs=1e-3
        )


@pytest.mark.parametrize(("family", "n_actions"), [(LevelTreeFamily, 2), (BranchingTreeFamily, 1)])
def test_contexts_without_weight_do_not_reach_a_fit(family, n_actions):
    pooled, other = curved_rounds(n_actions), curved_rounds(n_actions)
    other.reward[other.later :] += 5
    found = [
        family(np.arange(2), np.random.default_rng(0), each)
        .fit(each.earlier(), Link(), 0.1)
        .model.means(pooled.features)
        for each in (pooled, other)
    ]
    assert np.array_equal(*found)


@given(st.integers(0, 10**6), st.integers(1, 600))
def test_branching_trees_give_what_a_walk_from_each_root_gives(seed, count):
    rng, child = np.random.default_rng(seed), np.tile([1, 0, 3, 5, 0, 0, 0], (3, 1))
    column, (threshold, value) = rng.integers(4, size=(3, 7)), rng.normal(size=(2, 3, 7)).round(1)
    rows, expected = rng.normal(size=(count, 4)).round(1), np.zeros(count)
    for tree in range(3):
        node = np.zeros(count, dtype=int)
        for _ in range(3):
            above = rows[np.arange(count), column[tree, node]] > threshold[tree, node]
            node = np.where(child[tree, node], child[tree, node] + above, node)
        expected += value[tree, node]
    assert np.array_equal(
        BranchingTrees(column, threshold, child, value).means(rows)[:, 0], expected
    )


def test_a_long_log_is_refitted_from_its_sample_to_least_squares():
    rng, count = np.random.default_rng(0), 33_000
    features, actions = rng.normal(5, 1, size=(count, 3)), rng.integers(2, size=count)
    rewards = standardise(features[np.arange(count), actions] + rng.normal(size=count))[0]
    pooled = pool(features, actions, rewards, np.full(count, 0.5), 2, None)
    basis, sample = bases.linear_basis(features, np.arange(3)), pooled.sample(300, 100)
    first, family = RidgeFamily(basis, sample), RidgeFamily(basis, pooled)
    start = family.take_over(first, fit := first.fit(sample, Link(), 1e-6))
    assert family.means(start, slice(None)) == pytest.approx(fit.model.means(features), abs=1e-4)
    found = family.fit(pooled, Link(), 1e-6, start).model.means(features)
    design = np.c_[features, np.ones(count)]
    for action in range(2):
        own = actions == action
        expected = design @ np.linalg.lstsq(design[own], rewards[own])[0]
        assert np.abs(found[:, action] - expected).max() < 0.01


@pytest.mark.parametrize("link", LINKS)
def test_a_long_design_has_the_loss_and_the_slopes_of_a_rotated_one(link):
    rng, count = np.random.default_rng(0), 12_000
    features = rng.normal(size=(5003, 3))[rng.integers(5003, size=count)]
    pooled = pool(features, rng.integers(5, size=count), rng.normal(size=count), np.ones(count), 5)
    basis = bases.additive_basis(pooled.features, np.arange(3), 100)
    coefficients, loss = rng.normal(size=(basis.width + 1, 5)) / 3, loss_of(pooled, link)[0]
    short, long = Design(basis, pooled.features), LongDesign(basis, pooled.features)

    def answers(design):
        fit = design.loss(loss, pooled.n_contexts, coefficients)
        return *fit, design.times(coefficients, slice(7, None)), design.sums(pooled.reward[:99])

    for ours, theirs in zip(answers(long), answers(short), strict=True):
        assert np.allclose(ours, theirs, rtol=1e-3, atol=0.01)
    assert long.variances() == pytest.approx(short.variances(), rel=0.2)


@given(st.lists(st.floats(-1e9, 1e9), min_size=1))
def test_the_median_is_numpys(values):
    assert bases.median(np.array(values)) == np.median(values)

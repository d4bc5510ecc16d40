"""False alarms and power of check's three tests, on a logger that learns from its rewards."""

import numpy as np
import pytest

from reweigh import BanditLog
from reweigh.evaluation import check

K, ROUNDS, BATCH = 4, 4_000, 100
PROBABILITIES = {"probability_mismatch", "weight_shortfall", "unlisted_actions"}
ALARMS = PROBABILITIES | {"context_drift", "reward_drift"}


def simulate(
    seed, *, plays=None, contexts=None, means=None, clicks=False, masked=False, beta=1 / 3
):
    """ε-greedy on ridge. `plays`, `contexts` and `means` each plant a fault."""
    rng = np.random.default_rng(seed)
    late = np.arange(ROUNDS)[:, None] >= ROUNDS // 2
    x = rng.normal(size=(ROUNDS, 3))
    x = contexts(x, late) if contexts else x
    mu = x @ rng.normal(size=(3, K)) / 2
    mu = means(mu, late) if means else mu
    noise = rng.normal(size=mu.shape)
    y = (mu + noise > 2.7).astype(float) if clicks else mu + noise
    masks = (rng.random(mu.shape) < (0.7 if masked else 1)) | (np.arange(K) < 2)
    g, actions = np.zeros(mu.shape), np.zeros(ROUNDS, dtype=int)
    gram, moment = np.tile(np.eye(3), (K, 1, 1)), np.zeros((K, 3, 1))
    for start in range(0, ROUNDS, BATCH):
        rows = np.arange(start, start + BATCH)
        scores = np.where(masks[rows], x[rows] @ np.linalg.solve(gram, moment)[..., 0].T, -np.inf)
        epsilon = min((1 + start) ** -beta, 0.5)
        g[rows] = masks[rows] * epsilon / (masks[rows].sum(axis=1, keepdims=True) - 1)
        g[rows, scores.argmax(axis=1)] = 1 - epsilon
        true = plays(g[rows], start) if plays else g[rows]
        actions[rows] = (rng.random((BATCH, 1)) > true.cumsum(axis=1)).sum(axis=1)
        for row_x, action in ((x[rows][actions[rows] == a], a) for a in range(K)):
            gram[action] += row_x.T @ row_x
            moment[action, :, 0] += row_x.T @ y[rows, action][actions[rows] == action]
    return x, actions, y[np.arange(ROUNDS), actions], g, masks if masked else None


def as_log(arrays, full):
    x, actions, rewards, g, masks = arrays
    known = {"probabilities": g} if full else {"propensities": g[np.arange(len(g)), actions]}
    return BanditLog(x, actions, rewards, n_actions=K, masks=masks, **known)


def codes(log, **options):
    return {finding.code for finding in check(log, **options).findings}


@pytest.mark.parametrize("setting", [{}, {"clicks": True}, {"masked": True}, {"beta": 0.6}])
def test_a_logger_that_merely_improves_raises_no_alarm(setting):
    # Three tests at 2% each allow 1.2 alarms in 20 logs, and 4 are three standard errors more.
    # Each pays for many looks, so far fewer are seen, and the test asks for that.
    alarms = np.zeros(2)
    for seed in range(20):
        arrays = simulate(seed, **setting)
        alarms += [bool(codes(as_log(arrays, full), alpha=0.02) & ALARMS) for full in (True, False)]
    assert alarms.max() <= 1


@pytest.mark.parametrize("full", [True, False])
def test_the_e_value_is_rarely_large_when_the_probabilities_are_true(full):
    rng = np.random.default_rng(0)
    passed = 0
    for _ in range(100):
        g = rng.dirichlet(np.full(K, 0.5), 300)
        actions = (rng.random((300, 1)) > g.cumsum(axis=1)).sum(axis=1)
        log = as_log((rng.random((300, 1)), actions, rng.random(300), g, None), full)
        passed += check(log).log_e_value > np.log(5)
    assert passed <= 20  # Markov's inequality


def greedier(g, start):
    return 0.3 * g + 0.7 * (g == g.max(axis=1, keepdims=True))


def late_override(g, start):
    return g if start < 0.85 * ROUNDS else np.eye(K)[[0] * len(g)]


@pytest.mark.parametrize("full", [True, False])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({"plays": greedier}, PROBABILITIES),
        ({"plays": lambda g, _: 0.8 * g + 0.2 / K}, PROBABILITIES),
        ({"plays": late_override}, PROBABILITIES),
        ({"contexts": lambda x, late: x + 0.4 * late * [0, 1, 0]}, {"context_drift"}),
        ({"contexts": lambda x, late: x * (1 + late * [0, 1, 0])}, {"context_drift"}),
        ({"means": lambda mu, late: mu + late}, {"reward_drift"}),
        ({"means": lambda mu, late: mu + 2 * late * (np.arange(K) == 2)}, {"reward_drift"}),
        ({"means": lambda mu, late: np.where(late, -mu, mu)}, {"reward_drift"}),
    ],
)
def test_a_planted_fault_is_found(fault, expected, full):
    found = [bool(codes(as_log(simulate(seed, **fault), full)) & expected) for seed in range(10)]
    assert sum(found) >= 9


@pytest.mark.parametrize("full", [True, False])
def test_uniform_probabilities_are_caught_when_play_is_even_but_follows_a_feature(full):
    rng = np.random.default_rng(0)
    x = rng.random((2_000, 2))
    arrays = x, (x[:, 1] * K).astype(int), rng.random(2_000), np.full((2_000, K), 1 / K), None
    found = check(as_log(arrays, full))
    assert found.verdict == "unsound"
    assert "follows 'x1'" in found.warnings[0]


@pytest.mark.parametrize(
    ("factor", "code"), [(0.7, "probability_mismatch"), (1.4, "weight_shortfall")]
)
def test_lone_propensities_that_are_off_by_a_factor(factor, code):
    rng = np.random.default_rng(0)
    actions, chances = rng.integers(K, size=3_000), np.full(3_000, factor / K)
    assert codes(BanditLog(None, actions, rng.random(3_000), propensities=chances)) == {code}


def test_rounded_probabilities_pass_however_long_the_log():
    rng = np.random.default_rng(0)
    arrays = None, rng.integers(3, size=500_000), rng.random(500_000)
    assert not codes(BanditLog(*arrays, np.tile([0.33, 0.33, 0.34], (500_000, 1))))
    assert not codes(BanditLog(*arrays, propensities=np.full(500_000, 0.33)))


def test_a_shared_coin_is_not_taken_for_false_probabilities():
    alarms = {True: 0, False: 0}
    for seed in range(20):
        rng = np.random.default_rng(seed)
        batches = np.arange(12_800) // 128
        explores = (rng.random(100) < 0.3)[batches]
        actions = np.where(explores, rng.integers(3, size=12_800), 0)
        arrays = None, actions, rng.random(12_800), np.tile([0.8, 0.1, 0.1], (12_800, 1))
        for shared in alarms:
            alarms[shared] += bool(
                codes(BanditLog(*arrays, batches=batches, shared_draws=shared)) & ALARMS
            )
    assert alarms[True] == 0
    assert alarms[False] >= 5


def test_drift_names_the_feature_and_the_rounds():
    rng = np.random.default_rng(0)
    country = np.where(np.arange(1_600) < 1_200, rng.choice(["de", "fr"], 1_600), "us")
    age = np.where(np.arange(1_600) < 800, rng.random(1_600), np.nan)
    contexts = {"steady": rng.random(1_600), "country": country, "age": age}
    log = BanditLog(contexts, rng.integers(2, size=1_600), rng.random(1_600), [[0.5] * 2] * 1_600)
    (warning,) = check(log).warnings
    assert "'age' is missing in 100% of rounds 800 to 1,599, and in 0%" in warning
    assert "'country'" in warning
    assert "steady" not in warning


@pytest.mark.parametrize("true", [[0.55, 0.3, 0.15, 0], [0.3, 0.3, 0.2, 0.2]])
def test_a_fixed_design_gives_the_evidence_of_one_that_barely_moves(true):
    rng = np.random.default_rng(0)
    actions, rewards = rng.choice(K, ROUNDS, p=true), rng.random(ROUNDS)
    fixed = np.tile([0.4, 0.3, 0.2, 0.1], (ROUNDS, 1))
    moving = fixed + 1e-9 * rng.random((ROUNDS, 1)) * [1, -1, 0, 0]
    one, other = (check(BanditLog(None, actions, rewards, g)).log_e_value for g in (fixed, moving))
    assert one == pytest.approx(other, rel=1e-4)
    assert one > 20

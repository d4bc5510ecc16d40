import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

import reweigh
from reweigh import BanditLog
from reweigh.evaluation import learn

FRESH = np.random.default_rng(99).normal(size=(2000, 3))


def simulate(means, rounds, noise=0.5):
    """A uniform logger's log; with no `noise`, rewards are clicks."""
    rng = np.random.default_rng(0)
    contexts = rng.normal(size=(rounds, 3))
    table = means(contexts)
    actions = rng.integers(table.shape[1], size=rounds)
    mean = table[np.arange(rounds), actions]
    rewards = rng.random(rounds) < mean if noise is None else rng.normal(mean, noise)
    return BanditLog(contexts, actions, rewards, None, np.full(rounds, 1 / table.shape[1]))


def regret(policy, means):
    """As a share of the uniform policy's."""
    gaps = means(FRESH).max(axis=1, keepdims=True) - means(FRESH)
    return (gaps * policy.probabilities(FRESH)).sum(axis=1).mean() / gaps.mean()


def linear(x):
    return x


def crossed(x):
    return np.c_[np.sign(x[:, 0] * x[:, 1]), np.zeros(len(x))]


def curved_level(x):
    return 3 * np.sin(2 * x[:, :1]) + 0.2 * x[:, 1:]


@pytest.fixture(scope="module")
def crossed_policy():
    return learn(simulate(crossed, 800))


def test_a_linear_truth_gets_a_linear_model():
    policy = learn(simulate(linear, 800))
    assert all(
        name.startswith(("constant", "linear", "sparse"))
        for name in policy.selection["chosen"].split(" + ")
    )
    assert regret(policy, linear) < 0.01
    found = {each["name"]: each for each in policy.selection["candidates"]}
    assert found["linear"]["error"] == pytest.approx(0.5, abs=0.08)
    assert found["linear"]["value"] == pytest.approx(FRESH.max(axis=1).mean(), abs=0.25)


def test_it_finds_what_no_linear_model_can(crossed_policy):
    assert regret(crossed_policy, crossed) < 0.15
    weights = [each["weight"] for each in crossed_policy.selection["candidates"]]
    assert sum(weights) == pytest.approx(1)


def test_choices_ignore_a_shift_and_a_rescaling(crossed_policy):
    log = simulate(crossed, 800)
    moved = BanditLog(log.contexts, log.actions, 1e-3 * log.rewards - 7, None, log.propensities)
    assert np.array_equal(learn(moved).predict(FRESH), crossed_policy.predict(FRESH))


def test_a_row_gets_the_same_action_alone_and_from_a_file(crossed_policy, tmp_path):
    crossed_policy.save(tmp_path / "policy.rwp")
    loaded, expected = reweigh.load_policy(tmp_path / "policy.rwp"), crossed_policy.predict(FRESH)
    assert np.array_equal(loaded.predict(FRESH), expected)
    assert [loaded.predict(row[None])[0] for row in FRESH[:50]] == expected[:50].tolist()
    assert str(loaded) == str(crossed_policy)


def test_its_rule_can_be_saved_alone(crossed_policy, tmp_path):
    crossed_policy.rule.save(tmp_path / "rule.rwp")
    chosen = reweigh.load_policy(tmp_path / "rule.rwp").predict(FRESH)
    assert np.array_equal(chosen, crossed_policy.predict(FRESH))


def test_serving_needs_no_numba(crossed_policy, tmp_path):
    crossed_policy.save(path := tmp_path / "policy.rwp")
    program = (
        "import sys, reweigh; reweigh.load_policy(sys.argv[1]).predict([[0, 1, 2]]); "
        "sys.exit('numba' in sys.modules)"
    )
    assert "trees" in crossed_policy.selection["chosen"]
    subprocess.run([sys.executable, "-c", program, path], check=True)


def test_small_effects_under_a_curved_level_on_a_log_too_long_to_search(monkeypatch, tmp_path):
    monkeypatch.setattr("reweigh.learning.default.layouts._MAX_SEARCHED", 1200)
    policy = learn(simulate(curved_level, 4000, noise=0.3))
    assert "compared on 300 later" in policy.selection["reason"]
    assert "sparse" in policy.selection["chosen"]
    policy.save(tmp_path / "policy.rwp")
    assert regret(reweigh.load_policy(tmp_path / "policy.rwp"), curved_level) < 0.05


def test_clicks_at_one_percent():
    def rates(x):
        return 0.008 * np.exp(0.7 * x[:, :2])

    log = simulate(rates, 12_000, noise=None)
    assert log.rewards.mean() == pytest.approx(0.01, abs=0.002)
    assert regret(learn(log), rates) < 0.15


def test_without_contexts_a_lucky_rare_action_does_not_win():
    counts, clicks = [2000] * 9 + [5], [20] * 8 + [50, 1]
    actions = np.repeat(np.arange(10), counts)
    rewards = np.concatenate([np.arange(n) < k for n, k in zip(counts, clicks, strict=True)])
    log = BanditLog(None, actions, rewards, propensities=np.repeat(counts, counts) / sum(counts))
    assert learn(log).predict(log.contexts[:1]).tolist() == [8]


@pytest.mark.parametrize("distinct", [5, 60])
def test_repeated_contexts_are_learned_even_if_they_say_nothing_of_each_other(distinct):
    rng = np.random.default_rng(0)
    pool, best = rng.normal(size=(distinct, 2)), rng.integers(3, size=distinct)
    drawn, actions = rng.integers(distinct, size=6000), rng.integers(3, size=6000)
    rewards = rng.normal(actions == best[drawn], 0.5)
    policy = learn(BanditLog(pool[drawn], actions, rewards, None, np.full(6000, 1 / 3)))
    assert np.array_equal(policy.predict(pool), best)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=40)
@given(
    rounds=st.sampled_from([1, 2, 5, 12, 13, 30]),
    n_actions=st.sampled_from([1, 2, 46]),
    width=st.sampled_from([0, 1, 20]),
    feature_unit=st.sampled_from([1e-200, 1, 1e200]),
    reward_unit=st.sampled_from([0, 1e-200, 1, 1e200]),
    rare=st.booleans(),
)
def test_any_small_log_gives_a_policy_that_plays_what_was_played(
    rounds, n_actions, width, feature_unit, reward_unit, rare
):
    rng = np.random.default_rng(rounds)
    contexts = feature_unit * rng.normal(size=(rounds, width))
    rewards = reward_unit * (np.arange(rounds) == 0 if rare else rng.normal(size=rounds))
    actions = rng.integers(n_actions, size=rounds)
    policy = learn(BanditLog(contexts, actions, rewards, None, [1 / n_actions] * rounds, n_actions))
    assert set(policy.predict(3 * contexts)) <= set(actions)
    json.dumps(policy.selection, allow_nan=False)


def test_what_is_left_out_is_said(monkeypatch):
    log = simulate(linear, 50)
    monkeypatch.setattr("reweigh.learning.default.layouts._MAX_COLUMNS", 2)
    assert "only the 2" in learn(log).selection["warnings"][0]
    monkeypatch.setattr("reweigh.learning.default.layouts._MAX_ACTIONS", 2)
    assert "no model of the features" in learn(log).selection["warnings"][0]


def test_noise_in_revenue_is_not_taken_for_personal_effects():
    rng, rounds = np.random.default_rng(0), 8000
    contexts, actions = rng.normal(size=(rounds, 3)), rng.integers(3, size=rounds)
    chance = np.array([0.08, 0.08, 0.13])[actions] * (1 + np.tanh(contexts[:, 0]))
    revenue = (rng.random(rounds) < chance) * rng.lognormal(3 + 0.3 * contexts[:, 1], 0.9)
    policy = learn(BanditLog(contexts, actions, revenue, np.full((rounds, 3), 1 / 3)))
    assert (policy.predict(FRESH) == 2).mean() > 0.95


def test_the_number_of_threads_changes_no_choice():
    policies = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            policies.append(learn(simulate(crossed, 800)))
    assert policies[0].selection == policies[1].selection
    assert np.array_equal(policies[0].predict(FRESH), policies[1].predict(FRESH))


def test_a_time_limit_gives_the_best_found_by_then(monkeypatch):
    class Clock(reweigh.Callback):
        now = 0.0

        def monotonic(self):
            return self.now

        def on_step(self, task, record):
            self.now += 1e6 * (record["name"] == "linear")

    monkeypatch.setattr("reweigh.learning.default.workers.time", clock := Clock())
    policy = learn(simulate(linear, 800), time_limit=1000, callbacks=[clock])
    assert [each["name"] for each in policy.selection["candidates"]] == ["constant", "linear"]
    assert "time limit cut the search short" in policy.selection["warnings"][0]
    assert regret(policy, linear) < 0.02


def test_with_no_time_the_best_single_action_is_played():
    log = simulate(lambda x: x + np.array([0, 1, 0]), 800)
    assert set(learn(log, time_limit=1e-9).predict(FRESH)) == {1}
    assert "past the time limit" in learn(log, "tree", time_limit=1e-9).selection["warnings"][0]
    with pytest.raises(ValueError, match="time_limit must be"):
        learn(log, time_limit=0)


@pytest.mark.parametrize(
    "effect", [lambda x: np.sin(2 * x.sum(axis=1)), lambda x: np.sign(x.prod(axis=1))]
)
def test_a_very_long_log_finds_what_no_line_or_pair_of_features_shows(effect):
    rng, count = np.random.default_rng(0), 140_000
    contexts, actions = rng.normal(size=(count, 3)), rng.integers(2, size=count)
    rewards = rng.normal(actions * effect(contexts), 0.5)
    policy = learn(BanditLog(contexts, actions, rewards, np.full((count, 2), 0.5)))
    gains = effect(fresh := rng.normal(size=(20_000, 3)))
    assert gains @ policy.predict(fresh) > 0.9 * gains.clip(0).sum()

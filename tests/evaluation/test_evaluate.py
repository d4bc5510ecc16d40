import json
import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reweigh import BanditLog
from reweigh.evaluation import compare, compare_many, evaluate, learn

METHODS = ["stabilized", "anytime", "dr", "dm", "ips", "snips"]  # "offcem" needs candidates


def clicks(seed=0, n=2000, chosen_only=False, **options):
    """A log, the best policy, and its value: E max of three uniforms is 3/4."""
    rng = np.random.default_rng(seed)
    contexts = rng.random((n, 3))
    logged = np.tile([0.6, 0.3, 0.1], (n, 1))
    actions = rng.choice(3, n, p=logged[0])
    rewards = rng.random(n) < contexts[np.arange(n), actions]
    known = {"propensities": logged[0, actions]} if chosen_only else {"probabilities": logged}
    log = BanditLog(contexts, actions, rewards, n_actions=3, **known, **options)
    return log, np.eye(3)[contexts.argmax(axis=1)], 0.75


def always(arm, log):
    return np.tile(np.eye(log.n_actions)[arm], (len(log), 1))


def test_textbook_estimates_equal_hand_worked_values():
    log = BanditLog(None, [0, 1, 0, 0], [1, 5, 2, 4], propensities=[0.5, 0.5, 0.25, 1])
    ips, snips = (evaluate(always(0, log), log, method=method) for method in ("ips", "snips"))
    assert (ips.value, snips.value, ips.ess) == pytest.approx((14 / 4, 14 / 7, 49 / 21))
    assert ips.upper - ips.value == pytest.approx(3.182446 * np.std([2, 0, 8, 4], ddof=1) / 2)
    assert ips.logged_value == 3


@pytest.mark.parametrize("method", METHODS)
def test_each_method_finds_the_value_and_the_lead(method):
    log, policy, truth = clicks(n=20_000)
    options = {"method": method, "reward_range": (0, 1), "alpha": 0.001}
    found = evaluate(policy, log, **options)
    assert found.lower < truth < found.upper < found.lower + 0.15
    assert any("trusts" in warning for warning in found.warnings) == (method == "dm")
    for baseline in ("logger", "greedy", "uniform", always(1, log)):
        lead = compare(policy, log, baseline, **options)
        assert lead.lower < 0.25 < lead.upper
        assert lead.verdict == "better"
    assert compare("uniform", log, policy, **options).verdict == "worse"
    assert compare(policy, log, policy, **options).verdict == "undecided"


@pytest.mark.parametrize("method", ["stabilized", "dr", "dm", "snips"])
def test_shifting_and_scaling_rewards_moves_the_interval_along(method):
    log, policy, _ = clicks()
    rewards = log.rewards + np.random.default_rng(1).normal(size=len(log))
    plain, moved = (
        evaluate(
            policy, BanditLog(log.contexts, log.actions, each, log.probabilities), method=method
        )
        for each in (rewards, 1e8 + 10 * rewards)
    )
    assert (moved.lower - 1e8, moved.upper - 1e8) == pytest.approx(
        (10 * plain.lower, 10 * plain.upper), abs=1e-5
    )


def test_the_model_narrows_the_interval_where_contexts_predict_rewards():
    log, policy, truth = clicks()
    exact = log.contexts[np.arange(len(log)), log.actions]
    log = BanditLog(log.contexts, log.actions, exact, log.probabilities)
    ours, plain = evaluate(policy, log), evaluate(policy, log, method="ips")
    assert ours.upper - ours.lower < 0.3 * (plain.upper - plain.lower)
    assert ours.value == pytest.approx(truth, abs=0.015)


@given(st.integers(0, 10**6), st.integers(1, 40), st.sampled_from(METHODS), st.integers(0, 47))
def test_any_small_log_gives_ordered_bounds_and_no_nan(seed, n, method, kind):
    rng = np.random.default_rng(seed)
    logged = rng.dirichlet([0.3] * 3, n)
    actions = (rng.random((n, 1)) > logged.cumsum(axis=1)).sum(axis=1).clip(max=2)
    rewards = [np.zeros(n), np.full(n, 0.3), rng.random(n), rng.random(n) < 0.2][kind % 4]
    known = {"probabilities": logged} if kind & 4 else {"propensities": logged[range(n), actions]}
    log = BanditLog(
        rng.normal(size=(n, 2)),
        actions,
        rewards,
        n_actions=3,
        batches=np.arange(n) // 4,
        shared_draws=kind > 31,
        **known,
    )
    options = {
        "method": method,
        "reward_range": (0, 1) if kind & 8 or method == "anytime" else None,
    }
    policy = always(0, log)
    for found in (
        evaluate(policy, log, **options),
        compare(policy, log, **options),
        compare(policy, log, "uniform", **options),
    ):
        assert found.lower < found.upper
        json.dumps(found.to_dict(), allow_nan=False)
        assert "nan" not in str(found)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("rewards", [[0.4], [0.4, 0.4], [0.4, 0.41], [1, 1], [0, 0]])
def test_a_tiny_log_gives_a_wide_interval(method, rewards):
    log = BanditLog(None, [0] * len(rewards), rewards, np.full((len(rewards), 2), 0.5))
    found = evaluate("uniform", log, method=method, reward_range=(0, 1))
    assert found.upper - found.lower > 0.5


def test_no_clicks_give_the_exact_binomial_bound():
    log = BanditLog(None, np.arange(1000) % 2, np.zeros(1000), np.full((1000, 2), 0.5))
    found = evaluate("uniform", log)
    assert (found.lower, found.upper) == pytest.approx((0, 1 - 0.025 ** (1 / 1000)), rel=0.01)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("chosen_only", [False, True])
def test_an_action_without_support_gives_the_whole_range(method, chosen_only):
    rewards = np.random.default_rng(0).random(400)
    known = (
        {"propensities": np.full(400, 0.5)}
        if chosen_only
        else {"probabilities": np.tile([0.5, 0.5, 0], (400, 1))}
    )
    log = BanditLog(None, np.arange(400) % 2, rewards, n_actions=3, **known)
    found = evaluate(always(2, log), log, method=method, reward_range=(0, 1))
    assert (found.lower, found.upper) == (0, 1)
    assert "No support" in found.warnings[0]
    partly = evaluate("uniform", log, method=method, reward_range=(0, 1))
    assert partly.lower < 1 / 3 and partly.upper > 2 / 3
    if method != "anytime":
        assert evaluate("uniform", log, method=method).to_dict()["upper"] is None
        assert compare(always(2, log), log, method=method).verdict == "undecided"


@pytest.mark.parametrize(("propensity", "cause"), [(1, "could not play"), (0.9, "mean weight")])
def test_a_mean_weight_far_below_one_is_no_support(propensity, cause):
    rng = np.random.default_rng(0)
    actions, rewards = rng.integers(2, size=3000), rng.normal(size=3000)
    log = BanditLog(None, actions, rewards, propensities=np.full(3000, propensity))
    found = evaluate(always(0, log), log)
    assert found.lower == -math.inf
    assert cause in found.warnings[0]


def test_actions_unplayed_by_chance_keep_their_support():
    rng = np.random.default_rng(0)
    log = BanditLog(
        rng.normal(size=(2000, 2)),
        rng.integers(10_000, size=2000),
        rng.normal(size=2000),
        propensities=np.full(2000, 1e-4),
        n_actions=10_000,
    )
    found = evaluate("uniform", log)
    assert -0.15 < found.lower < 0 < found.upper < 0.15


def test_wide_features_and_many_actions():
    rng = np.random.default_rng(0)
    log = BanditLog(
        rng.random((600, 1200)) < 0.02,
        rng.integers(46, size=600),
        rng.normal(size=600),
        np.full((600, 46), 1 / 46),
    )
    found = evaluate("uniform", log)
    assert -0.2 < found.lower < 0 < found.upper < 0.2


@pytest.mark.parametrize("chosen_only", [False, True])
def test_mistakes_that_the_logger_seldom_plays_are_priced(chosen_only):
    """The policy leaves the logger's choice in 4% of contexts, and is wrong in half of those."""
    covered = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        place, logged = rng.random(4000), np.tile([0.995, 0.005], (4000, 1))
        actions = (rng.random(4000) < 0.005) * 1
        known = {"propensities": logged[0, actions]} if chosen_only else {"probabilities": logged}
        log = BanditLog(None, actions, actions == (place < 0.02), n_actions=2, **known)
        policy = np.eye(2)[(place < 0.04) * 1]
        found = evaluate(policy, log)
        covered += (
            found.lower <= 0.98 <= found.upper and compare(policy, log).verdict == "undecided"
        )
    assert covered >= 36


def test_rounds_that_share_a_coin_count_as_dependent():
    log, policy, _ = clicks(batches=np.zeros(2000), shared_draws=True)
    assert evaluate(policy, log).upper - evaluate(policy, log).lower > 0.9


def test_false_wins_are_rare_against_an_improving_logger():
    """Both baselines earn the policy's 0 on average: less in the first half, more in the second."""
    logged = np.repeat([[0.5, 0.25, 0.25], [0.365, 0.02, 0.615]], 500, axis=0)
    means, wins = np.array([-1.0, 0, 1]), np.zeros(2)
    for seed in range(200):
        rng = np.random.default_rng(seed)
        actions = (rng.random((1000, 1)) > logged.cumsum(axis=1)).sum(axis=1)
        log = BanditLog(None, actions, means[actions] + rng.normal(size=1000), logged)
        lead = compare(always(1, log), log)
        wins += [each.verdict == "better" for each in (lead, lead.against_greedy)]
    assert wins.max() <= 11  # at most 5 are expected, with a standard error of 2.2


def test_several_candidates_share_the_error_rate():
    log, policy, _ = clicks()
    found = compare_many({"a": policy, "b": "uniform"}, log)
    assert found["a"].lower == pytest.approx(compare(policy, log, alpha=0.025).lower)
    assert found["a"].sentence().startswith("The policy is better than the logger:")
    assert found["b"].against_greedy.baseline == "greedy"


def test_each_candidate_gets_its_lift_over_the_greedy_rule():
    log, policy, _ = clicks()
    found = compare_many({"a": "uniform", "b": policy}, log, "greedy")
    alone = compare(policy, log, "greedy", alpha=0.025)
    assert found["b"].lift == pytest.approx(alone.lift)
    assert found["b"].lift.lower < 50 < found["b"].lift.upper
    beside = compare(policy, log, alpha=0.025).against_greedy
    assert (beside.lower, beside.upper) == pytest.approx((alone.lower, alone.upper))


def test_training_rounds_are_refused_for_policy_and_baseline():
    log, *_ = clicks()

    class Learned:
        learned_from = learn(log[:1000], "softmax", scores="is").learned_from

        def probabilities(self, contexts):
            return np.full((len(contexts), 3), 1 / 3)

    with pytest.raises(ValueError, match=r"log\[1000:\]"):
        evaluate(Learned(), log)
    with pytest.raises(ValueError, match="The baseline learned"):
        compare("uniform", log, Learned())
    assert "does not hold" in evaluate(Learned(), log, allow_overlap=True).warnings[0]
    assert evaluate(Learned(), log[1000:]).warnings == ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "method must be"),
        ({"alpha": 1}, "alpha"),
        ({"reward_range": (0, 0.5)}, r"row \d+: the reward 1 is outside"),
        ({"reward_range": 1}, "a pair"),
        ({"baseline": "greedy"}, "only the chosen"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        compare("uniform", clicks(chosen_only=True)[0], **options)


def test_evaluate_and_check_load_no_heavy_library():
    code = (
        "import sys, reweigh; from reweigh.evaluation import check, evaluate\n"
        "log = reweigh.BanditLog(None, [0, 1], [1, 2], propensities=[0.5, 0.5])\n"
        "check(log); evaluate('uniform', log, method='ips')\n"
        "evaluate('uniform', reweigh.BanditLog([1, 2], [0, 1], [1, 2], propensities=[0.5, 0.5]))\n"
        "print({'sklearn', 'scipy.stats'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["set()"]


def test_open_bandit_logs(shared_data):
    from reweigh import read_log

    names = {"action": "item_id", "reward": "click", "propensity": "propensity_score"}
    men, women = (
        read_log(shared_data / "logs" / "obd" / f"bts_{name}.csv.gz", **names)
        for name in ("men", "women")
    )
    found, plain = evaluate("uniform", men), evaluate("uniform", men, method="ips")
    # The upper end allows for clicks on the heaviest plays, of which three weigh 3.6% in all.
    assert 0.001 < found.lower < 0.0046 < found.upper < 0.05
    assert compare("uniform", men).lower >= -men.rewards.mean()
    assert (plain.value, plain.ess) == pytest.approx((0.00300863, 655.71), rel=1e-5)
    assert any("weight 21,739" in warning for warning in evaluate("uniform", women).warnings)

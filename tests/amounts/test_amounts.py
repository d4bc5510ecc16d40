"""Actions that are numbers, from the log to the policy that is played."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import call
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.linear_model import LinearRegression

from reweigh import BanditLog, load_policy, read_log
from reweigh.evaluation import best_arm, check, compare, evaluate, learn
from reweigh.policy.overlap import OverlapError

RANGE = 5, 50
FIXTURES = Path(__file__).parents[1] / "formats" / "fixtures" / "v4"


def mean_reward(x, amounts):
    return -(((amounts - 27 - 8 * np.tanh(x)) / 15) ** 2)


def table(rounds=2000, width=45.0, floor=0.0, seed=0):
    """The logger draws from a band that follows `z`, or with the chance `floor` from anywhere."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, rounds))
    low = band_start(z, width)
    anywhere = rng.random(rounds) < floor
    amounts = np.where(anywhere, rng.uniform(*RANGE, rounds), low + width * rng.random(rounds))
    densities = floor / 45 + (1 - floor) / width * ((amounts >= low) & (amounts <= low + width))
    rewards = mean_reward(x, amounts) + 0.1 * rng.normal(size=rounds)
    return {"x": x, "z": z, "action": amounts, "reward": rewards, "propensity": densities}


def band_start(z, width):
    return 5 + (45 - width) * (0.5 + 0.4 * np.tanh(z))


def ranged(columns, **options):
    return read_log(columns, action_range=RANGE, **options)


@pytest.fixture(scope="module")
def log():
    return ranged(table(), features="x,z")


@pytest.fixture(scope="module")
def policy(log):
    return learn(log[:1200])


def test_a_log_keeps_the_users_numbers_through_files_slices_and_joins(tmp_path):
    columns = table(300, 10, 0.3)
    log = ranged(columns)
    log[:100].save(first := tmp_path / "a.parquet")
    log[100:].save(second := tmp_path / "b.parquet")
    for again in (
        read_log([first, second]),
        read_log([first, second], keep="z"),
        ranged(log.to_dict()),
    ):
        assert again.action_range == RANGE
        assert again.actions.tolist() == columns["action"].tolist()
        assert again.propensities.tolist() == columns["propensity"].tolist()
    assert pd.read_parquet(first)["action"].tolist() == columns["action"][:100].tolist()


def test_every_cells_chance_can_be_logged_and_read_back(tmp_path):
    rng, chances = np.random.default_rng(0), np.tile([0.1, 0.2, 0.3, 0.4], (200, 1))
    amounts = 2 * (rng.choice(4, 200, p=chances[0]) + rng.random(200))
    log = BanditLog(None, amounts, rng.random(200), chances, action_range=(0, 8))
    assert log.propensities == pytest.approx((amounts // 2 + 1) / 20)
    log.save(tmp_path / "log.parquet")
    for again in (read_log(tmp_path / "log.parquet"), read_log(log.to_dict(), action_range=(0, 8))):
        assert again.probabilities == pytest.approx(chances)
    assert compare("uniform", log).against_greedy is not None


def test_weights_are_the_ratio_of_densities():
    log = BanditLog(
        None, [10.1, 30, 9.5], [2, 7, 1], propensities=[0.05, 0.1, 0.2], action_range=(0, 40)
    )
    # The band around 10 goes from 9 to 11, and so has the density 1/2.
    found = evaluate("constant:10", log, method="ips")
    assert found.value == pytest.approx((2 * 0.5 / 0.05 + 0.5 / 0.2) / 3)
    assert "band of width 2 around it" in " ".join(found.notes)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(-1e3, 1e3), st.floats(0.01, 1e3), st.integers(0, 99))
def test_an_estimate_does_not_depend_on_the_amounts_units(low, length, seed):
    shares, rewards = np.random.default_rng(seed).random((2, 30))

    def value(low, length):
        densities, ends = np.full(30, 1 / length), (low, low + length)
        log = BanditLog(None, low + length * shares, rewards, None, densities, action_range=ends)
        return evaluate(low + length * shares[::-1], log, method="ips").value

    assert value(low, length) == pytest.approx(value(0, 1), abs=1e-4)


@pytest.mark.parametrize(("width", "floor"), [(45, 0), (10, 0.3), (0.1, 0.5)])
def test_clean_logs_pass_and_their_intervals_hold_the_truth(width, floor):
    columns = table(3000, width, floor)
    log, x = ranged(columns), columns["x"]
    assert check(log).findings == ()
    truth = mean_reward(x, 20).mean() - (2.25 / 15) ** 2 / 12
    found = compare("constant:20", log, alpha=0.001)
    assert found.lower < truth - log.rewards.mean() < found.upper < found.lower + 0.6


def test_whole_numbers_and_a_clipped_bound_raise_no_alarm():
    rng = np.random.default_rng(0)
    amounts, law = rng.normal(40, 12, 4000).clip(*RANGE).round(), norm(40, 12)
    chances = np.select(
        [amounts == 5, amounts == 50], [law.cdf(5.5), law.sf(49.5)], law.pdf(amounts)
    )
    columns = {"action": amounts, "reward": amounts + rng.normal(size=4000)}
    log = ranged(columns | {"propensity": chances})
    assert check(log).verdict != "unsound"
    assert evaluate("constant:50", log).value == pytest.approx(50, abs=0.2)
    assert evaluate("constant:50", log, method="ips").value == pytest.approx(50, rel=0.15)
    assert not compare("constant:50", ranged(columns | {"propensity": law.pdf(amounts)})).valid


@pytest.mark.parametrize(
    ("change", "ends", "message"),
    [
        ({"action": np.append(np.full(199, 20.0), 50.5)}, RANGE, "row 199.*range from 5 to 50"),
        ({"propensity": np.ones(200)}, RANGE, "too large to be densities"),
        ({"propensity": np.full(200, 0.1)}, RANGE, "too large to be densities"),
        (
            {"action": np.linspace(0.01, 0.99, 200), "propensity": np.full(200, 0.1)},
            (0, 1),
            "too small",
        ),
        ({}, None, "--action-range"),
        ({"propensity": np.full(200, 2.5)}, None, "--action-range"),
        ({}, (50, 5), "from lower to higher"),
    ],
)
def test_bad_logs_are_refused_by_name(change, ends, message):
    with pytest.raises(ValueError, match=message):
        read_log(table(200) | change, action_range=ends)


def test_densities_that_are_somewhat_off_give_no_verdict():
    columns = table(3000)
    log = ranged(columns | {"propensity": 2 * columns["propensity"]})
    assert compare("constant:27", log).verdict == "undecided"
    assert check(log).verdict == "unsound"


@pytest.mark.parametrize(
    "levels", [np.array([9.99, 14.99, 19.99]), np.arange(300) / 4, np.arange(5000)]
)
def test_price_points_and_item_ids_are_not_taken_for_amounts(levels):
    rng = np.random.default_rng(0)
    columns = {"action": rng.choice(levels, 2000), "reward": rng.random(2000)}
    assert read_log(columns, propensity=1 / len(levels)).warnings == ()


def test_vowpal_wabbit_and_open_bandit_pipeline(tmp_path):
    (text := tmp_path / "log.vw").write_text("ca 12.5:-1:0.02 | age:3\nca 40:0.5:1.5 |u age:4\n")
    label = {"_label_ca": {"action": 12.5, "cost": -1, "pdf_value": 0.02}, "c": {"age": 3}}
    (events := tmp_path / "log.json").write_text(json.dumps(label) + "\n")
    assert ranged(text).actions.tolist() == [12.5, 40]
    assert ranged(text).propensities.tolist() == [0.02, 1.5]
    assert ranged(events).rewards.tolist() == [1]
    with pytest.raises(ValueError, match="--action-range"):
        read_log(text)
    columns = table(50)
    feedback = {key: columns[key] for key in ("action", "reward")} | {"n_rounds": 50}
    feedback |= {
        "context": columns["x"][:, None],
        "pscore": columns["propensity"],
        "position": None,
    }
    assert ranged(feedback).actions.tolist() == columns["action"].tolist()


def test_every_form_of_a_users_policy_is_judged_alike():
    columns = table(500)
    wanted = 27 + 2 * columns["x"]
    log = ranged(columns | {"mine": wanted}, keep="mine")
    model = LinearRegression().fit(pd.DataFrame({"x": columns["x"]}), wanted)
    forms = wanted, "column:mine", model, lambda contexts: 27 + 2 * contexts["x"]
    values = [evaluate(form, log).value for form in forms]
    assert values == pytest.approx([values[0]] * 4)
    with pytest.raises(ValueError, match="from 5 to 50"):
        evaluate("constant:60", log)
    with pytest.raises(ValueError, match="set of actions"):
        best_arm(log)


def test_the_learned_policy_is_near_the_optimum_and_is_judged_as_it_plays(log, policy):
    later = log[1200:]
    x, found = later.contexts["x"], compare(policy, later)
    truth = mean_reward(x, policy.predict(later.contexts)).mean()
    assert truth > -0.03
    assert found.verdict == "better"
    assert found.lower < truth - later.rewards.mean() < found.upper
    with pytest.raises(OverlapError):
        evaluate(policy, read_log(table(), action_range=(0, 50))[100:900])


def test_draws_follow_the_stated_chances_and_survive_saving(policy, tmp_path):
    same = {"x": np.full(1500, 0.3), "z": np.zeros(1500)}
    drawn, chances = policy.predict(same, seed=1), policy.probabilities({"x": [0.3], "z": [0]})[0]
    shares = np.histogram(drawn, 100, RANGE)[0] / 1500
    assert (np.abs(shares - chances) <= 4.5 * np.sqrt(chances / 1500)).all()
    assert len(np.unique(drawn)) == 1500
    policy.save(tmp_path / "policy.rwp")
    few = {"x": [0.3, -1], "z": [0, 1]}
    assert (
        load_policy(tmp_path / "policy.rwp").predict(few).tolist() == policy.predict(few).tolist()
    )


def test_recurring_contexts_need_a_seed():
    columns = table(200)
    policy = learn(ranged(columns | {"x": np.sign(columns["x"])}, ignore="z"))
    with pytest.raises(ValueError, match="needs a seed"):
        policy.predict({"x": [1]})


@pytest.mark.parametrize(
    ("learner", "scores"), [("auto", "auto"), ("tree", "is"), ("softmax", "dr")]
)
def test_no_policy_leaves_the_band_of_a_logger_that_never_explores(learner, scores):
    columns, new = table(2500, 12), table(1000, seed=1)
    columns["reward"] = columns["action"] / 50 - 1  # more is always better
    log = ranged(columns)
    drawn = learn(log, learner, scores=scores).predict(new, seed=0)
    offsets = drawn - band_start(new["z"], 12)
    assert np.mean((offsets < 0) | (offsets > 12)) < 0.01
    assert np.median(offsets) > 5
    assert np.isinf(evaluate("constant:40", log).upper)
    assert [finding.code for finding in check(log).findings] == ["no_support"]


def test_a_few_choices_far_from_the_support_leave_no_interval():
    def policy(contexts):
        return np.where(contexts["x"] > 2.2, 49, band_start(contexts["z"], 12) + 6)

    assert np.isinf(evaluate(policy, ranged(table(2500, 12))).upper)


def test_a_code_with_many_levels_sets_the_amount_and_another_the_loggers_band():
    rng, count = np.random.default_rng(0), 1500
    shop, product = rng.integers(150, size=count), rng.integers(25, size=count)
    best, low = np.where(shop % 2, 22, 33), np.where(product % 2, 5, 20)
    amounts = low + 30 * rng.random(count)
    contexts = {"shop": [f"S{k}" for k in shop], "product": [f"P{k:03}" for k in product]}
    rewards = 0.1 * rng.normal(size=count) - np.abs(amounts - best) / 10
    log = ranged(contexts | {"action": amounts, "reward": rewards}, propensity="1/30")
    drawn = learn(log).predict(contexts, seed=0)
    assert np.abs(drawn - best).mean() < 3.5  # any one amount is 5.5 off
    assert ((drawn >= low) & (drawn <= low + 30)).all()


def test_an_outcome_that_rises_slowly_with_the_amount_is_found():
    columns = table(3000)
    columns["complaint"] = np.random.default_rng(1).random(3000) < columns["action"] / 200
    assert [finding.code for finding in check(ranged(columns)).findings] == ["feature_after_action"]


def test_from_the_command_line(tmp_path):
    columns = table(1200)
    columns["reward"] = mean_reward(0, columns["action"]) + 0.05 * columns["z"][::-1]
    pd.DataFrame(columns).round({"action": 2}).to_csv(path := tmp_path / "log.csv", index=False)
    out, report = tmp_path / "policy.rwp", tmp_path / "report.html"
    words = ["learn", path, "--action-range", "5,50", "--out", out, "--report", report, "--json"]
    found = json.loads(call([*map(str, words)]).stdout)
    assert found["recommended"] == f"constant:{found['against_single']['action']:g}"
    assert found["against_single"]["action"] == pytest.approx(27, abs=3)
    assert "Dose-response curve" in report.read_text()
    amounts = np.array(call(["predict", str(out), str(path)]).stdout.split()[1:], dtype=float)
    assert np.abs(amounts - 27).max() < 9
    assert amounts.tolist() == amounts.round(2).tolist()


def test_stored_files_of_amounts_open():
    log, policy = read_log(FIXTURES / "amounts.parquet"), load_policy(FIXTURES / "amounts.rwp")
    expected = json.loads((FIXTURES / "amounts.json").read_text())
    assert log.action_range == policy.action_range == RANGE
    assert log.actions.tolist() == expected["logged"]
    assert policy.predict(log.contexts, seed=0) == pytest.approx(expected["played"])

"""Raw exports, with no more options than a hurried user gives."""

import json

import careless_logs as logs
import numpy as np
import pandas as pd
import pytest
from careless import compared
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

import reweigh
from reweigh.agents import Uniform
from reweigh.evaluation import check, compare, confidence_path, evaluate, plan

rng = np.random.default_rng


def changed(case, without=(), options=None, rows=slice(None), **columns):
    kept = {name: cells for name, cells in case.columns.items() if name not in without} | columns
    kept = {name: np.asarray(cells)[rows] for name, cells in kept.items()}
    return logs.Case(kept, case.options | (options or {}), case.lead)


def trial(seed, n=3000, lead=0.0):
    """A fair test with clicks."""
    draws = rng(seed)
    new, age = draws.random(n) < 0.5, draws.integers(18, 80, n)
    columns = {"age": age, "region": draws.choice([*"ABCD"], n)}
    columns |= {"action": np.where(new, "new", "old")}
    columns |= {"reward": 1.0 * (draws.random(n) < 0.1 + 0.004 * age + lead * new)}
    return logs.Case(columns, {"propensity": "1/2"}, lead)


def log_of(case):
    return reweigh.read_log(case.columns, **case.options)


def said(found):
    return " ".join(found.warnings)


def width(found):
    return found.upper - found.lower


def assert_covers(cases):
    found = [compared(case) for case in cases]
    pairs = zip(found, cases, strict=True)
    misses = sum(not each.lower <= case.lead <= each.upper for each, case in pairs)
    assert all(each.valid for each in found)
    assert misses <= binom.isf(0.002, len(cases), 0.05)
    return found


@pytest.mark.parametrize(
    "name",
    ["later_status", "session_length", "earlier_orders", "loyalty_cards", "unused_customers"],
)
def test_the_interval_covers(name):
    assert_covers([getattr(logs, name)(rng(seed)) for seed in range(12)])


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("slow_rewards", "--window"),
        ("rows_for_many", "--count"),
        ("blank_rewards", "--missing-reward"),
        ("ramp", "'assigned_at'"),
    ],
)
def test_a_file_that_cannot_tell_gets_its_cause_and_keeps_it_when_saved(name, remedy, tmp_path):
    log = log_of(getattr(logs, name)(rng(0)))
    log.save(tmp_path / "log.parquet")
    for each in (
        log,
        reweigh.read_log(tmp_path / "log.parquet"),
        reweigh.read_log(log, categorical=[]),
    ):
        found = compare("constant:new", each, "constant:old")
        assert (found.verdict, found.valid) == ("undecided", False) and remedy in said(found)
    assert check(log).verdict == "unsound"


def test_an_unvouched_column_changes_nothing_and_the_note_says_what_vouching_would_gain(tmp_path):
    case = logs.curved_baseline(rng(0))
    raw = logs.Case(case.columns, {"propensity": "1/2"})
    vouched, unvouched, bare = map(compared, (case, raw, changed(raw, "uvw")))
    assert (unvouched.lower, unvouched.upper) == (bare.lower, bare.upper)
    (note,) = unvouched.notes
    promised = float(note.split("about ")[1].split("%")[0]) / 100
    assert promised == pytest.approx(1 - width(vouched) / width(unvouched), abs=0.06)
    for each, wanted in ((case, vouched), (raw, unvouched)):
        log_of(each).save(tmp_path / "log.parquet")
        for options in ({}, {"ignore": "batch"}):  # the second reads it as a table
            saved = reweigh.read_log(tmp_path / "log.parquet", **options, actions="new,old")
            assert width(compare("constant:new", saved, "constant:old")) == pytest.approx(
                width(wanted)
            )
    later = reweigh.read_log(tmp_path / "log.parquet", features="u,v,w")
    assert width(compare("constant:new", later, "constant:old")) == pytest.approx(width(vouched))


@pytest.mark.parametrize("batch", [{}, {"batch": np.zeros(4000)}])
def test_vouched_features_leave_little_but_the_noise(batch):
    found = assert_covers([changed(logs.curved_baseline(rng(seed)), **batch) for seed in range(4)])
    assert np.mean([*map(width, found)]) < 1.2 * 2 * 1.96 * 2 / 4000**0.5


@pytest.mark.parametrize("role", ["ignore", "keep"])
def test_customers_are_found_whatever_their_role_and_their_names_are_not_saved(role, tmp_path):
    case = logs.loyalty_cards(rng(0))
    names = np.char.add("someone", case.columns["loyalty_card"].astype(str))
    named = compared(changed(case, ["loyalty_card"], {"unit": "who"}, who=names))
    log = log_of(changed(case, ["loyalty_card"], {role: "who"}, who=names))
    log.save(tmp_path / "log.parquet")
    found = compare("constant:new", reweigh.read_log(tmp_path / "log.parquet"), "constant:old")
    assert width(found) == pytest.approx(width(named), rel=0.05) and "'who'" in said(found)
    stored = pd.read_parquet(tmp_path / "log.parquet").to_csv()
    assert (
        ("someone" in stored)
        == ("who" in log.extras)
        == ("who" in log.to_dict())
        == (role == "keep")
    )


def test_customers_with_fresh_draws_and_tastes_of_their_own_are_clustered():
    draws = rng(0)
    who, new = draws.integers(150, size=3000), draws.integers(2, size=3000)
    rewards = draws.normal(size=(150, 2))[who, new] + draws.normal(size=3000)
    case = changed(trial(0), action=np.where(new, "new", "old"), reward=rewards, c=who)
    named = compared(changed(case, options={"unit": "c"}))
    assert width(compared(case)) == pytest.approx(width(named), rel=0.05)


def test_ordinary_columns_raise_no_alarm():
    alarms = 0
    for seed in range(20):
        draws = rng(seed + 100)
        more = {"visits": draws.poisson(8, 3000) + 1, "zip": draws.integers(10_000, 10_400, 3000)}
        more |= {"joined": np.datetime64("2020-01-01") + draws.integers(900, size=3000)}
        case = changed(trial(seed), options={"features": "age,region"}, **more)
        alarms += bool(compared(case).warnings)
    assert alarms <= binom.isf(0.002, 20, 0.02)


def test_a_reward_from_before_its_action_never_counts():
    log = log_of(logs.earlier_orders(rng(0)))
    assert log.rewards.mean() == pytest.approx(0.225, abs=3 * (0.225 * 0.775 / 6000) ** 0.5)


def test_a_reward_that_has_only_a_date_counts_from_that_day_on():
    rounds = {"id": [1, 2, 3], "time": ["2025-03-02 15:00"] * 3, "action": [*"aba"]}
    sales = {
        "id": [1, 2, 3],
        "paid": ["2025-03-01", "2025-03-02", "2025-03-03"],
        "reward": [1, 2, 4],
    }
    log = reweigh.read_log(rounds, propensity=0.5, id="id", rewards=sales, missing_reward=0)
    assert log.rewards.tolist() == [0, 2, 4]


def test_a_join_that_went_as_expected_is_a_note():
    case = logs.earlier_orders(rng(0))
    orders = pd.DataFrame(case.options["rewards"])
    orders = orders[orders["time"] >= case.columns["time"][orders["user"]]]
    log = log_of(changed(case, options={"rewards": orders}))
    found = compare("constant:new", log)
    assert log.warnings == found.warnings == () and check(log).verdict == "sound"
    assert f"{len(orders):,} matched" in found.notes[0]


def test_slow_rewards_get_a_verdict_within_a_window_and_none_from_unnamed_times():
    case = logs.slow_rewards(rng(0))
    assert compared(case, window="10d").valid
    sales = dict(zip(("order", "paid_at", "reward"), case.options["rewards"].values(), strict=True))
    assert not compared(
        changed(case, ["time"], {"rewards": sales}, sent=case.columns["time"])
    ).valid


def test_slow_rewards_are_seen_by_their_dates_in_the_logs_own_table():
    case = logs.slow_rewards(rng(0))
    sales, paid = case.options["rewards"], np.full(6000, "", dtype="U19")
    paid[sales["order"]] = sales["time"]
    case = logs.Case(case.columns | {"reward": 1 * (paid != ""), "paid": paid}, {"propensity": 0.5})
    assert not compared(case).valid and compared(case, window="14d").valid


def quick_rewards(skew, unit):
    """The old action's come within seconds, the new one's within minutes, and one in three days."""
    case, draws = trial(0), rng(1)
    times = np.datetime64("2025-03-01") + np.sort(draws.integers(28 * 86_400, size=3000)).view(
        "m8[s]"
    )
    (ids,) = np.nonzero(case.columns["reward"])
    delays = draws.exponential(np.where(case.columns["action"][ids] == "new", 200, 10)) + skew
    delays[-1] += 3 * 86_400
    paid = (times[ids] + delays.astype("m8[s]")).astype(f"M8[{unit}]").astype(str)
    rewards = {"id": ids, "time": paid, "reward": np.ones(len(ids))}
    options = {"id": "id", "rewards": rewards, "missing_reward": 0}
    return changed(case, ["reward"], options, id=np.arange(3000), time=times)


@pytest.mark.parametrize("unit", "smD")
def test_coarse_times_and_a_straggler_cost_no_reward_and_no_verdict(unit):
    found = compared(quick_rewards(0, unit))
    assert found.valid and found.value == pytest.approx(compared(trial(0)).value)


def test_a_clock_that_takes_more_rewards_from_one_action_leaves_no_verdict():
    found = compared(quick_rewards(-5, "s"))
    assert not found.valid and "same clock" in said(found)


def test_guests_are_not_one_customer():
    case = logs.loyalty_cards(rng(0), customers=1500)
    cards = case.columns["loyalty_card"]
    found = compared(
        changed(case, loyalty_card=np.where(cards % 3, cards.astype(str), "guest")),
        categorical="loyalty_card",
    )
    assert found.valid and width(found) == pytest.approx(width(compared(case)), rel=0.2)


def test_copies_that_differ_in_a_row_number_count_once():
    case = changed(trial(0, 1000), x=rng(1).normal(size=1000))
    thrice = changed(changed(case, rows=np.r_[:1000, :1000, :1000]), row=np.arange(3000))
    assert width(compared(thrice)) == pytest.approx(width(compared(case)), rel=0.05)


def test_totals_are_not_taken_for_means():
    table = {"action": ["old", "new"], "reward": [110, 900], "users": [1000, 9000]}
    found = compared(logs.Case(table, {"propensity": 0.5, "count": "users"}))
    assert not found.valid and "totals" in said(found)


def test_rows_that_are_skipped_evenly_leave_a_verdict():
    case = trial(0, 6000, 0.1)
    rewards = np.where(rng(1).random(6000) < 0.1, np.nan, case.columns["reward"])
    assert compared(changed(case, reward=rewards), skip_invalid=True).verdict == "better"


def test_a_count_is_known_by_its_rewards_and_any_role_settles_it():
    case = logs.rows_for_many(rng(0))
    rounded = case.columns["reward"].round(3)
    case = changed(case, ["users"], footfall=case.columns["users"], reward=rounded)
    assert not compared(case).valid
    assert all(compared(case, **{role: "footfall"}).valid for role in ("features", "ignore"))
    found = compared(case, count="footfall")
    assert found.valid and found.lower < case.lead < found.upper


@pytest.mark.parametrize("keys", [["action"], ["region", "action"], ["region", "action", "reward"]])
def test_a_grouped_table_gives_the_answer_of_its_rounds(keys):
    case = changed(trial(0, lead=0.05), ["age"])
    groups = pd.DataFrame(case.columns).groupby(keys)["reward"]
    table = groups.agg(rate="mean", n="size").reset_index().drop(columns="reward", errors="ignore")
    found = compared(logs.Case(table, case.options), reward="rate", count="n")
    wanted = compared(case)
    assert found.valid and found.rounds == 3000
    assert (found.lower, found.upper) == pytest.approx((wanted.lower, wanted.upper), abs=0.002)


def test_means_of_amounts_are_clustered_by_row_and_two_of_them_cannot_tell():
    def grouped(seed, rows):
        draws = rng(seed)
        users, new = draws.integers(20, 200, rows), np.arange(rows) % 2
        means = 5 + 0.1 * new + 4 * draws.normal(size=rows) / users**0.5
        columns = {"action": np.where(new, "new", "old"), "reward": means, "users": users}
        return logs.Case(columns, {"propensity": "1/2", "count": "users"}, 0.1)

    assert_covers([grouped(seed, 600) for seed in range(8)])
    assert not compared(grouped(0, 2)).valid


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=6))
def test_counts_keep_each_rows_total(rows):
    ones, zeros = np.array([(1, 1), *rows]).T
    counts = ones + zeros
    table = {"action": np.arange(len(counts)), "reward": ones / np.maximum(counts, 1), "n": counts}
    log = reweigh.read_log(table, propensity=0.1, count="n")
    assert np.bincount(log.actions, minlength=len(counts)).tolist() == counts.tolist()
    assert np.bincount(log.actions, log.rewards, len(counts)).tolist() == ones.tolist()


def test_a_saved_log_is_not_counted_twice(tmp_path):
    table = {"action": [0, 1], "reward": [0.5, 0.25], "n": [2, 4]}
    reweigh.read_log(table, propensity=0.5, count="n").save(tmp_path / "log.parquet")
    assert len(reweigh.read_log(tmp_path / "log.parquet", count="n")) == 6


@pytest.mark.parametrize("count", [-1, 1.5, None, "many"])
def test_a_bad_count_is_refused(count):
    table = {"action": [0, 1], "reward": [0, 1], "n": [3, count]}
    with pytest.raises(ValueError, match="'n'"):
        reweigh.read_log(table, propensity=0.5, count="n")


@pytest.mark.parametrize(
    ("rows", "without"),
    [
        (np.r_[:1500, :1500], ["age", "region"]),
        (np.r_[:1500, 500:2000], ["age"]),
        (rng(0).permutation(np.r_[:1500, :1500]), ["age"]),
    ],
    ids=["twice", "overlapping", "shuffled"],
)
def test_a_log_that_was_pasted_twice_gets_no_verdict(rows, without):
    case = changed(trial(0), without, rows=rows, tier=rng(1).integers(4, size=3000))
    found = compared(case)
    assert not found.valid and "duplicates" in said(found)


@pytest.mark.parametrize("spelling", ["%d/%m/%Y", "%b %d, %Y", "%s", "%Y%m%d"])
def test_a_ramp_is_seen_in_any_column_of_dates(spelling):
    case = logs.ramp(rng(0), 4000)
    dates = pd.to_datetime(case.columns["assigned_at"]).strftime(spelling)
    dates = np.where(rng(1).random(4000) < 0.05, "", dates)
    assert not compared(changed(case, assigned_at=dates), ignore="assigned_at").valid


@pytest.mark.parametrize("without", [[], ["x"]])
def test_a_corner_in_which_an_action_had_no_chance_bounds_only_that_action(without):
    log = log_of(changed(logs.forbidden_corner(rng(0)), without))
    assert width(compare("constant:new", log, "constant:old")) == np.inf
    found = compare("constant:other", log, "constant:old")
    assert found.valid and width(found) < 0.2


def test_a_corner_is_seen_in_an_uneven_design_and_strata_are_no_corner():
    def logged(inside):
        draws = rng(0)
        x = draws.random(4000)
        chances = np.where((np.abs(x - 0.4) < 0.02)[:, None], inside, [0.2, 0.5, 0.3])
        actions = draws.multinomial(1, chances).argmax(axis=1)
        rewards, played = draws.normal(size=4000), chances[np.arange(4000), actions]
        return reweigh.BanditLog({"x": x}, actions, rewards, propensities=played)

    assert width(evaluate("constant:0", logged([0, 0.6, 0.4]))) == np.inf
    assert width(evaluate("constant:0", logged([0.1, 0.6, 0.3]))) < 0.2


def test_rounded_propensities_are_no_corner():
    draws = rng(0)
    actions = draws.choice(3, 20_000, p=[0.9667, 0.01665, 0.01665])
    rounded = np.where(actions, 0.02, 0.97)
    log = reweigh.BanditLog(None, actions, draws.normal(size=20_000), propensities=rounded)
    assert "could not play" not in said(evaluate("constant:1", log))


def test_a_guardrail_on_an_event_that_was_never_seen_is_undecided_unless_its_range_is_stated():
    log = log_of(changed(logs.rare_refunds(rng(0)), refund=np.zeros(3000)))
    found = compare("constant:new", log, "constant:old", guardrails="refund<=0.05")
    assert found.verdict == "undecided" and "For the metric 'refund'" in str(found)
    for stated, verdict in (("0..1", "ship"), ("0..200", "undecided")):
        limit = f"refund<=0.05 in {stated}"
        assert compare("constant:new", log, "constant:old", guardrails=limit).verdict == verdict


@pytest.mark.parametrize("name", ["sorted_by_arm", "retyped_labels"])
def test_a_fair_trial_gets_its_win_however_it_was_exported(name):
    found = assert_covers([getattr(logs, name)(rng(seed)) for seed in range(5)])
    assert all(each.verdict == "better" for each in found)


def test_spellings_are_one_unless_both_are_listed():
    table = {"action": ["No mail", "no\xa0mail ", "No mail", "mail"], "reward": [0, 1, 0, 1]}
    table |= {"city": ["New York", "NEW  YORK", "Oslo", "New York"]}
    log = reweigh.read_log(table, propensity=0.5)
    assert (log.action_labels, log.actions.tolist()) == (("No mail", "mail"), [0, 0, 0, 1])
    assert log.categories == {"city": ("New York", "Oslo")} and len(log.notes) == 2
    table["action"] = [*"aAaA"]
    assert reweigh.read_log(table, propensity=0.5, actions="a,A").actions.tolist() == [0, 1, 0, 1]


def test_a_part_with_the_propensity_1_bars_only_what_it_cannot_show():
    case = trial(0, 6000, 0.1)

    def forced(rows):
        actions = np.where(rows, "old", case.columns["action"])
        columns = case.columns | {"action": actions, "propensity": np.where(rows, 1, 0.5)}
        return reweigh.read_log(columns)

    assert (
        compare("constant:new", forced(np.arange(6000) < 3000), "constant:old").verdict == "better"
    )
    is_old = case.columns["age"] > 45
    assert compare("constant:new", forced(is_old), "constant:old").verdict == "undecided"
    assert (
        compare(np.where(is_old, "old", "new"), forced(is_old), "constant:old").verdict == "better"
    )


def test_events_that_were_dropped_at_random_leave_the_verdict(tmp_path):
    draws, lines = rng(0), []
    for action in draws.integers(2, size=2000).tolist():
        event = {"a": [action + 1, 2 - action], "p": [0.5, 0.5], "_labelIndex": action, "c": {}}
        event |= {
            "_label_probability": 0.5,
            "_label_cost": -int(draws.random() < 0.2 + 0.2 * action),
        }
        lines.append(json.dumps(event | {"pdrop": 0.6}))
    (tmp_path / "log.json").write_text("\n".join(lines))
    found = compare("constant:2", reweigh.read_log(tmp_path / "log.json"), "constant:1")
    assert found.verdict == "better" and found.lower < 0.2 < found.upper


def test_looking_again_and_again_seldom_wins_with_units_and_no_range():
    wins = 0
    for seed in range(16):
        log = log_of(logs.loyalty_cards(rng(seed), options={"unit": "loyalty_card"}))
        wins += (
            confidence_path("constant:new", log, baseline="constant:old", every=300).lower > 0
        ).any()
    assert wins <= binom.isf(0.01, 16, 0.025)


def test_a_journal_is_judged_by_anytime_and_its_slow_rewards_give_no_verdict(tmp_path):
    draws, path = rng(0), tmp_path / "journal.db"
    with reweigh.Decider(Uniform(2), seed=0, journal=path) as decider:
        for time in range(1200):
            decision = decider.decide({"x": 1}, time=time)
            paid = time + draws.exponential(400 if decision.action else 1)
            if draws.random() < 0.5 and paid < 1200:
                decider.report(decision.id, 1, time=paid)
    found = compare("constant:0", reweigh.read_log(path, missing_reward=0))
    assert (found.method, found.valid) == ("anytime", False) and "--window" in said(found)
    log = reweigh.read_log(path, missing_reward=0, window=600)
    watched, once = (compare("constant:0", log, method=each) for each in (None, "stabilized"))
    assert watched.valid and 1.3 < width(watched) / width(once) < 1.8


def test_a_split_test_of_the_planned_size_has_the_planned_power():
    """The two differ in a fifth of the rounds, and a feature explains most of the noise."""

    def logged(seed, n, is_split):
        draws = rng(seed)
        x = draws.normal(size=(n, 2))
        policy = np.eye(2)[1 * (x[:, 0] > 0.84)]
        chances = (policy + np.array([1, 0])) / 2 if is_split else np.full((n, 2), 0.5)
        actions = 1 * (draws.random(n) < chances[:, 1])
        rewards = 2 * x[:, 1] + 0.5 * actions * is_split + draws.normal(size=n)
        return policy, reweigh.BanditLog(x, actions, rewards, chances)

    rounds = plan(*logged(0, 10_000, False), 0.1, baseline="constant:0").split_test_rounds
    assert rounds == pytest.approx(0.2 * 4 * 2.8016**2 / 0.1**2, rel=0.1)
    wins = [compare(*logged(seed, rounds, True), "constant:0").verdict for seed in range(64)]
    assert wins.count("better") / 64 == pytest.approx(0.8, abs=3 * 0.05)


def test_hillstrom_gets_its_verdict_with_the_other_outcomes_among_the_columns(shared_data):
    path = shared_data / "logs" / "hillstrom.csv.gz"
    log = reweigh.read_log(path, action="treatment", reward="visit", propensity="1/3")
    found = compare("constant:Mens E-Mail", log, "constant:No E-Mail")
    assert found.verdict == "better" and found.value == pytest.approx(0.1828 - 0.1062, abs=1e-4)


def test_the_open_bandit_sample_bounds_its_click_rate(shared_data):
    path = shared_data / "logs" / "obd" / "bts_men.csv.gz"
    log = reweigh.read_log(path, action="item_id", reward="click", propensity="propensity_score")
    found = evaluate("uniform", log)
    assert found.valid and found.lower < 0.0046 < found.upper < 0.02

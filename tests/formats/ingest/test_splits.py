"""A randomised test without a column of propensities."""

import numpy as np
import pytest
import splits

from reweigh import read_log
from reweigh.data.lineage import Lineage, first_unseen_row
from reweigh.evaluation import compare

TEST = {"action": ["new"] * 7 + ["old"] * 3, "reward": [1, 0] * 5}


def lead_in(case, **more):
    columns, options, truth = case(np.random.default_rng(1))
    log = read_log(columns, **({"propensity": "shares"} | options | more))
    return log, compare("constant:new", log, "constant:old"), truth


@pytest.mark.parametrize(
    "said", ["new=0.7,old=0.3", "OLD=30%, new=7/10", "new=70,old=30", "shares"]
)
def test_each_action_gets_its_chance(said):
    log = read_log(TEST, propensity=said)
    assert log.propensities == pytest.approx([0.7] * 7 + [0.3] * 3)
    assert log.probabilities[0] == pytest.approx([0.7, 0.3])


def test_a_column_of_that_name_wins():
    assert read_log(TEST | {"shares": [0.5] * 10}, propensity="shares").propensities[0] == 0.5


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ("new=70,old=20", "add up to 90"),
        ("new=0.7,control=0.3", "actions are 'new', 'old'"),
        ("new=1", "State a chance for each"),
        ("new=0.01,old=0.99", "'new' 1.0%, 'old' 99.0%.*'new' 70.0%, 'old' 30.0%"),
        ("shares:reward", "known before the action"),
        ("shares:row", "one action only"),
        ("shares:land", "no column 'land'"),
        (None, "new=0.7,old=0.3.*shares:COLUMN.*--propensity estimate"),
    ],
)
def test_refusals(said, message):
    with pytest.raises(ValueError, match=message):
        read_log(TEST | {"row": [*range(10)]}, propensity=said)


def test_strata_need_not_be_features_and_survive_saving(tmp_path):
    table = TEST | {"land": [*"aaaaab", None, "a", "b", None], "x": [1] * 10}
    log = read_log(table, propensity="shares:land", features="x")
    expected = [5 / 6] * 5 + [1 / 2, 1 / 2, 1 / 6, 1 / 2, 1 / 2]
    assert log.propensities == pytest.approx(expected) and log.feature_names == ("x",)
    log.save(tmp_path / "log.parquet")
    again = read_log(tmp_path / "log.parquet", propensity="shares:land")
    assert again.propensities == pytest.approx(expected)


def test_shares_are_of_counted_rounds_of_allowed_actions_and_of_assigned_units():
    summary = {"action": ["old", "new"], "visitors": [900, 100], "reward": [0.1, 0.2]}
    assert {*read_log(summary, count="visitors", propensity="shares").propensities} == {0.9, 0.1}
    masked = TEST | {"allowed_old": [0] * 4 + [1] * 6}
    for said in ("shares", "new=0.5,old=0.5"):
        assert read_log(masked, propensity=said).propensities.tolist() == [1] * 4 + [0.5] * 6
    units = TEST | {"who": [1] * 7 + [2, 3, 4]}
    log = read_log(units, propensity="shares", unit="who")
    assert log.propensities.tolist() == [0.25] * 7 + [0.75] * 3


def test_a_ramp_is_cut_where_it_changed_and_contradicts_a_stated_split():
    shares = np.repeat([0.1, 0.5, 0.0, 0.5], [10, 14, 1, 15]).repeat(200)
    new = np.random.default_rng(0).random(8000) < shares
    table = {"time": np.arange(8000) // 200, "action": 1 * new, "reward": np.arange(8000) % 2}
    chances = read_log(table, propensity="shares").probabilities[:, 1]
    assert (np.flatnonzero(np.diff(chances)) + 1).tolist() == [2000, 4800, 5000]
    assert chances[0] == pytest.approx(new[:2000].mean())
    with pytest.raises(ValueError, match="100.0%, 1 0.0% from 24"):
        read_log(table, propensity=f"0={1 - new.mean()},1={new.mean()}")


@pytest.mark.parametrize(
    ("case", "width"),
    [(splits.ramp, 0.04), (splits.customers_stated, 0.6), (splits.sorted_by_arm, 0.13)],
)
def test_the_interval_covers(case, width):
    _, lead, truth = lead_in(case)
    assert lead.valid and lead.lower < truth < lead.upper < lead.lower + width


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (splits.rule, "follow 'x0'"),
        (splits.diffuse_rule, "follow"),
        (splits.crossed_rule, "follow 'x0', 'x1'"),
        (splits.flag_rule, "follow 'member'"),
        (splits.untimed_bandit, "the order of the rows"),
        (splits.later_date, "dates in 'last_seen'"),
    ],
)
def test_what_is_no_randomised_test_gets_no_verdict(case, reason):
    _, lead, _ = lead_in(case)
    assert not lead.valid and reason in " ".join(lead.warnings)


def test_a_slight_change_is_cut_only_where_rewards_change_with_it():
    late = np.arange(4000) >= 2000
    new = np.arange(4000) % 20 < 10 + late  # 3.2 standard errors apart
    noise = np.random.default_rng(0).normal(size=4000)
    for rise, shares in ((0, {0.525}), (1, {0.5, 0.55})):
        table = {"time": 1 * late, "action": 1 * new, "reward": noise + rise * late}
        assert {*read_log(table, propensity="shares").probabilities[:, 1]} == shares


def test_training_rounds_are_known_in_a_longer_export_with_other_shares():
    rng = np.random.default_rng(0)
    table = {"x": rng.random(600), "action": rng.integers(2, size=600), "reward": rng.random(600)}
    early = read_log({name: cells[:300] for name, cells in table.items()}, propensity="shares")
    assert first_unseen_row(Lineage.of(early), read_log(table, propensity="shares")) == 300


def test_a_split_that_follows_a_column_is_seen_although_the_features_leave_it_out():
    rng = np.random.default_rng(0)
    french = rng.random(1000) < 0.5
    table = {
        "land": np.where(french, "FR", "US"),
        "age": rng.integers(18, 70, 1000),
        "action": 1 * (rng.random(1000) < np.where(french, 0.8, 0.3)),
        "reward": 2 * french + rng.normal(size=1000),
    }

    def lead(**options):
        return compare("constant:1", read_log(table, features="age", **options), "constant:0")

    pooled = lead(propensity="shares")
    assert not pooled.valid and "follow 'land'" in " ".join(pooled.warnings)
    assert "go with 'land'" in " ".join(lead(propensity="estimate").warnings)
    assert lead(propensity="shares", ignore="land").valid
    apart = lead(propensity="shares:land")
    assert apart.valid and apart.lower < 0 < apart.upper


@pytest.mark.parametrize(
    ("said", "valid"), [("shares", True), ("1=0.8,0=0.2", True), ("estimate", True), ("1/2", False)]
)
def test_an_uneven_split_of_counted_means_is_tested_by_its_counts(said, valid):
    rng = np.random.default_rng(0)
    users, new = rng.multinomial(40, [0.2, 0.8], 100).ravel(), np.arange(200) % 2
    means = 5 + new + rng.normal(size=200) / users**0.5
    table = {"time": np.arange(200) // 2, "action": new, "users": users, "reward": means}
    lead = compare("constant:1", read_log(table, count="users", propensity=said), "constant:0")
    assert lead.valid == valid and (lead.lower < 1 < lead.upper or not valid)

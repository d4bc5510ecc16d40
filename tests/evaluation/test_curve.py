"""The uplift curve, against sums worked from the truth and against `compare`."""

import numpy as np
import pandas as pd
import pytest
from command_line import answer

from reweigh import read_log
from reweigh.evaluation import compare, curve, learn
from reweigh.studies import plot_curve

TREAT, CONTROL = "constant:treat", "constant:control"
CHANCES = {"control": 0.5, "other": 0.1, "treat": 0.4}


def experiment(seed=0, rounds=1500):
    """Treatment adds the score, which is uniform on (-1, 1). The other action costs 5."""
    rng = np.random.default_rng(seed)
    action, score = (
        rng.choice([*CHANCES], rounds, p=[*CHANCES.values()]),
        rng.uniform(-1, 1, rounds),
    )
    reward = score * (action == "treat") - 5 * (action == "other") + rng.normal(0, 0.2, rounds)
    table = pd.DataFrame({"score": score, "action": action, "reward": reward})
    return table.assign(propensity=table.action.map(CHANCES))


def covers(found, truth):
    return found.valid and ((found.lower <= truth) & (truth <= found.upper)).all()


@pytest.fixture(scope="module")
def log():
    return read_log(experiment(), features="score")


@pytest.mark.parametrize("lowest_first", [False, True])
def test_it_is_the_gain_of_each_top_share(log, lowest_first):
    found = curve(TREAT, log, CONTROL, rank="score", lowest_first=lowest_first)
    assert found.shares == pytest.approx(np.arange(1, 11) / 10)
    assert covers(found, (1 - found.thresholds**2) / 4 * (-1 if lowest_first else 1))
    assert (found.upper - found.lower).max() < 0.15
    assert found.best_share == (None if lowest_first else 0.5)
    assert plot_curve(found).axes[0].lines[0].get_ydata()[1:] == pytest.approx(found.value)


@pytest.mark.parametrize("options", [{}, {"method": "anytime", "reward_range": (-7, 2)}])
def test_the_other_rounds_can_be_left_to_a_logger_whose_chances_are_not_all_known(log, options):
    found, score = curve(TREAT, log, rank="score", **options), log.contexts["score"]
    assert covers(found, (score >= found.thresholds[:, None]) @ (0.6 * score + 0.5) / len(log))
    assert found.value[-1] == pytest.approx(compare(TREAT, log, **options).value)


def test_a_point_is_what_compare_gives_for_its_rule(log):
    asked = {"costs": {"treat": 0.1}, "baseline": CONTROL}
    found = curve(TREAT, log, rank="score", shares=[0.3, 1], **asked)
    for index, threshold in enumerate(found.thresholds):
        rule = np.where(log.contexts["score"] >= threshold, "treat", "control")
        lead = compare(rule, log, alpha=0.05 / 2, **asked)
        own = found.value[index], found.lower[index], found.upper[index]
        assert own == pytest.approx((lead.value, lead.lower, lead.upper))


def test_ties_are_shared_and_blanks_come_last():
    table = experiment().sort_values("score")
    table["band"] = np.where(table.score > 0.5, np.nan, 1)
    found = curve(TREAT, read_log(table, keep="band"), CONTROL, rank="band", shares=[0.3, 0.9])
    ranked = table.band.notna()
    moved = (0.9 - ranked.mean()) / (1 - ranked.mean())
    gains = table.score[ranked].sum() / len(table), table.score[~ranked].sum() / len(table)
    assert covers(found, np.array([0.3 / ranked.mean() * gains[0], gains[0] + moved * gains[1]]))
    assert found.tied == pytest.approx([0.3 / ranked.mean(), moved])
    assert found.to_dict()["thresholds"] == [1, None] and "have no rank" in str(found)


@pytest.mark.parametrize("role", ["keep", "metrics", "unnamed"])
def test_a_rank_from_after_the_action_gives_no_curve(role):
    table = experiment(rounds=600)
    table = table.assign(again=2 * table.reward, filled=table.score[table.action == "treat"])
    log = read_log(table, **({} if role == "unnamed" else {role: "again,filled"}))
    for rank in ("reward", "again", "filled"):
        with pytest.raises(ValueError, match="depends on the action or gives away the reward"):
            curve(TREAT, log, CONTROL, rank=rank)


def test_wrong_propensities_void_it():
    found = curve(TREAT, read_log(experiment().assign(propensity=0.2)), CONTROL, rank="score")
    assert not found.valid and found.best_share is None and "unreliable" in found.sentence()


def test_an_action_that_had_no_chance_unbounds_only_the_shares_that_reach_it():
    table = experiment().query("action != 'other'")
    table = table.assign(propensity=table.propensity / 0.9)
    table.loc[table.score < 0, ["action", "propensity"]] = "control", 1
    found = curve(TREAT, read_log(table, features="score"), CONTROL, rank="score", shares=[0.3, 1])
    assert np.isfinite(found.lower).tolist() == [True, False] and "No support" in found.warnings[0]


def test_a_policy_ranks_by_its_own_gain_on_new_rounds(log):
    policy = learn(read_log(experiment(1), features="score"))
    found = curve(policy, log, CONTROL)
    assert covers(found, (1 - (1 - 2 * found.shares.clip(max=0.5)) ** 2) / 4)
    with pytest.raises(ValueError, match="learned from these rounds"):
        curve(policy, read_log(experiment(1), features="score"), CONTROL)
    with pytest.raises(ValueError, match="--rank"):
        curve(TREAT, log, CONTROL)


def test_the_command_keeps_the_rank_and_writes_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    experiment().assign(age=np.arange(1500) % 7).to_csv("log.csv", index=False)
    line = f"curve log.csv {TREAT} --baseline {CONTROL} --rank score --features age --shares 50%,1"
    found = answer(f"{line} --report curve.html")
    assert found["shares"] == [0.5, 1] and found["lower"][0] < 0.25 < found["upper"][0]
    assert "Moving the top 50% of the rounds" in (tmp_path / "curve.html").read_text("utf-8")


def test_no_gain_is_printed_for_a_share_without_support():
    rng = np.random.default_rng(0)
    score = rng.uniform(-1, 1, 600)
    treated = (score > -0.4) & (rng.random(600) < 0.5)
    table = {"score": score, "action": np.where(treated, "treat", "control")}
    table["reward"] = treated + rng.normal(0, 0.2, 600)
    log = read_log(table, propensity="estimate", features="score")
    top, whole = str(curve(TREAT, log, CONTROL, rank="score", shares=2)).splitlines()[2:4]
    assert float(top.split()[2]) == pytest.approx(0.5, abs=0.1)
    assert whole.split()[2:] == ["unknown", "unbounded"]

"""Files written by a release. They must open for ever, so they are never written again."""

import json
import shutil
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from overlap import first_fresh_row

import reweigh
from reweigh.agents import AutoAgent, BetaThompsonSampling, EpsilonGreedy, ThompsonSampling
from reweigh.data.lineage import known_units
from reweigh.data.log import header_of

V1 = Path(__file__).parents[1] / "fixtures" / "v1"
EXPECTED = json.loads((V1 / "expected.json").read_text())
V2 = V1.with_name("v2")
EXPECTED_2 = json.loads((V2 / "expected.json").read_text())
V3 = V1.with_name("v3")
V4 = V1.with_name("v4")
EXPECTED_3 = json.loads((V3 / "expected.json").read_text())
JOURNALS = V1.with_name("journals")


def test_a_version_1_log_opens_whole():
    log = reweigh.read_log(V1 / "log.parquet")
    assert {name: getattr(log, name).tolist() for name in EXPECTED["log"]} == EXPECTED["log"]
    assert (log.action_labels, log.first_round) == (("tea", "007", 7), 10)
    assert log.categories == {"city": ("Lima", "Oslo", "Pune")}
    assert np.isnan(log.contexts["age"]).nonzero()[0].tolist() == list(range(7, 230, 17))
    assert log.probabilities[0] == pytest.approx([2 / 3, 1 / 3, 0])
    assert log.masks[0].tolist() == [True, True, False]
    assert log.batches.tolist() == [row // 10 for row in range(10, 240)]


@pytest.mark.parametrize("name", ["auto", "tree", "softmax"])
def test_a_version_1_policy_acts_the_same_and_knows_its_rows(name):
    policy, log = reweigh.load_policy(V1 / f"{name}.rwp"), reweigh.read_log(V1 / "log.parquet")
    later = log[190:]
    given = policy.probabilities(later.contexts, later.masks)
    np.testing.assert_allclose(given, EXPECTED[name], atol=1e-8)
    copy = reweigh.BanditLog(
        log.contexts, log.actions, log.rewards, log.probabilities, action_labels=log.action_labels
    )
    assert first_fresh_row(policy, log) == first_fresh_row(policy, copy) == 190


def test_a_version_1_checkpoint_resumes(tmp_path):
    shutil.copytree(V1 / "run.parquet.checkpoint", tmp_path / "run.parquet.checkpoint")
    env, options = gym.make("reweigh/Quadratic-v0"), {"rounds": 60, "batch_size": 10}
    assert len(reweigh.read_log(tmp_path / "run.parquet")) == 25
    resumed = reweigh.collect(
        env, EpsilonGreedy(2), **options, out=tmp_path / "run.parquet", resume=True
    )
    unbroken = reweigh.collect(env, EpsilonGreedy(2), **options)
    np.testing.assert_allclose(resumed.probabilities, unbroken.probabilities)


def test_a_version_1_decider_goes_on():
    decider = reweigh.Decider.load(V1 / "decider.rwd", ThompsonSampling(2))
    assert decider.pending == [1, 3]
    decision, (unsaved_id, action, probability) = decider.decide({"x": 1}), EXPECTED["decider"]
    log = decider.log(unreported=0)
    assert log.extras["id"].tolist() == [0, 1, 2, 3, decision.id] and decision.id != unsaved_id
    assert log.probabilities[-1, log.action_labels.index(action)] == pytest.approx(probability)


def test_a_version_2_log_opens_with_its_extras():
    log, rows = reweigh.read_log(V2 / "log.parquet"), range(5, 60)
    assert (log.action_labels, log.feature_names) == (("tea", "007"), ("age", "city"))
    assert (log.first_round, log.rewards.tolist()) == (5, EXPECTED_2["rewards"])
    assert log.extras["id"].tolist() == [1234567890123456700 + row for row in rows]
    assert log.extras["unit"].tolist() == [f"{row % 45:03d}" for row in rows]
    assert log.extras["reward"].tolist() == ["xyz"[row % 3] if row % 5 else None for row in rows]
    assert str(log.extras["time"][-1]) == "2024-03-03T11:00:00.000001"
    spend = np.where(np.array(rows) % 7 == 3, np.nan, 2.5 * log.rewards)
    np.testing.assert_array_equal(log.extras["spend"], spend)


def test_a_version_2_policy_acts_the_same_and_knows_its_ids_and_units():
    policy, log = reweigh.load_policy(V2 / "tree.rwp"), reweigh.read_log(V2 / "log.parquet")
    assert policy.predict(log[35:].contexts).tolist() == EXPECTED_2["tree"]
    # With other rewards, only the ids tell which rounds these are.
    revised = reweigh.read_log(log.to_dict() | {"reward": log.rewards + 3}, id="id", unit="unit")
    assert first_fresh_row(policy, revised) == 35
    known = known_units(policy.learned_from[0], revised)
    assert known.tolist() == [5 <= row % 45 < 40 for row in range(5, 60)]


def test_a_version_2_default_policy_acts_the_same():
    contexts = np.linspace(-2, 2, 60).reshape(3, 20).T * [3, 1, 1] + [4, 0, 0]
    assert reweigh.load_policy(V2 / "auto.rwp").predict(contexts).tolist() == EXPECTED_2["auto"]


def assert_goes_on(decider, expected):
    assert decider.pending == ["order-1", "order-4"]
    decider.report("order-1", 7)
    log = decider.log(unreported=0)
    assert log.rewards.tolist() == [0, 7, 1, 1.5, 0, 2.5]
    assert log.extras["unit"].tolist() == ["000", "001", "002", "003", "000", "001"]
    assert [log.action_labels[a] for a in log.actions] == [action for action, _ in expected]
    assert log.propensities.tolist() == pytest.approx([chance for _, chance in expected])


def test_a_version_1_journal_goes_on(tmp_path):
    journal = shutil.copy(V2 / "journal.db", tmp_path)
    decider = reweigh.Decider(ThompsonSampling(2), seed=0, journal=journal)
    assert_goes_on(decider, EXPECTED_2["journal"])


def test_a_version_2_decider_goes_on():
    agent = AutoAgent(2)
    decider = reweigh.Decider.load(V2 / "decider.rwd", agent)
    chances = agent.probabilities({"age": [22], "city": ["Rome"]})[0]
    assert chances.tolist() == pytest.approx(EXPECTED_2["decider_next"])
    assert_goes_on(decider, EXPECTED_2["decider"])


@pytest.mark.parametrize(("name", "items"), [("few", 6), ("many", 80)])
def test_a_version_3_log_opens_with_its_candidates(name, items):
    log = reweigh.read_log(V3 / f"{name}.parquet")
    table, offers = log.to_dict(), log.candidates.to_dict()
    found = [table[column].tolist() for column in ("action", "reward", "propensity")]
    assert found == list(EXPECTED_3[name].values())
    numbers = offers["action"].astype(int)
    assert sorted(zip(offers["round"], numbers, strict=True)) == sorted(
        (row, (row + step) % items) for row in range(90) for step in (0, 1, 3)[: 2 + row % 2]
    )
    assert offers["brand"].tolist() == ["xyz"[number % 3] for number in numbers]
    prices = np.where(numbers % 11, numbers % 7 + 0.5, np.nan)
    np.testing.assert_array_equal(offers["price"], prices)


@pytest.mark.parametrize("name", ["auto", "softmax", "slots"])
def test_a_version_3_policy_ranks_new_candidates_the_same(name):
    offer = {"action": ["001", "004", "new", "other"], "price": [1.5, 4.5, 6, None]}
    picks, values = reweigh.load_policy(V3 / f"{name}.rwp").predict(
        {"x": np.linspace(-2, 2, 12), "slot": [1] * 12},
        candidates=offer | {"brand": [*"yyxw"]},
        top=2,
        values=True,
    )
    assert picks.tolist() == EXPECTED_3[name]["picks"]
    np.testing.assert_allclose(np.nan_to_num(values), EXPECTED_3[name]["values"], atol=1e-8)


def test_a_version_3_policy_for_candidates_still_takes_off_its_costs(tmp_path):
    with zipfile.ZipFile(V3 / "auto.rwp") as old, zipfile.ZipFile(tmp_path / "p.rwp", "w") as new:
        document = json.loads(old.read("document.json"))
        document["policy"]["state"]["costs"] = [["001", 0.5], ["never played", 2.0]]
        for name in old.namelist():
            new.writestr(name, json.dumps(document) if name == "document.json" else old.read(name))
    for action, cost in [("001", 0.5), ("never played", 2.0), ("004", 0.0)]:
        offer = {"action": [action], "price": [1.5], "brand": ["y"]}
        gross, net = (
            reweigh.load_policy(path).predict(
                {"x": [1], "slot": [1]}, candidates=offer, values=True
            )
            for path in (V3 / "auto.rwp", tmp_path / "p.rwp")
        )
        assert net[1] == pytest.approx(gross[1] - cost)


@pytest.mark.parametrize("name", ["journal.db", "decider.rwd"])
def test_a_version_2_journal_goes_on_with_its_candidates(name, tmp_path):
    path = shutil.copy(V3 / name, tmp_path)
    decider = (
        reweigh.Decider(AutoAgent(3), seed=0, journal=path)
        if name == "journal.db"
        else reweigh.Decider.load(path, AutoAgent(3))
    )
    decider.report("order-4", 7)
    log = decider.log()
    assert log.rewards.tolist() == [0, 0.5, 1, 1.5, 7, 2.5]
    assert log.to_dict()["action"].tolist() == [action for action, _ in EXPECTED_3["journal"]]
    assert log.candidates.to_dict()["price"].tolist() == [
        row + step for row in range(6) for step in (0.5, 1.5, 2.5)
    ]
    assert decider.decide({"x": 1}, candidates={"action": ["new"], "price": [1]}).action == "new"


@pytest.mark.parametrize("folder", [V2, V3])
def test_an_old_journal_is_read_as_it_is_and_upgraded_whole(folder, tmp_path):
    path = Path(shutil.copy(folder / "journal.db", tmp_path))
    before = reweigh.read_log(path, missing_reward=0)
    assert path.read_bytes() == (folder / "journal.db").read_bytes()
    reweigh.Decider(AutoAgent(2), seed=0, journal=path).close()
    after = reweigh.read_log(path, missing_reward=0)
    np.testing.assert_equal(after.to_dict(), before.to_dict())
    assert (len(after), after.run_id, after.warnings) == (6, before.run_id, before.warnings)


def test_an_agent_that_learned_from_a_version_2_journals_clicks_alone_starts_afresh(tmp_path):
    path, agent = shutil.copy(JOURNALS / "clicks_v2.db", tmp_path), BetaThompsonSampling(2)
    with pytest.warns(UserWarning, match="Only 40 of 157 decisions"):
        decider = reweigh.Decider(agent, seed=0, journal=path, window=10, missing_reward=0)
    assert agent.get_state()["rounds"] == 0
    decider.decide(None, time=200)
    assert agent.get_state()["state"].sum(axis=0).tolist() == [[2 + 40, 2 + 120]]


@pytest.mark.parametrize("name", ["journal_v3.db", "decider_v3.rwd"])
def test_a_version_3_journal_goes_on_with_its_window_and_metrics(name, tmp_path):
    path, agent = shutil.copy(JOURNALS / name, tmp_path), ThompsonSampling(2)
    decider = (
        reweigh.Decider(agent, seed=0, journal=path)
        if name.endswith(".db")
        else reweigh.Decider.load(path, agent)
    )
    assert (decider.pending, agent.get_state()["rounds"]) == (["é4", "é5"], 3)
    decider.report("é5", 7, time=7, metrics={"spend": 1})
    log = decider.log()
    assert log.rewards.tolist() == [0, 1.5, 0, 4.5, 0, 7]
    assert log.extras["spend"].tolist() == [0, 10, 0, 30, 0, 1]
    assert {*log.extras["policy_version"]} == {"May"}


def test_a_version_3_journals_counts_are_understood(tmp_path):
    path = shutil.copy(JOURNALS / "journal_v3.db", tmp_path)
    shutil.copy(JOURNALS / "journal_v3.db-count", tmp_path)  # from one decision later
    with pytest.raises(ValueError, match="lost the last 1 of 7 decisions"):
        reweigh.read_log(path)


def test_named_columns_of_an_older_log_are_not_taken_to_be_vouched_for():
    assert header_of(reweigh.read_log(V2 / "log.parquet")).unvouched == ("age", "city")
    assert header_of(reweigh.read_log(V2 / "log.parquet", features="age")).unvouched == ()


def test_a_version_4_log_keeps_what_the_checks_need():
    log = reweigh.read_log(V4 / "log.parquet")
    assert (len(log), log.feature_names, log.extras) == (300, ("users",), {})
    assert log.rewards.tolist() == [row % 7 for row in range(300)]
    assert header_of(log).unvouched == ("users",) and "'New' is read as 'new'" in log.notes[0]
    said = " ".join(reweigh.evaluation.check(log).warnings)
    assert "Column 'users' may say" in said and "same 'card' keep their action" in said
    assert "reweigh:time:sent" in header_of(log).roles.keep


def test_a_version_4_policy_knows_the_log_that_its_rounds_were_picked_from():
    log, policy = reweigh.read_log(V4 / "log.parquet"), reweigh.load_policy(V4 / "picked.rwp")
    with pytest.raises(ValueError, match="learned from these rounds"):
        reweigh.evaluation.evaluate(policy, log[100:102])


@pytest.mark.parametrize("name", ["budget", "budget_drawn"])
def test_a_version_3_budget_keeps_its_prices(name):
    policy = reweigh.load_policy(V3 / f"{name}.rwp")
    expected = json.loads((V3 / "budgets.json").read_text())[name]
    given = policy.probabilities({"x": np.linspace(-2, 2, 17)})
    np.testing.assert_allclose(given, expected, atol=1e-8)
    assert str(policy).endswith("call at most 20.0%")


@pytest.mark.parametrize("name", ["criteria", "pairs", "support"])
def test_a_version_4_policy_makes_the_same_choices(name):
    offer = {"action": ["a", "b"], "quality": [0, 0.5], "style": [1, -1], "brand": ["acme", "new"]}
    contexts = {"taste": np.linspace(-2, 2, 9), "fee": [0.5] * 9}
    policy = reweigh.load_policy(V4 / f"{name}.rwp")
    picks, values = policy.predict(contexts, candidates=offer, values=True)
    expected = json.loads((V4 / "policies.json").read_text())[name]
    assert picks.tolist() == expected["picks"]
    np.testing.assert_allclose(np.nan_to_num(values), expected["values"], atol=1e-8)

"""An error names the user's own row, whichever part of the table was being worked on."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from command_line import call

from reweigh import Policy, collect, read_log
from reweigh.agents import BetaThompsonSampling, Uniform
from reweigh.evaluation import FiniteLearner, NestedLearner, evaluate, learn, replay, split_log


def table(rows=400, **faults):
    """Each fault is a column's value in row 390."""
    rng = np.random.default_rng(0)
    columns = {"action": rng.integers(2, size=rows), "reward": rng.random(rows), "propensity": 0.5}
    frame = pd.DataFrame(columns | {"x": rng.random(rows), "spend": rng.random(rows), "old": 1.0})
    for name, value in faults.items():
        frame.loc[390, name] = value
    return frame


class Choosy(Policy):
    """It fails where x is 7."""

    def probabilities(self, contexts, mask=None):
        return np.where(np.asarray(contexts)[:, :1] == 7, 0.0, [0.5, 0.5])


def refusal(line):
    result = call(line)
    assert result.exit_code != 0
    return result.stderr


@pytest.mark.parametrize(
    ("fault", "line"),
    [
        ({"reward": 1e160}, "learn log.csv --learner tree --scores is"),
        ({"old": np.nan}, "learn log.csv --learner tree --scores is --baseline column:old"),
        ({"reward": 2.0}, "evaluate log.csv --policy uniform --rows 300: --reward-range 0,1"),
    ],
)
def test_a_fault_in_the_last_rounds(tmp_path, monkeypatch, fault, line):
    monkeypatch.chdir(tmp_path)
    table(**fault).to_csv("log.csv", index=False)
    assert "row 390: " in refusal(line)


def test_a_part_that_holds_some_units_of_a_part():
    frame = table(spend=np.nan).assign(customer=np.arange(400) // 3 % 50)
    parts = [read_log(frame, unit="customer", metrics="spend")[10:]]
    for _ in range(2):
        parts = [p for part in parts for p in split_log(part, 0.5)]
    (faulty,) = (part for part in parts if np.isnan(part.extras["spend"]).any())
    with pytest.raises(ValueError, match=r"^row 390: 'spend' is missing"):
        faulty.with_reward("spend")


def test_a_log_that_was_sorted():
    log = read_log(table(x=7).assign(time=-np.arange(400)))
    with pytest.raises(ValueError, match=r"^row 390 \(round 9 in time order\): the probabilities"):
        evaluate(Choosy(), log[5:])


def test_a_saved_slice_and_an_array_count_their_own_rows(tmp_path):
    later = read_log(table(x=7))[300:]
    later.save(tmp_path / "later.parquet")
    with pytest.raises(ValueError, match=r"^row 90: "):
        evaluate(Choosy(), read_log(tmp_path / "later.parquet"))
    with pytest.raises(ValueError, match=r"^row 90: "):
        evaluate(Choosy().probabilities(later.contexts), later)


def test_the_later_rounds_of_a_nested_learner():
    learner = NestedLearner([FiniteLearner([Choosy()])])
    with pytest.raises(ValueError, match=r"^row 390: "):
        learn(read_log(table(x=7))[20:], learner, scores="is")


@pytest.mark.parametrize("top", [None, 2])
def test_a_policy_that_works_in_blocks(top):
    policy = learn(read_log(table(), features="x"), "softmax", scores="is")
    contexts = np.zeros((20_000, 1))
    contexts[17_000] = np.inf
    with pytest.raises(ValueError, match=r"^row 17000: column 'x' is infinite"):
        policy.predict(contexts, top=top)


def test_predict_names_the_files_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = read_log(table().assign(slot=np.arange(400) % 2), features="x", position="slot")
    learn(log, "softmax", scores="is").save("policy.rwp")
    (tmp_path / "rows.csv").write_text("x,slot\n" + "0.5,0\n" * 65_000 + "0.5,9\n")
    assert "rows.csv, line 65002: 'slot' is 9" in refusal("predict policy.rwp rows.csv")


def test_a_replay_names_the_logs_row():
    with pytest.raises(ValueError, match=r"^row 390: the probabilities"):
        replay(Choosy(), read_log(table(x=7))[100:], rate=1)

    only_first = table(reward=2.0).assign(action=0, propensity=1.0)
    with pytest.raises(ValueError, match=r"^row 390: BetaThompsonSampling needs finite rewards"):
        replay(BetaThompsonSampling(1), read_log(only_first), batch_size=100)


def test_an_agents_batch_is_counted_from_the_start_of_the_run():
    class Pays(gym.RewardWrapper):
        played = 0

        def reward(self, reward):
            self.played += 1
            return 2.0 if self.played == 391 else 0.0

    env = Pays(gym.make("reweigh/MultiArmed-v0"))
    assert collect(env, Uniform(5), rounds=400).rewards.argmax() == 390
    env.played = 0
    with pytest.raises(ValueError, match=r"^row 390: BetaThompsonSampling needs finite rewards"):
        collect(env, BetaThompsonSampling(5), rounds=400, batch_size=100)


def test_rows_that_were_skipped_still_count():
    frame = table(reward=7)
    frame.loc[:299, "propensity"] = 0
    with pytest.raises(ValueError, match=r"^row 390: the reward 7 is outside"):
        evaluate("uniform", read_log(frame, skip_invalid=True), reward_range=(0, 1))

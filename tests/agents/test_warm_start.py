from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from command_line import answer, call
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from overlap import first_fresh_row
from sklearn.linear_model import Ridge
from stubs import Interrupt

import reweigh
from reweigh.agents import (
    AutoAgent,
    BetaThompsonSampling,
    Deployed,
    EpsilonGreedy,
    LinUCB,
    SquareCB,
    ThompsonSampling,
    Uniform,
)
from reweigh.evaluation import FiniteLearner, learn, replay

FIXTURES = Path(__file__).parents[1] / "formats/fixtures/journals"
OFFERS = ["none", "points", "coupon"]
LEARNERS = {
    "auto": AutoAgent,
    "epsilon": EpsilonGreedy,
    "logistic": partial(ThompsonSampling, model="logistic"),
    "discounted": partial(SquareCB, discount=0.999),
    "regressor": partial(EpsilonGreedy, regressor=Ridge()),
    "linucb": LinUCB,
    "beta": BetaThompsonSampling,
}
Greedy = partial(EpsilonGreedy, epsilon=1e-9)


def simulated(seed=0, rounds=300):
    env = gym.make("reweigh/Logistic-v0", n_actions=3)
    return reweigh.collect(env, Uniform(3), rounds=rounds, seed=seed)


def best(city, age):
    return np.where(city == "Rome", "coupon", np.where(age > 0, "points", "none"))


def export(seed=0, rounds=600):
    """Its reader sorts the labels, so they are not in the order of `OFFERS`."""
    rng = np.random.default_rng(seed)
    city, age = rng.choice(["Oslo", "Rome"], rounds), rng.choice([-1.0, 1.0], rounds)
    actions = rng.choice(OFFERS, rounds)
    rewards = (actions == best(city, age)) + rng.normal(0, 0.5, rounds)
    return {"city": city, "age": age, "action": actions, "reward": rewards}


def exported(table=None, **options):
    return reweigh.read_log(export() if table is None else table, propensity="1/3", **options)


@pytest.fixture(scope="module")
def shop():
    return exported(features="city,age")


@pytest.mark.parametrize("make", LEARNERS.values(), ids=LEARNERS)
def test_it_learns_what_update_would_and_is_never_judged_on_those_rounds(make, tmp_path):
    log, by_hand, restored = simulated(), make(3), make(3)
    agent = make(3).warm_start(log[:200])
    by_hand.update(log.contexts[:200], log.actions[:200], log.rewards[:200])
    assert np.array_equal(agent.probabilities(log.contexts), by_hand.probabilities(log.contexts))

    later = reweigh.collect(gym.make("reweigh/Logistic-v0", n_actions=3), agent, rounds=20, seed=1)
    restored.set_state(agent.get_state())
    copy = reweigh.BanditLog(log.contexts, log.actions, log.rewards, log.probabilities)
    for each in (agent, restored):
        assert [first_fresh_row(each, part) for part in (log, copy, later)] == [200, 200, 20]


def test_a_policy_that_is_made_from_it_is_not_judged_on_them_either():
    agent = LinUCB(3).warm_start(log := simulated())
    chosen = learn(simulated(seed=1), FiniteLearner([agent]), scores="is")
    assert first_fresh_row(Deployed(agent), log) == first_fresh_row(chosen, log) == 300
    assert first_fresh_row(Uniform(3).warm_start(log), log) == 0  # which learns nothing


@settings(max_examples=8)
@given(st.permutations(OFFERS), st.permutations(["city", "age"]), st.booleans())
def test_a_decider_may_have_the_actions_and_columns_in_any_order(shop, labels, columns, is_early):
    agent = Greedy(3).warm_start(shop) if is_early else Greedy(3)
    decider = reweigh.Decider(agent, seed=0, action_labels=labels, feature_names=columns)
    twin = Greedy(3).warm_start(shop)
    if not is_early:
        agent.warm_start(shop)
    for city, age in [("Rome", 1), ("Oslo", 1), ("Oslo", -1)]:
        decision = decider.decide({"age": age, "city": city})
        assert decision.action == best(city, age)
        decider.report(decision.id, age + 1)
        played = shop.action_labels.index(decision.action)
        twin.update({"city": [city], "age": [age]}, [played], [age + 1])
    assert np.array_equal(agent.get_state()["state"], twin.get_state()["state"])


class Shop(reweigh.BanditEnv):
    """Its actions and columns are in another order than an export's, which lacks the first."""

    def __init__(self):
        super().__init__(noise=0.1)
        self.action_labels, self.feature_names = OFFERS, ["other", "age", "rome"]

    def sample_contexts(self, n, rng):
        return rng.choice([-1.0, 1.0], (n, 3))

    def mean_rewards(self, contexts):
        paying = best(np.where(contexts[:, 2] > 0, "Rome", "Oslo"), contexts[:, 1])
        return 1.0 * (paying[:, None] == OFFERS)


@pytest.mark.parametrize("make", [EpsilonGreedy, AutoAgent])
def test_an_env_and_a_replay_may_have_them_in_any_order(make):
    table = export()
    log = exported({"rome": np.where(table.pop("city") == "Rome", 1, -1), **table})
    agent, twin = (make(3).warm_start(log) for _ in range(2))
    played = reweigh.collect(Shop(), agent, rounds=200, batch_size=10)
    assert played.regrets.mean() < 0.2
    twin.warm_start(played)
    assert np.array_equal(*(each.probabilities(log.contexts) for each in (agent, twin)))
    uniform = reweigh.collect(Shop(), Uniform(3), rounds=600, seed=1)
    kept = replay(agent, uniform, batch_size=50)
    twin.update(
        kept.to_dict(), [*map(log.action_labels.index, kept.to_dict()["action"])], kept.rewards
    )
    assert np.array_equal(*(each.probabilities(log.contexts) for each in (agent, twin)))


class Plans(gym.Env):
    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(age=spaces.Box(0, 1), plan=spaces.Discrete(3, start=9))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.plan = self.np_random.integers(9, 12)
        return {"age": self.np_random.random(1, dtype=np.float32), "plan": self.plan}, {}

    def step(self, action):
        return self.observation_space.sample(), float(action == (self.plan == 10)), True, False, {}


@pytest.mark.parametrize("model", ["ridge", "kernel"])
def test_categories_are_the_same_as_numbers_and_as_text(model):
    log = reweigh.collect(Plans(), Uniform(2), rounds=200)
    for each in (log, reweigh.read_log(log.to_dict(), features="plan,age", categorical="plan")):
        agent = Greedy(2, model=model).warm_start(each)
        given = agent.probabilities({"plan": [9, 10, 11], "age": [0.5] * 3})
        assert given.argmax(axis=1).tolist() == [0, 1, 0]
        assert reweigh.collect(Plans(), agent, rounds=30, seed=1).rewards.min() == 1


def test_a_log_may_lack_some_actions_or_know_them_only_by_number(shop):
    agent = Greedy(4).warm_start(shop, action_labels=["gift", *OFFERS])
    assert reweigh.Decider(agent, seed=0).decide({"city": "Rome", "age": 1}).action == "coupon"
    numbered = reweigh.read_log({"action": [2, 0] * 9, "reward": [1, 0] * 9}, propensity="1/2")
    for labels, paying in ((None, 2), (OFFERS, "coupon"), ([2, 1, 0], 2)):
        agent = Greedy(3).warm_start(numbered, action_labels=labels)
        assert agent.action_labels[agent.probabilities(np.empty((1, 0))).argmax()] == paying


def test_what_does_not_match_is_refused_and_changes_nothing(shop):
    warm, trained, linear = Greedy(3).warm_start(shop), Greedy(3), gym.make("reweigh/Linear-v0")
    trained.update([[0.0, 0.0]], [0], [1.0])
    new, beta, other = Greedy(2), BetaThompsonSampling(3), exported(export(seed=1))
    states = [each.get_state() for each in (new, beta, trained, warm)]
    for attempt, message in [
        (partial(new.warm_start, shop), "has 2 actions, and not the 3"),
        (partial(new.warm_start, shop, action_labels=OFFERS[:2]), "'coupon' was played"),
        (partial(beta.warm_start, shop), r"row \d+: .* rewards in \[0, 1\]"),
        (partial(trained.warm_start, shop), "feature_names"),
        (partial(trained.warm_start, shop, feature_names=["age"]), "action_labels"),
        (partial(warm.warm_start, shop[100:]), "already learned from the first 500"),
        (partial(warm.warm_start, other, action_labels=OFFERS), "already have the labels"),
        (partial(reweigh.collect, linear, warm, rounds=5), "but reweigh/Linear-v0 has 0, 1"),
        (partial(reweigh.collect, Shop(), warm, rounds=5), "with 'city', but Shop shows only"),
        (
            partial(reweigh.Decider, warm, seed=0, action_labels=[*OFFERS, "gift"]),
            "the Decider has",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()
    np.testing.assert_equal([each.get_state() for each in (new, beta, trained, warm)], states)
    assert (new.action_labels, new.feature_names) == (None, None)


def test_a_column_that_behaves_like_an_outcome_is_left_out_unless_it_is_named():
    table = export()
    log = exported(table | {"spend": 10 * table["reward"]})
    with pytest.warns(UserWarning, match="leaves out 'spend'"):
        assert AutoAgent(3).warm_start(log).feature_names == ("city", "age")
    assert LinUCB(3).warm_start(log, feature_names=["spend"]).feature_names == ("spend",)


def test_masks_and_candidates():
    allowed = np.tile([[True, True, False], [False, True, True]], (20, 1))
    actions = np.tile([0, 2, 1, 1], 10)
    masked = reweigh.BanditLog(None, actions, actions, allowed / 2, masks=allowed)
    assert Greedy(3).warm_start(masked).probabilities(np.empty((1, 0))).argmax() == 2
    assert AutoAgent(3).warm_start(masked).probabilities(np.empty((1, 0))).argmax() == 2

    env = gym.make("reweigh/Catalogue-v0")
    log = reweigh.collect(env, Uniform(env.action_space.n), rounds=500)
    agent = Greedy(env.action_space.n).warm_start(log)
    assert first_fresh_row(agent, log) == 500
    played = reweigh.collect(env, agent, rounds=200, batch_size=200, seed=1)
    assert played.regrets.mean() < 0.7 * log.regrets.mean()


def test_a_stored_log_is_read_a_block_at_a_time(tmp_path, monkeypatch):
    (log := simulated()).save(tmp_path / "log.parquet")
    whole = EpsilonGreedy(3).warm_start(log).get_state()
    monkeypatch.setattr("reweigh.io.stored.log_file._CELLS_AT_ONCE", 100)
    monkeypatch.setattr("reweigh.data.log._BLOCK_CELLS", 500)
    monkeypatch.setattr("reweigh._support.validation.MAX_CELLS", 1500)
    stored = reweigh.read_log(tmp_path / "log.parquet")
    with pytest.raises(ValueError, match="the log"):
        len(stored.rewards)
    agent = EpsilonGreedy(3).warm_start(stored, feature_names=log.feature_names)
    np.testing.assert_equal(agent.get_state(), whole)


def test_a_warm_start_is_a_part_of_the_run(tmp_path):
    env, log, out = (
        gym.make("reweigh/Logistic-v0", n_actions=3),
        simulated(),
        tmp_path / "a.parquet",
    )
    play = partial(reweigh.collect, env, rounds=60, seed=1)
    runs = [play(LinUCB(3).warm_start(part)) for part in (log, log, log[:100])] + [play(LinUCB(3))]
    assert runs[0].run_id == runs[1].run_id
    assert len({run.run_id for run in runs}) == 3
    with pytest.raises(KeyboardInterrupt):
        play(LinUCB(3).warm_start(log), out=out, callbacks=[Interrupt(20)])
    with pytest.raises(ValueError, match="made with learned_from 300 rounds"):
        play(LinUCB(3), out=out, resume=True)
    resumed = play(agent := LinUCB(3).warm_start(log), out=out, resume=True)
    np.testing.assert_equal(resumed.to_dict(), runs[0].to_dict())
    assert first_fresh_row(agent, log) == 300
    with pytest.warns(UserWarning, match="same contexts and noise"):
        play(agent, seed=0)


def serve(decider, rounds):
    for step in range(rounds):
        decider.report(decider.decide({"city": "Rome", "age": step % 2}).id, step % 3)


def test_it_survives_a_restart_and_names_the_version(shop, tmp_path, monkeypatch):
    monkeypatch.setattr("reweigh.online.serving.training._REWARDS_BETWEEN_SNAPSHOTS", 5)
    open_with = partial(reweigh.Decider, seed=0, action_labels=OFFERS, journal=tmp_path / "live.db")
    for part, rounds in ((shop[:300], 12), (shop, 20), (shop[:300], 1)):
        with open_with(agent := LinUCB(3).warm_start(part)) as decider:
            serve(decider, rounds)
            decider.save(tmp_path / "decider.rwd")
    assert agent.get_state()["rounds"] == 333
    live = reweigh.Decider.load(tmp_path / "decider.rwd", loaded := LinUCB(3)).log()
    for each in (agent, loaded):
        assert (first_fresh_row(each, shop), first_fresh_row(each, live)) == (300, 33)
    first, second, third = live.extras["policy_version"][[0, 12, 32]]
    assert first == third != second


def test_rounds_of_its_own_journal_are_not_learned_twice():
    serve(decider := reweigh.Decider(Uniform(3), seed=0, action_labels=OFFERS), 30)
    decider.swap(agent := LinUCB(3).warm_start(decider.log()[5:20]))
    assert agent.get_state()["rounds"] == 30


def test_a_stored_warm_start_opens(shop):
    decider = reweigh.Decider.load(FIXTURES / "warm_v3.rwd", agent := Greedy(3))
    assert decider.decide({"city": "Oslo", "age": 1}).action == "points"
    assert first_fresh_row(agent, shop) == 200


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = simulated(seed=1, rounds=2000).to_dict()
    reweigh.read_log(table | {"time": np.arange(2000), "extra": table["x0"]}, ignore="regret").save(
        "old.parquet"
    )
    line = "logistic --env-arg n_actions=3 --rounds 200"
    cold, warm, late = (
        answer(f"collect {line} --out new.parquet {options}") and reweigh.read_log("new.parquet")
        for options in ("", "--warm-start old.parquet", "--warm-start old.parquet --since 1974")
    )
    assert warm.regrets.mean() < cold.regrets.mean() / 2
    assert [log.probabilities[0].max() for log in (warm, late)] == pytest.approx(
        [1 - 2001 ** (-1 / 3), 2 / 3]
    )
    answer(f"run {line} --warm-start old.parquet --learner softmax --scores is --out .")
    assert reweigh.read_log("log.parquet").run_id == warm.run_id
    for options, message in [
        ("--warm-start old.parquet --out old.parquet", "also an input"),
        ("--since 3 --out new.parquet", "none is given"),
        ("--warm-start old.parquet --agent policy.rwp --out new.parquet", "not a Deployed"),
    ]:
        assert message in call(f"collect {line} {options}").stderr


def test_a_linear_agent_starts_from_a_log_with_missing_numbers():
    rng = np.random.default_rng(0)
    age, actions = np.where(rng.random(600) < 0.3, np.nan, rng.normal(size=600)), np.arange(600) % 2
    log = reweigh.BanditLog(
        {"age": age}, actions, 1.0 * (actions == np.isnan(age)), [[0.5] * 2] * 600
    )
    agent = reweigh.agents.EpsilonGreedy(2).warm_start(log)
    assert agent.probabilities({"age": [0.3, None]}).argmax(axis=1).tolist() == [0, 1]

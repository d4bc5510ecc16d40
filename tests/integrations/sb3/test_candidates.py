"""A model that goes by place, as a logger and as a policy of candidates."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import reweigh
from reweigh.agents import Deployed, Uniform
from reweigh.evaluation import compare, evaluate

pytest.importorskip("stable_baselines3")

import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from reweigh.integrations.sb3 import LogCallback, as_policy


def offers(actions, gaps=True, situations=120):
    """Each situation lists its offer in an order of its own."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "round": np.repeat(range(situations), 4),
            "action": np.concatenate([rng.permutation(actions)[:4] for _ in range(situations)]),
            "taste": np.repeat(rng.normal(size=situations), 4),
            "city": np.repeat(rng.choice(["Lima", "Oslo"], situations), 4),
            "quality": rng.normal(size=4 * situations),
            "brand": rng.choice([*"xyz"], 4 * situations),
        }
    )
    table["payoff"] = table["quality"] * (1 + table["taste"])
    return table[table.index % 7 > 0] if gaps else table


def catalogue(**settings):
    sizes = {"n_actions": 4, "n_features": 2, "n_action_features": 2, "noise": 0.1}
    return gym.make("reweigh/Catalogue-v0", **sizes | settings)


# A log has a column for each place where the actions are many, and else one for each action.
ENVS = {
    "many items": catalogue,
    "few items": lambda: catalogue(n_items=12, lifetime=10**6),
    "many actions": lambda: gym.make("reweigh/Offers-v0", data=offers(300)),
    "few actions": lambda: gym.make("reweigh/Offers-v0", data=offers(11)),
}


def opinionated(env, algorithm=MaskablePPO):
    """It learns nothing, and its choices depend strongly on what each place shows."""
    model = algorithm("MlpPolicy", env, learning_rate=0, n_steps=64, n_epochs=1, seed=0)
    with torch.no_grad():
        model.policy.action_net.weight *= 300
    return model


def by_callback(model, rounds):
    model.learn(rounds, recorder := LogCallback())
    return recorder.log


def played(policy, log):
    """The chance that it gives to each round's action."""
    given = policy.probabilities(log.contexts, candidates=log.candidates)
    labels = np.array(log.action_labels, dtype=object)[log.actions]
    return given[log.candidates.actions == labels[:, None]]


def as_exported(log):
    """Read from plain tables, which list each round's played action first."""
    rounds = pd.DataFrame(log.to_dict())[["action", "reward", "propensity", *log.feature_names]]
    items = pd.DataFrame(log.candidates.to_dict()).rename(columns={"round": "id"})
    later = items["action"].to_numpy() != rounds["action"].to_numpy()[items["id"]]
    items = items.iloc[np.lexsort((-items.index, later, items["id"]))]
    return reweigh.read_log(rounds.assign(id=range(len(log))), candidates=items, id="id")


@pytest.mark.parametrize("name", ENVS)
def test_the_policy_on_a_logs_candidates_is_the_one_that_played(name):
    env = ENVS[name]()
    model = opinionated(env)
    policy, other = (
        as_policy(model, deterministic=False),
        reweigh.collect(env, Uniform(4), rounds=9),
    )
    for log in (by_callback(model, 128), reweigh.collect(env, model, rounds=128)):
        assert log.feature_names == other.feature_names
        assert log.candidates.names == other.candidates.names
        assert np.ptp(log.propensities) > 0.5
        assert played(policy, log) == pytest.approx(log.propensities, abs=1e-5)
        assert played(policy, as_exported(log)) == pytest.approx(log.propensities, abs=1e-5)
        with pytest.raises(ValueError, match="learned from these rounds"):
            evaluate(model, log)


@pytest.mark.parametrize("name", ["many items", "few actions"])
def test_a_model_is_judged_and_valued_at_what_it_earns(name):
    env = ENVS[name]()
    model = opinionated(env)
    log = reweigh.collect(env, Uniform(4), rounds=3000, batch_size=3000)
    truth, earned = env.unwrapped.value(model), []
    through_candidates = Deployed(as_policy(model), epsilon=0)
    assert env.unwrapped.value(through_candidates) == pytest.approx(truth)
    env.reset(seed=1)
    for _ in range(400):
        observation, _ = env.reset()
        masks = env.unwrapped.action_masks()
        earned.append(env.step(model.predict(observation, None, None, True, masks)[0])[1])
    assert np.mean(earned) == pytest.approx(truth, abs=4 * np.std(earned) / 20)
    found = evaluate(model, log, alpha=0.001)
    assert found.lower < truth < found.upper
    lead = compare(model, log, alpha=0.001)
    assert lead.lower < truth - env.unwrapped.value("uniform") < lead.upper


def test_the_statistics_of_vecnormalize_and_dqns_values_carry_over():
    envs = VecNormalize(DummyVecEnv([catalogue] * 2))
    rates = {"exploration_initial_eps": 0.2, "exploration_final_eps": 0.2, "learning_starts": 0}
    model = DQN("MlpPolicy", envs, learning_rate=0, buffer_size=500, seed=0, **rates).learn(64)
    envs.training = False
    policy, log = as_policy(model, deterministic=False), by_callback(model, 64)
    assert played(policy, log) == pytest.approx(log.propensities)


def test_a_model_serves_new_items_in_any_order_and_number(tmp_path):
    env = catalogue()
    model = opinionated(env, PPO)
    policy, context = as_policy(model), {"x0": 0.5, "x1": -1.0}
    items = pd.DataFrame({"action": ["a9", "a10", "b", "c"], "c0": [1, 0, -1, 2], "c1": 0.5})
    observation = np.r_[0.5, -1, np.c_[np.zeros(4), items[["c0", "c1"]]].ravel()]
    wanted = items["action"][int(model.predict(observation, deterministic=True)[0])]
    for offer in (items, items[::-1], items.iloc[[2, 0, 3, 1]]):
        assert policy.predict(context, candidates=offer).tolist() == [wanted]
    for served in (policy, model):
        with reweigh.Decider(served, seed=0) as decider:
            assert decider.decide(context, candidates=items[::-1]).action == wanted
        exploring = Deployed(served, epsilon=0.3)
        given = exploring.probabilities(context, candidates=items)[0]
        assert given == pytest.approx(np.where(items["action"] == wanted, 0.7, 0.1))
    with reweigh.Decider(exploring, seed=0, journal=tmp_path / "live.db") as decider:
        decision = decider.decide(context, candidates=items[:2])
        decider.report(decision.id, 1)
        assert decision.probability in (pytest.approx(0.7), pytest.approx(0.3))
        assert decider.log().candidates.names == ("c0", "c1")
    assert np.median(reweigh.collect(env, exploring, rounds=50).propensities) == pytest.approx(0.7)


def test_a_policy_keeps_its_name_in_a_decider_after_it_has_served():
    policy, names = as_policy(opinionated(catalogue(), PPO)), set()
    for _ in range(2):
        with reweigh.Decider(policy, seed=0) as decider:
            offer = {"action": ["a", "b"], "c0": [0, 1], "c1": [1, 0]}
            decider.report(decider.decide({"x0": 0, "x1": 1}, candidates=offer).id, 1)
            names.add(decider.log().extras["policy_version"][0])
    assert len(names) == 1


def test_a_model_that_has_no_env_knows_the_one_that_it_was_lent(tmp_path):
    env = catalogue()
    opinionated(env, PPO).save(tmp_path / "model")
    model = PPO.load(tmp_path / "model")
    log = reweigh.collect(env, model, rounds=64)
    for each in (model, PPO.load(tmp_path / "model", env)):
        policy = as_policy(each, deterministic=False)
        assert played(policy, log) == pytest.approx(log.propensities, abs=1e-5)


def test_what_a_network_cannot_be_shown_is_refused():
    policy, context = as_policy(opinionated(catalogue(), PPO)), {"x0": 0, "x1": 0}
    five = {"action": [*"abcde"], "c0": range(5), "c1": range(5)}
    with pytest.raises(ValueError, match="5 candidates are on offer, .* places for 4"):
        policy.predict(context, candidates=five)
    with pytest.raises(ValueError, match="needs the column 'c1', but the candidates have"):
        policy.predict(context, candidates={"action": ["a"], "c0": [1]})
    with pytest.raises(ValueError, match="Give them with candidates="):
        policy.predict(context)


def test_one_offer_in_two_orders_has_no_one_answer():
    table = {"round": [0, 0, 1, 1], "action": [*"abba"], "payoff": [1, 0, 1, 0]}
    env = gym.make("reweigh/Offers-v0", data=table, holdout=0)
    model = opinionated(env, PPO)
    with torch.no_grad():
        model.policy.action_net.bias[0] = 100
    assert env.unwrapped.value(model) == 1  # which no policy of the offer alone can earn
    with pytest.raises(ValueError, match="several orders"):
        evaluate(model, reweigh.collect(env, Uniform(2), rounds=50))


def test_a_model_that_plays_empty_places_logs_places_and_is_still_judged():
    env = ENVS["few actions"]()
    model = opinionated(env, PPO)
    with pytest.warns(UserWarning, match="forbids some actions"):
        log = by_callback(model, 64)
    assert log.candidates is None and log.action_labels == (0, 1, 2, 3)
    with pytest.raises(ValueError, match="learned from these rounds"):
        evaluate(model, log)
    found = evaluate(
        model, reweigh.collect(env, Uniform(4), rounds=1000, batch_size=1000), alpha=0.001
    )
    assert found.lower < env.unwrapped.value(model) < found.upper


def test_no_candidates_are_read_from_observations_that_may_not_show_them():
    def doubled():
        return gym.wrappers.TransformObservation(catalogue(), lambda seen: 2 * seen, None)

    assert reweigh.collect(doubled(), Uniform(4), rounds=20).candidates is None
    assert by_callback(opinionated(doubled(), PPO), 64).candidates is None
    two_shops = DummyVecEnv([catalogue, lambda: catalogue(problem_seed=1)])
    assert by_callback(opinionated(two_shops, PPO), 64).candidates is None

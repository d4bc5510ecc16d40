"""stable-baselines3 models in `collect`, by name and a user's own."""

import json

import gymnasium as gym
import numpy as np
import pytest

import reweigh
from reweigh.agents import Uniform
from reweigh.evaluation import evaluate
from reweigh.pipeline.catalog import make_agent
from reweigh.studies import run_study

pytest.importorskip("stable_baselines3")

import torch
from stable_baselines3 import DQN, PPO

from reweigh.integrations import sb3

LINEAR = "reweigh/Linear-v0"


class Sides(reweigh.BanditEnv):
    """Action 2 is forbidden on the left, if `masked`. It breaks down after `lifetime` rounds."""

    def __init__(self, masked=False, lifetime=np.inf):
        super().__init__(3, 1)
        self.masked, self.lifetime = masked, lifetime

    def sample_contexts(self, n, rng):
        self.lifetime -= n
        if self.lifetime < 0:
            raise RuntimeError("broken")
        return rng.uniform(-1, 1, (n, 1))

    def mean_rewards(self, contexts):
        return contexts * [-1, 1, 0.5]

    def allowed_actions(self, contexts):
        return np.c_[np.ones((len(contexts), 2)), contexts > 0] if self.masked else None


def played(name, env, rounds, seed=0, **settings):
    model = make_agent(name, env, seed, **settings)
    return model, reweigh.collect(env, model, rounds=rounds, seed=seed)


@pytest.mark.parametrize(
    ("name", "env_id", "settings"),
    [
        ("ppo", LINEAR, {}),
        ("ppo", "reweigh/Quadratic-v0", {}),
        ("a2c", "reweigh/Quadratic-v0", {}),
        ("dqn", LINEAR, {"n_envs": 16}),
    ],
)
def test_an_agent_by_name_learns_in_exactly_the_rounds_asked_for(name, env_id, settings):
    env = gym.make(env_id).unwrapped
    model, log = played(name, env, 5001, **settings)
    assert len(log) == 5001 and log.shared_draws == (name == "dqn")
    assert log.probabilities.min() >= 0.05 / env.n_actions
    chance = env.value("uniform")
    assert env.value(sb3.as_policy(model)) - chance > 0.8 * (env.optimal_value - chance)
    with pytest.raises(ValueError, match="learned from these rounds"):
        evaluate(sb3.as_policy(model), log[4000:])


def test_importance_weighting_is_unbiased_where_the_plain_mean_is_not():
    env, weighted, plain = gym.make(LINEAR).unwrapped, [], []
    for seed in range(4):
        _, log = played("ppo", env, 1536, seed, learning_rate=0.01, floor=0.05)
        weighted.extend(log.rewards / log.propensities / env.n_actions)
        plain.extend(log.rewards)
    error = np.std(weighted) / np.sqrt(len(weighted))
    assert abs(np.mean(weighted) - env.value("uniform")) < 3.5 * error
    assert np.mean(plain) - env.value("uniform") > 10 * error


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_seed_gives_one_log_and_leaves_the_global_generators_alone(name):
    before = torch.get_rng_state()
    first, again, other = (played(name, gym.make(LINEAR), 300, seed)[1] for seed in (0, 0, 1))
    assert torch.equal(torch.get_rng_state(), before)
    assert np.array_equal(first.probabilities, again.probabilities)
    assert np.array_equal(first.rewards, again.rewards)
    assert not np.array_equal(first.actions, other.actions)


@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize(
    "make",
    [Sides, lambda: Sides.vector(4), lambda: gym.vector.SyncVectorEnv([Sides] * 4)],
    ids=["single", "native", "next-step"],
)
def test_a_users_model_trains_on_any_env_and_gets_its_own_back(algorithm, make, tmp_path):
    settings = {"n_steps": 8, "batch_size": 8} if algorithm is PPO else {"learning_starts": 8}
    model, env = algorithm("MlpPolicy", Sides(), **settings), make()
    own, weights = model.get_env(), model.policy.parameters_to_vector()
    log = reweigh.collect(env, model, rounds=51, out=tmp_path / "log.parquet")
    assert len(log) == 51 and log.shared_draws == (algorithm is DQN and hasattr(env, "num_envs"))
    assert np.array_equal(log.rewards, log.contexts[:, 0] * np.array([-1, 1, 0.5])[log.actions])
    assert not np.array_equal(model.policy.parameters_to_vector(), weights)
    assert model.get_env() is own
    model.learn(16, reset_num_timesteps=False).save(tmp_path / "model")


def test_a_full_last_rollout_is_learned_from():
    model, log = played("ppo", gym.make(LINEAR), 512, n_epochs=1)
    assert model._n_updates == 2 and log.batches.tolist() == [0] * 256 + [1] * 256


def test_masks_need_the_maskable_agent():
    _, log = played("maskable-ppo", Sides(masked=True), 40, floor=0.3)
    assert np.array_equal(log.masks[:, 2], log.contexts[:, 0] > 0)
    assert np.array_equal(log.probabilities >= 0.3, log.masks)
    with pytest.raises(ValueError, match="maskable-ppo"):
        played("ppo", Sides(masked=True), 40)


def test_the_rounds_before_an_error_are_kept():
    with pytest.raises(RuntimeError, match="broken") as caught:
        played("a2c", Sides(lifetime=21), 100)
    assert len(caught.value.partial_log) >= 20


def test_a_callback_gets_blocks_that_end_at_each_look_and_may_stop_the_play():
    class Stop(reweigh.Callback):
        every = 50

        def on_rounds(self, block):
            sizes.append(len(block))
            return sum(sizes) >= 100

    env, sizes = gym.make(LINEAR), []
    log = reweigh.collect(env, make_agent("ppo", env, 0), rounds=999, callbacks=[Stop()])
    assert sizes == [50, 50] and len(log) == 100


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("ppo", {"beta": 1}, "no setting 'beta'"),
        ("ppo", {"seed": 1}, "no setting 'seed'"),
        ("ppo", {"n_epochs": "many"}, "n_epochs"),
        ("ppo", {"batch_size": 1}, "batch_size"),
        ("ppo", {"policy_kwargs": 3}, "policy_kwargs"),
        ("ppo", {"policy": "Other"}, "Other"),
        ("a2c", {"learning_rate": -1}, "learning_rate"),
        ("a2c", {"floor": 0.5}, "at most 0.333"),
        ("a2c", {"n_envs": 4}, "n_envs must be 1"),
        ("dqn", {"exploration_final_eps": 2}, "exploration_final_eps"),
    ],
)
def test_a_bad_setting_is_named(name, settings, named):
    with pytest.raises(ValueError, match=named):
        make_agent(name, Sides(), 0, **settings)


def test_a_wrong_env_is_named():
    with pytest.raises(ValueError, match="CartPole-v1 is a multi-step env"):
        played("ppo", gym.make("CartPole-v1"), 10)
    with pytest.raises(ValueError, match="made for another env than reweigh/Linear-v0"):
        reweigh.collect(gym.make(LINEAR), make_agent("ppo", Sides(), 0), rounds=10)


def test_a_model_on_the_cpu_starts_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda *_: pytest.fail("a GPU was started"))
    env = gym.make("reweigh/Linear-v0")
    assert len(reweigh.collect(env, make_agent("a2c", env, 0), rounds=16)) == 16


def test_callbacks_hear_how_the_model_plays_and_what_it_loses():
    class Listener(reweigh.Callback):
        def on_start(self, stage, total, config):
            heard.append(config)

        def on_step(self, stage, record):
            heard.append(record)

    heard, env = [], gym.make("reweigh/Linear-v0")
    reweigh.collect(env, make_agent("ppo", env, 0), rounds=600, callbacks=[Listener()])
    config, *updates = heard
    assert (config["num_envs"], config["floor"]) == (16, 0.01)
    settings = json.loads(json.dumps(config["agent_settings"]))
    assert (settings["n_steps"], settings["clip_range"], settings["gamma"]) == (16, 0.2, 0)
    assert [update["round"] for update in updates] == [256, 512]
    assert all(update["train/value_loss"] > 0 for update in updates)


def test_a_grids_batch_size_is_the_rounds_between_updates(tmp_path):
    agents = ["ppo", "a2c", {"name": "ppo", "batch_size": 20, "minibatch_size": 5}]
    grid = {"envs": "linear", "agents": agents, "batch_size": [1, 12], "learners": [], "rounds": 40}
    table = run_study(grid, out=tmp_path, seeds=1, jobs=1, keep_logs=True).table
    assert table["batch_size"].tolist() == [1, 12, 1, 12, 20]
    for size, name in zip(table["batch_size"], table["log"], strict=True):
        log = reweigh.read_log(tmp_path / name)
        assert log.batches.tolist() == [row // size for row in range(40)]
        assert np.isfinite(log.probabilities).all()


def test_a_log_that_repeats_a_models_training_contexts_is_warned_of():
    env = gym.make(LINEAR)
    model, _ = played("a2c", env, 64)
    same, other = (reweigh.collect(env, Uniform(5), rounds=200, seed=seed) for seed in (0, 1))
    assert "same env and seed" in str(evaluate(model, same).warnings)
    assert "same env and seed" not in str(evaluate(model, other).warnings)

"""Models whose action is a number: the log has the law of what was played."""

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import reweigh

sb3 = pytest.importorskip("stable_baselines3")

import torch  # noqa: E402
from stable_baselines3.common.noise import NormalActionNoise  # noqa: E402

from reweigh.evaluation import evaluate  # noqa: E402
from reweigh.integrations.sb3 import LogCallback, as_policy  # noqa: E402
from reweigh.pipeline.catalog import make_agent  # noqa: E402

LOW, HIGH, ROUNDS = -0.7, 1.3, 1600


class Echoed(gym.Env):
    """It has one context, and pays the very number that it is given."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(LOW, HIGH, (1,))

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), action.item(), True, False, {}


def standing(name, **settings):
    """A model that never trains, and the normal that it draws from."""
    env = sb3.common.vec_env.DummyVecEnv([Echoed] * 16)
    if name == "SAC":
        settings = {"gradient_steps": 0, "learning_starts": 0, "buffer_size": 99} | settings
        model = sb3.SAC("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [4]}, **settings)
        mean, log_deviation, _ = model.actor.get_action_dist_params(torch.ones(1, 1))
        return model, stats.norm(mean.item(), log_deviation.exp().item())
    steps = {"n_steps": 50} | ({"n_epochs": 1, "batch_size": 800} if name == "PPO" else {})
    model = getattr(sb3, name)("MlpPolicy", env, learning_rate=0, seed=0, **steps, **settings)
    return model, stats.norm(model.predict([1.0], deterministic=True)[0].item(), 1)


@pytest.mark.parametrize("floor", [0, 0.6])
@pytest.mark.parametrize("name", ["PPO", "A2C", "SAC"])
def test_the_logged_law_is_that_of_the_draws(name, floor):
    model, normal = standing(name)
    model.learn(ROUNDS, callback=(recorder := LogCallback(floor)))
    log = recorder.log
    played, edges = log.actions, np.linspace(LOW, HIGH, 9)
    assert log.action_range == (LOW, HIGH)
    assert played.tolist() == log.rewards.tolist()
    if name == "SAC":
        own = normal.pdf(np.arctanh(played - 0.3)) / (1 - (played - 0.3) ** 2)
        cells, tails = np.diff([0, *normal.cdf(np.arctanh(edges[1:-1] - 0.3)), 1]), [0, 0]
    else:
        own, cells = normal.pdf(played), np.diff(normal.cdf(edges))
        tails = [normal.cdf(LOW), normal.sf(HIGH)]
    bounds, tails = (
        [played == np.float32(end) for end in (LOW, HIGH)],
        (1 - floor) * np.array(tails),
    )
    expected = np.select(bounds, tails, (1 - floor) * own + floor / 2)
    assert log.propensities == pytest.approx(expected, rel=1e-4)
    counts = [*np.histogram(played[~np.any(bounds, axis=0)], edges)[0], *np.sum(bounds, axis=1)]
    chances = np.append((1 - floor) * cells + floor / 8, tails)
    assert stats.chisquare(np.compress(chances, counts), ROUNDS * chances[chances > 0])[1] > 1e-3
    frozen = as_policy(model, deterministic=False).probabilities([[1.0]])[0]
    assert frozen[:100].reshape(4, -1).sum(axis=1) == pytest.approx(cells.reshape(4, 2).sum(axis=1))


def test_sac_is_uniform_at_first_and_has_a_density_where_it_saturates():
    model, _ = standing("SAC", learning_starts=32)
    model.actor.mu.bias.data += 30
    model.learn(64, callback=(recorder := LogCallback()))
    assert recorder.log.propensities[:32] == pytest.approx(0.5)
    assert recorder.log.actions[32:] == pytest.approx(HIGH)
    assert recorder.log.propensities[32:].min() > 1e5


def test_noise_with_no_known_law_is_refused():
    noise = NormalActionNoise(np.zeros(1), np.ones(1))
    for (model, _), name in [
        (standing("PPO", use_sde=True), "gSDE"),
        (standing("SAC", action_noise=noise), "action_noise"),
    ]:
        with pytest.raises(ValueError, match=name):
            model.learn(16, callback=LogCallback())


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_model_by_name_plays_the_envs_units_and_is_judged(name, tmp_path):
    env = gym.make("reweigh/Dose-v0", n_features=1, noise=0)
    model = make_agent(name, env, 0)
    log = reweigh.collect(env, model, rounds=1500, out=tmp_path / "log.parquet")
    assert log.rewards == pytest.approx(env.unwrapped.mean_rewards(log.contexts, log.actions))
    inside = (log.actions > 0) & (log.actions < 100)
    assert np.mean(inside / log.propensities) == pytest.approx(100, rel=0.25)
    assert log.regrets[-300:].mean() < log.regrets[:300].mean() - 0.1
    trial = reweigh.collect(env, reweigh.agents.Uniform(action_range=(0, 100)), rounds=4000, seed=1)
    found = evaluate(model, trial, alpha=0.01)
    assert found.lower < env.unwrapped.value(model) < found.upper

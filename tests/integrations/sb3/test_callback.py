"""LogCallback and as_policy, under an ordinary `model.learn`."""

import math

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reweigh
from reweigh.evaluation import evaluate
from reweigh.models.observations import one_hot

pytest.importorskip("stable_baselines3")

import torch
from sb3_contrib import TRPO, MaskablePPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    CheckpointCallback,
    EvalCallback,
    EveryNTimesteps,
)
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from reweigh.integrations.sb3 import LogCallback, as_policy
from reweigh.integrations.sb3._draws import FlooredDistribution

pytestmark = pytest.mark.filterwarnings("ignore:.*Monitor")


class Shop(reweigh.BanditEnv):
    """Without noise, so a reward gives away the context and the action that earned it."""

    def __init__(self, masked=False):
        super().__init__(action_labels=["a", "b", "c"], feature_names=["age", "spend"])
        self.masked = masked

    def sample_contexts(self, n, rng):
        return 100 + 10 * rng.uniform(-1, 1, (n, 2))

    def mean_rewards(self, contexts):
        return 5 + (contexts - 100) / 10 @ [[1, -1, 0], [0, 0, 1]]

    def allowed_actions(self, contexts):
        return np.c_[np.ones((len(contexts), 2)), contexts[:, 0] > 100] if self.masked else None


class Stop(BaseCallback):
    def __init__(self, steps, error=None):
        super().__init__()
        self.steps, self.error = steps, error

    def _on_step(self):
        if self.n_calls == self.steps and self.error:
            raise self.error
        return self.n_calls < self.steps


def shops(count=1, normalize=False, masked=False):
    envs = DummyVecEnv([lambda: Shop(masked)] * count)
    return VecNormalize(envs) if normalize else envs


def small(algorithm, env, policy="MlpPolicy", **settings):
    own = {
        A2C: {"n_steps": 4},
        DQN: {"learning_starts": 64, "buffer_size": 4096, "exploration_final_eps": 0.01},
    }.get(algorithm, {"n_steps": 8, "batch_size": 8 * getattr(env, "num_envs", 1), "n_epochs": 4})
    common = {"seed": 0, "learning_rate": 0.02, "policy_kwargs": {"net_arch": [8]}}
    return algorithm(policy, env, **common | own | settings)


def logged(model, rounds, floor=None):
    recorder = LogCallback(floor)
    model.learn(rounds, callback=recorder)
    return recorder.log


def assert_rows_belong_together(log):
    means = Shop().mean_rewards(log.contexts)
    earned = means[np.arange(len(log)), log.actions]
    assert log.rewards == pytest.approx(earned, abs=1e-5)
    best = np.where(True if log.masks is None else log.masks, means, -np.inf).max(axis=1)
    assert log.regrets == pytest.approx(best - earned)


def assert_played_as_logged(log):
    """By action and by size of probability. Rounds that share a coin are summed first."""
    surprise = np.eye(log.n_actions)[log.actions] - log.probabilities
    for low, high in [(0, 0.1), (0.1, 0.5), (0.5, 1)]:
        inside = (log.probabilities > low) & (log.probabilities <= high)
        variance = (inside * log.probabilities * (1 - log.probabilities)).sum(axis=0)
        if log.shared_draws:
            sums = [np.bincount(log.batches, column) for column in (inside * surprise).T]
            variance = np.maximum(variance, np.square(sums).sum(axis=1))
        assert (np.abs((inside * surprise).sum(axis=0)) <= 4 * np.sqrt(variance) + 1).all()


@pytest.mark.parametrize("floor", [None, 0.08])
@pytest.mark.parametrize("algorithm", [PPO, A2C, DQN, MaskablePPO])
def test_the_log_is_what_was_played_and_the_model_learns(algorithm, floor):
    masked = algorithm is MaskablePPO
    often = {"train_freq": 1} if algorithm is DQN else {}
    model = small(algorithm, shops(16, normalize=True, masked=masked), **often)
    log = logged(model, 3072, floor)
    assert (len(log), log.has_masks, log.shared_draws) == (3072, masked, algorithm is DQN)
    assert (log.action_labels, log.feature_names) == (("a", "b", "c"), ("age", "spend"))
    assert_rows_belong_together(log)
    assert_played_as_logged(log)
    allowed = log.masks if masked else np.ones((len(log), 3), dtype=bool)
    assert (log.probabilities[~allowed] == 0).all()
    assert (log.probabilities[allowed].min() >= 0.08) == bool(floor)
    truth = Shop(masked)
    chance = truth.value("uniform")
    assert truth.value(as_policy(model)) - chance > 0.75 * (truth.optimal_value - chance)
    if floor:
        estimate = evaluate("uniform", log, method="ips", alpha=0.001)
        assert estimate.lower < chance < estimate.upper


def test_dqn_is_uniform_in_its_warm_up_and_then_spreads_epsilon_over_all_actions():
    rates = {"exploration_initial_eps": 0.3, "exploration_final_eps": 0.3}
    log = logged(small(DQN, Shop(), learning_starts=10, **rates), 40)
    assert log.probabilities[:10] == pytest.approx(np.full((10, 3), 1 / 3))
    assert np.sort(log.probabilities[10:]) == pytest.approx(np.tile([0.1, 0.1, 0.8], (30, 1)))
    assert not log.shared_draws


def test_each_step_of_parallel_dqn_is_a_batch_and_each_rollout_of_ppo():
    assert logged(small(DQN, shops(2)), 16).batches.tolist() == np.repeat(range(8), 2).tolist()
    assert logged(small(PPO, shops(2)), 32).batches.tolist() == [0] * 16 + [1] * 16


def test_dqns_random_actions_are_not_the_envs_own_random_numbers():
    class Sorted(reweigh.BanditEnv):
        def sample_contexts(self, n, rng):
            return rng.integers(2, size=(n, 1))

        def mean_rewards(self, contexts):
            return np.c_[1 - contexts, contexts]

    log = logged(small(DQN, Sorted(), learning_starts=400), 400)
    assert log.rewards.mean() == pytest.approx(0.5, abs=4 * 0.5 / 20)


def test_logging_does_not_change_what_ppo_learns():
    weights = []
    for recorder in (None, LogCallback()):
        model = small(PPO, shops(2))
        model.learn(32, recorder).learn(32, recorder, reset_num_timesteps=False)
        weights.append(model.policy.parameters_to_vector())
    assert np.array_equal(*weights)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_the_log_grows_over_calls_even_after_an_early_stop(algorithm, normalize):
    model, recorder = small(algorithm, shops(2, normalize)), LogCallback(0.05)
    model.learn(16, recorder)
    first = recorder.log
    model.learn(16, [recorder, Stop(3)])
    model.learn(16, recorder, reset_num_timesteps=False)
    assert (len(first), len(recorder.log)) == (16, 38)
    assert np.array_equal(recorder.log.contexts[:16], first.contexts)
    assert_rows_belong_together(recorder.log)


def test_ppo_trains_on_the_floored_distribution_that_it_sampled():
    class Ratios(BaseCallback):
        def _on_step(self):
            step = self.locals
            actions = torch.as_tensor(step["actions"])
            _, trained_on, _ = self.model.policy.evaluate_actions(step["obs_tensor"], actions)
            seen.extend(trained_on.exp().tolist())
            return True

    seen, recorder = [], LogCallback(0.2)
    small(PPO, shops(4, normalize=True)).learn(128, [recorder, Ratios()])
    assert seen == pytest.approx(recorder.log.propensities, rel=1e-5)


@given(
    st.lists(st.tuples(st.floats(-200, 200), st.booleans()), min_size=1, max_size=8),
    st.floats(1e-6, 0.999),
)
def test_a_floored_distribution_is_the_mixture_over_allowed_actions(pairs, share):
    logits, allowed = map(np.array, zip(*pairs, strict=True))
    allowed[0], floor = True, share / len(pairs)
    floored = FlooredDistribution(len(pairs), floor)
    floored.proba_distribution(torch.tensor(logits[None], dtype=torch.float32))
    floored.apply_masking(allowed[None])
    weights = np.exp(logits - logits[allowed].max(), where=allowed, out=np.zeros(len(pairs)))
    wanted = (1 - floor * allowed.sum()) * weights / weights.sum() + floor * allowed
    got = floored.distribution.probs[0].numpy()
    assert got == pytest.approx(wanted, abs=1e-4)
    assert (got[allowed] >= floor).all() and (got[~allowed] == 0).all()


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_floor_leaves_no_trace_on_the_model_or_its_checkpoints(algorithm, error, tmp_path):
    model, recorder = small(algorithm, shops()), LogCallback(0.1)
    own = getattr(model.policy, "action_dist", None)
    try:
        model.learn(64, [recorder, CheckpointCallback(5, tmp_path, "during"), Stop(7, error)])
    except KeyboardInterrupt:
        assert error
    assert len(recorder.log) == 7
    assert type(model) is algorithm and getattr(model.policy, "action_dist", None) is own
    model.save(tmp_path / "after")
    for name in ("during_5_steps", "after"):
        assert vars(algorithm.load(tmp_path / name)).keys() >= {"policy", "num_timesteps"}
        assert b"reweigh" not in (tmp_path / f"{name}.zip").read_bytes()


@pytest.mark.parametrize(
    ("space", "policy"),
    [
        (gym.spaces.Discrete(4), "MlpPolicy"),
        (gym.spaces.Box(0, 255, (5, 6, 3), np.uint8), "MlpPolicy"),
        (
            gym.spaces.Dict(z=gym.spaces.Discrete(3), a=gym.spaces.Box(0, 1, (2,))),
            "MultiInputPolicy",
        ),
    ],
)
def test_any_observation_is_logged_whole_and_can_be_served_again(space, policy):
    class Showing(gym.Env):
        observation_space, action_space = space, gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.shown = space.sample()
            return self.shown, {}

        def step(self, action):
            played.append(gym.spaces.flatten(space, self.shown))
            return self.shown, float(action), True, False, {}

    played = []
    space.seed(0)
    model = small(PPO, Showing(), policy)
    logged(model, 16)
    frozen, played[:] = as_policy(model, deterministic=False), []
    for log in (logged(model, 8), reweigh.collect(Showing(), model, rounds=8)):
        flat = log.contexts
        if isinstance(space, gym.spaces.Dict):  # a Dict's Discrete is logged as a category
            flat = one_hot(flat, log.feature_names, flat.categories)
        assert np.array_equal(flat, played[:8]) and log.regrets is None
        if len(played) == 16:
            assert frozen.probabilities(log.contexts) == pytest.approx(log.probabilities, abs=1e-6)
        del played[:8]


def test_what_cannot_be_logged_exactly_is_refused_by_name():
    class MyPPO(PPO):
        pass

    class Jittery(ActorCriticPolicy):
        def forward(self, obs, deterministic=False):
            return super().forward(obs + 1)

    class Noise(torch.nn.Module):
        def forward(self, values):
            return values + 100 * torch.randn_like(values)

    noisy = {"policy_kwargs": {"net_arch": [8], "activation_fn": Noise}}
    for model, named in [
        (TRPO("MlpPolicy", Shop()), "TRPO is not supported"),
        (MyPPO("MlpPolicy", Shop()), "MyPPO is not supported"),
        (small(PPO, Shop(), Jittery), "Jittery.forward"),
        (small(PPO, Shop(), **noisy), "answers differently"),
        (small(DQN, Shop(), **noisy), "answers differently"),
        (small(PPO, gym.make("CartPole-v1")), "CartPole-v1 is a multi-step env"),
        (small(PPO, gym.make("Pendulum-v1")), "multi-step"),
    ]:
        with pytest.raises(ValueError, match=named):
            logged(model, 8)


def test_misuse_of_the_callback_is_explained():
    with pytest.raises(ValueError, match="floor"):
        LogCallback(-0.1)
    with pytest.raises(ValueError, match="nothing is logged yet"):
        _ = LogCallback().log
    with pytest.raises(ValueError, match="at most 0.333"):
        logged(small(PPO, Shop()), 8, floor=0.4)
    with pytest.warns(UserWarning, match="forbids some actions"):
        logged(small(PPO, Shop(masked=True)), 8)
    env, recorder = Shop(), LogCallback()
    with pytest.raises(ValueError, match="env of its own"):
        small(PPO, env).learn(8, [recorder, EvalCallback(env)])
    small(PPO, env).learn(8, recorder)
    with pytest.raises(ValueError, match="make a new one"):
        small(PPO, gym.make("reweigh/Linear-v0")).learn(8, recorder)


@pytest.mark.parametrize("algorithm", [PPO, DQN, MaskablePPO])
def test_a_policy_plays_as_its_model_did_when_it_was_made(algorithm, tmp_path):
    env = shops(4, normalize=True)
    model = small(algorithm, env).learn(128)
    contexts = Shop().sample_contexts(200, np.random.default_rng(0))
    wanted = np.array(["a", "b", "c"])[
        model.predict(env.normalize_obs(contexts), deterministic=True)[0]
    ]
    policy = as_policy(model)
    model.save(tmp_path / "model")
    loaded = as_policy(algorithm.load(tmp_path / "model"), vec_normalize=env)
    model.learn(128)
    assert np.array_equal(policy.predict(contexts), wanted)
    assert np.array_equal(policy.predict({"spend": contexts[:, 1], "age": contexts[:, 0]}), wanted)
    assert np.array_equal(loaded.probabilities(contexts), policy.probabilities(contexts))
    for each in (policy, as_policy(model, deterministic=False)):
        masked = each.probabilities(contexts, [0, 1, 1])
        assert (masked[:, 0] == 0).all() and masked.sum(axis=1) == pytest.approx(1)
    with pytest.raises(ValueError, match=r"shape \(rows, 2\)"):
        policy.probabilities(np.ones((3, 5)))
    with pytest.raises(ValueError, match="row 1: a context is missing"):
        policy.probabilities([[1, 2], [np.nan, 2]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_loaded_model_warns_only_if_it_lost_its_normalisation(algorithm, tmp_path):
    for name in ("scaled", "raw"):
        small(algorithm, shops(normalize=name == "scaled")).learn(8).save(tmp_path / name)
    with pytest.warns(UserWarning, match="vec_normalize="):
        as_policy(algorithm.load(tmp_path / "scaled"))
    as_policy(algorithm.load(tmp_path / "scaled"), vec_normalize=False)
    as_policy(algorithm.load(tmp_path / "raw"))


@pytest.mark.filterwarnings("ignore:This model has no env")
@pytest.mark.parametrize("in_dict", [False, True])
@pytest.mark.parametrize("shape", [(5, 6, 3), (3, 5, 6), (5, 6, 1)])
def test_a_loaded_model_reads_images_as_its_env_showed_them(shape, in_dict, tmp_path):
    image = gym.spaces.Box(0, 255, shape, np.uint8)
    space = gym.spaces.Dict(photo=image, size=gym.spaces.Discrete(2)) if in_dict else image

    class Images(gym.Env):
        observation_space, action_space = space, gym.spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            return space.sample(), {}

        def step(self, action):
            return space.sample(), 0.0, True, False, {}

    class Flat(BaseFeaturesExtractor):
        def __init__(self, seen):
            super().__init__(seen, math.prod(shape))

        def forward(self, seen):
            return (seen["photo"] if in_dict else seen).flatten(1)

    space.seed(0)
    policy = "MultiInputPolicy" if in_dict else "MlpPolicy"
    model = small(A2C, Images(), policy, policy_kwargs={"features_extractor_class": Flat})
    contexts = logged(model, 8).contexts
    model.save(tmp_path / "model")
    loaded, wanted = A2C.load(tmp_path / "model"), as_policy(model, deterministic=False)
    for stated in (None, space):
        given = as_policy(loaded, deterministic=False, observation_space=stated)
        assert given.probabilities(contexts) == pytest.approx(wanted.probabilities(contexts))


class Meddler(BaseCallback):
    def __init__(self, act, at=None):
        super().__init__()
        self.act, self.at = act, at

    def _on_training_start(self):
        if self.at == 0:
            self.act(self)

    def _on_step(self):
        if self.at in (None, self.n_calls):
            self.act(self)
        return True


@pytest.mark.parametrize("at", [0, 5])
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("bare", [False, True])
def test_a_callback_that_plays_the_training_env_ends_the_log(bare, first, at):
    env, recorder = Shop(), LogCallback()
    meddler = Meddler(lambda it: evaluate_policy(it.model, env if bare else it.training_env, 1), at)
    with pytest.raises(ValueError, match="another callback has played the training env"):
        small(PPO, env).learn(16, [meddler, recorder] if first else [recorder, meddler])
    assert "reset" not in vars(env)
    if at:
        assert len(recorder.log) == at
        assert_rows_belong_together(recorder.log)


def test_an_evaluation_between_two_calls_of_learn_does_no_harm():
    env, recorder = Shop(), LogCallback()
    model = small(PPO, env).learn(8, recorder)
    evaluate_policy(model, env, 1)
    model.learn(8, recorder, reset_num_timesteps=False)
    assert_rows_belong_together(recorder.log)


def test_a_callback_that_would_miss_steps_is_refused():
    class EveryOther(CallbackList):
        def _on_step(self):
            return self.n_calls % 2 or super()._on_step()

    for sometimes in (EveryNTimesteps(4, LogCallback()), EveryOther([LogCallback()])):
        model = small(PPO, Shop())
        with pytest.raises(ValueError, match="must have every step"):
            model.learn(8, sometimes)
        assert type(model) is PPO


def test_what_other_callbacks_change_after_a_step_is_not_logged():
    def meddle(callback):
        callback.model.exploration_rate = 0.9
        callback.locals["rewards"] += 100

    rates = {"exploration_initial_eps": 0.03, "exploration_final_eps": 0.03}
    recorder, second = LogCallback(), LogCallback()
    small(DQN, Shop(), learning_starts=4, **rates).learn(40, [second, Meddler(meddle), recorder])
    assert np.sort(recorder.log.probabilities[4:]) == pytest.approx(
        np.tile([0.01, 0.01, 0.98], (36, 1))
    )
    assert np.array_equal(second.log.probabilities, recorder.log.probabilities)
    assert_rows_belong_together(recorder.log)


def test_dqns_floor_is_in_no_checkpoint(tmp_path):
    model = small(DQN, Shop(), learning_starts=0)
    recorder = LogCallback(0.2)
    model.learn(40, [recorder, CheckpointCallback(30, tmp_path, "during")])
    assert recorder.log.probabilities.min() == pytest.approx(0.2)
    assert DQN.load(tmp_path / "during_30_steps").exploration_rate == 0.01


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_floor_is_off_after_another_callback_fails_to_start(algorithm):
    weights = []
    for floor in (None, 0.3):
        model = small(algorithm, env := Shop())
        with pytest.raises(ZeroDivisionError):
            model.learn(8, [LogCallback(floor), Meddler(lambda _: 1 / 0, at=0)])
        weights.append(model.learn(80).policy.parameters_to_vector())
        assert type(model) is algorithm and "reset" not in vars(env)
    assert np.array_equal(*weights)


def test_a_model_is_not_scored_on_the_rounds_that_it_played():
    model, recorder = small(PPO, shops(8, normalize=True)), LogCallback(0.05)
    model.learn(256, recorder)
    policy = as_policy(model)
    model.learn(256, recorder, reset_num_timesteps=False)
    with pytest.raises(ValueError, match=r"log\[256:\]"):
        evaluate(policy, recorder.log)
    estimate = evaluate(policy, recorder.log[256:], alpha=0.001)
    assert estimate.lower < Shop().value(policy) < estimate.upper


def test_our_own_callbacks_follow_and_may_stop_the_training():
    class Enough(reweigh.Callback):
        every = 6

        def on_rounds(self, block):
            ends.append(block.first_round + len(block))
            return ends[-1] >= 12

    ends = []
    recorder = LogCallback(callbacks=[Enough()])
    small(PPO, shops(2)).learn(1000, recorder)
    assert {6, 12} <= set(ends) and len(recorder.log) == 12


@pytest.mark.parametrize(
    "name", ["Linear", "Logistic", "MultiArmed", "Quadratic", "Margin", "Wheel", "Digits"]
)
@pytest.mark.filterwarnings("error")
def test_our_envs_pass_sb3s_checker(name):
    assert check_env(gym.make(f"reweigh/{name}-v0").unwrapped) is None


@pytest.mark.parametrize("scale", [1, 100])
def test_regrets_are_logged_only_in_the_rewards_units(scale):
    env = gym.wrappers.TransformReward(gym.make("reweigh/Linear-v0"), lambda paid: scale * paid)
    recorder = LogCallback()
    A2C("MlpPolicy", env, seed=0).learn(10, callback=recorder)
    assert (recorder.log.regrets is not None) == (scale == 1)


def test_the_model_its_env_and_the_users_list_are_left_as_they_are():
    def look(callback):
        assert type(callback.model) is PPO and callback.training_env is envs
        callback.locals["rewards"] += 100

    envs, recorder = shops(2, normalize=True), LogCallback()
    judge = EvalCallback(shops(normalize=True), n_eval_episodes=1, eval_freq=4, verbose=0)
    inner = CallbackList(own := [judge, recorder])
    outer = CallbackList([meddler := Meddler(look), inner])
    small(PPO, envs).learn(32, outer)
    assert (outer.callbacks, inner.callbacks, own) == ([meddler, inner], own, [judge, recorder])
    assert len(recorder.log) == 32 and "reset" not in vars(envs.unwrapped.envs[0])
    assert_rows_belong_together(recorder.log)


def test_one_of_our_own_callbacks_cannot_play_the_training_env_either():
    class Playing(reweigh.Callback):
        every = 3

        def on_rounds(self, block):
            env.reset()

    env, recorder = Shop(), LogCallback(callbacks=[Playing()])
    with pytest.raises(ValueError, match="another callback has played the training env"):
        small(PPO, env).learn(16, recorder)
    assert_rows_belong_together(recorder.log)

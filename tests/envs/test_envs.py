import warnings

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.utils.env_checker import check_env
from stubs import Always

import reweigh
from reweigh.agents import EpsilonGreedy, Uniform

TABLE = {"data": [[0, 1], [0, 1], [0, 1], [1, 1], [2, 1]], "target": list("aabbc"), "holdout": 0}
NAMES = ["Linear", "Logistic", "MultiArmed", "Quadratic", "Margin", "Wheel", "Digits", "Table"]
NAMES += ["Drift"]


def make(name, maker=gym.make, **settings):
    return maker(f"reweigh/{name}-v0", **(TABLE if name == "Table" else {}) | settings)


class Shop(reweigh.BanditEnv):
    def sample_contexts(self, n, rng):
        return rng.uniform(size=(n, 1))

    def mean_rewards(self, contexts):
        return np.column_stack([contexts[:, 0], 1 - contexts[:, 0], np.full(len(contexts), 2)])

    def allowed_actions(self, contexts):
        return np.column_stack([np.ones((len(contexts), 2)), contexts[:, 0] > 0.5])


@pytest.mark.parametrize("name", [*NAMES, "Shop"])
def test_gymnasiums_checker_has_no_complaint(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        env = Shop() if name == "Shop" else make(name)
        check_env(env.unwrapped, skip_render_check=name == "Shop")
        env.reset(seed=0)
        assert env.step(0)[2:4] == (True, False)


@pytest.mark.parametrize("name", NAMES)
def test_the_vector_form_plays_the_same_rounds_and_wastes_no_step(name):
    single, vector = make(name), make(name, gym.make_vec, num_envs=3)
    assert vector.metadata["autoreset_mode"] == gym.vector.AutoresetMode.SAME_STEP
    contexts, _ = vector.reset(seed=5)
    seed = 5
    for _ in range(3):
        assert contexts in vector.observation_space
        following, rewards, *_ = vector.step(np.array([0, 1, 0]))
        for context, action, reward in zip(contexts, (0, 1, 0), rewards, strict=True):
            np.testing.assert_array_equal(single.reset(seed=seed)[0], context)
            assert single.step(action)[1] == reward
            seed = None
        contexts = following


@pytest.mark.parametrize("name", NAMES)
def test_value_and_optimum_match_what_is_played(name):
    env = make(name)
    agent = Uniform(int(env.action_space.n))
    log = reweigh.collect(env, agent, rounds=40_000)
    value, optimum = env.unwrapped.value(agent), env.unwrapped.optimal_value
    assert abs(log.rewards.mean() - value) < 4 * log.rewards.std() / 200
    assert abs(log.regrets.mean() - (optimum - value)) < 4 * log.regrets.std() / 200


@pytest.mark.parametrize(
    ("name", "settings", "first_arm", "optimum"),
    [
        ("Quadratic", {}, 4 / 3, 2),
        ("Margin", {"nu": 2.0}, 0, 1 / 3),
        ("Wheel", {"delta": 0.5}, 1.2, 0.25 * 1.2 + 0.75 * 50),
        ("MultiArmed", {"means": [0.2, 0.7]}, 0.2, 0.7),
        ("Table", {}, 2 / 5, 4 / 5),
    ],
)
def test_truth_equals_hand_worked_values(name, settings, first_arm, optimum):
    env = make(name, **settings).unwrapped
    assert env.value(Always(*np.eye(env.n_actions)[0])) == pytest.approx(first_arm, abs=1e-3)
    assert env.optimal_value == pytest.approx(optimum, abs=1e-3)


@pytest.mark.parametrize("nu", [0.5, 1.0, 3.0])
def test_margin_exponent(nu):
    env = make("Margin", nu=nu).unwrapped
    gaps = np.ptp(env.mean_rewards(env.sample_contexts(40_000, np.random.default_rng(0))), axis=1)
    assert (gaps <= 0.4).mean() == pytest.approx(0.4**nu, abs=4 * 0.5 / 200)


def test_the_problem_seed_alone_sets_the_problem():
    values = [make("Linear", problem_seed=seed).unwrapped.optimal_value for seed in (1, 1, 2)]
    assert values[0] == values[1] != values[2]


def test_a_users_env_has_masks_and_a_truth_that_respects_them():
    env = Shop()
    context, info = env.reset(seed=0)
    assert info["action_mask"].dtype == np.int8
    assert info["action_mask"].tolist() == env.action_masks().tolist() == [1, 1, context[0] > 0.5]
    assert env.optimal_value == pytest.approx(0.5 * 2 + 0.5 * 0.75, abs=4 * 0.65 / 512)
    log = reweigh.collect(Shop.vector(4), EpsilonGreedy(3), rounds=200)
    np.testing.assert_array_equal(log.masks[:, 2], log.contexts[:, 0] > 0.5)
    assert not log.probabilities[~log.masks].any()


def test_every_env_accepts_a_render_mode_of_none():
    class Own(Shop):
        def __init__(self, price=1):
            self.price = price

    class PassesOn(Shop):
        def __init__(self, **settings):
            super().__init__(**settings)

    class Draws(Shop):
        def __init__(self, render_mode=None):
            self.render_mode = render_mode

    for name in NAMES:
        assert make(name, render_mode=None).render_mode is None
        assert make(name, gym.make_vec, render_mode=None).render_mode is None
    for kind in (Shop, Own, PassesOn):
        assert gym.make(gym.envs.registration.EnvSpec("Own-v0", kind), render_mode=None).reset()
        with pytest.raises(TypeError, match="draws nothing"):
            kind(render_mode="rgb_array")
    assert Own(3, render_mode=None).price == 3
    assert Draws(render_mode="ansi").render_mode == "ansi"


def test_kept_back_rows_are_never_served():
    rows = np.arange(40.0)[:, None]
    env = gym.make("reweigh/Table-v0", data=rows, target=np.arange(40) % 2)
    served = set(reweigh.collect(env, Uniform(2), rounds=2000).contexts[:, 0])
    kept_back = np.array(sorted(set(rows[:, 0]) - served))
    assert len(kept_back) == 10
    assert env.unwrapped.holdout_value(Always(0, 1)) == pytest.approx((kept_back % 2).mean())


def test_a_table_from_a_file_equals_the_frame(tmp_path):
    frame = pd.DataFrame({"n": [1, 2, None, 4], "hue": list("rgrg"), "kind": list("xyxy")})
    frame.to_csv(tmp_path / "table.csv", index=False, sep=";")
    logs = [
        reweigh.collect(
            gym.make("reweigh/Table-v0", data=data, target="kind"), Uniform(2), rounds=30
        )
        for data in (frame, str(tmp_path / "table.csv"))
    ]
    assert logs[0].action_labels == logs[1].action_labels == ("x", "y")
    assert logs[0].feature_names == ("n", "n=missing", "hue=g", "hue=r")
    np.testing.assert_array_equal(logs[0].contexts, logs[1].contexts)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Linear", {"n_actions": 0}, "n_actions"),
        ("Linear", {"noise": -1}, "noise"),
        ("Linear", {"n_actions": 2_000_000}, "2,000,000 actions are past the limit"),
        ("MultiArmed", {"n_actions": 10**12}, "past the limit"),
        ("Drift", {"change": "jump"}, "'switch' or 'slide'"),
        ("Margin", {"nu": 0}, "nu"),
        ("MultiArmed", {"means": [0.5, 2]}, r"means in \[0, 1\]"),
        ("Table", {"target": "label"}, "no column 'label'"),
        ("Table", {"target": ["a", None, "a", "b", "b"]}, "row 1: the target is missing"),
        ("Table", {"holdout": 1}, "leaves none"),
    ],
)
def test_bad_settings_are_named(name, settings, message):
    with pytest.raises(ValueError, match=message):
        make(name, **settings)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_users_methods_get_contexts_as_they_sampled_them(shape):
    class Segments(reweigh.BanditEnv):
        def sample_contexts(self, n, rng):
            return rng.integers(3, size=(n, *shape))

        def mean_rewards(self, contexts):
            assert contexts.shape[1:] == shape
            return np.eye(3)[contexts.ravel()]

    log = reweigh.collect(Segments(), Uniform(3), rounds=30)
    np.testing.assert_array_equal(log.rewards, log.actions == log.contexts[:, 0])
    assert Segments().optimal_value == pytest.approx(1)

import json
import string
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from stubs import Interrupt

import reweigh
from reweigh.agents import AutoAgent, Uniform

CUES = np.array([["refund", "invoice"], ["crash", "bug"]])
TEXT = spaces.Text(80, charset=string.printable)


def tickets(n, rng):
    """No two are alike, and one word of each says which of two desks it is for."""
    desks = rng.integers(2, size=n)
    cues, numbers = CUES[desks, rng.integers(2, size=n)], rng.integers(10**6, size=n)
    return [f"about the {cue} in case {at}" for cue, at in zip(cues, numbers, strict=True)], desks


def desks_of(texts):
    return np.array([any(cue in text for cue in CUES[1]) for text in texts], dtype=int)


class Inbox(gym.Env):
    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        mail=spaces.Dict(body=TEXT),
        plan=spaces.Discrete(3, start=1),
        size=spaces.Box(0, 1, (1,)),
        tags=spaces.Sequence(spaces.Discrete(9)),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        (body,), (self.desk,) = tickets(1, rng)
        self.shown = {"mail": {"body": body}, "plan": rng.integers(1, 4)}
        self.shown["size"] = rng.random(1, dtype=np.float32)
        self.shown["tags"] = tuple(rng.integers(9, size=rng.integers(4)))
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == self.desk), True, False, {}


class Desks(reweigh.BanditEnv):
    observation_space = TEXT

    def sample_contexts(self, n, rng):
        return tickets(n, rng)[0]

    def mean_rewards(self, contexts):
        return np.eye(2)[desks_of(contexts)]


class Reader:
    def __init__(self, column):
        self.column = column

    def probabilities(self, contexts):
        return np.eye(2)[desks_of(contexts[self.column])]

    def update(self, contexts, *outcomes):
        desks_of(contexts[self.column])


def tickets_table():
    texts, desks = tickets(200, np.random.default_rng(0))
    return {
        "age": [None, *range(199)],
        "body": texts,
        "city": ["Rome", None] * 100,
        "target": desks,
    }


def table(maker=gym.make, **settings):
    return maker("reweigh/Table-v0", data=tickets_table(), **settings)


def same_rounds(log, other):
    np.testing.assert_equal(log.to_dict(), other.to_dict())


def test_a_log_has_each_part_of_an_observation_as_a_raw_column(tmp_path):
    env, seen = Inbox(), []
    noting = gym.wrappers.TransformObservation(env, lambda o: seen.append(o) or o, None)
    reweigh.collect(noting, Uniform(2), rounds=40, out=tmp_path / "log.parquet")
    contexts, seen = reweigh.read_log(tmp_path / "log.parquet").contexts, seen[::2]
    assert contexts["mail.body"].tolist() == [each["mail"]["body"] for each in seen]
    assert contexts["plan"].tolist() == [str(each["plan"]) for each in seen]
    assert contexts["size"].tolist() == [each["size"][0] for each in seen]
    tags = [tuple(map(int, json.loads(cell))) for cell in contexts["tags"]]
    assert tags == [each["tags"] for each in seen]


@pytest.mark.parametrize(("make", "column"), [(Desks, "text"), (table, "body")])
def test_an_env_of_texts_passes_the_checker_and_knows_its_truth(make, column):
    env = make().unwrapped
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(env, skip_render_check=True)
    assert (env.value(Reader(column)), env.value("uniform"), env.optimal_value) == (1, 0.5, 1)
    assert reweigh.collect(env, Reader(column), rounds=20).rewards.all()


def test_a_table_plays_the_same_rounds_in_bulk_by_steps_and_as_a_vector():
    log = reweigh.collect(table(), Uniform(2), rounds=30, batch_size=3)
    assert log.feature_names == ("body", "city", "age", "age=missing")
    for env in (gym.Wrapper(table()), vector := table(gym.make_vec, num_envs=3)):
        same_rounds(reweigh.collect(env, Uniform(2), rounds=30, batch_size=3), log)
    assert vector.reset(seed=0)[0] in vector.observation_space


@pytest.mark.parametrize(("kind", "column"), [(Inbox, "mail.body"), (Desks, "text")])
def test_gymnasiums_own_vector_env_is_read_too(kind, column):
    log = reweigh.collect(gym.vector.SyncVectorEnv([kind] * 3), Uniform(2), rounds=20)
    np.testing.assert_array_equal(log.rewards, log.actions == desks_of(log.contexts[column]))


@pytest.mark.parametrize("make", [Inbox, table])
def test_a_resumed_run_is_the_unbroken_one(make, tmp_path, monkeypatch):
    monkeypatch.setattr("reweigh.online.collecting.recorder._CHECKPOINT_SECONDS", -1)
    options = {"rounds": 300, "batch_size": 10, "out": tmp_path / "log.parquet"}
    with pytest.raises(KeyboardInterrupt):
        reweigh.collect(make(), AutoAgent(2), **options, callbacks=[Interrupt(70, start=1)])
    unbroken = reweigh.collect(make(), AutoAgent(2), rounds=300, batch_size=10)
    same_rounds(reweigh.read_log(options["out"]), unbroken[:140])
    same_rounds(reweigh.collect(make(), AutoAgent(2), **options, resume=True), unbroken)


def test_stable_baselines3_is_refused_by_name():
    pytest.importorskip("stable_baselines3")
    with pytest.raises(ValueError, match="takes only numbers, and reweigh/Table-v0 shows text"):
        reweigh.studies.run_experiment(
            {"env": "table", "env.data": tickets_table(), "agent": "ppo"}
        )


def test_text_needs_a_space_that_says_so():
    class Unstated(Desks):
        observation_space = reweigh.BanditEnv.observation_space

    with pytest.raises(ValueError, match="state an observation_space with"):
        reweigh.collect(Unstated(), Uniform(2), rounds=5)

"""Each fit traces its module, which takes a second, so a test asks much of each."""

import copy
import pickle
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from command_line import answer
from onnx_service import Service

import reweigh
from reweigh.agents import Deployed
from reweigh.evaluation import compare, empirical_risk, evaluate, learn
from reweigh.studies import run_study

pytest.importorskip("onnxscript")
import torch
from stubs import Always
from torch import nn

from reweigh.integrations.torch import TorchLearner


def small(n_features, n_actions):
    return nn.Sequential(nn.Linear(n_features, 16), nn.ReLU(), nn.Linear(16, n_actions))


def quick(epochs=2):
    return TorchLearner(small, epochs=epochs)


class Residual(nn.Module):
    def __init__(self, n_features, n_actions):
        super().__init__()
        self.first, self.last = nn.Linear(n_features, 16), nn.Linear(16, n_actions)
        self.block = nn.Sequential(nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.1), nn.LayerNorm(16))

    def forward(self, features):
        hidden = self.first(features)
        return self.last(hidden + self.block(hidden)).view(len(features), -1)


class Records(list):
    def on_step(self, stage, record):
        self.append(record)


def customers(rounds, seed=0):
    """The best action turns on the last digits of a large number, and on a category."""
    rng = np.random.default_rng(seed)
    meter, plan = rng.uniform(-5, 5, rounds), rng.choice(["free", "pro"], rounds)
    contexts = {"meter": 3e10 + meter, "plan": plan, "dose": 1e-9 * rng.normal(size=rounds)}
    return contexts, np.where(plan == "free", 0, np.where(abs(meter) < 2.5, 1, 2))


@pytest.fixture(scope="module")
def log():
    (contexts, best), rng = customers(2000), np.random.default_rng(1)
    masks = np.column_stack([np.ones((2000, 2), bool), rng.random(2000) < 0.7])
    chances = masks / masks.sum(axis=1, keepdims=True)
    actions = rng.multinomial(1, chances).argmax(axis=1)
    rewards = (actions == best) + 5.0 * (actions == 2) + rng.normal(0, 0.2, 2000)
    return reweigh.BanditLog(contexts, actions, rewards, chances, masks=masks)


def trained(log, own_seed, seed):
    learner = TorchLearner(Residual, epochs=4, seed=own_seed)
    return learn(log[:1500], learner, scores="dr", costs={2: 5}, seed=seed)


@pytest.fixture(scope="module")
def policy(log):
    return trained(log, None, 3)


def test_it_learns_from_raw_columns_under_masks_and_costs(log, policy):
    contexts, best = customers(1000, seed=5)
    assert (policy.predict(contexts) == best).mean() > 0.93
    assert 2 not in policy.predict(contexts, mask=[1, 1, 0])
    assert compare(policy, log[1500:]).verdict == "better"


def test_its_policy_is_saved_copied_and_served(log, policy, tmp_path):
    contexts, _ = customers(50, seed=5)
    given = policy.probabilities(contexts)
    policy.save(tmp_path / "policy.rwp")
    loaded = reweigh.load_policy(tmp_path / "policy.rwp")
    for twin in loaded, copy.deepcopy(policy), pickle.loads(pickle.dumps(policy)):
        assert np.array_equal(twin.probabilities(contexts), given)
    assert b"test_torch" not in loaded.rule.graph
    with pytest.raises(ValueError, match="learned from"):
        evaluate(loaded, log)
    assert np.array_equal(Service.of(loaded, tmp_path)(contexts, mask=[[1] * 3] * 50)[1], given)
    decider = reweigh.Decider(Deployed(loaded, epsilon=0), seed=0)
    for row in range(5):
        decision = decider.decide({name: column[row] for name, column in contexts.items()})
        assert decision.action == given[row].argmax()


def test_the_seed_alone_fixes_the_network_and_torch_keeps_its_random_state(log, policy):
    state = torch.manual_seed(99).get_state()
    with torch.no_grad():
        assert trained(log, 3, 0).rule.graph == policy.rule.graph
    draws = []
    for seed in 0, 1, 0:
        with pytest.raises(ValueError, match="must return a torch.nn.Module"):
            learn(log, TorchLearner(lambda *_: draws.append(torch.rand(1))), scores="is", seed=seed)
    assert draws[0] == draws[2] != draws[1]
    assert torch.equal(torch.get_rng_state(), state)


# By luck the action of chance 0.1 was played in a fifth of the rounds, which flatters it.
ACTIONS, REWARDS = np.tile([0, 0, 0, 0, 1], 20), np.tile([4.0, 2, 4, 2, 2], 20)
CHANCES, REFERENCE = np.where(ACTIONS, 0.1, 0.9), np.array([0.55, 0.45])


def risk_by_hand(objective, second):
    """Of the policy that gives the second action this chance."""
    weights = np.where(ACTIONS, second, 1 - second) / CHANCES
    terms = REFERENCE[ACTIONS] * weights * REWARDS
    if objective == "self-normalised":
        return -terms.sum() / weights.sum()
    return -terms.mean() + (objective == "variance") * 2 * terms.std(ddof=1) / len(terms) ** 0.5


@pytest.mark.parametrize(
    ("objective", "best"), [("plain", 1), ("self-normalised", 0), ("variance", 0.225)]
)
def test_each_objective_is_the_true_one_and_is_minimised(objective, best):
    grid = np.linspace(0, 1, 1001)
    assert grid[np.argmin([risk_by_hand(objective, each) for each in grid])] == pytest.approx(best)
    log, records = reweigh.BanditLog(None, ACTIONS, REWARDS, propensities=CHANCES), Records()
    settings = {"penalty": 2} if objective == "variance" else {}
    learner = TorchLearner(
        nn.Linear, objective=objective, stochastic=True, holdout=0, learning_rate=0.1, **settings
    )
    policy = learn(log, learner, scores="is", reference=Always(*REFERENCE), callbacks=[records])
    second = policy.probabilities(log.contexts[:1])[0, 1]
    assert second == pytest.approx(best, abs=0.01)
    assert records[-1]["risk_on_all"] == pytest.approx(risk_by_hand(objective, second), abs=1e-6)
    if objective == "plain":
        risk = empirical_risk(policy, log, Always(*REFERENCE))
        assert records[-1]["risk_on_all"] == pytest.approx(risk, abs=1e-6)


@pytest.mark.parametrize("has_units", [False, True])
def test_it_stops_on_later_contexts_or_units_that_it_never_trained_on(has_units):
    rng, seen, records = np.random.default_rng(0), [], Records()
    who, actions = np.tile(np.arange(250), 4), rng.integers(2, size=1000)
    contexts = np.column_stack([who, rng.normal(size=(1000 if has_units else 250, 8))[who]])
    contexts[:, 1] += has_units * rng.normal(size=1000)
    units = {"unit": who} if has_units else {}
    log = reweigh.BanditLog(contexts, actions, rng.normal(size=1000), [[0.5, 0.5]] * 1000, **units)

    def watched(n_features, n_actions):
        def note(module, inputs):
            if module.training and records:
                seen.extend(inputs[0][:, 0].tolist())

        module = small(n_features, n_actions)
        module.register_forward_pre_hook(note)
        return module

    learner = TorchLearner(watched, epochs=1000, patience=3, refit=False)
    policy = learn(log, learner, scores="is", callbacks=[records])
    assert np.unique(seen) == pytest.approx((who[:200] - who.mean()) / who.std(), abs=1e-5)
    held_out = [record["held_out_risk"] for record in records]
    assert len(held_out) == np.argmin(held_out) + 4 < 30
    later = who >= 200
    earned = policy.probabilities(contexts)[later, actions[later]] * log.rewards[later]
    assert -earned.mean() == pytest.approx(min(held_out))


def test_it_chooses_among_candidates_and_keeps_to_a_time_limit(tmp_path):
    rng = np.random.default_rng(0)
    thrifty, offers = rng.integers(2, size=600), rng.random((600, 60)).argsort(axis=1)[:, :3]
    rewards = 100 + np.where(thrifty, -1, 1) * (offers[:, 0] - 30) / 20
    log = reweigh.read_log(
        {"thrifty": thrifty, "offer": offers.tolist(), "action": offers[:, 0], "reward": rewards},
        propensity="1/3",
        candidates={"action": np.arange(60), "price": np.arange(60) / 10},
        offered="offer",
    )
    learner = TorchLearner(small, objective="self-normalised", epochs=10**6, patience=10**6)
    policy = learn(log, learner, scores="is", time_limit=1e-3)
    offer = {"action": ["cheap", "middling", "dear"], "price": [0.5, 2, 6]}
    assert policy.predict({"thrifty": [1, 0]}, candidates=offer).tolist() == ["cheap", "dear"]
    everything = {"candidates": [range(60)] * 2, "mask": np.ones((2, 60))}
    exported, _ = Service.of(policy, tmp_path)({"thrifty": [1, 0]}, **everything)
    assert exported.tolist() == policy.predict({"thrifty": [1, 0]}).tolist()
    assert "cut the training short" in policy.selection["warnings"][0]


def test_it_is_a_learner_of_the_command_line_and_of_a_grid(log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "networks", SimpleNamespace(quick=quick))
    log[:300].save("log.parquet")
    options = "--learner networks:quick --learner-arg epochs=1 --scores dr --holdout 0"
    assert answer(f"learn log.parquet {options}")["chosen"] == "TorchLearner(small, epochs=1)"
    grid = {"envs": ["margin"], "learners": [{"name": quick(), "scores": "dr"}], "rounds": [500]}
    table = run_study(grid | {"agents": ["uniform"]}, seeds=1, jobs=1).table
    assert table["chosen"].tolist() == ["TorchLearner(small, epochs=2)"]
    assert table["regret"][0] < table["logged_regret"][0] / 3


def ending_in(step):
    class Odd(nn.Linear):
        def forward(self, features):
            return step(super().forward(features))

    return Odd


@pytest.mark.parametrize(
    ("build", "settings", "message"),
    [
        (ending_in(lambda z: z if z.sum() > 0 else -z), {}, "Odd cannot be converted.*branches"),
        (ending_in(lambda z: z - z.mean(dim=0)), {}, "Odd cannot be converted.*only on that row"),
        (ending_in(torch.special.i1), {}, "Odd cannot be converted.*i1"),
        (ending_in(lambda z: z[:, :1]), {}, re.escape("shape (3, 2), not (3, 1)")),
        (ending_in(lambda z: (z, z)), {}, "not tuple"),
        (ending_in(torch.detach), {}, "Odd cannot be trained"),
        (nn.Identity, {}, "no parameter"),
        (ending_in(lambda z: z / 0), {}, "not finite"),
        (lambda *_: nn.Linear(7, 2), {}, "on the 2 encoded features"),
        (nn.Linear(2, 2), {}, "build must be a function"),
        (small, {"objective": "best"}, "objective must be one of"),
        (small, {"objective": "self-normalised"}, "needs the importance weights"),
        (small, {"penalty": 2}, "only objective='variance'"),
        (small, {"holdout": 1}, "no round to train on"),
        (small, {"device": "cuda:99"}, "cannot train on the device 'cuda:99'"),
    ],
)
def test_what_cannot_be_done_is_refused_before_the_training(build, settings, message, capfd):
    endless = {"epochs": 10**9, "holdout": 0} | settings
    with pytest.raises(ValueError, match=message):
        TorchLearner(build, **endless).fit([[0, 1], [1, 0], [2, 2]], [[1, 0], [0, 1], [1, 0]])
    assert capfd.readouterr() == ("", "")

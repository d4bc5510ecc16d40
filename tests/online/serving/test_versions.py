"""Swaps, roll-backs, and what the log calls each policy."""

import copy
import threading

import numpy as np
import pytest
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from reweigh import Decider, load_policy, read_log
from reweigh.agents import Deployed, EpsilonGreedy, Uniform


class Holder:
    n_actions = 2

    def __init__(self, part):
        self.part, self.lock = part, threading.Lock()

    def probabilities(self, contexts, mask=None):
        return np.full((len(contexts), 2), 0.5)


class Learning(Holder):
    def update(self, contexts, actions, rewards, propensities):
        pass

    def get_state(self):
        return {"nothing": np.zeros(1)}


class Slotted:
    __slots__ = ("threshold",)

    def __init__(self, threshold):
        self.threshold = threshold


class Session:
    """As a compiled model's, which cannot be copied."""

    def __reduce_ex__(self, protocol):
        raise TypeError("cannot pickle")


def edited(threshold):
    class Rule(Holder):
        def limit(self):
            return threshold

    return Rule(None)


def names_of(*policies, **options):
    decider = Decider(Uniform(2), seed=0)
    for policy in policies:
        decider.swap(policy, **options)
        decider.decide([0])
    return decider.log(unreported=0).extras["policy_version"].tolist()


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Holder(lambda x: x > n),
        lambda n: Holder((lambda x: x > 1) if n else (lambda x: x < 1)),
        lambda n: Holder([[[[[{"deep": n}]]]]]),
        lambda n: Holder(Slotted(n)),
        lambda n: Holder({"a", f"b{n}"}),
        lambda n: Holder(bytes([n])),
        lambda n: Holder(np.array([f"{n}", None], dtype=object)),
        lambda n: Holder(DecisionTreeClassifier(random_state=0).fit([[0], [1 + n]], [0, 1])),
        lambda n: Deployed(Holder(Slotted(n)), n_actions=2),
        lambda n: EpsilonGreedy(2, regressor=DecisionTreeRegressor(max_depth=1 + n)),
        Learning,
        edited,
    ],
)
def test_policies_share_a_name_only_if_they_are_the_same(make):
    first, other, again = names_of(make(0), make(1), make(0))
    assert first == again != other


def test_a_network_is_known_by_its_weights():
    torch = pytest.importorskip("torch")
    network = torch.nn.Linear(1, 2)
    first, other, again = names_of(
        *map(Holder, (network, torch.nn.Linear(1, 2), copy.deepcopy(network)))
    )
    assert first == again != other


def test_what_cannot_be_looked_into_shares_only_a_name_that_it_is_given():
    assert len({*names_of(Holder(Session()), Holder(Session()))}) == 2
    assert names_of(Holder(Session()), Holder(Session()), version="v1") == ["v1", "v1"]


def test_a_name_that_is_given_to_another_policy_is_told_apart():
    with pytest.warns(UserWarning, match="'live' is the name of another policy"):
        first, other, *again = names_of(*map(Holder, (0, 1, 0, 1)), version="live")
    assert (first, again) == ("live", [first, other]) and other.startswith("live-")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("restart", [False, True])
def test_workers_swap_one_at_a_time_and_roll_back(restart, drinks_policy, path, tmp_path):
    rng, agents = np.random.default_rng(0), {}
    drinks_policy.save(tmp_path / "new.rwp")
    options = {"action_labels": ["tea", "milk"], "feature_names": ["age"]}
    workers = [Decider(EpsilonGreedy(2), seed=0, journal=path, **options) for _ in range(2)]
    serving, expected = ["old", "old"], []
    for worker, kind in [(0, "old"), (0, "new"), (1, "new"), (1, "old"), (0, "old")]:
        serving[worker] = kind
        agent = agents[worker] = (
            Deployed(load_policy(tmp_path / "new.rwp")) if kind == "new" else EpsilonGreedy(2)
        )
        if restart:
            workers[worker] = Decider(agent, seed=0, journal=path)
        else:
            workers[worker].swap(agent)
        for step in range(10):
            decision = workers[step % 2].decide({"age": step, "city": "Oslo"})
            workers[1 - step % 2].report(decision.id, rng.normal())
            expected.append(serving[step % 2])
    log = read_log(path)
    assert len({*zip(expected, log.extras["policy_version"], strict=True)}) == 2
    assert len({*log.extras["policy_version"]}) == 2
    is_new = np.array(expected) == "new"
    assert (log.probabilities[~is_new, 2] == 0).all() and (log.probabilities[is_new, 1] == 0).all()
    assert agents[0].get_state()["rounds"] == (log.actions < 2).sum()

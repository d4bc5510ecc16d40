from itertools import permutations

import gymnasium as gym
import numpy as np
import pytest
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge

import reweigh
from reweigh.agents import EpsilonGreedy, SquareCB, ThompsonSampling, Uniform, check_agent

EXPLORERS = [(EpsilonGreedy, {}), (SquareCB, {"gamma": "auto"}), (ThompsonSampling, {})]
MODELS = [
    {"discount": 0.999},
    {"model": "logistic"},
    {"model": "kernel"},
    {"regressor": BayesianRidge()},
]


@pytest.mark.parametrize("model", MODELS, ids=str)
@pytest.mark.parametrize(("kind", "own"), EXPLORERS)
def test_every_way_to_explore_learns_over_every_model(kind, own, model):
    env, agent = gym.make("reweigh/Logistic-v0", n_features=2), kind(5, **own, **model)
    check_agent(agent)
    log = reweigh.collect(env, agent, rounds=2_000, batch_size=50)
    blind = reweigh.collect(env, Uniform(5), rounds=2_000)
    assert log.regrets[1000:].mean() < 0.5 * blind.regrets.mean()
    restored = kind(5, **own, **model)
    restored.set_state(agent.get_state())
    np.testing.assert_array_equal(
        restored.probabilities(log.contexts[:50]), agent.probabilities(log.contexts[:50])
    )


def predicted(rows, rewards, **model):
    """An action's means less those of one never played, as SquareCB's probabilities show them."""
    agent = SquareCB(2, **model)
    agent.update(rows, np.zeros(len(rows)), rewards)
    chances = agent.probabilities(rows)
    gaps = (1 / chances.min(axis=1) - 2) / np.sqrt(len(rows) + 1)
    return np.where(chances[:, 0] > chances[:, 1], gaps, -gaps)


def test_a_discount_is_ridge_with_weights_that_decay():
    rng = np.random.default_rng(0)
    rows, rewards = rng.normal(size=(4096, 3)), rng.normal(size=4096)
    design = np.column_stack([np.ones(4096), rows])
    fitted = Ridge(2.0, fit_intercept=False).fit(design, rewards, 0.99 ** np.arange(4096)[::-1])
    assert predicted(rows, rewards, discount=0.99, penalty=2) == pytest.approx(
        fitted.predict(design)
    )


def test_the_logistic_model_finds_the_posterior_mode():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(512, 3))
    clicks = 1.0 * (rng.logistic(size=512) < rows[:, 0] - 1)
    design = np.column_stack([np.ones(512), rows])
    fitted = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-10).fit(design, clicks)
    chances = fitted.predict_proba(design)[:, 1]
    found = 0.5 + predicted(rows, clicks, model="logistic", penalty=2)
    assert found == pytest.approx(chances, abs=1e-5)


def test_a_discount_recovers_from_a_switch():
    env = gym.make("reweigh/Drift-v0", period=2_000)
    forgets, remembers = (
        reweigh.collect(env, ThompsonSampling(5, discount=discount), rounds=6_000)
        .regrets[2000:]
        .sum()
        for discount in (0.997, 1.0)
    )
    assert forgets < 0.6 * remembers


def test_a_constant_epsilon_does_not_decay():
    agent = EpsilonGreedy(3, epsilon=0.2)
    agent.update(np.zeros((999, 1)), [1] * 999, [1.0] * 999)
    assert agent.probabilities([[0.0]])[0] == pytest.approx([0.1, 0.8, 0.1])


def test_the_automatic_rate_ignores_the_rewards_scale():
    rng = np.random.default_rng(0)
    contexts, actions = rng.normal(size=(200, 2)), rng.integers(3, size=200)
    rewards, said = contexts[:, 0] * actions + rng.normal(size=200), []
    for scale in (1, 1e4):
        agent = SquareCB(3, gamma="auto")
        agent.update(contexts, actions, scale * rewards)
        said.append(agent.probabilities(contexts))
    np.testing.assert_allclose(*said)


def test_a_repr_has_only_what_was_set_so_that_a_new_setting_renames_no_stored_run():
    assert repr(SquareCB(2, gamma=1)) == "SquareCB(n_actions=2)"
    assert repr(SquareCB(2, model="kernel")) == "SquareCB(n_actions=2, model='kernel')"


def test_a_state_is_refused_by_an_agent_with_another_model():
    rng = np.random.default_rng(0)
    batch = rng.normal(size=(30, 2)), rng.integers(3, size=30), rng.random(30)
    models = [{}, {"discount": 0.9}, {"model": "kernel"}, {"regressor": Ridge()}]
    for own, other in permutations(models, 2):
        trained, agent = EpsilonGreedy(3, **own), EpsilonGreedy(3, **other)
        trained.update(*batch)
        with pytest.raises(ValueError, match="does not belong"):
            agent.set_state(trained.get_state())
        assert agent.get_state()["rounds"] == 0


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ThompsonSampling(2, regressor=Ridge()), "return_std"),
        (lambda: SquareCB(2, model="forest"), "model must be"),
        (lambda: SquareCB(2, discount=0), "discount must be above 0"),
        (lambda: EpsilonGreedy(2, model="kernel", regressor=Ridge()), "takes the place"),
        (lambda: SquareCB(2, model="logistic").update([[0]], [0], [2]), r"rewards in \[0, 1\]"),
    ],
)
def test_what_does_not_suit_is_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TransformReward

import reweigh
from reweigh.agents import AutoAgent, ThompsonSampling


def history(rounds, seed=0, n_actions=3):
    rng = np.random.default_rng(seed)
    contexts, actions = rng.normal(size=(rounds, 4)), rng.integers(n_actions, size=rounds)
    rewards = np.sin(2 * contexts[:, 0]) * (actions - 1) + rng.normal(size=rounds)
    return contexts, actions, rewards


def taught(contexts, actions, rewards):
    agent = AutoAgent(3)
    agent.update(contexts, actions, rewards)
    return agent


@pytest.fixture(scope="module")
def plain():
    return reweigh.collect(gym.make("reweigh/Quadratic-v0"), AutoAgent(2), rounds=300)


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e6, 0), (3, -2)])
def test_the_rewards_units_change_no_choice(scale, shift, plain):
    env = TransformReward(gym.make("reweigh/Quadratic-v0"), lambda paid: scale * paid + shift)
    scaled = reweigh.collect(env, AutoAgent(2), rounds=300)
    np.testing.assert_array_equal(scaled.actions, plain.actions)
    np.testing.assert_allclose(scaled.propensities, plain.propensities, rtol=1e-4)


def test_the_features_units_change_nothing():
    contexts, actions, rewards = history(700)
    moved = contexts * [1e-9, 1, 1e12, 3] + [0, 1e5, 0, -7]
    np.testing.assert_allclose(
        taught(moved, actions, rewards).probabilities(moved),
        taught(contexts, actions, rewards).probabilities(contexts),
        rtol=1e-4,
    )


@pytest.fixture(scope="module")
def taught_at_once():
    return taught(*history(400))


@pytest.mark.parametrize("cuts", [[0, 1, 2, 400], [64, 64, 257], [33, 130, 255, 391]])
def test_neither_cuts_nor_snapshots_change_what_is_learned(cuts, taught_at_once):
    parts, agent = history(400), AutoAgent(3)
    for rows in np.split(np.arange(400), cuts):
        agent.update(*(part[rows] for part in parts))
        state, agent = agent.get_state(), AutoAgent(3)
        agent.set_state(state)
    np.testing.assert_array_equal(
        agent.probabilities(parts[0]), taught_at_once.probabilities(parts[0])
    )


@pytest.mark.parametrize(("batch_size", "delay"), [(1, 0), (7, 30)])
def test_collect_logs_what_the_agent_says_round_by_round(batch_size, delay):
    env, agent, learned = gym.make("reweigh/Linear-v0"), AutoAgent(5), 0
    log = reweigh.collect(env, AutoAgent(5), rounds=300, batch_size=batch_size, delay=delay)
    for at in range(len(log)):
        due = slice(learned, learned := max(at - at % batch_size - delay, 0))
        agent.update(log.contexts[due], log.actions[due], log.rewards[due])
        said = agent.probabilities(log.contexts[at : at + 1])[0]
        np.testing.assert_array_equal(said, log.probabilities[at])


def test_its_memory_does_not_grow():
    small, large = (taught(*history(rounds)).get_state() for rounds in (4_200, 8_400))
    assert [each.shape for each in small.values()] == [each.shape for each in large.values()]


def test_it_learns_from_text_and_from_a_value_being_missing():
    rng = np.random.default_rng(0)
    towns, missing = rng.choice(["Oslo", "Rome"], 1500), rng.random(1500) < 0.3
    contexts = {"town": towns, "income": np.where(missing, np.nan, rng.lognormal(10, 1, 1500))}
    best, actions = np.where(missing, 2, towns == "Rome"), rng.integers(3, size=1500)
    agent = taught(contexts, actions, 1.0 * (actions == best))
    asked = {"income": [2e4, 2e4, None], "town": ["Oslo", "ROME", "Lima"]}
    assert agent.probabilities(asked).argmax(axis=1).tolist() == [0, 1, 2]


@pytest.mark.parametrize(("name", "share"), [("Quadratic", 0.2), ("Drift", 0.6)])
def test_it_follows_curves_and_changes_that_a_line_cannot(name, share):
    env = gym.make(f"reweigh/{name}-v0")
    ours, linear = (
        reweigh.collect(env, kind(int(env.action_space.n)), rounds=8_000).regrets.sum()
        for kind in (AutoAgent, ThompsonSampling)
    )
    assert ours < share * linear


def test_its_floor_keeps_the_log_fit_to_judge_from():
    env = gym.make("reweigh/Logistic-v0")
    log = reweigh.collect(env, AutoAgent(5), rounds=4_000)
    assert (log.probabilities.min(axis=1) >= np.arange(1, 4001) ** -0.5 / 5 - 1e-12).all()


def test_it_finds_a_rare_prize_behind_steady_rewards():
    env = gym.make("reweigh/Wheel-v0")
    logs = [reweigh.collect(env, AutoAgent(5), rounds=1_000, seed=seed) for seed in range(6)]
    assert all(log.rewards.max() > 40 for log in logs)

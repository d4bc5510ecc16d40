"""The default learner on a long log, and ranking with its policy: rows that `speed.py` times.

A row's value is the policy's true one, so that speed which was bought with quality shows.
"""

from collections.abc import Callable
from functools import partial

import gymnasium as gym
import numpy as np
import treatments
from timing import Row, Work

import reweigh

ROUNDS, FEATURES, ITEMS = 300_000, 30, 1000
Means = Callable[[np.ndarray], np.ndarray]  # from contexts to each action's mean reward


def linear(rounds: int) -> Work:
    env = gym.make("reweigh/Linear-v0", n_features=FEATURES)
    log = reweigh.collect(env, reweigh.agents.EpsilonGreedy(5), rounds=rounds, batch_size=100)
    return Work(partial(reweigh.evaluation.learn, log), once=True, score=env.unwrapped.value)


def campaign(rounds: int) -> Work:
    treatments.D = FEATURES
    case = treatments.make_case("segments", "click", 0, rounds)
    run = partial(reweigh.evaluation.learn, reweigh.BanditLog(*case[:4]))
    return Work(run, once=True, score=lambda policy: case.score(policy.predict(case.test_contexts)))


def randomised(means_at: Means, noise: float, rounds: int) -> Work:
    rng = np.random.default_rng(0)
    contexts, fresh = rng.normal(size=(rounds, FEATURES)), rng.normal(size=(50_000, FEATURES))
    means, fresh_means = means_at(contexts), means_at(fresh)
    actions = rng.integers(count := means.shape[1], size=rounds)
    rewards = rng.normal(means[np.arange(rounds), actions], noise)
    log = reweigh.BanditLog(contexts, actions, rewards, np.full(means.shape, 1 / count))

    def value(policy) -> float:
        return fresh_means[np.arange(len(fresh)), policy.predict(fresh)].mean()

    return Work(partial(reweigh.evaluation.learn, log), once=True, score=value)


def right_class(contexts: np.ndarray) -> np.ndarray:
    """1 for the one of five classes that a small random network gives the first 12 features."""
    rng = np.random.default_rng(1)
    hidden = np.tanh(contexts[:, :12] @ rng.normal(size=(12, 20)) / 2 + rng.normal(size=20) / 2)
    return np.eye(5)[(hidden @ rng.normal(size=(20, 5))).argmax(axis=1)]


def curves(contexts: np.ndarray) -> np.ndarray:
    """Four actions' mean rewards, with waves, products and steps in the first eight features."""
    a, b, c, d, e, f, g, h = contexts[:, :8].T
    effects = [np.sin(2 * a) + b / 3, c * d / 2, (e > 0.5) - (f < -1) * a, np.tanh(g * b + h)]
    return np.column_stack(effects) + np.cos(a + c)[:, None]


classes, curved = partial(randomised, right_class, 0.0), partial(randomised, curves, 1.0)


def learning(problem) -> Work:
    problem(1000).run()
    return problem(ROUNDS)


def ranking(rounds: int = 4000) -> Work:
    """Each round offered 10 of the items. Their rewards are bilinear, and curved in one feature."""
    rng = np.random.default_rng(0)
    items, contexts, tastes = (rng.normal(size=(size, 8)) for size in (ITEMS, rounds, 8))
    means = contexts @ tastes @ items.T / 8 + np.sin(2 * items[:, 0])
    offers = rng.integers(ITEMS // 10, size=(rounds, 10)) * 10 + np.arange(10)
    actions = offers[np.arange(rounds), rng.integers(10, size=rounds)]
    catalogue = {"action": np.arange(ITEMS)} | {f"c{j}": c for j, c in enumerate(items.T)}
    columns = {f"x{j}": x for j, x in enumerate(contexts.T)}
    table = columns | {
        "offer": ["|".join(map(str, offer)) for offer in offers],
        "action": actions,
        "reward": rng.normal(means[np.arange(rounds), actions], 1),
    }
    policy = reweigh.evaluation.learn(
        reweigh.read_log(table, propensity="1/10", candidates=catalogue, offered="offer")
    )

    def top(count: int) -> np.ndarray:
        asked = {name: column[:count] for name, column in columns.items()}
        return policy.predict(asked, candidates=catalogue, top=10)

    def value(picks: np.ndarray) -> float:
        return np.take_along_axis(means[:1000], picks, axis=1).mean()

    top(2)
    return Work(partial(top, 1000), once=True, score=value)


ROWS = [
    Row("learn-linear", "`learn`, 300,000 × 30, on Linear-v0", partial(learning, linear)),
    Row("learn-campaign", "`learn`, 300,000 × 30, on a campaign", partial(learning, campaign)),
    Row("learn-classes", "`learn`, 300,000 × 30, on classes", partial(learning, classes)),
    Row("learn-curved", "`learn`, 300,000 × 30, on curved rewards", partial(learning, curved)),
    Row("rank", "The top 10 of 1,000 candidates, for 1,000 contexts", ranking),
]

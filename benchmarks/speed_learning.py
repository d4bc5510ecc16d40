"""The default learner on a long log, and ranking with its policy: rows that `speed.py` times.

A row's value is the policy's true one, so that speed which was bought with quality shows.
"""

from functools import partial

import gymnasium as gym
import numpy as np
import treatments
from timing import Row, Work

import reweigh

ROUNDS, FEATURES, ITEMS = 300_000, 30, 1000


def linear(rounds: int) -> Work:
    env = gym.make("reweigh/Linear-v0", n_features=FEATURES)
    log = reweigh.collect(env, reweigh.agents.EpsilonGreedy(5), rounds=rounds, batch_size=100)
    return Work(partial(reweigh.evaluation.learn, log), once=True, score=env.unwrapped.value)


def campaign(rounds: int) -> Work:
    treatments.D = FEATURES
    case = treatments.make_case("segments", "click", 0, rounds)
    run = partial(reweigh.evaluation.learn, reweigh.BanditLog(*case[:4]))
    return Work(run, once=True, score=lambda policy: case.score(policy.predict(case.test_contexts)))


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
    Row("rank", "The top 10 of 1,000 candidates, for 1,000 contexts", ranking),
]

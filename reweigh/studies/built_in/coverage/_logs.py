"""The simulated logs of the coverage study, each with policies whose true value is known."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, cast

import gymnasium
import numpy as np

from reweigh.agents import BetaThompsonSampling, EpsilonGreedy, ThompsonSampling
from reweigh.data.log import BanditLog
from reweigh.envs._linear import LinearEnv
from reweigh.online.collecting.run import collect
from reweigh.policy.selectors import best_allowed
from reweigh.studies.experiment._catalog import make_env
from reweigh.studies.runner._study import Setting

DECAYS = {"β=1/3": 1 / 3, "β=1/2": 1 / 2, "β=0.7": 0.7}
_ARMS = 3
_MEANS = {
    ("gaussian", "tied"): (1.0, 1.0, 1.0),
    ("gaussian", "separated"): (0.5, 1.0, 1.5),
    ("clicks", "tied"): (0.02, 0.02, 0.02),
    ("clicks", "separated"): (0.01, 0.02, 0.03),
}
_THOMPSON_BATCH = 100
_SHARED_BATCH = 10
_SHARED_REFIT = 100


class Target(NamedTuple):
    probabilities: Callable[[np.ndarray], np.ndarray]
    value: float


def simulate(setting: Setting, seed: int) -> tuple[BanditLog, dict[str, Target]]:
    logger, rewards, arms, rounds = (setting[k] for k in ("logger", "rewards", "arms", "rounds"))
    if arms == "contextual":
        env, targets = _contextual_problem(rewards)
        return _collect(env, logger, False, rounds, seed), targets
    means = _MEANS[rewards, arms]
    rng = np.random.default_rng([seed, 1])
    if logger == "shared coin":
        played = _shared_coin_log(np.array(means), rewards == "clicks", rounds, rng)
    else:
        env = make_env(
            "reweigh/MultiArmed-v0", means=means, noise=None if rewards == "clicks" else 1.0
        )
        played = _collect(env, logger, rewards == "clicks", rounds, seed)
    # A context that the logger ignores and that predicts nothing, for the third target to use.
    log = BanditLog(
        rng.uniform(-1, 1, (rounds, 1)),
        played.actions,
        played.rewards,
        played.probabilities,
        batches=played.batches,
        shared_draws=played.shared_draws,
    )
    return log, {
        "best": Target(partial(_always, _ARMS - 1), means[-1]),
        "worst": Target(partial(_always, 0), means[0]),
        "contextual": Target(_by_sign, (means[0] + means[-1]) / 2),
    }


def _collect(
    env: gymnasium.Env, logger: str, beta_prior: bool, rounds: int, seed: int
) -> BanditLog:
    if logger in DECAYS:
        return collect(env, EpsilonGreedy(_ARMS, beta=DECAYS[logger]), rounds=rounds, seed=seed)
    agent = (BetaThompsonSampling if beta_prior else ThompsonSampling)(_ARMS)
    return collect(env, agent, rounds=rounds, batch_size=_THOMPSON_BATCH, seed=seed)


@cache
def _contextual_problem(rewards: str) -> tuple[gymnasium.Env, dict[str, Target]]:
    shape = {"n_actions": _ARMS, "n_features": 2}
    if rewards == "clicks":
        env = make_env("reweigh/Logistic-v0", intercept=-4.1, **shape)
    else:
        env = make_env("reweigh/Linear-v0", noise=0.5, **shape)
    problem = cast(LinearEnv, env.unwrapped)
    coefficients = problem.coefficients
    rules: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "best": lambda contexts: best_allowed(contexts @ coefficients.T, None),
        "worst": lambda contexts: best_allowed(contexts @ -coefficients.T, None),
        "contextual": _by_sign,
    }
    # A midpoint grid: the env's own sampled truth would err by a good part of a standard error.
    axis = np.sqrt(3) * (np.arange(-400, 400) + 0.5) / 400
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    means = problem.mean_rewards(grid)
    return env, {
        name: Target(rule, float(np.vdot(rule(grid), means)) / len(grid))
        for name, rule in rules.items()
    }


def _always(arm: int, contexts: np.ndarray) -> np.ndarray:
    return np.broadcast_to(np.eye(_ARMS)[arm], (len(contexts), _ARMS))


def _by_sign(contexts: np.ndarray) -> np.ndarray:
    return np.eye(_ARMS).take((contexts[:, 0] > 0) * (_ARMS - 1), axis=0)


def _shared_coin_log(
    means: np.ndarray, clicks: bool, rounds: int, rng: np.random.Generator
) -> BanditLog:
    """As DQN over parallel envs: one toss decides whether a whole batch explores."""
    batches = np.arange(rounds) // _SHARED_BATCH
    epsilon = (1.0 + batches * _SHARED_BATCH) ** (-1 / 3)
    explores = rng.random(batches[-1] + 1)[batches] < epsilon
    actions = rng.integers(_ARMS, size=rounds)
    paid = rng.random((rounds, 1)) < means if clicks else means + rng.normal(size=(rounds, 1))
    logged = np.repeat(epsilon[:, None] / _ARMS, _ARMS, axis=1)
    rewards, totals, counts = np.empty(rounds), np.zeros(_ARMS), np.ones(_ARMS)
    for start in range(0, rounds, _SHARED_REFIT):
        rows = np.arange(start, min(start + _SHARED_REFIT, rounds))
        greedy = (totals / counts).argmax()
        logged[rows, greedy] += 1 - epsilon[rows]
        actions[rows] = np.where(explores[rows], actions[rows], greedy)
        rewards[rows] = paid[rows, actions[rows]]
        totals += np.bincount(actions[rows], rewards[rows], _ARMS)
        counts += np.bincount(actions[rows], minlength=_ARMS)
    return BanditLog(None, actions, rewards, logged, batches=batches, shared_draws=True)

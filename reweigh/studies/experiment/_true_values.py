"""What a policy truly earns in an env, in the rounds that matter."""

import numpy as np
from gymnasium.wrappers import TimeLimit

from reweigh.data.log import BanditLog
from reweigh.envs._bandit_env import BanditEnv, less_costs
from reweigh.online.collecting.sources import AnyEnv, bare_env
from reweigh.protocols import PolicyLike


def knowing_env(env: AnyEnv) -> BanditEnv | None:
    """None for an env that knows no truth, or whose wrappers may have changed it."""
    bare = bare_env(env.env if type(env) is TimeLimit else env)
    return bare if isinstance(bare, BanditEnv) else None


def rounds_in_question(log: BanditLog, judged: BanditLog | None = None) -> range:
    """Those that were held out from a policy, or else those that it would serve next.

    These are a third as many as it learned from, as under the default holdout.
    """
    if judged is not None:
        return range(len(log) - len(judged), len(log))
    return range(len(log), len(log) + max(len(log) // 3, 1))


def true_values(
    env: AnyEnv, policy: PolicyLike, rounds: range, costs: np.ndarray
) -> dict[str, float]:
    """Net of the actions' costs. Nothing, if the env knows no truth."""
    if (known := knowing_env(env)) is None:
        return {}
    known = less_costs(known, costs) if costs.any() else known
    optimum = known.optimal_value_in(rounds) if known.drifts or costs.any() else known.optimal_value
    truth = {"true_value": value_in(known, policy, rounds), "optimal_value": optimum}
    if getattr(known, "holdout_rows", 0):
        truth["holdout_value"] = known.holdout_value(policy)  # type: ignore[attr-defined]
    return truth


def value_in(env: BanditEnv, policy: PolicyLike | str, rounds: range) -> float:
    # A user's own `value` may take no rounds.
    return env.value(policy, rounds) if env.drifts else env.value(policy)

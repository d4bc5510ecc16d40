"""How often `check` raises an alarm: on clean logs, and on logs with a planted fault.

python benchmarks/alarms.py [--repeats 200] [--rounds 5000]
"""

import argparse
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

import reweigh
from reweigh.agents import EpsilonGreedy, ThompsonSampling
from reweigh.evaluation import check

ALARMS = {
    "probabilities": {"probability_mismatch", "weight_shortfall"},
    "contexts": {"context_drift"},
    "rewards": {"reward_drift"},
}
Arrays = dict[str, np.ndarray]
Fault = Callable[[Arrays, np.random.Generator], Arrays]


def overridden(log: Arrays, rng: np.random.Generator) -> Arrays:
    # The propensity that is logged is the one drawn for, as after a business rule.
    forced = rng.random(len(log["actions"])) < 0.1
    drawn = log["probabilities"][np.arange(len(forced)), log["actions"]]
    return log | {"actions": np.where(forced, 0, log["actions"]), "propensities": drawn}


def half_the_exploration(log: Arrays, rng: np.random.Generator) -> Arrays:
    greedy = rng.random(len(log["actions"])) < 0.5
    return log | {"actions": np.where(greedy, log["probabilities"].argmax(axis=1), log["actions"])}


def logged_as_uniform(log: Arrays, rng: np.random.Generator) -> Arrays:
    return log | {"probabilities": np.full_like(log["probabilities"], 0.2)}


def feature_moves(log: Arrays, rng: np.random.Generator) -> Arrays:
    contexts = log["contexts"].copy()
    contexts[len(contexts) // 2 :, 0] += 0.25
    return log | {"contexts": contexts}


def rewards_rise(log: Arrays, rng: np.random.Generator) -> Arrays:
    late = np.arange(len(log["rewards"])) >= len(log["rewards"]) // 2
    return log | {"rewards": log["rewards"] + 0.5 * log["rewards"].std() * late}


def rewards_reverse(log: Arrays, rng: np.random.Generator) -> Arrays:
    late = np.arange(len(log["rewards"])) >= len(log["rewards"]) // 2
    return log | {"rewards": np.where(late, -log["rewards"], log["rewards"])}


LINEAR, CLICKS = ("Linear", {}), ("Logistic", {"intercept": -4})
CASES: list[tuple[str, tuple[str, dict[str, Any]], Callable[[], Any], Fault | None]] = [
    ("clean: ε-greedy, β = 1/3", LINEAR, lambda: EpsilonGreedy(5), None),
    ("clean: ε-greedy, β = 0.7", LINEAR, lambda: EpsilonGreedy(5, beta=0.7), None),
    ("clean: ε-greedy, rare clicks", CLICKS, lambda: EpsilonGreedy(5), None),
    ("clean: Thompson", LINEAR, lambda: ThompsonSampling(5), None),
    ("clean: Thompson, no context", ("MultiArmed", {}), lambda: ThompsonSampling(5), None),
    ("Thompson with no floor", LINEAR, lambda: ThompsonSampling(5, floor=0), None),
    *(
        (name, LINEAR, lambda: EpsilonGreedy(5), fault)
        for name, fault in (
            ("a rule overrides 10% of the draws", overridden),
            ("it explores half as often as logged", half_the_exploration),
            ("1/K is logged for a learning agent", logged_as_uniform),
            ("a feature moves by 0.25 s.d.", feature_moves),
            ("rewards rise by 0.5 s.d.", rewards_rise),
            ("every reward changes sign", rewards_reverse),
        )
    ),
]


def both_logs(arrays: Arrays) -> list[reweigh.BanditLog]:
    """The log with all of g_t, and with the chosen propensities only."""
    shared = arrays["contexts"], arrays["actions"], arrays["rewards"]
    full = reweigh.BanditLog(*shared, arrays["probabilities"])
    chosen = arrays.get("propensities", full.propensities)
    return [full, reweigh.BanditLog(*shared, propensities=chosen, n_actions=full.n_actions)]


def visits(
    seed: int,
    returns: tuple[float, ...] = (1.0, 1.0),
    spends: tuple[float, ...] = (10.0, 10.0),
    customers: int = 1500,
    ramp: bool = False,
    lost: float = 0.0,
) -> reweigh.BanditLog:
    """A test with a row for each visit. Each arm has its mean of later visits, and of a sale."""
    rng, arms = np.random.default_rng(seed), len(returns)
    late = (np.arange(customers) >= customers // 2) & ramp  # they have had less time to return
    chances = np.full((customers, arms), 1 / arms)
    chances[ramp & ~late] = np.r_[0.9, np.full(arms - 1, 0.1 / (arms - 1))]
    own = (rng.random((customers, 1)) > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
    keenness = rng.lognormal(-0.5, 1, customers) * np.where(late, 0.3, 1)
    who = np.repeat(np.arange(customers), 1 + rng.poisson(np.take(returns, own) * keenness))
    actions = own[who]
    rewards = (rng.random(len(who)) < 0.5) * rng.gamma(2, np.take(spends, actions)).round()
    kept = (actions == 0) | (rewards > 0) | (rng.random(len(who)) >= lost)
    table = {"action": actions, "reward": rewards, "propensity": chances[who, actions], "who": who}
    return reweigh.read_log({name: cells[kept] for name, cells in table.items()}, unit="who")


TESTS: dict[str, dict[str, Any]] = {
    "clean": {},
    "clean: 100 customers": {"customers": 100},
    "clean: few return": {"returns": (0.02, 0.02)},
    "clean: a ramp": {"ramp": True},
    "clean: 20 arms": {"returns": (1.0,) * 20, "spends": (10.0,) * 20},
    "a fifth of one arm's rows with no sale are lost": {
        "returns": (0.0, 0.0),
        "customers": 10_000,
        "lost": 0.2,
    },
    "3 visits for 2, at 15% less a visit": {"returns": (1.0, 2.0), "spends": (10.0, 8.5)},
}


def print_tests(repeats: int) -> None:
    codes = ["probability_mismatch", "uneven_returns", "totals_row"]
    print("\n| A/B test | " + " | ".join(codes) + " |\n" + "| --- " * 4 + "|")
    for name, settings in TESTS.items():
        found = [{f.code for f in check(visits(n, **settings)).findings} for n in range(repeats)]
        cells = (f"{100 * np.mean([code in each for each in found]):.3g}" for code in codes)
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5_000)
    options = parser.parse_args()
    print("Alarms in % of logs: with all of g_t / with chosen propensities only\n")
    print("| Log | " + " | ".join(ALARMS) + " | any warning |\n" + "| --- " * 5 + "|")
    for name, (env_name, settings), make_agent, fault in CASES:
        alarms = np.zeros((len(ALARMS) + 1, 2))
        for seed in range(options.repeats):
            env = gym.make(f"reweigh/{env_name}-v0", problem_seed=seed, **settings)
            log = reweigh.collect(env, make_agent(), rounds=options.rounds, seed=seed)
            arrays = {
                k: getattr(log, k) for k in ("contexts", "actions", "rewards", "probabilities")
            }
            arrays = fault(arrays, np.random.default_rng([seed, 1])) if fault else arrays
            for kind, variant in enumerate(both_logs(arrays)):
                codes = {finding.code for finding in check(variant).findings}
                alarms[:, kind] += [bool(codes & wanted) for wanted in (*ALARMS.values(), codes)]
        cells = (f"{full:.3g} / {chosen:.3g}" for full, chosen in 100 * alarms / options.repeats)
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)
    print_tests(options.repeats)


if __name__ == "__main__":
    main()

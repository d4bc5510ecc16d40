"""Agents whose action is a number: their loss beside CATS, and the coverage on their logs.

    python benchmarks/amounts_online.py loss --data DIR
    python benchmarks/amounts_online.py coverage

DIR holds the tables of `amounts.py`.
"""

import argparse
import time
from functools import cache
from pathlib import Path

import gymnasium as gym
import numpy as np
from amount_logs import chance, scaled_table
from threadpoolctl import threadpool_limits

from reweigh import BanditEnv, collect
from reweigh.evaluation import evaluate
from reweigh.pipeline.catalog import make_agent

SWEEP = {
    "rate": ("-l 0.1", "-l 0.005", "-l 0.02", "-l 0.5", "-l 2", "-l 8", "--coin"),
    "is_centred": (True, False),
    "bandwidth": (0.125, 0.015625, 0.03125, 0.0625, 0.25),
    "leaves": (16, 2, 4, 8, 32, 64),
    "epsilon": (0.05, 0.005, 0.02, 0.1, 0.2),
}


class OnePass(BanditEnv):
    """Rows in a fixed order, with a table's targets, or else as customers to be given a price."""

    action_range = (0, 1)

    def __init__(self, x: np.ndarray, targets: np.ndarray | None, noise: float, seed: int) -> None:
        super().__init__(n_features=x.shape[1])
        rng = np.random.default_rng([seed, 1])
        self.x, self._targets, self._served = x, targets, 0
        self._noise, self._luck = noise * rng.normal(size=len(x)), rng.random(len(x))

    def sample_contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        self._served += n
        return self.x[self._served - n : self._served]

    def mean_rewards(self, contexts: np.ndarray, amounts: np.ndarray, rounds: np.ndarray):
        return self.means(rounds, amounts)

    def sample_rewards(self, means: np.ndarray, rng: np.random.Generator, amounts: np.ndarray):
        return self.paid(slice(self._served - len(means), self._served), amounts)

    def best_amounts(self, contexts: np.ndarray) -> np.ndarray:
        return np.zeros(len(contexts))  # the log's regrets are not used

    def means(self, rows: np.ndarray | slice, amounts: np.ndarray | float) -> np.ndarray:
        if self._targets is None:
            return amounts * chance(self.x[rows], amounts)
        return -np.abs(amounts - self._targets[rows])

    def paid(self, rows: slice, amounts: np.ndarray | float) -> np.ndarray:
        if self._targets is None:
            return amounts * (self._luck[rows] < chance(self.x[rows], amounts))
        return self.means(rows, amounts) + self._noise[rows]

    def loss(self, amounts: np.ndarray) -> float:
        """The mean distance to the target, or the regret of the prices."""
        rows, best = slice(None), np.zeros(1)
        if self._targets is None:
            best = np.max([self.means(rows, price) for price in np.linspace(0, 1, 201)], axis=0)
        return float(np.mean(best - self.means(rows, amounts)))


def best_cats(env: OnePass) -> tuple[float, dict[str, object], int]:
    """Each setting is swept in turn, until none improves. With the number that were tried."""
    from vowpalwabbit import Workspace

    x = (env.x - env.x.mean(axis=0)) / np.maximum(env.x.std(axis=0), 1e-12)
    lines = ["| " + " ".join(f"f{j}:{value:.4g}" for j, value in enumerate(row)) for row in x]

    @cache
    def played(rate: str, is_centred: bool, bandwidth: float, leaves: int, epsilon: float) -> float:
        if bandwidth < 0.5 / leaves:  # it would leave gaps between the leaves
            return np.inf
        model = Workspace(
            f"--cats {leaves} --bandwidth {bandwidth} --min_value 0 --max_value 1 "
            f"--epsilon {epsilon} {rate} --quiet"
        )
        amounts, mean = np.empty(len(lines)), 0.0
        for row, line in enumerate(lines):
            amounts[row], density = model.predict(line)
            reward = env.paid(slice(row, row + 1), amounts[row]).item()
            model.learn(f"ca {amounts[row]}:{is_centred * mean - reward}:{density} {line}")
            mean += (reward - mean) / (row + 1)
        return env.loss(amounts)

    best, before = {name: values[0] for name, values in SWEEP.items()}, None
    while best != before:
        before = best
        for name, values in SWEEP.items():
            best = min((best | {name: each} for each in values), key=lambda own: played(**own))
    return played(**best), best, played.cache_info().currsize


def loss(data: Path, noise: float, seed: int, kinds: list[str], with_cats: bool) -> None:
    for name in ("cpu_act", "wind", "houses", "prices"):
        rng = np.random.default_rng(seed)
        if name == "prices":
            x, y = rng.normal(size=(20_000, 8)), None
        else:
            x, y = scaled_table(next(data.rglob(f"{name}.tsv.gz")))
            x, y = x[order := rng.permutation(len(y))], y[order]
        print(f"{name:<9}", end="")
        for kind in kinds:
            env, began = OnePass(x, y, noise, seed), time.process_time()
            log = collect(env, make_agent(kind, env, seed), rounds=len(x), seed=seed)
            pace = len(x) / (time.process_time() - began)
            print(f"{kind} {env.loss(log.actions):.4f} ({pace:,.0f} a second)  ", end="")
        cats = best_cats(OnePass(x, y, noise, seed)) if with_cats else None
        print("CATS {:.4f} at {}, of {} settings".format(*cats) if cats else "", flush=True)


def coverage(count: int, rounds: int, kinds: list[str]) -> None:
    """Of the optimum, of one amount that is seldom best, and of the uniform policy."""
    for name in ("Pricing", "Dose"):
        env = gym.make(f"reweigh/{name}-v0").unwrapped
        (low, high), offsets = env.action_range, np.linspace(-0.02, 0.02, 5)
        points = [env.best_amounts, lambda x, at=0.3 * low + 0.7 * high: np.full(len(x), at)]
        truths = [  # a single amount is judged as the band around it
            np.mean([env.value(lambda x, f=f, d=d: f(x) + d) for d in (high - low) * offsets])
            for f in points
        ]
        truths.append(env.value("uniform"))
        for kind in kinds:
            logs = (
                collect(env, make_agent(kind, env, seed), rounds=rounds, seed=seed)
                for seed in range(count)
            )
            found = [[evaluate(each, log) for each in (*points, "uniform")] for log in logs]
            cells = [
                f"covers {sum(e.lower <= truth <= e.upper for e in own)}, "
                f"bounded {sum(e.valid and np.isfinite(e.upper - e.lower) for e in own)}"
                for own, truth in zip(zip(*found, strict=True), truths, strict=True)
            ]
            print(f"{name:<9}{kind:<16}of {count}: {'; '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["loss", "coverage"])
    parser.add_argument("--data", type=Path, default=Path(), metavar="DIR")
    parser.add_argument("--agents", nargs="*", default=["auto", "thompson", "epsilon-greedy"])
    parser.add_argument("--without-cats", action="store_true")
    parser.add_argument("--noise", type=float, default=0.0, help="of a table's rewards")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=1500)
    own = parser.parse_args()
    with threadpool_limits(1):
        if own.part == "loss":
            loss(own.data, own.noise, own.seed, own.agents, not own.without_cats)
        else:
            coverage(own.logs, own.rounds, own.agents)


if __name__ == "__main__":
    main()

"""Actions that are numbers: the policies' quality beside CATS, coverage, and the checks' alarms.

    python benchmarks/amounts.py quality --data DIR
    python benchmarks/amounts.py coverage
    python benchmarks/amounts.py alarms

DIR holds `cpu_act.tsv.gz`, `wind.tsv.gz` and `houses.tsv.gz`, directly or under `amounts/`.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

import numpy as np
from amount_logs import Case, from_table, prices
from scipy.stats import norm, truncnorm
from threadpoolctl import threadpool_limits

from reweigh import BanditLog, read_log
from reweigh.evaluation import check, evaluate, learn

# Boosting on the true targets with absolute loss or, for prices, the optimum; under seed 0.
CEILINGS = {"cpu_act": -0.0193, "wind": -0.0818, "houses": -0.0706, "prices": 0.1103}
Draws = tuple[np.ndarray, np.ndarray]  # amounts from 0 to 1, and their densities
Logger = Callable[[np.ndarray, np.random.Generator], Draws]


def cats(case: Case, leaves: int, rate: float) -> float:
    """Vowpal Wabbit's value after one pass over the log, if it plays the middle of its band."""
    from vowpalwabbit import Workspace

    def features(row: np.ndarray) -> str:
        return " ".join(f"f{j}:{value:.5g}" for j, value in enumerate(row))

    model = Workspace(
        f"--cats_pdf {leaves} --bandwidth {1 / leaves} --min_value 0 --max_value 1 -l {rate} "
        "--epsilon 0 --quiet"
    )
    costs = case.rewards.mean() - case.rewards  # it does better if they are centred
    for row, *label in zip(case.contexts, case.actions, costs, case.densities, strict=True):
        model.learn("ca {}:{}:{} | ".format(*label) + features(row))
    bands = (max(model.predict(f"| {features(x)}"), key=lambda b: b[2]) for x in case.test_contexts)
    return case.value(np.array([(low + high) / 2 for low, high, _ in bands]))


def quality(data: Path, with_cats: bool) -> None:
    print(f"{'':<9}{'value':>9}{'gap':>7}{'band':>7}{'seconds':>9}" + f"{'CATS':>7}" * with_cats)
    gaps = []
    for name, ceiling in CEILINGS.items():
        case = prices(0) if name == "prices" else from_table(next(data.rglob(f"{name}.tsv.gz")), 0)
        log, began = read_log(case.columns(), action_range=(0, 1)), time.process_time()
        policy = learn(log)
        seconds, test = time.process_time() - began, case.test_columns()
        values = [case.value(policy.predict(test, seed=0))]
        if with_cats:
            values.append(max(cats(case, *each) for each in product((8, 16, 32), (0.1, 0.5))))
        gaps.append((np.array(values) - case.logger_value) / (ceiling - case.logger_value))
        band = np.count_nonzero(policy.probabilities(case.test_contexts[:1])) / log.n_actions
        own, *others = gaps[-1]
        print(f"{name:<9}{values[0]:>9.4f}{own:>7.1%}{band:>7.0%}{seconds:>9.1f}", end="")
        print("".join(f"{each:>7.1%}" for each in others), flush=True)
    print("mean gap closed:", ", ".join(f"{each:.1%}" for each in np.mean(gaps, axis=0)))


def centres(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.2 * np.tanh(x[:, 1])


def mean_reward(x: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """A price times the chance of a sale."""
    return amounts / (1 + np.exp(10 * (amounts - 0.5 - 0.2 * np.tanh(x[:, 0])) - x[:, 1]))


def uniform(x: np.ndarray, rng: np.random.Generator) -> Draws:
    return rng.random(len(x)), np.ones(len(x))


def truncated(x: np.ndarray, rng: np.random.Generator) -> Draws:
    law = truncnorm(-centres(x) / 0.25, (1 - centres(x)) / 0.25, centres(x), 0.25)
    return (amounts := law.rvs(random_state=rng)), law.pdf(amounts)


def clipped(x: np.ndarray, rng: np.random.Generator) -> Draws:
    law = norm(centres(x), 0.3)
    amounts = law.rvs(random_state=rng).clip(0, 1)
    bounds = [amounts == 0, amounts == 1]
    return amounts, np.select(bounds, [law.cdf(0), law.sf(1)], law.pdf(amounts))


def in_band(middles: np.ndarray, width: float, epsilon: float, rng: np.random.Generator) -> Draws:
    low, n = np.clip(middles - width / 2, 0, 1 - width), len(middles)
    amounts = np.where(rng.random(n) < epsilon, rng.random(n), low + width * rng.random(n))
    return amounts, epsilon + (1 - epsilon) / width * ((low <= amounts) & (amounts <= low + width))


def learning(x: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """ε-greedy on a quadratic model, refitted every 100 rounds. It gives the rewards too."""

    def terms(rows: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        wide = np.column_stack([np.ones(len(rows)), rows])
        return np.hstack([wide * amounts[:, None] ** power for power in range(3)])

    tried, width, parts = np.linspace(0, 1, 21), 3 * (x.shape[1] + 1), []
    gram, moments = 0.1 * np.eye(width), np.zeros(width)
    for start in range(0, len(x), 100):
        rows, fit = x[start : start + 100], np.linalg.solve(gram, moments)
        best = tried[np.argmax([terms(rows, np.full(len(rows), a)) @ fit for a in tried], axis=0)]
        amounts, densities = in_band(best, 0.1, min(3 * (start + 1) ** (-1 / 3), 1), rng)
        parts.append((amounts, densities, rewards := paid(rows, amounts, rng)))
        gram += (design := terms(rows, amounts)).T @ design
        moments += rewards @ design
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def paid(x: np.ndarray, amounts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return amounts * (rng.random(len(x)) * amounts < mean_reward(x, amounts))


LOGGERS: dict[str, Logger | None] = {
    "uniform": uniform,
    "truncated normal": truncated,
    "clipped normal": clipped,
    "band and floor": lambda x, rng: in_band(centres(x), 0.3, 0.2, rng),
    "peak and floor": lambda x, rng: in_band(centres(x), 0.002, 0.3, rng),
    "whole numbers": truncated,
    "learning": None,
}


def logs(name: str, count: int, rounds: int) -> Iterator[BanditLog]:
    """On the range 5 to 50, and rounded to cents but for the peak, which is narrower than that."""
    for seed in range(count):
        rng = np.random.default_rng(seed)
        x, logger = rng.normal(size=(rounds, 3)), LOGGERS[name]
        amounts, densities, *rewards = logger(x, rng) if logger else learning(x, rng)
        rewards = rewards[0] if rewards else paid(x, amounts, rng)
        densities = densities / np.where(np.isin(amounts, (0, 1)), 1, 45)
        digits = {"whole numbers": 0, "peak and floor": 12}.get(name, 2)
        actions = (5 + 45 * amounts).round(digits)
        yield BanditLog(x, actions, rewards, propensities=densities, action_range=(5, 50))


def coverage(count: int, rounds: int) -> None:
    """Of a policy near the optimum, and of one amount that the loggers seldom play."""
    policies = [lambda x: 5 + 45 * (0.42 + 0.15 * np.tanh(x[:, 0])), lambda x: 0 * x[:, 0] + 41]
    x, rng = np.random.default_rng(10**6).normal(size=(10**6, 3)), np.random.default_rng(0)
    truths = [mean_reward(x, (f(x) - 5) / 45 + 0.05 * (rng.random(len(x)) - 0.5)) for f in policies]
    for name in LOGGERS:
        found = [[evaluate(f, log) for f in policies] for log in logs(name, count, rounds)]
        cells = [
            f"covers {np.mean([e.lower <= truth.mean() <= e.upper for e in own]):.1%}, "
            f"bounded {np.mean([e.valid and np.isfinite(e.upper - e.lower) for e in own]):.1%}"
            for own, truth in zip(zip(*found, strict=True), truths, strict=True)
        ]
        print(f"{name:<18}{'; '.join(cells)}", flush=True)


def alarms(count: int, rounds: int) -> None:
    """The clean logs that get any finding, and those whose densities are off by a factor."""
    for name in LOGGERS:
        codes, caught = [], {0.7: 0, 1.5: 0}
        for log in logs(name, count, rounds):
            codes += [finding.code for finding in check(log).findings]
            for factor in caught:
                try:
                    wrong = BanditLog(
                        log.contexts,
                        log.actions,
                        log.rewards,
                        propensities=factor * log.propensities,
                        action_range=(5, 50),
                    )
                    caught[factor] += check(wrong).verdict == "unsound"
                except ValueError:
                    caught[factor] += 1
        print(f"{name:<18}false alarms {sorted(codes)}; caught of {count}: {caught}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["quality", "coverage", "alarms"])
    parser.add_argument("--data", type=Path, default=Path(), metavar="DIR")
    parser.add_argument("--without-cats", action="store_true")
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3000)
    options = parser.parse_args()
    with threadpool_limits(1):
        if options.part == "quality":
            quality(options.data, not options.without_cats)
        else:
            {"coverage": coverage, "alarms": alarms}[options.part](options.logs, options.rounds)


if __name__ == "__main__":
    main()

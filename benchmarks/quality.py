"""How good are the learned policies, and how long does the default learner take on one core?

    python benchmarks/quality.py --data DIR

DIR holds tab-separated tables (`*.tsv` or `*.tsv.gz`, directly or under `tables/`) with the label
in `target`. Each is split 70/30. An ε-greedy logger plays 20,000 rounds on the first part, with
reward 1 for the right label plus noise, and every method is scored by accuracy on the second.

Then come the campaigns of `treatments.py`, which need no data: twelve kinds, under three seeds.
Only they are given to EconML's causal forest, which is slow, and runs if --methods names it.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.ensemble import (
    ExtraTreesClassifier,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from sklearn.metrics import accuracy_score
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from treatments import BATCH as CAMPAIGN_BATCH
from treatments import EFFECTS, OUTCOMES, make_case

from reweigh import BanditLog
from reweigh.agents import EpsilonGreedy
from reweigh.evaluation import learn

BATCH = 100
Method = Callable[[BanditLog, np.ndarray], np.ndarray]  # a log and contexts, to actions


class Problem(NamedTuple):
    name: str
    log: BanditLog
    contexts: np.ndarray
    score: Callable[[np.ndarray], float]  # of the actions chosen for those contexts
    floor: float
    ceiling: float


def table_paths(folder: str) -> list[Path]:
    paths = sorted([*Path(folder).glob("*.tsv*"), *Path(folder).glob("tables/*.tsv*")])
    if not paths:
        raise argparse.ArgumentTypeError(f"{folder} holds no .tsv or .tsv.gz table")
    return paths


def read_table(path: Path) -> tuple[np.ndarray, np.ndarray]:
    cells = np.loadtxt(path, delimiter="\t", dtype=str)
    is_target = cells[0] == "target"
    labels = np.unique(cells[1:, is_target].ravel(), return_inverse=True)[1]
    return cells[1:, ~is_target].astype(float), labels


def split_table(path: Path, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    served, kept, served_labels, kept_labels = train_test_split(
        *read_table(path), test_size=0.3, random_state=seed
    )
    scaler = StandardScaler().fit(served)
    return scaler.transform(served), scaler.transform(kept), served_labels, kept_labels


def play(
    rows: np.ndarray, labels: np.ndarray, noise: float, rounds: int, seed: int
) -> tuple[BanditLog, EpsilonGreedy]:
    rng, n_actions = np.random.default_rng(seed), int(labels.max()) + 1
    agent, batches = EpsilonGreedy(n_actions, beta=1 / 3), []
    for start in range(0, rounds, BATCH):
        drawn = rng.integers(len(rows), size=min(BATCH, rounds - start))
        probabilities = agent.probabilities(rows[drawn])
        actions = rng.multinomial(1, probabilities).argmax(axis=1)
        rewards = (actions == labels[drawn]) + noise * rng.normal(size=len(drawn))
        agent.update(rows[drawn], actions, rewards, probabilities[np.arange(len(drawn)), actions])
        batches.append((rows[drawn], actions, rewards, probabilities))
    parts = (np.concatenate(part) for part in zip(*batches, strict=True))
    return BanditLog(*parts, batches=np.arange(rounds) // BATCH), agent


def vowpal_wabbit(log: BanditLog, contexts: np.ndarray) -> np.ndarray:
    from vowpalwabbit import Workspace

    def named(row: np.ndarray) -> str:
        return "| " + " ".join(f"f{j}:{value:.6g}" for j, value in enumerate(row))

    model = Workspace(f"--cb {log.n_actions} --cb_type dm --quiet")
    rounds = zip(log.contexts, log.actions, log.rewards, log.propensities, strict=True)
    for row, action, reward, propensity in rounds:
        model.learn(f"{action + 1}:{-reward}:{propensity} {named(row)}")
    return np.array([model.predict(named(row)) - 1 for row in contexts])


def causal_forest(log: BanditLog, contexts: np.ndarray) -> np.ndarray:
    """EconML's, with its default forest, and boosting for the reward and for the action."""
    from econml.dml import CausalForestDML

    forest = CausalForestDML(
        model_y=HistGradientBoostingRegressor(random_state=0),
        model_t=HistGradientBoostingClassifier(random_state=0),
        discrete_treatment=True,
        n_jobs=1,
        random_state=0,
    )
    effects = forest.fit(log.rewards, log.actions, X=log.contexts).const_marginal_effect(contexts)
    return np.column_stack([np.zeros(len(contexts)), effects]).argmax(axis=1)


def network(scores: str, log: BanditLog, contexts: np.ndarray) -> np.ndarray:
    from torch import nn

    from reweigh.integrations.torch import TorchLearner

    def build(n_features: int, n_actions: int) -> nn.Module:
        return nn.Sequential(nn.Linear(n_features, 64), nn.ReLU(), nn.Linear(64, n_actions))

    return learn(log, TorchLearner(build), scores=scores).predict(contexts)


METHODS: dict[str, Method] = {
    "auto": lambda log, contexts: learn(log).predict(contexts),
    "network": partial(network, "auto"),
    "softmax": lambda log, contexts: learn(log, "softmax").predict(contexts),
    "net-is": partial(network, "is"),
    "iswerm": lambda log, contexts: learn(log, "softmax", scores="is").predict(contexts),
    "dr": lambda log, contexts: learn(log, "softmax", scores="dr").predict(contexts),
    "vw": vowpal_wabbit,
    "forest": causal_forest,
}
NEEDS = {"network": "onnxscript", "net-is": "onnxscript", "vw": "vowpalwabbit", "forest": "econml"}


def tables(paths: list[Path], rounds: int, seed: int) -> Iterator[Problem]:
    for path in paths:
        served, kept, served_labels, kept_labels = split_table(path, seed)
        classifiers = (
            HistGradientBoostingClassifier(random_state=seed),
            ExtraTreesClassifier(200, random_state=seed),
        )
        ceiling = max(c.fit(served, served_labels).score(kept, kept_labels) for c in classifiers)
        score = partial(accuracy_score, kept_labels)
        for noise in (0, 1):
            log, logger = play(served, served_labels, noise, rounds, seed)
            floor = score(logger.probabilities(kept).argmax(axis=1))
            name = f"{path.name.partition('.')[0]}, σ={noise}"
            yield Problem(name, log, kept, score, floor, ceiling)


def campaigns(seeds: range) -> Iterator[Problem]:
    """The floor is uniform play, and the ceiling is the optimum."""
    for effect, outcome, seed in product(EFFECTS, OUTCOMES, seeds):
        case = make_case(effect, outcome, seed)
        log = BanditLog(*case[:4], batches=np.arange(len(case.actions)) // CAMPAIGN_BATCH)
        yield Problem(f"{effect}, {outcome}, {seed}", log, case.test_contexts, case.score, 0, 1)


def compare_methods(title: str, problems: Iterator[Problem], methods: list[str]) -> None:
    print_row(title, ["floor", "ceiling", *methods, "seconds"])
    rows, times = [], []
    for problem in problems:
        rows.append([problem.floor, problem.ceiling])
        times.append([])
        for method in methods:
            began = time.process_time()
            rows[-1].append(problem.score(METHODS[method](problem.log, problem.contexts)))
            times[-1].append(time.process_time() - began)
        print_row(problem.name, [*(f"{value:.3f}" for value in rows[-1]), f"{times[-1][0]:.1f}"])
    gains = np.array(rows) - np.array(rows)[:, :1]
    print_row("mean", [f"{value:.3f}" for value in np.mean(rows, axis=0)])
    print_row("gap closed", [f"{value:.1%}" for value in gains.mean(axis=0) / gains[:, 1].mean()])
    print_row("worst against the floor", [f"{value:+.3f}" for value in gains.min(axis=0)])
    print_row("median seconds", ["", "", *(f"{value:.1f}" for value in np.median(times, axis=0))])
    print()


def print_row(name: str, cells: list[str]) -> None:
    print(f"{name:<26}" + "".join(f"{cell:>9}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=table_paths, default=[], metavar="DIR")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS][:-1])
    parser.add_argument("--rounds", type=int, default=20_000, help="on each table")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=3, help="how many, for the campaigns")
    options = parser.parse_args()
    for method, package in NEEDS.items():
        if method in options.methods and find_spec(package) is None:
            print(f"{package} is not installed, so the column {method} is left out")
            options.methods.remove(method)
    with threadpool_limits(1):
        if options.data:
            problems = tables(options.data, options.rounds, options.seed)
            compare_methods("accuracy", problems, [m for m in options.methods if m != "forest"])
        problems = campaigns(range(options.seed, options.seed + options.seeds))
        compare_methods("share of the gain", problems, options.methods)


if __name__ == "__main__":
    main()

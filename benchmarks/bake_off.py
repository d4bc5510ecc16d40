"""How well do the online agents play?

    python benchmarks/bake_off.py --data DIR

The bake-off makes one pass over each shuffled table in DIR (`*.tsv` or `*.tsv.gz`, directly or
under `tables/`), pays 1 for the right `target`, and updates after every round. Our agents get raw
features. Vowpal Wabbit gets standardised ones, and the best of three learning rates on each table.
Then come the agents' regrets on every built-in env, and AutoAgent's speed.
"""

import argparse
import time
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
from quality import print_row, read_table, table_paths
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

import reweigh
from reweigh import agents

AGENTS = {
    "auto": agents.AutoAgent,
    "ε-greedy": agents.EpsilonGreedy,
    "thompson": agents.ThompsonSampling,
    "squarecb": agents.SquareCB,
    "γ=auto": lambda n_actions: agents.SquareCB(n_actions, gamma="auto"),
    "linucb": agents.LinUCB,
    "beta": agents.BetaThompsonSampling,
}
ENVS = "Linear", "Logistic", "MultiArmed", "Quadratic", "Margin", "Wheel", "Drift", "Digits"
CLICKS = "Logistic", "MultiArmed", "Digits"


def vowpal_wabbit_loss(rows: np.ndarray, labels: np.ndarray, rate: float, seed: int) -> float:
    from vowpalwabbit import Workspace

    model = Workspace(
        f"--cbify {labels.max() + 1} --cb_explore_adf --squarecb --gamma_scale 1000 "
        f"--gamma_exponent 0.5 -l {rate} --random_seed {seed} --quiet"
    )
    order = np.random.default_rng(seed).permutation(len(rows))
    for row, label in zip(scale(rows)[order], labels[order], strict=True):
        model.learn(f"{label + 1} | " + " ".join(f"f{j}:{x:.6g}" for j, x in enumerate(row)))
    return model.get_sum_loss() / len(rows)


def bake_off(paths: list[Path], seed: int) -> None:
    names, table = [*AGENTS][:-1], []
    rival = ["vw"] if find_spec("vowpalwabbit") else []
    print_row("mean loss", names + rival)
    for path in paths:
        rows, labels = read_table(path)
        env = gym.make("reweigh/Table-v0", data=rows, target=labels, holdout=0, replace=False)
        played = (AGENTS[name](int(labels.max()) + 1) for name in names)
        losses = [
            1 - reweigh.collect(env, a, rounds=len(rows), seed=seed).rewards.mean() for a in played
        ]
        if rival:
            losses.append(min(vowpal_wabbit_loss(rows, labels, r, seed) for r in (0.1, 0.5, 2)))
        print_row(path.name.partition(".")[0], [f"{loss:.3f}" for loss in losses])
        table.append(losses)
    print_row("mean", [f"{loss:.3f}" for loss in np.mean(table, axis=0)])
    if rival:
        ahead = (np.array(table) < np.array(table)[:, -1:]).sum(axis=0)
        print_row("tables ahead of vw", [*map(str, ahead[:-1])])


def regrets(rounds: int, seeds: range) -> None:
    print_row(f"regret in {rounds:,} rounds", [*AGENTS, "ratio"])
    for name in ENVS:
        envs = [gym.make(f"reweigh/{name}-v0", problem_seed=seed) for seed in seeds]
        means = [
            np.mean(
                [
                    reweigh.collect(
                        env, make(int(env.action_space.n)), rounds=rounds, seed=seed
                    ).regrets.sum()
                    for env, seed in zip(envs, seeds, strict=True)
                ]
            )
            if agent != "beta" or name in CLICKS
            else np.nan
            for agent, make in AGENTS.items()
        ]
        ratio = means[0] / np.nanmin(means[1:])
        print_row(name, [*(f"{mean:.0f}" for mean in means), f"{ratio:.2f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=table_paths, default=[], metavar="DIR")
    parser.add_argument("--rounds", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with threadpool_limits(1):
        if options.data:
            bake_off(options.data, options.seed)
        regrets(options.rounds, range(options.seed, options.seed + 5))
        began = time.perf_counter()
        reweigh.collect(gym.make("reweigh/Linear-v0"), agents.AutoAgent(5), rounds=100_000)
        print(f"AutoAgent plays {1e5 / (time.perf_counter() - began):,.0f} rounds a second")


if __name__ == "__main__":
    main()

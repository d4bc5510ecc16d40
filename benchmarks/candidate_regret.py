"""How well do the agents play a catalogue that turns over, beside Vowpal Wabbit?

    python benchmarks/candidate_regret.py

Each plays `Catalogue-v0` on the same rounds, and is updated after every one. Vowpal Wabbit gets
`--cb_explore_adf -q sa`, the context, each item's features and its name, and the best of three
learning rates, in hindsight. The score is the mean regret a round, over several problems.
"""

import argparse
import time
from functools import partial

import gymnasium as gym
import numpy as np
from vowpalwabbit import Workspace

import reweigh
from reweigh.agents import AutoAgent, EpsilonGreedy, LinUCB, ThompsonSampling

RATES = (0.02, 0.1, 0.5)


class VowpalWabbit:
    def __init__(self, options: str) -> None:
        self._model = Workspace(f"--cb_explore_adf -q sa --quiet {options}")

    def probabilities(self, contexts, candidates):
        examples = self._examples(contexts, candidates)
        given = np.array([self._model.predict(lines) for lines in examples])
        return given / given.sum(axis=1, keepdims=True)

    def update(self, contexts, actions, rewards, propensities, candidates):
        rounds = zip(
            self._examples(contexts, candidates), actions, rewards, propensities, strict=True
        )
        for lines, place, reward, propensity in rounds:
            lines[1 + place] = f"0:{-reward}:{propensity} {lines[1 + place]}"
            self._model.learn(lines)

    def _examples(self, contexts, candidates):
        def named(row):
            return " ".join(f"f{j}:{value:.5f}" for j, value in enumerate(row))

        features = np.stack([candidates[name] for name in candidates.names], axis=2)
        for context, offer, labels in zip(contexts, features, candidates.actions, strict=True):
            items = zip(offer, labels, strict=True)
            lines = [f"|a {named(own)} |i {label.replace(' ', '')}" for own, label in items]
            yield [f"shared |s {named(context)}", *lines]


def regrets(make_agent, rounds: int, problems: int) -> np.ndarray:
    envs = (gym.make("reweigh/Catalogue-v0", problem_seed=seed) for seed in range(problems))
    logs = (reweigh.collect(env, make_agent(), rounds=rounds, seed=s) for s, env in enumerate(envs))
    return np.array([log.regrets.mean() for log in logs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=10_000)
    parser.add_argument("--problems", type=int, default=5)
    options = parser.parse_args()
    players = {
        kind.__name__: [partial(kind, 10)]
        for kind in (AutoAgent, ThompsonSampling, LinUCB, EpsilonGreedy)
    }
    for name, flags in (("Vowpal Wabbit", ""), ("with --squarecb", "--squarecb")):
        players[name] = [partial(VowpalWabbit, f"{flags} -l {rate}") for rate in RATES]
    for name, makers in players.items():
        began = time.perf_counter()
        best = min(
            (regrets(make, options.rounds, options.problems) for make in makers), key=np.mean
        )
        speed = len(makers) * options.rounds * options.problems / (time.perf_counter() - began)
        error = best.std(ddof=1) / np.sqrt(len(best))
        print(
            f"{name:<18}{best.mean():.3f} ± {error:.3f}{speed:>10,.0f} rounds a second", flush=True
        )


if __name__ == "__main__":
    main()

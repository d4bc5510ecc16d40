"""How often does the band of `curve` hold at all ten shares at once?

    python benchmarks/curve_coverage.py [LOGS]

A score is uniform on (-1, 1). Action 1 adds the score to the reward, or a tenth of it to a click
rate of 0.15, and action 2 takes a little off. The adaptive logger is ε-greedy on a line for each
action, with ε = t^(-1/3). Every log has 4,000 rounds, and only the played action's propensity.

The truth is taken both for the rule with the curve's own thresholds, and for exact top shares.
"""

import sys
from itertools import product

import numpy as np

from reweigh import BanditLog
from reweigh.evaluation import curve

ROUNDS, BATCH = 4000, 100
FIXED = np.array([0.6, 0.3, 0.1])


def means(score: np.ndarray, clicks: bool) -> np.ndarray:
    effects = np.column_stack([0 * score, score, 0 * score - 0.3])
    return 0.15 + effects / 10 if clicks else 2 * score[:, None] ** 2 + effects


def play(adaptive: bool, clicks: bool, seed: int) -> tuple[BanditLog, np.ndarray]:
    """The log, and what the logger was expected to earn in each round."""
    rng = np.random.default_rng(seed)
    score = rng.uniform(-1, 1, ROUNDS)
    truth, lines = means(score, clicks), np.column_stack([np.ones(ROUNDS), score])
    paid = rng.random(truth.shape) < truth if clicks else truth + rng.normal(size=truth.shape)
    chances, actions = np.tile(FIXED, (ROUNDS, 1)), np.zeros(ROUNDS, dtype=int)
    for start in range(0, ROUNDS, BATCH):
        rows = slice(start, start + BATCH)
        if adaptive and start:
            seen = [np.flatnonzero(actions[:start] == action) for action in range(3)]
            fits = [
                np.linalg.lstsq(lines[own], 1.0 * paid[own, a])[0] for a, own in enumerate(seen)
            ]
            greedy, epsilon = (lines[rows] @ np.transpose(fits)).argmax(axis=1), start ** (-1 / 3)
            chances[rows] = np.where(np.arange(3) == greedy[:, None], 1 - epsilon, epsilon / 2)
        actions[rows] = (chances[rows].cumsum(axis=1)[:, :2] < rng.random((BATCH, 1))).sum(axis=1)
    played = np.arange(ROUNDS), actions
    log = BanditLog(
        {"score": score},
        actions,
        1.0 * paid[played],
        propensities=chances[played],
        batches=np.arange(ROUNDS) // BATCH if adaptive else None,
    )
    return log, (chances * truth).sum(axis=1)


def trial(adaptive: bool, clicks: bool, baseline: str, seed: int) -> tuple[bool, bool, float]:
    """Whether the band holds for each kind of truth, and its mean width."""
    log, logged = play(adaptive, clicks, seed)
    found = curve("constant:1", log, baseline, rank="score")
    cuts = found.thresholds, 1 - 2 * found.shares
    truths = [(1 - cut**2) / 4 / (10 if clicks else 1) for cut in cuts]
    if baseline == "logger":  # it changes, so the truth is a mean over these rounds
        score = log.contexts["score"]
        gains = means(score, clicks)[:, 1] - logged
        truths = [(score >= cut[:, None]) @ gains / ROUNDS for cut in cuts]
    rule, exact = (((found.lower <= each) & (each <= found.upper)).all() for each in truths)
    return rule, exact, float(np.mean(found.upper - found.lower))


def main(logs: int) -> None:
    print("| Logger | Reward | Baseline | Holds for the rules | For exact shares | Width |")
    for adaptive, clicks, baseline in product(*[(False, True)] * 2, ("constant:0", "logger")):
        found = [trial(adaptive, clicks, baseline, seed) for seed in range(logs)]
        rule, exact, width = np.mean(found, axis=0)
        names = "adaptive" if adaptive else "fixed", "clicks" if clicks else "normal", baseline
        print(f"| {' | '.join(names)} | {rule:.1%} | {exact:.1%} | {width:.3f} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)

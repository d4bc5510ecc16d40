"""How far off are the default estimate and `offcem`, as the catalogue grows?

    python benchmarks/grouped_weights.py

Every item is on offer in each of 3,000 rounds. The logger plays a softmax of one feature, and
the policy plays each context's best item. In the first world the reward is linear in the
features and their products with the context, as the reward model has it. In the second, each item
also has an effect of its own, which the policy knows and the model cannot.
"""

from itertools import product

import numpy as np
from scipy.special import softmax

from reweigh import read_log
from reweigh.evaluation import evaluate

ROUNDS, FEATURES = 3000, 3
LOGS_BY_ITEMS = {10: 200, 100: 200, 1000: 50, 5000: 20}


def trial(items: int, own: float, seed: int) -> list[tuple[float, bool, float]]:
    """For each method the error, whether the interval covers, and its width."""
    rng = np.random.default_rng(seed)
    features, x = rng.normal(size=(items, FEATURES)), rng.normal(size=ROUNDS)
    usual, taste = (features @ rng.normal(size=(FEATURES, 2)) / np.sqrt(2 * FEATURES)).T
    means = usual + own * rng.normal(size=items) + x[:, None] * taste
    chances = softmax(features[:, 0] / 2)
    actions = rng.choice(items, ROUNDS, p=chances)
    rewards = means[np.arange(ROUNDS), actions] + rng.normal(size=ROUNDS)
    table = {"x": x, "action": actions, "reward": rewards, "propensity": chances[actions]}
    log = read_log(table, candidates={"action": range(items), "c": features})
    truth, best = means.max(axis=1).mean(), means.argmax(axis=1)
    found = (evaluate(best, log, method=method) for method in ("stabilized", "offcem"))
    return [(e.value - truth, e.lower <= truth <= e.upper, e.upper - e.lower) for e in found]


def main() -> None:
    print("| Items | Own effects | Logs | Default | `offcem` |")
    for own, (items, logs) in product((0.0, 0.3), LOGS_BY_ITEMS.items()):
        found = np.transpose([trial(items, own, seed) for seed in range(logs)], (1, 2, 0))
        cells = [
            f"{np.sqrt(np.mean(errors**2)):.2f}, {covers.mean():.0%}, {np.median(widths):.2f}"
            for errors, covers, widths in found
        ]
        print(f"| {items:,} | {own:g} | {logs} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

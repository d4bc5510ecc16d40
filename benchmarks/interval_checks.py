"""False wins, continuous looking, a logger without a floor, and a near-perfect policy.

`reweigh study coverage` has the main grid. Run as `python benchmarks/interval_checks.py`.
"""

import argparse

import gymnasium as gym
import numpy as np

from reweigh import BanditLog, collect
from reweigh.agents import BetaThompsonSampling, EpsilonGreedy, ThompsonSampling
from reweigh.evaluation import BestArmStop, compare, confidence_path, evaluate, learn


class Remembered:
    """A table has few distinct contexts, so the policy is asked about each only once."""

    def __init__(self, policy):
        self.policy, self.answers = policy, {}

    def probabilities(self, contexts):
        keys = [row.tobytes() for row in np.asarray(contexts)]
        new = {key: row for row, key in enumerate(keys) if key not in self.answers}
        if new:
            answers = self.policy.probabilities(np.asarray(contexts)[list(new.values())])
            self.answers.update(zip(new, answers, strict=True))
        return np.array([self.answers[key] for key in keys])


def both_forms(log):
    return log, BanditLog(
        log.contexts, log.actions, log.rewards, None, log.propensities, log.n_actions
    )


def digits(seed, repeats):
    env = gym.make("reweigh/Digits-v0")
    opening = collect(env, EpsilonGreedy(10), rounds=15_000, batch_size=100, seed=seed)
    policy = Remembered(learn(opening))
    truth, rows = env.unwrapped.value(policy), []
    for fresh in range(1000 * (seed + 1), 1000 * (seed + 1) + repeats):
        log = collect(env, EpsilonGreedy(10), rounds=20_000, batch_size=100, seed=fresh)[15_000:]
        lead = truth - (1 - log.regrets.mean())
        for form in both_forms(log):
            value, difference = evaluate(policy, form), compare(policy, form)
            rows.append(
                (
                    value.lower <= truth <= value.upper,
                    difference.lower <= lead <= difference.upper,
                    difference.verdict == "better",
                    value.upper - value.lower,
                )
            )
    for name, means in zip(("all", "chosen"), np.reshape(rows, (-1, 2, 4)).mean(0), strict=True):
        line = "value covered {:.1%}, lead covered {:.1%}, better {:.1%}, width {:.3f}"
        print(f"Digits, policy {seed} ({truth:.4f}), {name}:", line.format(*means), flush=True)


def false_wins(means, noise, repeats):
    """The policy mixes the worst and the best arm so as to earn just what the logger did."""
    env, wins = gym.make("reweigh/MultiArmed-v0", means=means, noise=noise), np.zeros(2)
    for seed in range(repeats):
        log = collect(env, EpsilonGreedy(3), rounds=3000, seed=seed)
        share = ((log.probabilities @ means).mean() - means[0]) / (means[2] - means[0])
        policy = np.tile([1 - share, 0, share], (len(log), 1))
        wins += [compare(policy, form).verdict == "better" for form in both_forms(log)]
    print(f"False wins, arms {means}: {wins[0] / repeats:.1%} all, {wins[1] / repeats:.1%} chosen")


def three_arms(means, repeats):
    """The problems of Hadad et al. (2021): the third arm's lead over the first, at 90%."""
    env, rows = gym.make("reweigh/MultiArmed-v0", means=means, noise=3**-0.5), []
    for seed in range(repeats):
        log = collect(env, ThompsonSampling(3, floor_decay=0.7), rounds=10_000, seed=seed)
        third, first = (np.tile(np.eye(3)[arm], (len(log), 1)) for arm in (2, 0))
        lead = compare(third, log, first, alpha=0.1)
        rows.append((lead.lower <= means[2] - means[0] <= lead.upper, lead.upper - lead.lower))
    covered, width = np.mean(rows, axis=0)
    print(f"Three arms {means}: covered {covered:.1%}, mean radius {width / 2:.3f}", flush=True)


def first_arm(log):
    return np.tile(np.eye(log.n_actions)[0], (len(log), 1))


def without_floor(repeats):
    env, rows = gym.make("reweigh/MultiArmed-v0", means=(0.3, 0.6)), []
    for seed in range(repeats):
        log = collect(env, BetaThompsonSampling(2, floor=0), rounds=3000, batch_size=20, seed=seed)
        for form in both_forms(log):
            found = evaluate(first_arm(log), form)
            rows.append((found.lower <= 0.3 <= found.upper, "no exploration floor" in str(found)))
    for name, means in zip(("all", "chosen"), np.reshape(rows, (-1, 2, 2)).mean(0), strict=True):
        print(f"Thompson without a floor, {name}: covered {means[0]:.1%}, warned {means[1]:.1%}")


def continuous_looks(repeats):
    coins = gym.make("reweigh/MultiArmed-v0", means=(0.5, 0.5))
    gaussian = gym.make("reweigh/MultiArmed-v0", means=(0.5, 0.5), noise=1.0)
    misses = np.zeros(2)
    for seed in range(repeats):
        log = collect(coins, EpsilonGreedy(2, beta=0.5), rounds=3000, seed=seed)
        path = confidence_path(first_arm(log), log, reward_range=(0, 1))
        stop = BestArmStop()
        collect(gaussian, EpsilonGreedy(2, beta=0.5), rounds=3000, seed=seed, callbacks=[stop])
        misses += ((path.lower > 0.5) | (path.upper < 0.5)).any(), stop.result.best is not None
    print("Path ever missed {:.1%}, a tied arm was named best {:.1%}".format(*misses / repeats))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policies", type=int, default=2)
    parser.add_argument("--logs", type=int, default=60, help="fresh logs for each policy")
    parser.add_argument("--repeats", type=int, default=1000)
    arguments = parser.parse_args()
    three_arms((0.9, 1, 1.1), arguments.repeats)
    three_arms((0.5, 1, 1.5), arguments.repeats)
    false_wins((0.5, 1.0, 1.5), 1.0, arguments.repeats)
    false_wins((0.01, 0.02, 0.03), None, arguments.repeats)
    without_floor(arguments.repeats // 2)
    continuous_looks(arguments.repeats // 2)
    for seed in range(arguments.policies):
        digits(seed, arguments.logs)

"""A shop's daily cycle: serve, join the sales, learn, compare with the policy in service, swap.

Members respond to points, and others to a coupon. A coupon's sales come a day later.
"""

import csv
import tempfile
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

import reweigh
from reweigh.agents import Deployed, Uniform
from reweigh.evaluation import TreeLearner, compare, learn

OFFERS = ["nothing", "coupon", "points"]
CHANCE_OF_SALE = {False: [0.10, 0.30, 0.10], True: [0.10, 0.10, 0.35]}  # by membership
DAY, VISITS = timedelta(days=1), 1500


def serve(decider, morning, rng):
    """One day's visits. It returns the sales that they will lead to."""
    sales = []
    for visit in range(VISITS):
        now, member = morning + DAY * visit / VISITS, bool(rng.random() < 0.4)
        context = {"member": member, "age": int(rng.integers(18, 80))}
        decision = decider.decide(context, id=f"{morning:%m%d}-{visit}", time=now)
        if rng.random() < CHANCE_OF_SALE[member][OFFERS.index(decision.action)]:
            sales.append((decision.id, now + DAY * (decision.action == "coupon"), 1))
    return sales


def export(sales, until, path):
    """The shop's own record, which knows nothing of the bandit but its ids."""
    with path.open("w", newline="") as file:
        known = [sale for sale in sales if sale[1] < until]
        csv.writer(file).writerows([("id", "time", "reward"), *known])


def main(folder):
    journal, sales_file = folder / "offers.db", folder / "sales.csv"
    in_service, learned_until, sales, rng = "uniform", 0, [], np.random.default_rng(0)
    with reweigh.Decider(Uniform(3), seed=0, action_labels=OFFERS, journal=journal) as decider:
        for day in range(1, 6):
            morning = datetime(2025, 3, day)
            sales += serve(decider, morning, rng)
            export(sales, morning + DAY, sales_file)
            if day == 1:
                continue  # no round has had its whole window yet
            log = reweigh.read_log(journal, rewards=sales_file, window="1d", missing_reward=0)
            # Both are judged on later rounds than either has learned from.
            cut = (learned_until + len(log)) // 2
            challenger = learn(log[:cut], TreeLearner(depth=1), scores="dr")
            lead = compare(challenger, log[cut:], baseline=in_service)
            print(
                f"Day {day}: {len(log):,} rounds, lately earning {log[cut:].rewards.mean():.3f}. "
                f"The new policy leads by {lead.lower:+.3f} to {lead.upper:+.3f}."
            )
            if lead.lower > 0:
                in_service, learned_until = challenger, cut
                decider.swap(Deployed(challenger, epsilon=0.2), version=f"day {day}")
                print(f"It goes into service:\n{challenger}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))

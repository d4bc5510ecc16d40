"""A shop's month: serve by day, and each night join the sales, learn, gate, export and swap.

At first members respond to points, and others to a coupon. Halfway through, their tastes change.
A coupon's sales come a day later. `night` is all that a real shop would have to write.
"""

import csv
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

import reweigh
from reweigh import cli
from reweigh.agents import Deployed, Uniform

OFFERS, EPSILON = ["nothing", "coupon", "points"], 0.3
CHANGE, DAY, VISITS = 15, timedelta(days=1), 300  # the first day of the new tastes


def night(decider, folder):
    """Whether a new policy beat the one in service, and so has taken its place."""
    champion = folder / "champion.rwp"
    rounds = [folder / "offers.db", "--rewards", folder / "sales.csv", "--since", "6d"]
    rounds += ["--window", "1d", "--missing-reward", "0"]
    learner = ["--learner", "tree", "--learner-arg", "depth=1", "--scores", "dr"]
    gate = ["--baseline", champion, "--out", champion, "--require", "better"]
    if (status := cli.call("learn", *rounds, *learner, *gate)) == 1:
        return False
    if status or export(champion):
        raise RuntimeError(f"the night's job failed: see {folder / 'nights.txt'}")
    decider.swap(Deployed(reweigh.load_policy(champion), epsilon=EPSILON))
    return True


def export(policy):
    """For services that do not run Python. They explore just as the Decider does."""
    return cli.call("export", policy, "--epsilon", EPSILON, "--out", policy.with_suffix(".onnx"))


def chance_of_sale(day, member, offer):
    """The truth, which only a simulation knows."""
    liked = ("points", "coupon") if day < CHANGE else ("coupon", "nothing")
    return 0.6 if offer == liked[not member] else 0.1


def serve(decider, day, rng):
    """One day's visits. It returns the sales that they will lead to."""
    sales = []
    for visit in range(VISITS):
        now, member = datetime(2025, 4, day) + DAY * visit / VISITS, bool(rng.random() < 0.4)
        decision = decider.decide({"member": member, "age": int(rng.integers(18, 80))}, time=now)
        if rng.random() < chance_of_sale(day, member, decision.action):
            sales.append((decision.id, now + DAY * (decision.action == "coupon"), 1))
    return sales


def record(sales, day, path):
    """The shop's own record up to that midnight, which knows nothing of the bandit but its ids."""
    with path.open("w", newline="") as file:
        known = [sale for sale in sales if sale[1] < datetime(2025, 4, day) + DAY]
        csv.writer(file).writerows([("id", "time", "reward"), *known])


def month(folder, seed=0):
    """The policies that were shipped, by the day after which they were."""
    shipped, sales, rng = {}, [], np.random.default_rng([seed, 1])
    journal = folder / "offers.db"
    with reweigh.Decider(Uniform(3), seed=seed, action_labels=OFFERS, journal=journal) as decider:
        for day in range(1, 31):
            sales += (today := serve(decider, day, rng))
            record(sales, day, folder / "sales.csv")
            with (
                (folder / "nights.txt").open("a") as out,
                redirect_stdout(out),
                redirect_stderr(out),
            ):
                is_new = day > 1 and night(decider, folder)  # no window closes on the first day
            print(f"Day {day:2}: {len(today) / VISITS:.0%} of the visits lead to a sale.")
            if is_new:
                shipped[day] = reweigh.load_policy(folder / "champion.rwp")
                print(f"A new policy goes into service:\n{shipped[day]}")
    return shipped


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        month(Path(name))

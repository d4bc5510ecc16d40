"""Write the three tables of docs/ab-test.md beside this file.

In truth the new checkout makes a phone's user buy more often, and a desktop's less often. It does
not change how often an order is refunded. The test was ramped up just as a sale began.
"""

from pathlib import Path

import numpy as np
import pandas as pd

rng, n = np.random.default_rng(0), 6000
user, day = 10_001 + rng.permutation(n), np.sort(rng.integers(28, size=n))
device, past_orders = rng.choice(["phone", "desktop"], n, p=[0.6, 0.4]), rng.poisson(2, n)
new = rng.random(n) < np.where(day < 7, 0.1, 0.5)
chance = (
    0.15 + 0.02 * past_orders + 0.1 * (day >= 7) + new * np.where(device == "phone", 0.2, -0.15)
)
buyers = np.flatnonzero(rng.random(n) < chance)
start = np.datetime64("2025-03-01")

assignments = {"user": user, "assigned": start + day, "variant": np.where(new, "new", "old")}
users = {"user": user, "device": device, "past_orders": past_orders}
orders = {
    "user": user[buyers],
    "ordered": start + day[buyers] + rng.integers(3, size=len(buyers)),
    "revenue": rng.gamma(8, 5, len(buyers)).round(2),
    "refunded": 1 * (rng.random(len(buyers)) < 0.05),
}
folder = Path(__file__).parent
pd.DataFrame(assignments).to_csv(folder / "assignments.csv", index=False)
pd.DataFrame(users).iloc[12:].sort_values("user").to_csv(folder / "users.csv", index=False)
pd.DataFrame(orders).sort_values("ordered", kind="stable").to_csv(
    folder / "orders.csv", index=False
)

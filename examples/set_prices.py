"""From a log of prices to a pricing policy. The shop and its customers are simulated."""

import numpy as np

import reweigh
from reweigh.evaluation import check, compare, learn, split_log

rng, n = np.random.default_rng(0), 4000
basket, returning = rng.uniform(10, 100, n).round(2), rng.random(n) < 0.4

# The shop drew each delivery fee uniformly from 2 to 12, so each had the density 1/10.
fee = rng.uniform(2, 12, n).round(2)
most = 2 + basket / 15 + 2 * returning + rng.normal(0, 0.7, n)
orders = {"basket": basket, "returning": returning, "fee": fee, "revenue": fee * (fee < most)}
log = reweigh.read_log(
    orders,
    action="fee",
    reward="revenue",
    propensity="1/10",
    features="basket,returning",
    action_range=(2, 12),
)
print(check(log).sentence())

earlier, later = split_log(log)
policy = learn(earlier)
print(compare(policy, later).sentence())
print(compare(policy, later, "constant:5").sentence())

policy.save("fees.rwp")
carts = {"basket": [15, 50, 95], "returning": [False, True, True]}
fees = reweigh.load_policy("fees.rwp").predict(carts, seed=0)
for size, asked in zip(carts["basket"], fees, strict=True):
    print(f"A basket of {size}: ask {asked:.2f}")

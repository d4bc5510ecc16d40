"""Route requests among language models that have prices, and then take on a new model.

The reward is an answer's quality less what it cost. The models here are simulated.
"""

import numpy as np

import reweigh
from reweigh.agents import AutoAgent
from reweigh.evaluation import compare, learn

MODELS = [
    {"action": "small", "skill": 0.3, "price": 0.02},
    {"action": "medium", "skill": 0.6, "price": 0.12},
    {"action": "large", "skill": 0.9, "price": 0.35},
    {"action": "dated", "skill": 0.5, "price": 0.25},
]
NEWCOMER = {"action": "newcomer", "skill": 0.8, "price": 0.15}
rng = np.random.default_rng(0)


def net_quality(model: dict, difficulty: float) -> float:
    return 1 - difficulty * (1 - model["skill"]) - model["price"] + 0.1 * rng.normal()


# An agent routes the requests. Now and then a model is down, and so is not on offer.
router = reweigh.Decider(AutoAgent(len(MODELS)), seed=0)
for _ in range(1500):
    request = {"difficulty": rng.random()}
    offer = {model["action"]: model for model in MODELS if rng.random() < 0.8 or model is MODELS[0]}
    decision = router.decide(request, candidates=[*offer.values()])
    router.report(decision.id, net_quality(offer[decision.action], request["difficulty"]))

log = router.log()
policy = learn(log[:1000])
print(compare(policy, log[1000:], "uniform").sentence())

# The policy goes by skill and price, so it can use a model that the log never shows.
requests = {"difficulty": [0.05, 0.5, 0.95]}
picks, values = policy.predict(requests, candidates=[*MODELS, NEWCOMER], values=True)
for difficulty, pick, value in zip(requests["difficulty"], picks, values, strict=True):
    print(f"Difficulty {difficulty:.2f}: {pick}, expected to earn {value:.2f}")

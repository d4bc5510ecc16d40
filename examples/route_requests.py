"""Route requests among language models by their raw text, and then take on a new model.

The reward is an answer's quality less what it cost. The requests and the models are simulated.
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
# How hard each task is. Only the simulation knows: the router sees nothing but the words.
TASKS = {
    "fix the spelling in": 0.05,
    "suggest a title for": 0.1,
    "summarise": 0.45,
    "translate": 0.55,
    "find the flaw in the proof in": 1.3,
    "derive the formula in": 1.2,
}
OPENINGS = ["Please", "Could you", "I need you to", "Quickly"]
rng = np.random.default_rng(0)


def net_quality(model: dict, task: str) -> float:
    return 1 - TASKS[task] * (1 - model["skill"]) - model["price"] + 0.1 * rng.normal()


# An agent routes the requests. Now and then a model is down, and so is not on offer.
router = reweigh.Decider(AutoAgent(len(MODELS)), seed=0)
for task in rng.choice([*TASKS], 1500):
    text = f"{rng.choice(OPENINGS)} {task} draft {rng.integers(10_000)}."
    offer = {model["action"]: model for model in MODELS if rng.random() < 0.8 or model is MODELS[0]}
    decision = router.decide({"text": text}, candidates=[*offer.values()])
    router.report(decision.id, net_quality(offer[decision.action], task))

log = router.log()
policy = learn(log[:1000])
print(compare(policy, log[1000:], "uniform").sentence())

# The policy goes by words, skill and price. So it takes new requests, and a model that is new.
texts = ["Fix my spelling", "Translate this letter", "Is there a flaw in this proof?"]
picks, values = policy.predict({"text": texts}, candidates=[*MODELS, NEWCOMER], values=True)
for text, pick, value in zip(texts, picks, values, strict=True):
    print(f"{text!r}: {pick}, expected to earn {value:.2f}")

"""Playing Linear-v0, with 10 features and 5 actions: the rows that `speed.py` times.

The peers are handed their contexts and rewards ready-made, Vowpal Wabbit's as text, while
`collect` also pays for drawing them and for writing the log.
"""

import os
from functools import partial

import gymnasium as gym
import numpy as np
from timing import Row, Work

import reweigh

ACTIONS = 5


def rounds_in_advance(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    env, rng = gym.make("reweigh/Linear-v0").unwrapped, np.random.default_rng(0)
    contexts = env.sample_contexts(count, rng)
    return contexts, env.sample_rewards(env.mean_rewards(contexts), rng), rng.random(count)


def draw(probabilities: list[float], uniform: float) -> int:
    for action, probability in enumerate(probabilities):
        uniform -= probability
        if uniform < 0:
            return action
    return len(probabilities) - 1


def collect(agent: str, batch_size: int, rounds: int = 300_000):
    env, agent_type = gym.make("reweigh/Linear-v0"), getattr(reweigh.agents, agent)
    options = {"rounds": rounds, "batch_size": batch_size}
    return Work(lambda: reweigh.collect(env, agent_type(ACTIONS), **options), rounds)


def to_file(killed_at: float = 0.0, rounds: int = 3_000_000) -> Work:
    """A whole run, or what is left after a process was killed at that share of the rounds."""

    class Kill(reweigh.Callback):
        def on_rounds(self, block: reweigh.BanditLog) -> None:
            if block.first_round + len(block) >= killed_at * rounds:
                os._exit(0)

    def run(count: int, **options: object) -> None:
        env, agent = gym.make("reweigh/Linear-v0"), reweigh.agents.EpsilonGreedy(ACTIONS)
        reweigh.collect(env, agent, rounds=count, out="run.parquet", **options)

    run(1000)
    if killed_at:
        if not (child := os.fork()):
            run(rounds, callbacks=[Kill()])
        os.waitpid(child, 0)
    return Work(partial(run, rounds, resume=True), once=True)


def live(rounds: int = 30_000):
    contexts, rewards, uniforms = rounds_in_advance(rounds)
    rounds_ahead = list(zip(contexts[:, None], rewards.tolist(), uniforms.tolist(), strict=True))

    def work() -> None:
        agent = reweigh.agents.EpsilonGreedy(ACTIONS)
        for context, paid, uniform in rounds_ahead:
            given = agent.probabilities(context)[0].tolist()
            action = draw(given, uniform)
            agent.update(context, [action], [paid[action]], [given[action]])

    return Work(work, rounds)


def vowpal_wabbit(rounds: int = 30_000):
    import vowpalwabbit

    contexts, rewards, uniforms = rounds_in_advance(rounds)
    lines = ["| " + " ".join(f"f{j}:{x:.6f}" for j, x in enumerate(row)) for row in contexts]
    rounds_ahead = list(zip(lines, rewards.tolist(), uniforms.tolist(), strict=True))

    def work() -> None:
        model = vowpalwabbit.Workspace(f"--cb_explore {ACTIONS} --epsilon 0.1 --quiet")
        for line, paid, uniform in rounds_ahead:
            given = model.predict(line)
            action = draw(given, uniform)
            model.learn(f"{action + 1}:{-paid[action]}:{given[action]} {line}")
        model.finish()

    return Work(work, rounds)


def mabwiser(policy: str, rounds: int = 50_000):
    from mabwiser.mab import MAB, LearningPolicy

    contexts, rewards, _ = rounds_in_advance(rounds)

    def work() -> None:
        model = MAB(list(range(ACTIONS)), getattr(LearningPolicy, policy)(), seed=0)
        model.fit(np.arange(ACTIONS), rewards[:ACTIONS].diagonal(), contexts[:ACTIONS])
        for start in range(0, rounds, 100):
            rows = np.arange(start, start + 100)
            actions = np.array(model.predict(contexts[rows]))
            model.partial_fit(actions, rewards[rows, actions], contexts[rows])

    return Work(work, rounds)


VW = ("Vowpal Wabbit", vowpal_wabbit)
ROWS = [
    Row("file", "`collect`, 3,000,000 rounds to a file", to_file),
    Row("resume", "The same, resumed at 60%", partial(to_file, 0.6), "A whole run", to_file),
    Row(
        "agent-greedy",
        "`collect`, ε-greedy, every round",
        partial(collect, "EpsilonGreedy", 1),
        *VW,
    ),
    Row(
        "agent-thompson",
        "`collect`, Thompson, every round",
        partial(collect, "ThompsonSampling", 1),
        *VW,
    ),
    Row("agent-live", "ε-greedy, one decision and update by its methods", live, *VW),
    Row(
        "batches-greedy",
        "`collect`, ε-greedy, batches of 100",
        partial(collect, "EpsilonGreedy", 100),
        "MABWiser",
        partial(mabwiser, "LinGreedy"),
    ),
    Row(
        "batches-thompson",
        "`collect`, Thompson, batches of 100",
        partial(collect, "ThompsonSampling", 100),
        "MABWiser",
        partial(mabwiser, "LinTS"),
    ),
]

"""Envs, agents and the Decider, where the action is a number."""

import shutil
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import reweigh
from reweigh import Decider, collect
from reweigh.agents import (
    AutoAgent,
    Deployed,
    EpsilonGreedy,
    LinUCB,
    SquareCB,
    ThompsonSampling,
    Uniform,
    check_agent,
)
from reweigh.callbacks import Callback
from reweigh.evaluation import evaluate, learn, replay
from reweigh.studies import run_experiment, run_study

DOSES, PRICES = (0, 100), (5, 50)
FIXTURES = Path(__file__).parents[1] / "formats" / "fixtures" / "journals"
TABLE = {"size": [1, 1, 1, 2], "target": [10, 20, 60, 30]}


def dose(**settings):
    return gym.make("reweigh/Dose-v0", **{"n_features": 2} | settings)


class Thirds:
    """A user's own agent, which never learns."""

    n_actions = 3

    def __init__(self, action_range):
        self.action_range, self.seen = action_range, []

    def probabilities(self, contexts):
        return np.tile([0.2, 0.5, 0.3], (len(contexts), 1))

    def update(self, contexts, amounts, rewards, densities):
        self.seen += zip(amounts, densities, strict=True)


class Echo(gym.Env):
    """It pays the very number that it is given."""

    observation_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, *box):
        self.action_space = gym.spaces.Box(*box)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(1, np.float32), action.item(), True, False, {}


@pytest.mark.parametrize(
    ("name", "settings"),
    [("Pricing", {}), ("Dose", {}), ("Table", {"data": TABLE, "action_range": DOSES})],
)
def test_an_env_is_sound_and_plays_alike_in_every_form(name, settings):
    env = gym.make(name := f"reweigh/{name}-v0", **settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*symmetric and normalized")  # the units are natural
        check_env(env.unwrapped)
    forms = env, gym.Wrapper(env), gym.make_vec(name, 4, **settings)
    agent = Uniform(action_range=env.unwrapped.action_range)
    first, *others = (collect(each, agent, rounds=30) for each in forms)
    for other in others:
        for part in ("contexts", "actions", "rewards", "regrets"):
            assert np.allclose(getattr(first, part), getattr(other, part), rtol=1e-12, atol=0)
    env.reset()
    with pytest.raises(ValueError, match="one number from"):
        env.step(np.array([101.0]))


@pytest.mark.parametrize("name", ["Pricing", "Dose"])
def test_the_truth_agrees_with_brute_force_and_with_play(name):
    env = gym.make(f"reweigh/{name}-v0").unwrapped
    log = collect(env, Uniform(action_range=env.action_range), rounds=20_000)
    x, tried = log.contexts[:200], np.linspace(*env.action_range, 2001)
    best = np.max([env.mean_rewards(x, np.full(200, each)) for each in tried], axis=0)
    assert log.regrets[:200] == pytest.approx(
        best - env.mean_rewards(x, log.actions[:200]), abs=1e-4
    )
    assert env.value("uniform") == pytest.approx(log.rewards.mean(), abs=4 * stats.sem(log.rewards))
    assert env.value(env.best_amounts) == pytest.approx(env.optimal_value)


def test_a_table_pays_by_its_distance_to_the_target():
    env = gym.make("reweigh/Table-v0", data=TABLE, action_range=DOSES, holdout=0, replace=False)
    assert env.unwrapped.optimal_value == pytest.approx(-(10 + 0 + 40 + 0) / 400)
    assert env.unwrapped.value(lambda x: np.full(len(x), 30)) == pytest.approx(-60 / 400)
    log = collect(env, Uniform(action_range=(0, 5)), rounds=4)
    assert sorted(log.actions - 100 * log.rewards) == pytest.approx([10, 20, 30, 60])
    fractions = {"x": range(40), "target": np.linspace(0.01, 0.99, 40)}
    assert gym.make("reweigh/Table-v0", data=fractions).unwrapped.action_range == (0.01, 0.99)


def test_an_own_env_that_drifts_has_its_optimum_searched_for():
    class Moving(reweigh.BanditEnv):
        action_range = (0, 3)

        def sample_contexts(self, n, rng):
            return rng.random((n, 1))

        def mean_rewards(self, contexts, amounts, rounds):
            return -np.abs(amounts - contexts[:, 0] - rounds // 10)

    log = collect(Moving(), Uniform(action_range=(0, 3)), rounds=20)
    misses = np.abs(log.actions - log.contexts[:, 0] - np.arange(20) // 10)
    assert log.rewards == pytest.approx(-misses)
    assert log.regrets == pytest.approx(misses, abs=1e-4)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(-300, 300).map(lambda x: round(x, 1)), st.sampled_from([0.1, 0.7, 45]))
def test_single_precision_keeps_an_amount_in_its_cell_and_its_range(low, length):
    ends = low, round(low + length, 1)
    log = collect(Echo(*ends, (1,)), agent := Thirds(ends), rounds=60)
    assert log.action_range == ends
    assert log.actions.tolist() == log.rewards.tolist()
    chances = np.take([0.2, 0.5, 0.3], np.digitize(log.actions, np.linspace(*ends, 4)[1:3]))
    assert log.propensities == pytest.approx(3 * chances / length)
    assert agent.seen == [*zip(log.actions, log.propensities, strict=True)]


@pytest.mark.parametrize(
    ("env", "agent", "message"),
    [
        (Echo(0, 1, (2,)), Thirds((0, 1)), "several numbers"),
        (Echo(0, np.inf, (1,)), Thirds((0, 1)), "finite bounds"),
        (Echo(0, 9, (1,), int), Thirds((0, 1)), "Discrete"),
        (Echo(1e6, 1e6 + 1, (1,)), Thirds((0, 1)), "too coarse"),
        (Echo(0, 1, (1,)), Thirds((0, 2)), "from 0 to 2, but Echo has those from 0 to 1"),
        (Echo(0, 1, (1,)), Uniform(100), r"action_range=\(0, 1\)"),
        (gym.make("reweigh/Linear-v0"), Thirds((0, 1)), "a set of actions"),
    ],
)
def test_what_does_not_fit_is_refused(env, agent, message):
    with pytest.raises(ValueError, match=message):
        collect(env, agent, rounds=5)


@pytest.mark.parametrize("kind", [AutoAgent, EpsilonGreedy, ThompsonSampling, SquareCB, LinUCB])
def test_an_agent_learns_and_its_density_is_that_of_its_draws(kind):
    check_agent(agent := kind(action_range=DOSES))
    log = collect(dose(), agent, rounds=600)
    assert log.regrets[-200:].mean() < 0.4 * 0.55  # which uniform doses lose
    x, edges = log.contexts[:1], np.linspace(*DOSES, 101)
    densities = agent.density(x, edges[:-1] + 0.5)
    assert densities.sum() == pytest.approx(1)
    assert agent.density(x, [-1, 101]).tolist() == [0, 0]

    class Frozen:
        action_range = DOSES

        def probabilities(self, contexts):
            return agent.probabilities(x).repeat(len(contexts), axis=0)

        def update(self, *rounds):
            pass

    drawn = collect(dose(), Frozen(), rounds=4000, batch_size=4000)
    assert drawn.propensities == pytest.approx(agent.density(x, drawn.actions))
    cdf = np.interp(drawn.actions, edges, np.append(0, densities.cumsum()))
    assert stats.kstest(cdf, "uniform").pvalue > 1e-3


def test_epsilon_decays_as_stated():
    agent = EpsilonGreedy(action_range=PRICES)
    agent.update(np.zeros((64, 1)), prices := np.linspace(5, 50, 64), -np.abs(prices - 30))
    densities = agent.density([[0.0]], np.linspace(5.1, 49.9, 100))
    assert densities.max() == pytest.approx((1 - 65 ** (-1 / 3)) / 0.45)
    assert np.linspace(5.1, 49.9, 100)[densities.argmax()] == pytest.approx(30, abs=1.5)
    with pytest.raises(ValueError, match="51.0 is outside the range"):
        agent.update([[0.0]], [51], [0])


def test_raw_columns_and_a_state_past_the_window():
    rng, n = np.random.default_rng(0), 4500
    x, amounts = (
        {"city": rng.choice(["Rome", "Oslo"], n), "gap": [None, 1] * (n // 2)},
        rng.random(n),
    )
    rewards = 1e6 - 1e3 * np.abs(amounts - np.where(x["city"] == "Rome", 0.2, 0.7))
    agent, twin = AutoAgent(action_range=(0, 1)), AutoAgent(action_range=(0, 1))
    agent.update(x, amounts, rewards)
    twin.set_state(agent.get_state())
    asked = {"gap": [1, None], "city": ["Rome", "Oslo"]}
    assert agent.probabilities(asked).argmax(axis=1) == pytest.approx([20, 70], abs=3)
    for each in (agent, twin):
        each.update({name: cells[:300] for name, cells in x.items()}, amounts[:300], rewards[:300])
    assert np.array_equal(agent.probabilities(asked), twin.probabilities(asked))
    with pytest.raises(ValueError, match="does not belong"):
        AutoAgent(action_range=(0, 2)).set_state(agent.get_state())


def test_a_resumed_run_is_the_unbroken_one(tmp_path):
    class Crash(Callback):
        every = 70

        def on_rounds(self, block):
            if block.first_round + len(block) > 130:
                raise KeyboardInterrupt

    def run(**options):
        return collect(dose(), ThompsonSampling(action_range=DOSES), rounds=250, delay=3, **options)

    with pytest.raises(KeyboardInterrupt):
        run(out=(out := tmp_path / "log.parquet"), callbacks=[Crash()])
    resumed, whole = run(out=out, resume=True), run()
    assert resumed.action_range == DOSES
    assert np.array_equal(resumed.actions, whole.actions)
    assert np.array_equal(resumed.propensities, whole.propensities)


def test_a_warm_start_and_an_estimate_of_the_agent():
    log = collect(env := dose(), Uniform(action_range=DOSES), rounds=6000)
    agent = EpsilonGreedy(action_range=DOSES, epsilon=0.5).warm_start(log[:500])
    found, truth = evaluate(agent, log[500:]), env.unwrapped.value(agent)
    assert found.lower < truth < found.upper
    assert truth > 0.68
    assert collect(env, agent, rounds=100, seed=1).regrets.mean() < 0.4
    with pytest.raises(ValueError, match="already learned"):
        agent.warm_start(log[:500])
    with pytest.raises(ValueError, match="action_range"):
        AutoAgent(3).warm_start(log)
    with pytest.raises(ValueError, match="replay needs a set of actions"):
        replay(AutoAgent(action_range=DOSES), log)


def test_a_decider_settles_restarts_and_logs(tmp_path):
    def decider():
        options = {"journal": tmp_path / "live.db", "window": 5, "missing_reward": 0}
        return Decider(agent, seed=0, **options)

    agent, made = AutoAgent(action_range=PRICES), []
    with decider() as live:
        for t in range(120):
            made.append(decision := live.decide({"age": t % 7}, id=t, time=t))
            if decision.action < 30:
                live.report(t, decision.action, time=t + 1)
        with pytest.raises(ValueError, match="no mask"):
            live.decide({"age": 1}, [True] * 100, time=120)
        with pytest.raises(ValueError, match="another journal"):
            live.swap(Uniform(3))
    before, agent = agent, AutoAgent(action_range=PRICES)
    with decider() as live:
        assert live.decide({"age": 0}, id=119, time=119) == made[-1]
        assert np.array_equal(agent.probabilities([[3]]), before.probabilities([[3]]))
        live.save(tmp_path / "saved")
    loaded = Decider.load(tmp_path / "saved", agent := AutoAgent(action_range=PRICES))
    _, price, density = loaded.decide({"age": 3}, time=119)
    assert density == pytest.approx(agent.density([[3]], price).item())
    log = reweigh.read_log(tmp_path / "live.db")
    assert log.action_range == PRICES
    assert [*zip(log.actions, log.propensities, strict=True)] == [d[1:] for d in made[: len(log)]]
    assert np.array_equal(log.rewards, log.actions * (log.actions < 30))


def test_a_deployed_policy_keeps_to_whole_amounts_and_explores():
    rng = np.random.default_rng(0)
    x, prices = rng.random((600, 1)), rng.integers(5, 51, 600)
    rewards = -np.abs(prices - 15 - 20 * (x[:, 0] > 0.5))
    log = reweigh.BanditLog(x, prices, rewards, propensities=[1 / 45] * 600, action_range=PRICES)
    deployed = Deployed(policy := learn(log, "tree"), epsilon=0.3)
    live = Decider(deployed, seed=0)
    made = [live.decide([0.9]) for _ in range(400)]
    _, amounts, densities = np.array(made).T
    assert not (amounts % 1).any()
    assert densities == pytest.approx(0.7 * policy.density([[0.9]], amounts) + 0.3 / 45)
    assert np.mean(densities < 0.01) == pytest.approx(0.27, abs=0.08)
    live.swap(Thirds(PRICES))
    made += [live.decide([0.1]) for _ in range(20)]
    assert live.log(unreported=0).propensities.tolist() == [each.probability for each in made]


def test_the_stored_journal_of_amounts_opens(tmp_path):
    log = reweigh.read_log(shutil.copy(FIXTURES / "amounts_v3.db", tmp_path))
    assert (log.action_range, len(log)) == (PRICES, 3)
    assert log.actions.tolist() == log.extras["price"].tolist()
    assert log.propensities == pytest.approx(1 / 45)


def test_a_run_and_a_grid():
    config = {"env": "pricing", "agent": "thompson", "rounds": 400, "learner": "tree"}
    summary = run_experiment(config)
    assert summary["action_range"] == [5, 50]
    assert 0 < summary["true_value"] < summary["optimal_value"]
    grid = {"envs": "dose", "agents": "uniform", "rounds": 4000, "seeds": 1, "estimators": "ips"}
    table = run_study(grid | {"policies": ["optimal", "constant:40"]}, jobs=1).tables["estimates"]
    assert np.all(np.abs(table["estimate"] - table["true_value"]) < 0.25)

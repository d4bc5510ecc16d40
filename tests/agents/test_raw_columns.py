"""Agents on texts, dates, codes and lists as they come."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

import reweigh
from reweigh.agents import AutoAgent, Deployed, EpsilonGreedy, ThompsonSampling, Uniform
from reweigh.evaluation import TreeLearner, learn, replay

START = datetime(2025, 1, 1, tzinfo=UTC)


def column(kind, n, rng):
    """Nearly every cell is new, and only its tokens say which of two actions pays."""
    best, noise = rng.integers(2, size=n), rng.integers(10**6, size=n).tolist()
    spelled = {
        "text": lambda a, at: f"please {('refund', 'upgrade')[a]} my order {at}",
        "chinese": lambda a, at: f"请帮我{('退款', '升级')[a]}这个订单{at}",
        "list": lambda a, at: [f"t{at % 50}", ("new", "vip")[a], f"u{at % 47}"][: 2 + at % 2],
        "code": lambda a, at: f"{('SW', 'NE')[a]}{at}",
        "hour": lambda a, at: START + timedelta(days=at % 300, hours=12 * a + at % 11),
        "day first": lambda a, at: f"{START + timedelta(days=400 * a + at % 380):%d/%m/%Y}",
        "digits": lambda a, at: 10_000 + 14 * (at % 150) + 7 * a,
    }[kind]
    return [*map(spelled, best.tolist(), noise)], best


def history(kind, n, seed=0):
    rng = np.random.default_rng(seed)
    (cells, best), actions = column(kind, n, rng), rng.integers(2, size=n)
    return {"cell": cells, "age": rng.normal(size=n).tolist()}, actions, 1.0 * (actions == best)


def accuracy(agent, kind, **others):
    cells, best = column(kind, 300, np.random.default_rng(9))
    asked = {"cell": cells, "age": [0.0] * 300} | others
    return np.mean(agent.probabilities(asked).argmax(axis=1) == best)


def part(rounds, rows):
    contexts, actions, rewards = rounds
    return {name: cells[rows] for name, cells in contexts.items()}, actions[rows], rewards[rows]


@pytest.mark.parametrize("kind", ["text", "chinese", "list", "code", "hour", "day first", "digits"])
def test_each_kind_is_learned_beside_a_column_of_noise(kind):
    (contexts, *outcomes), agent = history(kind, 2500), AutoAgent(2)
    noise = column("text", 2500, np.random.default_rng(1))[0]
    agent.update(contexts | {"noise": noise}, *outcomes)
    assert accuracy(agent, kind, noise=noise[:300]) > 0.95


def test_a_text_and_a_number_add_up():
    rng, agent = np.random.default_rng(0), AutoAgent(2)
    (texts, cue), ages = column("text", 3000, rng), rng.normal(size=3000)
    gains, actions = 2 * cue - 1 + ages, rng.integers(2, size=3000)
    agent.update(
        {"text": texts[:2500], "age": ages[:2500]}, actions[:2500], (gains * actions)[:2500]
    )
    chosen = agent.probabilities({"text": texts[2500:], "age": ages[2500:]}).argmax(axis=1)
    assert np.mean(chosen == (gains[2500:] > 0)) > 0.92  # either alone gives at most 0.84


@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 300), max_size=3), st.sampled_from([AutoAgent, EpsilonGreedy]))
def test_neither_cuts_nor_snapshots_nor_questions_change_what_is_learned(cuts, kind):
    rounds, whole, agent = history("text", 300), kind(2), kind(2)
    whole.update(*rounds)
    for start, stop in zip([0, *sorted(cuts)], [*sorted(cuts), 300], strict=True):
        if start < stop:
            agent.probabilities(rounds[0])
            agent.update(*part(rounds, slice(start, stop)))
        state, agent = agent.get_state(), kind(2)
        agent.set_state(state)
    given = whole.probabilities(rounds[0])
    np.testing.assert_array_equal(agent.probabilities(rounds[0]), given)
    np.testing.assert_array_equal(agent.probabilities(part(rounds, slice(7, 8))[0]), given[7:8])


def test_large_whole_numbers_that_are_no_codes_are_read_as_any_others():
    rng = np.random.default_rng(0)
    prices, actions = rng.integers(100, 200, size=(1500, 1)), rng.integers(2, size=1500)
    rewards, said = (prices[:, 0] - 150) / 50 * actions + rng.normal(size=1500), []
    for contexts in (prices, prices / 1024):
        (agent := AutoAgent(2)).update(contexts, actions, rewards)
        said.append(agent.probabilities(contexts))
    np.testing.assert_allclose(*said)


def test_a_long_text_is_kept_only_as_far_as_it_is_read():
    agent = AutoAgent(2)
    agent.update({"text": [f"{at} word " * 20_000 for at in range(16)]}, [0] * 16, range(16))
    assert agent.get_state()["texts"].nbytes < 16 * 2100


def test_a_decider_takes_each_kind_and_its_journal_teaches_a_policy(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "live.db"
    (texts, best), paid = column("text", 500, rng), []
    lists, times = (column(each, 500, rng)[0] for each in ("list", "hour"))
    with reweigh.Decider(agent := ThompsonSampling(2), seed=0, journal=path) as decider:
        for text, tags, seen, right in zip(texts, [[], ["a"], *lists], times, best, strict=False):
            decision = decider.decide({"cell": text, "tags": tags, "seen": seen})
            paid.append(decision.action == right)
            decider.report(decision.id, paid[-1])
    assert np.mean(paid[-200:]) > 0.9
    reweigh.Decider(restarted := ThompsonSampling(2), seed=0, journal=path).close()
    asked = {"cell": texts, "tags": lists, "seen": times}
    np.testing.assert_array_equal(restarted.probabilities(asked), agent.probabilities(asked))
    log = reweigh.read_log(path)
    assert log.contexts["tags"][:2].tolist() == ["[]", '["a"]']
    assert learn(log, TreeLearner(1)).kinds == {"cell": "text", "tags": "list", "seen": "date"}


def test_a_saved_decider_has_the_same_tokens_in_another_process():
    path = Path(__file__).parents[1] / "formats/fixtures/journals/texts_v3.rwd"
    reweigh.Decider.load(path, agent := AutoAgent(2))
    assert accuracy(agent, "text") > 0.95


def test_a_state_from_before_tokens_goes_on_to_learn_them():
    rounds, agent = history("text", 700), AutoAgent(2)
    agent.update(*part(rounds, slice(100)))
    state = agent.get_state()
    agent.set_state({name: state[name] for name in state if not name.startswith(("token", "text"))})
    agent.update(*part(rounds, slice(100, None)))
    assert accuracy(agent, "text") > 0.95


def test_a_discount_follows_a_change_in_what_the_words_mean():
    (contexts, actions, rewards), agent = history("text", 1500), EpsilonGreedy(2, discount=0.99)
    agent.update(contexts, actions, np.where(np.arange(1500) < 1200, 1 - rewards, rewards))
    assert accuracy(agent, "text") > 0.9


def test_a_decider_gives_a_policy_the_time_that_it_learned_to_read():
    rng = np.random.default_rng(0)
    times = [START + timedelta(hours=at / 2) for at in range(1500)]
    actions, late = rng.integers(2, size=1500), np.array([each.hour >= 12 for each in times])
    rounds = {"age": rng.normal(size=1500)}, actions, 1.0 * (actions == late)
    log = reweigh.BanditLog(*rounds, propensities=[0.5] * 1500, time=times)
    decider = reweigh.Decider(Deployed(learn(log, TreeLearner(1)), epsilon=1e-9), seed=0)
    chosen = [decider.decide({"age": 0}, time=f"2025-06-01 {hour}:00") for hour in ("03", "20")]
    assert [each.action for each in chosen] == [0, 1]
    assert decider.log(unreported=0).feature_names == ("age",)


@pytest.mark.parametrize("kind", [AutoAgent, EpsilonGreedy])
def test_a_log_of_texts_starts_an_agent_and_replays_to_one(kind):
    log = reweigh.BanditLog(*history("text", 800), propensities=[0.5] * 800)
    (copy := kind(2)).set_state(kind(2).warm_start(log).get_state())
    assert accuracy(copy, "text") > 0.95
    assert replay(kind(2), log, batch_size=20).rewards[-100:].mean() > 0.8


def test_a_line_learns_a_table_of_texts_and_then_takes_its_observations():
    texts, best = column("text", 400, np.random.default_rng(0))
    data = {"cell": texts, "age": np.arange(400.0), "target": best}
    env, agent = gym.make("reweigh/Table-v0", data=data), EpsilonGreedy(2)
    reweigh.collect(env, agent, rounds=600)
    assert env.unwrapped.holdout_value(agent) > 0.85
    assert env.step(agent.probabilities(env.reset(seed=0)[0]).argmax())[1] == 1


@pytest.mark.parametrize("tells", ["label", "feature", "own text", "match"])
def test_candidates_are_told_apart_by_tokens_on_either_side(tells):
    rng, agent = np.random.default_rng(0), AutoAgent(2)
    texts, best = column("text", 1000, rng)
    names, own = rng.integers(10**9, size=(1000, 2)), np.arange(2000) % 2
    offers = {"id": np.arange(2000) // 2, "action": own if tells == "label" else names.ravel()}
    if tells == "feature":
        offers["size"] = 1.0 * own
    elif tells == "own text":
        good = own == best.repeat(2)
        offers["title"] = [f"a {('dull', 'fine')[a]} film {at}" for at, a in enumerate(1 * good)]
    elif tells == "match":
        texts = [f"find me k{each}" for each in names[np.arange(1000), best]]
        offers["title"] = [f"all about k{each}" for each in names.ravel()]

    def rounds(start, stop):
        asked = {name: cells[2 * start : 2 * stop] for name, cells in offers.items()}
        return {"id": np.arange(start, stop), "text": texts[start:stop]}, asked

    (contexts, asked), actions = rounds(0, 800), rng.integers(2, size=800)
    agent.update(contexts, actions, 1.0 * (actions == best[:800]), candidates=asked)
    contexts, asked = rounds(800, 1000)
    assert np.mean(agent.probabilities(contexts, candidates=asked).argmax(1) == best[800:]) > 0.95


def test_a_model_that_cannot_read_text_says_which_can():
    learned = EpsilonGreedy(2)
    learned.update([[1.0]], [0], [1.0])
    for agent in (learned, EpsilonGreedy(2, regressor=Ridge())):
        with pytest.raises(ValueError, match="An agent reads text if"):
            agent.probabilities({"text": ["hello"]})
    assert Uniform(2).probabilities([["hello"]]).tolist() == [[0.5, 0.5]]

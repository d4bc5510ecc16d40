from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import reweigh
from reweigh.agents import AutoAgent, Deployed, EpsilonGreedy, LinUCB, ThompsonSampling, Uniform
from reweigh.evaluation import evaluate, learn, replay


def catalogue(**settings):
    return gym.make("reweigh/Catalogue-v0", **settings)


@pytest.fixture(scope="module")
def table(shop_of):
    """Some situations have fewer offers."""
    shop = shop_of(rounds=400)
    rows = shop.by_round.assign(
        payoff=shop.means.ravel(), taste=shop.table["taste"].values.repeat(5)
    )
    return (
        rows.assign(id=rows["id"] - 2**60)
        .rename(columns={"id": "round"})
        .iloc[np.arange(2000) % 7 > 0]
    )


def test_both_envs_are_gymnasium_envs(table):
    for env in (catalogue(), gym.make("reweigh/Offers-v0", data=table)):
        check_env(env.unwrapped, skip_render_check=True)
        assert env.unwrapped.optimal_value > env.unwrapped.value("uniform") + 0.5


def test_the_catalogue_turns_over_and_its_truth_is_what_is_earned():
    env = catalogue(lifetime=500, noise=0.0)
    log = reweigh.collect(env, Uniform(10), rounds=3000)
    assert {*log[:500].candidates.actions.ravel()}.isdisjoint(log[1000:].candidates.actions.ravel())
    best = log.rewards + log.regrets
    assert best.mean() == pytest.approx(env.unwrapped.optimal_value, abs=4 * best.std() / 3000**0.5)


@pytest.mark.parametrize("kind", [EpsilonGreedy, ThompsonSampling, AutoAgent, LinUCB])
def test_an_agent_plays_new_items_well(kind):
    log = reweigh.collect(catalogue(lifetime=500), kind(10), rounds=2000)
    assert log.regrets[1500:].mean() < 0.25  # uniform play loses 1.5


def test_linucb_logs_its_floor_exactly_and_gives_the_rest_to_one_candidate(table):
    env, agent = gym.make("reweigh/Offers-v0", data=table, noise=0.5), LinUCB(5)
    log, blind = (reweigh.collect(env, each, rounds=1024) for each in (agent, Uniform(5)))
    assert log.regrets[512:].mean() < 0.25 * blind.regrets.mean()
    # The model has learned from all 1,024 rounds, and these offers have 4 or 5 candidates.
    offers, floor = log[:50].candidates, 1025 ** (-1 / 3)
    given = agent.probabilities(log[:50].contexts, candidates=offers)
    rest = given - floor * offers.mask / offers.mask.sum(axis=1, keepdims=True)
    assert rest == pytest.approx((1 - floor) * (rest == rest.max(axis=1, keepdims=True)), abs=1e-15)
    favourite = log.probabilities.max(axis=1)
    followed = (log.propensities == favourite).sum() - favourite.sum()
    assert abs(followed) < 4 * np.sqrt(favourite @ (1 - favourite))


@pytest.mark.parametrize(("alpha", "liked"), [(0, "known"), (30, "new")])
def test_linucb_is_hopeful_of_an_item_that_it_has_never_seen(alpha, liked):
    rng, agent = np.random.default_rng(0), LinUCB(2, alpha=alpha, floor=0)
    places, seen = rng.integers(2, size=256), {"action": ["known", "poor"], "size": [1, 0]}
    agent.update(np.zeros((256, 1)), places, rng.normal(-places), candidates=seen)
    offer = {"action": ["known", "new"], "size": [1, 0.5]}
    assert agent.probabilities([[0]], candidates=offer)[0, offer["action"].index(liked)] == 1


def test_a_bad_offer_is_refused_by_name_and_changes_nothing():
    agent, offer = LinUCB(2), {"action": ["a", "b"], "size": [1, np.inf]}
    with pytest.raises(ValueError, match=r"candidate 'b'.* infinite"):
        agent.update([[0]], [1], [1], candidates=offer)
    with pytest.raises(ValueError, match="no candidate is in place 2"):
        agent.update([[0]], [2], [1], candidates=offer)
    with pytest.raises(ValueError, match="row 1: the mask allows no candidate"):
        agent.probabilities([[0], [0]], [False, True], candidates=[["a", "b"], ["a"]])
    assert agent.get_state() == {"rounds": 0}


def test_a_tables_truth_is_its_own_arithmetic(table):
    env = gym.make("reweigh/Offers-v0", data=table, holdout=0)
    by_round = table.groupby("round")["payoff"]
    assert env.unwrapped.optimal_value == pytest.approx(by_round.max().mean())
    assert env.unwrapped.value("uniform") == pytest.approx(by_round.mean().mean())


def test_a_log_from_a_table_is_learned_from_and_judged_as_the_truth_has_it(table):
    env = gym.make("reweigh/Offers-v0", data=table, noise=0.5)
    log = reweigh.collect(env, EpsilonGreedy(5), rounds=2000)
    assert (log.feature_names, log.candidates.names) == (("taste",), ("quality", "style", "brand"))
    policy = learn(log[:1200], "softmax", scores="dr")
    found, truth = evaluate(policy, log[1200:]), env.unwrapped.value(policy)
    assert found.lower < truth < found.upper and truth > 0.9 * env.unwrapped.optimal_value
    served = reweigh.collect(env, Deployed(policy, epsilon=0.2), rounds=200, seed=1)
    assert np.median(served.propensities) == pytest.approx(0.8)


@pytest.mark.parametrize("settings", [{}, {"n_items": 12, "lifetime": 10**6}])
def test_a_run_resumes_and_is_saved_whole(tmp_path, settings):
    class Failing(reweigh.Callback):
        every = 100

        def on_rounds(self, block):
            if block.first_round + len(block) >= 200:
                raise KeyboardInterrupt

    options = {"rounds": 400, "out": tmp_path / "log.parquet"}
    with pytest.raises(KeyboardInterrupt):
        reweigh.collect(catalogue(**settings), AutoAgent(10), **options, callbacks=[Failing()])
    reweigh.collect(catalogue(**settings), AutoAgent(10), **options, resume=True)
    stored = reweigh.read_log(options["out"])
    unbroken = reweigh.collect(gym.Wrapper(catalogue(**settings)), AutoAgent(10), rounds=400)
    np.testing.assert_array_equal(stored.probabilities, unbroken.probabilities)
    np.testing.assert_array_equal(stored.candidates.actions, unbroken.candidates.actions)


def test_an_agents_state_holds_its_model_and_offers_may_be_any_size():
    agent, copy = ThompsonSampling(10), ThompsonSampling(10)
    log = reweigh.collect(catalogue(), agent, rounds=300)
    copy.set_state(agent.get_state())
    offer = {"action": [*"abc"]} | {f"c{j}": np.arange(3.0) - j for j in range(5)}
    given = agent.probabilities(log.contexts.matrix[:2], candidates=offer)
    assert given.shape == (2, 3)
    np.testing.assert_array_equal(
        copy.probabilities(log.contexts.matrix[:2], candidates=offer), given
    )


def test_an_agent_learns_what_features_do_not_say():
    env = catalogue(n_items=40, lifetime=10**6, item_noise=2.0, noise=0.5)
    assert reweigh.collect(env, AutoAgent(10), rounds=1500).regrets[1000:].mean() < 0.25


@pytest.mark.parametrize("kind", [EpsilonGreedy, LinUCB])
def test_a_replay_is_given_the_candidates(kind):
    log = reweigh.collect(catalogue(n_actions=3, noise=0.2), Uniform(3), rounds=3000)
    played = replay(kind(3), log, batch_size=20)
    assert 900 < len(played) < 1100 and played.rewards[500:].mean() > 0.35  # 0.57 at best
    assert played.action_labels == log.action_labels


@pytest.mark.parametrize(("items", "kind"), [(8, AutoAgent), (300, partial(LinUCB, floor=0.3))])
def test_a_decider_serves_new_items_and_its_journal_keeps_their_features(
    shop_of, items, kind, tmp_path
):
    shop, path, picks = shop_of(rounds=200, items=items), tmp_path / "live.db", []
    offers = [rows.drop(columns="id") for _, rows in shop.by_round.groupby("id")]
    for first in (0, 100):  # the second goes on from the journal
        with reweigh.Decider(kind(5), seed=0, journal=path) as decider:
            for row in range(first, first + 100):
                asked = {"taste": shop.table["taste"][row]}
                decision = decider.decide(asked, id=row, candidates=offers[row])
                assert decider.decide(asked, id=row, candidates=offers[row]) == decision
                decider.report(row, shop.earned([decision.action], [row]))
                picks.append(decision.action)
    assert shop.earned(picks[100:], slice(100, None)) > 0.8 * shop.means[100:].max(axis=1).mean()
    log = reweigh.read_log(path)
    assert log.to_dict()["action"].tolist() == picks
    assert log.candidates.names == ("quality", "style", "brand")
    assert sorted(filter(None, log.candidates.actions[7])) == sorted(shop.table["offer"][7])
    with reweigh.Decider(kind(5), seed=0, journal=path) as decider:
        with pytest.raises(ValueError, match="table of candidates"):
            decider.decide({"taste": 0})
        decider.swap(Deployed(learn(log, "softmax", scores="dr")))
        new = offers[0].assign(action=[*"abcde"], quality=[0, 0, 9, 0, 0])
        assert decider.decide({"taste": 0}, candidates=new).probability in (0.9, 0.025)


def test_stable_baselines3_plays_both(table):
    pytest.importorskip("sb3_contrib")
    from sb3_contrib import MaskablePPO
    from stable_baselines3 import PPO

    for kind, env in ((PPO, catalogue()), (MaskablePPO, gym.make("reweigh/Offers-v0", data=table))):
        model = kind("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0)
        log = reweigh.collect(env, model, rounds=128)
        assert len(log.candidates) == 128
        assert (
            -env.unwrapped.optimal_value < env.unwrapped.value(model) < env.unwrapped.optimal_value
        )

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reweigh
from reweigh.agents import EpsilonGreedy, ThompsonSampling, Uniform
from reweigh.evaluation import evaluate, learn, replay


class Fixed:
    """Plays one distribution, and notes what it is taught."""

    def __init__(self, *shares):
        self.shares, self.batches = shares, []

    def probabilities(self, contexts, mask=None):
        allowed = np.tile(self.shares, (len(contexts), 1)) * (1 if mask is None else mask)
        return allowed / allowed.sum(axis=1, keepdims=True)

    def update(self, contexts, actions, rewards, propensities):
        self.batches.append((contexts, actions, rewards, propensities))


def drawn(probabilities, *, full=True, contexts=None, **more):
    """A log whose metric `row` numbers the rounds."""
    rows = np.arange(len(probabilities))
    uniforms, rewards = np.random.default_rng(0).random((2, len(rows)))
    actions = (probabilities.cumsum(axis=1) < uniforms[:, None]).sum(axis=1)
    known = {"probabilities": probabilities} if full else {"n_actions": probabilities.shape[1]}
    chosen = probabilities[rows, actions]
    return reweigh.BanditLog(
        contexts, actions, rewards, propensities=chosen, metrics={"row": rows}, **known, **more
    )


def assert_share(hits, share):
    assert np.mean(hits) == pytest.approx(share, abs=4 * np.sqrt(share * (1 - share) / len(hits)))


@pytest.mark.parametrize("logger", [Uniform, lambda k: EpsilonGreedy(k, beta=0.25)])
def test_an_agent_learns_in_replay_as_it_does_live(logger):
    env, rounds = gym.make("reweigh/Linear-v0", n_actions=3, n_features=3), 60

    def halves(log):
        return log[:rounds].regrets.reshape(2, -1).mean(axis=1)

    def play(agent, rounds, seed):
        return reweigh.collect(env, agent, rounds=rounds, seed=seed, batch_size=5)

    live = np.array([halves(play(ThompsonSampling(3), rounds, seed)) for seed in range(200)])
    # Each replay shares its log's seed, which must not tie its draws to the logged actions.
    logs = [play(logger(3), 1200, seed) for seed in range(40)]
    again = [replay(ThompsonSampling(3), x, seed=s, batch_size=5) for s, x in enumerate(logs)]
    assert not any(each.warnings for each in again)
    replayed = np.array([*map(halves, again)])
    error = live.std(axis=0) * np.sqrt(1 / len(live) + 1 / len(replayed))
    assert (abs(replayed.mean(axis=0) - live.mean(axis=0)) < 3.5 * error).all()
    assert live[:, 0].mean() - live[:, 1].mean() > 7 * error[1]  # so learning would be missed


@pytest.mark.parametrize("full", [True, False])
def test_kept_rounds_are_even_over_contexts_and_time_and_follow_the_agent(full):
    x, late = np.arange(40_000) % 2, np.arange(40_000) >= 20_000
    first = np.where(late & (x == 1), 0.9, 0.5)
    log = drawn(np.c_[first, 1 - first], full=full, contexts=x[:, None])
    played = replay(Fixed(0.3, 0.7), log, batch_size=500)
    assert_share(np.isin(log.rewards, played.rewards), 0.1)
    assert not played.warnings
    assert_share(played.contexts[:, 0], 0.5)
    assert_share(late := played.extras["row"] >= 20_000, 0.5)
    assert_share(played.actions[late & (played.contexts[:, 0] == 1)], 0.7)


@settings(max_examples=15)
@given(st.integers(1, 40), st.integers(0, 9))
def test_the_agent_is_taught_just_the_rounds_that_are_returned(batch_size, seed):
    masks = np.arange(300)[:, None] % 3 != np.arange(3)
    city = np.array(["Lima", "Oslo"])[np.arange(300) % 2]
    log = drawn(masks / 2, masks=masks, contexts={"city": city}, id=np.arange(300) + 2**60)
    agent = Fixed(1, 2, 5)
    played = replay(agent, log, seed=seed, batch_size=batch_size)
    contexts, actions, rewards, propensities = zip(*agent.batches, strict=True)
    assert {len(batch) for batch in actions[:-1]} == {batch_size}
    assert played.batches.tolist() == [row // batch_size for row in range(len(played))]
    rows = np.flatnonzero(np.isin(log.rewards, np.concatenate(rewards)))
    assert (played.extras["id"] - 2**60).tolist() == rows.tolist()
    assert np.concatenate([each["city"] for each in contexts]).tolist() == city[rows].tolist()
    assert np.concatenate(actions).tolist() == played.actions.tolist() == [*log.actions[rows]]
    np.testing.assert_allclose(played.probabilities, agent.probabilities(rows, masks[rows]))
    np.testing.assert_array_equal(played.propensities, np.concatenate(propensities))
    # An agent that does not learn keeps the same rounds in any batches.
    assert played.rewards.tolist() == replay(Fixed(1, 2, 5), log, seed=seed).rewards.tolist()


@pytest.mark.filterwarnings("ignore:The mean of 1/propensity")
@pytest.mark.parametrize("full", [True, False])
def test_choices_that_the_logger_never_made_are_measured(full):
    log = drawn(np.tile([0.5, 0.5, 0], (8000, 1)), full=full)
    with pytest.warns(UserWarning, match=r"about (2[789]|3[012])\.\d% of the agent's choices"):
        assert replay(Fixed(0.4, 0.3, 0.3), log, batch_size=500).warnings
    assert "choices" not in str(replay(Fixed(0.4, 0.6, 0), log, batch_size=500).warnings)


def test_a_higher_rate_keeps_more_rounds_and_says_what_it_costs():
    shares = np.tile([0.995, 0.005], (8000, 1))
    with pytest.warns(UserWarning, match="Only .. of the 8,000 rounds"):
        replay(Fixed(0.5, 0.5), drawn(shares))
    with pytest.warns(UserWarning, match="about 40.0%"):  # 0.5 - 0.005 / 0.05
        replay(Fixed(0.5, 0.5), drawn(shares), rate=0.05, batch_size=99)
    with pytest.warns(UserWarning, match="above the least propensity, 0.005"):
        replay(Fixed(0.99, 0.01), drawn(shares, full=False), rate=0.05, batch_size=99)
    assert len(replay(Fixed(0.99, 0.01), drawn(shares), rate=0.5, batch_size=999)) > 3800
    with pytest.raises(ValueError, match="none of the 8,000 rounds"):
        replay(Fixed(0.5, 0.5), drawn(shares), rate=1e-9)


def test_nothing_is_judged_on_rounds_that_it_learned_from(tmp_path):
    env, logger, agent = gym.make("reweigh/Margin-v0"), EpsilonGreedy(2), EpsilonGreedy(2)
    log = reweigh.collect(env, logger, rounds=1500, out=tmp_path / "log.parquet")
    with pytest.raises(ValueError, match="The agent learned from these rounds"):
        replay(logger, log)
    played = replay(agent, reweigh.read_log(tmp_path / "log.parquet")[:1000], batch_size=20)
    for policy, rounds in ((agent, log), (agent, played), (learn(played, "softmax"), log)):
        with pytest.raises(ValueError, match="learned from these rounds"):
            evaluate(policy, rounds, method="ips")
        assert evaluate(policy, log[1000:], method="ips").rounds == 500
    played.save(tmp_path / "played.parquet")
    assert reweigh.read_log(tmp_path / "played.parquet").rewards.tolist() == [*played.rewards]


def test_a_feature_recorded_after_the_action_is_warned_of():
    shares = np.full((2000, 2), 0.5)
    log = drawn(shares, contexts={"opened": drawn(shares).actions})
    with pytest.warns(UserWarning, match="opened"):
        replay(Fixed(0.5, 0.5), log, batch_size=500)


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        (Uniform(3), {}, "has 3 actions, but the log has 2"),
        ("uniform", {}, "replay takes an agent"),
        (Uniform, {}, "is a class"),
        (Uniform(2), {"rate": 2}, "rate must be"),
        (Uniform(2), {"rate": 0}, "none of the 50 rounds"),
        (Uniform(2), {"batch_size": 0}, "batch_size must be"),
        (Uniform(2), {"seed": -1}, "seed must be"),
    ],
)
def test_bad_arguments_are_named(agent, options, message):
    with pytest.raises(ValueError, match=message):
        replay(agent, drawn(np.full((50, 2), 0.5)), **options)

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reweigh
from reweigh.agents import EpsilonGreedy


def linear():
    return gym.make("reweigh/Linear-v0", n_actions=3, n_features=2)


class Witness:
    """It notes how many rewards it knew in each round."""

    def __init__(self):
        self.rewards, self.known = [], []

    def probabilities(self, contexts):
        self.known += [len(self.rewards)] * len(contexts)
        return np.full((len(contexts), 3), 1 / 3)

    def update(self, contexts, actions, rewards, propensities):
        self.rewards += rewards.tolist()


class Look(reweigh.Callback):
    def __init__(self, every, interrupt_at=np.inf):
        self.every, self.interrupt_at = every, interrupt_at

    def on_rounds(self, block):
        if block.first_round >= self.interrupt_at:
            raise KeyboardInterrupt


@given(delay=st.integers(0, 70), batch_size=st.integers(1, 9))
def test_a_reward_arrives_at_the_first_update_after_its_delay(delay, batch_size):
    agent = Witness()
    log = reweigh.collect(linear(), agent, rounds=50, batch_size=batch_size, delay=delay)
    assert agent.known == [max(t - t % batch_size - delay, 0) for t in range(50)]
    assert agent.rewards == log.rewards.tolist()


@given(delay=st.integers(0, 70), batch_size=st.integers(1, 9), every=st.integers(1, 60))
def test_the_compiled_loop_delays_alike_however_it_is_cut(delay, batch_size, every):
    options = {"rounds": 60, "batch_size": batch_size, "delay": delay}
    fast, slow = EpsilonGreedy(3), EpsilonGreedy(3)
    a = reweigh.collect(linear(), fast, **options, callbacks=[Look(every)])
    b = reweigh.collect(gym.Wrapper(linear()), slow, **options)
    np.testing.assert_equal(a.to_dict(), b.to_dict())
    np.testing.assert_equal(fast.get_state(), slow.get_state())


@pytest.mark.parametrize(("delay", "batch_size"), [(5, 1), (37, 16), (250, 16)])
def test_rewards_on_their_way_survive_a_resume(delay, batch_size, tmp_path, monkeypatch):
    monkeypatch.setattr("reweigh.online.collecting.recorder._CHECKPOINT_SECONDS", 0)
    options = {"rounds": 400, "batch_size": batch_size, "out": tmp_path / "log.parquet"}
    with pytest.raises(KeyboardInterrupt):
        reweigh.collect(
            linear(), EpsilonGreedy(3), **options, delay=delay, callbacks=[Look(50, 150)]
        )
    with pytest.raises(ValueError, match=f"made with delay {delay}, not 0"):
        reweigh.collect(linear(), EpsilonGreedy(3), **options, resume=True)
    resumed = reweigh.collect(linear(), EpsilonGreedy(3), **options, delay=delay, resume=True)
    options["out"] = None
    whole = reweigh.collect(linear(), EpsilonGreedy(3), **options, delay=delay)
    np.testing.assert_equal(resumed.to_dict(), whole.to_dict())
    assert whole.run_id != reweigh.collect(linear(), EpsilonGreedy(3), **options).run_id


def test_a_negative_delay_is_refused():
    with pytest.raises(ValueError, match="delay must be a whole number"):
        reweigh.collect(linear(), Witness(), rounds=5, delay=-1)

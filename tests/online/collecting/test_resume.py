import resource
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest
from command_line import call
from stubs import Interrupt

import reweigh
from reweigh.agents import EpsilonGreedy, ThompsonSampling
from reweigh.io.duck import connect
from reweigh.io.stored import checkpoint, log_file


class Failing(gym.Wrapper):
    def __init__(self, after=None):
        super().__init__(gym.make("reweigh/Linear-v0", n_actions=3, n_features=2))
        self.left = after

    def step(self, action):
        if self.left == 0:
            raise RuntimeError("the env broke")
        self.left = self.left and self.left - 1
        return super().step(action)


class Stateless:
    """It has no get_state, so a resume must replay the log."""

    def __init__(self, n_actions):
        inner = ThompsonSampling(n_actions)
        self.probabilities, self.update = inner.probabilities, inner.update


def assert_same_log(a, b):
    assert (a.run_id, a.action_labels, a.warnings) == (b.run_id, b.action_labels, b.warnings)
    np.testing.assert_equal(a.to_dict(), b.to_dict())


@pytest.mark.parametrize("agent", [EpsilonGreedy, Stateless])
@pytest.mark.parametrize("batch_size", [1, 16])
def test_rounds_before_an_error_are_kept_and_resumed(agent, batch_size, tmp_path):
    options = {"rounds": 300, "batch_size": batch_size, "out": tmp_path / "log.parquet"}
    for steps, kept in ((105, 105), (170, 170)):
        with pytest.raises(RuntimeError, match="the env broke") as failure:
            reweigh.collect(Failing(steps), agent(3), **options, resume=True)
        assert len(failure.value.partial_log) == kept
    assert not options["out"].exists()
    assert "unfinished" in reweigh.read_log(options["out"]).warnings[0]
    resumed = reweigh.collect(Failing(), agent(3), **options, resume=True)
    assert_same_log(resumed, reweigh.collect(Failing(), agent(3), **options | {"out": None}))
    assert [path.name for path in tmp_path.iterdir()] == ["log.parquet"]


@pytest.mark.parametrize("make", [gym.make, lambda name: gym.make_vec(name, 4)])
def test_a_snapshot_taken_within_a_batch_resumes(make, tmp_path, monkeypatch):
    monkeypatch.setattr("reweigh.online.collecting.recorder._CHECKPOINT_SECONDS", 0)
    options = {"rounds": 501, "batch_size": 32, "out": tmp_path / "log.parquet"}
    env, agent = make("reweigh/Linear-v0"), ThompsonSampling(5)
    with pytest.raises(KeyboardInterrupt):
        reweigh.collect(env, agent, **options, callbacks=[Interrupt(90, start=200)])
    resumed = reweigh.collect(env, agent, **options, resume=True)
    assert_same_log(resumed, reweigh.collect(env, ThompsonSampling(5), **options | {"out": None}))


@pytest.mark.parametrize("snapshot_at", [0, 720])
def test_a_long_run_resumes_without_reading_its_early_rounds(snapshot_at, tmp_path, monkeypatch):
    class Stop(reweigh.Callback):
        every = 90

        def on_rounds(self, block):
            seconds = 0 if block.first_round < snapshot_at else 1e9
            monkeypatch.setattr("reweigh.online.collecting.recorder._CHECKPOINT_SECONDS", seconds)
            if block.first_round >= 900:
                raise KeyboardInterrupt

    def run(**options):
        env, agent = gym.make("reweigh/Drift-v0", period=100), EpsilonGreedy(5)
        return reweigh.collect(env, agent, rounds=1100, batch_size=7, delay=3, **options)

    monkeypatch.setattr("reweigh.online.collecting.player._BLOCK_CELLS", 1500)
    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path / "log.parquet", callbacks=[Stop()])
    assert_same_log(run(out=tmp_path / "log.parquet", resume=True), run())


def test_without_a_file_the_rounds_are_on_the_exception():
    with pytest.raises(RuntimeError) as failure:
        reweigh.collect(Failing(42), EpsilonGreedy(3), rounds=100)
    assert len(failure.value.partial_log) == 42


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "made with seed 0, not 1"),
        ({"agent": EpsilonGreedy(3, beta=0.5)}, "made with agent"),
        ({"rounds": 10}, "checkpoint holds 42"),
        ({"env": gym.wrappers.TransformReward(Failing(), abs)}, "env does not repeat"),
    ],
)
def test_another_run_cannot_resume_the_checkpoint(change, message, tmp_path):
    options = {"rounds": 100, "out": tmp_path / "log.parquet"}
    with pytest.raises(RuntimeError):
        reweigh.collect(Failing(42), EpsilonGreedy(3), **options)
    with pytest.raises(ValueError, match=message):
        reweigh.collect(
            **{"env": Failing(), "agent": EpsilonGreedy(3)} | options | change, resume=True
        )
    assert len(reweigh.read_log(options["out"])) == 42


SLOW_AGENT = """
import os, time
from reweigh.agents import EpsilonGreedy

class Slow(EpsilonGreedy):
    def update(self, *batch):
        time.sleep(float(os.environ.get("PAUSE", 0)))
        super().update(*batch)

def make(env, seed):
    return Slow(int(env.action_space.n))
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_command_resumes_to_the_unbroken_log(how, tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text(SLOW_AGENT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    command = [sys.executable, "-m", "reweigh", "collect", "linear", "--agent", "slow:make"]
    command += ["--rounds", "900", "--batch-size", "3", "--resume", "--out"]
    monkeypatch.setenv("PAUSE", "0.1")
    with subprocess.Popen([*command, "a.parquet"]) as process:
        while not (tmp_path / "a.parquet.checkpoint" / "index.zip").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(how)
    assert process.returncode == (130 if how == signal.SIGINT else -how)
    monkeypatch.delenv("PAUSE")
    for out in ("a.parquet", "b.parquet"):
        assert call([*command[3:], out]).exit_code == 0
    assert_same_log(reweigh.read_log("a.parquet"), reweigh.read_log("b.parquet"))


def test_scratch_files_of_a_killed_write_are_cleared(tmp_path):
    (tmp_path / ".log.parquet.5bcca6db.tmp").touch()
    (tmp_path / ".log.parquet.5bcca6db.tmp3zw").mkdir()
    (tmp_path / ".log.parquet.mine.tmp").touch()
    reweigh.collect(Failing(), EpsilonGreedy(3), rounds=5, out=tmp_path / "log.parquet")
    assert {path.name for path in tmp_path.iterdir()} == {"log.parquet", ".log.parquet.mine.tmp"}


def test_a_full_disk_leaves_the_old_file_whole(tmp_path):
    out, env = tmp_path / "log.parquet", gym.make("reweigh/Linear-v0")
    reweigh.collect(env, EpsilonGreedy(5), rounds=10, out=out)
    before, limits = out.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as failure:
            reweigh.collect(env, EpsilonGreedy(5), rounds=20_000, out=out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert out.read_bytes() == before
    assert len(failure.value.partial_log) > 0
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.parametrize("harm", [None, "flipped", "torn", "lost"])
def test_a_resumed_run_writes_only_the_pieces_that_it_lacks(harm, tmp_path, monkeypatch):
    monkeypatch.setattr("reweigh.online.collecting.recorder._CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(log_file, "_CELLS_AT_ONCE", 100 * 20)
    env, out = gym.make("reweigh/Linear-v0"), tmp_path / "log.parquet"
    run = partial(reweigh.collect, env, rounds=950, out=out)
    run(EpsilonGreedy(5), callbacks=[Interrupt(130, start=10_000)])
    unbroken = out.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        run(EpsilonGreedy(5), callbacks=[Interrupt(130, start=520)])
    piece, *others = tmp_path.glob("*.checkpoint/piece-*")
    whole = piece.read_bytes()
    if harm == "lost":
        piece.unlink()
    elif harm:
        flipped = whole[:900] + bytes([whole[900] ^ 1]) + whole[901:]
        piece.write_bytes(flipped if harm == "flipped" else whole[:900])
    written, register = [], log_file._registered
    monkeypatch.setattr(log_file, "_registered", lambda *a: written.append(a) or register(*a))
    run(EpsilonGreedy(5), resume=True)
    assert len(others) >= 4
    assert len(written) == 10 - len(others) - (harm is None)
    assert out.read_bytes() == unbroken


def test_a_run_encodes_its_rounds_without_reading_them_back(tmp_path, monkeypatch):
    monkeypatch.setattr("reweigh.online.collecting.recorder._CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(log_file, "_CELLS_AT_ONCE", 100 * 20)
    reads, read = [], checkpoint.read_archive
    monkeypatch.setattr(checkpoint, "read_archive", lambda *a: reads.append(a[0].name) or read(*a))
    run = partial(reweigh.collect, gym.make("reweigh/Linear-v0"), rounds=950)
    log = run(EpsilonGreedy(5), out=tmp_path / "log.parquet", callbacks=[Interrupt(130, 10_000)])
    assert reads == []
    assert_same_log(log, run(EpsilonGreedy(5)))


def test_pieces_are_written_again_when_a_column_appears(tmp_path, monkeypatch):
    class LateMask(gym.Wrapper):
        rounds = 0

        def reset(self, **options):
            context, _ = super().reset(**options)
            self.rounds += 1
            return context, {"action_mask": np.int8([1, 1, 0])} if self.rounds > 150 else {}

    monkeypatch.setattr("reweigh.online.collecting.recorder._CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(log_file, "_CELLS_AT_ONCE", 500)
    run = partial(reweigh.collect, rounds=250, callbacks=[Interrupt(30, start=10_000)])
    stored = run(LateMask(Failing()), EpsilonGreedy(3), out=tmp_path / "log.parquet")
    assert stored.masks[:, 2].sum() == 150
    assert_same_log(stored, run(LateMask(Failing()), EpsilonGreedy(3)))
    pq.write_table(pq.read_table(tmp_path / "log.parquet"), tmp_path / "copy.parquet")
    assert_same_log(reweigh.read_log(tmp_path / "copy.parquet"), stored)  # its digest is right


def test_ctrl_c_in_the_database_is_a_keyboard_interrupt():
    with pytest.raises(KeyboardInterrupt), connect(threads=1) as connection:
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        connection.execute("SELECT sum(hash(i)) FROM range(100000000000) AS t(i)")

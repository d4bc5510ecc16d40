"""A journal under damage, forks, readers and backups."""

import multiprocessing
import os
import shutil
import sqlite3
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from reweigh import Decider, read_log
from reweigh.agents import Uniform

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "live.db"


def opened(path):
    return Decider(Uniform(2), seed=0, journal=path)


def serve(decider, rounds):
    for step in range(rounds):
        decision = decider.decide({"x": step / 7, "city": "ab"[step % 2]}, unit=step % 5)
        decider.report(decision.id, step % 3, metrics={"spend": step})


def in_child(work):
    """It ends as a killed process does, without closing anything."""
    (child := FORK.Process(target=work)).start()
    child.join()
    assert child.exitcode == 0


def flip(file, place, bit=2):
    content = bytearray(file.read_bytes())
    content[place] ^= 1 << bit
    file.write_bytes(content)


def test_a_flipped_bit_is_never_read_as_another_value(path, tmp_path):
    with opened(path) as decider:
        serve(decider, 40)
    sound, rng, refused = read_log(path).to_dict(), np.random.default_rng(0), 0
    used = np.flatnonzero(np.frombuffer(path.read_bytes(), np.uint8))
    for place, bit in [
        (63, 0),
        (63, 1),
        *zip(rng.choice(used, 250), rng.integers(8, size=250), strict=True),
    ]:
        flip(copy := Path(shutil.copy(path, tmp_path / "copy.db")), place, bit)
        try:
            np.testing.assert_equal(read_log(copy).to_dict(), sound)
        except ValueError:
            refused += 1
    assert refused > 200


def test_a_decider_refuses_a_damaged_decision(path):
    with opened(path) as decider:
        decider.decide([1234.5], id="a")
    flip(path, path.read_bytes().index(np.float64(1234.5).tobytes()))
    with pytest.raises(ValueError, match="live.db is damaged.*row 1 of `decisions`"):
        opened(path).report("a", 1)


@pytest.mark.parametrize("place", [17, 200_000, -5])
def test_what_a_damaged_write_ahead_log_has_lost_is_told(place, path):
    kept = []
    in_child(lambda: kept.append(decider := opened(path)) or serve(decider, 100))
    flip(Path(f"{path}-wal"), place)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"has lost .*the last \d+ of 100 rewards"):
            read_log(path)
    with pytest.warns(UserWarning, match="goes on without them"):
        serve(opened(path), 1)
    assert "once lost" in read_log(path, missing_reward=0).warnings[0]


def test_a_write_ahead_log_that_was_copied_without_its_counts_is_not_vouched_for(path):
    kept = []
    in_child(lambda: kept.append(decider := opened(path)) or serve(decider, 5))
    Path(f"{path}-count").unlink()
    assert "cannot be noticed" in read_log(path).warnings[0]


@pytest.mark.filterwarnings("error")
def test_a_new_journal_ignores_the_counts_of_a_deleted_one(path):
    with opened(path) as decider:
        serve(decider, 5)
    path.unlink()
    serve(opened(path), 1)
    assert read_log(path).warnings == ()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("reader", [Decider.log, None])
def test_a_fork_during_a_read_loses_nothing(reader, path, monkeypatch):
    serve(decider := opened(path), 10)
    reading, forked, original = threading.Event(), threading.Event(), np.fromiter

    def held_up(*arguments):
        reading.set()
        forked.wait(0.3)  # for a fork that does not wait for this read
        return original(*arguments)

    def child_work():
        serve(decider, 10)
        halfway.set()
        parent_closed.wait()
        serve(decider, 100)

    halfway, parent_closed = FORK.Event(), FORK.Event()
    monkeypatch.setattr(np, "fromiter", held_up)
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(reader, decider) if reader else pool.submit(read_log, path)
        reading.wait()
        (child := FORK.Process(target=child_work, daemon=True)).start()
        forked.set()
        assert len(read.result()) == 10
    assert halfway.wait(60)
    decider.close()
    parent_closed.set()
    child.join()
    assert len(read_log(path)) == 120


def test_an_open_reader_does_not_hold_back_the_syncs(path, monkeypatch):
    decider, synced, fsync = opened(path), [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.append(os.fstat(file).st_ino) or fsync(file)
    )
    with closing(sqlite3.connect(path)) as reader:
        reader.executescript("BEGIN; SELECT * FROM decisions")
        for _ in range(2000):
            decider.decide([0])
        assert synced == [Path(f"{path}-wal").stat().st_ino] * 2


def test_nothing_can_be_written_during_a_checkpoint(path, monkeypatch):
    """That race is SQLite's WAL-reset bug."""
    connect, writable, automatic = sqlite3.connect, [], []

    class Watched(sqlite3.Connection):
        def execute(self, query, *values):
            if "wal_checkpoint" in query:
                with closing(connect(path, timeout=0)) as other:
                    try:
                        writable.append(bool(other.execute("BEGIN IMMEDIATE")))
                    except sqlite3.OperationalError:
                        writable.append(False)
            if query == "COMMIT":
                automatic.extend(super().execute("PRAGMA wal_autocheckpoint").fetchone())
            return super().execute(query, *values)

    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, **k, factory=Watched))
    decider, sizes = opened(path), []
    for _ in range(3):
        for _ in range(1000):
            decider.decide([0])
        sizes.append(Path(f"{path}-wal").stat().st_size)
    assert (writable, {*automatic}) == ([False] * 3, {0})
    assert sizes[2] < 1.5 * sizes[0]


def test_the_documented_backup_ends_under_steady_writes(path, tmp_path):
    manual = (Path(__file__).parents[3] / "docs" / "serving.md").read_text("utf-8")
    assert """sqlite3 live.db "VACUUM INTO 'copy.db'\"""" in manual
    serve(decider := opened(path), 200)
    with closing(sqlite3.connect(path)) as database:
        # A backup that starts again after each write would never end.
        database.set_progress_handler(lambda: decider.decide([0, "a"]) and None, 100)
        database.execute("VACUUM INTO ?", (str(tmp_path / "copy.db"),))
    assert decider.pending
    assert opened(tmp_path / "copy.db").log(unreported=0).rewards.sum() == 199


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two other users")
@pytest.mark.parametrize("running", [False, True])
def test_another_users_read_leaves_the_service_able_to_restart(running, path):
    serve(opened(path), 1)
    read_log(path)  # so that all is imported while it may be
    kept = []

    def service():
        os.setuid(60001)
        kept.append(decider := opened(shared))
        serve(decider, 3)
        if not running:
            decider.close()

    def analyst():
        os.setuid(60002)
        assert len(read_log(shared)) == 3

    with tempfile.TemporaryDirectory() as name:
        (shared := Path(name) / "live.db").parent.chmod(0o777)
        for work in (service, analyst, service):
            in_child(work)
            assert {file.stat().st_uid for file in shared.parent.iterdir()} == {60001}
        assert len(read_log(shared)) == 6


def test_a_loaded_decider_is_an_ordinary_database_in_memory(tmp_path):
    """One that SQLite has deserialised is named "x", and stops at 1 GiB."""
    serve(decider := Decider(Uniform(2), seed=0), 3)
    decider.save(tmp_path / "live.rwd")
    loaded = Decider.load(tmp_path / "live.rwd", Uniform(2))
    assert loaded._database.rows("PRAGMA database_list")[0] == (0, "main", "")

"""One log on many workers: wherever its parts are read and counted, the answer is the same."""

import json
import os
import shutil
import signal
import socket
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from command_line import answer, call
from loopback import local_cluster

from reweigh import read_log
from reweigh._support.spreading import spreading
from reweigh.data.log import each_block, header_of, rounds_of
from reweigh.evaluation import SoftmaxLearner, check, compare, evaluate, learn

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")

pytestmark = pytest.mark.filterwarnings("ignore:Setting `dashboard`")
ROWS = 3000


def export(seed=0):
    """A learning logger's table. One action and one city appear only late."""
    rng, row = np.random.default_rng(seed), np.arange(ROWS)
    x, chance = rng.normal(size=ROWS), 0.5 - 0.02 * (row // 250)
    treated = rng.random(ROWS) < chance
    return {
        "action": np.where(treated, np.where(row == 2900, "MAIL", "mail"), "none"),
        "reward": treated * x + rng.normal(size=ROWS),
        "propensity": np.where(treated, chance, 1 - chance),
        "x": x,
        "city": np.where(row > 2500, "Bergen", rng.choice(["Oslo", "Paris"], ROWS)),
        "time": np.datetime64("2025-01-01T00:00:00") + row,
        "id": np.char.add("r", row.astype(str)),
        "customer": rng.integers(400, size=ROWS),
        "batch": row // 250,
    }


def written(folder, table, ends=(700, 750, 2200, ROWS)):
    for day, (start, stop) in enumerate(zip((0, *ends), ends, strict=False)):
        (path := folder / f"day={day}" / "part.parquet").parent.mkdir(parents=True)
        pq.write_table(pa.table({name: cells[start:stop] for name, cells in table.items()}), path)
    return folder


def with_cell(table, name, row, cell):
    table[name] = np.where(np.arange(ROWS) == row, cell, table[name])
    return table


@pytest.fixture(scope="module")
def workers():
    with local_cluster(2) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield cluster, client


@pytest.fixture
def cluster(workers):
    with mock.patch("reweigh.data.log.STRETCH", 1100):
        yield workers[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return written(tmp_path_factory.mktemp("export"), export())


def assert_same(found, wanted):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = [*found.values()], [*wanted.values()]
    if isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    else:
        assert found == (pytest.approx(wanted, rel=1e-9) if type(wanted) is float else wanted)


TABLES = {
    "as exported": lambda t: (t, {"id": "id", "unit": "customer"}),
    "times that overlap": lambda t: (
        {n: c for n, c in with_cell(t, "time", 800, t["time"][5]).items() if n != "batch"},
        {"ignore": "id"},
    ),
    "skipped rows": lambda t: (
        t | {"reward": np.where(abs(np.arange(ROWS) - 1500) < 800, np.nan, t["reward"])},
        {"id": "id", "skip_invalid": True},
    ),
    "a kept column that changes": lambda t: (
        t | {"kept": np.where(np.arange(ROWS) > 2500, "x", "2025-01-01")},
        {"id": "id", "keep": "kept"},
    ),
    "named batches": lambda t: (t | {"batch": np.where(t["batch"] % 2, "a", "b")}, {"id": "id"}),
}


@pytest.mark.parametrize("case", TABLES)
@pytest.mark.filterwarnings("ignore:Some parts of the table need one another")
def test_parts_make_the_log_that_one_reading_makes(cluster, tmp_path, case):
    table, options = TABLES[case](export())
    path = written(tmp_path, table)
    whole, parted = read_log(path, **options), read_log(path, **options, cluster=cluster)
    assert header_of(parted) == header_of(whole)
    np.testing.assert_equal(rounds_of(parted)._asdict(), rounds_of(whole)._asdict())


def test_parts_find_the_crowded_columns_that_one_reading_finds(cluster, tmp_path):
    path = written(
        tmp_path, export() | {"who": np.char.add("c", (np.arange(ROWS) // 5).astype(str))}
    )
    with mock.patch("reweigh.io.ingest.crowded.MAX_CATEGORIES", 2000):
        whole, parted = read_log(path), read_log(path, cluster=cluster)
    assert parted.feature_names == ("x", "city", "customer", "day")
    assert header_of(parted) == header_of(whole)
    np.testing.assert_equal(rounds_of(parted)._asdict(), rounds_of(whole)._asdict())


def test_a_worker_that_shares_no_disk_reads_its_parts_again(cluster, folder, tmp_path):
    with mock.patch("tempfile.tempdir", str(tmp_path)):
        log = read_log(folder, id="id", cluster=cluster)
    (shelf,) = tmp_path.iterdir()
    shutil.rmtree(shelf)
    found = evaluate("uniform", log, cluster=cluster)
    assert_same(found.to_dict(), evaluate("uniform", read_log(folder, id="id")).to_dict())


@pytest.mark.parametrize(
    "line",
    [
        "check {} --id id --unit customer",
        "evaluate {} --id id --features x,city --policy constant:mail --by city",
        "compare {} uniform --id id --unit customer --features x --baseline constant:none",
    ],
)
def test_the_commands_answer_as_one_process_does(workers, cluster, folder, line):
    line = line.format(folder)
    assert_same(answer(f"{line} --cluster {workers[0].scheduler_address}"), answer(line))


def test_saved_logs_are_read_by_the_workers(cluster, folder, tmp_path):
    log = read_log(folder, id="id", features="x")
    log[:1700].save(tmp_path / "1.parquet")
    log[1700:].save(tmp_path / "2.parquet")
    found = compare("uniform", read_log(tmp_path, cluster=cluster), cluster=cluster)
    assert_same(found.to_dict(), compare("uniform", log).to_dict())


def test_predictions_and_their_draws_do_not_depend_on_the_parts(workers, folder, tmp_path):
    log = read_log(folder, id="id", features="x,city")
    policy = learn(log, SoftmaxLearner(stochastic=True), scores="is")
    policy.save(saved := tmp_path / "policy.rwp")
    line = f"predict {saved} {folder} --id id --seed 3"
    assert call(f"{line} --cluster {workers[0].scheduler_address} --out {tmp_path}/a.csv")[0] == 0
    pairs = zip(policy.predict(log.contexts, seed=3), log.extras["id"], strict=True)
    assert (tmp_path / "a.csv").read_text().split() == ["action,id", *map(",".join, pairs)]


@pytest.mark.parametrize("flags", ["--offered offer", "--candidates {}/items.csv"])
def test_the_workers_answer_rows_with_offers(workers, folder, tmp_path, flags):
    log = read_log(folder, id="id", features="x,city")
    learn(log, SoftmaxLearner(stochastic=True), scores="is").save(saved := tmp_path / "p.rwp")
    (tmp_path / "items.csv").write_text("action\nnone\nmail\n")
    offer = np.select(
        [np.arange(ROWS) < 900, np.arange(ROWS) < 2900], ["none", "mail|none"], "mail"
    )
    path = written(tmp_path / "rows", export() | {"offer": offer})
    line = f"predict {saved} {path} --seed 3 --probabilities --json {flags.format(tmp_path)}"
    shared, alone = call(f"{line} --cluster {workers[0].scheduler_address}"), call(line)
    assert (shared.exit_code, shared.stderr) == (0, "")
    found, wanted = (json.loads(each.stdout) for each in (shared, alone))
    assert [*found] == ["action", "prob_none", "prob_mail"] and found["action"] == wanted["action"]
    np.testing.assert_allclose(*(np.array(each["prob_mail"], float) for each in (found, wanted)))


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("propensity", 7.0, r"day=2/part.parquet, row 1250, column 'propensity'"),
        ("id", "r3", r"day=2/part.parquet, row 1250, .*first at .*day=0/part.parquet, row 3,"),
        ("reward", 99.0, r"day=2/part.parquet, row 1250: the reward 99 is outside"),
    ],
)
def test_an_error_names_the_file_and_the_row(cluster, tmp_path, column, cell, message):
    path = written(tmp_path, with_cell(export(), column, 2000, cell))
    with pytest.raises(ValueError, match=message):
        log = read_log(path, id="id", cluster=cluster)
        evaluate("uniform", log, method="ips", reward_range=(-9, 9), cluster=cluster)


def test_files_that_a_worker_cannot_see_are_named(cluster, folder, tmp_path):
    read_log(folder, id="id").save(path := tmp_path / "log.parquet")
    log = read_log(path, cluster=cluster)
    path.unlink()
    with spreading(cluster), pytest.raises(ValueError, match="a worker .* cannot open .*log.parq"):
        each_block(log, len)


def test_another_version_on_the_workers_is_refused(cluster, folder):
    other = mock.patch("reweigh.integrations.dask.source_digest", lambda: "other")
    with other, pytest.raises(ValueError, match="another version"):
        read_log(folder, cluster=cluster)


def test_a_policy_that_cannot_be_pickled_is_judged_here(cluster, folder):
    class Locked:
        lock = threading.Lock()

        def probabilities(self, contexts):
            return np.full((len(contexts), 2), 0.5)

    log = read_log(folder, id="id")
    with pytest.warns(UserWarning, match="not on the cluster: .*cannot be pickled"):
        found = evaluate(Locked(), log, method="ips", cluster=cluster)
    assert found.value == pytest.approx(evaluate("uniform", log, method="ips").value)


@pytest.mark.filterwarnings("error:Sending large graph")
def test_a_large_policy_is_sent_without_a_word(cluster, folder):
    class Large:
        weights = np.zeros(1_500_000)

        def probabilities(self, contexts):
            return np.full((len(contexts), 2), 0.5)

    assert evaluate(Large(), read_log(folder, id="id"), method="ips", cluster=cluster).valid


def test_a_killed_worker_changes_nothing(cluster, folder, tmp_path):
    here, mark = os.getpid(), str(tmp_path / "killed")

    class Fatal:
        def probabilities(self, contexts):
            if os.getpid() != here and not Path(mark).exists():
                Path(mark).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return np.tile([0.3, 0.7], (len(contexts), 1))

    log = read_log(folder, id="id", cluster=cluster)
    found = check(log, policy=Fatal(), cluster=cluster)
    assert Path(mark).exists()
    assert_same(found.to_dict(), check(log, policy=Fatal()).to_dict())


def test_a_scheduler_that_is_absent_or_goes_away_leaves_no_output(folder, tmp_path):
    learn(read_log(folder, features="x"), "tree", scores="is").save(saved := tmp_path / "p.rwp")
    line = f"predict {saved} {folder} --out {tmp_path}/a.csv --cluster"
    with dask.config.set({"distributed.comm.timeouts.connect": "300ms"}), socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # held, and not listening
        absent = call(f"{line} tcp://127.0.0.1:{ours.getsockname()[1]}")
        with local_cluster(0) as empty:

            def close(*_, **__):
                empty.sync(empty.scheduler.close)

            with mock.patch("reweigh.integrations.dask.warnings.warn", close):
                gone = call(f"{line} {empty.scheduler_address}")
    assert (absent.exit_code, "cannot reach a Dask scheduler" in absent.stderr) == (2, True)
    assert (gone.exit_code, "Error: the cluster went away" in gone.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["p.rwp"]

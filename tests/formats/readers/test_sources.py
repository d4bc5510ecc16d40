"""Frames, Parquet, JSON Lines, OBP's dict, reweigh's own files, and the public logs."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reweigh import BanditLog, read_log
from reweigh.io.ingest.typed_table import read_columns

COLUMNS = {
    "time": [datetime(2024, 1, day, tzinfo=UTC) for day in (3, 1, 2)],
    "age": [28, 31, None],
    "city": [None, "Köln", "Paris"],
    "member": [None, True, False],
    "user": [{"visits": 3.5}, {"visits": 1.234}, {"visits": 2.5}],
    "x": [[5, 6], [1, 2], [3, 4]],
    "action": ["1", "007", "1"],
    "reward": [0.0, 1.5, -2.0],
    "propensity": [0.125, 0.25, 0.5],
}
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]


def parquet(written):
    path = written(b"", "day=1/[a].parquet")
    pq.write_table(pa.table(COLUMNS), path)
    return path


SOURCES = {
    "dict": lambda _: COLUMNS,
    "records": lambda _: RECORDS,
    "pandas": lambda _: pd.DataFrame(COLUMNS, index=[7, 7, 1]),
    "nullable pandas": lambda _: (
        pd.DataFrame(COLUMNS).convert_dtypes().astype({"city": "category"})
    ),
    "polars": lambda _: pl.DataFrame(COLUMNS),
    "lazy polars": lambda _: pl.LazyFrame(COLUMNS),
    "arrow": lambda _: pa.table(COLUMNS),
    "two frames": lambda _: [pl.DataFrame(COLUMNS)[:2], pd.DataFrame(COLUMNS)[2:]],
    "parquet": parquet,
    "json lines": lambda written: written(
        "\n\n".join(json.dumps(record, default=str) for record in RECORDS), "log.jsonl"
    ),
    "json array": lambda written: written(json.dumps(RECORDS, default=str, indent=1), "log.json"),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_same_log(written, kind):
    log = read_log(SOURCES[kind](written))
    assert (log.action_labels, log.actions.tolist()) == (("007", "1"), [0, 1, 1])
    assert (log.rewards.tolist(), log.propensities.tolist()) == ([1.5, -2, 0], [0.25, 0.5, 0.125])
    assert log.feature_names == ("age", "city", "member", "user.visits", "x.0", "x.1")
    assert log.categories == {"city": ("Köln", "Paris")}
    np.testing.assert_array_equal(
        log.contexts.matrix,
        [[31, 0, 1, 1.234, 1, 2], [np.nan, 1, 0, 2.5, 3, 4], [28, np.nan, np.nan, 3.5, 5, 6]],
    )


@pytest.mark.parametrize("labels", [(False, True), ("1", "2"), (1, 2**60 + 1), (0.5, 1.5)])
def test_a_frames_labels_keep_their_type(labels):
    frame = pd.DataFrame({"action": labels, "reward": 1, "propensity": 0.5})
    assert repr(read_log(frame).action_labels) == repr(labels)


def test_a_frames_bad_cell_is_refused_by_row():
    with pytest.raises(ValueError, match="row 1, column 'reward'.*missing"):
        read_log(pd.DataFrame({"action": [0, 1], "reward": [1, np.nan], "propensity": 0.5}))
    with pytest.raises(ValueError, match="not a ndarray"):
        read_log(np.ones((2, 3)))


def test_json_numbers_keep_their_point_beside_decimal_commas(written):
    path = written(
        '{"action": 1, "reward": 1.234, "propensity": "0,5"}\n{"action": 1,\n', "a.jsonl"
    )
    with pytest.raises(ValueError, match="line 2: not valid JSON"):
        read_log(path)
    assert read_log(path, skip_invalid=True).rewards.tolist() == [1.234]


def test_open_bandit_pipelines_dict():
    by_position = np.array([[0.5, 0.1], [0.3, 0.2], [0.2, 0.7]])
    feedback = {
        "n_rounds": 2,
        "n_actions": 3,
        "context": np.array([[1.0, 2.0], [3.0, 4.0]]),
        "action_context": np.eye(3),
        "action": np.array([0, 1]),
        "position": np.array([0, 1]),
        "reward": np.array([1, 0]),
        "pscore": np.array([0.5, 0.2]),
        "pi_b": np.stack([by_position] * 2),
        "expected_reward": np.ones((2, 3)),
    }
    log = read_log(feedback)
    assert log.action_labels == (0, 1, 2)
    assert log.contexts.tolist() == [[1, 2], [3, 4]]
    np.testing.assert_array_equal(log.probabilities, by_position.T)
    assert log.candidates is None  # its action_context only says which action is which
    assert read_log(feedback | {"pi_b": None}).n_actions == 3
    with pytest.raises(ValueError, match="never guessed"):
        read_log(feedback | {"pi_b": None, "pscore": None})


def own(seed, labels=("a", "b")):
    rng = np.random.default_rng(seed)
    return BanditLog(
        {"x": rng.normal(size=6), "city": list("uvuvuv")},
        [0, 1] * 3,
        rng.normal(size=6),
        np.full((6, 2), 0.5),
        action_labels=labels,
        batches=[0, 0, 1, 1, 2, 2],
        regrets=rng.random(6),
    )


def saved(folder, *logs):
    for number, log in enumerate(logs):
        log.save(folder / f"{number}.parquet")
    return [folder / f"{number}.parquet" for number in range(len(logs))]


def test_pieces_of_one_run_stay_that_run(tmp_path):
    whole = own(0)
    log = read_log(saved(tmp_path, whole[1:3], whole[3:]), ignore="X")
    assert (log.run_id, log.first_round, log.feature_names) == (whole.run_id, 1, ("city",))
    assert log.batches.tolist() == whole.batches[1:].tolist()
    assert log.contexts["city"].tolist() == list("vuvuv")
    with pytest.raises(ValueError, match="counted twice"):
        read_log(saved(tmp_path, whole[:4], whole[3:]))


@pytest.mark.parametrize("labels", [("a", "b"), ("b", "a")])
def test_different_runs_are_joined_by_label(tmp_path, labels):
    first, second = own(0), own(1, labels)
    log = read_log(saved(tmp_path, first, second))
    assert [log.action_labels[action] for action in log.actions] == [*"ab" * 3, *labels * 3]
    assert log.batches.tolist() == [row // 2 for row in range(12)]
    assert log.regrets.tolist() == [*first.regrets, *second.regrets]
    assert log.feature_names == ("x", "city")


@pytest.mark.parametrize(
    "text",
    [
        "size,kind,target\n1.5,u,01\n2,v,2\n",
        "My table\n\nsize;kind;target\n1,5;u;01\n2;v;2\n",
        "My table,,\n,size,kind,target\n0,1.5,u,01\n1,2,v,2\n",
    ],
)
def test_read_columns(written, text):
    columns = read_columns(written(text), as_text=["Target"])
    assert np.asarray(columns).tolist() == [[1.5, "u", "01"], [2, "v", "2"]]


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ("x\n1,5\n2,5\n3,5\n", {"x": [1.5, 2.5, 3.5]}),
        ("Title\nx;y\n1,5;2,5\n3,5;4,5\n", {"x": [1.5, 3.5], "y": [2.5, 4.5]}),
        ("Title,,\nx,y,z\n1,2,3\n", {"x": [1], "y": [2], "z": [3]}),
        ("Title\nx,y\n1,2\n3,4\n", {"x": [1, 3], "y": [2, 4]}),
    ],
)
def test_read_columns_finds_the_header_without_names_to_go_by(written, text, table):
    found = read_columns(written(text)).to_dict()
    assert {name: cells.tolist() for name, cells in found.items()} == table


def test_reading_needs_no_data_frame_library(written):
    program = (
        "import sys; sys.modules.update(pandas=None, polars=None, pyarrow=None, pytz=None)\n"
        "from reweigh import read_log\n"
        "columns = {'action': ['a'], 'reward': [1], 'propensity': [0.5]}\n"
        "print(len(read_log(sys.argv[1])), len(read_log(columns)))"
    )
    done = subprocess.run([sys.executable, "-c", program, parquet(written)], capture_output=True)
    assert (done.stdout.split(), done.stderr) == ([b"3", b"1"], b"")


@pytest.mark.parametrize(
    ("name", "n_actions", "logged", "ips", "snips", "ess"),
    [
        ("bts_men", 34, 0.0069, 0.00300863, 0.00318942, 655.71),
        ("bts_women", 46, 0.0046, 0.00743758, 0.00237305, 2.08),
        ("random_men", 34, 0.0046, 0.0046, 0.0046, 10_000),
    ],
)
def test_open_bandit_dataset(shared_data, name, n_actions, logged, ips, snips, ess):
    path = shared_data / "logs" / "obd" / f"{name}.csv.gz"
    log = read_log(
        path, action="item_id", reward="click", propensity="propensity_score", time="timestamp"
    )
    weights = 1 / n_actions / log.propensities
    assert (len(log), log.n_actions, log.rewards.mean()) == (10_000, n_actions, logged)
    assert (weights * log.rewards).mean() == pytest.approx(ips, abs=1e-8)
    assert weights @ log.rewards / weights.sum() == pytest.approx(snips, abs=1e-8)
    assert weights.sum() ** 2 / (weights @ weights) == pytest.approx(ess, abs=0.005)


@pytest.mark.parametrize(
    "column", [{"reward": np.ma.array([1, 2], mask=[0, 1])}, {"action": ["a", pd.NA]}]
)
def test_other_libraries_missing_values_are_missing(column):
    table = {"action": ["a", "b"], "reward": [1, 2], "propensity": np.ones(2, np.longdouble)}
    with pytest.raises(ValueError, match="row 1.*it is missing"):
        read_log(table | column)


def test_reads_at_once_and_after_a_failure_keep_to_their_own_rows():
    def rewards(number):
        table = {"action": [0, 1], "reward": [f"${number}", "$0"], "propensity": [0.5, 0.5]}
        with pytest.raises(ValueError, match="propensity"):
            read_log(table | {"propensity": [0.5, 2]})
        return read_log(table).rewards.tolist()

    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(rewards, range(6))] == [[number, 0] for number in range(6)]

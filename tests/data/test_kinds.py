"""What columns are taken for, and that each way to hand one over gives the same features."""

import json
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pytest
from command_line import answer, call
from hypothesis import given
from hypothesis import strategies as st

from reweigh import BanditLog, read_log
from reweigh.data.dates import readings
from reweigh.data.words import items, prefixes, word_tokens, words
from reweigh.evaluation import check, learn

ROUNDS = 240
RNG = np.random.default_rng(0)
NUMBERS = RNG.permutation(ROUNDS).tolist()
TAGS = [RNG.choice(["a", "b c", "d", "e"], 1 + n % 3, replace=False).tolist() for n in NUMBERS]
DAYS = [datetime(2024, 1, 1) + timedelta(hours=31 * n) for n in NUMBERS]
COLUMNS = {
    "number": [NUMBERS, [n % 70 for n in NUMBERS], [n / 7 + 500 for n in NUMBERS]],
    "number or code": [[10_007 + 911 * (n % 30) for n in NUMBERS]],
    "category": [[f"{'xyz'[n % 3]}, FR" for n in NUMBERS], [f"1.2.{10 + n % 9}" for n in NUMBERS]],
    "category or text": [[f"please cancel plan no{n % 20}" for n in NUMBERS]],
    "code": [[f"SW{n % 9} {n}AB" for n in NUMBERS], [f"{n % 40:05}" for n in NUMBERS]],
    "text": [
        [f"hello, where is parcel {n}" for n in NUMBERS],
        [f"我想退款{chr(0x4E00 + n)}" for n in NUMBERS],
    ],
    "list": [
        TAGS,
        *([spell(t) for t in TAGS] for spell in (json.dumps, repr, "|".join, ", ".join)),
        [[*range(n % 4, 5)] for n in NUMBERS],
    ],
    "date": [DAYS, [f"{day:%d %b %Y}" for day in DAYS]],
    "number or date": [
        [1_700_000_000 + 999 * n for n in NUMBERS],
        [int(f"{d:%Y%m%d}") for d in DAYS],
    ],
}


def table_with(column):
    actions = np.arange(ROUNDS) // 2 % 2
    return {
        "x": column,
        "action": actions,
        "reward": np.arange(ROUNDS) % 2,
        "propensity": [0.5] * ROUNDS,
    }


@pytest.mark.parametrize(("kind", "column"), [(k, c) for k, each in COLUMNS.items() for c in each])
def test_a_column_is_taken_for_one_kind_however_the_log_is_made(kind, column):
    table = table_with(column)
    built = BanditLog(
        {"x": column}, table["action"], table["reward"], propensities=table["propensity"]
    )
    assert check(read_log(table)).kinds == check(built).kinds == {"x": kind}


def test_stated_kinds_are_kept_and_reported(tmp_path):
    pd.DataFrame(table_with([n % 5 for n in NUMBERS])).to_csv(
        path := tmp_path / "log.csv", index=False
    )
    assert answer(f"check {path} --kinds X=code")["kinds"] == {"x": "code"}
    assert "x (category)" in call(f"check {path} --categorical x").stdout
    log = read_log(path, kinds={"x": "text"})
    log[:100].save(first := tmp_path / "first.parquet")
    log[100:].save(second := tmp_path / "second.parquet")
    assert check(read_log([first, second])).kinds == {"x": "text"}
    assert check(read_log([first, second], kinds="x=number")).kinds == {"x": "number"}
    assert answer(f"learn {first} {second} --out {tmp_path}/p.rwp")["kinds"] == {"x": "text"}
    with pytest.raises(ValueError, match="not 'words'. The kinds are 'number'"):
        read_log(path, kinds="x=words")


SPELLINGS = [
    *(
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y %H:%M",
    ),
    *("%d %b %Y, %H:%M UTC", "%A, %B %d, %Y at %I:%M%p", "%a %b %d %H:%M:%S %Y", "%Y%m%dT%H%M%S"),
    *(
        "%d/%b/%Y:%H:%M:%S +0230",
        "%Y年%m月%d日 %H:%M",
        "%Y/%m/%d %H:%M CET",
        "%a %b %d %H:%M:%S EDT %Y",
    ),
    *("%Y-%m-%d %H:%M Europe/Paris", "%a %b %d %Y %H:%M:%S GMT-0500 (Eastern Standard Time)"),
]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_feature_is_read_as_the_time_would_be(spelling):
    texts = [
        day.strftime(spelling)
        for day in (datetime(2024, 1, 31, 0, 5), datetime(2024, 7, 14, 13, 30))
    ]
    log = read_log({"time": texts, "action": [0, 1], "reward": [0, 1]}, propensity=0.5)
    for text, moment in zip(texts, log.extras["time"], strict=True):
        assert moment.astype("datetime64[s]").astype(int) in readings(text)


@given(st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1)), st.integers(-12, 12))
def test_a_zone_does_not_change_a_moment(naive, hours):
    moment = naive.replace(microsecond=0, tzinfo=UTC)
    local = moment.astimezone(timezone(timedelta(hours=hours)))
    assert {*readings(str(local)), *readings(f"{local:%d %b %Y %H:%M:%S %z}")} == {
        moment.timestamp()
    }


@given(st.text(max_size=60))
def test_any_cell_has_tokens_and_readings(cell):
    assert len(readings(cell)) == 3
    assert all(word_tokens(word)[0] == f" {word} " and " " not in word for word in words(cell))
    assert "" not in [*items(cell), *prefixes(cell)]


def test_words_keep_their_marks_in_any_script():
    assert words("Cafe\u0301 ＡＢ, don't ΟΔΟΣ हिन्दी") == ["café", "ab", "don", "t", "οδοσ", "हिन्दी"]
    assert word_tokens("ab") == [" ab ", " ab", "ab "]
    assert word_tokens("退款") == [" 退款 ", "退", "款", "退款"]


def test_dates_in_an_unknown_order_are_a_category_until_that_is_stated():
    table = table_with([f"0{1 + n % 9}/0{1 + n % 7}/2024" for n in NUMBERS])
    policy, said = learn(log := read_log(table)), "'01/02/2024' in column 'x' is ambiguous"
    assert said in " ".join(check(log).warnings) and said in " ".join(policy.selection["warnings"])
    assert policy.kinds == {"x": "category"}
    assert learn(read_log(table, kinds="x=date:dmy")).kinds == {"x": "date"}


def test_a_slip_among_dates_counts_as_missing_and_is_named():
    table = table_with([*(f"{day:%Y-%m-%d}" for day in DAYS[2:]), "0000-00-00", "unknown"])
    table["reward"] = 1 * (table["action"] == (np.array(table["x"]) > "2024-06"))
    policy = learn((log := read_log(table))[:200])
    for warnings in (check(log).warnings, policy.selection["warnings"]):
        assert "count as missing: '0000-00-00'" in " ".join(warnings)
    played, values = policy.predict(
        {"x": ["2024-02-01", "2024-10-01", "unknown", None]}, values=True
    )
    assert (played[:2].tolist(), values[2]) == ([0, 1], values[3])


@pytest.fixture(scope="module")
def served():
    """A policy that goes by each of three columns, and a table of them."""
    rng, count = np.random.default_rng(1), 1500
    seen = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(90 * 1440, size=count), "min")
    tags = [
        rng.choice(["a", "b c", "d", "e"], rng.integers(3), replace=False).tolist() for _ in seen
    ]
    zips = rng.choice([*range(1000, 1012), *range(75_000, 75_018)], count)
    table = pd.DataFrame({"seen": seen, "tags": tags, "zip": [f"{each:05}" for each in zips]})
    actions, votes = (
        rng.integers(2, size=count),
        (seen.hour < 12) * 1 + zips % 2 + [("b c" in t) for t in tags],
    )
    log = read_log(
        table.assign(action=actions, reward=1 * (actions == (votes > 1))), propensity=0.5
    )
    policy = learn(log)
    assert (policy.predict(table) == (votes > 1)).mean() > 0.97
    return policy, table[:150]


def respelled(table):
    yield table.assign(seen=table.seen.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    yield table.assign(
        seen=table.seen.dt.strftime("%m/%d/%Y %I:%M %p"), tags=table.tags.map("|".join)
    )
    yield table.assign(
        zip=table.zip.astype(int), tags=table.tags.map(lambda t: repr(t[::-1]).upper())
    )
    yield table.assign(seen=(table.seen - pd.Timestamp(0)).dt.total_seconds())


def test_every_spelling_is_served_alike(served, tmp_path):
    policy, table = served
    expected = policy.predict(table, values=True)[1]
    policy.save(saved := tmp_path / "policy.rwp")
    for each in [table, *respelled(table)]:
        for contexts in (each, pl.from_pandas(each), each.to_dict("list")):
            np.testing.assert_allclose(
                policy.predict(contexts, values=True)[1], expected, atol=1e-9
            )
        each.to_csv(tmp_path / "rows.csv", index=False)
        each.to_parquet(tmp_path / "rows.parquet")
        for name in ("rows.csv", "rows.parquet"):
            printed = call(f"predict {saved} {tmp_path / name} --values").stdout.split()[1:]
            np.testing.assert_allclose(
                [float(row.split(",")[1]) for row in printed], expected, atol=1e-9
            )
    for row in range(8):
        for one in (table[row : row + 1], table.iloc[row].to_dict()):
            assert policy.predict(one, values=True)[1] == pytest.approx(expected[row])


def test_lists_that_are_all_empty_are_served(served, tmp_path):
    row = {"seen": "2024-01-02T03:00", "tags": [], "zip": 1001}
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    served[0].save(saved := tmp_path / "policy.rwp")
    assert call(f"predict {saved} {path}").stdout.split() == ["action", "1"]


@pytest.mark.parametrize(
    ("cell", "said"), [("soon", "'soon' cannot be read"), ("01/02/2024", "ambiguous")]
)
def test_a_date_in_doubt_is_not_served(served, cell, said):
    with pytest.raises(ValueError, match=f"row 1: .*{said}"):
        served[0].predict({"seen": ["2024-01-02", cell], "tags": ["a", "d"], "zip": [1000, 1001]})

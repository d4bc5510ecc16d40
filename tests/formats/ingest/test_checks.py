"""What a log table's columns mean, and which rows are refused."""

import gzip

import numpy as np
import pytest

from reweigh import read_log
from reweigh.data.log import is_held, rounds_of

TABLE = 'note,action,reward,propensity\n"two\nlines",a,1,0.5\n\nx,b,0,0.5\n'  # the next line is 6
FULL = "action,reward,propensity,prob_a,prob_b,prob_c\na,1,0.5,0.5,0.25,0.25\n"
MASKED = "action,reward,prob_a,prob_b,allowed_a,allowed_b\na,1,1,0,yes,FALSE\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *(
            (f"{TABLE}x,c,1,{cell}\n", "line 6, column 'propensity'")
            for cell in ("", "0", "-0.1", "1.01", "NaN", "inf", "high")
        ),
        *(
            (f"{TABLE}x,c,{cell},0.5\n", "line 6, column 'reward'")
            for cell in ("", "nan", "-inf", "1e999", "#DIV/0!")
        ),
        (f"{TABLE}x, ,1,0.5\n", "line 6, column 'action'"),
        (f"{TABLE}Total,,1,1\n", "line 6: this is a totals row"),
        (f"{TABLE},Average,0.5,0.5\n", "line 6: this is a totals row"),
        (f"{TABLE}x,c,1\n", "line 6: .*column 'propensity' is missing"),
        (f"{TABLE}x,c,1,0,5\n", "line 6: the row has 5 cells"),
        (f"{TABLE}{',' * 40}x\n", r"line 6: the row has \d+ or more cells"),
        (f"{FULL}b,1,0.3,0.5,0.3,0.1\n", "line 3: .*'prob_a'.* sum to 0.9"),
        (f"{FULL}b,1,0.3,0.5,0.301,0.189\n", "line 3: .* sum to 0.99"),
        (f"{FULL}b,1,0.26,0.5,0.25,0.25\n", "line 3, column 'propensity'.*'prob_b'"),
        (f"{FULL}b,1,0.5,0.6,0.5,-0.1\n", "line 3, column 'prob_c'"),
        (f"{FULL}d,1,0.5,0.5,0.25,0.25\n", "line 3, column 'action': 'd'"),
        (f"{MASKED}b,1,1,0,1,1\n", "line 3, column 'prob_b'"),
        (f"{MASKED}b,1,0,1,1,0\n", "line 3, column 'allowed_b'"),
        (f"{MASKED}a,1,0.5,0.5,1,0\n", "line 3, column 'prob_b': the mask forbids"),
        (f"{MASKED}a,1,1,0,1,2\n", "line 3, column 'allowed_b'"),
    ],
)
def test_a_bad_row_is_refused_by_place_or_skipped_on_request(written, text, message):
    path = written(text)
    with pytest.raises(ValueError, match=f"log.csv, {message}"):
        read_log(path)
    log = read_log(path, skip_invalid=True)
    assert len(log) == (2 if text.startswith(TABLE) else 1)
    assert log.warnings[0].startswith(f"Skipped 1 invalid row of {len(log) + 1}.")
    if text.startswith(TABLE):
        assert log.action_labels == ("a", "b")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("action,reward\na,1\n", {}, "no column 'propensity'.*never guessed"),
        (TABLE, {"action": "actoin"}, "did you mean 'action'"),
        (TABLE, {"ignore": "nope"}, "no column 'nope'"),
        (TABLE, {"features": ["reward"]}, "named twice"),
        (TABLE, {"reward": "reward", "cost": "note"}, "not both"),
        (TABLE, {"actions": "a,c"}, "line 5, column 'action': 'b'"),
        (TABLE + 'x,b,1,"0.5\nx,b,1,0.5\n', {"skip_invalid": True}, "line 6: a quote is opened"),
        (TABLE + '"x,b,1,0.5\n"y,b,1,0.5\n', {}, "line 6: a quote is opened"),
        (TABLE + '"a "b" c",b,1,0.5\n', {}, 'line 6: .* a quote is written ""'),
        ("x,x,action,reward,propensity\n1,2,a,1,1\n", {}, "columns 1 and 2 are both named"),
        ("action,reward,propensity\n", {}, "no rows"),
        ("action,reward,propensity\na,1,0\n", {"skip_invalid": True}, "all 1 rows are invalid"),
        ("action,reward,propensity,batch\na,1,1,2\na,1,1,1\n", {}, "line 3, column 'batch'"),
        (" \n", {}, "is empty"),
        ("action,reward,propensity" + ",x" * 5000, {}, "past the limit of 5,000"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_unusable_table_is_explained(written, content, options, message):
    with pytest.raises(ValueError, match=message):
        read_log(written(content), **options)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (gzip.compress(TABLE.encode())[:-12], "log.csv.gz", "cannot be read"),
        (gzip.compress(b"a" * 17_000_000), "log.csv.gz", "line 1: past the limit"),
        (b"PAR1\x15 cut short", "log.parquet", "log.parquet"),
        (b"PK\x03\x04", "log.xlsx", "is no workbook"),
        (b"PK\x03\x04\xff", "log.csv.zip", "unpack it"),
        (b"BZh9\xff", "log.csv.bz2", "unpack it"),
        (b"ARROW1\xff", "log.feather", "save it as Parquet"),
        ('{"action":{"0":"a"},"reward":{"0":1}}', "log.json", "not JSON Lines"),
        ('{"rows": [{"action": "a"}]}', "log.json", "not JSON Lines"),
        ('{\n  "action": ["a"]\n}', "log.json", "not JSON Lines"),
    ],
    ids=[
        "cut gzip",
        "endless line",
        "cut parquet",
        "workbook",
        "zip",
        "bz2",
        "feather",
        "pandas",
        "keyed",
        "indented",
    ],
)
def test_an_unusable_file_is_explained(written, content, name, message):
    with pytest.raises(ValueError, match=message):
        read_log(written(content, name))


def test_quotes_and_line_ends_may_change_anywhere_in_a_long_file(written):
    rows = ['"two\nlines, ""quoted""",a,1,0.5\n', '5" wide,b,0,0.5\n'] * 5000
    text = "note,action,reward,propensity\n" + "".join(rows) + "x,a,1,0.5\r\n"
    log = read_log(written(text))
    assert (len(log), log.categories["note"]) == (10_001, ('5" wide', 'two\nlines, "quoted"', "x"))
    for last, message in (("x,a,1,2", ", column 'propensity'"), ('"x,a,1,1\n', ": a quote is")):
        with pytest.raises(ValueError, match=f"line 15003{message}"):
            read_log(written(text + last))


def test_a_url_is_only_a_missing_file():
    with pytest.raises(ValueError, match="there is no file"):
        read_log("http://127.0.0.1:9/log.parquet")


def with_actions(*actions):
    return "action,reward,propensity\n" + "".join(f"{action},1,0.5\n" for action in actions)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["10", "9", "-1"], (-1, 9, 10)),
        (["007", "7"], ("007", "7")),
        (["1.10", "1.1"], ("1.1", "1.10")),
        (["0.5", "2.0"], (0.5, 2.0)),
        (["1", "1.0", "2"], (1, 2)),
        (["NA", "None", "true"], ("NA", "None", "true")),
        (["total", "other", "sum", "total", "sum", "x"], ("other", "sum", "total", "x")),
    ],
)
def test_labels_come_back_as_written(written, cells, labels):
    assert repr(read_log(written(with_actions(*cells))).action_labels) == repr(labels)


def test_listed_actions_set_the_order_and_may_never_be_played(written):
    log = read_log(written(with_actions(1, 3)), actions="3,2,1")
    assert (log.action_labels, log.actions.tolist()) == ((3, 2, 1), [2, 0])


def test_named_columns_and_costs(written):
    name = 'x"); DROP TABLE cells; --'
    text = 'Item Id,spend,p,"x""); DROP TABLE cells; --",y\na,2,0.5,1,1\nb,-1,0.5,2,1\n'
    options = {"action": "item_id", "cost": "SPEND", "propensity": "p"}
    log = read_log(written(text), ignore="y", **options)
    assert (log.rewards.tolist(), log.feature_names) == ([-2, 1], (name,))
    assert read_log(written(text), features=["y"], **options).feature_names == ("y",)


def test_per_action_columns_in_any_case_and_order(written):
    text = "ACTION,REWARD,PROB_B,PROB_A,PROB_Z,ALLOWED_A,BATCH,REGRET\n"
    log = read_log(written(text + "a,1,0.2,0.7,0.1,1,3,0\nb,0,1,,0,0,5,0.5\n"))
    assert log.action_labels == ("b", "a", "Z")
    assert log.probabilities.tolist() == [[0.2, 0.7, 0.1], [1, 0, 0]]
    assert log.propensities.tolist() == [0.7, 1]
    assert log.masks.tolist() == [[True, True, True], [True, False, True]]
    assert (log.batches.tolist(), log.regrets.tolist()) == ([3, 5], [0, 0.5])
    assert log.feature_names == ()


def test_a_prob_column_that_names_no_action_is_a_feature(written):
    log = read_log(written("prob_rain,action,reward,propensity\n0.3,a,1,0.5\n"))
    assert log.feature_names == ("prob_rain",)
    assert not log.has_probabilities


@pytest.mark.parametrize("spelling", [".2f", ".3f", ".6f", ".3g"])
def test_rounded_probabilities_are_renormalised_and_it_is_said(written, spelling):
    truth = np.random.default_rng(0).dirichlet(np.full(3, 3.0), 300) * 0.9 + 0.1 / 3
    rows = ("a,1," + ",".join(format(p, spelling) for p in [row[0], *row]) for row in truth)
    log = read_log(written(FULL.splitlines()[0] + "\n" + "\n".join(rows)))
    np.testing.assert_allclose(log.probabilities.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(log.probabilities, truth, atol=2 * 10 ** -int(spelling[1]))
    assert any("renormalised" in warning for warning in log.warnings) == (spelling != ".6f")


def test_a_propensity_with_more_digits_than_its_row_is_kept(written):
    log = read_log(written(FULL + "c,1,0.0004,0.900,0.100,0.000\n"))
    np.testing.assert_allclose(log.probabilities[1], [0.9 * 0.9996, 0.1 * 0.9996, 0.0004])
    assert log.propensities[1] == 0.0004


def test_several_files_are_one_log(written):
    first = written("action,reward,propensity,x,batch\na,1.5,0.5,u,0\na,2,0.5,u,1\n", "1.csv")
    second = written("Batch;X;Propensity;Reward;Action\n0;v;0,25;2,5;b\n", "2.csv")
    log = read_log([first, second])
    assert (log.rewards.tolist(), log.batches.tolist()) == ([1.5, 2, 2.5], [0, 1, 2])
    assert log.contexts["x"].tolist() == ["u", "u", "v"]
    with pytest.raises(ValueError, match="given twice"):
        read_log([first, first])


def test_a_large_log_stays_on_disk_and_holds_the_same_rounds(monkeypatch):
    rng, n = np.random.default_rng(0), 500
    table = {
        "action": rng.integers(2, size=n),
        "reward": rng.normal(size=n),
        "prob_0": np.full(n, 0.25),
        "prob_1": np.full(n, 0.75),
        "batch": [f"day {row // 7}" for row in range(n)],
        "city": rng.choice(["a", "b"], size=n),
    }
    held = read_log(table)
    monkeypatch.setattr("reweigh.io.ingest.spool._MOST_BYTES_HELD", 10_000)
    monkeypatch.setattr("reweigh.io.ingest.typed_table._CELLS_AT_ONCE", 800)
    stored = read_log(table)
    assert not is_held(stored)
    assert stored.run_id == held.run_id
    assert stored.batches.tolist() == [row // 7 for row in range(n)]
    for ours, theirs in zip(
        rounds_of(read_log(table)[90:410]), rounds_of(held[90:410]), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)


def test_subtotals_are_refused_even_where_they_could_be_rounds(written):
    path = written(with_actions("a", "Subtotal", "b", "Subtotal", "TOTAL (2 rows)"))
    with pytest.raises(ValueError, match="line 3: this is a totals row"):
        read_log(path)
    assert read_log(path, skip_invalid=True).action_labels == ("a", "b")


def test_an_action_known_only_by_its_mask_is_announced(written):
    log = read_log(written("action,reward,propensity,allowed_a,allowed_z\na,1,0.5,1,1\n"))
    assert log.action_labels == ("a", "z")
    assert "'allowed_z'" in log.warnings[0]

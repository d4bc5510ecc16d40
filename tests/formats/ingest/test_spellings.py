"""However a table is spelled, it gives the clean log or a message with the place."""

import gzip
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reweigh import read_log

CLEAN = """age,city,action,reward,propensity
31,Köln,007,1.5,0.25
45,New York,b,-2,0.5
28,,b,0,0.125
"""
SEMICOLONS = CLEAN.replace(",", ";")
HEADER, *ROWS = CLEAN.splitlines(keepends=True)


def quoted(text):
    return "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines())


SPELLINGS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": quoted(CLEAN).replace(".", ","),
    "excel's separator line": "sep=;\n" + SEMICOLONS,
    "title": "Yesterday's \"export, all of it\n\nAction,any\n" + CLEAN,
    "padded title": "Export,,,,\n,,,,\n" + CLEAN,
    "empty rows": HEADER + "   \n,,,,\n" + "\n".join(ROWS) + ',,,,,,\n"",""\n\n',
    "header case and padding": CLEAN.replace("action,reward", " ACTION\xa0, Reward "),
    "spaces after separators": CLEAN.replace(",", ", "),
    "spaces around quotes": quoted(CLEAN).replace('","', '" , "'),
    "columns lined up": quoted(CLEAN).replace('","', '",   "'),
    "joined files with marks": f"\ufeff{quoted(HEADER)}{ROWS[0]}\ufeff{quoted(HEADER)}"
    + "".join(ROWS[1:]),
    "separator ends every line": CLEAN.replace("\n", ",\n"),
    "separator ends the rows": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "joined files": HEADER + ROWS[0] + HEADER + ROWS[1] + ROWS[2],
    "decomposed accents": CLEAN.replace("ö", "o\u0308"),
}


def assert_clean(log):
    assert log.action_labels == ("007", "b")
    assert log.actions.tolist() == [0, 1, 1]
    assert log.rewards.tolist() == [1.5, -2, 0]
    assert log.propensities.tolist() == [0.25, 0.5, 0.125]
    assert log.feature_names == ("age", "city")
    assert log.contexts["age"].tolist() == [31, 45, 28]
    assert log.contexts["city"].tolist() == ["Köln", "New York", None]
    assert log.warnings == ()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_gives_the_clean_log(written, spelling):
    assert_clean(read_log(written(SPELLINGS[spelling])))


@pytest.mark.parametrize("name", ["LOG.CSV.GZ", "a=1/[x]*?'.gz"])
def test_gzip_under_any_name(written, name):
    written(b"not this one", "a=1/x1'.gz")
    assert_clean(read_log(written(gzip.compress(CLEAN.encode()), name)))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_not_guessed(written, encoding):
    path = written(CLEAN.encode(encoding))
    with pytest.raises(ValueError, match=r"line [12], character \d.*--encoding"):
        read_log(path)
    assert_clean(read_log(path, encoding=encoding))


def with_rewards(*cells, propensity="0.5"):
    return "action;reward;propensity\n" + "".join(f"a;{cell};{propensity}\n" for cell in cells)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.5", "12", "1,000,000", "12,34,567"], [1234.5, 12, 1e6, 1234567]),
        (["1.234,5", "1\xa0234,5", "0,25", "2,5E-1"], [1234.5, 1234.5, 0.25, 0.25]),
        (["1'234.5", "−2", "(3.5)", "4-", "+5", "１２"], [1234.5, -2, -3.5, -4, 5, 12]),
        (["$1,200.50", "-$3", "($4.00)", "$-5"], [1200.5, -3, -4, -5]),
        (["1,50 €", "-2,00 €"], [1.5, -2]),
        (["12.5%", "7 %"], [0.125, 0.07]),
        (["TRUE", "false"], [1, 0]),
        (["1.234", "2.500"], [1.234, 2.5]),
    ],
)
def test_numbers_as_people_write_them(written, cells, values):
    assert read_log(written(with_rewards(*cells))).rewards.tolist() == values


@pytest.mark.parametrize("cells", [("1.570", "0", "12.000"), ("1.571", "850")])
def test_three_decimals_need_no_option_where_a_program_could_have_written_them(written, cells):
    log = read_log(written(with_rewards(*cells, propensity="1")))
    assert log.rewards.tolist() == [*map(float, cells)]


def test_other_columns_settle_a_thousands_separator_and_it_is_said(written):
    log = read_log(written(with_rewards("1.234", "12", propensity="0,5")))
    assert log.rewards.tolist() == [1234, 12]
    assert "thousands separator" in log.warnings[0]


@pytest.mark.parametrize(
    ("text", "decimal", "first"),
    [
        (with_rewards("1,234", "2", propensity="1"), ",", 1.234),
        (with_rewards("1,234", "2", propensity="1"), ".", 1234),
        (with_rewards("1,234", "2,345", "12,34"), None, None),
        (with_rewards("1.570", "850", "0", propensity="1"), ",", 1570),
        (with_rewards("1.570 €", "850 €", propensity="1"), ".", 1.57),
    ],
)
def test_an_ambiguous_number_is_not_guessed(written, text, decimal, first):
    with pytest.raises(ValueError, match="line 2, column 'reward'.*--decimal"):
        read_log(written(text))
    if decimal:
        assert read_log(written(text), decimal=decimal).rewards[0] == first


@pytest.mark.parametrize("cell", ["1_000", "+-1", "0,5", "€3", "1.2.3", "0x10", "1 2", "3 kg"])
def test_what_is_not_the_columns_kind_of_number_is_refused(written, cell):
    with pytest.raises(ValueError, match="line 4, column 'reward'"):
        read_log(written(with_rewards("$1.5", "$2.5", cell)))


def with_feature(*cells):
    return "x;action;reward;propensity\n" + "".join(f"{cell};a;1;0.5\n" for cell in cells)


def test_missing_words_are_missing_numbers_but_stay_categories(written):
    numbers = read_log(written(with_feature("1,5", "NA", "", "#N/A", "null", "2")))
    np.testing.assert_array_equal(numbers.contexts["x"], [1.5, *[np.nan] * 4, 2])
    countries = read_log(written(with_feature("NA", "FR", "")))
    assert countries.contexts["x"].tolist() == ["NA", "FR", None]


def test_stray_text_in_a_numeric_feature_is_refused_unless_it_is_categorical(written):
    path = written(with_feature("1", "2", "about 3", "4"))
    with pytest.raises(ValueError, match="line 4, column 'x'.*'about 3'.*--categorical"):
        read_log(path)
    assert read_log(path, categorical="X").categories == {"x": ("1", "2", "4", "about 3")}


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        (["01234", "75001"], "leading zeros"),
        (["1", "2", "3+"] * 3, "mixes numbers with text"),
        (["1,5 kg", "2,5 kg"], "amounts"),
    ],
)
def test_number_like_text_becomes_categories_only_with_a_warning(written, cells, said):
    log = read_log(written(with_feature(*cells)))
    assert log.contexts["x"].tolist() == cells
    assert said in log.warnings[0]


def test_a_column_that_starts_out_empty_is_judged_by_its_later_cells(written):
    log = read_log(written(with_feature(*[""] * 30_000, "red")))
    assert log.categories == {"x": ("red",)}


def with_times(*times):
    rows = "".join(f"{time};a;{row};0.5\n" for row, time in enumerate(times))
    return "when;action;reward;propensity\n" + rows


@pytest.mark.parametrize(
    "times",
    [
        ["2024-02-01", "2024-01-31T23:59:59.5Z", "2024-01-31 08:00"],
        ["2024-01-01T10:00:00Z", "2024-01-01 10:00:00 +0100", "2024-01-01T10:00:00+02:00"],
        ["01/02/2024", "31/01/2024 10:00", "31/01/2024 9:00"],
        ["2/1/2024", "1/31/2024 1:00 PM", "1/31/2024 12:30:00 AM"],
        ["01.03.2024", "02.02.2024", "03.01.2024"],
        ["01/02/24", "14/01/24", "13/01/24"],
        ["2024/10/1", "2024/9/30", "2024/9/4"],
        ["1 Feb 2024", "31-Jan-24", "3 January 2024"],
        ["Thursday, February 1st, 2024", "Jan 31, 2024 10:00 pm", "Sept 3, 2023"],
        ["Thu, 01 Feb 2024 10:00:00 GMT", "Wed Jan 31 10:00:00 2024", "20240130T100000Z"],
        ["1700000000", "999999999", "5"],
        ["45296,75", "45296,5", "45296"],
    ],
)
def test_rows_are_ordered_by_any_ordinary_time(written, times):
    log = read_log(written(with_times(*times)), time="when")
    assert log.rewards.tolist() == [2, 1, 0]
    assert log.feature_names == ()
    assert log.warnings == (
        "The rows were not in time order, so they were sorted by column 'when'.",
    )


def test_equal_times_keep_their_order(written):
    assert read_log(written(with_times(2, 1, 2, 1)), time="when").rewards.tolist() == [1, 3, 0, 2]


def test_an_ambiguous_date_is_refused_only_if_the_order_depends_on_it(written):
    assert len(read_log(written(with_times("01/02/2024", "01/03/2024")), time="when")) == 2
    path = written(with_times("01/02/2024 10:00", "02/01/2024 09:00"))
    with pytest.raises(ValueError, match="line 2, column 'when'.*%d/%m/%Y or %m/%d/%Y"):
        read_log(path, time="when")
    assert read_log(path, time="when", time_format="%d/%m/%Y").rewards.tolist() == [1, 0]
    assert read_log(path, time="when", time_format="%m/%d/%Y %H:%M").rewards.tolist() == [0, 1]


@pytest.mark.parametrize("time", ["", "soon", "2024-02-30", "45296", "2024-01-05 25:00"])
def test_a_bad_time_is_refused_by_line(written, time):
    with pytest.raises(ValueError, match="line 3, column 'when'"):
        read_log(written(with_times("2024-01-01", time, "2024-01-03")), time="when")


def test_each_column_of_a_wide_table_keeps_its_own_spelling(written):
    names = "".join(f";x{column}" for column in range(60))
    text = f"action;reward;propensity{names}\na;1;0.5" + ";1,5;$2.5;NA" * 20 + "\n"
    contexts = read_log(written(text)).contexts.matrix
    np.testing.assert_array_equal(contexts, [[1.5, 2.5, np.nan] * 20])


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    later=st.lists(st.sampled_from(["Oslo", " Oslo", "oslo", "Rome", "Köln ", "", "1.0", "sum"])),
    as_frame=st.booleans(),
)
def test_texts_that_come_late_are_read_as_early_ones_are(later, as_frame, tmp_path_factory):
    """The first rows settle which texts are held as small numbers."""
    cities = ["Oslo", "Lyon"] * 120 + later
    actions = ["a"] * 240 + ["b"] * len(later)
    frame = pd.DataFrame({"action": actions, "reward": 1, "city": cities})
    frame.to_csv(path := tmp_path_factory.mktemp("late") / "log.csv", index=False)
    with mock.patch("reweigh.io.ingest.numbers._SAMPLE_CELLS", 200):
        log = read_log(frame if as_frame else path, propensity="1/2")
    meant = [city.strip().replace("oslo", "Oslo") or None for city in cities]
    assert log.contexts["city"].tolist() == meant
    assert [log.action_labels[action] for action in log.actions] == actions

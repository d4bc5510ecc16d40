"""What everyday exports add to a log: totals, copies, percentages and blanks."""

import numpy as np
import pytest

from reweigh import read_log
from reweigh.formats.ingest._features import read_columns

HEADER = "city,age,action,reward,propensity"
ROWS = [f"c{row % 3},{20 + row},{'ab'[row % 2]},{row % 3 % 2},0.5" for row in range(8)]


def lines(rows):
    return "\n".join([HEADER, *rows]) + "\n"


@pytest.mark.parametrize("places", [[0], [4], [8], [0, 9]])
@pytest.mark.parametrize(
    "total", [",,Total,3,1", "c0,30,Average,0.4,0.5", "TOTAL,30,a,3,1", "c0,30,Total: Account,3,1"]
)
def test_a_totals_row_is_refused_wherever_it_is(written, total, places):
    rows = ROWS.copy()
    for place in places:
        rows.insert(place, total)
    with pytest.raises(ValueError, match=f"line {places[0] + 2}: this is a totals row"):
        read_log(written(lines(rows)))
    log = read_log(written(lines(rows)), skip_invalid=True)
    assert (len(log), log.action_labels) == (8, ("a", "b"))


def test_a_total_under_each_group_is_no_action(written):
    log = read_log(written(lines([*ROWS, ",,Total,3,1"] * 5)), skip_invalid=True)
    assert (len(log), log.action_labels) == (40, ("a", "b"))


def test_a_subtotal_named_after_its_group_is_told_from_a_product(written):
    rows = [*ROWS, ",,a Total,3,1", "c0,30,Care Total,1,0.5"]
    assert read_log(written(lines(rows)), skip_invalid=True).action_labels == (
        "Care Total",
        "a",
        "b",
    )


def test_an_action_called_total_is_legal_if_it_recurs_or_is_listed(written):
    rows = [row.replace(",a,", ",Total,") for row in ROWS]
    assert read_log(written(lines(rows))).actions.tolist() == [0, 1] * 4
    with pytest.raises(ValueError, match="line 2: this is a totals row"):
        read_log(written(lines([",,Total,3,1", *rows])))
    assert len(read_log(written(lines(rows[:2])), actions="Total,b")) == 2


def test_a_rare_category_called_average_is_legal(written):
    path = written(lines([*ROWS[:4], "average,30,a,1,0.5", *ROWS[4:]]))
    assert len(read_log(path)) == len(read_columns(path)) == 9


def simulated(n, seed=0, contexts=None, explore=0.3, noise=0.0):
    """Epsilon-greedy on three actions. `contexts` is how many there are to draw from."""
    rng = np.random.default_rng(seed)
    x = rng.integers(contexts or 10**12, size=n)
    actions = np.where(rng.random(n) < explore, rng.integers(3, size=n), x % 3)
    return {
        "x": np.sin(x),
        "action": actions,
        "reward": (actions == x % 3) + noise * rng.normal(size=n),
        "propensity": explore / 3 + (1 - explore) * (actions == x % 3),
    }


def copy_warnings(table, rows=slice(None)):
    log = read_log({name: values[rows] for name, values in table.items()})
    return [warning for warning in log.warnings if "duplicates" in warning]


@pytest.mark.parametrize("copies", [150, 1000, 2000])
@pytest.mark.parametrize("telling", ["feature", "time", "reward"])
def test_copied_rows_are_counted(telling, copies):
    table = simulated(1000, contexts=None if telling == "feature" else 3, noise=telling == "reward")
    if telling == "time":
        table["time"] = np.arange(1000)
    if telling == "reward":  # rewards alone need more copies to tell
        copies = max(copies, 300)
    assert not copy_warnings(table)
    (warning,) = copy_warnings(table, np.arange(1000 + copies) % 1000)
    assert warning.startswith(f"At least {copies:,} rows")


def test_neither_copies_nor_sorting_make_a_feature_look_like_a_leak():
    table = simulated(1000, explore=1)
    (warning,) = read_log({name: np.tile(values, 2) for name, values in table.items()}).warnings
    assert "duplicates" in warning
    table = simulated(1000, contexts=4, explore=1)
    order = np.argsort(table["action"])
    assert not read_log({name: values[order] for name, values in table.items()}).warnings


def test_copies_are_found_in_a_sample_and_without_a_propensity_column(monkeypatch):
    monkeypatch.setattr("reweigh.formats.ingest._copies._SAMPLE_ROWS", 500)
    table = simulated(1000, explore=1) | {f"prob_{k}": np.full(1000, 1 / 3) for k in range(3)}
    del table["propensity"]
    assert copy_warnings(table, np.arange(2000) % 1000)


@pytest.mark.parametrize("explore", [0.01, 0.3, 1])
@pytest.mark.parametrize("contexts", [1, 30, 1000, 10_000])
def test_rows_alike_by_chance_are_no_copies(contexts, explore):
    table = simulated(2000, contexts, contexts, explore)
    assert not copy_warnings(table, np.argsort(table["action"]))
    assert not copy_warnings(table | {"propensity": table["propensity"] / 10})
    rounded = simulated(2000, contexts, 1, explore, noise=contexts / 10)
    assert not copy_warnings(rounded | {"reward": rounded["reward"].round()})


@pytest.mark.parametrize(
    ("columns", "cells", "advice"),
    [
        ("reward,propensity", "1,70", "divide them by 100. 40 of the 41"),
        ("reward,prob_a", "1,100", "divide them by 100. 40 of the 41"),
        ("reward,propensity", ",0.5", "means 0, fill it in. 40 of the 41"),
        ("reward,propensity", "lots,0.5", "not 'lots'. 40 of the 41"),
        ("reward,propensity", "1,0", "not '0'. 40 of the 41"),
        ("reward,prob_a", "1,0.5", "not to 1. 40 of the 41"),
    ],
)
def test_skipping_is_advised_only_for_a_few_rows(written, columns, cells, advice):
    header, good, bad = f"action,{columns}\n", "a,1,1\n", f"a,{cells}\n"
    with pytest.raises(ValueError, match=f"line 3.*{advice} rows checked are invalid$"):
        read_log(written(header + good + bad * 40))
    with pytest.raises(ValueError, match="--skip-invalid"):
        read_log(written(header + good * 40 + bad))


def test_rewards_may_be_words(written):
    text = "action,reward,propensity\na,Yes,1\na, no,1\na,TRUE,1\na,false,1\n"
    assert read_log(written(text)).rewards.tolist() == [1, 0, 1, 0]


def test_a_listed_label_may_hold_a_comma(written):
    path = written('action,reward,propensity\n"free, ship",1,0.5\n')
    log = read_log(path, actions='None, "free, ship",5" screen')
    assert log.action_labels == ("None", "free, ship", '5" screen')


def test_a_column_of_dates_gets_one_warning(written):
    rows = "".join(f"2024-01-{day:02},a,1,1\n" for day in range(1, 29))
    (warning,) = read_log(written("day,action,reward,propensity\n" + rows)).warnings
    assert "holds dates" in warning

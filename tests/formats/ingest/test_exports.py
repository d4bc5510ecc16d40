"""What everyday exports add to a log: totals, copies, percentages and blanks."""

from itertools import product

import pytest
from command_line import answer

from reweigh import read_log
from reweigh.evaluation import learn

HEADER = "city,age,action,reward,propensity"
ROWS = [f"c{row % 3},{20 + row},{'ab'[row % 2]},{row % 3 % 2},0.5" for row in range(8)]


def lines(rows):
    return "\n".join([HEADER, *rows]) + "\n"


@pytest.mark.parametrize(
    ("total", "places"),
    [
        *product([",,Total,3,1", "TOTAL,30,a,3,1"], [[0], [4], [8], [0, 9]]),
        ("c0,30,Average,0.4,0.5", [4]),
        ("c0,30,Total: Account,3,1", [0, 9]),
    ],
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
    log = read_log(path)
    assert len(log) == 9
    learn(log, "softmax", scores="is").save(policy := path.with_name("policy.rwp"))
    assert len(answer(f"predict {policy} {path}")["action"]) == 9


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


def test_a_column_of_dates_gets_no_warning(written):
    rows = "".join(f"2024-01-{day:02},a,1,1\n" for day in range(1, 29))
    assert read_log(written("day,action,reward,propensity\n" + rows)).warnings == ()

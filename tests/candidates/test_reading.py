"""Every way to say what was on offer gives the same log."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reweigh import read_log
from reweigh.data.offers import split_offer
from reweigh.evaluation import check


def offers_of(log):
    table = pd.DataFrame(log.candidates.to_dict())
    return table[sorted(table)].sort_values(["round", "action"]).to_numpy().tolist()


def assert_is_the_shop(log, shop):
    assert np.array(log.action_labels)[log.actions].tolist() == shop.table["action"].tolist()
    assert log.feature_names == ("taste",)
    wanted = shop.by_round.assign(round=shop.by_round["id"] - 2**60).drop(columns="id")
    assert offers_of(log) == wanted[sorted(wanted)].sort_values(["round", "action"]).values.tolist()


@pytest.fixture(params=[8, 300], ids=["few", "many"])
def shop(request, shop_of):
    return shop_of(rounds=60, items=request.param)


SPELLINGS = {
    "bars": "|".join,
    "commas": ", ".join,
    "semicolons": ";".join,
    "python": str,
    "json": json.dumps,
    "numpy": lambda items: str(np.array(items)).replace("\n", ""),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_list_in_a_cell_may_be_spelled_in_any_usual_way(shop, spelling, tmp_path):
    shop.table.assign(offer=shop.table["offer"].map(SPELLINGS[spelling])).to_csv(
        tmp_path / "log.csv", index=False
    )
    shop.catalogue.rename(columns=str.upper).to_csv(tmp_path / "items.csv", sep=";", index=False)
    log = read_log(
        tmp_path / "log.csv", id="id", offered="Offer", candidates=tmp_path / "items.csv"
    )
    assert [sorted(filter(None, row)) for row in log.candidates.actions] == [
        sorted(row) for row in shop.table["offer"]
    ]
    assert log.candidates.names == ("QUALITY", "STYLE", "BRAND")


def test_frames_json_parquet_and_a_row_for_each_offer_agree(shop, tmp_path):
    shop.table.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    shop.table.to_parquet(tmp_path / "log.parquet")
    for source in (shop.table, tmp_path / "log.jsonl", tmp_path / "log.parquet"):
        assert_is_the_shop(
            read_log(source, id="id", offered="offer", candidates=shop.catalogue), shop
        )
    shuffled = shop.by_round.sample(frac=1, random_state=0)
    for named in ({"ignore": "offer"}, {"offered": "offer"}):
        assert_is_the_shop(read_log(shop.table, id="id", candidates=shuffled, **named), shop)


def test_masks_go_by_label_however_large_the_catalogue(shop):
    log = read_log(shop.table, id="id", offered="offer", candidates=shop.catalogue)
    labels = np.array(log.action_labels)
    assert [sorted(labels[row]) for row in log.masks] == [*map(sorted, shop.table["offer"])]


@pytest.mark.parametrize("changing", [False, True])
def test_a_log_keeps_its_candidates_through_files_slices_and_new_roles(shop, changing, tmp_path):
    rows = shop.by_round.assign(price=np.arange(len(shop.by_round)) * changing)
    log = read_log(shop.table, id="id", ignore="offer", candidates=rows)
    log[:40].save(tmp_path / "a.parquet")
    log[40:].save(tmp_path / "b.parquet")
    whole = read_log([tmp_path / "a.parquet", tmp_path / "b.parquet"])
    for copy in (whole, pickle.loads(pickle.dumps(log)), read_log(log, keep="taste")):
        assert offers_of(copy) == offers_of(log)
        assert copy.to_dict()["action"].tolist() == shop.table["action"].tolist()
    narrowed = read_log(tmp_path / "b.parquet", ignore="price")
    assert (narrowed.feature_names, narrowed.candidates.names) == (
        ("taste",),
        ("quality", "style", "brand"),
    )


def test_a_logs_offers_meet_a_new_catalogue_by_label(shop):
    log = read_log(shop.table, id="id", offered="offer", candidates=shop.catalogue[["action"]])
    assert_is_the_shop(read_log(log, candidates=shop.catalogue[::-1]), shop)


def test_logs_with_different_catalogues_keep_their_own_offers():
    first = read_log(ROWS, id="id", candidates={"action": ["a", "b"], "price": [1, 2]})
    second = read_log(ROWS | {"id": [3, 4]}, id="id", candidates=ITEMS | {"price": [7, 8, 9]})
    prices = np.nan_to_num(read_log([first, second]).candidates["price"])
    assert prices.tolist() == [[1, 2, 0]] * 2 + [[7, 8, 9]] * 2


def test_a_log_with_candidates_and_a_column_of_dates_can_be_read_again():
    log = read_log(ROWS | {"day": ["2024-01-01", "2024-01-02"]}, ignore="day", candidates=ITEMS)
    assert read_log(log, id="id").extras["id"].tolist() == [1, 2]


def test_offers_follow_their_rounds_through_sorting_and_late_rewards(shop):
    table = shop.table.assign(time=np.arange(60)).iloc[::-1]
    log = read_log(
        table.drop(columns="reward"),
        id="id",
        offered="offer",
        candidates=shop.catalogue,
        rewards=table[["id", "reward"]],
    )
    assert_is_the_shop(log, shop)
    assert log.rewards.tolist() == shop.table["reward"].tolist()


ROWS = {"id": [1, 2], "action": ["a", "b"], "reward": [1, 0], "propensity": [0.5, 0.5]}
ITEMS = {"action": ["a", "b", "c"], "price": [1, 2, 3]}
BY_ROUND = {"id": [1, 1, 2, 2], "action": ["a", "b", "a", "c"], "price": [1, 2, 3, 4]}


@pytest.mark.parametrize(
    ("offers", "candidates", "message"),
    [
        (["a|b", "a|c"], None, "row 1, column 'on': 'b' was played, but the offer is 'a', 'c'"),
        (["a|b", "b|b"], None, "row 1, column 'on': 'b' is on offer twice"),
        (["a|b", None], None, "row 1, column 'on': 'b' was played, but the offer is none"),
        (["a|b", "b|z"], ITEMS, "row 1, column 'on': 'z' is on offer, but has no row in the"),
        (None, {"action": ["a"], "price": [1]}, "row 1, column 'action': 'b' was played, but has"),
        (None, BY_ROUND, "row 1: 'b' was played, but the offer is 'a', 'c'"),
        (None, BY_ROUND | {"id": [1, 1, 3, 3]}, "row 1, column 'id': the candidates have no row"),
    ],
)
def test_a_faulty_round_is_refused_by_row_or_skipped_on_request(offers, candidates, message):
    table = ROWS | ({"on": offers} if offers else {})
    options = {"id": "id", "offered": offers and "on", "candidates": candidates}
    with pytest.raises(ValueError, match=message):
        read_log(table, **options)
    assert len(read_log(table, **options, skip_invalid=True)) == 1


def test_a_table_by_round_needs_the_id_named():
    with pytest.raises(ValueError, match="'a' appears twice.*--id"):
        read_log(ROWS, candidates=BY_ROUND)


@pytest.mark.parametrize("spell", [list, "|".join])
def test_an_offer_that_is_not_named_gets_a_warning(shop, spell):
    log = read_log(shop.table.assign(offer=shop.table["offer"].map(spell)), id="id")
    assert [warning for warning in log.warnings if "--offered" in warning and "'offer'" in warning]
    assert check(log).verdict != "sound"


def test_a_vector_of_flags_is_no_offer():
    rng = np.random.default_rng(0)
    table = {"action": rng.integers(2, size=50), "reward": rng.random(50), "propensity": [0.5] * 50}
    assert read_log(table | {"x": rng.integers(2, size=(50, 30))}).warnings == ()


def test_listing_the_played_action_first_gives_nothing_away(shop_of):
    shop = shop_of()
    pairs = zip(shop.table["action"], shop.table["offer"], strict=True)
    table = shop.table.assign(offer=[sorted(offer, key=played.__ne__) for played, offer in pairs])
    assert (
        check(read_log(table, id="id", offered="offer", candidates=shop.catalogue)).verdict
        == "sound"
    )


def test_an_edited_file_is_not_read_without_its_catalogue(shop, tmp_path):
    import pyarrow.parquet as pq

    read_log(shop.table, id="id", offered="offer", candidates=shop.catalogue).save(
        tmp_path / "a.parquet"
    )
    pq.write_table(pq.read_table(tmp_path / "a.parquet").slice(5), tmp_path / "b.parquet")
    with pytest.raises(ValueError, match="another tool has edited"):
        read_log(tmp_path / "b.parquet")


@given(st.lists(st.text("ab ,|'\"\\é1", min_size=1), min_size=1, max_size=4))
def test_a_json_list_comes_back_whatever_its_labels_hold(labels):
    assert split_offer(json.dumps(labels), ()) == labels

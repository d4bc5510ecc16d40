"""A model must make of any cell just what the featurizer does."""

import json
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_service import Service

from reweigh.data.columns import as_columns
from reweigh.data.lineage import Lineage
from reweigh.models.featurizer import Featurizer
from reweigh.models.pairs import PairFeaturizer
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.scorers import LinearPolicy

LEVELS = [
    *("Paris", "İzmir", "Izmir", "Straße", "ΟΔΥΣΣΕΥΣ", "Besançon", "서울", "O'Neil", "a\\b", "NA"),
    *("01234", "0", "-5", "7", "007", "1.5", "x", "X", "a b", " padded", "Việt", "😀", None),
]
KNOWN = {
    "category": LEVELS,
    "code": [*LEVELS, "SW1 2AB", "SW1 3CD", "SW2 1É", "SW2 1É7", "ßa", "ßb"],
    "text": [*LEVELS, "Refund, please!", "退款请求 한국어", "x" * 60, "ﬁne ＡＢＣ 5€", "مُحَمَّد"],
    "list": [*LEVELS, "a|b|c d", '["café", "1", "x,y", "say \\"hi\\""]', "e;f"],
}
ZIPS = ["01234", "01235", "01299", "90210", "90211", "00007", "00008"]
DATES = np.datetime_as_string(np.datetime64("1965-01-01T00") + 7919 * np.arange(90))
BITS = [*" \t\n\xa0\u200b\r,|;.0-eEΣσς'\u0301\u0323\u0302\u0651\u11af\u212a\u0958ßk/", ".0", "  "]
SPELLINGS = [str, str.upper, str.lower, lambda text: unicodedata.normalize("NFD", text)]


def cells_like(known):
    """A few known cells, parts of them, marks and any characters, run together and respelled."""
    words = [word for cell in filter(None, known) for word in (cell, cell[:3], *cell.split())]
    piece = st.sampled_from(words) | st.sampled_from(BITS) | st.characters(codec="utf-8")
    joined = st.lists(piece, max_size=4).map("".join) | st.sampled_from(words)
    return st.builds(lambda text, spell: spell(text), joined, st.sampled_from(SPELLINGS))


class Revealing:
    """A softmax of random weights on every token, so that its chances show any misreading."""

    def __init__(self, folder, kinds, **columns):
        size = max(map(len, columns.values()))
        table = {name: (cells * 2 * size)[: 2 * size] for name, cells in columns.items()}
        featurizer = Featurizer.fit(as_columns(table), kinds)
        featurizer = featurizer.showing(range(len(featurizer.vocabulary.owners)))
        spreads = np.maximum(np.abs(featurizer.transform(table)).max(axis=0), 1)
        weights = np.random.default_rng(0).normal(0, 0.3, (len(spreads), 3)) / spreads[:, None]
        rule, labels = LinearPolicy(weights, np.zeros(3), True, spreads), (0, 1, 2)
        self.policy = LearnedPolicy(
            rule, PairFeaturizer(featurizer, labels), labels, Lineage("", 0, 0)
        )
        self.service, self.blanks = Service.of(self.policy, folder), dict.fromkeys(columns)

    def misread(self, name, cells):
        table = {each: [None] * len(cells) for each in self.blanks} | {name: [*cells]}
        gaps = np.abs(self.service(table)[1] - self.policy.probabilities(table)).max(axis=1)
        return [cell for cell, gap in zip(cells, gaps, strict=True) if gap > 1e-12]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    kinds = {name: name for name in KNOWN} | {"zip": "code", "date": "date", "tags": "list"}
    columns = KNOWN | {"zip": ZIPS, "date": [*DATES.tolist(), None], "tags": ["a b", "c"]}
    return Revealing(tmp_path_factory.mktemp("cells"), kinds, **columns)


@pytest.mark.parametrize("name", ["category", "code", "text", "zip"])
@settings(max_examples=15)
@given(data=st.data())
def test_any_cell(model, name, data):
    cells = data.draw(st.lists(cells_like(KNOWN.get(name, ZIPS)), min_size=1))
    assert model.misread(name, cells) == []


ITEMS = st.lists(cells_like([*LEVELS, "café", "1", "x,y", 'say "hi"', "c d", "b"]), max_size=4)


@settings(max_examples=15)
@given(st.lists(ITEMS, min_size=1, max_size=4), st.sampled_from(["|", ", ", ";", " "]))
def test_any_list(model, lists, mark):
    cells = [
        json.dumps(items, ensure_ascii=escaped) for items in lists for escaped in (True, False)
    ]
    bare = [mark.join(items).replace("\x1f", "") for items in lists]
    cells += [
        form.format(cell) for cell in bare if not {*"'\""} & {*cell} for form in ("{}", "[{}]")
    ]
    assert model.misread("list", cells) == model.misread("tags", cells) == []


def test_lists_as_python_and_databases_write_them(model):
    cells = [
        "['a', 'B']",
        "('a',)",
        "['a' 'b']",
        '{"a","x,y"}',
        "{a,b}",
        "[]",
        '["a", null]',
        "x,y",
    ]
    assert model.misread("list", [*cells, "[1.0, 7]", "a|a", '["\\ud83d\\ude00"]']) == []


@settings(max_examples=15)
@given(
    st.lists(st.datetimes().filter(lambda moment: 1 < moment.year < 9999), min_size=1),
    st.sampled_from(["", "Z", "+05:30", "-0800", "-03", " UTC"]),
)
def test_any_date(model, moments, zone):
    cells = [moment.isoformat() + zone for moment in moments]
    cells += [form for each in moments for form in (str(each.date()), str(each)[:16] + zone)]
    assert model.misread("date", [*cells, "NaT", "n/a", "20240229", "1709251199000"]) == []


def test_numbers_that_may_be_dates_and_slips_among_dates(tmp_path):
    stamps = (1.7e9 + 3_000_001.5 * np.arange(30)).tolist()
    model = Revealing(tmp_path, {}, n=stamps, d=[*DATES[:29].tolist(), "n.a. (old)"])
    assert model.policy.kinds == {"n": "number or date", "d": "date"}
    others = [0.0, -3.0, 45_000.6, 20240229.0, 20230229.0, 20240229.5, 5e7, 1.7e12 + 1, 1.7e18, 9e9]
    assert model.misread("n", [*stamps, *others]) == []
    assert model.misread("d", ["n.a. (old)", " n.a. (old)", "2024-02-29"]) == []


def test_long_texts_are_cut_where_the_featurizer_cuts_them(model):
    cells = ["refund " * 292 + "please", "e\u0301 " * 1023 + "paris", "x" * 2100, "退款，" * 800]
    assert model.misread("text", [*cells, "a " * 1100 + "x" * 2200]) == []


def test_plain_levels_match_in_the_same_ways(tmp_path):
    model = Revealing(tmp_path, {}, c=["Kiel", "a;b", "e", "12", "x", "X", None])
    cells = [
        "\u212aIEL\u3000",
        "a\u037eb",
        "é",
        "e\u0301",
        "012.0",
        "x ",
        " X",
        "\t",
        "12.00",
        "ki",
    ]
    assert model.misread("c", [*cells, "y" * 3000]) == []


@pytest.mark.parametrize(
    ("name", "cell", "message"),
    [
        ("date", "01/02/2024", "a date in column 'date' is not written as"),
        ("date", "2023-02-29", "a date in column 'date'"),
        ("list", """['a', "b"]""", "a list in column 'list' is neither"),
        ("text", "退" * 800, "column 'text' has over 2112 bytes"),
    ],
)
def test_what_it_cannot_read_stops_the_run_by_name(model, name, cell, message):
    with pytest.raises(Exception, match=message):
        model.service({each: [None] for each in model.blanks} | {name: [cell]})

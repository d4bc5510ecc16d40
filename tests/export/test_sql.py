"""Exported SQL against `predict`, row by row, on real databases."""

import json
import sqlite3
import unicodedata
from contextlib import closing
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import psycopg
import pytest
import sqlglot
from command_line import call

import reweigh
from reweigh.evaluation import SoftmaxLearner, TreeLearner, learn
from reweigh.models.basis import Basis
from reweigh.models.fitted import Blend, LayeredModel, Link, Member, SparseModel

pytestmark = pytest.mark.filterwarnings("ignore:.*are new to the policy")

FIXTURES = Path(__file__).parents[1] / "formats" / "fixtures"
REFUSALS = (duckdb.Error, sqlite3.Error, psycopg.Error)
DIALECTS = ["duckdb", "sqlite", "postgres", "mysql", "bigquery", "snowflake", "spark"]
NAME = 'last "x` \\ ?'
LABELS = ["it's \\", "'; DROP TABLE t; --\n日本"]
TOWNS = [
    *("Paris", "İzmir", "Izmir", "Straße", "ΟΔΥΣΣΕΥΣ", "Besançon", "서울", "O'Neil", "a\\b", "NA"),
    *("[a-z]*?", "a.c|(d)$", "01234", "0", "-5", "7", "007", "1.5", "x", "X", "True", "a b", None),
]
SPELLINGS = [
    *(
        spell(town)
        for town in filter(None, TOWNS)
        for spell in (
            *(str, str.upper, str.lower, str.swapcase, " {}\t".format, "\xa0{}\u200b".format),
            *("{}.0".format, "{}.00".format, "0{}".format, "+{}".format, "a{}".format),
            lambda text: unicodedata.normalize("NFD", text.upper()),
        )
    ),
    *(None, "", " ", "\t", "1234", "1.234e3", "-05", "-0", "0" * 16, "abc", "q", "STRAẞE"),
    *("İZMİR", "ızmır", "οδυσσευσ", "Besancon", "null", "A\xa0b"),
]
NUMBERS = [-2.5, -1.0, 0.0, 1e-300, 0.1 + 0.2, 0.3, 1.0, 3.0, 2e15, None]


class Database:
    def __init__(self, dialect, connection):
        self.dialect, self.connection = dialect, connection

    def fill(self, kind, cells, name=NAME):
        mark, quoted = "%s" if self.dialect == "postgres" else "?", name.replace('"', '""')
        self.connection.execute("DROP TABLE IF EXISTS t")
        self.connection.execute(f'CREATE TABLE t (place INTEGER, "{quoted}" {kind})')
        rows = ", ".join(f"({place}, {mark})" for place in range(len(cells)))
        self.connection.execute(f"INSERT INTO t VALUES {rows}", cells)

    def actions(self, sql):
        found = self.connection.execute(f"SELECT {sql} FROM t ORDER BY place").fetchall()
        return [action for (action,) in found]


@pytest.fixture(params=DIALECTS[:3])
def database(request):
    if request.param == "postgres":
        yield Database("postgres", request.getfixturevalue("postgres"))
        return
    with closing({"duckdb": duckdb, "sqlite": sqlite3}[request.param].connect(":memory:")) as own:
        yield Database(request.param, own)


def call_with_json(*words):
    return call([*words, "--json"])


def exported(path, dialect=None):
    return json.loads(
        call_with_json("export", path, *["--dialect", dialect] * bool(dialect)).stdout
    )["sql"]


def frame(cells):
    return pd.DataFrame({NAME: pd.Series(cells, dtype=object)})


def tree_for(cells, chosen, path, labels=LABELS, as_read=True):
    """The file of a tree that plays the second action on the `chosen` cells."""
    rows = [(cell, action) for cell in cells for action in (0, 1)] * 3
    contexts = frame([cell for cell, _ in rows]).infer_objects()
    actions = [labels[action] for _, action in rows]
    rewards = [float(action == (cell in chosen)) for cell, action in rows]
    if as_read:
        log = reweigh.read_log(contexts.assign(action=actions, reward=rewards), propensity="1/2")
    else:
        played, half = [action for _, action in rows], [0.5] * len(rows)
        log = reweigh.BanditLog(contexts, played, rewards, propensities=half, action_labels=labels)
    policy = learn(log, TreeLearner(2), scores="is")
    assert policy.predict(frame(cells)).tolist() == [labels[cell in chosen] for cell in cells]
    policy.save(path)
    return path


def predicted(path, cells):
    return reweigh.load_policy(path).predict(frame(cells)).tolist()


def by_command(path, cells):
    frame(cells).assign(other=1).to_parquet(table := path.with_name("table.parquet"))
    return json.loads(call_with_json("predict", path, table).stdout)["action"]


@pytest.fixture(scope="module")
def by_town(tmp_path_factory):
    folder = tmp_path_factory.mktemp("towns")
    # Reading a log would make one category of "x" and "X".
    return {
        town: tree_for(TOWNS, [town], folder / f"{n}.rwp", as_read=False)
        for n, town in enumerate(TOWNS)
    }


@pytest.fixture(scope="module")
def by_number(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbers")
    choices = [[None], [0.0], [0.1 + 0.2], [-2.5], [1.0, 3.0, 2e15, None]]
    return [tree_for(NUMBERS, each, folder / f"{n}.rwp") for n, each in enumerate(choices)]


def test_the_command_and_the_policy_read_categories_alike(by_town):
    # In a file, 7.0 is the category 7 even beside 007.
    cells = [cell for cell in SPELLINGS if cell not in ("7.0", "007.0")]
    for path in by_town.values():
        assert by_command(path, cells) == predicted(path, cells)


def test_each_spelling_of_each_category(database, by_town):
    database.fill("TEXT COLLATE NOCASE" if database.dialect == "sqlite" else "TEXT", SPELLINGS)
    cells = [cell.removesuffix(".0") if cell in ("7.0", "007.0") else cell for cell in SPELLINGS]
    for town, path in by_town.items():
        found = database.actions(exported(path, database.dialect))
        expected = predicted(path, cells)
        assert [c for c, a, b in zip(cells, found, expected, strict=True) if a != b] == [], town


@pytest.mark.parametrize(
    ("kind", "cells", "towns"),
    [
        ("INTEGER", [1234, 0, -5, 7, 70, None], ["01234", "0", "-5", "7", "007", None]),
        ("DOUBLE PRECISION", [1234.0, 7.0, 1.5, 0.5, None], ["01234", "7", "1.5", "0", None]),
        ("DECIMAL(8, 2)", [1234, 7, 7.5, None], ["01234", "7", "007"]),
        ("BOOLEAN", [True, False, None], ["True", None]),
    ],
)
def test_categories_in_a_column_of_another_type(database, by_town, kind, cells, towns):
    database.fill(kind, cells)
    for town in towns:
        path = by_town[town]
        assert database.actions(exported(path, database.dialect)) == predicted(path, cells), town


@pytest.mark.parametrize(
    ("kind", "cells"),
    [
        ("DOUBLE PRECISION", [*NUMBERS, float("nan"), -0.0, 0.29999999999999993]),
        ("BIGINT", [0, 1, -3, 2**60 + 1, None]),
        ("DECIMAL(8, 2)", [0.0, 0.25, -2.5, 3.0, None]),
        ("BOOLEAN", [True, False, None]),
        ("TEXT", ["0", "", " ", "NaN", "NA", "null", "-", " 3 ", "-2.5", "1e0", "TRUE", None]),
    ],
)
def test_numbers_in_a_column_of_any_type(database, by_number, kind, cells):
    database.fill(kind, cells)
    for path in by_number:
        assert database.actions(exported(path, database.dialect)) == by_command(path, cells)


def test_categories_that_only_padding_tells_apart(database, tmp_path):
    levels = ["", " ", "a", " a", "b\t", None]
    database.fill("TEXT", cells := [*levels, "  ", "a ", "\ta"])
    for level in levels:
        path = tree_for(levels, [level], tmp_path / "tree.rwp", as_read=False)
        assert database.actions(exported(path, database.dialect)) == predicted(path, cells), level


@pytest.mark.parametrize("labels", [[-1, 20], [0.5, 2.5]])
def test_numbered_actions_stay_numbers(database, labels, tmp_path):
    database.fill("INTEGER", [0, 1])
    for chosen in ([1], []):  # the second gives a tree of one leaf
        path = tree_for([0, 1], chosen, tmp_path / "tree.rwp", labels)
        found = database.actions(exported(path, database.dialect))
        assert [*map(Decimal, found)] == predicted(path, [0, 1])
        assert not any(isinstance(action, str) for action in found)


def test_text_that_is_no_number_and_an_absent_column_fail_loudly(database, by_number, by_town):
    for cells, name, paths in (
        (["1,200"], NAME, by_number),
        (["1"], "other", [*by_number, by_town["Paris"], by_town[None]]),
    ):
        database.fill("TEXT", cells, name)
        for path in paths:
            with pytest.raises(REFUSALS):
                database.actions(exported(path, database.dialect))


def test_with_no_dialect_it_is_duckdbs_and_fails_loudly_elsewhere(database, by_number, by_town):
    database.fill("INTEGER", [0])
    for path in (*by_number, *by_town.values()):
        if database.dialect == "duckdb":
            assert database.actions(exported(path)) == predicted(path, [0])
        else:
            with pytest.raises(REFUSALS):
                database.actions(exported(path))


@pytest.mark.parametrize("dialect", DIALECTS[2:])
def test_names_and_labels_stay_text_in_each_dialect(dialect, by_number, by_town):
    for path in (by_number[1], by_town["O'Neil"], by_town["a\\b"], by_town["7"], by_town[None]):
        (parsed,) = sqlglot.parse(exported(path, dialect), read=dialect)
        assert {column.name for column in parsed.find_all(sqlglot.exp.Column)} == {NAME}
        assert set(LABELS) <= {text.name for text in parsed.find_all(sqlglot.exp.Literal)}


def shoppers(count, seed):
    rng = np.random.default_rng(seed)
    spend = np.where(rng.random(count) < 0.1, None, rng.normal(size=count).round(3))
    towns = rng.choice(np.array(["Paris", "007", "O'Neil", None]), count)
    return pd.DataFrame({"spend": spend.astype(float), NAME: towns})


def shop_log():
    """Each action's mean reward is a line in the spend, which the town moves."""
    table, rng = shoppers(900, 0), np.random.default_rng(1)
    actions = rng.integers(3, size=len(table))
    means = (actions - 1) * table.spend.fillna(0) + (actions == 1) * (table[NAME] == "Paris")
    rewards = means + rng.normal(size=len(table))
    chances = np.full((len(table), 3), 1 / 3)
    labels = [*LABELS, "c"]
    return reweigh.BanditLog(table, actions, rewards, chances, action_labels=labels)


@pytest.fixture(scope="module")
def linear():
    """A softmax, the default learner's policy, and a blend with each link that SQL can hold."""
    default, rng = learn(shop_log(), costs={"c": 0.1}), np.random.default_rng(0)
    ramps = Basis(np.arange(5), np.full(5, -2.0), np.full(5, 1.0), np.full(5, 4.0))
    models = [
        *(
            LayeredModel(ramps, [rng.normal(size=(5, 3))], [np.zeros(3)], Link(kind, -1.0, span))
            for kind, span in (("bounded", 2.5), ("logit", 2.0), ("log", 0.01), ("competing", 1.0))
        ),
        SparseModel(
            ramps, np.ones(5), np.array([[0, 1], [2, 0]]), rng.normal(0, 0.2, (2, 3)), Link()
        ),
    ]
    linked = replace(default.rule, blend=Blend([Member("all", 1.0, models)]))
    return learn(shop_log(), "softmax", scores="is"), default, replace(default, rule=linked)


def test_linear_policies(database, linear):
    new = shoppers(200, 2)
    new.loc[::5, NAME], new.loc[1::9, NAME], new.loc[::11, "spend"] = " PARIS", "Rome", 1e6
    database.fill("TEXT", new[NAME].astype(object).where(new[NAME].notna(), None).tolist())
    database.connection.execute("ALTER TABLE t ADD spend DOUBLE PRECISION")
    known = " ".join(f"WHEN {place} THEN {x!r}" for place, x in new.spend.dropna().items())
    database.connection.execute(f"UPDATE t SET spend = CASE place {known} END")
    for policy in linear:
        found = database.actions(reweigh.export_policy(policy, dialect=database.dialect)["sql"])
        assert found == policy.predict(new).tolist() and len({*found}) == 3


def test_a_linear_policy_of_more_actions_than_a_function_takes(database):
    rng = np.random.default_rng(0)
    rule = SoftmaxLearner().fit(rng.normal(size=(20, 1)), rng.normal(size=(20, 130)))
    database.fill("DOUBLE PRECISION", cells := [-3.0, 0.1, 2.0], "x0")
    found = database.actions(reweigh.export_policy(rule, dialect=database.dialect)["sql"])
    assert found == rule.predict(np.array(cells)[:, None]).tolist()


@pytest.mark.parametrize("dialect", DIALECTS[3:])
def test_linear_policies_parse_in_the_other_dialects(dialect, linear):
    (parsed,) = sqlglot.parse(
        reweigh.export_policy(linear[2], dialect=dialect)["sql"], read=dialect
    )
    assert {column.name for column in parsed.find_all(sqlglot.exp.Column)} == {NAME, "spend"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("v1/auto", "not linear"),
        ("v3/budget", "keeps to a budget"),
        ("v4/amounts", "draws an amount"),
        ("v4/criteria", "chooses among candidates"),
        ("v4/network", "only a tree or a linear policy"),
    ],
)
def test_other_policies_are_refused_by_name(name, message):
    refusal = " ".join(call(["export", str(FIXTURES / f"{name}.rwp")]).stderr.split())
    assert message in refusal and "--format onnx" in refusal


@pytest.mark.parametrize("learner", [TreeLearner(1), SoftmaxLearner()], ids=repr)
@pytest.mark.parametrize("is_masked", [False, True])
def test_sql_says_that_it_ignores_the_masks_of_its_log(learner, is_masked, recwarn):
    x, allowed = np.arange(200) % 5, np.arange(200) < 150
    table = {"x": x, "action": np.where(allowed & (np.arange(200) % 2 == 0), "a", "b")}
    table |= {"reward": table["action"] == "a", "propensity": np.where(allowed, 0.5, 1)}
    table |= {"allowed_a": allowed} if is_masked else {}
    reweigh.export_policy(learn(reweigh.read_log(table), learner, scores="is"))
    assert any("knows of no masks" in str(each.message) for each in recwarn) == is_masked


def test_a_stochastic_policy_and_an_unknown_dialect_are_refused(by_number):
    with pytest.raises(ValueError, match="is stochastic"):
        reweigh.export_policy(learn(shop_log(), SoftmaxLearner(stochastic=True), scores="is"))
    assert (
        ", ".join(DIALECTS) in call_with_json("export", by_number[0], "--dialect", "oracle").stderr
    )

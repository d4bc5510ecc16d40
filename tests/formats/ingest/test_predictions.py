import csv
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from command_line import call

from reweigh import read_log
from reweigh.evaluation import SoftmaxLearner, TreeLearner, learn


def predict(policy, path, *flags, **options):
    policy.save(saved := path.with_name("policy.rwp"))
    options = (f"--{name}={value}" for name, value in options.items())
    return call(["predict", saved, path, *flags, *options])


def predictions_csv(policy, path, *flags, **options):
    ending = predict(policy, path, *flags, **options)
    if ending.exit_code:
        raise ValueError(ending.stderr)
    return ending.stdout


def tree_from(log):
    return learn(log, TreeLearner(depth=2), scores="is")


def rows(text):
    return list(csv.reader(io.StringIO(text)))


@pytest.fixture(scope="module")
def policy():
    """Plays "=1+1" in area 007, and elsewhere "-5" for the young and "b" for the old."""
    table = [
        {"area": area, "Age": age, "action": action, "propensity": 1 / 3}
        | {"reward": action == ("=1+1" if area == "007" else "-5" if age < 40 else "b")}
        for area in ("007", "7", "x")
        for age in (20, 30, 50, 60)
        for action in ("=1+1", "-5", "b")
    ]
    return tree_from(read_log(table, categorical="area"))


def test_columns_go_by_name_and_formulas_stay_text(policy, written):
    path = written("Today\nextra; AGE ;Area\nq;25,5;007\nq;25,5;7\nq;55;new\n;;\n")
    actions = predictions_csv(policy, path).split()
    assert actions[:4] == ["action", "'=1+1", "-5", "b"]
    assert len(actions) == 5  # a row of missing values keeps its place


def test_masks_and_probabilities(policy, written):
    path = written("age,area,ALLOWED_B,allowed_=1+1\n55,x,1,1\n55,x,0,0\n")
    assert rows(predictions_csv(policy, path, "--probabilities")) == [
        ["action", "prob_-5", "prob_=1+1", "prob_b"],
        ["b", "0.0", "0.0", "1.0"],
        ["-5", "1.0", "0.0", "0.0"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("age\n30\n", "no column 'area'"),
        ("age,area\n30,x\nold,x\n", "line 3, column 'age'"),
        ("age,area,allowed_b,allowed_-5,allowed_=1+1\n30,x,0,0,0\n", "line 2: .*allow none"),
    ],
)
def test_a_bad_table_is_refused(policy, written, text, message):
    with pytest.raises(ValueError, match=message):
        predictions_csv(policy, written(text))


@pytest.mark.parametrize("bare", [False, True])
def test_a_stochastic_policy_draws_what_predict_draws(monkeypatch, written, bare):
    monkeypatch.setattr("reweigh.io.predictions._CELLS_AT_ONCE", 14)
    x, learner = np.arange(50), SoftmaxLearner(stochastic=True)
    log = read_log({"x": x, "action": x % 2, "reward": np.ones(50)}, propensity="1/2")
    coin = learner.fit(x[:, None], np.ones((50, 2))) if bare else learn(log, learner, scores="is")
    path = written("x\n" + "\n".join(map(str, x)))
    drawn = predictions_csv(coin, path, seed=3).split()[1:]
    assert drawn == [*map(str, coin.predict(x[:, None], seed=3))]
    assert set(drawn) == {"0", "1"}
    with pytest.raises(ValueError, match="needs a seed"):
        predictions_csv(coin, path)


def test_json_has_the_labels_and_ids_as_they_are(policy, written):
    path = written("who,age,area\n@ann,25,007\n")
    assert json.loads(predict(policy, path, "--json", id="who").stdout) == {
        "action": ["=1+1"],
        "who": ["@ann"],
    }
    assert predictions_csv(policy, path, id="who") == "action,who\n'=1+1,'@ann\n"


def test_the_id_may_be_a_feature_too(policy, written):
    path = written("age,area\n025,007\n55,x\n")
    assert predictions_csv(policy, path, id="age") == "action,age\n'=1+1,025\nb,55\n"


def test_a_row_that_equals_a_header_of_numbers_is_predicted(written):
    table = {"0": [0, 1], "1": [1, 0], "action": ["a", "b"], "reward": [1, 1]}
    policy = tree_from(read_log(table, propensity="1/2"))
    assert predictions_csv(policy, written("0,1\n1,0\n0,1\n")).split()[1:] == ["b", "a"]


@pytest.mark.parametrize("hash_width", [None, 32])
def test_a_policy_learned_from_vw_is_served_on_vw_and_dsjson(written, hash_width):
    text = "".join(
        f"{action}:{-(action == best)}:0.5 |u city={city}\n"
        for city, best in (("Paris", 1), ("Rome", 2))
        for action in (1, 2)
    )
    policy = tree_from(read_log(written(text * 5, "log.vw"), hash_width=hash_width))
    new = written("|u city=Rome\n|u city=Paris\n2 |u city=Paris\n", "new.vw")
    assert predictions_csv(policy, new).split() == ["action", "2", "1", "2"]
    event = {"c": {"u": {"city": "Rome"}, "_multi": [{}, {}]}}
    assert predictions_csv(policy, written(json.dumps(event), "new.json")).split() == [
        "action",
        "2",
    ]


@pytest.mark.parametrize(
    ("text", "actions"),
    [
        ("1 2 3 | warm:0\n1 2 3 | warm:1\n", ["1", "2"]),
        ("# today\n1 3 | warm:0\n3 | warm:1\n", ["1", "3"]),
        ("'ann | warm:0\n'bob | warm:1\n", ["1", "2"]),
        ("ann| warm:0\nbob| warm:1\n", ["1", "2"]),
        ("| warm:1\n", ["2"]),
    ],
)
def test_vowpal_wabbits_rows_need_no_label(written, text, actions):
    lines = (f"{a}:{-(a == w + 1)}:0.33 | warm:{w}\n" for a in (1, 2, 3) for w in (0, 1))
    policy = tree_from(read_log(written("".join(lines), "log.txt")))
    assert predictions_csv(policy, written(text, "rows.txt")).split()[1:] == actions
    with pytest.raises(ValueError, match="no example has a label"):
        read_log(written(text, "rows.txt"))


def test_one_column_does_not_serve_for_two_features(written):
    table = {"action": [0, 1], "reward": [1, 0], "age": [1, 2], "Age": [30, 40]}
    with pytest.raises(ValueError, match="one column for 'age' and 'Age'"):
        predictions_csv(tree_from(read_log(table, propensity="1/2")), written("age\n1\n"))


@pytest.fixture(scope="module")
def shop():
    """Visits, what each had on offer, a catalogue, and a policy that goes by the price."""
    rng, items = np.random.default_rng(0), [f"item {n}" for n in range(8)]
    catalogue = pd.DataFrame(
        {"action": items, "price": np.arange(8.0), "brand": [*"abababa", None]}
    )
    lists = [rng.permutation(items[: 4 + visit // 15])[: 1 + visit % 4] for visit in range(60)]
    visits = pd.DataFrame({"id": rng.permutation(60), "budget": rng.uniform(0, 8, 60)})
    offers = visits[["id"]].assign(action=lists).explode("action").merge(catalogue)
    played = rng.integers(8, size=60)
    rounds = visits.assign(action=np.take(items, played), reward=-abs(played - visits.budget))
    return visits.assign(offer=[*map("|".join, lists)]), offers, catalogue, rounds


@pytest.mark.parametrize("form", ["catalogue", "listed", "by id", "labels alone"])
def test_offers_are_answered_a_few_rows_at_a_time(shop, form, monkeypatch, tmp_path):
    visits, offers, catalogue, rounds = shop
    described = None if form == "labels alone" else catalogue
    log = read_log(rounds, id="id", propensity="1/8", candidates=described)
    policy = learn(log, SoftmaxLearner(stochastic=True), scores="is")
    policy.offer_names = policy.offer_names._replace(offered="offer")
    visits = visits if form in ("listed", "labels alone") else visits.drop(columns="offer")
    given = offers.sample(frac=1, random_state=0) if form == "by id" else described
    visits.to_parquet(path := tmp_path / "visits.parquet")
    options = {"seed": 1, "top": 2, "out": tmp_path / "out.csv"}
    if given is not None:
        given.to_csv(options.setdefault("candidates", tmp_path / "offers.csv"), index=False)
    monkeypatch.setattr("reweigh.io.predictions._CELLS_AT_ONCE", 400 if form != "catalogue" else 80)
    text = predictions_csv(policy, path, "--json", "--probabilities", **options)
    found = json.loads(text)
    assert text == json.dumps(found) + "\n"
    assert rows(options["out"].read_text()) == [
        [*found],
        *map(list, zip(*found.values(), strict=True)),
    ]
    wanted = policy.predict(visits, candidates=given, seed=1, top=2)
    assert [found.pop("action"), found.pop("action_2")] == [[a or "" for a in c] for c in wanted.T]
    assert len(found) == (8 if form in ("catalogue", "listed") else offers.action.nunique())
    assert np.array([*found.values()], float).sum(axis=0) == pytest.approx(np.ones(60))
    assert all(float(found[f"prob_{a}"][row]) > 0 for row, a in enumerate(wanted[:, 0]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own, id: own[own.id != id], r"line 52: no candidate has the id '\d+'"),
        (lambda own, id: pd.concat([own, own[own.id == id]]), "line 52: .* is on offer twice"),
        (lambda own, id: own.assign(action=own.action.mask(own.id == id)), "has no action"),
    ],
)
def test_a_late_bad_offer_leaves_no_output(shop, change, message, monkeypatch, tmp_path):
    visits, offers, catalogue, rounds = shop
    log = read_log(rounds, id="id", propensity="1/8", candidates=catalogue)
    visits.to_csv(path := tmp_path / "visits.csv", index=False)
    change(offers, visits.id[50]).to_csv(own := tmp_path / "offers.csv", index=False)
    (out := tmp_path / "out.csv").write_text("old")
    monkeypatch.setattr("reweigh.io.predictions._CELLS_AT_ONCE", 400)
    ending = predict(tree_from(log), path, "--json", candidates=own, out=out)
    assert (ending.exit_code, ending.stdout, out.read_text()) == (2, "", "old")
    assert re.search(message, ending.stderr)

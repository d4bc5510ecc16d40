"""Learning and judging where a text, a date, a code or a list says who gains."""

import json
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
from command_line import answer, call

from reweigh import load_policy, read_log
from reweigh.evaluation import Scores, TreeLearner, check, compare, evaluate, learn

ROUNDS = 2000
FIXTURES = Path(__file__).parents[1] / "formats" / "fixtures" / "v4"
START = np.datetime64("2024-01-01T00:00:00")


def filler(rng):
    return " ".join(f"w{each}" for each in rng.integers(200, size=4))


def column(kind, rng, count=ROUNDS):
    """Its cells, and which rounds are keen."""
    keen, seconds = rng.random(count) < 0.5, rng.integers(400 * 86_400, size=count)
    if kind == "text":
        return [f"{filler(rng)} {'Refund!' * int(each)}" for each in keen], keen
    if kind == "chinese":
        runs = (0x5000 + rng.integers(300, size=(count, 6))).tolist()
        return [
            "".join(map(chr, run)) + "退" * int(k) for run, k in zip(runs, keen, strict=True)
        ], keen
    if kind == "tags":
        return [[*rng.choice([*"cdefg"], 2), *["b"] * int(each)] for each in keen], keen
    if kind == "postcode":
        areas = np.where(keen, "SW1", rng.choice(["SW2", "SE1"], count))
        return [f"{area} {rng.integers(999)}" for area in areas], keen
    if kind == "store":
        stores = rng.integers(30, size=count)
        return stores, np.random.default_rng(0).permutation(30)[stores] < 15
    if kind == "seen":
        return START + seconds, seconds // 3600 % 24 < 6
    return (START + seconds).astype("datetime64[D]"), seconds < 158 * 86_400


def split(rng, keen, **columns):
    """An offer adds 0.4 for the keen, and takes as much from the others."""
    offered = rng.random(len(keen)) < 0.5
    rewards = rng.random(len(keen)) < 0.5 + np.where(keen, 0.4, -0.4) * offered
    return columns | {
        "action": np.where(offered, "offer", "none"),
        "reward": 1 * rewards,
        "propensity": [0.5] * len(keen),
    }


@pytest.mark.parametrize(
    ("kind", "question"),
    [
        ("text", "if text contains 'refund': play offer"),
        ("chinese", "if chinese contains '退': play offer"),
        ("tags", "if tags has 'b': play offer"),
        ("postcode", "if postcode starts with 'SW1': play offer"),
        ("seen", "if hour of seen is before 6: play offer"),
        ("signup", "if signup is before 2024-06-07: play offer"),
    ],
)
def test_a_tree_speaks_of_the_column_and_its_sql_is_refused(kind, question, tmp_path):
    rng = np.random.default_rng(0)
    cells, keen = column(kind, rng)
    table = split(rng, keen, **{kind: cells})
    table["reward"] = 1 * ((table["action"] == "offer") == keen)
    policy = learn(read_log(table), TreeLearner(1), scores="is")
    assert question in str(policy)
    policy.save(path := tmp_path / "tree.rwp")
    assert question[3:].partition(" ")[0] in (refusal := call(f"export {path}").stderr)
    assert "SQL would not read" in " ".join(refusal.split())


def test_the_sql_for_a_codes_level_plays_as_the_tree_does(tmp_path):
    rng = np.random.default_rng(0)
    zips = np.where(rng.random(ROUNDS) < 0.3, 1234, rng.integers(1000, 1400, ROUNDS))
    policy = learn(
        read_log(split(rng, zips == 1234, zip=[f"{z:05}" for z in zips])),
        TreeLearner(1),
        scores="is",
    )
    policy.save(path := tmp_path / "tree.rwp")
    rows = pd.DataFrame({"zip": ["01234", "1234", " 01234", "01235", "99999", None]})
    played = duckdb.from_df(rows).select(call(f"export {path}").stdout).fetchall()
    assert (
        [action for (action,) in played]
        == policy.predict(rows).tolist()
        == ["offer"] * 3 + ["none"] * 3
    )


@pytest.mark.parametrize("kind", ["text", "postcode", "store", "seen"])
def test_the_default_learner_combines_a_column_with_a_number(kind, tmp_path):
    rng = np.random.default_rng(1)
    (cells, keen), x = column(kind, rng, 4000), rng.normal(size=4000)
    log = read_log(split(rng, keen := keen & (x > -0.7), c=cells, x=x))
    learn(log[:3000]).save(path := tmp_path / "policy.rwp")
    played = load_policy(path).predict(log[3000:].contexts)
    assert ((played == "offer") == keen[3000:]).mean() > 0.93


@pytest.mark.parametrize("kind", ["offset", "revenue", "price", "shop", "tags", "time"])
def test_a_guess_at_a_kind_loses_nothing_that_shows_only_with_other_columns(kind):
    rng = np.random.default_rng(11)
    share, (x, y) = rng.random(3000), rng.choice([-1, 1], (2, 3000))
    is_high, noise = share > 0.5, rng.normal(size=3000)
    cells, keen = {
        "offset": (1.7e9 + 5 * share, is_high),
        "revenue": (1e9 + 1e9 * share, is_high ^ (x * y > 0)),
        "price": (1000 + 100 * (200 * share).round(), is_high ^ (x * y > 0)),
        "shop": ([f"S{int(each * 30):03}" for each in share], (share * 30 % 2 < 1) ^ (x > 0)),
        "tags": (
            [
                ["a"] * int(a) + ["b"] * int(b > 0) + [*rng.choice([*"cde"], 1)]
                for a, b in zip(is_high, noise, strict=True)
            ],
            is_high ^ (noise > 0),
        ),
        "time": (
            START + 997 * np.arange(3000),
            (997 * np.arange(3000) % 86_400 < 43_200) ^ (x > 0),
        ),
    }[kind]
    table = split(rng, keen, **{kind: cells}, x=x, y=y, z=rng.normal(size=3000))
    policy = learn((log := read_log(table))[:2500])
    assert ((policy.predict(log[2500:].contexts) == "offer") == keen[2500:]).mean() > 0.85
    if kind == "revenue":
        assert policy.predict({kind: [0, 3e9], "x": [1, 1], "y": [1, 1], "z": [0, 0]}).tolist() == [
            "offer",
            "none",
        ]


def test_columns_of_noise_change_nothing():
    rng = np.random.default_rng(2)
    x = rng.normal(size=ROUNDS)
    table, noise = (
        split(rng, x > 0, x=x),
        {k: column(k, rng)[0] for k in ("text", "tags", "postcode", "seen")},
    )
    plain, noisy = (learn(read_log(each)).predict(each) for each in (table, table | noise))
    assert (plain == noisy).mean() > 0.99


def test_texts_are_routed_by_the_pieces_of_words_that_were_never_seen():
    rng, stems = np.random.default_rng(3), np.array(["оплат", "доставк", "возврат", "парол"])
    labels, actions = rng.integers(4, size=(2, ROUNDS))
    texts = [f"{stem}{rng.choice([*'аеиуы'])} {filler(rng)}" for stem in stems[labels]]
    policy = learn(
        read_log(
            {"t": texts, "action": actions, "reward": 1 * (actions == labels)}, propensity=0.25
        )
    )
    assert policy.predict({"t": np.char.add(stems, "ой")}).tolist() == [0, 1, 2, 3]


def test_a_query_is_matched_with_new_candidates_by_their_titles(tmp_path):
    rng, topics = np.random.default_rng(4), np.array(["shoes", "hats", "bags"])
    own, wanted = rng.integers(3, size=40), rng.integers(3, size=ROUNDS)
    items = pd.DataFrame(
        {"action": range(40), "title": [f"fine {t} {filler(rng)}" for t in topics[own]]}
    )
    actions = rng.integers(30, size=ROUNDS)
    table = {"query": [f"buy {t} {filler(rng)}" for t in topics[wanted]], "action": actions}
    log = read_log(
        table | {"reward": 1 * (own[actions] == wanted)},
        propensity="1/30",
        candidates=items[:30],
        kinds="title=text",
    )
    learn(log).save(path := tmp_path / "policy.rwp")
    policy = load_policy(path)
    assert (policy.kinds, policy.action_kinds) == ({"query": "text"}, {"title": "text"})
    assert own[policy.predict({"query": topics}, candidates=items[30:])].tolist() == [0, 1, 2]


@pytest.mark.parametrize("what", ["hour", "trend", "level", "action"])
def test_a_policy_needs_the_logs_time_only_for_a_cycle_that_it_gains_from(what):
    rng = np.random.default_rng(5)
    seconds, x = np.sort(rng.integers(20 * 86_400, size=ROUNDS)), rng.normal(size=ROUNDS)
    is_night = seconds // 3600 % 24 < 8
    keen = {"hour": is_night, "trend": seconds > 8 * 86_400}.get(what, x > 0)
    table = split(rng, keen, x=x, time=START + seconds)
    if what == "level":
        table["reward"] = table["reward"] + is_night
    if what == "action":  # a sale after an offer is stamped with the hour of a nightly job
        is_stamped = (table["action"] == "offer") & (table["reward"] > 0)
        table["time"] = START + seconds // 86_400 * 86_400 + np.where(is_stamped, 3, 12) * 3600
    log = read_log(table)
    policy = learn(log[:1500])
    assert policy.feature_names == ("x", "time")[: 1 + (what == "hour")]
    if what in ("hour", "trend"):
        assert ((policy.predict(log[1500:].contexts) == "offer") == keen[1500:]).mean() > 0.93
        assert compare(policy, log[1500:]).verdict == "better"


@pytest.mark.parametrize("leak", ["reason", "rare word", "code", "status", "hour"])
def test_a_column_that_was_written_afterwards_gives_no_win(leak, tmp_path):
    rng = np.random.default_rng(6)
    offered, sold, some = rng.random((3, ROUNDS)) < [[0.5], [0.3], [0.3]]
    both = offered & sold
    cells = {
        "reason": [f"{filler(rng)} {'good' if each else 'bad'}{rng.integers(30)}" for each in sold],
        "rare word": [filler(rng) + " redeemed" * int(each) for each in both & some],
        "code": [f"{'QR'[int(each)]}{rng.integers(10**6)}" for each in both],
        "status": 2 * rng.integers(8, size=ROUNDS) + (sold ^ offered),
        "hour": START
        + 86_400 * rng.integers(99, size=ROUNDS)
        + 3600 * np.where(both, 3, rng.integers(4, 24, ROUNDS)),
    }[leak]
    table = {"c": cells, "action": np.where(offered, "offer", "none"), "reward": 1 * sold}
    pd.DataFrame(table).to_csv(path := tmp_path / "log.csv", index=False)
    found = answer(f"learn {path} --propensity 1/2 --out {tmp_path}/policy.rwp")
    assert (found["features"], found["recommended"]) == ([], None)


def test_a_vouched_text_narrows_the_interval_and_no_round_is_its_own_evidence():
    rng = np.random.default_rng(7)
    cells, keen = column("text", rng)
    table = split(rng, keen, text=cells) | {"reward": 3 * keen + rng.normal(size=ROUNDS)}
    vouched, plain = (
        evaluate("constant:offer", read_log(table, **{option: "text"}))
        for option in ("features", "ignore")
    )
    assert vouched.lower < 1.5 < vouched.upper
    assert vouched.upper - vouched.lower < 0.85 * (plain.upper - plain.lower)
    # Where a text is noise, a model that had seen a round would follow its reward.
    log = read_log(table | {"reward": rng.normal(size=ROUNDS)}, features="text")
    means = Scores().matrix(log)[np.arange(ROUNDS), 1 - log.actions]
    assert abs(np.corrcoef(means, log.rewards)[0, 1]) < 3 / ROUNDS**0.5


def test_estimated_propensities_adjust_for_a_text():
    rng = np.random.default_rng(8)
    cells, keen = column("text", rng)
    treated = rng.random(ROUNDS) < np.where(keen, 0.75, 0.25)
    table = {"text": cells, "action": 1 * treated, "reward": 2 * keen + rng.normal(size=ROUNDS)}
    log = read_log(table, propensity="estimate", features="text")
    assert np.abs(log.probabilities[:, 1] - np.where(keen, 0.75, 0.25)).mean() < 0.04
    assert abs(compare("constant:1", log, "constant:0").value) < 0.16  # 3 standard errors, of 1
    assert check(log).balance[0].feature == "text contains 'refund'"


def test_estimated_propensities_leave_no_bias_from_rare_codes():
    rng, gaps = np.random.default_rng(10), []
    for _ in range(4):
        codes = rng.integers(300, size=ROUNDS)
        keen = (rng.random(300) < 0.5)[codes]
        treated = rng.random(ROUNDS) < np.where(keen, 0.7, 0.3)
        table = {
            "c": [f"P{c}" for c in codes],
            "action": 1 * treated,
            "reward": keen + rng.normal(size=ROUNDS),
        }
        log = read_log(table, propensity="estimate", features="c")
        gaps.append(compare("constant:1", log, "constant:0").value)
    assert abs(np.mean(gaps)) < 0.08  # 3 standard errors. The raw gap is 0.4


def test_the_report_explains_a_policy_by_its_words(tmp_path):
    rng = np.random.default_rng(9)
    cells, keen = column("text", rng)
    pd.DataFrame(split(rng, keen, text=cells)).to_csv(path := tmp_path / "log.csv", index=False)
    answer(f"learn {path} --out {tmp_path}/policy.rwp --report {tmp_path}/page.html")
    assert "text contains &#39;refund&#39;" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize("name", ["tokens", "crosses"])
def test_stored_policies_play_as_they_did(name):
    stored = json.loads((FIXTURES / "kinds.json").read_text("utf-8"))[name]
    found = load_policy(FIXTURES / f"{name}.rwp").predict(stored["contexts"], values=True)
    assert (found[0].tolist(), found[1].tolist()) == (
        stored["actions"],
        pytest.approx(stored["values"]),
    )
    assert check(read_log(FIXTURES / "kinds.parquet")).kinds == {"c": "code"}


def test_a_stored_policy_keeps_its_doubtful_dates_and_its_slips():
    night, evening = 1_700_006_400, 1_700_006_400 + 18 * 3600
    contexts = {
        "seen": [night, evening, evening],
        "signup": ["2024-03-15", "2024-03-15", "unknown"],
    }
    assert load_policy(FIXTURES / "dates.rwp").predict(contexts).tolist() == [1, 0, 1]

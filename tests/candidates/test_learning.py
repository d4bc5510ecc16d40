import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from threadpoolctl import threadpool_limits

from reweigh import load_policy, read_log
from reweigh.evaluation import SoftmaxLearner, compare, learn
from reweigh.learning.default.layouts import ByPair
from reweigh.learning.softmax import _Logits
from reweigh.models.pairs import Pairs


@pytest.fixture(scope="module")
def shop(shop_of):
    return shop_of(rounds=2000)


@pytest.fixture(scope="module")
def log(shop):
    return read_log(shop.table, id="id", offered="offer", candidates=shop.catalogue)


@pytest.fixture(scope="module")
def policy(log):
    return learn(log[:1500])


@pytest.mark.parametrize(
    ("options", "share"), [({}, 0.98), ({"learner": "softmax", "scores": "is"}, 0.9)]
)
def test_items_that_were_never_seen_are_picked_as_they_deserve(
    log, shop_of, options, share, tmp_path
):
    learn(log, **options).save(tmp_path / "policy.rwp")
    policy, new = load_policy(tmp_path / "policy.rwp"), shop_of(rounds=500, seed=1)
    fresh = new.by_round.assign(action="new " + new.by_round["action"])
    picks = policy.predict(new.table[["id", "taste"]], candidates=fresh)
    assert new.earned([pick[4:] for pick in picks]) > share * new.means.max(axis=1).mean()


def test_it_beats_the_logger_and_refuses_its_own_rounds(policy, log):
    assert compare(policy, log[1500:]).verdict == "better"
    with pytest.raises(ValueError, match="learned from these rounds"):
        compare(policy, log)


def test_every_way_to_give_the_offer_picks_the_same(policy, log, shop, tmp_path):
    table, wanted = shop.table[:50], policy.predict(log[:50].contexts).tolist()
    shop.by_round.to_csv(tmp_path / "rows.csv", index=False)
    for contexts, candidates in [
        (table, None),
        (table, shop.catalogue),
        (table[["taste"]], table["offer"].tolist()),
        (table[["id", "taste"]], shop.by_round),
        (table[["id", "taste"]], tmp_path / "rows.csv"),
    ]:
        assert policy.predict(contexts, candidates=candidates).tolist() == wanted


def test_the_top_are_distinct_in_order_and_worth_what_is_said(policy, shop):
    picks, values = policy.predict(shop.table, top=6, values=True)
    assert picks[:, 0].tolist() == policy.predict(shop.table).tolist()
    assert [*map(sorted, picks[:, :5].tolist())] == [*map(sorted, shop.table["offer"])]
    assert {*picks[:, 5]} == {None} and (np.diff(values[:, :5]) <= 0).all()
    assert values[:, 0].mean() == pytest.approx(shop.earned(picks[:, 0]), abs=0.05)


def test_an_actions_own_effect_is_learned_where_it_recurs():
    rng = np.random.default_rng(0)
    own, actions = rng.normal(size=100), rng.integers(100, size=3000)
    table = {"action": actions, "reward": own[actions] + rng.normal(size=3000)}
    log = read_log(
        table, propensity=0.01, candidates={"action": range(100), "junk": rng.random(100)}
    )
    assert own[learn(log).predict({"x": [0]}, top=5)[0]].mean() > 0.85 * np.sort(own)[-5:].mean()


def test_a_curve_in_the_context_does_not_pass_for_an_effect_of_what_the_logger_chose():
    """Large items are a little worse, and the logger shows them to those who pay most anyway."""
    rng, sizes = np.random.default_rng(0), np.linspace(-1, 1, 10)
    x = rng.normal(size=3000)
    chances = 0.02 + 0.8 * (np.arange(10) == 9 * (x[:, None] > 0))
    actions = rng.multinomial(1, chances).argmax(axis=1)
    table = {"x": x, "action": actions, "propensity": chances[np.arange(3000), actions]}
    table["reward"] = 3 * np.tanh(5 * x) - 0.3 * sizes[actions] + 0.5 * rng.normal(size=3000)
    policy = learn(read_log(table, candidates={"action": range(10), "size": sizes}))
    assert sizes[policy.predict({"x": x[:300]})].mean() < -0.7


def test_costs_move_the_choice_and_the_values(log, shop):
    row = shop.table[:1]
    (picks,), (values,) = learn(log[:300]).predict(row, top=5, values=True)
    (net_picks,), (net,) = learn(log[:300], costs={picks[0]: 100}).predict(row, top=5, values=True)
    assert net_picks[-1] == picks[0] and net[-1] == pytest.approx(values[0] - 100)


def test_an_item_that_was_never_played_pays_its_cost_too(log, shop, tmp_path):
    played = {*shop.table["action"][:100]}
    item = next(each for each in shop.catalogue["action"] if each not in played)
    free, dear = learn(log[:100]), learn(log[:100], costs={item: 3})
    dear.save(tmp_path / "policy.rwp")
    gross, net = (
        each.predict({"taste": [1]}, candidates=[item], values=True)[1]
        for each in (free, load_policy(tmp_path / "policy.rwp"))
    )
    assert net == pytest.approx(gross - 3)


def test_a_log_too_long_to_search_is_learned_alike_on_any_number_of_threads(log, shop, monkeypatch):
    monkeypatch.setattr(ByPair, "max_searched", 400)
    values = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            policy = learn(log[:800])
        picks, value = policy.predict(shop.table, values=True)
        values.append(value)
    assert "compared on 100 later" in policy.selection["reason"]
    assert shop.earned(picks) > 0.97 * shop.means.max(axis=1).mean()
    assert np.array_equal(*values)


def test_with_no_time_it_still_plays_what_is_on_offer_and_says_so(log, shop):
    policy = learn(log, time_limit=1e-9)
    assert policy.selection["chosen"] == "constant"
    assert sum("cut the search short" in each for each in policy.selection["warnings"]) == 1
    assert policy.predict(shop.table[:1])[0] in shop.table["offer"][0]


def test_a_tree_goes_by_label_keeps_to_the_offer_and_says_so(shop_of):
    shop = shop_of(rounds=500, items=8)
    tree = learn(read_log(shop.table, id="id", offered="offer", candidates=shop.catalogue), "tree")
    assert "by their labels" in tree.selection["warnings"][-1]
    picks, values = tree.predict(shop.table, top=2, values=True)
    assert all({*two} <= {*offer} for two, offer in zip(picks, shop.table["offer"], strict=True))
    assert np.isnan(values).all()
    with pytest.raises(ValueError, match="by their labels alone"):
        tree.predict({"taste": [0]}, candidates=["unheard of"])


def test_a_stochastic_softmax_puts_its_draw_first(log, shop):
    policy = learn(log[:300], SoftmaxLearner(stochastic=True), scores="is")
    picks = policy.predict(shop.table, seed=1, top=2)
    assert picks[:, 0].tolist() == policy.predict(shop.table, seed=1).tolist()
    assert (picks[:, 0] != picks[:, 1]).all()


@pytest.mark.parametrize(("left", "right", "rows"), [(2, 5, 6), (5, 2, 6), (3, 3, 100)])
def test_the_logits_and_their_gradient_are_those_of_brute_force(left, right, rows):
    rng = np.random.default_rng(0)
    offers = rng.integers(rows, size=(7, 3))
    pairs = Pairs(
        rng.normal(size=(7, left)), rng.normal(size=(rows, right)), offers, np.zeros(rows)
    )
    terms = np.einsum("ti,tsj->stji", pairs.contexts, pairs.features[offers]).reshape(3, 7, -1)
    weights, slopes = rng.normal(size=left * right), softmax(rng.normal(size=(3, 7)))
    logits = _Logits(pairs.contexts, right, pairs)
    np.testing.assert_allclose(logits.of(weights), terms @ weights)
    np.testing.assert_allclose(logits.gradient(slopes), np.tensordot(slopes, terms))


@pytest.mark.parametrize("format", ["vw", "json"])
def test_items_in_a_new_order_each_round_are_known_by_their_features(command, tmp_path, format):
    rng, lines, right = np.random.default_rng(0), [], []
    for _ in range(600):
        mood, order, place = rng.integers(3), rng.permutation(3), int(rng.integers(3))
        right.append(str(order.tolist().index(mood) + 1))
        cost = -int(order[place] == mood)
        if format == "json":
            label = {"_labelIndex": place, "_label_cost": cost, "_label_probability": 1 / 3}
            multi = [{"item": f"i{item}"} for item in order]
            lines.append(json.dumps(label | {"mood": f"m{mood}", "_multi": multi}))
        else:
            heads = [f"0:{cost}:{1 / 3} " * (at == place) for at in range(3)]
            rows = [f"{head}|a i{item}\n" for head, item in zip(heads, order, strict=True)]
            lines.append(f"shared |u m{mood}\n{''.join(rows)}")
    (tmp_path / f"log.{format}").write_text("\n".join(lines))
    assert command(f"learn log.{format}")["verdict"] == "better"
    assert command(f"predict policy.rwp log.{format}")["action"] == right


def test_open_bandit_pipelines_action_context_is_a_catalogue():
    rng = np.random.default_rng(0)
    actions, sizes = rng.integers(29, size=500), np.arange(30.0)[:, None]
    feedback = {"n_rounds": 500, "n_actions": 30, "action": actions, "reward": actions / 30}
    feedback |= {"pscore": np.full(500, 1 / 29), "context": rng.normal(size=(500, 2))}
    policy = learn(read_log(feedback | {"action_context": sizes}))
    assert min(policy.predict(feedback["context"][:3])) >= 28
    new = {"action": ["small", "large"], "action_context.0": [3.5, 25.5]}
    assert policy.predict(feedback["context"][:1], candidates=new).tolist() == ["large"]


def test_the_command_line_goes_from_tables_to_new_items(command, shop, shop_of, tmp_path):
    shop.table.drop(columns="offer").to_csv("log.csv", index=False)
    shop.by_round.to_csv("rows.csv", index=False)
    found = command("learn log.csv --id id --candidates rows.csv --report report.html")
    assert (found["verdict"], found["action_features"]) == ("better", ["quality", "style", "brand"])
    assert "item " in (tmp_path / "report.html").read_text()
    new = shop_of(rounds=100, seed=1)
    new.table[["id", "taste"]].to_csv("new.csv", index=False)
    new.by_round.to_csv("offers.csv", index=False)
    picks = command("predict policy.rwp new.csv --id id --candidates offers.csv --top 2 --values")
    assert [*picks] == ["action", "action_2", "value", "value_2", "id"]
    assert picks["id"] == [*map(str, new.table["id"])]
    assert new.earned(picks["action"]) > 0.97 * new.means.max(axis=1).mean()


def test_a_policy_remembers_the_column_of_offers(command, shop_of):
    shop = shop_of(rounds=500, items=8)
    shop.table.drop(columns="id").to_json("log.jsonl", orient="records", lines=True)
    assert command("learn log.jsonl --offered offer")["features"] == ["taste"]
    picks = command("predict policy.rwp log.jsonl")["action"]
    assert all(pick in offer for pick, offer in zip(picks, shop.table["offer"], strict=True))


def page(rounds=3000):
    """The middle slot gets most attention, and an item's appeal is its number."""
    rng = np.random.default_rng(0)
    slot, item = rng.integers(3, size=rounds), rng.integers(6, size=rounds)
    reward = np.array([0.6, 1.0, 0.3])[slot] * item + 0.3 * rng.normal(size=rounds)
    return pd.DataFrame({"slot": slot + 1, "action": item, "reward": reward})


@pytest.mark.parametrize("candidates", [None, {"action": range(6), "appeal": range(6)}])
def test_the_best_items_go_to_the_best_slots_and_none_twice(candidates):
    log = read_log(page(), propensity=1 / 6, position="slot", candidates=candidates)
    policy = learn(log[:2000])
    assert policy.predict({"slot": [1, 2, 3]}).tolist() == [4, 5, 3]
    picks, values = policy.predict({"anything": [0]}, top=4, values=True)
    assert picks.tolist() == [[4, 5, 3, 2]]
    assert values[0, :3] == pytest.approx([2.4, 5, 0.9], abs=0.2)
    found = compare(policy, log[2000:])
    assert found.lower < (2.4 + 5 + 0.9) / 3 - 2.5 * 1.9 / 3 < found.upper
    assert "Each slot is judged as a round of its own" in found.warnings[0]


def test_a_position_with_a_value_for_each_row_is_refused():
    table = {"slot": range(200), "action": [0, 1] * 100, "reward": range(200)}
    with pytest.raises(ValueError, match="'slot' has 200 values, and a page may have 100 slots"):
        learn(read_log(table, propensity=0.5, position="slot"))


def test_open_bandit_pages_have_no_repeats(command, shared_data):
    folder = shared_data / "logs" / "obd"
    roles = "--action item_id --reward click --propensity propensity_score --position position"
    features = "--features user_feature_0,user_feature_1,user_feature_2,user_feature_3"
    log = folder / "bts_men.csv.gz"
    found = command(f"learn {log} {roles} {features} --candidates {folder / 'items_men.csv'}")
    assert found["action_features"] == [f"item_feature_{at}" for at in range(4)]
    pd.read_csv(log, nrows=500).to_csv("visitors.csv", index=False)
    pages = zip(*command("predict policy.rwp visitors.csv --top 3").values(), strict=True)
    assert {len({*items}) for items in pages} == {3}


@pytest.mark.parametrize("own_offers", [False, True])
def test_many_rounds_are_ranked_as_each_is_alone(shop, policy, own_offers):
    rounds = shop.table[["id", "taste"]][:150]
    offers = shop.by_round if own_offers else shop.catalogue
    picks, values = policy.predict(rounds, candidates=offers, top=3, values=True)
    for row in range(0, 150, 30):
        pick, value = policy.predict(rounds[row : row + 1], candidates=offers, top=3, values=True)
        assert picks[row].tolist() == pick[0].tolist()
        assert values[row] == pytest.approx(value[0], abs=1e-9)

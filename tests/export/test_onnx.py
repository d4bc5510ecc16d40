"""Exported models in ONNX Runtime, against the policies themselves."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from command_line import answer, call
from onnx_service import Service
from scipy.stats import chisquare
from sklearn.linear_model import LogisticRegression
from stubs import Always

import reweigh
from reweigh.agents import Deployed
from reweigh.evaluation import (
    ClassifierLearner,
    FiniteLearner,
    NestedLearner,
    SoftmaxLearner,
    TreeLearner,
    check,
    learn,
)
from reweigh.models.basis import Basis
from reweigh.models.fitted import Blend, HurdleModel, LayeredModel, Link, Member

pytestmark = pytest.mark.filterwarnings("ignore:.*are new to the policy")

FIXTURES = Path(__file__).parents[1] / "formats" / "fixtures"
OFFERS = ["none", "coupon", "call"]


def customers(count, seed):
    rng = np.random.default_rng(seed)
    age = np.where(rng.random(count) < 0.1, np.nan, rng.uniform(18, 80, count).round(1))
    plan = rng.choice(np.array(["free", "pro", "Team", None]), count)
    return pd.DataFrame({"age": age, "plan": plan, "fee": rng.uniform(0, 0.5, count).round(2)})


def best(table):
    return np.where(table.plan == "free", "coupon", np.where(table.age > 50, "call", "none"))


def log_of(table, labels=OFFERS, **options):
    rng = np.random.default_rng(1)
    played = rng.integers(3, size=len(table))
    rewards = (np.take(OFFERS, played) == best(table)) + 0.2 * rng.normal(size=len(table))
    chances = np.full((len(table), 3), 1 / 3)
    return reweigh.BanditLog(table, played, rewards, chances, action_labels=labels, **options)


LOG, NEW = log_of(customers(900, 0)), customers(400, 2)
NEW.loc[::7, "plan"], NEW.loc[1::7, "plan"] = " FREE", "unheard of"
MASK = np.random.default_rng(3).permuted(np.tile([True, True, False], (len(NEW), 1)), axis=1)
MASK[::2] = True


@pytest.fixture(scope="module")
def tree():
    return learn(LOG, "tree", scores="is")


@pytest.mark.parametrize(
    "options",
    [
        {"costs": {"call": "fee", "coupon": 0.1}, "max_share": {"call": 0.1}},
        {"learner": SoftmaxLearner(stochastic=True), "scores": "is", "max_share": {"coupon": 0.2}},
        {"learner": NestedLearner([TreeLearner(1), SoftmaxLearner()]), "scores": "is"},
    ],
    ids=["default", "stochastic", "nested"],
)
def test_it_has_the_chances_of_the_policy_and_of_its_deployment(options, tmp_path):
    policy = learn(LOG, **options)
    for epsilon, served in (0, policy), (0.3, Deployed(policy, epsilon=0.3)):
        service = Service.of(policy, tmp_path, epsilon=epsilon)
        assert service(NEW)[1] == pytest.approx(served.probabilities(NEW), abs=1e-9)
        actions, chances = service(NEW, mask=MASK)
        assert chances == pytest.approx(served.probabilities(NEW, MASK), abs=1e-9)
        assert (chances[np.arange(len(NEW)), [*map(OFFERS.index, actions)]] > 0).all()


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("v*/*.rwp")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_every_stored_policy_passes_its_check_with_standard_operators(path, tmp_path):
    found = answer(f"export {path} --format onnx --out {tmp_path / 'model'}")
    assert found["checked_rows"] >= 100 and found["ties"] == 0
    onnx.checker.check_model(model := onnx.load(tmp_path / "model"), full_check=True)
    assert {node.domain for node in model.graph.node} <= {"", "ai.onnx.ml"}
    assert "StringNormalizer" not in {node.op_type for node in model.graph.node}  # needs a locale
    assert json.loads({p.key: p.value for p in model.metadata_props}["inputs"]) == found["inputs"]


def test_the_command_says_what_to_send_and_checks_a_table_too(tree, tmp_path):
    tree.save(path := tmp_path / "tree.rwp")
    NEW.to_csv(table := tmp_path / "new.csv", index=False)
    text = call(f"export {path} --out {tmp_path / 'tree.onnx'} --table {table}").stdout
    assert "all 2,400 rows" in text and "age double (n) number; NaN" in " ".join(text.split())
    service = Service(tmp_path / "tree.onnx")
    assert [(port.name, port.type, port.shape) for port in service.session.get_inputs()] == [
        ("age", "tensor(double)", ["n"]),
        ("plan", "tensor(string)", ["n"]),
        ("fee", "tensor(double)", ["n"]),
    ]
    for rows in NEW, NEW[:1], NEW[:0]:
        assert service(rows)[0].tolist() == tree.predict(NEW)[: len(rows)].tolist()


@pytest.mark.parametrize("labels", [[10, -2, 3], [0.5, 2.0, 7.25], ["a", 1, 2.5]])
def test_actions_have_their_labels_type_and_a_column_keeps_its_name(labels, tmp_path):
    table = customers(900, 0)
    log = log_of(table.assign(mask=table.fee, uniform=1.0), labels)
    policy, new = learn(log, "tree", scores="is"), NEW.assign(mask=0.0, uniform=0.0)
    expected = policy.predict(new, MASK).tolist()
    actions = Service.of(policy, tmp_path)(new, mask_=MASK)[0].tolist()
    assert actions == ([*map(str, expected)] if "a" in labels else expected)
    assert {*map(type, actions)} == {type(labels[0])}


def test_contexts_that_recur_get_their_corrections_bit_for_bit(tmp_path):
    rng = np.random.default_rng(0)
    values = np.r_[
        0.0, -0.0, 5e-324, -2.5e-308, 0.1, 1 - 2**-53, 1, -4, 2.0**40, rng.normal(size=60)
    ]
    which, actions = rng.integers(len(values), size=3000), rng.integers(2, size=3000)
    liked = np.r_[0, 0, rng.integers(2, size=len(values) - 2)]
    log = reweigh.BanditLog(
        {"x": values[which]}, actions, actions == liked[which], [[0.5] * 2] * 3000
    )
    policy = learn(log)
    assert "repeated context" in str(policy)
    new = {"x": np.r_[values, np.nextafter(values, 9)]}
    actions = Service.of(policy, tmp_path)(new)[0]
    assert actions.tolist() == policy.predict(new).tolist()
    assert actions[: len(values)].tolist() == liked.tolist()


def test_a_chance_times_an_amount(tmp_path):
    policy, rng = reweigh.load_policy(FIXTURES / "v2" / "auto.rwp"), np.random.default_rng(0)
    ramp, count = Basis(np.array([0]), np.array([0.0]), np.array([99.0]), np.array([9.0])), 2
    whether, how_much = (
        LayeredModel(ramp, [rng.normal(size=(1, count))], [np.zeros(count)], Link(kind))
        for kind in ("logit", "log")
    )
    blend = Blend([Member("hurdle", 1.0, [HurdleModel(np.array([0.0, 0.1]), whether, how_much)])])
    policy = replace(policy, rule=replace(policy.rule, blend=blend, offsets=np.zeros(count + 1)))
    rows = dict.fromkeys(policy.feature_names, np.arange(100.0))
    actions = Service.of(policy, tmp_path)(rows)[0].tolist()
    assert actions == policy.predict(rows).tolist() and len({*actions}) == 2


def test_a_policy_with_no_columns_and_a_bare_rule(tmp_path):
    log = reweigh.BanditLog(None, [0, 1] * 20, [0, 1] * 20, propensities=[0.5] * 40)
    service = Service.of(learn(log), tmp_path)
    assert service({})[0].tolist() == [1]
    assert service({}, mask=[[True, False], [True, True]])[0].tolist() == [0, 1]
    rule = TreeLearner(1).fit([[0.0], [1.0]], [[1, 0], [0, 1]])
    assert Service.of(rule, tmp_path)({"x0": [1, 0]})[0].tolist() == [1, 0]


def test_candidates_default_to_the_catalogue_and_may_be_named_or_described(tmp_path):
    rng = np.random.default_rng(0)
    items = pd.DataFrame({"action": [*"abcdef"], "price": rng.normal(size=6), "brand": [*"xyzxyz"]})
    taste, played = rng.normal(size=600), rng.integers(6, size=600)
    rounds = {"taste": taste, "action": items.action[played], "reward": taste * items.price[played]}
    log = reweigh.read_log(pd.DataFrame(rounds), candidates=items, propensity=1 / 6)
    policy, new = learn(log, "softmax", scores="is"), {"taste": [-1.0, 2.0]}
    service = Service.of(policy, tmp_path)
    assert service(new)[0].tolist() == policy.predict(new).tolist()
    named = service(new, candidates=[["f", "b", ""], ["c", "a", "e"]])[0]
    assert named.tolist() == policy.predict(new, candidates=[[*"fb"], [*"cae"]]).tolist()
    offer = {"candidates": [["new", "a"]], "price": [[5, np.nan]], "brand": [["w", "X"]]}
    assert service(new, **offer)[0].tolist() == ["a", "new"]
    dearer = items.assign(price=-items.price)
    repriced = service(new, price=[dearer.price])[0]
    assert repriced.tolist() == policy.predict(new, candidates=dearer).tolist()
    with pytest.raises(Exception, match="not in the catalogue"):
        service(new, candidates=[["new", "a"]])


def test_an_amount_is_the_one_that_predict_draws_and_exploring_is_as_deployed(tmp_path):
    policy = reweigh.load_policy(FIXTURES / "v4" / "amounts.rwp")
    new = reweigh.read_log(FIXTURES / "v4" / "amounts.parquet").contexts.to_dict()
    assert Service.of(policy, tmp_path)(new)[0] == pytest.approx(policy.predict(new))
    chances = Service.of(policy, tmp_path, epsilon=0.2)(new)[1]
    assert chances == pytest.approx(Deployed(policy, epsilon=0.2).probabilities(new))
    tree = learn(reweigh.read_log(FIXTURES / "v4" / "amounts.parquet"), "tree", scores="is")
    amounts, chances = Service.of(tree, tmp_path, epsilon=0.2)(new)
    edges = np.array(reweigh.export_policy(tree, tmp_path / "tree.onnx")["edges"])
    cells = edges[1:-1].searchsorted(amounts)
    densities = chances[np.arange(len(cells)), cells] / np.diff(edges)[cells]
    assert densities == pytest.approx(Deployed(tree, epsilon=0.2).density(new, amounts))


def test_draws_follow_the_callers_uniforms_or_else_never_repeat(tree, tmp_path):
    service, same = Service.of(tree, tmp_path, epsilon=0.4), NEW.iloc[[0] * 3000]
    uniforms = (np.arange(3000) + 0.5) / 3000
    actions, chances = service(same, uniform=uniforms)
    assert actions.tolist() == np.repeat(OFFERS, np.round(3000 * chances[0]).astype(int)).tolist()
    with pytest.raises(Exception, match="each row needs a uniform"):
        service(same, uniform=[0.5])

    # These draws have no seed, so a sound graph fails the limits once in a billion runs.
    def fit(actions):
        counts = [np.count_nonzero(np.equal(actions, offer)) for offer in OFFERS]
        return chisquare(counts, len(actions) * chances[0]).pvalue

    again = Service(service.path)(same)[0], Service(service.path)(same)[0], service(same)[0]
    assert len({tuple(each) for each in again}) == 3 and fit(again[0]) > 1e-9
    row = same[:1].to_dict("list")
    assert fit(np.concatenate([service(row)[0] for _ in range(300)])) > 1e-9


def test_the_log_of_a_service_passes_check_and_can_be_learned_from(tree, tmp_path):
    table, rng = customers(3000, 4), np.random.default_rng(5)
    actions, chances = Service.of(tree, tmp_path, epsilon=0.3)(table, uniform=rng.random(3000))
    logged = {f"prob_{offer}": each for offer, each in zip(OFFERS, chances.T, strict=True)}
    rewards = rng.random(3000) < 0.2 + 0.5 * (actions == best(table))
    log = reweigh.read_log(table.assign(action=actions, reward=rewards, **logged))
    assert not check(log).to_dict()["warnings"]
    assert (learn(log, "tree", scores="is").predict(table) == best(table)).mean() > 0.95


@pytest.mark.parametrize(
    ("change", "message"),
    [({"age": [np.inf]}, "a number is infinite"), ({"mask": [[False] * 3]}, "allows no action")],
)
def test_a_row_that_predict_refuses_stops_the_run(tree, change, message, tmp_path):
    with pytest.raises(Exception, match=message):
        Service.of(tree, tmp_path)(NEW[:1], **change)


def test_what_cannot_be_exported_is_refused_by_name_and_writes_nothing(tree, tmp_path, monkeypatch):
    (out := tmp_path / "policy.onnx").write_text("as it was")
    classifier = learn(LOG, ClassifierLearner(LogisticRegression(tol=1)), scores="is")
    for policy, options, message in (
        (classifier, {}, r"scikit-learn classifier \(LogisticRegression\)"),
        (learn(LOG, FiniteLearner([Always(1, 0, 0)]), scores="is"), {}, "your own Always"),
        (Deployed(tree), {}, "pass the policy itself with epsilon="),
        (tree, {"inputs": "masks"}, "no input 'masks'"),
        (tree, {"format": "sql", "epsilon": 0.1}, "--epsilon is for --format onnx"),
    ):
        with pytest.raises(ValueError, match=message):
            reweigh.export_policy(policy, out, **options)
    # A policy that parts from its graph only on a threshold itself, as a fault in either might.
    transform = tree.featurizer.contexts.transform
    monkeypatch.setattr(
        tree.featurizer.contexts, "transform", lambda c: np.nextafter(transform(c), 99)
    )
    with pytest.raises(ValueError, match="failed its check, so nothing was written"):
        reweigh.export_policy(tree, out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["as it was"]


REQUESTS = {
    "text": ["Refund, please!", "w12 w7", None, "Ça va? 退款"],
    "postcode": ["SW1 12", "se1 999", "N1", None],
    "seen": ["2024-03-01T02:00:00Z", "2024-07-09 15:30", None, "2025-01-01"],
    "tags": ['["b","c"]', "d|e", None, "B"],
}
NODE_SERVICE = """
const ort = require("onnxruntime-node");
const requests = JSON.parse(require("fs").readFileSync(0, "utf8"));
const cells = { float64: (c) => c ?? NaN, string: (c) => c ?? "", bool: Number };
(async () => {
  const answers = [];
  for (const [model, columns] of requests) {
    const session = await ort.InferenceSession.create(model, { intraOpNumThreads: 1 });
    const feeds = {};
    for (const { name, type } of session.inputMetadata) {
      const rows = columns[name];
      const shape = [rows.length, ...(Array.isArray(rows[0]) ? [rows[0].length] : [])];
      feeds[name] = new ort.Tensor(type, rows.flat().map(cells[type]), shape);
    }
    const { action, probabilities } = await session.run(feeds);
    answers.push([[...action.data], [...probabilities.data]]);
  }
  console.log(JSON.stringify(answers));
})();
"""


def test_a_policy_from_a_log_with_masks_cannot_be_served_without_one(tmp_path):
    masks = MASK | (LOG.actions[:400, None] == np.arange(3))
    log = log_of(customers(900, 0))[:400]
    chances = masks / masks.sum(axis=1, keepdims=True)
    masked = reweigh.BanditLog(log.contexts, log.actions, log.rewards, chances, masks=masks)
    learn(masked, "tree", scores="is").save(tmp_path / "masked.rwp")
    policy = reweigh.load_policy(tmp_path / "masked.rwp")
    service = Service.of(policy, tmp_path)
    assert service(NEW, mask=MASK)[0].tolist() == policy.predict(NEW, MASK).tolist()
    with pytest.raises(ValueError, match="mask"):
        service(NEW)


def test_a_service_in_node(tree, tmp_path):
    finds = ["node", "-e", "require.resolve('onnxruntime-node')"]
    if not shutil.which("node") or subprocess.run(finds, capture_output=True).returncode:
        give_up = pytest.fail if os.environ.get("REWEIGH_REQUIRE_NODE") else pytest.skip
        give_up("onnxruntime-node is not on NODE_PATH; .ci/run installs it")
    tokens, rows = reweigh.load_policy(FIXTURES / "v4" / "tokens.rwp"), REQUESTS
    reweigh.export_policy(tokens, texts := str(tmp_path / "tokens.onnx"))
    reweigh.export_policy(tree, free := str(tmp_path / "free.onnx"), epsilon=0.3)
    reweigh.export_policy(
        tree, strict := str(tmp_path / "strict.onnx"), epsilon=0.3, inputs="mask,uniform"
    )
    new = {name: json.loads(cells.to_json(orient="values")) for name, cells in NEW.items()}
    chosen = {"mask": MASK.tolist(), "uniform": np.linspace(0, 0.99, len(NEW)).tolist()}
    requests = [(texts, rows), (free, new), (free, new), (strict, new | chosen)]
    done = subprocess.run(
        ["node", "-e", NODE_SERVICE], input=json.dumps(requests), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    by_tokens, first, second, masked = json.loads(done.stdout)
    assert by_tokens[0] == tokens.predict(rows).tolist()
    served = Deployed(tree, epsilon=0.3)
    assert first[1] == pytest.approx(served.probabilities(NEW).ravel()) and first[0] != second[0]
    assert masked[1] == pytest.approx(served.probabilities(NEW, MASK).ravel())
    assert masked[0] == Service(strict)(NEW, **chosen)[0].tolist()

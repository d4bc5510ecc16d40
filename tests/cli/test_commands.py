import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import answer, call

import reweigh
from reweigh.evaluation import Scores, learn
from reweigh.studies import run_experiment

FIXTURES = Path(__file__).parents[1] / "formats" / "fixtures"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder with an export in which `offer` should be b exactly where x > 0."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    x, offer = rng.normal(size=2000).round(3), rng.choice(["a", "b"], 2000)
    sale = ((offer == "b") == (x > 0)).astype(int)
    export = {"x": x, "action": offer, "reward": sale, "propensity": 0.5}
    pd.DataFrame(export | {"batch": np.arange(2000) // 70}).to_csv("log.csv", index=False)
    return tmp_path


def test_the_default_run_learns_digits(folder):
    found = answer("run")
    assert found["holdout_value"] >= 0.90
    assert found["logged_value"] < found["true_value"] <= found["optimal_value"] + 1e-12
    assert found["lower"] <= found["true_value"] <= found["upper"]
    assert found["verdict"] == "better"
    written = {path.name for path in (folder / "reweigh-run").iterdir()}
    assert written == {"log.parquet", "policy.rwp", "report.html"}
    later = reweigh.read_log("reweigh-run/log.parquet")[15_000:]
    assert found["logged_value"] == pytest.approx(later.rewards.mean())


def test_run_prints_its_figures_and_equals_the_flat_config():
    line = "run quadratic --rounds 1000 --agent-arg beta=1/4 --learner tree --learner-arg depth=1"
    printed = call(line)
    for title in ("Logged value", "Estimate", "95% interval", "True value", "Optimum"):
        assert title in printed.stdout
    assert "1000/1000" in printed.stderr
    config = {"env": "quadratic", "rounds": 1000, "agent.beta": 0.25, "learner": "tree"}
    assert answer(line) == run_experiment(config | {"learner.depth": 1})


def test_an_export_goes_from_check_to_predictions(folder):
    checked = answer("check log.csv --report check.html")
    assert (checked["rounds"], checked["gamma_avg"], checked["gamma_max"]) == pytest.approx(
        (2000, 1, 1)
    )
    learned = answer("learn log.csv --out p.rwp --learner tree --report learn.html")
    assert (learned["features"], learned["verdict"]) == (["x"], "better")
    assert learned["learned_rounds"] == 1470
    later = answer("evaluate log.csv --policy p.rwp --rows 1470:")
    assert (later["value"], later["logged_value"]) == (learned["value"], learned["baseline"])
    both = answer("compare log.csv p.rwp uniform --rows 1470:")["policies"]
    assert [each["verdict"] for each in both.values()] == ["better", "undecided"]
    (folder / "new.csv").write_text("id,x\n1,-2\n2,2\n")
    assert call("predict p.rwp new.csv").stdout.split() == ["action", "a", "b"]
    assert answer("predict p.rwp new.csv") == {"action": ["a", "b"]}
    assert {"check.html", "learn.html"} <= {path.name for path in folder.iterdir()}


def test_learn_ends_with_the_verdict_and_its_training_rows_are_refused():
    printed = call("learn log.csv --out p.rwp --learner softmax").stdout
    assert printed.splitlines()[-1].startswith("The policy is better than the logger:")
    for command in ("evaluate log.csv --policy p.rwp", "compare log.csv p.rwp --rows 100:900"):
        refusal = call(command)
        assert refusal.exit_code == 2
        assert "--rows 1470:2000" in refusal.stderr
    assert answer("evaluate log.csv --policy p.rwp --allow-overlap")["warnings"]


def test_learn_takes_the_settings_of_the_scores():
    answer("learn log.csv --learner softmax --scores is --scores-arg time_weights=1 --holdout 0")
    log = reweigh.read_log("log.csv")
    policies = (
        learn(log, "softmax", scores=Scores("is", time_weights=1)),
        reweigh.load_policy("policy.rwp"),
    )
    np.testing.assert_array_equal(*(each.probabilities(log.contexts) for each in policies))
    assert "clip must be" in call("learn log.csv --scores-arg clip=0").stderr


def test_learn_warns_of_false_propensities():
    pd.read_csv("log.csv").assign(propensity=0.2).to_csv("false.csv", index=False)
    warnings = answer("learn false.csv --learner tree")["warnings"]
    assert answer("check false.csv")["warnings"][0] == warnings[0]


def test_no_holdout_gives_no_interval():
    found = answer("learn log.csv --out p.rwp --learner tree --holdout 0")
    assert (found["learned_rounds"], found["lower"], found["verdict"]) == (2000, None, None)


def test_a_users_factory_may_print_and_a_policy_may_be_deployed(folder, monkeypatch):
    (folder / "mine.py").write_text(
        "from reweigh.agents import EpsilonGreedy\n"
        "def make(env, seed, beta):\n"
        "    print('hello')\n"
        "    return EpsilonGreedy(int(env.action_space.n), beta=beta)\n"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    line = "collect reweigh/Margin-v0 --rounds 400 --agent-arg beta=.5 --out log.parquet"
    assert answer(line + " --agent mine:make") == answer(line)
    answer("learn log.parquet --out p.rwp --learner softmax")
    answer("collect margin --rounds 50 --agent p.rwp --agent-arg epsilon=0.2 --out next.parquet")
    assert set(reweigh.read_log("next.parquet").probabilities.ravel()) == {0.2, 0.8}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run nowhere", "nowhere"),
        ("run CartPole-v1", "multi-step"),
        ("run linear --agent nobody", "unknown agent"),
        ("run linear --agent absent:make", "absent"),
        ("run linear --agent-arg speed=3", "its settings are: action_range, beta"),
        ("run linear --agent-arg beta=fast", "beta must be"),
        ("run linear --env-arg size=3", "size"),
        ("run linear --env-arg noise", "NAME=VALUE"),
        ("run linear --rounds 0", "rounds"),
        ("run linear --holdout 1", "holdout"),
        ("run linear --learner tree --learner-arg depth=9", "depth"),
        ("collect linear --seed -1 --out x.parquet", "seed"),
        ("collect linear --out .", "folder"),
        ("collect linear --out x.csv", "Parquet"),
        ("learn absent.csv --out p.rwp", "absent.csv"),
        ("learn log.csv --out log.csv", "overwritten"),
        ("learn log.csv --out p.rwp --alpha 2", "alpha"),
        ("check log.csv --propensity odds", "odds"),
        ("evaluate log.csv --policy log.csv", "not a reweigh policy"),
        ("evaluate log.csv --policy uniform --rows 5", "START:STOP"),
        ("evaluate log.csv --policy uniform --rows 0:9000", "2,000 rows"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_no_file(line, cause, folder):
    result = call(line + " --json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert [path.name for path in folder.rglob("*") if path.is_file()] == ["log.csv"]


@pytest.mark.parametrize(
    "line",
    [
        "check log.csv --policy policy.rwp --report policy.rwp",
        "check log.csv --report link.csv",
        "check parts --report parts/check.html",
        "learn log.csv --reference policy.rwp",
        "learn log.csv --baseline policy.rwp",
        "learn log.csv --out new.rwp --report ./new.rwp",
        "learn log.csv --candidates policy.rwp",
        "compare parts uniform --report parts/log.parquet",
        "predict policy.rwp parts --out parts/log.parquet",
        "predict policy.rwp parts --out parts/new/actions.csv",
        "predict policy.rwp links --out parts/log.parquet",
        "export policy.rwp --out parts/../policy.rwp",
        "collect margin --agent policy.rwp --out policy.rwp",
        "collect table --env-arg data=parts --out parts/new.parquet",
        "run margin --agent policy.rwp --out .",
        "run table --env-arg data=parts/log.parquet --env-arg target=action --out parts",
        "study grid.toml --out .",
    ],
)
def test_no_command_overwrites_its_input(line, folder):
    (folder / "parts").mkdir(), (folder / "links").mkdir()
    for name in ("parts/log.parquet", "results.parquet"):
        pd.read_csv("log.csv").to_parquet(name)
    (folder / "link.csv").symlink_to("log.csv")
    (folder / "links/log.parquet").symlink_to("../parts/log.parquet")
    (folder / "policy.rwp").write_bytes((FIXTURES / "v1/tree.rwp").read_bytes())
    (folder / "grid.toml").write_text(
        'envs = {name="table", data="results.parquet", target="action"}'
    )

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before, result = contents(), call(line)
    assert (result.exit_code, "overwritten" in result.stderr) == (2, True), result.stderr
    assert contents() == before


def test_an_output_may_bear_the_name_of_an_agent(folder):
    (folder / "uniform").mkdir()
    assert (
        answer("collect margin --agent uniform --rounds 9 --out uniform/a.parquet")["rounds"] == 9
    )


def test_only_csv_is_guarded_for_spreadsheets(folder):
    pd.read_csv("log.csv").replace({"action": {"a": "=a"}}).to_csv("log.csv", index=False)
    answer("learn log.csv --learner tree")
    (folder / "new.csv").write_text("@id,x\n-x0,-2\n'-x1,2\n")
    found = answer("predict policy.rwp new.csv --id @id --out actions.csv")
    assert found == {"action": ["=a", "b"], "@id": ["-x0", "'-x1"]}
    assert (folder / "actions.csv").read_text() == "action,'@id\n'=a,'-x0\nb,'-x1\n"


def test_settings_are_read_as_people_write_them(folder, monkeypatch):
    (folder / "noting.py").write_text(
        "from reweigh.agents import Uniform\n"
        "seen = {}\n"
        "def make(env, seed, **settings):\n"
        "    seen.update(settings)\n"
        "    return Uniform(2)\n"
    )
    monkeypatch.syspath_prepend(folder)
    pairs = [
        "a=1/4",
        "b=.5",
        "c=0.1,.2",
        "d=True",
        "e=t.csv",
        "n-f=3",
        "g=[1,2]",
        "h=1e-3",
        "i=None",
    ]
    flags = " ".join(f"--agent-arg {pair}" for pair in pairs)
    answer(f"collect margin --rounds 5 --out log.parquet --agent noting:make {flags}")
    assert sys.modules.pop("noting").seen == {
        **{"a": 0.25, "b": 0.5, "c": [0.1, 0.2], "d": True},
        **{"e": "t.csv", "n_f": 3, "g": [1, 2], "h": 0.001, "i": None},
    }

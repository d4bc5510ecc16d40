"""Real offline runs, read back from the files that W&B writes."""

import json
import os
import struct
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reweigh
from reweigh.agents import EpsilonGreedy
from reweigh.evaluation import check, compare, evaluate, learn

pytest.importorskip("wandb.sdk")

import wandb
from wandb.proto.wandb_internal_pb2 import Record

from reweigh.integrations.wandb import WandbTracker, _require_key, _tracked
from reweigh.integrations.wandb._windows import Windows

BLOCK, HEADER = 32_768, 7  # of the LevelDB log format


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in ("", "CACHE_", "CONFIG_", "DATA_", "ARTIFACT_"):
        monkeypatch.setenv(f"WANDB_{name}DIR", str(tmp_path))
    for name in ("STATS", "META", "MACHINE_INFO"):
        monkeypatch.setenv(f"WANDB__DISABLE_{name}", "true")
    monkeypatch.setenv("WANDB_SILENT", "true")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.chdir(tmp_path)
    wandb.teardown()
    yield
    wandb.teardown()


def records(path):
    data, at, pending = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class Saved:
    def __init__(self, path):
        self.files = path.parent / "files"
        self.history, self.config, self.summary, self.artifacts, self.axes = [], {}, {}, {}, {}
        for record in records(path):
            if record.HasField("run"):
                self.run = record.run
                self.config |= values(record.run.config.update)
            if record.HasField("history"):
                self.history.append(values(record.history.item))
                self.summary |= self.history[-1]
            if record.HasField("artifact"):
                self.artifacts[record.artifact.type] = record.artifact
            if record.HasField("exit"):
                self.exit_code = record.exit.exit_code
            self.config |= values(record.config.update)
            self.summary |= values(record.summary.update)
            self.axes[record.metric.glob_name] = record.metric.step_metric

    def column(self, key):
        return [row[key] for row in self.history if key in row]

    def media(self, key):
        return self.files / (self.summary.get(f"{key}.path") or self.summary[key]["path"])

    def table(self, key):
        table = json.loads(self.media(key).read_text())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]

    def file(self, kind):
        return Path(self.artifacts[kind].manifest.contents[0].local_path)


def saved_runs():
    wandb.teardown()  # which closes the files
    return [Saved(path) for path in Path().glob("wandb/offline-run-*/*.wandb")]


def collected(*callbacks, rounds=1000):
    env = gym.make("reweigh/Linear-v0")
    return reweigh.collect(env, EpsilonGreedy(5), rounds=rounds, seed=7, callbacks=callbacks)


def assert_windows_match(saved, log):
    ends = saved.column("round")
    assert ends[-1] == len(log) and saved.axes["collect/*"] == "round"
    parts = [log[start:stop] for start, stop in pairwise([0, *ends])]
    for key, measure in {
        "reward": lambda part: part.rewards.mean(),
        "regret": lambda part: part.regrets.mean(),
        "min_propensity": lambda part: part.propensities.min(),
        "gamma": lambda part: check(part).gamma_avg,
        "gamma_max": lambda part: 1 / part.n_actions / part.probabilities.min(),
    }.items():
        assert saved.column(f"collect/{key}") == pytest.approx([*map(measure, parts)])
    assert saved.summary["collect/cumulative_regret"] == pytest.approx(log.regrets.sum())


def test_a_whole_job_is_recorded():
    with wandb.init(project="p", config={"mine": 1}) as run:
        tracker = WandbTracker(run)
        log = collected(tracker)
        policy = learn(log[:600], callbacks=[tracker])
        estimate, lead = evaluate(policy, log[600:]), compare(policy, log[600:])
        tracker.on_end("evaluate", {"policy": estimate, "lead": lead})
    (saved,) = saved_runs()
    assert (saved.config["mine"], saved.config["seed"]) == (1, 7)
    assert saved.config["collect"]["env"] == "reweigh/Linear-v0"
    assert_windows_match(saved, log)
    names = [candidate["name"] for candidate in policy.selection["candidates"]]
    assert names and [row["name"] for row in saved.table("learn/candidates")] == names
    assert saved.summary["learn/chosen"] == policy.selection["chosen"]
    for key in ("value", "lower", "upper", "ess"):
        assert saved.summary[f"evaluate/policy/{key}"] == getattr(estimate, key)
    assert saved.summary["evaluate/lead/verdict"] == lead.verdict
    assert saved.table("evaluate/estimates")[2]["value"] == lead.against_greedy.value
    for plot in ("rewards", "probabilities", "gamma", "policy", "weights", "estimate_lead"):
        assert saved.media(f"plots/{plot}").read_bytes().startswith(b"\x89PNG")
    stored = reweigh.read_log(saved.file("log").rename("log.parquet"))
    assert np.array_equal(stored.probabilities, log.probabilities)
    served = reweigh.load_policy(saved.file("policy"))
    assert np.array_equal(served.predict(log.contexts), policy.predict(log.contexts))
    assert json.loads(saved.artifacts["policy"].metadata)["lineage"] == {
        "log_id": log.run_id,
        "log_artifact": saved.artifacts["log"].name,
        "start": 0,
        "stop": 600,
    }


@given(st.lists(st.integers(0, 400), max_size=6), st.booleans())
def test_windows_do_not_depend_on_how_rounds_come_in_blocks(cuts, masked):
    rng = np.random.default_rng(0)
    given = rng.dirichlet([1, 1], 400)
    log = reweigh.BanditLog(
        actions=rng.integers(2, size=400),
        rewards=rng.random(400),
        probabilities=np.c_[given, np.zeros(400)] if masked else given,
        masks=[1, 1, 0] if masked else None,
    )
    edges, windows = sorted({0, 400, *cuts}), Windows()
    windows.expect(400)
    blocks = [log[start:stop] for start, stop in pairwise(edges)]
    rows = [row for block in blocks for row in windows.add(block)]
    assert [row["round"] for row in rows] == list(range(40, 401, 40))
    gammas = 1 / log.n_actions / given.min(axis=1)
    for key, column in (("reward", log.rewards), ("gamma", gammas)):
        assert [row[f"collect/{key}"] for row in rows] == pytest.approx(
            column.reshape(10, 40).mean(axis=1)
        )


def test_one_run_is_shared_with_sb3s_own_callback():
    sb3 = pytest.importorskip("stable_baselines3")
    from wandb.integration.sb3 import WandbCallback

    from reweigh.integrations.sb3 import LogCallback

    with wandb.init(project="p") as run:
        model = sb3.A2C("MlpPolicy", gym.make("reweigh/Linear-v0"), n_steps=20, seed=3)
        recorder = LogCallback(0.05, callbacks=[WandbTracker(run, plots=False)])
        for _ in range(2):
            model.learn(60, [WandbCallback(model_save_path="models"), recorder])
            run.log({"mine": 1})
    (saved,) = saved_runs()
    assert (saved.config["algo"], saved.config["collect"]["floor"]) == ("A2C", 0.05)
    assert saved.column("mine") == [1, 1]
    assert_windows_match(saved, recorder.log)


def test_a_studys_configurations_are_runs_in_its_group():
    from reweigh.studies import run_study

    grid = {
        "envs": ["multiarmed"],
        "agents": ["uniform", "epsilon-greedy"],
        "learners": ["softmax"],
        "rounds": [100, 200],
    }
    with _tracked("p", config={}, job_type="study", group="decay") as tracker:
        result = run_study(grid, seeds=2, jobs=1, callbacks=[tracker])
    runs = saved_runs()
    assert [saved.run.run_group for saved in runs] == ["decay"] * 3
    (parent,) = (saved for saved in runs if saved.run.job_type == "study")
    assert parent.summary["study/headline"] == result.summary["headline"]
    assert parent.column("study/cells_done") == [1, 2, 3, 4]
    children = {saved.config["agent"]: saved for saved in runs if saved is not parent}
    for agent in grid["agents"]:
        rows = (result.table["agent"] == agent) & (result.table["rounds"] == 200)
        wanted, seeds = result.table["logged_value"][rows], children[agent].table("seeds")
        (key,) = (key for key in seeds[0] if key.startswith("logged_value") and "200" in key)
        assert [row[key] for row in seeds] == wanted.tolist()
        assert children[agent].summary[f"mean/{key}"] == pytest.approx(wanted.mean())
        assert children[agent].config["seeds"] == [0, 1]


def test_a_failing_tracker_warns_and_never_costs_the_log(monkeypatch):
    def refuse(*_, **__):
        raise OSError("no space left")

    late = pytest.warns(RuntimeWarning, match="did not record the log.*no space left")
    with late, _tracked("p", config={}, job_type="collect") as tracker:
        tracker._plots = False
        wanted = collected(tracker)
        monkeypatch.setattr(tracker.run, "log_artifact", refuse)
    with pytest.warns(RuntimeWarning, match="WandbTracker failed"):
        log = collected(tracker)  # its run is over
    assert np.array_equal(log.rewards, wanted.rewards)
    assert saved_runs()[0].exit_code == 0


def test_a_failure_to_finish_only_warns(monkeypatch):
    warns = pytest.warns(RuntimeWarning, match="the end of the run")
    with warns, _tracked("p", config={}, job_type="collect") as tracker:
        monkeypatch.setattr(tracker.run, "finish", lambda **_: 1 / 0)


def test_failed_work_marks_the_run_and_is_raised_as_it_was():
    with pytest.raises(KeyError), _tracked("p", config={}, job_type="learn"):
        raise KeyError
    assert saved_runs()[0].exit_code == 1


def test_a_missing_key_is_found_before_wandb_starts(monkeypatch):
    settings = SimpleNamespace(
        mode="online", api_key=None, identity_token_file=None, base_url="http://localhost:8080"
    )
    found = SimpleNamespace(singleton=lambda: SimpleNamespace(settings=settings))
    monkeypatch.setattr("reweigh.integrations.wandb.wandb_setup", found)
    monkeypatch.setattr(wandb, "init", lambda **_: pytest.fail("W&B was started"))
    with pytest.raises(ValueError, match="wandb login"), _tracked("p", config={}, job_type="run"):
        pytest.fail("the work was started")
    Path("netrc").write_text("machine localhost:8080 login user password made-up")
    assert _require_key(settings) is None


def test_bad_arguments_are_explained():
    with pytest.raises(ValueError, match=r"wandb.init\(\)"):
        WandbTracker(None)
    with pytest.raises(ValueError, match="project"), _tracked("a/b", config={}, job_type="run"):
        pytest.fail("the work was started")


def test_the_command_line_keeps_stdout_for_its_json():
    command = "collect linear --rounds 300 --out log.parquet --wandb p --json"
    done = subprocess.run(
        [sys.executable, "-m", "reweigh", *command.split()],
        env=os.environ | {"WANDB_SILENT": "false"},
        capture_output=True,
        check=True,
    )
    assert json.loads(done.stdout)["rounds"] == 300
    (saved,) = saved_runs()
    assert (saved.run.project, saved.run.job_type, saved.config["rounds"]) == ("p", "collect", 300)
    assert_windows_match(saved, reweigh.read_log("log.parquet"))


def test_a_script_that_never_finishes_its_run_still_uploads():
    code = (
        "import wandb, reweigh; from reweigh.integrations.wandb import WandbTracker\n"
        "log = reweigh.BanditLog(actions=[0, 1], rewards=[0, 1], propensities=[0.5, 0.5])\n"
        "WandbTracker(wandb.init(), plots=False).add_log(log)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    (saved,) = saved_runs()
    assert saved.column("collect/reward") == [0, 1]
    assert json.loads(saved.artifacts["log"].metadata)["rounds"] == 2


def test_the_example_sweep_holds_configs_that_an_experiment_takes():
    import yaml

    from reweigh.studies import run_experiment

    examples = Path(__file__).parents[3] / "examples"
    sweep = yaml.safe_load((examples / "sweep.yaml").read_text())
    config = {key: (item.get("values") or [200])[0] for key, item in sweep["parameters"].items()}
    assert (examples / sweep["program"]).is_file()
    assert np.isfinite(run_experiment(config | {"learner": "tree"})[sweep["metric"]["name"]])

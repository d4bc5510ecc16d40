"""Real offline runs, read back from the files that W&B writes."""

import json
import os
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reweigh
from reweigh.agents import EpsilonGreedy
from reweigh.data.views import only_rows
from reweigh.evaluation import check, compare, evaluate, learn
from reweigh.studies import run_experiment, run_study

pytest.importorskip("wandb.sdk")

import wandb
from wandb.proto.wandb_internal_pb2 import Record

from reweigh.integrations.wandb import WandbTracker, _tracked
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


def test_a_run_of_amounts_is_recorded_in_densities():
    env, agent = gym.make("reweigh/Dose-v0"), EpsilonGreedy(action_range=(0, 100))
    with wandb.init(project="p") as run:
        log = reweigh.collect(env, agent, rounds=100, callbacks=[WandbTracker(run)])
    (saved,) = saved_runs()
    assert min(saved.column("collect/min_propensity")) == pytest.approx(log.propensities.min())
    assert saved.summary["collect/cumulative_regret"] == pytest.approx(log.regrets.sum())
    assert reweigh.read_log(saved.file("log").rename("log.parquet")).action_range == (0, 100)


def test_a_whole_job_is_recorded():
    with wandb.init(project="p", config={"mine": 1}) as run:
        tracker = WandbTracker(run)
        log = collected(tracker)
        policy = learn(log[:600], callbacks=[tracker])
        tracker.on_step("learn", {"epoch": 1, "held_out_risk": -0.5})
        estimate, lead = evaluate(policy, log[600:]), compare(policy, log[600:])
        tracker.on_end("evaluate", {"policy": estimate, "lead": lead})
    (saved,) = saved_runs()
    assert (saved.config["mine"], saved.config["seed"]) == (1, 7)
    assert saved.config["collect"]["env"] == "reweigh/Linear-v0"
    assert_windows_match(saved, log)
    names = [candidate["name"] for candidate in policy.selection["candidates"]]
    assert names and [row["name"] for row in saved.table("learn/candidates")] == names
    assert saved.summary["learn/chosen"] == policy.selection["chosen"]
    assert saved.column("training/held_out_risk") == [-0.5]
    assert saved.axes["training/*"] == "training/epoch"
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


def test_a_model_by_name_is_recorded_with_its_settings_and_losses():
    pytest.importorskip("stable_baselines3")
    from reweigh.pipeline.catalog import make_agent

    class Heard(list):
        def on_step(self, stage, record):
            self.append(record)

    env, heard = gym.make("reweigh/Linear-v0"), Heard()
    with wandb.init(project="p") as run:
        model = make_agent("ppo", env, 0, n_steps=2, batch_size=32, n_epochs=1)
        tracker = WandbTracker(run, plots=False, artifacts=False)
        reweigh.collect(env, model, rounds=3840, callbacks=[tracker, heard])
    (saved,) = saved_runs()
    config = saved.config["collect"]
    assert (config["num_envs"], config["agent_settings"]["learning_rate"]) == (16, 0.002)
    # It trains every 32 rounds, and a row stands for 64.
    assert saved.column("losses/round") == [*range(64, 3840, 64), 3808]
    wanted = np.reshape([each["train/value_loss"] for each in heard[:-1]], (-1, 2)).mean(axis=1)
    assert saved.column("losses/value_loss")[:-1] == pytest.approx(wanted)
    assert saved.axes["losses/*"] == "losses/round"


def test_a_users_own_steps_survive_a_tracker_that_is_not_live():
    with wandb.init(project="p") as run:
        tracker = WandbTracker(run, live=False, artifacts=False, plots=False)
        run.log({"mine": 0}, step=0)
        log = collected(tracker)
        tracker.add_estimates({"uniform": evaluate("uniform", log, method="ips")})
        run.log({"mine": 1}, step=1)
        assert run.step == 1
    (saved,) = saved_runs()
    assert saved.column("mine") == [0, 1]
    assert_windows_match(saved, log)
    assert "evaluate/uniform/value" in saved.summary


GRID = {"envs": "multiarmed", "agents": ["uniform", "epsilon-greedy"], "rounds": [100, 200]}


def test_a_studys_configurations_are_runs_with_curves_under_the_same_keys():
    learners = {"name": "softmax", "scores": "is", "vary": {"penalty": [1, 9]}}
    with _tracked("p", config={}, job_type="study", group="decay") as tracker:
        result = run_study(GRID | {"learners": learners}, seeds=2, jobs=1, callbacks=[tracker])
    runs = saved_runs()
    assert [saved.run.run_group for saved in runs] == ["decay"] * 5
    (parent,) = (saved for saved in runs if saved.run.job_type == "study")
    assert parent.summary["study/headline"] == result.summary["headline"]
    assert parent.column("study/cells_done") == [1, 2, 3, 4]
    table, curves = result.table, result.tables["curves"]
    runs.remove(parent)
    for saved in runs:
        agent, learner = saved.config["agent"], saved.config["learner"]
        assert saved.config["seeds"] == [0, 1]
        assert f"penalty={saved.config['learner.penalty']}" in learner
        assert saved.axes["collect/*"] == saved.axes["mean/*"] == "round"
        for key in ("reward", "regret", "cumulative_regret"):
            wanted = curves[key][curves["agent"] == agent].reshape(2, -1).mean(axis=0)
            assert saved.column(f"collect/{key}") == pytest.approx(wanted)
        values = table["value"][(table["agent"] == agent) & (table["learner"] == learner)]
        points = {row["round"]: row["mean/value"] for row in saved.history if "mean/value" in row}
        assert points == pytest.approx({100: values[::2].mean(), 200: values[1::2].mean()})
        assert [row[f"value/{learner}/200"] for row in saved.table("seeds")] == [*values[1::2]]


@pytest.fixture
def in_a_sweep(monkeypatch):
    """Sets what W&B's agent sets for a trial."""

    def start(**parameters):
        Path("trial.yaml").write_text(json.dumps({k: {"value": x} for k, x in parameters.items()}))
        for name, value in {
            "SWEEP_ID": "s",
            "RUN_ID": "trial",
            "SWEEP_PARAM_PATH": "trial.yaml",
        }.items():
            monkeypatch.setenv(f"WANDB_{name}", value)

    return start


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_inside_a_sweep_a_studys_runs_have_their_own_ids_and_configs(in_a_sweep):
    in_a_sweep(agent="the trial's")
    with wandb.init() as run:
        run_study(GRID | {"learners": []}, seeds=2, jobs=1, callbacks=[WandbTracker(run)])
    runs = {saved.config["agent"]: saved for saved in saved_runs()}
    assert runs.pop("the trial's").run.run_id == "trial"
    assert sorted(runs) == sorted(GRID["agents"])
    assert len({saved.run.run_id for saved in runs.values()} - {"trial"}) == 2
    assert all(not x.run.sweep_id and x.column("collect/regret") for x in runs.values())


def test_a_sweeps_nested_config_runs_and_runs_again_after_tracking(in_a_sweep):
    in_a_sweep(agent={"beta": 0.1}, learner={"name": "softmax"}, scores={"kind": "is", "clip": 9})
    with wandb.init(config={"env": "margin", "rounds": 300}) as run:
        tracker = WandbTracker(run, artifacts=False, plots=False)
        first = run_experiment(dict(run.config), callbacks=[tracker])
        assert "beta=0.1" in run.config["collect"]["agent"]
        assert "clip=9" in run.config["learn"]["scores"]
        assert run_experiment(run.config) == first


def test_a_disabled_run_leaves_nothing_on_disk(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    with _tracked("p", config={}, job_type="run") as tracker:
        learn(collected(tracker), "softmax", scores="is", callbacks=[tracker])
        tracker.flush()
    wandb.teardown()
    assert [path for path in Path().rglob("*") if path.is_file()] == []


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("source", ["collected", "added", "uploaded before", "never uploaded"])
def test_the_policys_run_uses_its_log(source, monkeypatch):
    """W&B refuses `use_artifact` offline, so this alone of its calls is replaced."""
    used = []

    def use(artifact, type=None):
        used.append(artifact if isinstance(artifact, str) else artifact.name)
        if source == "never uploaded":
            raise wandb.errors.CommError("not found")

    with wandb.init(project="p") as run:
        monkeypatch.setattr(run, "use_artifact", use)
        monkeypatch.setattr(wandb.Run, "offline", False)
        monkeypatch.setattr(wandb.Artifact, "wait", lambda artifact: artifact)
        tracker = WandbTracker(run, plots=False)
        log = collected(*[tracker] * (source == "collected"), rounds=200)
        if source == "added":
            tracker.add_log(log)
        for part in (log[:100], only_rows(log, np.arange(200) % 2 == 0)):
            learn(part, "softmax", scores="is", callbacks=[tracker])
    assert used == [f"log-{log.run_id}" + ":latest" * ("uploaded" in source)]
    assert ("log" in saved_runs()[0].artifacts) == (source == "collected")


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


def test_a_missing_key_stops_the_command_before_any_work(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:  # which refuses all
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.delenv("WANDB_API_KEY", raising=False)
        refused = pytest.raises(ValueError, match="wandb login.*WANDB_MODE=offline")
        with refused, _tracked("p", config={}, job_type="run"):
            pytest.fail("the work was started")
        server.shutdown()


def test_wandb_alone_decides_whether_there_is_a_key(monkeypatch):
    Path("netrc").write_text(f"machine api.wandb.ai login user password {'0' * 40}")
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setattr(wandb, "init", lambda **_: 1 / 0)  # so nothing leaves this machine
    with pytest.raises(ZeroDivisionError), _tracked("p", config={}, job_type="run"):
        pytest.fail("the work was started")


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

    examples = Path(__file__).parents[3] / "examples"
    sweep = yaml.safe_load((examples / "sweep.yaml").read_text())
    config = {key: (item.get("values") or [200])[0] for key, item in sweep["parameters"].items()}
    assert (examples / sweep["program"]).is_file()
    assert np.isfinite(run_experiment(config | {"learner": "tree"})[sweep["metric"]["name"]])

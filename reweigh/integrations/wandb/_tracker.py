"""The callback that records collecting, learning, evaluating and studies in a W&B run."""

import atexit
import contextlib
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, cast

import wandb
from matplotlib.figure import Figure
from wandb.sdk.wandb_run import TeardownHook, TeardownStage

from reweigh._support.documents import Document
from reweigh.callbacks import Callback
from reweigh.data.log import BanditLog, require_log
from reweigh.evaluation import Estimate
from reweigh.integrations.wandb import _uploads as uploads
from reweigh.integrations.wandb._windows import LossWindows, Windows
from reweigh.policy.learned import LearnedPolicy
from reweigh.report import figures

_MOST_NUMBERS_WAITING = 50_000_000  # logs that wait to be uploaded stay in memory


class WandbTracker(Callback):
    """Records into a run of your own. Pass it in `callbacks=[...]`.

    Numbers are sent as they come. Plots, tables and artifacts take seconds, so they wait until
    the run finishes or `flush` is called. The tracker never finishes the run.

    Args:
        run: What `wandb.init()` returned.
        artifacts: Whether logs and policies are uploaded. A log's artifact holds every row.
        plots: Whether the report's plots are drawn.
        live: Each row that is sent advances W&B's step, and W&B drops what you then log with a
            lower `step=`. If you pass `step=`, make this False: the rows then wait as well.
    """

    def __init__(
        self, run: wandb.Run, *, artifacts: bool = True, plots: bool = True, live: bool = True
    ) -> None:
        if not isinstance(run, wandb.Run):
            raise ValueError(f"WandbTracker takes the run that wandb.init() returns, not {run!r}")
        self.run = run
        self._artifacts = uploads.Artifacts() if artifacts else None
        self._plots, self._live = plots, live
        self._windows, self._losses = Windows(), LossWindows(None)
        self._sender = ThreadPoolExecutor(1)
        self._sending: deque[Future[None]] = deque()
        self._waiting: deque[tuple[str, Callable[[], None]]] = deque()
        self._numbers_waiting = 0
        self._log: BanditLog | None = None
        self._cells: list[Document] = []
        # W&B has no public way to act just before a run finishes: `with run:` bypasses `finish`.
        if not run.disabled:
            run._teardown_hooks.append(TeardownHook(self._finish, TeardownStage.EARLY))

    def on_start(self, stage: str, total: int | None, config: Mapping[str, Any]) -> None:
        if self._numbers_waiting > _MOST_NUMBERS_WAITING and stage == "collect" and self._live:
            self.flush()
        self.run.config.update({stage: dict(config)}, allow_val_change=True)
        if config.get("seed") is not None:
            self.run.config.setdefaults({"seed": config["seed"]})
        if stage == "collect":
            self._start_windows(total)
        elif stage == "study":
            self._cells = []
        elif stage == "learn":
            self.run.define_metric("training/epoch")
            self.run.define_metric("training/*", step_metric="training/epoch")

    def on_rounds(self, block: BanditLog) -> None:
        while self._sending and self._sending[0].done():
            self._sending.popleft().result()
        for row in self._windows.add(block):
            self._send_aside(row)

    def on_step(self, stage: str, record: Mapping[str, Any]) -> None:
        if stage == "study":
            self._cells.append(cast(Document, record))
            self._send({"study/cells_done": len(self._cells)})
        elif stage == "collect":
            for row in self._losses.add(record):
                self._send_aside(row)
        elif "epoch" in record:
            self._send({f"training/{key}": number for key, number in record.items()})

    def on_end(self, stage: str, result: Any) -> None:
        if stage == "collect":
            self._end_log(result)
        elif stage == "learn":
            self._end_policy(result)
        elif stage == "evaluate":
            self.add_estimates(result)
        elif stage == "study":
            self._end_study(result)

    def add_log(self, log: BanditLog) -> None:
        """Record a log that was collected elsewhere, as an input of this run.

        Args:
            log: Its curves, plots and artifact are those of a log that was followed.
        """
        require_log(log)
        with only_warning("the log"):
            self._start_windows(len(log))
            for block in log.blocks():
                self.on_rounds(block)
            self._end_log(log, collected_here=False)

    def add_estimates(self, estimates: Mapping[str, Estimate]) -> None:
        """Record results of `evaluate` or `compare`.

        Args:
            estimates: Each under the name that its keys are to have.
        """
        if not isinstance(estimates, Mapping) or not all(
            isinstance(each, Estimate) for each in estimates.values()
        ):
            raise ValueError('add_estimates takes Estimates by name, as {"policy": estimate}')
        with only_warning("the estimates"):
            rows = []
            for name, estimate in estimates.items():
                self._plot(f"estimate_{name}", figures.plot_estimate, estimate)
                rows.append(self._add_estimate(name, estimate))
                if estimate.against_greedy is not None:
                    rows.append(self._add_estimate(f"{name}/greedy", estimate.against_greedy))
            self._later("the estimates", uploads.log_table, "evaluate/estimates", rows)

    def add_summary(self, values: Mapping[str, object]) -> None:
        """Put further results in the run's summary.

        Args:
            values: Such as a simulation's true value, by name.
        """
        with only_warning("the summary"):
            self.run.summary.update(dict(values))

    def flush(self) -> None:
        """Send all that is waiting, which advances W&B's step. What fails only warns."""
        atexit.unregister(self._finish)
        self._numbers_waiting = 0
        while self._waiting:
            what, send = self._waiting.popleft()
            with only_warning(what):
                send()

    def _finish(self) -> None:
        with only_warning("the last rounds"):
            self._close_window()  # of a collection that was cut short
        self.flush()
        self._log = None

    def _start_windows(self, total: int | None) -> None:
        self.run.define_metric("round")
        self.run.define_metric("collect/*", step_metric="round")
        self.run.define_metric("losses/round")
        self.run.define_metric("losses/*", step_metric="losses/round")
        self._close_window()
        self._windows.expect(total)
        self._losses = LossWindows(total)

    def _close_window(self) -> None:
        while self._sending:
            self._sending.popleft().result()
        for row in (*self._windows.close(), *self._losses.close()):
            self._send(row)

    def _end_log(self, log: BanditLog, collected_here: bool = True) -> None:
        self._close_window()
        self._log = log if self._plots else None
        if self._artifacts:
            self._later("the log", self._artifacts.add_log, log, collected_here)
        self._plot("rewards", figures.plot_rewards, log)
        self._plot("probabilities", figures.plot_probabilities, log)
        self._plot("gamma", figures.plot_gamma, log)
        self._numbers_waiting += len(log) * (log.n_actions + len(log.feature_names) + 5)

    def _end_policy(self, policy: LearnedPolicy) -> None:
        selection = policy.selection
        told = {f"learn/{key}": selection.get(key) for key in ("chosen", "reason", "warnings")}
        self.run.summary.update(told)
        candidates = selection.get("candidates") or [{"name": selection.get("chosen")}]
        self._later("the candidates", uploads.log_table, "learn/candidates", candidates)
        if self._artifacts:
            self._later("the policy", self._artifacts.add_policy, policy)
            self._later("the policy's use of its log", self._artifacts.use_log_of, policy)
        if self._log is not None and self._log.run_id == policy.learned_from[0].run_id:
            self._plot("policy", figures.plot_policy, policy, self._log)
            self._plot("weights", figures.plot_weights, self._log, policy)

    def _add_estimate(self, name: str, estimate: Estimate) -> Document:
        plain: Document = estimate.to_dict()
        del plain["against_greedy"]
        plain["warnings"] = " ".join(plain["warnings"])
        # An unbounded side is sent as infinite, lest an earlier estimate's bound stand in for it.
        stated = plain | {"lower": estimate.lower, "upper": estimate.upper}
        self._send(
            {f"evaluate/{name}/{key}": item for key, item in stated.items() if item is not None}
        )
        return {"name": name, **plain}

    def _end_study(self, summary: Document) -> None:
        for key, value in summary.items():
            if isinstance(value, list) and value and isinstance(value[0], Mapping):
                self._later(f"the table {key}", uploads.log_table, f"study/{key}", value)
            else:
                self.run.summary[f"study/{key}"] = value
        group = self.run.group or f"{summary.get('study', 'study')}-{self.run.id}"
        self._later("the configurations' runs", uploads.log_configurations, group, self._cells)
        self._cells = []

    def _send(self, row: Mapping[str, object]) -> None:
        if self._live:
            self.run.log(row)
        else:
            self._later("a row", lambda run: run.log(row))

    def _send_aside(self, row: Mapping[str, object]) -> None:
        """On a busy machine W&B takes milliseconds to accept a row, which rounds need not await."""
        if self._live:
            self._sending.append(self._sender.submit(self.run.log, row))
        else:
            self._send(row)

    def _plot(self, key: str, plot: Callable[..., Figure], *arguments: object) -> None:
        if self._plots:
            self._later(f"the plot of {key}", uploads.log_plot, key, partial(plot, *arguments))

    def _later(self, what: str, send: Callable[..., None], *arguments: object) -> None:
        if self.run.disabled:  # it would still stage a copy of each artifact, and never remove it
            return
        if not self._waiting:
            atexit.register(self._finish)  # for a script that never finishes its run
        self._waiting.append((what, partial(send, self.run, *arguments)))


@contextlib.contextmanager
def only_warning(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warnings.warn(
            f"Weights & Biases did not record {what}; the work itself is unharmed. "
            f"{type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=3,
        )

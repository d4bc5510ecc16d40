"""The one interface through which progress bars, trackers and stopping rules follow the work."""

import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from reweigh.data.log import BanditLog, header_of, held_log, rounds_of
from reweigh.data.rounds import join_rounds

if TYPE_CHECKING:
    from rich.progress import Progress


class Callback:
    """Override any of these. Any object with some of the methods will do as well.

    A `stage` is "collect", "learn", "evaluate" or "study". A callback that raises is dropped with
    a warning, and the work goes on.
    """

    every: int | None = None
    """If set, `on_rounds` waits for each multiple of this many rounds, or for the end."""

    def on_start(self, stage: str, total: int | None, config: Mapping[str, Any]) -> None:
        """Called as a stage begins.

        Args:
            stage: The stage's name.
            total: Its number of rounds or steps, if that is known.
            config: Its settings.
        """

    def on_rounds(self, block: BanditLog) -> bool | None:
        """Called as `collect` plays.

        Args:
            block: The rounds since the last call.

        Returns:
            True to stop the run.
        """
        return None

    def on_step(self, stage: str, record: Mapping[str, Any]) -> None:
        """Called after each step.

        Args:
            stage: The stage's name.
            record: A candidate in "learn", a cell in "study", or in "collect" the `round` and the
                losses of a stable-baselines3 model that has just trained.
        """

    def on_end(self, stage: str, result: Any) -> None:
        """Called as a stage ends.

        Args:
            stage: The stage's name.
            result: A log, a policy, a dict of named estimates, or a study's summary.
        """


class Notifier(Callback):
    """Passes each event to several callbacks, and outlives any that fails."""

    def __init__(self, callbacks: Iterable[object]) -> None:
        if not isinstance(callbacks, Iterable):
            raise ValueError("callbacks must be a list, such as callbacks=[ProgressBar()]")
        self.callbacks = list(callbacks)
        self._waiting: dict[int, list[BanditLog]] = {}
        for callback in self.callbacks:
            if not any(hasattr(callback, event) for event in vars(Callback) if event[:3] == "on_"):
                raise ValueError(f"{callback!r} has none of the methods of reweigh.Callback")

    def rounds_to_next_look(self, done: int) -> int | None:
        periods = (getattr(callback, "every", None) for callback in self.callbacks)
        return min((every - done % every for every in periods if every), default=None)

    def on_start(self, stage: str, total: int | None, config: Mapping[str, Any]) -> None:
        self._tell("on_start", stage, total, config)

    def on_rounds(self, block: BanditLog) -> bool:
        stop = False
        for callback in list(self.callbacks):
            self._waiting.setdefault(id(callback), []).append(block)
            every = getattr(callback, "every", None) or 1
            if (block.first_round + len(block)) // every > block.first_round // every:
                stop |= self._deliver(callback)
        return stop

    def on_step(self, stage: str, record: Mapping[str, Any]) -> None:
        self._tell("on_step", stage, record)

    def on_end(self, stage: str, result: Any) -> None:
        for callback in list(self.callbacks):
            self._deliver(callback)
        self._tell("on_end", stage, result)

    def _deliver(self, callback: object) -> bool:
        if not (blocks := self._waiting.pop(id(callback), None)):
            return False
        rounds = join_rounds([rounds_of(block) for block in blocks])
        joined = held_log(header_of(blocks[0]), rounds, blocks[0].first_round)
        return self._call(callback, "on_rounds", joined)

    def _tell(self, event: str, *arguments: object) -> None:
        for callback in list(self.callbacks):
            self._call(callback, event, *arguments)

    def _call(self, callback: object, event: str, *arguments: object) -> bool:
        try:
            return hasattr(callback, event) and bool(getattr(callback, event)(*arguments))
        except Exception as error:
            self.callbacks.remove(callback)
            warnings.warn(
                f"{type(callback).__name__} failed and is switched off; the work goes on. "
                f"{type(error).__name__}: {error}",
                RuntimeWarning,
                stacklevel=2,
            )
            return False


class ProgressBar(Callback):
    """Shows each stage's progress on standard error."""

    def __init__(self) -> None:
        self._bar: Progress | None = None

    def on_start(self, stage: str, total: int | None, config: Mapping[str, Any]) -> None:
        from rich import progress
        from rich.console import Console

        self.close()
        self._bar = progress.Progress(
            progress.TextColumn("{task.description:<8}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(stage, total=total)
        self._bar.start()

    def on_rounds(self, block: BanditLog) -> None:
        assert self._bar is not None
        self._bar.update(self._task, completed=block.first_round + len(block))

    def on_step(self, stage: str, record: Mapping[str, Any]) -> None:
        assert self._bar is not None
        if stage != "collect":  # which counts rounds
            self._bar.advance(self._task)

    def on_end(self, stage: str, result: Any) -> None:
        if self._bar is not None:
            if (task := self._bar.tasks[0]).total is None:
                steps = max(task.completed, 1)
                self._bar.update(self._task, total=steps, completed=steps)
            self._bar.stop()
        self._bar = None

    def close(self) -> None:
        """Give the terminal back, and erase the bar of a stage that did not end."""
        if self._bar is not None:
            self._bar.live.transient = True
            self._bar.disable = not self._bar.console.is_terminal
            self._bar.live.stop()
        self._bar = None

"""The one interface through which progress bars, trackers and stopping rules follow the work."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from reweigh.data.log import BanditLog, header_of, held_log, rounds_of
from reweigh.data.rounds import join_rounds

if TYPE_CHECKING:
    from rich.progress import Progress

Row = Mapping[str, Any]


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
            record: A candidate or a network's `epoch` in "learn", a cell in "study", or in
                "collect" the `round` and the losses of a stable-baselines3 model that has trained.
        """

    def on_end(self, stage: str, result: Any) -> None:
        """Called as a stage ends.

        Args:
            stage: The stage's name.
            result: A log, a policy, a dict of named estimates, or a study's summary.
        """


class CellRecord(dict[str, Any]):
    """What `on_step` is told of a study's finished cell.

    A flat dict of `seed`, `settings`, and each measured number under a name like "regret/512".
    `row_names` are the columns that tell `rows` apart. `play` has the columns of the agent's curve.
    """

    def __init__(
        self,
        seed: int,
        settings: Row,
        rows: Sequence[Row],
        row_names: Sequence[str],
        play: Mapping[str, Sequence[float]] | None,
    ) -> None:
        super().__init__(seed=seed, settings=settings)
        self._rows, self._row_names, self.play = rows, row_names, play
        for row in rows:
            place = [str(row[name]) for name in row_names if name in row]
            self.update({"/".join([name, *place]): x for name, x in _measured(row).items()})

    def by_rounds(self) -> dict[int, Row]:
        """The measured numbers for each length of log. Ask it of one of `lines`."""
        rows = self._rows if "rounds" in self._row_names else ()
        return {row["rounds"]: _measured(row) for row in rows}

    def lines(self) -> Iterator["CellRecord"]:
        """The cell cut into curves against the rounds, such as one for each learner."""
        names = tuple(name for name in self._row_names if name != "rounds")
        lines: dict[tuple[object, ...], list[Row]] = {}
        for row in self._rows if "rounds" in self._row_names else ():
            lines.setdefault(tuple(row.get(name) for name in names), []).append(row)
        for rows in lines.values():
            own = {key: x for key, x in rows[0].items() if key.partition(".")[0] in names}
            yield CellRecord(self["seed"], self["settings"] | own, rows, self._row_names, self.play)
        if not lines:
            yield self


def _measured(row: Row) -> Row:
    """A name with a dot is a setting."""
    return {name: x for name, x in row.items() if isinstance(x, float | bool) and "." not in name}


@runtime_checkable
class _HasOnStart(Protocol):
    def on_start(self, stage: str, total: int | None, config: Row, /) -> None: ...


@runtime_checkable
class _HasOnRounds(Protocol):
    def on_rounds(self, block: BanditLog, /) -> bool | None: ...


@runtime_checkable
class _HasOnStep(Protocol):
    def on_step(self, stage: str, record: Row, /) -> None: ...


@runtime_checkable
class _HasOnEnd(Protocol):
    def on_end(self, stage: str, result: object, /) -> None: ...


@runtime_checkable
class _HasEvery(Protocol):
    every: int | None


class _Listener:
    """One callback, with `Callback`'s own methods in place of those that it lacks."""

    def __init__(self, given: object) -> None:
        if not isinstance(given, _HasOnStart | _HasOnRounds | _HasOnStep | _HasOnEnd):
            raise ValueError(f"{given!r} has none of the methods of reweigh.Callback")
        self.name, idle = type(given).__name__, Callback()
        self.on_start = (given if isinstance(given, _HasOnStart) else idle).on_start
        self.on_rounds = (given if isinstance(given, _HasOnRounds) else idle).on_rounds
        self.on_step = (given if isinstance(given, _HasOnStep) else idle).on_step
        self.on_end = (given if isinstance(given, _HasOnEnd) else idle).on_end
        self._paced = given if isinstance(given, _HasEvery) else idle
        self._blocks: list[BanditLog] = []

    @property
    def every(self) -> int | None:
        return self._paced.every

    def add_rounds(self, block: BanditLog) -> bool:
        self._blocks.append(block)
        every = self.every or 1
        is_due = (block.first_round + len(block)) // every > block.first_round // every
        return is_due and self.deliver_rounds()

    def deliver_rounds(self) -> bool:
        blocks, self._blocks = self._blocks, []
        if not blocks:
            return False
        rounds = join_rounds([rounds_of(block) for block in blocks])
        return bool(self.on_rounds(held_log(header_of(blocks[0]), rounds, blocks[0].first_round)))


class Notifier(Callback):
    """Passes each event to several callbacks, and outlives any that fails."""

    def __init__(self, callbacks: Iterable[object]) -> None:
        if not isinstance(callbacks, Iterable):
            raise ValueError("callbacks must be a list, such as callbacks=[ProgressBar()]")
        self.callbacks = [*map(_Listener, callbacks)]

    def rounds_to_next_look(self, done: int) -> int | None:
        periods = (callback.every for callback in self.callbacks)
        return min((every - done % every for every in periods if every), default=None)

    def on_start(self, stage: str, total: int | None, config: Mapping[str, Any]) -> None:
        self._tell(lambda callback: callback.on_start(stage, total, config))

    def on_rounds(self, block: BanditLog) -> bool:
        return any(self._tell(lambda callback: callback.add_rounds(block)))

    def on_step(self, stage: str, record: Mapping[str, Any]) -> None:
        self._tell(lambda callback: callback.on_step(stage, record))

    def on_end(self, stage: str, result: Any) -> None:
        self._tell(_Listener.deliver_rounds)
        self._tell(lambda callback: callback.on_end(stage, result))

    def _tell(self, event: Callable[[_Listener], object]) -> list[object]:
        answers = []
        for callback in list(self.callbacks):
            try:
                answers.append(event(callback))
            except Exception as error:
                self.callbacks.remove(callback)
                warnings.warn(
                    f"{callback.name} failed and is switched off; the work goes on. "
                    f"{type(error).__name__}: {error}",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return answers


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

"""Where played rounds go: to callbacks, and into memory or onto disk."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from reweigh.callbacks import Notifier
from reweigh.data.log import BanditLog, held_log, rounds_of
from reweigh.data.rounds import Header, Rounds, join_rounds
from reweigh.envs._texts import coded
from reweigh.io.stored.checkpoint import AgentState, Checkpoint
from reweigh.models.observations import as_logged

_CHECKPOINT_SECONDS = 1.0
_BUFFER_CELLS = 4_000_000


class Recorder:
    """Rounds wait in memory, and about once a second go to the checkpoint, if there is one.

    If they are `final`, and so are stored as they are recorded, the log's file is begun meanwhile.
    """

    def __init__(
        self,
        header: Header,
        notifier: Notifier,
        out: Path | None,
        checkpoint: Checkpoint | None,
        final: bool,
    ) -> None:
        self.header, self.notifier = header, notifier
        self._out, self._checkpoint = out, checkpoint
        self._pieces = None
        if checkpoint is not None and final:
            from reweigh.io.stored.log_file import Pieces  # it loads DuckDB

            self._pieces = Pieces(checkpoint.folder)
        self._buffer: list[BanditLog] = []
        self._codes = {
            name: {level: code for code, level in enumerate(levels)}
            for name, levels in header.categories.items()
        }
        self._saved_at = time.monotonic()
        self.snapshot: Callable[[], AgentState | None] = lambda: None

    @property
    def recorded(self) -> int:
        if self._buffer:
            return self._buffer[-1].first_round + len(self._buffer[-1])
        return 0 if self._checkpoint is None else self._checkpoint.rounds

    def add(self, rounds: Rounds) -> bool:
        """Record a block, and say whether a callback asks to stop."""
        block = self.keep(rounds)
        if self._checkpoint is not None:
            width = len(self.header.feature_names) + len(self.header.action_labels) + 5
            full = (self.recorded - self._checkpoint.rounds) * width > _BUFFER_CELLS
            if full or time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS:
                self._save(self.snapshot())
                if self._pieces is not None:
                    self._pieces.write(self._checkpoint.log())
        return self.notifier.on_rounds(block)

    def keep(self, rounds: Rounds) -> BanditLog:
        if rounds.contexts.dtype == object:  # the header's levels grow with each new text
            contexts = coded(rounds.contexts, self.header.feature_names, self._codes)
            levels = {name: tuple(codes) for name, codes in self._codes.items()}
            self.header = replace(self.header, categories=levels)
            rounds = rounds._replace(contexts=contexts)
        self._buffer.append(held_log(self.header, as_logged(self.header, rounds), self.recorded))
        return self._buffer[-1]

    def finish(self, finished: Callable[[BanditLog], BanditLog]) -> BanditLog:
        """`finished` makes the user's log of the rounds as they were recorded."""
        if self._out is None or self._checkpoint is None:
            return finished(self._log())
        if self._checkpoint.rounds:
            from reweigh.io.stored.log_file import open_log, write_log

            self._save(None)
            write_log(finished(self._checkpoint.log()), self._out, self._pieces)
            log = open_log(self._out, is_fresh=True)
            assert log is not None
        else:
            (log := finished(self._log())).save(self._out)
        self._checkpoint.remove()
        return log

    def rescue(self, error: BaseException, finished: Callable[[BanditLog], BanditLog]) -> BanditLog:
        """Keep the rounds so far, of which there must be some, and say on `error` where."""
        if self._checkpoint is not None:
            # The agent may be half updated, so its last good snapshot stands.
            with contextlib.suppress(OSError):
                self._save(None)
        if self._checkpoint is not None and self._checkpoint.rounds:
            kept, where = self._checkpoint.log(), f"in {self._checkpoint.folder}"
        else:
            kept, where = self._log(), "in this exception's `partial_log`"
        vars(error)["partial_log"] = kept = finished(kept)
        error.add_note(f"The {len(kept):,} rounds so far are kept {where}.")
        return kept

    def _log(self) -> BanditLog:
        return held_log(self.header, join_rounds([rounds_of(block) for block in self._buffer]))

    def _save(self, agent: AgentState | None) -> None:
        assert self._checkpoint is not None
        self._saved_at = time.monotonic()
        # An interrupt may have come between an earlier write and the clearing of the buffer.
        saved = self._checkpoint.rounds
        if fresh := [rounds_of(block) for block in self._buffer if block.first_round >= saved]:
            self._checkpoint.header = self.header
            self._checkpoint.append(join_rounds(fresh), agent)
        self._buffer = []

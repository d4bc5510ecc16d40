"""An unfinished run on disk: a folder of blocks of rounds, and an index that is written last."""

import json
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reweigh.data.log import (
    BanditLog,
    stored_log,
)
from reweigh.data.rounds import Header, Rounds, read_blocks
from reweigh.io.legacy import upgrade_run_settings
from reweigh.io.stored.archive import blamed_on, read_archive, write_archive
from reweigh.protocols import Stateful

FORMAT_VERSION = 1
_KIND = "checkpoint"
_INDEX = "index.zip"


class AgentState(NamedTuple):
    rounds: int  # how many the agent had learned from
    arrays: dict[str, np.ndarray]

    @classmethod
    def of(cls, agent: Stateful, rounds: int) -> "AgentState | None":
        """None where the state is not plain arrays: replaying the log restores any agent."""
        state = agent.get_state()
        if not isinstance(state, Mapping):
            return None
        arrays = {str(name): np.array(value) for name, value in state.items()}
        return None if any(a.dtype == object for a in arrays.values()) else cls(rounds, arrays)


def checkpoint_folder(out: Path) -> Path:
    return out.with_name(out.name + ".checkpoint")


def is_checkpoint(folder: Path) -> bool:
    return (folder / _INDEX).is_file()


class Checkpoint:
    def __init__(self, folder: Path, header: Header, config: Mapping[str, object]) -> None:
        self.folder, self.header = folder, header
        self._config = json.loads(json.dumps(config, default=str))
        self._ends = [0]  # block i holds rounds _ends[i] to _ends[i + 1]
        self._masked, self._has_regrets = False, True
        self._latest: dict[int, Rounds] = {}
        self.agent: AgentState | None = None

    @classmethod
    def start(
        cls, out: Path, header: Header, config: Mapping[str, object], resume: bool
    ) -> "Checkpoint":
        """The checkpoint of the run that writes `out`: the one on disk if resuming, else new."""
        fresh = cls(checkpoint_folder(out), header, config)
        if not is_checkpoint(fresh.folder):
            return fresh
        if not resume:
            warnings.warn(
                f"{fresh.folder} holds an unfinished run, which this one will replace. "
                "To go on with it, stop now and resume.",
                stacklevel=4,
            )
            return fresh
        found = cls.open(fresh.folder)
        for name, value in found._config.items():
            if fresh._config.get(name, value) != value:
                raise ValueError(
                    f"cannot resume: {found.folder} was made with {name} {value}, "
                    f"not {fresh._config[name]}"
                )
        return found

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        index = read_archive(folder / _INDEX, _KIND, FORMAT_VERSION)
        with blamed_on(folder, _KIND):
            config = upgrade_run_settings(index["config"])
            found = cls(folder, Header.from_json(index["header"]), config)
            found._ends = index["ends"].tolist()
            found._masked, found._has_regrets = index["masked"], index["has_regrets"]
            found.agent = index["agent"] and AgentState(*index["agent"])
        return found

    @property
    def rounds(self) -> int:
        return self._ends[-1]

    def append(self, rounds: Rounds, agent: AgentState | None) -> None:
        if not rounds.size:
            return
        if not self.rounds:
            self.remove()
        block = self._block_path(len(self._ends) - 1)
        write_archive(block, _KIND, FORMAT_VERSION, {"rounds": rounds.arrays()}, compress=False)
        self._masked |= rounds.masks is not None
        self._has_regrets &= rounds.regrets is not None
        ends = [*self._ends, self.rounds + rounds.size]
        index = {
            "header": self.header.to_json(),
            "config": self._config,
            "ends": np.array(ends),
            "masked": self._masked,
            "has_regrets": self._has_regrets,
            "agent": agent or self.agent,
        }
        write_archive(self.folder / _INDEX, _KIND, FORMAT_VERSION, index, compress=False)
        self._keep(len(self._ends) - 1, rounds)
        self._ends, self.agent = ends, agent or self.agent

    def log(self, *notes: str) -> BanditLog:
        header = replace(self.header, warnings=notes)
        return stored_log(header, self._read, self.rounds)

    def remove(self) -> None:
        if self.folder.is_dir():
            # The index goes first, so that what a crash leaves is never taken for a checkpoint.
            (self.folder / _INDEX).unlink(missing_ok=True)
            shutil.rmtree(self.folder)

    def _block_path(self, number: int) -> Path:
        return self.folder / f"rounds-{number:06d}.zip"

    def _block(self, number: int) -> Rounds:
        if (rounds := self._latest.get(number)) is None:
            stored = read_archive(self._block_path(number), _KIND, FORMAT_VERSION)
            self._keep(number, rounds := Rounds(**stored["rounds"]))
        return rounds

    def _keep(self, number: int, rounds: Rounds) -> None:
        """Two stay in memory, since a read starts in the block where the one before ended."""
        self._latest = {n: self._latest[n] for n in sorted(self._latest)[-1:]} | {number: rounds}

    def _read(self, start: int, stop: int) -> Rounds:
        rounds = read_blocks(self._block, self._ends, start, stop)
        if self._masked and rounds.masks is None:
            shape = (rounds.size, len(self.header.action_labels))
            rounds = rounds._replace(masks=np.ones(shape, dtype=bool))
        return rounds if self._has_regrets else rounds._replace(regrets=None)

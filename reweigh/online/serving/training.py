"""Updating an agent once on each of a journal's settled decisions, whichever process made it."""

import io
import json
import warnings
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import numpy as np

from reweigh._support.labels import label_text
from reweigh.agents import Deployed
from reweigh.data.lineage import add_run, has_id, keeps_lineage, learned_from, training_name
from reweigh.data.offers import one_offer
from reweigh.io.stored.archive import blamed_on
from reweigh.io.stored.checkpoint import AgentState
from reweigh.io.stored.journal_file import StoredDecision
from reweigh.online.serving.calls import ContextRow, typed_row
from reweigh.online.serving.identity import Identity
from reweigh.online.serving.journal import AT_ONCE, Journal
from reweigh.policy.adapt import Chooser
from reweigh.protocols import AgentLike, Stateful

_REWARDS_BETWEEN_SNAPSHOTS = 1000
_SNAPSHOT_BYTES_A_REWARD = 2000  # a larger state is stored less often

State = dict[str, np.ndarray]


@dataclass
class Progress:
    """How far one agent object has come in one journal."""

    run_id: str
    identity: Identity  # as it was before it learned from the journal
    training: str | None = None  # any warm start, which is a part of that
    learned: int = 0  # the journal's first so many settled decisions


_progress_by_agent: dict[int, Progress] = {}


def progress_of(agent: Chooser, run_id: str) -> Progress:
    """An agent that is swapped out and in again, or outlives its Decider, learns nothing twice."""
    if not learns(agent):
        return Progress(run_id, Identity.of(agent.source, None))
    known = _progress_by_agent.get(key := id(agent.source))
    training = training_name(agent.source)
    if known is not None and known.run_id == run_id:
        if known.training != training:
            known.identity, known.training = Identity.of(agent.source, state_of(agent)), training
        return known
    progress = Progress(run_id, Identity.of(agent.source, state_of(agent)), training)
    with suppress(TypeError):  # not every object can be watched
        if known is None:
            weakref.finalize(agent.source, _progress_by_agent.pop, key, None)
        _progress_by_agent[key] = progress
    return progress


def learns(agent: Chooser) -> bool:
    if isinstance(agent.source, Deployed):
        return type(agent.source).update is not Deployed.update
    return agent.updates


def state_of(agent: Chooser) -> State | None:
    state = AgentState.of(cast(Stateful, agent.source), 0) if agent.is_stateful else None
    return None if state is None else state.arrays


def restore(agent: Chooser, progress: Progress, learned: int, state: State) -> None:
    cast(Stateful, agent.source).set_state(state)
    progress.learned = learned


class Trainer:
    """Keeps an agent up to date with a journal, and keeps snapshots of it there."""

    def __init__(
        self,
        agent: Chooser,
        progress: Progress,
        journal: Journal,
        number: int,
        kinds: Mapping[str, str],
    ) -> None:
        """`number` is that of the version that the agent serves as."""
        self._agent, self._progress, self._journal = agent, progress, journal
        self._number, self._kinds, self._versions = number, kinds, journal.versions()
        self._version, self._by_name = self._versions[number], agent.feature_names is not None
        labels = agent.action_labels or self._version.labels
        self._places = {label_text(label): at for at, label in enumerate(labels)}
        self._warm_starts = [  # from this very journal
            each
            for each in learned_from(agent.source)
            if each.is_hashed and each.run_id.startswith(progress.run_id)
        ]
        self._traced = agent.source if keeps_lineage(agent.source) else None
        self._failed: set[int] = set()  # decisions on which the agent has raised
        self._refused: set[str] = set()  # versions whose decisions it has been warned of
        self._interval, self._snapshot_at = _REWARDS_BETWEEN_SNAPSHOTS, 0
        if journal.database.path and agent.is_stateful and (snapshot := journal.snapshot(number)):
            self._go_on_from(*snapshot)
        self._last_sound = progress.learned, state_of(agent)
        self.catch_up()

    def catch_up(self) -> None:
        progress = self._progress
        while settled := self._journal.settled_after(progress.learned):
            for decision, reward in settled:
                try:
                    progress.learned += 1
                    self._update(decision, reward)
                except BaseException:
                    self._undo(decision.number)
                    raise
            if len(settled) < AT_ONCE:
                break
        if progress.learned >= self._snapshot_at + self._interval:
            self._take_snapshot()

    def _update(self, decision: StoredDecision, reward: float) -> None:
        agent, features = self._agent, self._version.features
        if decision.version not in self._versions:
            self._versions = self._journal.versions()
        theirs, options = self._versions[decision.version], {}
        if theirs.grid is not None:
            action: float | None = float(decision.action)
        elif decision.has_table:
            action = decision.action if agent.takes_candidates else None
            options["candidates"] = one_offer(json.loads(str(decision.candidates)))
        else:
            action = self._places.get(label_text(theirs.labels[int(decision.action)]))
        if action is None:  # it is none of this agent's
            return
        if any(has_id(each, decision.id) for each in self._warm_starts):
            return
        try:
            row = ContextRow.of(decision)
            if row.texts or theirs.features != features:
                cells = row.by_name(theirs.features)
                row, _ = typed_row([*map(cells.get, features)], features, self._kinds)
            context = row.shown(features, self._by_name or decision.has_table)
            cast(AgentLike, agent.source).update(
                agent.shown(context) if decision.has_table else context,
                np.array([action]),
                np.array([reward]),
                np.array([decision.propensity(theirs)]),
                **options,
            )
        except ValueError as error:
            if theirs.name not in self._refused:
                self._refused.add(theirs.name)
                warnings.warn(
                    f"{self._version.name} refuses some decisions by {theirs.name}, and does not "
                    f"learn from those. They stay in the log. It says: {error}",
                    stacklevel=1,
                )
            return
        if self._traced is not None:
            add_run(self._traced, self._progress.run_id, decision.number)

    def _undo(self, number: int) -> None:
        """An update that failed may have been made, so only an earlier state can try it again.

        Without one, or after a second failure, that decision is passed over.
        """
        learned, state = self._last_sound
        if state is not None and number not in self._failed:
            self._failed.add(number)
            copied = {name: np.array(array) for name, array in state.items()}
            restore(self._agent, self._progress, learned, copied)

    def _take_snapshot(self) -> None:
        learned = self._snapshot_at = self._progress.learned
        if (state := state_of(self._agent)) is None:
            return
        self._last_sound, size = (learned, state), sum(array.nbytes for array in state.values())
        self._interval = max(self._interval, size // _SNAPSHOT_BYTES_A_REWARD)
        if self._journal.database.path is not None:
            stored = io.BytesIO()
            np.savez(stored, *state.values(), names=np.array([*state], dtype=str))
            self._journal.add_snapshot(self._number, learned, stored.getvalue())

    def _go_on_from(self, learned: int, snapshot: bytes) -> None:
        self._snapshot_at = learned
        if learned > self._progress.learned:
            with blamed_on(str(self._journal.database.path), "journal"):
                with np.load(io.BytesIO(snapshot), allow_pickle=False) as stored:
                    names = stored["names"].tolist()
                    state = {name: stored[f"arr_{at}"] for at, name in enumerate(names)}
                restore(self._agent, self._progress, learned, state)

"""Teaching an agent each of a journal's settled decisions once, whichever process made it."""

import io
import warnings
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import numpy as np

from reweigh._support.labels import label_text
from reweigh.data.lineage import remember
from reweigh.io.stored.archive import blamed_on
from reweigh.io.stored.checkpoint import AgentState
from reweigh.online.serving.contexts import typed_row
from reweigh.online.serving.identity import Identity
from reweigh.online.serving.journal import Journal
from reweigh.online.serving.records import StoredDecision
from reweigh.online.serving.versions import learns
from reweigh.policy.adapt import adapt
from reweigh.protocols import AgentLike, Stateful

_REWARDS_BETWEEN_SNAPSHOTS = 1000
_SNAPSHOT_BYTES_A_REWARD = 2000  # a larger state is stored less often


@dataclass
class Schooling:
    """How far one agent object has come in one journal."""

    run_id: str
    identity: Identity
    learned: int = 0  # the journal's first so many settled decisions


_by_agent: dict[int, Schooling] = {}


def schooling_of(agent: object, journal: Journal, *, anew: bool = False) -> Schooling:
    """An agent that is swapped out and in again, or outlives its Decider, learns nothing twice."""
    known = _by_agent.get(id(agent))
    if known is not None and known.run_id == journal.run_id and not anew:
        return known
    state = state_of(agent) if learns(agent) else None
    schooling = Schooling(journal.run_id, Identity.of(agent, state))
    if not learns(agent):
        return schooling
    with suppress(TypeError):  # not every object can be watched
        if known is None:
            weakref.finalize(agent, _by_agent.pop, id(agent), None)
        _by_agent[id(agent)] = schooling
    return schooling


def state_of(agent: object) -> dict[str, np.ndarray] | None:
    state = hasattr(agent, "get_state") and AgentState.of(cast(Stateful, agent), 0)
    return state.arrays if state else None


class Pupil:
    def __init__(
        self,
        agent: AgentLike,
        schooling: Schooling,
        journal: Journal,
        number: int,
        kinds: Mapping[str, str],
    ) -> None:
        """`number` is that of the version that the agent serves as."""
        self._agent, self._journal, self._number, self._kinds = agent, journal, number, kinds
        self._versions = journal.versions()
        self._version, self._by_name = (
            self._versions[number],
            adapt(agent).feature_names is not None,
        )
        self._places = {label_text(label): at for at, label in enumerate(self._version.labels)}
        self._interval, self.schooling = _REWARDS_BETWEEN_SNAPSHOTS, schooling
        self._failed: set[int] = set()  # decisions on which the agent has raised
        self._refused: set[str] = set()  # versions whose decisions it has been warned of
        self._restore()
        self.catch_up()

    def _restore(self) -> None:
        """Go on from the journal's snapshot, where that is further than the agent."""
        schooling, journal = self.schooling, self._journal
        snapshot = journal.snapshot(self._number) if journal.path else None
        if snapshot is not None and snapshot[0] > schooling.learned:
            with blamed_on(str(journal.path), "journal"):
                with np.load(io.BytesIO(snapshot[1]), allow_pickle=False) as stored:
                    names = stored["names"].tolist()
                    state = {name: stored[f"arr_{at}"] for at, name in enumerate(names)}
                cast(Stateful, self._agent).set_state(state)
            schooling.learned = snapshot[0]
        self._snapshot_at = 0 if snapshot is None else snapshot[0]
        self._sound = schooling.learned, state_of(self._agent)

    def catch_up(self) -> None:
        schooling = self.schooling
        while settled := self._journal.settled_after(schooling.learned):
            for decision, reward in settled:
                try:
                    schooling.learned += 1
                    self._teach(decision, reward)
                except BaseException:
                    self._undo(decision.number)
                    raise
            if len(settled) < Journal.AT_ONCE:
                break
        if schooling.learned >= self._snapshot_at + self._interval:
            self._snapshot()

    def _undo(self, number: int) -> None:
        """An update that failed may have been made, so only an earlier state can try it again.

        Without one, or after a second failure, that decision is passed over.
        """
        learned, state = self._sound
        if state is not None and hasattr(self._agent, "set_state") and number not in self._failed:
            self._failed.add(number)
            cast(Stateful, self._agent).set_state({n: np.array(a) for n, a in state.items()})
            self.schooling.learned = learned

    def _snapshot(self) -> None:
        learned = self._snapshot_at = self.schooling.learned
        if (state := state_of(self._agent)) is None:
            return
        self._sound, size = (learned, state), sum(array.nbytes for array in state.values())
        self._interval = max(self._interval, size // _SNAPSHOT_BYTES_A_REWARD)
        if self._journal.path is not None:
            stored = io.BytesIO()
            np.savez(stored, *state.values(), names=np.array([*state], dtype=str))
            self._journal.add_snapshot(self._number, learned, stored.getvalue())

    def _teach(self, decision: StoredDecision, reward: float) -> None:
        features = self._version.features
        if decision.version not in self._versions:
            self._versions = self._journal.versions()
        theirs = self._versions[decision.version]
        options = {"candidates": offers} if (offers := decision.offers) else {}
        action = (
            decision.action
            if offers
            else self._places.get(label_text(theirs.labels[decision.action]))
        )
        if action is None or (
            offers and not adapt(self._agent).takes_candidates
        ):  # as for a retired one
            return
        try:
            row = decision.row
            if row.texts or theirs.features != features:
                cells = row.by_name(theirs.features)
                row, _ = typed_row([*map(cells.get, features)], features, self._kinds)
            self._agent.update(
                adapt(self._agent).shown(row.shown(features, True))
                if offers
                else row.shown(features, self._by_name),
                np.array([action]),
                np.array([reward]),
                np.array([decision.propensity]),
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
        remember(self._agent, self._journal.run_id, decision.number)

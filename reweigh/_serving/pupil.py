"""Teaching an agent each of a journal's rewards once, whichever process they were reported to."""

import io
import warnings
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from reweigh._core.candidates import takes_candidates
from reweigh._core.lineage import remember
from reweigh._core.matching import as_shown, takes_names
from reweigh._core.protocols import AgentLike, Stateful
from reweigh._serving.contexts import typed_row
from reweigh._serving.journal import Journal, JournalEntry
from reweigh._serving.versions import learns, version_name
from reweigh._support.labels import label_text
from reweigh.formats.stored._archive import blamed_on
from reweigh.formats.stored._checkpoint import AgentState

_REWARDS_BETWEEN_SNAPSHOTS = 1000
_SNAPSHOT_BYTES_A_REWARD = 2000  # a larger state is stored less often


@dataclass
class Schooling:
    """How far one agent object has come in one journal."""

    run_id: str
    name: str
    learned: int = 0  # the journal's first so many rewards
    ahead: set[int] = field(default_factory=set)  # and those of these decisions


_by_agent: dict[int, Schooling] = {}


def schooling_of(agent: object, journal: Journal, *, anew: bool = False) -> Schooling:
    """An agent that is swapped out and in again, or outlives its Decider, learns nothing twice."""
    known = _by_agent.get(id(agent))
    if known is not None and known.run_id == journal.run_id and not anew:
        return known
    state = state_of(agent) if journal.path and learns(agent) else None
    schooling = Schooling(journal.run_id, version_name(agent, state))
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
        self._version, self._by_name = self._versions[number], takes_names(agent)
        self._places = {label_text(label): at for at, label in enumerate(self._version.labels)}
        self._snapshot_at, self._interval = 0, _REWARDS_BETWEEN_SNAPSHOTS
        self.schooling = schooling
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
            schooling.learned, schooling.ahead = snapshot[0], set()
        self._snapshot_at = 0 if snapshot is None else snapshot[0]

    def try_out(self, entry: JournalEntry, reward: float) -> None:
        """Learn from a reward before it is stored, so that one which the agent refuses is not."""
        if entry.number not in self.schooling.ahead:
            self._teach(entry, reward, must=entry.decision.version == self._number)
            self.schooling.ahead.add(entry.number)

    def stored(self, entry: JournalEntry, reward_number: int | None) -> None:
        """The reward that was tried out has this number, or another process was quicker."""
        if reward_number == self.schooling.learned + 1:
            self.schooling.learned += 1
            self.schooling.ahead.discard(entry.number)
            self._snapshot_if_due()
        else:
            self.catch_up()

    def catch_up(self) -> None:
        schooling = self.schooling
        while entries := self._journal.rewarded_after(schooling.learned):
            for entry in entries:
                assert entry.reward is not None and entry.reward_number is not None
                if entry.number not in schooling.ahead:
                    self._teach(entry, entry.reward, must=False)
                schooling.ahead.discard(entry.number)
                schooling.learned = entry.reward_number
            if len(entries) < Journal.AT_ONCE:
                self._snapshot_if_due()
                break

    def _snapshot_if_due(self) -> None:
        learned = self.schooling.learned
        if self._journal.path is None or learned < self._snapshot_at + self._interval:
            return
        self._snapshot_at = learned
        if (state := state_of(self._agent)) is not None:
            stored = io.BytesIO()
            np.savez(stored, *state.values(), names=np.array([*state], dtype=str))
            self._interval = max(self._interval, stored.tell() // _SNAPSHOT_BYTES_A_REWARD)
            self._journal.add_snapshot(self._number, learned, stored.getvalue())

    def _teach(self, entry: JournalEntry, reward: float, must: bool) -> None:
        decision, features = entry.decision, self._version.features
        if decision.version not in self._versions:
            self._versions = self._journal.versions()
        theirs = self._versions[decision.version]
        options = {"candidates": offers} if (offers := decision.offers) else {}
        action = (
            decision.action
            if offers
            else self._places.get(label_text(theirs.labels[decision.action]))
        )
        if action is None or (offers and not takes_candidates(self._agent)):  # as for a retired one
            return
        try:
            row = decision.row
            if row.texts or theirs.features != features:
                cells = row.by_name(theirs.features)
                row, _ = typed_row([*map(cells.get, features)], features, self._kinds)
            self._agent.update(
                as_shown(self._agent, row.shown(features, True))
                if offers
                else row.shown(features, self._by_name),
                np.array([action]),
                np.array([reward]),
                np.array([decision.propensity]),
                **options,
            )
        except ValueError:
            if must:
                raise
            # The text is the same each time, so that Python shows it once.
            warnings.warn(
                f"{self._version.name} refuses the contexts or the rewards of some decisions by "
                f"{theirs.name}, and does not learn from those. They stay in the log.",
                stacklevel=1,
            )
            return
        remember(self._agent, self._journal.run_id, entry.number)

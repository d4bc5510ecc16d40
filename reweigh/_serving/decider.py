"""Live use: one decision at a time, with rewards that arrive later."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self, cast
from uuid import UUID

import numpy as np
from numpy.typing import ArrayLike

from reweigh._core.lineage import remember
from reweigh._core.log import BanditLog
from reweigh._core.offers import GivenCandidates
from reweigh._core.protocols import PolicyLike, Stateful
from reweigh._core.sampling import draw_action, spawn_streams
from reweigh._serving.arguments import DATES, NUMBERS, Key, Time, as_key, as_reward, as_time
from reweigh._serving.contexts import Context, GivenContext
from reweigh._serving.journal import Journal, JournalEntry, StoredDecision
from reweigh._serving.pupil import schooling_of, state_of
from reweigh._serving.saved import SavedDecider, read_decider, write_decider
from reweigh._serving.service import Call, Occasion, Service
from reweigh._serving.versions import Wish
from reweigh._support.files import PathLike
from reweigh._support.labels import Label
from reweigh._support.validation import real_number, whole_number
from reweigh._support.wording import shown
from reweigh.formats.ingest.late_rewards._waiting import Waiting, only_usable

_IDS_AT_ONCE = 10_000
_LATER_SESSION, _LOADED = 2, 3  # a seed's streams 0 and 1 are those of `spawn_streams`


class Decision(NamedTuple):
    """What `Decider.decide` returns.

    Attributes:
        id: What to report the reward under.
        action: The label of the action to take.
        probability: The chance that this action had.
    """

    id: Key
    action: Label
    probability: float


class Decider:
    """Serves an agent or a policy, and keeps the log. It may be shared among threads.

    Args:
        agent_or_policy: What to serve. An agent learns from every reward.
        seed: The seed of the draws. Each Decider on a journal gets its own stream of it.
        action_labels: The actions' names. By default they are the journal's, or a learned policy's.
        feature_names: The features. By default they are the journal's, a learned policy's, or
            those of the first context.
        journal: An SQLite file that holds each decision and reward before its call returns, and
            that other processes may share. One that exists is gone on from: pass the agent newly
            made as before, or another to swap it in. Without it, all is kept in memory.
        version: What the log calls this agent or policy. By default the name comes from its
            class, its settings and what it has learned before it is served.

    Examples:
        >>> from reweigh.agents import Uniform
        >>> with Decider(Uniform(2), seed=0, journal="live.db") as decider:
        ...     decider.decide({"age": 41}, id="order-7").probability
        0.5
        >>> with Decider(Uniform(2), seed=0, journal="live.db") as decider:
        ...     decider.report("order-7", True)
        ...     decider.log().rewards.tolist()
        [1.0]
    """

    def __init__(
        self,
        agent_or_policy: PolicyLike,
        *,
        seed: int,
        action_labels: Sequence[Label] | None = None,
        feature_names: Sequence[str] | None = None,
        journal: PathLike | None = None,
        version: str | None = None,
    ) -> None:
        self._seed, wish = whole_number("seed", seed), Wish.of(action_labels, feature_names)
        _require_servable(agent_or_policy, version)
        self._rng = spawn_streams(seed)[1]
        self._start(Journal(journal))
        self._serve(agent_or_policy, wish, version)

    @property
    def pending(self) -> list[Key]:
        """The ids of decisions whose reward has not been reported, oldest first."""
        with self._journal.lock:
            return self._journal.pending()

    def decide(
        self,
        context: Context,
        mask: ArrayLike | None = None,
        *,
        id: Key | UUID | None = None,
        time: Time | None = None,
        unit: Key | UUID | None = None,
        candidates: GivenCandidates | Iterable[Label] | None = None,
    ) -> Decision:
        """Choose an action, and record it.

        Args:
            context: The features, as a sequence, a dict or a frame of one row. Entries that are
                not features become kept columns of the log.
            mask: Which actions are allowed, as a boolean for each.
            id: A whole number or text that names this decision. Repeating a call with it gives
                the same decision, and other content under it is refused. By default it is an
                integer that is never issued again.
            time: A datetime, ISO 8601 text or a number. With a journal the default is now.
            unit: Who the decision is about, such as a customer.
            candidates: The labels of the actions on offer, of which the others are masked; or a
                table of `action` and its features, whose rows any `mask` then goes by.

        Returns:
            The decision's `id`, `action` and `probability`.
        """
        key = None if id is None else as_key("id", id)
        who = None if unit is None else as_key("unit", unit)
        offer = [*candidates] if isinstance(candidates, Iterator) else candidates
        call = Call(GivenContext(context), mask, offer)
        with self._journal.lock:
            service, journal = self._service, self._journal
            moment = self._moment(time, settle=False)
            if service.version is None:
                service.settle(call)
            occasion = service.occasion(call)
            if key is not None and (earlier := journal.find(key)):
                return self._repeated(earlier.decision, occasion, moment, who)
            occasion, given = service.distribution(occasion)
            if self._times is None and (time is not None or journal.path is not None):
                moment = self._moment(time, settle=True)
            if time is None and self._times == NUMBERS and journal.path is not None:
                raise ValueError("the times so far are numbers, so each decision needs its `time`")
            if self._process != os.getpid():
                self._begin_session()
            action = draw_action(given[0], self._rng.random())
            row, allowed = occasion.row, occasion.allowed
            stored = StoredDecision(
                self._next_id() if key is None else key,
                service.number,
                moment,
                who,
                row.numbers.tobytes(),
                json.dumps(row.texts) if row.texts else None,
                json.dumps(occasion.kept) if occasion.kept else None,
                None if allowed is None else allowed.tobytes(),
                None if occasion.offered is None else json.dumps(occasion.offered),
                action,
                given.astype("<f8", copy=False).tobytes(),
                None if service.pupil is None else service.schooling.learned,
            )
            while not journal.add_decision(stored):
                if key is not None:  # another process was quicker with the same id
                    return self._repeated(self._entry(key).decision, occasion, moment, who)
                stored = stored._replace(id=self._next_id())  # a caller has used this one
            assert service.version is not None
            labels = occasion.offers.catalogue.labels if occasion.offers else service.version.labels
            return Decision(stored.id, labels[action], float(given[0, action]))

    def report(self, id: Key | UUID, reward: float, *, time: Time | None = None) -> None:
        """Give a decision its reward, at any later time. Repeating the call is harmless.

        Args:
            id: The decision's id.
            reward: A finite number or a boolean. A second, different one is refused.
            time: When the reward came, which a `window` goes by. By default it is as long after
                the decision's date as this call is after that one.
        """
        key, paid = as_key("id", id), as_reward(reward)
        with self._journal.lock:
            entry, moment = self._entry(key), self._moment(time, settle=False)
            if entry.reward is None:
                if self._service.version is None:
                    self._service.settle()
                if (pupil := self._service.pupil) is not None:
                    pupil.try_out(entry, paid)
                number = self._journal.add_reward(entry.number, paid, moment)
                if pupil is not None:
                    pupil.stored(entry, number)
                if number is not None:
                    return
                entry = self._entry(key)
            if entry.reward != paid or len({moment, entry.reward_time} - {None}) > 1:
                at = ", at another time" if entry.reward == paid else ""
                raise ValueError(
                    f"decision {shown(key)} already has its reward, {entry.reward}{at}"
                )

    def swap(
        self,
        agent_or_policy: PolicyLike,
        *,
        version: str | None = None,
        action_labels: Sequence[Label] | None = None,
        feature_names: Sequence[str] | None = None,
    ) -> None:
        """Serve another agent or policy from now on, in this Decider. The log goes on.

        Args:
            agent_or_policy: What to serve. An agent first learns from all the rewards so far.
            version: What the log calls it.
            action_labels: By default those so far, and after them any that are new in the policy.
            feature_names: Likewise.
        """
        _require_servable(agent_or_policy, version)
        with self._journal.lock:
            wish, before = Wish.of(action_labels, feature_names), self._service
            if before.version is None:
                wish = Wish(
                    wish.labels or before.wish.labels, wish.features or before.wish.features
                )
            else:
                wish = wish.after(
                    before.version, agent_or_policy, self._journal.has_tables_of_candidates()
                )
            self._serve(agent_or_policy, wish, version)

    def log(self, *, unreported: float | None = None) -> BanditLog:
        """Give the decisions so far, those of other processes too.

        Args:
            unreported: The reward of a decision that has none yet, such as 0 for "no click".
                Without it, those are left out with a warning.

        Returns:
            The log. Its `extras` have each decision's `id` and `policy_version`, and any `time`,
            `unit` and kept columns.
        """
        default = None if unreported is None else real_number("unreported", unreported)
        if (journalled := self._journal.read()) is not None:
            log, usable, notes = journalled.settled(Waiting(missing_reward=default))
        if journalled is None or not usable.any():
            raise ValueError("no reward has been reported yet, so the log would be empty")
        if usable.all():
            return log
        warnings.warn(notes[-1], stacklevel=2)
        return only_usable(log, usable, notes)

    def save(self, path: PathLike) -> None:
        """Store the decisions, pending ones too, and what the agent has learned.

        Args:
            path: The file, which `Decider.load` opens. A journal needs no saving.
        """
        if self._journal.path is not None and Path(path).resolve() == self._journal.path:
            raise ValueError(f"{path} is the journal, which needs no saving")
        with self._journal.lock:
            service = self._service
            wish = service.wish if service.version is None else Wish(*service.version[1:])
            state, learned = state_of(service.agent), service.schooling.learned
            saved = SavedDecider(self._journal, wish, self._version, state, learned)
            write_decider(path, service.agent, saved)

    @classmethod
    def load(cls, path: PathLike, agent_or_policy: PolicyLike, *, seed: int | None = None) -> Self:
        """Go on from `save`, in memory. New ids start at a random number, so that none recurs.

        Args:
            path: The file.
            agent_or_policy: The agent, newly made as before: a file holds no code.
            seed: The seed of the draws from here on. By default each load has a fresh one, so
                that workers which load one file draw independently.

        Returns:
            The Decider.
        """
        saved = read_decider(path, agent_or_policy)
        decider, journal = cls(agent_or_policy, seed=0), saved.journal
        entropy = None if seed is None else whole_number("seed", seed)
        decider._rng = _stream(entropy, _LOADED, journal.size())
        decider._start(journal)
        schooling = schooling_of(agent_or_policy, journal, anew=True)
        if saved.state is not None:
            cast(Stateful, agent_or_policy).set_state(saved.state)
            schooling.learned = saved.learned
            remember(agent_or_policy, journal.run_id, journal.last_rewarded())
        decider._serve(agent_or_policy, saved.wish, saved.version)
        return decider

    def close(self) -> None:
        """Let go of the journal's file. Nothing is lost without this, and `with` calls it."""
        with self._journal.lock:
            self._journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, journal: Journal) -> None:
        self._journal, self._ids = journal, iter(range(0))
        self._times: str | None = None
        self._process: int | None = None

    def _serve(self, agent: PolicyLike, wish: Wish, version: str | None) -> None:
        with self._journal.lock:
            schooling = schooling_of(agent, self._journal)
            self._service = Service(
                agent, self._journal, wish, version or schooling.name, schooling
            )
            self._version = version

    def _begin_session(self) -> None:
        """On a journal, each Decider and each fork of one has its own draws and its own ids."""
        if self._journal.path is not None:
            session, self._ids = self._journal.claim("sessions", 1), iter(range(0))
            first = spawn_streams(self._seed)[1]
            self._rng = _stream(self._seed, _LATER_SESSION, session) if session else first
        self._process = os.getpid()

    def _next_id(self) -> int:
        while (id := next(self._ids, None)) is None:
            first = self._journal.claim("ids", _IDS_AT_ONCE)
            self._ids = iter(range(first, first + _IDS_AT_ONCE))
        return id

    def _moment(self, time: Time | None, settle: bool) -> float | None:
        """The time as it is stored. The first one settles whether all are dates or numbers."""
        if settle:
            kind = DATES if time is None else as_time(time, None)[1]
            self._journal.put("times", kind, replace=False)
        if self._times is None and (settle or time is not None):
            self._times = cast(str | None, self._journal.setting("times"))
        return None if time is None else as_time(time, self._times)[0]

    def _entry(self, id: Key) -> JournalEntry:
        if (entry := self._journal.find(id)) is None:
            raise ValueError(f"there is no decision with the id {shown(id)}")
        return entry

    def _repeated(
        self, earlier: StoredDecision, occasion: Occasion, time: float | None, unit: Key | None
    ) -> Decision:
        other = self._service.difference(occasion, earlier)
        if str(unit) != str(earlier.unit):
            other = "unit"
        elif time not in (None, earlier.time):
            other = "time"
        if other:
            raise ValueError(
                f"the id {shown(earlier.id)} already names a decision that differs in its {other}"
            )
        known = (
            occasion.offers.catalogue
            if occasion.offers
            else self._journal.versions()[earlier.version]
        )
        labels = known.labels
        return Decision(earlier.id, labels[earlier.action], earlier.propensity)


def _stream(seed: int | None, *key: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def _require_servable(agent: object, version: object) -> None:
    if not callable(getattr(agent, "probabilities", None)):
        raise ValueError(f"{type(agent).__name__} has no `probabilities` method")
    if not isinstance(version, str | None):
        raise ValueError(f"version must be text, not {version!r:.60}")

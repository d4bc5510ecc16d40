"""Live use: one decision at a time, with rewards that arrive later."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self, cast
from uuid import UUID

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.files import PathLike
from reweigh._support.labels import Label, shown
from reweigh._support.sampling import draw_action, spawn_streams
from reweigh._support.validation import whole_number
from reweigh.agents import Uniform
from reweigh.data.lineage import remember
from reweigh.data.log import BanditLog, header_of
from reweigh.data.offers import GivenCandidates
from reweigh.io.ingest.late_rewards.journal_outcomes import NO_REWARD_YET
from reweigh.io.ingest.late_rewards.waiting import Waiting, Window, only_usable
from reweigh.io.ingest.late_rewards.window import require_unit
from reweigh.io.stored.journal_file import Version
from reweigh.online.serving.arguments import (
    DATES,
    NUMBERS,
    Key,
    Time,
    as_key,
    as_metrics,
    as_outcome,
    as_text,
    as_time,
)
from reweigh.online.serving.contexts import Context, GivenContext
from reweigh.online.serving.journal import Journal
from reweigh.online.serving.pupil import schooling_of, state_of
from reweigh.online.serving.records import StoredDecision
from reweigh.online.serving.saved import SavedDecider, read_decider, write_decider
from reweigh.online.serving.service import Call, Occasion, Service
from reweigh.online.serving.versions import Wish, rolled_back
from reweigh.protocols import PolicyLike, Stateful

_IDS_AT_ONCE = 10_000
_HELD_BEFORE_WARNING = 10  # reports in a row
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
        agent_or_policy: What to serve. An agent learns from each reward, unless only the
            successes seem to be reported: that needs a `window` and a `missing_reward`.
        seed: The seed of the draws. Each Decider on a journal gets its own stream of it.
        action_labels: The actions' names. By default they are the journal's, or a learned policy's.
        feature_names: The features. By default they are the journal's, a learned policy's, or
            those of the first context.
        journal: An SQLite file that holds each decision and reward before its call returns, and
            that other processes may share. One that exists is gone on from: pass the agent newly
            made as before, or another to swap it in. Without it, all is kept in memory.
        version: What the log calls this agent or policy. By default the name comes from its
            class, its settings and what it has learned before it is served.
        window: How long a decision waits for its reward, such as "30m", or a number in the unit
            of the times. A later reward does not count. By default it is the journal's.
        missing_reward: The reward of a decision that gets none, such as 0 for "no click". With a
            `window`, an agent learns from every decision when its window has closed. By default
            it is the journal's.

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
        window: Window | None = None,
        missing_reward: float | None = None,
    ) -> None:
        self._seed, wish = whole_number("seed", seed), Wish.of(action_labels, feature_names)
        _require_servable(agent_or_policy, version)
        if missing_reward is not None:
            missing_reward = _as_reward("missing_reward", missing_reward, agent_or_policy)
        waiting, self._rng = Waiting.of(window, missing_reward), spawn_streams(seed)[1]
        self._held = 0  # reports since the agent last learned
        self._start(Journal(journal))
        with self._journal.lock:
            self._serve(agent_or_policy, wish, version)
            self._journal.wait_as(waiting)

    @property
    def pending(self) -> list[Key]:
        """The ids of decisions that still wait for a reward, oldest first."""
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
            time: A datetime, ISO 8601 text or a number. With a journal or a window, the
                default is now.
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
                return self._repeated(earlier, occasion, moment, who)
            waiting, clock = journal.waiting(), journal.clock()
            self._require_time(time, clock, waiting)
            if (now := clock if moment is None else moment) is not None:
                journal.advance(now)
            occasion, given = service.distribution(occasion)
            if self._times is None and now is not None:
                moment = self._moment(time, settle=True)
                self._require_time(time, clock, waiting)  # another process may have been quicker
            if self._process != os.getpid():
                self._begin_session()
            action = draw_action(given[0], self._rng.random())
            row, allowed = occasion.row, occasion.allowed
            stored = StoredDecision(
                0,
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
                clock,
            )
            while not journal.add_decision(stored):
                if key is not None:  # another process was quicker with the same id
                    return self._repeated(self._decision(key), occasion, moment, who)
                stored = stored._replace(id=self._next_id())  # a caller has used this one
            assert service.version is not None
            labels = occasion.offers.catalogue.labels if occasion.offers else service.version.labels
            return Decision(stored.id, labels[action], float(given[0, action]))

    def report(
        self,
        id: Key | UUID,
        reward: float,
        *,
        time: Time | None = None,
        metrics: Mapping[str, float | None] | None = None,
    ) -> None:
        """Give a decision its reward, at any later time. Repeating the call is harmless.

        Args:
            id: The decision's id.
            reward: A number within ±1e50, or a boolean. A second, different one is refused.
            time: When the reward came, which a `window` goes by. By default it is as long after
                the decision's date as this call is after that one, and with a window no earlier
                than the latest decision.
            metrics: Further outcomes by name, such as `{"refund": 0}`. They become the log's.
        """
        key, measured = as_key("id", id), as_metrics(metrics)
        with self._journal.lock:
            service, journal = self._service, self._journal
            decision, moment = self._decision(key), self._moment(time, settle=False)
            if service.version is None:
                service.settle()
            own = decision.version == service.number
            paid = _as_reward("reward", reward, service.agent if own else None)
            # It is stored first, and agents learn only what is stored, so a retry repeats nothing.
            if (earlier := journal.add_reward(decision, paid, moment, measured)) is not None:
                same_time = len({moment, earlier.time} - {None}) < 2
                same_metrics = json.loads(earlier.metrics or "{}") == json.loads(measured or "{}")
                if earlier.reward != paid or not same_time or not same_metrics:
                    other = ", with other metrics" if same_time else ", at another time"
                    raise ValueError(
                        f"decision {shown(key)} already has its reward, {earlier.reward}"
                        f"{other if earlier.reward == paid else ''}"
                    )
            if service.pupil is not None:
                learned = service.schooling.learned
                service.pupil.catch_up()
                if service.schooling.learned > learned:
                    self._held = 0
                elif earlier is None:
                    self._count_held_reward()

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
                An agent that knows them only by place, and has served before, gets its own back.
            feature_names: Likewise.
        """
        _require_servable(agent_or_policy, version)
        with self._journal.lock:
            wish, before = Wish.of(action_labels, feature_names), self._service
            if before.version is None:
                wish = Wish(
                    wish.labels or before.wish.labels, wish.features or before.wish.features
                )
            self._serve(agent_or_policy, wish, version, before.version)

    def log(self, *, unreported: float | None = None) -> BanditLog:
        """Give the decisions so far, those of other processes too.

        Args:
            unreported: The reward of a decision that has none yet, such as 0 for "no click".
                By default it is the `missing_reward`, or else those are left out with a warning.

        Returns:
            The log. Its `extras` have each decision's `id` and `policy_version`, and any `time`,
            `unit`, metrics and kept columns. Decisions whose window is open are left out.
        """
        default = None if unreported is None else as_outcome("unreported", unreported)
        if (journalled := self._journal.read(Waiting(missing_reward=default))) is None:
            raise ValueError("no reward has been reported yet, so the log would be empty")
        log, usable, notes = journalled.settled()
        if journalled.waiting.window is None:
            if not usable.any():
                raise ValueError("no reward has been reported yet, so the log would be empty")
            if usable.all() and not header_of(log).roles.metrics:
                return log
        log = only_usable(log, usable, notes)
        for note in notes:
            if NO_REWARD_YET in note:
                warnings.warn(note, stacklevel=2)
        return log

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
        decider._rng = _stream(entropy, _LOADED, journal.count("decisions"))
        decider._start(journal)
        schooling = schooling_of(agent_or_policy, journal, anew=True)
        if saved.state is not None:
            cast(Stateful, agent_or_policy).set_state(saved.state)
            schooling.learned = saved.learned
            remember(agent_or_policy, journal.run_id, journal.latest_settled(saved.learned))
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

    def _serve(
        self, agent: PolicyLike, wish: Wish, version: str | None, before: Version | None = None
    ) -> None:
        with self._journal.lock:
            journal, schooling = self._journal, schooling_of(agent, self._journal)
            name = version or schooling.identity.name
            if before is not None:
                called = journal.name_for(name, schooling.identity.digest)
                for earlier in reversed(journal.versions().values()):
                    if earlier.name == called:
                        before = rolled_back(before, earlier, agent)
                        break
                wish = wish.after(before, agent, journal.has_tables_of_candidates())
            self._service, self._version = Service(agent, journal, wish, name, schooling), version

    def _count_held_reward(self) -> None:
        self._held += 1
        if self._held != _HELD_BEFORE_WARNING:
            return
        waiting = self._journal.waiting()
        settles_all = waiting.window is not None and waiting.missing_reward is not None
        if not settles_all and not isinstance(self._service.agent, Uniform):
            warnings.warn(
                "The agent is not learning from the latest rewards, which may be the successes "
                "alone: none is 0, and other decisions have no reward. Report the failures too, or "
                'give the Decider both a window and a missing reward, as in window="1h", '
                "missing_reward=0.",
                stacklevel=3,
            )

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
        return None if time is None else as_time(time, self._kind_of_times())[0]

    def _require_time(self, time: Time | None, clock: int | None, waiting: Waiting) -> None:
        if time is None and clock is not None and self._kind_of_times() == NUMBERS:
            raise ValueError("the times so far are numbers, so each decision needs its `time`")
        if waiting.window is not None:
            require_unit(waiting, dated=time is None or as_time(time, self._times)[1] == DATES)

    def _kind_of_times(self) -> str | None:
        if self._times is None:
            self._times = cast(str | None, self._journal.setting("times"))
        return self._times

    def _decision(self, id: Key) -> StoredDecision:
        if (decision := self._journal.find(id)) is None:
            raise ValueError(f"there is no decision with the id {shown(id)}")
        return decision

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


def _as_reward(name: str, value: object, agent: object) -> float:
    """One that the agent says it cannot learn from is refused before it is stored."""
    reward = as_outcome(name, value)
    low, high = getattr(agent, "reward_range", (reward, reward))
    if not low <= reward <= high:
        raise ValueError(
            f"{type(agent).__name__} needs rewards in [{low:g}, {high:g}], "
            f"not a {name} of {reward:g}"
        )
    return reward


def _require_servable(agent: object, version: object) -> None:
    if not callable(getattr(agent, "probabilities", None)):
        raise ValueError(f"{type(agent).__name__} has no `probabilities` method")
    if not isinstance(version, str | None):
        raise ValueError(f"version must be text, not {version!r:.60}")
    as_text("version", version or "")

"""Live use: one decision at a time, with rewards that arrive later."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self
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
from reweigh.io.ingest.late_rewards.journal import read_journal
from reweigh.io.ingest.late_rewards.window import RewardWindow, Window, only_usable
from reweigh.io.legacy import upgraded_decider
from reweigh.io.stored.archive import blamed_on, read_archive, write_archive
from reweigh.io.stored.journal_database import JournalDatabase
from reweigh.io.stored.journal_file import DATES, NUMBERS, Key, StoredDecision, Version
from reweigh.online.serving.calls import (
    Context,
    GivenContext,
    Time,
    as_key,
    as_metrics,
    as_outcome,
    as_text,
    as_time,
)
from reweigh.online.serving.journal import Journal
from reweigh.online.serving.served import Names, ServedPolicy, Situation
from reweigh.online.serving.training import progress_of, restore, state_of
from reweigh.policy.adapt import Chooser, adapt, is_sb3
from reweigh.protocols import PolicyLike

FORMAT_VERSION = 3  # of the file of `save`, as of the journal in it
_HELD_BEFORE_WARNING = 10  # reports in a row
_NOTHING_REPORTED = "no reward has been reported yet, so the log would be empty"
_LATER_SESSION, _LOADED = 2, 3  # a seed's streams 0 and 1 are those of `spawn_streams`


class Decision(NamedTuple):
    """What `Decider.decide` returns.

    Attributes:
        id: What to report the reward under.
        action: The label of the action to take, or the amount.
        probability: The chance that this action had, or the amount's density.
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
        self._seed, names = whole_number("seed", seed), Names.of(action_labels, feature_names)
        agent = _servable(agent_or_policy, version)
        if missing_reward is not None:
            missing_reward = _as_reward("missing_reward", missing_reward, agent)
        asked, self._rng = RewardWindow.of(window, missing_reward), spawn_streams(seed)[1]
        self._held = 0  # reports since the agent last learned
        self._process: int | None = None  # whose session it is
        self._database = JournalDatabase(journal)
        with self._database.lock:
            self._journal = Journal(self._database)
            self._served = ServedPolicy(agent, self._journal, names, version)
            self._journal.set_window(asked)

    @property
    def pending(self) -> list[Key]:
        """The ids of decisions that still wait for a reward, oldest first."""
        with self._database.lock:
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
                not features become kept columns of the log. A value may be a number, a text, a
                date or a list.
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
        given = GivenContext(context, self._served.features)
        with self._database.lock:
            self._served = self._served.current()
            served, journal = self._served, self._journal
            moment, kind = self._moment(time)
            request = served.request(given, mask, offer, moment)
            if key is not None and (earlier := journal.find(key)):
                return self._repeated(earlier, request, moment, who)
            window, clock = journal.window(), journal.clock()
            if (now := clock if moment is None else moment) is not None:
                _require_time(kind, journal.kind_of_times(), window)
                journal.advance(now)
            request, chances = served.distribution(request)
            if now is not None and (settled := journal.kind_of_times(kind)) != kind:
                moment, kind = self._moment(time)  # another process was quicker with its first
                _require_time(kind, settled, window)
            if self._process != os.getpid():
                self._begin_session()
            action = _drawn(served.version, chances, self._rng.random())
            stored = StoredDecision(
                number=0,
                id=journal.next_id() if key is None else key,
                version=served.number,
                time=moment,
                unit=who,
                context=request.row.numbers.tobytes(),
                texts=json.dumps(request.row.texts) if request.row.texts else None,
                kept=json.dumps(request.kept) if request.kept else None,
                mask=None if request.allowed is None else request.allowed.tobytes(),
                candidates=request.stored_candidates,
                action=action,
                probabilities=chances.astype("<f8", copy=False).tobytes(),
                learned=None if served.trainer is None else served.progress.learned,
                clock=clock,
            )
            while earlier := journal.add_decision(stored):
                if key is not None:  # another process was quicker with the same id
                    return self._repeated(earlier, request, moment, who)
                stored = stored._replace(id=journal.next_id())  # a caller has used this one
            version = served.version
            return Decision(stored.id, request.label(action, version), stored.propensity(version))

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
        with self._database.lock:
            self._served = self._served.current()
            served, journal = self._served, self._journal
            if (decision := journal.find(key)) is None:
                raise ValueError(f"there is no decision with the id {shown(key)}")
            moment, _ = self._moment(time)
            served.register()
            own = decision.version == served.number
            paid = _as_reward("reward", reward, served.agent if own else None)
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
            if served.trainer is not None:
                learned = served.progress.learned
                served.trainer.catch_up()
                if served.progress.learned > learned:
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
        agent, names = _servable(agent_or_policy, version), Names.of(action_labels, feature_names)
        with self._database.lock:
            self._served = ServedPolicy(agent, self._journal, names, version, self._served)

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
        with self._database.reading() as opened:
            contents = read_journal(*opened, RewardWindow(missing_reward=default))
        if contents is None:
            raise ValueError(_NOTHING_REPORTED)
        log, usable, notes, left_out = contents.settled()
        if contents.window.text is None:
            if not usable.any():
                raise ValueError(_NOTHING_REPORTED)
            if usable.all() and not header_of(log).roles.metrics:
                return log
        log = only_usable(log, usable, notes)
        if left_out:
            warnings.warn(left_out, stacklevel=2)
        return log

    def save(self, path: PathLike) -> None:
        """Store the decisions, pending ones too, and what the agent has learned.

        Args:
            path: The file, which `Decider.load` opens. A journal needs no saving.
        """
        if Path(path).resolve() == self._database.path:
            raise ValueError(f"{path} is the journal, which needs no saving")
        with self._database.lock:
            served = self._served
            content = {
                "agent": served.agent.name,
                "agent_state": state_of(served.agent),
                "learned": served.progress.learned,
                "version": served.given_name,
                "action_labels": served.names.labels,
                "feature_names": served.names.features,
                "journal": self._database.image(),
            }
            write_archive(path, "decider", FORMAT_VERSION, content)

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
        saved = read_archive(path, "decider", FORMAT_VERSION)
        if saved.get("agent") != (kind := adapt(agent_or_policy).name):
            raise ValueError(f"{path} was saved with a {saved.get('agent')}, not a {kind}")
        with blamed_on(path, "decider"):
            saved = upgraded_decider(saved)
            names = Names.of(saved["action_labels"], saved["feature_names"])
            state, learned, version = saved["agent_state"], saved["learned"], saved.get("version")
            database = JournalDatabase(None, saved.pop("journal"))
        decider, agent = cls(agent_or_policy, seed=0), adapt(agent_or_policy)
        entropy = None if seed is None else whole_number("seed", seed)
        with database.lock:
            journal = Journal(database)
            journal.branch_ids()
            if state is not None and agent.is_stateful:
                restore(agent, progress_of(agent, database.run_id), learned, state)
                remember(agent_or_policy, database.run_id, journal.latest_settled(learned))
            decider._rng = _stream(entropy, _LOADED, database.last_number("decisions"))
            decider._database, decider._journal = database, journal
            decider._served = ServedPolicy(agent, journal, names, version)
        return decider

    def close(self) -> None:
        """Let go of the journal's file. Nothing is lost without this, and `with` calls it."""
        with self._database.lock:
            self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _count_held_reward(self) -> None:
        self._held += 1
        if self._held != _HELD_BEFORE_WARNING or self._journal.window().settles_all:
            return
        if not isinstance(self._served.agent.source, Uniform):
            warnings.warn(
                "The agent is not learning from the latest rewards, which may be the successes "
                "alone: none is 0, and other decisions have no reward. Report the failures too, or "
                'give the Decider both a window and a missing reward, as in window="1h", '
                "missing_reward=0.",
                stacklevel=3,
            )

    def _begin_session(self) -> None:
        """On a journal, each Decider and each fork of one has its own draws and its own ids."""
        if self._database.path is not None:
            session, first = self._journal.begin_session(), spawn_streams(self._seed)[1]
            self._rng = _stream(self._seed, _LATER_SESSION, session) if session else first
        self._process = os.getpid()

    def _moment(self, time: Time | None) -> tuple[float | None, str]:
        """The time as it is stored, and its kind. The clock's own times are dates."""
        return (None, DATES) if time is None else as_time(time, self._journal.kind_of_times())

    def _repeated(
        self, earlier: StoredDecision, request: Situation, time: float | None, unit: Key | None
    ) -> Decision:
        version = self._journal.versions()[earlier.version]
        other = self._served.difference(request, earlier, version)
        if str(unit) != str(earlier.unit):
            other = "unit"
        elif time not in (None, earlier.time):
            other = "time"
        if other:
            raise ValueError(
                f"the id {shown(earlier.id)} already names a decision that differs in its {other}"
            )
        return Decision(
            earlier.id, request.label(earlier.action, version), earlier.propensity(version)
        )


def _drawn(version: Version, chances: np.ndarray, uniform: float) -> float:
    """The action, as it is stored."""
    if version.grid is None:
        return draw_action(chances[0], uniform)
    amount = version.grid.play(chances, np.array([uniform]))[1].item()
    return int(amount) if amount.is_integer() and abs(amount) < 2**63 else amount


def _stream(seed: int | None, *key: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def _servable(agent: object, version: object) -> Chooser:
    if not (is_sb3(agent) or (isinstance(agent, PolicyLike) and callable(agent.probabilities))):
        raise ValueError(f"{type(agent).__name__} has no `probabilities` method")
    if not isinstance(version, str | None):
        raise ValueError(f"version must be text, not {version!r:.60}")
    as_text("version", version or "")
    return adapt(agent)


def _as_reward(name: str, value: object, agent: Chooser | None) -> float:
    """One that the agent says it cannot learn from is refused before it is stored."""
    reward = as_outcome(name, value)
    if agent is not None and agent.reward_range is not None:
        low, high = agent.reward_range
        if not low <= reward <= high:
            raise ValueError(
                f"{agent.name} needs rewards in [{low:g}, {high:g}], not a {name} of {reward:g}"
            )
    return reward


def _require_time(kind: str, earlier: str | None, window: RewardWindow) -> None:
    if (kind, earlier) == (DATES, NUMBERS):
        raise ValueError("the times so far are numbers, so each decision needs its `time`")
    window.require_unit(kind == DATES)

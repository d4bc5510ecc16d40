"""An agent or a policy that is being served: its actions and features, and its answer to a call."""

import json
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.labels import Label, as_labels, label_text, listed, name_key, refuse_repeats
from reweigh.agents import Deployed
from reweigh.data.candidates import Candidates
from reweigh.data.columns import default_names
from reweigh.data.kernel import goes_by_place, is_built_in, warm_starts
from reweigh.data.offers import GivenCandidates, OfferNames, is_table, one_offer
from reweigh.data.rounds import Header
from reweigh.io.stored.journal_file import NUMBER, StoredDecision, Version
from reweigh.models.features import NumberFeature
from reweigh.online.serving.calls import (
    Cell,
    ContextRow,
    GivenContext,
    allowed_actions,
    described_offer,
    require_storable,
    typed_row,
)
from reweigh.online.serving.journal import Journal
from reweigh.online.serving.training import Trainer, learns, progress_of
from reweigh.policy.adapt import Chooser, adapt
from reweigh.policy.learned import LearnedPolicy

Offer = GivenCandidates | Iterable[Label] | None


class Names(NamedTuple):
    """The actions and the features, as far as they are known."""

    labels: tuple[Label, ...] | None
    features: tuple[str, ...] | None

    @classmethod
    def of(cls, labels: Sequence[Label] | None, features: Sequence[str] | None) -> "Names":
        names = None if features is None else tuple(map(str, features))
        refuse_repeats("feature name", names or ())
        actions = None if labels is None else as_labels(labels)
        require_storable("a name", (*(actions or ()), *(names or ())))
        return cls(actions, names)

    def completed_by(self, other: "Names") -> "Names":
        features = other.features if self.features is None else self.features
        return Names(self.labels or other.labels, features)


class Situation(NamedTuple):
    """What a decision is about, in the places of one version."""

    cells: Sequence[Cell]
    row: ContextRow
    new_kinds: dict[str, str]  # of the features whose kind this row would settle
    kept: dict[str, Cell]
    allowed: np.ndarray | None
    offered: list[Label] | list[Document] | None
    offers: Candidates | None = None  # if `offered` is a table
    time: float | None = None  # if the caller gave one

    @property
    def stored_candidates(self) -> str | None:
        return None if self.offered is None else json.dumps(self.offered)

    def label(self, action: float, version: Version) -> Label:
        """Or the amount."""
        labels = version.labels if self.offers is None else self.offers.catalogue.labels
        return float(action) if version.grid else labels[int(action)]


class ServedPolicy:
    """It is registered in the journal as a version, as soon as its names are known."""

    def __init__(
        self,
        agent: Chooser,
        journal: Journal,
        stated: Names,
        given_name: str | None,
        replaced: "ServedPolicy | None" = None,
    ) -> None:
        self.agent, self._journal, self.given_name = agent, journal, given_name
        self.progress = progress_of(agent, journal.database.run_id)
        self._policy = agent.source.policy if isinstance(agent.source, Deployed) else agent.source
        # A policy may read its log's own time, which is no feature here either.
        learned = self._policy if isinstance(self._policy, LearnedPolicy) else None
        self._times = () if learned is None else tuple(learned.featurizer.contexts.times)
        read = agent.feature_names and [n for n in agent.feature_names if n not in self._times]
        self._grid = grid = agent.grid and agent.grid.finer
        if grid and stated.labels not in (None, grid.labels):
            raise ValueError(f"{agent.name} plays amounts {grid}, which take no action_labels")
        self._own = Names.of(grid.labels if grid else agent.action_labels, read)
        self._is_built_in, self._warm_starts = False, warm_starts(agent.source)
        self._identity, former = self.progress.identity, self.progress.identity.former
        if former and journal.has_version(former.name, former.digest):
            self._identity = former
        self._name = given_name or self._identity.name
        self._stated, self._replaced = stated, None
        if replaced and replaced.number:
            self._replaced = replaced.version
        elif replaced:
            self._stated = stated.completed_by(replaced.names)
        self._kinds: dict[str, str] = {}
        self.number: int = 0  # until it is registered
        self.version: Version = Version(self._name, (), ())
        self.trainer: Trainer | None = None
        self.register()

    @property
    def names(self) -> Names:
        return Names(self.version.labels, self.version.features) if self.number else self._stated

    @property
    def features(self) -> tuple[str, ...]:
        """As far as they are known."""
        return self.names.completed_by(self._own).features or ()

    def current(self) -> "ServedPolicy":
        """An agent that is warm-started while in service is a new version from then on."""
        if warm_starts(source := self.agent.source) == self._warm_starts:
            return self
        return ServedPolicy(adapt(source), self._journal, Names(None, None), self.given_name, self)

    def register(self, first: Names | None = None) -> None:
        """Once, with the names that are stated, the agent's, the journal's, or a `first` call's."""
        if self.number:
            return
        journal, first = self._journal, first or self._stated.completed_by(self._own)
        if None in first and not journal.versions():
            return
        self.number, version = journal.register(
            self._name,
            self._identity.digest,
            lambda name: self._fitting(self._version(name, first)),
        )
        if version.name != self._name:
            warnings.warn(
                f"{self._name!r} is the name of another policy in this journal, so this one is "
                f"called {version.name!r}",
                stacklevel=1,
            )
        self._use(version)
        self._kinds |= journal.kinds_of_features(_numeric_features(self._policy))
        if learns(self.agent):
            self.trainer = Trainer(self.agent, self.progress, journal, self.number, self._kinds)

    def request(
        self, context: GivenContext, mask: object, candidates: Offer, moment: float | None
    ) -> Situation:
        self.register()
        if not self.number:
            labels, features = self._stated.completed_by(self._own)
            features = context.names if features is None else features
            labels = labels or self._numbered_actions(context, candidates, features)
            self._use(self._fitting(Version(self._name, labels, features, self._grid)))
            self._ask(self._request(context, mask, candidates))  # a call that fails settles nothing
            self.register(Names(labels, features))
        request = self._request(context, mask, candidates)
        return request._replace(time=moment) if self._times else request

    def distribution(self, request: Situation) -> tuple[Situation, np.ndarray]:
        """g_t of shape (1, K), from all rewards so far, and the request with its settled types."""
        if self.trainer is not None:
            self.trainer.catch_up()
        given = self._ask(request)
        if request.new_kinds:
            self._kinds |= self._journal.kinds_of_features(request.new_kinds)
            if not request.new_kinds.items() <= self._kinds.items():  # another process was quicker
                row, _ = typed_row(request.cells, self.version.features, self._kinds)
                given = self._ask(request := request._replace(row=row))
        return request, given

    def difference(self, request: Situation, stored: StoredDecision, theirs: Version) -> str | None:
        """In what an earlier decision, perhaps by another version, differs from this request."""
        ours = self.version
        before = ContextRow.of(stored).by_name(theirs.features) | json.loads(stored.kept or "{}")
        now = request.row.by_name(ours.features) | request.kept
        self._kinds |= self._journal.kinds_of_features({})
        for name in before.keys() | now.keys():
            pair: list[object] = [before.get(name), now.get(name)]
            if name in self._kinds:
                rows = (typed_row([side.get(name)], [name], self._kinds) for side in (before, now))
                pair = [row.by_name([name]) for row, _ in rows]
            if pair[0] != pair[1]:
                return "context"
        if stored.candidates != request.stored_candidates:
            return "candidates"
        mask = None if stored.mask is None else np.frombuffer(stored.mask, bool)
        shared = {*map(label_text, theirs.labels)} & {*map(label_text, ours.labels)}
        if _forbidden(theirs, mask) & shared != _forbidden(ours, request.allowed) & shared:
            return "mask"
        return None

    def _version(self, name: str, first: Names) -> Version:
        """What is unsaid stays in its place, so that masks and lists mean what they did."""
        if not (versions := [*self._journal.versions().values()]):
            assert first.labels is not None and first.features is not None
            return Version(name, first.labels, first.features, self._grid)
        own, stated = self._own, self._stated
        namesakes = [version for version in versions if version.name == name]
        _, labels, features, grid = self._replaced or (namesakes or versions)[-1]
        if (grid and grid.ends) != (self._grid and self._grid.ends):
            so_far, now = (f"amounts {g}" if g else "a set of actions" for g in (grid, self._grid))
            raise ValueError(
                f"the decisions so far are among {so_far}, and {self.agent.name} plays {now}. "
                "Another bandit needs another journal"
            )
        if namesakes:  # an agent that knows them only by place gets back those that it had
            labels = namesakes[-1].labels if own.labels is None else labels
            features = namesakes[-1].features if own.features is None else features
        labels = self._grid.labels if self._grid else labels
        # Decisions with tables of candidates name their own actions, so the labels stay.
        by_table = self._journal.has_tables()
        own_labels = () if by_table else own.labels or ()
        texts, keys = {*map(label_text, labels)}, {*map(name_key, features)}
        if (new := stated.labels or own_labels) and texts.isdisjoint(map(label_text, new)):
            raise ValueError(
                f"the actions so far are {listed(labels, 10)}, and none of "
                f"{listed(new, 10)} is among them. Another bandit needs another journal"
            )
        labels = stated.labels or (*labels, *(a for a in own_labels if label_text(a) not in texts))
        if stated.features is not None:
            features = stated.features
        elif own.features and features != default_names(len(own.features)):  # or else by position
            features = (*features, *(n for n in own.features if name_key(n) not in keys))
        count = self.agent.n_actions
        if not by_table and own.labels is None and count not in (None, len(labels)):
            raise ValueError(
                f"this {self.agent.name} has {count} actions, but they are "
                f"{listed(labels, 10)}. If they have changed, pass action_labels"
            )
        return Version(name, labels, features, self._grid)

    def _fitting(self, version: Version) -> Version:
        """A warm-started agent must have these very actions, though it may be in another order."""
        source, header = self.agent.source, Header(version.labels, self._own.features or (), "")
        in_order = goes_by_place(source, header, "the Decider")
        self._is_built_in = in_order and is_built_in(source)
        return version

    def _use(self, version: Version) -> None:
        """A context must have the features that the agent reads. By position, that is all."""
        self.version, self._needed = version, version.features
        if self._own.features is not None:
            read = {*map(name_key, self._own.features)}
            if read <= {*map(name_key, version.features)}:
                self._needed = tuple(name for name in version.features if name_key(name) in read)

    def _request(self, context: GivenContext, mask: object, candidates: Offer) -> Situation:
        if self._grid and not (mask is None and candidates is None):
            raise ValueError(f"{self.agent.name} plays amounts, which take no mask or candidates")
        cells, kept = context.split(self.version.features, self._needed)
        row, kinds = typed_row(cells, self.version.features, self._kinds)
        table = None
        if candidates is not None and self.agent.takes_candidates:
            policy = self._policy
            names = policy.offer_names if isinstance(policy, LearnedPolicy) else OfferNames()
            table = described_offer(candidates, mask, names)
        self._journal.require_like_the_others(table is not None)
        if table is not None:
            return Situation(cells, row, kinds, kept, None, table, one_offer(table))
        labels = cast(Iterable[Label] | None, candidates)
        return Situation(
            cells, row, kinds, kept, *allowed_actions(self.version.labels, mask, labels)
        )

    def _ask(self, request: Situation) -> np.ndarray:
        agent, offers, (_, labels, features, grid) = self.agent, request.offers, self.version
        row = request.row
        if times := [name for name in self._times if name not in features]:
            now = time.time() if request.time is None else request.time
            cells = [*request.cells, *(request.kept.get(name, now) for name in times)]
            row, _ = typed_row(cells, features := (*features, *times), self._kinds)
        shown = row.shown(features, self._own.features is not None or offers is not None)
        if offers is not None:
            return agent.distribution_to_draw(shown, None, offers.catalogue.labels, offers)
        if self._is_built_in and request.allowed is None:
            # The general checks would take longer than our own agents' arithmetic.
            given = np.asarray(agent.source.probabilities(shown))
            each = given[0].tolist()
            if len(each) == len(labels) and abs(sum(each) - 1) < 1e-13 and max(each) <= 1:
                return given
        if grid is not None:
            return agent.distribution_on(grid, shown)
        return agent.distribution_to_draw(shown, request.allowed, labels)

    def _numbered_actions(
        self, context: GivenContext, candidates: Offer, features: tuple[str, ...]
    ) -> tuple[int, ...]:
        if count := self.agent.n_actions or is_table(candidates):
            return tuple(range(int(count)))  # a table names its own actions
        row, _ = typed_row(context.split(features, features)[0], features, {})
        shown = row.shown(features, self._own.features is not None)
        return tuple(range(np.shape(self.agent.stated(shown, None))[-1]))


def _forbidden(version: Version, mask: np.ndarray | None) -> set[str]:
    places = () if mask is None else np.flatnonzero(~mask).tolist()
    return {label_text(version.labels[place]) for place in places}


def _numeric_features(policy: object) -> dict[str, str]:
    """Those that a learned policy reads as numbers, however they are sent."""
    features = policy.featurizer.contexts.features if isinstance(policy, LearnedPolicy) else ()
    return {feature.name: NUMBER for feature in features if isinstance(feature, NumberFeature)}

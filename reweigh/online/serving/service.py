"""One agent or policy in service on a journal: it makes each decision's row, and checks repeats."""

import json
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import numpy as np

from reweigh._support.labels import Label, label_text, listed, name_key
from reweigh._support.strict_json import Document
from reweigh.agents import Deployed
from reweigh.data.candidates import Candidates
from reweigh.data.kernel import kernel_of
from reweigh.data.offers import GivenCandidates, OfferNames, is_table, one_offer
from reweigh.io.stored.journal_file import Version
from reweigh.models.featurizer import NumberFeature
from reweigh.online.serving.arguments import allowed_actions, described_offer
from reweigh.online.serving.contexts import NUMBER, Cell, ContextRow, GivenContext, typed_row
from reweigh.online.serving.journal import Journal
from reweigh.online.serving.pupil import Pupil, Schooling
from reweigh.online.serving.records import StoredDecision
from reweigh.online.serving.versions import Wish, learns
from reweigh.policy.adapt import adapt
from reweigh.policy.learned import LearnedPolicy
from reweigh.protocols import AgentLike, PolicyLike


class Call(NamedTuple):
    """What a decision is about."""

    context: GivenContext
    mask: object
    candidates: GivenCandidates | Iterable[Label] | None


class Occasion(NamedTuple):
    """A call, in the places of one version."""

    cells: Sequence[Cell]
    row: ContextRow
    settles: dict[str, str]
    kept: dict[str, Cell]
    allowed: np.ndarray | None
    offered: list[Label] | list[Document] | None
    offers: Candidates | None = None  # if `offered` is a table


class Service:
    """Until the actions and the features are known, it has no version."""

    def __init__(
        self, agent: PolicyLike, journal: Journal, wish: Wish, name: str, schooling: Schooling
    ) -> None:
        self.agent, self.wish, self._journal = agent, wish, journal
        self._name, self.schooling = name, schooling
        self._kinds: dict[str, str] = {}
        self._by_name, self._is_compiled = (
            adapt(agent).feature_names is not None,
            kernel_of(agent) is not None,
        )
        self.number = 0
        self._has_tables: bool | None = None
        self.version: Version | None = None
        self.pupil: Pupil | None = None
        self.settle()

    def settle(self, first: Call | None = None) -> None:
        """Take a version, from what was said, from the journal, or else from the `first` call."""
        wish = self.wish
        if not self._journal.versions():
            labels, features = wish = wish.after(None, self.agent)
            if first is not None:
                features = first.context.names if features is None else features
                labels = labels or self._numbered_actions(first, features)
                # A call that fails must settle nothing.
                self._adopt(Version(self._name, labels, features))
                try:
                    self._ask(self.occasion(first))
                finally:
                    self.version = None
            elif labels is None or features is None:
                return
            wish = Wish(labels, features)
        self.number, version = self._journal.register(
            lambda earlier: self._version(earlier, wish), self.schooling.identity.digest
        )
        if version.name != self._name:
            warnings.warn(
                f"{self._name!r} is the name of another policy in this journal, so this one is "
                f"called {version.name!r}",
                stacklevel=1,
            )
        self._adopt(version)
        self._kinds |= self._journal.settle_kinds(_numeric_features(self.agent))
        if learns(self.agent):
            agent = cast(AgentLike, self.agent)
            self.pupil = Pupil(agent, self.schooling, self._journal, self.number, self._kinds)

    def occasion(self, call: Call) -> Occasion:
        assert self.version is not None
        cells, kept = call.context.split(self.version.features, self._needed)
        row, settles = typed_row(cells, self.version.features, self._kinds)
        table = None
        if call.candidates is not None and adapt(self.agent).takes_candidates:
            served = self.agent.policy if isinstance(self.agent, Deployed) else self.agent
            names = served.offer_names if isinstance(served, LearnedPolicy) else OfferNames()
            table = described_offer(call.candidates, call.mask, names)
        if self._has_tables is None:
            self._has_tables = self._journal.has_tables_of_candidates()
        if self._has_tables not in (None, table is not None):
            raise ValueError(
                f"the decisions so far {'each had a' if self._has_tables else 'had no'} table of "
                "candidates, and one log cannot hold both kinds. Start another journal"
            )
        if table is not None:
            return Occasion(cells, row, settles, kept, None, table, one_offer(table))
        labels = cast(Iterable[Label] | None, call.candidates)
        return Occasion(
            cells, row, settles, kept, *allowed_actions(self.version.labels, call.mask, labels)
        )

    def distribution(self, occasion: Occasion) -> tuple[Occasion, np.ndarray]:
        """g_t of shape (1, K), from all rewards so far, and the occasion with its settled types."""
        assert self.version is not None
        if self.pupil is not None:
            self.pupil.catch_up()
        given = self._ask(occasion)
        if not occasion.settles:
            return occasion, given
        self._kinds |= self._journal.settle_kinds(occasion.settles)
        if occasion.settles.items() <= self._kinds.items():
            return occasion, given
        # Another process has settled them otherwise.
        row, _ = typed_row(occasion.cells, self.version.features, self._kinds)
        return occasion._replace(row=row), self._ask(occasion._replace(row=row))

    def difference(self, occasion: Occasion, stored: StoredDecision) -> str | None:
        """In what an earlier decision, perhaps by another version, differs from this call."""
        assert self.version is not None
        theirs, ours = self._journal.versions()[stored.version], self.version
        before = stored.row.by_name(theirs.features) | json.loads(stored.kept or "{}")
        now = occasion.row.by_name(ours.features) | occasion.kept
        self._kinds |= self._journal.settle_kinds({})
        for name in before.keys() | now.keys():
            pair: list[object] = [before.get(name), now.get(name)]
            if name in self._kinds:
                rows = (typed_row([side.get(name)], [name], self._kinds) for side in (before, now))
                pair = [row.by_name([name]) for row, _ in rows]
            if pair[0] != pair[1]:
                return "context"
        if stored.candidates != (
            None if occasion.offered is None else json.dumps(occasion.offered)
        ):
            return "candidates"
        mask = None if stored.mask is None else np.frombuffer(stored.mask, bool)
        shared = {*map(label_text, theirs.labels)} & {*map(label_text, ours.labels)}
        if _forbidden(theirs, mask) & shared != _forbidden(ours, occasion.allowed) & shared:
            return "mask"
        return None

    def _version(self, earlier: list[Version], wish: Wish) -> Version:
        by_table = self._journal.has_tables_of_candidates()
        name = self._journal.name_for(self._name, self.schooling.identity.digest)
        if earlier:  # perhaps only since this process last looked
            namesakes = [version for version in earlier if version.name == name]
            wish = self.wish.after((namesakes or earlier)[-1], self.agent, by_table)
        assert wish.labels is not None and wish.features is not None
        count = getattr(self.agent, "n_actions", None)
        if (
            earlier
            and not by_table
            and getattr(self.agent, "action_labels", None) is None
            and count not in (None, len(wish.labels))
        ):
            raise ValueError(
                f"this {type(self.agent).__name__} has {count} actions, but they are "
                f"{listed(wish.labels, 10)}. If they have changed, pass action_labels"
            )
        return Version(name, wish.labels, wish.features)

    def _adopt(self, version: Version) -> None:
        self.version, self._needed = version, version.features
        own = getattr(self.agent, "feature_names", None)
        read = {*map(name_key, version.features if own is None else map(str, own))}
        if read <= {*map(name_key, version.features)}:
            self._needed = tuple(name for name in version.features if name_key(name) in read)

    def _ask(self, occasion: Occasion) -> np.ndarray:
        assert self.version is not None
        shown = occasion.row.shown(self.version.features, self._by_name or bool(occasion.offers))
        if offers := occasion.offers:
            return adapt(self.agent).distribution_to_draw(
                shown, None, offers.catalogue.labels, 0, offers
            )
        if self._is_compiled and occasion.allowed is None:
            # The general checks would take longer than our own agents' arithmetic.
            given = np.asarray(self.agent.probabilities(shown))
            row = given[0].tolist()
            if len(row) == len(self.version.labels) and abs(sum(row) - 1) < 1e-13 and max(row) <= 1:
                return given
        return adapt(self.agent).distribution_to_draw(
            shown, occasion.allowed, self.version.labels, 0
        )

    def _numbered_actions(self, first: Call, features: tuple[str, ...]) -> tuple[int, ...]:
        if stated := getattr(self.agent, "n_actions", None) or is_table(first.candidates):
            return tuple(range(int(stated)))  # a table names its own actions
        row, _ = typed_row(first.context.split(features, features)[0], features, {})
        shown = row.shown(features, self._by_name)
        return tuple(range(np.shape(self.agent.probabilities(shown))[-1]))


def _forbidden(version: Version, mask: np.ndarray | None) -> set[str]:
    places = () if mask is None else np.flatnonzero(~mask).tolist()
    return {label_text(version.labels[place]) for place in places}


def _numeric_features(agent: object) -> dict[str, str]:
    """Those that a learned policy reads as numbers, however they are sent."""
    policy = agent.policy if isinstance(agent, Deployed) else agent
    features = policy.featurizer.contexts.features if isinstance(policy, LearnedPolicy) else ()
    return {feature.name: NUMBER for feature in features if isinstance(feature, NumberFeature)}

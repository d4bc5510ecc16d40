"""What a log is made of: a header, and blocks of rounds as plain arrays."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import NamedTuple, Protocol

import numpy as np

from reweigh._support.documents import Document, fingerprint
from reweigh._support.labels import Label, as_labels, label_text
from reweigh.data.amounts import Grid
from reweigh.data.candidates import Candidates, Catalogue
from reweigh.data.extras import Extras, Roles


class RowLookup(Protocol):
    """An array of row numbers, or what stands for one that would be too long."""

    def __getitem__(self, places: np.ndarray, /) -> np.ndarray: ...


class FileRows(NamedTuple):
    """Files whose rows are numbered end to end."""

    names: Sequence[str]
    starts: Sequence[int]  # and, last, the end

    def locate(self, row: int) -> tuple[str, int]:
        index = bisect_right(self.starts, row) - 1
        return self.names[index], row - self.starts[index]

    def place(self, row: int) -> str:
        return "{}, row {}".format(*self.locate(row))


class Numbering(NamedTuple):
    """The user's numbers for a run's rounds from `first` on: these `rows`, or else 0, 1, 2, ..."""

    run_id: str
    first: int
    rows: RowLookup | None = None
    files: FileRows | None = None  # that those rows are in


@dataclass(frozen=True)
class Header:
    """What every slice of a log shares."""

    action_labels: tuple[Label, ...]
    feature_names: tuple[str, ...]
    run_id: str
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    named_contexts: bool = False  # whether `log.contexts` is Columns and not an array
    shared_draws: bool = False
    warnings: tuple[str, ...] = ()
    roles: Roles = field(default_factory=Roles)
    reward_name: str = "reward"
    one_hot_by_position: bool = False  # as its env showed categories to agents that know no names
    position: str | None = None  # the feature that says which slot a round filled
    offered: str | None = None  # the column that listed each round's offer
    action_name: str | None = None  # what a table of candidates may call its column of actions
    catalogue: Catalogue | None = None
    # Where offers are a small part of the catalogue, the rounds' actions, masks and probabilities
    # go by place in the offer, of which there are so many. Otherwise place i is action i.
    offer_size: int | None = None
    numbering: Numbering | None = field(default=None, compare=False)  # not stored
    unvouched: tuple[str, ...] = ()  # features that nobody has said were known before the action
    notes: tuple[str, ...] = ()  # what the reader did that was to be expected
    faults: Mapping[str, str] = field(default_factory=dict)  # they bar a verdict; by their subject
    growing: bool = False  # whether it is from a live system, and so will be looked at again
    count: str | None = None  # the column by which each row was made into several rounds
    assignment: str | None = None  # what was said in place of logged propensities, as "shares"
    # If the propensities are estimates: by action, the least that counts as a real chance.
    least_chances: Mapping[str, float] = field(default_factory=dict)
    kinds: Mapping[str, str] = field(default_factory=dict)  # as stated, of any features
    grid: Grid | None = None  # if the actions are amounts; `action_labels` then name its places
    shows_places: bool = False  # whether a log's methods give those, and not amounts; not stored

    @property
    def estimated(self) -> bool:
        return bool(self.least_chances)

    @property
    def concerns(self) -> tuple[str, ...]:
        """The warnings that were not to be expected."""
        return tuple(warning for warning in self.warnings if warning not in self.notes)

    @property
    def width(self) -> int:
        """The columns of the rounds' masks and probabilities."""
        return self.offer_size or len(self.action_labels)

    @property
    def true_labels(self) -> tuple[Label, ...]:
        """The actions' names, also in a view whose `action_labels` name the places."""
        return self.action_labels if self.catalogue is None else self.catalogue.labels

    @property
    def described_actions(self) -> Catalogue | None:
        """The catalogue, unless a model for each label serves: few actions, without features."""
        if self.grid is not None:
            return self.grid.catalogue
        if self.catalogue is None or not (self.offer_size or self.catalogue.features.names):
            return None
        return self.catalogue

    def inheriting(self, sources: Sequence["Header"]) -> "Header":
        """With what holds for a log if it holds for any of the logs that it was made of."""
        headers = [*sources, self]
        return replace(
            self,
            shared_draws=any(each.shared_draws for each in headers),
            growing=any(each.growing for each in headers),
            notes=tuple(dict.fromkeys(note for each in headers for note in each.notes)),
            faults={subject: fault for each in headers for subject, fault in each.faults.items()},
            least_chances={a: p for each in headers for a, p in each.least_chances.items()},
            kinds={name: kind for each in headers for name, kind in each.kinds.items()},
            count=next(filter(None, (each.count for each in headers)), None),
            assignment=self.assignment if len({h.assignment for h in headers}) == 1 else None,
            offered=next(filter(None, (each.offered for each in (self, *sources))), None),
        )

    def to_json(self) -> Document:
        """Without the catalogue, which is arrays."""
        stored = vars(self) | {"catalogue": None, "roles": asdict(self.roles)}
        for name in ("numbering", "shows_places", "grid"):
            del stored[name]
        return stored | ({"grid": self.grid.state()} if self.grid else {})

    @classmethod
    def from_json(cls, stored: Document) -> "Header":
        """A field that is absent has its default."""
        known = _with_tuples({f.name: stored[f.name] for f in fields(cls) if f.name in stored})
        return replace(
            cls(**known),
            action_labels=as_labels(stored["action_labels"]),
            categories=_with_tuples(stored["categories"]),
            roles=Roles(**_with_tuples(stored.get("roles", {}))),
            grid=Grid.from_state(stored["grid"]) if "grid" in stored else None,
        )


def _with_tuples(stored: Document) -> Document:
    return {key: tuple(item) if isinstance(item, list) else item for key, item in stored.items()}


class Rounds(NamedTuple):
    contexts: np.ndarray  # (n, p) float64, laid out as `Columns.matrix`
    actions: np.ndarray  # int64
    rewards: np.ndarray
    propensities: np.ndarray
    batches: np.ndarray  # int64, never decreasing
    probabilities: np.ndarray | None = None
    masks: np.ndarray | None = None
    regrets: np.ndarray | None = None
    source_rows: np.ndarray | None = None  # where each round stood, if the reader sorted them
    offers: np.ndarray | None = None  # the catalogue's row in each place, unless that is its number
    amounts: np.ndarray | None = None  # on a grid, what the actions and propensities stand for
    densities: np.ndarray | None = None
    extras: Extras = {}  # noqa: RUF012

    @property
    def size(self) -> int:
        return len(self.actions)

    def arrays(self) -> dict[str, np.ndarray]:
        """Those that are present, by field, without the extras."""
        pairs = zip(self._fields[:-1], self[:-1], strict=True)
        return {name: part for name, part in pairs if part is not None}

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> "Rounds":
        """With every array changed, the extras too."""
        extras = {name: change(column) for name, column in self.extras.items()}
        return Rounds._make([*(None if p is None else change(p) for p in self[:-1]), extras])

    def without_choices(self) -> "Rounds":
        return self._replace(extras={n: c for n, c in self.extras.items() if c.ndim == 1})

    def cut(self, start: int, stop: int) -> "Rounds":
        return self.take(slice(start, stop))

    def take(self, rows: np.ndarray | slice) -> "Rounds":
        if isinstance(rows, np.ndarray) and rows.dtype != bool:  # several times as fast as indexing
            return self.map(lambda column: column.take(rows, axis=0))
        return self.map(lambda column: column[rows])


def join_rounds(blocks: Sequence[Rounds]) -> Rounds:
    """The blocks must have the same extras. An optional array that one lacks is left out."""
    if len(blocks) == 1:
        return blocks[0]
    if widths := {block.masks.shape[1] for block in blocks if block.masks is not None}:
        everything = np.ones((max(block.size for block in blocks), widths.pop()), dtype=bool)
        blocks = [
            block._replace(masks=everything[: block.size]) if block.masks is None else block
            for block in blocks
        ]
    *arrays, extras = zip(*blocks, strict=True)
    joined = [None if any(p is None for p in parts) else np.concatenate(parts) for parts in arrays]
    columns = {name: np.concatenate([each[name] for each in extras]) for name in extras[0]}
    return Rounds._make([*joined, columns])


def pieces_between(ends: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Each piece that holds some of those rounds, with its own rows of them."""
    for number in range(bisect_right(ends, start) - 1, bisect_left(ends, stop)):
        first, last = max(start, ends[number]), min(stop, ends[number + 1])
        if first < last:
            yield number, first - ends[number], last - ends[number]


def read_blocks(
    block: Callable[[int], Rounds], ends: Sequence[int], start: int, stop: int
) -> Rounds:
    """Those rounds, where block i holds the rounds from `ends[i]` to `ends[i + 1]`."""
    # If there are none, any block shows which arrays there are, and a writer has the last at hand.
    pieces = [*pieces_between(ends, start, stop)] or [(len(ends) - 2, 0, 0)]
    return join_rounds([block(number).cut(first, last) for number, first, last in pieces])


def played_actions(header: Header, rounds: Rounds) -> np.ndarray:
    """As indices into the header's `true_labels`."""
    if header.offer_size is None:
        return rounds.actions
    assert header.catalogue is not None and rounds.offers is not None
    return header.catalogue.actions[rounds.offers[np.arange(rounds.size), rounds.actions]]


def labelled_columns(
    header: Header, rounds: Rounds, matrix: np.ndarray | None
) -> np.ndarray | None:
    """From a column for each place to a column for each action."""
    if matrix is None or header.offer_size is None:
        return matrix
    assert header.catalogue is not None and rounds.offers is not None
    return Candidates(header.catalogue, rounds.offers).by_label(matrix)


def as_written(header: Header, rounds: Rounds) -> Rounds:
    """With the actions and the propensities that users see, and not those of places."""
    if rounds.amounts is None or rounds.densities is None:
        return rounds._replace(actions=played_actions(header, rounds))
    return rounds._replace(actions=rounds.amounts, propensities=rounds.densities)


def column_names(header: Header, sample: Rounds) -> dict[str, list[str]]:
    """What each array's columns are called in a table. A name that is taken gets `_` appended."""
    places = [f"place_{place + 1}" for place in range(header.offer_size or 0)]
    labels = places or [label_text(label) for label in header.action_labels]
    wanted = {
        "actions": ["action"],
        "rewards": ["reward"],
        "propensities": ["propensity"],
        "batches": ["batch"],
        "regrets": ["regret"],
        "probabilities": [f"prob_{label}" for label in labels],
        "masks": [f"allowed_{label}" for label in labels],
        "offers": [f"candidate_{label}" for label in labels],
        "extras": list(header.roles.names),
        "contexts": list(header.feature_names),
    }
    taken = {"", "file_row_number"}

    def claim(name: str) -> str:
        name = name.replace("\0", "")
        while name.lower() in taken:
            name += "_"
        taken.add(name.lower())
        return name

    return {
        part: [claim(name) for name in names]
        for part, names in wanted.items()
        if part == "extras" or part in sample.arrays()
    }


def content_id(opening: Rounds, total: int) -> str:
    """The identity of an imported log, from its length and its first 4,096 rounds."""
    first = opening.cut(0, 4096)
    return fingerprint(total, first.contexts, first.actions, first.rewards, first.propensities)

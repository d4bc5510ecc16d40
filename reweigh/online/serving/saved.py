"""The file of `Decider.save`: a journal and the agent's state, or in version 1 plain arrays."""

import json
import secrets
from typing import NamedTuple

import numpy as np

from reweigh._support.digests import fingerprint
from reweigh._support.files import PathLike, scratch_folder
from reweigh._support.strict_json import Document
from reweigh.data.columns import Columns
from reweigh.io.stored.archive import blamed_on, read_archive, write_archive
from reweigh.io.stored.journal_file import LIVE_RUN, Version
from reweigh.online.serving.contexts import typed_row
from reweigh.online.serving.journal import Journal
from reweigh.online.serving.records import StoredDecision
from reweigh.online.serving.versions import Wish

FORMAT_VERSION = 3  # as its journal's
# Beyond any id that was counted from 0, and within the 15 digits that a spreadsheet keeps.
_BRANCH_IDS = range(10**12, 9 * 10**14)


class SavedDecider(NamedTuple):
    journal: Journal
    wish: Wish
    version: str | None  # if the user named it
    state: dict[str, np.ndarray] | None
    learned: int  # the rewards in that state


def write_decider(path: PathLike, agent: object, saved: SavedDecider) -> None:
    content = {
        "agent": type(agent).__name__,
        "agent_state": saved.state,
        "learned": saved.learned,
        "version": saved.version,
        "action_labels": saved.wish.labels,
        "feature_names": saved.wish.features,
    }
    # Through a file, since SQLite serialises at most 2 GiB, and what it deserialises stops at 1.
    with scratch_folder() as folder:
        saved.journal.copy_to(copy := folder / "journal.db")
        image = np.fromfile(copy, np.uint8)
    write_archive(path, "decider", FORMAT_VERSION, content | {"journal": image})


def read_decider(path: PathLike, agent: object) -> SavedDecider:
    content = read_archive(path, "decider", FORMAT_VERSION)
    if content.get("agent") != type(agent).__name__:
        raise ValueError(
            f"{path} was saved with a {content.get('agent')}, not a {type(agent).__name__}"
        )
    with blamed_on(path, "decider"):
        wish = Wish.of(content["action_labels"], content["feature_names"])
        if content["format_version"] == 1:
            journal, learned = _from_version_1(content, wish), len(content["rewards"])
        else:
            with scratch_folder() as folder:
                content.pop("journal").tofile(copy := folder / "journal.db")
                journal, learned = Journal(copy_of=copy), content["learned"]
        # The file cannot know which ids were issued after it was saved, or by its other loaders.
        journal.put("ids", secrets.choice(_BRANCH_IDS), replace=True)
        return SavedDecider(journal, wish, content.get("version"), content["agent_state"], learned)


def _from_version_1(content: Document, wish: Wish) -> Journal:
    journal, stored = Journal(), content["decisions"]
    if stored is None:
        return journal
    labels, names = wish.labels or (), wish.features or ()
    number, _ = journal.register(lambda _: Version(content["agent"], labels, names), None)
    contexts = np.asarray(Columns(stored["contexts"], names, stored["categories"]))
    kinds: dict[str, str] = {}
    for id, cells in enumerate(contexts.tolist()):
        row, settles = typed_row(cells, names, kinds)
        kinds |= settles
        mask = None if stored["masks"] is None else stored["masks"][id].tobytes()
        decision = StoredDecision(
            number=id + 1,
            id=id,
            version=number,
            time=None,
            unit=None,
            context=row.numbers.tobytes(),
            texts=json.dumps(row.texts) if row.texts else None,
            kept=None,
            mask=mask,
            candidates=None,
            action=int(stored["actions"][id]),
            probabilities=stored["probabilities"][id].astype("<f8").tobytes(),
            learned=int(stored["reports_before"][id]),
            clock=None,
        )
        journal.add_decision(decision)
    journal.settle_kinds(kinds)
    numbers = (content["reported"] + 1).tolist()
    journal.add_old_rewards(dict(zip(numbers, content["rewards"].tolist(), strict=True)))
    # These files have no run id. All that one Decider saved share its seed and its first context.
    journal.run_id = LIVE_RUN + fingerprint(content["rng"]["state"]["inc"], contexts[0].tolist())
    journal.put("run_id", journal.run_id, replace=True)
    return journal

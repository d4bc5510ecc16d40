"""The file of `Decider.save`: a journal and the agent's state, or in version 1 plain arrays."""

import json
import secrets
from typing import NamedTuple

import numpy as np

from reweigh._core.columns import Columns
from reweigh._serving.contexts import typed_row
from reweigh._serving.journal import Journal, StoredDecision
from reweigh._serving.versions import Wish
from reweigh._support.digests import fingerprint
from reweigh._support.files import PathLike
from reweigh._support.strict_json import Document
from reweigh.formats.stored._archive import blamed_on, read_archive, write_archive
from reweigh.formats.stored._journal_file import LIVE_RUN, Version

FORMAT_VERSION = 2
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
        "journal": np.frombuffer(saved.journal.image(), np.uint8),
    }
    write_archive(path, "decider", FORMAT_VERSION, content)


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
            journal, learned = Journal(image=content["journal"].tobytes()), content["learned"]
        # The file cannot know which ids were issued after it was saved, or by its other loaders.
        journal.put("ids", secrets.choice(_BRANCH_IDS), replace=True)
        return SavedDecider(journal, wish, content.get("version"), content["agent_state"], learned)


def _from_version_1(content: Document, wish: Wish) -> Journal:
    journal, stored = Journal(), content["decisions"]
    if stored is None:
        return journal
    labels, names = wish.labels or (), wish.features or ()
    number, _ = journal.register(lambda _: Version(content["agent"], labels, names))
    contexts = np.asarray(Columns(stored["contexts"], names, stored["categories"]))
    kinds: dict[str, str] = {}
    for id, cells in enumerate(contexts.tolist()):
        row, settles = typed_row(cells, names, kinds)
        kinds |= settles
        mask = None if stored["masks"] is None else stored["masks"][id].tobytes()
        decision = StoredDecision(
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
        )
        journal.add_decision(decision)
    journal.settle_kinds(kinds)
    for id, reward in zip(content["reported"].tolist(), content["rewards"].tolist(), strict=True):
        journal.add_reward(id + 1, reward, None)
    # These files have no run id. All that one Decider saved share its seed and its first context.
    journal.run_id = LIVE_RUN + fingerprint(content["rng"]["state"]["inc"], contexts[0].tolist())
    journal.put("run_id", journal.run_id, replace=True)
    return journal

"""The rows of a journal's tables `decisions` and `rewards`."""

import json
from typing import NamedTuple

import numpy as np

from reweigh.data.candidates import Candidates
from reweigh.data.offers import one_offer
from reweigh.io.stored.journal_file import DESCRIBED
from reweigh.online.serving.arguments import Key
from reweigh.online.serving.contexts import ContextRow


class StoredDecision(NamedTuple):
    number: int
    id: Key
    version: int
    time: float | None
    unit: Key | None
    context: bytes
    texts: str | None
    kept: str | None
    mask: bytes | None
    candidates: str | None
    action: int
    probabilities: bytes
    learned: int | None
    clock: int | None

    @property
    def moment(self) -> float | None:
        return self.clock if self.time is None else self.time

    @property
    def row(self) -> ContextRow:
        return ContextRow(
            np.frombuffer(self.context, "<f8"), json.loads(self.texts) if self.texts else {}
        )

    @property
    def offers(self) -> Candidates | None:
        """If the candidates were a table. The action and the probabilities then go by its rows."""
        if self.candidates is None or not self.candidates.startswith(DESCRIBED):
            return None
        return one_offer(json.loads(self.candidates))

    @property
    def propensity(self) -> float:
        return float(np.frombuffer(self.probabilities, "<f8")[self.action])


class StoredReward(NamedTuple):
    number: int
    decision: int
    reward: float
    time: float | None
    clock: int | None
    metrics: str | None
    follows: int | None  # the number of the latest decision when it was reported
    late: int | None  # for the window that the journal had then

    def moment(self, decision: StoredDecision, dated: bool) -> float | None:
        """A caller's dates need not be the clock's, but they pass at its pace."""
        start = decision.moment
        if (
            self.time is not None
            or not dated
            or start is None
            or not self.clock
            or not decision.clock
        ):
            return self.time
        return start + self.clock - decision.clock

"""Personalizer's apprentice mode, in which the logged action is not what users were shown.

They are shown the first action, the existing system's choice, and `_original_label_cost` is what
that cost. The logged action is the model's guess at it, and `_label_cost` scores the guess.
"""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from reweigh.io.readers.vw.text_examples import Example

_BASELINE = 1


@dataclass
class Apprenticeship:
    """Settles the mode for a whole log.

    One event shows it only if its reward was not the default, so going event by event would sort
    them by their rewards.
    """

    first: str | None = None  # the first event that shows it
    _guess_costs: set[float] = field(default_factory=set)
    _plain_costs: dict[float, str] = field(default_factory=dict)  # with the first event of each

    def add(self, example: Example, path: Path) -> None:
        if example.action is None:
            return
        original, place = example.original_cost, f"{path}, line {example.line}"
        if original is not None and not math.isclose(original, example.cost, rel_tol=1e-5):
            self.first = self.first or place
            self._guess_costs.add(example.cost)
        elif example.action != _BASELINE and len(self._plain_costs) < 100:
            self._plain_costs.setdefault(example.cost, place)

    def warnings(self) -> list[str]:
        """Refuses a log in which some wrong guess earned a reward of its own."""
        if self.first is None:
            return []
        sign = f"{self.first}: '_label_cost' differs from '_original_label_cost'"
        for online in (p for cost, p in self._plain_costs.items() if cost not in self._guess_costs):
            raise ValueError(
                f"{sign}, as in apprentice mode, but {online} is from online mode. In the first, "
                "users are not shown the logged action. Read the events of one mode at a time"
            )
        return [
            f"{sign}, so the log is from apprentice mode, where the first only scores imitation. "
            "Users were always shown action 1, so every round is read as playing that, with "
            "propensity 1 and the original cost. To judge other actions takes online mode."
        ]

    def as_shown(self, example: Example) -> Example:
        if self.first is None or example.action is None:
            return example
        if example.original_cost is None:
            return Example(example.line, flaw="apprentice mode needs '_original_label_cost'")
        certain = example.probabilities and [1.0 * (a == _BASELINE) for a in example.offered or ()]
        cost = example.original_cost
        return replace(example, action=_BASELINE, cost=cost, propensity=1.0, probabilities=certain)

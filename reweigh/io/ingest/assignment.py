"""What `propensity` says of how the actions were assigned, where it names no column."""

from dataclasses import dataclass
from fractions import Fraction

from reweigh._support.labels import as_amounts, as_names

SPLIT_ADVICE = (
    "Rows that were lost from one action would bias the result, so look for those first. If whole "
    "customers were assigned, name them in --unit. If the split changed or was another, use "
    "--propensity shares"
)
_ROUNDING = 0.0051  # for each action, as of 0.33 for a third


@dataclass(frozen=True)
class EqualChance:
    """The played action had this chance in every round."""

    chance: float


@dataclass(frozen=True)
class StatedSplit:
    """A randomised test with these chances, by the actions' text."""

    chances: dict[str, float]


@dataclass(frozen=True)
class OwnShares:
    """A randomised test whose chances were the actions' shares, in each level of these columns."""

    strata: tuple[str, ...] = ()


@dataclass(frozen=True)
class Estimated:
    """Nobody randomised, and the chances are to be fitted."""


Assignment = EqualChance | StatedSplit | OwnShares | Estimated


def assignment_of(text: str) -> Assignment | None:
    """None if the text can only be a column's name."""
    word, _, column = (part.strip() for part in text.partition(":"))
    if word.lower() == "shares":
        return OwnShares(tuple(as_names(column)))
    if text.strip().lower() == "estimate":
        return Estimated()
    if "=" in text:
        return _stated_split(text)
    try:
        chance = float(Fraction(text))
    except (ValueError, ZeroDivisionError):
        return None
    return EqualChance(chance)


def own_shares(text: str | None) -> OwnShares | None:
    """Of what a log's header or a table holds as its `assignment`."""
    found = assignment_of(text) if text else None
    return found if isinstance(found, OwnShares) else None


def _stated_split(text: str) -> StatedSplit:
    chances = as_amounts(text, "--propensity")
    total = sum(chances.values())
    gap = min(abs(total - 1), abs(total / 100 - 1))
    if min(chances.values()) <= 0 or gap > _ROUNDING * len(chances):
        raise ValueError(
            f"the chances in {text!r} must be above 0 and add up to 1, or to 100, but they add up "
            f"to {total:g}. List every action of the test"
        )
    return StatedSplit({label: chance / total for label, chance in chances.items()})

"""What held-out rounds say of the policy that is written, from now on."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from reweigh.data.extras import TIME_CLUE
from reweigh.data.log import BanditLog, each_block, header_of, rounds_of
from reweigh.data.views import Marker, rows_in
from reweigh.evaluation._estimate import Estimate, Lift
from reweigh.evaluation._evaluation import Evaluation
from reweigh.evaluation._judging import Judging, as_guardrails, guarded

POLICY = "policy"
WINS = ("better", "ship")
_WINDOWS, _FEWEST_ROUNDS = 4, 100
_CLEAR = 5  # the last stretch alone has a fifth of alpha
_POOLED = (
    "The held-out rounds alone leave the verdict open. The lower end also draws on {:,} earlier "
    "rounds, each played by a policy learned from those before it. That takes the written policy, "
    "which learned from more, to be no worse than those."
)
_NOT_BORNE_OUT = (
    "The held-out rounds alone give a narrow win, which {:,} earlier rounds, each played by a "
    "policy learned from those before it, do not bear out. The lower end allows for both looks."
)
_OVERTURNED = (
    "The latest {:,} rounds overturn the win that all {:,} judged rounds would give, so the "
    "figures are about the latest alone."
)
_SEEN = (
    "The latest {:,} rounds overturn the win. The written policy learned from some of them, which "
    "can only flatter it, and even so: {}"
)


def lead_in(evaluation: Evaluation, judging: Judging, looks: int = 1) -> Estimate:
    """Over the baseline, as one of so many looks that hold together."""
    by = judging.by if looks == 1 else None
    (found,) = evaluation.asking(judging.alpha / looks, by, judging.guardrails).estimates()
    return found if looks == 1 else replace(found, alpha=judging.alpha, simultaneous=looks)


def settled(
    lead: Estimate,
    last: Evaluation,
    judging: Judging,
    pooled: Callable[[], Evaluation],
    is_timeless: bool,
) -> Estimate:
    """The last stretch wins alone only by a clear margin, and else with the earlier ones.

    It must bear them out, and the more so if it is the latest in time. So the two ways to win
    share one rate of errors.
    """
    plain = replace(judging, guardrails=(), by=None)
    is_open = lead.valid and lead.verdict != "blocked"
    if not (is_open and (lead.upper if is_timeless else lead.value) > 0):
        return lead
    if (alone := lead_in(last, plain, _CLEAR) if lead.lower > 0 else lead).lower > 0:
        return lead
    together = lead_in(pooled(), plain)
    agrees = lead.value > together.lower or (is_timeless and lead.upper > together.value)
    if (wins := together.verdict == "better" and agrees) == (lead.lower > 0):
        return lead
    end, note = (together, _POOLED) if wins else (alone, _NOT_BORNE_OUT)
    middle, lift = lead if lead.value > end.lower else together, None
    if lead.lift and middle.lift and end.lift:
        lift = Lift(middle.lift.value, end.lift.lower, max(lead.lift.upper, middle.lift.value))
    notes = (*lead.notes, note.format(together.rounds - lead.rounds))
    lead = replace(lead, value=middle.value, lower=end.lower, lift=lift, notes=notes)
    lead = replace(lead, verdict="better" if wins else "undecided", plan=end.plan)
    return guarded(lead, as_guardrails(judging.guardrails, [*lead.metrics]))


def from_now_on(
    lead: Estimate, evaluation: Evaluation, judging: Judging
) -> tuple[Estimate, Evaluation]:
    """A win that the latest held-out rounds overturn gives way to their figures."""
    if (found := _overturning(lead, evaluation, judging)) is None:
        return lead, evaluation
    latest, part = found
    warning = _OVERTURNED.format(latest.rounds, lead.rounds)
    return replace(latest, warnings=(warning, *latest.warnings), plan=None), part


def as_written(lead: Estimate, seen: Evaluation, judging: Judging) -> Estimate:
    """Rounds that the written policy learned from can overturn a win, but give no figures."""
    if (found := _overturning(lead, seen, judging, whole=True)) is None:
        return lead
    latest = found[0]
    doubts = [f"{each}." for each in latest.guardrails if each.status != "holds"]
    warning = _SEEN.format(latest.rounds, " ".join(doubts) or latest.sentence())
    return replace(
        lead,
        warnings=(warning, *lead.warnings),
        metrics=latest.metrics,
        guardrails=latest.guardrails,
        verdict="blocked" if latest.verdict == "blocked" else "undecided",
        valid=bool(doubts),
    )


def _overturning(
    lead: Estimate, evaluation: Evaluation, judging: Judging, whole: bool = False
) -> tuple[Estimate, Evaluation] | None:
    """The latest stretch, if it is clearly worse than a winning whole, and does not win."""
    found: list[tuple[bool, float, int, Estimate, Evaluation]] = []
    for rows, is_time in _latest(evaluation, whole) if lead.verdict in WINS else ():
        latest = lead_in(part := evaluation.only(rows), judging, _WINDOWS)
        is_clear = latest.verdict in ("worse", "blocked")
        if is_clear or (is_time and latest.verdict not in WINS and _fell(lead, latest, judging)):
            found.append((not is_clear, latest.upper, len(found), latest, part))
    return min(found)[3:] if found else None


def _fell(whole: Estimate, latest: Estimate, judging: Judging) -> bool:
    """Whether the reward, or a metric whose guardrail is now in doubt, is clearly worse."""
    limits = as_guardrails(judging.guardrails, [*whole.metrics])
    for limit, result in zip(limits, latest.guardrails, strict=True):
        before, now = whole.metrics[limit.metric], latest.metrics[limit.metric]
        worse = now.lower > before.value if limit.sign > 0 else now.upper < before.value
        if worse and result.status != "holds":
            return True
    return latest.upper < whole.value and latest.lower <= 0


def _latest(evaluation: Evaluation, whole: bool) -> Iterator[tuple[Marker, bool]]:
    """Ever shorter ends of the rounds, and whether they are surely the latest.

    Any column of dates may be the time, but it may as well be a date of birth.
    """
    log = evaluation.log

    def from_row(row: int, block: BanditLog) -> np.ndarray:
        return rows_in(log, block) >= row

    def from_date(clue: str, date: int, block: BanditLog) -> np.ndarray:
        return rounds_of(block).extras[clue] >= date

    if whole:
        yield partial(from_row, 0), True
    cuts = [math.ceil((1 - 0.5**n) * (len(log) - 1)) for n in range(1, _WINDOWS + 1)]
    for row in cuts if not evaluation.audit.is_sorted else ():
        if row and len(log) - row >= _FEWEST_ROUNDS:
            yield partial(from_row, row), True
    for clue in header_of(log).roles.clues(TIME_CLUE).values():
        before = _rounds_before_dates(log, clue)
        for date in before.searchsorted(cuts, "right") - 1 if len(before) else ():
            if before[date] and len(log) - before[date] >= _FEWEST_ROUNDS:
                yield partial(from_date, clue, date), False


def _rounds_before_dates(log: BanditLog, clue: str) -> np.ndarray:
    """For each of the clue's stretches of time. Nothing, if the rows are in their order."""

    def seen(block: BanditLog) -> tuple[Counter[int], list[int]]:
        dates = rounds_of(block).extras[clue].astype(int)
        ends = dates[[0, -1]].tolist() + [-1] * bool((np.diff(dates) < 0).any())
        return Counter(dict(enumerate(np.bincount(dates).tolist()))), ends

    counts, ends = zip(*each_block(log, seen), strict=True)
    if (np.diff(np.concatenate(ends)) >= 0).all():
        return np.empty(0)
    total = sum(counts, Counter[int]())
    return np.cumsum([0, *(total[date] for date in range(max(total)))])

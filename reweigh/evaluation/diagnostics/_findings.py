"""When a measurement is worth a warning, and the advice that goes with it."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from reweigh._support.labels import Label, listed
from reweigh.data.log import BanditLog, header_of
from reweigh.data.units import Recurrence
from reweigh.evaluation._weights import SupportTally, WeightTally
from reweigh.evaluation.diagnostics._calibration import Evidence
from reweigh.evaluation.diagnostics._design import Holes
from reweigh.evaluation.diagnostics._diagnosis import Finding, number
from reweigh.evaluation.diagnostics._drift import Shift
from reweigh.evaluation.diagnostics._exploration import ActionCounts, Exploration
from reweigh.evaluation.diagnostics._features import Dependent
from reweigh.evaluation.diagnostics._sampling import PARTS, part_edges

_FEW = 50  # effective rounds
_FAST_DECAY = 0.8
_FLOOR = "Give the logger a floor, so that every allowed action keeps a real chance."
_LOG_THE_TRUTH = (
    "Estimates from this log are biased. Log the very distribution that the action is drawn "
    "from, after any rule that overrides it, and check that no rows were filtered out."
)
_MISMATCHES = {
    "flatter": "unlikely actions were played more often than their probabilities say",
    "sharper": "likely actions were played more often than their probabilities say",
    "understated": "the propensities are too small for the number of actions",
    "overplayed": "action {action!r} was played more often than its probabilities say",
    "underplayed": "action {action!r} was played less often than its probabilities say",
}


def labels_where(log: BanditLog, marked: np.ndarray) -> tuple[Label, ...]:
    return tuple(header_of(log).true_labels[action] for action in np.flatnonzero(marked))


def on_order(disorder: str | None) -> Iterator[Finding]:
    if disorder:
        yield Finding("not_in_time_order", disorder, serious=True)


def on_mismatch(log: BanditLog, evidence: Evidence, plays: np.ndarray) -> Finding:
    too_small = not log.has_probabilities and evidence.kind in ("understated", "flatter")
    # Where some actions were seen just once, others were likely never seen, and so not listed.
    if too_small and plays.min() == 1 and not log.has_masks:
        return Finding(
            "unlisted_actions",
            f"The propensities are too small for {log.n_actions:,} actions. The logger seems to "
            "have had others, which the log never shows; if not, the propensities are wrong.",
            "List all the actions, and check again.",
        )
    what = _MISMATCHES[evidence.kind].format(
        action=log.action_labels[evidence.action] if evidence.action < log.n_actions else None,
    )
    where = (
        "" if evidence.parts == (0, PARTS) else f", most clearly in {_span(log, evidence.parts)}"
    )
    advice = _LOG_THE_TRUTH
    if too_small:
        advice += " If the logger had actions that the log does not show, list them all."
    return Finding(
        "probability_mismatch",
        f"The logged probabilities do not match what was played: {what}{where} "
        f"(e-value 10^{evidence.log_e / math.log(10):,.1f}).",
        advice,
        serious=True,
    )


def on_chance_of_treatment(log: BanditLog, treated: int) -> Finding:
    label, other = log.action_labels[treated], log.action_labels[1 - treated]
    return Finding(
        "probability_mismatch",
        f"The propensity column seems to hold the chance of treatment, that is of {label!r}, in "
        f"the untreated rows too. It must be the chance of the action that was played.",
        f"In the rows of {other!r}, replace p with 1 - p.",
        serious=True,
    )


def on_dependent_features(log: BanditLog, dependent: list[Dependent]) -> Iterator[Finding]:
    if doubtful := [each for each in dependent if not each.is_outcome]:
        names = listed([each.name for each in doubtful])
        yield Finding(
            "probability_mismatch",
            "The logged probabilities do not match what was played: the play of action "
            f"{log.action_labels[doubtful[0].action]!r} follows {names} more than they say.",
            f"If that is recorded after the action, leave it out with --ignore. If not: "
            f"{_LOG_THE_TRUTH}",
            serious=True,
        )
    if outcomes := [each.name for each in dependent if each.is_outcome]:
        it, verb = ("they", "depend") if outcomes[1:] else ("it", "depends")
        yield Finding(
            "feature_after_action",
            f"The column{'s' * (len(outcomes) > 1)} {listed(outcomes, 20)} {verb} on the action, "
            f"so {it} must have been recorded after it. Estimates and learned policies leave out "
            "such features.",
            "Name each in --metrics or --ignore. If one was known before the action after all, "
            "the propensities are wrong, and so is every estimate.",
            serious=True,
        )


def on_telling_features(names: Sequence[str]) -> Iterator[Finding]:
    for name in names:
        yield Finding(
            "reward_leak",
            f"Column {name!r} gives away much of the reward, as an outcome does, so no policy may "
            "read it.",
            "If it is known before the action, name it in --features. If not, name it in --metrics "
            "or --ignore.",
        )


def on_changing_shares(log: BanditLog, dates: Dependent) -> Finding:
    return Finding(
        "probability_mismatch",
        "The logged probabilities do not match what was played: the share of action "
        f"{log.action_labels[dates.action]!r} changes with the dates in {dates.name!r}, as in a "
        "test that was ramped up.",
        "Give each round the chance that held at its own time, and not the overall share. If those "
        "dates came after the action, name the action's own time with --time, or remove them.",
        serious=True,
    )


def on_recurrence(recurring: Recurrence) -> Finding:
    flag = "--unit (`unit=` in Python)"
    what = "context" if recurring.column is None else repr(recurring.column)
    if recurring.keeps_action and not recurring.drawn_once:
        return Finding(
            "assigned_once",
            f"Rounds with the same {what} keep their action, far more often than fresh draws "
            "would. Either each was assigned once, or a rule chose and the propensities are wrong.",
            f"If each was drawn at random, name their column with {flag}.",
            serious=True,
        )
    sign = "keep their action" if recurring.keeps_action else "have like rewards"
    return Finding(
        "assigned_once" if recurring.keeps_action else "recurring_id",
        f"Rounds with the same {what} {sign}, as a returning customer's do, so intervals are "
        "clustered by it.",
        f"Say who each round is about with {flag}.",
    )


def on_slots() -> Finding:
    return Finding(
        "slots_interact",
        "What an item earns depends on what else is on its page, so slots cannot be judged one by "
        "one, and a page of the best items may earn less than a mixed one.",
        "Make each page one round, with its whole layout as the action, or test new pages live.",
        serious=True,
    )


def on_holes(log: BanditLog, holes: Holes) -> Iterator[Finding]:
    closed = sum(holes.by_chance.values(), np.zeros(log.n_actions)) > 0
    closed[[gap.action for gap in holes.gaps]] = True
    if closed.any():
        yield Finding(
            "no_support",
            "In some rounds there seems to have been no chance of "
            f"{_actions(labels_where(log, closed))}.",
            "A policy that goes there cannot be evaluated. If a rule forbade that, mark it with "
            "an allowed_<action> column, which a learned policy then keeps to.",
        )


def on_heavy_tail(index: float) -> Finding:
    return Finding(
        "heavy_tails",
        f"The rewards have a heavy tail (index {index:.2f}, where 0.5 means no variance). Their "
        "mean rests on values too rare for this log, so intervals can be too narrow.",
        "Cap the reward at an amount that you can defend, or state reward_range.",
    )


def on_shortfall(log: BanditLog) -> Finding:
    return Finding(
        "weight_shortfall",
        "The mean of 1/propensity falls well short of the number of actions. Either the "
        "propensities are overstated, or some actions had next to no chance in many rounds.",
        "Both bias estimates. Check how the propensity is computed, and log every action's "
        f"probability and which actions were allowed. {_FLOOR}"
        + " It is the played action's chance, not the chance of treatment."
        * (log.n_actions == 2),
        serious=True,
    )


def on_support(
    log: BanditLog, support: ActionCounts, exploration: Exploration
) -> Iterator[Finding]:
    closed = labels_where(log, support.impossible > 0)
    rounds = exploration.unsupported_rounds
    if rounds and (closed or not log.has_probabilities):
        what = "the propensity is 1, so other actions have probability 0"
        if closed:
            what = f"probability 0 goes to {'some of ' * (len(closed) > 1)}{_actions(closed)}"
        yield Finding(
            "no_support",
            f"In {rounds:,} of {len(log):,} rounds {what}. The log has no support there, and γ is "
            "infinite.",
            "A policy that goes there cannot be learned or evaluated. If those actions were not "
            f"on offer, mark them with a mask. {_FLOOR}",
            serious=exploration.forced_rounds > len(log) / 2,
        )
    elif exploration.average > max(len(log) / 10, 10):
        yield Finding(
            "thin_exploration",
            f"Some actions had next to no chance: γ averages {number(exploration.average)} over "
            f"only {len(log):,} rounds.",
            f"Trust only policies that stay close to the logger. {_FLOOR}",
        )
    if unplayed := labels_where(log, support.unplayed):
        yield Finding(
            "unplayed_actions",
            f"The log never plays {_actions(unplayed)}, so it has no support there.",
            "Explore more, or keep policies to the actions that were played.",
        )


def on_decay(log: BanditLog, exploration: Exploration) -> Iterator[Finding]:
    beta = exploration.decay()
    # γ also climbs steeply on its way up to a floor, but then it stays small.
    if beta is not None and beta > _FAST_DECAY and exploration.average > len(log) ** 0.6:
        yield Finding(
            "fast_decay",
            f"Exploration dies away like t^-{beta:.2f}, so further rounds teach little about "
            "the actions that the logger has given up.",
            "Let exploration decay no faster than t^-1/2.",
        )


def on_policy(support: SupportTally, counts: ActionCounts) -> Iterator[Finding]:
    share = max(support.impossible, support.shares[counts.unplayed].sum())
    if share > 1e-9:
        yield Finding(
            "policy_unsupported",
            f"At least {100 * share:.3g}% of the policy's choices have no support: the logger "
            "gave them no chance, or never played them.",
            "The log cannot tell what they earn. Keep the policy from them, or explore them first.",
            serious=bool(share > 0.01),
        )


def on_weights(weights: WeightTally, whose: str = "The") -> Iterator[Finding]:
    heaviest = weights.heaviest()
    if heaviest and heaviest[0].share > 0.1 and heaviest[0].weight > 20 * max(weights.mean, 1):
        row = heaviest[0]
        yield Finding(
            "heavy_weight",
            f"One huge weight: round {row.round:,} (action {row.action!r}, propensity "
            f"{row.propensity:.3g}) has weight {number(row.weight)}, {row.share:.0%} of the total. "
            f"{whose} effective sample size is {number(weights.ess)} of {weights.rounds:,} rounds.",
            f"Check that row's propensity, and do not trust plain IPS on this log. {_FLOOR}",
        )
    elif weights.ess < _FEW:
        yield Finding(
            "small_sample",
            f"{whose} effective sample size is only {number(weights.ess)} "
            f"(of {weights.rounds:,} logged).",
            "Expect wide intervals. Collect more rounds"
            + (", with more exploration." if weights.ess < weights.rounds / 5 else "."),
        )


def on_constant_reward(reward: float) -> Finding:
    return Finding(
        "constant_reward",
        f"Every reward is {number(reward)}, so no action can be told from another.",
        "Check the reward column, and that rounds with other outcomes were kept.",
        serious=True,
    )


def on_context_drift(log: BanditLog, shifts: list[Shift]) -> Finding:
    first, others = shifts[0], [shift.feature for shift in shifts[1:]]
    return Finding(
        "context_drift",
        f"The contexts drift: {first.feature!r} is {first.what} in {first.inside:.0%} of "
        f"{_span(log, first.parts)}, and in {first.outside:.0%} of the rest."
        + (f" There is also drift in {listed(others)}." if others else ""),
        "Estimates describe the log's mix of contexts, which may not be tomorrow's. Leave out "
        "features that only count time or rows, and evaluate on recent rounds.",
    )


def on_reward_drift(log: BanditLog, shift: Shift) -> Finding:
    among = "" if shift.feature is None else f", in one range of {shift.feature!r},"
    return Finding(
        "reward_drift",
        f"The rewards drift: {shift.what}{among} earns about {number(shift.inside)} in "
        f"{_span(log, shift.parts)}, and {number(shift.outside)} in the rest. The logger's own "
        "learning does not explain that.",
        "Estimates are means over these rounds, and no forecast. Look for a change in the product, "
        "or rewards that have yet to arrive, and use only the rounds that are like those to come.",
    )


def _span(log: BanditLog, parts: tuple[int, int]) -> str:
    start, stop = log.first_round + part_edges(len(log))[list(parts)]
    return f"rounds {start:,} to {stop - 1:,}"


def _actions(labels: tuple[Label, ...]) -> str:
    return f"action{'s' * (len(labels) > 1)} {listed(labels)}"

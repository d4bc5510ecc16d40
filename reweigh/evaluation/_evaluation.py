"""Policies on a log, from the choice of fair rounds to the verdict."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from reweigh._support.labels import Label, listed, matched
from reweigh.data.columns import Columns, select_columns
from reweigh.data.lineage import is_untrained_agent, learned_from
from reweigh.data.log import BanditLog, columns_of, each_block, header_of, held_log, rounds_of
from reweigh.data.places import by_place
from reweigh.data.units import find_recurrence, with_unit
from reweigh.data.views import Marker, marked, only_rows
from reweigh.evaluation._costs import ActionCosts, learned_costs, with_weighed_costs
from reweigh.evaluation._estimate import POWER, Estimate, Plan
from reweigh.evaluation._estimation import Contrast, EstimateTally, Estimation
from reweigh.evaluation._judging import (
    Guardrail,
    Judging,
    as_alpha,
    as_guardrails,
    as_range,
    guarded,
)
from reweigh.evaluation._lift import traffic
from reweigh.evaluation._predictor import RewardPredictor
from reweigh.evaluation._splits import randomised_stretch, segments
from reweigh.evaluation._weights import (
    ImportanceWeights,
    Weigher,
    logger_probabilities,
    weigh_greedy,
    weigher,
)
from reweigh.evaluation.diagnostics._audit import Audit, as_drawn, on_heavy_tail, unthinned
from reweigh.evaluation.estimators._methods import as_method
from reweigh.evaluation.estimators._protocol import Against, Range
from reweigh.models.featurizer import NewValues
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.matching import PolicyOnLog, Ready, as_judged, ready
from reweigh.policy.overlap import fresh_units, overlap_warnings
from reweigh.policy.support import supported
from reweigh.protocols import AnyPolicy, require_reward_model

_BASELINE = "baseline"
_PROBED_ROUNDS = 2000
_WATCHED = (
    "This log is still growing, so its interval holds however often you look. For a single look "
    "that was planned in advance, the method 'stabilized' is narrower."
)
_SLOTS = (
    "Each slot is judged as a round of its own. That assumes that an item's reward depends on the "
    "item and its slot, and not on what the other slots hold."
)
_SEEN_COSTS = (
    "A cost in {} is known only where it was paid. With reward_range, the interval takes the "
    "others to lie among those, so that net rewards go from {:g} to {:g}."
)
_NO_SUPPORT = (
    "No support: in {1:.1%} of the rounds, the {0} or its baseline plays an action that had "
    "practically no chance there, so there is no verdict."
)
_FEWEST_SUPPORTED = 20
_LEFT_OUT = 0.05  # of the rounds in which the two sides differ
_SMALL = 100  # effective rounds
_FINEST_LEAD = 1 / 15  # of the interval's width: showing less would take 100 times the rounds


class Evaluation:
    """Settles which rounds may judge these policies, in what terms, and what is wrong with the log.

    `estimates` then reads the log, and gives the answers.

    Args:
        policies: By what messages call them, such as "policy".
        log: The rounds, in time order.
        judging: What is asked.
        whole: The audit of a longer log that these rounds are from. What it found holds here too.
        steady: False if the policies themselves change over the log, so that rounds weigh alike.

    Attributes:
        rounds: The rounds to judge on.
        log: The same, with rewards net of costs.
        audit: What the checks found in them.
        rounds_a_day: The log's traffic, if its times are dates.
    """

    def __init__(
        self,
        policies: Mapping[str, AnyPolicy],
        log: BanditLog,
        judging: Judging,
        whole: Audit | None = None,
        steady: bool = True,
    ) -> None:
        self._judging, self._names = judging, [*policies]
        self._together = len(self._names)  # the intervals that hold at once
        as_alpha(judging.alpha)
        if (baseline := judging.baseline_policy) is not None:
            policies = {**policies, _BASELINE: baseline}
        log = with_weighed_costs(by_place(log), policies.values())
        bounds, given = as_range(judging.reward_range), judging.costs
        costs = ActionCosts(
            learned_costs([*policies.values()], log) if given is None else given, log
        )
        for name, policy in policies.items():
            _require_known_costs(policy, name, costs.realised)
        header, self.rounds_a_day = header_of(log), traffic(log if whole is None else whole.log)
        is_watched = header.growing and not header.estimated and judging.method is None
        method = as_method(judging.method or ("anytime" if is_watched else "stabilized"))
        if header.estimated and not method.bears_estimates:
            raise ValueError(
                f"method {method.name!r} has no honest interval with estimated propensities: that "
                "takes a reward model too, and a single look. Use 'stabilized' or 'dr'"
            )
        if judging.regressor is not None and not method.uses_model:
            raise ValueError(
                f"method {method.name!r} has no reward model, so it takes no regressor"
            )

        # The rounds that are fair to judge on.
        self._policies = {name: ready(each, log) for name, each in policies.items()}
        self._remarks = {
            name: _on_training(each, name, log, judging.allow_overlap)
            for name, each in self._policies.items()
        }
        wanted, self._warnings = self._fair_rounds(log)
        if wanted:
            log, self._policies = only_rows(log, wanted), self._policies_on(log, wanted)

        # What is wrong with them, or with a policy on them.
        self.audit = audit = Audit(log, drift=method.weighs_time, realised=costs.realised)
        if whole is not None:
            audit.inherit(whole)
        log = with_unit(log, audit.recurrence) if audit.recurrence else log
        self.rounds = log = log if method.is_literal else unthinned(log)
        self._warnings += [*_audit_warnings(audit, bounds is not None), *header.concerns]
        self._warnings += [_SLOTS] * (header.position is not None)
        self._void: set[str] = set()
        for name in self._policies:
            self._inspect(name)

        # The terms of the estimate.
        catalogue = audit.model_catalogue
        self._weighing = method.weighing(log, catalogue.features.names if catalogue else ())
        self._costs, self.log = costs.named, costs.net(log)
        self._range = bounds and costs.net_range(*bounds)
        self._method = method
        self._steady = _steady(audit) if steady and method.weighs_time else ()
        # A model that reads an outcome absorbs the effect, and no test can be sure to see that.
        features = audit.plain_features if method.trusts_model else audit.vouched_features
        self._predictor = RewardPredictor(
            self.log,
            select_columns(features, audit.sample.contexts),
            catalogue,
            None if judging.regressor is None else require_reward_model(judging.regressor),
            audit.is_fixed,
            audit.in_time_order,
        )
        self._notes = [*header.notes, *[_WATCHED] * is_watched]
        if self._range and costs.realised:
            self._notes.append(_SEEN_COSTS.format(listed(costs.realised), *self._range))
        could_gain = method.given(log, bounds).uses_model and not method.trusts_model
        if could_gain and not audit.blocks_verdict:
            self._notes += (whole or audit).vouching_notes

    def estimates(self) -> list[Estimate]:
        """Each policy's value, or its lead over the baseline. The intervals hold at once."""
        if header_of(self.log).estimated:
            return [*map(self._where_supported, self._names)]
        return self._estimates()

    def _where_supported(self, name: str) -> Estimate:
        """About the rounds that need no extrapolation, and unbounded if many others do."""
        alone = copy(self)
        alone._names = [name]
        rows, is_most = alone.supported_rounds()
        is_enough = rows.sum() >= _FEWEST_SUPPORTED
        (found,) = (alone.only(rows) if is_enough and not rows.all() else alone)._estimates()
        share = float(rows.mean())
        metrics = {key: replace(each, supported=share) for key, each in found.metrics.items()}
        found = replace(found, supported=share, metrics=metrics)
        if is_most:
            return found
        return _unbounded(found, _NO_SUPPORT.format(name, 1 - share) + _of_the_rest(found))

    def supported_rounds(self) -> tuple[np.ndarray, bool]:
        """Where its one policy needs no extrapolation, and whether the rest can be left out."""
        contrast, known, differing = self.sides(), [], 0.0
        for block in self.log.blocks():
            own = contrast.policy(block)
            gap = own.minus(contrast.baseline(block)) if contrast.baseline else own
            known.append(~(gap.matrix * ~supported(block)).any(axis=1))
            if contrast.against == "logger":
                gap = own.minus(ImportanceWeights.of(logger_probabilities(block), block))
            differing += np.mean(gap.mass) * len(block) / (1 + (contrast.against != "nothing"))
        rows = np.concatenate(known)
        # A short log has thin tails even where every action had a chance.
        return rows, bool((~rows).sum() <= differing * max(_LEFT_OUT, 3 / math.sqrt(len(rows))))

    def _estimates(self) -> list[Estimate]:
        judging, count = self._judging, self._together
        guardrails = as_guardrails(judging.guardrails, header_of(self.log).roles.metrics)
        metrics, doubts = self._metrics(guardrails)
        markers = {} if judging.by is None else segments(self.log, judging.by, self.audit)
        contrasts = self._contrasts()
        is_logged = self.log.has_probabilities and not header_of(self.log).estimated
        if contrasts[0].against == "logger" and is_logged:
            greedy = self._weighing(weigh_greedy)
            contrasts += [Contrast(each.policy, "greedy", greedy) for each in contrasts]
        estimation = self._estimation(contrasts, metrics).read()
        found = estimation.result(as_alpha(judging.alpha) / count)
        estimates, by_level = [], self._segments(markers)
        for index, name in enumerate(self._names):
            lead = _decided(self.reported(found[index], name, doubts), judging, count)
            parts = {
                level: _decided(each[index], judging, count * len(by_level), lead.valid)
                for level, each in by_level.items()
            }
            plan = self._plan(lead, estimation.by_contrast[index][0])
            lead = replace(lead, segments=parts, by=judging.by, plan=plan)
            if len(found) > count:
                harder = self.reported(found[count + index], name, doubts)
                harder = _decided(harder, replace(judging, baseline="greedy"), count)
                lead = replace(lead, against_greedy=harder)
            estimates.append(guarded(lead, guardrails))
        return estimates

    def estimation(self) -> Estimation:
        """A pass that has yet to read the log, for the reward alone."""
        return self._estimation(self._contrasts(), {})

    def sides(self) -> Contrast:
        """Its one policy, and what that is measured against."""
        (contrast,) = self._contrasts()
        return contrast._replace(with_lift=False)

    def leads_in(
        self, parts: Sequence[Callable[[BanditLog], np.ndarray]], steady: bool
    ) -> tuple[list[Estimate], Estimate]:
        """Its one policy's gain from playing each of these parts of the rounds, and all of them.

        The parts' intervals hold at once. `steady` is False if the parts change over the log.
        """
        judging, (name,), whole, own = self._judging, self._names, self.sides(), copy(self)
        own._steady = self._steady if steady else ()
        estimation = own._estimation([*(whole._replace(part=part) for part in parts), whole], {})
        *found, lead = estimation.read().result(as_alpha(judging.alpha) / len(parts))
        lead = _decided(self.reported(lead, name), judging, len(parts))
        return [_decided(each, judging, len(parts), lead.valid) for each in found], lead

    def reported(self, estimate: Estimate, name: str, doubts: Sequence[str] = ()) -> Estimate:
        """With the costs, and with all that there is to say of this policy and of the log."""
        remarks = [*self._remarks.get(name, ()), *self._remarks.get(_BASELINE, ())]
        warnings = tuple(dict.fromkeys([*remarks, *estimate.warnings, *self._warnings, *doubts]))
        valid = estimate.valid and not (self.audit.blocks_verdict or self._void & {name, _BASELINE})
        sides, grid = {name, _BASELINE} & self._policies.keys(), header_of(self.log).grid
        bands = [as_judged(self._policies[side], grid, side) for side in sorted(sides)]
        notes = (*self._notes, *dict.fromkeys(note for own in bands for note in own))
        return replace(estimate, warnings=warnings, notes=notes, costs=self._costs, valid=valid)

    def only(self, rows: np.ndarray | Marker) -> Self:
        """The same question, about the rounds that `rows` marks."""
        part = copy(self)
        part.rounds = only_rows(self.rounds, rows)
        part.log = part.rounds if self.log is self.rounds else only_rows(self.log, rows)
        part._policies = self._policies_on(self.log, rows)
        return part

    def asking(
        self, alpha: float, by: str | None = None, guardrails: str | Sequence[str] = ()
    ) -> Self:
        """The same comparison, with these options in place of its own."""
        other = copy(self)
        other._judging = replace(self._judging, alpha=alpha, by=by, guardrails=guardrails)
        return other

    def against(self, baseline: str | None) -> Self:
        """With another baseline, such as "constant:a". With None, it gives the policies' values."""
        other = copy(self)
        other._judging = replace(self._judging, baseline=baseline)
        other._policies = {name: self._policies[name] for name in self._names}
        if (policy := other._judging.baseline_policy) is not None:
            other._policies[_BASELINE] = ready(policy, self.log)
        other._remarks, other._void = self._remarks | {_BASELINE: []}, self._void - {_BASELINE}
        return other

    def _fair_rounds(self, log: BanditLog) -> tuple[Marker | None, list[str]]:
        """Without units that were learned from, and a period in which nothing else was tried."""
        policies = [*self._policies.values()]
        knows_units = any(len(each.units) for policy in policies for each in learned_from(policy))
        recurrence = find_recurrence(log) if knows_units else None
        fresh, warnings = fresh_units(
            policies, as_drawn(log, recurrence), self._judging.allow_overlap
        )

        def is_fresh(block: BanditLog) -> np.ndarray:
            return fresh(as_drawn(block, recurrence)) if fresh else np.ones(len(block), dtype=bool)

        def is_tested(block: BanditLog) -> np.ndarray:
            return is_fresh(block) & (block.propensities < 1)

        def is_forced(block: BanditLog) -> np.ndarray:
            return block.propensities == 1

        def differs(block: BanditLog) -> bool:
            return any(weigh(block).chosen.min() < 1 for weigh in weighers)

        if (stretch := randomised_stretch(log)) and len(only_rows(log, is_tested)):
            forced = only_rows(log, is_forced)
            weighers = [weigher(p, forced) for p in self._policies_on(log, is_forced).values()]
            if any(each_block(forced, differs)):
                return is_tested, [*warnings, stretch[1]]
        return fresh and is_fresh, warnings

    def _policies_on(self, log: BanditLog, rows: np.ndarray | Marker) -> dict[str, Ready]:
        return {
            name: each[marked(log, rows)] if isinstance(each, np.ndarray) else each
            for name, each in self._policies.items()
        }

    def _inspect(self, name: str) -> None:
        """Remark on the columns that a policy reads, and on values that are new to it."""
        policy, remarks = self._policies[name], self._remarks[name]
        # A policy that sees the outcome cannot be run, and no estimate of it means anything.
        if read := [each for each in self.audit.outcomes if _reads(policy, each, self.rounds)]:
            self._void.add(name)
            remarks.append(
                f"The {name} chooses by {listed(read)}, which it seems is not known until "
                "after the action. Learn it again without that."
            )
        if isinstance(policy, LearnedPolicy):
            new = NewValues(policy.featurizer.contexts).add(self.audit.columns)
            remarks += new.warnings(name)
            remarks += policy.on_new_values(header_of(self.rounds).catalogue, name)

    def _contrasts(self) -> list[Contrast]:
        baseline = self._judging.baseline
        against: Against = "nothing" if baseline is None else "logger"
        other: Weigher | None = None
        if _BASELINE in self._policies:
            against, other = "policy", self._weigher(_BASELINE)
        elif baseline == "greedy":
            if not self.log.has_probabilities:
                raise ValueError(
                    "the baseline 'greedy' needs every action's probability, and this log has only "
                    "the chosen propensities"
                )
            against, other = "greedy", self._weighing(weigh_greedy)
        return [
            Contrast(self._weigher(name), against, other, with_lift=baseline is not None)
            for name in self._names
        ]

    def _weigher(self, name: str) -> Weigher:
        return self._weighing(weigher(self._policies[name], self.log))

    def _estimation(
        self, contrasts: Sequence[Contrast], metrics: Mapping[str, tuple[BanditLog, Range | None]]
    ) -> Estimation:
        terms = self._method, self._range, self._predictor, self._steady
        return Estimation(self.log, contrasts, *terms, self.audit.holes, metrics)

    def _metrics(
        self, guardrails: Sequence[Guardrail]
    ) -> tuple[dict[str, tuple[BanditLog, Range | None]], list[str]]:
        """Each metric that can be judged, as a log with its range, and any doubts about them."""
        found, doubts = {}, []
        ranges = {each.metric: each.range for each in guardrails if each.range}
        for name in header_of(self.log).roles.metrics:
            try:
                found[name] = self.log.with_reward(name), ranges.get(name)
            except ValueError as error:
                if any(each.metric == name for each in guardrails):
                    raise
                doubts.append(f"The metric {name!r} is left out. In {error}.")
                continue
            for finding in on_heavy_tail(self.audit.sample.rounds.extras[name].astype(float)):
                doubts.append(f"For the metric {name!r}: {finding.message}")
        return found, doubts

    def _segments(self, markers: Mapping[Label, Marker]) -> dict[Label, list[Estimate]]:
        """Each policy's estimate in the rounds of each level, at a share of the error rate."""
        found = {}
        levels = {name: part for name in markers if len((part := self.only(markers[name])).log)}
        for level, part in levels.items():
            alpha = as_alpha(self._judging.alpha) / self._together / len(levels)
            estimates = part.estimation().read().result(alpha)
            found[level] = [replace(_marked_if_small(e), costs=self._costs) for e in estimates]
        return found

    def _plan(self, lead: Estimate, tally: EstimateTally) -> Plan | None:
        """For an undecided lead, what it would take to show one as large as was estimated."""
        alpha, is_open = lead.alpha / lead.simultaneous, lead.valid and lead.verdict == "undecided"
        if not (is_open and (precision := tally.precision(alpha))):
            return None
        size = max(abs(lead.value), _FINEST_LEAD * (lead.upper - lead.lower))
        return precision.plan(size, lead.baseline_value or 0, alpha, POWER, self.rounds_a_day)


def _decided(estimate: Estimate, judging: Judging, together: int, valid: bool = True) -> Estimate:
    """With its verdict and its metrics', as one of so many intervals that hold `together`."""
    alpha, valid = as_alpha(judging.alpha), valid and estimate.valid
    metrics = {name: _decided(e, judging, together, valid) for name, e in estimate.metrics.items()}
    estimate = replace(estimate, alpha=alpha, simultaneous=together, valid=valid, metrics=metrics)
    if judging.baseline is None:
        return estimate
    name = judging.baseline if isinstance(judging.baseline, str) else "policy"
    return replace(estimate, baseline=name, verdict=estimate._direction())


def _unbounded(estimate: Estimate, *warnings: str) -> Estimate:
    """With no interval and no verdict, for the metrics and the segments too."""
    return replace(
        estimate,
        lower=-math.inf,
        upper=math.inf,
        valid=False,
        verdict=estimate.verdict and "undecided",
        lift=None,
        plan=None,
        warnings=(*warnings, *estimate.warnings),
        metrics={name: _unbounded(each) for name, each in estimate.metrics.items()},
        segments={level: _unbounded(each) for level, each in estimate.segments.items()},
        guardrails=tuple(each._replace(status="undecided") for each in estimate.guardrails),
    )


def _of_the_rest(found: Estimate) -> str:
    if not (found.valid and math.isfinite(found.upper - found.lower)):
        return ""
    return (
        f" The log can speak only for the other {found.rounds:,} rounds, where the estimate is "
        f"{found._number(found.value)} ({found._interval()}), if there is no hidden cause."
    )


def _marked_if_small(estimate: Estimate) -> Estimate:
    if estimate.ess >= _SMALL:
        return estimate
    note = f"This is a small segment: its estimate rests on {estimate.ess:,.0f} effective rounds."
    return replace(estimate, warnings=(note, *estimate.warnings), small=True)


def _audit_warnings(audit: Audit, range_is_stated: bool) -> list[str]:
    return [
        str(finding)
        + " This estimate does without the order." * (finding.code == "not_in_time_order")
        for finding in audit.findings
        if not (range_is_stated and finding.code == "heavy_tails")
    ]


def _steady(audit: Audit) -> tuple[Against, ...]:
    """The questions whose answer can be taken to be the same in every round.

    The logger and its greedy rule change, so a lead over them never is. A faint trend that all
    actions share moves a value, but cancels between two policies.
    """
    if audit.drifts or not audit.in_time_order or header_of(audit.log).estimated:
        return ()
    return ("policy",) if audit.may_drift else ("nothing", "policy")


def _require_known_costs(policy: AnyPolicy, name: str, realised: Sequence[str]) -> None:
    weighed = policy.weighed_costs.names if isinstance(policy, LearnedPolicy) else ()
    if late := [*matched(weighed, realised)]:
        raise ValueError(
            f"the {name} weighs {listed(late)} before it acts, but this log has that cost only "
            "where it was paid. Fill it in for every round, with what it would have been"
        )


def _on_training(policy: AnyPolicy, name: str, log: BanditLog, allow_overlap: bool) -> list[str]:
    """What to say of a policy that has learned from these rounds, or from none at all."""
    remarks = [*overlap_warnings(policy, log, allow_overlap, name)]
    if is_untrained_agent(policy):
        remarks.append(
            f"The {name} is an agent that has learned nothing yet, and is judged as it stands. To "
            "judge how it would learn from these rounds, use reweigh.evaluation.replay."
        )
    return remarks


def _reads(policy: AnyPolicy, feature: str, log: BanditLog) -> bool:
    """Whether the policy's choices change when that feature is taken from other rounds."""
    opening = log[:_PROBED_ROUNDS]
    rounds, header = rounds_of(opening), header_of(log)

    def reversed_in(table: Columns) -> Columns:
        matrix = table.matrix.copy()
        for column in np.flatnonzero(np.array(table.names, dtype=object) == feature):
            matrix[:, column] = matrix[::-1, column]
        return Columns(matrix, table.names, table.categories)

    if catalogue := header.catalogue:
        header = replace(
            header, catalogue=replace(catalogue, features=reversed_in(catalogue.features))
        )
    rounds = rounds._replace(contexts=reversed_in(columns_of(opening)).matrix)
    changed = held_log(header, rounds, log.first_round)
    asked = PolicyOnLog(policy, log)
    return not np.array_equal(asked.on(opening).probabilities, asked.on(changed).probabilities)

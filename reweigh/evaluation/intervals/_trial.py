"""All that is settled before policies are judged on a log: which rounds, in what terms, and
what about the log would make the answer wrong."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from reweigh._support.labels import listed
from reweigh.data.columns import Columns, select_columns
from reweigh.data.lineage import is_untrained_agent, learned_from
from reweigh.data.log import BanditLog, by_place, columns_of, header_of, held_log, rounds_of
from reweigh.data.units import find_recurrence, with_unit
from reweigh.data.views import only_rows
from reweigh.evaluation._costs import (
    Costs,
    as_costs,
    costs_by_label,
    learned_costs,
    net_of_costs,
)
from reweigh.evaluation.diagnostics._audit import Audit, as_drawn, unthinned
from reweigh.evaluation.diagnostics._findings import on_heavy_tail
from reweigh.evaluation.diagnostics._tails import heavy_tail
from reweigh.evaluation.estimators._methods import EXACT_ANYTIME, Method, as_method
from reweigh.evaluation.estimators._protocol import Against, Estimator
from reweigh.evaluation.estimators._survey import Range, as_range
from reweigh.evaluation.intervals._estimate import Estimate
from reweigh.evaluation.intervals._guardrails import Guardrail
from reweigh.evaluation.intervals._measure import Contrast, Settings
from reweigh.evaluation.intervals._pairing import traffic
from reweigh.evaluation.intervals._test_period import randomised_stretch
from reweigh.evaluation.intervals._vouching import on_vouching
from reweigh.evaluation.weights._groups import ActionGroups
from reweigh.evaluation.weights._importance import Weigher, weigh_greedy, weigher
from reweigh.models.featurizer import NewValues
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.matching import PolicyOnLog, ready
from reweigh.policy.overlap import fresh_units, overlap_warnings
from reweigh.protocols import AnyPolicy, PolicyLike, RewardModel, require_reward_model

BASELINE = "baseline"
_PROBED_ROUNDS = 2000
_WATCHED = (
    "This log is still growing, so its interval holds however often you look. For a single look "
    "that was planned in advance, the method 'stabilized' is narrower."
)
_SLOTS = (
    "Each slot is judged as a round of its own. That assumes that an item's reward depends on the "
    "item and its slot, and not on what the other slots hold."
)


class Trial:
    """`policies` are keyed by what messages call them, such as "policy" and `BASELINE`.

    `whole` is the audit of a longer log that these rounds are from. What it found holds here too.

    Attributes:
        rounds: The rounds to judge on.
        log: The same, with rewards net of costs.
        settings: For an `Evaluation` of that log.
    """

    def __init__(
        self,
        policies: Mapping[str, AnyPolicy],
        log: BanditLog,
        method: str | Estimator | None,
        reward_range: Sequence[float] | None,
        allow_overlap: bool = False,
        costs: Costs | None = None,
        regressor: RewardModel | None = None,
        whole: Audit | None = None,
    ) -> None:
        log, bounds = by_place(log), as_range(reward_range)
        header, rounds_a_day = header_of(log), traffic(log if whole is None else whole.log)
        chosen = as_method(method or ("anytime" if header.growing else "stabilized"))
        if regressor is not None and not chosen.uses_model:
            raise ValueError(
                f"method {chosen.name!r} has no reward model, so it takes no regressor"
            )
        self._policies = {name: ready(each, log) for name, each in policies.items()}
        self._remarks = {
            name: [*overlap_warnings(policy, log, allow_overlap, name), *_untrained(policy, name)]
            for name, policy in self._policies.items()
        }
        log = self._fair_rounds(log, allow_overlap)
        self.audit = audit = Audit(log, drift=chosen.weighs_time)
        if whole is not None:
            audit.inherit(whole)
        log = with_unit(log, audit.recurrence) if audit.recurrence else log
        if chosen.keeps_value_in_range:  # the others are given the weights as they were logged
            log = unthinned(log)
        self._common += [*self._audit_warnings(bounds is not None), *header.concerns]
        self._void: set[str] = set()
        self._void_readers_of_outcomes(log)
        for name, policy in self._policies.items():
            if isinstance(policy, LearnedPolicy):
                new = NewValues(policy.featurizer.contexts).add(audit.sample.contexts)
                self._remarks[name] += new.warnings(name)
                self._remarks[name] += policy.on_new_values(header.catalogue, name)
        self._common += [_SLOTS] * (header.position is not None)
        self._groups = None
        if chosen.grouped_by is not None:
            usable = audit.model_catalogue.features.names if audit.model_catalogue else ()
            self._groups = ActionGroups(log, usable, chosen.grouped_by)
        vector = learned_costs([*policies.values()], log) if costs is None else as_costs(costs, log)
        self._costs = costs_by_label(vector, log)
        self.rounds, self.log, self._method = log, net_of_costs(log, vector), chosen
        # A model that reads an outcome absorbs the effect, and no test can be sure to see that.
        features = [
            name
            for name in audit.plain_features
            if chosen.trusts_model or name not in header.unvouched
        ]
        self.settings = Settings(
            self._method_for(bounds),
            bounds and (bounds[0] - float(vector.max()), bounds[1] - float(vector.min())),
            select_columns(features, audit.sample.contexts),
            None if regressor is None else require_reward_model(regressor),
            audit.in_time_order,
            () if self._groups else _steady(audit),
            growing=chosen.is_watched,
            catalogue=audit.model_catalogue,
            is_fixed=audit.is_fixed,
            holes=audit.holes,
            rounds_a_day=rounds_a_day,
        )
        self._notes = [*header.notes]
        self._notes += [_WATCHED] * (method is None and header.growing)
        if self.settings.method.uses_model and not audit.blocks_verdict:
            self._notes += on_vouching(log, audit, features)

    def only(self, rows: np.ndarray) -> "Trial":
        """The same question, about the rounds that the boolean `rows` marks."""
        part = copy(self)
        part.rounds, part.log = only_rows(self.rounds, rows), only_rows(self.log, rows)
        part._policies = self._on_rows(rows)
        return part

    def against(self, baseline: str) -> "Trial":
        """The same policies on the same rounds, with this baseline, such as "constant:a"."""
        other = copy(self)
        other._policies = self._policies | {BASELINE: baseline}
        other._remarks, other._void = self._remarks | {BASELINE: []}, self._void - {BASELINE}
        return other

    def metrics(self, guardrails: Sequence[Guardrail]) -> dict[str, Settings]:
        """How to judge each metric. Only the reward was tested for drift, so rounds weigh alike."""
        found, needed = {}, [each.metric for each in guardrails]
        ranges = {each.metric: each.range for each in guardrails if each.range}
        for name in header_of(self.log).roles.metrics:
            try:
                self.log.with_reward(name)
            except ValueError as error:
                if name in needed:
                    raise
                self._common.append(f"The metric {name!r} is left out. In {error}.")
                continue
            found[name] = self.settings._replace(
                method=self._method_for(ranges.get(name)),
                reward_range=ranges.get(name),
                steady=(),
                is_metric=True,
            )
            if index := heavy_tail(self.audit.sample.rounds.extras[name].astype(float)):
                self._common.append(f"For the metric {name!r}: {on_heavy_tail(index).message}")
        return found

    def weigher(self, name: str) -> Weigher:
        weigh = weigher(self._policies[name], self.log)
        return weigh if self._groups is None else self._groups.weigher(weigh)

    @cached_property
    def greedy(self) -> Weigher:
        """The logger's most likely action."""
        return weigh_greedy if self._groups is None else self._groups.weigher(weigh_greedy)

    def contrasts(self, names: Sequence[str], baseline: AnyPolicy | None) -> list[Contrast]:
        """A baseline that is a policy must have been given as `BASELINE`."""
        if baseline is not None and BASELINE in self._policies:
            other = self.weigher(BASELINE)
            return [Contrast(self.weigher(name), "policy", other) for name in names]
        if baseline != "greedy":
            against: Against = "nothing" if baseline is None else "logger"
            return [Contrast(self.weigher(name), against) for name in names]
        if not self.log.has_probabilities:
            raise ValueError(
                "the baseline 'greedy' needs every action's probability, and this log has only "
                "the chosen propensities"
            )
        return [Contrast(self.weigher(name), "greedy", self.greedy) for name in names]

    def reported(self, estimate: Estimate, name: str) -> Estimate:
        """With the costs, and with all that there is to say of this policy and of the log."""
        remarks = [*self._remarks.get(name, ()), *self._remarks.get(BASELINE, ())]
        warnings = tuple(dict.fromkeys([*remarks, *estimate.warnings, *self._common]))
        valid = estimate.valid and not (self.audit.blocks_verdict or self._void & {name, BASELINE})
        notes = tuple(self._notes)
        return replace(estimate, warnings=warnings, notes=notes, costs=self._costs, valid=valid)

    def _method_for(self, bounds: Range | None) -> Method:
        """The exact form of "anytime" needs a range, and rounds that are drawn one by one."""
        is_exact = self._method.is_watched and bounds and header_of(self.log).roles.unit is None
        return EXACT_ANYTIME if is_exact else self._method

    def _fair_rounds(self, log: BanditLog, allow_overlap: bool) -> BanditLog:
        """Without units that were learned from, and a period in which nothing else was tried."""
        policies = [*self._policies.values()]
        knows_units = any(len(each.units) for policy in policies for each in learned_from(policy))
        drawn = as_drawn(log, find_recurrence(log)) if knows_units else log
        wanted, self._common = fresh_units(policies, drawn, allow_overlap)
        if (stretch := randomised_stretch(log)) and (wanted & stretch[0]).any():
            forced = only_rows(log, ~stretch[0])
            weighers = [weigher(each, forced) for each in self._on_rows(~stretch[0]).values()]
            if any(
                weigh(block).chosen.min() < 1 for weigh in weighers for block in forced.blocks()
            ):
                wanted &= stretch[0]
                self._common.append(stretch[1])
        if not wanted.all():
            log, self._policies = only_rows(log, wanted), self._on_rows(wanted)
        return log

    def _on_rows(self, rows: np.ndarray) -> dict[str, PolicyLike | np.ndarray | str]:
        pairs = self._policies.items()
        return {name: each[rows] if isinstance(each, np.ndarray) else each for name, each in pairs}

    def _audit_warnings(self, range_is_stated: bool) -> list[str]:
        return [
            str(finding)
            + " This estimate does without the order." * (finding.code == "not_in_time_order")
            for finding in self.audit.findings
            if not (range_is_stated and finding.code == "heavy_tails")
        ]

    def _void_readers_of_outcomes(self, log: BanditLog) -> None:
        """A policy that sees the outcome cannot be run, and no estimate of it means anything."""
        for name, policy in self._policies.items():
            if read := [f for f in self.audit.outcomes if _reads(policy, f, log)]:
                self._void.add(name)
                self._remarks[name].append(
                    f"The {name} chooses by {listed(read)}, which it seems is not known until "
                    "after the action. Learn it again without that."
                )


def judged_baseline(baseline: AnyPolicy | None) -> dict[str, AnyPolicy]:
    """The entry of a `Trial`'s policies for this baseline, if it is a policy."""
    if baseline is None or (isinstance(baseline, str) and baseline in ("logger", "greedy")):
        return {}
    if isinstance(baseline, str) and baseline != "uniform" and ":" not in baseline:
        raise ValueError(
            f"baseline must be 'logger', 'greedy', 'uniform' or a policy, not {baseline!r}"
        )
    return {BASELINE: baseline}


def _steady(audit: Audit) -> tuple[Against, ...]:
    """The questions whose answer can be taken to be the same in every round.

    The logger and its greedy rule change, so a lead over them never is. A faint trend that all
    actions share moves a value, but cancels between two policies.
    """
    if audit.drifts or not audit.in_time_order:
        return ()
    return ("policy",) if audit.may_drift else ("nothing", "policy")


def _untrained(policy: AnyPolicy, name: str) -> list[str]:
    note = (
        f"The {name} is an agent that has learned nothing yet, and is judged as it stands. To "
        "judge how it would learn from these rounds, use reweigh.evaluation.replay."
    )
    return [note] * is_untrained_agent(policy)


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

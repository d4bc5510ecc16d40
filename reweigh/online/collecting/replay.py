"""Judging a learning agent on a log, by rejection sampling.

A round is kept with probability rate·π(A|x)/g(A|x). If that is never above 1, it sums over the
logger's actions to `rate` in every context and at every time. So the kept rounds are an even
sample of the log's contexts, and their actions are draws from the agent's π.
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import stats

from reweigh._support.validation import real_number, rows_named, whole_number
from reweigh.data.candidates import Candidates
from reweigh.data.columns import Columns
from reweigh.data.kernel import goes_by_place
from reweigh.data.lineage import remember, replay_id
from reweigh.data.log import BanditLog, header_of, held_log, naming_rows, require_log, rounds_of
from reweigh.data.places import by_label, by_place
from reweigh.data.rounds import Rounds, content_id, join_rounds
from reweigh.evaluation.diagnostics._audit import Audit
from reweigh.online.collecting.player import require_as_many_actions, teach
from reweigh.policy.adapt import Chooser, Shown, adapt
from reweigh.policy.overlap import overlap_warnings
from reweigh.policy.policy import Policy
from reweigh.protocols import AgentLike, PolicyLike

_STREAM = 0x7265706C  # a log's own actions may have been drawn from the same seed
_NEGLIGIBLE_SHARE = 0.005
_FALSE_ALARMS = 1e-4
_FEW_ROUNDS = 100


def replay(
    agent: AgentLike | PolicyLike,
    log: BanditLog,
    *,
    seed: int = 0,
    batch_size: int = 1,
    rate: float | None = None,
    allow_overlap: bool = False,
) -> BanditLog:
    """Let an agent play and learn on a log, as it would have done live.

    It keeps about `rate` of the rounds: 1/K of a uniform log, and fewer of an adaptive one. The
    result is one run of that length. It does not tell what the agent earns in a longer one.

    Args:
        agent: An agent, which is updated in place, or a fixed policy.
        log: The rounds, in time order.
        seed: The seed of the draws that keep or skip each round.
        batch_size: The kept rounds between updates.
        rate: Each round's chance of being kept. By default it is the least probability that the
            logger gave, which is exact. A higher one keeps more rounds, but too few of the
            logger's rarest actions; a warning then says how much of the agent's play is lost.
        allow_overlap: Go on, with a warning, if the agent has already learned from these rounds.

    Returns:
        The rounds that the agent would have played, with its own probabilities. The mean of their
        `rewards` is what it earns. What makes that doubtful is in `warnings`, and is also warned.

    Examples:
        >>> import gymnasium as gym, reweigh
        >>> from reweigh.agents import EpsilonGreedy, Uniform
        >>> log = reweigh.collect(gym.make("reweigh/Margin-v0"), Uniform(2), rounds=1000)
        >>> played = replay(EpsilonGreedy(2), log, seed=0)
        >>> 400 < len(played) < 600
        True
    """
    chooser, described = adapt(agent), header_of(require_log(log)).described_actions
    if not isinstance(agent, AgentLike | Policy):
        raise ValueError(
            "replay takes an agent, with `probabilities` and `update`, which "
            f"{type(agent).__name__} lacks"
        )
    if header_of(log).grid or chooser.grid:
        raise ValueError(
            "replay needs a set of actions, and not amounts, of which it would keep too few "
            "rounds. Warm-start the agent on the earlier rounds, and `evaluate` it on the later"
        )
    if header_of(log).estimated:
        raise ValueError(
            "replay keeps each round by its propensity alone, so it needs true ones, and this "
            "log's are estimates. `compare` can judge a fixed policy on it"
        )
    if chooser.takes_candidates and described:
        log = by_place(log)
    else:  # it plays among all the labels, of which those that are not on offer are masked
        require_as_many_actions(chooser, (log := by_label(log)).n_actions, "the log")
        goes_by_place(agent, header_of(log), "the log")
    rng = np.random.default_rng([whole_number("seed", seed), _STREAM])
    least = min(map(_least_probability, log.blocks()))
    rate = least if rate is None else real_number("rate", rate, 0, 1)
    notes = [*overlap_warnings(agent, log, allow_overlap, "agent")]
    replayer = _Replayer(chooser, log, rate, whole_number("batch_size", batch_size, 1))
    try:
        with naming_rows(log):
            for block in log.blocks():
                start = block.first_round - log.first_round
                replayer.play(rounds_of(block), rng.random(len(block)), start)
            replayer.update()
    finally:
        if replayer.kept:
            remember(agent, log.run_id, log.first_round + len(log))
    if not replayer.kept:
        raise ValueError(
            f"none of the {len(log):,} rounds could be replayed at the rate {rate:.3g}. It takes "
            "a longer log, a logger that explores more, or a higher `rate`"
        )
    rounds = join_rounds(replayer.kept)
    notes += [str(finding) for finding in Audit(log).findings]
    notes += _doubts(rounds.size, len(log), rate, least, replayer.lost_share)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    header = replace(
        header_of(log),
        run_id=replay_id(log, content_id(rounds, rounds.size)),
        shared_draws=False,
        action_labels=header_of(log).true_labels,
        warnings=(*header_of(log).warnings, *notes),
    )
    return held_log(header, rounds, log.first_round)


class _Replayer:
    def __init__(self, agent: Chooser, log: BanditLog, rate: float, batch_size: int) -> None:
        self._agent, self._header = agent, header_of(log)
        self._rate, self._batch_size = rate, batch_size
        self._played = self._probed = 0
        self._lost = 0.0
        self._unlearned: list[Rounds] = []
        self._unlearned_rows: list[int] = []  # in the log
        self.kept: list[Rounds] = []

    @property
    def lost_share(self) -> float | None:
        """Of the agent's probability, what the log could not supply, if it holds all of g."""
        return self._lost / self._probed if self._probed else None

    def play(self, rounds: Rounds, uniforms: np.ndarray, start: int) -> None:
        # A round is kept if rate·π(A|x) is above its bar. Most bars are out of any π's reach.
        bars = uniforms * rounds.propensities
        waiting, earlier = np.flatnonzero(bars < self._rate), len(self.kept)
        while len(waiting):
            room = self._batch_size - self._played % self._batch_size
            rows = waiting[: (room + 1) * len(self._header.action_labels)]
            asked = rounds.take(rows)
            (shown, offers), labels = self._shown(asked), self._header.action_labels
            with rows_named((start + rows).item):
                given = self._agent.distribution_to_draw(shown, asked.masks, labels, offers)
            chances = given[np.arange(len(rows)), asked.actions]
            kept = np.flatnonzero(self._rate * chances > bars[rows])[:room]
            # The rounds after a full batch are asked about again, once the agent has learned.
            used = kept[-1] + 1 if len(kept) == room else len(rows)
            if asked.probabilities is not None:
                even = np.flatnonzero(uniforms[rows[:used]] < self._rate)  # whatever was played
                excess = given[even] - asked.probabilities[even] / self._rate
                self._lost += float(excess.clip(min=0).sum())
                self._probed += len(even)
            if len(kept):
                own = asked._replace(propensities=chances, probabilities=given, source_rows=None)
                self._unlearned_rows += (start + rows[kept]).tolist()
                self._keep(own.take(kept))
            waiting = waiting[used:]
        if len(self.kept) > earlier:  # a round's small arrays are mostly overhead
            self.kept[earlier:] = [join_rounds(self.kept[earlier:])]

    def update(self) -> None:
        if self._unlearned and self._agent.updates:
            batch = join_rounds(self._unlearned)
            with rows_named(self._unlearned_rows.__getitem__):
                teach(self._agent, *self._shown(batch), batch, self._header.action_labels)
        self._unlearned, self._unlearned_rows = [], []

    def _keep(self, rounds: Rounds) -> None:
        batches = np.full(rounds.size, self._played // self._batch_size)
        self.kept.append(rounds._replace(batches=batches))
        self._unlearned.append(self.kept[-1])
        self._played += rounds.size
        if self._played % self._batch_size == 0:
            self.update()

    def _shown(self, rounds: Rounds) -> tuple[Shown, Candidates | None]:
        header, contexts = self._header, rounds.contexts.copy()
        columns = Columns(contexts, header.feature_names, header.categories)
        if header.catalogue:
            return columns, held_log(header, rounds).candidates
        if header.one_hot_by_position:
            return self._agent.observed_dict(columns), None
        return columns if header.categories else self._agent.observed(contexts, columns.names), None


def _least_probability(block: BanditLog) -> float:
    given = block.propensities if block.probabilities is None else block.probabilities
    return float(given.min(where=given > 0, initial=1))


def _doubts(kept: int, total: int, rate: float, least: float, lost: float | None) -> Iterator[str]:
    # Where nothing is lost, the number kept is binomial, whatever the agent and the logger do.
    if lost is None and stats.binom.cdf(kept, total, rate) < _FALSE_ALARMS:
        lost = 1 - kept / (rate * total)
    if lost is None and rate > least:
        yield (
            f"The rate {rate:.3g} is above the least propensity, {least:.3g}. Actions that were "
            "rarer than the rate are replayed too seldom, and without every action's probability "
            "the log does not show by how much."
        )
    elif lost is not None and lost > _NEGLIGIBLE_SHARE:
        yield (
            f"Do not trust this replay: about {lost:.1%} of the agent's choices could not be "
            f"played, since the logger gave them a chance below the rate, {rate:.3g}, or none."
        )
    if kept < _FEW_ROUNDS and rate < 1 / _FEW_ROUNDS:
        yield (
            f"Only {kept} of the {total:,} rounds were replayed, at the rate {rate:.3g}. "
            "A higher `rate` keeps more, at the price of a bias."
        )

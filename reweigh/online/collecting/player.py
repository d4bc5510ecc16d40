"""An agent playing an env: ask for g_t, draw from it, and update after each batch."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol, cast

import numpy as np

from reweigh._support.labels import Label
from reweigh._support.sampling import draw_actions, spawn_streams
from reweigh._support.validation import as_distributions, refuse_rows, rows_from
from reweigh.data.candidates import Candidates, label_places
from reweigh.data.kernel import Drawn, goes_by_place, kernel_of, learn_layout, steady_for
from reweigh.data.lineage import remember
from reweigh.data.log import BanditLog, rounds_of
from reweigh.data.rounds import Rounds, as_written, join_rounds
from reweigh.envs._layout import Layout, grid_to_play
from reweigh.envs._texts import TextLayout
from reweigh.io.stored.checkpoint import AgentState, Checkpoint
from reweigh.online.collecting.recorder import Recorder
from reweigh.online.collecting.sources import AnyEnv, BulkSource, env_name, is_patched, open_source
from reweigh.policy.adapt import Chooser, Shown, adapt
from reweigh.policy.policy import Policy
from reweigh.protocols import AgentLike, Stateful

_BLOCK_SECONDS = 0.2
_BLOCK_CELLS = 2**18  # a block's arrays stay in the processor's cache
_FLOPS_AT_ONCE = 200_000_000  # about a tenth of a second, so that Ctrl-C gets its turn


class Player(Protocol):
    """What `collect` asks of an agent in an env, or of a stable-baselines3 model."""

    shared_draws: bool
    layout: Layout  # with the places that it plays

    def play(self, rounds: int, recorder: Recorder, config: Mapping[str, object]) -> None:
        """Announce the run, and play until so many are recorded or a callback says stop."""

    def remember(self, log: BanditLog, planned_id: str) -> None:
        """Note that the agent has learned from `log`, so that it is never judged on it."""


class AgentPlayer:
    """The log does not depend on how the play is cut into blocks, nor on whether it is compiled."""

    shared_draws = False

    def __init__(
        self, env: AnyEnv, agent: object, layout: Layout, batch_size: int, seed: int, delay: int
    ) -> None:
        self._agent, self._chooser, name = agent, adapt(agent), type(agent).__name__
        for method in ["probabilities"] + ["update"] * (not isinstance(agent, Policy)):
            if not self._chooser.has(method):
                raise ValueError(f"{name} is not an agent: it has no `{method}` method")
        self._grid = grid_to_play(self._chooser, layout.header.grid, env_name(env))
        self.layout = layout = layout.on_grid(self._grid)
        n_actions, n_features = len(layout.labels), len(layout.names)
        by_features = layout.shows_candidates(self._chooser)
        if not (by_features or self._grid):
            require_as_many_actions(self._chooser, n_actions, env_name(env))
        self._has_text = isinstance(layout, TextLayout)
        if self._has_text or layout.header.feature_names != layout.names:
            learn_layout(agent, layout.header)
        self._by_place = goes_by_place(agent, layout.header, env_name(env)) and not self._has_text
        env_seed, self._rng = spawn_streams(seed)
        self._source = open_source(env, env_seed)
        # Rounds played side by side cannot learn from each other, so they share a batch.
        self._batch_size = -(-batch_size // self._source.width) * self._source.width
        self._delay = delay
        self._in_bulk = isinstance(self._source, BulkSource) and not is_patched(agent)
        self._kernel = (
            kernel_of(agent) if self._in_bulk and self._by_place and not by_features else None
        )
        self._most = max(_BLOCK_CELLS // (n_actions + n_features), 1)
        if self._kernel:
            work = n_actions * (n_features**2 + 200)
            self._most = min(self._most, max(_FLOPS_AT_ONCE // work, 1))
        self._unlearned = _Backlog()
        self._unsent: list[Rounds] = []
        self._played = 0
        self._learned = 0  # the rounds that the agent has been updated on

    def play(self, rounds: int, recorder: Recorder, config: Mapping[str, object]) -> None:
        agent, run = self._agent, recorder.header.run_id
        if self._chooser.is_stateful:
            recorder.snapshot = lambda: AgentState.of(cast(Stateful, agent), self._learned)
        recorder.notifier.on_start("collect", rounds, config)
        try:
            while self._played < rounds:
                look = recorder.notifier.rounds_to_next_look(self._played) or rounds
                self._play_block(min(self._played + look, rounds), rounds)
                remember(agent, run, self._played)
                if self._unsent and recorder.add(self._take_unsent()):
                    break
            self._update(self._played)  # a last batch that is not full, and delayed rewards
        finally:
            if self._unsent:  # an error cut a block short
                recorder.keep(self._take_unsent())

    def remember(self, log: BanditLog, planned_id: str) -> None:
        remember(self._agent, log.run_id, self._played, formerly=planned_id)

    def _take_unsent(self) -> Rounds:
        parts, self._unsent = self._unsent, []
        return join_rounds(parts)

    def _play_block(self, until: int, end: int) -> None:
        """Play towards round `until`, for a moment. No round past `end` is ever played."""
        deadline = time.monotonic() + _BLOCK_SECONDS
        while self._played < until and time.monotonic() < deadline:
            wanted = min(until - self._played, self._most)
            into_batch = self._played % self._batch_size
            if self._kernel and not into_batch and wanted >= self._batch_size:
                self._play_compiled(wanted - wanted % self._batch_size)
                return
            wanted = min(wanted, self._next_change() - self._played)
            self._play_plainly(min(max(wanted, self._source.width), end - self._played))

    def _next_change(self) -> int:
        """The end of the first batch after which the agent may choose otherwise."""
        informed = self._played + 1
        if self._in_bulk and not self._kernel:
            informed = max(informed, self._learned + steady_for(self._agent) + self._delay)
        return -(-informed // self._batch_size) * self._batch_size

    def resume(self, checkpoint: Checkpoint) -> None:
        """The env draws the logged rounds again. The agent goes on from its snapshot, if any."""
        log, learned = checkpoint.log(), 0
        if checkpoint.agent is not None:
            cast(Stateful, self._agent).set_state(checkpoint.agent.arrays)
            self._chooser = adapt(self._agent)  # its state says whether it plays candidates
            learned = checkpoint.agent.rounds
        self._learned, first_informed = learned, learned + self._delay if learned else 0
        if isinstance(self._source, BulkSource) and self._grid is None:
            # Its draws ignore the actions, so the last block that was learned from is proof enough.
            while self._played + 2 * self._most <= learned:
                self._source.observe(self._most)
                self._source.act(np.zeros(self._most, dtype=int))
                self._rng.random(self._most)
                self._played += self._most
        for logged in self._replay_env(log[self._played :]):
            self._rng.random(logged.size)
            start = max(learned - self._played, 0)
            self._played += min(start, logged.size)
            while start < logged.size:
                stop = self._played - self._played % self._batch_size + self._batch_size
                if self._kernel and self._played > first_informed:  # it learns alike however cut
                    stop = max(stop, len(log) - 1 - (len(log) - 1) % self._batch_size)
                part = logged.cut(start, start + stop - self._played)
                is_last = self._played + part.size == len(log)
                if self._played == first_informed or (is_last and self._played > first_informed):
                    again = self._ask(part.contexts, part.masks)
                    assert part.probabilities is not None
                    _require_same("agent", np.allclose(again, part.probabilities, atol=1e-6))
                self._advance(part)
                start += part.size
        remember(self._agent, log.run_id, self._played)

    def _replay_env(self, log: BanditLog) -> Iterator[Rounds]:
        width = self._source.width
        for block in log.blocks(max(self._most // width, 1) * width):
            logged, start = rounds_of(block)._replace(contexts=self.layout.rows_of(block)), 0
            while start < logged.size:
                contexts, _ = self._source.observe(logged.size - start)
                part = logged.cut(start, start + len(contexts))
                rewards, _ = self._source.act(as_written(self.layout.header, part).actions)
                same = np.array_equal(contexts, part.contexts, equal_nan=not self._has_text)
                _require_same("env", same and np.array_equal(rewards, part.rewards))
                start += part.size
            yield logged

    def _play_compiled(self, count: int) -> None:
        assert isinstance(self._source, BulkSource) and self._kernel and self._chooser.reward_range
        contexts, masks = self._observe(count)
        rewards = self._source.drawn.rewards
        low, high = self._chooser.reward_range
        if not low <= rewards.min() <= rewards.max() <= high:
            raise ValueError(
                f"{self._chooser.name} needs rewards in [{low:g}, {high:g}], "
                f"but {env_name(self._source.env)} pays others"
            )
        waiting = self._played - self._learned
        due = max(waiting + count - self._delay, 0)
        given, actions = self._kernel(
            Drawn(contexts, masks, rewards, self._rng.random(count)),
            self._unlearned.take(due),
            self._batch_size,
            self._delay - waiting,
        )
        with rows_from(self._played):
            as_distributions(self._chooser.name, given, *rewards.shape)
        self._unsent.append(self._act(contexts, masks, given, actions))
        self._unlearned.add(self._unsent[-1].cut(max(due - waiting, 0), count))
        self._played += count
        self._learned += due

    def _play_plainly(self, most: int) -> None:
        contexts, masks = self._observe(most)
        given = self._ask(contexts, masks)
        uniforms = self._rng.random(len(given))
        if self._grid is None:
            rounds = self._act(contexts, masks, given, draw_actions(given, uniforms))
        else:
            places, amounts = self._grid.play(given, uniforms, self._source.actions.dtype)
            rounds = self._act(contexts, masks, given, places, amounts)
            rounds = rounds._replace(densities=rounds.propensities / self._grid.widths[places])
        self._unsent.append(rounds)
        self._advance(rounds)

    def _observe(self, most: int) -> tuple[np.ndarray, np.ndarray | None]:
        with rows_from(self._played):
            return self._source.observe(most)

    def _ask(self, contexts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        with rows_from(self._played):
            return self.layout.ask(self._chooser, contexts, masks)

    def _act(
        self,
        contexts: np.ndarray,
        masks: np.ndarray | None,
        given: np.ndarray,
        actions: np.ndarray,
        amounts: np.ndarray | None = None,
    ) -> Rounds:
        if not self._has_text and np.isinf(contexts).any():
            infinite = np.isinf(contexts).any(axis=1)
            refuse_rows(infinite, lambda _: "the env showed an infinite context", self._played)
        rewards, regrets = self._source.act(actions if amounts is None else amounts)
        refuse_rows(
            ~np.isfinite(rewards),
            lambda row: f"{env_name(self._source.env)} paid {rewards[row]}, not a finite reward",
            self._played,
        )
        rows = np.arange(len(actions))
        propensities = given.take(rows * given.shape[1] + actions)
        batches = (self._played + rows) // self._batch_size
        return Rounds(
            contexts,
            actions,
            rewards,
            propensities,
            batches,
            given,
            masks,
            regrets,
            amounts=amounts,
        )

    def _advance(self, rounds: Rounds) -> None:
        self._unlearned.add(rounds)
        self._played += rounds.size
        self._update(self._played - self._played % self._batch_size - self._delay)

    def _update(self, until: int) -> None:
        if until <= self._learned:
            return
        batch, self._learned = join_rounds(self._unlearned.take(until - self._learned)), until
        if self._chooser.updates:
            contexts, offers = self.layout.read(self._chooser, batch.contexts.copy())
            if not self._by_place:
                contexts = self.layout.named_for(self._chooser, batch.contexts)
            with rows_from(until - batch.size):
                teach(self._chooser, contexts, offers, batch, self.layout.labels)


def teach(
    agent: Chooser,
    contexts: Shown,
    offers: Candidates | None,
    batch: Rounds,
    labels: Sequence[Label],
) -> None:
    """Update an agent, with copies that it is free to change. The batch's actions are `labels`."""
    actions, own = batch.actions.copy(), agent.action_labels
    propensities = batch.propensities
    if batch.amounts is not None and batch.densities is not None:
        actions, propensities = batch.amounts.copy(), batch.densities
    elif offers is None and own is not None:
        actions = label_places(labels, own)[actions]
    outcomes = actions, batch.rewards.copy(), propensities.copy()
    update = cast(AgentLike, agent.source).update
    if offers is None:
        update(contexts, *outcomes)
    else:
        update(agent.shown(contexts), *outcomes, candidates=offers)  # type: ignore[call-arg]


def require_as_many_actions(agent: Chooser, n_actions: int, place: str) -> None:
    """One that has labels is matched by those."""
    if agent.action_labels is None and agent.n_actions not in (None, n_actions):
        raise ValueError(f"{agent.name} has {agent.n_actions} actions, but {place} has {n_actions}")


def _require_same(what: str, same: bool) -> None:
    if not same:
        raise ValueError(
            f"cannot resume: the {what} does not repeat the rounds in the checkpoint. It must "
            "be made afresh with the same settings, and draw from its seed alone"
        )


class _Backlog:
    """Rounds that the agent has yet to learn from. Taking some does not slow as more wait."""

    def __init__(self) -> None:
        self._parts: deque[Rounds] = deque()

    def add(self, rounds: Rounds) -> None:
        if rounds.size:
            self._parts.append(rounds._replace(probabilities=None, masks=None, regrets=None))

    def take(self, most: int) -> list[Rounds]:
        """The oldest rounds, in parts."""
        taken = []
        while most and self._parts:
            part = self._parts.popleft()
            if part.size > most:
                self._parts.appendleft(part.cut(most, part.size))
                part = part.cut(0, most)
            taken.append(part)
            most -= part.size
        return taken

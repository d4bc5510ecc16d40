"""An agent playing an env: ask for g_t, draw from it, and update after each batch."""

import time
from collections.abc import Iterator

import numpy as np

from reweigh._support.sampling import draw_actions, spawn_streams
from reweigh._support.validation import as_distributions, refuse_rows, rows_from
from reweigh.data.columns import Columns
from reweigh.data.kernel import kernel_of, learn_layout, steady_for
from reweigh.data.log import (
    BanditLog,
    header_of,
    rounds_of,
)
from reweigh.data.rounds import Header, Rounds, join_rounds
from reweigh.models.observations import from_one_hot, one_hot
from reweigh.online.collecting.backlog import Backlog
from reweigh.online.collecting.offers import offer_env
from reweigh.online.collecting.sources import (
    AnyEnv,
    BulkSource,
    env_name,
    env_names,
    is_patched,
    open_source,
)
from reweigh.policy.adapt import adapt
from reweigh.policy.policy import Policy
from reweigh.protocols import PolicyLike

_BLOCK_SECONDS = 0.2
_BLOCK_CELLS = 2**18  # a block's arrays stay in the processor's cache


class Player:
    """Plays on from round to round. The log does not depend on how the play is cut into blocks."""

    def __init__(
        self, env: AnyEnv, agent: PolicyLike, header: Header, batch_size: int, seed: int, delay: int
    ) -> None:
        self._name = type(agent).__name__
        for method in ("probabilities", "update")[: 1 if isinstance(agent, Policy) else 2]:
            if not callable(getattr(agent, method, None)):
                raise ValueError(f"{self._name} is not an agent: it has no `{method}` method")
        self._labels, self._features = env_names(env)
        self._header = header
        self._offers = offer_env(env) if adapt(agent).takes_candidates else None
        by_label = self._offers or getattr(agent, "action_labels", None) is not None
        if not by_label and (stated := getattr(agent, "n_actions", None)) not in (
            None,
            len(self._labels),
        ):
            raise ValueError(
                f"{self._name} has {stated} actions, but {env_name(env)} has {len(self._labels)}"
            )
        if header.feature_names != self._features:
            learn_layout(agent, header)
        env_seed, self._rng = spawn_streams(seed)
        self._source = open_source(env, env_seed)
        self._agent, self._delay = agent, delay
        # Rounds played side by side cannot learn from each other, so they share a batch.
        self._batch_size = -(-batch_size // self._source.width) * self._source.width
        self._plain = not isinstance(self._source, BulkSource) or is_patched(agent)
        self._kernel = None if self._plain or self._offers else kernel_of(agent)
        self._most = max(_BLOCK_CELLS // (len(self._labels) + len(self._features)), 1)
        if self._kernel:
            from reweigh.online.collecting.compiled_loop import rounds_at_once

            self._most = min(self._most, rounds_at_once(len(self._labels), len(self._features)))
        self._unlearned = Backlog()
        self._unsent: list[Rounds] = []
        self.played = 0
        self.learned = 0  # the rounds that the agent has been updated on

    def play(self, until: int, end: int) -> None:
        """Play towards round `until`, for a moment. No round past `end` is ever played."""
        deadline = time.monotonic() + _BLOCK_SECONDS
        while self.played < until and time.monotonic() < deadline:
            wanted = min(until - self.played, self._most)
            into_batch = self.played % self._batch_size
            if self._kernel and not into_batch and wanted >= self._batch_size:
                self._play_compiled(wanted - wanted % self._batch_size)
                return
            wanted = min(wanted, self._next_change() - self.played)
            self._play_plainly(min(max(wanted, self._source.width), end - self.played))

    def _next_change(self) -> int:
        """The end of the first batch after which the agent may choose otherwise."""
        informed = (
            0
            if self._plain or self._kernel
            else self.learned + steady_for(self._agent) + self._delay
        )
        return -(-max(informed, self.played + 1) // self._batch_size) * self._batch_size

    def take_block(self) -> Rounds | None:
        """The rounds played since the last call, also after an error cut the play short."""
        parts, self._unsent = self._unsent, []
        return join_rounds(parts) if parts else None

    def finish(self) -> None:
        """Let the agent learn from a last batch that is not full, and from delayed rewards."""
        self._update(self.played)

    def catch_up(self, log: BanditLog, learned: int) -> None:
        """Replay `log`, of which the agent already knows the first `learned` rounds."""
        self.learned, first_informed = learned, learned + self._delay if learned else 0
        for logged in self._replay_env(log):
            self._rng.random(logged.size)
            start = max(learned - self.played, 0)
            self.played += min(start, logged.size)
            while start < logged.size:
                part = logged.cut(start, start + self._batch_size - self.played % self._batch_size)
                is_last = self.played + part.size == len(log)
                if self.played == first_informed or (is_last and self.played > first_informed):
                    again = self._ask(part.contexts, part.masks)
                    assert part.probabilities is not None
                    self._require_same("agent", np.allclose(again, part.probabilities, atol=1e-6))
                self._advance(part)
                start += part.size

    def _replay_env(self, log: BanditLog) -> Iterator[Rounds]:
        width = self._source.width
        for block in log.blocks(max(self._most // width, 1) * width):
            logged, start = rounds_of(block), 0
            if header_of(block).one_hot_by_position:
                flat = one_hot(block.contexts, block.feature_names, block.categories)
                logged = logged._replace(contexts=flat)
            while start < logged.size:
                contexts, _ = self._source.observe(logged.size - start)
                part = logged.cut(start, start + len(contexts))
                rewards, _ = self._source.act(part.actions)
                same = np.array_equal(contexts, part.contexts, equal_nan=True)
                self._require_same("env", same and np.array_equal(rewards, part.rewards))
                start += part.size
            yield logged

    def _require_same(self, what: str, same: bool) -> None:
        if not same:
            raise ValueError(
                f"cannot resume: the {what} does not repeat the rounds in the checkpoint. It must "
                "be made afresh with the same settings, and draw from its seed alone"
            )

    def _play_compiled(self, count: int) -> None:
        from reweigh.online.collecting.compiled_loop import Offer, play_compiled

        assert isinstance(self._source, BulkSource) and self._kernel
        contexts, masks = self._observe(count)
        rewards = self._source.drawn.rewards
        low, high = self._kernel.reward_range
        if low > -np.inf and not low <= rewards.min() <= rewards.max() <= high:
            raise ValueError(
                f"{self._name} needs rewards in [{low:g}, {high:g}], "
                f"but {env_name(self._source.env)} pays others"
            )
        waiting = self.played - self.learned
        due = max(waiting + count - self._delay, 0)
        given, actions = play_compiled(
            self._kernel,
            Offer(contexts, masks, rewards, self._rng.random(count)),
            self._unlearned.take(due),
            self._batch_size,
            self._delay - waiting,
        )
        as_distributions(self._name, given, count, len(self._labels), None, self.played)
        self._unsent.append(self._act(contexts, masks, given, actions))
        self._unlearned.add(self._unsent[-1].cut(max(due - waiting, 0), count))
        self.played += count
        self.learned += due

    def _play_plainly(self, most: int) -> None:
        contexts, masks = self._observe(most)
        given = self._ask(contexts, masks)
        rounds = self._act(
            contexts, masks, given, draw_actions(given, self._rng.random(len(given)))
        )
        self._unsent.append(rounds)
        self._advance(rounds)

    def _observe(self, most: int) -> tuple[np.ndarray, np.ndarray | None]:
        with rows_from(self.played):
            return self._source.observe(most)

    def _ask(self, contexts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        if self._offers:
            shared, offers = self._offers.unfold(contexts)
            asked = shared, masks, self._labels, self.played
            return adapt(self._agent).distribution_to_draw(*asked, offers.within(masks))
        wanted = getattr(self._agent, "feature_names", None)
        if self._header.one_hot_by_position and wanted and not {*wanted} <= {*self._features}:
            shown: np.ndarray | Columns = from_one_hot(contexts, self._header)
        else:
            names = self._features if self._header.categories else self._header.feature_names
            shown = adapt(self._agent).observed(contexts.copy(), names)
        return adapt(self._agent).distribution_to_draw(shown, masks, self._labels, self.played)

    def _act(
        self, contexts: np.ndarray, masks: np.ndarray | None, given: np.ndarray, actions: np.ndarray
    ) -> Rounds:
        if np.isinf(contexts).any():
            infinite = np.isinf(contexts).any(axis=1)
            refuse_rows(infinite, lambda _: "the env showed an infinite context", self.played)
        rewards, regrets = self._source.act(actions)
        refuse_rows(
            ~np.isfinite(rewards),
            lambda row: f"{env_name(self._source.env)} paid {rewards[row]}, not a finite reward",
            self.played,
        )
        rows = np.arange(len(actions))
        propensities = given.take(rows * given.shape[1] + actions)
        batches = (self.played + rows) // self._batch_size
        return Rounds(contexts, actions, rewards, propensities, batches, given, masks, regrets)

    def _advance(self, rounds: Rounds) -> None:
        self._unlearned.add(rounds)
        self.played += rounds.size
        self._update(self.played - self.played % self._batch_size - self._delay)

    def _update(self, until: int) -> None:
        if until <= self.learned:
            return
        batch, self.learned = join_rounds(self._unlearned.take(until - self.learned)), until
        if hasattr(self._agent, "update"):
            contexts, *played = (
                part.copy() for part in batch[:4]
            )  # actions, rewards, propensities
            with rows_from(until - batch.size):
                if self._offers:
                    shared, offers = self._offers.unfold(contexts)
                    self._agent.update(adapt(self._agent).shown(shared), *played, candidates=offers)
                else:
                    self._agent.update(contexts, *played)

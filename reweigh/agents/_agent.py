"""What an agent is, and the one that is a model and a strategy."""

import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self, get_args

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.labels import Label, listed, shown
from reweigh._support.validation import (
    RowError,
    as_floats,
    as_mask,
    refuse_rows,
    require_probabilities,
)
from reweigh.agents._compiled import (
    BAD_ACTION,
    BAD_CONTEXT,
    BAD_REWARD,
    CompiledModel,
    call,
    explore_rows,
    find_fault,
    learn_rows,
    play_rows,
)
from reweigh.agents._loop import play_batches
from reweigh.agents._model_choice import Model, ModelChoice, Purpose
from reweigh.agents._names import (
    KnownNames,
    own_actions,
    require_same_kind,
    suits_a_line,
    with_own_columns,
)
from reweigh.agents._strategies import NormalSampling, Strategy
from reweigh.data.amounts import CELLS, Grid
from reweigh.data.arrays import action_count
from reweigh.data.candidates import Candidates
from reweigh.data.columns import Contexts, as_contexts, default_names, is_one_row, with_whole_lists
from reweigh.data.kernel import Drawn, HasKernel, Kernel
from reweigh.data.lineage import Lineage, learned_from, runs_as_state, runs_in_state
from reweigh.data.log import BanditLog, columns_of, header_of, naming_rows, require_log, rounds_of
from reweigh.data.offers import GivenCandidates, OfferNames, with_offers
from reweigh.data.rounds import Header, Rounds
from reweigh.io.legacy import upgrade_agent_state
from reweigh.models.forecast import OnlineModel
from reweigh.models.pairs import Pairs
from reweigh.policy.adapt import adapt
from reweigh.policy.overlap import first_fresh_row


class Agent(ABC):
    """A learning rule for choosing actions. Any object with the two methods will do.

    An agent may add `get_state()` and `set_state(state)`, which exchange a dict of plain arrays.
    Without them, resuming a run replays its log through `update`.

    Args:
        n_actions: The number of actions, K. For amounts it counts the cells, 100 by default.
        action_range: The lowest and the highest amount, if the action is a number. g_t is then the
            chance of each of K equal cells, within which the amount is uniform.
    """

    action_range: tuple[float, float] | None = None
    grid: Grid | None = None

    def __init__(
        self, n_actions: int | None = None, *, action_range: tuple[float, float] | None = None
    ) -> None:
        if n_actions is None and action_range is None:
            raise ValueError(
                f"{type(self).__name__} needs n_actions or, if the action is a number, action_range"
            )
        self.n_actions = action_count(CELLS if n_actions is None else n_actions)
        if action_range is not None:
            self.grid = Grid.over(action_range, self.n_actions)
            self.action_range = self.grid.ends

    def density(self, contexts: Contexts, amounts: ArrayLike) -> np.ndarray:
        """Give the present g_t of an agent that plays amounts. Calling this changes nothing.

        Args:
            contexts: A row for each round.
            amounts: One for each row. A single amount or row goes with all the others.

        Returns:
            The exact density of each amount, in its own units. It is 0 outside the range.
        """
        return adapt(self).density(contexts, amounts)

    @abstractmethod
    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        """Give the present g_t. Calling this changes nothing.

        Args:
            contexts: A row for each round.
            mask: Which actions each row allows, with shape (n, K) or (K,).

        Returns:
            An (n, K) matrix whose rows are distributions over the allowed actions.
        """

    @abstractmethod
    def update(
        self, contexts: Contexts, actions: ArrayLike, rewards: ArrayLike, propensities: ArrayLike
    ) -> None:
        """Learn from a batch of rounds.

        Args:
            contexts: A row for each round.
            actions: The index of each played action, or the amount.
            rewards: What each round paid.
            propensities: The probability that each played action had, or the amount's density.
        """


class ModelAgent(Agent, HasKernel):
    """A model of the rewards, and a strategy that explores by it. Its constructor is not public."""

    # What it knows its places by, once a log or a Dict env has told it.
    action_labels: tuple[Label, ...] | None = None
    feature_names: tuple[str, ...] | None = None

    def __init__(
        self,
        n_actions: int | None,
        action_range: tuple[float, float] | None,
        strategy: Strategy,
        choice: ModelChoice,
    ) -> None:
        if n_actions is not None and action_range is not None:
            raise ValueError("action_range takes the place of n_actions: give only one of them")
        super().__init__(n_actions, action_range=action_range)
        self._strategy, self._choice = strategy, choice
        self._purpose: Purpose = "amounts" if self.grid else "actions"
        self._model = choice.new(self._purpose, self.n_actions)
        self._names, self._rounds = KnownNames(), 0
        self._all_allowed = np.ones((1, self.n_actions), dtype=bool)
        self.reward_range = self._model.reward_range
        self._set_lineage(())

    @property
    def takes_candidates(self) -> bool:
        """Whether it may be given candidates: it has learned from those, or from nothing yet."""
        return self._purpose == "candidates" or self._may_turn_to("candidates")

    def probabilities(
        self,
        contexts: Contexts,
        mask: ArrayLike | None = None,
        candidates: GivenCandidates | None = None,
    ) -> np.ndarray:
        """Give the present g_t. Calling this changes nothing.

        Args:
            contexts: A row for each round.
            mask: Which actions each row allows, with shape (n, K) or (K,).
            candidates: The actions on offer, in any form that `Policy.predict` takes. One model
                then serves them all, and they may be any number, whatever `n_actions` is.

        Returns:
            An (n, K) matrix of distributions, or one with a column for each candidate.
        """
        purpose, contexts, offers = self._as_taken(contexts, candidates)
        model = self._model_for(purpose)
        if isinstance(model, CompiledModel):
            rows, state = model.read(contexts)
            allowed, out = self._allowed(mask, len(rows)), np.empty((len(rows), self.n_actions))
            given = model.arithmetic, state, self._strategy, self._rounds + 1, rows, allowed, out
            kinds = type(model.arithmetic), type(self._strategy)
            if (bad := call(play_rows, kinds, *given)) >= 0:
                raise self._refusal(BAD_CONTEXT, bad, rows[bad])
            return out
        if offers is None:
            pairs = model.encode(contexts, None)
            allowed = self._allowed(mask, len(pairs))
            self._require_sound(model, pairs, np.zeros(len(pairs)), np.zeros(len(pairs)))
        else:
            require_probabilities(*offers.shape)
            pairs = model.encode(contexts, offers.within(as_mask(mask, *offers.shape)))
            allowed = pairs.mask
            refuse_rows(~allowed.any(axis=1), lambda _: "the mask allows no candidate")
        strategy = self._strategy
        if isinstance(strategy, NormalSampling) and (best := model.best_chances(pairs)) is not None:
            floor = strategy.floor * (model.rounds + 1) ** -strategy.floor_decay
            return (1 - floor) * best + floor / self.n_actions
        out = np.empty((len(pairs), allowed.shape[1]))
        explore_rows(strategy, model.forecast(pairs), model.rounds + 1, allowed, out)
        return out

    def update(
        self,
        contexts: Contexts,
        actions: ArrayLike,
        rewards: ArrayLike,
        propensities: ArrayLike | None = None,
        candidates: GivenCandidates | None = None,
    ) -> None:
        """Learn from a batch of rounds.

        Args:
            contexts: A row for each round.
            actions: The index of each played action, its place among the candidates, or the amount.
            rewards: What each round paid.
            propensities: Not used.
            candidates: Those that `probabilities` was given.
        """
        purpose, contexts, offers = self._as_taken(contexts, candidates)
        model = self._model_for(purpose)
        if self.grid is not None:
            actions = self.grid.places(self.grid.checked(as_floats("actions", actions).ravel()))
        if isinstance(model, CompiledModel):
            rows, state = model.read(contexts)
            played, paid = _outcomes(len(rows), actions, rewards)
            given = model.arithmetic, state, rows, played, paid, *map(float, self.reward_range)
            fault, row = call(learn_rows, type(model.arithmetic), *given)
            if fault:
                raise self._refusal(fault, row, (rows, played, paid)[fault - 1][row])
            model.state = state
        else:
            if offers is not None:  # only the played candidates need encoding
                places = _outcomes(len(offers), actions, rewards)[0]
                offers, actions = _only(offers, places), np.zeros(len(offers))
            pairs = model.encode(contexts, offers)
            played, paid = _outcomes(len(pairs), actions, rewards)
            self._require_sound(model, pairs, played, paid)
            model.adopt_names(contexts, offers)
            model.add(pairs, played.astype(int), paid)
            self._model, self._purpose = model, purpose
        self._rounds += len(played)

    def warm_start(
        self,
        log: BanditLog,
        *,
        action_labels: Sequence[Label] | None = None,
        feature_names: Sequence[str] | None = None,
    ) -> Self:
        """Learn from an earlier log, whose rounds are then never used to judge the agent.

        They count towards t, so it explores as if it had played them. From here on it knows its
        actions and columns by the log's names, and an env or a Decider may have them in any order.
        If anything is refused, the agent stays as it was.

        Args:
            log: The rounds, in time order. A stored log is read a block at a time.
            action_labels: The agent's actions, if the log lacks some of them. A log's actions that
                are only 0, 1, ... are indices into these.
            feature_names: The columns to read, which must be known before the action. By default
                they are the log's, without any that behaves like an outcome.

        Returns:
            The agent itself.

        Examples:
            >>> import reweigh
            >>> log = reweigh.read_log(
            ...     {"action": ["mail", "text"] * 50, "reward": [0, 1] * 50}, propensity="1/2"
            ... )
            >>> agent = reweigh.agents.BetaThompsonSampling(2, floor=0).warm_start(log)
            >>> reweigh.Decider(agent, seed=0, action_labels=["text", "mail"]).decide({"age": 41})
            Decision(id=0, action='text', probability=1.0)
        """
        require_same_kind(self.grid, header_of(require_log(log)).grid, action_labels)
        described = header_of(log).described_actions
        on_offer = described is not None and self.takes_candidates and action_labels is None
        has_learned = bool(self._rounds) and not on_offer  # a model of candidates knows its names
        wanted = self.feature_names if feature_names is None else feature_names
        if wanted is None and has_learned:
            wanted = default_names(len(log.feature_names))
        own = with_own_columns(log, wanted if self._reads_contexts else ())
        if seen := first_fresh_row(self, log):
            raise ValueError(
                f"the agent has already learned from the first {seen:,} of these {len(log):,} "
                f"rounds, or from later ones. Give it log[{seen}:], or start a new agent"
            )
        before, places = self.get_state(), None
        try:
            if self.grid is not None:
                self._adopt_names_of(own, self.grid.labels)
            elif not on_offer:
                known = self.action_labels
                labels, places = own_actions(log, self.n_actions, known, action_labels, has_learned)
                self._adopt_names_of(own, labels)
            for block in own.blocks():
                with naming_rows(block):
                    self._update_on(block, places)
            self._set_lineage((*learned_from(self), Lineage.of(own)))
        except BaseException:
            self.set_state(before)
            raise
        for fault in header_of(log).faults.values():
            warnings.warn(fault, stacklevel=2)
        return self

    def get_state(self) -> dict[str, np.ndarray]:
        """Take a snapshot.

        Returns:
            All that the agent has learned, and from which runs, as plain arrays.
        """
        state = {"rounds": np.array(self._rounds)} | self._model.get_state()
        state |= {"action_range": np.array(self.action_range)} if self.action_range else {}
        state |= self._names.state()
        if self._purpose in self._choice.later_purposes():
            state[f"for_{self._purpose}"] = np.array(True)
        return state | runs_as_state(learned_from(self))

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Go back to a snapshot.

        Args:
            state: What `get_state` returned, for an agent with the same settings.
        """
        state = upgrade_agent_state(state)
        marked = {each for each in get_args(Purpose) if f"for_{each}" in state}
        try:
            (purpose,) = marked or {"amounts" if self.grid else "actions"}
            same_range = (*state.get("action_range", ()),) == (self.action_range or ())
            if not (same_range and marked <= self._choice.later_purposes()):
                raise ValueError("it holds another model")
            model = self._choice.new(purpose, self.n_actions)
            model.set_state(state)
            if (rounds := int(state["rounds"])) and not model.get_state():
                raise ValueError("it holds another model")
        except (KeyError, ValueError) as error:
            raise ValueError(f"this state does not belong to {self!r}") from error
        self._model, self._purpose, self._rounds = model, purpose, rounds
        self._set_lineage(runs_in_state(state))
        self._set_names(self._names.restored(state))

    def __repr__(self) -> str:
        """With the settings that are not at their defaults, so that a new one changes no name."""
        own = vars(self) | ({"n_actions": None} if self.grid else {})
        settings = [
            f"{name}={own[name]!r}"
            for name, parameter in inspect.signature(type(self)).parameters.items()
            if name in own and repr(own[name]) != repr(parameter.default)
        ]
        return f"{type(self).__name__}({', '.join(settings)})"

    def _set_lineage(self, runs: tuple[Lineage, ...]) -> None:
        self.learned_from, self._warm_starts = runs, sum(each.is_hashed for each in runs)

    def _set_names(self, names: KnownNames) -> None:
        """Names that a user has given it stay until it is told others."""
        if names.labels or self._names.labels:
            self.action_labels = names.labels
        if names.columns or self._names.columns:
            self.feature_names = tuple(names.columns) or None
        self._names = names

    @property
    def _reads_contexts(self) -> bool:
        return not isinstance(self._model, CompiledModel) or self._model.reads_contexts

    def _may_turn_to(self, purpose: Purpose) -> bool:
        return not (self._rounds or self.grid) and purpose in self._choice.later_purposes()

    def _adopt_names_of(self, log: BanditLog, labels: tuple[Label, ...]) -> None:
        if self._names.columns:
            self._set_names(replace(self._names, labels=labels))
        else:
            turns = self._may_turn_to("text") and not suits_a_line(log)
            self._set_names(KnownNames.of(log, labels, self._model.takes_text or turns))

    def _update_on(self, block: BanditLog, places: np.ndarray | None) -> None:
        """`places` are those of the log's actions among its own. With None, it takes the offers."""
        rounds, contexts = rounds_of(block), columns_of(block)
        paid = rounds.rewards, block.propensities
        if rounds.amounts is not None:
            played = rounds.amounts
        elif places is None:
            self.update(contexts, rounds.actions, *paid, candidates=block.candidates)
            return
        else:
            refuse_rows(
                (played := places[block.actions]) < 0,
                lambda row: (
                    f"{shown(block.action_labels[block.actions[row]])} was played, but the "
                    f"agent's actions are {listed(self._names.labels or (), 10)}"
                ),
            )
        self.update(contexts if self._names.columns else contexts.matrix, played, *paid)

    def _as_taken(
        self, contexts: Contexts, candidates: GivenCandidates | None
    ) -> tuple[Purpose, Contexts, Candidates | None]:
        """The model that these rounds call for, with the contexts and offers as it takes them."""
        if isinstance(contexts, dict) and is_one_row(contexts):
            contexts = with_whole_lists(contexts, self._names.columns, is_sure=True)
        if candidates is None and self._purpose != "candidates":
            contexts = self._names.read(contexts)
            if self._may_turn_to("text") and (self._names.takes_text or _has_text(contexts)):
                return "text", contexts, None
            return self._purpose, contexts, None
        if self.grid is not None:
            raise ValueError(f"{self!r} plays amounts, so it cannot take candidates")
        contexts, offers = with_offers(contexts, candidates, OfferNames())
        if offers is None:
            raise ValueError(f"{self!r} has learned from candidates, so it must be given some")
        if not self.takes_candidates:
            raise ValueError(
                f"{self!r} plays fixed actions, so it cannot take candidates. That needs a "
                "new agent, whose model is 'ridge' or 'kernel'"
            )
        return "candidates", contexts, offers

    def _model_for(self, purpose: Purpose) -> Model:
        """A new one is kept only once it has learned."""
        return (
            self._model if purpose == self._purpose else self._choice.new(purpose, self.n_actions)
        )

    def _allowed(self, mask: ArrayLike | None, rounds: int) -> np.ndarray:
        require_probabilities(rounds, self.n_actions)
        if self.grid is not None and mask is not None:
            raise ValueError(f"{self!r} plays amounts, which take no mask")
        allowed = as_mask(mask, rounds, self.n_actions)
        return self._all_allowed if allowed is None else allowed

    def _require_sound(
        self, model: OnlineModel, pairs: Pairs, actions: np.ndarray, rewards: np.ndarray
    ) -> None:
        rows = np.empty((len(pairs), 0)) if model.takes_gaps else pairs.contexts
        fault, row = find_fault(self.n_actions, rows, actions, rewards, *self.reward_range)
        if fault:
            raise self._refusal(fault, row, (rows, actions, rewards)[fault - 1][row])

    def _refusal(self, fault: int, row: int, value: object) -> ValueError:
        low, high = self.reward_range
        needs = {
            BAD_CONTEXT: "contexts that are finite numbers",
            BAD_ACTION: f"actions from 0 to {self.n_actions - 1}",
            BAD_REWARD: f"finite rewards in [{low:g}, {high:g}]",
        }
        return RowError(row, f"{type(self).__name__} needs {needs[fault]}, not {value}")

    def _kernel(self) -> Kernel | None:
        is_compiled = isinstance(self._model, CompiledModel) and not self._overrides_methods()
        return self._play if is_compiled and self.grid is None else None

    def _play(
        self, drawn: Drawn, earlier: Sequence[Rounds], batch_size: int, wait: int
    ) -> tuple[np.ndarray, np.ndarray]:
        model, count = self._model, len(drawn.rewards)
        assert isinstance(model, CompiledModel)
        contexts = np.concatenate([*(part.contexts for part in earlier), drawn.contexts])
        actions = np.concatenate([*(part.actions for part in earlier), np.empty(count, np.int64)])
        paid = np.concatenate([*(part.rewards for part in earlier), np.empty(count)])
        rows, model.state = model.read(contexts)
        masks = self._all_allowed if drawn.masks is None else drawn.masks
        given = np.empty(drawn.rewards.shape)
        agent = model.arithmetic, model.state, self._strategy, self._rounds
        rounds = rows, masks, drawn.rewards, drawn.uniforms
        self._rounds += max(count - wait, 0)
        play_batches(*agent, *rounds, batch_size, wait, given, actions, paid)
        return given, actions[-count:]

    def _steady_for(self) -> int:
        return 1 if self._overrides_methods() else self._model.steady_for

    def _overrides_methods(self) -> bool:
        """A subclass's own methods must be called, and may change its choices at any update."""
        own = type(self).probabilities, type(self).update
        return own != (ModelAgent.probabilities, ModelAgent.update)

    def _learn_layout(self, header: Header) -> None:
        if self._reads_contexts and type(self).probabilities is ModelAgent.probabilities:
            self._set_names(self._names.with_columns_of(header))

    def _goes_by_place(self, header: Header, place: str) -> bool:
        return self._names.are_in_order(header, place)


def _has_text(contexts: Contexts) -> bool:
    """A line reads "41" as a number."""
    raw = as_contexts(contexts)
    try:
        np.asarray(raw, dtype=np.float64)
    except ValueError:
        return True
    return False


def _outcomes(rounds: int, actions: ArrayLike, rewards: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    played, paid = as_floats("actions", actions).copy(), as_floats("rewards", rewards).copy()
    if not played.shape == paid.shape == (rounds,):
        raise ValueError(
            f"{rounds} contexts need as many actions and rewards, "
            f"not shapes {played.shape} and {paid.shape}"
        )
    return played, paid


def _only(offers: Candidates, places: np.ndarray) -> Candidates:
    """Offers of the candidate in one place alone."""
    chosen = (places[:, None] == np.arange(offers.shape[1])) & offers.mask
    refuse_rows(~chosen.any(axis=1), lambda row: f"no candidate is in place {places[row]:g}")
    return Candidates(offers.catalogue, offers.rows[chosen][:, None])

"""`read_log`: anyone's bandit log as a BanditLog."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from reweigh._support.labels import Label, as_names, matched, split_names
from reweigh._support.spreading import Cluster, say_done_here, spreading
from reweigh.data.amounts import Grid
from reweigh.data.extras import Roles
from reweigh.data.kinds import NUMBER, Kinds, as_kinds
from reweigh.data.log import BanditLog, header_of, table_of, with_header
from reweigh.io.duck import Workspace, in_workspace
from reweigh.io.ingest.assignment import (
    Assignment,
    Estimated,
    OwnShares,
    StatedSplit,
    assignment_of,
)
from reweigh.io.ingest.candidate_table import CandidateTable, candidate_table
from reweigh.io.ingest.clues import tables_with_clues, with_clues_settled
from reweigh.io.ingest.counts import counted, with_count_faults
from reweigh.io.ingest.crowded import (
    Crowded,
    crowded_warnings,
    may_be_crowded,
    require_room,
    with_room,
)
from reweigh.io.ingest.estimated import with_estimated_propensities
from reweigh.io.ingest.feature_tables import with_features_joined
from reweigh.io.ingest.late_rewards.join import RewardTable
from reweigh.io.ingest.late_rewards.reading import read_with_rewards
from reweigh.io.ingest.late_rewards.since import Since, Start
from reweigh.io.ingest.late_rewards.window import RewardWindow, Window
from reweigh.io.ingest.layout import Request, TableLayout, layout_of, with_stated_propensity
from reweigh.io.ingest.lists import with_lists_of_tags
from reweigh.io.ingest.log_builder import table_log
from reweigh.io.ingest.own_logs import (
    as_stored,
    inheriting,
    own_logs,
    with_folders_of_logs,
    with_stored_grid,
)
from reweigh.io.ingest.parts import log_by_parts
from reweigh.io.ingest.round_offers import with_offers_settled
from reweigh.io.ingest.several_tables import aligned_tables
from reweigh.io.ingest.split import with_split
from reweigh.io.ingest.typed_table import TypedTable
from reweigh.io.readers.source_table import SourceTable
from reweigh.io.readers.sources import Source, as_sources, format_of, open_table
from reweigh.io.readers.vw_tables import vw_tables


def read_log(
    source: Source | Iterable[Source],
    *,
    action: str | None = None,
    reward: str | None = None,
    cost: str | None = None,
    propensity: str | float | None = None,
    time: str | None = None,
    id: str | None = None,
    unit: str | None = None,
    metrics: str | Sequence[str] | None = None,
    keep: str | Sequence[str] | None = None,
    features: str | Sequence[str] | None = None,
    ignore: str | Sequence[str] | None = None,
    actions: str | Sequence[Label] | None = None,
    format: str | None = None,
    skip_invalid: bool = False,
    categorical: str | Sequence[str] | None = None,
    decimal: str | None = None,
    time_format: str | None = None,
    hash_width: int | None = None,
    encoding: str | None = None,
    rewards: Source | Iterable[Source] | None = None,
    window: Window | None = None,
    missing_reward: float | None = None,
    reward_time: str | None = None,
    candidates: Source | Iterable[Source] | None = None,
    offered: str | None = None,
    position: str | None = None,
    count: str | None = None,
    estimated: bool = False,
    join: Source | Iterable[Source] | None = None,
    action_range: tuple[float, float] | None = None,
    since: Start | None = None,
    kinds: str | Kinds | None = None,
    cluster: Cluster | None = None,
) -> BanditLog:
    """Read anyone's log.

    A table has the columns `action`, `reward` and `propensity`, and optionally `prob_<action>`,
    `allowed_<action>`, `time` and `batch`. A column that has no other use is a feature. Lists of
    names may be given as "a,b,c", quoted as in CSV.

    Reading cannot tell whether the propensities are the true ones: `reweigh.evaluation.check`
    tests that.

    Args:
        source: A path, several paths, a data frame, a dict of columns, a log, or Open Bandit
            Pipeline's dict. A path may be a folder of Parquet files, or a Decider's journal.
        action: The column of actions.
        reward: The column of rewards.
        cost: A column of costs, in place of rewards.
        propensity: The column of the played action's probability. Where no column has that name,
            a number or a fraction such as "1/3" states the probability of every round, and
            "new=0.7,old=0.3" the split of a randomised test. "shares" takes such a test's split
            from its counts, in each stretch of time over which it held, and "shares:COLUMN" also
            in each level of a column. "estimate" fits it from the `features` and the time, and
            assumes no hidden cause.
        time: The column to order the rows by.
        id: The column that names each round. No id may appear twice.
        unit: The column that says who a round was about, such as a customer.
        metrics: Columns of further outcomes. Those that only `rewards` has are summed likewise.
        keep: Other columns to carry along. These, and the four above, are in `log.extras`.
        features: The features, if not all the other columns. Naming them says that they were known
            before the action, so that intervals may be narrowed by them.
        ignore: Columns to leave out.
        actions: Every action, if some may never have been played.
        format: "table", "vw" or "dsjson", if the file does not tell.
        skip_invalid: Whether to skip and count bad rows.
        categorical: Features whose kind is "category".
        decimal: "." or ",", where a file leaves that ambiguous.
        time_format: How times are written, as for `strptime`.
        hash_width: The number of columns to hash Vowpal Wabbit's features into.
        encoding: The text's encoding, if not UTF-8.
        rewards: One or more tables with the columns of the id and the reward. A round's reward
            is then the sum of those with its id.
        window: How long a round waits for rewards, such as "7d". Later ones do not count, and
            rounds whose window is still open at the latest time in any table are left out.
        missing_reward: The reward of a round that has none, such as 0 for "did not buy".
        reward_time: The column of times in `rewards`, if it is not named as in the log.
        candidates: A table of `action` and its features. If it has the `id` column too, it has a
            row for each action on offer in each round. Otherwise it is one catalogue for all.
        offered: The column that lists each round's actions, as a list or as text such as "a|b".
        position: The column that says which slot of a page a round filled. It is a feature, and a
            learned policy fills the slots without repeats.
        count: The column that says how many rounds a row stands for. Its reward is their mean.
        estimated: Says that the log's propensities were fitted elsewhere, and not recorded. They
            are then treated as those of `propensity="estimate"`.
        join: Tables of further features, matched on the `unit` column, or else on the `id`.
        action_range: The lowest and the highest amount, if the action is a number such as a price.
            The propensity is then its density, in its own units.
        since: Use only the rounds from this date or time on, or from this number where the times
            are numbers. A length of time, such as "14d", is counted back from the latest round
            whose window has closed, and not from now.
        kinds: What some features are, where their values mislead: a dict, or "query=text,zip=code".
            The kinds are "number", "category", "code", "text", "list" and "date".
        cluster: A Dask scheduler's address, or a client, whose workers read Parquet files in parts.

    Returns:
        The log. Whatever was skipped, sorted, renormalised or looks suspect is in its `warnings`,
        and what went as expected is in its `notes`.

    Raises:
        ValueError: For a bad row, with its line and column.

    Examples:
        >>> table = {"customer": ["a", "b"], "action": ["mail", "none"], "reward": [1, 0]}
        >>> log = read_log(table, unit="customer", propensity="1/2")
        >>> log.action_labels, log.feature_names, log.extras["customer"].tolist()
        (('mail', 'none'), (), ['a', 'b'])
    """
    if reward is not None and cost is not None:
        raise ValueError("give a column of rewards or one of costs, not both")
    named = {"action": action, "reward": reward, "cost": cost, "time": time, "id": id, "unit": unit}
    for role, name in (named | {"offered": offered, "position": position, "count": count}).items():
        if not isinstance(name, str | None):
            raise ValueError(f"{role} takes the name of a column, not {name!r:.60}")
    request = Request(
        action,
        reward,
        cost,
        None if propensity is None else str(propensity),
        Roles(id, time, unit, tuple(as_names(metrics)), (*as_names(keep), *filter(None, [count]))),
        None if features is None else as_names(features),
        as_names(ignore),
        as_kinds(kinds, as_names(categorical)),
        None if actions is None else split_names(actions),
        offered=offered,
        position=position,
        format=format,
        encoding=encoding or "utf-8",
        decimal=decimal,
        time_format=time_format,
        hash_width=hash_width,
        skip_invalid=bool(skip_invalid),
        join=() if join is None else as_sources(join),
        grid=None if action_range is None else Grid.over(action_range),
    )
    if candidates is not None and actions is not None:
        raise ValueError("the candidates say what the actions are, so give no list of actions")
    waiting, recent = RewardWindow.of(window, missing_reward), Since.of(since, time_format)
    apart = None
    described = None if candidates is None else candidate_table(candidates, request)
    if rewards is not None:
        outcome = request.header_names[1]
        how = decimal, time_format, request.encoding, request.skip_invalid
        apart = RewardTable(
            as_sources(rewards), outcome, cost is not None, request.roles.metrics, reward_time, *how
        )
        request = replace(request, reward=None, cost=None)
    elif reward_time is not None:
        raise ValueError("reward_time names a column of the table of rewards, but none is given")
    else:
        request = replace(request, missing_reward=waiting.missing_reward)
    read = partial(_one_log, request=request, rewards=apart, candidates=described)
    with spreading(cluster):
        sources = with_folders_of_logs(as_sources(source))
        log = recent.applied_to(whole := read_with_rewards(sources, read, apart, waiting, recent))
        assignment = _unsettled(log, request)
        if assignment or apart or waiting.text or count or estimated:
            what = "Late rewards, counts and propensities that were not logged are settled"
            say_done_here(what, "that takes all the rounds at once")
        if estimated and header_of(log).grid:
            raise ValueError(
                "estimated densities of amounts are not supported: they must be logged"
            )
        if isinstance(assignment, StatedSplit | OwnShares):
            log = with_split(log, assignment, count, request.ignore)
        log = (
            with_count_faults(log, request.ignore) if count is None else counted(log, count, whole)
        )
        if isinstance(assignment, Estimated):
            log = with_estimated_propensities(log, fit=True)
        elif estimated and not header_of(log).estimated:
            log = with_estimated_propensities(log, fit=False)
        return with_clues_settled(log)


def _unsettled(log: BanditLog, request: Request) -> Assignment | None:
    """What `propensity` stood for, where it named no column and the chances are yet to be found."""
    said = header_of(log).assignment
    if said is None or said != request.propensity or log.has_probabilities:
        return None
    return assignment_of(said)


def _one_log(
    sources: list[Source],
    origins: list[str],
    request: Request,
    rewards: RewardTable | None,
    candidates: CandidateTable | None,
) -> BanditLog:
    own = own_logs(sources, origins) if request.format in (None, "table") else {}
    if (
        len(own) == len(sources)
        and not (candidates or request.join)
        and (log := as_stored(origins, [*own.values()], request))
    ):
        return log
    request = with_stored_grid(request, [*own.values()])
    if request.grid and (candidates or request.actions or request.offered or request.position):
        raise ValueError("amounts in an action_range take no actions, candidates, offers or slots")
    for place, log in own.items():
        if header_of(log).catalogue or not isinstance(sources[place], Path):
            sources[place] = table_of(log)
    log = _from_tables(sources, origins, own, request, rewards, candidates)
    return inheriting(_with_kinds(log, request.kinds), [*own.values()], len(own) == len(sources))


def _with_kinds(log: BanditLog, stated: Kinds) -> BanditLog:
    """By the log's own spellings of its features' names, and of its candidates'."""
    catalogue = header_of(log).catalogue
    names = [*log.feature_names, *(catalogue.features.names if catalogue else ())]
    kinds = {names[place]: stated[name] for name, place in matched(stated, names).items()}
    return with_header(log, kinds=kinds)


@in_workspace
def _from_tables(
    space: Workspace,
    sources: list[Source],
    origins: list[str],
    own: Mapping[int, BanditLog],
    request: Request,
    rewards: RewardTable | None,
    candidates: CandidateTable | None,
) -> BanditLog:
    tables = _tables(space, sources, origins, own, request)
    tables = with_lists_of_tags(space, tables, request.kinds, request.named)
    if (slots := tables[0].slots) is not None:
        roles = replace(request.roles, unit=request.roles.unit or tables[0].page)
        request = replace(request, position=slots, roles=roles)
    tables, request = with_offers_settled(tables, own, request, candidates)
    for place, table in enumerate(tables):
        if place not in own or len(own) == len(tables):
            table = with_stated_propensity(table, request)
        tables[place] = table if rewards is None else rewards.stand_in(table, place not in own)
    if len({table.assignment for table in tables}) > 1:
        raise ValueError(
            f"only some of the files have propensities, but {request.propensity} would hold for "
            "all. Read every file as it was exported, or save each as a log first"
        )
    shared = () if rewards is None else (request.roles.id, request.roles.time)
    tables, request, notes = aligned_tables(space, tables, own, request, shared)
    keys = request.roles.unit, request.roles.id
    tables = with_features_joined(
        space, tables, request.join, keys, request.may_use, request.encoding, request.kinds
    )
    if rewards is not None:  # the other metrics come with the rewards
        metrics = tuple(n for n in request.roles.metrics if tables[0].find(n) is not None)
        request = replace(request, roles=replace(request.roles, metrics=metrics))
    layout = layout_of(space, tables, request)
    warnings = [
        w for log in own.values() if header_of(log).growing for w in header_of(log).warnings
    ]
    warnings += [warning for table in tables for warning in table.warnings]
    warnings += notes + layout.warnings
    while True:
        try:
            said = warnings + crowded_warnings(layout)
            clued = tables_with_clues(space, tables, tried := replace(layout))
            return _built(space, clued, tried, request, candidates, said)
        except Crowded as crowded:
            tables = with_room(space, tables, layout, crowded.names)


def _built(
    space: Workspace,
    tables: list[SourceTable],
    layout: TableLayout,
    request: Request,
    candidates: CandidateTable | None,
    warnings: list[str],
) -> BanditLog:
    if candidates or layout.offered or request.join or tables[0].catalogue:
        say_done_here("The table is read", "its candidates, offers or joins need all of it")
    elif layout.grid:
        say_done_here("The table is read", "its amounts must all be cut up alike")
    elif log := log_by_parts(space, tables, layout, request, warnings):
        return log
    cells = TypedTable(
        space,
        tables,
        layout.fields(),
        decimal=request.decimal,
        skip_invalid=request.skip_invalid,
        totals=True,
        action=layout.action,
        known_actions=[*map(str, request.actions or ()), *layout.probabilities, *layout.masks],
    )
    if may_be_crowded(cells.count()):
        texts = (name for name in layout.features if not cells.is_numeric(name))
        require_room(layout, {name: cells.levels(name) for name in texts})
    return table_log(cells, layout, request, candidates, warnings + cells.warnings)


def _tables(
    space: Workspace,
    sources: list[Source],
    origins: list[str],
    own: Mapping[int, BanditLog],
    request: Request,
) -> list[SourceTable]:
    encoding = request.encoding
    formats = [format_of(source, request.format, encoding) for source in sources]
    if len(set(formats)) > 1:
        raise ValueError(
            f"one log needs one format, but these are {' and '.join(sorted(set(formats)))}"
        )
    if formats[0] != "table":
        if request.action or request.reward or request.cost or request.propensity:
            raise ValueError(
                f"a {formats[0]} log has no columns to name: its labels hold the action, the cost "
                "and the propensity"
            )
        files = [source for source in sources if isinstance(source, Path)]
        texts = [name for name, kind in request.kinds.items() if kind != NUMBER]
        asked = request.hash_width, request.roles.names, texts
        return vw_tables(space, files, formats[0], encoding, *asked, ranged=bool(request.grid))
    expected = [*request.header_names, *filter(None, [request.position])]
    paths = [each.absolute() for each in sources if isinstance(each, Path)]
    root = Path(os.path.commonpath(paths)) if paths and not own else None
    return [
        open_table(space, source, encoding, expected, origin=origin, root=root)
        for source, origin in zip(sources, origins, strict=True)
    ]

"""The aggregates of lm-eval groups: which members' results make one, and which are missing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from pydantic import BaseModel

from lm_eval_icl_select.analysis.entries import Entry
from lm_eval_icl_select.storage.result_file import PLAIN, GroupRecord, Result

# The keys of `Setting.details` that a command sets alike for all the tasks of a group.
_SHARED_DETAILS = ("dtype", "arguments")

MemberTables = Mapping[str, Sequence[Entry]]
"""The table of each member of a group, by the member's template."""


class MissingAggregate(BaseModel):
    """An aggregate that is not on the leaderboard, because some of its tasks have no result."""

    model: str
    task: str
    group: str
    num_fewshot: int
    variant: str
    group_tasks: int
    missing: list[str]
    """The tasks that have no result with the same settings as the group's latest."""
    other_metric: bool
    """Whether the cause is that those tasks report another metric."""


@dataclass
class Aggregates:
    """The aggregates of all the groups in a run directory."""

    tables: list[list[Entry]] = field(default_factory=list)
    missing: list[MissingAggregate] = field(default_factory=list)
    group_of: dict[Entry, str] = field(default_factory=dict)
    """For each entry in a member's table, the name of the largest group that holds the member."""


def find_aggregates(tables: Sequence[Sequence[Entry]], names: Mapping[str, str]) -> Aggregates:
    """Return the aggregates of the groups that results in `tables` were compared through.

    `names` maps each model's key to its display name.
    """
    by_model = defaultdict(list)
    for table in tables:
        setting = table[0].latest.setting
        by_model[setting.model_key, setting.variant].append(table)
    found = Aggregates()
    for (model_key, _), own in by_model.items():
        for name, entries in _groups(own):
            members = set(_record(entries[-1]).members)
            ks = {entry.latest.setting.num_fewshot for entry in entries}
            by_k: dict[int, dict[str, Sequence[Entry]]] = defaultdict(dict)
            for table in own:
                if (
                    table[0].template in members
                    and (k := table[0].latest.setting.num_fewshot) in ks
                ):
                    by_k[k][table[0].template] = table
                    found.group_of |= dict.fromkeys(table, name)
            for member_tables in _merge_mixed_k(list(by_k.values()), members):
                held = set(chain(*member_tables.values()))
                named = [entry for entry in entries if entry in held]
                _add_table(found, name, named, member_tables, names[model_key])
    return found


def _groups(tables: Sequence[Sequence[Entry]]) -> list[tuple[str, list[Entry]]]:
    """Return each group's name and the entries that name it, oldest first. Small groups are first.

    A plain group of another name joins the group that has the same tasks and weights.
    """
    entries = [entry for entry in chain(*tables) if entry.latest.group]
    entries.sort(key=lambda entry: entry.latest.updated)
    by_definition = defaultdict(list)
    latest = {_group_name(entry): _definition(entry) for entry in entries}
    for entry in entries:
        # If a group's YAML was edited, its latest definition counts.
        if (definition := _definition(entry)) == latest[_group_name(entry)]:
            by_definition[definition].append(entry)
    groups = sorted(by_definition.items(), key=lambda item: len(item[0][0]))
    return [(min(map(_naming_order, named))[1], named) for _, named in groups]


def _merge_mixed_k(by_k: list[MemberTables], members: set[str]) -> list[MemberTables]:
    """Merge the incomplete values of k if, between them, they hold each member exactly once.

    That happens when the members' default k differs, or was reduced to fit the context window.
    """
    complete = [tables for tables in by_k if len(tables) == len(members)]
    partial = [tables for tables in by_k if len(tables) < len(members)]
    if sorted(chain(*partial)) != sorted(members):
        return by_k
    return [*complete, {name: table for tables in partial for name, table in tables.items()}]


def _add_table(
    found: Aggregates, name: str, named: Sequence[Entry], tables: MemberTables, model: str
) -> None:
    """Add an aggregate for each selector and plain group in `named`, or note what it lacks."""
    if not named:
        return
    latest, aggregates = named[-1], []
    members = _record(latest).members
    newest = {
        _record(entry).name if _is_plain(entry) else entry.latest.selector: entry for entry in named
    }
    for entry in newest.values():
        results = {
            member: _counterpart(entry, tables.get(member, ()), latest) for member in members
        }
        usable = {
            member: result
            for member, result in results.items()
            if result and result.setting.metric == latest.latest.setting.metric
        }
        if len(usable) == len(members):
            aggregates.append(Entry([*usable.values()], latest.seeds, f"{name}+", _record(entry)))
            continue
        setting = entry.latest.setting
        missing = MissingAggregate(
            model=model,
            task=_record(entry).name,
            group=name,
            num_fewshot=setting.num_fewshot,
            variant=setting.variant,
            group_tasks=len(members),
            missing=[member.removesuffix("+") for member in members if member not in usable],
            other_metric=all(results.values()),
        )
        found.missing.append(missing)
    if aggregates:
        found.tables.append(aggregates)


def _counterpart(entry: Entry, table: Sequence[Entry], latest: Entry) -> Result | None:
    """Return the result in a member's table that belongs in one aggregate with `entry`.

    It need not name the group, since a later command may have named the member by itself.
    """
    for other in table:
        result, setting = other.latest, other.latest.setting
        test_rows = _record(latest).test_rows.get(other.template, setting.test_rows)
        if (
            _is_same_method(entry, other)
            and set(other.seeds) >= set(latest.seeds)
            and setting.test_rows == test_rows
            and [*_shared_settings(result)] == [*_shared_settings(latest.latest)]
        ):
            return result
    return None


def _is_same_method(entry: Entry, other: Entry) -> bool:
    """Whether two members' entries have one selector, or are plain tasks of one group."""
    if not (_is_plain(entry) and _is_plain(other)):
        return entry.latest.selector == other.latest.selector
    if other.latest.group and other.latest.group.name == _record(entry).name:
        return True
    return all(member.template == f"{member.task}+" for member in (entry, other))


def _shared_settings(result: Result) -> Iterator[object]:
    yield result.setting.varies_score_seed
    yield from map(result.setting.details.get, _SHARED_DETAILS)


def _is_plain(entry: Entry) -> bool:
    return entry.latest.selector == PLAIN


def _record(entry: Entry) -> GroupRecord:
    assert entry.latest.group
    return entry.latest.group


def _definition(entry: Entry) -> tuple[frozenset[str], bool]:
    return frozenset(_record(entry).members), _record(entry).weight_by_size


def _group_name(entry: Entry) -> str:
    return _record(entry).name.removesuffix(f"+{entry.latest.selector}")


def _naming_order(entry: Entry) -> tuple[bool, str]:
    return _is_plain(entry), _group_name(entry)

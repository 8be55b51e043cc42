"""What users ask of an experiment, and what each request does to its definition.

The learner and the command line both run these rules over the same log, so they agree on the result.
"""

from collections.abc import Iterator
from typing import TypeAlias

import msgspec
from msgspec.structs import replace

from stream.errors import InputError, UnknownExperiment
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment, Layout, spell


class Apply(msgspec.Struct, frozen=True, tag=True):
    experiment: Experiment
    last_sequence: int = 0  # of a deleted experiment with this name


class Ship(msgspec.Struct, frozen=True, tag=True):
    layout: Layout | None  # None goes back to learning


class Import(msgspec.Struct, frozen=True, tag=True):
    digest: str
    catalog: Catalog  # the one that the table was coded with
    totals: tuple[int, int] = (0, 0)  # impressions and conversions
    parts: tuple[int, int] = (0, 0)  # where its rows begin in the log, and in how many records


class Reset(msgspec.Struct, frozen=True, tag=True):
    pass


class Delete(msgspec.Struct, frozen=True, tag=True):
    pass


Action: TypeAlias = Apply | Ship | Import | Reset | Delete


class Command(msgspec.Struct, frozen=True):
    name: str
    action: Action
    id: str = ""
    group: str = ""


class Definition(msgspec.Struct, frozen=True):
    """All that commands have said about one experiment."""

    experiment: Experiment
    catalog: Catalog
    group: str
    started_ms: int
    era: str  # the command that started it, or last reset it
    revision: int = 1
    shipped: Layout | None = None
    imported: tuple[str, ...] = ()


def carry_out(command: Command, old: Definition | None, time_ms: int = 0) -> tuple[Definition | None, list[str]]:
    """The new definition, and what changed, in words. Raises InputError to refuse."""
    action = command.action
    if old is None:
        if not isinstance(action, Apply):
            raise UnknownExperiment(f"no experiment is called {command.name!r}; start it with `mvt-stream apply`")
        new = Definition(action.experiment, Catalog.of(action.experiment), command.group, time_ms, command.id)
        return new, [f"start with {', '.join(f'{k} ({len(v)})' for k, v in action.experiment.slots.items())}"]
    check_owner(command, old.group)
    match action:
        case Apply(experiment):
            return _revise(old, experiment)
        case Ship(None):
            return replace(old, shipped=None), ["go back to learning"] if old.shipped else []
        case Ship(dict(layout)):
            old.experiment.check_layout(layout, "layout")
            layout = {slot: layout[slot] for slot in old.experiment.slots}
            return replace(old, shipped=layout), [f"ship {spell(layout)}"] if layout != old.shipped else []
        case Import(digest, catalog, (impressions, conversions)):
            if digest in old.imported:
                return old, []
            if not old.catalog.continues(catalog):
                raise InputError(f"{command.name!r} was replaced while the table was read; import it again")
            change = f"import {impressions:,} impressions with {conversions:,} conversions"
            return replace(old, imported=(*old.imported, digest)), [change]
        case Reset():
            return replace(old, era=command.id, shipped=None, imported=()), ["forget all that was learned"]
    return None, ["delete"]


def check_owner(command: Command, owner: str) -> None:
    if command.group != owner:
        raise InputError(f"{command.name!r} belongs to group {owner!r}; pass --group {owner}, or delete it first")


def _revise(old: Definition, new: Experiment) -> tuple[Definition, list[str]]:
    before = old.experiment
    for key, changed, reason in (
        ("window", before.window_ms != new.window_ms, "past outcomes were counted in the old window"),
        ("grace", before.grace_ms != new.grace_ms, "open windows were accepted under the old one"),
        ("attribution", before.attribution != new.attribution, "a trial would mean something else"),
        ("model", before.model != new.model, "what one model has learned does not fit another"),
    ):
        if changed:
            raise InputError(
                f"{key}: cannot change while {new.name!r} runs, since {reason}; use a new name, or delete it first"
            )
    if old.shipped is not None:
        try:
            new.check_layout(old.shipped, "the shipped layout")
        except InputError as error:
            raise InputError(f"{error} (or first run `mvt-stream ship {new.name} --undo`)") from None
    changes = list(_changes(before, new))
    if not changes:
        return old, []
    return replace(old, experiment=new, catalog=old.catalog.extended(new), revision=old.revision + 1), changes


def _changes(old: Experiment, new: Experiment) -> Iterator[str]:
    for kind, item, before, after in (
        ("slot", "variant", old.slots, new.slots),
        ("context key", "value", old.context, new.context),
    ):
        yield from _list_changes(kind, "", list(before), list(after))
        for column in (column for column in after if column in before):
            yield from _list_changes(item, f"{column}=", before[column], after[column])
    yield from (f"forbid {spell(rule)}" for rule in new.forbid if rule not in old.forbid)
    yield from (f"allow {spell(rule)}" for rule in old.forbid if rule not in new.forbid)
    if new.holdout is None and old.holdout is not None:
        yield "remove the holdout"
    elif new.holdout is not None and new.holdout != old.holdout:
        shown = spell(new.holdout.layout) if new.holdout.layout else "random layouts"
        yield f"hold out {new.holdout.share * 100:g}% on {shown}"


def _list_changes(kind: str, prefix: str, before: list[str], after: list[str]) -> Iterator[str]:
    yield from (f"add {kind} {prefix}{name}" for name in after if name not in before)
    yield from (f"remove {kind} {prefix}{name}" for name in before if name not in after)
    if [name for name in before if name in after] != [name for name in after if name in before]:
        yield f"reorder {kind}s: {prefix}{', '.join(after)}"

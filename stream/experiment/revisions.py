"""What each command does to an experiment's definition.

The learner, the workers and the command line all run these rules over the same log, so they agree on the result.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from stream.errors import InputError, UnknownExperiment
from stream.experiment.actions import (
    Apply,
    Command,
    Ignore,
    Import,
    Pause,
    Relearn,
    Reset,
    Restore,
    Resume,
    SetShare,
    Ship,
    Withdraw,
    check_owner,
)
from stream.experiment.catalog import Catalog
from stream.experiment.edits import changes_only_names, describe_edit
from stream.experiment.file import Experiment, Layout, spell
from stream.experiment.shipping import ContextLayout, check_shipped, describe_shipped, ship_command
from stream.experiment.spans import MAX_TIME_MS, Span, format_span, without

MAX_IGNORED_SPANS = 1_000
MAX_IMPORTS = 10_000
_MAX_SHIPPED_SPANS = _MAX_SHARES = 100  # older ones are forgotten

State: TypeAlias = Literal["running", "paused", "shipped"]


class Definition(msgspec.Struct, frozen=True):
    """All that commands have said about one experiment."""

    experiment: Experiment
    catalog: Catalog
    group: str
    started_ms: int
    era: str  # the command that started it, or last reset it
    revision: int = 1
    shipped: Layout | None = None
    imported: tuple[str, ...] = ()  # the tables' digests
    ignored: tuple[Span, ...] = ()  # as they were asked for, so they may overlap
    added_ms: dict[str, int] = {}  # for signals and guardrails that an edit added: earlier trials did not observe them
    restored_ms: dict[str, dict[str, int]] = {}  # by slot and variant: earlier trials are no evidence against it
    shipped_by_context: tuple[ContextLayout, ...] = ()
    shipped_spans: tuple[Span, ...] = ()  # when the bandit was off, oldest first; while it is, the last has no end
    paused: bool = False
    withdrawn: tuple[tuple[str, str, int], ...] = ()  # by hand: the slot, the variant and when
    shares: tuple[tuple[int, float], ...] = ()  # from when each share of the visitors took part; before the first, all
    file_share: float | None = None  # what its file said, while a `share` command overrides that

    @property
    def state(self) -> State:
        return state_of(self.paused, self.shipped)

    @property
    def withdrawn_by_hand(self) -> set[tuple[str, str]]:
        return {(slot, variant) for slot, variant, _ in self.withdrawn}


def state_of(paused: bool, shipped: Layout | None) -> State:
    return "paused" if paused else "shipped" if shipped else "running"


def share_in_force(state: State, experiment: Experiment) -> float:
    """The share of visitors who take part. Shipping ends a staged rollout."""
    return {"paused": 0.0, "shipped": 1.0, "running": experiment.share}[state]


def carry_out(command: Command, old: Definition | None, time_ms: int = 0) -> tuple[Definition | None, list[str]]:
    """The new definition, and what changed, in words. Raises InputError to refuse."""
    new, changes = _carry_out(command, old, time_ms)
    if new and (share := share_in_force(new.state, new.experiment)) != (new.shares[-1][1] if new.shares else 1):
        new = replace(new, shares=(*new.shares, (time_ms, share))[-_MAX_SHARES:])
    return new, changes


def _carry_out(command: Command, old: Definition | None, time_ms: int) -> tuple[Definition | None, list[str]]:
    action = command.action
    if old is None:
        if not isinstance(action, Apply):
            raise UnknownExperiment(f"no experiment is called {command.name!r}; start it with `mvt-stream apply`")
        new = Definition(action.experiment, Catalog.of(action.experiment), command.group, time_ms, command.id)
        return new, [f"start with {', '.join(f'{k} ({len(v)})' for k, v in action.experiment.slots.items())}"]
    check_owner(command, old.group)
    match action:
        case Apply(experiment, _, names_only):
            if names_only and not changes_only_names(old.experiment, experiment):
                raise InputError(f"{command.name!r} was edited by someone else meanwhile; apply the file again")
            return _apply(old, experiment, time_ms, has_looked=command.if_version is not None)
        case Pause():
            return _pause(old)
        case Resume():
            back = "what is shipped" if old.shipped else "learning"
            return replace(old, paused=False), [f"resume: go back to {back}"] * old.paused
        case SetShare(share):
            return _set_share(old, share, time_ms)
        case Withdraw(slot, variant):
            return _withdraw(old, slot, variant, time_ms)
        case Ship(None):
            change = "go back to learning" + ", once it is resumed" * old.paused
            return _unshipped(old, time_ms), [change] if old.shipped else []
        case Ship(dict(layout), by_context):
            return _ship(old, layout, by_context, time_ms)
        case Import(digest, catalog, (impressions, conversions)):
            if digest in old.imported:
                return old, []
            if not old.catalog.continues(catalog):
                raise InputError(f"{command.name!r} was replaced while the table was read; import it again")
            if len(old.imported) >= MAX_IMPORTS:
                raise InputError(f"{command.name!r} has had {MAX_IMPORTS:,} tables, which is the limit")
            change = f"import {impressions:,} impressions with {conversions:,} conversions"
            return replace(old, imported=(*old.imported, digest)), [change]
        case Ignore(span, undo):
            return _stop_ignoring(old, span) if undo else _ignore(old, span)
        case Restore(slot, variant):
            old.experiment.check_choices({slot: variant}, "restore")
            restored_ms = old.restored_ms | {slot: old.restored_ms.get(slot, {}) | {variant: time_ms}}
            withdrawn = tuple(each for each in old.withdrawn if each[:2] != (slot, variant))
            return replace(old, restored_ms=restored_ms, withdrawn=withdrawn), [f"restore {spell({slot: variant})}"]
        case Relearn(trusted):
            also = f", with the unknown ones {format_span(*trusted)}" if trusted else ""
            return old, [f"learn again from the stored trials{also}"]
        case Reset():
            new = Definition(old.experiment, old.catalog, old.group, old.started_ms, command.id, old.revision)
            # What a person has taken off the page stays off it.
            new = replace(new, paused=old.paused, withdrawn=old.withdrawn, file_share=old.file_share)
            return new, ["forget all that was learned"]
    return None, ["delete"]


def controls_kept(definition: Definition, applied: Experiment) -> list[str]:
    """Where the experiment differs from the file that was just applied, because a command still holds."""
    name, share = applied.name, definition.experiment.share
    notes = [f"it stays paused, until `mvt-stream resume {name}`"] * definition.paused
    if share != applied.share:
        notes.append(
            f"the share stays at {share * 100:g}%, as it was set by hand; "
            f"for the file's, run `mvt-stream share {name} {applied.share:g}`"
        )
    return notes


def _apply(old: Definition, new: Experiment, time_ms: int, *, has_looked: bool) -> tuple[Definition, list[str]]:
    """A share that was set by hand holds until the file's own changes, or every deploy would undo it.

    A caller who names a version has looked at the share in force, and so means the one that they give.
    """
    if old.file_share is None or has_looked:
        return _revise(old, new, time_ms)
    if new.share == old.file_share:
        new.check_share(old.experiment.share)
        return _revise(old, replace(new, share=old.experiment.share), time_ms)
    revised, changes = _revise(old, new, time_ms)
    return replace(revised, file_share=None), changes or ["take the share from the file again"]


def _set_share(old: Definition, share: float, time_ms: int) -> tuple[Definition, list[str]]:
    old.experiment.check_share(share)
    new, changes = _revise(old, replace(old.experiment, share=float(share)), time_ms)
    file_share = old.experiment.share if old.file_share is None else old.file_share
    later = {"paused": ", once it is resumed", "shipped": ", once shipping is undone"}.get(old.state, "")
    return replace(new, file_share=None if share == file_share else file_share), [change + later for change in changes]


def _pause(old: Definition) -> tuple[Definition, list[str]]:
    experiment = old.experiment
    if experiment.control_layout is None:
        example = ship_command(experiment.name, dict.fromkeys(experiment.slots, "VARIANT"))
        raise InputError(
            f"{experiment.name!r} has no control to show during a pause. To stop it now, name a page: {example}. "
            "Or give its file a `control`, apply it, and pause"
        )
    return replace(old, paused=True), [] if old.paused else [f"pause: everyone sees {spell(experiment.control_layout)}"]


def _withdraw(old: Definition, slot: str, variant: str, time_ms: int) -> tuple[Definition, list[str]]:
    experiment, choice = old.experiment, spell({slot: variant})
    experiment.check_choices({slot: variant}, "withdraw")
    if (experiment.control_layout or {}).get(slot) == variant:
        raise InputError(f"withdraw: {choice} is the control's, which a pause shows; change `control` first")
    if any(layout.get(slot) == variant for layout in (old.shipped or {}, *(r.layout for r in old.shipped_by_context))):
        raise InputError(f"withdraw: {choice} is shipped, and would still be served; ship another layout, or undo it")
    if (slot, variant) in old.withdrawn_by_hand:
        return old, []
    return _with_withdrawn(old, [*old.withdrawn, (slot, variant, time_ms)]), [f"withdraw {choice}"]


def _with_withdrawn(old: Definition, withdrawn: Sequence[tuple[str, str, int]]) -> Definition:
    """Leaves out those that an edit has removed, or made the control's."""
    experiment = old.experiment
    new = replace(old, withdrawn=tuple(each for each in withdrawn if experiment.can_withdraw(*each[:2])))
    gone = new.withdrawn_by_hand
    for slot, variants in experiment.slots.items() if gone else ():
        if all((slot, variant) in gone for variant in variants):
            raise InputError(f"every variant of {slot!r} would be withdrawn; restore another first")
    return new


def _ship(
    old: Definition, layout: Layout, by_context: Sequence[ContextLayout], time_ms: int
) -> tuple[Definition, list[str]]:
    def in_order(layout: Layout) -> Layout:
        return {slot: layout[slot] for slot in old.experiment.slots}

    check_shipped(old.experiment, layout, by_context, "layout")
    layout, rules = in_order(layout), tuple(ContextLayout(rule.context, in_order(rule.layout)) for rule in by_context)
    if (layout, rules, False) == (old.shipped, old.shipped_by_context, old.paused):
        return old, []
    spans = old.shipped_spans if old.shipped else (*old.shipped_spans, (time_ms, MAX_TIME_MS))[-_MAX_SHIPPED_SPANS:]
    new = replace(old, shipped=layout, shipped_by_context=rules, shipped_spans=spans, paused=False)
    changes = [f"ship {line}" for line in describe_shipped(layout, rules)] + ["end the pause"] * old.paused
    share = old.experiment.share
    return new, changes + [f"show it to all visitors, not only to the share of {share * 100:g}%"] * (share < 1)


def _unshipped(old: Definition, time_ms: int) -> Definition:
    spans = tuple((start, time_ms if end == MAX_TIME_MS else end) for start, end in old.shipped_spans)
    return replace(old, shipped=None, shipped_by_context=(), shipped_spans=spans)


def _ignore(old: Definition, span: Span) -> tuple[Definition, list[str]]:
    if not without([span], old.ignored):
        return old, []
    return _with_ignored(old, [*old.ignored, span]), [f"ignore the trials {format_span(*span)}"]


def _stop_ignoring(old: Definition, span: Span) -> tuple[Definition, list[str]]:
    """A span that was ignored as one is taken back as one, so another that overlaps it stays whole."""
    kept = [each for each in old.ignored if each != span] if span in old.ignored else without(old.ignored, [span])
    if kept == list(old.ignored):
        return old, []
    return _with_ignored(old, kept), [f"stop ignoring the trials {format_span(*span)}"]


def _with_ignored(old: Definition, spans: list[Span]) -> Definition:
    if len(spans) > MAX_IGNORED_SPANS:
        raise InputError(f"--from: an experiment may ignore {MAX_IGNORED_SPANS:,} spans; undo some, and ignore fewer")
    return replace(old, ignored=tuple(spans))


def _revise(old: Definition, new: Experiment, time_ms: int) -> tuple[Definition, list[str]]:
    before = old.experiment
    for key, changed in (
        ("attribution", before.attribution != new.attribution),
        ("goal.metric", before.goal.metric != new.goal.metric),
        ("goal.value", before.goal.value != new.goal.value),
    ):
        if changed:
            raise InputError(
                f"{key}: cannot change while {new.name!r} runs, since a trial would mean something else; "
                "use a new name, or delete it first"
            )
    if old.paused and new.control_layout is None:
        raise InputError(f"control: {new.name!r} is paused, and shows it; keep it, or resume first")
    if old.shipped is not None:
        try:
            check_shipped(new, old.shipped, old.shipped_by_context, "the shipped layout")
        except InputError as error:
            raise InputError(f"{error} (or first run `mvt-stream ship {new.name} --undo`)") from None
    changes = describe_edit(before, new)
    if not changes:
        return old, []
    added_ms = {m: old.added_ms.get(m, 0) if m in before.other_metrics else time_ms for m in new.other_metrics}
    catalog = old.catalog.extended(new)
    revised = replace(old, experiment=new, catalog=catalog, revision=old.revision + 1, added_ms=added_ms)
    return _with_withdrawn(revised, old.withdrawn), changes

"""What users ask of an experiment, and what each request does to its definition.

The learner, the workers and the command line all run these rules over the same log, so they agree on the result.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from stream.errors import Conflict, InputError, UnknownExperiment
from stream.experiment.catalog import Catalog
from stream.experiment.durations import format_duration
from stream.experiment.file import Experiment, Layout, spell
from stream.experiment.shipping import ContextLayout, check_shipped, describe_shipped, ship_command
from stream.experiment.spans import MAX_TIME_MS, Span, format_span, without

MAX_IGNORED_SPANS = 1_000
MAX_IMPORTS = 10_000
_MAX_SHIPPED_SPANS = _MAX_SHARES = 100  # older ones are forgotten

State: TypeAlias = Literal["running", "paused", "shipped"]


class Apply(msgspec.Struct, frozen=True):
    experiment: Experiment
    last_sequence: int = 0  # of a deleted experiment with this name
    names_only: bool = False  # refuse it unless it changes only names, rules and the holdout


class Ship(msgspec.Struct, frozen=True):
    layout: Layout | None  # None goes back to learning
    by_context: tuple[ContextLayout, ...] = ()  # if there are any, `layout` is for visitors who match none

    @classmethod
    def of(cls, choice: Mapping[str, str] | Sequence[object] | None) -> "Ship":
        """From a layout, or from rules as a report's `context_plan` lists them."""
        if choice is None or isinstance(choice, Mapping):
            return cls(None if choice is None else dict(choice))
        try:
            rules = msgspec.convert(choice, list[ContextLayout], from_attributes=True)
        except msgspec.ValidationError as error:
            raise InputError(f"layout: give variants by slot, or rules with a context and a layout: {error}") from None
        if not rules or rules[-1].context:
            raise InputError("layout: end the rules with one whose context is empty, for everyone else")
        return cls(rules[-1].layout, tuple(rules[:-1]))


class Import(msgspec.Struct, frozen=True):
    digest: str
    catalog: Catalog  # the one that the table was coded with
    totals: tuple[int, int] = (0, 0)  # impressions and conversions


class Ignore(msgspec.Struct, frozen=True):
    span: Span
    undo: bool = False


class Pause(msgspec.Struct, frozen=True):
    pass


class Resume(msgspec.Struct, frozen=True):
    pass


class SetShare(msgspec.Struct, frozen=True):
    share: float


class Withdraw(msgspec.Struct, frozen=True):
    """Stops serving a variant, as a guardrail would."""

    slot: str
    variant: str


class Restore(msgspec.Struct, frozen=True):
    """Brings back a variant that a person or a guardrail withdrew."""

    slot: str
    variant: str


class Relearn(msgspec.Struct, frozen=True):
    trusted: Span | None = None  # trials in it that were taken to be unknown count after all


class Reset(msgspec.Struct, frozen=True):
    pass


class Delete(msgspec.Struct, frozen=True):
    pass


Control: TypeAlias = Pause | Resume | Ship | SetShare | Withdraw | Restore
Action: TypeAlias = Control | Apply | Import | Ignore | Relearn | Reset | Delete

CONTROLS = (Pause, Resume, Ship, SetShare, Withdraw, Restore)  # workers heed these without waiting for a learner


class Command(msgspec.Struct, frozen=True):
    name: str
    action: Action
    id: str = ""
    group: str = ""
    by: str = ""  # who asked
    reason: str = ""
    if_version: int | None = None  # refuse it if the experiment has gone beyond this version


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


def version_after(command: Command, offset: int, version: int) -> int:
    """An experiment's version, once this command is at this offset of the topic. Raises Conflict to refuse it.

    Every other command counts, whatever it does. So the version follows from the order of the records alone.
    """
    if command.if_version is not None and version > command.if_version:
        raise Conflict(f"{command.name!r} has been changed since you looked; look again, and then decide")
    return offset + 1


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
            return _revise(old, experiment, time_ms)
        case Pause():
            return _pause(old)
        case Resume():
            back = "what is shipped" if old.shipped else "learning"
            return replace(old, paused=False), [f"resume: go back to {back}"] * old.paused
        case SetShare(share):
            old.experiment.check_share(share)
            new, changes = _revise(old, replace(old.experiment, share=float(share)), time_ms)
            later = {"paused": ", once it is resumed", "shipped": ", once shipping is undone"}.get(old.state, "")
            return new, [change + later for change in changes]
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
            new = replace(new, paused=old.paused, withdrawn=old.withdrawn)
            return new, ["forget all that was learned"]
    return None, ["delete"]


def check_owner(command: Command, owner: str) -> None:
    if command.group != owner:
        raise InputError(f"{command.name!r} belongs to group {owner!r}; pass --group {owner}, or delete it first")


def changes_only_names(old: Experiment, new: Experiment) -> bool:
    return not any(_setting_changes(old, new))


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
    changes = [*_setting_changes(before, new), *_name_changes(before, new)]
    if not changes:
        return old, []
    added_ms = {m: old.added_ms.get(m, 0) if m in before.other_metrics else time_ms for m in new.other_metrics}
    catalog = old.catalog.extended(new)
    revised = replace(old, experiment=new, catalog=catalog, revision=old.revision + 1, added_ms=added_ms)
    return _with_withdrawn(revised, old.withdrawn), changes


def _setting_changes(old: Experiment, new: Experiment) -> Iterator[str]:
    if old.window_ms != new.window_ms:
        yield f"set window to {new.window}, for trials from now on"
    if old.grace_ms != new.grace_ms:
        yield f"set grace to {new.grace}"
    if old.clock_skew_ms != new.clock_skew_ms:
        yield f"set clock_skew to {new.clock_skew or format_duration(new.clock_skew_ms)}"
    if any(old.min_duration_ms(live=live) != new.min_duration_ms(live=live) for live in (True, False)):
        yield f"set min_duration to {new.min_duration or 'its default'}"
    if old.expect_unmatched != new.expect_unmatched:
        yield f"expect up to {new.expect_unmatched * 100:g}% of conversions to match nothing"
    if old.model != new.model:
        yield f"relearn with the {new.model.preset} model, {'with' if new.model.interactions else 'without'} pairs"
    if old.propensities != new.propensities:
        yield f"{'start' if new.propensities else 'stop'} recording propensities"
    if old.share != new.share:
        yield f"set the share of visitors who take part to {new.share * 100:g}%"
    if old.control != new.control:
        yield f"set the control to {spell(new.control)}" if new.control else "remove the control"
    yield from _list_changes("signal", "", sorted(old.goal.signals), sorted(new.goal.signals))
    yield from (f"remove the guardrail on {metric}" for metric in old.guardrails if metric not in new.guardrails)
    for metric, guardrail in new.guardrails.items():
        if guardrail != old.guardrails.get(metric):
            bounds = (f"{key.replace('_', ' ')} {text}" for key, text in msgspec.to_builtins(guardrail).items())
            yield f"keep {metric} {' and '.join(bounds)}"


def _name_changes(old: Experiment, new: Experiment) -> Iterator[str]:
    for kind, item, before, after in (
        ("slot", "variant", old.slots, new.slots),
        ("context key", "value", old.context, new.context),
    ):
        yield from _list_changes(kind, "", list(before), list(after))
        for column in (column for column in after if column in before and before[column] != after[column]):
            yield from _list_changes(item, f"{column}=", list(before[column]), list(after[column]))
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

"""What users can ask of an experiment, and which requests are refused for who sent them or when."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import msgspec

from stream.errors import Conflict, InputError
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment, Layout
from stream.experiment.shipping import ContextLayout
from stream.experiment.spans import Span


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


def version_after(command: Command, offset: int, version: int) -> int:
    """An experiment's version, once this command is at this offset of the topic. Raises Conflict to refuse it.

    Every other command counts, whatever it does. So the version follows from the order of the records alone.
    """
    if command.if_version is not None and version > command.if_version:
        raise Conflict(f"{command.name!r} has been changed since you looked; look again, and then decide")
    return offset + 1


def check_owner(command: Command, owner: str) -> None:
    if command.group != owner:
        raise InputError(f"{command.name!r} belongs to group {owner!r}; pass --group {owner}, or delete it first")

"""The commands topic: what users asked for, and the steps that learners took by themselves.

A command is stored as version 1 whenever 0.1.0 would carry it out in the same way, so that `ship` works on a learner
that has not been upgraded yet.
"""

from typing import NamedTuple

import msgspec

from stream.errors import FormatError, NewerFormat
from stream.experiment.file import Layout
from stream.experiment.revisions import Action, Apply, Command, Delete, Ignore, Import, Relearn, Reset, Restore, Ship
from stream.experiment.shipping import ContextLayout
from stream.experiment.spans import Span
from stream.records.definitions import Additions, StoredCatalog, StoredExperiment
from stream.records.envelope import decode, read, seal, unseal
from stream.records.trial_index import Address

STEP_KEY = "step/"  # then the experiment's name
TALLIES_KEY = "table/"  # then the id of a version 1 import: 0.1.0 put a table's rows in this topic
ANSWERS_KEY = "answers"  # in the group's checkpoint topic


class _Apply(msgspec.Struct, tag="Apply"):
    """In version 1 it may change only names, rules and the holdout."""

    experiment: StoredExperiment
    last_sequence: int = 0
    additions: Additions = Additions()


class _Ship(msgspec.Struct, tag="Ship", omit_defaults=True):
    layout: Layout | None
    by_context: tuple[ContextLayout, ...] = ()  # needs version 2, since 0.1.0 would ship `layout` to everyone


class _Import(msgspec.Struct, tag="Import"):
    digest: str
    catalog: StoredCatalog
    totals: tuple[int, int] = (0, 0)
    parts: tuple[int, int] = (0, 0)  # version 1: where its rows begin in this topic, and in how many records
    pages: list[Address] = []  # version 2: its rows in the trials topic


class _Ignore(msgspec.Struct, tag="Ignore"):
    span: Span
    undo: bool


class _Restore(msgspec.Struct, tag="Restore"):
    slot: str
    variant: str


class _Relearn(msgspec.Struct, tag="Relearn"):
    trusted: Span | None = None


class _Reset(msgspec.Struct, tag="Reset"):
    pass


class _Delete(msgspec.Struct, tag="Delete"):
    pass


_Action = _Apply | _Ship | _Import | _Ignore | _Restore | _Relearn | _Reset | _Delete


class _Command(msgspec.Struct):
    name: str
    action: _Action
    id: str = ""
    group: str = ""
    by: str = ""
    reason: str = ""


class Queued(NamedTuple):
    """A command and, for an import, where its rows are."""

    command: Command
    pages: tuple[Address, ...] = ()
    tallies: tuple[int, int] = (0, 0)  # for one that 0.1.0 queued: the first record's offset, and how many there are

    @property
    def version(self) -> int:
        match self.command.action:
            case Apply(experiment, _, names_only):
                plain = Additions.of(experiment) == Additions() and experiment.listed_context == experiment.context
                return 1 if names_only and plain else 2
            case Ship(_, ()) | Reset() | Delete():
                return 1
        return 2

    def to_bytes(self) -> bytes:
        command = self.command
        body = _Command(command.name, self._stored(), command.id, command.group, command.by, command.reason)
        return seal("command", self.version, body)

    @classmethod
    def from_bytes(cls, data: bytes | None) -> "Queued":
        """Raises NewerFormat for an intact command that this release cannot read, and InputError for a damaged one."""
        version, body = unseal("command", data)
        try:
            stored = decode("command", body, _Command)
        except FormatError as error:
            raise NewerFormat(f"{error}; upgrade") from None
        command = Command(
            stored.name, _opened(stored.action, version), stored.id, stored.group, stored.by, stored.reason
        )
        if isinstance(stored.action, _Import):
            return cls(command, tuple(stored.action.pages), stored.action.parts)
        return cls(command)

    def _stored(self) -> _Action:
        match self.command.action:
            case Apply(experiment, last_sequence):
                return _Apply(StoredExperiment.of(experiment), last_sequence, Additions.of(experiment))
            case Ship(layout, by_context):
                return _Ship(layout, by_context)
            case Import(digest, catalog, totals):
                return _Import(digest, StoredCatalog.of(catalog), totals, pages=list(self.pages))
            case Ignore(span, undo):
                return _Ignore(span, undo)
            case Restore(slot, variant):
                return _Restore(slot, variant)
            case Relearn(trusted):
                return _Relearn(trusted)
            case Reset():
                return _Reset()
        return _Delete()


def _opened(action: _Action, version: int) -> Action:
    match action:
        case _Apply(experiment, last_sequence, additions):
            return Apply(experiment.opened(additions), last_sequence, names_only=version == 1)
        case _Ship(layout, by_context):
            return Ship(layout, by_context)
        case _Import(digest, catalog, totals):
            return Import(digest, catalog.opened(), totals)
        case _Ignore(span, undo):
            return Ignore(span, undo)
        case _Restore(slot, variant):
            return Restore(slot, variant)
        case _Relearn(trusted):
            return Relearn(trusted)
        case _Reset():
            return Reset()
    return Delete()


class Step(msgspec.Struct, frozen=True):
    """Something that a learner did by itself."""

    name: str
    text: str
    refused: str = ""  # the id of a command that was not carried out

    def to_bytes(self) -> bytes:
        return seal("step", 1, self)

    @classmethod
    def from_bytes(cls, data: bytes | None) -> "Step":
        return read("step", data, cls)


class Event(NamedTuple):
    """A line of an experiment's history."""

    time_ms: int
    by: str  # a person, or "learner"
    what: str
    reason: str = ""


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    refusal: str | None = None
    working: bool = False  # it was carried out, and another answer follows once the posterior shows it


def answers_record(answers: dict[str, Answer]) -> bytes:
    """By command id."""
    return seal("checkpoint", 1, answers)


def read_answers(data: bytes | None) -> dict[str, Answer]:
    return read("checkpoint", data, dict[str, Answer])

"""The commands topic: what users asked for, and the steps that learners took by themselves.

A command is stored as version 1 whenever 0.1.0 would carry it out in the same way, so that `ship` works on a learner
that has not been upgraded yet.
"""

from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict

from stream.errors import FormatError, NewerFormat
from stream.experiment.actions import (
    Action,
    Apply,
    Command,
    Delete,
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
)
from stream.experiment.file import Layout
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


class _Pause(msgspec.Struct, tag="Pause"):
    pass


class _Resume(msgspec.Struct, tag="Resume"):
    pass


class _SetShare(msgspec.Struct, tag="SetShare"):
    share: float


class _Withdraw(msgspec.Struct, tag="Withdraw"):
    slot: str
    variant: str


class _Restore(msgspec.Struct, tag="Restore"):
    slot: str
    variant: str


class _Relearn(msgspec.Struct, tag="Relearn"):
    trusted: Span | None = None


class _Reset(msgspec.Struct, tag="Reset"):
    pass


class _Delete(msgspec.Struct, tag="Delete"):
    pass


_Control = _Pause | _Resume | _Ship | _SetShare | _Withdraw | _Restore
_Action = _Control | _Apply | _Import | _Ignore | _Relearn | _Reset | _Delete

# These are stored with the same fields as they have.
_STORED_AS: dict[type, Any] = {
    Pause: _Pause,
    Resume: _Resume,
    Ship: _Ship,
    SetShare: _SetShare,
    Withdraw: _Withdraw,
    Restore: _Restore,
    Ignore: _Ignore,
    Relearn: _Relearn,
    Reset: _Reset,
    Delete: _Delete,
}
_OPENED_AS: dict[type, Any] = {stored: action for action, stored in _STORED_AS.items()}


class _Named(msgspec.Struct):
    name: str


class _Command(msgspec.Struct):
    name: str
    action: _Action
    id: str = ""
    group: str = ""
    by: str = ""
    reason: str = ""
    if_version: int | None = None  # needs version 2, since 0.1.0 would not check it


class Queued(NamedTuple):
    """A command and, for an import, where its rows are."""

    command: Command
    pages: tuple[Address, ...] = ()
    tallies: tuple[int, int] = (0, 0)  # for one that 0.1.0 queued: the first record's offset, and how many there are

    @property
    def version(self) -> int:
        if self.command.if_version is not None:
            return 2
        match self.command.action:
            case Apply(experiment, _, names_only):
                plain = Additions.of(experiment) == Additions() and experiment.listed_context == experiment.context
                return 1 if names_only and plain else 2
            case Ship(_, ()) | Reset() | Delete():
                return 1
        return 2

    def to_bytes(self) -> bytes:
        fields: dict[str, Any] = asdict(self.command) | {"action": self._stored()}
        return seal("command", self.version, _Command(**fields))

    @classmethod
    def from_bytes(cls, data: bytes | None) -> "Queued":
        """Raises NewerFormat for an intact command that this release cannot read, and InputError for a damaged one."""
        version, body = unseal("command", data)
        try:
            stored = decode("command", body, _Command)
        except FormatError as error:
            raise NewerFormat(f"{error}; upgrade") from None
        fields: dict[str, Any] = asdict(stored) | {"action": _opened(stored.action, version)}
        command = Command(**fields)
        if isinstance(stored.action, _Import):
            return cls(command, tuple(stored.action.pages), stored.action.parts)
        return cls(command)

    def _stored(self) -> _Action:
        match action := self.command.action:
            case Apply(experiment, last_sequence):
                return _Apply(StoredExperiment.of(experiment), last_sequence, Additions.of(experiment))
            case Import(digest, catalog, totals):
                return _Import(digest, StoredCatalog.of(catalog), totals, pages=list(self.pages))
        stored: _Action = _STORED_AS[type(action)](**asdict(action))
        return stored


def _opened(action: _Action, version: int) -> Action:
    match action:
        case _Apply(experiment, last_sequence, additions):
            return Apply(experiment.opened(additions), last_sequence, names_only=version == 1)
        case _Import(digest, catalog, totals):
            return Import(digest, catalog.opened(), totals)
    opened: Action = _OPENED_AS[type(action)](**asdict(action))
    return opened


def experiment_of(command: bytes) -> str:
    """Its name, at a small part of the cost of reading the command. Raises FormatError."""
    return read("command", command, _Named).name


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


class HistoryLine(NamedTuple):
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

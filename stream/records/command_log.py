"""Replays the commands topic, to say what each experiment is to be and how it came to that.

Operators and workers do this for themselves, by the rules that the learner follows. So all three agree on what a
command does, and on whether it is refused, without waiting for one another.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from stream.errors import InputError, NewerFormat
from stream.experiment.actions import CONTROLS, version_after
from stream.experiment.revisions import Definition, carry_out
from stream.records.commands import STEP_KEY, TALLIES_KEY, HistoryLine, Queued, Step, experiment_of


class Place(NamedTuple):
    """Where a record is in the topic."""

    offset: int
    time_ms: int


@dataclass
class ReplayedCommands:
    """One experiment, once its learner has run every command."""

    definition: Definition | None = None
    version: int = 0  # see `version_after`
    history: list[HistoryLine] = field(default_factory=list)
    refusals: dict[str, InputError] = field(default_factory=dict)  # by command id
    last_control: tuple[Place, Definition] | None = None  # the latest of `CONTROLS`, and the definition that it left
    last_places: dict[type, Place] = field(default_factory=dict)  # of each kind of action that changed anything


class CommandLog:
    """Records are kept as bytes until their experiment is asked for, since a worker seldom needs any of them."""

    def __init__(self, topic: str, topic_id: str, warn: Callable[[str], None]) -> None:
        self.topic, self.topic_id, self._warn = topic, topic_id, warn
        self.next_offset = 0
        self.too_new: str | None = None  # says which record, of those looked at, only a later release can read
        self._records: defaultdict[str, list[tuple[Place, bytes | Step]]] = defaultdict(list)
        self._replayed: dict[str, ReplayedCommands] = {}

    def add(self, offset: int, time_ms: int, key: str, value: bytes | None) -> str | None:
        """Takes records in order, and returns the name of the experiment that this one is about."""
        if offset < self.next_offset:
            return None
        self.next_offset = offset + 1
        if not value or key.startswith(TALLIES_KEY):
            return None
        try:
            record = Step.from_bytes(value) if key.startswith(STEP_KEY) else value
            name = record.name if isinstance(record, Step) else experiment_of(record)
        except InputError as error:
            self._skip(offset, error)
            return None
        self._records[name].append((Place(offset, time_ms), record))
        self._replayed.pop(name, None)
        return name

    def names(self) -> list[str]:
        """Those of deleted experiments too."""
        return list(self._records)

    def last_place(self, name: str) -> Place | None:
        return self._records[name][-1][0] if name in self._records else None

    def replayed(self, name: str) -> ReplayedCommands:
        if name not in self._replayed:
            self._replayed[name] = self._replay(self._records.get(name, []))
        return self._replayed[name]

    def _replay(self, records: list[tuple[Place, bytes | Step]]) -> ReplayedCommands:
        refused = {record.refused for _, record in records if isinstance(record, Step) and record.refused}
        found = ReplayedCommands()
        for place, record in records:
            if isinstance(record, Step):
                # A leader that dies before its commit repeats itself.
                if not found.history or found.history[-1].what != record.text:
                    found.history.append(HistoryLine(place.time_ms, "learner", record.text))
                continue
            try:
                command = Queued.from_bytes(record).command
            except InputError as error:
                self._skip(place.offset, error)
                continue
            try:
                found.version = version_after(command, place.offset, found.version)
                definition, changes = carry_out(command, found.definition, place.time_ms)
            except InputError as error:
                found.refusals[command.id] = error.with_traceback(None)
                continue
            if changes:
                found.history.append(HistoryLine(place.time_ms, command.by, "; ".join(changes), command.reason))
            if command.id not in refused:
                found.definition = definition
                if changes:
                    found.last_places[type(command.action)] = place
                if definition is None:
                    found.last_control = None
                elif isinstance(command.action, CONTROLS):
                    found.last_control = place, definition
        return found

    def _skip(self, offset: int, error: InputError) -> None:
        if isinstance(error, NewerFormat):
            self.too_new = self.too_new or f"offset {offset} of {self.topic} is {error}"
        else:
            self._warn(f"skipped offset {offset} of {self.topic}: {error}")

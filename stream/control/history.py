"""Replays the commands topic, to say what each experiment is to be and how it came to that."""

import logging
from collections import defaultdict
from typing import NamedTuple

from stream.errors import InputError, NewerFormat
from stream.experiment.revisions import Command, Definition, carry_out
from stream.kafka.log import Log, key_of
from stream.kafka.settings import Settings
from stream.records.commands import STEP_KEY, TALLIES_KEY, Event, Queued, Step

log = logging.getLogger(__name__)


class Replay(NamedTuple):
    definitions: dict[str, Definition]  # as they will be once the learners have run all commands
    history: dict[str, list[Event]]  # of deleted experiments too


def replay(settings: Settings) -> Replay:
    """Raises NewerFormat at a command that only a later release can read."""
    records = _records(settings)
    refused = {record.refused for _, record in records if isinstance(record, Step) and record.refused}
    found: dict[str, Definition | None] = {}
    history: defaultdict[str, list[Event]] = defaultdict(list)
    for time_ms, record in records:
        events = history[record.name]
        if isinstance(record, Step):
            if not events or events[-1].what != record.text:  # a leader that dies before its commit repeats itself
                events.append(Event(time_ms, "learner", record.text))
            continue
        try:
            definition, changes = carry_out(record, found.get(record.name))
        except InputError:
            continue  # as its learner did
        if record.id not in refused:
            found[record.name] = definition
        if changes:
            events.append(Event(time_ms, record.by, "; ".join(changes), record.reason))
    return Replay({name: definition for name, definition in found.items() if definition}, dict(history))


def _records(settings: Settings) -> list[tuple[int, Command | Step]]:
    records: list[tuple[int, Command | Step]] = []
    # Uncommitted, or a dead learner's open transaction would hide the commands that came after it.
    with Log(settings, settings.commands, committed=False) as commands:
        for message in commands.to_end():
            key, time_ms = key_of(message), message.timestamp()[1]
            try:
                if key.startswith(STEP_KEY):
                    records.append((time_ms, Step.from_bytes(message.value())))
                elif message.value() and not key.startswith(TALLIES_KEY):
                    records.append((time_ms, Queued.from_bytes(message.value()).command))
            except NewerFormat as error:
                raise NewerFormat(f"offset {message.offset()} of {settings.commands} is {error}") from None
            except InputError as error:
                log.warning("skipped offset %s of %s: %s", message.offset(), settings.commands, error)
    return records

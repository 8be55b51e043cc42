"""The commands topic as a learner sees it: one log for all groups, so that they agree on who owns what."""

import logging
from collections.abc import Iterable
from functools import partial
from itertools import islice

import msgspec
from confluent_kafka import Message

from stream.errors import FormatError, InputError
from stream.experiment.revisions import Apply, Command, Delete, Import, check_owner
from stream.kafka.log import Log, key_of
from stream.kafka.settings import Settings
from stream.leader.checkpoint import CommandsState
from stream.learn.engine import Engine
from stream.learn.study import Study
from stream.records.envelope import unseal
from stream.records.trials import Trials

log = logging.getLogger(__name__)

TABLE_KEY = "table/"  # then the id of the command that follows these rows


class Answer(msgspec.Struct):
    changes: list[str] = []
    refusal: str | None = None


class Commands:
    def __init__(self, settings: Settings, state: CommandsState, topic_id: str) -> None:
        if state.topic_id != topic_id:
            state.topic_id, state.offset = topic_id, 0
        self.answers: dict[str, Answer] = {}  # by command id; the caller empties it, and `ended` too
        self.ended: list[Study] = []  # reset or deleted
        self._settings, self._state = settings, state
        self.log = Log(settings, settings.commands, state.offset)

    def run(self, engine: Engine, messages: Iterable[Message]) -> None:
        for message in messages:
            if message.partition() != 0:
                continue
            self._state.offset = (message.offset() or 0) + 1
            if (command := command_in(message)) is None:
                continue
            owners = self._state.owners
            if command.group == self._settings.group:
                self.answers[command.id] = self._answer(engine, command, message.timestamp()[1])
            if isinstance(command.action, Apply):
                owners.setdefault(command.name, command.group)
            elif isinstance(command.action, Delete) and owners.get(command.name) == command.group:
                del owners[command.name]

    def _answer(self, engine: Engine, command: Command, time_ms: int) -> Answer:
        before = engine.studies.get(command.name)
        try:
            check_owner(command, self._state.owners.get(command.name, command.group))
            salted = msgspec.structs.replace(command, id=command.id + self._state.salt)
            changes = engine.run(salted, time_ms, partial(self._table, command))
        except InputError as error:
            log.warning("%s: refused: %s", command.name, error)
            return Answer(refusal=str(error))
        if before is not None and before is not engine.studies.get(command.name):
            self.ended.append(before)
        log.info("%s: %s", command.name, "; ".join(changes) or "no change")
        return Answer(changes[:100])

    def _table(self, command: Command) -> Trials:
        assert isinstance(command.action, Import)
        offset, count = command.action.parts
        with Log(self._settings, self._settings.commands, offset) as commands:
            own = (message for message in commands.to_end() if key_of(message) == TABLE_KEY + command.id)
            parts = [Trials.from_bytes(message.value()) for message in islice(own, count)]
        if len(parts) < count:
            raise InputError("part of the table is missing from the commands topic; import it again")
        return Trials.merged(parts)


def command_in(message: Message) -> Command | None:
    """None for a table's rows, and for a record that cannot be read."""
    if key_of(message).startswith(TABLE_KEY):
        return None
    try:
        return unseal("command", message.value(), Command)
    except FormatError as error:
        log.error("skipped offset %s of %s: %s", message.offset(), message.topic(), error)
        return None

"""Carries out the commands topic: one log for all groups, so that they agree on who owns what."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from stream.errors import Conflict, InputError, NewerFormat, Unavailable
from stream.experiment.actions import Apply, Command, Delete, Import, check_owner, version_after
from stream.experiment.revisions import Definition
from stream.kafka.log import Log, Message, key_of
from stream.kafka.probe import now_ms
from stream.kafka.settings import Settings
from stream.leader.attempts import MAX_DEATHS, Attempts
from stream.leader.trial_store import KafkaTrialLog
from stream.learn.pipeline import Pipeline
from stream.records.checkpoint import CommandsState
from stream.records.commands import STEP_KEY, TALLIES_KEY, Answer, Queued, Step
from stream.records.pages import read_tallies, table_pages
from stream.records.snapshot import CommandsRead
from stream.records.trial_index import key_of_record
from stream.records.trials import Trials

log = logging.getLogger(__name__)

_BATCH = 50  # commands in one commit, so that their answers and snapshots fit in it
_BATCH_SECONDS = 1.0
_REFUSAL_LENGTH = 500
_NOTICE_MS = 86_400_000  # how long a command stays on show after it was set aside
_MOST_NOTICES = 5


class _Pending(NamedTuple):
    offset: int
    time_ms: int
    queued: Queued | None  # None for a record that is no command

    @property
    def label(self) -> str:
        return f"command {self.offset}"


class Outcome(NamedTuple):
    """What became of one of this group's commands."""

    command: Command
    answer: Answer
    ended: Definition | None = None  # what it reset or deleted
    unwanted_pages: tuple[str, ...] = ()  # keys in the trials topic


class Commands:
    def __init__(
        self,
        settings: Settings,
        state: CommandsState,
        topic_id: str,
        pipeline: Pipeline[KafkaTrialLog],
        attempts: Attempts,
        note: Callable[[Step], None],
    ) -> None:
        if state.topic_id != topic_id:
            state.topic_id, state.offset, state.versions = topic_id, 0, {}
        self.blocked: str | None = None  # why no more are read
        self._settings, self._state, self._pipeline, self._attempts, self._note = (
            settings,
            state,
            pipeline,
            attempts,
            note,
        )
        self._pending: deque[_Pending] = deque()
        self._batch: list[_Pending] = []
        # Commands are written outside transactions, and must not wait for another learner's open one.
        self.log = Log(settings, settings.commands, state.offset, committed=False, kept=True)

    @property
    def pending(self) -> bool:
        return bool(self._pending)

    @property
    def position(self) -> CommandsRead:
        return CommandsRead(self._state.topic_id, self._state.offset)

    @property
    def under_suspicion(self) -> bool:
        """Whether the next command was under way when a learner died."""
        return bool(self._pending and self._attempts.deaths(self._pending[0].label))

    def read(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if message.partition() == 0 and not self.blocked:
                offset, queued = message.offset() or 0, None
                try:
                    if not key_of(message).startswith((STEP_KEY, TALLIES_KEY)):
                        queued = Queued.from_bytes(message.value())
                except NewerFormat as error:
                    self.blocked = f"commands wait at offset {offset} of {message.topic()}, which is {error}"
                    log.error("%s", self.blocked)
                    return
                except InputError as error:
                    log.error("skipped offset %d of %s: %s", offset, message.topic(), error)
                self._pending.append(_Pending(offset, message.timestamp()[1], queued))

    def announce(self) -> bool:
        """Chooses the next batch. Returns whether there is one; if so, commit and then `run` it."""
        while self._pending and not self._is_own(self._pending[0]):
            self._pass(self._pending.popleft())
        own = list(islice(filter(self._is_own, self._pending), _BATCH))
        self._batch = own[: self._attempts.may_run_together([pending.label for pending in own])]
        for pending in self._batch:
            self._attempts.begin(pending.label)
        return bool(self._batch)

    def run(self) -> list[Outcome]:
        outcomes: list[Outcome] = []
        deadline = time.monotonic() + _BATCH_SECONDS
        while len(outcomes) < len(self._batch) and (not outcomes or time.monotonic() < deadline):
            pending = self._pending.popleft()
            if pending.queued and self._is_own(pending):
                outcomes.append(self._outcome(pending, pending.queued))
                self._attempts.finish(pending.label)
            self._pass(pending, refused=bool(self._is_own(pending) and outcomes[-1].answer.refusal))
        return outcomes

    def set_aside(self) -> dict[str, str]:
        """By experiment, why its last command was not carried out."""
        state = self._state
        state.set_aside = {name: note for name, note in state.set_aside.items() if note[0] > now_ms() - _NOTICE_MS}
        return {name: why for name, (_, why) in state.set_aside.items()}

    def notices(self) -> list[str]:
        notices = [f"{name}: {why}" for name, why in self.set_aside().items()][-_MOST_NOTICES:]
        return [*notices, self.blocked] if self.blocked else notices

    def _is_own(self, pending: _Pending) -> bool:
        return pending.queued is not None and pending.queued.command.group == self._settings.group

    def _pass(self, pending: _Pending, *, refused: bool = False) -> None:
        """Moves beyond a record, noting its experiment's version and who owns it."""
        self._state.offset, owners = pending.offset + 1, self._state.owners
        try:
            if pending.queued:
                self._state.versions[pending.queued.command.name] = self._version_after(pending, pending.queued)
        except Conflict:
            return
        if pending.queued and not refused:
            command = pending.queued.command
            if isinstance(command.action, Apply):
                owners.setdefault(command.name, command.group)
            elif isinstance(command.action, Delete) and owners.get(command.name) == command.group:
                del owners[command.name]

    def _version_after(self, pending: _Pending, queued: Queued) -> int:
        return version_after(queued.command, pending.offset, self._state.versions.get(queued.command.name, 0))

    def _outcome(self, pending: _Pending, queued: Queued) -> Outcome:
        command, experiments = queued.command, self._pipeline.experiments
        pages = tuple(key_of_record(command.name, address.id) for address in queued.pages)
        before = experiments.get(command.name)
        if self._attempts.deaths(pending.label) >= MAX_DEATHS:
            return Outcome(command, self._set_aside(command, f"the learner died on it {MAX_DEATHS} times"), None, pages)
        try:
            self._version_after(pending, queued)
            check_owner(command, self._state.owners.get(command.name, command.group))
            salted = replace(command, id=command.id + self._state.salt)
            changes = self._pipeline.run(salted, pending.time_ms, partial(self._add_table, queued))
        except InputError as error:
            return Outcome(command, self._refuse(command, f"refused: {error}", str(error)), None, pages)
        except Unavailable:
            raise
        except Exception as error:  # one command must not stop those after it
            log.exception("%s: a command failed", command.name)
            return Outcome(command, self._set_aside(command, f"{type(error).__name__}: {error}"), None, pages)
        self._state.set_aside.pop(command.name, None)
        log.info("%s: %s", command.name, "; ".join(changes)[:1_000] or "no change")
        if before is not None and before is not experiments.get(command.name):
            return Outcome(command, Answer(), before.definition, tuple(before.log.all_keys()))
        return Outcome(command, Answer(), None, () if changes else pages)

    def _set_aside(self, command: Command, why: str) -> Answer:
        text = f"`{type(command.action).__name__.lower()}` was set aside, and changed nothing: {why}"[:_REFUSAL_LENGTH]
        self._state.set_aside[command.name] = now_ms(), text
        return self._refuse(command, text, text)

    def _refuse(self, command: Command, step: str, refusal: str) -> Answer:
        self._note(Step(command.name, step[:_REFUSAL_LENGTH], refused=command.id))
        return Answer(refusal[:_REFUSAL_LENGTH])

    def _add_table(self, queued: Queued, trials: KafkaTrialLog) -> None:
        command, (offset, count) = queued.command, queued.tallies
        assert isinstance(command.action, Import)
        if not count:
            trials.link(queued.pages)
            return
        with Log(self._settings, self._settings.commands, offset, committed=False) as commands:
            own = (message for message in commands.to_end() if key_of(message) == TALLIES_KEY + command.id)
            parts = [read_tallies(message.value()) for message in islice(own, count)]
        if len(parts) < count:
            raise InputError("part of the table is missing from the commands topic; import it again")
        for page in table_pages(Trials.merged(parts), command.action.catalog.sizes, command.action.digest):
            trials.append(page)

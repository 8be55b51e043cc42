"""Appends commands, and finds out what became of them."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from stream.control.history import History
from stream.control.read import published_snapshot, read_published
from stream.errors import InputError
from stream.experiment.actions import CONTROLS, Command, Restore
from stream.kafka.addressed import append
from stream.kafka.cluster import Cluster
from stream.kafka.election import has_learner
from stream.kafka.log import OFFSET_END, Log, key_of
from stream.records.commands import ANSWERS_KEY, Answer, Queued, read_answers
from stream.records.withdrawals import is_restorable

CONFIRM_SECONDS = 30.0  # without any answer
WORK_SECONDS = 120.0  # for relearning to end


class Result(NamedTuple):
    name: str
    changes: list[str]
    state: str  # "unchanged", "dry run", "queued", "relearning" or "done"

    @property
    def happened(self) -> bool:
        """Whether things now stand as was asked. A queued command is carried out when a learner runs."""
        return self.state not in ("queued", "dry run")


class Planned(NamedTuple):
    queued: Queued
    changes: list[str]  # with none, it is not sent
    notes: Sequence[str] = ()  # what else the caller should know

    def result(self, state: str) -> Result:
        state = "unchanged" if state == "dry run" and not self.changes else state
        return Result(self.queued.command.name, [*self.changes, *self.notes], state)


class CommandSender:
    def __init__(self, cluster: Cluster, history: History) -> None:
        self._cluster, self._history = cluster, history

    def send(self, planned: Sequence[Planned]) -> list[Result]:
        """They must all be for one group. Raises InputError if one is refused."""
        commands = [each.queued for each in planned if each.changes]
        states = self._states(commands) if commands else {}
        states |= self._states_of_repeats([each.queued.command for each in planned if not each.changes])
        return [each.result(states.get(each.queued.command.id, "queued")) for each in planned]

    def check_learner_can_read(self, commands: Sequence[Queued]) -> None:
        """A learner of 0.1.0 would skip a newer command for good. It is known by its snapshots."""
        group = commands[0].command.group
        if any(queued.version > 1 for queued in commands) and has_learner(self._cluster, group):
            snapshots = [snapshot for _, snapshot in read_published(self._cluster.settings).values() if snapshot]
            own = [snapshot for snapshot in snapshots if snapshot.origin.group == group]
            if own and max(own, key=lambda snapshot: snapshot.origin.published_ms).trials is None:
                raise InputError(f"the learner of group {group!r} is 0.1.0, which cannot do this; upgrade it first")

    def _states(self, commands: list[Queued]) -> dict[str, str]:
        """By id, for those that are more than queued."""
        self.check_learner_can_read(commands)
        settings = self._cluster.settings.in_group(commands[0].command.group)
        with Log(settings, settings.checkpoints, OFFSET_END) as answers:
            list(answers.to_end())  # pins down where the end is, so that no answer is missed
            append(settings, settings.commands, [(each.command.id, each.to_bytes()) for each in commands])
            # Another command may have come between our check and our write. The order in the topic decides.
            replayed = self._history.experiments()
            for command, *_ in commands:
                if refusal := replayed[command.name].refusals.get(command.id):
                    raise refusal
            if all(self._workers_heed(each.command) for each in commands):
                return {each.command.id: "done" for each in commands}
            found = self._wait(answers, settings.group, {each.command.id for each in commands})
        for answer in found.values():
            if answer.refusal:
                raise InputError(answer.refusal)
        return {id: "relearning" if answer.working else "done" for id, answer in found.items()}

    def _states_of_repeats(self, commands: list[Command]) -> dict[str, str]:
        """By id. A command may change nothing only because an earlier one, which is still queued, asked the same."""
        states = {command.id: "unchanged" for command in commands}
        edits = [command for command in commands if not isinstance(command.action, CONTROLS)]
        if edits and not has_learner(self._cluster, edits[0].group):
            published = read_published(self._cluster.settings)
            for command in edits:
                _, snapshot = published.get(command.name, (None, None))
                if snapshot and self._history.is_queued(type(command.action), snapshot):
                    states[command.id] = "queued"
        return states

    def _workers_heed(self, command: Command) -> bool:
        """Whether they do so with no learner. They need a snapshot, and only a learner undoes its own steps."""
        if not isinstance(action := command.action, CONTROLS):
            return False
        published = published_snapshot(self._cluster.settings, command.name)
        served = published and self._history.as_served(published)
        if served is None:
            return False
        return not (isinstance(action, Restore) and is_restorable(action, served.withdrawn, served.reactions))

    def _wait(self, log: Log, group: str, ids: set[str]) -> dict[str, Answer]:
        """For the answers, as long as the group has a learner. One that has died is listed for a few seconds more."""
        answers: dict[str, Answer] = {}
        deadline, listening = time.monotonic() + CONFIRM_SECONDS, True
        while listening and sum(not answer.working for answer in answers.values()) < len(ids):
            listening = time.monotonic() < deadline and has_learner(self._cluster, group)
            for message in log.more(0.05):
                if key_of(message) == ANSWERS_KEY:
                    own = {id: answer for id, answer in read_answers(message.value()).items() if id in ids}
                    answers |= own
                    deadline = time.monotonic() + WORK_SECONDS if own else deadline
        return answers

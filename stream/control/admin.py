"""Starts, edits and ends experiments, by appending commands for the learner."""

import os
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Unpack

from confluent_kafka import OFFSET_END, KafkaError, KafkaException, Message, Producer
from msgspec.structs import replace

from stream.control.read import read_published, read_tallies
from stream.errors import InputError, UnknownExperiment, suggest
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment
from stream.experiment.revisions import Action, Apply, Command, Definition, Delete, Import, Reset, Ship, carry_out
from stream.kafka import topics
from stream.kafka.cluster import reach
from stream.kafka.connect import answering, client
from stream.kafka.election import has_learner
from stream.kafka.log import Log, key_of
from stream.kafka.settings import INPUT_PARTITIONS, Settings
from stream.leader.commands import TABLE_KEY, Answer, command_in
from stream.records.envelope import seal, unseal
from stream.records.trials import PERIOD_MS
from stream.tables.header import ColumnTitles

CONFIRM_SECONDS = 30.0
MAX_EXPERIMENTS = 1_000  # in a group


class Result(NamedTuple):
    name: str
    changes: list[str]
    state: str  # "unchanged", "dry run", "queued" or "done"


class Admin:
    """Every method raises InputError, having changed nothing, or Unavailable."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._settings = settings or Settings.resolve()
        self._cluster = reach(self._settings)

    def definitions(self) -> dict[str, Definition]:
        """Every experiment as it will be once the learners have run all commands."""
        found: dict[str, Definition | None] = {}
        with Log(self._settings, self._settings.commands) as log:
            for command in filter(None, map(command_in, log.to_end())):
                try:
                    found[command.name], _ = carry_out(command, found.get(command.name))
                except InputError:
                    continue  # as its learner did
        return {name: definition for name, definition in found.items() if definition}

    def definition(self, name: str) -> Definition:
        known = self.definitions()
        if name not in known:
            hint = suggest(name, known) if known else "start it with `mvt-stream apply`"
            raise UnknownExperiment(f"no experiment is called {name!r}; {hint}")
        return known[name]

    def apply(
        self, experiments: Sequence[Experiment], *, dry_run: bool = False, partitions: int = INPUT_PARTITIONS
    ) -> list[Result]:
        """Checks them all before it starts or changes any. Creates the topics that are missing."""
        from stream.decide.search import Search
        from stream.experiment.features import Features

        names = [experiment.name for experiment in experiments]
        for experiment in experiments:
            if names.count(experiment.name) > 1:
                raise InputError(f"name: {experiment.name!r} is given twice; each experiment needs its own")
            if experiment.forbid:
                Search.of(experiment, Features(Catalog.of(experiment), False))  # raises if no layout is left
        known = self.definitions()
        published = read_published(self._settings) if set(names) - known.keys() else {}
        planned = []
        for experiment in experiments:
            last = published[experiment.name][0].sequence if experiment.name in published else 0
            command = Command(experiment.name, Apply(experiment, last), uuid.uuid4().hex, self._settings.group)
            planned.append((command, carry_out(command, known.get(experiment.name))[1]))
        in_group = {name for name, each in known.items() if each.group == self._settings.group}.union(names)
        if len(in_group) > MAX_EXPERIMENTS:
            raise InputError(f"--group: one holds {MAX_EXPERIMENTS:,} experiments; delete some, or use another group")
        if dry_run:
            topics.check(self._cluster)
            return [
                Result(command.name, changes, "dry run" if changes else "unchanged") for command, changes in planned
            ]
        topics.prepare(self._cluster, partitions)
        return self._send(planned)

    def ship(self, name: str, layout: Mapping[str, str] | None) -> Result:
        """Pins every worker to the layout. None undoes that."""
        return self._run(self.definition(name), Ship(None if layout is None else dict(layout)))

    def reset(self, name: str) -> Result:
        return self._run(self.definition(name), Reset())

    def delete(self, name: str) -> Result:
        return self._run(self.definition(name), Delete())

    def warm_start(
        self, name: str, table: str | os.PathLike[str], *, dry_run: bool = False, **titles: Unpack[ColumnTitles]
    ) -> Result:
        """Folds in a CSV table of a past test, unless it was folded in before. `titles` are as for `read_table`."""
        from stream.tables.table import read_table

        definition = self.definition(name)
        tallies = read_table(table, definition.catalog, **titles).without_arms()
        totals = int(tallies.impressions.sum()), int(tallies.conversions.sum())
        action, id = Import(tallies.digest(definition.catalog), definition.catalog, totals), uuid.uuid4().hex
        _, changes = carry_out(Command(name, action, id, definition.group), definition)
        if not changes or not totals[0]:
            return Result(name, [], "unchanged")
        _, snapshot = read_published(self._settings).get(name, (None, None))
        if snapshot is not None:
            recent = tallies[tallies.period > snapshot.origin.started_ms - PERIOD_MS]
            if len(recent) and recent.shares_cells_with(read_tallies(self._settings, snapshot)):
                raise InputError(f"{table}: has hours that {name!r} has already counted; is it its own export?")
        if dry_run:
            return Result(name, changes, "dry run")
        # The rows go first and mean nothing alone, so an import that is cut short changes nothing.
        offsets = self._append([(TABLE_KEY + id, page.to_bytes()) for page in tallies.pages()])
        return self._run(definition, replace(action, parts=(offsets[0], len(offsets))), id)

    def _run(self, definition: Definition, action: Action, id: str | None = None) -> Result:
        command = Command(definition.experiment.name, action, id or uuid.uuid4().hex, definition.group)
        return self._send([(command, carry_out(command, definition)[1])])[0]

    def _send(self, planned: list[tuple[Command, list[str]]]) -> list[Result]:
        commands = [command for command, changes in planned if changes]
        answers = self._ask(commands) if commands else {}
        results = []
        for command, changes in planned:
            answer = answers.get(command.id)
            if answer is not None and answer.refusal:
                raise InputError(answer.refusal)
            results.append(Result(command.name, changes, "done" if answer else "queued" if changes else "unchanged"))
        return results

    def _ask(self, commands: list[Command]) -> dict[str, Answer]:
        """Appends them, and waits for the answers if their group has a learner."""
        settings = self._settings.in_group(commands[0].group)
        records = [(command.id, seal("command", command)) for command in commands]
        answers: dict[str, Answer] = {}
        if not has_learner(self._cluster, settings.group):
            self._append(records)
            return answers
        with Log(settings, settings.checkpoints, OFFSET_END) as log:
            list(log.to_end())  # pins down where the end is, so that no answer is missed
            self._append(records)
            deadline = time.monotonic() + CONFIRM_SECONDS
            while time.monotonic() < deadline and not all(command.id in answers for command in commands):
                for message in log.more(0.05):
                    if key_of(message) == "answers":
                        answers |= unseal("checkpoint", message.value(), dict[str, Answer])
                if not answers and not has_learner(self._cluster, settings.group):
                    break  # it had died, and was still listed
        return answers

    def _append(self, records: list[tuple[str, bytes]]) -> list[int]:
        offsets: list[int] = []

        def delivered(error: KafkaError | None, message: Message) -> None:
            if error is not None:
                raise KafkaException(error)
            offsets.append(message.offset() or 0)

        own = {"enable.idempotence": True, "message.timeout.ms": 15_000, "compression.type": "zstd"}
        producer = client(Producer, self._settings, own)
        with answering(
            self._settings, f"write to {self._settings.commands}", f"Write on topic {self._settings.commands}"
        ):
            for key, value in records:
                producer.produce(self._settings.commands, value, key, partition=0, on_delivery=delivered)
            producer.flush()
        return offsets

"""One spell as the group's leader: fence, restore, then read, learn and commit until something ends it.

Any fault ends the term. The next one starts from the last checkpoint, so there is one way to recover.
"""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack

from stream.control.read import tally_key
from stream.kafka.cluster import Cluster
from stream.kafka.dead_letters import DeadLetters
from stream.kafka.inputs import Inputs
from stream.kafka.probe import Prober, now_ms
from stream.kafka.settings import Settings
from stream.kafka.writer import Writer
from stream.leader.checkpoint import Checkpoints
from stream.leader.commands import Commands
from stream.records.envelope import seal
from stream.records.snapshot import deletion_record

log = logging.getLogger(__name__)

COMMIT_SECONDS = 1.0
HEARTBEAT_SECONDS = 50.0  # an unchanged snapshot is published again, so that its age says whether all is well
_SETTLE_RECORDS = 100_000
_DEAD_LETTER_BYTES = 32 << 20
# Snapshots come less often than commits if they would take more than this share of the time.
_SNAPSHOT_SHARE, _SNAPSHOT_SHARE_IN_BACKLOG = 0.25, 0.05
_BACKLOG_RECORDS = 100_000


class Term:
    def __init__(self, settings: Settings, cluster: Cluster, stopping: Callable[[], bool], stack: ExitStack) -> None:
        """Puts its clients on `stack`, which closes them."""
        self._settings = settings
        self._writer = Writer(settings, stopping)
        stack.callback(self._writer.close)
        self.prober = Prober(cluster)
        stack.callback(self.prober.stop)
        written = [settings.checkpoints, settings.journal, settings.snapshots, settings.tallies, settings.dead_letters]
        self._writer.abort_orphans(cluster.with_open_transaction(written))
        self._checkpoints = Checkpoints(settings, cluster)
        self.head, self.engine = self._checkpoints.head, self._checkpoints.engine
        commands_id = cluster.describe([settings.commands])[settings.commands].id
        self._commands = Commands(settings, self.head.commands, commands_id)
        stack.enter_context(self._commands.log)
        self._dead_letters = DeadLetters(settings, cluster.largest_record(settings.dead_letters))
        self.inputs = Inputs(settings, self.prober, self.head.progress)
        stack.callback(self.inputs.consumer.close)

        self.published_ms: dict[str, int] = {}
        self.commit_seconds = self._snapshot_seconds = 0.0
        self._unpublished: set[str] = set()
        self._unsettled, self._floods = 0, self.engine.join.state.floods
        self._stored_offsets: list[int] = []
        self._committed_at = self._published_at = self._beat_at = float("-inf")
        self._commands.run(self.engine, self._commands.log.to_end())  # before any event that needs them

    def step(self) -> bool:
        """Reads one batch, and commits if it is time. Returns whether the state is now all committed."""
        self._commands.run(self.engine, self._commands.log.more())
        if self.engine.state.sequences:
            self._read()
        else:
            time.sleep(0.05)  # events wait in Kafka for the group's first experiment
        urgent = self._commands.answers or self._dead_letters.size > _DEAD_LETTER_BYTES
        if urgent or time.monotonic() >= self._committed_at + COMMIT_SECONDS:
            self.commit()
            return True
        if self._unsettled >= _SETTLE_RECORDS:
            self._settle()
        return False

    def commit(self, *, last: bool = False) -> None:
        """All that follows from the records read so far becomes visible at once, or none of it does."""
        self._committed_at = started = time.monotonic()
        self._settle()
        if self.engine.join.state.floods > self._floods:
            self._floods = self.engine.join.state.floods
            log.error("gap: too many conversions match nothing; new ones are dropped, and their windows left out")
        engine, writer, answers = self.engine, self._writer, self._commands.answers
        changed, engine.changed = engine.changed, set()
        self._unpublished = (self._unpublished | changed | engine.stirred) & engine.studies.keys()
        engine.stirred.clear()
        if started >= self._beat_at + HEARTBEAT_SECONDS:
            self._beat_at, self._unpublished = started, set(engine.studies)
        positions = [partition.offset for _, partition in self.inputs.progress]
        if not (changed or self._unpublished or answers or positions != self._stored_offsets):
            return

        writer.begin()
        self._write_endings()
        if self._unpublished and (last or answers or self._can_afford_snapshots()):
            self._write_snapshots()
        self._write_tallies(changed)
        self._dead_letters.write(writer)
        self._checkpoints.write(writer, changed)
        if answers:
            writer.put(self._settings.checkpoints, "answers", seal("checkpoint", answers))
        writer.commit()

        answers.clear()
        self._stored_offsets = positions
        self._checkpoints.committed()
        self.commit_seconds = time.monotonic() - started

    def _read(self) -> None:
        engine, progress = self.engine, self.inputs.progress
        progress.graces_ms = engine.graces_ms()
        for batch in self.inputs.poll():
            add = engine.add_impressions if batch.topic == self._settings.impressions else engine.add_conversions
            reading = add(batch.values, batch.append_ms)
            for index, error in sorted(reading.rejected.items()):
                self._dead_letters.add(batch.messages[index], error.reason, str(error))
            self.inputs.done(batch, reading.time_ms)
            self._unsettled += len(batch.values)
        while progress.losses:
            topic, from_ms, to_ms = progress.losses.pop()
            if topic == self._settings.conversions:
                grace_ms = max(progress.graces_ms, default=0)
                engine.join.lose(from_ms - grace_ms, to_ms + grace_ms)

    def _settle(self) -> None:
        self._unsettled = 0
        self.engine.advance(self.inputs.progress.watermark_ms())

    def _can_afford_snapshots(self) -> bool:
        behind = self.inputs.progress.lag(self._settings.impressions) > _BACKLOG_RECORDS
        share = _SNAPSHOT_SHARE_IN_BACKLOG if behind else _SNAPSHOT_SHARE
        return self._snapshot_seconds <= share * (time.monotonic() - self._published_at)

    def _write_snapshots(self) -> None:
        self._published_at, spent = time.monotonic(), time.thread_time()
        for snapshot in self.engine.snapshots(sorted(self._unpublished), now_ms()):
            self._writer.put(self._settings.snapshots, snapshot.origin.name, snapshot.to_bytes())
            self.published_ms[snapshot.origin.name] = snapshot.origin.published_ms
        self._unpublished, self._snapshot_seconds = set(), time.thread_time() - spent

    def _write_tallies(self, names: set[str]) -> None:
        for name in names & self.engine.studies.keys():
            study = self.engine.studies[name]
            for number, page in study.ledger.drain() if study.ledger else ():
                self._writer.put(self._settings.tallies, tally_key(name, study.definition.era, number), page.to_bytes())

    def _write_endings(self) -> None:
        while self._commands.ended:
            study = self._commands.ended.pop()
            name, era = study.definition.experiment.name, study.definition.era
            for number in range(study.ledger.pages if study.ledger else 0):
                self._writer.put(self._settings.tallies, tally_key(name, era, number), None)
            if name not in self.head.commands.owners:
                origin = self.engine.next_origin(study.definition, now_ms())
                self._writer.put(self._settings.snapshots, name, deletion_record(origin))

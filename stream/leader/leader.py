"""One spell as the group's leader: fence, restore, then read, learn and commit until something ends it.

Any fault of Kafka ends it. The next leader starts from the last checkpoint, so there is one way to recover.
"""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack

import msgspec

from stream.join.journal import Journal, read_entries, read_visitor_entries
from stream.kafka.addressed import Fetcher
from stream.kafka.cluster import Cluster
from stream.kafka.dead_letters import DeadLetters
from stream.kafka.inputs import Inputs
from stream.kafka.probe import Prober
from stream.kafka.progress import ProgressState
from stream.kafka.sources import Retired
from stream.kafka.writer import Writer
from stream.leader.attempts import Attempts
from stream.leader.background import Background
from stream.leader.budget import ByteBudget
from stream.leader.checkpoint_store import CheckpointStore
from stream.leader.commands import Commands
from stream.leader.host import KafkaHost
from stream.leader.journal_store import JournalLost, JournalStore
from stream.leader.publisher import Publisher
from stream.leader.trial_store import KafkaTrialLog, TrialStore
from stream.leader.upgrade import first_pages
from stream.learn.pipeline import Pipeline
from stream.records.checkpoint import CommandsState, GroupState, Head
from stream.records.commands import Step
from stream.records.envelope import decode

log = logging.getLogger(__name__)

COMMIT_SECONDS = 1.0  # at the most often, unless someone is waiting; budget.py says when it is less often
_MOST_UNCOMMITTED_RECORDS = 100_000
_SETTLE_RECORDS = 100_000  # windows are also settled between commits, so that a backlog takes little memory
_BUSY_RECORDS = 5_000  # in one poll
_BACKLOG_RECORDS = 100_000
_DEAD_LETTER_BYTES = 32 << 20


class Leader:
    def __init__(self, cluster: Cluster, stopping: Callable[[], bool], stack: ExitStack) -> None:
        """Puts its clients on `stack`, which closes them."""
        self._settings = settings = cluster.settings
        self._writer = Writer(settings, stopping)
        stack.callback(self._writer.close)
        own = [settings.checkpoints, settings.journal, settings.snapshots, settings.trials, settings.dead_letters]
        self._writer.abort_orphans(cluster.with_open_transaction([*own, settings.visitors, settings.commands]))

        self._host = KafkaHost(settings)
        self._checkpoints = CheckpointStore(settings)
        self.head = head = self._checkpoints.head or self._first_head()
        self._journal = Journal()
        self._windows = JournalStore(cluster, settings.journal, head.journal)
        self._visitors = JournalStore(cluster, settings.visitors, head.visitor_journal)
        self._trials = TrialStore(stack.enter_context(Fetcher(settings, settings.trials)), settings.trials)
        self.pipeline = self._restored()

        self._attempts = Attempts(head.attempts)
        self._background = Background(self.pipeline, self._attempts)
        self.publisher = Publisher(self.pipeline, settings.snapshots, cluster.largest_record(settings.snapshots))
        commands_id = cluster.describe([settings.commands])[settings.commands].id
        self.commands = Commands(settings, head.commands, commands_id, self.pipeline, self._attempts, self._host.note)
        stack.enter_context(self.commands.log)
        self.commands.read(self.commands.log.to_end())
        self._dead_letters = DeadLetters(settings, cluster.largest_record(settings.dead_letters))
        self.prober = Prober(cluster, (settings.impressions, settings.conversions), "`mvt-stream apply` creates it")
        stack.callback(self.prober.stop)
        self.inputs = Inputs(settings, self.prober, decode("checkpoint", bytes(head.progress), ProgressState))
        stack.callback(self.inputs.consumer.close)

        self.commit_seconds = 0.0
        self._caught_up_on_commands = False
        self._unsettled, self._floods, self._notices = 0, head.group.join.floods, list[str]()
        self._holding: list[tuple[str, bool]] = []  # each source, and whether it held the watermark at the last commit
        self._committed = list[int](), b""  # the input offsets and the attempts, as the last commit stored them
        self._committed_at = float("-inf")  # or when a commit was last put off
        self._budget, self._uncommitted = ByteBudget(), 0
        self._unstored: set[str] = set()  # experiments whose state has changed since the last commit

    def step(self) -> bool:
        """Does a bounded amount of each kind of work, and returns whether the state is now all committed."""
        self.commands.read(self.commands.log.more())
        commanded = self.commands.announce()
        if commanded:
            self.commit()  # so that a command which kills the process is known to have
            self._run_commands()
        self._caught_up_on_commands |= not self.commands.pending  # events may need the commands that came before them
        records = self._read_events() if self._caught_up_on_commands and not commanded else 0
        # Not in a step with commands, so that neither is blamed if the other kills the process.
        finished = not commanded and self._background.step(busy=records >= _BUSY_RECORDS)
        urgent = commanded or (finished and self._host.awaited) or self._dead_letters.size > _DEAD_LETTER_BYTES
        if urgent or time.monotonic() >= self._committed_at + COMMIT_SECONDS:
            return self.commit(routine=not urgent)
        if self._unsettled >= _SETTLE_RECORDS:
            self._settle()
        return False

    def commit(self, *, last: bool = False, routine: bool = False) -> bool:
        """All that follows from the records read so far becomes visible at once, or none of it does.

        Returns False if it was routine, and has been put off.
        """
        self._committed_at = started = time.monotonic()
        pipeline, head, writer = self.pipeline, self.head, self._writer

        # 1. Work out what there is to write.
        self._settle()
        changes = pipeline.take_changes()
        self._unstored |= changes.to_store
        self._background.plan(changes.to_store, begin=not self.commands.under_suspicion)
        if last:
            self._attempts.withdraw()
        notices, self._notices = self._notices, self.commands.notices()
        sources = self.inputs.sources.standings()
        holding, self._holding = self._holding, [(source.topic, source.holding) for source in sources]
        same_status = (notices, holding) == (self._notices, self._holding)
        self.publisher.changed(changes.to_publish if same_status else pipeline.experiments)
        self.publisher.changed(self._host.answer_finished(pipeline.experiments), urgent=True)
        backlog = self.inputs.progress.lag(self._settings.impressions) > _BACKLOG_RECORDS
        offsets, attempts = [each.offset for _, each in self.inputs.progress], msgspec.msgpack.encode(head.attempts)
        if routine and same_status and attempts == self._committed[1] and self._can_wait():
            return False
        due = self.publisher.due(backlog=backlog, last=last)
        if not (self._unstored or due or self._host.has_news or (offsets, attempts) != self._committed):
            return True

        # 2. Trials go first, since snapshots and the checkpoint name the offsets that they get.
        writer.begin()
        logs = {name: live.log for name, live in pipeline.experiments.items()}
        self._trials.write(writer, logs.values())
        sizes = Counter(self.publisher.write(writer, due, self._notices, sources, self.commands.position))
        for name in sizes:
            self._trials.delete_later(logs[name].take_superseded())
        self._trials.write_deletions(writer)

        # 3. Then everything else, and the checkpoint.
        self._dead_letters.write(writer)
        self._windows.write(writer, self._journal.drain(), head.group.join.watermark_ms, pipeline.journal_needs())
        self._visitors.write(writer, self._journal.drain_visitors(), head.group.join.orders.expired_ms)
        head.progress = msgspec.Raw(msgspec.msgpack.encode(self.inputs.progress.state))
        to_store = self._unstored | pipeline.unstored()
        sizes.update(self._checkpoints.write(writer, head, pipeline, to_store, self._budget.is_short))
        self._host.write(writer)
        writer.commit()

        self._committed, self._unstored, self._uncommitted = (offsets, attempts), set(), 0
        for name, size in sizes.items():
            self._budget.pay(name, size, started, pipeline.counts(name).trials)
        self._windows.committed()
        self._visitors.committed()
        self.commit_seconds = time.monotonic() - started
        return True

    def _can_wait(self) -> bool:
        """Whether there are only new counts and a slightly newer posterior to tell of, and they cost too much."""
        pipeline, publisher = self.pipeline, self.publisher
        changed = (self._unstored | publisher.waiting) & pipeline.experiments.keys()
        if self._uncommitted >= _MOST_UNCOMMITTED_RECORDS or publisher.is_pressing:
            return False
        if not self._budget.all_in_debt(time.monotonic(), {name: pipeline.counts(name).trials for name in changed}):
            return False
        publisher.watch()
        publisher.changed(self._host.stepped, urgent=True)
        return not (self._host.has_news or publisher.is_pressing)

    def _run_commands(self) -> None:
        for command, answer, ended, unwanted_pages in self.commands.run():
            live = self.pipeline.experiments.get(command.name)
            self._host.answer(command, answer, live)
            self._trials.delete_later(unwanted_pages)
            self._background.hurry(command.name)
            self._budget.forget(command.name)  # someone is looking at it
            self.publisher.changed([command.name], urgent=True)
            if ended is not None:
                self.publisher.ended(ended)

    def _read_events(self) -> int:
        """Reads one batch into the join, and returns its size. Its trials come out in `_settle`, a window later."""
        pipeline, progress, records = self.pipeline, self.inputs.progress, 0
        if not self.head.group.sequences:
            time.sleep(0.05)  # events wait in Kafka for the group's first experiment
            return 0
        progress.graces_ms = {timing.grace_ms for timing in self.head.group.join.timings.values()}
        for batch in self.inputs.poll():
            add = pipeline.add_impressions if batch.topic == self._settings.impressions else pipeline.add_conversions
            reading = add(batch.values, batch.append_ms)
            for index, error in sorted(reading.rejected.items()):
                self._dead_letters.add(batch.messages[index], error.reason, str(error))
            self.inputs.done(batch, reading.time_ms)
            records += len(batch.values)
        if notes := self.inputs.sources.take_notes():
            pipeline.add_notes(notes)
        while progress.losses:
            topic, from_ms, to_ms = progress.losses.pop()
            if topic == self._settings.conversions:
                pipeline.lose_conversions(from_ms, to_ms)
        for retired in self.inputs.sources.take_retired():
            for name in pipeline.experiments:
                self._host.note(Step(name, _describe_retirement(retired)))
        if self.head.group.join.floods > self._floods:
            self._floods = self.head.group.join.floods
            log.warning("too many conversions match nothing, so the oldest were dropped; open trials lost none")
        self._unsettled += records
        self._uncommitted += records
        return records

    def _settle(self) -> None:
        self._unsettled = 0
        self.pipeline.advance(self.inputs.progress.watermark_ms())

    def _first_head(self) -> Head:
        """Should the checkpoints have been deleted, snapshot numbers still go on from those that were published."""
        origins = [origin for origin, _ in self._host.published().values() if origin.group == self._settings.group]
        sequences = {origin.name: origin.sequence for origin in origins}
        return Head(GroupState(sequences=sequences), CommandsState(salt=uuid.uuid4().hex[:8]))

    def _restored(self) -> Pipeline[KafkaTrialLog]:
        stored = self._checkpoints
        upgraded = stored.translated and first_pages(
            self._settings, stored.experiments, stored.translated, self._host.note
        )
        lost: list[JournalStore] = []
        while True:
            pipeline = Pipeline(self.head.group, self._trials.open, self._host, self._journal)
            visitors = read_visitor_entries(self._visitors.values())
            try:
                pipeline.restore(
                    stored.experiments, stored.trainer, lambda: read_entries(self._windows.values()), visitors
                )
                break
            except JournalLost as error:
                lost.append(error.store)
                error.store.give_up()
        if self._visitors in lost:
            log.error("gap: %s has lost records; earlier aliases and orders are forgotten", self._settings.visitors)
        if self._windows in lost:
            log.error("gap: %s has lost records; impressions that were open are left out", self._settings.journal)
            pipeline.lose_open_windows()
        for name, pages in (upgraded or {}).items():
            for page in pages:
                pipeline.experiments[name].log.append(page)
        stored.restored(pipeline)
        return pipeline


def _describe_retirement(retired: Retired) -> str:
    marker = retired.retirement
    unread = ", which still had unread records" * retired.lost
    return f"{marker.by} retired the source {marker.source}{unread}" + f" ({marker.reason})" * bool(marker.reason)

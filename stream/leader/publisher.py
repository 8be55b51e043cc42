"""Decides which snapshots go out with a commit. One that is slow to make comes less often, and delays no other.

Every experiment has a snapshot at least once a heartbeat. In a group so large that fitting all posteriors that often
would take more than the snapshots' share of the time, some of those have new counts but the last posterior.
"""

import math
import time
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from stream.experiment.revisions import Definition
from stream.kafka.probe import now_ms
from stream.kafka.writer import Writer
from stream.leader.trial_store import KafkaTrialLog
from stream.learn.pipeline import Pipeline
from stream.records.snapshot import CommandsRead, SourceProgress, deletion_record

HEARTBEAT_SECONDS = 50.0  # an unchanged snapshot is published again, so that its age says whether all is well
_SHARE, _SHARE_IN_BACKLOG = 0.25, 0.05  # of the learner's time
_COMMIT_SECONDS = 2.0  # snapshots that do not fit in this wait for the next commit
_RECORD_OVERHEAD_BYTES = 1_000


class _Last(NamedTuple):
    published_at: float = -math.inf  # by time.monotonic()
    fitted_at: float = -math.inf
    seconds: float = 0.0  # that the snapshot took then


class Publisher:
    def __init__(self, pipeline: Pipeline[KafkaTrialLog], topic: str, largest_record: int) -> None:
        self.published_ms: dict[str, int] = {}
        self._pipeline, self._topic, self._most_bytes = pipeline, topic, largest_record - _RECORD_OVERHEAD_BYTES
        self._changed: set[str] = set()
        self._urgent: set[str] = set()
        self._deleted: dict[str, Definition] = {}
        self._last: dict[str, _Last] = {}
        self._unfitted: set[str] = set()  # of those that are due
        self._watch_at = 0.0

    @property
    def waiting(self) -> set[str]:
        """The experiments that have a new snapshot to give."""
        return self._changed

    @property
    def is_pressing(self) -> bool:
        """Whether some snapshot cannot wait."""
        oldest = min((each.published_at for each in self._last.values()), default=-math.inf)
        return bool(self._urgent or self._deleted) or time.monotonic() >= oldest + HEARTBEAT_SECONDS

    def changed(self, names: Iterable[str], *, urgent: bool = False) -> None:
        """An urgent snapshot goes out with the next commit, whatever it costs."""
        (self._urgent if urgent else self._changed).update(names)

    def ended(self, definition: Definition) -> None:
        self._deleted[definition.experiment.name] = definition

    def watch(self) -> None:
        """While snapshots are held back, looks for the alarms that making them would have raised."""
        if (now := time.monotonic()) >= self._watch_at:
            started = time.thread_time()
            self._urgent.update(self._pipeline.watch(self._changed & self._pipeline.experiments.keys()))
            self._watch_at = now + (time.thread_time() - started) / _SHARE

    def due(self, *, backlog: bool, last: bool) -> list[str]:
        """Urgent ones first, and then those that have waited longest."""
        now, experiments = time.monotonic(), self._pipeline.experiments
        self._last = {name: self._last.get(name, _Last()) for name in experiments}
        self._changed &= experiments.keys()
        share = math.inf if last else _SHARE_IN_BACKLOG if backlog else _SHARE
        wanted = self._affordable(self._changed, now, share) | (self._urgent & experiments.keys())
        silent = {name for name, each in self._last.items() if now >= each.published_at + HEARTBEAT_SECONDS}
        self._unfitted = silent and silent - wanted - self._affordable(experiments, now, share)
        return sorted(wanted | silent, key=lambda name: (name not in self._urgent, self._last[name].published_at, name))

    def _affordable(self, names: Collection[str], now: float, share: float) -> set[str]:
        """Those that may be fitted again, if these together are to take this share of the time."""
        lasts = {name: self._last[name] for name in names}
        total = sum(each.seconds for each in lasts.values())
        return {
            name
            for name, each in lasts.items()
            if now >= each.fitted_at + min(total, each.seconds * len(lasts)) / share
        }

    def write(
        self,
        writer: Writer,
        names: Sequence[str],
        notices: Sequence[str],
        sources: Sequence[SourceProgress],
        commands_read: CommandsRead,
    ) -> dict[str, int]:
        """Adds deletions and these snapshots to the open transaction, and returns the sizes of those that fitted."""
        for name, definition in self._deleted.items():
            if name not in self._pipeline.experiments:
                self.published_ms.pop(name, None)
                writer.put(self._topic, name, deletion_record(self._pipeline.next_origin(definition, now_ms())))
        written, deadline, spent = {}, time.monotonic() + _COMMIT_SECONDS, time.thread_time()
        for snapshot in self._pipeline.snapshots(names, now_ms(), notices, sources, self._unfitted):
            name, data = snapshot.origin.name, replace(snapshot, commands_read=commands_read).to_bytes()
            if len(data) <= self._most_bytes:
                writer.put(self._topic, name, data)
                self.published_ms[name] = snapshot.origin.published_ms
                written[name] = len(data)
            elif not snapshot.summary.set_aside:
                why = f"its snapshot takes {len(data):,} bytes, and {self._topic} allows {self._most_bytes:,}"
                self._pipeline.set_aside(
                    name, f"{why}; raise the topic's max.message.bytes, and restart the learner first"
                )
            now, seconds, spent = time.monotonic(), time.thread_time() - spent, time.thread_time()
            if name in self._unfitted:
                self._last[name] = self._last[name]._replace(published_at=now)
            else:
                self._last[name] = _Last(now, now, seconds)
                self._changed.discard(name)
            self._urgent.discard(name)
            if time.monotonic() > deadline and self._urgent.isdisjoint(names):
                break
        self._deleted, self._urgent = {}, set()
        return written

"""What Kafka holds, kept in memory so that no page waits for Kafka."""

import logging
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from stream.control.admin import Admin, Standing
from stream.errors import InputError, Unavailable
from stream.kafka.settings import Settings
from stream.kafka.tail import Tail
from stream.records.latest import LatestSnapshots
from stream.records.snapshot import Snapshot

log = logging.getLogger(__name__)

_EVERY_SECONDS = 1.0
_RATE_SECONDS, _LEAST_RATE_SECONDS = 60.0, 3.0  # over which impressions a minute are measured


class Mirrored(NamedTuple):
    standings: Mapping[str, Standing] = {}
    snapshots: Mapping[str, Snapshot] = {}  # as workers serve them, with the commands that need no learner
    deleted: tuple[str, ...] = ()  # by a command that the learner has yet to carry out
    heard_ms: int | None = None  # when Kafka last answered; None until all has been read once


class ImpressionRate:
    """Impressions a minute, from how an experiment's count has grown between its latest snapshots.

    Snapshots may come nearly a minute apart, and not at all while nothing happens.
    """

    def __init__(self) -> None:
        self._counts: deque[tuple[float, int]] = deque()  # with the time of publication, in seconds
        self._news_at = 0.0
        self.per_minute: float | None = None

    def note(self, now: float, published_ms: int, count: int) -> None:
        """`now` is in seconds, by any steady clock."""
        counts, at = self._counts, published_ms / 1000
        if not counts or counts[-1] != (at, count):
            if counts and (count < counts[-1][1] or at > counts[-1][0] + 5 * _RATE_SECONDS):  # a reset, or a lull
                counts.clear()
            counts.append((at, count))
            self._news_at = now
        while len(counts) > 2 and counts[1][0] <= at - _RATE_SECONDS:
            counts.popleft()
        since, before = counts[0]
        if now > self._news_at + _RATE_SECONDS:
            self.per_minute = 0.0
        else:
            self.per_minute = 60 * (count - before) / (at - since) if at - since >= _LEAST_RATE_SECONDS else None


class Mirror:
    """Two threads keep it current through any outage. `state` is replaced whole, so readers need no lock."""

    def __init__(self, settings: Settings, stop: threading.Event) -> None:
        self.settings, self.state = settings, Mirrored()
        self.rates: dict[str, ImpressionRate] = {}
        self._stop, self._tail = stop, Tail(settings, settings.snapshots, stop)
        self._admin: Admin | None = None
        self._published: Mapping[str, Snapshot] | None = None
        self._trouble: str | None = None
        self._refreshing = threading.Lock()

    @property
    def admin(self) -> Admin:
        """Raises Unavailable if Kafka has never answered."""
        if self._admin is None:
            raise Unavailable(self.trouble or "Kafka has not answered yet")
        return self._admin

    @property
    def trouble(self) -> str | None:
        """Why the state is no longer kept current."""
        return self._trouble or (self._tail.trouble if self.state.heard_ms else None)

    def follow_snapshots(self) -> None:
        latest, take_at, topic_id = LatestSnapshots(lambda snapshot: snapshot), 0.0, None
        for messages, caught_up, current_id in self._tail.batches():
            if current_id not in (None, topic_id):  # a topic that was made again has none of the old experiments
                latest, topic_id, self._published = LatestSnapshots(lambda snapshot: snapshot), current_id, None
            for message in messages:
                latest.add(message.value())
            if caught_up and time.monotonic() >= take_at:  # not for each batch, since only the newest need decoding
                changes = {name: snapshot for name, (_, snapshot) in latest.take().latest.items()}
                self._published = {name: each for name, each in {**(self._published or {}), **changes}.items() if each}
                take_at = time.monotonic() + _EVERY_SECONDS

    def follow_commands(self) -> None:
        while not self._stop.is_set():
            self.refresh()
            self._stop.wait(_EVERY_SECONDS)

    def refresh(self) -> None:
        """Waits for Kafka. A fault is kept as `trouble`."""
        with self._refreshing:
            try:
                self._admin = self._admin or Admin(self.settings)
                self._take(self._admin, self._admin.standings())
            except Exception as error:  # were the thread to end, pages would grow stale for good
                if self._trouble is None:
                    log.warning("%s", error, exc_info=not isinstance(error, InputError | Unavailable))
                self._trouble = str(error)
            else:
                self._trouble = None

    def _take(self, admin: Admin, standings: Mapping[str, Standing]) -> None:
        if (published := self._published) is None:
            return
        served = {name: admin.as_served(snapshot) for name, snapshot in published.items() if name in standings}
        snapshots = {name: snapshot for name, snapshot in served.items() if snapshot}
        self.rates = {
            name: self.rates.get(name) or ImpressionRate() for name in snapshots if standings[name].learner_running
        }
        for name, rate in self.rates.items():
            rate.note(time.monotonic(), snapshots[name].origin.published_ms, snapshots[name].counts.trials)
        deleted = tuple(sorted(published.keys() - standings.keys()))
        self.state = Mirrored(standings, snapshots, deleted, round(time.time() * 1000))

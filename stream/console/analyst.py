"""The console's analysis process: `python -m stream.console.analyst`.

Analysis holds Python's lock for seconds at a time, and may run out of memory. In a process of its own it can do
neither to the pages, or to a pause. It reads pickles from its parent on stdin: the settings, and then snapshots.
It answers each snapshot on stdout.
"""

import logging
import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from stream.analysis.screening import needs_screening
from stream.analysis.tallies import Tallier, Tallies
from stream.console.findings import Failure, Findings, StillReading
from stream.console.served import VISITORS, served_by_context
from stream.console.traffic import TrafficTimeline
from stream.control.advice import live_report
from stream.control.read import in_catalog, read_pages
from stream.errors import InputError, Unavailable
from stream.kafka.settings import Settings
from stream.learn.selection import CountedTrials
from stream.records.snapshot import Snapshot, TrialRecord
from stream.records.trials import Trials

log = logging.getLogger(__name__)

KEPT_BYTES = 400_000_000  # of sums, over all experiments; one whose sums are dropped is read again from the start
READ_SECONDS = 2.0  # at a time, so that a long record does not hold up the other experiments


class Sums:
    """What has been read of one experiment's record. Records only grow, so each trial is added once.

    Where nearly every trial has a context of its own, sums for the report would be as large as the record. Then only
    the traffic is kept, and the report reads the record itself, a page at a time.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        record, columns = snapshot.trials or TrialRecord(), len(snapshot.catalog.columns)
        self.rows = 0
        self.is_whole = False  # whether the last read came to the end of the record
        self.tallies: Tallies | None = None
        self.traffic = TrafficTimeline(snapshot.catalog)
        self.recent = Trials.empty(columns)
        self._counting_rules = _counting_rules(snapshot)
        self._counted = CountedTrials(record.ignored, record.outages)
        self._tallier = Tallier(columns) if snapshot.trials and not needs_screening(snapshot.catalog) else None

    def can_extend_to(self, snapshot: Snapshot) -> bool:
        return self._counting_rules == _counting_rules(snapshot) and self.rows <= _rows(snapshot)

    def read(self, settings: Settings, snapshot: Snapshot, seconds: float) -> None:
        """At least one page, if any is left."""
        deadline = time.monotonic() + seconds
        self.tallies = None  # so that its memory is free once the tallier has merged them
        for stored in read_pages(settings, snapshot, self.rows) if self.rows < _rows(snapshot) else ():
            page = stored._replace(trials=in_catalog(stored.trials, snapshot))
            self.rows += len(page.trials)
            if self._tallier and len(counted := self._counted.of(page)):
                self._tallier.add(counted)
            if not page.table:
                self.traffic.add(page.trials)
                self.recent = Trials.concatenated([self.recent, page.trials[-VISITORS:]])[-VISITORS:]
            if time.monotonic() >= deadline:
                break
        self.is_whole = self.rows >= _rows(snapshot)
        self.tallies = self._tallier.tallies() if self._tallier else None

    @property
    def bytes(self) -> int:
        tables = [self.recent, *((self.tallies.rows, self.tallies.visits) if self.tallies else ())]
        columns = (column for table in tables for column in msgspec.structs.astuple(table))
        return sum(column.nbytes for column in columns if isinstance(column, np.ndarray))


class Analyst:
    def __init__(self, settings: Settings, kept_bytes: int = KEPT_BYTES, read_seconds: float = READ_SECONDS) -> None:
        self._settings, self._kept_bytes, self._read_seconds = settings, kept_bytes, read_seconds
        self.kept: dict[str, Sums] = {}  # the one that was used longest ago comes first

    def analyse(self, snapshot: Snapshot) -> Findings | StillReading | Failure:
        name = snapshot.origin.name
        try:
            return self._analyse(snapshot)
        except (InputError, Unavailable) as error:  # raised between pages, so the sums are still right
            return Failure(str(error))
        except Exception as error:  # whatever is wrong with one experiment, the others must go on
            log.exception("cannot analyse %s", name)
            self.kept.pop(name, None)
            return Failure(f"{type(error).__name__}: {error}. The console's log has more")
        finally:
            self._make_room()

    def _make_room(self) -> None:
        """Of the records that are still being read, the furthest is never dropped, so each is finished in its turn."""
        whole = [name for name, each in self.kept.items() if each.is_whole]
        unfinished = sorted(self.kept.keys() - whole, key=lambda name: self.kept[name].rows)
        excess = sum(each.bytes for each in self.kept.values()) - self._kept_bytes
        for name in [*whole, *unfinished[:-1]]:
            if excess > 0:
                excess -= self.kept.pop(name).bytes

    def _analyse(self, snapshot: Snapshot) -> Findings | StillReading:
        sums = self.kept.pop(snapshot.origin.name, None)
        if sums is None or not sums.can_extend_to(snapshot):
            sums = Sums(snapshot)
        self.kept[snapshot.origin.name] = sums
        sums.read(self._settings, snapshot, self._read_seconds)
        if not sums.is_whole:
            return StillReading(sums.rows / _rows(snapshot))
        report = live_report(self._settings, snapshot, sums.tallies)
        return Findings(report, sums.traffic.timeline(), served_by_context(snapshot, sums.recent))


def _counting_rules(snapshot: Snapshot) -> object:
    """All that says which trials count, and how they are coded."""
    record = snapshot.trials or TrialRecord()
    return (
        snapshot.origin.started_ms,
        snapshot.origin.era,
        snapshot.catalog.with_bins(()),
        record.ignored,
        record.outages,
    )


def _rows(snapshot: Snapshot) -> int:
    return snapshot.trials.index.rows if snapshot.trials else 0


def _listen(requests: "SimpleQueue[Any]") -> None:
    """The pipe closes however the console ends, and this process then ends too, even in the middle of a fit."""
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    os._exit(0)


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the console too, which ends this process
    requests: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    analyst = Analyst(requests.get())
    if hasattr(os, "nice"):
        os.nice(5)
    with threadpool_limits(1):
        while True:
            pickle.dump(analyst.analyse(Snapshot.from_bytes(requests.get())), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()

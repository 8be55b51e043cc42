"""Keeps each experiment's findings current, by giving the analysis process one experiment at a time."""

import math
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from stream.console.findings import Failure, Findings, StillReading
from stream.kafka.settings import Settings
from stream.records.snapshot import Snapshot

LONGEST_SECONDS = 900.0  # for one answer
_WATCHED_SECONDS = 10.0  # after a page was last loaded
_IDLE_SECONDS = 0.1


class Interval(NamedTuple):
    """How long an experiment waits between analyses, so that the console does not keep a core busy for nobody."""

    seconds: float
    times_cost: float  # or this multiple of what the last one took, if that is longer


_ON_ITS_PAGE, _ON_THE_LIST, _UNWATCHED = Interval(2, 2), Interval(10, 10), Interval(600, 100)


class Analysis(NamedTuple):
    """How the analysis of one experiment stands. A failure keeps the findings from before it."""

    findings: Findings | None = None
    of: Snapshot | None = None  # the snapshot that the findings are from
    progress: float | None = None  # the share of the trials that has been read, while they are read from the start
    failure: str | None = None
    ended_at: float = -math.inf  # by time.monotonic()
    seconds: float = 0.0


class AnalystProcess:
    """Started when it is first needed, and again after it has died."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._child: subprocess.Popen[bytes] | None = None

    def analyse(self, snapshot: Snapshot) -> Findings | StillReading | Failure:
        requests: list[object] = [snapshot.to_bytes()]
        if (child := self._child) is None or child.poll() is not None:
            command = [sys.executable, "-P", "-m", "stream.console.analyst"]
            child = self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            requests.insert(0, self._settings)  # by the pipe, since they may hold secrets
        assert child.stdin and child.stdout
        limit = threading.Timer(LONGEST_SECONDS, child.kill)
        limit.daemon = True
        limit.start()
        try:
            child.stdin.write(b"".join(map(pickle.dumps, requests)))
            child.stdin.flush()
            answer: Findings | StillReading | Failure = pickle.load(child.stdout)
            return answer
        except (OSError, EOFError, pickle.UnpicklingError):
            child.kill()
            with suppress(OSError):
                child.communicate()
            return Failure(
                f"its process ended, as it does if memory runs out or after {LONGEST_SECONDS / 60:g} minutes"
            )
        finally:
            limit.cancel()

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.wait()


class Analyses:
    """`step` is for one thread. Any thread may call the other methods, and they never wait."""

    def __init__(
        self,
        snapshots: Callable[[], Mapping[str, Snapshot]],
        analyse: Callable[[Snapshot], Findings | StillReading | Failure],
    ) -> None:
        self._snapshots, self._analyse = snapshots, analyse
        self._known: dict[str, Analysis] = {}
        self._watched_at: dict[str | None, float] = {}

    def of(self, snapshot: Snapshot) -> Analysis:
        """What was found before a reset says nothing about the experiment now."""
        analysis = self._known.get(snapshot.origin.name, Analysis())
        return analysis if analysis.of is None or analysis.of.origin.era == snapshot.origin.era else Analysis()

    def watch(self, name: str | None) -> None:
        """Someone has this experiment's page open, or with None the list."""
        self._watched_at[name] = time.monotonic()

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            if not self.step():
                stop.wait(_IDLE_SECONDS)

    def step(self) -> bool:
        """Works on the experiment that needs it most. False if none does."""
        snapshots, started_at = self._snapshots(), time.monotonic()
        for name in self._known.keys() - snapshots.keys():
            del self._known[name]
            self._watched_at.pop(name, None)
        turns = [(not self._is_watched(name), self._due_at(each), name) for name, each in snapshots.items()]
        if not (due := [turn for turn in turns if turn[1] <= started_at]):
            return False
        snapshot = snapshots[name := min(due)[2]]
        before, answer = self.of(snapshot), self._analyse(snapshot)
        if isinstance(answer, Findings):
            after = Analysis(answer, snapshot)
        elif isinstance(answer, StillReading):
            after = before._replace(progress=answer.share, failure=None)
        else:
            after = before._replace(progress=None, failure=answer.message)
        self._known[name] = after._replace(ended_at=time.monotonic(), seconds=time.monotonic() - started_at)
        return True

    def _is_watched(self, name: str | None) -> bool:
        return time.monotonic() < self._watched_at.get(name, -math.inf) + _WATCHED_SECONDS

    def _due_at(self, snapshot: Snapshot) -> float:
        analysis, name = self.of(snapshot), snapshot.origin.name
        if analysis.progress is not None:
            return analysis.ended_at
        if analysis.of is not None and not analysis.failure:
            if is_current(analysis, snapshot):
                return math.inf
            if not is_for_same_commands(analysis, snapshot):
                return analysis.ended_at
        interval = _ON_ITS_PAGE if self._is_watched(name) else _ON_THE_LIST if self._is_watched(None) else _UNWATCHED
        return analysis.ended_at + max(interval.seconds, interval.times_cost * analysis.seconds)


def is_for_same_commands(analysis: Analysis, snapshot: Snapshot) -> bool:
    def commanded(each: Snapshot) -> object:
        pinned = each.state, each.shipped, each.shipped_by_context, each.withdrawn
        return each.revision, pinned, each.trials and each.trials.ignored

    return analysis.of is not None and commanded(analysis.of) == commanded(snapshot)


def is_current(analysis: Analysis, snapshot: Snapshot) -> bool:
    """Whether analysing this snapshot would find nothing new."""

    def observed(each: Snapshot) -> object:
        summary, record = each.summary, each.trials
        trials = (record.index.rows, record.outages) if record else each.counts
        return trials, summary.open_counts, summary.health, summary.relearned, each.catalog

    return (
        analysis.of is not None
        and is_for_same_commands(analysis, snapshot)
        and observed(analysis.of) == observed(snapshot)
    )

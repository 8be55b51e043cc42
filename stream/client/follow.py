"""Follows the snapshot topic, and keeps a policy for each experiment's latest good snapshot."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import TypeAlias

from stream.decide.policy import Policy
from stream.kafka.settings import Settings
from stream.kafka.tail import Tail
from stream.records.latest import Changes, LatestSnapshots, SkipReason

log = logging.getLogger(__name__)

OnSkip: TypeAlias = Callable[[SkipReason, int], None]

_CLOSE_SECONDS = 5.0
_REPEAT_LOG_SECONDS = 60.0


class Follower:
    """Works on a thread of its own, through any outage. `policies` is replaced whole, so readers need no lock."""

    def __init__(self, settings: Settings, on_skip: OnSkip, inherited: Mapping[str, Policy] | None = None) -> None:
        self.policies: Mapping[str, Policy] = inherited or {}
        self.ready = inherited is not None
        self._on_skip = on_skip
        self._latest = LatestSnapshots(Policy, (policy.snapshot.origin for policy in self.policies.values()))
        self._changed = threading.Condition()
        self._quiet_until: dict[SkipReason, float] = {}
        self._stop = threading.Event()
        self._tail = Tail(settings, settings.snapshots, self._stop)
        self._thread = threading.Thread(target=self._run, name="mvt-snapshots", daemon=True)
        self._thread.start()

    @property
    def connected(self) -> bool:
        return self._tail.connected

    @property
    def trouble(self) -> str:
        """Why it is not ready."""
        return self._tail.trouble or "still reading it"

    def wait(self, seconds: float, experiment: str | None = None) -> None:
        """Returns when it is ready and has the experiment, if one is named, or when the time is up."""
        with self._changed:
            self._changed.wait_for(lambda: self.ready and (experiment is None or experiment in self.policies), seconds)

    def close(self) -> None:
        self._stop.set()
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        for values, caught_up in self._tail.batches():
            for value in values:
                self._latest.add(value)
            if caught_up:  # before that, the latest so far may be hours old
                self._apply(self._latest.take())

    def _apply(self, changes: Changes[Policy]) -> None:
        for (reason, detail), count in changes.skipped.items():
            self._on_skip(reason, count)
            if time.monotonic() >= self._quiet_until.get(reason, 0.0):
                self._quiet_until[reason] = time.monotonic() + _REPEAT_LOG_SECONDS
                log.warning("skipped a snapshot: %r", detail)
        if self.ready and not changes.latest:
            return
        policies = dict(self.policies)
        for name, (_, policy) in changes.latest.items():
            if policy is None:
                policies.pop(name, None)
            else:
                policies[name] = policy
        with self._changed:
            self.policies, self.ready = policies, True
            self._changed.notify_all()

"""Follows the snapshots and the commands, and keeps a policy for each experiment.

That is the policy of its latest good snapshot, with any control that its learner has yet to run (learn/pending.py).
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import TypeAlias

from stream.decide.policy import Policy
from stream.kafka.log import entries
from stream.kafka.settings import Settings
from stream.kafka.tail import Tail
from stream.learn.pending import with_pending_controls
from stream.records.command_log import CommandLog
from stream.records.latest import LatestSnapshots, SkipReason

log = logging.getLogger(__name__)

OnSkip: TypeAlias = Callable[[SkipReason, int], None]

_CLOSE_SECONDS = 5.0
_REPEAT_LOG_SECONDS = 60.0
# At the start, how long the commands topic may be silent before snapshots are served without it.
_COMMANDS_SECONDS = 5.0


class Follower:
    """Works on threads of its own, through any outage. `policies` is replaced whole, so readers need no lock."""

    def __init__(self, settings: Settings, on_skip: OnSkip, inherited: Mapping[str, Policy] | None = None) -> None:
        self.policies: Mapping[str, Policy] = inherited or {}
        self.ready = inherited is not None
        self._on_skip = on_skip
        self._quiet_until: dict[SkipReason, float] = {}
        self._changed = threading.Condition()  # its lock guards all that the two threads share
        self._published = dict(self.policies)  # as the snapshots have them
        self._commands = CommandLog(settings.commands, "", log.warning)
        self._stale: set[str] = set()  # experiments whose policy has to be worked out again
        self._has_snapshots = False
        self._await_commands_until = float("inf")
        self._stop = threading.Event()
        self._snapshot_tail = Tail(settings, settings.snapshots, self._stop)
        # Uncommitted, or a dead learner's open transaction would hide the commands that came after it.
        self._command_tail = Tail(settings, settings.commands, self._stop, committed=False)
        self._threads = [
            threading.Thread(target=self._follow_snapshots, name="mvt-snapshots", daemon=True),
            threading.Thread(target=self._follow_commands, name="mvt-commands", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    @property
    def connected(self) -> bool:
        return self._snapshot_tail.connected

    @property
    def hears_commands(self) -> bool:
        """If not, a control reaches this process only through a learner."""
        return self._command_tail.connected

    @property
    def trouble(self) -> str:
        """Why it is not ready."""
        return self._snapshot_tail.trouble or "still reading it"

    def wait(self, seconds: float, experiment: str | None = None) -> None:
        """Returns when it is ready and has the experiment, if one is named, or when the time is up."""
        with self._changed:
            self._changed.wait_for(lambda: self.ready and (experiment is None or experiment in self.policies), seconds)

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join(_CLOSE_SECONDS)

    def _follow_snapshots(self) -> None:
        latest = LatestSnapshots(Policy, [policy.snapshot.origin for policy in self.policies.values()])
        for messages, caught_up, _ in self._snapshot_tail.batches():
            for message in messages:
                latest.add(message.value())
            if not caught_up:  # the latest so far may be hours old
                continue
            changes = latest.take()
            with self._changed:
                for (reason, detail), count in changes.skipped.items():
                    self._skipped(reason, detail, count)
                for name, (_, policy) in changes.latest.items():
                    if policy is None:
                        self._published.pop(name, None)
                    else:
                        self._published[name] = policy
                self._stale.update(changes.latest)
                self._has_snapshots = True
                self._await_commands_until = min(self._await_commands_until, time.monotonic() + _COMMANDS_SECONDS)
                self._serve()

    def _follow_commands(self) -> None:
        commands = self._commands
        for messages, caught_up, topic_id in self._command_tail.batches():
            if topic_id is not None and topic_id != commands.topic_id:
                commands = CommandLog(commands.topic, topic_id, log.warning)
            with self._changed:
                self._stale.update(filter(None, (commands.add(*entry) for entry in entries(messages))))
                if caught_up and commands is not self._commands:
                    self._commands = commands
                    self._stale.update(self._published)
                if caught_up or self._command_tail.denied:
                    self._await_commands_until = 0.0
                elif messages and self._await_commands_until:
                    self._await_commands_until = time.monotonic() + _COMMANDS_SECONDS
                self._serve()

    def _serve(self) -> None:
        """Waits for both topics at the start, or a paused experiment would be served for a moment."""
        if not self._has_snapshots or time.monotonic() < self._await_commands_until or (self.ready and not self._stale):
            return
        policies = {name: policy for name, policy in self.policies.items() if name not in self._stale}
        policies |= {name: policy for name in self._stale if (policy := self._policy(name))}
        self.policies, self.ready, self._stale = policies, True, set()
        self._changed.notify_all()

    def _policy(self, name: str) -> Policy | None:
        if (policy := self._published.get(name)) is None:
            return None
        try:
            served = with_pending_controls(policy.snapshot, self._commands)
            if served is None:
                return None
            return policy if served is policy.snapshot else Policy(served)
        except Exception as error:  # whatever is wrong with one experiment, the others must go on
            self._skipped("unreadable", f"{name!r}, with its latest commands: {error}"[:300], 1)
            return self.policies.get(name, policy)

    def _skipped(self, reason: SkipReason, detail: str, count: int) -> None:
        self._on_skip(reason, count)
        if time.monotonic() >= self._quiet_until.get(reason, 0.0):
            self._quiet_until[reason] = time.monotonic() + _REPEAT_LOG_SECONDS
            log.warning("skipped a snapshot: %r", detail)

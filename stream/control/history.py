"""Reads the commands topic, and after the first time only what is new in it."""

import logging
import threading

from stream.errors import NewerFormat
from stream.kafka.cluster import Cluster
from stream.kafka.log import Log, entries
from stream.learn.pending import is_queued, with_pending_controls
from stream.records.command_log import CommandLog, ReplayedCommands
from stream.records.snapshot import Snapshot

logger = logging.getLogger(__name__)


class History:
    """Threads may share it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._commands = CommandLog(cluster.settings.commands, "", logger.warning)
        self._lock = threading.Lock()

    def refresh(self) -> None:
        settings = self._cluster.settings
        topic, seen = self._cluster.describe([settings.commands])[settings.commands], self._commands
        commands = seen if topic.id == seen.topic_id else CommandLog(settings.commands, topic.id, logger.warning)
        # Uncommitted, or a dead learner's open transaction would hide the commands that came after it.
        with Log(settings, settings.commands, commands.next_offset, committed=False) as log:
            for entry in entries(log.to_end()):
                with self._lock:
                    commands.add(*entry)
        self._commands = commands

    def experiments(self) -> dict[str, ReplayedCommands]:
        """Up to date, and with the deleted ones. Raises NewerFormat at a command that only a later release can read."""
        self.refresh()
        with self._lock:
            commands = self._commands
            found = {name: commands.replayed(name) for name in commands.names()}
        if commands.too_new:
            raise NewerFormat(commands.too_new)
        return found

    def is_queued(self, kind: type, snapshot: Snapshot) -> bool:
        with self._lock:
            return is_queued(kind, snapshot, self._commands)

    def as_served(self, snapshot: Snapshot) -> Snapshot | None:
        """By the commands that have been read so far. None if its experiment has been deleted."""
        with self._lock:
            return with_pending_controls(snapshot, self._commands)

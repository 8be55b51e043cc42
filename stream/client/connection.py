"""One process's connections to Kafka. Nothing here waits on the network."""

import atexit
import ctypes
import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TypeVar

from stream.client.follow import Follower, OnSkip
from stream.client.records import record_of
from stream.decide.keys import drop_spare_ids
from stream.decide.policy import Policy
from stream.decide.warm import warm_up
from stream.errors import InputError, Unavailable, UnknownExperiment, suggest
from stream.events.wire import Alias, AnyEvent, Conversion, Impression
from stream.kafka.emit import DELIVERY_SECONDS, Emitter, Receipt
from stream.kafka.settings import Settings

WAIT_SECONDS = DELIVERY_SECONDS + 1.5  # the producer looks for expired records once a second

Part = TypeVar("Part", Emitter, Follower)

_OPEN: "set[Connection]" = set()


class Connection:
    """What `Client` and the worker share. After a fork it connects again, and goes on from the policies it had."""

    def __init__(self, settings: Settings, on_skip: OnSkip = lambda reason, count: None) -> None:
        self.settings = settings
        self._on_skip = on_skip
        self._pid = os.getpid()
        # Emitters and followers are kept by process id, since a forked child needs its own.
        self._emitters = {self._pid: Emitter(settings)}  # first, as it raises if the user's properties are wrong
        warm_up()  # on this thread: a fork must not catch another one holding the compiler's lock
        self._followers = {self._pid: Follower(settings, on_skip)}
        _OPEN.add(self)

    @property
    def follower(self) -> Follower:
        if self._pid != os.getpid():
            self._forked()
        return self._followers[self._pid]

    @property
    def emitter(self) -> Emitter:
        pid = os.getpid()
        if pid not in self._emitters:
            _keep_one(self._emitters, Emitter(self.settings))
        return self._emitters[pid]

    def policies(self) -> Mapping[str, Policy]:
        """Raises Unavailable until the snapshot topic has been read."""
        follower = self.follower
        if not follower.ready:
            raise Unavailable(f"not ready: {self.settings.snapshots} has not been read yet ({follower.trouble})")
        return follower.policies

    def policy(self, experiment: str) -> Policy:
        policies = self.policies()
        try:
            return policies[experiment]
        except KeyError:
            raise UnknownExperiment(_not_running(str(experiment)[:110], tuple(policies))) from None

    def record(self, event: AnyEvent) -> bytes:
        """Raises InputError unless the learner would accept the event."""
        if isinstance(event, Conversion) and event.alias is not None:
            event = Alias(visitor=event.visitor, alias=event.alias, time=event.time)
        named = None if isinstance(event, Alias) else event.experiment
        snapshot = None if named is None else self.policy(named).snapshot
        return record_of(event, snapshot, self._followers[self._pid].policies)

    def send(self, kind: type[AnyEvent], records: Sequence[bytes]) -> Receipt:
        return self.emitter.send(
            self.settings.impressions if kind is Impression else self.settings.conversions, records
        )

    def check_open(self) -> None:
        if self not in _OPEN:
            raise InputError("the client is closed; make a new one")

    def close(self) -> None:
        if self in _OPEN:
            follower = self.follower
            _OPEN.discard(self)
            if emitter := self._emitters.pop(os.getpid(), None):
                emitter.close()
            follower.close()

    def _forked(self) -> None:
        inherited = self._followers[self._pid]
        drop_spare_ids()  # a server that forks in C may not have run Python's hooks
        # A fork copies the parent's Kafka clients but not their threads, and destroying one would wait for those
        # threads for ever. An extra reference keeps Python from ever destroying them.
        for parts in (self._emitters, self._followers):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(parts))
        _keep_one(
            self._followers, Follower(self.settings, self._on_skip, inherited.policies if inherited.ready else None)
        )
        self._pid = os.getpid()


def confirmed(receipt: Receipt) -> bool:
    return receipt.done() and receipt.result() is None


def confirm(receipt: Receipt) -> None:
    """Raises Unavailable unless Kafka has the records by now."""
    if failure := receipt.result() if receipt.done() else "no answer":
        raise Unavailable(
            f"Kafka did not confirm the events ({failure}); check that it is up and that `mvt-stream apply` has "
            "created the topics, then send them again"
        )


@lru_cache(maxsize=64)  # a deleted experiment may still get a site's whole traffic, and a suggestion is slow
def _not_running(name: str, running: tuple[str, ...]) -> str:
    hint = suggest(name, running) if running else "start one with `mvt-stream apply` and `learn`"
    return f"experiment: {name!r} is not running; {hint}"


def _keep_one(parts: dict[int, Part], new: Part) -> None:
    """Stores `new` for this process, or closes it if another thread was first.

    It uses no lock, because a fork could copy a lock while it is held.
    """
    if parts.setdefault(os.getpid(), new) is not new:
        new.close()


def _follow_in_child() -> None:
    """Reconnects straight after a fork. Otherwise a child that sat idle would first serve stale policies."""
    for connection in _OPEN:
        connection._forked()


@atexit.register
def _close_all() -> None:
    for connection in list(_OPEN):
        connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_follow_in_child)

"""Which records of the snapshot topic count.

An experiment's latest snapshot is the readable one whose origin follows all the others. Of two with the same origin,
the later record counts, as it would after compaction. A record that is damaged or of a newer format is skipped: its
experiment keeps its last good snapshot, and other experiments are not affected.

Decoding a whole snapshot is slow, and the topic may hold thousands for each experiment. So records are first held
with only their origin read. They are then decoded newest first, until one proves good.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cmp_to_key
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

from stream.errors import FormatError
from stream.records.snapshot import Origin, Snapshot, read_origin, read_record

T = TypeVar("T")

SkipReason: TypeAlias = Literal["unreadable", "older"]

MAX_HELD_BYTES = 32 << 20


class Skip(NamedTuple):
    reason: SkipReason
    detail: str


class SnapshotChanges(NamedTuple, Generic[T]):
    latest: dict[str, tuple[Origin, T | None]]  # by experiment; None says that it was deleted
    skipped: Counter[Skip]


class LatestSnapshots(Generic[T]):
    """`prepare` turns a snapshot into what the reader keeps; if it raises, the snapshot counts as unreadable.

    `known` are the origins of snapshots that the reader already has.
    """

    def __init__(self, prepare: Callable[[Snapshot], T], known: Iterable[Origin] = ()) -> None:
        self._prepare = prepare
        self._origins = {origin.name: origin for origin in known}
        self._held: defaultdict[str, list[tuple[Origin, bytes]]] = defaultdict(list)
        self._held_bytes: Counter[str] = Counter()
        self._total_bytes = 0
        self._changes: SnapshotChanges[T] = SnapshotChanges({}, Counter())

    def add(self, record: bytes | None) -> None:
        record = record or b""
        try:
            origin = read_origin(record)
        except FormatError as error:
            self._skip("unreadable", str(error))
            return
        self._held[origin.name].append((origin, record))
        self._held_bytes[origin.name] += len(record)
        self._total_bytes += len(record)
        if self._total_bytes > MAX_HELD_BYTES:
            ((largest, _),) = self._held_bytes.most_common(1)
            self._choose(largest)

    def take(self) -> SnapshotChanges[T]:
        """What has changed since the last call."""
        for name in list(self._held):
            self._choose(name)
        changes, self._changes = self._changes, SnapshotChanges({}, Counter())
        return changes

    def _choose(self, name: str) -> None:
        """Keeps the best of an experiment's held records, and lets go of them all."""
        held = self._held.pop(name)
        self._total_bytes -= self._held_bytes.pop(name)
        chosen = -1
        oldest_first = sorted(range(len(held)), key=lambda index: _by_origin(held[index][0]))
        for index in reversed(oldest_first):
            origin, record = held[index]
            if name in self._origins and self._origins[name].follows(origin):
                break
            if self._accept(name, record):
                chosen = index
                break
        # It is normal for a snapshot to be replaced by the next. Only one that came after its successor is reported.
        for origin, _ in held[chosen + 1 :]:
            if name in self._origins and self._origins[name].follows(origin):
                self._skip("older", f"{name!r}: a later one came before it")

    def _accept(self, name: str, record: bytes) -> bool:
        try:
            origin, snapshot = read_record(record)
            self._changes.latest[name] = origin, None if snapshot is None else self._prepare(snapshot)
        except Exception as error:  # whatever is wrong with one experiment, the others must go on
            self._skip("unreadable", f"{name!r}: {error}")
            return False
        self._origins[name] = origin
        return True

    def _skip(self, reason: SkipReason, detail: str) -> None:
        self._changes.skipped[Skip(reason, detail[:300])] += 1


@cmp_to_key
def _by_origin(one: Origin, other: Origin) -> int:
    return one.follows(other) - other.follows(one)


def latest_snapshots(records: Iterable[bytes | None]) -> SnapshotChanges[Snapshot]:
    """For a reader that goes through the topic once."""
    snapshots = LatestSnapshots(lambda snapshot: snapshot)
    for record in records:
        snapshots.add(record)
    return snapshots.take()

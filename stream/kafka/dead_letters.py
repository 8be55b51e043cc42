"""Records that could not be used. Each keeps its key and bytes; headers give its origin and the reason."""

from collections.abc import Iterator

import msgspec
from confluent_kafka import Message

from stream.kafka.cluster import reach
from stream.kafka.log import Log
from stream.kafka.settings import Settings
from stream.kafka.writer import Writer

_KEY_BYTES = 1_000
_OVERHEAD_BYTES = 5_000
_EXAMPLE_BYTES = 300


class Example(msgspec.Struct):
    topic: str
    partition: str
    offset: str
    detail: str
    value: str | None


class Cause(msgspec.Struct):
    reason: str
    count: int = 0
    examples: list[Example] = []


class DeadLetters:
    """Holds them until the next transaction."""

    def __init__(self, settings: Settings, largest_record: int) -> None:
        self.size = 0  # bytes held, roughly
        self._settings, self._most = settings, largest_record - _OVERHEAD_BYTES
        self._held: list[tuple[bytes | None, bytes | None, dict[str, str]]] = []

    def add(self, message: Message, reason: str, detail: str) -> None:
        key, value = message.key(), message.value()
        headers = {
            "reason": reason,
            "detail": detail[:500],
            "topic": str(message.topic()),
            "partition": str(message.partition()),
            "offset": str(message.offset()),
            "group": self._settings.group,
        }
        if value is not None and len(value) > self._most:
            headers["cut_from_bytes"] = str(len(value))
        self._held.append((key and key[:_KEY_BYTES], value and value[: self._most], headers))
        self.size += len(value or b"") + 1_000

    def write(self, writer: Writer) -> None:
        for key, value, headers in self._held:
            writer.put(self._settings.dead_letters, key, value, headers=headers)
        self._held, self.size = [], 0


def summarise(settings: Settings, examples: int) -> list[Cause]:
    """This group's dead letters by reason, commonest first, with the latest examples that differ."""
    causes: dict[str, Cause] = {}
    for headers, value in _read(settings):
        cause = causes.setdefault(headers["reason"], Cause(headers["reason"]))
        cause.count += 1
        text = None if value is None else value[:_EXAMPLE_BYTES].decode(errors="backslashreplace")
        example = Example(headers["topic"], headers["partition"], headers["offset"], headers["detail"], text)
        cause.examples = [example, *(other for other in cause.examples if other.detail != example.detail)][:examples]
    return sorted(causes.values(), key=lambda cause: -cause.count)


def _read(settings: Settings) -> Iterator[tuple[dict[str, str], bytes | None]]:
    reach(settings)
    with Log(settings, settings.dead_letters) as log:
        for message in log.to_end():
            given = dict(message.headers() or ())
            headers = {
                name: value.decode(errors="replace") for name, value in given.items() if isinstance(value, bytes)
            }
            if headers.get("group") == settings.group:
                yield headers, message.value()

"""Records that could not be used. Each keeps its key and bytes; headers give its origin and the reason."""

from collections.abc import Iterator
from typing import Any, Protocol, TypeAlias

import msgspec
from confluent_kafka import Message

from stream.kafka.cluster import reach
from stream.kafka.log import Log
from stream.kafka.settings import Settings

_KEY_BYTES = 1_000
_OVERHEAD_BYTES = 5_000
_EXAMPLE_BYTES = 300
_DETAIL_CHARACTERS = 800  # room for a slot's name and a suggested variant's

_Headers: TypeAlias = list[tuple[str, str | None]]


class _Writer(Protocol):
    def put(self, topic: str, key: bytes | None, value: bytes | None, **more: Any) -> None: ...


class Example(msgspec.Struct):
    topic: str
    partition: str
    offset: str
    detail: str
    value: str | None


class ReasonSummary(msgspec.Struct):
    reason: str
    count: int = 0
    examples: list[Example] = []


class DeadLetters:
    """Holds them until they are written together."""

    def __init__(self, settings: Settings, largest_record: int) -> None:
        self.size = 0  # bytes held, roughly
        self._settings, self._most = settings, largest_record - _OVERHEAD_BYTES
        self._held: list[tuple[bytes | None, bytes | None, _Headers]] = []
        self._group = ("group", settings.group)

    def add(self, message: Message, reason: str, detail: str, rule: str | None = None) -> None:
        """Ingest names the rule that could not use it, or gives "" if no rule could read it."""
        key, value = message.key(), message.value()
        headers: _Headers = [
            ("reason", reason),
            ("detail", detail[:_DETAIL_CHARACTERS]),
            ("topic", message.topic()),
            ("partition", f"{message.partition()}"),
            ("offset", f"{message.offset()}"),
            self._group,
        ]
        if rule is not None:
            headers.append(("rule", rule))
        if value is not None and len(value) > self._most:
            headers.append(("cut_from_bytes", f"{len(value)}"))
        self._held.append((key and key[:_KEY_BYTES], value and value[: self._most], headers))
        self.size += len(value or b"") + 1_000

    def write(self, writer: _Writer) -> None:
        topic = self._settings.dead_letters
        for key, value, headers in self._held:
            writer.put(topic, key, value, headers=headers)
        self._held, self.size = [], 0


def summarise(settings: Settings, examples: int, *, with_values: bool = False) -> list[ReasonSummary]:
    """This group's dead letters by reason, commonest first, with the latest examples that differ.

    A record may hold a visitor's id or other personal data, so its start is given only `with_values`.
    """
    causes: dict[str, ReasonSummary] = {}
    for headers, value in _read(settings):
        cause = causes.setdefault(headers["reason"], ReasonSummary(headers["reason"]))
        cause.count += 1
        text = value[:_EXAMPLE_BYTES].decode(errors="backslashreplace") if with_values and value is not None else None
        example = Example(headers["topic"], headers["partition"], headers["offset"], headers["detail"], text)
        cause.examples = [example, *(other for other in cause.examples if other.detail != example.detail)][:examples]
    return sorted(causes.values(), key=lambda cause: -cause.count)


def _read(settings: Settings) -> Iterator[tuple[dict[str, str], bytes | None]]:
    """Ingest writes a letter again if it dies before it has stored its offsets. Such copies are left out."""
    reach(settings)
    seen: set[int] = set()
    with Log(settings, settings.dead_letters) as log:
        for message in log.to_end():
            given = dict(message.headers() or ())
            headers = {
                name: value.decode(errors="replace") for name, value in given.items() if isinstance(value, bytes)
            }
            if "rule" in headers:
                if (identity := hash(tuple(headers.items()))) in seen:
                    continue
                seen.add(identity)
            if headers.get("group") == settings.group:
                yield headers, message.value()

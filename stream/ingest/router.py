"""Applies one topic's rules to its records. No Kafka and no clock: the relay and the dry run both use it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

import msgspec

from stream.events.notes import PAST_ORDERS_MS, PastOrder, Rejection
from stream.events.wire import MAX_EVENT_BYTES, BadEvent
from stream.ingest.formats import Formats, Record
from stream.ingest.paths import Path, lookup
from stream.ingest.rules import Rule
from stream.ingest.values import as_text
from stream.kafka.log import Message

Fate: TypeAlias = Literal["relayed", "unmatched", "old", "rejected"]

MAX_RECORD_BYTES = 4 << 20

_encode = msgspec.json.Encoder().encode


class RuleOutput(NamedTuple):
    """What one rule made of a record."""

    number: int  # the rule's place among its topic's
    rule: Rule | None  # None for a record that could not be decoded
    result: bytes | BadEvent | None  # an event; or why there is none; or None if it is too old to be wanted
    note: bytes | None = None  # what the learner is told in place of an event


class Router:
    def __init__(self, rules: Sequence[Rule], formats: Formats, since_ms: int = 0) -> None:
        """Impressions and conversions dated before `since_ms` are old. An alias is of use however old it is."""
        self.rules, self.since_ms = rules, since_ms
        self.tested: list[Path] = list(dict.fromkeys(path for rule in rules for path in (*rule.when, *rule.unless)))
        ids = [rule.fields[name] for rule in rules if rule.kind == "aliases" for name in ("visitor", "alias")]
        skimmed = {path[0] for path in (*self.tested, *(path for field in ids for path in field.paths))}
        wanted = {path[0] for rule in rules for field in rule.fields.values() for path in field.paths}
        self.format = formats.of(rules[0].format, skimmed, wanted)
        # Most files test only top-level keys, which are quicker to get, and records have few different values there.
        self._top_keys = [path[0] for path in self.tested] if all(len(path) == 1 for path in self.tested) else None
        self._accepting = lru_cache(maxsize=1024, typed=True)(self._find_accepting)

    def route(self, message: Message) -> Sequence[RuleOutput]:
        """Empty if no rule matches. Raises Unavailable if Schema Registry is needed and does not answer."""
        if (value := message.value()) is None:
            return ()
        try:
            if len(value) > MAX_RECORD_BYTES:
                raise BadEvent("too_large", f"the record is larger than {MAX_RECORD_BYTES:,} bytes")
            skimmed = self.format.skim(value, message)
            if not (accepting := self.accepting(skimmed)):
                return ()
            matched = [(n, rule) for n, rule in accepting if rule.kind != "aliases" or rule.has_both_ids(skimmed)]
            if not matched:
                return ()
            record = self.format.read(value, message)
        except BadEvent as error:
            return [RuleOutput(0, None, error, _encode(Rejection(message.timestamp()[1])))]
        kafka_ms = message.timestamp()[1]
        return [output for number, rule in matched if (output := self._apply(number, rule, record, kafka_ms))]

    def accepting(self, skimmed: Record) -> list[tuple[int, Rule]]:
        """The rules whose conditions it meets, each with its number."""
        found = [*map(skimmed.get, self._top_keys)] if self._top_keys else [lookup(skimmed, p) for p in self.tested]
        try:
            return self._accepting(*found)
        except TypeError:  # a list or a table cannot be a key of the cache
            return self._accepting(*map(as_text, found))

    def _find_accepting(self, *found: object) -> list[tuple[int, Rule]]:
        by_path = dict(zip(self.tested, map(as_text, found), strict=True))
        return [(number, rule) for number, rule in enumerate(self.rules) if rule.accepts(by_path)]

    def _apply(self, number: int, rule: Rule, record: Record, kafka_ms: int) -> RuleOutput | None:
        time_ms = kafka_ms
        try:
            time_ms = rule.time_ms(record, kafka_ms)
            if time_ms < self.since_ms and rule.kind != "aliases":
                return RuleOutput(number, rule, None, self._past_order(rule, record, time_ms))
            if (event := rule.event(record, time_ms)) is None:
                return None
            if len(encoded := _encode(event)) > MAX_EVENT_BYTES:
                raise BadEvent("too_large", f"the event would be larger than {MAX_EVENT_BYTES:,} bytes")
        except BadEvent as error:
            return RuleOutput(number, rule, error, _encode(rule.rejection(record, time_ms)))
        return RuleOutput(number, rule, encoded)

    def _past_order(self, rule: Rule, record: Record, time_ms: int) -> bytes | None:
        """A note for an old record that could still be refunded or repeated."""
        if rule.kind == "conversions" and time_ms >= self.since_ms - PAST_ORDERS_MS:
            with suppress(BadEvent):
                if (event := rule.event(record, time_ms)) and "visitor" in event and event.keys() & {"id", "value"}:
                    return _encode(PastOrder(msgspec.Raw(_encode(event))))
        return None


def fate_of(outputs: Sequence[RuleOutput]) -> Fate:
    """A record has one fate, though it may match several rules."""
    if any(isinstance(output.result, BadEvent) for output in outputs):
        return "rejected"
    return "relayed" if any(output.result for output in outputs) else "old" if outputs else "unmatched"

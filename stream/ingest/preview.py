"""The dry run: what the rules make of some records."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, get_args

import msgspec

from stream.events.wire import BadEvent
from stream.ingest.paths import lookup, spell_path
from stream.ingest.router import MAX_RECORD_BYTES, Fate, Router, fate_of
from stream.ingest.values import as_text
from stream.kafka.log import Message

_KINDS_SHOWN = 10


class PreviewResult(msgspec.Struct, omit_defaults=True):
    """What one rule made of one record."""

    partition: int
    offset: int
    rule: str | None
    event: dict[str, Any] | None = None
    dead_letter: str | None = None


class RuleSummary(msgspec.Struct):
    matched: int = 0
    events: int = 0
    dead_letters: int = 0
    missing: dict[str, int] = {}  # how many of the matched records lacked each field


class Preview(msgspec.Struct):
    topic: str
    records: dict[str, int]  # by fate
    rules: dict[str, RuleSummary]
    results: list[PreviewResult] = []
    unmatched: dict[str, int] = {}  # the commonest values at the paths that the rules test


def preview(topic: str, router: Router, messages: Iterable[Message]) -> Preview:
    """Raises Unavailable if Schema Registry is needed and does not answer."""
    found = Preview(topic, dict.fromkeys(get_args(Fate), 0), {rule.name: RuleSummary() for rule in router.rules})
    unmatched: Counter[str] = Counter()
    for message in messages:
        outputs = router.route(message)
        found.records[fate_of(outputs)] += 1
        for _, rule, output, _ in outputs:
            result = PreviewResult(message.partition() or 0, message.offset() or 0, rule.name if rule else None)
            if isinstance(output, BadEvent):
                result.dead_letter = str(output)
            elif output:
                result.event = msgspec.json.decode(output)
            else:
                continue
            found.results.append(result)
            if rule:
                found.rules[rule.name].events += result.event is not None
                found.rules[rule.name].dead_letters += result.event is None
        if (value := message.value()) is not None and len(value) <= MAX_RECORD_BYTES:
            with suppress(BadEvent):  # it is among the results already
                if kind := _note_matches(found, router, value, message):
                    unmatched[kind] += 1
    found.unmatched = dict(unmatched.most_common(_KINDS_SHOWN))
    return found


def _note_matches(found: Preview, router: Router, value: bytes, message: Message) -> str | None:
    """Describes the record if it meets no rule's conditions."""
    skimmed = router.format.skim(value, message)
    if not (accepting := router.accepting(skimmed)):
        texts = {spell_path(path): as_text(lookup(skimmed, path)) for path in router.tested}
        present = [f"{path}={text[:60]!r}" for path, text in texts.items() if text is not None]
        return ", ".join(present) or f"no {' or '.join(texts)}"
    record = router.format.read(value, message)
    for _, rule in accepting:
        summary = found.rules[rule.name]
        summary.matched += 1
        for field in rule.missing(record):
            name = f"{field.name} ({field.describe()})"
            summary.missing[name] = summary.missing.get(name, 0) + 1
    return None

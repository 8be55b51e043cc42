"""The sources file. Whatever is wrong with it raises InputError, with the place and the fix."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from datetime import datetime, tzinfo
from decimal import Decimal
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import msgspec
from xxhash import xxh3_64_hexdigest

from stream.errors import InputError, suggest
from stream.events.wire import BadEvent
from stream.experiment.toml_file import load_toml
from stream.ingest import values
from stream.ingest.paths import MAX_DEPTH, Path, parse_path, spell_path
from stream.ingest.rules import FIELDS, TABLES, Conditions, Field, Kind, Rule

FORMATS = ("json", "avro", "protobuf", "snowplow")
MAX_RULES = 200
MAX_ALTERNATIVES = 16
MAX_ENTRIES = 200  # in one rule's `when`, `unless`, `fields` or `constants`

_KEYS = ("topic", "format", "when", "unless", "fields", "constants", "time_unit", "time_zone")
_MORE_KEYS = {"impressions": ("experiment",), "conversions": ("experiment", "metric", "factor"), "aliases": ()}
# Each group needs one of its fields.
_NEEDED = {
    "impressions": (("id",), ("experiment",), ("layout",)),
    "conversions": (("visitor", "impression"),),
    "aliases": (("visitor",), ("alias",)),
}
_NEVER_CONSTANT = ("id", "impression", "visitor", "alias", "time", *TABLES)


class SourcesFile(NamedTuple):
    rules: dict[str, list[Rule]]  # by topic
    digests: dict[str, str]  # of each topic's rules

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "SourcesFile":
        return load_toml(path, "a sources file", cls.from_dict)

    @classmethod
    def from_dict(cls, file: Mapping[str, Any]) -> "SourcesFile":
        rules: dict[str, list[Rule]] = {}
        as_written: dict[str, list[object]] = {}
        for rule, table in _rules(file):
            rules.setdefault(rule.topic, []).append(rule)
            if (first := rules[rule.topic][0]).format != rule.format:
                raise InputError(
                    f"{rule.name}.format: is {rule.format!r}, but {first.name} reads {rule.topic} as "
                    f"{first.format!r}; give all of a topic's rules the same"
                )
            as_written.setdefault(rule.topic, []).append((rule.kind, table))
        if not rules:
            raise InputError("has no rules; add one under [[conversions]], [[impressions]] or [[aliases]]")
        encoded = {topic: msgspec.json.encode(tables, order="sorted") for topic, tables in as_written.items()}
        return cls(rules, {topic: xxh3_64_hexdigest(data) for topic, data in encoded.items()})


def _rules(file: Mapping[str, Any]) -> Iterator[tuple[Rule, Mapping[str, Any]]]:
    for kind, tables in file.items():
        if kind not in FIELDS:
            hint = suggest(kind, FIELDS)
            if kind in _KEYS:
                hint = f"give it in each rule, as `{kind} = …` below [[conversions]], [[impressions]] or [[aliases]]"
            raise InputError(f"{kind[:60]!r} is not a kind of rule; {hint}")
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise InputError(f"{kind}: start each rule with [[{kind}]], in double brackets")
    if (count := sum(map(len, file.values()))) > MAX_RULES:
        raise InputError(f"has {count:,} rules; keep to {MAX_RULES}")
    for kind in FIELDS:
        for number, table in enumerate(file.get(kind, ()), 1):
            try:
                yield _rule(f"{kind}[{number}]", kind, table), table
            except InputError as error:
                raise InputError(f"{kind}[{number}].{error}") from None


def _rule(name: str, kind: Kind, table: Mapping[str, Any]) -> Rule:
    keys = (*_KEYS, *_MORE_KEYS[kind])
    for key in table:
        if key not in keys:
            hint = "move it into `fields`" if key in FIELDS[kind] else suggest(key, keys)
            raise InputError(f"{repr(key[:60])[1:-1]}: is not a key of [[{kind}]]; {hint}")
    topic = table.get("topic")
    if not isinstance(topic, str) or not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic):
        raise InputError('topic: give the name of one Kafka topic, as in topic = "shop.events"')
    fields = _fields(kind, table)
    if "factor" in table and "value" not in fields:
        raise InputError("factor: has nothing to multiply; add `value` to `fields`")
    return Rule(
        name=name,
        kind=kind,
        topic=topic,
        format=_choice(table, "format", FORMATS, "json"),
        when=_conditions(table, "when"),
        unless=_conditions(table, "unless"),
        fields=fields,
        factor=_factor(table.get("factor", 1)),
        time_unit=_choice(table, "time_unit", tuple(values.UNITS_MS), "ms"),
        time_zone=_zone(table["time_zone"]) if "time_zone" in table else None,
    )


def _choice(table: Mapping[str, Any], key: str, choices: tuple[str, ...], default: str) -> str:
    if (given := table.get(key, default)) not in choices:
        raise InputError(f"{key}: {str(given)[:60]!r} is not known; use one of {', '.join(map(repr, choices))}")
    return str(given)


def _factor(given: object) -> Decimal:
    if isinstance(given, bool) or not isinstance(given, int | float) or not 0 < abs(given) < math.inf:
        raise InputError("factor: must be a number other than 0, such as 0.01 for cents or -1 for refunds")
    return Decimal(str(given))


def _zone(given: object) -> tzinfo | None:
    try:
        if re.fullmatch(r"[+-]\d\d:\d\d|UTC", text := str(given)):
            return datetime.strptime(text.replace("UTC", "Z"), "%z").tzinfo
        return ZoneInfo(text)
    except (ValueError, KeyError, OSError):
        raise InputError(
            f'time_zone: {str(given)[:60]!r} is not known; write "UTC", "+02:00" or a name such as "Europe/Berlin"'
        ) from None


def _entries(table: Mapping[str, Any], key: str) -> dict[Path, Any]:
    """TOML makes nested tables of `a.b = 1`, and one key of `"a.b" = 1`. Both are the same path here."""
    entries: dict[Path, Any] = {}

    def add(path: Path, value: object) -> None:
        if len(path) > MAX_DEPTH or len(entries) >= MAX_ENTRIES:
            raise InputError(f"{key}: may have {MAX_ENTRIES} entries, nested {MAX_DEPTH} deep")
        if isinstance(value, dict) and (value or not path):
            for inner, each in value.items():
                add((*path, *parse_path(inner, key)), each)
        elif path in entries:
            raise InputError(f"{key}.{spell_path(path)}: is given twice; keep one")
        else:
            entries[path] = value

    if not isinstance(table.get(key, {}), dict):
        raise InputError(f'{key}: must be a table, as in {key} = {{ name = "…" }}')
    add((), table.get(key, {}))
    return entries


def _conditions(table: Mapping[str, Any], key: str) -> Conditions:
    conditions = {}
    for path, given in _entries(table, key).items():
        texts = [values.as_text(each) for each in (given if isinstance(given, list) else [given])]
        if not texts or None in texts:
            raise InputError(f"{key}.{spell_path(path)}: must be text, a number, true or false, or a list of those")
        conditions[path] = frozenset(map(str, texts))
    return conditions


def _fields(kind: Kind, table: Mapping[str, Any]) -> dict[str, Field]:
    paths: dict[str, tuple[Path, ...]] = {}
    for entry, given in _entries(table, "fields").items():
        name, alternatives = _field_name(kind, "fields", entry), given if isinstance(given, list) else [given]
        if not 1 <= len(alternatives) <= MAX_ALTERNATIVES:
            raise InputError(f"fields.{name}: list 1 to {MAX_ALTERNATIVES} paths")
        paths[name] = tuple(parse_path(each, f"fields.{name}") for each in alternatives)

    constants = {}
    for entry, given in _entries(table, "constants").items():
        name = _field_name(kind, "constants", entry)
        constants[name] = _constant(name, given, f"constants.{name}")
    for name in table.keys() & {"metric", "experiment"}:
        if name in constants or not isinstance(table[name], str):
            raise InputError(f"{name}: give it once, as a name in quotes; a path to it goes in `fields`")
        constants[name] = _constant(name, table[name], name)

    names = dict.fromkeys([*paths, *constants])
    for group in _NEEDED[kind]:
        if not any(name.partition(".")[0] in group for name in names):
            other = ", or name it with `experiment`" * (group == ("experiment",))
            raise InputError(f"fields: has no {' or '.join(f'`{name}`' for name in group)}; add its path{other}")
    return {name: Field.of(name, paths.get(name, ()), constants.get(name)) for name in names}


def _field_name(kind: Kind, key: str, entry: Path) -> str:
    name = ".".join(entry)
    if entry[0] not in FIELDS[kind]:
        hint = suggest(entry[0], FIELDS[kind])
        if entry[0] in (*_KEYS, *_MORE_KEYS[kind]):  # in TOML, all that follows a table's header belongs to that table
            hint = f"move it out of `{key}`, to just below [[{kind}]]"
        raise InputError(f"{key}.{name[:60]}: is not a field of {kind}; {hint}")
    if len(entry) > 1 and entry[0] not in TABLES:
        raise InputError(f'{key}.{name[:60]}: `{entry[0]}` has no parts; write {entry[0]} = "…"')
    return name


def _constant(name: str, given: object, place: str) -> object:
    if name in _NEVER_CONSTANT:
        fix = f"give each entry, as in {name}.NAME = …" if name in TABLES else "give its path in `fields`"
        raise InputError(f"{place}: cannot be one fixed value; {fix}")
    if not values.as_text(given):
        raise InputError(f"{place}: must be text that is not empty, a number, true or false")
    try:
        values.read_text(given, name)
        if name == "value":
            values.read_amount(given, Decimal(1))
    except BadEvent as error:
        raise InputError(f"{place}: {str(error).partition(': ')[2]}; correct it") from None
    return given

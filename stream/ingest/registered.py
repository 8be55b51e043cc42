"""Avro and Protobuf records, as tables that paths can be looked up in. This module needs the `registry` extra."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message as ProtobufMessage

from stream.events.wire import BadEvent
from stream.ingest.values import UnsetNumber
from stream.kafka.log import Message
from stream.kafka.registry import Registry, Undecodable

TYPE_KEY = "$type"  # a path to the full name of the record's type


class Registered:
    def __init__(self, format: str, properties: Mapping[str, str], skimmed_keys: Collection[str]) -> None:
        self._registry = Registry(properties, format, skimmed_keys)

    def skim(self, value: bytes, message: Message) -> Mapping[str, Any]:
        return self._decode(message, whole=False)

    def read(self, value: bytes, message: Message) -> Mapping[str, Any]:
        return self._decode(message, whole=True)

    def _decode(self, message: Message, *, whole: bool) -> Mapping[str, Any]:
        try:
            name, record = self._registry.decode(message, whole=whole)
        except Undecodable as error:
            raise BadEvent("wrong_format", str(error)) from None
        if isinstance(record, ProtobufMessage):
            return _Fields(record)
        return {**record, TYPE_KEY: name} if isinstance(record, dict) else {TYPE_KEY: name}


class _Fields(Mapping[str, Any]):
    """A Protobuf message by the names in its .proto file. Only the fields that are asked for are converted."""

    def __init__(self, message: Any) -> None:
        self._message = message
        self._fields: Mapping[str, Any] = message.DESCRIPTOR.fields_by_name

    def __getitem__(self, name: str) -> Any:
        if name == TYPE_KEY:
            return self._message.DESCRIPTOR.full_name
        field = self._fields[name]
        if field.has_presence and not self._message.HasField(name):
            return None
        value = getattr(self._message, name)
        if not field.has_presence and not field.enum_type and type(value) in (int, float) and value == 0:
            return UnsetNumber()
        return _plain(value, field)

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


def _plain(value: Any, field: Any) -> Any:
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, ProtobufMessage):
        if not value.DESCRIPTOR.full_name.startswith("google.protobuf."):
            return _Fields(value)
        try:
            return json_format.MessageToDict(value)  # text for a Timestamp, the value of a wrapper, a Struct's dict
        except (json_format.Error, ValueError, TypeError):
            return None
    if isinstance(value, Mapping):
        return {str(key): _plain(each, field.message_type.fields_by_name["value"]) for key, each in value.items()}
    if isinstance(value, Sequence):
        return [_plain(each, field) for each in value]
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return float(f"{value:.7g}") if field.type == field.TYPE_FLOAT else value  # 32 bits hold 19.99 as 19.9899997…

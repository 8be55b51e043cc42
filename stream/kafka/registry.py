"""Decodes Avro and Protobuf with confluent-kafka's deserializers. Each record is read with the schema that wrote it.

This module needs the `registry` extra.
"""

import base64
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

from confluent_kafka import Message
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, dual_schema_id_deserializer
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.error import SchemaRegistryError
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.schema_registry.serde import SchemaId
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from stream.errors import InputError, Unavailable

Decoded: TypeAlias = tuple[str, Any]  # the full name of the record's type, and a dict or a Protobuf message
_Deserializer: TypeAlias = Callable[[bytes, SerializationContext], Decoded]

_NO_SUCH_SCHEMA = 40403
_UNKNOWN_SCHEMA = "Schema Registry does not have its schema"
_NUMBERS = ("timeout", "cache.capacity", "max.retries", "retries.wait.ms", "retries.max.wait.ms")
# Schemas are found by their ids. With no subject, a deserializer asks the registry nothing else.
_NO_SUBJECT = {"subject.name.strategy": lambda *_: None}


class Undecodable(ValueError):
    """The fault is in the record, so trying again will not help."""


class _Client(SchemaRegistryClient):
    """Tells the registry's faults from the record's, also where a deserializer fetches a schema's references."""

    def get_schema(self, *arguments: Any, **options: Any) -> Any:
        with _registry_errors():
            return super().get_schema(*arguments, **options)

    def get_schema_by_guid(self, *arguments: Any, **options: Any) -> Any:
        with _registry_errors():
            return super().get_schema_by_guid(*arguments, **options)

    def get_version(self, *arguments: Any, **options: Any) -> Any:
        with _registry_errors():
            return super().get_version(*arguments, **options)


class Registry:
    def __init__(self, properties: Mapping[str, str]) -> None:
        """Takes the client's properties, with `url`. Raises InputError if they are wrong."""
        config: dict[str, Any] = {"timeout": 5, "max.retries": 0, **properties}
        try:
            self._client = _Client(config | {key: int(config[key]) for key in _NUMBERS if key in config})
        except (ValueError, TypeError, OSError) as error:
            raise InputError(f"--schema-registry: {_without_logins(str(error))}") from None
        self._deserializers: dict[tuple[object, ...], _Deserializer] = {}

    def decode(self, record: Message, format: str) -> Decoded:
        """Raises Undecodable, or Unavailable if the registry is needed and does not answer."""
        value = record.value() or b""
        context = SerializationContext(record.topic() or "", MessageField.VALUE, record.headers())
        try:
            dual_schema_id_deserializer(value, context, schema_id := SchemaId(format.upper()))
            key = format, schema_id.id, schema_id.guid, *(schema_id.message_indexes or ())
            if key not in self._deserializers:
                self._deserializers[key] = self._avro(schema_id) if format == "avro" else self._protobuf(schema_id)
            return self._deserializers[key](value, context)
        except (Unavailable, Undecodable):
            raise
        except Exception as error:  # damaged bytes make the decoders raise errors of every kind, which may quote them
            raise Undecodable(f"not {format} in Schema Registry's framing ({type(error).__name__})") from None

    def _schema(self, schema_id: SchemaId, form: str | None = None) -> Schema:
        if (schema_id.id or 0) >= 2**31:  # the registry would refuse it as it refuses a wrong address
            raise Undecodable(_UNKNOWN_SCHEMA)
        if schema_id.id is None:
            schema: Schema = self._client.get_schema_by_guid(str(schema_id.guid), form)
        else:
            schema = self._client.get_schema(schema_id.id, None, form)
        if (kind := schema.schema_type or "AVRO") != schema_id.schema_type:
            raise Undecodable(f"its schema is {kind.lower()}; correct `format` in the sources file")
        return schema

    def _avro(self, schema_id: SchemaId) -> _Deserializer:
        schema = json.loads(self._schema(schema_id).schema_str or "")
        is_union = isinstance(schema, list)  # which is how one subject holds several kinds of record
        deserialize = AvroDeserializer(self._client, return_record_name=is_union, conf=_NO_SUBJECT)
        name = ".".join(filter(None, map(schema.get, ("namespace", "name")))) if isinstance(schema, dict) else ""

        def decode(value: bytes, context: SerializationContext) -> Decoded:
            found = deserialize(value, context)
            return (found[0], _without_names(found)) if isinstance(found, tuple) else (name, found)

        return decode

    def _protobuf(self, schema_id: SchemaId) -> _Deserializer:
        """The deserializer needs the message's class, which is made here from the registry's descriptors."""
        file = self._add_file(descriptor_pool.DescriptorPool(), "record.proto", self._schema(schema_id, "serialized"))
        first, *nested = schema_id.message_indexes or [0]
        descriptor = file.message_types_by_name[
            FileDescriptorProto.FromString(file.serialized_pb).message_type[first].name
        ]
        for index in nested:
            descriptor = descriptor.nested_types[index]
        deserialize = ProtobufDeserializer(message_factory.GetMessageClass(descriptor), _NO_SUBJECT)
        return lambda value, context: (descriptor.full_name, deserialize(value, context))

    def _add_file(self, pool: Any, name: str, schema: Schema | None) -> FileDescriptor:
        """With the files that it imports. One with no schema is well known, such as google/protobuf/timestamp.proto."""
        with suppress(KeyError):
            return pool.FindFileByName(name)
        if schema is None:
            serialized = descriptor_pool.Default().FindFileByName(name).serialized_pb
        else:
            serialized = base64.b64decode(schema.schema_str or "")
        file = FileDescriptorProto.FromString(serialized)
        references = {each.name: each for each in (schema and schema.references) or ()}
        for imported in file.dependency:
            found = None
            if each := references.get(imported):
                found = self._client.get_version(each.subject, each.version, True, "serialized").schema
            self._add_file(pool, imported, found)
        file.name = name
        pool.Add(file)
        return pool.FindFileByName(name)


@contextmanager
def _registry_errors() -> Iterator[None]:
    """Only a registry that answers and does not know the id puts the record at fault. A wrong address does not."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SchemaRegistryError) and error.error_code == _NO_SUCH_SCHEMA:
            raise Undecodable(_UNKNOWN_SCHEMA) from None
        cause = " ".join(_without_logins(f"{type(error).__name__}: {error}").split())
        raise Unavailable(f"cannot get a schema from Schema Registry: {cause[:300]}") from None


def _without_logins(text: str) -> str:
    return re.sub(r"[^\s/,]*:[^\s,]*@", "[hidden]@", text)


def _without_names(value: Any) -> Any:
    """When asked for a record's name, fastavro gives every named member of a union as (name, value)."""
    if isinstance(value, tuple):
        return _without_names(value[1])
    if isinstance(value, dict):
        return {key: _without_names(each) for key, each in value.items()}
    return list(map(_without_names, value)) if isinstance(value, list) else value

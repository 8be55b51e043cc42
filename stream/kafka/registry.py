"""Decodes Avro and Protobuf records. Each is read with the schema that wrote it, which comes from Schema Registry.

confluent-kafka's deserializers would look up and expand the schema for every record, which takes longer than decoding
it. So only its client and its reader of schema ids are used. This module needs the `registry` extra.
"""

import base64
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BytesIO
from typing import Any, TypeAlias

import fastavro
from confluent_kafka import Message
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, dual_schema_id_deserializer
from confluent_kafka.schema_registry.error import SchemaRegistryError
from confluent_kafka.schema_registry.serde import SchemaId
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from stream.errors import InputError, Unavailable

Decoded: TypeAlias = tuple[str, Any]  # the full name of the record's type, and a dict or a Protobuf message
_Decoder: TypeAlias = Callable[[BytesIO, bool], Decoded]  # told whether the whole record is wanted

_NO_SUCH_SCHEMA = 40403
_UNKNOWN_SCHEMA = "Schema Registry does not have its schema"
_NUMBERS = ("timeout", "cache.capacity", "max.retries", "retries.wait.ms", "retries.max.wait.ms")


class Undecodable(ValueError):
    """The fault is in the record, so trying again will not help."""


class Registry:
    def __init__(self, properties: Mapping[str, str], format: str, skimmed_keys: Collection[str]) -> None:
        """Takes the client's properties, with `url`. Raises InputError if they are wrong."""
        config: dict[str, Any] = {"timeout": 5, "max.retries": 0, **properties}
        try:
            self._client = SchemaRegistryClient(config | {key: int(config[key]) for key in _NUMBERS if key in config})
        except (ValueError, TypeError, OSError) as error:
            raise InputError(f"--schema-registry: {_without_logins(str(error))}") from None
        self._format, self._skimmed_keys = format, skimmed_keys
        self._decoders: dict[tuple[object, ...], _Decoder] = {}

    def decode(self, record: Message, *, whole: bool) -> Decoded:
        """Unless it is wanted `whole`, an Avro record is read only as far as the last of the skimmed keys.

        Raises Undecodable, or Unavailable if the registry is needed and does not answer.
        """
        headers, schema_id = record.headers(), SchemaId(self._format.upper())
        context = SerializationContext(record.topic() or "", MessageField.VALUE, headers) if headers else None
        try:
            payload = dual_schema_id_deserializer(record.value() or b"", context, schema_id)
            key = schema_id.id, schema_id.guid, *(schema_id.message_indexes or ())
            if key not in self._decoders:
                self._decoders[key] = self._avro(schema_id) if self._format == "avro" else self._protobuf(schema_id)
            return self._decoders[key](payload, whole)
        except (Unavailable, Undecodable):
            raise
        except Exception as error:  # damaged bytes make the decoders raise errors of every kind, which may quote them
            raise Undecodable(f"not {self._format} in Schema Registry's framing ({type(error).__name__})") from None

    def _schema(self, schema_id: SchemaId, form: str | None = None) -> Schema:
        if (schema_id.id or 0) >= 2**31:  # the registry would refuse it as it refuses a wrong address
            raise Undecodable(_UNKNOWN_SCHEMA)
        with _registry_errors():
            if schema_id.id is None:
                schema: Schema = self._client.get_schema_by_guid(str(schema_id.guid), form)
            else:
                schema = self._client.get_schema(schema_id.id, None, form)
        if (kind := schema.schema_type or "AVRO") != schema_id.schema_type:
            raise Undecodable(f"its schema is {kind.lower()}; correct `format` in the sources file")
        return schema

    def _referenced(self, reference: Any, form: str | None = None) -> Schema:
        with _registry_errors():
            schema: Schema = self._client.get_version(reference.subject, reference.version, True, form).schema
        return schema

    def _avro(self, schema_id: SchemaId) -> _Decoder:
        named: dict[str, Any] = {}
        kind = self._parse_avro(self._schema(schema_id), named)
        is_union = isinstance(kind, list)  # which is how one subject holds several kinds of record
        name = kind.get("name", "") if isinstance(kind, dict) else kind if isinstance(kind, str) else ""
        # A record of one field has the bytes of that field. Unlike a union, fastavro does not parse it at each call.
        outer: Any = fastavro.parse_schema({"type": "record", "name": "mvt.Outer", "fields": []}, named)
        skimming, reading = (
            outer | {"fields": [{"name": "value", "type": each}]}
            for each in (_leading_fields(kind, self._skimmed_keys, named), kind)
        )

        def decode(payload: BytesIO, whole: bool) -> Decoded:
            record: Any = fastavro.schemaless_reader(payload, reading if whole else skimming, None, is_union)
            found = record["value"]
            return (found[0], _without_names(found)) if isinstance(found, tuple) else (name, found)

        return decode

    def _parse_avro(self, schema: Schema, named: dict[str, Any]) -> Any:
        """Adds its named types to `named`, after those of the schemas that it refers to."""
        for reference in schema.references or ():
            self._parse_avro(self._referenced(reference), named)
        return fastavro.parse_schema(json.loads(schema.schema_str or ""), named)

    def _protobuf(self, schema_id: SchemaId) -> _Decoder:
        """The message's class is made from the registry's descriptors."""
        file = self._add_file(descriptor_pool.DescriptorPool(), "record.proto", self._schema(schema_id, "serialized"))
        first, *nested = schema_id.message_indexes or [0]
        descriptor = file.message_types_by_name[
            FileDescriptorProto.FromString(file.serialized_pb).message_type[first].name
        ]
        for index in nested:
            descriptor = descriptor.nested_types[index]
        name, parse = descriptor.full_name, message_factory.GetMessageClass(descriptor).FromString
        return lambda payload, whole: (name, parse(payload.read()))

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
            found = self._referenced(references[imported], "serialized") if imported in references else None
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


def _leading_fields(kind: Any, keys: Collection[str], named: Mapping[str, Any]) -> Any:
    """An Avro type whose records end after the last of these fields. The bytes of later ones are left unread."""
    if isinstance(kind, list):
        return [_leading_fields(each, keys, named) for each in kind]
    record = named.get(kind, kind) if isinstance(kind, str) else kind
    if not isinstance(record, dict) or "fields" not in record:
        return kind
    count = max((place for place, field in enumerate(record["fields"], 1) if field["name"] in keys), default=0)
    return record | {"fields": record["fields"][:count]}


def _without_names(value: Any) -> Any:
    """When asked for a record's name, fastavro gives every named member of a union as (name, value)."""
    if isinstance(value, tuple):
        return _without_names(value[1])
    if isinstance(value, dict):
        return {key: _without_names(each) for key, each in value.items()}
    return list(map(_without_names, value)) if isinstance(value, list) else value

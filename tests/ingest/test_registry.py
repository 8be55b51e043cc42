"""Avro and Protobuf, as confluent-kafka's serializers write them."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, timestamp_pb2

from stream.errors import InputError, Unavailable
from stream.ingest.formats import Formats
from tests.support.events import T0
from tests.support.registry import ORDER, avro_order

AVRO = """
[[conversions]]
topic = "t"
format = "avro"
when = { "$type" = "shop.Order" }
fields = { visitor = ["user", "guest"], time = "at", value = ["paid.amount", "total"] }
"""
PROTOBUF = """
[[conversions]]
topic = "t"
format = "protobuf"
when = { "$type" = "shop.Events.Order", state = "PAID" }
fields = { visitor = ["user_id", "tags.guest"], time = "at", value = ["items.0.price", "cents"] }
"""
ITEM = """name: "item.proto" package: "shop" syntax: "proto3"
message_type { name: "Item" field { name: "price" number: 1 type: TYPE_FLOAT } }"""
EVENTS = """name: "events.proto" package: "shop" syntax: "proto3"
dependency: ["item.proto", "google/protobuf/timestamp.proto"]
enum_type { name: "State" value { name: "PAID" number: 0 } value { name: "FAILED" number: 1 } }
message_type { name: "View" field { name: "user_id" number: 1 type: TYPE_INT64 } }
message_type { name: "Events" nested_type {
  name: "Order"
  nested_type {
    name: "TagsEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type: TYPE_STRING }
  }
  field { name: "user_id" number: 1 type: TYPE_INT64 }
  field { name: "at" number: 2 type_name: ".google.protobuf.Timestamp" }
  field { name: "state" number: 3 type_name: ".shop.State" }
  field { name: "cents" number: 4 type: TYPE_INT64 }
  field { name: "tags" number: 5 label: LABEL_REPEATED type_name: "TagsEntry" }
  %s
} }"""
ITEMS = 'field { name: "items" number: 6 label: LABEL_REPEATED type_name: ".shop.Item" }'
AT = datetime.fromtimestamp(T0 / 1000, UTC)
BY_TOPIC = {"subject.name.strategy.type": "TOPIC"}


def written(serializer, value):
    context = SerializationContext("t", "value", headers := [])
    return {"value": serializer(value, context), "headers": headers or None}


def test_avro_as_its_schema_evolves(rules, registry):
    route, client = rules(AVRO, registry), SchemaRegistryClient({"url": registry.url})
    assert route(avro_order(registry, "a", T0, 5.5)) == [{"time": T0, "visitor": "a", "value": 5.5}]

    amount = {"name": "amount", "type": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}}
    paid = {"name": "paid", "type": ["null", {"type": "record", "name": "Paid", "fields": [amount]}]}
    later = ORDER | {"fields": [*ORDER["fields"][:-1], paid]}
    order = {"user": "u", "guest": "a", "at": AT, "paid": {"amount": Decimal("19.99")}}
    in_header = BY_TOPIC | {"schema.id.serializer": header_schema_id_serializer}
    expected = [{"time": T0, "visitor": "u", "value": 19.99}]
    assert route(**written(AvroSerializer(client, json.dumps(later), conf=in_header), order)) == expected

    client.register_schema("order", Schema(json.dumps(later), "AVRO"))
    view = {"type": "record", "name": "shop.View", "fields": ORDER["fields"][:1]}
    union = Schema(json.dumps([view, "shop.Order"]), "AVRO", [SchemaReference("shop.Order", "order", 1)])
    serializer = AvroSerializer(client, union, conf=BY_TOPIC)
    assert route(**written(serializer, ("shop.Order", order))) == expected
    assert route(**written(serializer, ("shop.View", {"user": "u"}))) == []


def test_avro_is_skimmed_only_as_far_as_the_fields_that_are_tested(rules, registry):
    """Two of the schemas that it refers to share a third, and its first field holds a record of its own type."""
    client = SchemaRegistryClient({"url": registry.url})

    def register(name, fields, *references):
        fields = [{"name": key, "type": kind} for key, kind in fields.items()]
        text = json.dumps({"type": "record", "name": name, "fields": fields})
        client.register_schema(name, schema := Schema(text, "AVRO", [SchemaReference(n, n, 1) for n in references]))
        return schema

    register("Money", {"amount": "double"})
    register("Net", {"money": "Money"}, "Money")
    register("Gross", {"money": "Money"}, "Money")
    fields = {"before": ["null", "Event"], "kind": "string", "net": "Net", "gross": "Gross", "guest": "string"}
    serializer = AvroSerializer(client, register("Event", fields, "Net", "Gross"), conf=BY_TOPIC)
    toml = AVRO.partition("when")[0] + 'when = { kind = "order" }\n'
    route = rules(toml + 'fields = { visitor = "guest", value = "gross.money.amount" }', registry)
    view = {"before": None, "kind": "view", "guest": "a"} | {key: {"money": {"amount": 7}} for key in ("net", "gross")}
    order = written(serializer, view | {"before": view, "kind": "order"})["value"]
    assert route(order) == [{"time": T0, "visitor": "a", "value": 7}]
    assert route(order[:-3])[0][0] == "wrong_format"
    assert route(written(serializer, view)["value"][:-3]) == []


def test_protobuf_as_its_schema_evolves(rules, registry):
    route, client = rules(PROTOBUF, registry), SchemaRegistryClient({"url": registry.url})

    def sent(name, added="", **fields):
        pool = descriptor_pool.DescriptorPool()
        pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
        for text in (ITEM, EVENTS % added):
            pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
        kind = message_factory.GetMessageClass(pool.FindMessageTypeByName(f"shop.{name}"))
        return route(**written(ProtobufSerializer(kind, client, BY_TOPIC), kind(**fields)))

    at = {"seconds": T0 // 1000}
    assert sent("Events.Order", user_id=2**60, at=at, cents=5) == [{"time": T0, "visitor": str(2**60), "value": 5}]
    # An unset number is 0. That is a free order, but it is not the user whose id is 0.
    assert sent("Events.Order", tags={"guest": "a"}, at=at) == [{"time": T0, "visitor": "a", "value": 0}]
    assert sent("Events.Order", ITEMS, user_id=7, at=at, items=[{"price": 19.99}])[0]["value"] == 19.99
    assert sent("Events.Order", user_id=7) == [("invalid_time", "time: the record has nothing at at")]
    assert sent("Events.Order", user_id=7, at=at, state="FAILED") == sent("View", user_id=7) == []
    assert route(avro_order(registry, "a", T0, 1)) == [
        ("wrong_format", "its schema is avro; correct `format` in the sources file")
    ]


def test_a_registry_that_is_away_is_never_the_records_fault(rules, registry):
    route, order = rules(AVRO, registry), avro_order(registry, "a", T0, 5)
    for registry.fault in (0, 500, 429, 401, 404):
        with pytest.raises(Unavailable, match="cannot get a schema from Schema Registry"):
            route(order)
    registry.fault = None
    assert route(order)[0]["value"] == 5
    assert route(b"\0\0\0\0\x63\0\0") == [("wrong_format", "Schema Registry does not have its schema")]
    registry.fault = 0  # a schema that it has seen is not asked for again
    assert route(order)[0]["value"] == 5
    assert [route(each)[0][0] for each in (order[:-3], order[:3], b"{}", b"", b"\0" + b"\xff" * 9)] == [
        "wrong_format"
    ] * 5


def test_a_wrong_address_is_refused_without_its_password():
    with pytest.raises(InputError, match=r"--schema-registry: Invalid url \[hidden\]@127"):
        Formats({"url": "user:secret@127.0.0.1:1"}).of("avro", (), ())

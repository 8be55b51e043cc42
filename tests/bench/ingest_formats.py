"""A shop's events in each format that `ingest` reads. 5% are orders, refunds or logins.

Avro and Protobuf hold the same fields as Segment's JSON, and go through the same rules.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from msgspec.json import Decoder

from stream.ingest.snowplow import COLUMNS
from tests.support.shop_events import EXAMPLES, iso, segment
from tests.support.traffic import now

_BY_TOPIC = {"subject.name.strategy.type": "TOPIC"}
_CONTEXT = SerializationContext("shop.events", "value")
_FULLEST = json.loads(segment("Order Completed", 0, "a", "u", order_id=1, total=59.9))
_TYPES = {str: ("string", "STRING"), int: ("long", "INT64"), float: ("double", "DOUBLE"), bool: ("boolean", "BOOL")}


class Source(NamedTuple):
    records: list[bytes]
    rules: str  # a sources file, for the topic `shop.events`
    decode: Callable[[bytes], object]  # all that a plain consumer would do


def source(format, registry, rng, count):
    kinds = [
        rng.choice(["Order Completed", "Order Completed", "Order Refunded", "identify"])
        if rng.random() < 0.05
        else rng.choice(["page", "Product Viewed", "Product Added"])
        for _ in range(count)
    ]
    events = [
        segment(kind, now(), f"a{n}")
        if kind == "page" or kind.startswith("Product")
        else segment(kind, now(), f"a{n}", f"u{n}", order_id=n, total=59.9)
        for n, kind in enumerate(kinds)
    ]
    if format == "snowplow":
        rules = (EXAMPLES / "snowplow.toml").read_text().replace("snowplow.enriched", "shop.events")
        return Source([_snowplow(json.loads(each)) for each in events], rules, lambda line: line.decode().split("\t"))
    rules = (EXAMPLES / "segment.toml").read_text().replace("\ntopic =", f'\nformat = "{format}"\ntopic =')
    if format == "json":
        return Source(events, rules, Decoder().decode)
    client = SchemaRegistryClient({"url": registry.url})
    if format == "avro":
        write = AvroSerializer(client, json.dumps(_avro_type("Event", _FULLEST)), conf=_BY_TOPIC)
        read, values = AvroDeserializer(client, conf=_BY_TOPIC), map(json.loads, events)
    else:
        pool = descriptor_pool.DescriptorPool()
        pool.Add(FileDescriptorProto(name="event.proto", syntax="proto3", message_type=[_message("Event", _FULLEST)]))
        kind = message_factory.GetMessageClass(pool.FindMessageTypeByName("Event"))
        write, read = ProtobufSerializer(kind, client, _BY_TOPIC), ProtobufDeserializer(kind, _BY_TOPIC)
        values = (json_format.Parse(each, kind()) for each in events)
    return Source([write(each, _CONTEXT) for each in values], rules, lambda value: read(value, _CONTEXT))


def _avro_type(name, example):
    if isinstance(example, list):
        return {"type": "array", "items": _avro_type(name, example[0])}
    if not isinstance(example, dict):
        return _TYPES[type(example)][0]
    fields = [{"name": key, "type": ["null", _avro_type(key, each)], "default": None} for key, each in example.items()]
    return {"type": "record", "name": name.title(), "fields": fields}


def _message(name, example):
    message = DescriptorProto(name=name)
    for number, (key, value) in enumerate(example.items(), 1):
        field = message.field.add(name=key, number=number)
        if isinstance(value, list):
            field.label, value = FieldDescriptorProto.LABEL_REPEATED, value[0]
        if isinstance(value, dict):
            field.type_name = key.title()
            message.nested_type.append(_message(key.title(), value))
        else:
            field.type = getattr(FieldDescriptorProto, f"TYPE_{_TYPES[type(value)][1]}")
    return message


def _snowplow(event):
    """A page view, or an action of the e-commerce plugin with its entities."""

    def described(name, data):
        return {"schema": f"iglu:com.snowplowanalytics.snowplow.ecommerce/{name}/jsonschema/1-0-0", "data": data}

    context, total = event["context"], event["properties"].get("total")
    entities = [described("product", each) for each in event["properties"]["products"]]
    cells = dict.fromkeys(("collector_tstamp", "derived_tstamp"), iso(now())[:-1].replace("T", " "))
    cells |= {"event": "page_view", "event_id": event["messageId"], "useragent": context["userAgent"]}
    cells |= {"user_id": event["userId"], "domain_userid": event["anonymousId"], "page_url": context["page"]["url"]}
    if "event" in event:
        action = {"Order Completed": "transaction", "Order Refunded": "refund"}.get(event["event"], "product_view")
        amounts = {"transaction_id": event["messageId"], "revenue": total, "refund_amount": total}
        entities += [described(action, amounts)] if total else []
        data = described("snowplow_ecommerce_action", {"type": action})
        cells |= {"event": "unstruct", "unstruct_event": json.dumps({"data": data})}
    cells["contexts"] = json.dumps({"data": entities})
    return "\t".join(cells.get(name) or "" for name in COLUMNS).encode()

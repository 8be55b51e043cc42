"""The /v1 routes."""

from typing import Annotated

import msgspec

from stream.client.connection import Connection, confirm, confirmed
from stream.client.records import Event, decision_record, each
from stream.events import wire
from stream.events.wire import Alias, Conversion, Id, Impression, Visitor
from stream.experiment.file import Layout
from stream.worker.http import MAX_BATCH, Refusal, Reply, Request, encode, next_turn, parse
from stream.worker.meter import Meter
from stream.worker.sender import Sender


class DecideRequest(msgspec.Struct, forbid_unknown_fields=True):
    """Asks which layout to show. Unknown fields are refused, since a misspelt `visitor` would go unnoticed."""

    experiment: str
    visitor: Visitor = None
    context: dict[str, str | float | int | bool | None] | None = None
    exclude: dict[str, list[str]] | None = None
    record: bool | None = None
    id: Id | None = None
    force: Annotated[Layout | None, msgspec.Meta(description="Variants to show. Nothing is learned from it.")] = None
    token: Annotated[str | None, msgspec.Meta(description="From their last decision, to keep their page.")] = None


class Accepted(msgspec.Struct):
    """Kafka has this many events."""

    accepted: int


_DECIDE = msgspec.json.Decoder(DecideRequest)
_IMPRESSION = msgspec.json.Decoder(Impression)
_CONVERSION = msgspec.json.Decoder(Conversion)
_ALIAS = msgspec.json.Decoder(Alias)
_LIST = msgspec.json.Decoder(list[msgspec.Raw])


class Api:
    def __init__(self, connection: Connection, meter: Meter) -> None:
        self._connection, self._meter, self._sender = connection, meter, Sender(connection, meter)

    async def decide(self, request: Request) -> Reply:
        asked = parse(request.body, _DECIDE)
        policy = self._connection.policy(asked.experiment)
        await next_turn()
        decision = policy.decide(
            asked.visitor, asked.context, asked.exclude, asked.id, force=asked.force, token=asked.token
        )
        await next_turn()
        if asked.record:
            record = decision_record(decision, policy.snapshot, asked.visitor, asked.context)
            decision.recorded = confirmed(await self._sender.send(Impression, [record], brief=True))
        self._meter.decided(asked.experiment, decision)
        return Reply(200, encode(decision))

    async def impressions(self, request: Request) -> Reply:
        return await self._emit(Impression, _IMPRESSION, request.body)

    async def conversions(self, request: Request) -> Reply:
        return await self._emit(Conversion, _CONVERSION, request.body)

    async def aliases(self, request: Request) -> Reply:
        return await self._emit(Alias, _ALIAS, request.body)

    async def _emit(self, kind: type[Event], decoder: "msgspec.json.Decoder[Event]", body: bytes) -> Reply:
        connection = self._connection
        if body.lstrip().startswith(b"["):
            events = parse(body, _LIST)
            if len(events) > MAX_BATCH:
                raise Refusal(413, f"body: {len(events):,} events; send at most {MAX_BATCH:,} at a time")
            records = each(events, lambda text: connection.record(wire.parse(bytes(text), decoder)))
        else:
            records = [connection.record(parse(body, decoder))]
        if records:
            confirm(await self._sender.send(kind, records, brief=False))
        return Reply(200, encode(Accepted(len(records))))

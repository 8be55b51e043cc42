"""Lets concurrent requests share a trip to Kafka."""

import asyncio

from stream.client.connection import WAIT_SECONDS, Connection, confirmed
from stream.events.wire import AnyEvent
from stream.kafka.emit import Receipt
from stream.worker.meter import Meter

_BatchKey = tuple[type[AnyEvent], bool]  # the kind of event, and whether its wait is brief


class Sender:
    """Records that come in one turn of the event loop go as one batch, with one timer and one wake-up."""

    def __init__(self, connection: Connection, meter: Meter) -> None:
        self._connection, self._meter = connection, meter
        self._pending: dict[_BatchKey, tuple[list[bytes], asyncio.Future[Receipt]]] = {}

    def send(self, kind: type[AnyEvent], records: list[bytes], *, brief: bool) -> asyncio.Future[Receipt]:
        """Gives the receipt when Kafka has answered or the time is up. A decision's wait is `brief`."""
        key = (kind, brief)
        if key not in self._pending:
            loop = asyncio.get_running_loop()
            self._pending[key] = ([], loop.create_future())
            loop.call_soon(self._flush, key)
        batch, ended = self._pending[key]
        batch.extend(records)
        return ended

    def _flush(self, key: _BatchKey) -> None:
        (kind, brief), (batch, ended) = key, self._pending.pop(key)
        loop, receipt, count = ended.get_loop(), self._connection.send(kind, batch), len(batch)

        def end() -> None:
            timer.cancel()
            if not ended.done():
                self._meter.sent(kind.__name__.lower(), count, acknowledged=confirmed(receipt))
                ended.set_result(receipt)

        timer = loop.call_later(self._connection.emitter.wait_limit_seconds() if brief else WAIT_SECONDS, end)
        receipt.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(end))

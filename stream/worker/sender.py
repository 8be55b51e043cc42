"""Lets concurrent requests share a trip to Kafka."""

import asyncio

from stream.client.connection import WAIT_SECONDS, Connection, confirmed
from stream.events.wire import Conversion, Impression
from stream.kafka.emit import Receipt
from stream.worker.meter import Meter

_Lane = tuple[type[Impression | Conversion], bool]


class Sender:
    """Records that come in one turn of the event loop go as one batch, with one timer and one wake-up."""

    def __init__(self, connection: Connection, meter: Meter) -> None:
        self._connection, self._meter = connection, meter
        self._gathering: dict[_Lane, tuple[list[bytes], asyncio.Future[Receipt]]] = {}

    def send(
        self, kind: type[Impression | Conversion], records: list[bytes], *, brief: bool
    ) -> asyncio.Future[Receipt]:
        """Gives the receipt when Kafka has answered or the time is up. A decision's wait is `brief`."""
        lane = (kind, brief)
        if lane not in self._gathering:
            loop = asyncio.get_running_loop()
            self._gathering[lane] = ([], loop.create_future())
            loop.call_soon(self._flush, lane)
        batch, ended = self._gathering[lane]
        batch.extend(records)
        return ended

    def _flush(self, lane: _Lane) -> None:
        (kind, brief), (batch, ended) = lane, self._gathering.pop(lane)
        loop, receipt, count = ended.get_loop(), self._connection.send(kind, batch), len(batch)

        def end() -> None:
            timer.cancel()
            if not ended.done():
                self._meter.sent(kind.__name__.lower(), count, acknowledged=confirmed(receipt))
                ended.set_result(receipt)

        timer = loop.call_later(self._connection.emitter.patience() if brief else WAIT_SECONDS, end)
        receipt.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(end))

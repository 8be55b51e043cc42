"""Shows a model the trials whose window is open, working out only what it asks for."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
from msgspec.structs import replace

from stream.learn.delays import DelayModel, converted_by, pieces_until
from stream.model.capping import as_orders
from stream.records.trials import Trials


class OpenWindows:
    """An `Early`. `counted` reads the open trials that count."""

    def __init__(
        self,
        counted: Callable[[], Iterable[Trials]],
        watermark_ms: int,
        delays: DelayModel,
        signal_delays: Mapping[int, DelayModel],
    ) -> None:
        self._counted, self._watermark_ms = counted, watermark_ms
        self._delays, self._signal_delays = delays, signal_delays

    def cells(self, signal: int | None = None) -> Trials:
        if signal is None:
            return self._delays.early(self._counted, self._watermark_ms)
        delays = self._signal_delays[signal]
        return delays.early(lambda: (trials.of_metric(signal) for trials in self._counted()), self._watermark_ms)

    def of_orders(self) -> "OpenWindows":
        return OpenWindows(
            lambda: map(as_orders, self._counted()), self._watermark_ms, self._delays, self._signal_delays
        )

    def trials(self) -> Iterator[Trials]:
        for piece in pieces_until(self._counted(), self._watermark_ms):
            converted, value, metrics = converted_by(piece, self._watermark_ms), piece.value, piece.metrics
            if value is not None:
                value = np.where(converted == (piece.conversions > 0), value, 0.0)
            if metrics is not None and piece.metric_delay_ms is not None:
                ahead = piece.time_ms[:, None] + piece.metric_delay_ms > self._watermark_ms
                metrics = metrics & ~(ahead @ (1 << np.arange(ahead.shape[1]))).astype(metrics.dtype)
            yield replace(piece, conversions=piece.conversions * converted, value=value, metrics=metrics)

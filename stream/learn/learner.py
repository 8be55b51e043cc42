"""The learner for one experiment, with no broker and no clock."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

import msgspec

from stream.errors import InputError
from stream.events.arrays import Conversions, Impressions
from stream.events.wire import MAX_TIME_MS, MIN_TIME_MS, Conversion, Impression
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment, ModelSettings
from stream.experiment.revisions import Action, Apply, Command, Import, Ship
from stream.learn.engine import Engine
from stream.records.counts import Counts
from stream.records.snapshot import Snapshot
from stream.records.trials import Trials

_BATCH = 20_000


class Learner:
    def __init__(self, experiment: Experiment) -> None:
        if not isinstance(experiment, Experiment):
            raise InputError("experiment: give an Experiment, such as Experiment.load(path)")
        self._engine = Engine()
        self._name = experiment.name
        self._run(Apply(experiment))

    @property
    def counts(self) -> Counts:
        return self._engine.counts(self._name)

    @property
    def catalog(self) -> Catalog:
        return self._engine.studies[self._name].definition.catalog

    def add(self, impressions: Iterable[bytes | None] = (), conversions: Iterable[bytes | None] = ()) -> list[str]:
        """Takes records as they are on the topics. Bad ones are counted, and the reasons returned."""
        reasons = []
        for records, add in ((impressions, self._engine.add_impressions), (conversions, self._engine.add_conversions)):
            for batch in _batches(records):
                reasons += [str(error) for _, error in sorted(add(batch).rejected.items())]
        return reasons

    def add_decoded(self, impressions: Impressions | None = None, conversions: Conversions | None = None) -> None:
        """As `add`, for events that are arrays already. Keys must be well-mixed hashes."""
        self._engine.add_decoded(impressions, conversions)

    def advance(self, watermark_ms: int) -> None:
        """Settles every window that this watermark is beyond. An earlier one than before does nothing."""
        if MIN_TIME_MS // 1000 <= watermark_ms < MIN_TIME_MS:
            raise InputError("watermark_ms: looks like epoch seconds; give epoch milliseconds")
        self._engine.advance(int(min(watermark_ms, 10 * MAX_TIME_MS)))

    def snapshot(self) -> Snapshot:
        return self._engine.snapshots([self._name])[0]

    def apply(self, experiment: Experiment) -> list[str]:
        """Moves to an edited experiment, keeping what was learned. Returns the changes, or raises InputError."""
        if experiment.name != self._name:
            raise InputError(f"name: this learner has {self._name!r}; make another for {experiment.name!r}")
        return self._run(Apply(experiment))

    def ship(self, layout: Mapping[str, str] | None) -> None:
        """Pins later snapshots to this layout. None undoes that."""
        self._run(Ship(None if layout is None else dict(layout)))

    def warm_start(self, tallies: Trials) -> bool:
        """Folds in a past test, unless it was folded in before."""
        if not isinstance(tallies, Trials):
            raise InputError("tallies: give stream.read_table(path, learner.catalog)")
        table = tallies.without_arms()
        command = Command(self._name, Import(table.digest(self.catalog), self.catalog))
        return bool(self._engine.run(command, table=lambda: table))

    def _run(self, action: Action) -> list[str]:
        return self._engine.run(Command(self._name, action))


def _batches(records: Iterable[bytes | None]) -> Iterator[list[bytes | None]]:
    if isinstance(records, bytes | str | Mapping):
        raise InputError("pass a list of records, not one record")
    remaining = iter(records or ())
    while batch := list(islice(remaining, _BATCH)):
        if isinstance(batch[0], Mapping):
            raise InputError("records are JSON, as on the topics; pass json.dumps(event).encode()")
        yield batch


def warm_up() -> None:
    """Compiles or loads every kernel, so that no transaction waits for that."""
    time_ms = MAX_TIME_MS // 10
    events = [Impression(id=n, experiment="warm", time=time_ms, layout={"slot": "ab"[n % 2]}) for n in range(2100)]
    for preset in ("adaptive", "paper"):
        learner = Learner(Experiment(name="warm", window="1s", slots={"slot": ["a", "b"]}, model=ModelSettings(preset)))
        learner.add(map(msgspec.json.encode, events), [msgspec.json.encode(Conversion(impression=0, time=time_ms))])
        for watermark_ms in (time_ms + 500, MAX_TIME_MS):
            learner.advance(watermark_ms)
            learner.snapshot()

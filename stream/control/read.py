"""What the learners have published."""

import logging
from collections import deque

from stream.errors import FormatError, UnknownExperiment, suggest
from stream.kafka.connect import reach
from stream.kafka.log import Log, key_of, latest
from stream.kafka.settings import Settings
from stream.records.snapshot import Origin, Snapshot, read_record
from stream.records.trials import Trials

logger = logging.getLogger(__name__)

_CANDIDATES = 4  # for each experiment: should its last record be bad, one just before may be good


def read_published(settings: Settings) -> dict[str, tuple[Origin, Snapshot | None]]:
    """The latest good record of each experiment. Its snapshot is None if it was deleted."""
    candidates: dict[str, deque[bytes | None]] = {}
    with Log(settings, settings.snapshots) as log:
        for message in log.to_end():
            candidates.setdefault(key_of(message), deque(maxlen=_CANDIDATES)).append(message.value())
    published: dict[str, tuple[Origin, Snapshot | None]] = {}
    for key, record in ((key, record) for key, records in candidates.items() for record in records):
        try:
            origin, snapshot = read_record(record)
        except FormatError as error:
            logger.warning("skipped a snapshot of %r: %s", key[:100], error)
            continue
        if origin.name not in published or origin.follows(published[origin.name][0]):
            published[origin.name] = origin, snapshot
    return published


def read_experiments(settings: Settings) -> dict[str, Snapshot]:
    reach(settings)
    return {name: snapshot for name, (_, snapshot) in sorted(read_published(settings).items()) if snapshot}


def read_experiment(settings: Settings, name: str) -> Snapshot:
    snapshots = read_experiments(settings)
    if name not in snapshots:
        others = f"; {suggest(name, snapshots)}" if snapshots else ""
        raise UnknownExperiment(
            f"no snapshot of {name!r}: once it is applied, `mvt-stream learn` publishes one{others}"
        )
    return snapshots[name]


def read_tallies(settings: Settings, snapshot: Snapshot) -> Trials:
    """Every settled and imported outcome since the experiment was started or reset."""
    sizes = [len(column.values) for column in snapshot.catalog.columns]
    pages = latest(settings, settings.tallies, tally_key(snapshot.origin.name, snapshot.origin.era))
    tallies = Trials.merged([Trials.empty(len(sizes)), *map(Trials.from_bytes, pages.values())])
    if tallies.codes.shape[1] > len(sizes) or (tallies.codes > sizes).any():
        raise UnknownExperiment(f"{snapshot.origin.name!r} was edited while it was being read; try again")
    return tallies


def tally_key(name: str, era: str, page: int | str = "") -> str:
    return f"{name}/{era}/{page}"

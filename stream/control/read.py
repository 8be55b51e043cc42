"""What the learners have published."""

import logging

from stream.errors import UnknownExperiment, suggest
from stream.kafka.cluster import reach
from stream.kafka.log import Log, latest
from stream.kafka.settings import Settings
from stream.records.latest import LatestSnapshots
from stream.records.snapshot import Origin, Snapshot
from stream.records.trials import Trials

logger = logging.getLogger(__name__)


def read_published(settings: Settings) -> dict[str, tuple[Origin, Snapshot | None]]:
    """The latest good record of each experiment. Its snapshot is None if it was deleted."""
    snapshots = LatestSnapshots(lambda snapshot: snapshot)
    with Log(settings, settings.snapshots) as log:
        for message in log.to_end():
            snapshots.add(message.value())
    published, skipped = snapshots.take()
    for (reason, detail), count in skipped.items():
        if reason == "unreadable":
            logger.warning("skipped %d of the snapshots: %s", count, detail)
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

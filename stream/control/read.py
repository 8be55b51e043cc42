"""What the learners have published: snapshots, and the trials that those name."""

import logging
from collections.abc import Generator, Iterator, Sequence
from itertools import chain
from typing import TypeAlias

from msgspec.structs import replace

from stream.analysis.tallies import Tallies
from stream.control.history import History
from stream.errors import FormatError, UnknownExperiment, suggest
from stream.kafka.addressed import Fetcher, MissingRecord
from stream.kafka.cluster import reach
from stream.kafka.log import Log, key_of, latest
from stream.kafka.settings import Settings
from stream.records.latest import latest_snapshots
from stream.records.pages import Page, read_tallies, tallies_prefix
from stream.records.snapshot import Origin, Snapshot
from stream.records.trial_index import Address, TrialIndex, key_of_record, page_records
from stream.records.trials import Trials

Recent: TypeAlias = dict[int, list[tuple[int, bytes]]]  # the newest pages of a record, by how many rows were skipped

_SUMMED_ROWS = 200_000

logger = logging.getLogger(__name__)


def read_published(settings: Settings, only: str | None = None) -> dict[str, tuple[Origin, Snapshot | None]]:
    """The latest good record of each experiment, or `only` of one. Its snapshot is None if it was deleted."""
    with Log(settings, settings.snapshots) as log:
        records = (message.value() for message in log.to_end() if only is None or key_of(message) == only)
        published, skipped = latest_snapshots(records)
    for (reason, detail), count in skipped.items():
        if reason == "unreadable":
            logger.warning("skipped %d of the snapshots: %s", count, detail)
    return published


def published_snapshot(settings: Settings, name: str) -> Snapshot | None:
    """As its learner left it."""
    return read_published(settings, name).get(name, (None, None))[1]


def read_experiments(settings: Settings, only: str | None = None) -> dict[str, Snapshot]:
    """As workers serve them, so with the controls that their learners have yet to run."""
    history, published = History(reach(settings)), sorted(read_published(settings, only).items())
    history.refresh()
    return {name: served for name, (_, snapshot) in published if snapshot and (served := history.as_served(snapshot))}


def read_experiment(settings: Settings, name: str) -> Snapshot:
    snapshots = read_experiments(settings, name) or read_experiments(settings)  # the others only for the error
    if name not in snapshots:
        others = f"; {suggest(name, snapshots)}" if snapshots else ""
        raise UnknownExperiment(
            f"no snapshot of {name!r}: once it is applied, `mvt-stream learn` publishes one{others}"
        )
    return snapshots[name]


def read_trials(settings: Settings, snapshot: Snapshot, recent: Recent | None = None) -> Iterator[Trials]:
    """The trials that count, as of this snapshot, a page at a time. Raises FormatError if any are gone.

    To read them more than once, pass the same dict as `recent`. It keeps the pages that the learner will soon delete.
    """
    from stream.learn.selection import counted_trials

    if snapshot.trials is None:
        yield _tallies_of_first_release(settings, snapshot)
        return
    pages = read_pages(settings, snapshot, recent=recent)
    for trials in counted_trials(pages, snapshot.trials.ignored, snapshot.trials.outages):
        yield in_catalog(trials, snapshot)


def in_catalog(trials: Trials, snapshot: Snapshot) -> Trials:
    """Stored trials, coded as the snapshot's catalog codes them."""
    return trials.with_codes(snapshot.catalog.padded(trials.codes))


def read_summed(settings: Settings, snapshot: Snapshot) -> Trials:
    """By hour, arm, layout and context alone."""
    pages = (replace(trials, snapshot=None) for trials in read_trials(settings, snapshot))
    return Tallies.of(pages, len(snapshot.catalog.columns)).rows


def read_sums(settings: Settings, snapshot: Snapshot) -> Iterator[Trials]:
    """The trials, summed. With number or text keys most rows may differ, so they come in parts, each summed alone."""
    if not snapshot.catalog.bins:
        yield read_summed(settings, snapshot)
        return
    held: list[Trials] = []
    for page in read_trials(settings, snapshot):
        held.append(page.by_period())
        if sum(map(len, held)) > _SUMMED_ROWS:
            yield Trials.merged(held)
            held = []
    if held:
        yield Trials.merged(held)


def read_pages(
    settings: Settings, snapshot: Snapshot, skip: int = 0, recent: Recent | None = None
) -> Generator[Page, None, None]:
    """The snapshot's record of trials as it is stored, after its first `skip` rows."""
    name, index = snapshot.origin.name, snapshot.trials.index if snapshot.trials else TrialIndex()
    with Fetcher(settings, settings.trials) as fetcher:

        def fetch(addresses: Sequence[Address]) -> Iterator[bytes]:
            return (fetcher.fetch(address.offset, key_of_record(name, address.id)) for address in addresses)

        try:
            # The recent ones first, since the learner will soon merge and delete them.
            sealed_rows = sum(address.rows for address in index.sealed)
            recent = {} if recent is None else recent
            if skip not in recent:
                recent[skip] = list(page_records(index.recent, fetch, max(0, skip - sealed_rows)))
            for before, data in chain(page_records(index.sealed, fetch, skip), recent[skip]):
                yield Page.from_bytes(data).after(before)
        except MissingRecord as error:
            raise FormatError(
                f"trials of {name!r} are missing: {error}. Try again; if the topic was deleted or cut, "
                f"only `mvt-stream reset {name}` gives it a whole record again"
            ) from None


def _tallies_of_first_release(settings: Settings, snapshot: Snapshot) -> Trials:
    name, sizes = snapshot.origin.name, snapshot.catalog.sizes
    records = latest(settings, settings.tallies, tallies_prefix(name, snapshot.origin.era))
    tallies = Trials.merged([Trials.empty(len(sizes)), *map(read_tallies, records.values())])
    if tallies.codes.shape[1] > len(sizes) or (tallies.codes > sizes).any():
        raise UnknownExperiment(f"{name!r} was edited while it was being read; try again")
    if (missing := snapshot.counts.tallied - int(tallies.impressions.sum())) > 0:
        raise FormatError(f"{missing:,} trials of {name!r} are missing from {settings.tallies}; was the topic deleted?")
    return tallies

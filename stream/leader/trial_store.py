"""Keeps each experiment's record of trials in the trials topic.

Every commit must store its trials, however few, but a page for each second would be large and slow to read. So small
pages are merged: sixteen of one level become one of the next, until there are enough trials to seal a page for good.
The pages that were merged are deleted with the next snapshot, which is the first that no longer names them.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from stream.errors import FormatError, Unavailable
from stream.kafka.addressed import Fetcher
from stream.kafka.writer import Delivery, Writer
from stream.records.checkpoint import ExperimentState
from stream.records.pages import Page
from stream.records.trial_index import (
    UNWRITTEN,
    Address,
    TrialIndex,
    directory_record,
    key_of_record,
    page_records,
    read_directory,
)
from stream.records.trials import Trials

log = logging.getLogger(__name__)

SEALED_ROWS = 8_192
MERGED_PAGES = 16
DIRECTORY_SIZE = 64


class KafkaTrialLog:
    """One experiment's. It keeps its index in the experiment's state up to date as it writes."""

    def __init__(self, state: ExperimentState, fetcher: Fetcher) -> None:
        self._state, self._fetcher, self._name = state, fetcher, state.definition.experiment.name
        self.rows = state.index.rows
        self.changed = False
        self._sealed = [*state.index.sealed, *state.index.recent]  # an earlier leader's small pages stay as they are
        self._recent: list[tuple[Address, int]] = []  # each with its level
        self._fresh: list[Page] = []  # not yet given an address
        self._held: dict[int, bytes] = {}  # by id, the records that are recent or unwritten

    def append(self, page: Page) -> None:
        self.rows, self.changed = self.rows + len(page.trials), True
        if page.table or not len(page.trials):  # these are never merged with others
            self._seal_recent()
            self._sealed += map(self._hold, page.parts())
            return
        self._fresh.append(page)
        if self._unsealed_rows() >= SEALED_ROWS:
            self._seal_recent()

    def link(self, pages: Sequence[Address]) -> None:
        """Appends pages that are in the topic already."""
        self._seal_recent()
        self._sealed += pages
        self.rows, self.changed = self.rows + sum(address.rows for address in pages), True

    def pages(self, position: int) -> Iterator[Page]:
        self._address_fresh()
        for skip, data in page_records(self._addresses(), self._fetch, position):
            yield Page.from_bytes(data).after(skip)

    def index(self) -> TrialIndex:
        return self._state.index

    def write(self, put: Callable[[str, bytes], Delivery]) -> Iterator[None]:
        """Puts what is new. It yields whenever it needs offsets: flush the writer, then go on."""
        self._address_fresh()
        while unwritten := self._unwritten() or self._fill_directories():
            deliveries = {id: put(key_of_record(self._name, id), self._held[id]) for id in unwritten}
            yield
            self._note_offsets(deliveries)
        self._state.index = TrialIndex(tuple(self._sealed), tuple(address for address, _ in self._recent))
        self.changed = False

    def take_superseded(self) -> list[str]:
        """The keys of the pages that have been merged into others."""
        ids, self._state.superseded = self._state.superseded, []
        return [key_of_record(self._name, id) for id in ids]

    def all_keys(self) -> list[str]:
        """Of every record that it has written, as far as they can be found."""
        keys, addresses = self.take_superseded(), self._addresses()
        while addresses:
            address = addresses.pop()
            keys += [key_of_record(self._name, address.id)] if address.offset != UNWRITTEN else []
            try:
                addresses += read_directory(*self._fetch([address])) if address.depth else ()
            except FormatError as error:
                log.warning("%s: some of its trials cannot be found, to delete them: %s", self._name, error)
        return keys

    def _addresses(self) -> list[Address]:
        return [*self._sealed, *(address for address, _ in self._recent)]

    def _unwritten(self) -> list[int]:
        return [address.id for address in self._addresses() if address.offset == UNWRITTEN]

    def _unsealed_rows(self) -> int:
        return sum(address.rows for address, _ in self._recent) + sum(len(page.trials) for page in self._fresh)

    def _address_fresh(self) -> None:
        """Makes one recent page of the fresh ones, and of each full set of recent ones below it."""
        if self._fresh:
            level, kept = 0, len(self._recent)
            while kept >= MERGED_PAGES - 1 and self._recent[kept - MERGED_PAGES + 1][1] == level:
                level, kept = level + 1, kept - MERGED_PAGES + 1
            page = self._merge_from(kept)
            self._recent += [(self._hold(part), level) for part in page.parts()]

    def _seal_recent(self) -> None:
        if self._fresh or self._recent:
            self._sealed += map(self._hold, self._merge_from(0).parts())

    def _merge_from(self, first: int) -> Page:
        """Takes the recent pages from this one on, and the fresh ones, out of the log."""
        taken = [address for address, _ in self._recent[first:]]
        pages = [*(Page.from_bytes(self._held.pop(address.id)) for address in taken), *self._fresh]
        self._state.superseded += [address.id for address in taken if address.offset != UNWRITTEN]
        self._recent, self._fresh = self._recent[:first], []
        return (
            pages[0] if len(pages) == 1 else Page(Trials.concatenated([page.trials for page in pages]), pages[0].sizes)
        )

    def _hold(self, page: Page) -> Address:
        address = Address.new(len(page.trials))
        self._held[address.id] = page.to_bytes()
        return address

    def _note_offsets(self, deliveries: dict[int, Delivery]) -> None:
        def written(address: Address) -> Address:
            if address.id in deliveries and deliveries[address.id].offset < 0:
                raise Unavailable(f"Kafka did not take the trials of {self._name!r}")
            return replace(address, offset=deliveries[address.id].offset) if address.id in deliveries else address

        self._sealed = list(map(written, self._sealed))
        self._recent = [(written(address), level) for address, level in self._recent]
        self._held = {address.id: self._held[address.id] for address, _ in self._recent}

    def _fill_directories(self) -> list[int]:
        """Moves full sets of addresses into new directories, and returns their ids. The list is deepest first."""
        depths = [address.depth for address in self._sealed]
        if full := [depth for depth in set(depths) if depths.count(depth) >= DIRECTORY_SIZE]:
            depth = min(full)
            first, directories = depths.index(depth), []
            end = first + depths.count(depth) // DIRECTORY_SIZE * DIRECTORY_SIZE
            for start in range(first, end, DIRECTORY_SIZE):
                members = self._sealed[start : start + DIRECTORY_SIZE]
                directories.append(Address.new(sum(address.rows for address in members), depth + 1))
                self._held[directories[-1].id] = directory_record(members)
            self._sealed[first:end] = directories
        return self._unwritten()

    def _fetch(self, addresses: Sequence[Address]) -> Iterator[bytes]:
        for address in addresses:
            held = self._held.get(address.id)
            yield held or self._fetcher.fetch(address.offset, key_of_record(self._name, address.id))


class TrialStore:
    def __init__(self, fetcher: Fetcher, topic: str) -> None:
        self._fetcher, self._topic = fetcher, topic
        self._doomed: list[str] = []

    def open(self, state: ExperimentState) -> KafkaTrialLog:
        return KafkaTrialLog(state, self._fetcher)

    def delete_later(self, keys: Iterable[str]) -> None:
        self._doomed += keys

    def write(self, writer: Writer, logs: Iterable[KafkaTrialLog]) -> None:
        """Adds these logs' new pages to the open transaction. All wait for their offsets together."""
        writing = [each.write(partial(writer.put_tracked, self._topic)) for each in logs if each.changed]
        finished = object()
        while writing := [each for each in writing if next(each, finished) is not finished]:
            writer.flush()

    def write_deletions(self, writer: Writer) -> None:
        for key in self._doomed:
            writer.put(self._topic, key, None)
        self._doomed = []

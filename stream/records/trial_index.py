"""Where one experiment's trials lie in the trials topic, which all experiments share.

A reader goes straight to the offsets that the index names, so it does not scan other experiments' pages. The index
stays small however many trials there are, because older addresses are moved into directories, which are records of
the same topic.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import TypeAlias

import msgspec

from stream.records.envelope import read, seal

UNWRITTEN = -1  # in place of an offset


class Address(msgspec.Struct, frozen=True, array_like=True):
    id: int  # random; the record's key is made from it
    offset: int
    rows: int  # of trials, in it or under it
    depth: int = 0  # 0 for a page, 1 for a directory of pages, 2 for a directory of those

    @classmethod
    def new(cls, rows: int, depth: int = 0) -> "Address":
        return cls(secrets.randbits(63), UNWRITTEN, rows, depth)


class TrialIndex(msgspec.Struct, frozen=True):
    """The record of trials is `sealed` and then `recent`, in order."""

    sealed: tuple[Address, ...] = ()
    recent: tuple[Address, ...] = ()  # small pages, which will be merged into a larger one and then deleted

    @property
    def rows(self) -> int:
        return sum(address.rows for address in (*self.sealed, *self.recent))


Fetch: TypeAlias = Callable[[Sequence[Address]], Iterable[bytes]]  # the records at these addresses, in order


def key_of_record(name: str, id: int) -> str:
    return f"{name}/{id:x}"


def directory_record(addresses: Sequence[Address]) -> bytes:
    return seal("trials", 1, addresses)


def read_directory(data: bytes) -> list[Address]:
    return read("trials", data, list[Address])


def page_records(addresses: Sequence[Address], fetch: Fetch, skip: int = 0) -> Iterator[tuple[int, bytes]]:
    """The pages under these addresses that reach beyond the first `skip` rows.

    Each comes with how many of its own rows lie before that point. An empty page at the point itself is included.
    """
    wanted = []
    for address in addresses:
        if address.rows > skip or not skip or (address.rows == skip and address.depth):
            wanted.append((skip, address))
        skip = max(0, skip - address.rows)
    for is_directory, run in groupby(wanted, lambda pair: pair[1].depth > 0):
        skips, alike = zip(*run, strict=True)
        if is_directory:
            for own_skip, address in zip(skips, alike, strict=True):
                (data,) = fetch([address])
                yield from page_records(read_directory(data), fetch, own_skip)
        else:
            yield from zip(skips, fetch(alike), strict=True)

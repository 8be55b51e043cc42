"""Which visitor ids are one person, and when.

An alias links two ids. A link holds for a trial if it is dated by the end of the trial's window, and at most WEEKS
whole weeks before the trial. A person is all the ids that such links join, in either direction and through any chain.

1. Of one pair's aliases in one week, only the earliest does anything. It makes a link, or renews theirs.
2. If an alias would give a person more than MAX_IDS ids, they are a crowd, and the id in it with the most links is
   taken to be shared, like a library's computer. Its links are cut, for the trials whose windows have not ended.
3. An alias is refused if one of its ids was found shared within WEEKS weeks, or if it would still make a crowd.

Rules 2 and 3 depend on which aliases came before. So aliases are decided in order of time, once their grace is over.
That is before any trial that they bear on can settle. Until then, one that looks acceptable is used provisionally, so
that open trials convert without delay.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stream.arrays import Array, Flags, Hashes, Ints
from stream.events.arrays import Aliases
from stream.hashing import extend_hash
from stream.jit import inlined, kernel
from stream.join.remembered import WEEK_MS, Remembered, oldest_in_force_ms, push, week_of
from stream.join.rows import NEVER, bucket_of, distinct
from stream.records.checkpoint import AliasesState
from stream.records.visitors import LINK

MAX_IDS = 20

# A row (records/visitors.py has its layout) holds:
#   low, high  the keys of the two ids. A row in the state SHARED_ID has that id's in both
#   time_ms    the time of the alias that made or last renewed it
#   from_ms    it holds for windows that end at or after this,
#   cut_ms     and before this
#   state      one of these. DOUBTFUL and PROVISIONAL rows are undecided, and only the last two states link anybody
_STATES: Any = np.arange(6)  # not Python integers, for each of which numba would compile a kernel anew
REPLACED, REFUSED, SHARED_ID, DOUBTFUL, PROVISIONAL, LINKED = _STATES
_ANY = REPLACED - 1

_BY_PAIR, _BY_LOW, _BY_HIGH = range(3)  # a row's chains. Entry 3 * row + chain stands for it on that chain


class People(NamedTuple):
    """Some keys, grouped by the links that might hold for any trial. A group is named by its least key."""

    keys: Hashes  # in order
    group: Hashes  # for each key
    member: Ints  # for each key, its number within its group
    link_group: Hashes  # for each link, in order
    links: Ints  # for each link: its two members, its time, `from_ms` and `cut_ms`

    @classmethod
    def apart(cls, keys: Hashes) -> "People":
        return cls(keys, keys, np.zeros(len(keys), np.int64), keys[:0], np.zeros((0, 5), np.int64))

    def of(self, keys: Hashes) -> tuple[Hashes, Ints]:
        """The group and the member of each of these keys."""
        if not len(self.links):
            return keys, np.zeros(len(keys), np.int64)
        places = np.searchsorted(self.keys, keys)
        return self.group[places], self.member[places]

    def others(self, keys: Hashes) -> tuple[Ints, Hashes]:
        """Every other key in the group of each of these, with the place of the one that it is for."""
        order, groups = np.argsort(self.group), self.of(keys)[0]
        first, end = (np.searchsorted(self.group[order], groups, side) for side in ("left", "right"))
        source = np.repeat(np.arange(len(keys)), end - first)
        found = self.keys[order[first[source] + np.arange(len(source)) - np.searchsorted(source, source)]]
        other = found != keys[source]
        return source[other], found[other]


class Links(Remembered):
    def __init__(self, state: AliasesState, note: Callable[[Array], None]) -> None:
        super().__init__(LINK, 3, state.table, note)
        self._counts = state
        self._undecided = np.zeros(0, np.int64)

    def add(self, batch: Aliases, open_from_ms: int) -> Hashes:
        """Returns keys whose links changed. No window that ended before `open_from_ms` is still open."""
        self._make_room(len(batch.time_ms))
        recent, first = self._recent(batch.time_ms), self.size
        new = np.zeros(len(recent), LINK)
        new["low"], new["high"] = np.minimum(batch.visitor, batch.alias), np.maximum(batch.visitor, batch.alias)
        new["time_ms"], new["from_ms"], new["cut_ms"] = batch.time_ms, np.maximum(batch.time_ms, open_from_ms), NEVER
        changed = np.empty(len(new), np.int64)
        self.size, count = _add(*self._table(), first, new[recent], MAX_IDS, changed)
        self._undecided = np.concatenate([self._undecided, np.arange(first, self.size)])
        self._counts.accepted += self.size - first
        self._counts.duplicate += int(recent.sum()) - (self.size - first)
        self._counts.refused += int((~recent).sum())
        changed = np.unique(changed[:count])
        self._changed(changed)
        rows = self._rows[changed]
        return rows["low"].compress(rows["state"] >= PROVISIONAL)

    def decide(self, before_ms: int) -> Hashes:
        """Decides the aliases dated before this, and returns keys whose links changed."""
        decided_ms, self._counts.decided_ms = self._counts.decided_ms, max(self._counts.decided_ms, before_ms)
        if not len(self._undecided) or not (count := int((self._rows["time_ms"][self._undecided] < before_ms).sum())):
            return np.zeros(0, np.uint64)
        self._make_room(count)  # each may show an id to be shared
        rows = self._rows[self._undecided]
        is_due = rows["time_ms"] < before_ms
        due, rows, self._undecided = self._undecided[is_due], rows[is_due], self._undecided[~is_due]
        order, first = np.lexsort((rows["high"], rows["low"], rows["time_ms"])), self.size
        self.size, cut = _decide(*self._table(), first, due[order], decided_ms, MAX_IDS)
        linked = self._rows["state"][due] != REFUSED
        self._counts.accepted -= int((~linked).sum())
        self._counts.refused += int((~linked).sum())
        self._counts.shared_ids += self.size - first
        self._changed(np.concatenate([due[order], cut, np.arange(first, self.size)]))
        rows = np.concatenate([rows[linked != (rows["state"] == PROVISIONAL)], self._rows[cut]])
        return np.concatenate([rows["low"], rows["high"]])

    def linked(self, keys: Hashes, needed_from_ms: int) -> Hashes:
        """Those of these keys that have a link."""
        if not self.size:
            return keys[:0]
        return keys[_links_of(*self._table(), np.ascontiguousarray(keys), needed_from_ms)[1]]

    def people(self, keys: Hashes, needed_from_ms: int) -> People:
        """These sorted, distinct keys and all that are linked with them, for trials dated from `needed_from_ms` on."""
        found, new = [np.zeros(0, np.int64)], keys
        while self.size and len(new):
            found.append(_links_of(*self._table(), new, needed_from_ms)[0])
            ends = distinct(np.concatenate([self._rows["low"][found[-1]], self._rows["high"][found[-1]]]))
            new = ends[keys.take(np.searchsorted(keys, ends), mode="clip") != ends]
            keys = np.insert(keys, np.searchsorted(keys, new), new)
        if not len(places := np.concatenate(found)):
            return People.apart(keys)
        rows = self._rows[distinct(places.view(np.uint64))]
        low, high = np.searchsorted(keys, rows["low"]), np.searchsorted(keys, rows["high"])
        least, member = _group(len(keys), low, high)
        links = np.stack([member[low], member[high], rows["time_ms"], rows["from_ms"], rows["cut_ms"]], axis=1)
        order = np.argsort(least[low])
        return People(keys, keys[least], member, keys[least[low[order]]], links[order])

    def _table(self) -> tuple[Array, Array, Array]:
        return self._rows, self._heads, self._next

    def _needed(self, rows: Array) -> Flags:
        """A refused alias is kept to the end of its week, so that its repeats are known as such."""
        over = (rows["state"] == REFUSED) & (week_of(rows["time_ms"]) < week_of(self._counts.decided_ms))
        needed: Flags = ~over & (rows["state"] != REPLACED)
        return needed

    def _index(self) -> None:
        _index_all(*self._table(), self.size)
        states = self._rows["state"][: self.size]
        self._undecided = np.flatnonzero((states == DOUBTFUL) | (states == PROVISIONAL))

    def _replay(self, rows: Array) -> None:
        self.size = _replay(*self._table(), self.size, rows)


@inlined
def _pair_key(low: np.uint64, high: np.uint64) -> np.uint64:
    return extend_hash(extend_hash(np.uint64(0), low), high)


@kernel
def _index_by_pair(rows: Array, heads: Array, following: Array, at: int) -> None:
    push(heads, following, _pair_key(rows[at]["low"], rows[at]["high"]), 3 * at + _BY_PAIR)


@kernel
def _index_by_id(rows: Array, heads: Array, following: Array, at: int) -> None:
    """Only for a row that links its ids, or a shared id's chain would have no end."""
    push(heads, following, rows[at]["low"], 3 * at + _BY_LOW)
    push(heads, following, rows[at]["high"], 3 * at + _BY_HIGH)


@kernel
def _index_all(rows: Array, heads: Array, following: Array, size: int) -> None:
    for at in range(size):
        _index_by_pair(rows, heads, following, at)
        if rows[at]["state"] >= PROVISIONAL:
            _index_by_id(rows, heads, following, at)


@kernel
def _find(
    rows: Array, heads: Array, following: Array, low: np.uint64, high: np.uint64, state: int, first_ms: int, end_ms: int
) -> int:
    """An uncut row of this pair, in this state and dated in this span; or -1. _ANY finds a cut one too."""
    entry = np.int64(heads[bucket_of(_pair_key(low, high), len(heads))])
    while entry >= 0:
        row = rows[entry // 3]
        fits = row["state"] != REPLACED if state == _ANY else row["state"] == state and row["cut_ms"] == NEVER
        if fits and row["low"] == low and row["high"] == high and first_ms <= row["time_ms"] < end_ms:
            return entry // 3  # type: ignore[return-value]
        entry = following[entry]
    return -1


@inlined
def _is_link_of(rows: Array, entry: int, key: np.uint64) -> bool:
    row = rows[entry // 3]
    own = (entry % 3 == _BY_LOW and row["low"] == key) or (entry % 3 == _BY_HIGH and row["high"] == key)
    return bool(own and row["state"] >= PROVISIONAL)


@kernel
def _links_of(rows: Array, heads: Array, following: Array, keys: Hashes, needed_from_ms: int) -> tuple[Ints, Ints]:
    """The links that might hold for a trial dated from then on, and for each, which of these keys has it."""
    places, owners = [], []
    for index in range(len(keys)):
        entry = heads[bucket_of(keys[index], len(heads))]
        while entry >= 0:
            if _is_link_of(rows, entry, keys[index]) and rows[entry // 3]["cut_ms"] > needed_from_ms:
                places.append(entry // 3)
                owners.append(index)
            entry = following[entry]
    return np.array(places), np.array(owners)


@kernel
def _add_partners(
    rows: Array,
    heads: Array,
    following: Array,
    key: np.uint64,
    least_state: int,
    oldest_ms: int,
    ids: Hashes,
    count: int,
) -> int:
    """Adds the ids that are linked with this one to `ids[:count]`, until it is full. Returns the new count."""
    entry = heads[bucket_of(key, len(heads))]
    while entry >= 0 and count < len(ids):
        row = rows[entry // 3]
        in_force = row["state"] >= least_state and row["time_ms"] >= oldest_ms and row["cut_ms"] == NEVER
        if in_force and _is_link_of(rows, entry, key):
            ids[count], place = row["low"] ^ row["high"] ^ key, 0
            while ids[place] != ids[count]:
                place += 1
            count += place == count
        entry = following[entry]
    return count


@kernel
def _is_shared(rows: Array, heads: Array, following: Array, at: int) -> bool:
    """Whether either id of this alias is known to be shared."""
    oldest_ms = oldest_in_force_ms(rows[at]["time_ms"])
    for key in (rows[at]["low"], rows[at]["high"]):
        if _find(rows, heads, following, key, key, SHARED_ID, oldest_ms, oldest_ms + NEVER) >= 0:
            return True
    return False


@kernel
def _person(rows: Array, heads: Array, following: Array, at: int, least_state: int, ids: Hashes) -> int:
    """Lists the ids of the person that this alias would make, until `ids` is full. Returns how many."""
    ids[0], ids[1], place, count = rows[at]["low"], rows[at]["high"], 0, 2
    oldest_ms = oldest_in_force_ms(rows[at]["time_ms"])
    while place < count:
        count = _add_partners(rows, heads, following, ids[place], least_state, oldest_ms, ids, count)
        place += 1
    return count


@kernel
def _most_linked(rows: Array, heads: Array, following: Array, at: int, crowd: Hashes) -> np.uint64:
    """The id that would have the most links with this alias, and of several such the least."""
    low, high, oldest_ms = rows[at]["low"], rows[at]["high"], oldest_in_force_ms(rows[at]["time_ms"])
    partners, best, most = np.empty_like(crowd), crowd[0], 0
    for key in crowd:
        partners[0], partners[1] = key, low ^ high ^ key  # the second counts only if the key is one of the alias's
        count = _add_partners(rows, heads, following, key, LINKED, oldest_ms, partners, 1 + (key in (low, high)))
        if count > most or (count == most and key < best):
            best, most = key, count
    return best  # type: ignore[no-any-return]


@kernel
def _add(
    rows: Array, heads: Array, following: Array, size: int, new: Array, most_ids: int, changed: Ints
) -> tuple[int, int]:
    """Returns the table's new size, and how many rows it has listed in `changed`."""
    ids, count = np.empty(most_ids + 1, np.uint64), 0
    for index in range(len(new)):
        alias = new[index]
        low, high, week_ms = alias["low"], alias["high"], week_of(alias["time_ms"]) * WEEK_MS
        at = _find(rows, heads, following, low, high, _ANY, week_ms, week_ms + WEEK_MS)
        if at >= 0 and alias["time_ms"] < rows[at]["time_ms"]:
            rows[at]["time_ms"], rows[at]["from_ms"] = alias["time_ms"], min(rows[at]["from_ms"], alias["from_ms"])
        elif at >= 0 or low == high:
            continue
        else:
            at, size = size, size + 1
            rows[at] = alias
            acceptable = not _is_shared(rows, heads, following, at)
            acceptable = acceptable and _person(rows, heads, following, at, PROVISIONAL, ids) <= most_ids
            rows[at]["state"] = PROVISIONAL if acceptable else DOUBTFUL
            _index_by_pair(rows, heads, following, at)
            if acceptable:
                _index_by_id(rows, heads, following, at)
        changed[count] = at
        count += 1
    return size, count


@kernel
def _decide(
    rows: Array, heads: Array, following: Array, size: int, due: Ints, decided_ms: int, most_ids: int
) -> tuple[int, Ints]:
    """Returns the table's new size, and the links that it cut."""
    ids, cut = np.empty(2 * most_ids, np.uint64), []
    for at in due:
        row, accepted = rows[at], not _is_shared(rows, heads, following, at)
        count = _person(rows, heads, following, at, LINKED, ids) if accepted else 0
        if count > most_ids:
            shared = _most_linked(rows, heads, following, at, ids[:count])
            rows[size] = row
            rows[size]["low"], rows[size]["high"], rows[size]["state"] = shared, shared, SHARED_ID
            _index_by_pair(rows, heads, following, size)
            size, entry = size + 1, heads[bucket_of(shared, len(heads))]
            while entry >= 0:
                link = rows[entry // 3]
                if _is_link_of(rows, entry, shared) and link["state"] == LINKED and link["cut_ms"] == NEVER:
                    link["cut_ms"] = max(row["time_ms"], decided_ms)
                    cut.append(entry // 3)
                entry = following[entry]
            accepted = not _is_shared(rows, heads, following, at)
            accepted = accepted and _person(rows, heads, following, at, LINKED, ids) <= most_ids
        if accepted and row["state"] == DOUBTFUL:
            _index_by_id(rows, heads, following, at)
        row["state"] = LINKED if accepted else REFUSED
        if accepted:
            _replace_earlier(rows, heads, following, at)
    return size, np.array(cut)


@kernel
def _replace_earlier(rows: Array, heads: Array, following: Array, at: int) -> None:
    """A renewal takes the place of the link that it renews, so that a pair has one row however long it lasts."""
    row = rows[at]
    oldest_ms, week_ms = oldest_in_force_ms(row["time_ms"]), week_of(row["time_ms"]) * WEEK_MS
    earlier = _find(rows, heads, following, row["low"], row["high"], LINKED, oldest_ms, week_ms)
    if earlier >= 0:
        row["from_ms"], rows[earlier]["state"] = min(row["from_ms"], rows[earlier]["from_ms"]), REPLACED


@kernel
def _replay(rows: Array, heads: Array, following: Array, size: int, changes: Array) -> int:
    for index in range(len(changes)):
        change = changes[index]
        week_ms = week_of(change["time_ms"]) * WEEK_MS
        at = _find(rows, heads, following, change["low"], change["high"], _ANY, week_ms, week_ms + WEEK_MS)
        if at < 0:
            at, size = size, size + 1
            rows[at] = change
            _index_by_pair(rows, heads, following, at)  # by id only in the rebuild that ends a restore
        rows[at] = change
        if change["state"] in (LINKED, REPLACED):  # which rows it replaced is not journalled
            _replace_earlier(rows, heads, following, at)
    return size


@kernel
def _group(count: int, low: Ints, high: Ints) -> tuple[Ints, Ints]:
    """For each of so many keys, the least that these links join it with, and its number among those (union-find)."""
    least, member, sizes = np.arange(count), np.zeros(count, np.int64), np.zeros(count, np.int64)
    for link in range(len(low)):
        one, other = low[link], high[link]
        while least[one] != one or least[other] != other:
            one, other = least[one], least[other]
        least[max(one, other)] = min(one, other)
    for key in range(count):
        least[key] = least[least[key]]
        member[key] = sizes[least[key]]
        sizes[least[key]] += 1
    return least, member

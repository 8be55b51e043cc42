"""From rows of picks to layouts by name."""

from functools import lru_cache

from stream.decide.search import Search
from stream.experiment.file import Layout

REMEMBERED_LAYOUTS = 4_096  # of all experiments together, so that a worker's memory does not grow with its traffic


class Layouts:
    """They have their slots in the given `order`, which is the experiment file's."""

    def __init__(self, search: Search, order: tuple[str, ...]) -> None:
        self._variants = search.variants
        self._places = [(slot, search.slots.index(slot)) for slot in order]

    @lru_cache(REMEMBERED_LAYOUTS)  # noqa: B019
    def of(self, row: bytes) -> Layout:
        """Takes the bytes of a row of picks. Copy the layout, as it is shared."""
        picks, variants = memoryview(row).cast("q"), self._variants
        return {slot: variants[picks[place]] for slot, place in self._places}


# Snapshots arrive every second, and their names seldom change.
layouts_of = lru_cache(maxsize=1024)(Layouts)

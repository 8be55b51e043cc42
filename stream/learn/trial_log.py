"""An experiment's record of trials, as the learner uses it. The leader keeps one in Kafka, and `Learner` in memory."""

from collections.abc import Iterator
from typing import Protocol, TypeVar

from stream.records.pages import Page
from stream.records.trial_index import TrialIndex


class TrialLog(Protocol):
    @property
    def rows(self) -> int: ...

    def append(self, page: Page) -> None: ...

    def pages(self, position: int) -> Iterator[Page]:
        """What follows the first `position` rows, in order."""

    def index(self) -> TrialIndex:
        """Where other processes can find it."""


AnyTrialLog = TypeVar("AnyTrialLog", bound=TrialLog)


class MemoryLog:
    """Keeps pages in their stored form, which is several times smaller than their arrays."""

    def __init__(self) -> None:
        self.rows = 0
        self._pages: list[tuple[int, int, bytes]] = []  # each with the position at its start and at its end

    def append(self, page: Page) -> None:
        for part in page.parts():
            self._pages.append((self.rows, self.rows + len(part.trials), part.to_bytes()))
            self.rows += len(part.trials)

    def pages(self, position: int) -> Iterator[Page]:
        for start, end, data in self._pages:
            if end > position or start == position:
                yield Page.from_bytes(data).after(max(0, position - start))

    def index(self) -> TrialIndex:
        return TrialIndex()

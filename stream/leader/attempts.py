"""Notices work that kills the process, such as by running out of memory.

Before a command or a spell of relearning begins, the checkpoint notes which process is about to try it. A process
that finishes the work or stops cleanly takes its note away. So notes left by other processes are deaths.
"""

import uuid
from collections.abc import Sequence

MAX_DEATHS = 3  # one or two may be chance

_PROCESS = uuid.uuid4().hex[:12]


class Attempts:
    def __init__(self, notes: dict[str, list[str]]) -> None:
        self._notes = notes

    def deaths(self, work: str) -> int:
        return sum(process != _PROCESS for process in self._notes.get(work, ()))

    def may_run_together(self, works: Sequence[str]) -> int:
        """How many of the first ones may. Work that was under way at a death runs alone, so that no other is blamed."""
        suspect = next((index for index, work in enumerate(works) if self.deaths(work)), len(works))
        return suspect or min(1, len(works))

    def begin(self, work: str) -> None:
        """Commit before doing the work."""
        if _PROCESS not in self._notes.setdefault(work, []):
            self._notes[work].append(_PROCESS)

    def finish(self, work: str) -> None:
        self._notes.pop(work, None)

    def keep_only(self, prefix: str, works: Sequence[str]) -> None:
        """Forgets the other work that starts with this prefix, which is no longer to be done."""
        for work in {work for work in self._notes if work.startswith(prefix)}.difference(works):
            self.finish(work)

    def withdraw(self) -> None:
        """This process is stopping cleanly."""
        for work, processes in list(self._notes.items()):
            self._notes[work] = [process for process in processes if process != _PROCESS]
            if not self._notes[work]:
                self.finish(work)

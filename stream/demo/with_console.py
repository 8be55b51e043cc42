"""The demo with the web console: shoppers keep coming, and are served whatever its user decides."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace
from rich.console import Console
from rich.live import Live

from stream.demo import view
from stream.demo.crowd import Crowd, Pace
from stream.demo.run import scaled, terminal
from stream.demo.system import USER, System
from stream.demo.worlds import made_up, shop
from stream.errors import InputError, Unavailable
from stream.experiment.file import Experiment
from stream.kafka.cluster import reach
from stream.records.snapshot import Snapshot
from stream.simulate.worlds import World

# Visitors a second. A rush gives the report something to say, and a trickle after it spares the broker's little room.
_RUSH_RATE, _STEADY_RATE = 1_500, 30
_RUSH_VISITORS = 30_000
_MOST_OPEN = 100_000  # an edit may make the window a week long, and open trials take memory
_TICK_SECONDS = 0.1
_DRAW_SECONDS, _PRINT_SECONDS = 0.5, 3.0  # in a terminal, and into a file
_START_OVER = "the demo's embedded broker is full, so the demo starts over"


def run_with_console(file: Path | None, seed: int, port: int, announce: Callable[[str, str], None]) -> NoReturn:
    """Calls `announce` with the console's address and the worker's, once both answer."""
    screen = terminal()
    experiment = scaled(file, screen)
    if file is None:
        experiment = replace(experiment, context={"basket": "number"})
    with ExitStack() as stack:
        screen.print("Starting an embedded broker, a learner, a worker and the console. The first run compiles them.")
        system = System(experiment, stack, port)
        announce(system.console_url, system.worker.url)
        shoppers = Shoppers(system, experiment, partial(made_up if file else shop, seed=seed))
        _play(system, shoppers, screen)


class Shoppers:
    """Visitors to one experiment, who keep coming through its edits and resets."""

    def __init__(self, system: System, experiment: Experiment, world_of: Callable[[Experiment], World]) -> None:
        self.crowd = Crowd(system.worker, world_of(experiment), 0)
        self._experiment, self._world_of, self._pace = experiment, world_of, Pace()
        self._era, self._rush_until = "", 0

    def step(self, snapshot: Snapshot) -> None:
        """Sends the visitors and conversions that are due."""
        crowd = self.crowd
        if not self._rush_until or snapshot.origin.era != self._era:
            self._era, self._rush_until = snapshot.origin.era, crowd.visitors + _RUSH_VISITORS
        if snapshot.experiment != self._experiment:
            self._experiment = snapshot.experiment
            crowd.world = self._world_of(snapshot.experiment)
            crowd.forget()
        due = self._pace.due(_RUSH_RATE if crowd.visitors < self._rush_until else _STEADY_RATE)
        with suppress(Unavailable):  # the worker may have heard of a deletion first
            crowd.convert()
            if due and snapshot.counts.open < _MOST_OPEN:
                crowd.arrive(due)
        crowd.forget(keep=view.RECENT_BATCHES)


class BrokerSpace:
    """The embedded broker drops a topic's oldest records beyond 5 MiB, and a report needs every trial."""

    def __init__(self, system: System) -> None:
        self._admin, self._cluster = system.admin, reach(system.settings)
        self._trials = system.settings.trials, 0
        self._needed_from = 0  # an offset

    def reset_if_full(self) -> bool:
        """The first records to go are small pages that were merged long ago, so this comes before any loss."""
        if self._cluster.start_offsets([self._trials])[self._trials] <= self._needed_from:
            return False
        self._needed_from = self._cluster.end_offsets([self._trials])[self._trials]
        for name in self._admin.definitions():
            with suppress(InputError):  # it was deleted meanwhile
                self._admin.reset(name, by=USER, reason=_START_OVER)
        return True


def _play(system: System, shoppers: Shoppers, screen: Console) -> NoReturn:
    space, drawn_at = BrokerSpace(system), time.monotonic()
    with Live(console=screen, auto_refresh=False, transient=True) as live:
        while True:
            time.sleep(_TICK_SECONDS)
            if snapshot := system.snapshot():
                shoppers.step(snapshot)
            if time.monotonic() < drawn_at + (_DRAW_SECONDS if screen.is_terminal else _PRINT_SECONDS):
                continue
            drawn_at = time.monotonic()
            if space.reset_if_full():
                screen.print(f"{_START_OVER.capitalize()}.")
            if snapshot and screen.is_terminal:
                live.update(view.served(shoppers.crowd, snapshot), refresh=True)
            elif snapshot:
                screen.print(view.served_line(shoppers.crowd), soft_wrap=True)

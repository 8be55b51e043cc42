"""Runs the demo from start to report."""

import time
from contextlib import ExitStack
from pathlib import Path

import msgspec
from rich.console import Console
from rich.live import Live

from stream.analysis.analysis import analyse
from stream.control.advice import serving
from stream.demo import view
from stream.demo.crowd import BATCH, Crowd
from stream.demo.result import DemoResult, check_counts
from stream.demo.system import PATIENCE_SECONDS, System
from stream.demo.worlds import SHOP_FILE, made_up, shop
from stream.errors import InputError, Unavailable
from stream.experiment.file import Experiment
from stream.records.snapshot import Snapshot
from stream.records.trials import Trials
from stream.report.page import write_page

_TRAFFIC_SECONDS = 18
_LEAST_RATE = 500  # visitors a second
_UNREAD_BYTES = 6_000_000  # the embedded broker keeps 5 MiB in each of four partitions, and drops the rest


def run_demo(file: Path | None, visitors: int, seed: int, report: Path) -> DemoResult:
    console = terminal()
    experiment = scaled(file, console)
    with ExitStack() as stack:
        console.print("Starting an embedded broker, a learner and a worker. The first run also compiles them.")
        system = System(experiment, stack)
        world = (made_up if file else shop)(experiment, seed)
        crowd = Crowd(system.worker, world, seed)
        snapshot = _play(system, crowd, visitors, console)
    check_counts(snapshot, crowd)
    return DemoResult.of(snapshot, crowd, world, _write_report(snapshot, crowd, report, console))


def terminal() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False)


def scaled(file: Path | None, console: Console) -> Experiment:
    """The shop, or the user's experiment at the shop's pace and with every visitor taking part."""
    own = Experiment.load(SHOP_FILE)
    if file is None:
        return own
    theirs = Experiment.load(file)
    console.print(
        f"Simulating {theirs.name} with made-up visitors. Its window ({theirs.window}), grace "
        f"({theirs.grace}) and delays are scaled to seconds: window {own.window}, grace {own.grace}."
    )
    return msgspec.structs.replace(
        theirs, window=own.window, grace=own.grace, min_duration=own.min_duration, share=own.share
    )


def _play(system: System, crowd: Crowd, visitors: int, console: Console) -> Snapshot:
    world, rate = crowd.world, max(visitors / _TRAFFIC_SECONDS, _LEAST_RATE)
    # Rough sizes in bytes: of an impression, and of the conversions that one visitor may send.
    impression_bytes = 200 + len(msgspec.json.encode(world.best)) + 50 * len(world.experiment.context)
    most_unread = _UNREAD_BYTES // max(impression_bytes, 200 * len(world.experiment.other_metrics))
    started = changed_at = drawn_at = time.monotonic()
    last = None
    with Live(console=console, auto_refresh=False) as live:
        while (snapshot := system.snapshot()) is not None and time.monotonic() < changed_at + PATIENCE_SECONDS:
            counts, now = snapshot.counts, time.monotonic()
            if counts != last:
                changed_at, last = now, counts
            done = counts.converted + counts.unconverted + counts.late + counts.rejected + counts.unknown
            crowd.convert()
            due = min(visitors, int((now - started) * rate)) - crowd.visitors
            if due > 0 and crowd.visitors - done - counts.open < most_unread:
                crowd.arrive(min(BATCH, visitors - crowd.visitors))
            else:
                time.sleep(0.02)
            if done >= visitors or now > drawn_at + (0.25 if console.is_terminal else 3):
                drawn_at = now
                live.update(view.picture(crowd, visitors, snapshot), refresh=True)
                if not console.is_terminal and done < visitors:
                    console.print(view.headline(crowd, visitors))
            if done >= visitors:
                return snapshot
    raise Unavailable("the demo's learner stopped making progress")


def _write_report(snapshot: Snapshot, crowd: Crowd, path: Path, console: Console) -> str | None:
    trials = Trials.concatenated(crowd.visits)
    report = analyse(snapshot.experiment, snapshot.catalog, trials, snapshot.summary, snapshot.withdrawn)
    try:
        write_page(msgspec.structs.replace(report, serving=serving(snapshot)), path)
    except InputError as error:
        console.print(f"The report was not written: {error}")
        return None
    return str(path)

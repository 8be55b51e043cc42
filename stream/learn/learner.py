"""The learner for one experiment, with no broker and no clock."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice

import msgspec
import numpy as np
from msgspec.structs import replace

from stream.decide.feasible import check_a_layout_is_left
from stream.decide.warm import warm_up as warm_up_decisions
from stream.errors import InputError
from stream.events.arrays import Conversions, Impressions
from stream.events.wire import Alias, Conversion, Impression
from stream.experiment.actions import (
    Action,
    Apply,
    Command,
    Ignore,
    Pause,
    Relearn,
    Restore,
    Resume,
    SetShare,
    Ship,
    Withdraw,
)
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment, ModelSettings
from stream.experiment.goal import Goal, Guardrail
from stream.experiment.revisions import carry_out
from stream.experiment.spans import MAX_TIME_MS, MIN_TIME_MS, Time, parse_span
from stream.join.join import Join
from stream.learn.host import Host
from stream.learn.pipeline import Pipeline
from stream.learn.repeated_table import check_not_imported
from stream.learn.selection import counted_trials
from stream.learn.trial_log import MemoryLog
from stream.model.partition import MOST_JOINT_WEIGHTS
from stream.records.checkpoint import GroupState, JoinState
from stream.records.commands import HistoryLine
from stream.records.counts import Counts
from stream.records.pages import table_pages
from stream.records.snapshot import Snapshot
from stream.records.trials import Trials, with_texts_of
from stream.records.visitors import LINK, VisitorEntry

_BATCH = 20_000


class Learner:
    """It keeps its settled trials in memory, at about 12 bytes each, so that it can learn them again."""

    def __init__(self, experiment: Experiment) -> None:
        if not isinstance(experiment, Experiment):
            raise InputError("experiment: give an Experiment, such as Experiment.load(path)")
        self._name, self._state = experiment.name, GroupState()
        self._history = _History(self._state)
        self._pipeline = Pipeline(self._state, lambda _: MemoryLog(), self._history, None)
        self._run(Apply(experiment))
        self._live = self._pipeline.experiments[self._name]

    @property
    def counts(self) -> Counts:
        self._catch_up()
        return self._pipeline.counts(self._name)

    @property
    def catalog(self) -> Catalog:
        return self._live.definition.catalog

    def add(self, impressions: Iterable[bytes | None] = (), conversions: Iterable[bytes | None] = ()) -> list[str]:
        """Takes records as on the topics, so aliases among conversions. Bad ones are counted, and reasons returned."""
        reasons, pipeline = [], self._pipeline
        for records, add in ((impressions, pipeline.add_impressions), (conversions, pipeline.add_conversions)):
            for batch in _batches(records):
                reasons += [str(error) for _, error in sorted(add(batch).rejected.items())]
        return reasons

    def add_decoded(self, impressions: Impressions | None = None, conversions: Conversions | None = None) -> None:
        """As `add`, for events that are arrays already. Keys must be well-mixed hashes."""
        if impressions is not None:
            self._pipeline.join_impressions(impressions)
        if conversions is not None:
            self._pipeline.join_conversions(conversions)

    def advance(self, watermark_ms: int) -> None:
        """Settles every window that this watermark is beyond. An earlier one than before does nothing."""
        if MIN_TIME_MS // 1000 <= watermark_ms < MIN_TIME_MS:
            raise InputError("watermark_ms: looks like epoch seconds; give epoch milliseconds")
        self._pipeline.advance(int(min(watermark_ms, 10 * MAX_TIME_MS)))

    def snapshot(self) -> Snapshot:
        self._catch_up()
        return next(self._pipeline.snapshots([self._name]))

    def trials(self) -> Trials:
        """The settled and imported trials that count, as `export --trials` gives them."""
        record = self._live.record()
        parts = counted_trials(self._live.log.pages(0), record.ignored, record.outages)
        return Trials.concatenated([Trials.empty(len(self.catalog.columns)), *parts])

    def history(self) -> list[HistoryLine]:
        """What was asked of it and what it did by itself, each at the watermark of the time."""
        return list(self._history.events)

    def apply(self, experiment: Experiment, *, reason: str = "") -> list[str]:
        """Moves to an edited experiment, keeping what was learned. Returns the changes, or raises InputError."""
        if experiment.name != self._name:
            raise InputError(f"name: this learner has {self._name!r}; make another for {experiment.name!r}")
        return self._run(self._leaving_a_layout(Apply(experiment)), reason)

    def ship(self, layout: Mapping[str, str] | Sequence[object] | None, *, reason: str = "") -> list[str]:
        """Pins later snapshots to this layout, or to a list of rules that each have a context and a layout.

        None undoes that. The changes say if a withdrawn variant is then served.
        """
        return self._run(Ship.of(layout), reason)

    def pause(self, *, reason: str = "") -> list[str]:
        """Later snapshots show everyone the control."""
        return self._run(Pause(), reason)

    def resume(self, *, reason: str = "") -> list[str]:
        return self._run(Resume(), reason)

    def set_share(self, share: float, *, reason: str = "") -> list[str]:
        return self._run(SetShare(share), reason)

    def withdraw(self, slot: str, variant: str, *, reason: str = "") -> list[str]:
        """Later snapshots leave this variant out, until it is restored."""
        return self._run(self._leaving_a_layout(Withdraw(slot, variant)), reason)

    def restore(self, slot: str, variant: str, *, reason: str = "") -> list[str]:
        """Brings back a withdrawn or demoted variant. Only later trials can withdraw or demote it again."""
        return self._run(Restore(slot, variant), reason)

    def ignore(self, start: Time, end: Time, *, undo: bool = False, reason: str = "") -> list[str]:
        """Leaves out the trials dated from `start` until just before `end`, or takes them back."""
        return self._run(Ignore(parse_span(start, end), undo), reason)

    def relearn(self, trusting: tuple[Time, Time] | None = None, *, reason: str = "") -> None:
        """Learns the trials again. Those in the span `trusting` that were taken to be unknown count after all."""
        self._run(Relearn(trusting and parse_span(*trusting)), reason)

    def warm_start(self, tallies: Trials, *, reason: str = "") -> bool:
        """Folds in a past test, unless it was folded in before."""
        if not isinstance(tallies, Trials):
            raise InputError("tallies: give stream.read_table(path, learner.catalog)")
        table = tallies.with_codes(self.catalog.padded(tallies.codes)).without_arms()
        action = table.as_import(with_texts_of(tallies, self.catalog))
        if (imported := self._live.definition.imported) and action.digest not in imported:
            check_not_imported(table, self.catalog, self._live.log.pages(0), "tallies")

        def add_table(log: MemoryLog) -> None:
            for page in table_pages(table, self.catalog.sizes, action.digest):
                log.append(page)

        return bool(self._run(action, reason, add_table))

    def _leaving_a_layout(self, action: Action) -> Action:
        """Raises InputError, as `Admin` does, if nothing could be served after it."""
        if definition := carry_out(Command(self._name, action), self._live.definition)[0]:
            check_a_layout_is_left(definition)
        return action

    def _run(self, action: Action, reason: str = "", add_table: Callable[[MemoryLog], None] | None = None) -> list[str]:
        history, watermark_ms = self._history.events, self._state.join.watermark_ms
        place = len(history)  # before any step that the command leads to
        if changes := self._pipeline.run(Command(self._name, action), watermark_ms, add_table):
            history.insert(place, HistoryLine(watermark_ms, "caller", "; ".join(changes), reason))
        return changes

    def _catch_up(self) -> None:
        self._pipeline.look_ahead(self._name)
        while self._live.has_work:
            self._pipeline.work(self._name)
            self._pipeline.look_ahead(self._name)


class _History(Host):
    def __init__(self, state: GroupState) -> None:
        self.events: list[HistoryLine] = []
        self._state = state

    def took_step(self, name: str, text: str) -> None:
        self.events.append(HistoryLine(self._state.join.watermark_ms, "learner", text))


def _batches(records: Iterable[bytes | None]) -> Iterator[list[bytes | None]]:
    if isinstance(records, bytes | str | Mapping):
        raise InputError("pass a list of records, not one record")
    remaining = iter(records or ())
    while batch := list(islice(remaining, _BATCH)):
        if isinstance(batch[0], Mapping):
            raise InputError("records are JSON, as on the topics; pass json.dumps(event).encode()")
        yield batch


def warm_up() -> None:
    """Compiles or loads every kernel, so that no transaction waits for that."""
    time_ms = MAX_TIME_MS // 10
    events = [
        Impression(id=n, experiment="warm", time=time_ms, layout={"slot": "ab"[n % 2]}, visitor=n, context={"n": n})
        for n in range(2100)
    ]
    events.append(events[0])  # a reload
    conversions: list[Conversion | Alias] = [
        Conversion(impression=n, time=time_ms, metric=metric, value=1.0)
        for n in range(100)  # enough for the learner to watch for falls
        for metric in (None, "error")
    ]
    conversions += [Conversion(visitor=1, time=time_ms, value=1.0), Alias(visitor=1, alias=2, time=time_ms)]
    plain = Experiment(name="warm", window="1s", slots={"slot": ["a", "b"]}, control={"slot": "a"})
    shop = replace(plain, goal=Goal(value=True, signals=("error",)), guardrails={"error": Guardrail(at_most="+20%")})
    paper = replace(plain, model=ModelSettings("paper"), attribution="visitor")
    large = replace(plain, context={"n": "number", "many": list(map(str, range(MOST_JOINT_WEIGHTS)))})
    for experiment in (plain, paper, shop, large):
        learner = Learner(experiment)
        learner.snapshot()
        learner.add(map(msgspec.json.encode, events), map(msgspec.json.encode, conversions))
        for watermark_ms in (time_ms + 500, MAX_TIME_MS):
            learner.advance(watermark_ms)
            learner.snapshot()
    Join(JoinState()).restore(lambda: (), [VisitorEntry(links=np.zeros(1, LINK))], 0)
    # The health checks replay decisions. This is last, since a worker that shares the cache has compiled them by now.
    warm_up_decisions()

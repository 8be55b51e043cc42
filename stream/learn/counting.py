"""Counts what became of one experiment's records, for `status` and the metrics."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from stream.experiment.arm import Arm
from stream.learn.selection import running_sum
from stream.learn.trainer import Trainer
from stream.records.checkpoint import ExperimentState, GroupState, LeftOut
from stream.records.counts import Counts
from stream.records.trials import Trials

_DROPPED_KEPT = 20


class Counting:
    def __init__(self, state: ExperimentState) -> None:
        self._state = state

    @property
    def dropped_context(self) -> list[tuple[str, str | None, int]]:
        return self._state.dropped_context

    def impressions(self, received: int, late: int, without_context: int) -> None:
        self._state.received += received
        self._state.counts.late += late
        self._state.counts.without_context += without_context

    def outsiders(self, off: int, forced: int) -> None:
        self._state.counts.off += off
        self._state.counts.forced += forced

    def dropped(self, key: str, value: str | None, count: int) -> None:
        """Keeps the commonest. A newcomer takes the place of the rarest, so a new mistake is always seen."""
        dropped = Counter({(key, value): count for key, value, count in self._state.dropped_context})
        kept = Counter(dict(dropped.most_common(_DROPPED_KEPT - ((key, value) not in dropped))))
        kept[key, value] += count
        self._state.dropped_context = [(key, value, count) for (key, value), count in kept.most_common()]

    def imported(self, impressions: int) -> None:
        self._state.counts.imported += impressions

    def lost(self, still_open: int) -> None:
        """After a restore. Fewer trials are open than the checkpoint says only if the journal was lost."""
        self._state.counts.unknown += self._state.counts.open - still_open
        self._state.counts.open = still_open

    def settled(self, trials: Trials, metrics: Sequence[str]) -> None:
        """`metrics` are the catalog's."""
        state, converted = self._state, int(trials.conversions.sum())
        state.counts.converted += converted
        state.counts.unconverted += len(trials) - converted
        state.counts.value = running_sum(state.counts.value, trials.value)
        if (bits := trials.metrics) is not None:
            for index, name in enumerate(metrics):
                state.by_metric[name] = state.by_metric.get(name, 0) + int(np.count_nonzero(bits & 1 << index))

    def counts(self, left_out: LeftOut, open_trials: int, open_converted: int) -> Counts:
        settled = self._state.counts
        trials = open_trials + settled.converted + settled.unconverted + settled.unknown
        return replace(
            settled,
            open=open_trials,
            open_converted=open_converted,
            converted=settled.converted - left_out.unknown_converted,
            unconverted=settled.unconverted - left_out.unknown_unconverted,
            unknown=settled.unknown + left_out.unknown_converted + left_out.unknown_unconverted,
            duplicate=self._state.received - trials - settled.late,
            capped=settled.capped + left_out.capped,
            ignored=left_out.ignored,
            value=settled.value - left_out.value,
        )

    def counters(self, trainer: Trainer, *, behind: bool) -> dict[str, int]:
        """Counts for metrics. Relearning can lower a count, which Prometheus would take for a restart from zero."""
        counts, counters = self.counts(trainer.selection.left_out, 0, 0), self._state.counters
        now = {name: getattr(counts, name) for name in ("converted", "unconverted", "unknown", "capped")}
        now["unconverged"] = trainer.unconverged
        for arm, (unconverted, converted) in zip(Arm, trainer.by_arm.tolist(), strict=True):
            now |= {f"{arm.name.lower()} unconverted": unconverted, f"{arm.name.lower()} converted": converted}
        for name, count in now.items():
            before, fallen = counters.get(name, (0, 0))
            # A trainer that is behind, as after a restart, will reach the earlier count again.
            counters[name] = (max(count, before), fallen) if behind else (count, fallen + max(0, before - count))
        return {name: sum(pair) for name, pair in counters.items()}


def with_group_counts(counts: Counts, state: GroupState, waiting: int) -> Counts:
    """Adds those that belong to no one experiment. `waiting` is the join's count of conversions that match nothing."""
    join = state.join
    # After a restart, those that matched an experiment since reset or deleted look as if they were waiting.
    spare = join.conversions - join.matched - join.late_conversions - join.duplicate_conversions
    waiting = min(waiting, spare)
    return replace(
        counts,
        waiting=waiting,
        matched=join.matched,
        late_conversions=join.late_conversions,
        duplicate_conversions=join.duplicate_conversions,
        unheeded=state.unheeded,
        aliases=join.aliases.accepted,
        duplicate_aliases=join.aliases.duplicate,
        refused_aliases=join.aliases.refused,
        unmatched=spare - waiting,
        rejected=sum(state.rejected.values()),
        foreign=state.foreign,
    )

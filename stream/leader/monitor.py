"""The learner's metrics and health checks. Counts are as last committed, so a restart never takes them back."""

import time
from collections.abc import Iterable, Iterator
from itertools import product
from typing import TYPE_CHECKING, get_args

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from stream import metrics
from stream.events.wire import Reason
from stream.experiment.arm import Arm
from stream.experiment.revisions import share_in_force
from stream.exposition import Sample, families
from stream.records.counts import Counts
from stream.records.health import SEVERITIES
from stream.records.reactions import Reactions, ReactionStep

if TYPE_CHECKING:
    from stream.kafka.election import Election
    from stream.leader.leader import Leader

# Kept as times, so that they grow while the loop is stuck.
_AGES = (metrics.WATERMARK_DELAY, metrics.PUBLISHED_AGE, metrics.SOURCE_DELAY)
_STUCK_SECONDS = 60.0


class Monitor(Collector):
    def __init__(self) -> None:
        self.election: Election | None = None  # once the learner has started up
        self.faults = 0
        self._samples: list[Sample] | None = None
        self._highest: dict[str, int] = {}
        self._committed_at = float("-inf")
        self._blocked: str | None = None

    def show(self, leader: "Leader | None") -> None:
        """Call after each commit, and with None when the lead is lost."""
        self._samples = None if leader is None else [*self._of_group(leader), *_of_experiments(leader, self._highest)]
        if leader is not None:
            self._committed_at, self._blocked = time.monotonic(), leader.commands.blocked

    def not_ready(self) -> str | None:
        """Why not. A standby is ready once it is in the group, and a leader for as long as it commits."""
        if self.election is None or not self.election.joined:
            return "not in its consumer group"
        if self.election.leading.is_set() and (
            self._samples is None or time.monotonic() > self._committed_at + _STUCK_SECONDS
        ):
            return "elected, but not committing"
        return "stopped at a command from a newer release" if self._blocked else None

    def collect(self) -> Iterable[Metric]:
        samples = self._samples
        own: list[Sample] = [(metrics.LEADER, (), samples is not None), (metrics.FAULTS, (), self.faults)]
        return families(
            (metric, labels, time.time() - value / 1000 if metric in _AGES else value)
            for metric, labels, value in [*own, *(samples or ())]
        )

    def _of_group(self, leader: "Leader") -> Iterator[Sample]:
        group, progress = leader.head.group, leader.inputs.progress
        counts = leader.pipeline.group_counts(Counts())
        for fate, count in (
            ("matched", counts.matched),
            ("unmatched", counts.unmatched),
            ("late", counts.late_conversions),
            ("duplicate", counts.duplicate_conversions),
            ("unheeded", counts.unheeded),
        ):
            # An earlier copy of an impression can unmatch a conversion, and Prometheus takes any dip for a reset.
            self._highest[fate] = max(count, self._highest.get(fate, 0))
            yield metrics.CONVERSIONS, (fate,), self._highest[fate]
        self._highest["linked"] = max(counts.aliases, self._highest.get("linked", 0))  # one may yet be refused
        yield metrics.ALIASES, ("linked",), self._highest["linked"]
        yield metrics.ALIASES, ("duplicate",), counts.duplicate_aliases
        yield metrics.ALIASES, ("refused",), counts.refused_aliases
        yield metrics.SHARED_IDS, (), group.join.aliases.shared_ids
        yield from ((metrics.REMEMBERED, (kind,), rows) for kind, rows in leader.pipeline.remembered().items())
        for reason in get_args(Reason):
            yield metrics.DEAD_LETTERS, (reason,), group.rejected.get(reason, 0)
        for kind, (name, topic) in zip(("impressions", "conversions"), progress.state.topics.items(), strict=True):
            yield metrics.LAG, (kind,), progress.lag(name)
            yield metrics.GAPS, (kind,), topic.gaps
            yield metrics.RECORDS_LOST, (kind,), topic.records_lost
        yield metrics.GAPS, ("journal",), leader.head.journal.gaps
        yield metrics.GAPS, ("visitors",), leader.head.visitor_journal.gaps
        yield metrics.GAPS, ("flood",), group.join.floods
        yield metrics.WAITING, (), counts.waiting
        yield metrics.FOREIGN, (), counts.foreign
        yield metrics.LEARNER_CONNECTED, (), leader.prober.trouble is None
        yield metrics.TRIM_FAILURES, (), leader.prober.cluster.trim_failures
        yield metrics.COMMIT_SECONDS, (), leader.commit_seconds
        yield metrics.COMMANDS_BLOCKED, (), leader.commands.blocked is not None
        yield from ((metrics.SET_ASIDE, (name, "command"), 1) for name in leader.commands.set_aside())
        for source in leader.inputs.sources.standings():
            yield metrics.SOURCE_DELAY, (source.topic,), source.progress_ms
            yield metrics.SOURCE_HOLDING, (source.topic,), source.holding
        if group.join.watermark_ms:
            yield metrics.WATERMARK_DELAY, (), group.join.watermark_ms


def _of_experiments(leader: "Leader", highest: dict[str, int]) -> Iterator[Sample]:
    for name, live in leader.pipeline.experiments.items():
        counts, counters, definition = leader.pipeline.counts(name), live.counters(), live.definition
        for fate, count in (("opened", counts.trials), ("duplicate", counts.duplicate), ("late", counts.late)):
            yield metrics.IMPRESSIONS, (name, fate), count
        yield metrics.IMPRESSIONS, (name, "off"), counts.off
        yield metrics.IMPRESSIONS, (name, "forced"), counts.forced
        yield metrics.SHARE, (name,), share_in_force(definition.state, definition.experiment)
        for outcome in ("converted", "unconverted", "unknown"):
            yield metrics.OUTCOMES, (name, outcome), counters[outcome]
        for arm, outcome in product(Arm, ("unconverted", "converted")):
            yield metrics.ARM_OUTCOMES, (name, arm.name.lower(), outcome), counters[f"{arm.name.lower()} {outcome}"]
        holdout = definition.experiment.holdout
        yield metrics.HOLDOUT_SHARE, (name,), holdout.share if holdout and not definition.shipped else 0
        # A trial that settles as unknown leaves this sum, and Prometheus takes any dip for a reset.
        life, converted = f"{name} {definition.era}", counters["converted"] + counts.open_converted
        highest[life] = max(converted, highest.get(life, 0))
        yield metrics.CONVERTED, (name,), highest[life]
        yield metrics.VALUE, (name,), counts.value
        yield from ((metrics.METRIC_TRIALS, (name, metric), count) for metric, count in live.by_metric.items())
        yield metrics.OPEN, (name,), counts.open
        yield metrics.CAPPED, (name,), counters["capped"]
        if live.capped_values is not None:
            yield metrics.CAPPED_ORDERS, (name,), live.capped_values.orders
            yield metrics.RESCALED_ORDERS, (name,), live.capped_values.rescaled
        yield metrics.WITHOUT_CONTEXT, (name,), counts.without_context
        yield metrics.UNCONVERGED, (name,), counters["unconverged"]
        yield metrics.RELEARNING, (name,), live.has_work
        yield metrics.SET_ASIDE, (name, "model"), live.fault is not None
        yield from ((metrics.HEALTH, (name, each.check), SEVERITIES.index(each.level)) for each in live.findings)
        for each in live.guardrails.withdrawn:
            yield metrics.WITHDRAWN, (name, each.slot, each.variant, each.metric), 1
        yield from _of_reactions(name, live.reactions)
        if name in leader.publisher.published_ms:
            yield metrics.PUBLISHED_AGE, (name,), leader.publisher.published_ms[name]


def _of_reactions(name: str, reactions: Reactions) -> Iterator[Sample]:
    yield from ((metrics.REACTIONS, (name, step), reactions.steps.get(step, 0)) for step in get_args(ReactionStep))
    yield metrics.PROBING, (name,), reactions.probe is not None
    for slot, variant in {fall.choice for fall in reactions.demoted}:
        yield metrics.DEMOTED, (name, slot, variant), 1
    yield metrics.PAGE_RATIO, (name,), next((fall.ratio for fall in reactions.falls if fall.kind == "page"), 1)

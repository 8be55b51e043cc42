"""All the checks of a running experiment."""

from collections.abc import Sequence

import numpy as np

from stream.experiment.file import spell
from stream.experiment.revisions import Definition
from stream.experiment.spans import format_span, without
from stream.health import quality
from stream.health.events import lost_events
from stream.health.period_counts import PeriodCounts
from stream.health.periods import Periods
from stream.health.traffic import ASSUMED_REPEATS, ArmCounts, Replays, holdout_share, variant_traffic
from stream.records.checkpoint import Outage
from stream.records.counts import CappedValues, Counts
from stream.records.health import Finding

_CAUSES = {"stopped": "they stopped", "late": "they came too late", "lost": "Kafka lost them"}


def check_evidence(
    definition: Definition,
    evidence: PeriodCounts,
    step_ms: int,
    variants: Sequence[tuple[int, int]],
    outages: Sequence[Outage],
) -> list[Finding]:
    """A period that an ignored span touches is left out whole. `variants` has the catalog's column and code of each."""
    experiment, columns = definition.experiment, definition.catalog.columns
    if definition.ignored:
        evidence = evidence[~evidence.touching(definition.ignored, step_ms)]
    periods, repeats = Periods(evidence.start_ms, evidence.start_ms + step_ms, experiment.name), evidence.repeats
    named = [(columns[column].name, columns[column].values[code - 1]) for column, code in variants]
    names = [spell({slot: variant}) for slot, variant in named]
    served = [variant in experiment.slots.get(slot, ()) for slot, variant in named]
    slots = np.where(served, [column for column, _ in variants], -1)
    of_holdout, of_variants = (
        Replays(evidence.excess[:, own], evidence.variance[:, own]) for own in (slice(1), slice(1, None))
    )
    mismatches, by_chance = evidence.mismatches.sum(axis=0).tolist()
    known = ~evidence.touching([outage[:2] for outage in outages], step_ms)
    missing = dict(zip((column.name for column in columns), evidence.missing.sum(axis=0).tolist(), strict=True))
    # An impression with no visitor may still have been decided for one, who keeps their arm. A replay goes by its id.
    of_arms = repeats + (ASSUMED_REPEATS - 1) * evidence.anonymous.sum() / max(evidence.sampled.sum(), 1)
    return [
        holdout_share(ArmCounts(*evidence.arms.T), periods, of_arms, of_holdout.imbalance(repeats)),
        variant_traffic(of_variants, names, periods, repeats, (mismatches, by_chance)),
        *lost_events(experiment, evidence, periods, known, names, slots),
        _outages(definition, outages),
        quality.several_layouts(evidence.mixed.sum(), evidence.opened.sum()),
        quality.missing_context(experiment, missing, evidence.impressions.sum()),
    ]


def check_caps(counts: Counts, values: CappedValues | None) -> Finding:
    orders = counts.converted + counts.open_converted
    return quality.capped(counts.capped, counts.converted + counts.unconverted, values.orders if values else 0, orders)


def _outages(definition: Definition, outages: Sequence[Outage]) -> Finding:
    spans = [
        f"{format_span(start_ms, end_ms)} ({_CAUSES[cause]})"
        for start_ms, end_ms, cause in outages
        if without([(start_ms, end_ms)], definition.ignored)
    ]
    remedy = (
        "Those trials are left out. Check what sends the conversions, and `mvt-stream ignore` a span to dismiss it; "
        "if nobody could convert, `mvt-stream relearn` with --from and --to counts them after all."
    )
    return quality.no_conversions(spans, remedy)

"""Puts a snapshot together from an experiment's parts and from what its group knows."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from stream.experiment.revisions import Definition
from stream.join.open_trials import OpenTrials
from stream.learn.context_seen import commonest, renamed
from stream.learn.intake import Intake
from stream.learn.live import LiveExperiment
from stream.learn.trial_log import AnyTrialLog
from stream.records.checkpoint import GroupState
from stream.records.counts import Counts
from stream.records.posterior import Posterior
from stream.records.secret import Secret
from stream.records.snapshot import Origin, Snapshot, SourceProgress, Summary


class GroupNews(NamedTuple):
    """What the snapshots of one commit share."""

    state: GroupState
    intake: Intake
    now_ms: int
    notices: Sequence[str]
    sources: Sequence[SourceProgress]


def snapshot_of(
    live: LiveExperiment[AnyTrialLog], posterior: Posterior, counts: Counts, open_trials: OpenTrials, group: GroupNews
) -> Snapshot:
    definition, training, watermark_ms = live.definition, live.training, group.state.join.watermark_ms
    catalog, trainer = live.spelled_catalog(partial(group.intake.spelling, live.number)), training.trainer
    weight_bytes = (20 if trainer.goal.value else 8) * trainer.features.size
    summary = Summary(
        counts=counts,
        open_counts=live.open_counts(open_trials, counts, watermark_ms),
        watermark_ms=watermark_ms or None,
        context_seen=commonest(renamed(trainer.context_seen, training.catalog, catalog), weight_bytes),
        delays=trainer.delays.histogram(),
        dropped_context=live.counting.dropped_context,
        shipped_spans=definition.shipped_spans,
        shares=definition.shares,
        unconverged=trainer.unconverged,
        relearned=training.progress,
        set_aside=live.fault,
        capped_values=live.capped_values,
        by_metric=live.by_metric,
        health=live.check_health(counts, watermark_ms),
        shared_ids=group.state.join.aliases.shared_ids,
        metrics_seen=group.intake.metrics_seen(definition.experiment),
        notices=list(group.notices),
        sources=list(group.sources),
    )
    return Snapshot(
        origin=next_origin(group.state, definition, group.now_ms),
        experiment=definition.experiment,
        catalog=catalog,
        posterior=posterior,
        revision=definition.revision,
        paused=definition.paused,
        secret=Secret.derived(group.state.secret, live.name, definition.started_ms),
        shipped=definition.shipped,
        shipped_by_context=definition.shipped_by_context,
        summary=summary,
        trials=live.record(),
        withdrawn=live.withdrawn,
        control_traffic=live.control_traffic,
        reactions=live.reactions,
    )


def next_origin(state: GroupState, definition: Definition, now_ms: int) -> Origin:
    name = definition.experiment.name
    state.sequences[name] += 1
    return Origin(
        name=name,
        sequence=state.sequences[name],
        group=definition.group,
        started_ms=definition.started_ms,
        published_ms=now_ms,
        era=definition.era,
    )

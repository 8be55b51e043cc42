"""What a snapshot will say once its learner has run the controls that it has not reached yet.

Workers serve this, so that `pause` and the like need no learner. A snapshot says how far its learner had read the
commands topic. If a control comes later than that, the experiment is served as that control left it, with every edit
before it: `resume` must not bring back a variant that was removed during the pause. Only the posterior and what
guardrails withdrew still come from the snapshot. A returning learner publishes snapshots that are further and further
along, and each gives the same answer until one has the control in it.
"""

from msgspec.structs import replace

from stream.experiment.actions import Delete
from stream.experiment.features import Features
from stream.experiment.revisions import Definition
from stream.model.serving import moved
from stream.records.command_log import CommandLog, Place
from stream.records.snapshot import Snapshot
from stream.records.withdrawals import all_withdrawn


def with_pending_controls(snapshot: Snapshot, commands: CommandLog) -> Snapshot | None:
    """The snapshot itself if it has them all, and None if its experiment has been deleted since."""
    name = snapshot.origin.name
    if not _is_pending(commands.last_place(name), snapshot, commands):
        return snapshot
    replayed = commands.replayed(name)
    if is_queued(Delete, snapshot, commands):
        return None
    if replayed.last_control and _is_pending(replayed.last_control[0], snapshot, commands):
        return _redefined(snapshot, replayed.last_control[1])
    return snapshot


def is_queued(kind: type, snapshot: Snapshot, commands: CommandLog) -> bool:
    """Whether an action of this kind has changed the snapshot's experiment since."""
    return _is_pending(commands.replayed(snapshot.origin.name).last_places.get(kind), snapshot, commands)


def _is_pending(place: Place | None, snapshot: Snapshot, commands: CommandLog) -> bool:
    if place is None:
        return False
    if snapshot.commands_read and snapshot.commands_read.topic_id == commands.topic_id:
        return place.offset >= snapshot.commands_read.offset
    return place.time_ms > snapshot.origin.published_ms  # 0.1.0 published it, or the topic has been made again


def _redefined(snapshot: Snapshot, definition: Definition) -> Snapshot:
    experiment = definition.experiment
    catalog, posterior = snapshot.catalog.extended(experiment), snapshot.posterior
    if (catalog.sizes, experiment.model.interactions) != (snapshot.catalog.sizes, snapshot.features.interactions):
        posterior = moved(posterior, snapshot.features, Features(catalog, experiment.model.interactions))
    return replace(
        snapshot,
        experiment=experiment,
        catalog=catalog,
        posterior=posterior,
        revision=definition.revision,
        paused=definition.paused,
        shipped=definition.shipped,
        shipped_by_context=definition.shipped_by_context,
        withdrawn=all_withdrawn(definition, [each for each in snapshot.withdrawn if not each.by_hand]),
        summary=replace(snapshot.summary, shipped_spans=definition.shipped_spans, shares=definition.shares),
    )

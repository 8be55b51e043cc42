"""What operators ask about the topics that `ingest` relays."""

from contextlib import closing

from stream.control.history import History
from stream.control.read import read_experiments
from stream.errors import InputError, suggest
from stream.kafka.cluster import Cluster
from stream.kafka.connect import Denied, translating_errors
from stream.kafka.ingest_member import is_being_read
from stream.kafka.markers import Retirement
from stream.kafka.probe import now_ms
from stream.kafka.relay_writer import RelayWriter
from stream.kafka.settings import Settings


def earliest_useful_ms(settings: Settings) -> int:
    """No event dated before this could have been part of an open trial when any of today's experiments was applied."""
    starts_ms = [
        each.history[0].time_ms - experiment.window_ms - experiment.grace_ms - experiment.clock_skew_ms
        for each in History(Cluster.of(settings)).experiments().values()
        if (experiment := each.definition and each.definition.experiment)
    ]
    return min(starts_ms, default=now_ms())


def retire(cluster: Cluster, topic: str, *, keep_trials: bool, by: str, reason: str) -> None:
    """Tells every learner of these input topics to stop waiting for a source."""
    settings = cluster.settings
    known = {source for snapshot in read_experiments(settings).values() for source, *_ in snapshot.summary.sources}
    if topic not in known:
        hint = suggest(topic, sorted(known)) if known else "`status` lists none"
        raise InputError(f"no learner waits for a source called {topic!r}; {hint}")
    # The source would be back within a second, but open trials would have become unknown, or closed too early.
    if is_being_read(cluster, topic):
        raise InputError(f"`ingest` is still reading {topic}; stop it, or restart it without that topic's rules, first")
    marker = Retirement(topic, _end_offsets(cluster, topic), keep_trials, by, reason)
    with closing(RelayWriter(settings, lambda: False)) as writer, translating_errors(settings, f"retire {topic}"):
        cluster.check_may_write([settings.impressions, settings.conversions])
        for target in (settings.impressions, settings.conversions):
            writer.put_marker(target, marker)
        writer.flush()


def _end_offsets(cluster: Cluster, topic: str) -> list[int] | None:
    """None if the topic is gone, or this login may not see it."""
    try:
        keys = [(topic, number) for number in range(cluster.describe([topic])[topic].partitions)]
    except Denied:
        return None
    ends = cluster.end_offsets(keys) if keys else {}
    return [ends[key] for key in keys] or None

"""Ingest as a process: it joins its group, relays its share of the partitions, and starts again after a fault."""

import gc
import logging
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack

from xxhash import xxh3_64_hexdigest

from stream.errors import InputError
from stream.ingest.monitor import IngestMonitor
from stream.ingest.relay import Relay
from stream.ingest.router import Router
from stream.kafka.cluster import Cluster
from stream.kafka.connect import KAFKA_FAULTS, explain
from stream.kafka.ingest_member import IngestMember, check_same_rules
from stream.kafka.source_reader import check_sources

log = logging.getLogger(__name__)

REPORT_SECONDS = 1.0
_RETRY_SECONDS = 2.0


def run_ingest(
    cluster: Cluster,
    routers: Mapping[str, Router],
    digests: Mapping[str, str],
    monitor: IngestMonitor,
    stop: threading.Event,
) -> None:
    """Returns once `stop` is set. Raises if Kafka or a topic is unusable at the start. `digests` is by topic."""
    settings = cluster.settings
    check_sources(cluster, routers)
    own = [settings.impressions, settings.conversions, settings.dead_letters]
    if missing := [name for name, topic in cluster.describe(own).items() if not topic.partitions]:
        raise InputError(f"topic {missing[0]} does not exist; `mvt-stream apply` creates it")
    cluster.check_may_write(own)
    digest = xxh3_64_hexdigest(repr((own, sorted(digests.items()))).encode())
    check_same_rules(cluster, digest, stop)
    # A batch is many short-lived objects with no cycles; collecting during one only costs time.
    gc.freeze()
    gc.set_threshold(100_000)
    member = IngestMember(settings, list(routers), digest)
    try:
        while member.partitions is None and not stop.wait(0.05):
            pass
        check_same_rules(cluster, digest, stop)  # another may have started at the same moment
        while not stop.is_set():
            if partitions := member.partitions:
                log.info("reading %d partitions, in group %s", len(partitions), settings.ingest_group)
                try:
                    with ExitStack() as stack:
                        relay = Relay(cluster, routers, digests, partitions, monitor, stop, stack)
                        _relay_until_reassigned(relay, member, partitions, stop)
                except (*KAFKA_FAULTS, InputError) as error:
                    monitor.faults += 1
                    log.warning("going on from the stored offsets: %s", explain(settings, error.args[0]))
                    stop.wait(_RETRY_SECONDS)
            else:  # there are more instances than partitions
                monitor.reported({})
                stop.wait(0.1)
    finally:
        member.leave(5)


def _relay_until_reassigned(relay: Relay, member: IngestMember, partitions: object, stop: threading.Event) -> None:
    trouble, ending = None, False
    while not ending:
        report_at = time.monotonic() + REPORT_SECONDS
        while not ending and time.monotonic() < report_at:
            relay.step()
            ending = stop.is_set() or member.partitions != partitions
        relay.report()
        member.store(relay.reader.offsets())
        if relay.reader.prober.trouble != trouble and (trouble := relay.reader.prober.trouble):
            log.warning("cannot see where the sources end, so no window closes: %s", trouble)

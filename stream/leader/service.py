"""The learner as a process: it stands by, leads when elected, and starts again from the checkpoint after a fault."""

import gc
import logging
import threading
from contextlib import ExitStack

from threadpoolctl import threadpool_limits

from stream.errors import FormatError, InputError
from stream.kafka import topics
from stream.kafka.cluster import Cluster, reach
from stream.kafka.connect import KAFKA_FAULTS, explain
from stream.kafka.election import Election, check_group_is_free
from stream.kafka.inputs import PositionLost
from stream.kafka.settings import Settings
from stream.leader.leader import Leader
from stream.leader.monitor import Monitor
from stream.learn.learner import warm_up

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0  # long enough for a learner that was paused to hear that it no longer leads


def run_learner(settings: Settings, monitor: Monitor, stop: threading.Event) -> None:
    """Returns once `stop` is set. Raises if Kafka is unusable at the start, or a checkpoint is unreadable."""
    cluster = reach(settings)
    topics.prepare(cluster)
    check_group_is_free(cluster, stop)
    warm_up()
    # A batch is many short-lived objects with no cycles; collecting during one only costs time.
    gc.freeze()
    gc.set_threshold(100_000)
    election = Election(settings)
    monitor.election = election
    log.info("standing by in group %s", settings.group)
    try:
        while not stop.is_set():
            if election.leading.wait(0.1):
                _lead(settings, cluster, election, monitor, stop)
    finally:
        election.leave(2)


def _lead(settings: Settings, cluster: Cluster, election: Election, monitor: Monitor, stop: threading.Event) -> None:
    try:
        with ExitStack() as stack, threadpool_limits(1):
            # A missing input topic is left to whoever is recreating it.
            topics.prepare(cluster, skip=(settings.impressions, settings.conversions))
            leader = Leader(cluster, stop.is_set, stack)
            names = leader.pipeline.experiments
            open_trials = sum(leader.pipeline.counts(name).open for name in names)
            log.info("leading: %d experiments, %d open impressions", len(names), open_trials)
            trouble = None
            while election.leading.is_set() and not stop.is_set():
                if leader.step():
                    monitor.show(leader)
                    election.store(leader.inputs.offsets())
                if leader.prober.trouble != trouble and (trouble := leader.prober.trouble):
                    log.warning("cannot see where the input topics end, so no window closes: %s", trouble)
            if stop.is_set():
                leader.commit(last=True)
                election.store(leader.inputs.offsets())
            else:
                log.warning("no longer the leader; standing by")
    except FormatError:
        raise
    except (*KAFKA_FAULTS, InputError, PositionLost) as error:
        monitor.faults += 1
        log.warning("standing by, to go on from the last checkpoint: %s", explain(settings, error.args[0]))
        stop.wait(_RETRY_SECONDS)
    finally:
        monitor.show(None)

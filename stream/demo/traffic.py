"""The demo's visitors, sent to a real worker for as long as one likes."""

import logging
import secrets
import time
from typing import NoReturn

from stream.demo.caller import Caller
from stream.demo.crowd import Crowd, Pace
from stream.demo.view import progress
from stream.demo.worlds import made_up
from stream.errors import Unavailable
from stream.experiment.file import Experiment, spell

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_RETRY_SECONDS = 2.0
_LOG_SECONDS = 10.0


def run_traffic(experiment: Experiment, worker: Caller, rate: float, seed: int) -> NoReturn:
    """Waits out a worker that is away. Raises InputError if it refuses the key or the events."""
    world = made_up(experiment, seed)
    log.info("the true best layout is %s", spell(world.best))
    crowd = Crowd(worker, world, secrets.randbits(32))  # the same page after a restart, but other visitors
    pace, logged = Pace(), time.monotonic()
    while True:
        now, count = time.monotonic(), pace.due(rate)
        try:
            crowd.convert()
            if count:
                crowd.arrive(count)
        except Unavailable as error:
            log.warning("%s; trying again", error)
            time.sleep(_RETRY_SECONDS)
        if crowd.rates and now >= logged + _LOG_SECONDS:
            logged = now
            log.info("%d visitors, %s", crowd.visitors, progress(crowd, len(crowd.rates)))
            crowd.forget()
        if pace.owed < 1:
            time.sleep(_TICK_SECONDS)

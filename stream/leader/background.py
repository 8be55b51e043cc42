"""Gives time to experiments that are catching up or relearning, without holding up the events of the others."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from stream.leader.attempts import MAX_DEATHS, Attempts
from stream.leader.trial_store import KafkaTrialLog
from stream.learn.pipeline import Pipeline

_AT_ONCE = 8  # each may hold a second model in memory
_TURN_SECONDS = 0.3
_REST = 4  # after relearning unasked, an experiment waits this many times as long before it does so again
_PREFIX = "learn "


@dataclass
class _Job:
    label: str
    seconds: float = 0.0


class Background:
    def __init__(self, pipeline: Pipeline[KafkaTrialLog], attempts: Attempts) -> None:
        self._pipeline, self._attempts = pipeline, attempts
        self._waiting = dict.fromkeys(pipeline.experiments)  # those that may have work, in order
        self._jobs: dict[str, _Job] = {}
        self._rest_until: dict[str, float] = {}
        self._turn_at = 0.0

    def hurry(self, name: str) -> None:
        """Someone has asked for its work."""
        self._rest_until.pop(name, None)

    def plan(self, changed: Iterable[str], *, begin: bool) -> None:
        """Chooses what to work on, if it may `begin`. Commit before the next `step`."""
        experiments, now = self._pipeline.experiments, time.monotonic()
        names = [name for name in [*self._waiting, *changed] if name in experiments and experiments[name].has_work]
        self._waiting = dict.fromkeys(names)
        self._rest_until = {name: until for name, until in self._rest_until.items() if until > now}
        jobs = {
            name: self._jobs.get(name) or _Job(_PREFIX + experiments[name].training.work_label)
            for name in self._waiting
        }
        self._attempts.keep_only(_PREFIX, [job.label for job in jobs.values()])
        for name, job in list(jobs.items()):
            if self._attempts.deaths(job.label) >= MAX_DEATHS:
                self._pipeline.set_aside(name, f"the learner died {MAX_DEATHS} times while reading its stored trials")
            if not experiments[name].has_work or (name in self._rest_until and not experiments[name].training.behind):
                del jobs[name]
        count = self._attempts.may_run_together([job.label for job in jobs.values()][:_AT_ONCE])
        self._jobs = dict(list(jobs.items())[: count if begin else 0])
        for job in self._jobs.values():
            self._attempts.begin(job.label)

    def step(self, *, busy: bool) -> bool:
        """Works for a moment, and returns whether a job ended. While events are waiting it takes half of the time."""
        started, ended = time.monotonic(), False
        if busy and started < self._turn_at:
            return False
        while self._jobs and (now := time.monotonic()) < started + _TURN_SECONDS:
            job = self._jobs.pop(name := next(iter(self._jobs)))
            live = self._pipeline.experiments.get(name)
            done = not (live and live.has_work) or self._pipeline.work(name)
            job.seconds += time.monotonic() - now
            if not done:
                self._jobs[name] = job  # to the back
            else:
                ended, self._rest_until[name] = True, time.monotonic() + _REST * job.seconds
                self._attempts.finish(job.label)
        self._turn_at = 2 * time.monotonic() - started
        return ended

"""A group's pipeline with no broker, which can be thrown away and rebuilt from what a leader would have stored."""

from stream.experiment.actions import Apply, Command
from stream.join.journal import Journal, read_entries, read_visitor_entries
from stream.learn.host import Host
from stream.learn.pipeline import Pipeline
from stream.learn.trial_log import MemoryLog
from stream.records.checkpoint import ExperimentState, Head, TrainerState, checkpoint_record, read_checkpoint


class Group(Host):
    """Has the pipeline's methods too. A model that fails is set aside, as by the leader."""

    def __init__(self, *experiments):
        self.head, self.journal, self.entries, self.logs = Head(), Journal(), [], {}
        self.steps, self.published, self.visitor_entries = [], {}, []
        self.pipeline = Pipeline(self.head.group, self._log, self, self.journal)
        for experiment in experiments:
            self.do(experiment.name, Apply(experiment))

    def __getattr__(self, name):
        return getattr(self.pipeline, name)

    def do(self, name, action, time_ms=0):
        self.steps.append((name, type(action).__name__))
        return self.pipeline.run(Command(name, action, f"id{len(self.steps)}"), time_ms)

    def catch_up(self):
        for name, live in self.experiments.items():
            while live.has_work:
                self.work(name)

    def snapshot(self, name="page"):
        self.catch_up()
        (self.published[name],) = self.snapshots([name])
        return self.published[name]

    def model(self, name="page"):
        self.catch_up()
        return self.experiments[name].trainer_state().model

    def restart(self):
        before = {name: self.counts(name) for name in self.experiments}
        (least_ms, most_ms), watermark_ms = self.journal_needs(), self.head.group.join.watermark_ms
        self.entries += self.journal.drain()
        self.entries = [entry for entry in self.entries if max(least_ms, min(entry[1], most_ms)) >= watermark_ms]
        oldest_ms = self.head.group.join.orders.expired_ms
        self.visitor_entries += self.journal.drain_visitors()
        self.visitor_entries = [entry for entry in self.visitor_entries if entry[1] >= oldest_ms]
        states = [_stored(self.state_of(name), ExperimentState) for name in self.experiments]
        trainers = {
            name: _stored(live.trainer_state(), TrainerState)
            for name, live in self.experiments.items()
            if live.trainer_version()
        }
        self.head = _stored(self.head, Head)
        self.pipeline = Pipeline(self.head.group, self._log, self, self.journal)
        visitors = read_visitor_entries(value for value, _ in self.visitor_entries)
        self.restore(states, trainers.get, lambda: read_entries(value for value, _ in self.entries), visitors)
        return before

    def took_step(self, name, text):
        self.steps.append((name, text))

    def failed(self, name, error):
        self.steps.append((name, repr(error)))

    def last_snapshot(self, name):
        return self.published.get(name)

    def _log(self, state):
        return self.logs.setdefault(state.definition.era, MemoryLog())


def _stored(state, shape):
    return read_checkpoint(checkpoint_record(state), shape)

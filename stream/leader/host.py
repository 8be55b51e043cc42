"""What the leader has to tell people: its answers to their commands, and the steps that it took by itself."""

import logging
from collections.abc import Mapping

from stream.experiment.actions import CONTROLS, Command
from stream.kafka.log import Log
from stream.kafka.settings import Settings
from stream.kafka.writer import Writer
from stream.leader.trial_store import KafkaTrialLog
from stream.learn.host import Host
from stream.learn.live import LiveExperiment
from stream.records.commands import ANSWERS_KEY, STEP_KEY, Answer, Step, answers_record
from stream.records.latest import latest_snapshots
from stream.records.snapshot import Origin, Snapshot

log = logging.getLogger(__name__)

_ANSWERS_IN_A_RECORD = 100


class KafkaHost(Host):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._steps: list[Step] = []
        self._answers: dict[str, Answer] = {}  # by command id
        self._working: dict[str, str] = {}  # the experiment of each command that has had only its first answer

    @property
    def has_news(self) -> bool:
        return bool(self._steps or self._answers)

    @property
    def stepped(self) -> set[str]:
        """The experiments with a step that has yet to be written."""
        return {step.name for step in self._steps}

    @property
    def awaited(self) -> bool:
        """Whether someone is waiting for an experiment's work to end."""
        return bool(self._working)

    def took_step(self, name: str, text: str) -> None:
        self.note(Step(name, text))

    def failed(self, name: str, error: Exception) -> None:
        log.error("%s: its model failed", name, exc_info=error)

    def last_snapshot(self, name: str) -> Snapshot | None:
        return self.published().get(name, (None, None))[1]

    def published(self) -> dict[str, tuple[Origin, Snapshot | None]]:
        with Log(self._settings, self._settings.snapshots) as snapshots:
            return latest_snapshots(message.value() for message in snapshots.to_end()).latest

    def note(self, step: Step) -> None:
        log.warning("%s: %s", step.name, step.text)
        self._steps.append(step)

    def answer(self, command: Command, answer: Answer, live: LiveExperiment[KafkaTrialLog] | None) -> None:
        """A command that leaves its experiment with work to do gets a second answer when that is done."""
        if live and live.has_work and not answer.refusal and not isinstance(command.action, CONTROLS):
            answer, self._working[command.id] = Answer(working=True), command.name
        self._answers[command.id] = answer

    def answer_finished(self, experiments: Mapping[str, LiveExperiment[KafkaTrialLog]]) -> set[str]:
        """Gives those second answers, and returns their experiments."""
        finished = set()
        for id, name in list(self._working.items()):
            if (live := experiments.get(name)) is None or not live.has_work:
                fault = live and live.fault and f"{name!r} was set aside: {live.fault}"
                self._answers[id] = Answer(fault or None)
                finished.add(self._working.pop(id))
        return finished

    def write(self, writer: Writer) -> None:
        for step in self._steps:
            writer.put(self._settings.commands, STEP_KEY + step.name, step.to_bytes())
        answers = list(self._answers.items())
        for start in range(0, len(answers), _ANSWERS_IN_A_RECORD):
            record = answers_record(dict(answers[start : start + _ANSWERS_IN_A_RECORD]))
            writer.put(self._settings.checkpoints, ANSWERS_KEY, record)
        self._steps, self._answers = [], {}

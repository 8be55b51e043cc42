"""Keeps the checkpoint in its compacted topic, and reads it back.

The head and the experiments that changed are written with every commit. A model's state can be large, so only as
many as fit in one commit are, and an experiment that is short of bytes (budget.py) stores its model only when enough
trials have come. One that waits loses nothing, since it catches up from the record of trials.
"""

from collections import Counter
from collections.abc import Callable, Collection
from itertools import count, takewhile

from stream.kafka.log import latest
from stream.kafka.settings import Settings
from stream.kafka.writer import Writer
from stream.leader.trial_store import KafkaTrialLog
from stream.learn.pipeline import Pipeline
from stream.learn.training import ModelVersion
from stream.records.checkpoint import ExperimentState, Head, TrainerState, checkpoint_record, read_checkpoint
from stream.records.checkpoint_v1 import translated
from stream.records.commands import ANSWERS_KEY
from stream.records.envelope import unseal

_PART_BYTES = 800_000
_MODEL_BYTES = 16 << 20  # in one commit
_MODEL_BYTES_A_TRIAL = 30


class CheckpointStore:
    def __init__(self, settings: Settings) -> None:
        """Reads the last checkpoint, so fence the last leader first. Raises FormatError if it is unreadable."""
        self._topic = settings.checkpoints
        self._records = latest(settings, self._topic)
        self._keys = self._records.keys() - {ANSWERS_KEY}  # those that have a value in the topic
        self._stored: dict[str, ModelVersion | None] = {}  # by experiment, which version of its model that is
        self._model_bytes: dict[str, int] = {}
        self._waiting: dict[str, None] = {}  # experiments whose model may have changed, the longest waiting first
        self.head: Head | None = None
        self.experiments: list[ExperimentState] = []
        self.translated: dict[str, TrainerState] = {}  # the models of a checkpoint of 0.1.0
        version = unseal("checkpoint", self._value("head"))[0] if "head" in self._records else 0
        self._replace_all = version < 2  # whatever the topic holds is then of no further use
        if version == 1:
            self.head, self.experiments, self.translated = translated(self._records)
        elif version:
            self.head = read_checkpoint(self._value("head"), Head)
            names = [key for key in self._records if key.startswith("experiment/") and key.count("/") == 1]
            self.experiments = [read_checkpoint(self._value(key), ExperimentState) for key in names]

    def trainer(self, name: str) -> TrainerState | None:
        data = self._value(f"model/{name}")
        return read_checkpoint(data, TrainerState) if data else self.translated.get(name)

    def restored(self, pipeline: Pipeline[KafkaTrialLog]) -> None:
        """Lets go of what was read."""
        for name, live in pipeline.experiments.items():
            self._stored[name] = live.trainer_version() if f"model/{name}" in self._records else None
        self._records, self.experiments, self.translated = {}, [], {}

    def write(
        self,
        writer: Writer,
        head: Head,
        pipeline: Pipeline[KafkaTrialLog],
        names: Collection[str],
        short_of_bytes: Callable[[str], bool],
    ) -> Counter[str]:
        """Adds the head and these experiments to the open transaction. Returns the bytes that each took."""
        budget: float = _MODEL_BYTES
        sizes = Counter[str]()
        if self._replace_all:
            for key in self._keys:
                writer.put(self._topic, key, None)
            self._keys, self._replace_all, names, budget = set(), False, pipeline.experiments, float("inf")
        for name in names:
            if name in pipeline.experiments:
                self._put(writer, f"experiment/{name}", data := checkpoint_record(pipeline.state_of(name)))
                self._waiting[name], sizes[name] = None, len(data)
            else:
                self._put(writer, f"experiment/{name}", b"")
                self._put(writer, f"model/{name}", b"")
                self._waiting.pop(name, None)
                self._stored.pop(name, None)
                self._model_bytes.pop(name, None)
        while self._waiting and budget > 0:
            del self._waiting[name := next(iter(self._waiting))]
            live = pipeline.experiments[name]
            if (version := live.trainer_version()) is None or version == self._stored.get(name):
                continue
            if not (short_of_bytes(name) and self._is_nearly_stored(name, version)):
                self._put(writer, f"model/{name}", data := checkpoint_record(live.trainer_state()))
                self._stored[name], self._model_bytes[name] = version, len(data)
                budget, sizes[name] = budget - len(data), sizes[name] + len(data)
        self._put(writer, "head", checkpoint_record(head))
        return sizes

    def _is_nearly_stored(self, name: str, version: ModelVersion) -> bool:
        stored = self._stored.get(name)
        if stored is None or stored != version._replace(position=stored.position):
            return False
        return (version.position - stored.position) * _MODEL_BYTES_A_TRIAL < self._model_bytes.get(name, 0)

    def _put(self, writer: Writer, key: str, data: bytes) -> None:
        """In as many records as it needs, and deletes any further ones that an earlier value had."""
        for number in count():
            part_key, part = _part_key(key, number), data[number * _PART_BYTES : (number + 1) * _PART_BYTES]
            if not part and part_key not in self._keys:
                return
            writer.put(self._topic, part_key, part or None)
            (self._keys.add if part else self._keys.discard)(part_key)

    def _value(self, key: str) -> bytes:
        return b"".join(takewhile(bool, (self._records.get(_part_key(key, number), b"") for number in count())))


def _part_key(key: str, number: int) -> str:
    return f"{key}/{number}" if number else key

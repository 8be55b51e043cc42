"""Sends requests to Kafka's admin API so that they succeed while a broker is dead, and says why if they do not."""

import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from stream.errors import Unavailable
from stream.kafka.connect import Denied, client, explain, is_denied
from stream.kafka.settings import Settings

Key = TypeVar("Key")

_REACH_SECONDS = 5.0
_TRIES = 8  # how often a request is sent within its time limit
_SILENT_SECONDS = 3.0  # with no answer from any broker for this long, the whole cluster may have been away
_LOGIN_FAILED = (KafkaError._AUTHENTICATION, KafkaError._SSL)
REFUSED = (
    KafkaError.POLICY_VIOLATION,
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_REQUEST,
    KafkaError.INVALID_PARTITIONS,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError.TOPIC_EXCEPTION,
)
_FINAL = (*REFUSED, KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.TOPIC_ALREADY_EXISTS, KafkaError.OFFSET_OUT_OF_RANGE)


class AdminRequests:
    """Threads may share it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # By time.monotonic(): since when some broker has answered with no long break, and when one last did.
        self.answering_since = self._answered_at = float("-inf")
        # The callback must not refer to `self`: the cycle would keep the client's threads alive until a collection.
        self._errors: deque[KafkaError] = deque(maxlen=100)
        self.client = client(AdminClient, settings, {"error_cb": self._errors.append})

    def wait_for_broker(self) -> None:
        """Raises Unavailable within seconds if none answers."""
        deadline, seconds = time.monotonic() + _REACH_SECONDS, 0.5
        while (left := deadline - time.monotonic()) > 0:
            if self._refresh([self._settings.snapshots], min(seconds, left)):
                return
            if (error := self._connection_error()) and error.code() in _LOGIN_FAILED:
                break
            seconds *= 2
        raise Unavailable(
            f"cannot reach Kafka at {self._settings.bootstrap_servers} "
            f"({explain(self._settings, self._connection_error() or 'no answer')}); "
            "start it, or check --bootstrap-servers and --kafka-config"
        )

    def ask(
        self, request: Callable[[float], Mapping[Key, Future[Any]]], seconds: float, topics: Collection[str] = ()
    ) -> Mapping[Key, Future[Any]]:
        """Sends a request until it gets a final answer or the time is up. Returns futures that are done.

        librdkafka picks the broker for a request from cached metadata, and would go on picking a dead one for
        minutes. So the metadata, with the leaders of `topics`, is refreshed before each new try. Earlier tries stay
        open, as their broker may only be slow.
        """
        deadline, tries = time.monotonic() + seconds, []
        while True:
            next_try_at = time.monotonic() + seconds / _TRIES
            tries.append(request(max(deadline - time.monotonic(), seconds / _TRIES)))
            wait(tries[-1].values(), seconds / _TRIES)
            for answers in tries:
                if all(answer.done() and is_final(error_of(answer)) for answer in answers.values()):
                    self._note_answer()
                    return answers
            if time.monotonic() >= deadline:
                wait(tries[0].values())
                return tries[0]
            time.sleep(max(0.0, min(next_try_at - time.monotonic(), 0.25)))
            self._refresh(topics or [self._settings.snapshots], 1.0)

    def _refresh(self, topics: Collection[str], seconds: float) -> bool:
        """Whether any broker answered."""
        try:
            for topic in topics:
                self.client.list_topics(topic, seconds)
        except KafkaException:
            return False
        self._note_answer()
        return True

    def _note_answer(self) -> None:
        now = time.monotonic()
        if now > self._answered_at + _SILENT_SECONDS:
            self.answering_since = now
        self._answered_at = now
        self.client.poll(0)
        self._errors.clear()

    def _connection_error(self) -> KafkaError | None:
        """The error that best says why no broker has answered lately."""
        self.client.poll(0)
        errors = [error for error in self._errors.copy() if error.code() != KafkaError._ALL_BROKERS_DOWN]
        return min(errors, key=lambda error: error.code() not in _LOGIN_FAILED, default=None)

    def results(
        self, answers: Mapping[str, Future[Any]], task: str, right: str, harmless: int | None = None
    ) -> dict[str, Any]:
        """By topic, leaving out those whose error is `harmless`. Names every topic for which the right is missing."""
        errors = {name: error for name, answer in answers.items() if (error := error_of(answer))}
        if denied := ", ".join(name for name, error in errors.items() if is_denied(error)):
            raise Denied(f"cannot {task} a topic: not authorized; grant {right} on topic {denied}")
        for name, error in errors.items():
            if error.code() != harmless:
                raise Unavailable(f"cannot {task} {name}: {explain(self._settings, self._connection_error() or error)}")
        return {name: answer.result() for name, answer in answers.items() if name not in errors}


def error_of(answer: Future[Any]) -> KafkaError | None:
    failure = answer.exception()
    if failure is not None and not isinstance(failure, KafkaException):
        raise failure
    return None if failure is None else failure.args[0]


def is_final(error: KafkaError | None) -> bool:
    return error is None or error.code() in _FINAL or is_denied(error)

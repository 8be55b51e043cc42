"""Makes Kafka clients from the user's settings, and turns their errors into one line."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from confluent_kafka import KafkaError, KafkaException

from stream.errors import InputError, Unavailable
from stream.kafka.settings import Settings

T = TypeVar("T")

KAFKA_FAULTS = (KafkaException, Unavailable)  # for callers that retry; `explain` takes their first argument

_DENIED = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
)


def client(kind: Callable[[dict[str, Any]], T], settings: Settings, own: Mapping[str, object]) -> T:
    """A producer, consumer or admin client. Raises InputError if the user's properties are wrong."""
    try:
        return kind(settings.client_config(own))
    except (KafkaException, ValueError, TypeError) as error:
        raise InputError(f"--kafka-config: {explain(settings, error.args[0])}") from None


@contextmanager
def answering(settings: Settings, task: str, right: str = "") -> Iterator[None]:
    """Turns Kafka's errors into Unavailable. `right` is the ACL that the task needs, such as "Read on topic t"."""
    try:
        yield
    except KafkaException as error:
        raise Unavailable(f"cannot {task}: {explain(settings, error.args[0], right)}") from None


def explain(settings: Settings, error: object, right: str = "") -> str:
    """One line about a Kafka error, with none of the user's secrets in it. If an ACL is missing, it names `right`."""
    if right and isinstance(error, KafkaError) and error.code() in _DENIED:
        return f"not authorized; grant {right}"
    text = error.str() if isinstance(error, KafkaError) else str(error)
    if isinstance(error, KafkaError) and text.strip().endswith(":"):  # the broker gave no words
        text += error.name()
    for key, value in settings.properties.items():
        if value and re.search("password|secret|pem|jaas|oauthbearer.config|passphrase", key):
            text = text.replace(value, "[hidden]")
    return " ".join(re.sub(r" \(after \d+ms in state .*", "", text).split())

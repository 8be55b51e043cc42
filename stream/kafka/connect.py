"""Makes Kafka clients from the user's settings, and turns their errors into one line."""

import logging
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer

from stream.errors import InputError, Unavailable
from stream.kafka.settings import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")

KAFKA_FAULTS = (KafkaException, Unavailable)  # for callers that retry; `explain` takes their first argument

_DENIED = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
)


class Denied(Unavailable):
    """An ACL is missing. The message names it."""


def client(kind: Callable[[dict[str, Any]], T], settings: Settings, own: Mapping[str, object]) -> T:
    """A producer, consumer or admin client. Raises InputError if the user's properties are wrong."""
    config = settings.client_config(own)
    if "oauth_cb" in config:
        config["oauth_cb"] = partial(_get_token, settings, _token_function(settings))
    return _build(kind, settings, config)


def check_consumer_properties(settings: Settings) -> None:
    """Raises InputError now if no consumer could be built later, on a thread where nobody would hear of it."""
    if settings.properties:
        _build(Consumer, settings, _offline(settings, {"group.id": settings.group})).close()
    if "oauth_cb" in settings.properties:
        # confluent-kafka would drop the function's error, and report a timeout 10 seconds later.
        function = _token_function(settings)
        try:
            _, expiry, *_ = function(settings.properties.get("sasl.oauthbearer.config"))
            float(expiry)
        except Exception as error:
            cause = explain(settings, f"{type(error).__name__}: {error}")
            raise InputError(f"--kafka-config: oauth_cb must return a token and its expiry time: {cause}") from None


def check_transaction_properties(settings: Settings) -> None:
    """Raises InputError now if a learner could not build its producer once it is elected."""
    if settings.properties:
        _build(Producer, settings, _offline(settings, {"transactional.id": settings.group, "linger.ms": 5}))


@contextmanager
def translating_errors(settings: Settings, task: str, right: str = "") -> Iterator[None]:
    """Turns Kafka's errors into Unavailable. `right` is the ACL that the task needs, such as "Read on topic t"."""
    try:
        yield
    except KafkaException as error:
        kind = Denied if is_denied(error.args[0]) else Unavailable
        raise kind(f"cannot {task}: {explain(settings, error.args[0], right)}") from None


def cannot_read(settings: Settings, topic: str, error: KafkaError | None = None) -> Unavailable:
    """With no error, Kafka has fallen silent."""
    cause = "Kafka did not answer" if error is None else explain(settings, error, f"Read on topic {topic}")
    return Unavailable(f"cannot read {topic}: {cause}")


def is_denied(error: object) -> bool:
    return isinstance(error, KafkaError) and error.code() in _DENIED


def explain(settings: Settings, error: object, right: str = "") -> str:
    """One line about a Kafka error, with none of the user's secrets in it. If an ACL is missing, it names `right`."""
    if isinstance(error, KafkaError) and is_denied(error):
        if error.code() == KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
            right = f"Write on transactional id {settings.group}"
        elif error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED and " on group " not in right:
            right = f"Describe on group {settings.group}"  # every consumer looks for its group's coordinator
        if right:
            return f"not authorized; grant {right}"
    text = error.str() if isinstance(error, KafkaError) else str(error)
    if isinstance(error, KafkaError) and text.strip().endswith(":"):  # the broker gave no words
        text += error.name()
    for key, value in settings.properties.items():
        if value and re.search("password|secret|pem|jaas|oauthbearer.config|passphrase", key):
            text = text.replace(value, "[hidden]")
    return " ".join(re.sub(r" \(after \d+ms in state .*", "", text).split())


def _build(kind: Callable[[dict[str, Any]], T], settings: Settings, config: dict[str, Any]) -> T:
    try:
        return kind(config)
    except (KafkaException, ValueError, TypeError, ImportError) as error:
        raise InputError(f"--kafka-config: {explain(settings, error.args[0])}") from None


def _offline(settings: Settings, own: Mapping[str, object]) -> dict[str, Any]:
    """The configuration of a client that connects to nothing."""
    return {
        key: value for key, value in settings.client_config(own).items() if key not in ("bootstrap.servers", "oauth_cb")
    }


def _token_function(settings: Settings) -> Callable[[str | None], Any]:
    """A file names it as module:function. From Python, the function itself may be given."""
    given: object = settings.properties["oauth_cb"]
    try:
        function = pkgutil.resolve_name(given) if isinstance(given, str) else given
    except Exception as error:  # importing runs the user's code
        raise InputError(
            f"--kafka-config: oauth_cb: {explain(settings, error)}; write module:function, for a module on PYTHONPATH"
        ) from None
    if not callable(function):
        raise InputError(f"--kafka-config: oauth_cb: {given} is not a function; write module:function")
    return function  # type: ignore[no-any-return]


def _get_token(settings: Settings, function: Callable[[str | None], Any], config: str | None) -> Any:
    try:
        return function(config)
    except Exception as error:
        log.warning("oauth_cb failed, and will be called again: %s", explain(settings, error))
        raise

"""Decodes a source's records.

Most records match no rule. So each is first skimmed for the few top-level keys that decide that, and only one that
matches is read for the rest.
"""

from collections.abc import Collection, Mapping
from typing import Any, Protocol, TypeAlias, TypedDict

import msgspec

from stream.errors import InputError
from stream.events import wire
from stream.events.wire import BadEvent
from stream.ingest.snowplow import SnowplowTsv
from stream.kafka.log import Message

Record: TypeAlias = Mapping[str, Any]

INSTALL_REGISTRY = "pip install 'mvt-stream[registry]'"


class Format(Protocol):
    """Both methods raise BadEvent, or Unavailable if Schema Registry is needed and does not answer."""

    def skim(self, value: bytes, message: Message) -> Record: ...

    def read(self, value: bytes, message: Message) -> Record: ...


class Json:
    def __init__(self, skimmed_keys: Collection[str], all_keys: Collection[str]) -> None:
        self._skimming, self._reading = _decoder(skimmed_keys), _decoder(all_keys)

    def skim(self, value: bytes, message: Message) -> Record:
        try:
            return self._skimming.decode(value)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return _parse(value, self._skimming)

    def read(self, value: bytes, message: Message) -> Record:
        return _parse(value, self._reading)


class Formats:
    """Makes each topic's decoder. `registry` has the properties of Schema Registry's client, with its `url`."""

    def __init__(self, registry: Mapping[str, str]) -> None:
        self._registry = registry

    def of(self, name: str, skimmed_keys: Collection[str], all_keys: Collection[str]) -> Format:
        if name == "json":
            return Json(skimmed_keys, all_keys)
        if name == "snowplow":
            return SnowplowTsv()
        try:
            from stream.ingest.registered import Registered
        except ImportError:
            raise InputError(f"format: {name} needs more packages; run {INSTALL_REGISTRY}") from None
        if "url" not in self._registry:
            raise InputError(f"format: {name} needs Schema Registry; give its address with --schema-registry")
        return Registered(name, self._registry, skimmed_keys)


def _decoder(keys: Collection[str]) -> "msgspec.json.Decoder[Record]":
    """Builds only these keys' values, and passes over the rest."""
    return msgspec.json.Decoder(TypedDict("Wanted", dict.fromkeys(keys, Any), total=False))  # type: ignore[operator]


def _parse(value: bytes, decoder: "msgspec.json.Decoder[Record]") -> Record:
    try:
        return wire.parse(wire.unframed(value), decoder)
    except BadEvent as error:
        cause = str(error).rsplit("; ", 1)[0]  # its advice is for the producers of our own topics
        raise BadEvent("wrong_format", f"{cause}; check `format` in the sources file") from None

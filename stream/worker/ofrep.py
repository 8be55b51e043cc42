"""OpenFeature's remote evaluation protocol: the flag is the experiment, and its value the layout."""

from typing import Any, Literal, TypeAlias

import msgspec
from xxhash import xxh3_128_hexdigest

from stream.client.connection import Connection
from stream.decide.policy import Arm, Policy
from stream.errors import InputError, UnknownExperiment
from stream.events.wire import Visitor
from stream.experiment.file import Layout
from stream.worker.http import JSON, NotJson, Reply, Request, encode, parse
from stream.worker.meter import Meter

Reason: TypeAlias = Literal["SPLIT", "STATIC", "TARGETING_MATCH"]

FLAGS = "/ofrep/v1/evaluate/flags"


class EvaluationRequest(msgspec.Struct):
    """In the context, `targetingKey` is the visitor and `exclude` lists variants by slot."""

    context: dict[str, Any] | None = None


class Metadata(msgspec.Struct, omit_defaults=True):
    id: str
    arm: Arm
    snapshot: int
    propensity: float | None = None  # if the experiment asks for it


class Evaluation(msgspec.Struct):
    key: str
    value: Layout
    reason: Reason
    variant: str
    metadata: Metadata


class EvaluationFailure(msgspec.Struct, rename="camel", omit_defaults=True):
    error_code: Literal["PARSE_ERROR", "INVALID_CONTEXT", "FLAG_NOT_FOUND", "GENERAL"]
    error_details: str
    key: str | None = None


class Evaluations(msgspec.Struct):
    flags: list[Any]  # each an Evaluation or an EvaluationFailure


class _Asked(msgspec.Struct, rename="camel"):
    targeting_key: Visitor = None
    exclude: dict[str, list[str]] | str | bool | None = None  # a plain value is a context key of that name


_REQUEST = msgspec.json.Decoder(EvaluationRequest)


class Ofrep:
    def __init__(self, connection: Connection, meter: Meter) -> None:
        self._connection, self._meter = connection, meter

    async def flag(self, request: Request) -> Reply:
        context, visitor, exclude = _read(request.body)
        policy = self._connection.policy(request.path[len(FLAGS) + 1 :])
        return Reply(200, encode(self._evaluate(policy, visitor, context, exclude)))

    async def flags(self, request: Request) -> Reply:
        context, visitor, exclude = _read(request.body)
        flags: list[Evaluation | EvaluationFailure] = []
        for name, policy in sorted(self._connection.policies().items()):
            # One context serves every experiment, so each heeds only the names that it has.
            slots = policy.snapshot.experiment.slots
            own = {slot: list(set(exclude[slot]).intersection(slots[slot])) for slot in slots if slot in exclude}
            try:
                flags.append(self._evaluate(policy, visitor, context, own))
            except InputError as error:
                flags.append(failure(error, name))
        # Decision ids are new each time, so the ETag leaves them out. A caller who gets 304 keeps its old ids.
        state = [(flag.key, flag.value, flag.metadata.arm) if isinstance(flag, Evaluation) else flag for flag in flags]
        tag = f'"{xxh3_128_hexdigest(encode(state) + request.body)}"'.encode()
        if tag in request.headers.get(b"if-none-match", b""):
            return Reply(304, b"", ((b"etag", tag),))
        return Reply(200, encode(Evaluations(flags)), (*JSON, (b"etag", tag)))

    def _evaluate(
        self, policy: Policy, visitor: Visitor, context: dict[str, Any], exclude: dict[str, list[str]]
    ) -> Evaluation:
        decision, name = policy.decide(visitor, context, exclude), policy.snapshot.experiment.name
        self._meter.decided(name, decision)
        reason: Reason = "SPLIT"
        if policy.snapshot.shipped:  # a provider may keep a STATIC value for every context
            reason = "TARGETING_MATCH" if policy.snapshot.shipped_by_context else "STATIC"
        variant = ",".join(map("=".join, decision.layout.items()))
        metadata = Metadata(decision.id, decision.arm, decision.snapshot, decision.propensity)
        return Evaluation(name, decision.layout, reason, variant, metadata)


def failure(error: Exception, key: str | None) -> EvaluationFailure:
    if isinstance(error, UnknownExperiment):
        return EvaluationFailure("FLAG_NOT_FOUND", str(error), key)
    if isinstance(error, NotJson):
        return EvaluationFailure("PARSE_ERROR", str(error), key)
    return EvaluationFailure("INVALID_CONTEXT" if isinstance(error, InputError) else "GENERAL", str(error), key)


def _read(body: bytes) -> tuple[dict[str, Any], Visitor, dict[str, list[str]]]:
    context = parse(body, _REQUEST).context or {}
    try:
        asked = msgspec.convert(context, _Asked)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$")
        raise InputError(f"context{place[:-1]}: {cause}") from None
    return context, asked.targeting_key, asked.exclude if isinstance(asked.exclude, dict) else {}

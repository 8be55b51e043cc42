"""OpenFeature's remote evaluation protocol: the flag is the experiment, and its value the layout."""

from typing import Any, Literal, TypeAlias

import msgspec
from xxhash import xxh3_128_hexdigest

from stream.client.connection import Connection
from stream.decide.decision import TokenStatus
from stream.decide.policy import Policy
from stream.errors import InputError, UnknownExperiment
from stream.events.wire import Visitor
from stream.experiment.arm import ArmName
from stream.experiment.file import Experiment, Layout
from stream.worker.http import JSON, NotJson, Reply, Request, encode, next_turn, parse
from stream.worker.meter import Meter

Reason: TypeAlias = Literal["SPLIT", "STATIC", "TARGETING_MATCH"]

FLAGS = "/ofrep/v1/evaluate/flags"


class EvaluationRequest(msgspec.Struct):
    """In the context, `targetingKey` is the visitor, and `exclude`, `force` and `token` are as for /v1/decide.

    `token` may also be an object, with a token for each experiment.
    """

    context: dict[str, Any] | None = None


class Metadata(msgspec.Struct, omit_defaults=True):
    id: str
    arm: ArmName
    snapshot: int
    propensity: float | None = None  # if the experiment asks for it
    token: str | None = None
    token_status: TokenStatus | None = None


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
    force: Layout | list[Any] | str | float | bool | None = None  # the same
    token: Any = None

    def excluded(self) -> dict[str, list[str]]:
        return self.exclude if isinstance(self.exclude, dict) else {}

    def forced(self) -> Layout:
        return self.force if isinstance(self.force, dict) else {}

    def token_for(self, experiment: Experiment) -> Any:
        if isinstance(self.token, dict):
            return self.token.get(experiment.name)
        return None if "token" in experiment.context else self.token


_REQUEST = msgspec.json.Decoder(EvaluationRequest)


class Ofrep:
    def __init__(self, connection: Connection, meter: Meter) -> None:
        self._connection, self._meter = connection, meter

    async def flag(self, request: Request) -> Reply:
        context, asked = _read(request.body)
        policy = self._connection.policy(request.path[len(FLAGS) + 1 :])
        await next_turn()
        evaluation = self._evaluate(policy, context, asked, asked.excluded(), asked.forced())
        await next_turn()
        return Reply(200, encode(evaluation))

    async def flags(self, request: Request) -> Reply:
        context, asked = _read(request.body)
        exclude, force = asked.excluded(), asked.forced()
        flags: list[Evaluation | EvaluationFailure] = []
        for name, policy in sorted(self._connection.policies().items()):
            # One context serves every experiment, so each heeds only the names that it has.
            slots = policy.snapshot.experiment.slots
            own = {slot: list(set(exclude[slot]).intersection(slots[slot])) for slot in slots if slot in exclude}
            forced = {slot: variant for slot, variant in force.items() if variant in slots.get(slot, ())}
            try:
                flags.append(self._evaluate(policy, context, asked, own, forced))
            except InputError as error:
                flags.append(failure(error, name))
        # Decision ids are new each time, so the ETag leaves them out. A caller who gets 304 keeps its old ids.
        state = [(flag.key, flag.value, flag.metadata.arm) if isinstance(flag, Evaluation) else flag for flag in flags]
        tag = f'"{xxh3_128_hexdigest(encode(state) + request.body)}"'.encode()
        if tag in request.headers.get(b"if-none-match", b""):
            return Reply(304, b"", ((b"etag", tag),))
        return Reply(200, encode(Evaluations(flags)), (*JSON, (b"etag", tag)))

    def _evaluate(
        self, policy: Policy, context: dict[str, Any], asked: _Asked, exclude: dict[str, list[str]], force: Layout
    ) -> Evaluation:
        snapshot, name = policy.snapshot, policy.snapshot.origin.name
        token = asked.token_for(snapshot.experiment)
        made = policy.decide(asked.targeting_key, context, exclude, force=force, token=token)
        self._meter.decided(name, made)
        # A provider may keep a STATIC value for every context, and may answer DISABLED with the caller's default.
        reason: Reason = "SPLIT"
        if force or snapshot.state != "running":
            reason = "TARGETING_MATCH" if force or snapshot.paused or snapshot.shipped_by_context else "STATIC"
        variant = ",".join(map("=".join, made.layout.items()))
        metadata = Metadata(made.id, made.arm, made.snapshot, made.propensity, made.token, made.token_status)
        return Evaluation(name, made.layout, reason, variant, metadata)


def failure(error: Exception, key: str | None) -> EvaluationFailure:
    if isinstance(error, UnknownExperiment):
        return EvaluationFailure("FLAG_NOT_FOUND", str(error), key)
    if isinstance(error, NotJson):
        return EvaluationFailure("PARSE_ERROR", str(error), key)
    return EvaluationFailure("INVALID_CONTEXT" if isinstance(error, InputError) else "GENERAL", str(error), key)


def _read(body: bytes) -> tuple[dict[str, Any], _Asked]:
    context = parse(body, _REQUEST).context or {}
    try:
        asked = msgspec.convert(context, _Asked)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$")
        raise InputError(f"context{place[:-1]}: {cause}") from None
    return context, asked

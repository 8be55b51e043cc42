"""The OpenAPI document, made from the types that the routes read and write."""

from importlib.metadata import version
from typing import Annotated, Any

import msgspec

from stream.decide.decision import Decision
from stream.events.wire import Alias, Conversion, Impression
from stream.worker.api import Accepted, DecideRequest
from stream.worker.http import MAX_BATCH, MAX_BODY_BYTES, MAX_DEPTH, Problem, Status
from stream.worker.ofrep import FLAGS, Evaluation, EvaluationFailure, EvaluationRequest, Evaluations

_FAILURES = {
    "400": "The request is malformed; the message names the field.",
    "401": "The API key is missing or wrong.",
    "403": "The worker has no API key, and the request came from a web page or by a name that is not local.",
    "404": "No such experiment is running.",
    "413": "The body or the list is too long.",
    "503": "The worker is not ready, or Kafka did not confirm the events. Sending again is safe.",
}
_EVENTS = "One or a list. Success means that Kafka has them all; if one is unusable, none is sent."


def document() -> dict[str, Any]:
    schemas: dict[str, Any] = {}

    def json(kind: object) -> dict[str, Any]:
        (schema,), parts = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
        schemas.update(parts)
        return {"application/json": {"schema": schema}}

    def post(name: str, summary: str, takes: object, gives: object, fails: type) -> dict[str, Any]:
        responses = {status: {"description": text, "content": json(fails)} for status, text in _FAILURES.items()}
        return {
            "operationId": name,
            "summary": summary,
            "requestBody": {"required": True, "content": json(takes)},
            "responses": {"200": {"description": "Done.", "content": json(gives)}, **responses},
        }

    def get(name: str, summary: str, content: dict[str, Any], *failures: str) -> dict[str, Any]:
        responses = {status: {"description": _FAILURES[status], "content": json(Problem)} for status in failures}
        responses["200"] = {"description": "Done.", "content": content}
        return {"get": {"operationId": name, "summary": summary, "security": [], "responses": responses}}

    batch = msgspec.Meta(max_length=MAX_BATCH)
    impressions, conversions = Annotated[list[Impression], batch], Annotated[list[Conversion], batch]
    aliases = Annotated[list[Alias], batch]
    flag = post("evaluateFlag", "Evaluate one experiment as a flag.", EvaluationRequest, Evaluation, EvaluationFailure)
    flag["parameters"] = [{"name": "experiment", "in": "path", "required": True, "schema": {"type": "string"}}]
    flags = post("evaluateFlags", "Evaluate every experiment.", EvaluationRequest, Evaluations, EvaluationFailure)
    flags["parameters"] = [{"name": "If-None-Match", "in": "header", "schema": {"type": "string"}}]
    flags["responses"]["304"] = {"description": "The layouts are those of the ETag given."}
    either = [{"$ref": f"#/components/schemas/{kind.__name__}"} for kind in (Evaluation, EvaluationFailure)]
    schemas["Evaluations"]["properties"]["flags"]["items"] = {"oneOf": either}
    paths = {
        "/v1/decide": {"post": post("decide", "Choose a layout.", DecideRequest, Decision, Problem)},
        "/v1/impressions": {"post": post("sendImpressions", _EVENTS, Impression | impressions, Accepted, Problem)},
        "/v1/conversions": {"post": post("sendConversions", _EVENTS, Conversion | conversions, Accepted, Problem)},
        "/v1/aliases": {"post": post("sendAliases", _EVENTS, Alias | aliases, Accepted, Problem)},
        FLAGS: {"post": flags},
        FLAGS + "/{experiment}": {"post": flag},
        "/healthz": get("health", "The process is alive.", json(Status)),
        "/readyz": get("readiness", "The worker has read the snapshot topic and can decide.", json(Status), "503"),
        "/metrics": get("metrics", "Prometheus metrics.", {"text/plain": {"schema": {"type": "string"}}}, "403"),
        "/openapi.json": get("openapi", "This document.", json(dict), "403"),
    }
    limits = f"A body may have {MAX_BODY_BYTES:,} bytes and {MAX_DEPTH} levels of nesting."
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "apiKey": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "mvt-stream worker", "version": version("mvt-stream"), "description": limits},
        "paths": paths,
        "security": [{"bearer": []}, {"apiKey": []}, {}],
        "components": {"schemas": schemas, "securitySchemes": keys},
    }

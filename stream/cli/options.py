"""Options that several commands share."""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from stream.experiment.file import Experiment
from stream.kafka.settings import Settings


def name_of(given: str | None) -> str | None:
    """People pass an experiment's file as readily as its name."""
    return Experiment.load(given).name if given and given.endswith(".toml") and Path(given).is_file() else given


Name = Annotated[str, typer.Argument(metavar="NAME", help="The experiment's name, or its file.", callback=name_of)]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_KAFKA = {
    "bootstrap_servers": "Kafka's address. Default: 127.0.0.1:9092.",
    "topic_prefix": "The start of every topic's name. Default: mvt.",
    "group": "The learner's consumer group and transactional id. Default: mvt.",
    "kafka_config": "A file of librdkafka properties, for TLS and SASL.",
    "impressions_topic": "Default: PREFIX.impressions.",
    "conversions_topic": "Default: PREFIX.conversions.",
}


def with_kafka(command: Callable[..., None]) -> Callable[..., None]:
    """Turns a command's `settings: Settings` parameter into the Kafka options."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(settings=Settings.resolve(**{name: given.pop(name) for name in _KAFKA}), **given)

    signature = inspect.signature(command)
    parameters = [parameter for name, parameter in signature.parameters.items() if name != "settings"]
    for name, text in _KAFKA.items():
        option = Annotated[str | None, typer.Option(help=text, envvar=f"MVT_{name.upper()}")]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option))
    vars(run)["__signature__"] = signature.replace(parameters=parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))

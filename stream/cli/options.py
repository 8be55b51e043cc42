"""Options that several commands share."""

import functools
import inspect
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from stream.errors import InputError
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

_COLUMNS = {
    "period": Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="The column that says when; give it twice for a date and an hour."),
    ],
    "no_period": Annotated[bool | None, typer.Option("--no-period", help="No column of the table says when.")],
    "converted": Annotated[str | None, typer.Option(metavar="COLUMN", help="The outcome, with one impression a row.")],
    "impressions": Annotated[str | None, typer.Option(metavar="COLUMN", help="The count of impressions.")],
    "conversions": Annotated[str | None, typer.Option(metavar="COLUMN", help="The count of conversions.")],
    "value": Annotated[str | None, typer.Option(metavar="COLUMN", help="The amount, if the goal has a value.")],
    "visitor": Annotated[str | None, typer.Option(metavar="COLUMN", help="The visitor's id. Only a report uses it.")],
}


def with_kafka(command: Callable[..., None]) -> Callable[..., None]:
    """Turns a command's `settings: Settings` parameter into the Kafka options."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(settings=Settings.resolve(**{name: given.pop(name) for name in _KAFKA}), **given)

    options = {
        name: Annotated[str | None, typer.Option(help=text, envvar=f"MVT_{name.upper()}")]
        for name, text in _KAFKA.items()
    }
    return with_options(run, "settings", options)


def with_column_titles(command: Callable[..., None]) -> Callable[..., None]:
    """Turns a command's `titles: ColumnTitles` parameter into the options that name a table's columns."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        titles = {name: value for name in _COLUMNS if (value := given.pop(name))}
        if titles.pop("no_period", False):
            if "period" in titles:
                raise InputError("give either --period or --no-period")
            titles["period"] = False
        command(titles=titles, **given)

    return with_options(run, "titles", _COLUMNS)


def with_options(run: Callable[..., None], replaced: str, options: Mapping[str, object]) -> Callable[..., None]:
    """Shows typer these options in place of one of the wrapped command's parameters."""
    signature = inspect.signature(run)
    parameters = [parameter for name, parameter in signature.parameters.items() if name != replaced]
    for name, option in options.items():
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option))
    vars(run)["__signature__"] = signature.replace(parameters=parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def read_key(file: Path | None, variable: str, option: str) -> str | None:
    """From the file that `option` named, or else from the environment variable."""
    try:
        key = file.read_text("utf-8-sig", "replace") if file else os.environ.get(variable) or None
    except OSError as error:
        raise InputError(f"{option}: {file}: {error.strerror}") from None
    return key and key.strip()


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def printable(text: str) -> str:
    """Records come from anywhere, and must not drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)

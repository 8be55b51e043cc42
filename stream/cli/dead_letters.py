"""`mvt-stream dead-letters`."""

from typing import Annotated

import msgspec
import typer

from stream.cli.options import Json, print_json, printable, with_kafka
from stream.kafka.settings import Settings


@with_kafka
def dead_letters(
    settings: Settings,
    examples: Annotated[int, typer.Option(min=0, help="How many to show for each reason.")] = 3,
    show_records: Annotated[
        bool, typer.Option("--show-records", help="Also show the start of each example, which may hold personal data.")
    ] = False,
    json: Json = False,
) -> None:
    """Summarise the records that could not be used, by reason."""
    from stream.kafka.dead_letters import summarise

    causes = summarise(settings, examples, with_values=show_records)
    if json:
        print_json({"total": sum(cause.count for cause in causes), "reasons": msgspec.to_builtins(causes)})
        return
    for cause in causes:
        print(f"{cause.reason}: {cause.count:,}")
        for example in cause.examples:
            print(f"  {printable(example.detail)}")
            record = "" if example.value is None else f": {printable(example.value)}"
            print(f"    {example.topic}[{example.partition}] offset {example.offset}{record}")
    if not causes:
        print("No dead letters.")

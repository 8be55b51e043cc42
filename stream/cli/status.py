"""The commands that say how things stand."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stream.cli.options import Json, name_of, print_json, with_kafka
from stream.experiment.file import spell
from stream.kafka.settings import Settings

if TYPE_CHECKING:
    from stream.records.snapshot import Snapshot


@with_kafka
def status(
    settings: Settings,
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Default: every experiment.", callback=name_of)
    ] = None,
    json: Json = False,
) -> None:
    """Show what an experiment's latest snapshot says."""
    from stream.control.read import read_experiment, read_experiments
    from stream.kafka.cluster import reach
    from stream.kafka.election import has_learner

    snapshots = [read_experiment(settings, name)] if name else read_experiments(settings).values()
    cluster = reach(settings)
    running = {group: has_learner(cluster, group) for group in {s.origin.group or settings.group for s in snapshots}}
    facts = [_facts(each) | {"learner_running": running[each.origin.group or settings.group]} for each in snapshots]
    if json:
        print_json(facts[0] if name else {"experiments": facts})
    else:
        print("\n\n".join(map(_describe, facts)) or "No experiment has a snapshot yet.")


@with_kafka
def dead_letters(
    settings: Settings,
    examples: Annotated[int, typer.Option(min=0, help="How many to show for each reason.")] = 3,
    json: Json = False,
) -> None:
    """Summarise the records that could not be used, by reason."""
    import msgspec

    from stream.kafka.dead_letters import summarise

    causes = summarise(settings, examples)
    if json:
        print_json({"total": sum(cause.count for cause in causes), "reasons": msgspec.to_builtins(causes)})
        return
    for cause in causes:
        print(f"{cause.reason}: {cause.count:,}")
        for example in cause.examples:
            print(f"  {_printable(example.detail)}")
            print(
                f"    {example.topic}[{example.partition}] offset {example.offset}: {_printable(example.value or '')}"
            )
    if not causes:
        print("No dead letters.")


def _facts(snapshot: "Snapshot") -> dict[str, Any]:
    from msgspec.structs import asdict

    from stream.decide.policy import Policy

    best, watermark_ms = Policy(snapshot).best(), snapshot.summary.watermark_ms
    return {
        "name": snapshot.experiment.name,
        "group": snapshot.origin.group,
        "revision": snapshot.revision,
        "snapshot": snapshot.sequence,
        "age_seconds": round(time.time() - snapshot.origin.published_ms / 1000, 1),
        "watermark_delay_seconds": watermark_ms and round((snapshot.origin.published_ms - watermark_ms) / 1000, 1),
        "best": best,
        "shipped": snapshot.shipped,
        **asdict(snapshot.counts),
    }


def _describe(facts: dict[str, Any]) -> str:
    def counted(*always: str, others: tuple[str, ...] = ()) -> str:
        names = [*always, *(name for name in others if facts[name])]
        return ", ".join(f"{facts[name]:,} {name.removesuffix('_conversions').replace('_', ' ')}" for name in names)

    informed = facts["converted"] + facts["open_converted"] + facts["imported"]
    delay = facts["watermark_delay_seconds"]
    lines = {
        "learner": "" if facts["learner_running"] else "not running: events and commands wait for `mvt-stream learn`",
        "snapshot": f"{facts['snapshot']}, {facts['age_seconds']} s old"
        + ("" if delay is None else f", its watermark {delay} s behind"),
        "impressions": counted("open", "converted", "unconverted", others=("duplicate", "late", "unknown")),
        "of which": counted(others=("open_converted", "capped", "without_context")),
        "from tables": counted(others=("imported",)),
        "best so far": spell(facts["best"]) if informed else "none yet: nothing has converted",
        "shipped": spell(facts["shipped"] or {}),
        "whole group": "conversions: " + counted("matched", others=("waiting", "unmatched", "late_conversions")),
        "": counted(others=("foreign", "rejected")) + " (see `dead-letters`)" * bool(facts["rejected"]),
    }
    heading = f"{facts['name']} (revision {facts['revision']}, group {facts['group']})"
    return "\n".join([heading, *(f"  {label:<14}{text}" for label, text in lines.items() if text)])


def _printable(text: str) -> str:
    """Records come from anywhere, and must not drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)

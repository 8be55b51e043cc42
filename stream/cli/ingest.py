"""The commands for a shop's own topics."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from stream.cli.manage import By, Reason
from stream.cli.options import Json, print_json, printable, with_kafka
from stream.cli.services import MetricsHost, MetricsPort, metrics_ports, stop_on_signal
from stream.errors import InputError
from stream.experiment.spans import format_time, parse_time
from stream.kafka.settings import Settings, read_properties

if TYPE_CHECKING:
    from stream.ingest.preview import Preview

log = logging.getLogger(__name__)


@with_kafka
def ingest(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The sources file.")],
    settings: Settings,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what recent records would become, and write nothing.")
    ] = False,
    records: Annotated[int, typer.Option(min=1, max=100_000, help="How many of each topic a dry run reads.")] = 200,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Skip impressions and conversions dated earlier. Default: a window before the oldest experiment.",
        ),
    ] = None,
    schema_registry: Annotated[
        str | None, typer.Option(metavar="URL", envvar="MVT_SCHEMA_REGISTRY", help="For Avro and Protobuf.")
    ] = None,
    schema_registry_config: Annotated[
        Path | None,
        typer.Option(
            envvar="MVT_SCHEMA_REGISTRY_CONFIG", help="A file of its client's properties, for TLS and logins."
        ),
    ] = None,
    metrics_host: MetricsHost = "127.0.0.1",
    metrics_port: MetricsPort = None,
    json: Json = False,
) -> None:
    """Turn a shop's own topics into impressions, conversions and aliases. Several share the work."""
    stop = None if dry_run else stop_on_signal()

    from stream.control.sources import earliest_useful_ms
    from stream.exposition import serve
    from stream.ingest.file import SourcesFile
    from stream.ingest.formats import Formats
    from stream.ingest.monitor import IngestMonitor
    from stream.ingest.preview import preview
    from stream.ingest.router import Router
    from stream.ingest.service import run_ingest
    from stream.kafka.cluster import reach
    from stream.kafka.source_reader import recent_records

    if json and not dry_run:
        raise InputError("--json: is for --dry-run")
    sources, since_ms = SourcesFile.load(file), parse_time(since, "--since") if since else 0
    registry = read_properties(schema_registry_config, "--schema-registry-config") if schema_registry_config else {}
    formats = Formats(registry | ({"url": schema_registry} if schema_registry else {}))
    routers = {topic: Router(rules, formats, since_ms) for topic, rules in sources.rules.items()}
    cluster = reach(settings)
    if stop is None:
        found = [preview(topic, router, recent_records(cluster, topic, records)) for topic, router in routers.items()]
        if json:
            print_json({"sources": msgspec.to_builtins(found)})
        else:
            print("\n\n".join(map(_describe, found)))
        return

    digests = {topic: f"{digest} {since_ms}" for topic, digest in sources.digests.items()}
    since_ms = since_ms or earliest_useful_ms(settings.in_group(settings.ingest_group))
    for router in routers.values():
        router.since_ms = since_ms
    log.info("impressions and conversions dated before %s are skipped; --since changes that", format_time(since_ms))
    monitor = IngestMonitor(sources)
    serve(monitor, monitor.not_ready, metrics_host, metrics_ports(metrics_port))
    run_ingest(cluster, routers, digests, monitor, stop)


@with_kafka
def retire(
    topic: Annotated[str, typer.Argument(metavar="TOPIC", help="A source, as `status` lists it.")],
    settings: Settings,
    keep_trials: Annotated[
        bool, typer.Option("--keep-trials", help="Its unread records hold no conversions that matter.")
    ] = False,
    reason: Reason = "",
    by: By = None,
) -> None:
    """Stop waiting for a topic that is no longer ingested, so that windows close again."""
    from stream.control.admin import Admin

    Admin(settings).retire(topic, keep_trials=keep_trials, reason=reason, by=by)
    print(f"{topic}: retired. It comes back if `ingest` reads it again.")
    if not keep_trials:
        print("If it has unread records, the trials that they could have converted become unknown; see `history`.")


def _describe(found: "Preview") -> str:
    lines = []
    for result in found.results:
        became = (
            f"dead letter: {result.dead_letter}" if result.dead_letter else msgspec.json.encode(result.event).decode()
        )
        lines.append(f"{found.topic}[{result.partition}] offset {result.offset}  {result.rule or '-'}  {became}")
    fates = ", ".join(f"{count:,} {fate}" for fate, count in found.records.items() if count)
    lines.append(f"{found.topic}: {sum(found.records.values()):,} recent records" + f": {fates}" * bool(fates))
    for name, rule in found.rules.items():
        dead = f", dead letters {rule.dead_letters:,}" * bool(rule.dead_letters)
        lines.append(f"  {name:<16}matched {rule.matched:,}, events {rule.events:,}{dead}")
        lines += [f"  {'':<16}{count:,} with no {field}" for field, count in rule.missing.items()]
    for place, (kind, count) in enumerate(found.unmatched.items()):
        lines.append(f"  {'no rule' * (not place):<16}{count:,} with {kind}")
    return "\n".join(map(printable, lines))

"""`mvt-stream status`, and the facts that it gives."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec import to_builtins
from msgspec.structs import asdict

from stream.cli.options import Json, name_of, print_json, with_kafka
from stream.experiment.spans import MAX_TIME_MS, format_second, format_span, format_time
from stream.kafka.settings import Settings

if TYPE_CHECKING:
    from stream.records.health import Finding
    from stream.records.reactions import Reactions
    from stream.records.snapshot import Snapshot
    from stream.records.withdrawals import Withdrawal


@with_kafka
def status(
    settings: Settings,
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Default: every experiment.", callback=name_of)
    ] = None,
    json: Json = False,
) -> None:
    """Show what is being served, and what the learner has seen."""
    from stream.cli.status_text import describe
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
        print("\n\n".join(map(describe, facts)) or "No experiment has a snapshot yet.")


def _facts(snapshot: "Snapshot") -> dict[str, Any]:
    from stream.decide.policy import Policy
    from stream.learn.outages import describe_outage
    from stream.records.snapshot import TrialRecord

    summary, record = snapshot.summary, snapshot.trials or TrialRecord()
    goal = snapshot.experiment.goal
    heeded = (goal.metric, *snapshot.experiment.other_metrics)
    best, watermark_ms = Policy(snapshot).best(), summary.watermark_ms
    return {
        "name": snapshot.experiment.name,
        "group": snapshot.origin.group,
        "revision": snapshot.revision,
        "snapshot": snapshot.sequence,
        "age_seconds": round(time.time() - snapshot.origin.published_ms / 1000, 1),
        "watermark_delay_seconds": watermark_ms and round((snapshot.origin.published_ms - watermark_ms) / 1000, 1),
        "sources": [
            {"topic": topic, "delay_seconds": round((snapshot.origin.published_ms - ms) / 1000, 1), "holding": holding}
            for topic, ms, holding in summary.sources
        ],
        "best": best,
        "has_outcomes": snapshot.counts.has_outcomes,
        "state": snapshot.state,
        "paused": snapshot.paused,
        "share": snapshot.experiment.share,
        "control": snapshot.experiment.control_layout,
        "shipped": snapshot.shipped,
        "shipped_by_context": to_builtins(list(snapshot.shipped_by_context)),
        "withdrawn": [_withdrawal(each) for each in snapshot.withdrawn],
        "reactions": _reactions(snapshot.reactions.in_state(snapshot.state)),
        "control_traffic": asdict(snapshot.control_traffic),
        **asdict(snapshot.counts),
        "goal": {"metric": goal.metric or None, "value": goal.value},
        "trials_by_metric": summary.by_metric,
        "conversions_by_metric": {metric: summary.metrics_seen.get(metric, 0) for metric in heeded},
        "unheeded_metrics": {metric: n for metric, n in summary.metrics_seen.items() if metric not in heeded},
        "shared_ids": summary.shared_ids,
        "health": [_finding(each) for each in summary.health],
        "set_aside": summary.set_aside,
        "notices": summary.notices,
        "relearned": summary.relearned,
        "unconverged_fits": summary.unconverged,
        "capped_values": summary.capped_values and asdict(summary.capped_values),
        "ignored_spans": [_span(*span) | {"detail": format_span(*span)} for span in record.ignored],
        "unknown_spans": [_span(*o[:2]) | {"cause": o[2], "detail": describe_outage(o)} for o in record.outages],
        "dropped_context": [{"key": k, "value": v, "count": count} for k, v, count in summary.dropped_context],
    }


def _finding(finding: "Finding") -> dict[str, Any]:
    """As in the report, but a doubt withholds nothing here, since only the report knows if there is a verdict."""
    facts = {name: getattr(finding, name) for name in ("check", "ok", "detail", "level")}
    return facts | {"withholds": finding.withholds(has_verdict=False)}


def _withdrawal(withdrawal: "Withdrawal") -> dict[str, Any]:
    facts = {name: getattr(withdrawal, name) for name in ("slot", "variant", "by_hand")}
    facts |= {name: None if withdrawal.by_hand else getattr(withdrawal, name) for name in ("metric", "bound", "ratio")}
    return facts | {"time": format_second(withdrawal.time_ms), "detail": withdrawal.describe()}


def _reactions(reactions: "Reactions") -> dict[str, Any]:
    probe, forgot_ms = reactions.probe, reactions.forgot_ms
    return {
        "probe": probe and {"since": format_second(probe.start_ms), "variants": probe.variants, "share": probe.share},
        "falls": [
            {name: getattr(fall, name) for name in ("kind", "slot", "variant", "ratio", "retest_share")}
            | {"context": fall.context and [fall.context.key, fall.context.value]}
            | {"since": format_second(fall.start_ms)}
            for fall in reactions.falls
        ],
        "forgot": forgot_ms and format_second(forgot_ms),
        "steps": reactions.steps,
        "detail": reactions.lines(),
    }


def _span(start_ms: int, end_ms: int) -> dict[str, str | None]:
    return {"from": format_time(max(0, start_ms)), "to": format_time(end_ms) if end_ms < MAX_TIME_MS else None}

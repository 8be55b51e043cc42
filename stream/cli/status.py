"""The commands that say how things stand."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stream.cli.options import Json, Name, name_of, print_json, printable, with_kafka
from stream.experiment.durations import format_duration
from stream.experiment.file import spell
from stream.experiment.spans import MAX_TIME_MS, format_second, format_span, format_time
from stream.kafka.settings import Settings

if TYPE_CHECKING:
    from stream.records.health import Finding
    from stream.records.reactions import Reactions
    from stream.records.snapshot import Snapshot
    from stream.records.withdrawals import Withdrawal

_CONSEQUENCES = {"fault": " withholds the verdict", "doubt": " may withhold the verdict", "warning": ""}
_SPANS_SHOWN = 3
_RULES_SHOWN = 8
_SHARE_SHOWN = 0.05
_OTHER_CONVERSIONS = ("waiting", "unmatched", "late_conversions", "duplicate_conversions", "unheeded")


@with_kafka
def status(
    settings: Settings,
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Default: every experiment.", callback=name_of)
    ] = None,
    json: Json = False,
) -> None:
    """Show what is being served, and what the learner has seen."""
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
def history(name: Name, settings: Settings, json: Json = False) -> None:
    """Show every command, and every step that the learner took by itself: when, who and why."""
    from stream.control.admin import Admin

    admin = Admin(settings)
    version, events = admin.version(name), admin.history(name)
    if json:
        rows = [{"time": format_time(e.time_ms), "by": e.by, "what": e.what, "reason": e.reason} for e in events]
        print_json({"name": name, "version": version, "history": rows})
        return
    width = max((len(printable(event.by)) for event in events), default=0)
    for time_ms, by, what, reason in events:
        why = f" ({reason})" if reason else ""
        print(format_second(time_ms), printable(by).ljust(width), printable(what + why), sep="  ")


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
    import msgspec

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


def _facts(snapshot: "Snapshot") -> dict[str, Any]:
    from msgspec import to_builtins
    from msgspec.structs import asdict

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
        "reactions": _reactions(snapshot.reactions),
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


def _health(findings: list[dict[str, Any]]) -> str:
    failed = [each for level in _CONSEQUENCES for each in findings if each["level"] == level]
    lines = [f"{each['check']}{_CONSEQUENCES[each['level']]}: {each['detail']}" for each in failed]
    return "\n".join([f"{len(findings) - len(failed)} of {len(findings)} checks passed", *lines]) if findings else ""


def _withdrawal(withdrawal: "Withdrawal") -> dict[str, Any]:
    facts = {name: getattr(withdrawal, name) for name in ("slot", "variant", "by_hand")}
    facts |= {name: None if withdrawal.by_hand else getattr(withdrawal, name) for name in ("metric", "bound", "ratio")}
    return facts | {"time": format_second(withdrawal.time_ms), "detail": withdrawal.describe()}


def _withdrawn(facts: dict[str, Any]) -> str:
    layouts, lines = [facts["shipped"] or {}, *(rule["layout"] for rule in facts["shipped_by_context"])], []
    for each in facts["withdrawn"]:
        still = "; still served, because it is shipped" * (
            facts["state"] == "shipped" and any(layout.get(each["slot"]) == each["variant"] for layout in layouts)
        )
        lines.append(f"{each['detail']} ({each['time']}){still}")
    return "\n".join([*lines, "to bring one back, run `mvt-stream restore`"]) if lines else ""


def _reactions(reactions: "Reactions") -> dict[str, Any]:
    probe, forgot_ms = reactions.probe, reactions.forgot_ms
    return {
        "probe": probe and {"since": format_second(probe.start_ms), "variants": probe.variants, "share": probe.share},
        "falls": [
            {name: getattr(fall, name) for name in ("kind", "name", "value", "context", "ratio", "retest_share")}
            | {"since": format_second(fall.start_ms)}
            for fall in reactions.falls
        ],
        "forgot": forgot_ms and format_second(forgot_ms),
        "steps": reactions.steps,
        "detail": reactions.lines(),
    }


def _share(facts: dict[str, Any]) -> str:
    if facts["share"] == 1 or facts["shipped"]:
        return ""
    return f"{facts['share'] * 100:g}% of visitors take part{' once it is resumed' * facts['paused']}"


def _control_traffic(facts: dict[str, Any]) -> str:
    """Only the slots in which it is enough to be noticed."""
    shares = {} if facts["state"] != "running" else facts["control_traffic"]["by_slot"]
    listed = ", ".join(f"{share:.0%} in {slot}" for slot, share in shares.items() if share >= _SHARE_SHOWN)
    return listed and f"to check them, visitors are given the control's variant: {listed}"


def _source(source: dict[str, Any]) -> str:
    topic, delay = source["topic"], format_duration(1000 * max(0, source["delay_seconds"]))
    if not source["holding"]:
        return f"{topic} is {delay} behind"
    return (
        f"{topic} holds the watermark, {delay} behind, so windows stay open\n"
        f"run `mvt-stream ingest` until it has caught up, or if it is no longer used, `mvt-stream retire {topic}`"
    )


def _span(start_ms: int, end_ms: int) -> dict[str, str | None]:
    return {"from": format_time(max(0, start_ms)), "to": format_time(end_ms) if end_ms < MAX_TIME_MS else None}


def _latest(spans: list[dict[str, Any]]) -> str:
    earlier = [f"and {len(spans) - _SPANS_SHOWN} earlier (see `history`)"] * (len(spans) > _SPANS_SHOWN)
    return "\n".join([*(span["detail"] for span in spans[: -_SPANS_SHOWN - 1 : -1]), *earlier])


def _goal(facts: dict[str, Any]) -> str:
    metric, trials = facts["goal"]["metric"], facts["converted"] + facts["unconverted"]
    if not facts["goal"]["value"]:
        return f"the rate of {metric}" if metric else ""
    text = f"the value of {metric or 'conversions'}"
    if not trials:
        return f"{text}, which is summed as windows close"
    if facts["ignored"]:
        return f"{text}: {facts['value']:,.2f} in settled trials that are not ignored"
    return f"{text}: {facts['value']:,.2f} in settled trials, {facts['value'] / trials:,.4g} each"


def _other_metrics(facts: dict[str, Any]) -> str:
    listed = ", ".join(f"{metric} in {count:,} trials" for metric, count in facts["trials_by_metric"].items())
    return listed + " (ignored and unknown ones included)" * bool(listed and (facts["ignored"] or facts["unknown"]))


def _leader(facts: dict[str, Any]) -> str:
    if not facts["has_outcomes"]:
        return "none yet: nothing has converted"
    return f"{spell(facts['best'])}\nin the serving model, which counts open windows too; `report` gives the verdict"


def _shipped(facts: dict[str, Any]) -> str:
    if not facts["shipped"]:
        return ""
    from msgspec import convert

    from stream.experiment.shipping import ContextLayout, describe_shipped

    lines = describe_shipped(facts["shipped"], convert(facts["shipped_by_context"], list[ContextLayout]))
    if len(lines) > _RULES_SHOWN + 2:
        lines[_RULES_SHOWN:-1] = [f"and {len(lines) - _RULES_SHOWN - 1} more rules (see --json)"]
    return "\n".join(lines)


def _unheeded(facts: dict[str, Any]) -> str:
    """Says what to do if nothing has come for the goal, since the others may well be meant for it."""
    others, goal = facts["unheeded_metrics"], facts["goal"]["metric"] or ""
    listed = ", ".join(f"{repr(metric) if metric else 'no metric'} ({count:,})" for metric, count in others.items())
    text = f"the whole group has had conversions with {listed}, which do not convert this experiment" if others else ""
    if not others or facts["conversions_by_metric"][goal]:
        return text
    if goal:
        return f"{text}\nnone has come with its goal's metric, {goal!r}"
    return f"{text}\nits goal is those with no `metric`: send them so, or start an experiment with [goal] metric"


def _aliases(facts: dict[str, Any]) -> str:
    linked, duplicate, refused = (facts[name] for name in ("aliases", "duplicate_aliases", "refused_aliases"))
    if not (linked or duplicate or refused):
        return ""
    text = f"\naliases: {linked:,} linked, {duplicate:,} duplicate, {refused:,} refused"
    return text + f"; ids shared by a crowd, and so unlinked: {facts['shared_ids']:,}" * bool(facts["shared_ids"])


def _dropped(entry: dict[str, Any]) -> str:
    key, value = entry["key"], entry["value"]
    what = f"the key {key!r} is not declared" if value is None else f"{key}: {value!r} is not a declared value"
    return f"{what} (about {entry['count']:,})"


def _capped(orders: int, cap: float | None, rescaled: int) -> str:
    lines = [f"{orders:,} capped at {cap:,.6g}"] if orders else []
    if rescaled:
        lines.append(f"{rescaled:,} came in another unit than most, such as cents, and were converted")
    return "\n".join(lines)


def _describe(facts: dict[str, Any]) -> str:
    def counted(*always: str, others: tuple[str, ...] = ()) -> str:
        names = [*always, *(name for name in others if facts[name])]
        return ", ".join(f"{facts[name]:,} {name.removesuffix('_conversions').replace('_', ' ')}" for name in names)

    delay = facts["watermark_delay_seconds"]
    lines = {
        "learner": "" if facts["learner_running"] else "not running: events and edits wait for `mvt-stream learn`",
        "paused": facts["paused"] and f"everyone sees {spell(facts['control'])}\nto go on, run `mvt-stream resume`",
        "share": _share(facts),
        "set aside": facts["set_aside"] and f"{facts['set_aside']}\nafter mending the cause, run `mvt-stream relearn`",
        "health": _health(facts["health"]),
        "commands": "\n".join(facts["notices"]),
        "withdrawn": _withdrawn(facts),
        "reactions": "\n".join(facts["reactions"]["detail"]),
        "guardrails": _control_traffic(facts),
        "relearning": facts["relearned"] is not None and f"{facts['relearned']:.0%} of its trials read",
        "snapshot": f"{facts['snapshot']}, {facts['age_seconds']} s old"
        + ("" if delay is None else f", its watermark {delay} s behind"),
        "sources": "\n".join(map(_source, facts["sources"])),
        "impressions": counted(
            "open", "converted", "unconverted", others=("duplicate", "late", "unknown", "off", "forced")
        ),
        "of which": counted(others=("open_converted", "capped", "ignored", "without_context")),
        "goal": _goal(facts),
        "other metrics": _other_metrics(facts),
        "not heeded": _unheeded(facts),
        "unknown": _latest(facts["unknown_spans"]),
        "ignored": _latest(facts["ignored_spans"]),
        "context": "\n".join(map(_dropped, facts["dropped_context"][:5])),
        "model": facts["unconverged_fits"] and f"{facts['unconverged_fits']:,} fits stopped before they converged",
        "values": facts["capped_values"] and _capped(**facts["capped_values"]),
        "from tables": counted(others=("imported",)),
        "best so far": _leader(facts),
        "shipped": _shipped(facts),
        "whole group": "conversions: " + counted("matched", others=_OTHER_CONVERSIONS) + _aliases(facts),
        "": counted(others=("foreign", "rejected")) + " (see `dead-letters`)" * bool(facts["rejected"]),
    }
    heading = f"{facts['name']} (revision {facts['revision']}, group {facts['group']})"
    rows = [
        (label * (not n), line) for label, text in lines.items() for n, line in enumerate((text or "").splitlines())
    ]
    return "\n".join([heading, *(f"  {label:<14}{printable(line)}" for label, line in rows)])

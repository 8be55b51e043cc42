"""What `status` prints for people. It is written from the same facts that `--json` prints, so the two agree."""

from typing import Any

from msgspec import convert

from stream.cli.options import printable
from stream.experiment.durations import format_duration
from stream.experiment.file import spell
from stream.experiment.shipping import ContextLayout, describe_shipped

_CONSEQUENCES = {"fault": " withholds the verdict", "doubt": " may withhold the verdict", "warning": ""}
_SPANS_SHOWN = 3
_RULES_SHOWN = 8
_DROPPED_SHOWN = 5
_SHARE_SHOWN = 0.05
_OTHER_CONVERSIONS = ("waiting", "unmatched", "late_conversions", "duplicate_conversions", "unheeded")


def describe(facts: dict[str, Any]) -> str:
    """One experiment, with a row for each label that has anything to say."""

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
        "context": "\n".join(map(_dropped, facts["dropped_context"][:_DROPPED_SHOWN])),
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


def _health(findings: list[dict[str, Any]]) -> str:
    failed = [each for level in _CONSEQUENCES for each in findings if each["level"] == level]
    lines = [f"{each['check']}{_CONSEQUENCES[each['level']]}: {each['detail']}" for each in failed]
    return "\n".join([f"{len(findings) - len(failed)} of {len(findings)} checks passed", *lines]) if findings else ""


def _withdrawn(facts: dict[str, Any]) -> str:
    layouts, lines = [facts["shipped"] or {}, *(rule["layout"] for rule in facts["shipped_by_context"])], []
    for each in facts["withdrawn"]:
        still = "; still served, because it is shipped" * (
            facts["state"] == "shipped" and any(layout.get(each["slot"]) == each["variant"] for layout in layouts)
        )
        lines.append(f"{each['detail']} ({each['time']}){still}")
    return "\n".join([*lines, "to bring one back, run `mvt-stream restore`"]) if lines else ""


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

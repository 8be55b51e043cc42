"""The console's JSON. docs/console.md lists its keys."""

from typing import Any

from stream.console.view import View
from stream.experiment.spans import MAX_TIME_MS, format_time
from stream.records.commands import HistoryLine
from stream.records.snapshot import Summary as LearnerSummary
from stream.report.plots import Mark


def list_entry(view: View) -> dict[str, Any]:
    """An experiment in `/api/experiments`."""
    report, figures_ms = view.report, view.figures_ms
    choice = report.context_plan if report and report.decision == "ship_by_context" else report
    return {
        "name": view.name,
        "group": view.definition.group,
        "version": view.standing.version,
        "state": view.state,
        "share": view.experiment.share,
        "goal": view.goal,
        "started": format_time(view.definition.started_ms),
        "queued": view.is_queued,
        "learner_running": view.standing.learner_running,
        "impressions": view.impressions,
        "impressions_per_minute": view.per_minute,
        "decision": report and report.decision,
        "verdict": report and report.verdict,
        "lift_over_control": choice.lift_over_control if choice and report and report.decision != "fix_data" else None,
        "shipped_as_advised": view.is_as_advised,
        "health": view.health_label.text,
        "needs_attention": view.needs_attention,
        "figures_as_of": figures_ms and format_time(figures_ms),
        "analysis_progress": view.analysis.progress,
        "analysis_failure": view.analysis.failure,
    }


def details(view: View) -> dict[str, Any]:
    """All that its pages show. A snapshot holds a secret, so only named parts of it go in."""
    findings, plots, definition = view.analysis.findings, view.plots(), view.definition
    seen = view.snapshot.summary if view.snapshot else LearnerSummary()
    return list_entry(view) | {
        "experiment": view.experiment,
        "revision": definition.revision,
        "set_aside": seen.set_aside,
        "notices": seen.notices,
        "relearned": seen.relearned,
        "dropped_context": [{"key": key, "value": value, "count": n} for key, value, n in seen.dropped_context],
        "report_is_outdated": view.is_outdated,
        "shipped": definition.shipped,
        "shipped_by_context": definition.shipped_by_context,
        "withdrawn": [{"slot": w.slot, "variant": w.variant, "detail": w.describe()} for w in view.withdrawn],
        "reactions": view.reactions.lines(),
        "ignored": [{"from": format_time(start), "to": format_time(end)} for start, end in definition.ignored],
        "counts": view.counts,
        "checks": view.health,
        "report": view.report,
        "traffic": plots and plots.timeline,
        "marks": [_mark(mark) for pin in (plots.pins if plots else ()) for mark in pin.marks],
        "served_by_context": findings.served if findings else [],
        "history": list(map(_event, view.standing.history)),
    }


def _event(event: HistoryLine) -> dict[str, str]:
    return {"time": format_time(event.time_ms), "by": event.by, "what": event.what, "reason": event.reason}


def _mark(mark: Mark) -> dict[str, str | None]:
    end = format_time(mark.end_ms) if mark.end_ms and mark.end_ms < MAX_TIME_MS else None
    return {"kind": mark.kind, "text": mark.text, "by": mark.by or None, "from": format_time(mark.start_ms), "to": end}

"""One experiment as the console shows it. The pages and the JSON are both made from this."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from stream.analysis.result import HealthCheck, Report
from stream.console.analyses import Analysis, is_current, is_for_same_commands
from stream.control.admin import Standing
from stream.experiment.actions import Ship
from stream.experiment.file import Experiment
from stream.experiment.revisions import Definition
from stream.experiment.spans import MAX_TIME_MS
from stream.records.counts import Counts
from stream.records.reactions import Reactions
from stream.records.snapshot import Snapshot
from stream.records.withdrawals import Withdrawal
from stream.report.numbers import Shown
from stream.report.plots import COLOURS, Mark, TimePlots, change_marks
from stream.report.summary import ReportSummary, advice, against_control, summarise

_NOT_MARKED = ("start with", "ignore the trials")  # the start of the axis, and a band, show these
_NEW_IMPRESSIONS = 100  # until there are so many, the page shows how the first events are doing
_OLD_SECONDS = 300


class Label(NamedTuple):
    text: str
    tone: str = ""


_STATES = {
    "queued": Label("Queued", "unsure"),
    "waiting": Label("Waiting for events"),
    "running": Label("Running", "good"),
    "paused": Label("Paused", "unsure"),
    "shipped": Label("Shipped", "calm"),
}
_VERDICTS = {
    "ship": Label("Ship it", "good"),
    "ship_by_context": Label("Ship by context", "good"),
    "keep_control": Label("Keep today's page", "calm"),
    "no_difference": Label("No difference", "calm"),
    "keep_going": Label("Keep going"),
    "fix_data": Label("Fix the data", "bad"),
}


@dataclass
class View:
    standing: Standing
    snapshot: Snapshot | None  # None until a learner has started the experiment
    analysis: Analysis
    per_minute: float | None

    @property
    def definition(self) -> Definition:
        return self.standing.definition

    @property
    def experiment(self) -> Experiment:
        return self.definition.experiment

    @property
    def name(self) -> str:
        return self.experiment.name

    @property
    def report(self) -> Report | None:
        return self.analysis.findings.report if self.analysis.findings else None

    @property
    def counts(self) -> Counts:
        return self.snapshot.counts if self.snapshot else Counts()

    @property
    def impressions(self) -> int:
        return self.counts.trials

    @property
    def reactions(self) -> Reactions:
        return self.snapshot.reactions.in_state(self.definition.state) if self.snapshot else Reactions()

    @property
    def withdrawn(self) -> Sequence[Withdrawal]:
        return self.snapshot.withdrawn if self.snapshot else ()

    @property
    def restorable(self) -> list[tuple[str, str]]:
        """The variants that are withdrawn or demoted, each with its slot."""
        demoted = [fall.choice for fall in self.reactions.demoted]
        return list(dict.fromkeys([*((each.slot, each.variant) for each in self.withdrawn), *demoted]))

    @property
    def has_impression(self) -> bool:
        """Whether one has arrived, even if it is no trial."""
        return bool(self.impressions or self.counts.late or self.counts.off or self.counts.forced)

    @property
    def has_conversion(self) -> bool:
        return bool(self.counts.converted or self.counts.open_converted)

    @property
    def is_new(self) -> bool:
        return self.impressions < _NEW_IMPRESSIONS or not self.has_conversion

    @property
    def state(self) -> str:
        if self.snapshot is None:
            return "queued"
        return "waiting" if self.standing.state == "running" and not self.has_impression else self.standing.state

    @property
    def is_queued(self) -> bool:
        """Whether a command waits for the learner. Controls do not, since workers heed them by themselves."""
        snapshot, wanted = self.snapshot, self.definition
        if snapshot is None:
            return True
        lacks = (
            not snapshot.origin.era.startswith(wanted.era),  # the learner appends its group's salt
            snapshot.experiment != wanted.experiment,
            snapshot.trials is not None and snapshot.trials.ignored != wanted.ignored,
        )
        return self.standing.is_ahead_of(snapshot) and any(lacks)

    @property
    def figures_ms(self) -> int | None:
        """When the learner published what the report rests on."""
        snapshot = self.snapshot if self.snapshot and is_current(self.analysis, self.snapshot) else self.analysis.of
        return snapshot.origin.published_ms if snapshot else None

    @property
    def is_old(self) -> bool:
        return self.figures_ms is not None and self.figures_ms < 1000 * (time.time() - _OLD_SECONDS)

    @property
    def is_outdated(self) -> bool:
        """Whether the report is from before a command that may change it."""
        if self.snapshot is None or self.report is None or not self.report.impressions:
            return False
        return not is_for_same_commands(self.analysis, self.snapshot)

    @property
    def goal(self) -> str:
        goal = self.experiment.goal
        return f"{'Value' if goal.value else 'Rate'} of {goal.metric or 'conversions'}"

    @property
    def first_conversion(self) -> dict[str, Any]:
        """An example, for the impression of the other example."""
        goal, event = self.experiment.goal, {"impression": f"{self.name}-1", "visitor": "v1"}
        return event | ({"metric": goal.metric} if goal.metric else {}) | ({"value": 59.9} if goal.value else {})

    @cached_property
    def health(self) -> list[HealthCheck]:
        """The report's checks, or until there is a report the learner's. The gravest come first."""
        findings = self.snapshot.summary.health if self.snapshot else []
        own = [HealthCheck(each.check, each.ok, each.detail, each.withholds(has_verdict=False)) for each in findings]
        return sorted(self.report.health if self.report else own, key=lambda check: (not check.withholds, check.ok))

    @cached_property
    def failed_checks(self) -> list[HealthCheck]:
        return [check for check in self.health if not check.ok]

    @property
    def state_label(self) -> Label:
        label, share = _STATES[self.state], self.experiment.share
        return label._replace(text=f"Running at {100 * share:g}%") if self.state == "running" and share < 1 else label

    @property
    def verdict_label(self) -> Label | None:
        if self.is_as_advised:
            return Label("Shipped as advised", "calm")
        return _VERDICTS[self.report.decision] if self.report and self.report.impressions else None

    @property
    def is_as_advised(self) -> bool | None:
        """Whether what is shipped is what the report advises. None if nothing is shipped, or nothing advised."""
        advised, definition = advice(self.report) if self.report else None, self.definition
        if advised is None or definition.shipped is None:
            return None
        return advised == Ship(definition.shipped, definition.shipped_by_context)

    @property
    def lift(self) -> Shown | None:
        """Over the control, as the report words it. Faulty data gives none."""
        report = self.report
        if report is None or report.decision == "fix_data" or report.expected_loss is None:
            return None
        return against_control(report).shown

    @cached_property
    def health_label(self) -> Label:
        """The gravest thing that is wrong."""
        failed, broken = self.failed_checks, [each for each in self.withdrawn if not each.by_hand]
        troubles = (
            (not self.standing.learner_running, "No learner", "bad"),
            (self.snapshot and self.snapshot.summary.set_aside, "Learning stopped", "bad"),
            (self.analysis.failure, "Analysis failed", "bad"),
            (failed and failed[0].withholds, "Faulty data", "bad"),
            (self.reactions.demoted, "Variant demoted", "bad"),
            (self.reactions.falls, "Conversions fell", "bad"),
            (self.reactions.probe, "Probing", "unsure"),
            (broken, "Guardrail broken", "unsure"),
            (failed, f"{len(failed)} warning{'s' * (len(failed) > 1)}", "unsure"),
            (self.health and self.has_impression, "Healthy", "good"),
        )
        return next((Label(text, tone) for found, text, tone in troubles if found), Label("No data yet"))

    @property
    def needs_attention(self) -> bool:
        return self.health_label.tone in ("bad", "unsure")

    @property
    def is_decidable(self) -> bool:
        """Whether there is a verdict that nobody has acted on."""
        decision = self.report.decision if self.report else "keep_going"
        return decision not in ("keep_going", "fix_data") and self.state != "shipped"

    @cached_property
    def summary(self) -> ReportSummary | None:
        """Without the remarks that give a command: the console has notices with buttons for those."""
        if self.report is None:
            return None
        summary = summarise(self.report)
        return summary._replace(remarks=[each for each in summary.remarks if not each.command])

    def colour_of(self, slot: str, variant: str) -> int:
        """As in the plot of traffic, for a variant that the findings name."""
        assert self.analysis.of
        column = next(each for each in self.analysis.of.catalog.columns if each.name == slot)
        return min(column.codes[variant], COLOURS) - 1

    def plots(self) -> TimePlots | None:
        findings, snapshot = self.analysis.findings, self.snapshot
        if findings is None or snapshot is None or not (timeline := findings.traffic or findings.report.timeline):
            return None
        events = [event for event in self.standing.history if not event.what.startswith(_NOT_MARKED)]
        marks = [Mark("step" if e.by == "learner" else "edit", e.what, e.time_ms, by=e.by) for e in events]
        marks += change_marks(findings.report)
        if record := snapshot.trials:
            marks += [Mark("ignored", "the trials from here are ignored", *span) for span in record.ignored]
            marks += [Mark("ignored", "outcomes from here are unknown", max(0, o[0]), o[1]) for o in record.outages]
        until_ms = max([0, *(event.time_ms for event in events[-1:])])
        analysed = self.analysis.of or snapshot  # so that the band begins where the plotted trials end
        if analysed.counts.open and (watermark_ms := analysed.summary.watermark_ms):
            settled_ms, until_ms = watermark_ms - self.experiment.window_ms, max(until_ms, analysed.origin.published_ms)
            marks.append(Mark("open", "windows are still open", settled_ms, MAX_TIME_MS))
        return TimePlots(timeline, marks, until_ms)

"""The report on a live experiment, and the layout that `ship` pins when it is given none."""

from stream.analysis.analysis import analyse
from stream.analysis.result import Report
from stream.analysis.verdict import unproven_guardrails
from stream.control.read import tally_trials
from stream.decide.policy import Policy
from stream.errors import InputError
from stream.experiment.file import Layout, spell
from stream.kafka.settings import Settings
from stream.records.snapshot import Snapshot


def live_report(settings: Settings, snapshot: Snapshot) -> Report:
    tallies = tally_trials(settings, snapshot)
    return analyse(snapshot.experiment, snapshot.catalog, tallies, snapshot.summary, snapshot.withdrawn)


def layout_to_ship(settings: Settings, snapshot: Snapshot) -> Layout:
    """With a value or guardrails it is the report's best, and otherwise the posterior's. Raises InputError."""
    experiment, counts, name = snapshot.experiment, snapshot.counts, snapshot.origin.name
    if not experiment.goal.value and not experiment.guardrails:
        if not counts.converted + counts.open_converted + counts.imported:
            raise InputError(f"{name!r} has had no conversion, so no layout is best; name one as slot=variant ...")
        return Policy(snapshot).best()
    report = live_report(settings, snapshot)
    if report.expected_loss is None:
        raise InputError(
            f"{name!r} has no settled outcomes to compare, so no layout is best; name one as slot=variant ..."
        )
    if unproven := unproven_guardrails(report):
        raise InputError(
            f"the data cannot tell yet whether the best layout keeps {unproven}; "
            f"wait, or name it: mvt-stream ship {name} {spell(report.best)}"
        )
    return report.best

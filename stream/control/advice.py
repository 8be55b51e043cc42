"""The report on a live experiment, and what `ship` pins when it is given no layout."""

from functools import partial

from msgspec.structs import replace

from stream.analysis.analysis import analyse
from stream.analysis.provisional import provisional
from stream.analysis.result import Report, Serving
from stream.analysis.tallies import Tallies
from stream.control.read import read_trials
from stream.decide.policy import Policy
from stream.errors import InputError
from stream.experiment.actions import Ship
from stream.experiment.shipping import ship_command
from stream.experiment.spans import format_second
from stream.kafka.settings import Settings
from stream.records.snapshot import Snapshot
from stream.report.summary import advice


def live_report(settings: Settings, snapshot: Snapshot, tallies: Tallies | None = None) -> Report:
    """`tallies` are those of the snapshot's trials, if they have been read already."""
    trials = tallies or partial(read_trials, settings, snapshot, recent={})
    report = analyse(snapshot.experiment, snapshot.catalog, trials, snapshot.summary, snapshot.withdrawn)
    served = serving(snapshot)
    return replace(report, serving=served, provisional=provisional(snapshot, served.leader))


def serving(snapshot: Snapshot) -> Serving:
    leader = Policy(snapshot).best() if snapshot.counts.has_outcomes else None
    spans = snapshot.summary.shipped_spans  # none, if 0.1.0 did the shipping
    since = format_second(spans[-1][0]) if snapshot.shipped and spans else None
    return Serving(
        leader, snapshot.shipped, snapshot.shipped_by_context, since, snapshot.paused, snapshot.experiment.share
    )


def advised(report: Report, *, by_context: bool = False) -> tuple[Ship, list[str]]:
    """What to ship, and what whoever ships it should know. Raises InputError if the report advises nothing.

    `by_context` asks for the report's plan. Like naming a layout, it does not wait for the verdict, but nobody can
    mean to ship a plan that was worked out from faulty data.
    """
    ship = advice(report)
    if ship and (ship.by_context or not by_context):
        return ship, []
    if by_context and report.decision != "fix_data":
        if report.context_plan:
            return Ship.of(report.context_plan.rules), [f"the report does not advise this. It says: {report.verdict}"]
        lack = "a layout for each context is not yet shown to gain"
        if not report.context_keys:
            lack = "it has no outcomes by context; declare [context] in its file, and send it with each impression"
        raise _refusal(report, f"--by-context: the report on {report.experiment!r} has no plan, since {lack}.")
    raise _refusal(report, f"the report on {report.experiment!r} does not advise shipping. {report.verdict}")


def _refusal(report: Report, why: str) -> InputError:
    has_guess = report.decision not in ("fix_data", "no_difference") and report.expected_loss is not None
    layout = report.best if has_guess else report.control or report.best
    return InputError(f"{why} To choose for yourself, name a layout: {ship_command(report.experiment, layout)}")

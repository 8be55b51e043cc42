"""What the report leads with: the verdict, what to do about it, and the figures that it rests on."""

import re
from typing import NamedTuple

from stream.analysis.result import Estimate, Report, Serving, Wait
from stream.analysis.verdict import percent
from stream.experiment.actions import Ship
from stream.experiment.file import Layout
from stream.experiment.shipping import ship_command
from stream.experiment.spans import spoken_time
from stream.report import numbers
from stream.report.numbers import Shown, about, amount, counted, layout_text

_CHECKS = {
    "holdout_share": "the holdout's share",
    "traffic": "traffic by variant",
    "unmatched": "unmatched conversions",
    "late": "late events",
    "rejected": "rejected events",
    "no_conversions": "gaps in conversions",
    "silent_variant": "gaps in one variant's conversions",
    "several_layouts": "visitors who saw several layouts",
    "context": "missing context",
    "capped": "capped visitors and values",
}


class Figure(NamedTuple):
    title: str
    shown: Shown
    remark: str = ""
    lacking: bool = False  # the experiment is not set up to give it


class Remark(NamedTuple):
    title: str
    text: str
    command: str = ""
    tone: str = ""  # "bad" or "unsure"


class ReportSummary(NamedTuple):
    totals: str
    headline: str  # the verdict's first words; `reason` is the rest of it
    reason: str
    layouts: list[tuple[str, Layout]]  # each with its title
    action: Remark | None
    figures: list[Figure]
    remarks: list[Remark]


def summarise(report: Report) -> ReportSummary:
    """Faulty data can make the wrong layout look a sure winner, so with `fix_data` it gives no layout or figure."""
    headline = re.split(r"(?<=[:.]) ", report.verdict)[0]
    reason = report.verdict.removeprefix(headline)
    sound = report.decision != "fix_data"
    remarks = [*_failed_checks(report), *_state(report), *_change(report), *(_leader(report) if sound else ())]
    layouts, figures = (_layouts(report), _figures(report)) if sound else ([], [])
    figures.sort(key=lambda figure: figure.lacking)
    return ReportSummary(_totals(report), headline, reason, layouts, _action(report), figures, remarks)


def advice(report: Report) -> Ship | None:
    """What the verdict says to ship. The report and `ship` both go by this."""
    if report.decision == "ship_by_context" and report.context_plan:
        return Ship.of(report.context_plan.rules)
    layout = {"ship": report.best, "keep_control": report.control}.get(report.decision)
    return Ship(layout) if layout else None


def layout_title(report: Report) -> str:
    return "Best layout" if report.winner and report.decision != "fix_data" else "Best guess, not a winner"


def best_noun(report: Report) -> str:
    return "best layout" if report.winner else "best guess"


def check_title(check: str) -> str:
    return _CHECKS.get(check, check.replace("_", " "))


def _totals(report: Report) -> str:
    counts = f"{counted(report.impressions, 'impression')}, {counted(report.conversions, 'conversion')}"
    if report.value:
        return f"{counts}, {amount(report.value.total)} in value. Changes are in value per trial. Intervals are 95%."
    return f"{counts}. Intervals are 95%."


def _layouts(report: Report) -> list[tuple[str, Layout]]:
    named = report.expected_loss is not None and report.decision != "ship_by_context"
    layouts = [(layout_title(report), report.best)] if named else []
    if not report.control:
        return layouts
    today = ("Today's page", report.control)
    if report.decision == "keep_control":
        return [today, *layouts * (report.best != report.control)]
    return [*layouts, today]


def _action(report: Report) -> Remark | None:
    name, serving, ship = report.experiment, report.serving, advice(report)
    if report.decision == "no_difference" and not (serving and serving.shipped):
        return Remark("To end the experiment", "", ship_command(name, report.control or report.best))
    if ship is None or ship.layout is None or (serving and not serving.paused and ship == _as_shipped(serving)):
        return None
    if ship.by_context:
        first = "" if serving else "The command goes by the live experiment, so import this table into it first."
        return Remark("To ship the plan", first, f"mvt-stream ship {name} --by-context")
    return Remark("To ship it" if report.decision == "ship" else "To keep it", "", ship_command(name, ship.layout))


def _as_shipped(serving: Serving) -> Ship:
    return Ship(serving.shipped, serving.shipped_by_context)


def _figures(report: Report) -> list[Figure]:
    if report.expected_loss is None:
        return []
    figures = [against_control(report), *_against_runner_up(report), _against_holdout(report)]
    if report.wait and report.decision == "keep_going" and not (report.serving and report.serving.shipped):
        figures.append(_wait(report.wait))
    if report.decision == "ship_by_context" and (plan := report.context_plan):
        loss = Figure("Expected loss if shipped", Shown(percent(plan.expected_loss), "to each context's true best"))
        return [*figures, Figure("The plan against one layout for all", numbers.lift(plan.gain)), loss]
    if report.decision in ("keep_control", "no_difference") and report.largest_lift is not None:
        reference = "today's page" if report.control else "the average layout"
        most = Shown(numbers.change(report.largest_lift), f"for any layout, over {reference}")
        figures.append(Figure("Largest lift still possible", most))
    else:
        chance = f"{numbers.chance(report.chance_best or 0)} chance that it is best"
        figures.append(Figure("Expected loss if shipped", Shown(percent(report.expected_loss), chance)))
    return [*figures, *_own_outcome(report)]


def against_control(report: Report) -> Figure:
    plan = report.context_plan if report.decision == "ship_by_context" else None
    title, found = f"{_subject(report)} against today's page", plan or report
    if report.control is None:
        how = "Set control in the experiment file to the layout that the site shows today."
        return Figure(title, Shown("No control"), how, lacking=True)
    if not plan and report.best == report.control:
        return Figure(title, Shown("Same page", "no other layout is ahead of it"))
    if found.lift_over_control is None:
        return Figure(title, Shown("–", numbers.TOO_FEW))
    shown = numbers.lift(found.lift_over_control)
    if not shown.bar:
        return Figure(title, shown)
    return Figure(title, shown._replace(detail=f"{shown.detail}, at any look"), _per_trial(found.gain_over_control))


def _against_runner_up(report: Report) -> list[Figure]:
    """Only where there is no lift over today's page to give."""
    lift = report.lift_over_runner_up
    if not lift or report.decision == "ship_by_context" or report.control not in (None, report.best):
        return []
    return [Figure(f"{_subject(report)} against the next best", numbers.lift(lift))]


def _subject(report: Report) -> str:
    return "The plan" if report.decision == "ship_by_context" else f"The {best_noun(report)}"


def _against_holdout(report: Report) -> Figure:
    title, holdout = "Earned so far over the holdout", report.holdout
    if holdout is None and any(each.arm == "holdout" and each.impressions for each in report.arms):
        return Figure(title, Shown("–", "no period has both the bandit and the holdout"))
    if holdout is None and report.holdout_share:
        return Figure(title, Shown("–", "no trial is the holdout's"), "Give each impression's arm.", lacking=True)
    if holdout is None:
        how = "Add [holdout] with share = 0.05 to the experiment file, and send each impression's arm."
        return Figure(title, Shown("No holdout"), how, lacking=True)
    lift = holdout.lift and numbers.lift(holdout.lift)
    if lift and not (lift.bar and holdout.earned):
        return Figure(title, lift)
    if holdout.earned is None:
        return Figure(title, Shown("–", numbers.TOO_FEW), _per_trial(holdout.gain))
    earned = numbers.gain(holdout.earned, whole=not report.value)
    text = f"{earned.text} {'in value' if report.value else 'conversions'}"
    remark = f"A lift of {lift.text} ({lift.detail})" if lift else _per_trial(holdout.gain)
    return Figure(title, Shown(text, f"{earned.detail}, at any look", lift.tone if lift else ""), remark)


def _per_trial(gain: Estimate | None) -> str:
    shown = gain and numbers.gain(gain)
    return f"{shown.text} in value per trial ({shown.detail})" if shown else ""


def _wait(wait: Wait) -> Figure:
    title = "Until a verdict"
    impressions = f"about {about(wait.impressions):,} more impressions" if wait.impressions else ""
    if wait.days is not None:
        days = "Under a day" if wait.days < 1 else f"About {counted(about(round(wait.days)), 'day')}"
        return Figure(title, Shown(days, impressions), "At the recent traffic")
    if wait.impressions:
        return Figure("More impressions until a verdict", Shown(f"About {about(wait.impressions):,}"))
    return Figure(title, Shown("Too far off", "to estimate"))


def _own_outcome(report: Report) -> list[Figure]:
    rate, subject = report.best_rate and numbers.rate(report.best_rate), best_noun(report)
    if report.best_value:
        converts = f"{rate.text} convert ({rate.detail})" if rate else ""
        return [Figure(f"Value per trial of the {subject}", numbers.value(report.best_value), converts)]
    return [Figure(f"Conversion rate of the {subject}", rate)] if rate else []


def _failed_checks(report: Report) -> list[Remark]:
    failed = sorted((check for check in report.health if not check.ok), key=lambda check: not check.withholds)
    return [
        Remark(f"Failed check: {check_title(check.check)}", check.detail, tone="bad" if check.withholds else "unsure")
        for check in failed
        if check.detail not in report.verdict
    ]


def _state(report: Report) -> list[Remark]:
    serving = report.serving
    if serving and serving.paused:
        then = "serve what is shipped" if serving.shipped else "go on"
        text = f"Everyone is served today's page, and those visits are in no figure here. To {then}:"
        return [Remark("Paused", text, f"mvt-stream resume {report.experiment}", tone="unsure")]
    if serving and serving.share < 1 and not serving.shipped:
        text = "The rest are served today's page, and are in no figure here."
        return [Remark(f"{serving.share * 100:g}% of visitors take part", text)]
    return _shipped(report)


def _shipped(report: Report) -> list[Remark]:
    serving = report.serving
    if serving is None or serving.shipped is None:
        return []
    what = f"Everyone is served {layout_text(serving.shipped)}."
    if rules := len(serving.shipped_by_context):
        what = f"Layouts are served by context, with {rules + 1} rules that mvt-stream status lists."
    if ship := advice(report):
        what += f" That is {'' if ship == _as_shipped(serving) else 'not '}what this report advises."
    text = f"{what} Trials since then are counted, but compare no layouts and do not move the verdict. To resume:"
    title = f"Shipped since {spoken_time(serving.shipped_since)}" if serving.shipped_since else "Shipped"
    return [Remark(title, text, f"mvt-stream ship {report.experiment} --undo")]


def _change(report: Report) -> list[Remark]:
    if (change := report.change) is None:
        return []
    text = f"The estimates are from the {counted(change.impressions, 'impression')} since then."
    if change.best_before and change.best_before != report.best:
        text += f" Before that, the best layout was {layout_text(change.best_before)}."
    return [Remark(f"Effects changed from {spoken_time(change.since)}", text, tone="unsure")]


def _leader(report: Report) -> list[Remark]:
    leader = report.serving and report.serving.leader
    if not leader or leader == report.best or report.expected_loss is None:
        return []
    text = (
        f"The serving model favours {layout_text(leader)}. It counts open windows too, and is made to steer traffic. "
        "This report judges settled trials, and shipping goes by it."
    )
    return [Remark("The status command names another leader", text)]

"""The report's sentences and figures, which the terminal and the page share."""

import math
from collections.abc import Mapping

from stream.analysis.amounts import ASSUMED_SPREAD
from stream.analysis.result import ContextBest, DelayCurve, Estimate, GuardrailCheck, RatioTest, Report
from stream.analysis.verdict import CLEAR_P, percent
from stream.experiment.durations import format_duration

QUESTIONS = {
    "pairs": "Do pairs of variants add anything?",
    "triples": "Do triples add anything?",
    "context": "Do variants work differently by context?",
}
STATUS = {"holds": "Holds", "breaks": "Breaks", "unknown": "Cannot tell yet"}


def totals(report: Report) -> str:
    counts = f"{report.impressions:,} impressions, {report.conversions:,} conversions"
    if report.value:
        return f"{counts}, {amount(report.value.total)} in value. Changes are in value per trial. Intervals are 95%."
    return f"{counts}. Intervals are 95%."


def layout_title(report: Report) -> str:
    return "Best layout" if report.winner else "Best guess, not a winner"


def figures(report: Report) -> list[tuple[str, str, str]]:
    """The headline figures, each as a title, a value and a remark."""
    rows = []
    if value := report.best_value:
        rows.append(("Value per trial", amount(value.value), f"{amount(value.low)} to {amount(value.high)}"))
    if rate := report.best_rate:
        rows.append(("Conversion rate", percent(rate.value), interval(rate)))
    if report.expected_loss is not None:
        remark = f"{chance(report.chance_best or 0)} chance that it is best"
        rows.append(("Expected loss", percent(report.expected_loss), remark))
    if lift := report.lift_over_control:
        remark = "it is the control" if report.best == report.control else interval(lift, signed=True)
        rows.append(("Lift over the control", change(lift.value), remark))
    if lift := report.lift_over_median:
        rows.append(("Lift over the median layout", change(lift.value), interval(lift, signed=True)))
    title = "Bandit's lift over the holdout"
    if report.holdout is None:
        rows.append((title, "–", "no period has both arms"))
    elif found := report.holdout.lift:
        rows.append((title, change(found.value), f"{interval(found, signed=True)}, at any look"))
    elif gain := report.holdout.gain:
        low, high = amount(gain.low, "+"), amount(gain.high, "+")
        rows.append((title, amount(gain.value, "+"), f"per trial; {low} to {high}, at any look"))
    else:
        rows.append((title, "–", "too few conversions"))
    return rows


def guardrail_row(check: GuardrailCheck) -> tuple[str, str, str, str, str, str]:
    """Its metric, bounds, status, change, interval and rates."""
    bounds = {"at least": check.at_least, "at most": check.at_most}
    start = check.metric, ", ".join(f"{side} {bound}" for side, bound in bounds.items() if bound), STATUS[check.status]
    if not (check.change and check.rate and check.control_rate):
        return *start, "–", "no events to compare; are they being sent?", ""
    rates = f"{percent(check.rate.value)} against {percent(check.control_rate.value)}"
    return *start, change(check.change.value), interval(check.change, signed=True), rates


def exclusions(report: Report) -> list[str]:
    """What the guardrails keep the report from advising."""
    lines = []
    for each in report.ruled_out:
        causes = ["the learner withdrew it"] * each.withdrawn
        causes += [f"it breaks the guardrail on {metric}" for metric in each.breaks]
        lines.append(f"Ruled out: {each.slot} = {each.variant}, since {' and '.join(causes)}.")
    if report.passed_over:
        found = [
            f" Its {check.metric} is {change(check.change.value)} ({interval(check.change, signed=True)})."
            for check in report.passed_over.guardrails
            if check.change and check.status != "holds"
        ]
        lines.append(
            f"Without guardrails the leader would be {layout_text(report.passed_over.layout)}.{''.join(found)}"
        )
    return lines


def notes(report: Report) -> list[str]:
    """What was done to the amounts, and then the analysis's own notes."""
    value, lines = report.value, []
    if value and value.cap is not None:
        if value.rescaled:
            lines.append(f"{_orders(value.rescaled)} came in another unit than the rest, such as cents: converted.")
        lines.append(
            f"{_orders(value.capped)} capped at {amount(value.cap)}." if value.capped else "No order was capped."
        )
        if value.capped or value.rescaled:
            lines[-1] += f" The report counts {amount(value.counted)} of the {amount(value.total)} recorded."
        if value.spread_assumed:
            lines.append(
                f"The table has only a few sums of value, so amounts are assumed to have a standard deviation of "
                f"{ASSUMED_SPREAD:g} times their mean, and one huge order could hide in a sum. "
                "Give a row for each impression, or for each day."
            )
        elif value.summed:
            lines.append(f"{_orders(value.summed)} came only in sums, so their spread is measured between rows.")
    return [*lines, *report.notes]


def _orders(count: int) -> str:
    return f"{count:,} order{'s' * (count != 1)}"


def answer(test: RatioTest) -> str:
    if test.p_value is None or test.note:
        return test.note[0].upper() + test.note[1:]
    p_value = "p < 0.0001" if test.p_value < 1e-4 else f"p = {test.p_value:.2g}"
    detail = f"{p_value}, χ² = {test.statistic:,.1f} on {test.degrees_of_freedom:,} df"
    return f"{'Yes' if test.p_value < CLEAR_P else 'Perhaps' if test.p_value < 0.05 else 'No sign of it'} ({detail})"


def delay_summary(delays: DelayCurve) -> str:
    half = f"Half of the conversions came within {format_duration(delays.median_ms)}."
    window = f"The window of {format_duration(delays.window_ms)}"
    if delays.cut_off is None:
        return f"{half} {window} ends before they tail off, so it probably cuts off many."
    if delays.cut_off < 0.005:
        return f"{half} {window} seems to cut off next to none."
    return f"{half} {window} seems to cut off about {delays.cut_off:.0%}, or more if delays have a long tail."


def context_gain(report: Report, entry: ContextBest) -> str:
    return "same layout" if entry.best == report.best else interval(entry.gain, signed=True)


def layout_text(layout: Mapping[str, str]) -> str:
    return ", ".join(f"{slot} = {variant}" for slot, variant in layout.items())


def context_rate(entry: ContextBest) -> str:
    return percent(entry.rate.value) if entry.rate else "–"


def amount(value: float, sign: str = "") -> str:
    """With at least three significant digits, in any scale."""
    if value and not 1e-6 <= abs(value) < 1e15:
        return f"{value:{sign}.3g}"
    decimals = 0 if abs(value) >= 1_000 else max(2, 2 - math.floor(math.log10(abs(value) or 1)))
    return f"{value:{sign}z,.{decimals}f}"


def change(lift: float) -> str:
    return f"{lift:+z,.1%}"


def chance(share: float) -> str:
    return ">99%" if share > 0.99 else "<1%" if share < 0.01 else f"{share:.0%}"


def interval(found: Estimate, signed: bool = False) -> str:
    text = change if signed else percent
    return f"{text(found.low)} to {text(found.high)}"

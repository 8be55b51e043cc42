"""The report's sentences and figures, which the terminal and the page share."""

from collections.abc import Mapping

from stream.analysis.result import ContextBest, DelayCurve, Estimate, RatioTest, Report
from stream.analysis.verdict import CLEAR_P, percent
from stream.experiment.durations import format_duration

QUESTIONS = {
    "pairs": "Do pairs of variants add anything?",
    "triples": "Do triples add anything?",
    "context": "Do variants work differently by context?",
}


def totals(report: Report) -> str:
    return f"{report.impressions:,} impressions, {report.conversions:,} conversions. Intervals are 95%."


def layout_title(report: Report) -> str:
    return "Best layout" if report.winner else "Best guess, not a winner"


def figures(report: Report) -> list[tuple[str, str, str]]:
    """The headline figures, each as a title, a value and a remark."""
    rows = []
    if report.best_rate and report.lift_over_median and report.expected_loss is not None:
        rate, lift = report.best_rate, report.lift_over_median
        rows += [
            ("Conversion rate", percent(rate.value), interval(rate)),
            (
                "Expected loss",
                percent(report.expected_loss),
                f"{chance(report.chance_best or 0)} chance that it is best",
            ),
            ("Lift over the median layout", change(lift.value), interval(lift, signed=True)),
        ]
    title = "Bandit's lift over the holdout"
    if report.holdout is None:
        rows.append((title, "–", "no period has both arms"))
    elif (found := report.holdout.lift) is None:
        rows.append((title, "–", "too few conversions"))
    else:
        rows.append((title, change(found.value), f"{interval(found, signed=True)}, at any look"))
    return rows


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


def change(lift: float) -> str:
    return f"{lift:+z,.1%}"


def chance(share: float) -> str:
    return ">99%" if share > 0.99 else "<1%" if share < 0.01 else f"{share:.0%}"


def interval(found: Estimate, signed: bool = False) -> str:
    text = change if signed else percent
    return f"{text(found.low)} to {text(found.high)}"

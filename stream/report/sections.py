"""The tables below the summary, as words that the terminal and the page lay out."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from stream.analysis.counted_values import ASSUMED_SPREAD
from stream.analysis.result import DelayCurve, GuardrailCheck, Provisional, RatioTest, Report, VariantEffect
from stream.analysis.stopping import CLEAR_P
from stream.analysis.verdict import percent
from stream.experiment.durations import format_duration
from stream.experiment.file import Layout
from stream.experiment.readings import is_hash
from stream.report import numbers
from stream.report.numbers import Shown, amount, counted, layout_text
from stream.report.summary import best_noun, check_title, layout_title

Cell: TypeAlias = Shown | Layout

_QUESTIONS = {
    "pairs": "Do pairs of variants add anything?",
    "triples": "Do triples add anything?",
    "context": "Do variants work differently by context?",
}
_STATUS = {
    "holds": Shown("Holds", tone="good"),
    "breaks": Shown("Breaks", tone="bad"),
    "unknown": Shown("Cannot tell yet", tone="unsure"),
}
_KEYS_SHOWN = 3  # of more context keys than this, only those that matter get rows
_ARMS = {"bandit": "Bandit", "holdout": "Holdout", "none": "No arm"}
_PROVISIONAL_SHARE = 0.1  # open impressions for each settled one


class Row(NamedTuple):
    cells: Sequence[Cell]
    group: str = ""  # rows of one group are next to each other
    chosen: bool = False


class Section(NamedTuple):
    title: str
    about: str
    columns: Sequence[str]
    rows: Sequence[Row]
    notes: Sequence[str] = ()
    words: int = 1  # how many of the first columns hold words; the others hold figures


def findings(report: Report) -> list[Section]:
    """What bears on the decision, most pressing first."""
    return [*results(report), *_filled(_health(report)), *by_context(report)]


def results(report: Report) -> list[Section]:
    judged = [_plan(report), _guardrails(report)] if report.decision != "fix_data" else []
    return _filled(*judged, _variants(report), _arms(report), _provisional(report))


def by_context(report: Report) -> list[Section]:
    return _filled(_contexts(report)) if report.decision != "fix_data" else []


def background(report: Report) -> Section:
    """For the end of the report."""
    rows = [Row([Shown(_QUESTIONS[name]), _answer(test)]) for name, test in report.tests.items()]
    if report.lift_over_median and report.decision != "fix_data":
        question = Shown("How far is the best layout above the median one?")
        rows.append(Row([question, numbers.lift(report.lift_over_median)._replace(tone="", bar=None)]))
    about = "These describe the data so far. Unlike the verdict, they are not made for looking every day."
    return Section("Tests and notes", about, ["", ""], rows, [*_amounts(report), *report.notes], words=2)


def about_pairs(report: Report) -> str:
    return (
        f"How much two variants change the {'value' if report.value else 'rate'} together, beyond what each does alone."
    )


def delay_summary(delays: DelayCurve) -> str:
    half = f"Half of the conversions came within {format_duration(delays.median_ms)}."
    window = f"The window of {format_duration(delays.window_ms)}"
    if delays.cut_off is None:
        return f"{half} {window} ends before they tail off, so it probably cuts off many."
    if delays.cut_off < 0.005:
        return f"{half} {window} seems to cut off next to none."
    return f"{half} {window} seems to cut off about {delays.cut_off:.0%}, or more if delays have a long tail."


def _filled(*sections: Section) -> list[Section]:
    return [section for section in sections if section.rows or section.notes]


def _plan(report: Report) -> Section:
    plan, rows, notes = report.context_plan, [], []
    for rule in plan.rules if plan else ():
        who = Shown(numbers.context_words(rule.context) or "Everyone else")
        rows.append(Row([who, rule.layout, Shown(numbers.chance(rule.share))]))
    if plan and report.decision != "ship_by_context":
        gain = numbers.lift(plan.gain)
        notes.append(f"Against one layout for all: {gain.text} ({gain.detail}). The verdict does not advise it.")
    if any(
        isinstance(own, str) and is_hash(own) for rule in (plan.rules if plan else ()) for own in rule.context.values()
    ):
        notes.append(
            "A text that starts with # is the hash of one whose spelling is not kept. Its rule works all the same."
        )
    about = "A visitor gets the layout of the first row that matches."
    return Section("The plan by context", about, ["Context", "Layout", "Traffic"], rows, notes, words=2)


def _guardrails(report: Report) -> Section:
    about, checks = f"The {best_noun(report)} against today's page.", report.guardrails
    if report.decision == "ship_by_context" and report.context_plan:
        about = "The plan against today's page."
        checks = report.context_plan.guardrails
    columns = ["Metric", "Bound", "Status", "Change", "Rate", "Today's rate"]
    return Section("Guardrails", about, columns, [_guardrail(check) for check in checks], _exclusions(report), words=3)


def _guardrail(check: GuardrailCheck) -> Row:
    sides = {"at least": check.at_least, "at most": check.at_most}
    bounds = ", ".join(f"{side} {bound}" for side, bound in sides.items() if bound)
    change = Shown("–", "no events to compare; are they being sent?")
    if check.change:  # whether a rise is good depends on the bound, so only the status has a tone
        change = numbers.lift(check.change)._replace(tone="", bar=None)
    rates = [Shown(percent(rate.value) if rate else "–") for rate in (check.rate, check.control_rate)]
    return Row([Shown(check.metric), Shown(bounds), _STATUS[check.status], change, *rates])


def _exclusions(report: Report) -> list[str]:
    """What the guardrails keep the report from advising."""
    lines = []
    for each in report.ruled_out:
        causes = ["it was withdrawn"] * each.withdrawn
        causes += [f"it breaks the guardrail on {metric}" for metric in each.breaks]
        lines.append(f"Ruled out: {each.slot} = {each.variant}, since {' and '.join(causes)}.")
    if report.passed_over:
        lines.append(f"Without guardrails the leader would be {layout_text(report.passed_over.layout)}.")
        for check in report.passed_over.guardrails:
            if check.change and check.status != "holds":
                change = numbers.lift(check.change)
                lines[-1] += f" Its {check.metric} is {change.text} ({change.detail})."
    return lines


def _variants(report: Report) -> Section:
    """With `fix_data` it gives the counts alone, since they help to find the fault and the estimates would mislead."""
    judged, rows = report.decision != "fix_data" and report.expected_loss is not None, []
    for each in report.variants:
        chance = Shown(numbers.chance(each.chance_best) if each.impressions else "–")
        estimates = [_swap(report, each), chance] if judged else []
        counts = _counts(report, each.impressions, each.conversions, each.value)
        chosen = judged and report.best[each.slot] == each.variant
        rows.append(Row([Shown(each.variant), *estimates, *counts], each.slot, chosen))
    about = "The counts are raw, from the whole experiment."
    if judged:
        layout = "the best layout for all traffic" if report.context_plan else f"the {best_noun(report)}"
        about = f"What changes if one variant is swapped into {layout}, with an interval for this look alone. {about}"
    unseen = ", ".join(layout_text({slot: variant}) for slot, variant in report.unseen)
    notes = [f"Nobody saw {unseen}. The report advises only variants that were seen."] if unseen and rows else []
    columns = ["Variant", *["If swapped in", "Is best"] * judged, *_count_titles(report)]
    return Section("Variants", about, columns, rows, notes)


def _swap(report: Report, each: VariantEffect) -> Shown:
    if report.best[each.slot] == each.variant:
        return Shown(f"in the {best_noun(report)}")
    if (each.slot, each.variant) in report.unseen:
        return Shown("nobody saw it", tone="unsure")
    if any((out.slot, out.variant) == (each.slot, each.variant) for out in report.ruled_out):
        return Shown("ruled out", tone="bad")
    if each.swap is None:
        return Shown("not allowed in it")
    # Among many equal variants, some intervals miss zero by chance.
    return numbers.lift(each.swap) if report.layouts_differ else numbers.lift(each.swap)._replace(tone="")


def _arms(report: Report) -> Section:
    rows = []
    for each in report.arms if any(each.arm != "none" and each.impressions for each in report.arms) else ():
        if each.impressions:
            means = [percent(each.conversions / each.impressions)]
            means += [amount((each.value or 0) / each.impressions)] if report.value else []
            counts = _counts(report, each.impressions, each.conversions, each.value)
            rows.append(Row([Shown(_ARMS[each.arm]), *counts, *map(Shown, means)]))
    columns = ["Arm", *_count_titles(report), "Rate", *["Value per trial"] * bool(report.value)]
    return Section("Arms", "Raw counts. The lift over the holdout compares the arms within each period.", columns, rows)


def _count_titles(report: Report) -> list[str]:
    return ["Impressions", "Conversions", *["Value"] * bool(report.value)]


def _counts(report: Report, impressions: int, conversions: int, value: float | None) -> list[Shown]:
    return [Shown(f"{impressions:,}"), Shown(f"{conversions:,}"), *[Shown(amount(value or 0))] * bool(report.value)]


def _provisional(report: Report) -> Section:
    """Once most trials have settled, the open ones add little, and get one line."""
    title, figures = "Provisional", report.provisional
    if figures is None:
        return Section(title, "", [], [])
    if figures.impressions < report.impressions * _PROVISIONAL_SHARE:
        counts = (
            f"{counted(figures.impressions, 'impression')} with {counted(figures.conversions, 'conversion')} so far"
        )
        return Section(title, "", [], [], [f"{counts} are in open windows, and not yet in the figures above."])

    def row(name: str, group: str, impressions: int, conversions: int) -> Row:
        rate = percent(conversions / impressions) if impressions else "–"
        return Row(list(map(Shown, (name, f"{impressions:,}", f"{conversions:,}", rate))), group)

    rows = [row(each.variant, each.slot, each.impressions, each.conversions) for each in figures.variants]
    if any(each.arm != "none" for each in figures.arms):
        rows += [row(_ARMS[each.arm], "Arms", each.impressions, each.conversions) for each in figures.arms]
    about = "Raw counts from windows that are still open. Newer impressions have had less time to convert."
    notes = [_provisional_leader(figures, report)] if report.decision != "fix_data" and figures.leader else []
    return Section(title, about, ["Variant", "Impressions", "Conversions so far", "Rate so far"], rows, notes)


def _provisional_leader(figures: Provisional, report: Report) -> str:
    outcome = f"a rate of {percent(figures.leader_rate or 0)}"
    if figures.leader_value is not None:
        outcome = f"{amount(figures.leader_value)} in value per trial"
    lift = ""
    if figures.leader == report.control:
        lift = "; that is today's page"
    elif figures.lift_over_control is not None:
        lift = f", {numbers.change(figures.lift_over_control)} on today's page"
    leader = layout_text(figures.leader or {})
    return f"The serving model favours {leader}, at {outcome}{lift}. This may be luck, and is no verdict."


def _health(report: Report) -> Section:
    """The failed checks are in the summary."""
    passed = [check_title(check.check) for check in report.health if check.ok]
    notes = [f"{len(passed)} of {counted(len(report.health), 'check')} passed: {', '.join(passed)}."] if passed else []
    return Section("Health", "", [], [], notes)


def _contexts(report: Report) -> Section:
    rows, notes = [], []
    others = [each.key for each in report.context_keys if not each.matters] * (len(report.context_keys) > _KEYS_SHOWN)
    if others:
        which = f"the other {counted(len(others), 'key')}" if report.context_keys[0].matters else "any key"
        notes.append(f"The best layout is not shown to depend on {which}: {', '.join(others)}.")
    for each in (each for each in report.by_context if each.key not in others):
        gain = Shown("same layout") if each.best == report.best else numbers.lift(each.gain)._replace(tone="", bar=None)
        outcome = numbers.value(each.best_value) if each.best_value else each.rate and numbers.rate(each.rate)
        figures = [gain, Shown(outcome.text if outcome else "–"), Shown(f"{each.impressions:,}")]
        rows.append(Row([Shown(each.value), each.best, *figures], each.key))
    columns = ["Context", layout_title(report), "Gain", "Value per trial" if report.value else "Rate", "Impressions"]
    about = "Each context value on its own, and its gain over the best layout for all traffic."
    return Section("By context", about if rows else "", columns if rows else [], rows, notes, words=2)


def _amounts(report: Report) -> list[str]:
    """What was done to the amounts before the fit."""
    value, lines = report.value, []
    if value and value.cap is not None:
        if value.rescaled:
            rescaled = counted(value.rescaled, "order")
            lines.append(f"{rescaled} came in another unit than the rest, such as cents: converted.")
        capped = f"{counted(value.capped, 'order')} capped at {amount(value.cap)}."
        lines.append(capped if value.capped else "No order was capped.")
        if value.capped or value.rescaled:
            lines[-1] += f" The report counts {amount(value.counted)} of the {amount(value.total)} recorded."
        if value.spread_assumed:
            lines.append(
                f"The table has only a few sums of value, so amounts are assumed to have a standard deviation of "
                f"{ASSUMED_SPREAD:g} times their mean, and one huge order could hide in a sum. "
                "Give a row for each impression, or for each day."
            )
        elif value.summed:
            summed = counted(value.summed, "order")
            lines.append(f"{summed} came only in sums, so their spread is measured between rows.")
    return lines


def _answer(test: RatioTest) -> Shown:
    if test.p_value is None or test.note:
        return Shown(test.note[0].upper() + test.note[1:])
    p_value = "p < 0.0001" if test.p_value < 1e-4 else f"p = {test.p_value:.2g}"
    detail = f"{p_value}, χ² = {test.statistic:,.1f} on {test.degrees_of_freedom:,} df"
    return Shown("Yes" if test.p_value < CLEAR_P else "No sign of it", detail)

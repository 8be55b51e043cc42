"""The report as text."""

from collections.abc import Iterable, Sequence

import numpy as np
from rich.console import Console
from rich.table import Table

from stream.analysis.result import PairEffect, Report, Timeline
from stream.analysis.verdict import percent
from stream.experiment.file import spell
from stream.report import wording
from stream.report.wording import amount, chance, change, interval, layout_text

_TIMELINE_ROWS = 8


def print_report(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False)  # names are the user's text
    console.print(f"{report.experiment}: {wording.totals(report)}\n")
    console.print(report.verdict, style="bold")
    if not report.impressions:
        return
    console.print(f"\n{wording.layout_title(report)}: {layout_text(report.best)}", soft_wrap=True)
    if report.decision == "ship":
        console.print(f"To ship it: mvt-stream ship {report.experiment} {spell(report.best)}", soft_wrap=True)
    _section(console, "", ["", "", ""], wording.figures(report))
    titles = ["metric", "bound", "", "change", "interval", "rates"]
    _section(console, "Guardrails, against the control", titles, map(wording.guardrail_row, report.guardrails))
    for line in wording.exclusions(report):
        console.print(f"  {line}")
    variants = [
        (
            v.slot,
            v.variant,
            change(v.effect.value),
            interval(v.effect, True),
            chance(v.chance_best),
            f"{v.impressions:,}",
        )
        for v in report.variants
    ]
    titles = ["slot", "variant", "effect", "interval", "best", "impressions"]
    _section(console, "Variants, against their slot's average", titles, variants)
    _section(console, "Pairs that matter", ["slots", "", "together", "adds"], _extremes(report.pairs))
    contexts = [
        (
            f"{c.key} = {c.value}",
            layout_text(c.best),
            *([amount(c.best_value.value)] if c.best_value else []),
            wording.context_rate(c),
            wording.context_gain(report, c),
        )
        for c in report.by_context
    ]
    outcomes = ["value", "rate"] if report.value else ["rate"]
    _section(console, "By context", ["context", wording.layout_title(report).lower(), *outcomes, "gain"], contexts)
    if report.timeline:
        _section(console, "Over time", ["from", "impressions", *outcomes, "most shown"], _over_time(report.timeline))
    console.print()
    for name, test in report.tests.items():
        console.print(f"{wording.QUESTIONS[name]} {wording.answer(test)}.")
    for note in [*([wording.delay_summary(report.delays)] if report.delays else []), *wording.notes(report)]:
        console.print(f"\n{note}")


def _section(console: Console, title: str, titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for text in titles:
        table.add_column(text, overflow="fold")
    for row in rows:
        table.add_row(*row)
    if table.row_count:
        if title:
            console.print(f"\n{title}", style="bold")
        console.print(table)


def _extremes(pairs: Sequence[PairEffect]) -> Iterable[Sequence[str]]:
    for pair in pairs:
        effects = np.array(pair.effects)
        for label, place in (("best", effects.argmax()), ("worst", effects.argmin())):
            row, column = divmod(int(place), len(pair.columns))
            together = f"{pair.rows[row]} + {pair.columns[column]}"
            yield " × ".join(pair.slots), label, together, change(pair.effects[row][column])


def _over_time(timeline: Timeline) -> Iterable[Sequence[str]]:
    impressions = np.array(timeline.impressions)
    for points in np.array_split(np.arange(len(impressions)), min(len(impressions), _TIMELINE_ROWS)):
        total = impressions[points].sum()
        weights = impressions[points] / max(total, 1)
        leaders = []
        for variants in timeline.shares.values():
            shares = {name: _mean(series, points, weights) for name, series in variants.items()}
            leader = max(shares, key=shares.__getitem__)
            leaders.append(f"{leader} {shares[leader]:.0%}")
        rate = _mean(timeline.rates["all"], points, weights)
        value = [amount(_mean(timeline.values["all"], points, weights))] if timeline.values else []
        yield timeline.periods[points[0]].replace(":00Z", "Z"), f"{total:,}", *value, percent(rate), ", ".join(leaders)


def _mean(series: Sequence[float | None], points: Iterable[int], weights: Iterable[float]) -> float:
    return sum((series[point] or 0.0) * weight for point, weight in zip(points, weights, strict=True))

"""The report as text."""

from collections.abc import Iterable, Sequence

import numpy as np
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from stream.analysis.result import Report, Timeline
from stream.analysis.verdict import percent
from stream.report import sections
from stream.report.numbers import Shown, amount, change, layout_text
from stream.report.sections import Cell, Row, Section
from stream.report.summary import Figure, Remark, summarise

_TIMELINE_ROWS = 8
_STYLES = {"good": "green", "bad": "red", "unsure": "yellow", "": ""}


def print_report(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False)  # names are the user's text
    summary = summarise(report)
    console.print(f"{report.experiment}: {summary.totals}\n")
    console.print(report.verdict, style="bold")
    if summary.layouts:
        console.print()
    for title, layout in summary.layouts:
        console.print(f"{title}: {layout_text(layout)}", soft_wrap=True)
    for remark in filter(None, [summary.action, *summary.remarks]):
        _remark(console, remark)
    _figures(console, summary.figures)
    for section in sections.findings(report):
        _section(console, section)
    if report.impressions:
        for section in (_pairs(report), _over_time(report), sections.background(report)):
            _section(console, section)


def _remark(console: Console, remark: Remark) -> None:
    console.print(Text.assemble("\n", (f"{remark.title}:", f"bold {_STYLES[remark.tone]}"), f" {remark.text}".rstrip()))
    if remark.command:  # on one line, so that it can be copied
        console.print(f"  {remark.command}", style="cyan", soft_wrap=True)


def _figures(console: Console, figures: Sequence[Figure]) -> None:
    table = _table(["", ""], words=2)
    for title, shown, remark, _ in figures:
        table.add_row(title, _text(shown) + Text(remark and f"\n{remark}", "dim"))
    if figures:
        console.print()
        console.print(table)


def _section(console: Console, section: Section) -> None:
    if not section.rows and not section.notes:
        return
    console.print(Text.assemble("\n", (section.title, "bold"), (section.about and f". {section.about}", "dim")))
    grouped = any(row.group for row in section.rows)
    table, last = _table([""] * grouped + [title.lower() for title in section.columns], section.words + grouped), ""
    for cells, group, chosen in section.rows:
        table.add_row(*[group * (group != last)] * grouped, *map(_text, cells), style="bold" * chosen)
        last = group
    if section.rows:
        console.print(table)
    for note in section.notes:
        console.print(Padding(note, (0, 0, 0, 2), expand=False))


def _table(titles: Sequence[str], words: int) -> Table:
    table = Table(box=None, show_header=any(titles), header_style="dim", padding=(0, 0, 0, 2))
    for place, title in enumerate(titles):
        table.add_column(title, overflow="fold", justify="left" if place < words else "right")
    return table


def _text(cell: Cell) -> Text:
    if not isinstance(cell, Shown):
        return Text(layout_text(cell))
    return Text.assemble((cell.text, _STYLES[cell.tone]), (cell.detail and f" ({cell.detail})", "dim"))


def _pairs(report: Report) -> Section:
    """Only the extremes of what the page shows as a grid."""
    rows = []
    for pair in report.pairs:
        effects = np.array(pair.effects)
        for place in (effects.argmax(), effects.argmin()):
            row, column = divmod(int(place), len(pair.columns))
            cells = [f"{pair.rows[row]} + {pair.columns[column]}", change(pair.effects[row][column])]
            rows.append(Row(list(map(Shown, cells)), " × ".join(pair.slots)))
    return Section("Pairs that matter", sections.about_pairs(report), ["Best and worst", "Adds"], rows)


def _over_time(report: Report) -> Section:
    """In place of the page's plots."""
    columns = ["From", "Most shown", "Impressions", *["Value"] * bool(report.value), "Rate"]
    rows = [Row(list(map(Shown, cells))) for cells in _periods(report.timeline)] if report.timeline else []
    notes = [sections.delay_summary(report.delays)] if report.delays else []
    return Section("Over time", "", columns, rows, notes, words=2)


def _periods(timeline: Timeline) -> Iterable[Sequence[str]]:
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
        yield timeline.periods[points[0]].replace(":00Z", "Z"), ", ".join(leaders), f"{total:,}", *value, percent(rate)


def _mean(series: Sequence[float | None], points: Iterable[int], weights: Iterable[float]) -> float:
    return sum((series[point] or 0.0) * weight for point, weight in zip(points, weights, strict=True))

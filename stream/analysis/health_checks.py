"""The report's health checks: the learner's, or for a table those that its rows allow."""

import numpy as np

from stream.analysis.prepared import Prepared
from stream.analysis.result import HealthCheck, Report
from stream.analysis.tallies import Tallies
from stream.arrays import Array, Flags, Floats, Ints
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment
from stream.grouping import sums
from stream.health import quality
from stream.health.falls import NONE_SILENT
from stream.health.imbalance import MAX_PERIODS
from stream.health.periods import Periods
from stream.health.traffic import ASSUMED_REPEATS, ArmCounts, holdout_share
from stream.records.health import SEVERITIES, Finding
from stream.records.snapshot import Summary
from stream.records.trials import PERIOD_MS, Trials

_DUE_CONVERSIONS = 30  # a gap is reported if so many were expected in it


def health_checks(
    experiment: Experiment, prepared: Prepared, live: Summary | None, report: Report
) -> list[HealthCheck]:
    """`report` is finished but for these, and has the decision that it would have on healthy data."""
    findings = live.health if live and live.health else _of_table(experiment, prepared, report)
    silent = [each for each in findings if each.check == NONE_SILENT.check]  # the learner's, from open trials too
    silent.append(_silent_variant(experiment, prepared.catalog, prepared.tallies, live is not None))
    findings = [each for each in findings if each not in silent]
    findings.append(max(silent, key=lambda each: SEVERITIES.index(each.level)))
    has_verdict = report.winner or report.decision != "keep_going"
    return [HealthCheck(each.check, each.ok, each.detail, each.withholds(has_verdict=has_verdict)) for each in findings]


def _of_table(experiment: Experiment, prepared: Prepared, report: Report) -> list[Finding]:
    tallies, rows = prepared.tallies, prepared.tallies.rows
    total = float(rows.impressions.sum())
    missing = {key: prepared.missing[key] * total for key in experiment.context}
    periods, period = _in_order(rows)
    return [
        _holdout_share(experiment, tallies, periods, period),
        _no_conversions(tallies, periods, period),
        quality.missing_context(experiment, missing, total),
        quality.capped(0, 0, report.value.capped if report.value else 0, report.conversions),
    ]


def _in_order(rows: Trials) -> tuple[Ints, Ints]:
    """The periods, with dates after labels, and each row's place among them."""
    periods, period = np.unique(rows.period, return_inverse=True)
    order = np.argsort(np.abs(periods))
    return periods[order], np.argsort(order)[period]


def _ends(periods: Ints) -> Ints:
    """A table does not say how long its periods are, so each is taken to be as long as the shortest gap."""
    gaps = np.diff(periods[periods > 0])
    return np.where(periods > 0, periods + (gaps.min() if len(gaps) else PERIOD_MS), periods)


def _holdout_share(experiment: Experiment, tallies: Tallies, periods: Ints, period: Ints) -> Finding:
    rows, share = tallies.rows, experiment.holdout.share if experiment.holdout else 0.0
    unnamed, bandit, held = (np.bincount(period, rows.impressions * (rows.arm == arm), len(periods)) for arm in Arm)
    # Before the first impression of an arm and after its last, the experiment had no holdout or had been shipped.
    running = np.ones(len(periods), np.bool_)
    for arm in (bandit, held):
        running &= (arm.cumsum() > 0) & (arm[::-1].cumsum()[::-1] > 0)
    kept = np.flatnonzero(running & (share > 0))
    blocks = np.unique(np.arange(len(kept)) * MAX_PERIODS // max(len(kept), 1), return_index=True)[1]
    firsts, lasts = kept[blocks], kept[np.r_[blocks[1:], len(kept)][: len(blocks)] - 1]

    def summed(counts: Array) -> Floats:
        return np.add.reduceat(counts[kept], blocks) if len(kept) else np.zeros(0)

    named = summed(bandit + held)
    arms = ArmCounts(named, summed(held), share * named, share * (named + summed(unnamed)))
    when = Periods(periods[firsts], _ends(periods)[lasts], labels=tallies.labels)
    return holdout_share(arms, when, _repeats(tallies.visits))


def _repeats(visits: Trials) -> float:
    """The mean, over trials, of how many trials their visitor has."""
    if visits.visitor is None or not len(visits):
        return ASSUMED_REPEATS
    counts = np.bincount(np.unique(visits.visitor, return_inverse=True)[1], visits.impressions)
    return float(counts @ counts / max(counts.sum(), 1))


def _no_conversions(tallies: Tallies, periods: Ints, period: Ints) -> Finding:
    rows = tallies.rows
    shown = np.bincount(period, rows.impressions, len(periods))
    silent = np.bincount(period, rows.has_goal_event, len(periods)) == 0
    rate = rows.conversions.sum() / max(shown.sum(), 1)
    when = Periods(periods, _ends(periods), labels=tallies.labels).when
    spans = [when(run) for run in _runs(silent) if rate * shown[run].sum() >= _DUE_CONVERSIONS]
    return quality.no_conversions(spans, "Those rows lower every rate. Unless nobody could convert, leave them out.")


def _silent_variant(experiment: Experiment, catalog: Catalog, tallies: Tallies, live: bool) -> Finding:
    """Conversions that are lost for one variant alone would pass for a change of winner."""
    rows, most = tallies.rows, (float(_DUE_CONVERSIONS), "", slice(0))
    periods, period = _in_order(rows)
    heard = np.maximum(rows.conversions, rows.has_goal_event)
    all_shown, all_heard = (sums(period, each, len(periods)) for each in (rows.impressions, heard))
    for column, codes in zip(catalog.columns, catalog.padded(rows.codes).T, strict=True):
        if column.name not in experiment.slots:
            continue
        place, size = codes.astype(np.int64) * len(periods) + period, len(column.values) + 1
        shown, won = (sums(place, each, size * len(periods)).reshape(size, -1) for each in (rows.impressions, heard))
        # At the others' rate in the same period, or at its own overall rate if that is lower. If it has never
        # converted, it may just be poor, so it is taken to do a quarter as well as they do.
        of_others = (all_heard - won) / (all_shown - shown).clip(1)
        own = won.sum(axis=1, keepdims=True) / shown.sum(axis=1, keepdims=True).clip(1)
        due = shown * np.where(own > 0, np.minimum(own, of_others), of_others / 4)
        for name in experiment.slots[column.name]:
            code = column.codes[name]
            if (due[code] @ (won[code] == 0)) > most[0]:
                runs = ((due[code, run].sum(), f"{column.name}={name}", run) for run in _runs(won[code] == 0))
                most = max(most, *runs, key=lambda each: each[0])
    count, variant, run = most
    if not variant:
        return NONE_SILENT
    is_dated = live and periods[run.start] > 0
    when = Periods(periods, _ends(periods), experiment.name if is_dated else None, tallies.labels)
    return Finding(
        "silent_variant",
        "fault",
        f"{variant} has no conversions {when.when(run)}, where {count:,.0f} or more were due and other variants had "
        "theirs. If it cannot convert, take it out of the experiment. "
        f"If its conversions were lost, {when.remedy(run)}.",
    )


def _runs(marked: Flags) -> list[slice]:
    return [slice(*edges) for edges in np.flatnonzero(np.diff(np.r_[False, marked, False])).reshape(-1, 2).tolist()]

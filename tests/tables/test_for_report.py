"""What a report takes from a table besides its sums: visitors, exact times and the order of labels."""

import msgspec
import numpy as np
import pytest

from stream import Experiment, InputError, read_table
from stream.analysis import tallies as tallies_module
from stream.analysis.analysis import analyse
from stream.analysis.tallies import Tallies
from stream.events.ids import hash_ids, short_hashes
from stream.experiment.catalog import Catalog
from stream.records.trials import PERIOD_MS, Trials
from stream.tables.export import write_trials
from stream.tables.table import tally_table
from tests.support.orders import shop
from tests.support.tables import DAY_MS, START_MS

CATALOG = Catalog.of(Experiment(name="t", window="1h", slots={"title": ["a", "b"]}))


@pytest.fixture
def table(tmp_path):
    def written(*lines):
        (tmp_path / "past.csv").write_text("\n".join(lines))
        return tmp_path / "past.csv"

    return written


@pytest.mark.parametrize(("format", "most_visits"), [("csv", 10**6), ("parquet", 1_500)])
def test_an_export_of_trials_gives_the_same_report(tmp_path, monkeypatch, format, most_visits):
    monkeypatch.setattr(tallies_module, "MAX_VISITS", most_visits)
    experiment, rng, count = shop(guardrails={"error": {"at_most": "+50%"}}), np.random.default_rng(0), 8_000
    catalog, person = Catalog.of(experiment), rng.integers(900, size=count)
    converted = (rng.random(count) < (rng.random(900) ** 4)[person]).astype(np.int64)
    trials = Trials(
        np.sort(START_MS + rng.integers(9 * DAY_MS, size=count)),
        np.ones(count, np.uint8),
        rng.integers(1, [4, 3], (900, 2), np.uint16)[person],
        np.ones(count, np.int64),
        converted,
        (rng.integers(2**32, size=900, dtype=np.uint32) | 1)[person] * (person > 50),
        value=converted * rng.lognormal(3, 1, count),
        metrics=(rng.random(count) < 0.05).astype(np.uint32),
        observed=np.ones(count, np.uint32),
    )
    imported = Trials.counted(np.array([-1, -2]), np.uint16([[1, 1], [2, 1]]), np.array([90, 80]), np.array([0, 0]))
    with (path := tmp_path / f"trials.{format}").open("wb") as file:
        write_trials(file, catalog, [imported, trials], format)

    live, again = Tallies.of([imported, trials], 2), tally_table(path, catalog)

    assert again[2:] == live[2:]
    assert (again.sampled < 1) == (most_visits < count)
    assert again.visits.visitor.tolist() == live.visits.visitor.tolist()
    report = analyse(experiment, catalog, live)
    assert report.dispersion > 1.3
    assert msgspec.to_builtins(analyse(experiment, catalog, again)) == msgspec.to_builtins(report)


@pytest.mark.parametrize(("title", "named"), [("Visitor", {}), ("user_id", {}), ("Kunde", {"visitor": "kunde"})])
def test_ids_are_hashed_as_those_of_events_are(table, title, named):
    ids = ["7", "ann@example.com", "", "NULL", "undefined", " 7", "1798761600"]
    path = table(f"{title},title,converted", *(f"{id},a,0" for id in ids))
    expected = short_hashes(hash_ids([7, "ann@example.com", 7, 1798761600]))
    assert tally_table(path, CATALOG, **named).visits.visitor.tolist() == expected.tolist()


def test_an_import_keeps_nothing_of_visitors(table):
    named = read_table(table("visitor,title,converted", "ann,a,0", "bob,a,1"), CATALOG)
    assert named.visitor is None
    assert named.as_import(CATALOG) == read_table(table("title,converted", "a,0", "a,1"), CATALOG).as_import(CATALOG)


def test_kinds_of_visitor_are_not_taken_for_ids(table, caplog):
    path = table("visitor,title,impressions,conversions", "new,a,900,9", "returning,a,400,30")
    assert len(tally_table(path, CATALOG).visits) == 0
    assert "'visitor' is ignored" in caplog.text


def test_the_visitor_cannot_be_another_column(table):
    with pytest.raises(InputError, match="'title' would be read as two things"):
        tally_table(table("title,converted", "a,0"), CATALOG, visitor="title")


@pytest.mark.parametrize(
    ("header", "cells", "span_ms"),
    [
        ("time", ["2027-01-01T00:00:35.25Z", "2027-01-01T00:00:05Z"], (5_000, 35_250)),
        ("created_at", [START_MS + 7, START_MS + DAY_MS + 9], (7, DAY_MS + 9)),
        ("period,time", ["2027-01-01,2027-01-01 09:00:01", "2027-01-02,2027-01-02 00:00:02"], (32_401_000, 86_402_000)),
        ("period,time", ["2027-01-01,2020-05-05 09:00", "2027-01-02,12"], (0, DAY_MS)),
        ("date,hour", ["2027-01-01,3", "2027-01-01,5"], (3 * PERIOD_MS, 5 * PERIOD_MS)),
        ("week", ["week 1", "week 2"], None),
    ],
)
def test_the_span_is_as_exact_as_the_table(table, header, cells, span_ms):
    found = tally_table(table(f"{header},title,converted", *(f"{cell},a,0" for cell in cells)), CATALOG).span_ms
    assert found == (span_ms and tuple(START_MS + each for each in span_ms))


@pytest.mark.parametrize(
    ("labels", "known"),
    [
        ("Week 9|Week 10|Week 11", True),
        ("1|2|5", True),
        ("day 7|day 14|day 21", True),
        ("2026-11|2026-12|2027-01", True),
        ("2026 Q4|2027 Q1", True),
        ("November|December|January|February", True),
        ("Dec 2026|Mar 2027|Sept. 2027", True),
        ("week 51|week 52|week 1|week 2", False),
        ("week 52|week 1", False),
        ("Q4 2026|Q1 2027", False),
        ("January|July", False),
        ("before|during|after", False),
        ("week 1|sale 2", False),
    ],
)
def test_labels_are_named_only_if_their_order_in_time_is_known(table, labels, known):
    labels = labels.split("|")
    rows = [f"{label},a,{100 + place},1" for place, label in enumerate(labels)]
    found = tally_table(table("period,title,impressions,conversions", *rows[::-1]), CATALOG)
    assert found.labels == (tuple(labels) if known else ())
    if known:
        assert (found.rows.impressions == 99 - found.rows.period).all()


def test_an_import_numbers_months_as_it_always_did(table):
    rows = read_table(table("month,title,impressions,conversions", "March,a,3,0", "April,a,4,0"), CATALOG)
    assert sorted(zip(rows.period.tolist(), rows.impressions.tolist(), strict=True)) == [(-2, 3), (-1, 4)]


def test_labels_with_hours_are_named_with_them(table):
    path = table("day,hour,title,converted", "Day 2,0,a,0", "Day 1,23,a,0", "Day 1,4,a,0")
    assert tally_table(path, CATALOG).labels == ("Day 1, 4:00", "Day 1, 23:00", "Day 2, 0:00")

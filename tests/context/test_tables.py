"""Number and text keys in tables and exports."""

from itertools import chain

import numpy as np
import pytest
from msgspec.structs import replace

from stream import InputError, Learner, Policy, read_table
from stream.experiment.catalog import Catalog
from stream.experiment.readings import number_readings, numbers_of, text_reading
from stream.records.trials import Trials, with_texts_of
from stream.simulate.worlds import page
from stream.tables.export import write_sums, write_trials
from stream.tables.table import tally_table

PAGE = replace(page(2), context={"basket": "number", "city": "text"})
CATALOG = Catalog.of(PAGE)


@pytest.fixture
def table(tmp_path):
    def written(rows, header="slot0;basket;city;converted"):
        path = tmp_path / "past.csv"
        path.write_text("\n".join([header, *rows]))
        return path

    return written


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["59.9", "-3", "1e3", " 7 ", "+.5"], [59.9, -3, 1000, 7, 0.5]),
        (["59,90", "1.234,50", "1.234", "0,125"], [59.9, 1234.5, 1234, 0.125]),
        (["1,234", "12.50", "$1,234,567.00", "(20.00)"], [1234, 12.5, 1234567, -20]),
        (["1.234", "2.5"], [1.234, 2.5]),
        (["1,234", "2,5"], [1.234, 2.5]),
        (["1 234,5", "12 €", "−4"], [1234.5, 12, -4]),
        (["TRUE", "false"], [1, 0]),
        (["", "NULL", "NaN", "n/a", "?", "inf", "3"], [3]),
    ],
)
def test_numbers_are_read_as_people_save_them(table, cells, numbers):
    rows = read_table(table(f"v0;{cell};Oslo;0" for cell in cells), CATALOG)
    found = numbers_of(rows.readings[:, 0])
    assert sorted(found[~np.isnan(found)]) == sorted(np.float32(numbers))
    assert rows.impressions[rows.codes[:, 1] == 0].sum() == len(cells) - len(numbers)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [("1.234", "thousands or a fraction"), ("12%", "share or a percentage"), ("large", "not a finite number")],
)
def test_a_number_that_is_in_doubt_is_refused(table, cell, cause):
    with pytest.raises(InputError, match=f"row 3, column 'basket': .*{cause}"):
        read_table(table(["v0;5;Oslo;0", f"v1;{cell};Oslo;1"]), CATALOG)


def test_texts_are_read_as_in_events(table):
    rows = read_table(table(f"v0;1;{cell};0" for cell in ("Oslo", " OSLO ", "oslo", "NA", "NULL", "", "'007")), CATALOG)
    found = dict(zip(rows.readings[:, 1].tolist(), rows.impressions.tolist(), strict=True))
    assert found == {text_reading("oslo"): 3, text_reading("NA"): 1, 0: 2, text_reading("007"): 1}


def test_typography_does_not_make_another_text(table):
    cells = "St. John's Zürich", "St.\u00a0John’s Zu\u0308rich"
    rows = read_table(table(f"v0;1;{cell};0" for cell in cells), CATALOG)
    assert (rows.readings[:, 1].tolist(), rows.impressions.tolist()) == ([text_reading(cells[0])], [2])


@pytest.mark.parametrize("kind", ["sums.csv", "trials.csv", "trials.parquet"])
def test_an_export_reads_back_and_its_text_stays_text(table, tmp_path, kind):
    common = ["=1+1", "007", "null", "'quoted", "a,b", "(other)", "1/2", "TRUE", "Zürich", "@x", "1.50"]
    rng, count = np.random.default_rng(0), 400
    texts = [*chain(*[common] * 30), *(f"{k}@example.org" for k in range(69)), ""]
    numbers = np.r_[1.234, -999.125, 1e30, 1e-30, 0, 100, 16_777_216, np.nan, rng.lognormal(0, 9, count - 8)]
    readings = np.column_stack([number_readings(numbers), np.array(list(map(text_reading, texts)), np.uint32)])
    codes = np.column_stack([rng.integers(1, 3, count), readings != 0]).astype(np.uint16)
    trials = Trials.counted(np.zeros(count, np.int64), codes, np.ones(count, np.int64), rng.integers(2, size=count))
    trials, names = replace(trials, readings=readings), {text_reading(text): text for text in common}
    catalog = CATALOG.with_bins([CATALOG.bins[1].with_bins("city", "text", list(names)).spelled(names)])
    with (path := tmp_path / kind).open("wb") as file:
        if kind == "sums.csv":
            write_sums(file, catalog, [trials[:100], trials[100:]])
        else:
            write_trials(file, catalog, [trials], path.suffix[1:])
    again = read_table(path, CATALOG)
    assert again.digest(CATALOG) == Trials.merged([trials]).digest(CATALOG)
    assert not again.texts[0].spellings  # to be stored, 30 rows with no visitor are too few: they may be one person's
    spellings = tally_table(path, CATALOG).texts[0].spellings
    assert {text.lower() for text in spellings.values()} == {text.lower() for text in common}
    if path.suffix == ".csv":
        saved = path.read_text()
        assert "example.org" not in saved
        assert all(f",'{text}," in saved for text in ("=1+1", "007", "1/2", "TRUE", "@x", "1.50"))


@pytest.mark.parametrize("read", [read_table, tally_table])
def test_only_texts_that_many_visitors_share_are_spelled(table, read):
    rows = [f"v0;1;Oslo;0;{k}" for k in range(200)] + ["v1;1;ann@example.org;1;ann"] * 50 + ["v1;1;Bergen;1;7"] * 7
    assert read(table(rows, "slot0;basket;city;converted;visitor"), CATALOG).texts[0].values == ("Oslo", "(other)")
    kinds = [f"v0;1;Oslo;0;{kind}" for kind in ("new", "returning") * 100]
    assert read(table(kinds, "slot0;basket;city;converted;visitor"), CATALOG).texts[0].values == ("Oslo", "(other)")


def test_a_text_that_is_rare_in_a_large_table_is_not_stored(table):
    path = table(["v0;1;Oslo;100000;5000", "v1;1;ann@example.org;20;1"], "slot0;basket;city;impressions;conversions")
    assert with_texts_of(read_table(path, CATALOG), CATALOG).bins[1].values == ("Oslo", "(other)")


def test_an_import_teaches_ranges_and_texts(table):
    rows = [
        f"{variant};{basket};{city};500;{100 if (variant == 'v1') == (basket >= 50) else 20}"
        for variant in ("v0", "v1")
        for basket in range(0, 100, 5)
        for city in ("Oslo", "Lima")
    ]
    learner = Learner(PAGE)
    learner.warm_start(read_table(table(rows, "slot0;basket;city;impressions;conversions"), learner.catalog))
    policy = Policy(learner.snapshot())
    assert [policy.best({"basket": basket, "city": "oslo"})["slot0"] for basket in (12, 88)] == ["v0", "v1"]
    assert {"Oslo", "Lima"} < set(policy.snapshot.catalog.bins[1].values)

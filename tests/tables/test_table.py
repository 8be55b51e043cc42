import csv
import io
import re

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream.errors import InputError
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment
from stream.records.trials import Trials
from stream.tables.export import write_sums
from stream.tables.table import read_table

JAN_13, JAN_2 = 1799798400000, 1798848000000
HEADER = "period,arm,title,hero_image,device,impressions,conversions\n"
CLEAN = HEADER + "2027-01-13,bandit,plain,none,mobile,1200,30\n2027-01-02,holdout,urgent,café,,5,0\n"
CELLS = [(JAN_2, Arm.HOLDOUT, (2, 2, 0), 5, 0), (JAN_13, Arm.BANDIT, (1, 1, 1), 1200, 30)]


def experiment(slots, context=None):
    return Experiment(name="t", window="1m", slots=slots, context=context or {})


SLOTS = {"title": ["plain", "urgent"], "hero_image": ["none", "café"]}
CATALOG = Catalog.of(experiment(SLOTS, {"device": ["mobile", "desktop"]}))


def columns(tallies):
    return [column.tolist() for column in msgspec.structs.astuple(tallies)[:5]]


def cells(tallies):
    period, arm, codes, impressions, conversions = columns(tallies)
    return sorted(zip(period, arm, map(tuple, codes), impressions, conversions, strict=True))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "past.csv"

    def read(text, catalog=CATALOG):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(path, catalog)

    return read


def written(catalog, tallies):
    file = io.BytesIO()
    write_sums(file, catalog, [tallies])
    return file.getvalue().decode()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.upper().replace("HERO_IMAGE", " Hero Image "),
        "Spring test: title, arm\n\n,,,\n" + CLEAN.replace("\n", "\n\n,,,,,,\n"),
        CLEAN.replace("\n", ',"a note,\nof two lines"\n'),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("1200", '"1,200"'),
        CLEAN.replace("1200", "1\u00a0200").replace(",30", ",30.0"),
        CLEAN.replace(",", ";").replace("1200", "1.200,00"),
        CLEAN.replace("1200", "1.2e+03"),
        CLEAN.replace("2027-01-13", "1/13/2027").replace("2027-01-02", "1/2/2027"),
        CLEAN.replace("2027-01-13", "13/01/27 00:15").replace("2027-01-02", "02/01/27 00:59"),
        CLEAN.replace("2027-01-13", "13-Jan-27").replace("2027-01-02", '"January 2, 2027"'),
        CLEAN.replace("2027-01-13", "2027-01-13T02:10:00+02:00").replace("2027-01-02", str(JAN_2)),
        CLEAN.replace("2027-01-13", "46400").replace("2027-01-02", "46389.01"),
        CLEAN.replace("1200,30", "1000,29") + "2027-01-13,bandit,plain,none,mobile,200,1\n2027-01-01,,plain,none,,0,0",
    ],
)
def test_every_spelling_gives_the_clean_result(read, text):
    assert cells(read(text)) == CELLS
    assert columns(read(text)) == columns(read(CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        (HEADER, "no impressions below the header in row 1"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("title", "headline"), "row 1: no column for slot 'title'"),
        (CLEAN.replace("conversions", "converted"), "row 1: the outcome must be either"),
        (CLEAN.replace("device", "Title"), "row 1: two columns are called 'title'"),
        ("Test\n\n" + CLEAN.replace("urgent", "urgnet"), "row 5, column 'title': 'urgnet' is not a variant; did you"),
        (CLEAN + ",,Total,,,1205,30\n", "row 4, column 'title': 'Total' is not a variant; delete rows of totals"),
        (CLEAN + "Total,,,,,1205,30\n", "row 4, column 'title': is empty"),
        (CLEAN.replace("1200", "1,200"), "row 2: has 8 cells"),
        (CLEAN.replace("1200", "1.200"), "row 2, column 'impressions': '1.200' could be thousands or a fraction"),
        (CLEAN.replace(",", ";").replace("1200", "1,200"), "could be thousands or a fraction"),
        (CLEAN.replace(",30", ",2.5"), "row 2, column 'conversions': '2.5' is not a whole number"),
        (CLEAN.replace(",30", ",-1"), "'-1' is not a whole number"),
        (CLEAN.replace(",30", ","), "'' is not a whole number"),
        (CLEAN.replace("1200", "1e30"), "above the limit"),
        (CLEAN.replace("5,0", "5,6"), "row 3: has more conversions than impressions"),
        (CLEAN.replace("holdout", "B"), "row 3, column 'arm'"),
        (CLEAN.replace("urgent", '"urgent'), "row 3: not valid CSV"),
        (CLEAN.replace("2027-01-02", "01/02/2027"), "row 3, column 'period': '01/02/2027' could be day first or"),
        (CLEAN.replace("2027-01-02", "2027-02-30"), "row 3, column 'period': '2027-02-30' is not a date"),
        (CLEAN.replace("2027-01-13", "13/1/2027").replace("2027-01-02", "1/13/2027"), "row 3.*another order"),
        (CLEAN.replace("2027-01-02", ""), "row 3, column 'period': is empty"),
        ("title,hero_image,converted\n" + "plain,none,1\n" * 7000 + "plain,none,2\n", "row 7002, column 'converted'"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "bytes",
)
def test_a_refusal_names_the_row_and_the_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_one_row_for_each_impression(read):
    rows = [f"plain,none,{value}\n" for value in ("1", "TRUE", "Yes", "0", "false", "NO", "0.0")]
    assert cells(read("title,hero_image,converted\n" + "".join(rows))) == [(0, Arm.NONE, (1, 1, 0), 7, 3)]


def test_labels_are_numbered_in_their_own_order(read):
    rows = [f"{label},,plain,none,,{count},0\n" for count, label in enumerate(["Week 2", "week 9", "week 10"], 1)]
    for order in (rows, rows[::-1]):
        assert [(cell[0], cell[3]) for cell in cells(read(HEADER + "".join(order)))] == [(-3, 3), (-2, 2), (-1, 1)]


def test_an_undeclared_context_value_counts_without_context_and_is_reported(read, caplog):
    assert cells(read(CLEAN.replace("mobile", "tablet")))[1][2] == (1, 1, 0)
    assert "row 2, column 'device': 'tablet' is not a declared value" in caplog.text


def test_a_number_matches_with_or_without_trailing_zeros(read):
    catalog = Catalog.of(experiment({"off": ["10", "20"]}, {"items": ["3", "4.0", "1.1", "2.50"]}))
    rows = ["10.0,3.0,1", "10,3,1", "20,4,1", "20,1.10,1", "20,3.000,1", "20,2.5,1"]
    found = cells(read("off,items,converted\n" + "\n".join(rows), catalog))
    assert [cell[2:4] for cell in found] == [((1, 1), 2), ((2, 0), 2), ((2, 2), 1), ((2, 4), 1)]


def test_retired_names_are_valid_and_a_later_slot_may_be_absent(read):
    catalog = Catalog.of(experiment({"title": ["old"]})).extended(experiment(SLOTS))
    assert cells(read("title,converted\nold,1\n", catalog)) == [(0, 0, (1, 0), 1, 1)]


def test_case_decides_between_names_that_differ_in_nothing_else(read):
    catalog = Catalog.of(experiment({"title": ["Sale", "SALE"]}))
    assert [cell[2] for cell in cells(read("title,converted\nSALE,1\n", catalog))] == [(2,)]
    with pytest.raises(InputError, match=r"row 2.*fits more than one name"):
        read("title,converted\nsale,1\n", catalog)


def test_a_slot_keeps_its_name_when_the_table_has_a_use_for_it(read):
    catalog = Catalog.of(experiment({"period": ["monthly", "yearly"]}, {"Converted": ["yes", "no"]}))
    assert cells(read("period,converted,mvt_converted\nyearly,no,1\n", catalog)) == [(0, 0, (2, 2), 1, 1)]
    with pytest.raises(InputError, match="either a column 'mvt_converted'"):
        read("period,converted\nyearly,no\n", catalog)


AWKWARD = ["=1+1", "'=1+1", "@x", "-1", "NA", "007", "7", "none", "true", "1/2", "Jan 2", " a", "a ", 'a,"b";c', "arm"]
NAMES = st.sampled_from(AWKWARD) | st.text(st.characters(exclude_categories=["C"]), min_size=1).filter(str.strip)


@given(st.lists(NAMES, min_size=2, max_size=6, unique=True), st.integers(0, 99))
def test_export_reads_back_exactly(read, names, seed):
    catalog = Catalog.of(experiment({names[0]: names}, {names[1]: names}))
    rng = np.random.default_rng(seed)
    codes = rng.integers([1, 0], len(names) + 1, (30, 2)).astype(np.uint16)
    period = np.resize([0, -1, -2, JAN_2, JAN_2 + 3_600_000], 30)
    tallies = Trials.merged([Trials(period, rng.integers(0, 3, 30), codes, np.full(30, 9), rng.integers(0, 9, 30))])
    assert columns(read(written(catalog, tallies), catalog)) == columns(tallies)


def test_exported_names_stay_text_in_a_spreadsheet():
    names = ["=1+1", "+1", "-x", "@x", "007", "1e5", "1/2", "50%", "TRUE", "Jan 2", "plain", "50% off", "NA"]
    count = len(names)
    codes = np.arange(1, count + 1, dtype=np.uint16)[:, None]
    tallies = Trials(np.zeros(count, int), np.zeros(count, int), codes, np.ones(count, int), np.ones(count, int))
    column = [row[2] for row in csv.reader(io.StringIO(written(Catalog.of(experiment({"=s": names})), tallies)))]
    assert column == ["'=s", *(f"'{name}" for name in names[:-3]), *names[-3:]]


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=re.escape("gone.csv: No such file")):
        read_table(tmp_path / "gone.csv", CATALOG)

"""Which columns are taken for the period and the outcome."""

import numpy as np
import pytest

from stream import Experiment, InputError, read_table
from stream.analysis.analysis import analyse
from stream.experiment.catalog import Catalog
from stream.records.trials import period_text

PAGE = Experiment(name="page", window="1h", slots={"t": ["a", "b"]})
CATALOG = Catalog.of(PAGE)
DAYS = ["2026-11-20T00:00:00Z", "2026-11-27T00:00:00Z"]
HOURS = ["2026-11-20T09:00:00Z", "2026-11-27T14:00:00Z"]
LABELS = ["period 1", "period 2"]


@pytest.fixture
def read(tmp_path):
    def read(header, rows, **titles):
        (tmp_path / "table.csv").write_text("\n".join([header, *rows]))
        return read_table(tmp_path / "table.csv", CATALOG, **titles)

    return read


@pytest.fixture
def sale(read):
    """`a` is better both before a sale and during it, but `b` ran mostly during it."""

    def sale(extra, before, during, **titles):
        rows = [f"{before},a,36000,720", f"{before},b,4000,64", f"{during},a,4000,240", f"{during},b,36000,1728"]
        return read(f"{extra},t,impressions,conversions", rows, **titles)

    return sale


def periods(tallies):
    return sorted(map(period_text, set(tallies.period.tolist())))


@pytest.mark.parametrize(
    ("titles", "before", "during", "expected"),
    [
        *((title, "2026-11-20", "2026-11-27", DAYS) for title in ("Date", "event_day", "created_at", "Test Week")),
        ("eventTime", "2026-11-20 09:15:01", "2026-11-27 14:59:59", HOURS),
        ("ts", "1795165200", "1795788000000", HOURS),
        ("date,hour", "2026-11-20,9", "2026-11-27,14", HOURS),
        ("Hour of day,Date", "09:00,20.11.2026", "2 PM,27.11.2026", HOURS),
        ("date,time", "11/20/2026,9:41:07 AM", "11/27/2026,14:05", HOURS),
        ("date,hour", "2026-11-20 00:00:00,9.0", "2026-11-27 00:00:00,14.0", HOURS),
        ("date,hour", "2026-11-20T09:30,9", "2026-11-27T14:30,14", HOURS),
        ("date,timestamp", "2026-11-20,2026-11-20T09:30Z", "2026-11-27,2026-11-27T14:30Z", HOURS),
        ("day,month,year,hour", "20,11,2026,9", "27,11,2026,14", HOURS),
        ("week,day,date", "47,Fri,20261120", "48,Fri,20261127", DAYS),
        ("signup_date,date,time_on_page", "2020-01-01,2026-11-20,3", "2020-01-01,2026-11-27,9", DAYS),
        ("date,time", "2026-11-20,3", "2026-11-27,19", DAYS),
        ("week", "9", "10", LABELS),
        ("day,hour", "1,9", "1,14", LABELS),
    ],
)
def test_obvious_columns_are_the_period(sale, titles, before, during, expected):
    tallies = sale(titles, before, during)
    assert periods(tallies) == expected
    assert sorted(tallies.conversions.tolist()) == [64, 240, 720, 1728]


def test_a_sale_is_not_credited_to_the_layout_that_ran_during_it(sale):
    assert analyse(PAGE, CATALOG, sale("date,hour", "2026-11-20,9", "2026-11-27,9")).best == {"t": "a"}
    assert analyse(PAGE, CATALOG, sale("date,hour", "2026-11-20,9", "2026-11-27,9", period=False)).best == {"t": "b"}


@pytest.mark.parametrize(
    ("titles", "before", "during"),
    [
        ("Datum", "20.11.2026", "27.11.2026"),
        ("signup_date", "2026-11-20", "2026-11-27"),
        ("order_date", "2026-11-20", "2026-11-27"),
        ("logged", "1795165200", "1795788000"),
        ("day_of_week", "Fri", "Sat"),
        ("time", "12.5", "80.1"),
        ("hour", "9", "14"),
        ("date,event_date", "2026-11-20,2026-11-21", "2026-11-27,2026-11-28"),
        ("week,day", "1,Fri", "2,Fri"),
        ("date,hour", "2026-11-20,morning", "2026-11-27,evening"),
        ("date,hour_bucket", "2026-11-20,9", "2026-11-27,14"),
        ("week,Datum", "2026-11-16,20.11.2026", "2026-11-23,27.11.2026"),
        ("date", "NULL", "2026-11-27"),
        ("date", "never", "2026-11-27"),
        ("created_at", "", "2026-11-27"),
    ],
)
def test_a_doubtful_column_stops_the_command_until_the_user_answers(sale, titles, before, during):
    with pytest.raises(InputError, match="--period COLUMN, or give --no-period") as asked:
        sale(titles, before, during)
    assert repr(titles.split(",")[0]) in str(asked.value)
    assert periods(sale(titles, before, during, period=False)) == ["undated"]
    if before:
        assert len(periods(sale(titles, before, during, period=titles.split(",")[0]))) == 2


@pytest.mark.parametrize(
    ("title", "failed", "converted"),
    [
        ("conversion_date", "NULL", "2026-11-20"),
        ("purchasedAt", "", "2026-11-20T10:00Z"),
        ("time_on_page", "3", "95"),
        ("Time spent", "00:00:03", "00:01:35"),
        ("user_id", "1795165200", "1795788000"),
        ("revenue", "0", "45000"),
    ],
)
def test_a_column_that_follows_from_the_outcome_is_no_period(read, title, failed, converted):
    rows = [f"{converted},a,1"] * 400 + [f"{converted},b,1"] * 700 + [f"{failed},a,0", f"{failed},b,0"] * 2_000
    for order in (rows, rows[::-1]) if title != "revenue" else (rows[::-1],):
        tallies = read(f"{title},t,converted", order)
        assert periods(tallies) == ["undated"]
        assert sorted(tallies.conversions.tolist()) == [400, 700]


@pytest.mark.parametrize("seed", range(3))
def test_the_periods_do_not_depend_on_the_outcomes(read, seed):
    rng = np.random.default_rng(seed)
    rates = rng.choice([0.05, 0.05 if seed else 0.5], 9)
    rows = [f"2026-11-0{day},{t},900,{rng.binomial(900, rate)}" for day, rate in enumerate(rates, 1) for t in "ab"]
    assert len(periods(read("date,t,impressions,conversions", rows))) == 9


@pytest.mark.parametrize(("title", "spelling"), [("hour", "{}"), ("time", "{}:30")])
def test_one_bad_hour_is_an_error_in_its_row(read, title, spelling):
    rows = [f"2026-11-20,{spelling.format(hour)},a,1" for hour in (9, 10, "x", 11)]
    with pytest.raises(InputError, match=f"row 4, column '{title}': 'x.*' is not an hour"):
        read(f"date,{title},t,converted", rows)


def test_named_outcome_columns_replace_the_usual_ones(read):
    header, rows = "t,Page Views,orders,bought,converted", ["a,10,3,yes,0", "a,5,1,yes,0"]
    counted = read(header, rows, impressions="page_views", conversions="Orders")
    single = read(header, rows, converted="bought")
    assert [(int(t.impressions[0]), int(t.conversions[0])) for t in (counted, single)] == [(15, 4), (2, 2)]


@pytest.mark.parametrize(
    ("titles", "message"),
    [
        ({}, "name yours with --converted, or --impressions and --conversions"),
        ({"conversions": "orders"}, "the outcome must be either"),
        ({"converted": "order"}, "--converted: no column is called 'order'; did you mean 'orders'"),
        ({"converted": "orders", "impressions": "views"}, "give either --converted"),
        ({"impressions": "views", "conversions": "views"}, "'views' would be read as two things"),
        ({"converted": "orders", "period": "orders"}, "'orders' would be read as two things"),
        ({"converted": "orders", "period": ["when", "views"]}, "row 2, column 'views': '50' is not an hour"),
        ({"converted": "orders", "period": ["when", "views", "t"]}, "one column, or a date and then an hour"),
    ],
)
def test_a_wrong_option_is_refused(read, titles, message):
    with pytest.raises(InputError, match=message):
        read("when,t,views,orders", ["2026-11-20,a,50,1"], **titles)

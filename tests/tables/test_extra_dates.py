"""A table whose dates are in a column that is not called `period`."""

import pytest

from stream import Experiment, read_table
from stream.analysis.analysis import analyse
from stream.experiment.catalog import Catalog

PAGE = Experiment(name="page", window="1h", slots={"t": ["a", "b"]})
CATALOG = Catalog.of(PAGE)


def table(tmp_path, title, rows):
    path = tmp_path / "table.csv"
    path.write_text(f"{title},t,impressions,conversions\n" + "\n".join(rows), "utf-8-sig")
    return read_table(path, CATALOG)


@pytest.mark.parametrize("title", ["Date", "event_day", "Test Week"])
def test_a_sale_is_not_credited_to_the_layout_that_ran_during_it(tmp_path, title):
    rows = ["2026-11-20,a,9000,180", "2026-11-20,b,1000,20", "2026-11-27,a,1000,60", "2026-11-27,b,9000,540"]
    tallies = table(tmp_path, title, rows)
    assert tallies.digest(CATALOG) == table(tmp_path, "period", rows).digest(CATALOG)
    assert not analyse(PAGE, CATALOG, tallies).layouts_differ


@pytest.mark.parametrize(
    "rows",
    [
        ["2026-11-20,a,9000,180", "2026-11-21,b,9000,540"],
        ["2026-11-20,a,5000,104", "2026-11-20,b,5000,290", "2026-11-27,a,4000,76", "2026-11-27,b,4000,250"],
        [",a,9000,180", "soon,b,9000,540"],
    ],
)
def test_dates_that_explain_nothing_are_an_extra_column_like_any_other(tmp_path, rows):
    assert table(tmp_path, "date", rows).digest(CATALOG) == table(tmp_path, "note", rows).digest(CATALOG)

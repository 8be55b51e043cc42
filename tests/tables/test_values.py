"""Tables with amounts, signals and guardrails."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from stream import Experiment, InputError, Learner, read_table
from stream.experiment.catalog import Catalog
from stream.records.pages import table_pages
from stream.records.trials import Trials
from stream.tables.amounts import Amounts, amount_text
from stream.tables.export import write_sums, write_trials
from tests.support.tables import START_MS


def shop(**more):
    goal = {"metric": "purchase", "value": True, "signals": ["cart"]}
    fields = {"name": "shop", "window": "1h", "slots": {"t": ["a", "b"]}, "control": {"t": "a"}, "goal": goal}
    return Experiment.from_dict(fields | {"guardrails": {"error": {"at_most": "+20%"}}} | more)


CATALOG = Catalog.of(shop())


@pytest.fixture
def read(tmp_path):
    def read(text, catalog=CATALOG, **titles):
        (tmp_path / "t.csv").write_text(text)
        return read_table(tmp_path / "t.csv", catalog, **titles)

    return read


def orders(*cells):
    return "t;converted;value\n" + "".join(f"a;1;{cell}\n" for cell in cells)


def totals(trials, metric):
    counted = trials.of_metric(CATALOG.metrics.index(metric))
    return int(counted.conversions.sum()), int(counted.impressions.sum())


def singles(count):
    rng = np.random.default_rng(0)
    converted, observed = rng.random(count) < 0.3, rng.integers(4, size=count, dtype=np.uint32)
    value = np.round(rng.lognormal(3, 2, count), 3) * np.where(converted, 1, -1 * (rng.random(count) < 0.05))
    time_ms, arm = START_MS + rng.integers(10**7, size=count), rng.integers(3, size=count)
    trials = Trials(time_ms, arm, rng.integers(1, 3, (count, 1), np.uint16), np.ones(count, int), converted.astype(int))
    return replace(
        trials, value=value, metrics=observed & rng.integers(4, size=count, dtype=np.uint32), observed=observed
    )


@pytest.mark.parametrize(
    ("amount", "spellings"),
    [
        (1234.5, "1234.5|1234,5|$1,234.50|1.234,50 €|1 234,50\u00a0kr|CHF 1'234.50|R$ 1.234,50|1.2345e3|+1234.50 usd"),
        (-20, "-20|(20.00)|($20)|$(20.00)|-$20|$-20|−20,00 €|20.00-|-2e1|- 20|-20,-"),
        (1234567, "1,234,567|1.234.567|₹12,34,567|1 234 567"),
        (0.125, "0.125|0,125|.125|1.25E-01"),
        (5, "5,-|Fr. 5.–|5.|'5"),
        (0, "0|-0|$ -"),
    ],
)
def test_amounts_are_read_as_people_save_them(read, amount, spellings):
    for cell in spellings.split("|"):
        assert read(orders(cell)).value.tolist() == [amount], cell


@pytest.mark.parametrize(("other", "amount"), [("9.99", 1.234), ("9,99", 1234), ("1.000.000", 1234)])
def test_another_row_may_show_the_decimal_mark(read, other, amount):
    assert amount in read(orders("1.234", *["1"] * 20_000, other)).value


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        *(([5, cell], "could be thousands or a fraction") for cell in ("1.234", "$1,234", "(12.500)")),
        ([5, "1.234", "9.99", "9,99"], "could be thousands or a fraction"),
        *(([5, cell], "not a finite amount") for cell in ("inf", "5k", "12%", "1,2,3", "5€50", "(-5)", "5 CR", "$")),
        *(([5, cell], "has no amount") for cell in ("", "NaN", "NULL")),
        ([5, "1e999"], "beyond the limit"),
        (["$5", "€5"], "use one currency"),
    ],
)
def test_a_doubtful_amount_is_refused_with_its_row(read, cells, cause):
    with pytest.raises(InputError, match=f"row 3, column 'value': .*{cause}"):
        read(orders(*cells))


@given(st.floats(-1e18, 1e18) | st.integers(-(10**6), 10**6).map(lambda thousandths: thousandths / 1000))
def test_a_written_amount_needs_no_other_row_to_be_read(amount):
    assert Amounts(lambda: None).read(amount_text(amount)) == amount


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("t,converted,spend\na,1,5", "needs a column 'value'; name yours with --value"),
        ("t,converted,value\na,0,5", "row 2, column 'value': is above 0, though the row did not convert"),
        ("t,impressions,conversions,value,error\na,5,1,9,6", "row 2, column 'error': is above the row's impressions"),
        ("t,converted,value,error\na,0,,1\nb,0,,", "row 3, column 'error': is empty.*write 0"),
    ],
)
def test_a_table_that_contradicts_itself_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_orders_stay_apart_and_columns_may_have_other_titles(read):
    rows = "a,1,30,yes,0\na,1,30,no,2\na,1,12.5,1,0\na,0,,0,0\na,0,NULL,0,0\na,0,-8,0,0\n"
    trials = read("t,Purchase,Revenue,Cart,error\n" + rows, value="revenue")
    found = zip(trials.value.tolist(), trials.impressions.tolist(), trials.conversions.tolist(), strict=True)
    assert sorted(found) == [(-8, 1, 0), (0, 2, 0), (12.5, 1, 1), (30, 1, 1), (30, 1, 1)]
    assert (totals(trials, "cart"), totals(trials, "error")) == ((2, 6), (1, 6))
    learner = Learner(shop())
    assert learner.warm_start(trials)
    assert sorted(learner.trials().value) == sorted(trials.value)
    backwards = "t,converted,value,cart,error\n" + "\n".join(rows.splitlines()[::-1])
    assert not learner.warm_start(read(backwards, learner.catalog))
    assert learner.warm_start(read(backwards.replace("12.5", "13.5"), learner.catalog))


def test_counts_serve_a_guardrail_and_not_a_signal(read, caplog):
    trials = read("t,impressions,purchase,value,cart,error\na,100,4,80,0,3\nb,10,8,16,9,7\n")
    assert (trials.impressions.sum(), trials.conversions.sum(), trials.value.sum()) == (110, 12, 96)
    assert (totals(trials, "cart"), totals(trials, "error")) == ((0, 0), (10, 110))
    assert 80 in trials.value and "column 'cart' is left out" in caplog.text


@pytest.mark.parametrize("title", ["purchase", "conversions"])
def test_the_goal_may_have_a_guardrail_of_its_own(read, title):
    catalog = Catalog.of(shop(guardrails={"purchase": {"at_least": "-5%"}}))
    trials = read(f"t,impressions,{title},value\na,100,4,80\n", catalog)
    assert trials.conversions.sum() == trials.of_metric(catalog.metrics.index("purchase")).conversions.sum() == 4


def test_without_a_goal_the_new_columns_change_nothing(read):
    catalog = Catalog.of(shop(goal={}, guardrails={}))
    trials = read("t,impressions,conversions,value,error\na,100,4,x,y\n", catalog)
    assert trials.digest(catalog) == "95de5130c8c890d38ba38233e8ef40b7"  # as in 0.1.0
    assert trials.as_import(catalog).digest == trials.digest(catalog)
    with pytest.raises(InputError, match="set value = true"):
        read("t,converted,spend\na,1,4\n", catalog, value="spend")


@pytest.mark.parametrize("form", ["sums.csv", "trials.csv", "trials.parquet"])
@pytest.mark.parametrize("signal", ["cart", "t", "Value", "=x"])
def test_every_export_reads_back(tmp_path, form, signal):
    catalog, trials = Catalog.of(shop(goal={"value": True, "signals": [signal]})), singles(1_500)
    expected = Trials.merged([trials])
    if form == "sums.csv":
        with open(tmp_path / form, "wb") as file:
            write_sums(file, catalog, [expected])
    else:
        with open(tmp_path / form, "wb") as file:
            write_trials(file, catalog, [trials], form.split(".")[1])
    found = read_table(tmp_path / form, catalog)
    for name in ("time_ms", "arm", "codes", "impressions", "conversions", "value", "metrics", "observed"):
        assert np.array_equal(getattr(found, name), getattr(expected, name)), name


def test_each_page_of_an_import_is_a_fair_sample():
    trials = singles(200_000)
    table = replace(trials, time_ms=0 * trials.time_ms).without_arms()
    pages = [page.trials for page in table_pages(table, CATALOG.sizes, "table")]
    assert len(pages) > 3
    assert all(page.conversions.sum() / page.impressions.sum() == pytest.approx(0.3, abs=0.02) for page in pages)
    assert Trials.merged(pages).digest(CATALOG) == table.digest(CATALOG)


@pytest.mark.parametrize(
    "text",
    [
        "t,impressions,purchase,value,error\na,100,4,80.1,3\nb,10,8,16.3,7\n",
        "t,purchase,value,cart,error\na,1,9.99,1,0\na,0,0,1,1\na,0,0,0,0\nb,1,5.1,0,1\nb,1,0.3,1,0\n",
    ],
    ids=["counts", "single trials"],
)
def test_a_table_counts_once_though_a_metric_that_it_has_is_added_later(read, text):
    learner = Learner(shop(goal={"metric": "purchase", "value": True}, guardrails={}))
    assert learner.warm_start(read(text, learner.catalog))
    learner.apply(shop())
    assert not learner.warm_start(read(text, learner.catalog))
    assert learner.warm_start(read(text.replace("\nb,1", "\na,1"), learner.catalog))

import numpy as np

from stream.join.trials import Joined
from stream.learn.ledger import Ledger
from stream.records.trials import PERIOD_MS, Trials


def test_the_latest_of_each_page_adds_up_to_every_outcome_across_restarts():
    rng, ledger, pages, converted = np.random.default_rng(0), Ledger(), {}, 0
    for second, size in enumerate([3] * 300 + [40_000] + [3] * 300):
        codes, delays = rng.integers(1, 9, (size, 10), np.uint16), rng.integers(-1, 1, size)
        ledger.add_trials(Joined(np.full(size, second * 1000), codes, delays, np.zeros(size), np.ones(size)))
        converted += (delays == 0).sum()
        pages |= {number: page.to_bytes() for number, page in ledger.drain()}
        ledger = ledger if second % 200 else Ledger(ledger.state())
    total = Trials.merged([Trials.from_bytes(page) for page in pages.values()])
    assert (total.impressions.sum(), total.conversions.sum()) == (41_800, converted)
    assert len(pages) < 10
    assert max(map(len, pages.values())) < 1_000_000


def test_an_hours_rows_are_its_cells_however_busy_it_is():
    rng, ledger, pages = np.random.default_rng(0), Ledger(), {}
    for minute in range(120):
        codes, none = rng.integers(1, 41, (2000, 2), np.uint16), np.zeros(2000, np.int64)
        ledger.add_trials(Joined(none + PERIOD_MS + minute * 60_000, codes, none, none, none))
        pages |= dict(ledger.drain())
    assert [len(page) for page in pages.values()] == [1600, 1600]


def test_tables_share_dated_periods_and_no_others():
    ledger, ones = Ledger(), np.ones(2, np.int64)
    for periods in ([0, PERIOD_MS], [0, PERIOD_MS], [-1, -2]):
        ledger.add_table(Trials(np.array(periods), ones, np.ones((2, 1), np.uint16), ones, ones))
    ((_, page),) = ledger.drain()
    assert sorted(zip(page.period, page.impressions, strict=True)) == [
        (-4, 1),
        (-3, 1),
        (-1, 1),
        (0, 1),
        (PERIOD_MS, 2),
    ]

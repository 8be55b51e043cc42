"""The watermark's rules, with no broker."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream.kafka.progress import Partition, Progress, ProgressState, Topic

T = 1_800_000_000_000
SHOWN, DONE = ("impressions", 0), ("conversions", 0)


def fresh(state=None, grace_ms=1000):
    progress = Progress(state or ProgressState({name: Topic("id", [Partition()]) for name, _ in (SHOWN, DONE)}))
    progress.graces_ms = [grace_ms]
    return progress


def probe(progress, at, shown=0, done=0, after_failure=False, failover=False):
    progress.probed(T + at, {SHOWN: shown, DONE: done}, after_failure=after_failure, failover=failover)
    return progress.watermark_ms() - T


def read(progress, place, *times):
    progress.read(place, T + max(times), T + np.array(times), progress[place].offset + len(times))
    return progress.watermark_ms() - T


def test_it_follows_the_clock_when_all_is_read_and_the_slowest_partition_otherwise():
    progress = fresh()
    assert probe(progress, 0) == 0
    assert probe(progress, 1000, shown=1, done=2) == 0
    assert read(progress, SHOWN, 900) == 0
    assert read(progress, DONE, 300) == 300
    assert progress.lag("conversions") == 1
    assert read(progress, DONE, 400) == 1000


def test_it_never_passes_the_last_probe():
    progress = fresh()
    probe(progress, 0)
    read(progress, SHOWN, 500)
    assert read(progress, DONE, 500) == 0


def test_after_an_outage_producers_get_time_to_flush_even_if_traffic_is_back():
    for grace_ms, flush_ms in ((1000, 15_000), (20_000, 20_000)):
        progress = fresh(grace_ms=grace_ms)
        probe(progress, 0)
        assert probe(progress, 10_000, after_failure=True) == 0
        read(progress, SHOWN, 10_100)
        assert read(progress, DONE, 10_100) == 0
        for at in range(11_000, 10_000 + flush_ms, 1000):
            assert probe(progress, at, 1, 1) == 0
        assert probe(progress, 10_000 + flush_ms, 1, 1) == 10_000 + flush_ms


@pytest.mark.parametrize(("grace_ms", "outage_ms"), [(60_000, 500), (60_000, 30_000), (86_400_000, 3_600_000)])
def test_an_outage_that_ends_well_within_the_least_grace_holds_nothing_back(grace_ms, outage_ms):
    progress = fresh(grace_ms=grace_ms)
    probe(progress, 0)
    assert probe(progress, outage_ms, after_failure=True) == outage_ms


def test_the_least_grace_decides_whether_an_outage_matters():
    progress = fresh()
    progress.graces_ms = [86_400_000, 1000]
    probe(progress, 0)
    assert probe(progress, 5000, after_failure=True) == 0
    assert [probe(progress, at) for at in range(6000, 21_000, 1000)][-2:] == [0, 20_000]


@pytest.mark.parametrize(("silence_ms", "flush_ms"), [(10_000, 4000), (30_000, 4000), (31_000, 15_000)])
def test_after_a_failover_producers_get_less_time_unless_it_was_a_long_one(silence_ms, flush_ms):
    progress = fresh()
    probe(progress, 0, shown=1)  # that record is on the broker that dies, and is read from the next
    read(progress, DONE, -100)
    assert probe(progress, silence_ms, 2, 1, after_failure=True, failover=True) <= 0
    read(progress, SHOWN, -500, silence_ms - 100)
    for at in range(silence_ms + 1000, silence_ms + flush_ms, 1000):
        assert probe(progress, at, 2, 1) <= 0
    assert probe(progress, silence_ms + flush_ms, 2, 1) == silence_ms + flush_ms


@given(st.integers(1000, 200_000), st.integers(300, 400_000), st.booleans())
def test_an_event_held_up_by_an_outage_is_on_time_if_its_producer_flushes_in_time(grace_ms, outage_ms, failover):
    progress = fresh(grace_ms=grace_ms)
    probe(progress, 0)
    flush_ms = 4000 if failover and outage_ms <= 30_000 else 15_000
    watermarks = [probe(progress, outage_ms, after_failure=True, failover=failover)]
    watermarks += [probe(progress, at) for at in range(outage_ms + 250, outage_ms + flush_ms, 250)]
    assert max(watermarks) <= grace_ms  # the event is dated 0


def test_outages_that_keep_coming_delay_the_watermark_and_do_not_stop_it():
    progress = fresh(grace_ms=10_000)
    for at in range(0, 1_000_000, 1000):
        assert probe(progress, at, after_failure=at % 10_000 == 0) >= at - 16_000


def test_an_outage_that_is_only_seen_in_a_backlog_gets_the_same_time():
    before = fresh()
    probe(before, 0)
    progress = fresh(before.state)
    probe(progress, 100_000, 1000, 1000)
    read(progress, SHOWN, *range(1000, 90_000, 1000))
    assert read(progress, DONE, 1000, 2000, 30_000, 31_000) == 2000
    assert read(progress, DONE, *range(32_000, 45_000, 1000), 44_999) == 2000
    assert read(progress, DONE, 45_000) == 45_000


def test_a_quiet_partition_is_no_outage_while_probes_are_answered():
    progress = fresh()
    for at in range(0, 60_000, 1000):
        probe(progress, at, done=2)
    assert read(progress, DONE, 100, 50_000) == 59_000


def test_a_loss_spans_from_the_last_progress_to_the_next_sighting():
    progress = fresh()
    probe(progress, 0)
    progress[DONE].offset, progress[DONE].lost = 50, True
    probe(progress, 1000, done=60)
    assert progress.losses == []
    read(progress, DONE, 700, 800)
    assert progress.losses == [("conversions", T, T + 700)]

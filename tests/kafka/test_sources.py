"""How the learner follows ingest's markers, with no broker."""

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from stream.kafka import markers
from stream.kafka.markers import Position, ProgressMarker, Retirement
from stream.kafka.progress import Partition, Progress, ProgressState, Topic
from stream.kafka.source_reader import Cursor
from stream.kafka.sources import Sources

T = 1_800_000_000_000
TOPIC = "conversions"


class Learner:
    """Its own input is always read to the end. Times are counted from T."""

    def __init__(self):
        self.state, self.now = ProgressState({TOPIC: Topic("id", [Partition()])}), 0
        self.restart()

    def restart(self):
        self.state = msgspec.msgpack.decode(msgspec.msgpack.encode(self.state), type=ProgressState)
        self.progress = Progress(self.state)
        self.progress.graces_ms, self.sources = [1000], Sources(self.progress)
        self.probe(self.now)

    def probe(self, at):
        self.now = at
        self.progress.probed(T + at, {(TOPIC, 0): 0}, after_failure=False)

    def wait(self, until):
        for at in range(self.now, until + 1, 500):
            self.probe(at)
        return self.progress.watermark_ms() - T

    def mark(self, marker):
        assert not self.sources.is_event(TOPIC, markers.MARKER_KEY, msgspec.json.encode(marker), T + self.now)
        return self.progress.watermark_ms() - T

    def report(self, at, partition=0, start=0, offset=0, partitions=1, edition="a", id="x", truncated=False):
        position = Position(partition, start, offset, 0 if at is None else T + at, truncated)
        return self.mark(ProgressMarker("shop", "g", id, edition, partitions, [position]))

    def takes(self, offset, previous=-1, edition="a"):
        key = markers.event_key(markers.stream_of(edition, 0), previous, markers.sequence_of(offset))
        return self.sources.is_event(TOPIC, key, b"{}", T + self.now)


def test_every_partition_of_a_source_holds_the_watermark_until_it_is_reported():
    learner = Learner()
    assert learner.wait(1000) == learner.report(None, partitions=2) == 1000
    assert learner.wait(60_000) == learner.report(59_000, partitions=2) == 1000
    assert learner.sources.standings() == [("shop", T + 1000, True)]
    assert learner.report(58_000, 1, partitions=2) == 58_000
    assert learner.sources.standings() == [("shop", T + 58_000, False)]
    learner.report(60_000, 0, partitions=3)
    assert learner.report(60_000, 1, partitions=3) == 58_000
    learner.restart()
    assert learner.wait(90_000) == 58_000


def test_a_marker_cannot_claim_a_time_after_its_own():
    learner = Learner()
    learner.report(86_400_000)
    assert learner.wait(10_000) == 0


def test_after_an_outage_the_shops_producers_get_time_to_flush_however_late_ingest_is():
    learner = Learner()
    learner.report(0)
    learner.probe(20_000)
    assert learner.wait(100_000) == 0
    assert learner.report(21_000) == learner.report(34_000) == 0
    assert learner.report(35_000) == 35_000


def test_records_that_expired_unread_are_a_gap_unless_the_source_is_new():
    learner = Learner()
    learner.report(None)
    learner.report(0, start=50, offset=60)
    learner.report(0, start=55, offset=55)
    assert learner.wait(9000) == learner.report(None, start=70, offset=70) == 0
    assert (learner.state.topics[TOPIC].gaps, learner.progress.losses) == (1, [])
    assert learner.report(9000, start=70, offset=80) == 9000
    assert learner.progress.losses == [(TOPIC, T, T + 9000)]


def test_records_that_expired_during_a_long_break_in_the_first_reading_are_a_gap():
    learner, week = Learner(), 7 * 86_400_000
    learner.report(None, offset=10)
    learner.probe(week)
    learner.report(week, start=500, offset=600)
    assert learner.progress.losses == [(TOPIC, T, T + week)]


def test_offsets_that_are_used_again_are_no_copies():
    for change, gaps in (({"id": "y"}, 1), ({"truncated": True}, 1), ({"edition": "b"}, 0)):
        learner = Learner()
        learner.report(0, offset=60)
        assert not learner.takes(5)
        learner.report(None, **change)
        assert [learner.takes(5, edition=change.get("edition", "a")) for _ in range(2)] == [True, False]
        assert learner.state.topics[TOPIC].gaps == gaps


def test_a_retired_source_lets_go_and_what_it_left_unread_is_lost():
    for ends, complete, lost in (([60], False, False), ([61], False, True), (None, False, True), ([61], True, False)):
        learner = Learner()
        learner.report(0, offset=60)
        assert learner.wait(9000) == learner.mark(Retirement("another", by="me")) == 0
        assert learner.mark(Retirement("shop", ends, complete, "me")) == 9000
        assert learner.progress.losses == [(TOPIC, T, T + 9000)] * lost
        assert [retired.lost for retired in learner.sources.take_retired()] == [lost]


def test_a_note_is_no_event_and_is_taken_once():
    learner, stream = Learner(), markers.stream_of("a", 0)
    learner.report(0)
    for _ in range(2):
        key = markers.event_key(stream, -1, markers.sequence_of(5)) + markers.NOTE_SUFFIX
        assert not learner.sources.is_event(TOPIC, key, b"note", T)
    assert [learner.sources.take_notes() for _ in range(2)] == [[b"note"], []]
    assert [learner.takes(6, markers.sequence_of(5)) for _ in range(2)] == [True, False]


def test_what_only_looks_like_ingests_is_left_to_the_reader():
    sources = Learner().sources
    for key, value in (
        (markers.MARKER_KEY, b"{"),
        (markers.MARKER_KEY, None),
        (markers.KEY_PREFIX + b"a/0/x/1", b"{}"),
    ):
        assert sources.is_event(TOPIC, key, value, T)


def test_a_reader_that_is_always_far_behind_still_makes_progress_and_never_claims_too_much():
    cursor = Cursor(Position(0, 0, 0))
    for second in range(1, 20_000):  # one record comes each second
        cursor.probed(second, T + 1000 * second)
        cursor.reached(second - 3000)
        assert cursor.position.time_ms <= T + 1000 * cursor.position.offset
    assert cursor.position.time_ms > T + 1000 * (cursor.position.offset - 600)


STEPS = st.tuples(st.integers(0, 2), st.sampled_from(["write"] * 5 + ["report", "store", "crash", "fail", "restart"]))


@given(st.lists(STEPS, min_size=30, max_size=80), st.booleans())
def test_through_crashes_and_overlapping_instances_each_event_is_taken_once(steps, with_failures):
    """A write that fails while later ones succeed can cause a copy, but never a loss."""
    learner, taken, stored, writers = Learner(), [], 0, {}
    for number, step in [*steps, (0, "crash"), *[(0, "write")] * 100]:
        if number not in writers:
            writers[number] = {"start": stored, "offset": stored, "reported": stored, "previous": -1, "failed": False}
            learner.report(None, start=stored, offset=stored)
        writer = writers[number]
        if step in ("write", "fail") and (offset := writer["offset"]) < 100:
            if step == "fail" and with_failures:
                writer["failed"] = True
            elif learner.takes(offset, writer["previous"]):
                taken.append(offset)
            writer |= {"offset": offset + 1, "previous": markers.sequence_of(offset)}
        elif step == "report" and not writer["failed"]:
            learner.report(0, start=writer["start"], offset=writer["offset"])
            writer["reported"] = writer["offset"]
        elif step == "store":
            stored = writer["reported"]
        elif step == "crash":
            del writers[number]
        elif step == "restart":
            learner.restart()
    assert sorted(set(taken) if with_failures else taken) == list(range(100))
    assert not learner.state.topics[TOPIC].gaps

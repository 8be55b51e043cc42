"""The join against the brute-force rules, over shuffles, repeats, batch splits, restarts and the window's edges."""

import random

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from stream.experiment.revisions import Apply, Command
from stream.join.journal import Journal, read_entries
from stream.learn.engine import Engine, EngineState
from stream.learn.study import StudyState
from tests.support.events import SLOTS, T0, conversion, experiment, impression, reference_counts, reference_trials

W, G = 6, 2
EVENTS = st.lists(
    st.tuples(st.booleans(), st.sampled_from("abc"), st.integers(0, 30), st.sampled_from(SLOTS["image"])), max_size=40
)


class Run:
    """An engine that can be thrown away and rebuilt from what it would have stored."""

    def __init__(self, attribution, preset="paper"):
        self.attribution = attribution
        self.engine = Engine(Journal())
        page = experiment(window=f"{W}ms", grace=f"{G}ms", attribution=attribution, model={"preset": preset})
        self.engine.run(Command("page", Apply(page)))
        self.stored = []

    def add(self, events):
        layouts = {image: {"title": "plain", "image": image} for image in SLOTS["image"]}
        shown = [
            impression(k, T0 + t, visitor=k, layout=layouts[image]) for is_shown, k, t, image in events if is_shown
        ]
        self.engine.add_impressions(shown)
        self.engine.add_conversions([conversion(k, T0 + t, visitor=k) for is_shown, k, t, _ in events if not is_shown])

    def restart(self):
        engine, before = self.engine, self.counts()
        self.stored += engine.journal.drain()
        self.stored = [(value, until) for value, until in self.stored if until >= engine.join.state.watermark_ms]
        stored = msgspec.msgpack.encode((engine.state, engine.studies["page"].state(before)))
        state, study = msgspec.msgpack.decode(stored, type=tuple[EngineState, StudyState])
        self.engine = Engine.restored(state, [study], read_entries(value for value, _ in self.stored))
        assert self.counts() == before

    def counts(self):
        return self.engine.counts("page")

    def finish(self):
        self.engine.advance(T0 + 10_000)
        return self.counts(), self.engine.studies["page"].model.state()


def pairs(events, shown):
    return [(key, time) for is_shown, key, time, _ in events if is_shown == shown]


@settings(max_examples=400)
@given(EVENTS, st.sampled_from(["impression", "visitor"]), st.sampled_from(["paper", "adaptive"]), st.integers(0, 999))
def test_on_time_events_give_one_result_however_they_come(events, attribution, preset, seed):
    at_once = Run(attribution, preset)
    at_once.add(events)
    assert at_once.counts().open == len(reference_trials(pairs(events, True), [], W, G))
    counts, model = at_once.finish()
    expected = reference_counts(pairs(events, True), pairs(events, False), W, G)
    assert {name: getattr(counts, name) for name in expected} == expected

    rng = random.Random(seed)
    arrivals = sorted((event[2] + rng.randint(-8, G), rng.random(), event) for event in events)
    run = Run(attribution, preset)
    while arrivals:
        size = rng.randint(1, 5)
        batch, arrivals = arrivals[:size], arrivals[size:]
        run.engine.advance(T0 + batch[0][0])
        if rng.random() < 0.2:
            run.restart()
        run.add([event for _, _, event in batch])
    assert run.finish() == (counts, model)


@settings(max_examples=400)
@given(EVENTS, st.integers(0, 999))
def test_stragglers_are_late_or_learned_once(events, seed):
    rng = random.Random(seed)
    run = Run("visitor")
    accepted, conversions, outcomes, late = [], [], {}, 0

    def settle(watermark):
        for (key, time), converted in reference_trials(accepted, conversions, W, G).items():
            if time + W + G < watermark:
                outcomes.setdefault((key, time), converted)

    for arrival, _, event in sorted((event[2] + rng.randint(0, 2 * W), rng.random(), event) for event in events):
        run.engine.advance(T0 + arrival)
        settle(arrival)
        if rng.random() < 0.15:
            run.restart()
        run.add([event])
        is_shown, key, time, _ = event
        if is_shown and time + W + G < arrival:
            late += 1
        else:
            (accepted if is_shown else conversions).append((key, time))
        assert run.counts().open == len(reference_trials(accepted, [], W, G)) - len(outcomes)
    settle(10_000)
    counts, _ = run.finish()
    assert (counts.converted + counts.unconverted, counts.converted) == (len(outcomes), sum(outcomes.values()))
    assert (counts.late, counts.duplicate) == (late, len(accepted) - len(outcomes))
    assert min(msgspec.structs.astuple(counts)) >= 0


@settings(max_examples=30)
@given(st.integers(0, 999))
def test_a_key_with_hundreds_of_conversions_converts_the_same_trials(seed):
    rng = random.Random(seed)
    busy = [time for start in range(0, 900, 30) for time in rng.choices(range(start, start + rng.randint(1, 25)), k=12)]
    events = [(False, "a", time, "none") for time in busy]
    shown = [(True, "a", rng.randrange(900), "none") for _ in range(80)]
    run = Run("visitor")
    run.add(events)
    run.add(shown)
    counts, _ = run.finish()
    assert counts.converted == reference_counts(pairs(shown, True), pairs(events, False), W, G)["converted"]

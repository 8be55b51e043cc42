"""The background work: what it sums, and in which order it takes experiments."""

import numpy as np
import pytest
from msgspec.json import encode
from msgspec.structs import replace

from stream.console.analyses import Analyses
from stream.console.findings import Failure, Findings, StillReading
from stream.console.served import VISITORS, served_by_context
from stream.console.traffic import MAX_PERIODS, TrafficTimeline
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment
from stream.learn.learner import Learner
from stream.records.posterior import Posterior
from stream.records.trials import Trials
from tests.support.reports import SHIP
from tests.support.serving import checkout
from tests.support.snapshots import snapshot_of
from tests.support.tables import START_MS

FOUND = Findings(SHIP, None, [])


def trials_of(catalog, time_ms, rng):
    codes = rng.integers(1, np.array(catalog.sizes) + 1, (len(time_ms), len(catalog.sizes))).astype(np.uint16)
    return Trials.counted(time_ms, codes, np.ones(len(time_ms), np.int64), rng.integers(2, size=len(time_ms)))


@pytest.mark.parametrize("seconds", [30, 4_000, 10**7, 10**9])
def test_traffic_has_few_periods_and_does_not_depend_on_the_pages(seconds):
    catalog, rng = Catalog.of(checkout()), np.random.default_rng(seconds)
    trials = trials_of(catalog, START_MS + np.sort(rng.integers(seconds * 1000, size=500)), rng)
    whole, in_pages = TrafficTimeline(catalog), TrafficTimeline(catalog)
    whole.add(trials)
    for rows in np.array_split(np.arange(500), 40):
        in_pages.add(trials[rows])
    timeline = whole.timeline()
    assert timeline == in_pages.timeline() and 10 <= len(timeline.periods) <= MAX_PERIODS
    shown = sum(
        (share or 0) * n for share, n in zip(timeline.shares["title"]["plain"], timeline.impressions, strict=True)
    )
    assert sum(timeline.impressions) == 500 and shown == pytest.approx((trials.codes[:, 0] == 1).sum())


def test_the_key_that_changes_the_layout_comes_first_among_thirty():
    context = {f"key{n}": ["a", "b"] for n in range(30)}
    slots = {"title": ["plain", "urgent"], "button": ["red", "blue"]}
    control = {"title": "plain", "button": "red"}
    experiment = Experiment(name="page", window="1m", slots=slots, context=context, control=control, share=0.1)
    snapshot = snapshot_of(experiment, spread=0, sd=0.01)
    mean = np.zeros_like(snapshot.posterior.mean)
    for value, title in (("a", "plain"), ("b", "urgent")):

        def weights(title, context):
            return set(snapshot.features.active(snapshot.catalog.encode({"title": title}, context)[None])[0].tolist())

        other = "urgent" if title == "plain" else "plain"
        mean[list(weights(title, {"key17": value}) - weights(title, {}) - weights(other, {"key17": value}))] = 1
    snapshot = replace(snapshot, posterior=Posterior(mean, np.full_like(mean, 0.01)))
    recent = trials_of(snapshot.catalog, np.full(2_000, START_MS), np.random.default_rng(0))
    for trials in (recent, recent[:0]):
        first, *others = served_by_context(snapshot, trials)
        assert (first.key, first.differs) == ("key17", ["title"]) and not any(key.differs for key in others)
        served = [(each.value, each.layout["title"], each.shares["title"]) for each in first.values]
        assert served == [("a", "plain", 1), ("b", "urgent", 1)]
        assert (first.values[0].traffic is None) == (not len(trials))


def test_numbers_are_served_in_whole_ranges_and_rare_texts_together():
    experiment = Experiment(
        name="page", window="1m", slots={"offer": ["none", "gift"]}, context={"basket": "number", "city": "text"}
    )
    rng, learner, shown, bought = np.random.default_rng(1), Learner(experiment), [], []
    for number in range(6_000):
        basket, offer = int(rng.integers(1, 201)), ["none", "gift"][number % 2]
        context = {"city": f"city{rng.integers(20)}"} | ({"basket": basket} if number % 5 else {})
        event = {"experiment": "page", "time": START_MS + number}
        shown.append(event | {"id": number, "layout": {"offer": offer}, "context": context})
        if rng.random() < (0.6 if (offer == "gift") == (basket > 100) else 0.1):
            bought.append(event | {"impression": number})
    learner.add(map(encode, shown), map(encode, bought))
    learner.advance(START_MS + 3_600_000)
    basket, city = served_by_context(learner.snapshot(), learner.trials()[-VISITORS:])
    low, high, missing = basket.values
    edge = float(low.value.removeprefix("under "))
    assert (high.value, missing.value) == (f"{edge:g} or more", None) and 85 <= edge <= 115
    assert (low.layout, high.layout, basket.differs, city.differs) == (
        {"offer": "none"},
        {"offer": "gift"},
        ["offer"],
        [],
    )
    assert len(city.values) == 13 and city.values[-1].value == "(other)"
    assert [sum(each.traffic for each in key.values) for key in (basket, city)] == pytest.approx([1, 1])


class Work:
    def __init__(self, **answers):
        self.snapshots = {name: snapshot_of(checkout(name=name)) for name in answers}
        self.answers, self.asked = answers, []
        self.analyses = Analyses(lambda: self.snapshots, self._analyse)

    def run(self):
        """The names that it worked on, until none was due."""
        self.asked = []
        while self.analyses.step():
            pass
        return self.asked

    def of(self, name):
        return self.analyses.of(self.snapshots[name])

    def _analyse(self, snapshot):
        self.asked.append(snapshot.origin.name)
        return self.answers[snapshot.origin.name].pop(0)


def test_an_open_page_comes_first_and_a_long_record_takes_turns():
    work = Work(a=[StillReading(0.5), FOUND], b=[FOUND], c=[FOUND])
    work.analyses.watch("c")
    assert work.run() == ["c", "a", "b", "a"]
    assert work.run() == []


def test_a_failure_stays_with_its_experiment_and_a_reset_forgets_the_findings():
    work = Work(a=[FOUND, Failure("no memory")], b=[FOUND, FOUND])
    work.run()
    work.snapshots["a"] = replace(work.snapshots["a"], revision=2)
    assert work.run() == ["a"]
    assert (work.of("a").failure, work.of("a").findings, work.of("b").failure) == ("no memory", FOUND, None)
    work.snapshots["b"] = replace(work.snapshots["b"], origin=replace(work.snapshots["b"].origin, era="new"))
    assert work.of("b").findings is None
    assert work.run() == ["b"]

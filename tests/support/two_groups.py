"""Two groups on the same input topics, each with an experiment of each attribution. One learner is killed midway."""

import copy
from collections import Counter

from msgspec.structs import replace

from stream import Admin
from tests.support.events import alias, conversion, experiment, impression
from tests.support.processes import until
from tests.support.traffic import counted, leading, now, send

WAVES = 4
_SPAN_MS = 20 * 60_000
_LONG_GRACE = {"window": "2s", "grace": "1h"}  # so that nothing is late, however slow the machine
_BY_VISITOR = {"attribution": "visitor", "goal": {"metric": "purchase", "value": True}}
EXPERIMENTS = (
    [experiment(name="banner", **_LONG_GRACE), experiment(name="menu", **_LONG_GRACE, **_BY_VISITOR)],
    [experiment(name="tiles", **_LONG_GRACE), experiment(name="basket", **_LONG_GRACE, **_BY_VISITOR)],
)
# For the group at that index. Each is bad in one way.
_BAD_IMPRESSIONS = [
    (0, impression("bad", experiment="banner", layout={"title": "none such", "image": "none"})),
    (1, impression("bad", None, experiment="tiles")),
]
_BAD_CONVERSIONS = [
    (0, conversion(["not", "an", "id"], experiment="banner")),
    (1, conversion(time="yesterday", visitor="v", metric="purchase", experiment="basket")),
    (1, conversion(time=1_798_859_100, visitor="v", metric="purchase", experiment="basket")),
]


def second_group(site):
    """The same installation as seen by another group. Closing the first closes both."""
    other, group = copy.copy(site), f"{site.settings.group}-second"
    other.settings, other.variables = site.settings.in_group(group), site.variables | {"MVT_GROUP": group}
    return other


class Traffic:
    """Makes visitors' records, and keeps the counts that each experiment and group must end with."""

    def __init__(self, visitors):
        self.expected = {each.name: Counter() for own in EXPERIMENTS for each in own}
        self.by_group = Counter(), Counter()
        self._visitors, self._start_ms = visitors, now() - _SPAN_MS - 60_000

    def wave(self, number):
        self._shown, self._converted = [b"junk"], []
        for counts in self.by_group:
            counts["rejected"] += 1
        for records, bad in ((self._shown, _BAD_IMPRESSIONS), (self._converted, _BAD_CONVERSIONS)):
            for group, record in bad:
                records.append(record)
                self.by_group[group]["rejected"] += 1
                self.by_group[1 - group]["foreign"] += 1
        for n in range(number * self._visitors // WAVES, (number + 1) * self._visitors // WAVES):
            time_ms = self._start_ms + n * _SPAN_MS // self._visitors
            self._click(n, time_ms)
            self._shop(n, time_ms)
        return self._shown, self._converted

    def _click(self, n, time_ms):
        """Most clicks name no experiment."""
        group, clicks = n % 2, n // 2 % 5 == 0
        name, named = EXPERIMENTS[group][0].name, n % 13 == 0
        self._show(group, name, n, time_ms, clicks)
        if clicks:
            self._converted.append(conversion(f"{name} {n}", time_ms + 500, experiment=name if named else None))
            self.by_group[group]["matched"] += 1
            self.by_group[1 - group]["foreign" if named else "unmatched"] += 1

    def _shop(self, n, time_ms):
        """A visitor takes part in either group or in both, and half of the buyers log in."""
        groups, buys, buyer = ((0,), (1,), (0, 1))[n % 3], n % 7 == 0, f"visitor {n}"
        for group in groups:
            self._show(group, name := EXPERIMENTS[group][1].name, n, time_ms, buys)
            self.expected[name]["value"] += 25 * buys
        if buys:
            if n % 2:
                self._converted.append(alias(buyer := f"user {n}", f"visitor {n}", time_ms + 100))
            self._converted.append(conversion(time=time_ms + 900, visitor=buyer, metric="purchase", value=25, id=n))
            for group, counts in enumerate(self.by_group):
                counts.update({"matched" if group in groups else "unmatched": 1, "aliases": n % 2})

    def _show(self, group, name, n, time_ms, converts):
        layout = {"title": ("plain", "urgent")[n // 11 % 2], "image": ("none", "product", "people")[n // 17 % 3]}
        self._shown.append(impression(f"{name} {n}", time_ms, experiment=name, visitor=f"visitor {n}", layout=layout))
        self.expected[name]["converted" if converts else "unconverted"] += 1
        self.by_group[1 - group]["foreign"] += 1


def run(site, visitors):
    """Checks each group's counts, dead letters and health. Returns how many records were sent."""
    sites, traffic, sent = (site, second_group(site)), Traffic(visitors), 0
    for each, own in zip(sites, EXPERIMENTS, strict=True):
        Admin(each.settings).apply(own)
    learners = list(map(leading, [each.learner() for each in sites]))
    for number in range(WAVES):
        send(site, *(records := traffic.wave(number)))
        sent += sum(map(len, records))
        if number == WAVES // 2 - 1:
            until(lambda: learners[1].metric("mvt_impressions_total"), 120, learners[1].log)
            learners[1].kill()
            learners[1] = sites[1].learner()

    for each, own, learner, totals in zip(sites, EXPERIMENTS, learners, traffic.by_group, strict=True):
        counted(site, own[0].name, 600, foreign=totals["foreign"], matched=totals["matched"])
        Admin(each.settings).apply([replace(page, grace="1s") for page in own])
        for page in own:
            expected = traffic.expected[page.name] + totals
            snapshot = counted(site, page.name, 120, **expected, open=0, late=0, unknown=0, late_conversions=0)
            # The layouts are not the policy's, which the check of traffic rightly warns of.
            failed = {each.check: each.level for each in snapshot.summary.health if not each.ok}
            assert failed.items() <= {"traffic": "warning"}.items(), snapshot.summary.health
        assert each.json("dead-letters")["total"] == totals["rejected"]
        until(lambda learner=learner, totals=totals: learner.metric("mvt_dead_letters_total") == totals["rejected"])
        assert learner.metric("mvt_learner_faults_total") == learner.metric("mvt_gaps_total") == 0
    running = {each["name"]: (each["group"], each["learner_running"]) for each in site.json("status")["experiments"]}
    assert running == {
        page.name: (each.settings.group, True) for each, own in zip(sites, EXPERIMENTS, strict=True) for page in own
    }
    return sent

"""How a run of the demo ended, for programs and for people."""

import math

import msgspec

from stream.decide.policy import Policy
from stream.demo.crowd import Crowd
from stream.errors import Unavailable
from stream.experiment.file import Layout, spell
from stream.records.snapshot import Snapshot
from stream.simulate.worlds import World

_BAR = 30


class DemoResult(msgspec.Struct, kw_only=True):
    """Rates and values are the true ones. A value is for each visitor, and None unless the goal has one."""

    visitors: int
    converted: int
    unconverted: int
    best: Layout  # as the learner has it
    best_rate: float
    true_best: Layout
    true_best_rate: float
    random_rate: float
    control_rate: float | None  # None if the experiment has no control
    regret: float
    report: str | None
    best_value: float | None
    true_best_value: float | None
    random_value: float | None
    control_value: float | None
    best_converting: Layout
    best_converting_rate: float
    best_converting_value: float | None
    total_value: float | None  # of all orders, as the learner counted it
    by_metric: dict[str, int]  # visitors who sent each signal and other metric
    withdrawn: list[dict[str, str]]  # each with its slot, variant and metric

    @classmethod
    def of(cls, snapshot: Snapshot, crowd: Crowd, world: World, report: str | None) -> "DemoResult":
        def rate(layout: Layout) -> float:
            return float(world.rates(world.in_every_context(layout)).mean())

        def value(layout: Layout) -> float | None:
            return float(world.rewards(world.in_every_context(layout)).mean()) if valued else None

        counts, best, valued = snapshot.counts, Policy(snapshot).best(), world.orders is not None
        control = world.experiment.control_layout
        return cls(
            visitors=crowd.visitors,
            converted=counts.converted,
            unconverted=counts.unconverted,
            best=best,
            best_rate=rate(best),
            true_best=world.best,
            true_best_rate=rate(world.best),
            random_rate=world.random_rate,
            control_rate=rate(control) if control else None,
            regret=crowd.regret,
            report=report,
            best_value=value(best),
            true_best_value=value(world.best),
            random_value=world.random_reward if valued else None,
            control_value=value(control) if control else None,
            best_converting=world.best_converting,
            best_converting_rate=rate(world.best_converting),
            best_converting_value=value(world.best_converting),
            total_value=round(counts.value, 2) if valued else None,
            by_metric=dict(crowd.by_metric),
            withdrawn=[{"slot": w.slot, "variant": w.variant, "metric": w.metric} for w in snapshot.withdrawn],
        )

    def text(self) -> str:
        label = "True best" if self.best_value is None else "Earns most"
        layouts = [
            ("Found", self.best, self.best_rate, self.best_value),
            (label, self.true_best, self.true_best_rate, self.true_best_value),
        ]
        if self.best_value is not None:
            layouts.append(
                ("Converts best", self.best_converting, self.best_converting_rate, self.best_converting_value)
            )
        rows = [(label, f"{spell(layout)}  ({_figures(rate, value)})") for label, layout, rate, value in layouts]
        rows += [
            ("Withdrawn", f"{spell({w['slot']: w['variant']})}, for its {w['metric']} rate") for w in self.withdrawn
        ]
        random = _figures(self.random_rate, self.random_value)
        rows.append(("Regret", f"{self.regret:.0%} of what random layouts ({random}) would have lost"))
        counted = f"{self.converted:,} converted + {self.unconverted:,} unconverted = all {self.visitors:,}"
        rows.append(
            ("Counted", counted if self.total_value is None else f"{counted}, worth {self.total_value:,.2f} as sent")
        )
        if self.report:
            rows.append(
                ("Report", f"{self.report} (a second is shown as an hour, and the verdict does not wait a week)")
            )
        width = max(len(label) for label, _ in rows) + 2
        lines = [label.ljust(width) + text for label, text in rows]
        return "\n".join([*lines, *self._earnings(), *self._gain_over_best_converting()])

    def _earnings(self) -> list[str]:
        """What the visitors brought, beside what they would be expected to bring under fixed ways of serving them."""
        if self.total_value is None:
            title, earned = "Conversions", float(self.converted)
            control, even, best = self.control_rate, self.random_rate, self.true_best_rate
        else:
            title, earned = "Earnings", self.total_value
            control, even, best = self.control_value, self.random_value or 0.0, self.true_best_value or 0.0
        totals = {} if control is None else {"Today's page": control * self.visitors}
        totals |= {
            "An even split over all layouts": even * self.visitors,
            "mvt-stream, learning as it served": earned,
            "The best layout, had it been known": best * self.visitors,
        }
        most, width = max(*totals.values(), 1e-9), max(map(len, totals))
        lines = [
            f"  {label:{width}} {total:9,.0f}  {'█' * round(_BAR * total / most)}" for label, total in totals.items()
        ]
        return ["", f"{title} from these {self.visitors:,} simulated visitors", *lines]

    def _gain_over_best_converting(self) -> list[str]:
        if not self.best_value or not self.best_converting_value or self.best_value <= self.best_converting_value:
            return []
        gain = self.best_value / self.best_converting_value - 1
        return ["", f"The layout that it found earns {gain:.0%} more than the one that converts best."]


def check_counts(snapshot: Snapshot, crowd: Crowd) -> None:
    """Raises Unavailable unless the learner has counted just what the crowd sent."""
    counts = snapshot.counts
    figures = [
        ("converted", crowd.conversions, counts.converted),
        ("unconverted", crowd.visitors - crowd.conversions, counts.unconverted),
        ("in value", crowd.value, counts.value),
        *((name, sent, snapshot.summary.by_metric.get(name, 0)) for name, sent in crowd.by_metric.items()),
    ]
    for name, sent, counted in figures:
        if not math.isclose(sent, counted, rel_tol=1e-12, abs_tol=0.005):
            raise Unavailable(f"the counts do not add up: {sent:,} {name} sent, and {counted:,} counted; {counts}")


def _figures(rate: float, value: float | None) -> str:
    return f"{rate:.2%}" if value is None else f"{value:.2f} a visitor, {rate:.1%} convert"

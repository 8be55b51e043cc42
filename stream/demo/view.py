"""The demo as it runs, for a terminal."""

from collections import Counter

import numpy as np
from rich.console import Group
from rich.table import Table
from rich.text import Text

from stream.arrays import Codes
from stream.demo.crowd import Crowd
from stream.experiment.file import spell
from stream.records.snapshot import Snapshot
from stream.simulate.worlds import World

RECENT_BATCHES = 20
_LEVELS = "▁▂▃▄▅▆▇█"
_WIDTH, _BAR = 48, 24
_MOST_SLOTS, _MOST_VARIANTS = 10, 3


def progress(crowd: Crowd, batches: int = RECENT_BATCHES) -> str:
    """How the layouts shown in the latest batches truly do."""
    world = crowd.world
    rate = np.mean(crowd.rates[-batches:] or [world.random_rate])
    if world.orders is None:
        return f"converting at {rate:.2%} (random {world.random_rate:.2%}, best {world.best_rate:.2%})"
    value = np.mean(crowd.rewards[-batches:] or [world.random_reward])
    return f"earning {value:.2f} each (random {world.random_reward:.2f}, best {world.best_reward:.2f})"


def headline(crowd: Crowd, visitors: int) -> str:
    return f"{crowd.visitors:,} of {visitors:,} visitors, {progress(crowd)}"


def picture(crowd: Crowd, visitors: int, snapshot: Snapshot) -> Group:
    counts = snapshot.counts
    settled = f"{counts.open:,} open, {counts.converted:,} converted, {counts.unconverted:,} unconverted"
    label = "Conversion rate  " if crowd.world.orders is None else "Value a visitor  "
    return Group(
        Text(headline(crowd, visitors), "bold"),
        Text.assemble(label, (_sparkline(crowd, visitors), "green")),
        Text(f"The learner has  {settled}\n"),
        _traffic(crowd, snapshot),
    )


def served(crowd: Crowd, snapshot: Snapshot) -> Group:
    """For a demo with no end."""
    return Group(
        Text(f"\n{crowd.visitors:,} visitors, {progress(crowd)}", "bold"),
        Text(f"The experiment is {snapshot.state}. Its latest visitors saw:\n"),
        _traffic(crowd, snapshot),
    )


def served_line(crowd: Crowd) -> str:
    """As `served`, for a log."""
    line = f"{crowd.visitors:,} visitors, {progress(crowd)}"
    if not crowd.visits:
        return line
    layouts = Counter(spell(crowd.world.layout_of(row)) for row in _recent(crowd))
    ((layout, count),) = layouts.most_common(1)
    return f"{line}; {100 * count // layouts.total()}% see {layout}"


def _recent(crowd: Crowd) -> Codes:
    return np.concatenate([visits.codes for visits in crowd.visits[-RECENT_BATCHES:]])


def _sparkline(crowd: Crowd, visitors: int) -> str:
    """From the reward of random layouts at the bottom to the best one's at the top."""
    world = crowd.world
    points = min(len(crowd.rewards), _WIDTH * crowd.visitors // visitors)
    rewards = np.array([part.mean() for part in np.array_split(crowd.rewards, points)] if points else [])
    heights = (rewards - world.random_reward) / max(world.best_reward - world.random_reward, 1e-9)
    return "".join(_LEVELS[level] for level in np.clip(heights * len(_LEVELS), 0, len(_LEVELS) - 1).astype(int))


def _remarks(world: World, snapshot: Snapshot) -> dict[tuple[str, str], Text]:
    """By slot and variant: where the layouts that earn most and convert best differ, and what is withdrawn."""
    remarks = {}
    for slot, variant in world.best.items():
        if variant != world.best_converting[slot]:
            remarks[slot, variant] = Text("earns most", "green")
            remarks[slot, world.best_converting[slot]] = Text("converts best", "yellow")
    return remarks | {
        (each.slot, each.variant): Text(f"withdrawn: {each.metric}", "red") for each in snapshot.withdrawn
    }


def _traffic(crowd: Crowd, snapshot: Snapshot) -> Table:
    table = Table("slot", "variant", "traffic", "", "", box=None, pad_edge=False)
    if not crowd.visits:
        return table
    world, recent = crowd.world, _recent(crowd)
    slots = [
        (column, codes)
        for column, codes in zip(world.features.catalog.columns, recent.T, strict=True)
        if column.is_slot
    ]
    remarks = _remarks(world, snapshot)
    for column, codes in slots[:_MOST_SLOTS]:
        shares = np.bincount(codes, minlength=len(column.values) + 1)[1:] / len(codes)
        for row, index in enumerate(sorted(np.argsort(-shares)[:_MOST_VARIANTS])):
            name, filled = column.values[index], round(_BAR * shares[index])
            bar, remark = Text(("█" * filled).ljust(_BAR), "cyan"), remarks.get((column.name, name), "")
            table.add_row(Text("" if row else column.name), Text(name), bar, f"{shares[index]:4.0%}", remark)
    return table

"""The demo as it runs, for a terminal."""

import numpy as np
from rich.console import Group
from rich.table import Table
from rich.text import Text

from stream.demo.crowd import Crowd
from stream.records.counts import Counts
from stream.simulate.worlds import World

_LEVELS = "▁▂▃▄▅▆▇█"
_WIDTH = 48
_RECENT_BATCHES = 10
_MOST_SLOTS, _MOST_VARIANTS = 10, 3


def headline(crowd: Crowd, world: World, visitors: int) -> str:
    rate = np.mean(crowd.rates[-_RECENT_BATCHES:] or [world.random_rate])
    return (
        f"{crowd.visitors:,} of {visitors:,} visitors, converting at {rate:.2%} "
        f"(random {world.random_rate:.2%}, best {world.best_rate:.2%})"
    )


def picture(crowd: Crowd, world: World, visitors: int, counts: Counts) -> Group:
    settled = f"{counts.open:,} open, {counts.converted:,} converted, {counts.unconverted:,} unconverted"
    return Group(
        Text(headline(crowd, world, visitors), "bold"),
        Text.assemble("Conversion rate  ", (_climb(crowd, world, visitors), "green")),
        Text(f"The learner has  {settled}\n"),
        _traffic(crowd, world),
    )


def _climb(crowd: Crowd, world: World, visitors: int) -> str:
    """From the rate of random layouts at the bottom to the best one's at the top."""
    points = min(len(crowd.rates), _WIDTH * crowd.visitors // visitors)
    rates = np.array([part.mean() for part in np.array_split(crowd.rates, points)] if points else [])
    heights = (rates - world.random_rate) / max(world.best_rate - world.random_rate, 1e-9)
    return "".join(_LEVELS[level] for level in np.clip(heights * len(_LEVELS), 0, len(_LEVELS) - 1).astype(int))


def _traffic(crowd: Crowd, world: World) -> Table:
    table = Table("slot", "variant", "traffic", "", box=None, pad_edge=False)
    if not crowd.visits:
        return table
    recent = np.concatenate([visits.codes for visits in crowd.visits[-_RECENT_BATCHES:]])
    slots = [
        (column, codes)
        for column, codes in zip(world.features.catalog.columns, recent.T, strict=True)
        if column.is_slot
    ]
    for column, codes in slots[:_MOST_SLOTS]:
        shares = np.bincount(codes, minlength=len(column.values) + 1)[1:] / len(codes)
        for row, index in enumerate(sorted(np.argsort(-shares)[:_MOST_VARIANTS])):
            bar = Text("█" * round(30 * shares[index]) + " " * (30 - round(30 * shares[index])), "cyan")
            table.add_row(Text("" if row else column.name), Text(column.values[index]), bar, f"{shares[index]:4.0%}")
    return table

"""Takes over from a learner of 0.1.0, whose hourly tallies become the first pages of each record of trials."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from stream.kafka.log import latest
from stream.kafka.settings import Settings
from stream.records.checkpoint import ExperimentState, TrainerState
from stream.records.commands import Step
from stream.records.pages import Page, read_tallies, table_pages, tallies_prefix
from stream.records.trials import Trials


def first_pages(
    settings: Settings,
    experiments: Sequence[ExperimentState],
    trainers: Mapping[str, TrainerState],
    note: Callable[[Step], None],
) -> dict[str, list[Page]]:
    """By experiment. Each model has learned these already, so it is placed after them."""
    records: defaultdict[str, list[bytes]] = defaultdict(list)
    for key, value in latest(settings, settings.tallies).items():
        records[key.rpartition("/")[0] + "/"].append(value)
    pages = {}
    for state in experiments:
        name, counts = state.definition.experiment.name, state.counts
        own = map(read_tallies, records[tallies_prefix(name, state.definition.era)])
        tallies = Trials.merged([Trials.empty(len(state.first_sizes)), *own])
        if (missing := counts.tallied - int(tallies.impressions.sum())) > 0:
            note(Step(name, f"{missing:,} earlier trials were not in {settings.tallies}, so the report lacks them"))
        pages[name] = list(table_pages(tallies, state.first_sizes, "tallies"))
        trainers[name].position = len(tallies)
    return pages

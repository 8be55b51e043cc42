"""Experiments and catalogs as they are stored. The user's file can gain keys without these changing."""

import msgspec
from msgspec.structs import astuple

from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column, Kind
from stream.experiment.file import Declared, Experiment, Layout, ModelSettings
from stream.experiment.goal import Goal
from stream.experiment.revisions import Definition
from stream.experiment.shipping import ContextLayout
from stream.experiment.spans import Span


class StoredModel(msgspec.Struct, frozen=True):
    preset: str = "adaptive"
    interactions: bool = True

    @classmethod
    def of(cls, model: ModelSettings) -> "StoredModel":
        return cls(model.preset, model.interactions)

    def opened(self) -> ModelSettings:
        return msgspec.convert(msgspec.structs.asdict(self), ModelSettings)


class _Holdout(msgspec.Struct, frozen=True):
    share: float
    layout: Layout | None = None


class StoredGoal(msgspec.Struct, frozen=True, omit_defaults=True):
    metric: str = ""
    value: bool = False
    signals: tuple[str, ...] = ()

    @classmethod
    def of(cls, goal: Goal) -> "StoredGoal":
        return cls(goal.metric, goal.value, goal.signals)

    def opened(self) -> Goal:
        return Goal(self.metric, self.value, self.signals)


class _Guardrail(msgspec.Struct, frozen=True, omit_defaults=True):
    at_most: str | None = None
    at_least: str | None = None


class Additions(msgspec.Struct, frozen=True, omit_defaults=True):
    """The keys that came after 0.1.0."""

    clock_skew: str | None = None
    propensities: bool = False
    control: Layout | None = None
    goal: StoredGoal = StoredGoal()
    guardrails: dict[str, _Guardrail] = {}
    min_duration: str | None = None
    expect_unmatched: float = 0.0
    share: float = 1.0

    @classmethod
    def of(cls, experiment: Experiment) -> "Additions":
        return msgspec.convert(experiment, cls, from_attributes=True)

    @property
    def matter_to_workers(self) -> bool:
        """Whether a worker of 0.1.0 would serve the experiment, or pass on its events, wrongly."""
        return self.propensities or self.goal != StoredGoal() or bool(self.guardrails) or self.share < 1


class StoredExperiment(msgspec.Struct, frozen=True, kw_only=True):
    """Exactly the keys of 0.1.0, which refuses any other here. Later keys are stored beside it, as `Additions`."""

    name: str
    window: str
    grace: str = "1m"
    attribution: str = "impression"
    forbid: list[Layout] = []
    slots: dict[str, list[str]]
    context: dict[str, Declared] = {}  # a kind in the place of a list needs version 2
    model: StoredModel = StoredModel()
    holdout: _Holdout | None = None

    @classmethod
    def of(cls, experiment: Experiment) -> "StoredExperiment":
        return msgspec.convert(experiment, cls, from_attributes=True)

    def opened(self, additions: Additions) -> Experiment:
        """Raises InputError if it is not a valid experiment."""
        return Experiment.from_dict(msgspec.to_builtins(self) | msgspec.to_builtins(additions))


class _Column(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    is_slot: bool
    values: tuple[str, ...]
    required: bool
    kind: Kind = "listed"
    edges: tuple[int, ...] = ()


class StoredCatalog(msgspec.Struct, frozen=True):
    columns: tuple[_Column, ...] = ()
    metrics: tuple[str, ...] = ()

    @classmethod
    def of(cls, catalog: Catalog) -> "StoredCatalog":
        return cls(tuple(_Column(*astuple(column)) for column in catalog.columns), catalog.metrics)

    def opened(self) -> Catalog:
        return Catalog(tuple(Column(*astuple(column)) for column in self.columns), self.metrics)


class StoredDefinition(msgspec.Struct, frozen=True):
    experiment: StoredExperiment
    catalog: StoredCatalog
    group: str
    started_ms: int
    era: str
    revision: int = 1
    shipped: Layout | None = None
    imported: tuple[str, ...] = ()
    ignored: tuple[Span, ...] = ()
    added_ms: dict[str, int] = {}
    restored_ms: dict[str, dict[str, int]] = {}
    additions: Additions = Additions()
    shipped_by_context: tuple[ContextLayout, ...] = ()
    shipped_spans: tuple[Span, ...] = ()
    paused: bool = False
    withdrawn: tuple[tuple[str, str, int], ...] = ()
    shares: tuple[tuple[int, float], ...] = ()
    file_share: float | None = None

    @classmethod
    def of(cls, new: Definition) -> "StoredDefinition":
        return cls(
            experiment=StoredExperiment.of(new.experiment),
            catalog=StoredCatalog.of(new.catalog),
            additions=Additions.of(new.experiment),
            **{name: getattr(new, name) for name in _PLAIN_FIELDS},
        )

    def opened(self) -> Definition:
        plain = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        experiment = self.experiment.opened(self.additions)
        return Definition(experiment, self.catalog.opened().with_goal_of(experiment), **plain)


_PLAIN_FIELDS = [name for name in Definition.__struct_fields__ if name not in ("experiment", "catalog")]

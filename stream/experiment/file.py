"""The experiment file: what the page can look like, and how outcomes are counted."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from typing import Any, Literal, TypeAlias

import msgspec

from stream.errors import InputError, suggest
from stream.experiment.durations import DAY_MS, MINUTE_MS, parse_duration
from stream.experiment.goal import Goal, Guardrail, check_metrics
from stream.experiment.model_size import LEAST_BINS, ModelSize
from stream.experiment.slips import check_for_slips, not_declared
from stream.experiment.toml_file import load_toml

Layout: TypeAlias = dict[str, str]
Declared: TypeAlias = list[str] | Literal["number", "text"]  # a context key's values, or their kind

MAX_SLOTS = 64
MAX_CONTEXT_KEYS = 64
MAX_VALUES = 1_000
MAX_RULES = 1_000
MAX_NAME = 300
MAX_DEFINITION_BYTES = 90_000
MAX_WINDOW_MS = 90 * DAY_MS
_USUAL_CLOCK_SKEW_MS = MINUTE_MS
_WEEK_MS = 7 * DAY_MS


def is_name(text: str) -> bool:
    return re.fullmatch(r"\w[\w.-]{0,99}", text) is not None


def is_printable_name(text: str) -> bool:
    """What a slot, a variant, a context key and its values must be."""
    return bool(text.strip()) and len(text) <= MAX_NAME and not re.search(r"[\x00-\x1f\x7f-\x9f]", text)


def spell(layout: Mapping[str, str]) -> str:
    """As `ship` takes it in a shell."""
    return shlex.join(f"{slot}={variant}" for slot, variant in layout.items())


class ModelSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    preset: Literal["adaptive", "paper"] = "adaptive"
    interactions: bool = True


class Holdout(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    share: float
    layout: Layout | None = None


_TABLES = {
    "model": ModelSettings.__struct_fields__,
    "holdout": Holdout.__struct_fields__,
    "goal": Goal.__struct_fields__,
}


class Experiment(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True, omit_defaults=True):
    """A checked experiment. Building one from bad parts raises InputError."""

    name: str
    window: str
    grace: str = "1m"
    clock_skew: str | None = None
    min_duration: str | None = None
    expect_unmatched: float = 0.0  # the share of the goal's conversions that reach no trial for harmless reasons
    attribution: Literal["impression", "visitor"] = "impression"
    propensities: bool = False
    control: Layout | None = None
    share: float = 1.0  # of visitors who take part; the rest see the control
    forbid: list[Layout] = []
    slots: dict[str, list[str]]
    context: dict[str, Declared] = {}
    model: ModelSettings = ModelSettings()
    holdout: Holdout | None = None
    goal: Goal = Goal()
    guardrails: dict[str, Guardrail] = {}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Experiment":
        return load_toml(path, "an experiment file", cls.from_dict)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Experiment":
        """Takes the same keys as the file."""
        check_for_slips(fields, cls.__struct_fields__, _TABLES)
        try:
            return msgspec.convert(fields, cls)
        except msgspec.ValidationError as error:
            reason, _, place = str(error).partition(" - at `$.")
            raise InputError(f"{place.rstrip('`')}: {reason}" if place else reason) from None

    @property
    def window_ms(self) -> int:
        return parse_duration(self.window, "window")

    @property
    def grace_ms(self) -> int:
        return parse_duration(self.grace, "grace")

    @property
    def clock_skew_ms(self) -> int:
        """How long before its impression a conversion may be dated."""
        if self.clock_skew is None:
            return min(self.grace_ms, _USUAL_CLOCK_SKEW_MS)
        return parse_duration(self.clock_skew, "clock_skew")

    def min_duration_ms(self, *, live: bool) -> int:
        """How long the trials must cover before there is a verdict. A table has a minimum only if the file sets one."""
        if self.min_duration is None:
            return _WEEK_MS if live else 0
        return parse_duration(self.min_duration, "min_duration")

    @property
    def future_ms(self) -> int:
        """How far ahead of Kafka's clock an event may be dated."""
        return max(self.grace_ms, self.clock_skew_ms)

    @property
    def control_layout(self) -> Layout | None:
        """Today's page: `control`, or else the holdout's layout."""
        return self.control or (self.holdout.layout if self.holdout else None)

    @property
    def other_metrics(self) -> tuple[str, ...]:
        """Its signals and guardrails. The goal's metric is among them only if it has a guardrail."""
        return tuple(dict.fromkeys([*self.goal.signals, *self.guardrails]))

    @property
    def listed_context(self) -> dict[str, list[str]]:
        """The context keys that are neither "number" nor "text"."""
        return {key: values for key, values in self.context.items() if not isinstance(values, str)}

    def without(self, gone: Set[tuple[str, str]], holdout: Holdout | None) -> "Experiment":
        """With these slots' variants and their rules taken out, and this holdout. Raises InputError."""
        slots = {slot: [name for name in names if (slot, name) not in gone] for slot, names in self.slots.items()}
        forbid = [rule for rule in self.forbid if gone.isdisjoint(rule.items())]
        return msgspec.structs.replace(self, slots=slots, forbid=forbid, holdout=holdout)

    def can_withdraw(self, slot: str, variant: str) -> bool:
        """Whether it is one of the variants, and not the control's."""
        return variant in self.slots.get(slot, ()) and (self.control_layout or {}).get(slot) != variant

    def forbids(self, layout: Mapping[str, str]) -> bool:
        return any(rule.items() <= layout.items() for rule in self.forbid)

    def check_layout(self, layout: Mapping[str, str], place: str) -> None:
        """Raises InputError unless this is a whole layout that may be served."""
        self.check_choices(layout, place)
        for slot in self.slots:
            if slot not in layout:
                raise InputError(f"{place}: slot {slot!r} is missing; give a variant for every slot")
        if self.forbids(layout):
            raise InputError(f"{place}: a forbid rule bans this layout; choose another or drop the rule")

    def check_share(self, share: float) -> None:
        """Raises InputError unless this share of the visitors could take part."""
        if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share <= 1:
            raise InputError("share: must be a number from 0 to 1; write 10% as 0.1")
        if share < 1 and self.control_layout is None:
            raise InputError(
                "control: missing; visitors outside the share see today's page, so give its variant for each slot"
            )

    def __post_init__(self) -> None:
        if not is_name(self.name):
            raise InputError(f"name: {self.name!r} must be 1 to 100 letters, digits, '_', '.' or '-'")
        if not 0 < self.window_ms <= MAX_WINDOW_MS:
            raise InputError("window: must be longer than zero and at most 90d")
        for key, duration_ms in (
            ("grace", self.grace_ms),
            ("clock_skew", self.clock_skew_ms),
            ("min_duration", self.min_duration_ms(live=True)),
        ):
            if duration_ms > MAX_WINDOW_MS:
                raise InputError(f"{key}: must be at most 90d")
        if not 0 <= self.expect_unmatched < 1:
            raise InputError("expect_unmatched: must be a share of the conversions, from 0 to below 1, such as 0.3")
        if not self.slots:
            raise InputError('slots: there are none; add one, such as title = ["plain", "urgent"]')
        _check_names("slots", self.slots, MAX_SLOTS)
        for key, kind in self.context.items():
            if isinstance(kind, str) and kind not in ("number", "text"):
                raise not_declared(key)
        listed = self.listed_context
        _check_names("context", {key: listed.get(key, [key]) for key in self.context}, MAX_CONTEXT_KEYS)
        for key in self.context.keys() & self.slots.keys():
            raise InputError(f"context.{key}: a slot has the same name; rename one of them")
        values = sum(len(listed[key]) if key in listed else LEAST_BINS for key in self.context)
        ModelSize([len(names) for names in self.slots.values()], values, self.model.interactions, self.goal).check()
        self._check_rules()
        check_metrics(self.goal, self.guardrails)
        if self.goal.signals and self.model.preset == "paper":
            raise InputError('goal.signals: the preset "paper" cannot learn from them; remove them or model.preset')
        if self.guardrails and self.control_layout is None:
            raise InputError(
                "control: missing; guardrails compare with today's page, so give its variant for each slot"
            )
        self.check_share(self.share)
        if len(msgspec.msgpack.encode(self)) > MAX_DEFINITION_BYTES:
            raise InputError(f"slots: names and rules take over {MAX_DEFINITION_BYTES:,} bytes; shorten them")

    def _check_rules(self) -> None:
        if len(self.forbid) > MAX_RULES:
            raise InputError(f"forbid: {len(self.forbid):,} rules; keep to {MAX_RULES:,}")
        for index, rule in enumerate(self.forbid):
            if not rule:
                raise InputError(f"forbid[{index}]: an empty rule bans every layout; name a slot or remove it")
            self.check_choices(rule, f"forbid[{index}]")
        if self.control is not None:
            self.check_layout(self.control, "control")
        if self.holdout is not None:
            if not 0 <= self.holdout.share < 1:
                raise InputError("holdout.share: must be at least 0 and below 1; write 5% as 0.05")
            if self.holdout.layout is not None:
                self.check_layout(self.holdout.layout, "holdout.layout")

    def check_choices(self, choices: Mapping[str, str], place: str) -> None:
        """Raises InputError unless each is a slot with one of its variants."""
        for slot, variant in choices.items():
            if slot not in self.slots:
                raise InputError(f"{place}: {slot!r} is not a slot; {suggest(slot, self.slots)}")
            if variant not in self.slots[slot]:
                hint = suggest(str(variant), self.slots[slot])
                raise InputError(f"{place}.{slot}: {variant!r} is not a variant; {hint}")


def _check_names(table: str, columns: Mapping[str, Sequence[str]], most: int) -> None:
    if len(columns) > most:
        raise InputError(f"{table}: {len(columns)} entries; keep to {most}")
    for column, names in columns.items():
        place = f"{table}.{column if column.isprintable() else repr(column)}"
        if not 1 <= len(names) <= MAX_VALUES:
            raise InputError(f"{place}: has {len(names) or 'no'} names; list 1 to {MAX_VALUES:,}, or remove it")
        for name in (column, *names):
            if not is_printable_name(name):
                raise InputError(f"{place}: {name[:40]!r} must be 1 to {MAX_NAME} characters, none a control character")
        name, copies = Counter(names).most_common(1)[0]
        if copies > 1:
            raise InputError(f"{place}: {name!r} is repeated; remove the copy")

"""Reads ids, amounts and times as shops write them. Errors never quote the value, which may be personal."""

import math
import re
from datetime import datetime, tzinfo
from decimal import Decimal
from uuid import UUID

from stream.events import wire
from stream.events.ids import PLACEHOLDERS
from stream.events.wire import BadEvent

UNITS_MS = {"s": Decimal(1000), "ms": Decimal(1), "us": Decimal("0.001"), "ns": Decimal("0.000001")}

_NUMBER = re.compile(r"\s*[+-]?([0-9]{1,40}(\.[0-9]{0,40})?|\.[0-9]{1,40})([eE][+-]?[0-9]{1,3})?\s*")
_DATE_LENGTH = len("2027-01-31")


class UnsetNumber(int):
    """Protobuf's 0, which is also how it writes a number that was never set. It is an amount, but no id and no time."""


def as_text(value: object) -> str | None:
    """The one spelling of a plain value, so that 7, 7.0 and "7" are equal. None for anything else."""
    if type(value) is str:
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else repr(value)
    return str(value) if isinstance(value, int | Decimal | UUID) else None


def is_blank(value: object) -> bool:
    """Whether it is what a program writes where it has no id, amount or time."""
    return value in PLACEHOLDERS if type(value) is str else value is False or value == {} or value == []


def is_unset(value: object) -> bool:
    return is_blank(value) or type(value) is UnsetNumber


def read_text(value: object, field: str) -> str:
    if (text := as_text(value)) is None:
        raise BadEvent("invalid_field", f"{field}: not text or a number")
    if len(text) > wire.MAX_ID_LENGTH:
        raise BadEvent("invalid_field", f"{field}: longer than {wire.MAX_ID_LENGTH} characters")
    return text


def read_amount(value: object, factor: Decimal) -> float:
    """In decimal arithmetic, so that 1999 cents are 19.99 exactly as if they had been sent so."""
    if (amount := _as_number(value)) is None:
        raise BadEvent("invalid_value", 'value: not a number, nor text such as "1299.50" with no currency or commas')
    if amount < 0 and factor < 0:
        raise BadEvent("invalid_value", "value: already negative, so the negative `factor` would make it a purchase")
    if math.isnan(result := wire.as_value(float(amount * factor))):
        raise BadEvent("invalid_value", f"value: beyond {wire.MAX_VALUE:g}")
    return result


def read_time(value: object, unit: str, zone: tzinfo | None) -> int:
    """Epoch milliseconds. `unit` is for numbers, and `zone` for times that have no offset."""
    if (number := _as_number(value)) is not None:
        for other, size in {unit: UNITS_MS[unit], **UNITS_MS}.items():
            if wire.MIN_TIME_MS <= number * size < wire.MAX_TIME_MS:
                if other != unit:
                    raise BadEvent("invalid_time", f'time: not plausible in {unit}; set time_unit = "{other}"')
                return math.floor(number * size)
        raise BadEvent("invalid_time", "time: not a plausible number")
    if isinstance(value, str) and len(text := value.strip()) > _DATE_LENGTH:
        try:
            value = datetime.fromisoformat(text.upper().replace(" UTC", "Z"))
        except ValueError:
            value = None
    if not isinstance(value, datetime):
        raise BadEvent("invalid_time", "time: not a number, nor text such as 2027-01-31T14:00:00Z")
    if value.tzinfo is None and zone is None:
        raise BadEvent("invalid_time", 'time: has no UTC offset; state its zone, as in time_zone = "UTC"')
    return wire.epoch_ms(value if value.tzinfo else value.replace(tzinfo=zone))


def _as_number(value: object) -> Decimal | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
        return None
    return Decimal(text.strip()) if _NUMBER.fullmatch(text := str(value)) else None

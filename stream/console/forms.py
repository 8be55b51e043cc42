"""What was typed in a form, kept as it was typed so that it can be shown again beside an error."""

import math
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import NamedTuple
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.requests import Request

from stream.errors import InputError

MAX_BODY_BYTES = 2_000_000  # the largest experiment or plan, percent-encoded
MAX_FIELDS = 1_000


class Form:
    """A field may be repeated, as the columns of a table are."""

    def __init__(self, fields: Iterable[tuple[str, str]] = ()) -> None:
        self.fields: dict[str, list[str]] = {}
        for name, text in fields:
            self.fields.setdefault(name, []).append(text)

    @classmethod
    async def posted(cls, request: Request, most_bytes: int = MAX_BODY_BYTES) -> "Form":
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > most_bytes:
                raise HTTPException(413, f"A form may have {most_bytes:,} bytes, and this one has more.")
        try:
            return cls(parse_qsl(body.decode(), keep_blank_values=True, max_num_fields=MAX_FIELDS))
        except ValueError:
            raise HTTPException(400, f"A form must be UTF-8, with at most {MAX_FIELDS:,} fields.") from None

    def __getitem__(self, name: str) -> str:
        return self.fields.get(name, [""])[0]

    def __setitem__(self, name: str, text: str) -> None:
        self.fields[name] = [text]

    def take(self, name: str) -> str:
        """For a button's field, which must not be sent again with the next step."""
        return self.fields.pop(name, [""])[0]

    def rows(self, columns: Iterable[str]) -> list[tuple[str, ...]]:
        return list(zip_longest(*(self.fields.get(name, []) for name in columns), fillvalue=""))

    def set_rows(self, columns: Iterable[str], rows: list[tuple[str, ...]]) -> None:
        for place, name in enumerate(columns):
            self.fields[name] = [row[place] for row in rows]

    def share(self, name: str) -> float:
        """From a field in percent. Raises InputError."""
        try:
            percent = float(self[name].strip().removesuffix("%"))
        except ValueError:
            percent = math.nan
        if not 0 <= percent <= 100:
            raise InputError(f"{name}: must be a percentage from 0 to 100")
        return float(f"{percent / 100:.12g}")


class FormError(NamedTuple):
    """Why a form was refused, and the id of the field beside which that is shown. With no field it is shown on top."""

    text: str
    field: str = ""

    @classmethod
    def of(cls, message: str, fields: Mapping[str, str]) -> "FormError":
        """An InputError starts with its place, such as "slots.title:". `fields` has the field's id for each place."""
        for place in sorted(fields, key=len, reverse=True):
            if message.startswith(f"{place}: "):
                return cls(sentence(message.removeprefix(f"{place}: ")), fields[place])
            if message.startswith((f"{place}.", f"{place}[")):
                return cls(message, fields[place])
        return cls(message if ": " in message[:40] else sentence(message))


def in_percent(share: float) -> str:
    return f"{100 * share:.10g}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + "." * (not text.endswith((".", "?")))

"""Who may call the worker."""

import hmac
import re

from stream.errors import InputError
from stream.listening import is_local
from stream.worker.http import Refusal


class Guard:
    """With a key, callers must show it. With none the worker is on loopback, and must keep web pages out."""

    def __init__(self, api_key: str | None, host: str) -> None:
        if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
            raise InputError("API key: must be one word of printable ASCII; `openssl rand -hex 32` makes one")
        self._key = api_key.encode() if api_key else None
        self._host = host.lower().encode()

    def check(self, headers: dict[bytes, bytes], *, public: bool) -> None:
        """Raises Refusal. A public route needs no key."""
        if self._key is None:
            # A browser sends Origin with every POST, but a page can GET without it.
            if b"origin" in headers or not is_local(headers.get(b"host", b"localhost"), self._host):
                raise Refusal(403, "with no API key this worker answers only local programs; set MVT_API_KEY")
        elif not public:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            offers = (token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
            if not (hmac.compare_digest(offers[0], self._key) | hmac.compare_digest(offers[1], self._key)):
                message = "the API key is missing or wrong; send it as a bearer token or in X-API-Key"
                raise Refusal(401, message, ((b"www-authenticate", b"Bearer"),))

"""Who may use the console, and what another site can make a browser do with it: nothing."""

import hmac
import re
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from stream.errors import InputError
from stream.listening import is_local

COOKIE = "mvt_console"
SESSION_SECONDS = 12 * 3600
SHORTEST_KEY = 16
LONGEST_NAME = 60

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with "no-referrer", the console's own forms would send no Origin
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class Access:
    """With a key, people sign in. With none the console is on loopback, and whoever is at the machine may use it."""

    def __init__(self, host: str, key: str | None, *, read_only: bool) -> None:
        if key is not None and not re.fullmatch(rf"[!-~]{{{SHORTEST_KEY},}}", key):
            raise InputError(
                f"console key: must be one word of at least {SHORTEST_KEY} printable ASCII characters; "
                "`openssl rand -hex 32` makes one"
            )
        self.read_only, self.has_key = read_only, key is not None
        self._host, self._key = host.lower().encode(), (key or "").encode()

    def check_source(self, request: Request) -> None:
        """Raises HTTPException if another site is behind the request. It may only link to a page."""
        headers = request.headers
        host, site = headers.get("host", ""), headers.get("sec-fetch-site")
        if not self.has_key and not is_local(host.encode(), self._host):
            raise HTTPException(403, "With no key, the console answers only as localhost. Set MVT_CONSOLE_KEY.")
        if request.method in ("GET", "HEAD"):
            allowed = site in (None, "none", "same-origin") or headers.get("sec-fetch-dest") == "document"
        else:  # browsers send Sec-Fetch-Site only to HTTPS and loopback, and Origin with every POST
            allowed = site == "same-origin" if site else headers.get("origin") in (f"http://{host}", f"https://{host}")
        if not allowed:
            raise HTTPException(403, "This request did not come from the console's own pages, so it was refused.")

    def user(self, request: Request) -> str | None:
        """The name that was given at sign-in, or "" if none is needed. None if the caller has yet to sign in."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if not self.has_key or (scheme.lower() == "bearer" and self.is_key(token)):
            return ""
        session, _, signature = request.cookies.get(COOKIE, "").rpartition(".")
        if not hmac.compare_digest(signature.encode(), self._signature(session).encode()):
            return None
        ends, _, name = session.partition(".")
        return urlsafe_b64decode(name + "==").decode() if time.time() < int(ends) else None

    def is_key(self, offered: str) -> bool:
        return self.has_key and hmac.compare_digest(offered.strip().encode(), self._key)

    def session(self, name: str) -> str:
        """A cookie's value. The console stores nothing, so it outlives a restart, and a new key ends it."""
        session = f"{int(time.time()) + SESSION_SECONDS}.{urlsafe_b64encode(name.encode()).decode().rstrip('=')}"
        return f"{session}.{self._signature(session)}"

    def _signature(self, session: str) -> str:
        return hmac.new(self._key, f"console session {session}".encode(), "sha256").hexdigest()


def is_over_tls(request: Request) -> bool:
    """Of a POST. The console itself speaks plain HTTP, so this is what the browser sees of a proxy before it."""
    return urlsplit(request.headers.get("origin", "")).scheme == "https"

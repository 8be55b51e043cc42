"""The console's style sheets, script and icon."""

from functools import cache
from importlib.resources import files

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from xxhash import xxh3_64_hexdigest

_FILES = {
    "style.css": ("stream.report", "style.css", "text/css"),
    "console.css": ("stream.console", "static/console.css", "text/css"),
    "console.js": ("stream.console", "static/console.js", "text/javascript"),
    "icon.svg": ("stream.console", "static/icon.svg", "image/svg+xml"),
}
PATHS = [f"/static/{name}" for name in _FILES]


@cache
def address(name: str) -> str:
    """It changes with the file, so browsers may keep what they fetched from it."""
    return f"/static/{name}?v={xxh3_64_hexdigest(_content(name))}"


async def serve(request: Request) -> Response:
    if (name := request.path_params["name"]) not in _FILES:
        raise HTTPException(404)
    return Response(_content(name), 200, {"Cache-Control": "max-age=86400, immutable"}, _FILES[name][2])


@cache
def _content(name: str) -> bytes:
    package, file, _ = _FILES[name]
    return files(package).joinpath(file).read_bytes()

"""The console's routes, and the checks that every request passes first."""

from collections.abc import Awaitable, Callable
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stream.console import assets
from stream.console.access import COOKIE, HEADERS, LONGEST_NAME, SESSION_SECONDS, is_over_tls
from stream.console.changes import FormHandlers
from stream.console.forms import Form, FormError
from stream.console.pages import Pages, json_response

_PUBLIC = {"/healthz", "/sign-in", *assets.PATHS}
_SIGN_IN_BYTES = 10_000
_BOTH = ["GET", "POST"]


def make_app(pages: Pages) -> ASGIApp:
    access, changes = pages.access, FormHandlers(pages)

    def changing(step: Callable[[Request, Form | None], Response]) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            if access.read_only:
                raise HTTPException(403, "This console is read-only.")
            form = await Form.posted(request) if request.method == "POST" else None
            return await run_in_threadpool(step, request, form)

        return endpoint

    async def sign_in(request: Request) -> Response:
        if request.method != "POST" or not access.has_key:
            return RedirectResponse("/", 303)
        form = await Form.posted(request, _SIGN_IN_BYTES)
        name = form["name"].strip()
        if not (0 < len(name) <= LONGEST_NAME and name.isprintable()):
            problem = FormError(f"Give your name, in at most {LONGEST_NAME} characters.", "name")
        elif not access.is_key(form["key"]):
            problem = FormError("That is not this console's key.", "key")
        else:  # only ever to a page of the console
            response = RedirectResponse("/" + quote(form["next"].lstrip("/")), 303)
            session = access.session(name)
            response.set_cookie(COOKIE, session, SESSION_SECONDS, secure=is_over_tls(request), httponly=True)
            return response
        return pages.render(request, "sign-in.html", 401, form=form, problem=problem)

    async def sign_out(request: Request) -> Response:
        response = RedirectResponse("/", 303)
        response.delete_cookie(COOKIE)
        return response

    async def healthz(request: Request) -> Response:
        return PlainTextResponse("ok\n")

    def refusal(request: Request, error: Exception) -> Response:
        """Also of a fault in the console, which the server logs."""
        error = error if isinstance(error, HTTPException) else HTTPException(500, "The console failed; see its log.")
        status, why = error.status_code, error.detail
        if request.scope["path"].startswith("/api/"):
            response = json_response({"error": why}, status)
        elif status == 401 and request.method == "GET":
            response = pages.render(request, "sign-in.html", status, form=Form([("next", request.scope["path"])]))
        else:
            response = pages.render(request, "refusal.html", status, why=why, code=status)
        response.headers.update(error.headers or {})
        return response

    routes = [
        Route("/", pages.experiments),
        Route("/new", changing(changes.edit), methods=_BOTH),
        Route("/experiments/{name}", pages.experiment),
        Route("/experiments/{name}/edit", changing(changes.edit), methods=_BOTH),
        Route("/experiments/{name}/do/{control}", changing(changes.control), methods=_BOTH),
        Route("/experiments/{name}/{tab}", pages.experiment),
        Route("/api/experiments", pages.experiments_json),
        Route("/api/experiments/{name}", pages.experiment_json),
        Route("/sign-in", sign_in, methods=_BOTH),
        Route("/sign-out", sign_out, methods=["POST"]),
        Route("/healthz", healthz),
        Route("/static/{name}", assets.serve),
    ]
    app = Starlette(
        routes=routes,
        middleware=[Middleware(GZipMiddleware, compresslevel=1)],  # an open page is fetched every two seconds
        exception_handlers={HTTPException: refusal, Exception: refusal},
    )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
                MutableHeaders(scope=message).setdefault("Cache-Control", "no-store")
            await send(message)

        request = Request(scope)
        answer: ASGIApp = app
        try:
            access.check_source(request)
            scope["user"] = access.user(request)
            if scope["user"] is None and scope["path"] not in _PUBLIC:
                why = (
                    "You are not signed in. Sign in from another tab and try again, or send the key as a bearer token."
                )
                raise HTTPException(401, why, {"WWW-Authenticate": "Bearer"})
        except HTTPException as error:
            answer = refusal(request, error)
        await answer(scope, receive, send_with_headers)

    return guarded

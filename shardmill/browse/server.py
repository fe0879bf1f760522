"""Serve the pages on this machine alone.

A dataset's records are strangers' web pages. So the templates escape all text, the browser is told to run and fetch
nothing, and a request is answered only under this machine's own name, which keeps other sites from reading the pages.
"""

import socket
from collections.abc import Awaitable, Callable
from importlib.resources import files

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.trustedhost import TrustedHostMiddleware

from shardmill.browse.pages import Pages
from shardmill.browse.rendering import render
from shardmill.errors import ShardmillError, UsageError
from shardmill.explore.version import Version

_HOST = "127.0.0.1"
_USUAL_PORT = 8788
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


def listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((_HOST, _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return listen(0)
        raise UsageError(f"can't listen on port {port}: {error.strerror}. Pass another --port.") from None


def serve(version: Version, listener: socket.socket) -> None:
    config = uvicorn.Config(make_app(version), log_level="warning", lifespan="off", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([listener])


def make_app(version: Version) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for path, page in Pages(version).routes().items():
        app.add_api_route(path, page)
    style = files("shardmill.browse").joinpath("templates/style.css").read_bytes()
    app.add_api_route("/style.css", lambda: Response(style, media_type="text/css"))

    def show_error(request: Request, error: Exception) -> Response:
        is_ours = isinstance(error, ShardmillError)
        message = str(error) if is_ours else "This address names no page, or has a value that doesn't fit it."
        status = 500 if is_ours and not isinstance(error, UsageError) else getattr(error, "status_code", 400)
        return render("error.html", {"version": version, "message": message}, status)

    for kind in (ShardmillError, RequestValidationError, 404):
        app.add_exception_handler(kind, show_error)

    @app.middleware("http")
    async def add_headers(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        response = await answer(request)
        response.headers.update(_HEADERS)
        return response

    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[_HOST, "localhost"])
    return app

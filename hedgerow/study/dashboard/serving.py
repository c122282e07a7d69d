"""The page's server. It only reads, listens on loopback, and answers nobody who lacks its token."""

import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
import uvicorn
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from hedgerow.common.errors import HedgerowError, InputError
from hedgerow.common.text import printable

from .view import NoSuchClientError, View

HOST = "127.0.0.1"
# Any other name means that some site has pointed its own at this machine.
_OWN_NAMES = (HOST, "localhost", "[::1]")
_HEADERS = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer", "X-Content-Type-Options": "nosniff"}
_POLICY = (
    "default-src 'none'; style-src 'nonce-{0}'; script-src 'nonce-{0}'; connect-src 'self'; img-src data:; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


class Page:
    """An ASGI application."""

    def __init__(self, view: View) -> None:
        self.view, self.token, self._lock = view, secrets.token_urlsafe(24), threading.Lock()
        templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
        templates.filters |= {"printable": lambda cell: printable(str(cell or "")), "kind": lambda p: type(p).__name__}
        self._template = templates.get_template("page.html")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._admits(request := Request(scope)):
            response = await run_in_threadpool(self._answer, dict(request.query_params))
        else:
            response = PlainTextResponse("Open the address that `hedgerow dashboard` printed.\n", 403)
        response.headers.update(_HEADERS)
        await response(scope, receive, send)

    def _admits(self, request: Request) -> bool:
        host, given = request.headers.get("host", ""), request.query_params.get("token", "")
        return (
            secrets.compare_digest(given.encode(), self.token.encode())
            and (host in _OWN_NAMES or host.rpartition(":")[0] in _OWN_NAMES)
            and request.method in ("GET", "HEAD")
            and request.scope["path"] == "/"
        )

    def _answer(self, query: dict[str, str]) -> Response:
        try:
            client, page = (int(query[key]) if key in query else None for key in ("client", "page"))
        except ValueError:
            return PlainTextResponse("The client and the page must be numbers.\n", 400)
        nonce = secrets.token_urlsafe(16)
        try:
            with self._lock:
                text = self.render(client, query.get("search", ""), max(page or 1, 1), nonce)
        except NoSuchClientError as error:
            return PlainTextResponse(f"{error}\n", 404)
        except (HedgerowError, OSError, KeyError, TypeError, AttributeError) as error:
            return PlainTextResponse(f"The run cannot be read: {error}\n", 503)
        return HTMLResponse(text, headers={"Content-Security-Policy": _POLICY.format(nonce)})

    def render(self, client: int | None = None, search: str = "", page: int = 1, nonce: str = "") -> str:
        view = self.view
        document = view.overview(search, page) if client is None else view.client(client)

        def link(**query: Any) -> str:
            return "?" + urlencode({"token": self.token} | query)

        shown = {"client": client, "search": search, "page": min(page, view.pages), "pages": view.pages}
        return self._template.render(
            vars(document) | shown, banner=view.banner(), link=link, token=self.token, nonce=nonce
        )


def serve(view: View, port: int, announce: Callable[[str], None]) -> None:
    """Until the process is interrupted."""
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise InputError(f"cannot listen on {HOST}:{port}: {error.strerror}; choose another --port") from error
    page = Page(view)
    # The access log would hold the token.
    quiet: dict[str, Any] = {"access_log": False, "log_level": "error", "server_header": False}
    config = uvicorn.Config(page, lifespan="off", ws="none", proxy_headers=False, timeout_graceful_shutdown=1, **quiet)
    announce(f"http://{HOST}:{listener.getsockname()[1]}/?token={page.token}")
    with listener, suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])

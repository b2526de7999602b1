"""What our two servers have in common."""

import contextlib
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse

from dre_jax.errors import UserError

PAGES = Path(__file__).with_name("pages")
LOCAL = "127.0.0.1"
HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data: blob:; "
    "style-src 'self' 'unsafe-inline'; frame-ancestors 'none'",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
LOCAL_NAMES = (LOCAL, "localhost", "::1")


def failure(status: int, cause: str, **headers: str) -> JSONResponse:
    return JSONResponse({"error": cause}, status, headers)


def refusal(request: Request, token: str | None, is_local: bool) -> JSONResponse | None:
    """Another site's page must not reach a local server, by its own address or through a name."""
    origin = request.headers.get("origin")
    host = request.headers.get("host", "")
    if is_local and request.url.hostname not in LOCAL_NAMES:
        return failure(403, "This server answers only at 127.0.0.1 and localhost.")
    if origin and origin.partition("://")[2] != host:
        return failure(403, "Requests from other origins are refused.")
    bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
    given = request.query_params.get("token") or bearer
    if token and not secrets.compare_digest(given.encode(), token.encode()):
        return failure(401, "The token is missing or wrong. Use the address that was printed.")
    return None


def listening(host: str, port: int) -> socket.socket:
    """Port 0 is any that is free."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=512)
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {error}. Try another --port."
        ) from None


def run(app: Callable[..., Any], place: socket.socket) -> None:
    """Until a signal, after which open requests finish."""
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=30)
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([place])

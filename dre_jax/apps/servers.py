"""What our two servers have in common."""

import asyncio
import contextlib
import re
import secrets
import socket
from pathlib import Path
from typing import Any

import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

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
_LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
HEADER_SECONDS = 10


def failure(status: int, cause: str, **headers: str) -> JSONResponse:
    return JSONResponse({"error": cause}, status, headers)


def is_foreign(request: Request) -> bool:
    """Whether another site's page may have sent it, by our address or through a name of its own."""
    host = request.headers.get("host", "")
    origin = request.headers.get("origin", f"http://{host}")
    # A proxy changes the Host, but the browser's own word on the origin stays.
    is_own = request.headers.get("sec-fetch-site") == "same-origin"
    return not (_LOCAL_HOST.fullmatch(host) and (is_own or origin.partition("://")[2] == host))


def lacks_token(request: Request, token: str) -> bool:
    bearer = re.sub("(?i)^bearer +", "", request.headers.get("authorization", ""))
    given = request.query_params.get("token") or bearer
    return not secrets.compare_digest(given.encode(), token.encode())


def refusal(request: Request, token: str | None) -> JSONResponse | None:
    """A token admits from anywhere. Without one, only this machine's own pages and programs are."""
    if token and lacks_token(request, token):
        return failure(401, "The token is missing or wrong. Use the address that was printed.")
    if not token and is_foreign(request):
        return failure(403, "Without --token, this server answers only at 127.0.0.1 and localhost.")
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


class _TimedHeaders(H11Protocol):
    """Uvicorn would wait for ever for the end of a request's headers."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_headers()

    def on_response_complete(self) -> None:
        self._await_headers()
        super().on_response_complete()

    def _await_headers(self) -> None:
        last = self.cycle

        def close_if_idle() -> None:
            if self.cycle is last:
                self.transport.close()

        self.loop.call_later(HEADER_SECONDS, close_if_idle)


def _lingering(app: ASGIApp) -> ASGIApp:
    """An early answer is sent at once, but ends only when the request has.

    Closing on an unread body would reset the connection, and the sender would not see the answer.
    """

    async def lingering(scope: Scope, receive: Receive, send: Send) -> None:
        is_read = False

        async def received() -> Message:
            nonlocal is_read
            message = await receive()
            is_read = not message.get("more_body")
            return message

        async def sent(message: Message) -> None:
            if message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(HEADER_SECONDS):
                        while not is_read:
                            await received()
                message = {**message, "body": b""}
            await send(message)

        await app(scope, received, sent)

    return lingering


def run(app: Any, place: socket.socket) -> None:
    """Until a signal or ``app.state.server.should_exit``, after which open requests finish."""
    config = uvicorn.Config(
        _lingering(app), http=_TimedHeaders, log_config=None, timeout_graceful_shutdown=30
    )
    app.state.server = uvicorn.Server(config)
    with contextlib.suppress(KeyboardInterrupt):
        app.state.server.run([place])

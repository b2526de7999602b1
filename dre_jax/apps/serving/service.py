"""``dre-jax serve``: an HTTP service with a page."""

import asyncio
import collections
import contextlib
import functools
import secrets
import tempfile
import urllib.parse
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import FastAPI, Request
from fastapi.responses import FileResponse, JSONResponse, Response
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from dre_jax import terminal, xla
from dre_jax.apps import servers
from dre_jax.apps.serving.site import answer, description
from dre_jax.calibration.stage import Answers
from dre_jax.data.decoding.formats import UnreadableImage, read_header
from dre_jax.data.decoding.images import ImageForm, read_image
from dre_jax.errors import TrainingError, UserError, byte_size
from dre_jax.files import to_plain
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.prediction import Prediction
from dre_jax.version import __version__

_RECENT = 1000
MOST_BYTES = 30_000_000
MOST_PIXELS = 64_000_000
MOST_OPEN = 64
_UPLOAD_SECONDS = 60
_DECODERS = 2
# By address. They hold nothing of the model, and so need no token.
_FILES = {
    "/": "predict.html",
    "/backend.js": "service.js",
    "/predict.js": "predict.js",
    "/table.js": "table.js",
    "/style.css": "style.css",
}
_BODY = {
    "requestBody": {
        "required": True,
        "content": {"image/*": {"schema": {"type": "string", "format": "binary"}}},
    }
}
_AS_BYTES = "Send the image's bytes as the body, as with curl --data-binary @photo.jpg."
_CAUSES = {
    400: "No image",
    401: "No token",
    413: "Too large",
    503: "Overloaded, or still warming up",
}


class Batcher:
    """No image waits for company: a batch is whatever arrived while the last one ran."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble = ensemble
        self.is_warm = False
        self._waiting: asyncio.Queue[tuple[np.ndarray, asyncio.Future[Any]]] = asyncio.Queue()
        self._recent: collections.deque[Answers] = collections.deque(maxlen=_RECENT)

    async def answer(self, image: np.ndarray) -> dict[str, Any]:
        future = asyncio.get_running_loop().create_future()
        self._waiting.put_nowait((image, future))
        return await future

    async def work(self) -> None:
        network = self.ensemble.network
        size = self.ensemble.network.batch_size
        for power in range(size.bit_length()):  # Batches are padded to these sizes.
            blank = np.zeros((1 << power, *network.preprocess.image_shape), np.uint8)
            await asyncio.to_thread(self._answers, blank)
        self._recent.clear()
        self.is_warm = True
        while True:
            batch = [await self._waiting.get()]
            batch += [
                self._waiting.get_nowait() for _ in range(min(size - 1, self._waiting.qsize()))
            ]
            await self._serve(*zip(*batch, strict=True))

    def health(self) -> dict[str, Any]:
        decision = self.ensemble.targets[0].decision
        if decision.detector is None:
            return {}
        seen = Answers.joined(
            list(self._recent) or [Answers(np.zeros((0, 0)), unknown=np.zeros(0))]
        )
        recent = {"images": len(seen.unknown), "unknown": int(seen.unknown.sum())}
        return {
            "recent": recent | {"usual_share": decision.detector.false_alarms},
            "drift": to_plain(decision.drift_of(seen.drift_scores)),
            "warning": decision.warning(seen.unknown, seen.drift_scores),
        }

    async def _serve(self, images: Any, futures: Any) -> None:
        try:
            answers = await asyncio.to_thread(self._answers, np.stack(images))
        except Exception as error:  # It fails these requests, and the service goes on.
            for future in (each for each in futures if not each.done()):
                future.set_exception(error)
            return
        for future, each in zip(futures, answers, strict=True):
            if not future.done():
                future.set_result(each)

    @xla.in_32_bits
    def _answers(self, images: np.ndarray) -> list[dict[str, Any]]:
        targets = self.ensemble.targets
        asked = self.ensemble.checked_queries()
        ((names, each),) = self.ensemble.answers(images, asked=asked)
        self._recent.extend(each[0].take([row]) for row in range(len(images)))  # type: ignore[arg-type]
        found = [*map(functools.partial(Prediction.of, names), each, targets, asked)]
        return [answer(targets, found, row) for row in range(len(images))]


class Answer(BaseModel):
    """With several targets, each field but the detector's is an object with one value for each."""

    decision: str | dict[str, str]
    label: str | dict[str, str]
    confidence: float | dict[str, float]
    unknown: bool | None
    unknown_score: float | None = None
    probs: dict[str, float] | dict[str, dict[str, float]]
    unsure: bool | dict[str, bool] | None = None
    flagged: bool | dict[str, bool] | None = None
    likeliest: str | dict[str, str] | None = None


class _Refused(Exception):
    """With a status and its cause."""


def serve(
    ensemble: Ensemble, title: str, host: str, port: int, token: str | None, is_public: bool
) -> None:
    """Beyond this machine it makes up a token, unless it is given one or ``is_public``."""
    place = servers.listening(host, port)
    if token and is_public:
        raise UserError("--public serves everyone, and so cannot be combined with a token.")
    if not (token or is_public or host in servers.LOCAL_NAMES):
        token = secrets.token_urlsafe(16)
    name = f"[{host}]" if ":" in host else host.replace("0.0.0.0", servers.LOCAL)
    address = f"http://{name}:{place.getsockname()[1]}/"
    query = f"?token={urllib.parse.quote(token, safe='')}" if token else ""
    terminal.say(f"Serving {title} at {address}{query}")
    terminal.say(f"Try: curl --data-binary @photo.jpg '{address}predict{query}'")
    app = make_app(ensemble, title, token, is_public)
    servers.run(app, place)
    if hasattr(app.state, "failure"):
        raise TrainingError(f"The model cannot run: {app.state.failure}")


def make_app(
    ensemble: Ensemble, title: str, token: str | None = None, is_public: bool = False
) -> FastAPI:
    batcher = Batcher(ensemble)
    decoders = ThreadPoolExecutor(_DECODERS)
    room = asyncio.Semaphore(MOST_OPEN)

    def stop_if_failed(worker: "asyncio.Task[None]") -> None:
        if not worker.cancelled():
            app.state.failure = worker.exception()
            app.state.server.should_exit = True

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker = asyncio.create_task(batcher.work())
        worker.add_done_callback(stop_if_failed)
        yield
        worker.cancel()

    # The pages that FastAPI offers for the description would load scripts from elsewhere.
    app = FastAPI(
        title=title, version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None
    )

    @app.middleware("http")
    async def guard(request: Request, answer: Any) -> Response:
        # The path by which the router chooses, which no header can change.
        is_open = is_public or request.scope["path"] in (*_FILES, "/health")
        response = (not is_open and servers.refusal(request, token)) or await answer(request)
        response.headers.update(servers.HEADERS)
        return response

    for address, name in _FILES.items():
        app.get(address, include_in_schema=False)(_file(servers.PAGES / name))

    @app.get("/model.json")
    async def model() -> dict[str, Any]:
        """The targets with their classes, and how images are read."""
        return description(ensemble, title)

    @app.get("/health", responses={503: {"description": "Still warming up"}})
    async def health(request: Request) -> JSONResponse:
        """With the token, if there is one, also whether recent images were unknown or drifted."""
        drift = {} if not is_public and servers.refusal(request, token) else batcher.health()
        status = {"status": "ok" if batcher.is_warm else "warming up"}
        return JSONResponse(status | drift, 200 if batcher.is_warm else 503)

    @app.post(
        "/predict",
        response_model=Answer,
        openapi_extra=_BODY,
        responses={s: {"description": c} for s, c in _CAUSES.items()},
    )
    async def predict(request: Request) -> Response:
        """The body is one image file's bytes."""
        if room.locked() or not batcher.is_warm:
            cause = (
                "The service is overloaded." if batcher.is_warm else "The service is warming up."
            )
            return servers.failure(503, f"{cause} Try again shortly.", **{"retry-after": "1"})
        async with room:
            try:
                image = await _received(request, ensemble.network.preprocess.form, decoders)
            except _Refused as refusal:
                return servers.failure(*refusal.args)
            return JSONResponse(await batcher.answer(image))

    return app


def _file(path: Path) -> Callable[[], FileResponse]:
    kind = "text/javascript" if path.suffix == ".js" else None
    return lambda: FileResponse(path, media_type=kind)


async def _received(request: Request, form: ImageForm, decoders: ThreadPoolExecutor) -> np.ndarray:
    """Through a file, so that it takes no memory and is read exactly as `predict` reads it."""
    too_large = _Refused(413, f"The file is over the limit of {byte_size(MOST_BYTES)}.")
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise _Refused(415, _AS_BYTES)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "image")).open("wb") as file:
            try:
                async with asyncio.timeout(_UPLOAD_SECONDS):
                    async for chunk in request.stream():
                        if file.write(chunk) and file.tell() > MOST_BYTES:
                            raise too_large
            except (TimeoutError, ClientDisconnect):
                raise _Refused(408, "The upload was not finished in time.") from None
        return await asyncio.get_running_loop().run_in_executor(decoders, _decoded, str(path), form)


def _decoded(path: str, form: ImageForm) -> np.ndarray:
    try:
        header = read_header(path)
        if header.height * header.width > MOST_PIXELS:
            raise _Refused(413, f"The image has over {MOST_PIXELS // 10**6} megapixels.")
        return read_image(path, form)
    except UnreadableImage as error:
        status = 413 if "the limit" in str(error) else 400
        raise _Refused(
            status,
            f"That cannot be read as an image: {str(error).replace(path, 'it')}. {_AS_BYTES}",
        ) from None

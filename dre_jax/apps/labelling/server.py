"""``dre-jax label``: the page, its few calls, and the data's images."""

import contextlib
import io
import secrets
import threading
import webbrowser
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from fastapi import FastAPI, Request
from fastapi.responses import FileResponse, HTMLResponse, Response
from PIL import Image

from dre_jax import terminal
from dre_jax.apps import servers
from dre_jax.apps.compare import PAGE
from dre_jax.apps.labelling.features import Extractor
from dre_jax.apps.labelling.session import Answer, Session
from dre_jax.apps.labelling.table import Conflict, Decisions
from dre_jax.apps.labelling.tasks import Tasks
from dre_jax.config.fields import read_config
from dre_jax.data.decoding.formats import UnreadableImage
from dre_jax.data.decoding.images import ImageForm, header, read_image
from dre_jax.errors import UserError
from dre_jax.runs.folder import RunFolder

_SIDES = {"small": 256, "medium": 900, "large": 2000}


def label(source: Path, fields: Mapping[str, Any], port: int, workdir: Path, opens: bool) -> None:
    place = servers.listening(servers.LOCAL, port)
    decisions = Decisions(source, read_config(fields).data)
    extractor = Extractor(decisions.paths, fields)
    token = secrets.token_urlsafe(16)
    session = Session(decisions, extractor.width)
    stop = threading.Event()
    failed = list[str]()
    tasks = Tasks(decisions.source, extractor.fields, workdir)

    def extract() -> None:
        # Labelled and unlabelled photos take turns, so that it can soon both learn and ask.
        is_known = np.array([bool(decisions.labels[session.paths[at]]) for at in session.order])
        turns = np.where(is_known, np.cumsum(is_known), np.cumsum(~is_known))
        try:
            for places, features in extractor.blocks(
                session.order[np.argsort(turns, kind="stable")]
            ):
                session.add_features(places, features)
                if stop.is_set():
                    return
        except (UserError, OSError) as error:
            failed.append(f"Looking at the photos has stopped. {error}")

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker = threading.Thread(target=extract, daemon=True)
        worker.start()
        yield
        stop.set()
        tasks.stop()
        worker.join()

    address = f"http://{servers.LOCAL}:{place.getsockname()[1]}/?token={token}"
    terminal.say(f"Decisions go into {decisions.path}\nOpen {address}\nCtrl-C ends it.")
    if opens:
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
    servers.run(make_app(session, tasks, token, failed, lifespan), place)


def make_app(
    session: Session, tasks: Tasks, token: str, failed: list[str], lifespan: Any = None
) -> FastAPI:
    app = FastAPI(openapi_url=None, lifespan=lifespan)

    @app.middleware("http")
    async def guard(request: Request, answer: Any) -> Response:
        if servers.is_foreign(request):
            return servers.failure(403, "This page answers only at 127.0.0.1 and localhost.")
        try:
            response = servers.refusal(request, token) or await answer(request)
        except UserError as error:
            response = servers.failure(409 if isinstance(error, Conflict) else 400, str(error))
        except OSError as error:
            response = servers.failure(503, f"{error}. If a spreadsheet holds the table, close it.")
        response.headers.update(servers.HEADERS)
        return response

    def with_token(page: Path, *endings: str) -> HTMLResponse:
        text = page.read_text(encoding="utf-8")
        for ending in endings:
            text = text.replace(f'{ending}"', f'{ending}?token={token}"')
        return HTMLResponse(text)

    def finished() -> Path:
        run = tasks.last_run
        if run is None:
            raise UserError("No model has been trained yet.")
        return run

    app.get("/")(lambda: with_token(servers.PAGES / "label.html", ".css", ".js"))
    app.get("/style.css")(lambda: FileResponse(servers.PAGES / "style.css"))
    app.get("/label.js")(
        lambda: FileResponse(servers.PAGES / "label.js", media_type="text/javascript")
    )
    app.get("/run/report.html")(lambda: with_token(RunFolder(finished()).report, "/report.html"))
    app.get(f"/run/{PAGE}")(lambda: with_token(finished() / PAGE))
    app.get("/browse")(session.browse)
    app.post("/undo/{step}")(session.undo)
    app.post("/rename")(session.rename)
    app.get("/sure")(session.sure_guesses)
    app.get("/findings")(lambda: session.findings(tasks.findings or ()))

    @app.get("/run/targets/{part}/report.html")
    def target_report(part: int) -> HTMLResponse:
        return with_token(RunFolder(finished(), part).report)

    @app.get("/state")
    def state() -> dict[str, Any]:
        extras = {"table": str(session.decisions.path), "task": tasks.status(), "failed": failed}
        return session.state() | extras

    @app.post("/decide")
    def decide(answers: list[Answer]) -> dict[str, int]:
        return {"undo": session.decide(answers)}

    @app.post("/start/{name}")
    def start(name: Literal["train", "audit"]) -> None:
        tasks.start(name, compares=not session.labels_to_compare())

    @app.get("/photo/{at}/{size}")
    def photo(at: int, size: Literal["small", "medium", "large"]) -> Response:
        content = _jpeg(session.path(at), _SIDES[size])
        return Response(content, media_type="image/jpeg", headers={"cache-control": "max-age=600"})

    return app


def _jpeg(path: str, side: int) -> bytes:
    """As the model reads it, so that any format shows, upright and in sRGB."""
    try:
        height, width, *_ = header(path)
        scale = min(1, side / max(height, width))
        shape = (max(1, round(height * scale)), max(1, round(width * scale)), 3)
        pixels = read_image(path, ImageForm(shape, stretch=True))
    except UnreadableImage as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "jpeg", quality=88)
    return content.getvalue()

"""The service and the static site give `predict`'s answers."""

import asyncio
import functools
import http.server
import io
import shutil
import signal
import socket
import threading
import time

import numpy as np
import onnxruntime
import pytest
import requests
from fastapi.testclient import TestClient
from numpy.testing import assert_allclose
from PIL import Image

import dre_jax
from benchmarks.service import service
from dre_jax import UserError
from dre_jax.apps.serving import service as serving
from dre_jax.apps.serving import site
from dre_jax.apps.serving.service import Batcher
from dre_jax.apps.shrink import shrink
from dre_jax.inference.onnx.ensemble_graph import to_onnx
from tests import published
from tests.helpers import picture, scene, write_image

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="It needs Chromium.")


def png(pixels):
    Image.fromarray(np.squeeze(pixels)).save(content := io.BytesIO(), "png")
    return content.getvalue()


@pytest.fixture(scope="module")
def ruled(finished_run):
    return finished_run[1].with_rule(catch={"3": 0.8}, risk=0.2)


@pytest.fixture(scope="module")
def client(ruled):
    app = serving.make_app(ruled, "digits", token="secret")
    with TestClient(
        app, base_url="http://127.0.0.1:1", headers={"authorization": "Bearer secret"}
    ) as client:
        while client.get("/health").status_code == 503:
            time.sleep(0.05)
        yield client


def test_answers_are_predicts_and_drift_is_seen(client, ruled):
    images = [picture(seed, (20, 30, 3)) for seed in range(30)]
    answers = [client.post("/predict", content=png(each)).json() for each in images]
    with pytest.warns(dre_jax.DreWarning):
        found = ruled.predict(images)
    for field in ("label", "unknown", "unsure", "flagged"):
        assert [each[field] for each in answers] == getattr(found, field).tolist()
    assert_allclose([each["confidence"] for each in answers], found.confidence, atol=1e-5)
    health = client.get("/health").json()
    assert health["recent"]["unknown"] == found.unknown.sum()
    assert "unlike the training images" in health["warning"]
    assert (
        "confidence"
        in client.get("/openapi.json").json()["components"]["schemas"]["Answer"]["required"]
    )


def test_what_is_no_image_or_too_large_is_refused_with_its_cause(client, monkeypatch, tmp_path):
    def refusal(content, **headers):
        response = client.post("/predict", content=content, headers=headers)
        return response.status_code, response.json()["error"]

    image = png(picture(0, (40, 40, 3)))
    for content in (b"", image[:200], str(write_image(tmp_path / "a.png", picture(0))).encode()):
        status, cause = refusal(content)
        assert (status, cause[:31]) == (400, "That cannot be read as an image")
    assert refusal(image, authorization="Bearer wrong")[0] == 401
    assert client.get("/health", headers={"authorization": ""}).json() == {"status": "ok"}
    assert refusal(image, origin="http://elsewhere.test")[0] == 403
    monkeypatch.setattr(serving, "MOST_PIXELS", 1000)
    assert refusal(image)[0] == 413
    monkeypatch.setattr(serving, "MOST_BYTES", 100)
    assert (
        refusal(image)
        == refusal(iter([image]))
        == (413, "The file is over the limit of 100 bytes.")
    )


def test_requests_that_arrive_together_share_a_batch(ruled, monkeypatch):
    batcher, sizes, images = Batcher(ruled), [], [picture(seed, (8, 8, 1)) for seed in range(9)]
    answers = batcher._answers
    monkeypatch.setattr(
        batcher, "_answers", lambda batch: sizes.append(len(batch)) or answers(batch)
    )

    async def together():
        worker = asyncio.create_task(batcher.work())
        found = await asyncio.gather(*map(batcher.answer, images))
        worker.cancel()
        return found

    assert [each["label"] for each in asyncio.run(together())] == [
        *map(str, ruled.predict_proba(images).argmax(1))
    ]
    assert sizes[-1] == 9


@pytest.mark.slow
def test_overload_gets_a_503_and_sigterm_lets_open_requests_finish(finished_run):
    image = png(picture(0))
    head = f"POST /predict HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(image)}\r\n\r\n"
    with service(str(finished_run[0])) as (address, server):
        port = int(address.strip("/").rpartition(":")[2])
        slow = [socket.create_connection(("127.0.0.1", port)) for _ in range(serving.MOST_OPEN)]
        for each in slow:
            each.sendall(head.encode() + image[:10])
        while (status := requests.post(f"{address}predict", image).status_code) == 200:
            time.sleep(0.05)
        assert status == 503
        server.send_signal(signal.SIGTERM)
        time.sleep(0.5)
        for each in slow:
            with each:
                each.sendall(image[10:])
                assert each.recv(12) == b"HTTP/1.1 200"


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    network = published.transformer(folder / "network", width=64)
    images, labels = published.tinted(150, 64)
    np.savez(folder / "data.npz", x_train=images, y_train=labels)
    fields = {
        "model.pretrained": network,
        "data.name": folder / "data.npz",
        "train.keep": "trained",
    }
    return folder / "run", dre_jax.fit(fields | {"train.epochs": 3}, folder / "run"), images


@pytest.mark.slow
def test_onnx_stores_a_network_once_and_the_small_form_says_what_it_lost(pretrained, capsys):
    run, full, images = pretrained
    small = shrink(full, run, None)
    assert "Accuracy goes from" in capsys.readouterr().out
    sizes = []
    for model in (full, small):
        sizes.append(len(graph := to_onnx(model)))
        pixels = np.stack([each for _, batch in model._batches(images[:8]) for each in batch])
        (probs,) = onnxruntime.InferenceSession(graph).run(["probs"], {"images": pixels})
        assert_allclose(probs, model.predict_proba(pixels), atol=1e-4)
    assert sizes[1] < 0.6 * sizes[0] < (run / "model.safetensors").stat().st_size
    assert len(small.members) == 1
    assert np.abs(small.predict_proba(images) - full.predict_proba(images)).mean() < 0.03
    with pytest.raises(UserError, match="--data"):
        shrink(full, run / "model.safetensors", None)


def page_answers(address, paths):
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 360, "height": 700})
        page.goto(address)
        page.get_by_text("It knows").wait_for()
        page.set_input_files("#files", paths)
        page.locator("[data-done]").nth(len(paths) - 1).wait_for()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        return page.locator(".said").all_inner_texts()


@pytest.fixture
def files(tmp_path):
    turned = Image.Exif()
    turned[274] = 6
    tinted = published.tinted(3, 96, seed=5)[0]
    paths = [
        write_image(tmp_path / f"{n}.jpg", each[:64], exif=turned) for n, each in enumerate(tinted)
    ]
    (tmp_path / "text.png").write_text("no image")
    return [*paths, write_image(tmp_path / "other.png", scene(0, 150)), tmp_path / "text.png"]


def assert_shows(answers, model, files):
    found = model.predict(files[:-1])
    for text, label, confidence, unknown in zip(
        answers, found.label, found.confidence, found.unknown, strict=False
    ):
        assert text.startswith("Unknown") == unknown
        shown = text.partition("% sure")[0].split()
        assert label in shown[-3:-1]
        assert int(shown[-1]) == pytest.approx(100 * confidence, abs=2)
    assert "as an image" in answers[-1]


@pytest.mark.slow
@needs_chromium
def test_the_services_page_in_a_browser(pretrained, files):
    with service(str(pretrained[0])) as (address, _):
        assert_shows(page_answers(address, files), pretrained[1], files)


@pytest.mark.slow
@needs_chromium
@pytest.mark.skipif(
    not shutil.which("npm"), reason="It fetches ONNX Runtime for browsers with npm."
)
def test_the_static_site_in_a_browser(pretrained, files, tmp_path):
    site.export_site(pretrained[1], tmp_path / "site", "<tints>")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        answers = page_answers(f"http://127.0.0.1:{host.server_port}/site/", files)
        host.shutdown()
    assert_shows(answers, pretrained[1], files)
    with pytest.raises(UserError, match="no earlier output"):
        site.export_site(pretrained[1], tmp_path, "tints")

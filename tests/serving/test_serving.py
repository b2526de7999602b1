"""The service and the static site give `predict`'s answers."""

import asyncio
import contextlib
import http.client
import io
import re
import shutil
import signal
import socket
import subprocess
import time
import urllib.parse
from pathlib import Path
from unittest import mock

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
from dre_jax.apps import servers
from dre_jax.apps.serving import service as serving
from dre_jax.apps.serving.service import Batcher
from dre_jax.apps.shrink import shrink
from dre_jax.inference.onnx.ensemble_graph import to_onnx
from dre_jax.main import main
from tests.helpers import picture, write_image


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
    assert next(iter(answers[0])) == "decision"
    for field in ("decision", "likeliest", "label", "unknown", "unsure", "flagged"):
        assert [each[field] for each in answers] == getattr(found, field).tolist()
    assert_allclose([each["confidence"] for each in answers], found.confidence, atol=1e-5)
    health = client.get("/health").json()
    assert health["recent"]["unknown"] == found.unknown.sum()
    assert "unlike the training images" in health["warning"]
    assert health["drift"]["drifted"]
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
    for host in ("localhost/health?", "localhost/style.css#"):
        assert refusal(image, authorization="", host=host)[0] == 401
    assert client.post(
        "/predict", content=image, headers={"authorization": "bearer secret"}
    ).is_success
    assert "--data-binary" in refusal(image.replace(b"\n", b""))[1]
    assert refusal(png(np.zeros((1, 70_000), np.uint8)))[0] == 413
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
        *ruled.predict(images[:1]).label,
        *(ruled.predict(each).label[0] for each in images[1:]),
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
    small.save(path := run.parent / "small.safetensors")
    assert path.stat().st_size < 0.7 * (run / "model.safetensors").stat().st_size
    assert_allclose(
        dre_jax.load(path).predict_proba(images), small.predict_proba(images), atol=1e-5
    )
    assert len(small.members) == 1
    assert np.abs(small.predict_proba(images) - full.predict_proba(images)).mean() < 0.03
    with pytest.raises(UserError, match="--data"):
        shrink(full, run / "model.safetensors", None)


def test_without_a_token_only_this_machine_is_answered(ruled):
    client = TestClient(serving.make_app(ruled, "digits"), base_url="http://127.0.0.1:1")
    for headers, status in (
        ({}, 200),
        ({"host": "elsewhere.test"}, 403),
        ({"host": "localhost/health?"}, 403),
        ({"origin": "http://elsewhere.test"}, 403),
    ):
        assert client.get("/model.json", headers=headers).status_code == status


def test_beyond_this_machine_a_token_is_made_up(ruled, monkeypatch, capsys):
    apps = []
    monkeypatch.setattr(servers, "listening", lambda *_: mock.Mock(getsockname=lambda: ("", 1)))
    monkeypatch.setattr(servers, "run", lambda app, place: apps.append(app))
    serving.serve(ruled, "digits", "0.0.0.0", 1, None, False)
    query = re.search(r"\?token=\S+", capsys.readouterr().out)[0]
    client = TestClient(apps[0])
    assert [client.get(f"/model.json{each}").status_code for each in ("", query)] == [401, 200]


def test_a_model_that_cannot_run_ends_with_a_failure(finished_run, monkeypatch, capsys):
    monkeypatch.setattr(Batcher, "_answers", lambda *_: 1 / 0)
    assert main(["serve", str(finished_run[0]), "--port=0"]) == 1
    assert "The model cannot run" in capsys.readouterr().err


@pytest.mark.slow
def test_headers_that_never_end_are_cut_off(finished_run):
    with service(str(finished_run[0])) as (address, _):
        place = ("127.0.0.1", urllib.parse.urlsplit(address).port)
        with socket.create_connection(place, timeout=3 * servers.HEADER_SECONDS) as slow:
            slow.sendall(b"POST /predict HTTP/1.1\r\nHost: 127.0.0.1\r\nX-A: ")
            assert slow.recv(1) == b""


@pytest.mark.slow
def test_a_refusal_reaches_a_client_that_sends_all_before_it_reads(finished_run):
    with service(str(finished_run[0])) as (address, _):
        for path, headers, size, status in (
            ("/predict", {"host": "elsewhere.test"}, 20_000_000, 403),
            ("/predict", {"content-type": "multipart/form-data"}, 20_000_000, 415),
            ("/predict", {}, serving.MOST_BYTES + 1, 413),
            ("/nowhere", {}, 20_000_000, 404),
        ):
            place = urllib.parse.urlsplit(address).netloc
            with contextlib.closing(http.client.HTTPConnection(place)) as client:
                client.request("POST", path, bytes(size), headers | {"connection": "close"})
                assert client.getresponse().status == status


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nginx"), reason="It needs nginx.")
def test_behind_nginx_as_the_docs_set_it_up(finished_run, tmp_path, monkeypatch):
    docs = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    location = re.search(r"```nginx\n(.*?)```", docs, re.DOTALL)[1]
    monkeypatch.setenv("DRE_TOKEN", "secret")
    with servers.listening("127.0.0.1", 0) as free:
        port = free.getsockname()[1]
    with service(str(finished_run[0])) as (address, _):
        location = location.replace("8000", str(urllib.parse.urlsplit(address).port))
        paths = "".join(
            f"{n}_temp_path {tmp_path};"
            for n in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        (tmp_path / "nginx.conf").write_text(
            f"daemon off; master_process off; pid {tmp_path}/pid; events {{}} "
            f"http {{ access_log off; {paths} server {{ listen 127.0.0.1:{port}; {location} }} }}"
        )
        with subprocess.Popen(["nginx", "-e", "stderr", "-c", tmp_path / "nginx.conf"]) as proxy:
            try:
                while proxy.poll() is None and not (tmp_path / "pid").exists():
                    time.sleep(0.05)
                while requests.get(f"http://127.0.0.1:{port}/health").status_code != 200:
                    time.sleep(0.05)
                names = {"host": "leaves.test", "origin": "https://leaves.test"}
                image = png(picture(0, (900, 900, 3)))  # Over nginx's own limit of 1 MB.
                statuses = [
                    requests.post(
                        f"http://127.0.0.1:{port}/predict{query}", image, headers=names
                    ).status_code
                    for query in ("", "?token=secret")
                ]
            finally:
                proxy.terminate()
    assert statuses == [401, 200]

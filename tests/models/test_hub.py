"""Published networks' files in their less usual forms, and a Hub that refuses."""

import http.server
import json
import os
import threading

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

from dre_jax import UserError
from dre_jax.models.pretrained import backbone, hub
from tests import published
from tests.helpers import python


def preprocessing(folder):
    return backbone.published_preprocessing(backbone.describe(hub.locate(str(folder)), 1))


@pytest.mark.parametrize(
    "settings",
    [
        {"do_normalize": False},
        {"do_rescale": False},
        {"rescale_factor": 1 / 127.5},
        {"image_mean": 0.5, "image_std": 0.25, "resample": 1},
    ],
)
@pytest.mark.slow
def test_the_makers_preprocessing_is_followed(tmp_path, settings):
    transformers = pytest.importorskip("transformers")
    settings = {"size": 16, "image_mean": published.MEAN, "image_std": published.STD} | settings
    (published.transformer(tmp_path, "vit") / "preprocessor_config.json").write_text(
        json.dumps(settings)
    )
    image, ours = published.tinted(1)[0][0], preprocessing(tmp_path)
    theirs = transformers.ViTImageProcessorPil(**settings)(image)["pixel_values"][0]
    assert_allclose((image / 255 - ours.mean) / ours.std, np.moveaxis(theirs, 0, -1), 1e-5, 1e-5)
    assert ours.resample == ("lanczos" if "resample" in settings else "bilinear")


def test_sharded_weights_and_a_missing_file(tmp_path):
    whole = hub.locate(str(published.transformer(tmp_path))).tensors()
    shards = {name: f"part{at % 2}.safetensors" for at, name in enumerate(whole)}
    for file in set(shards.values()):
        safetensors.numpy.save_file(
            {n: whole[n] for n in whole if shards[n] == file}, tmp_path / file
        )
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    np.testing.assert_equal(hub.locate(str(tmp_path)).tensors(), whole)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(UserError, match=r"has no preprocessor_config\.json"):
        preprocessing(tmp_path)


@pytest.mark.parametrize("status", [429, 503])
def test_a_hub_that_fails_once_is_asked_again(tmp_path, status):
    failures = [status]

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(failures.pop() if failures else 200)
            for name, value in {
                "x-repo-commit": "1" * 40,
                "etag": "e",
                "content-length": 2,
            }.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"{}")

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        place = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        code = "from dre_jax.models.pretrained import hub; print(hub.locate('a/b').revision)"
        assert (
            python(code, env=os.environ | place | {"HF_HUB_CACHE": str(tmp_path)}).strip()
            == "1" * 40
        )
        server.shutdown()


def test_without_the_hub_the_cache_serves_the_commit_that_was_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for name in ("a--b", "facebook--dinov2-small"):
        published.transformer(tmp_path / f"models--{name}/snapshots" / ("1" * 40))
        (tmp_path / f"models--{name}/refs").mkdir()
        (tmp_path / f"models--{name}/refs/main").write_text("1" * 40)
    assert hub.locate("a/b").weight_files()[0].is_file()
    with pytest.raises(UserError, match="cannot be had"):
        hub.locate("facebook/dinov2-small")

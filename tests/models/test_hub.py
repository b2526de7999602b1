"""Published networks' files in their less usual forms, and a Hub that refuses."""

import json

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

from dre_jax import UserError
from dre_jax.models.pretrained import backbone, hub
from tests import published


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


def test_a_refusing_hub_gives_its_reason_or_the_cache_serves(tmp_path, monkeypatch):
    asked = []

    def refuse(url):
        asked.append(url)
        raise OSError("403 Client Error.\n\nThe proxy forbids it.")

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", refuse)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="The proxy forbids it"):
        hub.locate("facebook/dinov2-small")
    assert "/ed25f3a" in asked[0]
    published.transformer(tmp_path / "models--a--b/snapshots" / ("1" * 40))
    (tmp_path / "models--a--b/refs").mkdir()
    (tmp_path / "models--a--b/refs/main").write_text("1" * 40)
    assert hub.locate("a/b").weight_files()[0].is_file()

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

from dre_jax.data.transforms.preprocess import Preprocessing
from dre_jax.errors import UserError
from dre_jax.models.pretrained import backbone, hub
from tests import published
from tests.helpers import picture


def features(folder, side, depth, tokens="all"):
    """Ours, and the normalised pixels as PyTorch takes them."""
    described = backbone.describe(hub.locate(str(folder)), depth)._replace(tokens=tokens)
    _, mean, std, _ = backbone.published_preprocessing(described)
    preprocess, images = Preprocessing((side, side, 3), mean, std), picture(0, (2, side, side, 3))
    network = backbone.load_network(described, preprocess, 2, is_exact=True)
    pixels = np.float32((images / 255 - published.MEAN) / published.STD).transpose(0, 3, 1, 2)
    network = replace(network, head_parts=())
    return network.member_outputs([network.pretrained], images).features[0], pixels


@pytest.mark.parametrize("kind", ["dinov2", "vit"])
@pytest.mark.slow
def test_transformers_give_their_makers_features_at_any_size_and_depth(tmp_path, kind):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModel.from_pretrained(published.transformer(tmp_path, kind)).eval()
    options = {"interpolate_pos_encoding": True} if kind == "vit" else {}
    for side, depth in ((20, 0), (12, 2), (32, 3)):
        ours, pixels = features(tmp_path, side, depth)
        tokens = model(torch.tensor(pixels), **options).last_hidden_state.detach().numpy()
        assert_allclose(ours, np.hstack([tokens[:, 0], tokens[:, 1:].mean(1)]), atol=2e-5)


@pytest.mark.slow
def test_a_member_of_the_class_token_gives_its_makers_token_and_summaries(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModel.from_pretrained(published.transformer(tmp_path, blocks=5)).eval()
    ours, pixels = features(tmp_path, 20, 1, "class")
    with torch.no_grad():
        layers = model(torch.tensor(pixels), output_hidden_states=True).hidden_states
        parts = [model.layernorm(layers[5])[:, 0], model.layernorm(layers[4])[:, 1:].mean(1)]
        read = [torch.nn.functional.layer_norm(layer, [16], eps=1e-6) / 16 for layer in layers[1:5]]
        for tokens in read[:3]:
            parts += [tokens[:, 0], tokens[:, 1:].mean(1)]
        parts += [tokens[:, 1:].std(1, correction=0) for tokens in read]
    assert_allclose(ours, np.hstack(parts), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "tokens"), [(0, "all"), (2, "all"), (1, "class")])
def test_siglip_gives_its_makers_features_and_leaves_its_text_tower(tmp_path, depth, tokens):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModel.from_pretrained(published.siglip(tmp_path)).eval()
    ours, pixels = features(tmp_path, 16, depth, tokens)
    with torch.no_grad():
        found = model.vision_model(torch.tensor(pixels))
    theirs = np.hstack([found.pooler_output, found.last_hidden_state.mean(1)])
    assert_allclose(ours[:, :32], theirs, atol=2e-5)
    assert not [name for name in hub.locate(str(tmp_path)).tensors() if "text" in name]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dinov2", "vit"])
def test_a_network_saved_again_by_its_makers_library_reads_the_same(tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    before = features(published.transformer(tmp_path, kind), 20, 0)[0]
    model = transformers.AutoModel.from_pretrained(tmp_path)
    weights = {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    assert_allclose(features(published.write(tmp_path, weights), 20, 0)[0], before, atol=1e-6)


def test_a_resnet_gives_pytorchs_features(tmp_path):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    ours, pixels = features(published.resnet18(tmp_path), 45, 2)
    stored = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    weights = {name: torch.tensor(array) for name, array in stored.items()}

    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        parts = (weights[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias"))
        x = functional.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        return functional.batch_norm(x, *parts)

    x = functional.max_pool2d(layer(torch.tensor(pixels), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, number in np.ndindex(4, 2):
        name, stride = f"layer{stage + 1}.{number}", 2 if stage and not number else 1
        y = layer(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
        if stride == 2:
            x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        x = (x + layer(y, f"{name}.conv2", f"{name}.bn2")).relu()
    assert_allclose(ours, x.mean((2, 3)).numpy(), rtol=1e-4, atol=1e-4)


def changed(**fields):
    def change(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | fields))

    return change


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (changed(model_type="swin"), r"kind \(swin\).*reads DINOv2"),
        (changed(use_swiglu_ffn=True), "SwiGLU"),
        (changed(mlp_ratio=3), "do not fit its config.json: block1/mlp_in"),
        (changed(num_hidden_layers=4), "block4/"),
        (changed(num_hidden_layers=1), "model.depth is 2, but .* has 1 blocks"),
        (lambda folder: (folder / "config.json").write_text("{"), "is not JSON"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"1234"), "truncated"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, damage, cause):
    damage(published.transformer(tmp_path))
    with pytest.raises(UserError, match=cause):
        features(tmp_path, 16, 2)

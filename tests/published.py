"""Tiny random networks, in the files that their makers' libraries write."""

import json

import numpy as np
import safetensors.numpy

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]


def write(folder, tensors, **files):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: np.ascontiguousarray(array, np.float32) for name, array in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def transformer(folder, kind="dinov2", width=16, blocks=3, seed=0):
    """For 16 pixels in patches of 4, with positions for 20."""
    random, is_dino = np.random.default_rng(seed), kind == "dinov2"
    norms = ("norm1", "norm2") if is_dino else ("layernorm_before", "layernorm_after")
    mlp = ("mlp.fc1", "mlp.fc2") if is_dino else ("intermediate.dense", "output.dense")
    block = dict.fromkeys(norms, (width,)) | {
        mlp[0]: (2 * width, width),
        mlp[1]: (width, 2 * width),
    }
    for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
        block[f"attention.{name}"] = (width, width)
    layers = {"embeddings.patch_embeddings.projection": (width, 3, 4, 4), "layernorm": (width,)}
    tensors = {
        "embeddings.cls_token": random.normal(size=(1, 1, width)),
        "embeddings.position_embeddings": random.normal(size=(1, 26, width)),
    }
    for number in range(blocks):
        layers |= {f"encoder.layer.{number}.{name}": shape for name, shape in block.items()}
        for gain in (1, 2) if is_dino else ():
            tensors[f"encoder.layer.{number}.layer_scale{gain}.lambda1"] = random.random(width)
    for name, shape in layers.items():
        drawn = random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        tensors[f"{name}.weight"] = drawn if len(shape) > 1 else 1 + drawn / 5
        tensors[f"{name}.bias"] = random.normal(size=shape[0]) / 5
    config = {"model_type": kind, "hidden_size": width, "num_hidden_layers": blocks}
    config |= {"num_attention_heads": 2, "patch_size": 4, "image_size": 20, "layer_norm_eps": 1e-6}
    config |= {"mlp_ratio": 2} if is_dino else {"intermediate_size": 2 * width}
    pixels = {"size": 16, "image_mean": MEAN, "image_std": STD, "resample": 3}
    tensors = {("" if is_dino else "vit.") + name: array for name, array in tensors.items()}
    return write(folder, tensors, config=config, preprocessor_config=pixels)


def siglip(folder, width=16, blocks=4):
    """For 16 pixels in patches of 4. Of its text tower there is one table."""
    random = np.random.default_rng(0)
    mlp = {"mlp.fc1": (2 * width, width), "mlp.fc2": (width, 2 * width)}
    block = mlp | dict.fromkeys(("layer_norm1", "layer_norm2"), (width,))
    block |= {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    head = mlp | {"layernorm": (width,), "attention.out_proj": (width, width)}
    layers = {"embeddings.patch_embedding.": (width, 3, 4, 4), "post_layernorm.": (width,)}
    layers |= {f"head.{name}.": shape for name, shape in head.items()}
    layers |= {"head.attention.in_proj_": (3 * width, width)}
    for number in range(blocks):
        layers |= {f"encoder.layers.{number}.{name}.": shape for name, shape in block.items()}
    tensors = {
        "embeddings.position_embedding.weight": random.normal(size=(16, width)),
        "head.probe": random.normal(size=(1, 1, width)),
    }
    for name, shape in layers.items():
        drawn = random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        tensors[f"{name}weight"] = drawn if len(shape) > 1 else 1 + drawn / 5
        tensors[f"{name}bias"] = random.normal(size=shape[0]) / 5
    tensors = {f"vision_model.{name}": array for name, array in tensors.items()}
    tensors["text_model.embeddings.token_embedding.weight"] = np.ones((8, width))
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 2}
    vision = sizes | {"num_hidden_layers": blocks, "patch_size": 4, "image_size": 16}
    text = sizes | {"num_hidden_layers": 1, "vocab_size": 8}
    config = {"model_type": "siglip", "vision_config": vision, "text_config": text}
    pixels = {"size": {"height": 16, "width": 16}, "image_mean": MEAN, "image_std": STD}
    return write(folder, tensors, config=config, preprocessor_config=pixels)


def resnet18(folder):
    random, tensors, width = np.random.default_rng(0), {}, 64

    def layer(conv, norm, *shape):
        tensors[f"{conv}.weight"] = (
            random.standard_normal(shape, np.float32) / np.prod(shape[1:]) ** 0.5
        )
        for name in ("weight", "running_var", "bias", "running_mean"):
            tensors[f"{norm}.{name}"] = random.uniform(0.5, 1.5, shape[0]) - (name[-1] in "sn")

    layer("conv1", "bn1", 64, 3, 7, 7)
    for stage, number in np.ndindex(4, 2):
        block, before, width = f"layer{stage + 1}.{number}", width, 64 << stage
        layer(f"{block}.conv1", f"{block}.bn1", width, before, 3, 3)
        layer(f"{block}.conv2", f"{block}.bn2", width, width, 3, 3)
        if before != width:
            layer(f"{block}.downsample.0", f"{block}.downsample.1", width, before, 1, 1)
    pixels = {"input_size": [3, 40, 40], "mean": MEAN, "std": STD, "interpolation": "bicubic"}
    return write(folder, tensors, config={"architecture": "resnet18", "pretrained_cfg": pixels})


def tinted(count, side=16, classes=3, seed=0):
    """Noise of one hue a class, which a random network can tell apart, though not always."""
    random, labels = np.random.default_rng(seed), np.arange(count) % classes
    hues = 40 * np.eye(3)[labels % 3] + random.normal(0, 14, (count, 3))
    images = hues[:, None, None] + random.normal(110, 20, (count, side, side, 3))
    return np.clip(images, 0, 255).astype(np.uint8), labels

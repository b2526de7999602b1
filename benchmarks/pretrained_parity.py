"""Compare our features with those of the makers' PyTorch code, on real weights at several sizes.

It needs transformers, and timm for the ResNets. It fails above a difference of 1e-4.
"""

import argparse
import sys

import numpy as np
import torch
from sklearn.datasets import load_sample_images

from dre_jax.data.decoding.images import conform_batch
from dre_jax.data.transforms.preprocess import Preprocessing
from dre_jax.models.pretrained import backbone, hub

TOLERANCE = 1e-4


def makers_features(name, pixels):
    if name.startswith("timm/"):
        import timm

        return timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=0).eval()(pixels)
    import transformers

    model = transformers.AutoModel.from_pretrained(name).eval()
    if model.config.model_type == "siglip":
        output = model.vision_model(pixels, interpolate_pos_encoding=True)
        return torch.cat([output.pooler_output, output.last_hidden_state.mean(1)], 1)
    options = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    tokens = model(pixels, **options).last_hidden_state
    return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)


def difference(name, side):
    published = backbone.describe(hub.locate(name), depth=2)
    _, mean, std, resample = backbone.published_preprocessing(published)
    preprocess = Preprocessing((side, side, 3), mean, std)
    images = conform_batch(
        np.stack(load_sample_images().images), preprocess.form._replace(resample=resample)
    )
    network = backbone.load_network(published, preprocess, 2, is_exact=True)
    with torch.inference_mode():
        pixels = torch.tensor(np.array(preprocess(images))).permute(0, 3, 1, 2)
        expected = makers_features(name, pixels).numpy()
    return np.abs(network.member_outputs([network.pretrained], images).features[0] - expected).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["facebook/dinov2-small"])
    worst = 0
    for name in parser.parse_args().names:
        for side in (224, 112):
            worst = np.maximum(worst, found := difference(name, side))
            print(f"{name} at {side} pixels: largest difference {found:.1e}", flush=True)
    sys.exit(not worst <= TOLERANCE)


if __name__ == "__main__":
    main()

import numpy as np
import pytest

import dre_jax
from tests import published


@pytest.fixture(scope="session")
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

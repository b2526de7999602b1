"""The 8 x 8 handwritten digits that ship with scikit-learn (Alpaydin and Kaynak 1998)."""

import numpy as np

from dre_jax.data.dataset import Dataset, Split


def read_digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.round(digits.images * (255 / 16)).astype(np.uint8)[..., None]
    return Dataset(tuple(map(str, digits.target_names)), Split.of(images, digits.target))

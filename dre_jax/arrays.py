"""Any framework's array as NumPy's."""

from typing import Any

import numpy as np


def is_tensor(value: Any) -> bool:
    """Whether it is PyTorch's, which is not imported to find out."""
    return hasattr(value, "detach") and hasattr(value, "requires_grad")


def to_numpy(value: Any) -> np.ndarray:
    """Also of tensors that need a gradient, live on a GPU or are bfloat16, and lists of them."""
    if is_tensor(value):
        tensor = value.detach().cpu()
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.float() if is_narrow else tensor).numpy()
    if isinstance(value, list | tuple) and value and is_tensor(value[0]):
        value = [to_numpy(each) for each in value]
    return np.asarray(value)


def is_frame(value: Any) -> bool:
    """Whether it is pandas', which is not imported to find out."""
    return hasattr(value, "to_csv") and hasattr(value, "columns")

"""The multi-view model behind the DRE paper's theory, measured.

Lemma 1 says that the robust loss aligns the filters better with a rare true feature, and Theorem 2
that it then gives a spurious class less probability on single-view examples. It takes seconds:

dre-jax compare --config multi_view [--small]
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dre_jax.core.robust_loss import dro_cross_entropy

_FEATURES = 3  # Of a class. Multi-view examples show the first two, single-view ones the last.


class Model(NamedTuple):
    classes: int = 4
    patches: int = 4
    dimensions: int = 32  # At least 3 for each class. The features are the first unit vectors.
    filters: int = 4
    single_view: float = 0.05
    spurious: float = 0.3  # The strength of the next class's first feature in a patch.
    noise: float = 0.1
    examples: int = 1024
    steps: int = 200
    learning_rate: float = 0.02
    stop_gradient: bool = False


def sample(key: Array, model: Model, single_view: float) -> tuple[Array, Array]:
    """Inputs (examples, patches, dimensions) and their labels."""
    label_key, view_key, strength_key, spurious_key, noise_key = jax.random.split(key, 5)
    shape = (model.examples, model.patches, 1)
    labels = jax.random.randint(label_key, (model.examples, 1), 0, model.classes)
    is_single = jax.random.bernoulli(view_key, single_view, (model.examples, 1))
    shown = _FEATURES * labels + jnp.where(is_single, 2, jnp.arange(model.patches)[None] % 2)
    borrowed = _FEATURES * ((labels + 1) % model.classes)
    unit = functools.partial(jax.nn.one_hot, num_classes=model.dimensions)
    inputs = (
        jax.random.uniform(strength_key, shape, minval=0.5, maxval=1.5) * unit(shown)
        + jax.random.uniform(spurious_key, shape, maxval=2 * model.spurious) * unit(borrowed)
        + model.noise * jax.random.normal(noise_key, (*shape[:2], model.dimensions))
    )
    return inputs, labels[:, 0]


def logits(filters: Array, inputs: Array) -> Array:
    """F_c(x), the sum over class c's filters and the patches of ReLU(filter · patch)."""
    return jax.nn.relu(jnp.einsum("cfd,npd->ncfp", filters, inputs)).sum(axis=(2, 3))


@functools.partial(jax.jit, static_argnums=0)
def measure(model: Model, lam: float, seed: int) -> dict[str, Array]:
    """Train by gradient descent, and measure on new examples."""
    start_key, train_key, test_key = jax.random.split(jax.random.key(seed), 3)
    inputs, labels = sample(train_key, model, model.single_view)

    def loss(filters: Array) -> Array:
        scores = logits(filters, inputs)
        return dro_cross_entropy(scores, labels, lam, stop_gradient=model.stop_gradient)

    filters = 0.05 * jax.random.normal(start_key, (model.classes, model.filters, model.dimensions))
    filters = jax.lax.fori_loop(
        0,
        model.steps,
        lambda _, weights: weights - model.learning_rate * jax.grad(loss)(weights),
        filters,
    )
    classes, rows = jnp.arange(model.classes), jnp.arange(model.examples)
    inputs, labels = sample(test_key, model, 1.0)
    probs = jax.nn.softmax(logits(filters, inputs))
    return {
        "rare_alignment": filters[classes, :, _FEATURES * classes + 2].max(axis=1).mean(),
        "spurious_probability": probs[rows, (labels + 1) % model.classes].mean(),
        "single_view_accuracy": (probs.argmax(axis=1) == labels).mean(),
    }


def get_config(small=False):
    rows = [
        {
            "name": f"lam {lam:g}",
            "measure": functools.partial(measure, Model(), lam),
            "point": ("robust loss", 1 / lam),
        }
        for lam in (math.inf, 10, 5, 2, 1, 0.5)
    ]
    return {"rows": rows, "seeds": range(2 if small else 10), "axes": ("1 / λ",)}

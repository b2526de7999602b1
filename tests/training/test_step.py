import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax

from dre_jax.methods.interface import Clock
from dre_jax.training import hardware
from dre_jax.training.state import chunk_slots, put, take
from dre_jax.training.step import Batch
from tests.helpers import noise, start, trainer

CLOCK = Clock(*np.int32([0, 0]), *np.float32([0, 0, 0.1]))
AUGMENTED = {
    "augment.pad": 1,
    "augment.flip": True,
    "augment.cutout": 2,
    "augment.color_jitter": 0.2,
    "augment.mixup": 1.0,
}


def arguments(own, state, slots):
    batch = next(own.feeder([np.tile(np.arange(8), (len(slots), 1))]))
    return state.shared, jax.device_put(take(state.members, np.array(slots))), batch, CLOCK


def test_one_step_is_the_same_at_any_chunk_size():
    own = trainer({"model.width": 4, "augment.pad": 1}, data=noise(16, side=8), module=None)
    state = start(own)

    def stepped(size):
        slots = chunk_slots(range(3), size)
        return put(state.members, slots, [own.step(*arguments(own, state, s))[0] for s in slots])

    alone = stepped(1)
    assert all(velocity.any() for velocity in alone.velocity.values())
    for size in (2, 3):
        chex.assert_trees_all_close(stepped(size), alone, rtol=1e-3, atol=1e-4)


def test_the_chunk_is_donated_and_the_shared_weights_are_not():
    own = trainer()
    shared, chunk, batch, clock = arguments(own, start(own), [0])
    shared = jax.device_put(shared)
    chunk, _ = own.step(shared, chunk, batch, clock)
    own.step(shared, chunk, batch, clock)
    assert all(array.is_deleted() for array in jax.tree.leaves((chunk.trained, chunk.velocity)))
    assert not any(array.is_deleted() for array in shared.values())


class NormFirst(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(images)
        return nn.Dense(3)(x.reshape(len(x), -1))


def test_members_have_their_own_batch_statistics():
    own = trainer({"data.mean": 0, "data.std": 1 / 255}, module=NormFirst())
    shared, chunk, batch, clock = arguments(own, start(own), [0, 1])
    images = np.broadcast_to(np.uint8([1, 3]).reshape(2, 1, 1, 1, 1), batch.images.shape)
    chunk, _ = own.step(shared, chunk, Batch(images, batch.labels, batch.rows), clock)
    assert_allclose(chunk.batch_stats["BatchNorm_0/mean"][:, 0], [0.1, 0.3], rtol=1e-5)


class Linear(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return nn.Dense(3, use_bias=False)(images.reshape(len(images), -1))


@pytest.mark.parametrize(
    ("nesterov", "smoothing", "fixed_q"), [(False, 0.0, False), (True, 0.1, True)]
)
def test_a_step_equals_a_numpy_computation(nesterov, smoothing, fixed_q):
    settings = {
        "method.lams": (2.0,),
        "method.lam_schedule": "cosine",
        "method.density": 0.5,
        "method.stop_gradient": fixed_q,
        "train.nesterov": nesterov,
        "train.label_smoothing": smoothing,
        "train.weight_decay": 0.01,
    }
    own, path = trainer(settings, module=Linear()), "Dense_0/kernel"
    state = start(own)
    state.members.velocity[path][:] = 0.02
    shared, chunk, batch, clock = arguments(own, state, [0])
    chunk, logged = own.step(shared, chunk, batch, clock._replace(epoch_progress=np.float32(0.5)))

    lam, weights, scores = 1.0, np.float64(shared[path]), np.float64(state.members.trained[path][0])
    x = np.reshape(batch.images, (8, -1)) / np.float64(255)
    x = (np.asarray(x) - own.config.data.mean[0]) / own.config.data.std[0]
    logits = x @ (weights * (abs(scores) > np.median(abs(scores))))
    targets = np.eye(3)[batch.labels[0]] * (1 - smoothing) + smoothing / 3
    losses = -(targets * log_softmax(logits, axis=1)).sum(axis=1)
    q = softmax(losses / lam)
    share = q if fixed_q else q * (1 + (losses - q @ losses) / lam)
    gradient = np.sign(scores) * weights * (x.T @ (share[:, None] * (softmax(logits, 1) - targets)))
    gradient += 0.01 * scores
    velocity = 0.9 * 0.02 + gradient
    direction = gradient + 0.9 * velocity if nesterov else velocity
    assert_allclose(logged["loss"], q @ losses, rtol=1e-5)
    assert_allclose(chunk.trained[path][0], scores - 0.1 * direction, atol=1e-6)


def test_bfloat16_computes_in_half_precision_and_keeps_a_float32_state():
    results = {}
    for precision in ("float32", "bfloat16"):
        own = trainer({"train.precision": precision})
        inputs = arguments(own, start(own), [0, 1, 2])
        products = re.findall(r"dot_general.*", own.step.lower(*inputs).as_text())
        assert {"bf16" in line for line in products} == {precision == "bfloat16"}
        chunk, results[precision] = own.step(*inputs)
        assert {leaf.dtype for leaf in jax.tree.leaves(chunk[1:])} == {jnp.dtype("float32")}
    assert_allclose(results["bfloat16"]["loss"], results["float32"]["loss"], rtol=0.02)


def test_the_step_has_no_sort_and_no_host_callback():
    own = trainer(AUGMENTED)
    program = own.step.lower(*arguments(own, start(own), [0, 1, 2])).as_text()
    assert not re.search(r"hlo\.(sort|top_k)|callback", program)


def test_the_step_lowered_for_cuda_has_no_sort_no_host_call_and_no_wide_types():
    settings = AUGMENTED | {"model.width": 4, "train.precision": "bfloat16"}
    own = trainer(settings | {"train.cpu_kernels": False}, data=noise(16, side=8), module=None)
    traced = own.step.trace(*arguments(own, start(own), [0, 1, 2]))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search(r"hlo\.(sort|top_k)|callback|dre_jax\.cpu|xf64>", program)
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", program)
    assert len(products) > 20
    assert all("bf16" in line and "f32" not in line for line in products)
    # The layers share one search. The random generator's loops do not count keys.
    assert len(re.findall(r"stablehlo\.while.*x1024xi32", program)) == 1


@pytest.mark.parametrize(("capability", "dtype"), [("7.5", "float32"), ("8.0", "bfloat16")])
def test_auto_precision_follows_the_card(monkeypatch, capability, dtype):
    card = type("Card", (), {"platform": "gpu", "compute_capability": capability})
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    assert hardware.compute_dtype("auto").name == dtype

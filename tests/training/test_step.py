import dataclasses
import re
import types

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax

from dre_jax.core.leaves import take
from dre_jax.methods.interface import Clock
from dre_jax.training import dispatch as hardware
from dre_jax.training.step import Batch
from tests.helpers import noise, trained, trainer, velocity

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
    return state.frozen, jax.device_put(take(state.members, np.array(slots))), batch, CLOCK


@pytest.mark.slow
def test_one_step_is_the_same_at_any_chunk_size():
    own = trainer({"model.width": 4, "augment.pad": 1}, data=noise(16, side=8), module=None)
    state = own.initial_state()

    def stepped(size):
        chunks = [
            own.step(*arguments(own, state, s))[0]
            for s in np.split(np.arange(3), [*range(size, 3, size)])
        ]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *chunks)

    alone = stepped(1)
    assert all(each.any() for each in velocity(alone).values())
    for size in (2, 3):
        chex.assert_trees_all_close(stepped(size), alone, rtol=1e-3, atol=1e-4)


def test_the_chunk_is_donated_and_the_frozen_weights_are_not():
    own = trainer()
    frozen, chunk, batch, clock = arguments(own, own.initial_state(), [0])
    frozen = jax.device_put(frozen)
    chunk, _ = own.step(frozen, chunk, batch, clock)
    own.step(frozen, chunk, batch, clock)
    assert all(array.is_deleted() for array in jax.tree.leaves((chunk.trained, velocity(chunk))))
    assert not any(array.is_deleted() for array in frozen.values())


class NormFirst(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(images)
        return nn.Dense(3)(x.reshape(len(x), -1))


def test_members_have_their_own_batch_statistics():
    own = trainer({"data.mean": 0, "data.std": 1 / 255}, module=NormFirst())
    frozen, chunk, batch, clock = arguments(own, own.initial_state(), [0, 1])
    images = np.broadcast_to(np.uint8([1, 3]).reshape(2, 1, 1, 1, 1), batch.images.shape)
    chunk, _ = own.step(frozen, chunk, Batch(images, batch.labels, batch.rows), clock)
    assert_allclose(chunk.model_state["BatchNorm_0/mean"][:, 0], [0.1, 0.3], rtol=1e-5)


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
    state = own.initial_state()
    velocity(state.members)[path][:] = 0.02
    frozen, chunk, batch, clock = arguments(own, state, [0])
    chunk, logged = own.step(frozen, chunk, batch, clock._replace(epoch_progress=np.float32(0.5)))

    lam, weights, scores = 1.0, np.float64(frozen[path]), np.float64(state.members.trained[path][0])
    x = np.reshape(batch.images, (8, -1)) / np.float64(255)
    x = (np.asarray(x) - own.config.data.mean[0]) / own.config.data.std[0]
    logits = x @ (weights * (abs(scores) > np.median(abs(scores))))
    targets = np.eye(3)[batch.labels.ravel()] * (1 - smoothing) + smoothing / 3
    losses = -(targets * log_softmax(logits, axis=1)).sum(axis=1)
    q = softmax(losses / lam)
    share = q if fixed_q else q * (1 + (losses - q @ losses) / lam)
    gradient = np.sign(scores) * weights * (x.T @ (share[:, None] * (softmax(logits, 1) - targets)))
    gradient += 0.01 * scores
    speed = 0.9 * 0.02 + gradient
    direction = gradient + 0.9 * speed if nesterov else speed
    assert_allclose(logged["loss"], q @ losses, rtol=1e-5)
    assert_allclose(chunk.trained[path][0], scores - 0.1 * direction, atol=1e-6)


def test_bfloat16_computes_in_half_precision_and_keeps_a_float32_state():
    results = {}
    for precision in ("float32", "bfloat16"):
        own = trainer({"train.precision": precision})
        inputs = arguments(own, own.initial_state(), [0, 1, 2])
        products = re.findall(r"dot_general.*", own.step.lower(*inputs).as_text())
        assert {"bf16" in line for line in products} == {precision == "bfloat16"}
        chunk, results[precision] = own.step(*inputs)
        assert {leaf.dtype for leaf in jax.tree.leaves(chunk[1:])} == {jnp.dtype("float32")}
    assert_allclose(results["bfloat16"]["loss"], results["float32"]["loss"], rtol=0.02)


@pytest.mark.parametrize("has_kernels", [False, True])
def test_only_the_cpu_kernels_take_the_step_out_of_xla(has_kernels, monkeypatch):
    monkeypatch.setenv("DRE_CPU_KERNELS", str(int(has_kernels)))
    own = trainer(AUGMENTED)
    program = own.step.lower(*arguments(own, own.initial_state(), [0, 1, 2])).as_text()
    calls = set(re.findall(r"custom_call @\"?([\w.]+)", program))
    is_used = has_kernels and own.mesh.is_cpu
    assert {c for c in calls if not c.startswith("cu")} == (
        {"dre_jax.cpu.selection._select"} if is_used else set()
    )
    assert not re.search(r"hlo\.(sort|top_k|send|recv|infeed|outfeed)", program)


@pytest.mark.parametrize(("members", "is_grouped"), [([0], False), ([0, 1, 2], True)])
def test_the_step_for_a_gpu_has_no_host_call_no_wide_types_and_true_convolutions(
    members, is_grouped
):
    settings = AUGMENTED | {"model.width": 4, "train.precision": "bfloat16"}
    own = trainer(settings, data=noise(16, side=8), module=None)
    inputs = arguments(own, own.initial_state(), members)
    network = dataclasses.replace(own.network, on_cpu=False)
    own = dataclasses.replace(own, network=network, devices=[card("9.0")])
    program = own.step.trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search(r"hlo\.(sort|top_k)|custom_call @(?!cu)|xf64>", program)
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", program)
    assert all("bf16" in line and "f32" not in line for line in products)
    # Nine layers with two gradients each, but for the images' own.
    convolutions = [line for line in products if "convolution" in line]
    assert len(convolutions) == 26
    assert any("group_count = 3" in line for line in convolutions) == is_grouped
    # The layers share one search. The random generator's loops do not count keys.
    assert len(re.findall(r"stablehlo\.while.*x1024xi32", program)) == 1


def card(capability):
    return types.SimpleNamespace(platform="gpu", compute_capability=capability)


@pytest.mark.parametrize(("capability", "dtype"), [("7.5", "float32"), ("8.0", "bfloat16")])
def test_auto_precision_follows_the_card(capability, dtype):
    assert hardware.compute_dtype("auto", card(capability)).name == dtype


def test_adamw_takes_optaxs_steps():
    settings = {"train.schedule": "constant", "train.learning_rate": 0.01, "train.momentum": 0.8}
    ours = trainer(settings | {"train.optimizer": "adamw", "train.weight_decay": 0.5})
    theirs = trainer(optimizer=optax.adamw(0.01, b1=0.8, weight_decay=0.5))
    chex.assert_trees_all_close(*(trained(o).members.trained for o in (ours, theirs)), atol=1e-5)


@pytest.mark.parametrize(
    ("by_class", "by_example", "expected"),
    [
        ("balanced", None, [1 / 3, 1 / 3, 1 / 2] * 2 + [1 / 3] * 2),
        ((2, 0, 1), np.arange(8.0), [0, 0, 2, 6, 0, 5, 12, 0]),
    ],
)
def test_weights_and_an_own_loss_reach_the_objective(by_class, by_example, expected):
    data = noise(8)
    data = dataclasses.replace(data, train=dataclasses.replace(data.train, weights=by_example))
    settings = {"train.class_weights": by_class, "method.name": "edge_popup", "augment.pad": 0}

    def loss(logits, targets):
        return 0 * logits[:, 0] + targets @ jnp.array([1.0, 10.0, 100.0])

    own = trainer(settings, data=data, loss=loss)
    _, logged = own.step(*arguments(own, own.initial_state(), [0]))
    assert_allclose(logged["loss"], np.average(10.0**data.train.labels, weights=expected), 1e-6)

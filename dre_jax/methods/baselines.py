"""Cheap ensembles from one trained network. They use only what a user's own method can.

Each member ends as plain weights of the backbone, so it is stored, exported and served as any is.
"""

import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax.core.algorithm import MEMBER_AXIS, Context, Member, Rule, State
from dre_jax.core.draws import fold_in
from dre_jax.core.leaves import Arrays, Structure, take
from dre_jax.core.masks import topk_mask
from dre_jax.methods.interface import Method, PredictTrainingSet, Setup
from dre_jax.methods.pruning import dense, with_extras
from dre_jax.pooling import softmax


def batch_ensemble(setup: Setup) -> Method:
    """A member's kernel is the shared one times an outer product of its own (Wen et al. 2020)."""
    shared = _shared_kernels(setup)

    def init_member(
        key: Array, structure: Structure, arrays: Arrays, member_id: Array
    ) -> tuple[Arrays, Arrays]:
        trained, extras = shared.init_member(key, structure, arrays, member_id)
        for layer, (path, shape) in enumerate(setup.shapes.items()):
            own_key = fold_in(key, member_id, layer)
            trained[f"{path}/factors"] = jax.random.rademacher(own_key, (sum(shape[-2:]),), float)
        return trained, extras

    def weights(frozen: Arrays, member: Member, context: Context | None) -> Arrays:
        arrays = shared.weights(frozen, member, context)
        for path, shape in setup.shapes.items():
            inputs, outputs = jnp.split(arrays.pop(f"{path}/factors"), [shape[-2]])
            arrays[path] *= jnp.broadcast_to(jnp.outer(inputs, outputs), shape)
        return arrays

    rule = shared._replace(init_member=init_member, weights=weights)
    return Method(rule, (setup.phase,), couples_members=True, own_batches=True)


def masksembles(setup: Setup) -> Method:
    """Each member has a fixed part of the channels of shared layers (Durasov et al. 2021).

    A larger ``scale`` makes the parts overlap less. At 1 they are all the whole.
    """
    members = setup.settings.members
    scale = max(1, setup.option("scale", 2, math.inf))
    share = 1 / (scale * (1 - (1 - 1 / scale) ** members))
    shared = _shared_kernels(setup)

    def masks(key: Array, member_id: Array, trained: Arrays) -> Arrays:
        def mask(layer: int, channels: int) -> Array:
            # Every channel has an owner, who takes it before any of the others.
            owners = jax.random.permutation(fold_in(key, layer), channels) % members
            draws = jax.random.uniform(fold_in(key, layer, member_id), (channels,))
            return topk_mask(draws + (owners == member_id % members), share) / share

        return {
            path: mask(at, setup.shapes[path][-2]) for at, path in enumerate(_later_kernels(setup))
        }

    def weights(frozen: Arrays, member: Member, context: Context | None) -> Arrays:
        return _inputs_scaled(shared.weights(frozen, member, context), member.extras)

    rule = with_extras(shared, masks)._replace(weights=weights)
    return Method(rule, (setup.phase,), couples_members=True, own_batches=True)


def mc_dropout(setup: Setup) -> Method:
    """One network trains with dropout; each member is a draw of it (Gal and Ghahramani 2016)."""
    kept = 1 - setup.option("rate", 0.1)
    base = dense(setup).rule

    def draw(key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.bernoulli(key, kept, shape) / kept

    def layers(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if context.method_name == "__call__" and "/".join(
            [*layer.path, "kernel"]
        ) in _later_kernels(setup):
            x, *others = args
            by_channel = (len(x), *[1] * (x.ndim - 2), x.shape[-1])
            args = (x * draw(layer.make_rng("dropout"), by_channel).astype(x.dtype), *others)
        return call(*args, **kwargs)

    def masks(key: Array, member_id: Array, trained: Arrays) -> Arrays:
        paths = enumerate(_later_kernels(setup))
        return {p: draw(fold_in(key, member_id, at), setup.shapes[p][-2:-1]) for at, p in paths}

    def weights(frozen: Arrays, member: Member, context: Context | None) -> Arrays:
        return member.trained if context else _inputs_scaled(member.trained, member.extras)

    phase = setup.phase._replace(slots=(0,), finish=lambda state, predict: _copies(state))
    return Method(with_extras(base, masks)._replace(weights=weights), (phase,), layers=layers)


def laplace(setup: Setup) -> Method:
    """One network trains, and each member draws its last kernel from the Laplace approximation
    (Kristiadi et al. 2020)."""
    path = [*setup.network.multiply_adds][-1]

    def finish(state: State, predict: PredictTrainingSet) -> State:
        logits, features, _ = predict(state, 0)
        state = _copies(state)
        kernels = np.asarray(state.members.trained[path])
        random = np.random.default_rng(zlib.crc32(kernels[0].tobytes()))
        # In pairs of opposite sign, whose mean is the trained kernel.
        noise = random.standard_normal(kernels.shape)
        noise[1::2] = -noise[:-1:2]
        drawn = kernels + laplace_deviations(kernels[0], features, logits, noise)
        trained = state.members.trained | {path: drawn.astype(np.float32)}
        return state._replace(members=state.members._replace(trained=trained))

    return Method(dense(setup).rule, (setup.phase._replace(slots=(0,), finish=finish),))


def laplace_deviations(
    kernel: np.ndarray, features: np.ndarray, logits: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """Standard normal ``noise`` as draws of a Kronecker-factored posterior, less its mean.

    The prior's precision maximises the evidence (MacKay 1992).
    """
    probs = softmax(logits.astype(float))
    gain = np.sqrt(
        logits.var(axis=0).sum() / (features @ kernel).var(axis=0).sum()
    )  # A backbone may scale its logits.
    of_inputs, inputs = np.linalg.eigh(gain**2 * features.T.astype(float) @ features)
    of_outputs, outputs = np.linalg.eigh(np.diag(probs.mean(axis=0)) - probs.T @ probs / len(probs))
    curvature = np.maximum(np.outer(of_inputs, of_outputs), 0)
    precision = 1.0
    for _ in range(100):
        precision = np.sum(curvature / (curvature + precision)) / np.square(kernel).sum()
    return inputs @ (noise / np.sqrt(curvature + precision)) @ outputs.T


def _shared_kernels(setup: Setup) -> Rule:
    """All members start from one network, and its kernels descend their mean gradient."""
    rule = dense(setup).rule

    def weights(frozen: Arrays, member: Member, context: Context | None) -> Arrays:
        kernels = {path: member.trained[path] for path in setup.shapes}
        return member.trained | (jax.lax.pmean(kernels, MEMBER_AXIS) if context else {})

    return rule._replace(
        init_member=lambda key, structure, arrays, _: rule.init_member(
            key, structure, arrays, jnp.int32(0)
        ),
        weights=weights,
    )


def _later_kernels(setup: Setup) -> list[str]:
    """The later half of the layers, whose channels can stand in for each other."""
    paths = [*setup.network.multiply_adds]
    return paths[len(paths) // 2 :]


def _inputs_scaled(arrays: Arrays, scales: Arrays) -> Arrays:
    paths = arrays.keys() & scales
    return arrays | {
        p: arrays[p] * jnp.broadcast_to(scales[p][:, None], arrays[p].shape) for p in paths
    }


def _copies(state: State) -> State:
    """Every member gets the first one's weights and statistics."""
    learnt = (state.members.trained, state.members.model_state)
    trained, model_state = take(learnt, np.zeros(len(state.members.id), int))
    return state._replace(members=state.members._replace(trained=trained, model_state=model_state))

"""The masked ensemble: each member trains scores that choose its part of one frozen network.

The selection is edge-popup (Ramanujan et al. 2020). With one robust loss a member it is the
Distributionally Robust Ensemble (Sapkota et al. 2023).
"""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dre_jax.core.algorithm import Algorithm, Context, Losses, Member, Rule, ensemble_algorithm
from dre_jax.core.draws import (
    DISTRIBUTIONS,
    Stream,
    fan_ins_of,
    fold_in,
    frozen_weights,
    initial_scores,
    positive_scores,
)
from dre_jax.core.leaves import Arrays, Filter, Structure, named_arrays
from dre_jax.core.masks import (
    ALLOCATIONS,
    Search,
    joint_search,
    keep_cut,
    keep_positive,
    kept_counts,
)
from dre_jax.core.robust_loss import dro_loss, slice_means
from dre_jax.errors import unknown_name

_PAPER_LAMS = (math.inf, 10.0, 500.0)

Objective = Callable[[Losses, Member, Context], tuple[Array, Arrays]]
# (a batch's losses, the batch) -> what the robust loss weighs: the losses, and their prior weights
Units = Callable[[Losses, Any], tuple[Array, Array | None]]


def is_matrix(path: str, leaf: Array) -> bool:
    """Attention's biases have two axes too, and those of Equinox's convolutions three."""
    return leaf.ndim >= 2 and "bias" not in path.split("/")


def masked_ensemble(
    losses: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    *,
    members: int | None = None,
    lams: Sequence[float | optax.Schedule] | None = None,
    density: float | None = 0.3,
    masked: Filter = is_matrix,
    trained: Filter = False,
    allocation: str = "uniform",
    weights: str | None = None,
    output_axis: int | None = None,
    score_scale: float | None = None,
    same_scores: bool = False,
    stop_gradient: bool = False,
    objective: Objective | None = None,
    slices: Callable[[Any], Array] | None = None,
    num_slices: int | None = None,
    with_key: bool = False,
    member_batches: bool = False,
    member_chunk: int | None = None,
    first_member: int = 0,
) -> Algorithm:
    """An ensemble of binary masks over one frozen network, as three pure functions.

    Member m runs with ``params * topk_mask(scores[m])``, and descends
    ``dro_loss(losses, lams[m])`` in its scores.

    Args:
        losses: ``losses(params, batch)`` gives one loss an example, shape ``(N,)``. If ``init``
            gets a ``model_state``, it is called with ``state=`` and returns ``(losses, state)``.
            It may also return `Losses`, to add example weights or other outputs.
        optimizer: Any Optax transformation. It sees a tree like ``params``, with the scores in
            place of masked leaves and None in place of frozen ones.
        members: Train this many members with the mean loss.
        lams: One λ a member: a number, or a function of the step. ``inf`` is the plain mean.
            Without this and ``members``, there are three, with ``(inf, 10, 500)``.
        density: The share of the masked leaves' entries that is kept, summed over members.
            None, for pretrained ``params``, starts with all, and keeps each while its score is
            above 0 (Mallya et al. 2018). Adam at about 1e-3 suits that.
        masked: Which floating-point leaves are masked: a function of a leaf's path (such as
            ``"params/Dense_0/kernel"``) and array, or a prefix of the tree with boolean leaves.
        trained: Likewise, the leaves of which each member trains its own copy, unless they are
            masked. The rest stay as given; layers that use only those run once for all members.
        allocation: How the leaves share a member's density: ``uniform``, ``erk``, ``capped_erk``.
        weights: Redraw the masked leaves, as ``signed_constant`` or ``kaiming_normal``.
        output_axis: The axis of a masked leaf that is not its fan-in. By default it follows
            the layers of Flax and Equinox, and is the last of any other leaf.
        score_scale: Scores start in ± this (0.3) / sqrt(fan-in), or without a density in
            (0.1, 1.1) times this (0.02).
        same_scores: Start all members from the same scores.
        stop_gradient: As in `dro_loss`.
        objective: A `Rule.objective`, in place of the robust loss. Through `MEMBER_AXIS` it can
            read the other members, such as their logits in ``Losses.aux``.
        slices: ``slices(batch)`` gives each example's slice, from 0 to below ``num_slices``. The
            robust loss is then over the slices' mean losses, as in `dro_loss`.
        with_key: Call ``losses`` with ``key=``, a new one for each member and step.
        member_batches: Each array of a batch has a leading member axis.
        member_chunk: Map over this many members at a time, and loop over the chunks. Use 1 for
            convolutions, which become grouped ones under vmap.
        first_member: The first member's id. Randomness is a function of (key, id, step).

    Returns:
        ``init(key, params, model_state=None)``, which gives the state;
        ``step(key, state, batch)``, which gives the next state and an `Info`, and passes further
        keywords to the optimiser; and ``params(state)``, which gives a tree like ``params``,
        masked, with a leading member axis. Its method ``masks(state)`` gives the masks alone.

    >>> x = jax.random.normal(jax.random.key(0), (64, 4))
    >>> def losses(params, x):
    ...     return (x @ params["w"][:, 0] - x[:, 2]) ** 2
    >>> algorithm = masked_ensemble(losses, optax.sgd(0.1), lams=(math.inf, 10.0), density=0.5)
    >>> state, step = algorithm.init(jax.random.key(1), {"w": jnp.ones((4, 1))}), algorithm.step
    >>> for _ in range(30):
    ...     state, info = jax.jit(step)(jax.random.key(2), state, x)
    >>> algorithm.params(state)["w"][..., 0].tolist()
    [[0.0, 0.0, 1.0, 0.0], [0.0, 0.0, 1.0, 0.0]]
    """
    lams = _member_lams(members, lams)
    _check(lams, density, allocation, weights, member_chunk)

    if objective and (slices or (members is None and lams is not _PAPER_LAMS)):
        raise ValueError("objective replaces the robust loss: give members, and no lams or slices.")
    if (slices is None) != (num_slices is None):
        raise ValueError("Give both slices and num_slices, or neither.")
    units = equal_slices(slices, num_slices) if slices and num_slices else examples

    def lams_at(context: Context) -> Array:
        return jnp.array([lam(context.step) if callable(lam) else lam for lam in lams], jnp.float32)

    rule = masking_rule(
        objective or robust_objective(lams_at, first_member, stop_gradient, units),
        density and density / len(lams),
        masked=masked,
        trained=trained,
        allocation=allocation,
        distribution=weights,
        output_axis=output_axis,
        score_scale=(0.3 if density else 0.02) if score_scale is None else score_scale,
        same_scores=same_scores,
    )
    return ensemble_algorithm(
        losses,
        optimizer,
        rule,
        range(first_member, first_member + len(lams)),
        with_key=with_key,
        member_batches=member_batches,
        member_chunk=member_chunk,
    )


def examples(batch_losses: Losses, batch: Any) -> tuple[Array, Array | None]:
    return batch_losses.losses, batch_losses.weights


def equal_slices(slices: Callable[[Any], Array], count: int) -> Units:
    def units(batch_losses: Losses, batch: Any) -> tuple[Array, Array]:
        means, totals = sized_slices(slices, count)(batch_losses, batch)
        return means, jnp.sign(totals)  # type: ignore[arg-type]

    return units


def sized_slices(slices: Callable[[Any], Array], count: int) -> Units:
    """Slices that start with the weight of their examples."""
    return lambda given, batch: slice_means(given.losses, slices(batch), count, None, given.weights)


def robust_objective(
    lams_at: Callable[[Context], Array],
    first_member: int,
    stop_gradient: bool,
    units: Units = examples,
) -> Objective:
    """The robust loss, in which each member takes its own of ``lams_at(context)``."""

    def objective(batch_losses: Losses, member: Member, context: Context) -> tuple[Array, Arrays]:
        lams = lams_at(context)
        lam = jnp.where(jnp.arange(len(lams)) == member.id - first_member, lams, 0).sum()
        losses, weights = units(batch_losses, context.batch)
        loss = functools.partial(dro_loss, lam=lam, weights=weights)
        # With the weights held fixed, they are the gradient.
        shares = jax.grad(loss)(jax.lax.stop_gradient(losses), stop_gradient=True)
        figures = {"lam": lam, "effective_examples": 1 / jnp.maximum(jnp.sum(shares**2), 1e-30)}
        return loss(losses, stop_gradient=stop_gradient), figures

    return objective


def masking_rule(
    objective: Objective,
    density: float | None,
    *,
    masked: Filter,
    trained: Filter,
    score_scale: float,
    same_scores: bool,
    allocation: str = "uniform",
    distribution: str | None = None,
    output_axis: int | None = None,
    search: Search = joint_search,
    fresh_params: Callable[[Array], Any] | None = None,
) -> Rule:
    """``density`` is one member's. ``fresh_params`` draws each member's trained leaves."""

    def split(structure: Structure, arrays: Arrays) -> tuple[dict[str, tuple[int, ...]], set[str]]:
        """The shapes of the masked leaves, and the paths of the trained ones."""

        def floats(choice: Filter) -> Arrays:
            chosen = structure.chosen(choice, arrays).items()
            return {p: a for p, a in chosen if jnp.issubdtype(a.dtype, jnp.floating) and a.size}

        shapes = {path: array.shape for path, array in floats(masked).items()}
        copied = floats(trained).keys() - shapes
        if not (shapes or copied):
            raise ValueError(f"No leaf is masked or trained. The arrays are: {', '.join(arrays)}.")
        return shapes, copied

    def init_frozen(key: Array, structure: Structure, arrays: Arrays) -> Arrays:
        shapes, copied = split(structure, arrays)
        frozen = {path: array for path, array in arrays.items() if path not in copied}
        if distribution is None:
            return frozen
        fan_ins = fan_ins_of(structure.part({path: arrays[path] for path in shapes}), output_axis)
        drawn = frozen_weights(fold_in(key, Stream.FROZEN), shapes, distribution, fan_ins)
        return frozen | {path: drawn[path].astype(frozen[path].dtype) for path in drawn}

    def init_member(
        key: Array, structure: Structure, arrays: Arrays, member_id: Array
    ) -> tuple[Arrays, Arrays]:
        shapes, copied = split(structure, arrays)
        key = fold_in(key, Stream.MEMBER, 0 if same_scores else member_id)
        start = named_arrays(fresh_params(key)) if fresh_params and copied else arrays
        if density is None:
            scores = positive_scores(key, shapes, score_scale)
        else:
            kernels = structure.part({path: arrays[path] for path in shapes})
            scores = initial_scores(key, shapes, score_scale, fan_ins_of(kernels, output_axis))
        return {path: start[path] for path in copied} | scores, {}

    def weights(frozen: Arrays, member: Member, context: Context | None) -> Arrays:
        # A leaf with both a frozen and a trained array is masked: the trained one is its scores.
        scores = {path: array for path, array in member.trained.items() if path in frozen}
        masks = _masks(scores, density, allocation, search)
        return member.trained | {p: frozen[p] * masks[p].astype(frozen[p].dtype) for p in masks}

    return Rule(init_frozen, init_member, weights, objective)


def _masks(scores: Arrays, density: float | None, allocation: str, search: Search) -> Arrays:
    if density is None or not scores:
        return {path: keep_positive(leaf) for path, leaf in scores.items()}
    counts = kept_counts({path: leaf.shape for path, leaf in scores.items()}, density, allocation)
    cuts = search(jax.lax.stop_gradient([scores[path] for path in counts]), list(counts.values()))
    return {path: keep_cut(scores[path], cut) for path, cut in zip(counts, cuts, strict=True)}


def _member_lams(members: int | None, lams: Sequence[Any] | None) -> Sequence[Any]:
    if members is not None and not (isinstance(members, numbers.Integral) and members >= 1):
        raise ValueError(f"members must be a whole number, 1 or more; got {members!r}")
    if lams is None:
        return _PAPER_LAMS if members is None else (math.inf,) * members
    if callable(lams) or isinstance(lams, numbers.Real) or not len(lams):
        raise ValueError(f"lams must list one lam for each member, such as (inf, 10.0); got {lams}")
    if members not in (None, len(lams)):
        raise ValueError(f"members is {members}, but lams has {len(lams)} values. Drop one.")
    return lams


def _check(
    lams: Sequence[Any],
    density: float | None,
    allocation: str,
    weights: str | None,
    chunk: int | None,
) -> None:
    if any(isinstance(lam, numbers.Real) and not float(lam) >= 0 for lam in lams):
        raise ValueError(f"Each lam must be 0 or more (inf gives the mean); got {lams}")
    if density is not None and not 0 < density <= len(lams):
        raise ValueError(
            f"density is the share kept, summed over the {len(lams)} members, such as 0.09; got "
            f"{density}"
        )
    if allocation not in ALLOCATIONS:
        raise unknown_name("allocation", allocation, ALLOCATIONS)
    if weights is not None and weights not in DISTRIBUTIONS:
        raise unknown_name("distribution of weights", weights, DISTRIBUTIONS)
    if chunk is not None and chunk < 1:
        raise ValueError(f"member_chunk must be 1 or more; got {chunk}")

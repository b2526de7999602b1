"""One member's training step, mapped over the members. Every method trains through it."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dre_jax.core.draws import fold_in
from dre_jax.core.leaves import Arrays, Structure, named_arrays, own_mesh, take
from dre_jax.errors import DreWarning, UserError

# Within a step, `jax.lax.pmean` and `all_gather` over this axis reach all members.
MEMBER_AXIS = "dre_jax_members"


class Member(NamedTuple):
    """One member's state. Several are held as one, with a leading member axis on every array."""

    id: Array
    trained: Arrays  # What the optimiser changes: scores of masked leaves, and trained leaves.
    optimizer_state: Any
    model_state: Any  # Such as BatchNorm's statistics.
    extras: Arrays  # A rule's own: fixed masks, weight averages, example weights.


class State(NamedTuple):
    step: Array
    structure: Structure
    frozen: Arrays  # Read by all members and never trained.
    members: Member


class Losses(NamedTuple):
    """What ``losses`` returns when it has more to give than one loss an example."""

    losses: Array
    state: Any = None  # The new model state.
    weights: Array | None = None  # How much each example counts. 0 leaves it out.
    aux: Any = None  # Passed on as ``info.aux``.


class Info(NamedTuple):
    """A step's diagnostics, each with a leading member axis."""

    loss: Array  # The objective before the step.
    losses: Array  # Of each example.
    figures: Arrays  # What the rule logs, such as "lam".
    aux: Any


class Context(NamedTuple):
    """What a rule may know about the step in progress."""

    step: Array
    key: Array
    batch: Any
    extra: Mapping[str, Any]  # The further keywords of ``step``.


class Rule(NamedTuple):
    """What tells one method from another: pure functions of one member. docs/core.md writes one.

    Arrays come and go as flat dictionaries by path, such as ``"params/Dense_0/kernel"``.
    """

    # (key, structure, the given arrays) -> frozen
    init_frozen: Callable[[Array, Structure, Arrays], Arrays]
    # (key, structure, the given arrays, member id) -> trained, extras
    init_member: Callable[[Array, Structure, Arrays, Array], tuple[Arrays, Arrays]]
    # (frozen, member, context) -> the arrays that replace frozen ones. No context in prediction.
    weights: Callable[[Arrays, Member, Context | None], Arrays]
    # (the batch's losses, member, context) -> the objective, and metrics to log
    objective: Callable[[Losses, Member, Context], tuple[Array, Arrays]]
    # (member after the optimiser's step, dense gradient of `weights`, context) -> member
    update: Callable[[Member, Arrays, Context], Member] = lambda member, gradients, context: member


class Algorithm(NamedTuple):
    # (key, params, model_state=None) -> state
    init: Callable[..., State]
    # (key, state, batch, **extra) -> state, info
    step: Callable[..., tuple[State, Info]]
    # state -> like params, with a leading member axis
    params: Callable[[State], Any]

    def masks(self, state: State) -> Any:
        """Like ``params(state)``, with booleans for the masked leaves and None for the others.

        A masked leaf is a frozen one for which members train scores. Its mask is true where a
        member keeps the entry, even if that entry is 0.
        """
        ones = {p: jnp.ones_like(a) for p, a in state.frozen.items() if p in state.members.trained}
        kept = named_arrays(self.params(state._replace(frozen=state.frozen | ones)))
        return state.structure.part({path: kept[path] != 0 for path in ones})


def ensemble_algorithm(
    losses: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    rule: Rule,
    ids: Any,
    *,
    with_key: bool = False,
    member_batches: bool = False,
    member_chunk: int | None = None,
) -> Algorithm:
    """Train one member for each of the integers ``ids`` by any `Rule`.

    `masked_ensemble` describes the other arguments and the result.
    """
    optimizer = optax.with_extra_args_support(optimizer)

    def init(key: Array, params: Any, model_state: Any = None) -> State:
        structure = Structure.of(params)
        arrays = jax.tree.map(jnp.asarray, named_arrays(params))

        keys = [p for p, a in arrays.items() if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key)]
        if keys and not with_key:
            message = (
                f"params holds a random key, {keys[0]}, which stays the same for every step and "
                "member, and so does dropout's pattern. Pass with_key=True, and use the key that "
                "losses then gets."
            )
            warnings.warn(message, DreWarning, stacklevel=2)

        def init_member(member_id: Array) -> Member:
            trained, extras = rule.init_member(key, structure, arrays, member_id)
            optimizer_state = optimizer.init(structure.for_optimizer(trained))
            return Member(member_id, trained, optimizer_state, model_state, extras)

        members = over_members(init_member, jnp.asarray(ids, jnp.int32))
        # A weakly typed array would come back strong from the first step, and compile it twice.
        members = jax.tree.map(
            lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x, members
        )
        return State(jnp.int32(0), structure, rule.init_frozen(key, structure, arrays), members)

    def step(key: Array, state: State, batch: Any, **extra: Any) -> tuple[State, Info]:
        def step_member(member: Member, own_batch: Any = batch) -> tuple[Member, Info]:
            context = Context(state.step, fold_in(key, member.id, state.step), own_batch, extra)
            return _step_member(evaluate, optimizer, rule, state, member, context)

        if member_batches:
            _check_member_axis(batch, len(state.members.id))
        stacked = (state.members, batch) if member_batches else (state.members,)
        count = len(state.members.id)
        is_together = count == len(ids) and (member_chunk or count) >= count
        try:
            axis = MEMBER_AXIS if is_together and count > 1 else None
            members, info = over_members(step_member, *stacked, chunk=member_chunk, axis=axis)
        except NameError as error:
            if MEMBER_AXIS not in str(error):
                raise
            raise UserError(
                "MEMBER_AXIS needs two or more members, all in one chunk. Leave member_chunk out, "
                "and in a Method set couples_members=True."
            ) from None
        return state._replace(step=state.step + 1, members=members), info

    def evaluate(params: Any, member: Member, context: Context) -> Losses:
        keywords = {"key": context.key} if with_key else {}
        if member.model_state is not None:
            keywords["state"] = member.model_state
        return _checked(losses(params, context.batch, **keywords), member)

    def params(state: State) -> Any:
        def arrays_of(member: Member) -> Arrays:
            return state.frozen | rule.weights(state.frozen, member, None)

        return state.structure.whole(over_members(arrays_of, state.members))

    return Algorithm(init, step, params)


def over_members(
    function: Callable[..., Any], *stacked: Any, chunk: int | None = None, axis: str | None = None
) -> Any:
    """``vmap(function)(*stacked)``, for ``chunk`` members of each device at a time."""
    first = jax.tree.leaves(stacked)[0]
    if len(first) == 1:
        # Even over one member, vmap would keep convolutions from cuDNN's backward kernels.
        result = function(*take(stacked, 0))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)
    with own_mesh(first):
        if chunk is None or chunk >= len(first):
            return jax.vmap(function, axis_name=axis)(*stacked)
        in_chunks = functools.partial(_in_chunks, function, chunk)
        devices = _devices_over_members(first)
        if devices == 1:
            return in_chunks(stacked)
        by_device = jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[1:]), stacked)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), jax.vmap(in_chunks)(by_device))


def _in_chunks(function: Callable[..., Any], chunk: int, stacked: Any) -> Any:
    # A Python loop: inside a compiled one, a CPU's convolution gradients are very slow.
    parts = [
        over_members(function, *take(stacked, slice(start, start + chunk)))
        for start in range(0, len(jax.tree.leaves(stacked)[0]), chunk)
    ]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)


def _devices_over_members(leaf: Array) -> int:
    """Only explicit axes show in a type. Automatic ones may all hold members."""
    sharding = jax.typeof(leaf).sharding
    axes = [*sharding.mesh.auto_axes, *jax.tree.leaves(sharding.spec[0])]
    return math.gcd(len(leaf), math.prod(sharding.mesh.shape[name] for name in axes))


def _step_member(
    evaluate: Callable[[Any, Member, Context], Losses],
    optimizer: optax.GradientTransformationExtraArgs,
    rule: Rule,
    state: State,
    member: Member,
    context: Context,
) -> tuple[Member, Info]:
    structure = state.structure

    def weights_of(trained: Arrays) -> Arrays:
        return rule.weights(state.frozen, member._replace(trained=trained), context)

    def objective(weights: Arrays, trained: Arrays) -> tuple[Array, tuple[Losses, Arrays]]:
        batch_losses = evaluate(structure.whole(state.frozen | weights), member, context)
        value, logged = rule.objective(batch_losses, member._replace(trained=trained), context)
        return value, (batch_losses, logged)

    def value_at(tree: Any) -> Array:  # For optimisers that search along a line.
        return objective(weights_of(named_arrays(tree)), named_arrays(tree))[0]

    # The chain rule is applied in two parts, because rules that regrow weights need the dense one.
    weights, to_trained = jax.vjp(weights_of, member.trained)
    differentiate = jax.value_and_grad(objective, argnums=(0, 1), has_aux=True)
    (value, (batch_losses, logged)), (dense, direct) = differentiate(weights, member.trained)
    gradients = structure.for_optimizer(jax.tree.map(jnp.add, to_trained(dense)[0], direct))

    trained = structure.for_optimizer(member.trained)
    keywords = {"value": value, "grad": gradients, "value_fn": value_at, **context.extra}
    updates, optimizer_state = optimizer.update(
        gradients, member.optimizer_state, trained, **keywords
    )
    member = member._replace(
        trained=optax.apply_updates(member.trained, named_arrays(updates)),  # type: ignore[arg-type]
        optimizer_state=optimizer_state,
        model_state=batch_losses.state,
    )
    return rule.update(member, dense, context), Info(
        value, batch_losses.losses, logged, batch_losses.aux
    )


def _checked(result: Any, member: Member) -> Losses:
    returned = Losses(*result) if isinstance(result, tuple) else Losses(result)
    if jnp.ndim(returned.losses) != 1:
        raise ValueError(
            "losses must return one loss an example, of shape (examples,), but returned shape "
            f"{jnp.shape(returned.losses)}. Leave out the mean, or sum over the other axes."
        )
    if (returned.state is None) != (member.model_state is None):
        raise ValueError(
            "losses must return (losses, new_state) if and only if init was given a model_state. "
            "To return something else, use dre_jax.Losses(losses, aux=...)."
        )
    return returned


def _check_member_axis(batch: Any, members: int) -> None:
    for leaf in jax.tree.leaves(batch):
        if jnp.shape(leaf)[:1] != (members,):
            raise ValueError(
                f"With member_batches, each array of the batch starts with an axis of {members} "
                f"members; one has shape {jnp.shape(leaf)}."
            )

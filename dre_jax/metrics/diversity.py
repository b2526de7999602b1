"""Uncertainty, and how much an ensemble's members differ."""

import itertools
from typing import Any

import jax
import numpy as np

from dre_jax.metrics.inputs import (
    SMALLEST_PROBABILITY,
    AnyArray,
    as_array,
    checked_probs,
    namespace,
)


def entropy(probs: AnyArray) -> AnyArray:
    """Each example's entropy in nats, shape (examples,)."""
    probs = checked_probs(probs)
    xp = namespace(probs)
    return -(probs * xp.log(xp.maximum(probs, SMALLEST_PROBABILITY))).sum(axis=-1)


def mutual_information(member_probs: AnyArray) -> AnyArray:
    """The entropy of the mean minus the members' mean entropy, shape (examples,)."""
    member_probs = checked_probs(member_probs, "member_probs", ndim=3)
    members_mean = sum(entropy(probs) for probs in member_probs) / len(member_probs)
    return namespace(member_probs).maximum(entropy(member_probs.mean(axis=0)) - members_mean, 0)


def disagreement(member_probs: AnyArray) -> AnyArray:
    """The share of examples on which two members' labels differ, averaged over pairs.

    It is NaN for a single member.
    """
    return example_disagreement(member_probs).mean()


def example_disagreement(member_probs: AnyArray) -> AnyArray:
    """For each example, the share of member pairs whose labels differ."""
    votes = checked_probs(member_probs, "member_probs", ndim=3).argmax(axis=-1)
    differing = sum((votes != member[None]).sum(axis=0) for member in votes)
    return differing / (len(votes) * (len(votes) - 1) or np.nan)


def mask_overlap(masks: Any) -> AnyArray:
    """The weights that two members both keep over those that either keeps, averaged over pairs.

    ``masks`` is non-zero where a weight is kept. It has an array or a pytree for each member, or is
    a pytree with a leading member axis, as `Algorithm.masks` gives. It is NaN for one member.
    """
    members = [_leaves(each) for each in masks] if isinstance(masks, list | tuple) else []
    if len({tuple(leaf.shape for leaf in member) for member in members}) != 1:
        members = list(map(list, zip(*_leaves(masks), strict=True)))
    xp = namespace(*itertools.chain(*members))
    kept = [xp.concatenate([leaf.ravel() != 0 for leaf in member]) for member in members]
    ratios = [(a & b).sum() / (a | b).sum() for a, b in itertools.combinations(kept, 2)]
    return xp.stack(ratios).mean() if ratios else np.nan


def _leaves(tree: Any) -> list[AnyArray]:
    def is_array(node: Any) -> bool:  # As nested lists.
        return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))

    return [as_array(leaf, "masks") for leaf in jax.tree.leaves(tree, is_array)]

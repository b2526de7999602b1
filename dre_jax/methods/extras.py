"""Named groups of arrays among a member's extras, such as its masks."""

from dre_jax.core.algorithm import Member
from dre_jax.core.leaves import Arrays


def named(name: str, arrays: Arrays) -> Arrays:
    """A tree of arrays as entries of a member's extras."""
    return {f"{name}/{path}": array for path, array in arrays.items()}


def group(member: Member, name: str) -> Arrays:
    """The inverse of `named`."""
    entries = (key.partition("/") for key in member.extras)
    return {
        path: member.extras[f"{owner}/{path}"]
        for owner, _, path in entries
        if owner == name and path
    }


def with_group(member: Member, name: str, arrays: Arrays) -> Member:
    return member._replace(extras=member.extras | named(name, arrays))

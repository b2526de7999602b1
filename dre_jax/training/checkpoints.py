"""Checkpoints: a versioned flat dictionary of arrays. The only module that knows Orbax."""

import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from dre_jax import hosts
from dre_jax.errors import TrainingError, UserError
from dre_jax.files import check_version
from dre_jax.methods.interface import Member, State

FORMAT_VERSION = 1
_SEPARATOR = ":"  # Parameter paths have slashes, which Orbax would take for folders.


def save(folder: Path, step: int, state: State) -> None:
    """Save the state, and only then drop older checkpoints. All processes of a run call it."""
    folder = folder.absolute()
    partial = folder / "partial"

    def is_needed() -> bool:
        _remove_partial(folder)
        return step not in _steps(folder)

    def commit() -> None:
        partial.rename(folder / str(step))
        for older in _steps(folder)[:-1]:
            shutil.rmtree(folder / str(older), ignore_errors=True)

    try:
        if hosts.on_first(is_needed):
            with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
                checkpointer.save(partial, _flatten(state, step))
            hosts.on_first(commit)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        _remove_partial(folder)
        raise TrainingError(
            f"Could not save a checkpoint in {folder}: {str(error).splitlines()[0]}. Earlier "
            "checkpoints are intact; free some space and run the same command to resume."
        ) from error


def restore(folder: Path) -> tuple[int, State] | None:
    """The newest checkpoint's step and state as NumPy arrays, whatever devices wrote it."""
    steps = _steps(folder)
    if not steps:
        return None
    path = folder.absolute() / str(steps[-1])
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
            names = checkpointer.metadata(path).item_metadata.tree
            as_numpy = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
            flat = checkpointer.restore(path, restore_args=as_numpy)
    except Exception as error:  # Orbax has no error class for a damaged checkpoint.
        raise UserError(
            f"The checkpoint {path} is damaged ({type(error).__name__}). Restore it from a copy, "
            "or train into another --workdir."
        ) from error
    check_version(path, int(flat["format_version"]), FORMAT_VERSION)
    return int(flat["step"]), _unflatten(flat)


def _steps(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def _remove_partial(folder: Path) -> None:
    for path in folder.glob("partial*"):
        shutil.rmtree(path, ignore_errors=True)


def _flatten(state: State, step: int) -> dict[str, np.ndarray | jax.Array]:
    groups = {"shared": state.shared, **state.members._asdict()}
    flat = {"format_version": np.array(FORMAT_VERSION), "step": np.array(step)}
    flat["id"] = groups.pop("id")
    for group, arrays in groups.items():
        flat |= {f"{group}/{path}".replace("/", _SEPARATOR): arrays[path] for path in arrays}
    return dict(flat)


def _unflatten(flat: dict[str, np.ndarray]) -> State:
    groups: dict[str, dict] = {group: {} for group in ("shared", *Member._fields[1:])}
    for name, array in flat.items():
        group, _, path = name.replace(_SEPARATOR, "/").partition("/")
        if path:
            groups[group][path] = array
    return State(groups.pop("shared"), Member(flat["id"], *groups.values()))  # type: ignore[arg-type]

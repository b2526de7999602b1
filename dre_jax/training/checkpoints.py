"""Checkpoints: a versioned flat dictionary of arrays. The only module that knows Orbax."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from dre_jax import hosts, migrations, terminal
from dre_jax.core.algorithm import State
from dre_jax.core.leaves import named_leaves
from dre_jax.errors import Interrupted, TrainingError, UserError, abbreviated, byte_size
from dre_jax.files import check_version

FORMAT_VERSION = 2
_SEPARATOR = ":"  # Paths have slashes, which Orbax would take for folders.
# Orbax takes these for a pattern or an address, and TensorStore opens only UTF-8 paths.
_MISREAD = re.compile("[][*?:\\\\\ud800-\udfff]")
_PART = "ocdbt.process_0"
_METADATA_BYTES = 1_000_000


@contextlib.contextmanager
def background_saving(
    folder: Path, last_step: int | None = None
) -> Iterator[Callable[[State], None]]:
    """Yields a function that starts a `save`, once the one before is done. Leaving waits too.

    All processes of a run call it, and the first one writes.
    """
    pending: list[Future[None]] = []

    def wait() -> None:
        while pending:
            pending.pop().result()

    def start(state: State) -> None:
        hosts.on_first(wait)
        if hosts.is_first():
            state = without_optimizer(state) if state.step == last_step else state
            pending.append(writer.submit(save, folder, state))

    with ThreadPoolExecutor(1) as writer:
        try:
            yield start
        except Interrupted:  # Its message promises a checkpoint.
            hosts.on_first(wait)
            raise
        hosts.on_first(wait)
    if hosts.is_first():
        _remove(folder, _steps(folder)[:-1])


def save(folder: Path, state: State) -> None:
    """Save the state, and only then drop all other checkpoints but the one before."""
    folder = folder.absolute()
    step = int(state.step)
    arrays = jax.device_get(named_leaves(jax.tree.map(_without_key_type, state)))
    flat = {path.replace("/", _SEPARATOR): np.asarray(array) for path, array in arrays.items()}
    try:
        _remove_partial(folder)
        _write(folder / "partial", flat | {"format_version": np.array(FORMAT_VERSION)})
        # The run went back, so those from this step on are damaged.
        _remove(folder, [other for other in _steps(folder) if other >= step])
        (folder / "partial").rename(folder / str(step))
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        _remove_partial(folder)
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0].split(" [")[0]
        raise TrainingError(
            f"Could not save a checkpoint in {folder}: {cause}. Earlier checkpoints are intact; "
            "free some space and run the same command to resume."
        ) from error
    _remove(folder, _steps(folder)[:-2])


def has_any(folder: Path) -> bool:
    return bool(_steps(folder))


def read(folder: Path) -> dict[str, np.ndarray] | None:
    """The newest whole checkpoint's arrays by their path in a `State`, whatever wrote it."""
    paths = [folder.absolute() / str(step) for step in reversed(_steps(folder))]
    if not paths:
        return None
    for path in paths:
        flat = _read(path)
        if flat:
            break
    else:
        raise UserError(
            f"The checkpoint {paths[0]} is damaged. Restore it from a copy, or train into another "
            "--workdir."
        )
    if path != paths[0]:
        terminal.say(f"Warning: the checkpoint {paths[0]} is damaged. Using the older {path.name}.")
    version = int(flat.pop("format_version"))
    check_version(path, version, FORMAT_VERSION)
    names = (migrations.checkpoint_path(name.split(_SEPARATOR), version) for name in flat)
    return migrations.with_wider_heads(dict(zip(names, flat.values(), strict=True)))


def without_optimizer(state: State) -> State:
    """As the last step's checkpoint is saved, since no step follows it."""
    return state._replace(members=state.members._replace(optimizer_state=None))


def restore(folder: Path, like: State, last_step: int | None = None) -> State | None:
    """The newest checkpoint, as a state of the shapes in ``like``."""
    arrays = read(folder)
    if arrays is None:
        return None
    like = without_optimizer(like) if arrays["step"] == last_step else like
    # Orbax's separator may also stand in the name of a user's parameter.
    wanted = {p.replace(_SEPARATOR, "/"): leaf for p, leaf in named_leaves(like).items()}
    missing = [path for path in wanted if path not in arrays]
    if missing:
        raise UserError(
            f"The checkpoint in {folder} is of another model or optimiser: it lacks "
            f"{abbreviated(missing, 3)}."
        )
    leaves = [
        jax.random.wrap_key_data(jax.device_put(arrays[path])) if _is_key(leaf) else arrays[path]
        for path, leaf in wanted.items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _write(path: Path, flat: dict[str, np.ndarray]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # On a full disk, Orbax's threads print pages of tracebacks.
    needed = _METADATA_BYTES + sum(array.nbytes for array in flat.values())
    if shutil.disk_usage(path.parent).free < needed:
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} for {byte_size(needed)}")
    with _checkpointer() as checkpointer:
        if _is_plain(path):
            checkpointer.save(path, flat)
            return
        with tempfile.TemporaryDirectory() as scratch:
            checkpointer.save(Path(scratch, path.name), flat)
            shutil.move(Path(scratch, path.name), path)


def _read(path: Path) -> dict[str, np.ndarray] | None:
    # Writing under a path that it misread, Orbax left its one process's part unmerged.
    is_unmerged = (path / _PART).is_dir() and not (path / "manifest.ocdbt").exists()
    with contextlib.ExitStack() as stack:
        if is_unmerged or not _is_plain(path):
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()), path.name)
            for source in (path, path / _PART)[: 1 + is_unmerged]:
                shutil.copytree(source, scratch, dirs_exist_ok=True)
            path = scratch
        try:
            with _checkpointer() as checkpointer:
                names = checkpointer.metadata(path).item_metadata.tree
                as_numpy = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
                return checkpointer.restore(path, restore_args=as_numpy)
        except MemoryError:
            raise
        except Exception:  # Orbax has no error class for a damaged checkpoint.
            return None


def _is_plain(path: Path) -> bool:
    return not any(map(_MISREAD.search, path.parts[1:]))


def _checkpointer() -> ocp.Checkpointer:
    # Each process works alone, and so may do it beside the collectives of training.
    index = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _without_key_type(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _steps(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def _remove(folder: Path, steps: list[int]) -> None:
    for step in steps:
        shutil.rmtree(folder / str(step), ignore_errors=True)


def _remove_partial(folder: Path) -> None:
    for path in folder.glob("partial*"):
        shutil.rmtree(path, ignore_errors=True)

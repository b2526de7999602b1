"""Where data sets and caches live."""

import os
from pathlib import Path

import platformdirs

from dre_jax.errors import UserError


def cache_dir() -> Path:
    return platformdirs.user_cache_path("dre_jax")


def data_dir(setting: str | None) -> Path:
    folder = Path(setting or os.environ.get("DRE_DATA_DIR") or cache_dir()).expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise UserError(f"data.dir must be a folder, but {folder} is a file.")
    return folder


def writable(root: Path) -> Path:
    """``root``, or the user's cache folder if ``root`` is read-only."""
    existing = next(folder for folder in (root, *root.absolute().parents) if folder.exists())
    # The system lets root write anywhere, also where the owner did not mean it to.
    is_writable = os.access(existing, os.W_OK) and existing.stat().st_mode & 0o222
    return root if is_writable else cache_dir()

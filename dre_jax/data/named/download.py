"""Finding a named set's files in ``data.dir``, and downloading or unpacking them if need be."""

import contextlib
import errno
import shutil
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pooch
import requests

from dre_jax import terminal
from dre_jax.data.cache import writable
from dre_jax.errors import UserError
from dre_jax.files import errors_naming

_TIMEOUT_SECONDS = 30
_HEADERS = {"User-Agent": "dre-jax"}  # Some hosts refuse the default one.
_OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EIO)
_ABANDONED_SECONDS = 24 * 3600
_MOST_UNPACKED_BYTES = 50 << 30


class Remote(NamedTuple):
    url: str
    checksum: str | None = None  # "sha256:..." or "md5:..."
    size: int | None = None  # Checked where no checksum is published.

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def find(root: Path, names: Sequence[str]) -> Path | None:
    """The first of ``names`` under ``root``, or in the cache that stands in for a read-only one."""
    places = (folder / name for folder in (root, writable(root)) for name in names)
    return next((place for place in places if place.exists()), None)


def fetch(root: Path, remote: Remote, subfolder: str = "") -> Path:
    """The file from ``root / subfolder``, downloaded first if it is not there."""
    path = find(root, [str(Path(subfolder, remote.name))])
    if path:
        return path

    def download(url: str, partial: str, _: object) -> None:
        _download(url, Path(partial), remote)

    pooch.get_logger().setLevel("WARNING")
    try:
        # Pooch moves the file into place only once its checksum is right.
        return Path(
            pooch.retrieve(
                remote.url,
                remote.checksum or None,
                remote.name,
                writable(root) / subfolder,
                downloader=download,
            )
        )
    except requests.HTTPError as error:
        cause = f"the download failed (the server answered {str(error).partition(' for url')[0]})"
    except requests.RequestException as error:
        cause = f"the download failed ({type(error).__name__}; is this machine offline?)"
    except ValueError:
        cause = "the download failed its checksum and was discarded"
    raise UserError(
        f"{remote.name} is not in {root / subfolder}, and {cause}. Get {remote.url} by hand and "
        f"put it at {root / subfolder / remote.name}, or point data.dir or DRE_DATA_DIR at a "
        "folder that has it."
    )


def unpacked(root: Path, versions: Mapping[str, Remote]) -> Path:
    """The first of the folders in ``versions`` that exists, unpacked from its archive if none does.

    Only the first archive is ever downloaded.
    """
    path = find(root, list(versions))
    if path:
        return path
    for folder, remote in versions.items():
        archive = find(root, [remote.name])
        if archive:
            return extract(archive, folder, writable(root))
    folder, remote = next(iter(versions.items()))
    return extract(fetch(root, remote), folder, writable(root))


def damaged(path: Path, cause: str) -> UserError:
    return UserError(
        f"{path} is truncated or damaged: {cause.rstrip('.:')}. Replace it, or delete the data set "
        "to have it downloaded again."
    )


def extract(archive: Path, folder: str, parent: Path) -> Path:
    """Unpack the archive's top-level ``folder`` into ``parent``, whole or not at all."""
    terminal.say(f"Unpacking {archive}")
    parent.mkdir(parents=True, exist_ok=True)
    for leftover in parent.glob(".unpacking-*"):  # A newer one may be another run's.
        if time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS:
            shutil.rmtree(leftover, ignore_errors=True)
    with (
        errors_naming(parent),
        tempfile.TemporaryDirectory(dir=parent, prefix=".unpacking-") as scratch,
    ):
        try:
            _write_files(archive, Path(scratch))
        except Exception as error:  # Damage comes as many kinds, down to a name that is too long.
            if isinstance(error, UserError) or getattr(error, "errno", None) in _OF_THE_DISK:
                raise
            raise damaged(archive, (str(error) or "it ends early").splitlines()[0]) from None
        if not (Path(scratch) / folder).is_dir():
            raise UserError(f"{archive} does not hold the folder {folder}. Replace the file.")
        try:
            (Path(scratch) / folder).rename(parent / folder)
        except OSError:
            if not (parent / folder).is_dir():  # Otherwise another run was quicker.
                raise
    return parent / folder


def _write_files(archive: Path, target: Path) -> None:
    def check_size(sizes: Iterable[int]) -> None:
        if sum(sizes) > _MOST_UNPACKED_BYTES:
            raise UserError(f"{archive} unpacks to over {_MOST_UNPACKED_BYTES >> 30} GB.")

    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            check_size(entry.file_size for entry in zipped.infolist())
            zipped.extractall(target)
        return
    with tarfile.open(archive) as tar:
        files = [member for member in tar if member.isfile()]
        check_size(member.size for member in files)
        tar.extractall(target, files, filter="data")
        while tar.fileobj.read(1 << 20):  # gzip checks its CRC only at the very end.
            pass


def _download(url: str, partial: Path, remote: Remote) -> None:
    terminal.say(f"Downloading {url}")
    with errors_naming(partial.parent), contextlib.ExitStack() as stack:
        response = stack.enter_context(
            requests.get(url, headers=_HEADERS, stream=True, timeout=_TIMEOUT_SECONDS)
        )
        response.raise_for_status()
        total = int(response.headers.get("content-length") or remote.size or 1)
        advance = stack.enter_context(terminal.progress(remote.name, total))
        file = stack.enter_context(partial.open("wb"))
        for block in response.iter_content(1 << 20):
            file.write(block)
            advance(min(file.tell(), total))
    if remote.checksum is None and partial.stat().st_size != remote.size:
        raise ValueError("wrong size")

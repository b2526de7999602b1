"""Atomic writes, strict JSON, .npz files and format versions."""

import contextlib
import csv
import dataclasses
import glob
import hashlib
import io
import json
import math
import os
import re
import tempfile
import uuid
import zipfile
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from dre_jax.errors import UserError

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")  # noqa: RUF001
_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")
Kind = TypeVar("Kind")
PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """A binary file that replaces ``path`` only once it is whole."""
    remove_partial(path.parent, glob.escape(path.name))
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with errors_naming(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial(folder: Path, names: str = "*") -> None:
    """What a killed `atomic_write` left."""
    for leftover in folder.glob(f".{names}.????????.partial"):
        leftover.unlink(missing_ok=True)


@contextlib.contextmanager
def errors_naming(path: PathLike) -> Iterator[None]:
    """The system's error for a full disk does not say where."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = os.fspath(path)
        raise


def make_writable(folder: Path) -> None:
    """Make the folder, or say now that nothing can be written there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}. Choose another.") from None


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def to_plain(value: Any) -> Any:
    """``value`` as strict JSON has it: infinity is the string "inf" and NaN is None."""
    if hasattr(value, "_asdict") or dataclasses.is_dataclass(value):
        value = value._asdict() if hasattr(value, "_asdict") else vars(value)
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if hasattr(value, "__array__"):
        return to_plain(np.asarray(value).tolist())
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def from_plain(kind: type[Kind], content: Any) -> Kind:
    """The inverse of `to_plain`, for a named tuple or a dataclass. It raises ValueError."""
    import pydantic  # The calibrators do without it until one is read.

    return pydantic.TypeAdapter(kind).validate_python(content)


def write_versioned(path: PathLike, value: Any, version: int) -> None:
    write_json(Path(path), {"format_version": version} | to_plain(value))


def read_versioned(path: PathLike, kind: type[Kind], newest_version: int) -> Kind:
    content = read_json(Path(path), newest_version)
    try:
        return from_plain(kind, content)
    except ValueError as error:
        cause = " ".join(str(error).split("[")[0].split())
        raise UserError(f"{path} is not a file of {kind.__name__}: {cause}.") from None


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(to_plain(value), indent=indent, allow_nan=False)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def parse_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def read_json(path: Path, newest_version: int) -> dict[str, Any]:
    """Read one of our JSON files, refusing a damaged one or one from a later release."""
    content = parse_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    check_version(path, version, newest_version)
    return content


def check_version(path: Path, version: object, newest: int) -> None:
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by dre_jax: it has no format version.")
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, and this release of dre_jax reads up to "
            f"{newest}. Upgrade dre_jax to open it."
        )


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        np.savez(file, **arrays)


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    """The arrays of an .npz file, each read when asked for. Nothing is unpickled."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    try:
        arrays = _Npz(path)  # type: ignore[arg-type]
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise UserError(
            f"{path} is truncated, or not an .npz file as numpy.savez writes them."
        ) from None
    with arrays:
        yield arrays


class _Npz(np.lib.npyio.NpzFile):
    def __getitem__(self, name: str) -> Any:
        try:
            return np.asarray(super().__getitem__(name))
        except KeyError:
            raise
        except Exception as error:  # Damage comes as many kinds.
            cause = str(error)
            if "allow_pickle" in cause:
                cause = "it holds Python objects. Save it as numbers, or as text with astype(str)"
            raise UserError(f"The array {name} cannot be read: {cause}.") from None


def texts(array: np.ndarray) -> tuple[str, ...]:
    """An array's entries as text, whether it holds text, bytes or numbers."""
    items = array.tolist()
    return tuple(i.decode(errors="replace") if isinstance(i, bytes) else str(i) for i in items)


def check_output(path: Path, is_replaceable: bool) -> None:
    if path.exists() and not is_replaceable:
        raise UserError(f"{path} exists, and is no earlier output of this command. Name another.")
    make_writable(path.parent)


def content_of(name: str, sizes: Container[str] | None = None) -> str:
    """A file's size and digest. Nothing, if it is absent or has none of ``sizes``."""
    if not os.path.isfile(name):  # noqa: PTH113 (a Path refuses very long names)
        return ""
    if sizes is not None and str(Path(name).stat().st_size) not in sizes:
        return ""
    with Path(name).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return f"{file.tell()}-{digest[:16]}"


def read_json_lines(path: Path) -> list[Any]:
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):  # A crash can leave half a line.
            records.append(json.loads(line))
    return records


def append_json_line(path: Path, record: Any) -> None:
    with errors_naming(path), path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        is_torn = file.read() not in (b"", b"\n")
        file.write(b"\n" * is_torn + f"{to_json(record)}\n".encode())
        file.flush()
        os.fsync(file.fileno())


def write_csv(path: Path, table: Iterable[Sequence[str]]) -> None:
    with atomic_write(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        csv.writer(text).writerows([*map(as_text, row)] for row in table)
        text.detach()


def as_text(cell: str) -> str:
    """A cell that a spreadsheet would run as a formula gets a leading apostrophe."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell

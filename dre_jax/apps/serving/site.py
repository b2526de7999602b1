"""``dre-jax export --web``, and the description of a model that its page and the service share."""

import collections
import contextlib
import hashlib
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dre_jax.apps.servers import PAGES
from dre_jax.data.cache import data_dir, writable
from dre_jax.data.named.download import Remote, fetch, find
from dre_jax.data.targets import Target
from dre_jax.errors import UserError
from dre_jax.files import atomic_write, content_of, make_writable, write_json
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.onnx.export import export_onnx
from dre_jax.inference.prediction import Prediction

RUNTIME = "onnxruntime-web@1.22.0"
# With the names that they get in the site. Hosts know .js better than .mjs.
_RUNTIME_FILES = {
    "ort.wasm.min.mjs": (
        "ort.js",
        "6ef726f355b791129f7ddf3f62e7877a16b9b777abe87004b8ab306e6b9cf265",
    ),
    "ort-wasm-simd-threaded.mjs": (
        "ort-wasm.js",
        "30dd851d9c00622940500f71ddd2ff8820c5cb65270816080175b958705385a8",
    ),
    "ort-wasm-simd-threaded.wasm": (
        "ort.wasm",
        "71aef04959c5c1b6de461b6538e2058e306610034a85aad2742d0c7fd4533fe4",
    ),
}
_PAGE_FILES = {"predict.html": "index.html", "browser.js": "backend.js"} | {
    n: n for n in ("predict.js", "pixels.js", "table.js", "style.css")
}


def description(ensemble: Ensemble, title: str) -> dict[str, Any]:
    form = ensemble.network.preprocess.form
    targets = [
        target.description
        | {"catches": [target.class_names[each.label] for each in target.decision.rule.catch]}
        for target in ensemble.targets
    ]
    return {"title": title, "targets": targets, **form._asdict()}


def answer(targets: Sequence[Target], batch: Sequence[Prediction], row: int) -> dict[str, Any]:
    """With several targets, each field but the detector's holds a value for each, by name."""
    fields: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for target, found in zip(targets, batch, strict=True):
        for name, column in ({"decision": found.decision} | found.columns()).items():
            fields[name][target.name] = column[row].item()
        fields["probs"][target.name] = dict(
            zip(target.class_names, found.probs[row].tolist(), strict=True)
        )
    detected = {name: column[row].item() for name, column in batch[0].detected().items()}
    own = fields if len(targets) > 1 else {name: each.popitem()[1] for name, each in fields.items()}
    return {**own, "unknown": None, **detected}


def site_files(ensemble: Ensemble, folder: Path) -> dict[str, Path]:
    """Those to copy, by their names in the site. What would stop the export is refused first."""
    is_ours = (folder / "ort.js").exists() or (folder.is_dir() and not any(folder.iterdir()))
    if folder.exists() and not is_ours:
        raise UserError(f"{folder} exists, and is no earlier output of this command. Name another.")
    if ensemble.network.preprocess.pixel_range:
        raise UserError("This model reads images of over 8 bits, which browsers cannot. Use serve.")
    return _runtime() | {name: PAGES / source for source, name in _PAGE_FILES.items()}


def export_site(ensemble: Ensemble, folder: Path, title: str) -> None:
    files = site_files(ensemble, folder)
    make_writable(folder)
    # First, since they mark the folder as ours even if the export then fails.
    for name, source in files.items():
        with atomic_write(folder / name) as file:
            file.write(source.read_bytes())
    export_onnx(ensemble, folder / "model.onnx")
    # A browser keeps the model, and knows by this that it has changed.
    version = {"version": content_of(str(folder / "model.onnx"))}
    write_json(folder / "model.json", description(ensemble, title) | version)


def _runtime() -> dict[str, Path]:
    """ONNX Runtime for browsers, from the data folder. It is fetched once."""
    root = data_dir(None)
    files = {}
    if not all(find(root, [f"{RUNTIME}/{name}"]) for name in _RUNTIME_FILES):
        _through_npm(writable(root) / RUNTIME)
    for name, (in_site, digest) in _RUNTIME_FILES.items():
        remote = Remote(f"https://cdn.jsdelivr.net/npm/{RUNTIME}/dist/{name}", f"sha256:{digest}")
        files[in_site] = path = fetch(root, remote, RUNTIME)
        if hashlib.sha256(path.read_bytes()).hexdigest() != digest:
            raise UserError(f"{path} is not that of {RUNTIME}. Delete it, and try again.")
    return files


def _through_npm(folder: Path) -> None:
    """Where npm is installed, it knows the mirror or proxy that this machine must use."""
    npm = shutil.which("npm")
    if not npm:
        return
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(subprocess.SubprocessError):
        command = [npm, "pack", "--ignore-scripts", "--fetch-retries=0", RUNTIME]
        subprocess.run(command, cwd=scratch, capture_output=True, check=True, timeout=120)
        make_writable(folder)
        with tarfile.open(next(Path(scratch).glob("*.tgz"))) as archive:
            for name in _RUNTIME_FILES:
                with atomic_write(folder / name) as file:
                    file.write(archive.extractfile(f"package/dist/{name}").read())  # type: ignore[union-attr]

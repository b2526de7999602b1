"""Diabetic retinopathy (EyePACS), from the user's own download of the Kaggle competition."""

import collections
from pathlib import Path

import numpy as np

from dre_jax.config.schema import DataConfig
from dre_jax.data.dataset import Dataset
from dre_jax.data.decoding.files import Files, decode_files
from dre_jax.data.listing.csv_files import list_csv
from dre_jax.data.named.download import find
from dre_jax.data.request import Request
from dre_jax.data.splitting.splits import stratified_order
from dre_jax.errors import UserError

_PLACES = [f"{f}trainLabels.csv" for f in ("retinopathy/", "diabetic-retinopathy-detection/", "")]
_HELD_OUT = {"test": 0.2, "val": 0.3}  # Running shares of the patients.


def read_retinopathy(
    lowest_ill: int | None, request: Request, is_balanced: bool = False
) -> Dataset:
    """Levels 0 to 4, or those below ``lowest_ill`` against the others."""
    table = find(request.root, _PLACES)
    if table is None:
        raise UserError(
            "Diabetic retinopathy cannot be downloaded for you. Get it from "
            "https://www.kaggle.com/c/diabetic-retinopathy-detection and put trainLabels.csv and "
            f"the folder train in {request.root / 'retinopathy'}."
        )
    files = list_csv(table, DataConfig(images=str(table.parent / "train")))["train"]
    labels = (
        [str(int(level >= str(lowest_ill))) for level in files.labels]
        if lowest_ill
        else files.labels
    )
    # A patient's two eyes are alike, so both go into one split.
    patients = [Path(path).stem.partition("_")[0] for path in files.paths]
    worst = dict(sorted(zip(patients, labels, strict=True)))
    order = stratified_order(np.array(list(worst.values())), request.seed)
    position = dict(zip(worst, np.argsort(order) / len(order), strict=True))
    splits: dict[str, Files] = collections.defaultdict(Files)
    for path, label, patient in zip(files.paths, labels, patients, strict=True):
        split = next((name for name, end in _HELD_OUT.items() if position[patient] < end), "train")
        splits[split].add(path, label)
    if is_balanced:
        splits = {name: _balanced(part, request.seed) for name, part in splits.items()}
    return decode_files(table, splits, request)


def _balanced(files: Files, seed: int) -> Files:
    """A random choice of each class, as many as the rarest has."""
    most, kept = min(collections.Counter(files.labels).values()), Files()
    taken: collections.Counter[str] = collections.Counter()
    for index in np.random.RandomState(seed).permutation(len(files.paths)):
        taken[label := files.labels[index]] += 1
        if taken[label] <= most:
            kept.add(files.paths[index], label)
    return kept

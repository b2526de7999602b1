"""Public sets that come as image files: subsets of ImageNet, and retinopathy.

ImageNet's subsets publish no test labels, so their folder val is our test split.
"""

import collections
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dre_jax.config.schema import DataConfig
from dre_jax.data.dataset import Dataset
from dre_jax.data.decoding.files import decode_files
from dre_jax.data.decoding.survey import ReadOptions
from dre_jax.data.listing.csv_files import list_csv
from dre_jax.data.listing.examples import Example, Listing, of_class
from dre_jax.data.listing.folder_tree import list_tree
from dre_jax.data.listing.folders import image_files
from dre_jax.data.named.download import Remote, damaged, find, unpacked
from dre_jax.data.splitting.splits import stratified_order
from dre_jax.errors import UserError

TINY_IMAGENET = {
    "tiny-imagenet-200": Remote(
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip", "md5:90528d7ca1a48142e341f4ef8d21d0de"
    )
}
FAST_AI_SIDE = 160
_FAST_AI = "https://s3.amazonaws.com/fast-ai-imageclas/"
# By folder, from the smallest images to the largest.
IMAGENETTE = {
    folder: Remote(f"{_FAST_AI}{folder}.tgz", f"sha256:{digest}")
    for folder, digest in {
        "imagenette2-160": "64d0c4859f35a461889e0147755a999a48b49bf38a7e0f9bd27003f10db02fe5",
        "imagenette2-320": "569b4497c98db6dd29f335d1f109cf315fe127053cedf69010d047f0188e158c",
        "imagenette2": "6cbfac238434d89fe99e651496f0812ebc7a10fa62bd42d6874042bf01de4efd",
    }.items()
}
IMAGEWOOF = {
    folder: Remote(f"{_FAST_AI}{folder}.tgz", size=size)
    for folder, size in {
        "imagewoof2-160": 92_612_825,
        "imagewoof2-320": 328_387_740,
        "imagewoof2": 1_343_715_595,
    }.items()
}
_PLACES = [f"{f}trainLabels.csv" for f in ("retinopathy/", "diabetic-retinopathy-detection/", "")]
_HELD_OUT = {"test": 0.2, "val": 0.3}  # Running shares of the patients.


def read_tiny_imagenet(reading: ReadOptions) -> Dataset:
    folder = unpacked(reading.root, TINY_IMAGENET)
    examples = []
    for wnid in sorted(line[0] for line in _fields(folder / "wnids.txt", 1)):
        paths = list(image_files(folder / "train" / wnid))
        if not paths:
            raise damaged(folder / "train" / wnid, "it has no images")
        examples += [Example(path, of_class(wnid)) for path in paths]
    # Many users have moved the validation images into class folders for torchvision.
    by_name = {Path(path).name: path for path in image_files(folder / "val")}
    for name, wnid, *_ in _fields(folder / "val" / "val_annotations.txt", 2):
        path = by_name.get(name, str(folder / "val" / "images" / name))
        examples.append(Example(path, of_class(wnid), "test"))
    return decode_files(folder, Listing(examples), reading)


def read_fast_ai(versions: dict[str, Remote], reading: ReadOptions) -> Dataset:
    side = max(reading.model_shape or [reading.config.image_size or FAST_AI_SIDE])
    large_enough = list(versions.items())[(side > 160) + (side > 320) :]
    folder = unpacked(reading.root, dict(large_enough))
    found = list_tree(folder, list(image_files(folder)), DataConfig(layout="folders")).examples
    if {example.split for example in found} != {"train", "val"}:
        raise damaged(folder, "it needs the folders train and val")
    examples = [e._replace(split=e.split.replace("val", "test")) for e in found if e.labels]
    return decode_files(folder, Listing(examples), reading)


def _fields(path: Path, least: int) -> list[list[str]]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise damaged(path, str(error.strerror)) from None
    lines = [line.split() for line in text.splitlines() if line.strip()]
    if not lines or min(map(len, lines)) < least:
        raise damaged(path, "a line is incomplete")
    return lines


def read_retinopathy(
    lowest_ill: int | None, reading: ReadOptions, is_balanced: bool = False
) -> Dataset:
    """Levels 0 to 4, or those below ``lowest_ill`` against the others."""
    table = find(reading.root, _PLACES)
    if table is None:
        raise UserError(
            "Diabetic retinopathy cannot be downloaded for you. Get it from "
            "https://www.kaggle.com/c/diabetic-retinopathy-detection and put trainLabels.csv and "
            f"the folder train in {reading.root / 'retinopathy'}."
        )
    listed = list_csv(table, DataConfig(images=str(table.parent / "train"))).examples
    labels = [str(int(str(e.label) >= str(lowest_ill)) if lowest_ill else e.label) for e in listed]
    # A patient's two eyes are alike, so both go into one split.
    patients = [Path(example.path).stem.partition("_")[0] for example in listed]
    worst = dict(sorted(zip(patients, labels, strict=True)))
    order = stratified_order(np.array(list(worst.values())), reading.seed)
    position = dict(zip(worst, np.argsort(order) / len(order), strict=True))
    splits = collections.defaultdict(list)
    for example, label, patient in zip(listed, labels, patients, strict=True):
        split = next((name for name, end in _HELD_OUT.items() if position[patient] < end), "train")
        splits[split].append(Example(example.path, of_class(label), split))
    parts = (_balanced(part, reading.seed) if is_balanced else part for part in splits.values())
    return decode_files(table, Listing([*itertools.chain(*parts)]), reading)


def _balanced(examples: list[Example], seed: int) -> Iterator[Example]:
    """A random choice of each class, as many as the rarest has."""
    most = min(collections.Counter(example.label for example in examples).values())
    taken = collections.Counter[str | None]()
    for index in np.random.RandomState(seed).permutation(len(examples)):
        taken[examples[index].label] += 1
        if taken[examples[index].label] <= most:
            yield examples[index]

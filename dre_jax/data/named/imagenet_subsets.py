"""TinyImageNet (Stanford CS231n), and Imagenette and Imagewoof (fast.ai).

Their test labels are not published, so the folder named val is our test split.
"""

from pathlib import Path

from dre_jax.config.schema import DataConfig
from dre_jax.data.dataset import Dataset
from dre_jax.data.decoding.files import Files, decode_files
from dre_jax.data.listing.folder_tree import list_tree
from dre_jax.data.listing.folders import image_files
from dre_jax.data.named.download import Remote, damaged, unpacked
from dre_jax.data.request import Request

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


def read_tiny_imagenet(request: Request) -> Dataset:
    folder = unpacked(request.root, TINY_IMAGENET)
    train, test = Files(), Files()
    for wnid in sorted(line[0] for line in _fields(folder / "wnids.txt", 1)):
        paths = list(image_files(folder / "train" / wnid))
        if not paths:
            raise damaged(folder / "train" / wnid, "it has no images")
        for path in paths:
            train.add(path, wnid)
    # Many users have moved the validation images into class folders for torchvision.
    by_name = {Path(path).name: path for path in image_files(folder / "val")}
    for name, wnid, *_ in _fields(folder / "val" / "val_annotations.txt", 2):
        test.add(by_name.get(name, str(folder / "val" / "images" / name)), wnid)
    return decode_files(folder, {"train": train, "test": test}, request)


def read_fast_ai(versions: dict[str, Remote], request: Request) -> Dataset:
    side = max(request.model_shape or [request.config.image_size or FAST_AI_SIDE])
    large_enough = list(versions.items())[(side > 160) + (side > 320) :]
    folder = unpacked(request.root, dict(large_enough))
    splits = list_tree(folder, list(image_files(folder)), DataConfig(layout="folders")).splits
    if splits.keys() != {"train", "val"}:
        raise damaged(folder, "it needs the folders train and val")
    return decode_files(folder, {"train": splits["train"], "test": splits["val"]}, request)


def _fields(path: Path, least: int) -> list[list[str]]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise damaged(path, str(error.strerror)) from None
    lines = [line.split() for line in text.splitlines() if line.strip()]
    if not lines or min(map(len, lines)) < least:
        raise damaged(path, "a line is incomplete")
    return lines

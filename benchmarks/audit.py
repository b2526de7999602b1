"""The audit on planted copies and changed labels, beside cleanlab; the search on many images."""

import argparse
import io
import itertools
import time
import tracemalloc
from pathlib import Path

import numpy as np
from cleanlab.filter import find_label_issues
from PIL import Image, ImageOps

from benchmarks.features import audited_labels, features_of, folds_of, with_wrong_labels
from dre_jax.calibration import fit_calibrator
from dre_jax.data.listing.folders import image_files
from dre_jax.data.splitting.copies import Thumbnails, is_one_picture, look_alikes

PLANTED, SIDE = 200, 224


def as_read(image, side=SIDE):
    return np.asarray(ImageOps.fit(image.convert("RGB"), (side, side), Image.Resampling.BICUBIC))


def saved_again(image):
    image.save(content := io.BytesIO(), "JPEG", quality=70)
    return Image.open(content)


def halved(image, random):
    return image.resize((image.width // 2, image.height // 2))


def cropped(image, random, share=0.1):
    size = np.array(image.size)
    corner = share * size * random.random(2)
    return image.crop((*corner, *(corner + (1 - share) * size)))


def planting(paths):
    """The shares found of each kind of copy, and the share of the photos that join another."""
    random = np.random.default_rng(1)
    chosen = random.permutation(len(paths))[: 2 * PLANTED]
    changes = [halved] * PLANTED + [cropped] * PLANTED
    planted = [
        saved_again(c(Image.open(paths[i]), random)) for i, c in zip(chosen, changes, strict=True)
    ]
    images = np.array([as_read(i) for i in itertools.chain(map(Image.open, paths), planted)])
    pairs = look_alikes(Thumbnails.of([images]))
    pairs = pairs[[is_one_picture(*images[pair]) for pair in pairs]]
    links = set(map(tuple, pairs.tolist()))
    found = np.array([(own, len(paths) + place) in links for place, own in enumerate(chosen)])
    joined = np.unique(pairs[pairs.max(axis=1) < len(paths)])
    return 100 * np.r_[found.reshape(2, -1).mean(axis=1), len(joined) / len(paths)]


def doubting(own, seed):
    """Our precision and recall, and cleanlab's on the same predictions."""
    features, truth = np.vstack([own.train, own.test]), np.r_[own.train_labels, own.test_labels]
    given = with_wrong_labels(truth, seed)
    logits, findings = audited_labels(features, given, folds_of(given))
    ours = [each.row for each in findings if each.issue == "suspect_label"]
    probs = fit_calibrator(logits, given).predict_proba(logits)
    theirs, is_wrong = find_label_issues(given, probs, n_jobs=1), given != truth
    hits = [is_wrong[each] for each in (ours, theirs)]
    return 100 * np.ravel([(each.mean(), each.sum() / is_wrong.sum()) for each in hits])


def search_cost(paths, count):
    """On quarters of photos, put together at random."""
    random, half = np.random.default_rng(0), SIDE // 2
    tiles = np.array([as_read(Image.open(path), half) for path in paths[:: len(paths) // 500 or 1]])

    def blocks():
        for _ in range(count // 100):
            four = tiles[random.integers(len(tiles), size=(100, 2, 2))]
            yield four.transpose(0, 1, 3, 2, 4, 5).reshape(100, SIDE, SIDE, 3)

    tracemalloc.start()
    started = time.process_time()
    look_alikes(Thumbnails.of(blocks()))
    return time.process_time() - started, tracemalloc.get_traced_memory()[1] / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/photos_benchmark"))
    parser.add_argument("--many", type=int, default=100_000, help="images for the timed search")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print("| | Halved found % | Cropped | Joined % | Precision % | Recall % | cleanlab's | |")
    for folder in options.folders:
        own = features_of(folder, options.out)
        labels = np.mean([doubting(own, seed) for seed in (10, 11, 12)], axis=0)
        cells = (f"{value:.1f}" for value in (*planting(list(image_files(folder))), *labels))
        print(f"| {folder.name} | {' | '.join(cells)} |", flush=True)
    paths = [path for folder in options.folders for path in image_files(folder)]
    seconds, megabytes = search_cost(paths, options.many)
    print(f"{options.many:,} images: {seconds:.0f} core-seconds, and {megabytes:.0f} MB of arrays")


if __name__ == "__main__":
    main()

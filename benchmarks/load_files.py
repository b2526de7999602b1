"""The time and memory of loading a folder of 32 x 32 JPEG files, first and from the cache.

python -m benchmarks.load_files
"""

import argparse
import io
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import usage

LOAD = """
import sys
from dre_jax.config.fields import read_config
from dre_jax.runs.run_data import new_splits
if sys.argv[1:]:
    new_splits(read_config({"data.dir": sys.argv[2]}), sys.argv[1])
"""


def write_files(folder, count):
    random = np.random.default_rng(0)
    for label in range(10):
        content = io.BytesIO()
        Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(
            content, "JPEG"
        )
        (folder / str(label)).mkdir(parents=True)
        for index in range(count // 10):
            (folder / str(label) / f"{index}.jpg").write_bytes(content.getvalue())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, nargs="+", default=[20_000, 200_000])
    counts = parser.parse_args().files

    def show(title, *arguments):
        used = usage([sys.executable, "-c", LOAD, *arguments])
        print(f"{title}: {used.seconds:.1f} s, {used.peak_megabytes:.0f} MB", flush=True)

    show("imports alone")
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder, "images"), count)
            for state in ("first", "cached"):
                show(f"{count:,} files, {state}", Path(folder, "images"), folder)


if __name__ == "__main__":
    main()

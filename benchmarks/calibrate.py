"""The time and memory of ``dre-jax calibrate`` on 30 members and 100 classes.

python -m benchmarks.calibrate
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import usage


def made_up_split(examples, random):
    truth = 3 * random.standard_normal((examples, 100), np.float32)
    logits = random.standard_normal((30, *truth.shape), np.float32)
    logits += 1.5 * truth
    return logits, (truth + random.gumbel(size=truth.shape)).argmax(axis=-1)


def write_predictions(path, examples):
    random = np.random.default_rng(0)
    logits, labels = made_up_split(examples, random)
    val_logits, val_labels = made_up_split(examples, random)
    np.savez(path, logits=logits, labels=labels, val_logits=val_logits, val_labels=val_labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--examples", type=int, nargs="+", default=[10_000, 100_000])
    for examples in parser.parse_args().examples:
        with tempfile.TemporaryDirectory() as folder:
            write_predictions(source := Path(folder, "in.npz"), examples)
            used = usage(
                [sys.executable, "-m", "dre_jax.main", "calibrate", source, "--out", folder]
            )
        print(
            f"{examples:,} test and as many validation examples: {used.seconds:.0f} s, "
            f"{used.peak_megabytes:,.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()

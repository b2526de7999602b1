"""Copy the default network for photos into a folder, for a machine without a network.

python -m benchmarks.carry_network FOLDER

Its weights are rounded to float16, which halves what has to be carried.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

from dre_jax.config.loading import read_config
from dre_jax.models.pretrained import hub


def main():
    files, folder = hub.locate(read_config("photos").model.pretrained), Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copyfile(files.path(name), folder / name)
    halved = {name: tensor.astype(np.float16) for name, tensor in files.tensors().items()}
    safetensors.numpy.save_file(halved, folder / hub.WEIGHTS)


if __name__ == "__main__":
    main()

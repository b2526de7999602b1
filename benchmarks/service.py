"""The service beside `predict`, and its memory over many requests. All stays on this machine.

python -m benchmarks.service MODEL FOLDER [--requests 5000]
"""

import argparse
import contextlib
import itertools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import requests

import dre_jax
from dre_jax.data.listing.folders import image_files

CLIENTS, TIMED = 16, 200


@contextlib.contextmanager
def service(model):
    """Its address once it is healthy, and its process."""
    command = [sys.executable, "-u", "-m", "dre_jax.main", "serve", model, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            while not requests.get(f"{address}health").ok:
                time.sleep(0.2)
            yield address, psutil.Process(server.pid)
        finally:
            server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--requests", type=int, default=5000)
    options = parser.parse_args()
    paths = list(itertools.islice(itertools.cycle(image_files(options.folder)), TIMED))
    ensemble = dre_jax.load(options.model)
    ensemble.predict(paths[:8])
    with service(options.model) as (address, server), ThreadPoolExecutor(CLIENTS) as clients:

        def ask(path):
            return requests.post(f"{address}predict", Path(path).read_bytes()).json()["label"]

        start = time.perf_counter()
        labels = ensemble.predict(paths).label.tolist()
        middle = time.perf_counter()
        assert list(clients.map(ask, paths)) == labels
        rates = TIMED / (middle - start), TIMED / (time.perf_counter() - middle)
        print("Images a second: predict {:.1f}, the service {:.1f}".format(*rates), flush=True)
        sizes = [server.memory_info().rss]
        for _ in range(options.requests // TIMED - 1):
            list(clients.map(ask, paths))
            sizes.append(server.memory_info().rss)
        print(f"MB after every {TIMED} requests:", *(size // 10**6 for size in sizes))


if __name__ == "__main__":
    main()

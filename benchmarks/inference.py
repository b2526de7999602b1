"""Prediction time of a sparse ensemble in the sparse engine, XLA and ONNX Runtime.

    pip install ".[onnx]" onnxruntime
    python -m benchmarks.inference

The members are untrained: their masks are random and their BatchNorm statistics measured on noise.
"""

import argparse
import dataclasses
import statistics
import time

import jax
import numpy as np
import onnxruntime

from benchmarks.measure import seconds
from dre_jax import xla
from dre_jax.config.fields import read_config, values_of
from dre_jax.data.dataset import Dataset, Split
from dre_jax.inference.model_file import serialise
from dre_jax.inference.onnx.ensemble_graph import to_onnx
from dre_jax.runs.planning.plan import make_plan
from dre_jax.runs.planning.resolve import requested_config

IMAGES = np.random.default_rng(0).integers(256, size=(32, 32, 32, 3), dtype=np.uint8)


def untrained(model, members, density):
    split = Split.of(IMAGES, np.arange(len(IMAGES)) % 10)
    settings = {"model.name": model, "method.name": "sne"}
    config = read_config(
        "cifar10", settings | {"method.members": members, "method.density": density}
    )
    plan = make_plan(
        requested_config(values_of(config)), Dataset(tuple("0123456789"), split, None, split)
    )
    trainer = plan.trainer
    variables = trainer.final_variables(trainer.initial_state())
    return plan.ensemble(variables)


def in_engine(ensemble, engine):
    return dataclasses.replace(ensemble, engine=engine).predict_proba


def in_onnx_runtime(ensemble):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = xla.cores()
    session = onnxruntime.InferenceSession(to_onnx(ensemble), options)
    return lambda images: session.run(None, {"images": images})[0]


def milliseconds(predict, images, repeats):
    time.sleep(0.3)  # The last contestant's threads may still be spinning.
    predict(images)
    return 1000 * statistics.median(seconds(lambda: predict(images)) for _ in range(repeats))


def compare(model, density):
    ensemble, dense = untrained(model, 3, 3 * density), untrained(model, 1, 1.0)
    ours = in_engine(ensemble, "sparse")
    rivals = {"XLA": in_engine(ensemble, "xla"), "ONNX Runtime": in_onnx_runtime(ensemble)}
    alone = {"XLA": in_engine(dense, "xla"), "ONNX Runtime": in_onnx_runtime(dense)}
    reference = rivals["XLA"](IMAGES)
    errors = [abs(each(IMAGES) - reference).max() for each in (ours, rivals["ONNX Runtime"])]
    print(
        f"{model}, 3 x {density:.0%}, {len(serialise(ensemble)) / 1e6:.2f} MB; largest difference "
        f"from XLA: sparse {errors[0]:.0e}, ONNX Runtime {errors[1]:.0e}"
    )
    for size, repeats in ((1, 21), (32, 3)):
        own = milliseconds(ours, IMAGES[:size], repeats)
        print(f"  batch {size}: sparse {own:.1f} ms")
        for title, group in (("the same ensemble", rivals), ("one dense network", alone)):
            times = {
                name: milliseconds(each, IMAGES[:size], repeats) for name, each in group.items()
            }
            listed = ", ".join(f"{name} {value:.1f} ms" for name, value in times.items())
            print(f"    {title}: {listed}; ratio {min(times.values()) / own:.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=["resnet18", "resnet50"])
    parser.add_argument("--densities", type=float, nargs="+", default=[0.03], help="of a member")
    options = parser.parse_args()
    print(f"{xla.cores()} cores, JAX {jax.__version__}, ONNX Runtime {onnxruntime.__version__}")
    for model in options.models:
        for density in options.densities:
            compare(model, density)


if __name__ == "__main__":
    main()

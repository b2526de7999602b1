"""One training step of three members: ours beside PyTorch, as in the paper and tuned.

    pip install torch
    python -m benchmarks.train_step

Each contender has a new process and an empty compilation cache.
"""

import argparse
import functools
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.contenders import Contender
from benchmarks.measure import own_process, seconds
from dre_jax import terminal
from dre_jax.files import write_json

CONTENDERS = {
    "paper": {},
    "tuned-float32": {"tuned": True},
    "tuned-bfloat16": {"tuned": True, "bfloat16": True},
    "compiled-float32": {"tuned": True, "compiled": True},
    "compiled-bfloat16": {"tuned": True, "bfloat16": True, "compiled": True},
    "ours-float32": {"train.precision": "float32", "train.member_chunk": 1},
    "ours-bfloat16": {"train.precision": "bfloat16", "train.member_chunk": 1},
    "ours-bfloat16-products": {"train.precision": "bfloat16_products", "train.member_chunk": 1},
    "ours-together-float32": {"train.precision": "float32", "train.member_chunk": 3},
    "ours-together-bfloat16": {"train.precision": "bfloat16", "train.member_chunk": 3},
}
HEADER = ("Step", "Images/s", "Compile", "Peak memory", "Share of rate", "Against paper")


def describe_device():
    """The device's name, and its best rate of matrix products in each type, in FLOP/s."""
    import jax
    import torch

    from dre_jax import xla

    def best_rate(multiplier):
        """Of growing sizes, until a product takes long."""
        rate = 0
        for side in (256, 1024, 2048, 8192):
            product = multiplier(side)
            fastest = min(seconds(product) for _ in range(5))
            rate = max(rate, 2 * side**3 / fastest)
            if fastest > 0.005:
                break
        return rate

    def ours(name, side):
        x = jax.random.normal(jax.random.key(0), (side, side), name)
        return lambda: (x @ x).block_until_ready()

    def theirs(name, side):
        x = torch.randn(side, side, dtype=getattr(torch, name))
        return lambda: x @ x

    makers = (ours, theirs) if xla.on_cpu() else (ours,)
    rates = {
        name: max(best_rate(functools.partial(maker, name)) for maker in makers)
        for name in ("float32", "bfloat16")
    }
    name = f"CPU, {xla.cores()} core(s)" if xla.on_cpu() else jax.devices()[0].device_kind
    return f"{name}, JAX {jax.__version__}, PyTorch {torch.__version__}", rates


def dense_operations(model, batch_size):
    """Of one step, if no zero is skipped: three products a layer, for each of three members."""
    from benchmarks.our_step import setup

    return 2 * 3 * 3 * batch_size * sum(setup(model, batch_size)[0].network.multiply_adds.values())


def measure(name, model, options):
    with tempfile.TemporaryDirectory() as empty:
        cache = options.cache or empty
        own = Contender("ours" in name, model, options.batch_size, CONTENDERS[name], cache)
        step = statistics.median(own.step_seconds() for _ in range(options.repeats))
        return step, own.compile_seconds(step), own.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=["resnet18", "resnet50"])
    usual = [name for name in CONTENDERS if "together" not in name]
    parser.add_argument("--only", nargs="+", default=usual, choices=CONTENDERS)
    parser.add_argument("--without", nargs="+", default=[], choices=CONTENDERS)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cache", help="a folder of compiled code, in place of an empty one")
    parser.add_argument("--json", type=Path, help="for each step's seconds, as they come")
    options = parser.parse_args()
    with own_process() as process:
        device, rates = process.submit(describe_device).result()
        sizes = [process.submit(dense_operations, m, options.batch_size) for m in options.models]
    print(f"{device}; 3 x 5%, batch {options.batch_size}, median of {options.repeats} steps")
    print("Matrix products:", ", ".join(f"{r / 1e9:,.0f} GFLOP/s in {t}" for t, r in rates.items()))
    names = [name for name in options.only if name not in options.without]
    for model, operations in zip(options.models, sizes, strict=True):
        steps = compare(model, names, operations.result(), rates, options)
        if len(steps) < len(names):
            sys.exit(1)


def compare(model, names, operations, rates, options):
    """Each figure is printed as it comes, and a contender that fails does not stop the others."""
    steps, rows = {}, {}
    for name in names:
        try:
            steps[name], compiling, peak = measure(name, model, options)
        except Exception as error:
            print(f"{model}, {name}: FAILED, {type(error).__name__}: {error}"[:500], flush=True)
            continue
        if options.json:
            write_json(options.json, steps)
        share = operations / steps[name] / rates["bfloat16" if "bfloat16" in name else "float32"]
        rows[name] = (
            f"{steps[name]:.3g} s",
            f"{options.batch_size / steps[name]:,.1f}",
            f"{compiling:.0f} s",
            f"{peak / 1e9:.1f} GB",
            f"{share:.0%}",
        )
        cells = (f"{title} {cell}" for title, cell in zip(HEADER, rows[name], strict=False))
        print(f"{model}, {name}: {', '.join(cells)}", flush=True)
    paper = steps.get("paper")
    table = [(n, *rows[n], f"{paper / steps[n]:.2f}" if paper else "") for n in rows]
    terminal.show_table((model, *HEADER), table)
    ours = [step for name, step in steps.items() if "ours" in name]
    theirs = [step for name, step in steps.items() if "ours" not in name]
    if ours and theirs:
        print(f"Our best against PyTorch's best: {min(theirs) / min(ours):.2f}", flush=True)
    return steps


if __name__ == "__main__":
    main()

"""Compile what a run on a GPU would, for a card that is only described. Nothing is executed.

.ci/gpu-compile makes the environment that this needs, and passes its arguments on.
"""

import argparse
import collections
import dataclasses
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding

from benchmarks.cards import CARDS, described_devices
from benchmarks.measure import own_process
from benchmarks.traffic import kernels
from dre_jax import xla
from dre_jax.config.fields import read_config, values_of
from dre_jax.data.named.catalogue import stand_in
from dre_jax.methods.table import METHODS
from dre_jax.models.backbones import BACKBONES
from dre_jax.runs.planning.plan import make_plan
from dre_jax.runs.planning.resolve import requested_config
from dre_jax.training import dispatch
from dre_jax.training.diagnostics import packed_mask
from dre_jax.training.mesh import DATA, MEMBER
from dre_jax.training.step import Batch

JAX_SHARE = 0.75  # Of a card's memory: what JAX takes unless it is told otherwise.
SMALL = {"model.name": "resnet8", "train.precision": "bfloat16"}
AUGMENTED = {
    "augment.mixup": 1,
    "augment.cutout": 8,
    "augment.color_jitter": 0.2,
    "augment.tone_jitter": True,
    "augment.pad_fill": "edge",
}
GPU_PRESETS = ("cifar10", "cifar10_fast", "cifar10_auto", "cifar100", "tiny_imagenet")
# The most kernels and gigabytes of one member's step, with the JAX that .ci/gpu-compile pins.
BUDGETS = {
    "cifar10, step, chunk 1, 1 x H100": (976, 17.4),
    "cifar10, steps, chunk 1, 1 x H100": (979, 17.4),
    "cifar10, steps, chunk 3, 1 x H100": (331, 20.3),
}
BUDGETED_JAX = "0.11.2"


class Case(NamedTuple):
    name: str
    fields: dict
    preset: str = "cifar10"
    card: str = "H100"
    cards: int = 1
    chunk: int = 1
    # "step" is one step, "steps" a whole dispatch, "last" an epoch's last batch, and "rest" all
    # else that a run compiles: the first state, the masks, prediction and the end of a phase.
    program: str = "steps"

    def __str__(self):
        return f"{self.name}, {self.program}, chunk {self.chunk}, {self.cards} x {self.card}"


def quick_cases():
    yield Case("cifar10", {}, program="step")
    yield from (Case("cifar10", {}, chunk=chunk) for chunk in (1, 3))
    yield from (Case("cifar10_fast", {}, "cifar10_fast", program=p) for p in ("steps", "rest"))
    yield from (
        Case("resnet8 in bfloat16", SMALL, program=each) for each in ("steps", "last", "rest")
    )


def wide_cases():
    yield from quick_cases()
    yield Case("cifar10 in float32", {"train.precision": "float32"}, program="step")
    yield from (Case("cifar10", {}, program=each) for each in ("last", "rest"))
    yield from (Case(preset, {}, preset, "T4") for preset in GPU_PRESETS)
    yield Case("cifar10", {}, card="T4", chunk=3)
    yield Case("cifar10", {}, card="A100")
    yield Case("cifar10_auto", {}, "cifar10_auto")
    for name in BACKBONES:
        fields = {"model.name": name, "train.precision": "bfloat16"}
        if name == "retinopathy_net":  # At 32 pixels most of its layers are matrix products.
            fields |= {"data.image_size": 512, "data.train_size": 100, "train.batch_size": 8}
        yield Case(name, fields)
        # These only repeat the layers of others.
        if not re.search(r"34|101|152|wide|lenet", name):
            yield from (Case(name, fields, chunk=3), Case(name, fields, program="rest"))
    for name, entry in METHODS.items():
        fields = (
            SMALL
            | {"method.name": name, "method.density": 0.3}
            | ({"method.options": "rounds=2"} if name == "lth" else {})
        )
        yield Case(name, fields)
        yield from [Case(name, fields, program="rest")] * entry.trains_weights
    yield Case("dst_ensemble", SMALL | {"method.name": "dst_ensemble"}, chunk=3)
    six = SMALL | {"method.name": "sne", "method.members": 6}
    yield from (Case("six members", six, chunk=chunk) for chunk in (2, 3, 6))
    yield Case("all options", SMALL | AUGMENTED | {"train.optimizer": "adamw"}, card="A100")
    yield from (Case("resnet8", SMALL, cards=cards) for cards in (3, 4, 6))
    yield Case("cifar10", {}, cards=3)
    # These download their networks.
    photos = {"data.name": "imagenette"}
    resnet = photos | {"model.pretrained": "timm/resnet50.a1_in1k"}
    yield from (Case("photos", photos, "photos", card, chunk=5) for card in ("H100", "T4"))
    yield Case("photos", photos, "photos", program="rest")
    yield Case("photos, dense", photos | {"method.name": "dense"}, "photos")
    yield from (Case("photos, resnet50", resnet, "photos", program=p) for p in ("steps", "rest"))


def check(case):
    """What the compiler shows, and a list of faults."""
    config, devices = (
        read_config(case.preset, case.fields),
        described_devices(CARDS[case.card], case.cards),
    )
    requested = requested_config(values_of(config))
    trainer = make_plan(requested, stand_in(requested.config.data), devices=devices).trainer
    if trainer.network.trunk:
        vars(trainer)["inputs"] = blank_inputs(trainer)
    if case.chunk not in trainer.chunk_sizes:
        raise ValueError(f"a run chooses among the chunk sizes {trainer.chunk_sizes}")
    if case.program == "rest":
        programs = [lowered.compile() for lowered in other_programs(trainer)]
        return f"{len(programs)} programs", []
    compiled = lowered_step(trainer, case).compile()
    text, faults = compiled.as_text(), []
    calls = collections.Counter(re.findall(r'custom_call_target="([^"]+)"', text))
    if foreign := [name for name in calls if not re.match(r"__cu|__gpu|cu_|[A-Z]", name)]:
        faults.append(f"it calls {foreign}")
    if case.chunk == 1:
        faults += convolution_faults(trainer, text, calls)
    needed = run_bytes(trainer, compiled)
    on_a_t4 = JAX_SHARE * CARDS["T4"].gigabytes * 1e9
    if (case.name, case.chunk) == ("cifar10", 1) and needed > on_a_t4:
        faults.append("it does not fit a T4")
    kinds = ("Forward", "BackwardInput", "BackwardFilter")
    counts = (sum(calls[name] for name in calls if name.endswith(kind)) for kind in kinds)
    member_steps = case.chunk * (trainer.steps_per_dispatch if case.program == "steps" else 1)
    launches = kernels(text)
    count = round(len(launches) / member_steps)
    moved = round(sum(launch.bytes for launch in launches) / member_steps / 1e9, 1)
    most = BUDGETS.get(str(case)) if jax.__version__ == BUDGETED_JAX else None
    if most and (count > most[0] or moved > most[1]):
        faults.append(f"its budget is {most[0]:,} kernels and {most[1]} GB")
    shown = f"{count:,} kernels, {moved} GB moved, {needed / 1e9:.1f} GB of memory"
    return f"{shown}, cuDNN calls {'/'.join(map(str, counts))}", faults


def blank_inputs(trainer):
    train = trainer.data.train
    store = np.broadcast_to(np.float16(0), (len(train), *trainer.network.input_shape))
    return dataclasses.replace(trainer.data, train=train.with_store(store))


def convolution_faults(trainer, text, calls):
    network = trainer.network
    # Where the output is no larger than the kernel, the weight gradient is a forward convolution.
    paths = [
        path
        for path, leaf in network.shapes.params.items()
        if leaf.ndim == 4 and network.multiply_adds[path] > leaf.size * np.prod(leaf.shape[:2])
    ]
    convolutions = [line for line in text.splitlines() if '"__cudnn$conv' in line]
    if any("feature_group_count" in line for line in convolutions):
        yield "some convolutions are grouped"
    if (found := calls["__cudnn$convBackwardFilter"]) < len(paths):
        yield f"only {found} of {len(paths)} weight gradients reach cuDNN's backward kernel"
    # XLA runs an input gradient of stride 1 as a forward convolution, which costs the same.
    if any("lhs_dilate" in line for line in convolutions if "Forward" in line):
        yield "a strided input gradient runs as a forward convolution over inserted zeros"


def lowered_step(trainer, case):
    table, mesh, state = trainer.timetable, trainer.mesh, trainer.state_shapes
    steps = 1 if case.program == "step" else trainer.steps_per_dispatch
    groups = dispatch.dispatches(0, table.examples, table.batch_size, steps)
    group, members = groups[-1 if case.program == "last" else 0], case.chunk * mesh.member_devices
    rows = dispatch.rows(np.zeros((members, table.examples), np.int32), group, table.batch_size)
    store = trainer.inputs.train.store
    images = jax.ShapeDtypeStruct((*rows.shape, *store.shape[1:]), store.dtype)
    chunk = jax.tree.map(lambda x: x.update(shape=(members, *x.shape[1:])), state.members)
    by_data = (MEMBER, *[None] * (rows.ndim - 2), DATA)
    return trainer.step.lower(
        placed(state.frozen, mesh),
        placed(chunk, mesh, MEMBER),
        placed(Batch(images, rows, rows), mesh, *by_data),
        placed(table.clock(0, len(group)), mesh),
    )


def other_programs(trainer):
    network, mesh = trainer.network, trainer.mesh
    state = placed(trainer.state_shapes, mesh)
    yield jax.jit(trainer.init).lower(placed(np.zeros(1, np.int32), mesh))
    yield trainer.member_variables.lower(state.frozen, state.members, placed(np.int32(0), mesh))
    yield packed_mask.lower(placed(network.shapes.params, mesh))
    trunk = network.trunk and network.trunk.variables
    yield network.compiled_inputs.lower(
        *placed((network.example_images(network.batch_size), trunk), mesh)
    )
    for size in (1, network.batch_size):
        yield network.compiled_outputs.lower(
            *placed((network.shapes, network.example_inputs(size)), mesh)
        )
    if finish := trainer.method.phases[0].finish:
        yield jax.jit(lambda own: finish(own, None)).lower(state)


def placed(tree, mesh, *axes):
    sharding = SingleDeviceSharding(mesh.devices.flat[0])
    if mesh.devices.size > 1:
        sharding = NamedSharding(mesh.mesh, PartitionSpec(*axes))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def run_bytes(trainer, compiled):
    """On one card: the state, a snapshot and a checkpoint on its way, the images, and the step."""
    state, train = trainer.state_shapes, trainer.inputs.train

    def size(tree):
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    members = size(state.members) * (2 + 1 / trainer.mesh.member_devices)
    working = compiled.memory_analysis().temp_size_in_bytes
    return size(state.frozen) + members + len(train) * train.image_bytes + working


def passes(case):
    started = time.monotonic()
    # A failed check inside XLA aborts its process.
    with own_process() as process:
        try:
            shown, faults = process.submit(check, case).result()
        except BrokenProcessPool:
            shown, faults = "", ["the compiler aborted"]
        except Exception as error:
            shown, faults = "", [f"{type(error).__name__}: {error}"[:500]]
    outcome = "; ".join(filter(None, [shown, *faults]))
    seconds = time.monotonic() - started
    print(f"{'FAILED' if faults else 'ok':6} {case}: {outcome} ({seconds:.0f} s)", flush=True)
    return not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--wide", action="store_true", help="every backbone, method and card")
    parser.add_argument("--only", metavar="PATTERN", default="", help="of the cases' names")
    parser.add_argument("--jobs", type=int, default=min(xla.cores(), 8))
    options = parser.parse_args()
    cases = wide_cases() if options.wide else quick_cases()
    cases = [case for case in cases if re.search(options.only, str(case))]
    print(f"JAX {jax.__version__}. Kernels and bytes are estimates, for one member's step.")
    print("cuDNN calls are forward/backward input/backward filter.")
    with ThreadPoolExecutor(options.jobs) as pool:
        passed = sum(pool.map(passes, cases))
    print(f"compiled: {passed} passed, {len(cases) - passed} failed")
    sys.exit(not cases or passed < len(cases))


if __name__ == "__main__":
    main()

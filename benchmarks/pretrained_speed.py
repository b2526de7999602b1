"""DINOv2-small at 224 pixels beside its rivals: a pass, a prediction and a step of masks.

    pip install ".[onnx]" onnxruntime openvino torch transformers
    python -m benchmarks.pretrained_speed

PyTorch runs the makers' layers. It and OpenVINO try bfloat16 where the CPU has it.
"""

import copy
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial

import numpy as np
import openvino
import torch
import transformers
from torch.func import functional_call

from benchmarks.inference import in_onnx_runtime
from benchmarks.measure import seconds
from benchmarks.our_step import Ours
from dre_jax import xla
from dre_jax.cli.tuning import keep_freed_memory
from dre_jax.config.fields import read_config, values_of
from dre_jax.data.dataset import Dataset, Split
from dre_jax.inference.onnx.ensemble_graph import to_onnx
from dre_jax.runs.planning.plan import make_plan
from dre_jax.runs.planning.resolve import requested_config

IMAGES = np.random.default_rng(0).integers(256, size=(40, 224, 224, 3), dtype=np.uint8)
PASSED, ROUNDS = 16, 7
TYPES = [torch.float32, *[torch.bfloat16] * torch.cpu._is_avx512_bf16_supported()]


def untrained(plan):
    return plan.ensemble([plan.trainer.network.pretrained] * plan.config.method.members)


def passes(forms, makers):
    """The rivals run the first of our forms."""
    ensemble = next(iter(forms.values()))
    runtime, images = in_onnx_runtime(ensemble), IMAGES[:PASSED]
    graph = openvino.Core().read_model(to_onnx(ensemble))
    graph.reshape([1, *images.shape[1:]])
    compiled = openvino.compile_model(graph, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})
    requests = openvino.AsyncInferQueue(compiled)

    def in_openvino():
        for image in images:
            requests.start_async(image[None])
        requests.wait_all()

    def in_onnx(size):
        return lambda: [runtime(batch) for batch in np.split(images, PASSED // size)]

    def in_pytorch(dtype, size):
        model, pixels = copy.deepcopy(makers).to(dtype), torch.tensor(images).permute(0, 3, 1, 2)
        return torch.inference_mode()(
            lambda: [model(batch.to(dtype) / 255) for batch in pixels.split(size)]
        )

    return (
        {name: partial(each.predict_proba, images) for name, each in forms.items()}
        | {"OpenVINO": in_openvino}
        | {f"ONNX Runtime, batch {size}": in_onnx(size) for size in (1, 4)}
        | {f"{dtype}, batch {size}": in_pytorch(dtype, size) for dtype in TYPES for size in (1, 4)}
    )


def pytorch_step(trainer, makers, dtype):
    """One member's, on a random share of the patches, with a fused optimiser."""
    config, width = trainer.config, makers.config.hidden_size
    blocks = torch.nn.Sequential(*makers.encoder.layer[-config.model.depth :], makers.layernorm)
    weights = {name: own for name, own in blocks.named_parameters() if own.ndim == 2}
    scores = {name: torch.rand_like(own).requires_grad_() for name, own in weights.items()}
    head = torch.nn.Linear(2 * width, trainer.network.classes)
    optimiser = torch.optim.AdamW([*scores.values(), *head.parameters()], fused=True)
    tokens = torch.randn(config.train.batch_size, *trainer.network.input_shape).half()
    rows, patches = torch.arange(len(tokens))[:, None], tokens.shape[1] - 1

    def step():
        seen = torch.rand(len(tokens), patches).topk(round(0.25 * patches))
        inputs = torch.cat([tokens[:, :1], tokens[rows, 1 + seen.indices]], 1).float()
        masked = {name: (weights[name] * (scores[name] > 0)).requires_grad_() for name in scores}
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            x = functional_call(blocks, masked, inputs)
            logits = head(torch.cat([x[:, 0], x[:, 1:].mean(1)], 1))
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits.float(), rows[:, 0] % 2).backward()
        for name, own in scores.items():
            own.grad = masked[name].grad.mul_(weights[name])
        optimiser.step()

    return step


def steps(trainer, makers):
    plain = replace(trainer.config.train, precision="float32")
    forms = (trainer, replace(trainer, config=replace(trainer.config, train=plain)))
    ours = {f"ours, {own.precision}": Ours(own, own.initial_state()).train for own in forms}
    return ours | {str(dtype): pytorch_step(trainer, makers, dtype) for dtype in TYPES}


def compare(title, contenders, count):
    def timed(call):
        time.sleep(0.3)  # The last contender's threads may still be spinning.
        return 1000 * seconds(call) / count

    rounds = [[timed(call) for call in contenders.values()] for _ in range(1 + ROUNDS)]
    times = dict(
        zip(contenders, map(statistics.median, zip(*rounds[1:], strict=True)), strict=True)
    )
    listed = "; ".join(f"{name} {value:.0f} ms" for name, value in times.items())
    best = min(value for name, value in times.items() if "ours" not in name)
    ratios = ", ".join(f"{best / value:.2f}" for name, value in times.items() if "ours" in name)
    print(f"{title}: {listed}. Against the best: {ratios}", flush=True)


def main():
    keep_freed_memory()  # As the commands do.
    torch.set_num_threads(xla.cores())
    split = Split.of(IMAGES, np.arange(len(IMAGES)) % 2)
    data = Dataset(("a", "b"), split, split, split)
    with tempfile.TemporaryDirectory() as cache:

        def planned(**fields):
            config = read_config("photos", {"method.members": 1, "data.dir": cache, **fields})
            return make_plan(requested_config(values_of(config)), data)

        masks = planned(**{"model.tokens": "all"})
        forms = {
            f"ours, {name}": untrained(planned(**{"model.depth": 0, "model.trunk_precision": name}))
            for name in ("float32", "int16")
        }
        forms["ours, the default's five members"] = untrained(planned(**{"method.members": 5}))
        makers = transformers.AutoModel.from_pretrained(masks.trainer.config.model.pretrained)
        makers.eval().requires_grad_(False)
        compare("An image", passes(forms, makers), PASSED)
        compare("A member's step on all tokens", steps(masks.trainer, makers), 1)


if __name__ == "__main__":
    main()

"""One training step of three members: ours beside the PyTorch baseline.

    pip install torch
    python -m benchmarks.train_step

It first checks that both give the same losses and score gradients, then times them in turn.
"""

import argparse
import os
import statistics

# JAX would otherwise take most of a GPU's memory before PyTorch starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np

from benchmarks.measure import seconds
from benchmarks.torch_baseline import Baseline, to_torch_layout
from dre_jax import xla
from dre_jax.config.loading import read_config
from dre_jax.data.dataset import Dataset, Split
from dre_jax.experiment.plan import make_plan
from dre_jax.methods.interface import Clock
from dre_jax.training import hardware
from dre_jax.training.state import chunk_slots, initial_state, take


def untie(scores, density):
    """Move equal scores away from the threshold: the two sides may keep different ones of them."""
    cut = scores.size - max(1, round(density * scores.size))
    while True:
        dropped, kept = np.partition(np.abs(scores), [cut - 1, cut], axis=None)[cut - 1 : cut + 1]
        if dropped < kept:
            return
        scores[np.abs(scores) == kept] /= 2


class Contest:
    """Both implementations, from the same weights, scores and batch of noise."""

    def __init__(self, model, batch_size, **overrides):
        random = np.random.default_rng(0)
        images = random.integers(256, size=(batch_size, 32, 32, 3), dtype=np.uint8)
        split = Split.of(images, np.arange(batch_size) % 10)
        settings = {"model.name": model, "method.density": 0.15}
        no_augmentation = {"augment.pad": 0, "augment.flip": False}
        config = read_config("cifar10", settings | no_augmentation | overrides)
        self.trainer = make_plan(config, Dataset(tuple("0123456789"), split, None, split)).trainer
        self.batch = split.images(), split.labels
        self.start = initial_state(self.trainer.config, self.trainer.network, self.trainer.method)
        for scores in self.start.members.trained.values():
            for own in scores:
                untie(own, config.method.density / 3)
        self.baseline = Baseline(self.trainer.config, self.start, "cpu" if xla.on_cpu() else "cuda")
        self.shared = jax.device_put(self.start.shared)
        self.slots = chunk_slots(range(3), hardware.member_chunk(None, 3))
        self.chunks = [jax.device_put(take(self.start.members, where)) for where in self.slots]

    def ours(self):
        rate = self.trainer.config.train.learning_rate
        clock = Clock(*np.int32([0, 0]), *np.float32([0, 0, rate]))
        rows = np.arange(len(self.batch[1]), dtype=np.int32)
        batches = self.trainer.feeder(np.tile(rows, (len(where), 1)) for where in self.slots)
        pairs = zip(self.chunks, batches, strict=True)
        outputs = [self.trainer.step(self.shared, chunk, batch, clock) for chunk, batch in pairs]
        self.chunks = [chunk for chunk, _ in jax.block_until_ready(outputs)]
        return np.concatenate([logged["loss"] for _, logged in outputs])

    def theirs(self):
        return self.baseline.step(*self.batch)

    def first_step_errors(self):
        """The largest relative differences of any member's loss, and of its score gradients."""
        loss_error = np.abs(self.ours() / self.theirs() - 1).max()
        velocity = jax.tree.map(lambda *x: np.concatenate(x), *(c.velocity for c in self.chunks))
        decay, errors = self.trainer.config.train.weight_decay, []
        for slot, member in enumerate(self.baseline.members):
            difference = size = 0.0
            for path, scores in member.scores.items():
                # After one step the velocity is the gradient plus the weight decay.
                ours = velocity[path][slot] - decay * self.start.members.trained[path][slot]
                difference += float((to_torch_layout(ours) - scores.grad.cpu()).square().sum())
                size += float(scores.grad.square().sum())
            errors.append((difference / size) ** 0.5)
        return loss_error, max(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=["resnet18", "resnet50"])
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print(f"3 x 5%, batch {options.batch_size}, float32, {hardware.device_name()}")
    print(f"JAX {jax.__version__}; median seconds a step of {options.repeats}")
    for model in options.models:
        contest = Contest(model, options.batch_size)
        loss_error, gradient_error = contest.first_step_errors()
        rounds = [(seconds(contest.theirs), seconds(contest.ours)) for _ in range(options.repeats)]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{model}: PyTorch {theirs:.2f}, dre_jax {ours:.2f}, ratio {theirs / ours:.2f}; "
            f"relative difference of losses {loss_error:.0e}, of gradients {gradient_error:.0e}",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Whether our step and PyTorch's compute the same.

python -m benchmarks.parity
"""

import jax
import numpy as np

from benchmarks.our_step import Ours, setup
from benchmarks.torch_baseline import Baseline, to_torch_layout
from dre_jax import xla


def untie(scores, density):
    """Move equal scores away from the threshold: the two sides may keep different ones of them."""
    cut = scores.size - max(1, round(density * scores.size))
    while True:
        dropped, kept = np.partition(np.abs(scores), [cut - 1, cut], axis=None)[cut - 1 : cut + 1]
        if dropped < kept:
            return
        scores[np.abs(scores) == kept] /= 2


def first_step_errors(trainer, start, **tuning):
    """The largest relative differences of any member's loss, and of its score gradients."""
    config, split = trainer.config, trainer.data.train
    for scores in start.members.trained.values():
        for own in scores:
            untie(own, config.method.density / len(scores))
    ours = Ours(trainer, start)
    theirs = Baseline(config, start, "cpu" if xla.on_cpu() else "cuda", **tuning)
    loss_error = np.abs(ours.train() / theirs.train(split.images(), split.labels) - 1).max()
    velocity = jax.device_get(ours.chunks.snapshot(1).members.optimizer_state["momentum"].trace)
    errors = []
    for slot, member in enumerate(theirs.members):
        difference = size = 0.0
        for path, scores in member.scores.items():
            # After one step the velocity is the gradient plus the weight decay.
            decay = config.train.weight_decay * start.members.trained[path][slot]
            gradient = to_torch_layout(velocity[path][slot] - decay)
            difference += float((gradient - scores.grad.cpu()).square().sum())
            size += float(scores.grad.square().sum())
        errors.append((difference / size) ** 0.5)
    return loss_error, max(errors)


if __name__ == "__main__":
    for model in ("resnet18", "resnet50"):
        losses, gradients = first_step_errors(*setup(model, 64))
        print(f"{model}: losses differ by {losses:.0e}, score gradients by {gradients:.0e}")

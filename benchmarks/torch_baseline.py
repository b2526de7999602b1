"""The DRE training step in PyTorch: the way the paper describes it, and tuned.

The paper's way is eager, float32, a sort for each layer, and the members in turn. Layers carry the
names of the JAX backbone, so that both can start from the same arrays.
"""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class TopK(torch.autograd.Function):
    @staticmethod
    def forward(_, magnitudes, density):
        order = magnitudes.flatten().sort().indices
        mask = torch.zeros(magnitudes.numel(), device=magnitudes.device)
        mask[order[-max(1, round(density * len(order))) :]] = 1
        return mask.view_as(magnitudes)

    @staticmethod
    def backward(_, gradient):
        return gradient, None


class SelectedTopK(TopK):
    @staticmethod
    def forward(_, magnitudes, density):
        kept = max(1, round(density * magnitudes.numel()))
        return (magnitudes >= _smallest_kept(magnitudes, kept)).float()


@torch.library.custom_op("benchmarks::smallest_kept", mutates_args=())
def _smallest_kept(magnitudes: torch.Tensor, kept: int) -> torch.Tensor:
    if magnitudes.is_cuda:
        return magnitudes.flatten().topk(kept, sorted=False).values.min()
    # NumPy's vectorised selection is several times as fast as torch.kthvalue.
    return torch.tensor(np.partition(magnitudes.detach().numpy().ravel("K"), -kept)[-kept])


_smallest_kept.register_fake(lambda magnitudes, kept: magnitudes.new_empty(()))


def to_torch_layout(kernel):
    """A copy of a Flax kernel, (H, W, in, out) or (in, out), as PyTorch orders its axes."""
    kernel = np.asarray(kernel)
    return torch.from_numpy((kernel.transpose(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T).copy())


class Member(nn.Module):
    """A CIFAR ResNet whose depth and widths follow from the kernels that it is given."""

    def __init__(self, weights, scores, density, top_k):
        super().__init__()
        self.weights, self.density, self.top_k = weights, density, top_k
        self.scores = nn.ParameterDict({path: to_torch_layout(scores[path]) for path in weights})
        self.norms = nn.ModuleDict(
            {
                path: nn.BatchNorm2d(len(kernel), affine=False)
                for path, kernel in weights.items()
                if kernel.ndim == 4
            }
        )
        names = {path.split("/")[0] for path in weights if path.startswith("stage")}
        self.blocks = sorted(names, key=lambda name: (name[:6], len(name), name))

    def kernel(self, path):
        return self.weights[path] * self.top_k.apply(self.scores[path].abs(), self.density)

    def unit(self, x, layer, stride=1):
        kernel = self.kernel(f"{layer}/kernel")
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return self.norms[f"{layer}/kernel"](x)

    def block(self, inputs, name):
        stride = 2 if name.endswith("_block1") and not name.startswith("stage1") else 1
        if f"{name}/conv_c/kernel" in self.weights:
            x = self.unit(inputs, f"{name}/conv_a").relu()
            x = self.unit(x, f"{name}/conv_b", stride).relu()
            x = self.unit(x, f"{name}/conv_c")
        else:
            x = self.unit(inputs, f"{name}/conv_a", stride).relu()
            x = self.unit(x, f"{name}/conv_b")
        if f"{name}/conv_shortcut/kernel" in self.weights:
            inputs = self.unit(inputs, f"{name}/conv_shortcut", stride)
        return (x + inputs).relu()

    def forward(self, images):
        x = self.unit(images, "stem").relu()
        for name in self.blocks:
            x = self.block(x, name)
        return functional.linear(x.mean(dim=(2, 3)), self.kernel("classifier/kernel"))


def robust_loss(logits, labels, lam):
    losses = functional.cross_entropy(logits, labels, reduction="none")
    if math.isinf(lam):
        return losses.mean()
    return (torch.softmax(losses / lam, dim=0) * losses).sum()


class Baseline:
    """All members and their optimisers, from a dre_jax config and initial state.

    Tuned, it is channels-last, selects where the paper sorts, and has a fused optimiser.
    """

    def __init__(self, config, state, device, tuned=False, bfloat16=False, compiled=False):
        self.lams, self.device, self.bfloat16 = config.method.lams, device, bfloat16
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        torch.backends.cudnn.benchmark = tuned
        self.mean, self.std = (
            torch.tensor(values, device=device).view(1, -1, 1, 1)
            for values in (config.data.mean, config.data.std)
        )
        weights = {
            path: self._placed(to_torch_layout(array)) for path, array in state.frozen.items()
        }
        self.members = [
            Member(
                weights,
                {path: scores[slot] for path, scores in state.members.trained.items()},
                config.method.density / len(self.lams),
                SelectedTopK if tuned else TopK,
            ).to(device, memory_format=self.layout)
            for slot in range(len(self.lams))
        ]
        self.optimisers = [
            torch.optim.SGD(
                member.parameters(),
                lr=config.train.learning_rate,
                momentum=config.train.momentum,
                weight_decay=config.train.weight_decay,
                fused=tuned or None,
            )
            for member in self.members
        ]
        for member in self.members if compiled else ():
            member.compile()

    def _placed(self, tensor):
        tensor = tensor.to(self.device)
        return tensor.contiguous(memory_format=self.layout) if tensor.ndim == 4 else tensor

    def train(self, images, labels, steps=1):
        """Train each member on uint8 images (N, H, W, C), and return their last losses."""
        pixels = self._placed(torch.tensor(images).permute(0, 3, 1, 2))
        labels = torch.tensor(labels, device=self.device).long()
        for _ in range(steps):
            losses = self._step((pixels / 255 - self.mean) / self.std, labels)
        return torch.stack(losses).cpu().numpy()

    def _step(self, inputs, labels):
        losses = []
        for member, optimiser, lam in zip(self.members, self.optimisers, self.lams, strict=True):
            optimiser.zero_grad()
            with torch.autocast(self.device, torch.bfloat16, enabled=self.bfloat16):
                logits = member(inputs)
            loss = robust_loss(logits.float(), labels, lam)
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
        return losses

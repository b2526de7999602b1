"""The DRE training step in PyTorch, the way the paper describes it.

Eager, float32, a sort for each layer, and the members in turn. Layers carry the names of the JAX
backbone, so that both can start from the same arrays.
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


def to_torch_layout(kernel):
    """A copy of a Flax kernel, (H, W, in, out) or (in, out), as PyTorch orders its axes."""
    kernel = np.asarray(kernel)
    return torch.from_numpy((kernel.transpose(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T).copy())


class Member(nn.Module):
    """A CIFAR ResNet whose depth and widths follow from the kernels that it is given."""

    def __init__(self, weights, scores, density):
        super().__init__()
        self.weights, self.density = weights, density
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
        return self.weights[path] * TopK.apply(self.scores[path].abs(), self.density)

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
    """All members and their optimisers, from a dre_jax config and initial state."""

    def __init__(self, config, state, device="cpu"):
        self.lams, self.device = config.method.lams, device
        self.mean, self.std = (
            torch.tensor(values, device=device).view(1, -1, 1, 1)
            for values in (config.data.mean, config.data.std)
        )
        weights = {path: to_torch_layout(array).to(device) for path, array in state.shared.items()}
        self.members = [
            Member(
                weights,
                {path: scores[slot] for path, scores in state.members.trained.items()},
                config.method.density / len(self.lams),
            ).to(device)
            for slot in range(len(self.lams))
        ]
        self.optimisers = [
            torch.optim.SGD(
                member.parameters(),
                lr=config.train.learning_rate,
                momentum=config.train.momentum,
                weight_decay=config.train.weight_decay,
            )
            for member in self.members
        ]

    def step(self, images, labels):
        """Train each member on uint8 images (N, H, W, C), and return their losses."""
        pixels = torch.tensor(images, device=self.device).permute(0, 3, 1, 2).contiguous()
        inputs = (pixels / 255 - self.mean) / self.std
        labels = torch.tensor(labels, device=self.device).long()
        losses = []
        for member, optimiser, lam in zip(self.members, self.optimisers, self.lams, strict=True):
            optimiser.zero_grad()
            loss = robust_loss(member(inputs), labels, lam)
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
        return torch.stack(losses).cpu().numpy()

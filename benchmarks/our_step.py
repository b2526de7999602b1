"""Our training step on one batch of noise, set up as a run would set it up."""

import jax
import numpy as np

from dre_jax.config.loading import read_config
from dre_jax.data.dataset import Dataset, Split
from dre_jax.methods.interface import Clock
from dre_jax.runs.plan import make_plan
from dre_jax.training.state import chunk_slots, initial_state, take

DENSITY = 0.05


def setup(model, batch_size, settings=()):
    """A trainer for the `cifar10` preset with 5% members and no augmentation, and its start."""
    images = np.random.default_rng(0).integers(256, size=(batch_size, 32, 32, 3), dtype=np.uint8)
    split = Split.of(images, np.arange(batch_size) % 10)
    fields = {"model.name": model, "method.density": 3 * DENSITY, "train.batch_size": batch_size}
    config = read_config(
        "cifar10", fields | {"augment.pad": 0, "augment.flip": False, **dict(settings)}
    )
    trainer = make_plan(config, Dataset(tuple("0123456789"), split, None, split)).trainer
    return trainer, initial_state(trainer.config, trainer.network, trainer.method)


class Ours:
    def __init__(self, trainer, state):
        self.trainer, layout = trainer, trainer.layout
        size = trainer.member_chunk(state) * layout.member_devices
        self.slots = chunk_slots(range(trainer.method.members), size)
        self.shared = layout.replicate(state.shared)
        self.chunks = [layout.spread_members(take(state.members, own)) for own in self.slots]

    def arguments(self, index, steps=1):
        clock = Clock(
            *np.int32([0, 0]), *np.float32([0, 0, self.trainer.config.train.learning_rate])
        )
        rows = np.arange(self.trainer.batch_size, dtype=np.int32)
        if steps > 1:
            clock, rows = jax.tree.map(lambda each: np.stack([each] * steps), (clock, rows))
        batch = next(self.trainer.feeder([np.stack([rows] * len(self.slots[index]))]))
        return self.shared, self.chunks[index], batch, clock

    def train(self, steps=1):
        """Take ``steps`` steps in one dispatch, and return the members' last losses."""
        outputs = [self.trainer.step(*self.arguments(at, steps)) for at in range(len(self.slots))]
        self.chunks = [chunk for chunk, _ in jax.block_until_ready(outputs)]
        return np.concatenate([logged["loss"] for _, logged in outputs])

    def compiled(self):
        return self.trainer.step.lower(*self.arguments(0)).compile()

"""Our training step on one batch of noise, set up as a run would set it up."""

import jax
import numpy as np

from dre_jax.config.fields import read_config, values_of
from dre_jax.data.dataset import Dataset, Split
from dre_jax.runs.planning.plan import make_plan
from dre_jax.runs.planning.resolve import requested_config
from dre_jax.training.mesh import Chunks

DENSITY = 0.05


def setup(model, batch_size, settings=()):
    """A trainer for the `cifar10` preset with 5% members and no augmentation, and its start."""
    images = np.random.default_rng(0).integers(256, size=(batch_size, 32, 32, 3), dtype=np.uint8)
    split = Split.of(images, np.arange(batch_size) % 10)
    fields = {"model.name": model, "method.density": 3 * DENSITY, "train.batch_size": batch_size}
    config = read_config(
        "cifar10", fields | {"augment.pad": 0, "augment.flip": False, **dict(settings)}
    )
    data = Dataset(tuple("0123456789"), split, None, split)
    trainer = make_plan(requested_config(values_of(config)), data).trainer
    return trainer, trainer.initial_state()


class Ours:
    def __init__(self, trainer, state):
        self.trainer = trainer
        size = trainer.member_chunk(state) * trainer.mesh.member_devices
        self.chunks = Chunks(state, trainer.mesh, size)

    def arguments(self, index, steps=1):
        clock = self.trainer.timetable.clock(0)
        rows = np.arange(self.trainer.timetable.batch_size, dtype=np.int32)
        if steps > 1:
            clock, rows = jax.tree.map(lambda each: np.stack([each] * steps), (clock, rows))
        batch = next(self.trainer.feeder([np.stack([rows] * len(self.chunks.slots[index]))]))
        return self.chunks.frozen, self.chunks.members[index], batch, clock

    def train(self, steps=1):
        """Take ``steps`` steps in one dispatch, and return the members' last losses."""
        places = range(len(self.chunks.slots))
        outputs = [self.trainer.step(*self.arguments(at, steps)) for at in places]
        self.chunks.members = [chunk for chunk, _ in jax.block_until_ready(outputs)]
        return np.concatenate([logged["loss"] for _, logged in outputs])

    def compiled(self):
        return self.trainer.step.lower(*self.arguments(0)).compile()

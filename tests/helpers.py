import contextlib
import dataclasses
import io
import subprocess
import sys
from pathlib import Path
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
from PIL import Image

from dre_jax.apps.report import outline
from dre_jax.calibration.stage import HeldOut
from dre_jax.calibration.thresholds import Abstention
from dre_jax.config.fields import read_config, values_of
from dre_jax.data.dataset import Dataset, Split
from dre_jax.main import main
from dre_jax.runs.planning.plan import make_plan
from dre_jax.runs.planning.resolve import requested_config
from dre_jax.runs.run_data import new_splits
from dre_jax.training.loop import Hooks, train
from dre_jax.training.trainer import OwnCode

STORED = Path(__file__).parent / "stored"
TINY = {
    "data.name": "digits",
    "data.train_size": 512,
    "data.val_size": 64,
    "data.test_size": 100,
    "augment.pad": 1,
    "model.width": 4,
    "method.density": 1.0,
    "train.epochs": 4,
    "train.batch_size": 32,
}


_SVG = outline._svg


@contextlib.contextmanager
def plots(are_drawn):
    """Drawing is most of a tiny run's time, so tests leave plots blank unless they ask."""
    with mock.patch.object(outline, "_svg", _SVG if are_drawn else lambda draw, size: io.BytesIO()):
        yield


def flags(values):
    return [f"--config.{name}={value}" for name, value in values.items()]


def python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def refusal(capsys, *arguments):
    """The message of a command that must end with one line of error and status 2."""
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == 2
    message = capsys.readouterr().err
    assert message.startswith("Error: ")
    assert message.count("\n") == 1
    return message


class Perceptron(nn.Module):
    """A user's own module. It compiles quickly, and has BatchNorm, dropout and a bias."""

    classes: int = 3
    hidden: int = 16

    @nn.compact
    def __call__(self, images, train):
        x = nn.Dense(self.hidden, use_bias=False)(images.reshape(len(images), -1))
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return nn.Dense(self.classes)(nn.Dropout(0.1, deterministic=not train)(x))


def noise(examples, classes=3, side=4):
    images = np.random.default_rng(0).integers(256, size=(examples, side, side, 1), dtype=np.uint8)
    split = Split.of(images, np.arange(examples) % classes)
    return Dataset(tuple(map(str, range(classes))), split, None, split)


def plan(config=None, data=None, **own_code):
    """Without the default recipe."""
    return make_plan(requested_config(values_of(read_config(config))), data, OwnCode(**own_code))


def trainer(settings=(), *, data=None, module=Perceptron(), **own_code):  # noqa: B008
    defaults = {"data.val_size": 0, "train.epochs": 2, "train.batch_size": 8}
    return plan(defaults | dict(settings), data or noise(16), module=module, **own_code).trainer


def trained(own, **hooks):
    return train(own, own.initial_state(), Hooks(**hooks))


def by_step(saved):
    """A hook that keeps each checkpoint in the dictionary."""
    return lambda state: saved.__setitem__(int(state.step), jax.device_get(state))


def with_rule(own, **changes):
    changed = dataclasses.replace(own)
    changed.__dict__["method"] = own.method._replace(rule=own.method.rule._replace(**changes))
    return changed


def velocity(members):
    return members.optimizer_state["momentum"].trace


def assert_trees_equal(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def ensemble_logits(members=3, examples=400, classes=5, sharpness=2.0, seed=0):
    """Noisy copies of logits that are calibrated at a sharpness of 1, and labels."""
    random = np.random.default_rng(seed)
    truth = 2 * random.normal(size=(examples, classes))
    labels = (truth + random.gumbel(size=truth.shape)).argmax(axis=-1)
    return sharpness * (truth + 0.5 * random.normal(size=(members, *truth.shape))), labels


def held_out(logits, labels, **columns):
    return HeldOut(logits, labels=labels, **columns)


def curve_of(probs, labels, groups=None):
    return Abstention.fit(
        held_out(np.log(probs)[None], labels, log_probs=np.log(probs), groups=groups)
    )


def picture(seed, shape=(8, 8, 3)):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def scene(seed, side=64):
    """Smooth like a photo, so that it survives scaling."""
    blobs = Image.fromarray(picture(seed, (10, 10, 3)))
    return np.asarray(blobs.resize((side, side), Image.Resampling.BICUBIC))


def write_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.squeeze(pixels)).save(path, **options)
    return path


def splits_of(settings=None, data=None, history=None, members=None):
    """With ``members``, as an ensemble of so many gets them."""
    method = {"method.name": "sne", "method.members": members} if members else {}
    return new_splits(read_config(settings, method), data, history).splits

"""What a run tells its user before and during training."""

import math
from collections.abc import Iterator
from typing import Any

from dre_jax import terminal, xla
from dre_jax.errors import abbreviated
from dre_jax.kernels import has_numba
from dre_jax.methods.table import METHODS, member_lams
from dre_jax.runs.plan import Plan
from dre_jax.training import hardware

_MULTIPLY_ADDS_PER_CORE_SECOND = 20e9
_HIGH_ADAMW_RATE = 0.05
_LONG_SECONDS = 6 * 3600
_WORTH_AN_INSTALL_SECONDS = 600


def announce(plan: Plan) -> None:
    trainer = plan.trainer
    config, data, members = trainer.config, trainer.data, trainer.config.method.members
    terminal.say(
        f"Data: {config.data.name}; {len(data.train):,} training, {len(data.val or ()):,} "
        f"validation and {len(data.test):,} test images of "
        f"{' x '.join(map(str, data.train.image_shape))}; mean {_listed(config.data.mean)}, "
        f"deviation {_listed(config.data.std)}"
    )
    terminal.say(f"Classes ({len(data.class_names)}): {abbreviated(data.class_names)}")
    model = f"{config.model.name}" + (f" ({config.model.stem} stem)" if config.model.stem else "")
    if plan.backbone is None:
        model = type(trainer.network.module).__name__
    details = [f"{config.method.name}, {members} x {model}"]
    if "density" in METHODS[config.method.name].reads:
        share = 100 * config.method.density / members
        spread = "" if METHODS[config.method.name].trains_weights else config.method.allocation
        details.append(f"{share:.3g}% of the weights each" + (spread and f" ({spread})"))
    if (
        config.method.learned_affine
        and not METHODS[config.method.name].trains_weights
        and (plan.backbone is None or plan.backbone.affine)
    ):
        details.append("learned scales and biases")
    if any(map(math.isfinite, lams := member_lams(config.method))):
        details.append(f"lam {_listed(lams)} ({config.method.lam_schedule})")
    terminal.say(f"Model: {', '.join(details)}")
    terminal.say(f"Training: {', '.join(_training_details(plan))}")
    if config.train.optimizer == "adamw" and config.train.learning_rate >= _HIGH_ADAMW_RATE:
        terminal.say("Warning: this train.learning_rate suits SGD. For AdamW, try 0.003.")
    if (mesh := trainer.mesh).devices.size > 1:
        terminal.say(
            f"Devices: {mesh.devices.size}, as {mesh.member_devices} for the members x "
            f"{mesh.data_devices} for each batch"
        )
    if hardware.has_unused_nvidia_gpu():
        terminal.say(
            "Warning: this machine has an NVIDIA GPU, but JAX does not see it and will use the "
            'CPU. Install the cuda12 extra (pip install "jax[cuda12]"), and check JAX_PLATFORMS '
            "and CUDA_VISIBLE_DEVICES."
        )
    seconds = training_multiply_adds(plan) / (_MULTIPLY_ADDS_PER_CORE_SECOND * xla.cores())
    if xla.on_cpu() and seconds > _LONG_SECONDS:
        terminal.say(
            f"Warning: on this CPU the run will take roughly {terminal.duration(seconds)}. Use a "
            "GPU, or the quick preset: --config cifar10_small."
        )
    if xla.on_cpu() and seconds > _WORTH_AN_INSTALL_SECONDS and not has_numba():
        terminal.say("Note: the sparse extra (pip install numba) makes training on a CPU faster.")


def epoch_line(record: dict[str, Any], epochs: int) -> str:
    def each(key: str, form: str) -> str:
        values = [member[key] for member in record["members"] if key in member]
        if len(values) > 4:
            return f"{min(values):{form}} to {max(values):{form}}"
        return " ".join(f"{value:{form}}" for value in values)

    parts = [f"epoch {record['epoch']:>{len(str(epochs))}}/{epochs}", f"loss {each('loss', '.3f')}"]
    if validation := each("val_accuracy", ".1%"):
        parts.append(f"validation {validation}")
    else:
        parts.append(f"training {each('accuracy', '.1%')}")
    return "  ".join([*parts, terminal.duration(record["seconds"])])


def training_multiply_adds(plan: Plan) -> int:
    """Of the whole run. A training step costs three forward passes."""
    table = plan.trainer.timetable
    return (
        3 * table.member_epochs * table.examples * sum(plan.trainer.network.multiply_adds.values())
    )


def _training_details(plan: Plan) -> Iterator[str]:
    train, table, data = plan.config.train, plan.trainer.timetable, plan.trainer.data
    epochs = "1 epoch" if len(table.epochs) == 1 else f"{len(table.epochs)} epochs"
    if table.examples < len(data.train):
        epochs += f" of {table.examples:,} images"
    yield epochs + (f" to fit {train.minutes:g} min" if train.minutes else "")
    if train.start_from:
        yield f"from the members of {train.start_from}"
    yield f"batch {table.batch_size}"
    if plan.own.optimizer is None and train.optimizer == "adamw":
        yield f"AdamW at {train.learning_rate:g}"
    if isinstance(train.class_weights, tuple):
        pairs = zip(data.class_names, train.class_weights, strict=True)
        yield f"class weights ({abbreviated(f'{name}: {weight:g}' for name, weight in pairs)})"
    elif train.class_weights:
        yield "balanced classes"
    if data.train.weights is not None:
        yield "weighted examples"
    yield f"{plan.trainer.dtype.name} on {xla.device_name()}"


def _listed(values: tuple[float, ...]) -> str:
    return ", ".join(f"{value:g}" for value in values)

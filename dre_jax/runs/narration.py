"""What a run tells its user before and during training, in the terminal and in TensorBoard."""

import importlib.util
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dre_jax import terminal, xla
from dre_jax.errors import UserError, abbreviated
from dre_jax.methods.table import member_lams, method_entry
from dre_jax.models.pretrained.backbone import Pretrained
from dre_jax.models.pretrained.hub import FAST_NETWORK, STRONG_NETWORK
from dre_jax.optional import cpu_kernels
from dre_jax.runs.planning.plan import Plan
from dre_jax.training import dispatch

_OTHER_NETWORK = {
    FAST_NETWORK: ("often fewer errors, in three times the time", STRONG_NETWORK),
    STRONG_NETWORK: ("a smaller and faster model", FAST_NETWORK),
}
_MULTIPLY_ADDS_PER_CORE_SECOND = 20e9
_KERNEL_GAIN = 3
_HIGH_ADAMW_RATE = 0.05
_LONG_SECONDS = 6 * 3600
_WORTH_AN_INSTALL_SECONDS = 600


def announce(plan: Plan) -> None:
    trainer = plan.trainer
    config = trainer.config
    data = trainer.data
    calibrating = f", {len(data.val or ()):,} validation"
    if data.folds is not None:
        calibrating = f" ({data.calibration_examples:,} of them calibrate, out of fold)"
    terminal.say(
        f"Data: {config.data.name}; {len(data.train):,} training{calibrating} "
        f"and {len(data.test):,} test images of "
        f"{' x '.join(map(str, data.train.image_shape))}"
    )
    details = list(_model_details(plan))
    lams = member_lams(config.method)
    if any(map(math.isfinite, lams)):
        details.append(f"lam {_listed(lams)} ({config.method.lam_schedule})")
    if config.method.robust_over != "examples":
        details.append(f"robust over {config.method.robust_over}")
    terminal.say(f"Model: {', '.join(details)}")
    if "model.pretrained" in plan.chosen and config.model.pretrained in _OTHER_NETWORK:
        gain, other = _OTHER_NETWORK[config.model.pretrained]
        terminal.say(f"  For {gain}: --config.model.pretrained={other}")
    terminal.say(f"Training: {', '.join(_training_details(plan))}")
    if config.train.optimizer == "adamw" and config.train.learning_rate >= _HIGH_ADAMW_RATE:
        terminal.say("Warning: this train.learning_rate suits SGD. For AdamW, try 0.003.")
    mesh = trainer.mesh
    if mesh.devices.size > 1:
        terminal.say(
            f"Devices: {mesh.devices.size}, as {mesh.member_devices} for the members x "
            f"{mesh.data_devices} for each batch"
        )
    if dispatch.has_unused_nvidia_gpu():
        terminal.say(
            "Warning: this machine has an NVIDIA GPU, but JAX does not see it and will use the "
            'CPU. Install the cuda12 extra (pip install "jax[cuda12]"), and check JAX_PLATFORMS '
            "and CUDA_VISIBLE_DEVICES."
        )
    seconds = training_multiply_adds(plan) / (_MULTIPLY_ADDS_PER_CORE_SECOND * xla.cores())
    cpu = cpu_kernels()
    has_kernels = cpu and cpu.has_numba()
    if has_kernels and not config.model.pretrained:
        seconds /= _KERNEL_GAIN
    if xla.on_cpu() and seconds > _LONG_SECONDS:
        terminal.say(
            f"Warning: on this CPU the run will take roughly {terminal.duration(seconds)}. Use a "
            "GPU, or set train.minutes. The presets that suit this machine are cifar10_fast, "
            "cifar10_small, mnist, digits and photos."
        )
    if xla.on_cpu() and seconds > _WORTH_AN_INSTALL_SECONDS and not has_kernels:
        terminal.say("Note: Numba (pip install numba) makes training on a CPU faster.")


def epoch_line(record: dict[str, Any], epochs: int) -> str:
    def each(key: str, form: str) -> str:
        values = [member[key] for member in record["members"] if key in member]
        if len(values) > 4:
            return f"{min(values):{form}} to {max(values):{form}}"
        return " ".join(f"{value:{form}}" for value in values)

    parts = [f"epoch {record['epoch']:>{len(str(epochs))}}/{epochs}", f"loss {each('loss', '.3f')}"]
    validation = each("val_accuracy", ".1%")
    if validation:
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


def _model_details(plan: Plan) -> Iterator[str]:
    model = plan.config.model
    method = plan.config.method
    backbone = plan.backbone
    entry = method_entry(method)
    name = type(plan.trainer.network.module).__name__
    if backbone is not None:
        name = backbone.name + (f" ({model.stem} stem)" if model.stem else "")
    yield f"{method.name}, {method.members} x {name}"
    if isinstance(backbone, Pretrained):
        yield f"revision {backbone.revision[:7]}"
        kind = "its own copy of" if entry.trains_weights else "a mask over"
        top = f"a head and {kind} the last {model.depth} of {backbone.blocks} blocks"
        if backbone.tokens == "class":
            top = f"a head and {kind} one token's way through the last block"
        yield f"each {top if model.depth else 'a head alone'}"
        return
    if "density" in entry.reads:
        spread = "" if entry.trains_weights else f" ({method.allocation})"
        yield f"{100 * method.density / method.members:.3g}% of the weights each{spread}"
    if method.learned_affine and not entry.trains_weights and (backbone is None or backbone.affine):
        yield "learned scales and biases"


def _training_details(plan: Plan) -> Iterator[str]:
    train = plan.config.train
    table = plan.trainer.timetable
    data = plan.trainer.data
    epochs = "1 epoch" if len(table.epochs) == 1 else f"{len(table.epochs)} epochs"
    if table.examples < len(data.train):
        epochs += f" of {table.examples:,} images"
    yield epochs + (f" to fit {train.minutes:g} min" if train.minutes else "")
    if train.start_from:
        yield f"from the members of {train.start_from}"
    yield f"batch {table.batch_size}"
    if plan.trainer.code.optimizer is None and train.optimizer == "adamw":
        yield f"AdamW at {train.learning_rate:g}"
    if isinstance(train.class_weights, tuple):
        pairs = zip(data.logit_names, train.class_weights, strict=True)
        yield f"class weights ({abbreviated(f'{name}: {weight:g}' for name, weight in pairs)})"
    elif train.class_weights:
        yield "balanced classes"
    if data.train.weights is not None:
        yield "weighted examples"
    yield f"{plan.trainer.precision} on {xla.device_name()}"


def _listed(values: tuple[float, ...]) -> str:
    return ", ".join(f"{value:g}" for value in values)


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise UserError("train.tensorboard needs the tensorboard extra: pip install tensorboardX.")


def log_to_tensorboard(folder: Path, record: dict[str, Any]) -> None:
    from tensorboardX import SummaryWriter

    epoch = record["epoch"]
    # A file an epoch survives any crash; TensorBoard reads them in the order of their names.
    with SummaryWriter(str(folder), filename_suffix=f".{epoch:06}", purge_step=epoch) as writer:
        if record["learning_rate"] is not None:
            writer.add_scalar("learning_rate", record["learning_rate"], epoch)
        for member in record["members"]:
            for name, value in member.items():
                if isinstance(value, float):
                    writer.add_scalar(f"{name}/member_{member['member']}", value, epoch)

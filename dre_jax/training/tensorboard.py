"""Optional TensorBoard logging, through tensorboardX and so without TensorFlow."""

import importlib.util
from pathlib import Path
from typing import Any

from dre_jax.errors import UserError


def require() -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise UserError("train.tensorboard needs the tensorboard extra: pip install tensorboardX.")


def log_epoch(folder: Path, record: dict[str, Any]) -> None:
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

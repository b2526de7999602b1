"""`distill`: one sparse network trained on a calibrated ensemble's predictions."""

import dataclasses
import hashlib
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax import terminal, xla
from dre_jax.config.fields import flatten, values_of
from dre_jax.errors import UserError
from dre_jax.files import PathLike
from dre_jax.inference.ensemble import Ensemble
from dre_jax.jobs.fit import plan_run, run_plan
from dre_jax.models.adapters import OwnModule
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.own_data import own_splits
from dre_jax.runs.planning.own_code import OwnCode
from dre_jax.runs.planning.plan import Teacher
from dre_jax.runs.scoring import answered

# The student keeps as many weights as all its teachers together.
_STUDENT = {
    "method.name": "edge_popup",
    "method.members": 1,
    "train.label_smoothing": 0,
    "train.minutes": None,
    "train.start_from": None,
    "eval.after_training": False,
}
# A teacher with folds has no validation split to pass on. One fold's worth calibrates the student.
_OWN_SPLIT = {"data.out_of_fold": False, "data.val_size": 0.2}


@xla.in_32_bits
def distill(
    run: PathLike,
    workdir: PathLike | None = None,
    *,
    config: Mapping[str, Any] | None = None,
    data: Any = None,
    module: OwnModule | None = None,
) -> Ensemble:
    """Train one sparse network to give a finished run's probabilities on its training images.

    Args:
        run: The teacher's run folder.
        workdir: The student's run folder, as in `fit`.
        config: Fields to change. The rest is the teacher's, with one edge-popup member.
        data: The teacher's data, if it came from memory or has moved.
        module: The Flax module, if the teacher was trained on your own.
    """
    started, folder = time.monotonic(), RunFolder.finished(run)
    if workdir is not None and Path(workdir).expanduser().resolve() == folder.path.resolve():
        raise UserError("The student needs a folder of its own, not its teacher's.")
    teacher, results = folder.read_model(module), folder.read_results()
    teachers = folder.read_config()
    if len(teacher.targets) > 1:
        raise UserError("distill takes a run with one target.")
    held_out = _OWN_SPLIT if results.get("out_of_fold") else {}
    held_out = held_out | ({"data.test_size": 0} if results.get("is_tested_on_val") else {})
    given = values_of(teachers) | _STUDENT | held_out | flatten(config or {})
    student = None if workdir is None else RunFolder(Path(workdir).expanduser())
    trainer = (plan := plan_run(given, student, data, OwnCode(module), teacher=folder)).trainer
    if trainer.data.fingerprint != folder.read_fingerprints()["data"]:
        with terminal.silenced():
            tested = own_splits(
                folder, teachers, plan.config.data.name if data is None else data
            ).test
        if not (held_out and np.array_equal(tested.digests(), trainer.data.test.digests())):
            raise UserError(
                "The student needs its teacher's data and splits, or it would be tested on images "
                "that the teacher learnt. Leave the seed and the data as they are."
            )

    def targets() -> Any:
        ours, theirs = (
            each.trunk and each.trunk.identity for each in (trainer.network, teacher.network)
        )
        images = (trainer.inputs if ours and ours == theirs else trainer.data).train
        return answered(teacher, images, "Teacher").probs.astype(np.float32)

    terminal.say(f"Teacher: {teacher!r}")
    teacher_metrics = {
        "run": str(run),
        "ensemble": results["test"]["ensemble"],
        "cost": results["cost"],
    }
    plan = dataclasses.replace(
        plan,
        trainer=dataclasses.replace(plan.trainer, soft_targets=targets),
        teacher=Teacher(hashlib.sha256(folder.model.read_bytes()).hexdigest(), teacher_metrics),
    )
    return run_plan(plan, student, started)

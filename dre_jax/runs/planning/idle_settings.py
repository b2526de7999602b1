"""Which of a config's settings have no effect on its run, and why."""

from collections.abc import Iterator

from dre_jax.config.fields import FIELDS, values_of
from dre_jax.config.schema import Config
from dre_jax.methods.table import METHODS, ROBUST, is_robust
from dre_jax.models.backbones import has_stem, learns_affine
from dre_jax.runs.planning.plan import Plan

_OPTIMIZER = ("optimizer", "learning_rate", "schedule", "momentum", "nesterov", "weight_decay")
_FROM_SCRATCH = ("density", "allocation", "weights", "score_scale", "learned_affine")
_EVERY_METHOD = ("name", "members", "first_member", "robust_over", "balance")


def idle_settings(requested: Config, plan: Plan) -> list[str]:
    """A sentence for each cause. Only fields that the user set off their default count."""
    values, said, notes = values_of(requested), set(plan.chosen), []
    for cause, section, fields in _causes(plan):
        names = [f"{section}.{field}" for field in fields]
        if idle := [n for n in names if n not in said and values[n] != FIELDS[n].default]:
            notes.append(
                f"{', '.join(idle)} {'has' if len(idle) == 1 else 'have'} no effect {cause}."
            )
            said.update(idle)
    return notes


def _causes(plan: Plan) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    config, method, model = plan.config, plan.config.method, plan.config.model
    reads = (*_EVERY_METHOD, *METHODS[method.name].reads, *(ROBUST if is_robust(method) else ()))
    if "robust" in reads and not method.robust:
        yield "without method.robust", "method", ROBUST
    if "lams" in reads:
        reads += ("robust",)
    yield f"on the method {method.name}", "method", tuple(f for f in vars(method) if f not in reads)
    if method.robust_over == "examples":
        yield "without method.robust_over", "method", ("balance",)
    if plan.backbone is None:
        yield "on your own module", "model", tuple(f for f in vars(model) if f != "mirror")
    elif model.pretrained:
        yield "on a pretrained network", "model", ("width", "stem")
        yield "on a pretrained network", "method", _FROM_SCRATCH
    else:
        yield f"on {model.name}", "model", () if has_stem(model.name) else ("stem",)
        yield f"on {model.name}", "method", () if learns_affine(model.name) else ("learned_affine",)
    if not model.pretrained:
        yield "without model.pretrained", "model", ("depth", "revision")
        yield "without model.pretrained", "data", ("cache_gigabytes",)
    if model.tokens == "class":
        yield "with model.tokens=class", "model", ("depth",)
        if not model.pretrained:
            yield "without model.pretrained", "model", ("tokens",)
    trunk = plan.trainer.network.trunk
    if model.trunk_precision != "float32" and not (trunk and trunk.pack):
        cause = "but on a pretrained transformer, on a CPU with Numba and AVX2 (VNNI for int8)"
        yield cause, "model", ("trunk_precision",)
    if plan.trainer.network.trunk is None or len(plan.trainer.network.input_shape) != 2:
        yield "unless the members read a transformer's patches", "augment", ("patch_share",)
    if plan.trainer.data.folds is None:
        cause = "unless several members of dre, sne or dense lack a validation split"
        yield cause, "data", ("out_of_fold",)
    if plan.trainer.network.trunk:
        changes = ("pad", "flip", "cutout", "color_jitter", "tone_jitter")
        yield "with a shared trunk, which sees each image once", "augment", changes
        yield "with a shared trunk, which sees each image once", "model", ("mirror",)
    for size in ("pad", "cutout"):
        if not getattr(config.augment, size):
            yield f"without augment.{size}", "augment", (f"{size}_fill",)
    if plan.code.optimizer is not None:
        yield "on your own optimizer", "train", _OPTIMIZER
    if not plan.trainer.network.shapes.batch_stats:
        yield "without BatchNorm", "train", ("recompute_batch_norm",)
    if not plan.trainer.mesh.is_cpu:
        yield "on an accelerator", "train", ("cpu_kernels",)
    if not plan.trainer.data.calibration_examples:
        yield "without a validation split", "eval", ("calibrator", "coverage")
    if plan.trainer.data.val is None:
        yield "without a validation split", "train", ("validate_every",)
    if config.eval.order == "pool":
        yield "with eval.order=pool", "eval", ("calibrator",)
    if config.train.start_from:
        yield "with train.start_from", "method", ("score_scale", "same_scores", "weights")

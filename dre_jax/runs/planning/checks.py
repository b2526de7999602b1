"""What cannot work is refused before training, and what has no effect is pointed out."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from dre_jax.calibration.decision import COSTS_AND_RISK
from dre_jax.calibration.query import Query, named_numbers
from dre_jax.calibration.thresholds import check_examples
from dre_jax.config.fields import DEFAULTS, values_of
from dre_jax.config.own_code import is_code
from dre_jax.config.schema import Config, Resolved
from dre_jax.data.dataset import Split, TrainingData
from dre_jax.data.slices import MOST_CELLS
from dre_jax.data.targets import rule_names
from dre_jax.errors import FROM_PYTHON, UserError, unknown_name
from dre_jax.inference.prediction import queries
from dre_jax.methods.table import METHODS, ROBUST, is_robust, method_entry
from dre_jax.metrics.sampling import independent_count
from dre_jax.models.backbones import BACKBONES, has_stem, learns_affine
from dre_jax.training.trainer import Trainer

_EVERY_METHOD = ("name", "members", "first_member", "robust_over", "options")


def check_names(config: Config) -> None:
    entry = method_entry(config.method)
    model = config.model
    if config.train.loss not in (None, FROM_PYTHON) and not is_code(config.train.loss):
        raise UserError("train.loss names a function of yours, as in mine.py:focal.")
    for name in named_numbers(config.method.options):
        if entry.options is not None and name not in entry.options:
            raise unknown_name(f"option of {config.method.name}", name, entry.options or ["none"])
    if not model.pretrained:
        if model.name not in (None, FROM_PYTHON, *BACKBONES) and not is_code(model.name):
            raise unknown_name("model.name", model.name, BACKBONES)
        return
    if entry.adapt is None:
        able = ", ".join(name for name, each in METHODS.items() if each.adapt)
        raise UserError(f"{config.method.name} trains from scratch. model.pretrained takes {able}.")
    if model.name not in (None, "pretrained"):
        raise UserError(
            "model.name (or module=) and model.pretrained each choose the network. Drop one."
        )
    if config.augment.resized_crop or config.data.channels == 1:
        raise UserError(
            "A pretrained network reads whole images in three channels, grey ones too. Drop "
            "augment.resized_crop and data.channels."
        )


def check_combinations(config: Resolved, data: TrainingData) -> None:
    method = config.method
    is_sliced = method.robust_over != "examples"
    if is_robust(method) and len(method.lams) != method.members:
        raise UserError(
            f"method.members is {method.members}, but method.lams has {len(method.lams)} values. "
            "The robust loss takes one lam a member."
        )
    if data.folds is not None and method.members > max(len(data.train), 5):
        raise UserError(
            f"method.members is {method.members:,}, but each member leaves out a fold, and there "
            f"are only {len(data.train):,} training images. Lower it, or set data.val_size."
        )
    clashes = {
        "augment.mixup blends them": config.augment.mixup,
        "method.robust_over weighs slices": is_sliced,
        "the data has several targets": len(data.targets) > 1,
    }
    for cause in filter(clashes.get, clashes) if method_entry(method).weighs_examples else ():
        raise UserError(
            f"{method.name} weighs single examples by one class, and {cause}. Drop one."
        )
    if is_sliced and config.augment.mixup:
        raise UserError(
            "method.robust_over weighs slices, and augment.mixup blends examples. Drop one."
        )
    if method.robust_over == "slices":
        _check_slices(data)
    if config.eval.order != "pool" and not data.calibration_examples:
        raise UserError(
            f"eval.order={config.eval.order} fits on validation data, and this run has none. Set "
            "data.val_size, or eval.order=pool."
        )
    config.eval.settings  # noqa: B018 (for its errors)
    for at, rule in enumerate(queries(data.targets, **config.eval.rule)):
        own = data.of_target(at)
        if not len(own.tested_rows) or (data.calibration_examples and not own.calibration_examples):
            raise UserError(
                f"{own.targets[0].name} is unknown for all held-out images. Label more of it."
            )
        check_rule(rule, own.calibration_split, rule_names(data.targets)[at])


def check_rule(rule: Query, calibrating: Split, names: Sequence[str]) -> None:
    if rule.asks_unsure and rule.costs:
        raise UserError(COSTS_AND_RISK)
    if (rule.asks_unsure or rule.catch) and not calibrating:
        raise UserError("A risk or catch is fixed on validation data. Set data.val_size.")
    for catch in rule.catch:
        groups = calibrating.examples["group"][calibrating.labels == catch.label]
        check_examples(catch, independent_count(groups) if groups.any() else len(groups), names)


def idle_settings(config: Config, chosen: Collection[str], trainer: Trainer) -> Iterator[str]:
    """A sentence for each cause. Only fields that the user set off their default count."""
    own = {name for name, value in values_of(config).items() if value != DEFAULTS[name]}
    own -= {*chosen}
    for cause, (holds, pattern) in _causes(config, trainer).items():
        idle = [name for name in DEFAULTS if holds and name in own and re.fullmatch(pattern, name)]
        own -= {*idle}
        if idle:
            yield f"{', '.join(idle)} {'has' if len(idle) == 1 else 'have'} no effect {cause}."


def _causes(config: Config, trainer: Trainer) -> dict[str, tuple[Any, str]]:
    """Whether each holds, and the fields that it makes idle."""
    method = config.method
    model = config.model
    trunk = trainer.network.trunk
    reads = (*_EVERY_METHOD, *method_entry(method).reads)
    reads += (*ROBUST, "robust") if is_robust(method) else ()
    is_ours = model.name in BACKBONES
    return {
        "without method.robust": (
            "robust" in reads and not is_robust(method),
            rf"method\.({'|'.join(ROBUST)})",
        ),
        f"on the method {method.name}": (True, rf"method\.(?!({'|'.join(reads)})$).*"),
        "on your own module": (
            not (is_ours or model.pretrained),
            r"model\.(width|stem|depth|revision)",
        ),
        "on a pretrained network": (
            model.pretrained,
            r"model\.(width|stem)|method\.(density|allocation|weights|score_scale|learned_affine)",
        ),
        f"on {model.name}": (
            is_ours,
            r"model\.stem" * (not has_stem(str(model.name)))
            + r"|method\.learned_affine" * (not learns_affine(str(model.name))),
        ),
        "without model.pretrained": (not model.pretrained, r"model\.(depth|revision|tokens)"),
        "with model.tokens=class": (model.tokens == "class", r"model\.depth"),
        "but on a pretrained transformer, on a CPU with Numba and AVX2": (
            model.trunk_precision == "int16" and not (trunk and trunk.pack),
            r"model\.trunk_precision",
        ),
        "unless several members of dre, sne or dense lack a validation split": (
            trainer.data.folds is None,
            r"data\.out_of_fold",
        ),
        "with a shared trunk, which sees each image once": (
            trunk,
            r"augment\.(pad|flip|cutout|.*_jitter)|model\.mirror",
        ),
        "without augment.pad": (not config.augment.pad, r"augment\.pad_fill"),
        "on your own optimizer": (
            trainer.code.optimizer,
            r"train\.(learning_rate|schedule|momentum|nesterov|weight_decay)",
        ),
        "without a validation split": (
            trainer.data.val is None,
            r"train\.validate_every"
            + r"|eval\.(calibrator|coverage)" * (not trainer.data.calibration_examples),
        ),
        "with eval.order=pool": (config.eval.order == "pool", r"eval\.calibrator"),
        "with train.start_from": (
            config.train.start_from,
            r"method\.(score_scale|same_scores|weights)",
        ),
    }


def _check_slices(data: TrainingData) -> None:
    slices = data.train.slices
    if slices is None:
        raise UserError(
            "method.robust_over=slices needs data.slice_by or data.slice_pattern to name them. "
            "If they are not known, use method.robust_over=clusters."
        )
    count = len(set(slices))
    if count * len(data.class_names) > MOST_CELLS:
        raise UserError(
            f"{count:,} slices of {len(data.class_names):,} classes pass the limit of "
            f"{MOST_CELLS:,} combinations. A slice is a camera or a site, and not a subject."
        )
    if len(set(zip(slices, data.train.labels, strict=True))) == count:
        raise UserError(
            "Each slice holds one class alone, so no training can tell the class from the slice. "
            "Add images of other classes to the slices."
        )

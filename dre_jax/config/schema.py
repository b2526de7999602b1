"""Every config field, with its default and range. docs/config.md says what each means.

The fields that `resolved` lists may be left open, as None. A field added later must
default to the behaviour from before it, because stored runs lack it.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class Range(NamedTuple):
    holds: Callable[[Any], bool]
    description: str


POSITIVE = Range(lambda value: 0 < value < math.inf, "above 0")
NOT_NEGATIVE = Range(lambda value: 0 <= value < math.inf, "0 or more")
FINITE = Range(math.isfinite, "finite")
BELOW_ONE = Range(lambda value: 0 <= value < 1, "in [0, 1)")
SHARE = Range(lambda value: 0 < value < 1, "in (0, 1)")
SEED = Range(lambda value: 0 <= value < 2**31, "in [0, 2**31)")
LAM = Range(lambda value: value > 0, "above 0 (inf is the plain mean)")
DENSITY = Range(lambda value: 0 < value <= 1, "in (0, 1]: it is the share kept, 0.09 for 9%")
BINS = Range(lambda value: 1 <= value <= 1000, "in [1, 1000]")
SIZE = Range(
    lambda value: 0 < value <= 1 or (value >= 1 and isinstance(value, int)),
    "a count of examples, or a share up to 1.0",
)
LEVELS = Range(lambda value: value == "full" or math.isfinite(value), "finite")
SIZE_OR_ZERO = Range(lambda value: value == 0 or SIZE.holds(value), SIZE.description)


def setting(default: Any, within: Range | None = None, *, stage: str | None = "training") -> Any:
    """A field, and the first stage of a run whose result depends on it, if any does."""
    return dataclasses.field(default=default, metadata={"within": within, "stage": stage})


@dataclass(frozen=True)
class DataConfig:
    # The data's fingerprint stands in for its name and place.
    name: str = setting("digits", stage=None)
    dir: str | None = setting(None, stage=None)
    layout: Literal["auto", "folders", "subfolders", "file_names"] | None = setting(None)
    label_pattern: str | None = setting(None)
    images: str | None = setting(None, stage=None)
    image_column: str | None = setting(None)
    label_column: str | None = setting(None)
    ordered: str | None = setting(None)
    tag_separator: str | None = setting(None)
    split_column: str | None = setting(None)
    train_size: int | float | None = setting(None, SIZE)
    val_size: int | float | None = setting(None, SIZE_OR_ZERO)
    out_of_fold: bool = setting(False)
    test_size: int | float | None = setting(None, SIZE_OR_ZERO)
    splitting: int | None = setting(None, Range(lambda value: value in (1, 2), "1 or 2"))
    mean: tuple[float, ...] | None = setting(None, FINITE)
    std: tuple[float, ...] | None = setting(None, POSITIVE)
    image_size: int | None = setting(None, Range(lambda value: 4 <= value <= 1024, "in [4, 1024]"))
    image_width: int | None = setting(None, Range(lambda value: 4 <= value <= 1024, "in [4, 1024]"))
    channels: int | None = setting(None, Range(lambda value: value in (1, 3), "1 or 3"))
    resample: Literal["bilinear", "bicubic", "lanczos", "nearest", "box", "hamming"] | None = (
        setting(None)
    )
    stretch: bool = setting(False)
    pixel_range: tuple[float, ...] | Literal["full"] | None = setting(None, LEVELS)
    decoding: int | None = setting(None, Range(lambda value: value in (1, 2), "1 or 2"))
    classes: int | None = setting(None, Range(lambda value: value >= 2, "2 or more"))
    imbalance: float = setting(1.0, Range(lambda value: 1 <= value < math.inf, "1 or more"))
    label_noise: float = setting(0.0, BELOW_ONE)
    shortcut: Literal["colour", "corner"] | None = setting(None)
    example_weights: str | None = setting(None)
    keep_copies_together: bool | None = setting(None)
    group_by: str | None = setting(None)
    group_pattern: str | None = setting(None)
    slice_by: str | None = setting(None, stage="scoring")
    slice_pattern: str | None = setting(None, stage="scoring")
    # The fingerprint stands in for this too.
    corrections: str | tuple[str, ...] | None = setting(None, stage=None)
    skip_unreadable: bool = setting(False, stage=None)
    cache_gigabytes: float = setting(20.0, POSITIVE, stage=None)

    @property
    def names_slices(self) -> bool:
        return bool(self.slice_by or self.slice_pattern or self.shortcut)


@dataclass(frozen=True)
class AugmentConfig:
    pad: int | None = setting(None, NOT_NEGATIVE)
    pad_fill: Literal["black", "edge"] = setting("black")
    flip: bool = setting(False)
    resized_crop: int = setting(0, NOT_NEGATIVE)
    cutout: int = setting(0, NOT_NEGATIVE)
    cutout_fill: Literal["mean", "own_mean"] = setting("mean")
    color_jitter: float = setting(0.0, BELOW_ONE)
    tone_jitter: bool = setting(False)
    mixup: float = setting(0.0, NOT_NEGATIVE)
    patch_share: float = setting(1.0, Range(lambda value: 0 < value <= 1, "in (0, 1]"))


@dataclass(frozen=True)
class ModelConfig:
    name: str | None = setting(None)
    width: int | None = setting(None, POSITIVE)
    stem: Literal["cifar", "strided", "imagenet"] | None = setting(None)
    mirror: bool = setting(False)
    pretrained: str | None = setting(None)
    revision: str | None = setting(None)
    depth: int = setting(2, NOT_NEGATIVE)
    tokens: Literal["all", "class"] | None = setting(None)
    trunk_precision: Literal["float32", "int16", "int8"] | None = setting(None)


@dataclass(frozen=True)
class MethodConfig:
    name: str = setting("dre")
    lams: tuple[float, ...] = setting((math.inf, 10.0, 500.0), LAM)
    robust_over: Literal["examples", "slices", "clusters"] = setting("examples")
    balance: Literal["offsets", "weights"] = setting("offsets")
    members: int | None = setting(None, Range(lambda value: 1 <= value <= 10_000, "in [1, 10000]"))
    density: float = setting(0.3, DENSITY)
    allocation: Literal["uniform", "erk", "capped_erk"] = setting("erk")
    lam_schedule: Literal["cosine", "constant"] = setting("constant")
    stop_gradient: bool = setting(False)
    weights: Literal["signed_constant", "kaiming_normal"] = setting("signed_constant")
    score_scale: float = setting(0.3, POSITIVE)
    same_scores: bool = setting(False)
    learned_affine: bool = setting(False)
    first_member: int = setting(0, SEED)
    robust: bool = setting(False)
    rounds: int | None = setting(None, POSITIVE)
    rewind: float = setting(0.0, BELOW_ONE)
    update_every: float | None = setting(None, SHARE)
    random_drop: float = setting(0.01, BELOW_ONE)


@dataclass(frozen=True)
class TrainConfig:
    epochs: int | None = setting(None, POSITIVE)
    batch_size: int | None = setting(None, POSITIVE)
    epoch_steps: int | None = setting(None, POSITIVE)
    minutes: float | None = setting(None, POSITIVE)
    start_from: str | None = setting(None)
    optimizer: Literal["sgd", "adamw"] = setting("sgd")
    learning_rate: float = setting(0.1, POSITIVE)
    schedule: Literal["cosine", "cosine_by_epoch", "one_cycle", "linear_cycle", "constant"] = (
        setting("cosine")
    )
    momentum: float = setting(0.9, BELOW_ONE)
    nesterov: bool = setting(False)
    weight_decay: float = setting(5e-4, NOT_NEGATIVE)
    label_smoothing: float = setting(0.0, BELOW_ONE)
    class_weights: tuple[float, ...] | Literal["balanced"] | None = setting(None)
    keep: Literal["trained", "best"] | None = setting(None)
    recompute_batch_norm: bool = setting(False)
    precision: Literal["auto", "float32", "bfloat16", "bfloat16_products"] = setting("auto")
    member_chunk: int | None = setting(None, POSITIVE, stage=None)
    steps_per_dispatch: int | None = setting(None, POSITIVE, stage=None)
    cpu_kernels: bool = setting(True, stage=None)
    checkpoint_minutes: float = setting(1.0, POSITIVE, stage=None)
    checkpoint_every: int = setting(0, NOT_NEGATIVE, stage=None)
    validate_every: int = setting(1, NOT_NEGATIVE, stage=None)
    tensorboard: bool = setting(False, stage=None)


@dataclass(frozen=True)
class EvalConfig:
    bins: int = setting(15, BINS, stage="evaluation")
    pooling: Literal["logit_mean", "prob_mean", "median", "trimmed_mean"] | None = setting(
        None, stage="calibration"
    )
    order: Literal["pool", "calibrate_then_pool", "joint", "pool_then_calibrate"] | None = setting(
        None, stage="calibration"
    )
    calibrator: Literal["ts", "shrunk_ts", "ets", "irova", "irova_ts"] = setting(
        "ts", stage="calibration"
    )
    coverage: float = setting(0.9, SHARE, stage="calibration")
    discount_wrong_labels: bool = setting(False, stage="calibration")
    risk: float | None = setting(None, SHARE, stage="calibration")
    catch: str | None = setting(None, stage="calibration")
    costs: str | None = setting(None, stage="calibration")
    guarantee: float | None = setting(None, SHARE, stage="calibration")
    false_alarms: float = setting(0.05, SHARE, stage="scoring")
    soften_unfamiliar: bool = setting(False, stage="scoring")
    shift: str | None = setting(None, stage=None)
    open_set: str | None = setting(None, stage=None)
    open_set_share: float | None = setting(None, POSITIVE, stage=None)
    after_training: bool = setting(False, stage=None)
    verbose: bool = setting(False, stage=None)


@dataclass(frozen=True)
class Config:
    seed: int = setting(0, SEED)
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    model: ModelConfig = ModelConfig()
    method: MethodConfig = MethodConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()

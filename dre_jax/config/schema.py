"""Every config field, with its default and range. docs/config.md says what each means.

None leaves a choice to the run. A new field defaults to the behaviour from before it, because
stored runs lack it.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from dre_jax.calibration.stage import Recipe, Settings


def _within(holds: Callable[[Any], bool], description: str) -> AfterValidator:
    def check(value: Any) -> Any:
        if not holds(value):
            raise ValueError(description)
        return value

    return AfterValidator(check)


_POSITIVE = _within(lambda value: 0 < value < math.inf, "above 0")
_NOT_NEGATIVE = _within(lambda value: 0 <= value < math.inf, "0 or more")
_SIZE = _within(
    lambda value: 0 <= value <= 1 or (value >= 1 and isinstance(value, int)),
    "a count of examples, or a share up to 1.0",
)
Count = Annotated[int, _POSITIVE]
Whole = Annotated[int, _NOT_NEGATIVE]
Positive = Annotated[float, _POSITIVE]
NotNegative = Annotated[float, _NOT_NEGATIVE]
Finite = Annotated[float, _within(math.isfinite, "finite")]
BelowOne = Annotated[float, _within(lambda value: 0 <= value < 1, "in [0, 1)")]
Share = Annotated[float, _within(lambda value: 0 < value < 1, "in (0, 1)")]
Seed = Annotated[int, _within(lambda value: 0 <= value < 2**31, "in [0, 2**31)")]
Side = Annotated[int, _within(lambda value: 4 <= value <= 1024, "in [4, 1024]")]
Size = Annotated[int | float, _SIZE]
Lam = Annotated[float, _within(lambda value: value > 0, "above 0 (inf is the plain mean)")]
Density = Annotated[
    float, _within(lambda value: 0 < value <= 1, "in (0, 1]: it is the share kept, 0.09 for 9%")
]
Pooling = Literal["logit_mean", "prob_mean", "median", "trimmed_mean"]
Calibration = Literal["ts", "shrunk_ts", "ets", "irova", "irova_ts"]
Order = Literal["pool", "calibrate_then_pool", "joint", "pool_then_calibrate"]


@dataclass(frozen=True)
class DataConfig:
    name: str = "digits"
    dir: str | None = None
    layout: Literal["auto", "folders", "subfolders", "file_names"] | None = None
    label_pattern: str | None = None
    images: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    ordered: str | None = None
    tag_separator: str | None = None
    split_column: str | None = None
    train_size: Annotated[Size, _POSITIVE] | None = None
    val_size: Size | None = None
    out_of_fold: bool = False
    test_size: Size | None = None
    mean: tuple[Finite, ...] | None = None
    std: tuple[Positive, ...] | None = None
    image_size: Side | None = None
    image_width: Side | None = None
    channels: Annotated[int, _within(lambda value: value in (1, 3), "1 or 3")] | None = None
    resample: Literal["bilinear", "bicubic", "lanczos", "nearest", "box", "hamming"] | None = None
    stretch: bool = False
    pixel_range: tuple[Finite, ...] | Literal["full"] | None = None
    classes: Annotated[int, _within(lambda value: value >= 2, "2 or more")] | None = None
    imbalance: Annotated[Finite, _within(lambda value: value >= 1, "1 or more")] = 1.0
    label_noise: BelowOne = 0.0
    shortcut: Literal["colour", "corner"] | None = None
    example_weights: str | None = None
    group_by: str | None = None
    group_pattern: str | None = None
    slice_by: str | None = None
    slice_pattern: str | None = None
    corrections: str | tuple[str, ...] | None = None
    skip_unreadable: bool = False

    @property
    def names_groups(self) -> bool:
        return bool(self.group_by or self.group_pattern)


@dataclass(frozen=True)
class AugmentConfig:
    pad: Whole | None = None
    pad_fill: Literal["black", "edge"] = "black"
    flip: bool = False
    resized_crop: Whole = 0
    cutout: Whole = 0
    color_jitter: BelowOne = 0.0
    tone_jitter: bool = False
    mixup: NotNegative = 0.0


@dataclass(frozen=True)
class ModelConfig:
    name: str | None = None
    width: Count | None = None
    stem: Literal["cifar", "strided", "imagenet"] | None = None
    mirror: bool = False
    pretrained: str | None = None
    revision: str | None = None
    depth: Whole = 2
    tokens: Literal["all", "class"] | None = None
    trunk_precision: Literal["float32", "int16"] | None = None


@dataclass(frozen=True)
class MethodConfig:
    name: str = "dre"
    lams: tuple[Lam, ...] = (math.inf, 10.0, 500.0)
    robust_over: Literal["examples", "slices", "clusters"] = "examples"
    members: Annotated[int, _within(lambda n: 1 <= n <= 10_000, "in [1, 10000]")] | None = None
    density: Density = 0.3
    allocation: Literal["uniform", "erk", "capped_erk"] = "erk"
    lam_schedule: Literal["cosine", "constant"] = "constant"
    stop_gradient: bool = False
    weights: Literal["signed_constant", "kaiming_normal"] = "signed_constant"
    score_scale: Positive = 0.3
    same_scores: bool = False
    learned_affine: bool = False
    first_member: Seed = 0
    robust: bool = False
    options: str | None = None


@dataclass(frozen=True)
class TrainConfig:
    epochs: Count | None = None
    batch_size: Count | None = None
    epoch_steps: Count | None = None
    minutes: Positive | None = None
    start_from: str | None = None
    loss: str | None = None
    optimizer: Literal["sgd", "adamw", "(given in Python)"] = "sgd"
    learning_rate: Positive = 0.1
    schedule: Literal["cosine", "cosine_by_epoch", "one_cycle", "linear_cycle", "constant"] = (
        "cosine"
    )
    momentum: BelowOne = 0.9
    nesterov: bool = False
    weight_decay: NotNegative = 5e-4
    label_smoothing: BelowOne = 0.0
    class_weights: tuple[NotNegative, ...] | Literal["balanced"] | None = None
    keep: Literal["trained", "best"] | None = None
    precision: Literal["auto", "float32", "bfloat16", "bfloat16_products"] = "auto"
    member_chunk: Count | None = None
    checkpoint_minutes: Positive = 1.0
    checkpoint_every: Whole = 0
    validate_every: Whole = 1
    tensorboard: bool = False


@dataclass(frozen=True)
class EvalConfig:
    bins: Annotated[int, _within(lambda value: 1 <= value <= 1000, "in [1, 1000]")] = 15
    pooling: Pooling | None = None
    order: Order | None = None
    calibrator: Calibration = "ts"
    coverage: Share = 0.9
    discount_wrong_labels: bool = False
    risk: Share | None = None
    catch: str | None = None
    costs: str | None = None
    guarantee: Share | None = None
    false_alarms: Share = 0.05
    verbose: bool = False

    @property
    def settings(self) -> Settings:
        names = (*Recipe._fields, "coverage", "false_alarms")
        wrong_labels = "discount" if self.discount_wrong_labels else "keep"
        return Settings.of(wrong_labels, **{name: getattr(self, name) for name in names})

    @property
    def rule(self) -> dict[str, Any]:
        """As `Ensemble.with_rule` takes it."""
        return {name: getattr(self, name) for name in ("risk", "guarantee", "catch", "costs")}


@dataclass(frozen=True)
class Config:
    seed: Seed = 0
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    model: ModelConfig = ModelConfig()
    method: MethodConfig = MethodConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()


# The first stage of a run whose result depends on a field: that of the first entry that matches.
# The data's fingerprint stands in for its name, its place and its corrections.
_STAGES = {
    None: r"data\.(name|dir|images|corrections|skip_unreadable)|eval\.verbose"
    r"|train\.(member_chunk|checkpoint_.*|validate_every|tensorboard)",
    "scoring": r"data\.slice_.*|eval\.false_alarms",
    "evaluation": r"eval\.bins",
    "calibration": r"eval\..*",
    "training": r".*",
}


def stage_of(field: str) -> str | None:
    return next(stage for stage, pattern in _STAGES.items() if re.fullmatch(pattern, field))


# The same sections in a run, whose choices are made. A None that is left means "none" or "all".
@dataclass(frozen=True, kw_only=True)
class ResolvedData(DataConfig):
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class ResolvedMethod(MethodConfig):
    members: int


@dataclass(frozen=True, kw_only=True)
class ResolvedTrain(TrainConfig):
    epochs: int
    batch_size: int


@dataclass(frozen=True, kw_only=True)
class Resolved(Config):
    data: ResolvedData
    method: ResolvedMethod
    train: ResolvedTrain

    @classmethod
    def of(cls, config: Config) -> "Resolved":
        kinds = cls.__annotations__.items()
        return cls(
            **vars(config) | {name: kind(**vars(getattr(config, name))) for name, kind in kinds}
        )

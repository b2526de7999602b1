"""The config of a run whose choices are made. A None that is left means "none" or "all"."""

from dataclasses import dataclass
from typing import Any, Literal

from dre_jax.calibration.stage import Recipe, Settings
from dre_jax.config import schema
from dre_jax.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Data(schema.DataConfig):
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Augment(schema.AugmentConfig):
    pad: int


@dataclass(frozen=True, kw_only=True)
class Model(schema.ModelConfig):
    name: str


@dataclass(frozen=True, kw_only=True)
class Method(schema.MethodConfig):
    members: int


@dataclass(frozen=True, kw_only=True)
class Train(schema.TrainConfig):
    epochs: int
    batch_size: int


@dataclass(frozen=True, kw_only=True)
class Eval(schema.EvalConfig):
    pooling: Literal["logit_mean", "prob_mean", "median", "trimmed_mean"]
    order: Literal["pool", "calibrate_then_pool", "joint", "pool_then_calibrate"]

    @property
    def settings(self) -> Settings:
        names = (*Recipe._fields, "coverage", "false_alarms")
        wrong_labels = "discount" if self.discount_wrong_labels else "keep"
        return Settings.of(wrong_labels, **{name: getattr(self, name) for name in names})

    @property
    def rule(self) -> dict[str, Any]:
        """As `Ensemble.with_rule` takes it."""
        return {name: getattr(self, name) for name in ("risk", "guarantee", "catch", "costs")}


@dataclass(frozen=True, kw_only=True)
class Resolved(schema.Config):
    data: Data
    augment: Augment
    model: Model
    method: Method
    train: Train
    eval: Eval

    @classmethod
    def of(cls, config: schema.Config) -> "Resolved":
        sections = {
            name: kind(**vars(getattr(config, name))) for name, kind in cls.__annotations__.items()
        }
        for name, section in sections.items():
            for field in type(section).__annotations__:
                if getattr(section, field) is None:
                    raise UserError(f"This config is not a run's: it leaves {name}.{field} open.")
        return cls(config.seed, **sections)

"""Calibrators and conformal prediction sets, fitted on validation logits."""

from dre_jax.calibration.calibrator import Calibrator, fit_calibrator, load_calibrator
from dre_jax.calibration.conformal import ConformalSets, fit_conformal
from dre_jax.calibration.temperature import fit_temperature

__all__ = [
    "Calibrator",
    "ConformalSets",
    "fit_calibrator",
    "fit_conformal",
    "fit_temperature",
    "load_calibrator",
]

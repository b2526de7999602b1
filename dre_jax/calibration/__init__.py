"""Calibrators, conformal sets and conformal intervals, fitted on held-out predictions."""

from dre_jax.calibration.calibrator import Calibrator, fit_calibrator, load_calibrator
from dre_jax.calibration.conformal import ConformalSets, fit_conformal, load_conformal
from dre_jax.calibration.intervals import ConformalIntervals, fit_intervals, load_intervals
from dre_jax.calibration.temperature import fit_temperature

__all__ = [
    "Calibrator",
    "ConformalIntervals",
    "ConformalSets",
    "fit_calibrator",
    "fit_conformal",
    "fit_intervals",
    "fit_temperature",
    "load_calibrator",
    "load_conformal",
    "load_intervals",
]

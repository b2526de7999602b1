"""Metrics on probabilities: arrays in, numbers out.

``probs`` has shape (examples, classes), ``member_probs`` (members, examples, classes) and
``labels`` (examples,). The examples may have several axes, such as (batch, tokens). ``where`` says
which count, and those with the label -100 do not.

Traced arguments are computed in JAX, so most functions work under `jit`;
concrete ones are checked and computed in NumPy.
"""

from dre_jax.metrics.detection import (
    auroc,
    average_precision,
    f_score_curve,
    fpr_at_95_tpr,
    median_entropy_gap,
)
from dre_jax.metrics.sampling import bootstrap_intervals, ece_if_calibrated
from dre_jax.metrics.scores import (
    accuracy,
    aurc,
    brier,
    classwise_ece,
    confidence_gap,
    deviation_decomposition,
    deviation_from_calibration,
    disagreement,
    ece,
    entropy,
    mask_overlap,
    max_calibration_error,
    mutual_information,
    nll,
    reliability,
    risk_coverage,
    top_k_accuracy,
    uncertainty,
)

__all__ = [
    "accuracy",
    "aurc",
    "auroc",
    "average_precision",
    "bootstrap_intervals",
    "brier",
    "classwise_ece",
    "confidence_gap",
    "deviation_decomposition",
    "deviation_from_calibration",
    "disagreement",
    "ece",
    "ece_if_calibrated",
    "entropy",
    "f_score_curve",
    "fpr_at_95_tpr",
    "mask_overlap",
    "max_calibration_error",
    "median_entropy_gap",
    "mutual_information",
    "nll",
    "reliability",
    "risk_coverage",
    "top_k_accuracy",
    "uncertainty",
]

"""Whether confidence matches accuracy, as far as the examples can tell."""

import math

from dre_jax.report.tables import Results

SLIGHT_ECE = 0.02
# A test tells little if chance alone gives a larger ECE than this, or if it has fewer examples.
_ROUGH_ECE, _FEW_EXAMPLES = 0.08, 100


def direction(metrics: Results) -> int:
    """1 if clearly over-confident on average, -1 if under-confident, else 0."""
    # Resampling cannot show mistakes that a small test happens to lack, but Wilson's interval can.
    low, high = metrics["intervals"]["confidence_gap"]
    least, most = metrics["intervals"]["accuracy"]
    confidence, is_few = metrics["accuracy"] + metrics["confidence_gap"], _is_few(metrics)
    return int(low > 0 and not (is_few and confidence <= most)) - int(
        high < 0 and not (is_few and confidence >= least)
    )


def is_miscalibrated(metrics: Results, least_ece: float = 0.0) -> bool:
    # A gap that all bins share shows sooner in the mean than in the ECE.
    limit = metrics["ece_if_calibrated" if direction(metrics) else "ece_if_calibrated_95"]
    return bool(metrics["ece"] > max(limit, least_ece))


def is_clearly_off(results: Results) -> bool:
    return is_miscalibrated(results["test"]["ensemble"], SLIGHT_ECE)


def can_tell(metrics: Results) -> bool:
    is_fine = metrics["ece_if_calibrated_95"] <= _ROUGH_ECE and not _is_few(metrics)
    return is_fine or is_miscalibrated(metrics)


def confidence_state(metrics: Results) -> str:
    if not can_tell(metrics):
        return "tested on too few images to tell whether it is calibrated"
    if not is_miscalibrated(metrics):
        return "calibrated, as far as these examples can tell"
    degree = "slightly " if metrics["ece"] < SLIGHT_ECE else ""
    if not direction(metrics):
        return f"right on average but {degree}off at some levels of confidence"
    return degree + ("over-confident" if direction(metrics) > 0 else "under-confident")


def plain_confidence(metrics: Results, examples: str) -> str:
    if not can_tell(metrics):
        return f"Too few {examples} to tell whether its confidence can be taken at its word."
    if not is_miscalibrated(metrics):
        return "Its confidence matches how often it is right, as far as the test can tell."
    if not direction(metrics):
        return f"Its confidence is right on average, but typically {_points(metrics['ece'])} off."
    mean = metrics["accuracy"] + metrics["confidence_gap"]
    return (
        f"It is {confidence_state(metrics)}: it is {mean:.1%} sure on average, and right on "
        f"{metrics['accuracy']:.1%}."
    )


def _is_few(metrics: Results) -> bool:
    return bool(metrics.get("independent", math.inf) < _FEW_EXAMPLES)


def _points(share: float) -> str:
    return f"{100 * share:.1f} points"

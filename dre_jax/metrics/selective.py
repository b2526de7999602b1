"""Selective prediction: the error rate when only the most confident examples are answered."""

from typing import NamedTuple

from dre_jax.metrics.inputs import AnyArray, namespace, top_label


class RiskCoverage(NamedTuple):
    """Answering at ``confidence >= threshold`` covers this share of examples at this error rate."""

    threshold: AnyArray
    coverage: AnyArray
    risk: AnyArray


def risk_coverage(probs: AnyArray, labels: AnyArray) -> RiskCoverage:
    """The curve, with a point for each example from the most confident down.

    No threshold can part equal confidences, so they share one point.
    """
    confidence, correct = top_label(probs, labels)
    xp = namespace(confidence, correct)
    order = xp.argsort(-confidence)
    threshold = confidence[order]
    answered = xp.searchsorted(-threshold, -threshold, side="right")
    errors = xp.cumsum(~correct[order])[answered - 1]
    return RiskCoverage(threshold, answered / len(order), errors / answered)


def aurc(probs: AnyArray, labels: AnyArray) -> AnyArray:
    """The area under the risk-coverage curve. Lower is better."""
    return risk_coverage(probs, labels).risk.mean()

"""The metrics of a model under shift."""

import collections
from collections.abc import Callable

import numpy as np

from dre_jax import metrics, terminal
from dre_jax.calibration.held_out import HeldOut
from dre_jax.data.dataset import Split
from dre_jax.data.transforms.shifts import FITTED_KINDS, Shift
from dre_jax.evaluation.assessment import Metrics, headline_metrics


def shift_metrics(
    answer: Callable[[Split], HeldOut], shift: Shift, clean: HeldOut, bins: int, is_softened: bool
) -> Metrics:
    def measure(held: HeldOut) -> Metrics:
        return headline_metrics(held.log_probs, held.labels, bins) | {
            "ece_if_calibrated": metrics.ece_if_calibrated(
                held.probs, bins=bins, groups=held.groups
            ),
            "confidence_gap": metrics.confidence_gap(held.probs, held.labels),
        }

    kinds: dict[str, dict[int, Metrics]] = collections.defaultdict(dict)
    with terminal.progress("Shifted sets", len(shift.sets)) as advance:
        for done, each in enumerate(shift.sets, start=1):
            kinds[each.kind][each.severity] = measure(answer(split := each.load()))
            advance(done)
    counted = [each for each in shift.sets if each.in_mean] or shift.sets
    unseen = [kinds[each.kind][each.severity] for each in counted if each.kind not in FITTED_KINDS]
    return {
        "title": shift.title,
        "bins": bins,
        "examples": len(split),
        "clean": measure(clean),
        "mean": _mean([kinds[each.kind][each.severity] for each in counted]),
        "mean_of_unfitted_kinds": _mean(unseen) if is_softened and unseen else None,
        "severities": {
            severity: _mean([kinds[e.kind][severity] for e in counted if e.severity == severity])
            for severity in sorted({each.severity for each in counted})
        },
        "corruptions": {
            kind: {
                "in_mean": any(each.kind == kind for each in counted),
                "mean": _mean(list(severities.values())),
                "severities": severities,
            }
            for kind, severities in kinds.items()
        },
    }


def _mean(entries: list[Metrics]) -> Metrics:
    return {key: np.mean([entry[key] for entry in entries]) for key in entries[0]}

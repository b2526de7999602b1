"""Unknown inputs and wrong labels on folders of photos, with heads alone on the default network.

Masks would need a run for each class that is left out. `dre-jax evaluate --open-set` measures them.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import softmax

from benchmarks.features import features_of, folds_of, with_wrong_labels
from dre_jax import metrics
from dre_jax.calibration import fit_calibrator
from dre_jax.calibration.decision import DETECTION, Decision
from dre_jax.calibration.stage import Settings
from dre_jax.calibration.unknown import Clusters
from dre_jax.data.dataset import Split
from dre_jax.runs.scoring import out_of_fold
from dre_jax.training.heads import linear_probe


def ensemble(features, labels):
    """A function from features to members' logits, the out-of-fold logits, and a decision."""
    folds, classes = folds_of(labels), labels.max() + 1
    heads, clusters = [], []
    logits = np.zeros((len(labels), classes))
    for own in folds == np.arange(5)[:, None]:
        learnt = Split.of(features[~own], labels[~own])
        heads.append(linear_probe(learnt.store, learnt.labels, classes))
        clusters.append(Clusters.fit(learnt.store, learnt.labels, classes))
        logits[own] = features[own] @ heads[-1][0] + heads[-1][1]
    held = out_of_fold(clusters, logits, features, Split.of(features, labels), folds)
    decision = replace(Decision.unfitted(5, classes), clusters=clusters)
    decision = decision.fitted(held, Settings(), DETECTION)
    return lambda new: np.array([new @ kernel + bias for kernel, bias in heads]), logits, decision


def detection(features, labels, known, unknown):
    members, _, decision = ensemble(features, labels)
    judged = [
        decision.apply(decision.observe(members(each), [each] * 5)) for each in (known, unknown)
    ]
    doubts = [-softmax(each.logits.mean(axis=0), axis=1).max(axis=1) for each in judged]
    flagged = [np.mean(each.unknown) for each in judged]
    return (
        100
        * np.r_[metrics.auroc(*(j.unknown_score for j in judged)), metrics.auroc(*doubts), flagged]
    )


def discounting(own, seed):
    given = with_wrong_labels(own.train_labels, seed)
    members, held, _ = ensemble(own.train, given)
    fits = [
        fit_calibrator(held, given, calibrator="shrunk_ts", wrong_labels=mode)
        for mode in ("ignore", "discount")
    ]
    logits = members(own.test).mean(axis=0)
    eces = [metrics.ece(each.predict_proba(logits), own.test_labels, bins=10) for each in fits]
    return 100 * np.r_[fits[1].wrong_share, eces]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/photos_benchmark"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    sets = {folder.name: features_of(folder, options.out) for folder in options.folders}

    def show(name, values):
        print(f"| {name} | {' | '.join(f'{value:.1f}' for value in values)} |", flush=True)

    print("| | AUROC | By top probability | False alarms % | Caught % |")
    for name, (train, labels, test, test_labels) in sets.items():
        if others := [each.test for other, each in sets.items() if other != name]:
            show(f"{name} against the others", detection(train, labels, test, np.vstack(others)))
        left_out = []
        for label in np.unique(labels):
            kept, is_new = labels != label, test_labels == label
            renumbered = labels[kept] - (labels[kept] > label)
            left_out.append(detection(train[kept], renumbered, test[~is_new], test[is_new]))
        show(f"{name}, a class left out", np.mean(left_out, axis=0))
    print("| A fifth wrong, three draws | Fitted share % | ECE %, a temperature | Discounted |")
    for name, own in sets.items():
        show(name, np.mean([discounting(own, seed) for seed in (10, 11, 12)], axis=0))


if __name__ == "__main__":
    main()

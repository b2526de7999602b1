"""How often a decision's promises hold, over random splits of photo sets, with heads alone.

    python -m benchmarks.promises --out DIR SOURCE ...

Only each source's training photos are used. A draw trains and calibrates on some, and measures the
true risk on the rest. With groups, each photo stands for five frames of one subject.
"""

import argparse
import collections
import itertools
from pathlib import Path

import numpy as np

from benchmarks.features import features_of
from dre_jax import metrics
from dre_jax.calibration.decision import Decision
from dre_jax.calibration.query import Catch, Query
from dre_jax.calibration.stage import Answers, HeldOut, Recipe, Settings
from dre_jax.errors import collected_warnings
from dre_jax.training.heads import linear_probe

GUARANTEE, CATCH, RISKS, MEMBERS, FRAMES = 0.9, 0.9, (0.02, 0.05, 0.1), 5, 5
SETTINGS = Settings(Recipe("logit_mean", calibrator="shrunk_ts"))


def fitted(features, labels, rest, kind, frames, random):
    """The decision, and its answers for the rest. A frame differs a little from its subject."""
    classes, subjects = labels.max() + 1, np.arange(len(labels))
    folds = subjects % MEMBERS if kind == "folds" else np.where(subjects % 2, 0, -1)
    jitter = 0.3 * features.std(axis=0) * (frames > 1)

    def framed(points):
        return points + jitter * random.standard_normal(points.shape, np.float32)

    shots, rest = framed(features.repeat(frames, axis=0)), framed(rest)
    logits, members = np.zeros((len(shots), classes)), []
    for fold in range(folds.max() + 1):
        own = labels[folds != fold]
        kernel, bias = linear_probe(features[folds != fold], own, classes)
        logits[folds.repeat(frames) == fold] = shots[folds.repeat(frames) == fold] @ kernel + bias
        members.append(rest @ kernel + bias)
    columns = {"labels": labels.repeat(frames), "groups": subjects.repeat(frames)}
    held = HeldOut(logits[None], ensemble_size=MEMBERS if kind == "folds" else None, **columns)
    with collected_warnings():
        held = held.take(folds.repeat(frames) >= 0)
        decision = Decision.unfitted(len(members), classes).fitted(held, SETTINGS)
    return decision, decision.apply(Answers(np.array(members)), Query(set_kind="threshold"))


def outcomes(decision, answers, labels):
    """By promise: whether it was broken, or None if it was not made."""
    confidence, is_wrong = answers.probs.max(axis=1), answers.probs.argmax(axis=1) != labels
    for risk in RISKS:
        least = decision.thresholds.for_risk.guaranteed_confidence(risk, GUARANTEE)
        yield (
            f"risk {risk:.0%}",
            None if least is None else is_wrong[confidence >= least].mean() > risk,
        )
    rarest = int(np.bincount(labels).argmin())
    if decision.catching.recalls[rarest].least_log_prob(CATCH, GUARANTEE) is None:
        yield "catch", None
    else:
        query = Query(catch=[Catch(rarest, CATCH, GUARANTEE)])
        yield (
            "catch",
            decision.catching.apply(answers, query).flagged[labels == rarest].mean() < CATCH,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--photos", type=int, default=400)
    parser.add_argument("--draws", type=int, default=100)
    options = parser.parse_args()
    for source, kind, frames in itertools.product(options.sources, ("split", "folds"), (1, FRAMES)):
        features, labels, *_ = features_of(source, options.out)
        seen, means = collections.defaultdict(list), []
        for seed in range(options.draws):
            random = np.random.default_rng(seed)
            own, rest = np.split(random.permutation(len(labels)), [options.photos])
            made = fitted(features[own], labels[own], features[rest], kind, frames, random)
            for promise, is_broken in outcomes(*made, labels[rest]):
                seen[promise] += [] if is_broken is None else [is_broken]
            probs, sets = made[1].probs, made[1].sets
            excess = metrics.ece(probs, labels[rest]) - metrics.ece_if_calibrated(probs)
            means.append((sets[np.arange(len(rest)), labels[rest]].mean(), excess))
        broken = ", ".join(f"{name} {sum(each)}/{len(each)}" for name, each in seen.items())
        covered, excess = 100 * np.mean(means, axis=0)
        print(
            f"{source.name}, {kind}, {frames} a subject: broken/made {broken}; 90% sets cover "
            f"{covered:.1f}%; ECE {excess:.1f} above its floor",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""The study fast_claim, further: its members' temperatures, and DRE less SNE with its error.

python -m benchmarks.robust_claim runs/fast_claim [--seed N]
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.special import softmax

from dre_jax import metrics
from dre_jax.calibration import fit_calibrator, fit_temperature
from dre_jax.config.study import read_study
from dre_jax.evaluation.predictions import read_predictions
from dre_jax.methods.schedules import scheduled_lam
from dre_jax.methods.table import member_lams
from dre_jax.studies.runs import corrupted_logits, distinct_runs

RESAMPLES = 500
METRICS = {"accuracy": metrics.accuracy, "ECE": metrics.ece, "NLL": metrics.nll}


def joined(parts):
    return np.concatenate([part.logits for part in parts]), parts[0].labels


def show_members(runs, val, test):
    lams = [lam for run in runs for lam in member_lams(run.folder.read_config().method)]
    epochs = runs[0].config.train.epochs
    for lam, val_logits, logits in zip(lams, val[0], test[0], strict=True):
        last, probs = float(scheduled_lam(lam, "cosine", 1 - 1 / epochs)), softmax(logits, axis=-1)
        print(
            f"lam {lam:g} to {last:.3g}: 1 + 1/lam {1 + 1 / last:.2f}, "
            f"fitted T {fit_temperature(val_logits, val[1]):.3f}, "
            f"accuracy {metrics.accuracy(probs, test[1]):.4f}, "
            f"ECE {metrics.ece(probs, test[1]):.4f}"
        )


def show_difference(title, plain, robust, labels):
    """Both ensembles are measured on the same resampled images."""
    draws = np.random.default_rng(0).integers(len(labels), size=(RESAMPLES, len(labels)))
    for name, metric in METRICS.items():
        gaps = [metric(robust[i], labels[i]) - metric(plain[i], labels[i]) for i in draws]
        sne, dre = metric(plain, labels), metric(robust, labels)
        print(
            f"{title}, {name}: SNE {sne:.4f}, DRE {dre:.4f}, {dre - sne:+.4f} ± {np.std(gaps):.4f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options, study = parser.parse_args(), read_study("fast_claim")
    runs = [r for c, r in distinct_runs(study, options.workdir).items() if c.seed == options.seed]
    stored = [read_predictions(run.folder.predictions) for run in runs]
    val, test = joined([each.val for each in stored]), joined([each.test for each in stored])
    corrupted = joined([corrupted_logits(study, run) for run in runs])
    show_members(runs, val, test)
    ensembles = [0, 1, 2], list(study.rows[-1].members)
    for order in ("pool", "pool_then_calibrate"):
        recipe = {"pooling": "logit_mean", "order": order, "calibrator": "shrunk_ts"}
        fitted = [fit_calibrator(val[0][slots], val[1], **recipe) for slots in ensembles]
        print(f"{order}: T", *(each.temperature for each in fitted))
        for title, (logits, labels) in (("clean", test), ("corrupted", corrupted)):
            probs = (f.predict_proba(logits[s]) for f, s in zip(fitted, ensembles, strict=True))
            show_difference(title, *probs, labels)


if __name__ == "__main__":
    main()

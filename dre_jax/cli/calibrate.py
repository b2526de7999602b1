"""Pool, calibrate and report on any ensemble's logits or probabilities."""

import argparse
from pathlib import Path

from dre_jax.cli.tuning import keep_freed_memory
from dre_jax.config.fields import checked
from dre_jax.config.schema import EvalConfig

# Flags that are the config's eval fields: their defaults and help.
_SETTINGS = {
    "bins": (EvalConfig.bins, "of the ECE"),
    "pooling": ("prob_mean", "logit_mean, prob_mean, median or trimmed_mean"),
    "order": (None, "pool, calibrate_then_pool, joint or pool_then_calibrate (the default)"),
    "calibrator": (EvalConfig.calibrator, "ts, shrunk_ts, ets, irova or irova_ts"),
    "coverage": (EvalConfig.coverage, "of the conformal sets"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "predictions",
        type=Path,
        metavar="PREDICTIONS",
        help="an .npz of logits (or probs) and labels, and optionally val_logits (or val_probs), "
        "val_labels and class_names; or a CSV with a label and a column for each class",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    for name, (default, text) in _SETTINGS.items():
        parser.add_argument(
            f"--{name}", default=default, help=text + (f" (default: {default})" if default else "")
        )
    parser.add_argument(
        "--discount-wrong-labels",
        action="store_true",
        help="give the probabilities of the true class, if some labels are wrong at random",
    )


def run(options: argparse.Namespace) -> None:
    settings = {name: checked(f"eval.{name}", getattr(options, name)) for name in _SETTINGS}

    from dre_jax.jobs.calibrate import calibrate

    keep_freed_memory()
    wrong_labels = "discount" if options.discount_wrong_labels else "keep"
    calibrate(options.predictions, options.out, wrong_labels=wrong_labels, **settings)

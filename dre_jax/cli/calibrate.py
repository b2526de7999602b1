"""Calibrate a model again on labelled images, or pool and calibrate any ensemble's logits."""

import argparse
from pathlib import Path
from typing import Any

from dre_jax import terminal
from dre_jax.cli import rule_flags
from dre_jax.cli.tuning import cache_compilations, keep_freed_memory
from dre_jax.config.fields import checked
from dre_jax.config.schema import EvalConfig
from dre_jax.errors import UserError

# Flags that are the config's eval fields: their defaults for logits, and help.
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
        metavar="MODEL_OR_PREDICTIONS",
        help="with --data, a run folder or model file. Else an .npz of logits (or probs) and "
        "labels, and optionally val_logits (or val_probs), val_labels and class_names; or a CSV "
        "with a label and a column for each class",
    )
    parser.add_argument("--data", metavar="PATH", help="labelled images from where it is used")
    parser.add_argument(
        "--out", type=Path, metavar="PATH", help="a new folder, or with --data a .safetensors file"
    )
    for name, (default, text) in _SETTINGS.items():
        parser.add_argument(f"--{name}", help=text + (f" (default: {default})" if default else ""))
    parser.add_argument(
        "--discount-wrong-labels",
        action="store_true",
        help="give the probabilities of the true class, if some labels are wrong at random",
    )
    rule_flags.add_arguments(parser, "a rule to store or to measure")
    parser.set_defaults(overrides={})
    parser.epilog = (
        "With --data, a flag such as --config.data.group_by=patient says how to read it."
    )


def run(options: argparse.Namespace) -> None:
    values = {name: getattr(options, name) for name in _SETTINGS}
    given = {name: checked(f"eval.{name}", v) for name, v in values.items() if v is not None}
    given |= {"wrong_labels": "discount"} if options.discount_wrong_labels else {}
    (_on_images if options.data else _on_logits)(options, given)


def _on_images(options: argparse.Namespace, given: dict[str, Any]) -> None:
    from dre_jax.jobs.recalibrate import recalibrate

    cache_compilations()
    given.pop("bins", None)
    places = options.predictions, options.data, options.out
    terminal.say(
        f"Wrote {recalibrate(*places, given, rule_flags.given(options), options.overrides)}"
    )


def _on_logits(options: argparse.Namespace, given: dict[str, Any]) -> None:
    if options.overrides:
        raise UserError("Without --data, calibrate takes no --config.FIELD flags.")
    if options.out is None:
        raise UserError("Give --out DIR for the results, or --data PATH to calibrate a model.")

    from dre_jax.jobs.calibrate import calibrate

    keep_freed_memory()
    settings: dict[str, Any] = {name: default for name, (default, _) in _SETTINGS.items()} | given
    calibrate(options.predictions, options.out, rule_flags.given(options), **settings)

"""A run's report.html, made from its folder alone so that later evaluations can renew it."""

import numpy as np

from dre_jax.calibration import Calibrator
from dre_jax.data.dataset import Split
from dre_jax.data.files.images import conform_batch
from dre_jax.evaluation.figures import Figures
from dre_jax.evaluation.predictions import read_predictions
from dre_jax.files import check_version, open_npz, write_npz, write_text
from dre_jax.report.evaluations import evaluation_sections
from dre_jax.report.page import render
from dre_jax.report.sections import prediction_sections, run_sections
from dre_jax.report.verdict import verdict
from dre_jax.runs.folder import RunFolder

MISTAKES_VERSION = 1
_MISTAKES = 16
_THUMBNAIL_SIDE = 96


def write_mistakes(folder: RunFolder, test: Split, probs: np.ndarray) -> None:
    """Keep small pictures of the most confident mistakes."""
    predicted, confidence = probs.argmax(axis=-1), probs.max(axis=-1)
    wrong = np.flatnonzero(predicted != test.labels)
    worst = wrong[np.argsort(-confidence[wrong], kind="stable")[:_MISTAKES]]
    *sides, channels = test.image_shape
    scale = min(1, _THUMBNAIL_SIDE / max(sides))
    shape = (*(max(1, round(side * scale)) for side in sides), channels)
    arrays = {
        "format_version": MISTAKES_VERSION,
        "rows": worst,
        "images": conform_batch(test.images(worst), shape),
        "labels": test.labels[worst],
        "predicted": predicted[worst],
        "confidence": confidence[worst],
    }
    write_npz(folder.mistakes, arrays)


def write_report(folder: RunFolder, results: Figures, calibrator: Calibrator) -> None:
    test = read_predictions(folder.predictions).test
    with open_npz(folder.mistakes) as mistakes:
        check_version(folder.mistakes, int(mistakes["format_version"]), MISTAKES_VERSION)
        sections = [
            *prediction_sections(results, *test, calibrator),
            *evaluation_sections(results),
            *run_sections(results, folder.read_epochs(), mistakes),
        ]
    write_text(folder.report, render(folder.path.resolve().name, verdict(results), sections))

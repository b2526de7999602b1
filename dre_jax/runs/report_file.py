"""A run's report.html, made from its folder alone so that later evaluations can renew it."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from dre_jax.calibration import Calibrator
from dre_jax.calibration.held_out import HeldOut
from dre_jax.calibration.query import Query
from dre_jax.data.dataset import TrainingData
from dre_jax.data.findings import Finding
from dre_jax.evaluation.assessment import Metrics
from dre_jax.evaluation.classes import class_metrics
from dre_jax.evaluation.predictions import read_predictions
from dre_jax.files import check_version, open_npz, to_plain, write_npz, write_text
from dre_jax.report.evaluations import evaluation_sections
from dre_jax.report.galleries import (
    audit_sentences,
    finding_arrays,
    finding_sections,
    mistake_section,
    short_names,
    thumbnails,
)
from dre_jax.report.page import Section, render
from dre_jax.report.sections import prediction_sections, run_sections
from dre_jax.report.slices import found_sections
from dre_jax.report.targets import joint_verdict, target_section
from dre_jax.report.verdict import verdict
from dre_jax.runs.folder import RunFolder

MISTAKES_VERSION = 1
_MISTAKES, _FINDINGS, _SHOWN = 150, 6, 12


def write_mistakes(
    folder: RunFolder,
    data: TrainingData,
    probs: np.ndarray,
    findings: Sequence[Finding],
    galleries: Mapping[str, Mapping[str, np.ndarray]],
) -> None:
    """Keep small pictures of each class's most confident test mistakes, and of a few findings."""
    predicted, confidence = probs.argmax(axis=-1), probs.max(axis=-1)
    labels, places = data.labels[data.tested_rows], data.tested_rows
    wrong = np.flatnonzero(predicted != labels)
    wrong = wrong[np.argsort(-confidence[wrong], kind="stable")]
    turns = collections.defaultdict[int, Iterator[int]](itertools.count)
    turn = [next(turns[label]) for label in labels[wrong]]
    worst = wrong[np.sort(np.argsort(turn, kind="stable")[:_MISTAKES])]
    arrays = {
        "format_version": MISTAKES_VERSION,
        "rows": worst,
        "inputs": short_names(data)[places[worst]].astype(str),
        "images": thumbnails(data, places[worst]),
        "labels": labels[worst],
        "predicted": predicted[worst],
        "confidence": confidence[worst],
    }
    arrays |= {f"{key}_{n}": a for key, each in galleries.items() for n, a in each.items()}
    write_npz(folder.mistakes, {**arrays, **finding_arrays(findings, data, _FINDINGS)})


def held_out_gallery(data: TrainingData, val: HeldOut, rows: np.ndarray) -> dict[str, np.ndarray]:
    """A few of these calibration examples, half of them mistakes if there are enough."""
    said, names = val.log_probs.argmax(axis=1), data.class_names
    wrong, right = (rows[(said[rows] == val.labels[rows]) == each] for each in (False, True))
    wrong = wrong[:: max(1, len(wrong) // max(_SHOWN // 2, _SHOWN - len(right)))]
    rows = np.r_[wrong, right[:: max(1, len(right) // _SHOWN * 2)]][:_SHOWN]
    files = short_names(data)[places := data.calibration_rows[rows]]
    captions = [
        f"said {names[said[row]]}\nlabelled {names[val.labels[row]]}\n{file}"
        for row, file in zip(rows, files, strict=True)
    ]
    return {"captions": np.array(captions, str), "images": thumbnails(data, places)}


def write_report(folder: RunFolder, results: Metrics, calibrator: Calibrator) -> None:
    test, metrics = read_predictions(folder.predictions).test, results["test"]["ensemble"]
    if "classes" not in results["test"]:  # Earlier releases did not measure them.
        classes = to_plain(class_metrics(calibrator.apply(test, Query())))
        results = results | {"test": results["test"] | {"classes": classes}}
    wrong = round(len(test.labels) * (1 - metrics["accuracy"]))
    with open_npz(folder.mistakes) as mistakes:
        check_version(folder.mistakes, int(mistakes["format_version"]), MISTAKES_VERSION)
        photos = [
            *found_sections(results, mistakes),
            mistake_section(mistakes, results["class_names"], wrong),
        ]
        if audit := results.get("audit"):
            photos += [
                Section("The data", _audit_text(results)),
                *finding_sections(audit, mistakes),
            ]
    of_run = list(evaluation_sections(results))
    of_run += run_sections(results, folder.read_epochs()) if folder.part is None else ()
    sections = list(prediction_sections(results, test, calibrator, photos, of_run))
    title = folder.path.resolve().name + ("" if folder.part is None else f": {results['name']}")
    write_text(folder.report, render(title, verdict(results, folder.path), sections))


def write_joint_report(folder: RunFolder, results: Metrics) -> None:
    sections = [target_section(results), *run_sections(results, folder.read_epochs())]
    page = render(folder.path.resolve().name, joint_verdict(results, folder.path), sections)
    write_text(folder.report, page)


def _audit_text(results: Metrics) -> str:
    sentences = [audit_sentences(results["audit"])]
    if not results["audit"]["has_sought_copies"]:
        sentences.append("A public set is not searched for copies.")
    return " ".join([*sentences, "dre-jax audit judges all images, and lists all that it finds."])

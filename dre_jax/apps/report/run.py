"""A run's report.html, made from its folder alone so that later evaluations can renew it."""

import collections
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax.apps.report.outline import Line, Outline
from dre_jax.calibration.calibrator import Calibrator
from dre_jax.calibration.stage import HeldOut
from dre_jax.data.dataset import Dataset, TrainingData
from dre_jax.data.decoding.images import ImageForm, conform_batch
from dre_jax.data.findings import ISSUES, Finding
from dre_jax.files import check_version, open_npz, write_npz
from dre_jax.pooling import pool_transformed, softmax
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.metrics import Metrics
from dre_jax.runs.predictions import read_predictions

MISTAKES_VERSION = 1
_MISTAKES = 150
_FINDINGS = 6
_SHOWN = 12
_SHOWN_SIDE = 160


def verdict(results: Metrics, run: Path | None = None) -> list[Line]:
    """The few lines that a run ends with, for someone who has never heard of an ECE."""
    return Outline("verdict.jinja", results=results, run=run or "RUN").sections[0].lines


def show_results(
    results: Metrics, run: Path | None = None, verbose: bool = False, every_method: bool = False
) -> None:
    Outline(
        "terminal.jinja",
        False,
        results=results,
        run=run or "RUN",
        verbose=verbose,
        every_method=every_method,
    ).show()


def show_evaluations(results: Metrics) -> None:
    Outline("evaluations.jinja", False, results=results).show(slice(1, None))


def write_page(
    path: Path, title: str, results: Metrics, test: HeldOut, calibrator: Calibrator, **of_run: Any
) -> None:
    """``of_run`` is what logits alone do not give."""
    views = {
        "pooled": np.exp(pool_transformed(test.logits, calibrator.pooling)),
        "probs": calibrator.predict_proba(test.logits),
    }
    Outline("report.jinja", results=results, held=test, softmax=softmax, **views, **of_run).write(
        path, title
    )


def write_report(folder: RunFolder, results: Metrics, calibrator: Calibrator) -> None:
    test = read_predictions(folder.predictions).test
    title = folder.path.resolve().name + ("" if folder.part is None else f": {results['name']}")
    history = folder.read_epochs() if folder.part is None else None
    with open_npz(folder.mistakes) as photos:
        check_version(folder.mistakes, int(photos["format_version"]), MISTAKES_VERSION)
        write_page(
            folder.report,
            title,
            results,
            test,
            calibrator,
            run=folder.path,
            photos=dict(photos),
            history=history,
        )


def write_joint_report(folder: RunFolder, results: Metrics) -> None:
    outline = Outline(
        "targets.jinja", results=results, run=folder.path, history=folder.read_epochs()
    )
    outline.write(folder.report, folder.path.resolve().name)


def write_mistakes(
    folder: RunFolder,
    data: TrainingData,
    test: HeldOut,
    val: HeldOut | None,
    findings: Sequence[Finding],
    found: Mapping[str, np.ndarray],
) -> None:
    """Keep small pictures of each class's most confident test mistakes, and of a few findings.

    ``found`` has the calibration examples of a shortcut or a weak slice.
    """
    predicted = test.likeliest
    confidence = test.probs.max(axis=-1)
    wrong = np.flatnonzero(predicted != test.labels)
    wrong = wrong[np.argsort(-confidence[wrong], kind="stable")]
    turns = collections.defaultdict[int, Iterator[int]](itertools.count)
    turn = [next(turns[label]) for label in test.labels[wrong]]
    worst = wrong[np.sort(np.argsort(turn, kind="stable")[:_MISTAKES])]
    arrays = {
        "format_version": MISTAKES_VERSION,
        "rows": worst,
        "inputs": short_names(data)[data.tested_rows[worst]].astype(str),
        "images": thumbnails(data, data.tested_rows[worst]),
        "labels": test.labels[worst],
        "predicted": predicted[worst],
        "confidence": confidence[worst],
    }
    for key, rows in found.items():
        assert val is not None
        arrays[f"{key}_captions"], arrays[f"{key}_images"] = _gallery(data, val, rows)
    write_npz(folder.mistakes, {**arrays, **finding_arrays(findings, data, _FINDINGS)})


def short_names(data: Dataset) -> np.ndarray:
    """Each example's path below the folder that all share."""
    inputs = data.examples["input"].tolist()
    start = os.path.commonprefix(inputs).rfind(os.sep) + 1  # noqa: RUF071
    return np.array([name[start:] for name in inputs], object)


def thumbnails(data: Dataset, rows: Sequence[int] | np.ndarray) -> np.ndarray:
    *sides, channels = next(iter(data.splits().values())).image_shape
    scale = min(1, _SHOWN_SIDE / max(sides))
    form = ImageForm((*(max(1, round(side * scale)) for side in sides), channels))
    small = [conform_batch(image[None], form) for image in data.images(rows)]
    return np.array(small, np.uint8).reshape(-1, *form.shape)


def finding_arrays(findings: Sequence[Finding], data: Dataset, most: int) -> dict[str, np.ndarray]:
    """The worst few of each issue, as arrays that a run can store. A pair is shown once."""
    once = {(each.issue, frozenset((each.row, each.twin))): each for each in findings}.values()
    shown = [f for issue in ISSUES for f in [f for f in once if f.issue == issue][:most]]
    labels = np.array(data.class_names, object)[data.labels]
    files = short_names(data)

    def caption(each: Finding) -> str:
        text = f"{files[each.row]}\nlabelled {labels[each.row]}"
        if each.twin is not None:
            stays = ", which stays" * ("duplicate" in each.issue)
            text += f"\non the right{stays}: {files[each.twin]}\nlabelled {labels[each.twin]}"
        if each.likelier is not None:
            text += f"\n{each.score:.0%} that the label is wrong"
            text += f"\n{each.likelier_chance:.0%} that it is {data.class_names[each.likelier]}"
        return text + f"\nscore {each.score:.1f}" * (each.issue == "outlier")

    return {
        "finding_issues": np.array([each.issue for each in shown], str),
        "finding_captions": np.array([*map(caption, shown)], str),
        "finding_images": thumbnails(data, [each.row for each in shown]),
        "finding_twins": thumbnails(data, [f.twin for f in shown if f.twin is not None]),
    }


def _gallery(data: TrainingData, val: HeldOut, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A few of these calibration examples, half of them mistakes if there are enough."""
    names = np.array(data.class_names, object)
    said = val.likeliest
    wrong, right = (rows[(said[rows] == val.labels[rows]) == each] for each in (False, True))
    wrong = wrong[:: max(1, len(wrong) // max(_SHOWN // 2, _SHOWN - len(right)))]
    rows = np.r_[wrong, right[:: max(1, len(right) // _SHOWN * 2)]][:_SHOWN]
    places = data.calibration_rows[rows]
    captions = (
        "said "
        + names[said[rows]]
        + "\nlabelled "
        + names[val.labels[rows]]
        + "\n"
        + short_names(data)[places]
    )
    return captions.astype(str), thumbnails(data, places)


def write_study(workdir: Path, title: str, **values: Any) -> None:
    Outline("study.jinja", **values).write(workdir / "study.html", title)

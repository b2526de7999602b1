"""The sections of a report: those that any logits give, and those that need a run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from dre_jax.calibration import Calibrator
from dre_jax.pooling import pool_transformed, softmax
from dre_jax.report import plots
from dre_jax.report.page import SMALL, Section, plotted
from dre_jax.report.tables import (
    Results,
    Table,
    calibration_kind,
    conformal_table,
    cost_table,
    detail_table,
    latency_table,
    main_table,
    member_title,
    method_title,
    percent,
    slice_table,
    teacher_table,
    threshold_table,
    uncalibrated,
)
from dre_jax.report.verdict import threshold_sentences

_MOST_MEMBERS = 32
_MOST_CONFUSIONS = 8


def prediction_sections(
    results: Results,
    logits: np.ndarray,
    labels: np.ndarray,
    calibrator: Calibrator,
    photos: Iterable[Section] = (),
    of_run: Iterable[Section] = (),
) -> Iterator[Section]:
    """What the person with the photos needs comes first, and the researcher's table last."""
    test, members = results["test"], len(logits)
    probs = calibrator.predict_proba(logits)
    views = [(uncalibrated(results), np.exp(pool_transformed(logits, calibrator.recipe.pooling)))]
    if calibrator.recipe.order != "pool":
        views.append((test["ensemble"], probs))
    pooled = [(method_title(method, members), method, view) for method, view in views]

    yield from _classes(results["class_names"], probs, labels)
    if slices := test.get("slices"):
        yield Section("Slices", "The least accurate comes first.", [slice_table(slices)])
    yield from photos
    if results.get("thresholds"):
        yield Section("When to answer", threshold_sentences(results), [threshold_table(results)])
    yield _abstaining(results, probs, logits, labels)
    yield Section(
        "Reliability",
        "Accuracy at each level of confidence, with 95% intervals. Below the diagonal is "
        "over-confident, above it under-confident.",
        pictures=[
            plotted(
                f"{title}\nECE {method['ece']:.2%}; "
                f"{method['ece_if_calibrated']:.2%} if calibrated",
                partial(plots.reliability_diagram, view, labels, bins=results["bins"]),
            )
            for title, method, view in pooled
        ],
    )
    histograms = [
        plotted(title, partial(plots.confidence_histogram, view, labels), SMALL)
        for title, _, view in pooled
    ] + [
        plotted(
            member_title(slot, member),
            partial(plots.confidence_histogram, softmax(logits[slot]), labels),
            SMALL,
        )
        for slot, member in enumerate(test["members"][:_MOST_MEMBERS] if members > 1 else [])
    ]
    yield Section(
        "Confidence of right and wrong predictions",
        "Wrong predictions at the right-hand edge are the costly ones."
        + (f" The first {_MOST_MEMBERS} members are shown." if members > _MOST_MEMBERS else ""),
        pictures=histograms,
        layout="small",
    )
    if members > 1:
        yield Section(
            "Ensemble size",
            "The mean and deviation over subsets of the members.",
            pictures=[
                plotted("", partial(plots.ensemble_size_curve, _titled(results), metric), SMALL)
                for metric in ("accuracy", "ece", "nll", "brier")
            ],
            layout="small",
        )
    yield from of_run
    yield Section(
        "All metrics of the saved predictor",
        "The intervals resample the test examples. They leave out what another training seed or "
        "validation split would change.",
        [detail_table(results)],
    )
    kind = calibration_kind(results)
    if "teacher" in results:
        text = f"This network was distilled from {results['teacher']['run']}."
        yield Section("Beside its teacher", text, [teacher_table(results)])
    yield Section(
        "Members and methods" if members > 1 else "Methods",
        f"All metrics are on the test examples, and everything fitted saw {kind} examples only. "
        "The marked row is the saved predictor. “If calibrated” is the ECE that a perfectly "
        "calibrated model would show on this many examples. The gap is mean confidence minus "
        "accuracy, so above 0 is over-confident. TS is temperature scaling, by T. Shrunk TS keeps "
        "T nearer to 1 when there are few validation examples.",
        [main_table(results, every_method=True, most_members=_MOST_MEMBERS)],
    )


def run_sections(results: Results, history: Sequence[Mapping[str, Any]]) -> Iterator[Section]:
    cost = results["cost"]
    yield Section(
        "Cost",
        "Kept counts are summed over members, and dense files are float32. Latency is that of "
        f"predict_proba on the {cost['device']} that finished the run.",
        [cost_table(cost, len(results["test"]["members"])), latency_table(cost)],
    )
    curves = {"cross_entropy": "training, on augmented inputs", "accuracy": "training"}
    if any("val_nll" in record["members"][0] for record in history):
        curves |= dict.fromkeys(("val_accuracy", "val_nll", "val_ece"), "validation")
    yield Section(
        "Training",
        pictures=[
            plotted(caption, partial(plots.training_curve, history, metric))
            for metric, caption in curves.items()
        ],
    )
    layers = results["sparsity"]["layers"]
    rows = [
        [f"{number}. {layer['name']}", f"{layer['weights']:,}", f"{np.mean(layer['kept']):,.0f}"]
        for number, layer in enumerate(layers, start=1)
    ]
    yield Section(
        "Density by layer",
        f"Summed over members, {results['sparsity']['density']:.1%} of one network's weights "
        "are kept.",
        pictures=[plotted("one member", partial(plots.layer_density, layers), (5.2, 2.8))],
        layout="wide",
        folded=("Every layer", Table(("Layer", "Weights", "Kept by a member"), rows)),
    )


def _abstaining(
    results: Results, probs: np.ndarray, logits: np.ndarray, labels: np.ndarray
) -> Section:
    def draw(ax: Axes) -> None:
        plots.risk_coverage_curve(probs, labels, label="saved predictor", ax=ax)
        if len(logits) > 1:
            first = member_title(0, results["test"]["members"][0])
            plots.risk_coverage_curve(softmax(logits[0]), labels, label=first, ax=ax)

    text = "The curve gives the error rate when the least confident examples go unanswered."
    if conformal := results["test"]["conformal"]:
        text += (
            f" A prediction set answers with several classes instead, or none, and aims to hold "
            f"the true one for {100 * conformal['target']:g}% of examples. Half of the "
            f"{calibration_kind(results)} examples fitted the sets' calibrator, and the other half "
            "set their threshold. Sets by_class have that aim for each class."
        )
    if conformal and results.get("out_of_fold"):
        text += (
            " Those are training examples, each judged by the one member that left it out, while "
            "the sets come from all members. So the aim is not guaranteed, as it is with a "
            "validation split."
        )
    return Section(
        "Risk and coverage",
        text,
        [conformal_table(conformal)] if conformal else [],
        [plotted(f"area {results['test']['ensemble']['aurc']:.2%}", draw)],
    )


def _titled(results: Results) -> dict[str, Any]:
    curves = results["ensemble_size"].values()
    return dict(zip(("pooled", "pooled, then TS"), curves, strict=False))


def _classes(names: Sequence[str], probs: np.ndarray, labels: np.ndarray) -> Iterator[Section]:
    counts = plots.confusion_counts(probs, labels)
    wrong = counts - np.diag(counts.diagonal())
    rows = [
        [
            name,
            f"{total:,}",
            percent(counts[label, label] / total if total else None, ".1f"),
            f"{names[wrong[label].argmax()]} ({wrong[label].max()})" if wrong[label].any() else "",
        ]
        for label, (name, total) in enumerate(zip(names, counts.sum(axis=1), strict=True))
    ]
    arguments: dict[str, Any] = {"probs": probs, "labels": labels, "class_names": names}
    table = Table(("Class", "Examples", "Accuracy %", "Most taken for"), rows)
    many = len(names) > plots.MOST_NAMED_CLASSES
    yield Section(
        "Classes",
        tables=[] if many else [table],
        pictures=[
            plotted(
                f"accuracy of the worst {plots.MOST_NAMED_CLASSES}"
                if many
                else "accuracy by class",
                partial(plots.class_accuracy, **arguments),
                (5.2, min(4.4, 1.2 + 0.32 * len(names))),
            )
        ],
        layout="wide",
        folded=("Every class", table) if many else None,
    )
    worst = np.unravel_index(
        np.argsort(-wrong.ravel(), kind="stable")[:_MOST_CONFUSIONS], wrong.shape
    )
    pairs = [
        [names[label], names[said], f"{wrong[label, said]:,}"]
        for label, said in zip(*worst, strict=True)
        if wrong[label, said]
    ]
    yield Section(
        "Confusions",
        tables=[Table(("Labelled", "Taken for", "Times"), pairs)] if pairs else [],
        pictures=[
            plotted(
                "confusion matrix" + (", numbered from 0 as in the table above" if many else ""),
                partial(plots.confusion_matrix, **arguments),
                (5.2, min(4.4, 2.2 + 0.3 * len(names))),
            )
        ],
        layout="wide",
    )

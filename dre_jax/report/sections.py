"""The sections of a report: those that any logits give, and those that need a run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from dre_jax.calibration import Calibrator
from dre_jax.calibration.held_out import HeldOut
from dre_jax.pooling import pool_transformed, softmax
from dre_jax.report import plots
from dre_jax.report.details import details
from dre_jax.report.page import SMALL, Section, plotted
from dre_jax.report.rule_sentences import threshold_lines
from dre_jax.report.slices import slice_sections
from dre_jax.report.tables import (
    Results,
    Table,
    calibration_kind,
    catch_table,
    class_table,
    conformal_table,
    cost_table,
    detail_table,
    examples_name,
    latency_table,
    main_table,
    member_title,
    method_title,
    shown_members,
    teacher_table,
    uncalibrated,
)

_MOST_MEMBERS = 32
_MOST_CONFUSIONS, _MOST_CURVES = 8, 6


def prediction_sections(
    results: Results,
    held: HeldOut,
    calibrator: Calibrator,
    photos: Iterable[Section] = (),
    of_run: Iterable[Section] = (),
) -> Iterator[Section]:
    """What the person with the photos needs comes first, and the researcher's table last."""
    test, logits, labels, members = results["test"], held.logits, held.labels, len(held.logits)
    probs = calibrator.predict_proba(logits)
    views = [(uncalibrated(results), np.exp(pool_transformed(logits, calibrator.recipe.pooling)))]
    if calibrator.recipe.order != "pool":
        views.append((test["ensemble"], probs))
    pooled = [(method_title(method, members), method, view) for method, view in views]

    yield from slice_sections(test, results["class_names"])
    yield from _classes(results, probs, labels)
    if results.get("thresholds"):
        yield _when_to_answer(results)
    if test.get("catches") and len(set(labels)) > 1:
        yield _catching(results, probs, labels)
    yield from photos
    yield _abstaining(results, probs, logits, labels)
    yield Section(
        "Reliability",
        "Accuracy at each level of confidence, with 95% intervals. Below the diagonal is "
        "over-confident, above it under-confident.",
        pictures=[
            plotted(
                f"{title}\nECE {method['ece']:.2%}; "
                f"{method['ece_if_calibrated']:.2%} if calibrated",
                partial(
                    plots.reliability_diagram,
                    view,
                    labels,
                    bins=results["bins"],
                    groups=held.groups,
                ),
            )
            for title, method, view in pooled
        ],
        points=details(results),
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
        for slot, member in enumerate(shown_members(results)[:_MOST_MEMBERS])
    ]
    yield Section(
        "Confidence of right and wrong predictions",
        "Wrong predictions at the right-hand edge are the costly ones."
        + (f" The first {_MOST_MEMBERS} members are shown." if members > _MOST_MEMBERS else ""),
        pictures=histograms,
        layout="small",
    )
    if shown_members(results):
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
        f"All metrics are on the {examples_name(results)}, and everything fitted saw {kind} "
        "examples only. The marked row is the saved predictor. “If calibrated” is the ECE that a "
        "perfectly calibrated model would show on this many examples. The gap is mean confidence "
        "minus accuracy, so above 0 is over-confident. TS is temperature scaling, by T. Shrunk TS "
        "keeps T nearer to 1 when there are few validation examples.",
        [main_table(results, every_method=True, most_members=_MOST_MEMBERS)],
    )


def run_sections(results: Results, history: Sequence[Mapping[str, Any]]) -> Iterator[Section]:
    cost = results["cost"]
    yield Section(
        "Cost",
        "Kept counts are summed over members, and dense files are float32. Latency is that of "
        f"predict_proba on the {cost['device']} that finished the run.",
        [cost_table(cost, len(results["sparsity"]["layers"][0]["kept"])), latency_table(cost)],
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
        f"A member keeps {results['sparsity']['density'] / len(layers[0]['kept']):.1%} of the "
        "weights of these layers.",
        pictures=[plotted("one member", partial(plots.layer_density, layers), (5.2, 2.8))],
        layout="wide",
        folded=("Every layer", Table(("Layer", "Weights", "Kept by a member"), rows)),
    )


def _abstaining(
    results: Results, probs: np.ndarray, logits: np.ndarray, labels: np.ndarray
) -> Section:
    def draw(ax: Axes) -> None:
        plots.risk_coverage_curve(probs, labels, label="saved predictor", ax=ax)
        if shown_members(results):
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
    return Section(
        "Risk and coverage",
        text,
        [conformal_table(conformal)] if conformal else [],
        [plotted(f"area {results['test']['ensemble']['aurc']:.2%}", draw)],
    )


def _titled(results: Results) -> dict[str, Any]:
    curves = results["ensemble_size"].values()
    return dict(zip(("pooled", "pooled, then TS"), curves, strict=False))


def _when_to_answer(results: Results) -> Section:
    text = (
        "Leave the images below a level of confidence"
        f"{', and the unknown ones,' if 'unknown' in results else ''} to a person. The levels were "
        f"set on {results['val_examples']:,} {calibration_kind(results)} examples, and the counts "
        f"are of the {examples_name(results)}."
    )
    if results["out_of_fold"]:
        text += " Out of fold, guarantees and sets have held in simulations, but are not proven."
    return Section("When to answer", text, points=list(threshold_lines(results)))


def _catching(results: Results, probs: np.ndarray, labels: np.ndarray) -> Section:
    names, test = results["class_names"], results["test"]
    classes = sorted({each["label"] for each in test["catches"]})
    weakest = sorted(classes, key=lambda label: test["classes"][label]["recall"]["share"])
    table, is_long = catch_table(test["catches"], names), len(classes) > 3
    return Section(
        "Misses and false alarms",
        "To miss fewer of a class, flag more images. The table gives what each --catch does here, "
        "with 95% intervals; it flags unknown images too. The curves go by probability alone.",
        [] if is_long else [table],
        [plotted("", partial(plots.draw_trade, probs, labels, weakest[:_MOST_CURVES], names))],
        folded=("The table", table) if is_long else None,
    )


def _classes(results: Results, probs: np.ndarray, labels: np.ndarray) -> Iterator[Section]:
    names, counts = results["class_names"], plots.confusion_counts(probs, labels)
    wrong, many = counts - np.diag(counts.diagonal()), len(names) > plots.MOST_NAMED_CLASSES
    arguments: dict[str, Any] = {"probs": probs, "labels": labels, "class_names": names}
    table = class_table(results["test"]["classes"], names)
    yield Section(
        "Classes",
        "Recall is the share of a class that it finds, and precision the share of its answers of "
        "that class that are right, with 95% intervals. AUROC is how well it ranks the class above "
        "the others: 50% is chance.",
        [] if many else [table],
        [plotted("the weakest classes", partial(plots.class_accuracy, **arguments), (5.2, 4.4))]
        if many
        else [],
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
                "confusion matrix" + (", numbered from 0 in the classes' order" if many else ""),
                partial(plots.confusion_matrix, **arguments),
                (5.2, min(4.4, 2.2 + 0.3 * len(names))),
            )
        ],
        layout="wide",
    )

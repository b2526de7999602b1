"""People's own photos on a page: the mistakes, and the findings of an audit."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dre_jax.data.dataset import Dataset
from dre_jax.data.decoding.images import Form, conform_batch
from dre_jax.data.findings import ISSUES, Finding
from dre_jax.errors import abbreviated, counted
from dre_jax.report.page import Section, photo

Arrays = Mapping[str, np.ndarray]
_SHOWN_SIDE = 160

# Each issue's title, its name in a count, and what it means.
_WORDS = {
    "conflicting_labels": (
        "One picture under two labels",
        "image",
        "At most one of the labels is right.",
    ),
    "duplicate": ("Duplicates", "exact duplicate", "The same pixels as another image."),
    "near_duplicate": (
        "Near-duplicates",
        "near-duplicate",
        "Another image saved again, scaled, cropped, or shot again without moving. The one on "
        "the right stays: it has more pixels, or else the larger file.",
    ),
    "blank": ("Blank images", "blank image", "Each is of one even shade, and shows nothing."),
    "suspect_label": (
        "Doubted labels",
        "doubted label",
        "A model that never saw the image prefers another class. It may be the model that errs.",
    ),
    "outlier": ("Outliers", "outlier", "Unlike the other images of any class."),
}


def short_names(data: Dataset) -> np.ndarray:
    """Each example's path below the folder that all share."""
    start = os.path.commonprefix(inputs := data.examples["input"].tolist())  # noqa: RUF071
    return np.array([name[start.rfind(os.sep) + 1 :] for name in inputs], object)


def thumbnails(data: Dataset, rows: Sequence[int] | np.ndarray) -> np.ndarray:
    *sides, channels = next(iter(data.splits().values())).image_shape
    scale = min(1, _SHOWN_SIDE / max(sides))
    form = Form((*(max(1, round(side * scale)) for side in sides), channels))
    small = [conform_batch(image[None], form) for image in data.images(rows)]
    return np.array(small, np.uint8).reshape(-1, *form.shape)


def finding_arrays(findings: Sequence[Finding], data: Dataset, most: int) -> Arrays:
    """The worst few of each issue, as arrays that a run can store."""
    shown = [f for issue in ISSUES for f in [f for f in findings if f.issue == issue][:most]]
    names, labels, files = data.class_names, data.labels, short_names(data)

    def caption(each: Finding) -> str:
        lines = [files[each.row], f"labelled {names[labels[each.row]]}"]
        if each.twin is not None:
            stays = "" if each.issue == ISSUES[0] else ", which stays"
            lines += [f"on the right{stays}: {files[each.twin]}"]
            lines += [f"labelled {names[labels[each.twin]]}"]
        if each.likelier is not None:
            lines += [f"{each.score:.0%} that the label is wrong"]
            lines += [f"{each.likelier_chance:.0%} that it is {names[each.likelier]}"]
        return "\n".join(lines + [f"score {each.score:.1f}"] * (each.issue == "outlier"))

    return {
        "finding_issues": np.array([each.issue for each in shown], str),
        "finding_captions": np.array([caption(each) for each in shown], str),
        "finding_images": thumbnails(data, [each.row for each in shown]),
        "finding_twins": thumbnails(data, [f.twin for f in shown if f.twin is not None]),
    }


def finding_sections(audit: Mapping[str, Any], arrays: Arrays) -> Iterator[Section]:
    # The issues that have twins come first.
    twins = iter(arrays["finding_twins"])
    pictures = [
        photo(str(caption), image if (twin := next(twins, None)) is None else _pair(image, twin))
        for caption, image in zip(arrays["finding_captions"], arrays["finding_images"], strict=True)
    ]
    for issue in ISSUES:
        if of_issue := [
            p for p, i in zip(pictures, arrays["finding_issues"], strict=True) if i == issue
        ]:
            (title, _, meaning), count = _WORDS[issue], audit["counts"][issue]
            text = meaning + (
                f" These are the first {len(of_issue)}." if len(of_issue) < count else ""
            )
            layout = "pairs" if "duplicate" in issue or issue == ISSUES[0] else "photos"
            yield Section(f"{title} ({count:,})", text, pictures=of_issue, layout=layout)


def finding_counts(audit: Mapping[str, Any]) -> list[str]:
    ends = {"conflicting_labels": " with a copy under another label"}
    return [counted(n, _WORDS[i][1]) + ends.get(i, "") for i, n in audit["counts"].items() if n]


def audit_sentences(audit: Mapping[str, Any]) -> str:
    counts = finding_counts(audit)
    text = (
        f"Among the {audit['examples']:,} images: {', '.join(counts) or 'nothing amiss was found'}."
    )
    if audit["judged"] < audit["examples"]:
        text += f" Labels and outliers were judged on {audit['judged']:,} held-out images only."
    if rare := [f"{name} ({count})" for name, count in audit["rare_classes"]]:
        text += f" Classes with few images: {abbreviated(rare)}."
    return text


def mistake_section(mistakes: Arrays, class_names: Sequence[str], total: int) -> Section:
    files = mistakes["inputs"] if "inputs" in mistakes else [""] * len(mistakes["labels"])
    columns = (mistakes[key] for key in ("images", "labels", "predicted", "confidence"))
    photos = [
        photo(
            f"said {class_names[said]}, {confidence:.1%}\nlabelled {class_names[label]}\n{file}",
            image,
        )._replace(kind=int(label))
        for image, label, said, confidence, file in zip(*columns, files, strict=True)
    ]
    text = "Some may be wrong labels." if photos else "There are none."
    if len(photos) < total:
        text += f" The page holds {len(photos)} of the {total:,}."
    labels, counts = np.unique(mistakes["labels"], return_counts=True)
    kinds = {int(at): f"{class_names[at]} ({n})" for at, n in zip(labels, counts, strict=True)}
    return Section("Most confident mistakes", text, pictures=photos, layout="photos", kinds=kinds)


def _pair(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.hstack([left, np.full_like(left[:, : max(1, left.shape[1] // 32)], 255), right])

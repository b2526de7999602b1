"""What a report says of slices and shortcuts."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from dre_jax.report.page import Section, photo
from dre_jax.report.tables import Results, Table, percent, share_cell

_MOST_ROWS = 12


def slice_tables(
    split: Results, names: Sequence[str], most: int | None = _MOST_ROWS
) -> list[Table]:
    """Of the slices, and of the classes within them."""
    return [
        _table(entries[:most], names, title)
        for title, key in (("Slice", "slices"), ("Slice and class", "cells"))
        if (entries := split.get(key))
    ]


def slice_sections(split: Results, names: Sequence[str]) -> Iterator[Section]:
    if not (tables := slice_tables(split, names)):
        return
    whole = slice_tables(split, names, None)[-1]
    yield Section(
        "Slices",
        "The least accurate comes first, with 95% intervals. The gap is confidence less accuracy, "
        "and coverage is how often the prediction set holds the true class.",
        tables,
        folded=("All of them", whole) if len(whole.rows) > _MOST_ROWS else None,
    )


def weakest_cell(split: Results, names: Sequence[str]) -> str:
    if len(cells := split.get("cells", ())) < 2:
        return ""
    # The most surely weak, which a cell of one or two images is not.
    worst = min(cells, key=lambda each: each["interval"][1])
    is_clear = worst["interval"][1] < max(each["interval"][0] for each in cells)
    return (
        f"{names[worst['label']]} in {worst['name']}. It missed {worst['missed']:,} of "
        f"{worst['examples']:,} ({1 - worst['accuracy']:.0%}), and was {worst['confidence']:.0%} "
        "sure there on average."
        + ("" if is_clear else " Too few to be sure that it is the weakest.")
    )


def shortcut_sentence(shortcut: Results) -> str:
    which = "The slice" if shortcut["kind"] == "slices" else "The kind of picture"
    return (
        f"It may have learnt a shortcut. {which} alone gives the label of {shortcut['purity']:.0%} "
        f"of the training images, and it went by that on {shortcut['wrong']:,} of the "
        f"{shortcut['exceptions']:,} exceptions."
    )


def shortcut_remedy(shortcut: Results) -> str:
    return (
        "Look at the exceptions in the report. If their labels are right, train again with "
        f"--config.method.robust_over={shortcut['kind']}, and add more like them."
    )


def cost_sentence(cost: Results) -> str:
    return (
        f"On images mixed like the training ones it is right on {cost['accuracy']:.0%}, where "
        f"using the slice too would give about {cost['with_slices']:.0%}. Its confidence is set "
        "for an even mix."
    )


def found_sections(results: Results, arrays: Mapping[str, np.ndarray]) -> Iterator[Section]:
    def section(title: str, text: str, key: str) -> Section:
        pairs = zip(arrays[f"{key}_captions"], arrays[f"{key}_images"], strict=True)
        return Section(title, text, pictures=[photo(str(c), i) for c, i in pairs], layout="photos")

    if shortcut := results.get("shortcut"):
        text = f"{shortcut_sentence(shortcut)} These are some of them. {shortcut_remedy(shortcut)}"
        yield section("A possible shortcut", text, "shortcut")
    if weak := results.get("weak_slice"):
        own = weak["accuracy"]
        text = (
            f"Among the held-out images, {own['of']:,} look alike to the network, and it is right "
            f"on only {own['share']:.0%} of them, against {weak['of_others']['share']:.0%} of the "
            "others. If you see what they have in common, add more images like them."
        )
        yield section("A weak kind of picture", text, "weak_slice")


def _table(entries: Sequence[Results], names: Sequence[str], title: str) -> Table:
    extras = [key for key in ("coverage", "flagged") if entries[0].get(key)]

    def row(each: Results) -> list[str]:
        accuracy, (low, high), confidence = each["accuracy"], each["interval"], each["confidence"]
        gap, least, most = (percent(confidence - each, "+.0f") for each in (accuracy, high, low))
        return [
            each["name"] + (f": {names[each['label']]}" if "label" in each else ""),
            share_cell({"share": accuracy, "interval": (low, high)}),
            f"{round((1 - accuracy) * each['examples']):,} of {each['examples']:,}",
            f"{gap} ({least} to {most})",
            *(share_cell(each[key]) for key in extras),
        ]

    header = (title, "Accuracy %", "Missed", "Gap", *(f"{key.title()} %" for key in extras))
    return Table(header, [*map(row, entries)])

"""Two runs' answers for the same images, side by side."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dre_jax.data.dataset import Dataset
from dre_jax.errors import abbreviated, counted
from dre_jax.metrics.paired import paired_change
from dre_jax.report.galleries import short_names, thumbnails
from dre_jax.report.page import Line, Section, photo
from dre_jax.report.tables import Table, percent

_BY_CHANCE, _MOST_SHOWN = 0.05, 60


class Answered(NamedTuple):
    tested: Dataset
    before: np.ndarray  # The classes that A and B said, by name.
    after: np.ndarray
    old_classes: Sequence[str]
    left_out: int  # Images that A learnt.


def comparison(answered: Answered) -> tuple[list[Line], list[Section]]:
    """The verdict is on the classes that both know, since A cannot be right on another."""
    tested, groups = answered.tested, answered.tested.whole.groups
    truth = np.array(tested.class_names)[tested.labels]
    was, now, is_shared = (
        answered.before == truth,
        answered.after == truth,
        np.isin(truth, answered.old_classes),
    )
    lines = []
    if is_shared.any():
        lines += _verdict(
            was[is_shared], now[is_shared], None if groups is None else groups[is_shared]
        )
    if not is_shared.all():
        text = (
            f"Only B knows {abbreviated(np.unique(truth[~is_shared]))}, and is right on "
            f"{now[~is_shared].sum():,} of those {np.sum(~is_shared):,} further images."
        )
        lines.append(Line("New classes", text))
    if answered.left_out:
        lines.append(Line("Left out", f"{counted(answered.left_out, 'image')} that A learnt."))

    def row(name: str) -> list[str]:
        a, b = was[truth == name], now[truth == name]
        shares = (
            percent(a.mean() if name in answered.old_classes else None, ".1f"),
            percent(b.mean(), ".1f"),
        )
        return [name, f"{len(a):,}", *shares, f"{np.sum(b & ~a):,}", f"{np.sum(a & ~b):,}"]

    header = ("Class", "Images", "A %", "B %", "Mended", "Broke")
    table = Table(header, [row(name) for name in tested.class_names if name in truth])
    galleries = (("Mended", now & ~was & is_shared), ("Broke", was & ~now))
    return lines, [
        Section("By class", tables=[table]),
        *(_gallery(answered, truth, *g) for g in galleries),
    ]


def _verdict(was: np.ndarray, now: np.ndarray, groups: np.ndarray | None) -> list[Line]:
    mean, low, high, p_value = paired_change(was, now, groups)
    answer = "B is better." if mean > 0 else "B is worse."
    if p_value >= _BY_CHANCE or not mean:
        answer = "These images cannot tell the two apart."
    evidence = (
        f"On {len(was):,} images that neither learnt, A is right on {was.mean():.1%} and B on "
        f"{now.mean():.1%}. The change is {100 * mean:+.1f} points (95% interval {100 * low:+.1f} "
        f"to {100 * high:+.1f}; p = {p_value:.2g}). B mended {np.sum(now & ~was):,}, and broke "
        f"{np.sum(was & ~now):,}."
    )
    return [Line("Verdict", answer), Line("Evidence", evidence)]


def _gallery(answered: Answered, truth: np.ndarray, title: str, chosen: np.ndarray) -> Section:
    rows, files = np.flatnonzero(chosen)[:_MOST_SHOWN], short_names(answered.tested)
    captions = (
        f"labelled {truth[r]}\nA: {answered.before[r]}\nB: {answered.after[r]}\n{files[r]}"
        for r in rows
    )
    pictures = [*map(photo, captions, thumbnails(answered.tested, rows))]
    text = f"These are the first {len(rows)}." * bool(len(rows) < chosen.sum())
    return Section(f"{title} ({chosen.sum():,})", text, pictures=pictures, layout="photos")

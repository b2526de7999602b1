"""``dre-jax compare RUN_A RUN_B``: is B better, on the images that neither learnt?"""

import dataclasses
from pathlib import Path

import numpy as np

from dre_jax import terminal, xla
from dre_jax.data.dataset import Dataset, Split, TrainingData
from dre_jax.data.decoding.images import conform_batch, read_image
from dre_jax.data.locating import locate
from dre_jax.data.splitting.learnt import with_copies
from dre_jax.errors import UserError
from dre_jax.files import check_output, write_text
from dre_jax.inference.ensemble import Ensemble
from dre_jax.jobs.other_data import labelled_split, seen_digests
from dre_jax.report.comparison import Answered, comparison
from dre_jax.report.console import show
from dre_jax.report.page import Line, Section, render
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.own_data import own_sketches, own_splits
from dre_jax.runs.scoring import answered
from dre_jax.training.encoding import encoded

PAGE = "comparison.html"


@xla.in_32_bits
def compare_runs(first: Path, second: Path, data: str | None, out: Path | None) -> Path:
    """The images and labels are B's test split, or ``data``. Gives the page's path."""
    old, new = RunFolder.finished(first), RunFolder.finished(second)
    check_output(page := out or new.path / PAGE, is_replaceable=page.suffix == ".html")
    before, after = old.read_model().remembering(), new.read_model().remembering()
    names = [target.name for target in before.targets]
    lines, sections = list[Line](), list[Section]()
    for part, target in zip(new.parts(), after.targets, strict=True):
        is_alone = len(names) == len(after.targets) == 1
        if not (is_alone or target.name in names):
            terminal.say(f"Note: {first} has no target {target.name}.")
            continue
        models = before if is_alone else before.target(target.name), after.with_targets([target])
        own_lines, own_sections = comparison(_answered(old, part, *models, data))
        prefix = "" if is_alone else f"{target.name}: "
        lines += [line._replace(label=prefix + line.label) for line in own_lines]
        sections += [each._replace(title=prefix + each.title) for each in own_sections]
        show(own_sections[0].tables[0])
    if not lines:
        raise UserError(f"{first} and {second} have no target in common.")
    for label, text in lines:
        terminal.say(f"{label}: {text}")
    write_text(
        page, render(f"A: {first.resolve().name}. B: {second.resolve().name}", lines, sections)
    )
    return page


def _answered(
    old: RunFolder, new: RunFolder, before: Ensemble, after: Ensemble, data: str | None
) -> Answered:
    config, shape = new.read_config(), after.network.preprocess.image_shape
    with terminal.silenced():
        if data is None:
            split = own_splits(new, config).test
        else:
            split = labelled_split(new, config, locate(data), shape, after.specs[0])[0]
    if not split:
        raise UserError(f"{new.path} has too few images for a test split. Give some with --data.")
    if (seen := seen_digests(old, old.read_config())) is None:
        raise UserError(
            f"{old.path} has no record of its training images, and its data has changed."
        )
    as_before = _as_read_by(before, after, split)
    is_new = ~np.isin(as_before.digests(), with_copies(seen, own_sketches(old), as_before))
    if not is_new.any():
        raise UserError(f"{old.path} learnt all of those images. Give others with --data.")
    if not set(before.class_names) & set(after.class_names):
        raise UserError(f"{old.path} and {new.path} have no class in common.")

    def said(folder: RunFolder, ensemble: Ensemble, images: Split) -> np.ndarray:
        names, images = ensemble.class_names, images.take(is_new)
        alone = TrainingData(names, train=images.take(slice(0)), test=images)
        inputs = encoded(alone, ensemble.network, folder.read_config().data).test
        return np.array(names)[answered(ensemble, inputs, "Testing").log_probs.argmax(axis=1)]

    tested = Dataset(after.class_names, test=split.take(is_new))
    answers = said(old, before, as_before), said(new, after, split)
    return Answered(tested, *answers, before.class_names, int(np.sum(~is_new)))


def _as_read_by(ensemble: Ensemble, reader: Ensemble, split: Split) -> Split:
    """Of a split that was read for ``reader``. Files are read anew."""
    if (form := ensemble.network.preprocess.form) == reader.network.preprocess.form:
        return split
    table, paths = split.examples.copy(), split.examples["input"]
    table["digest"] = 0
    if all(Path(path).is_file() for path in paths):
        blocks = (read_image(path, form)[None] for path in paths)
    else:
        blocks = (conform_batch(block, form) for block in split.blocks())
    return dataclasses.replace(split.with_blocks(blocks), examples=table)

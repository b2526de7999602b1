"""``dre-jax compare RUN_A RUN_B``: is B better, on the images that neither learnt?"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax import terminal, xla
from dre_jax.apps.report.outline import Outline
from dre_jax.apps.report.run import short_names, thumbnails
from dre_jax.config.fields import ConfigLike, updated
from dre_jax.data.dataset import Dataset, Split, TrainingData
from dre_jax.data.decoding.images import conform_batch, read_image
from dre_jax.errors import UserError
from dre_jax.files import check_output
from dre_jax.inference.ensemble import Ensemble
from dre_jax.metrics.sampling import paired_change
from dre_jax.runs.evaluate import OtherImages
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.run_data import manifest_of, own_splits, reading_fields
from dre_jax.runs.scoring import answered
from dre_jax.training.batches import encoded

PAGE = "comparison.html"
_FEWEST_TESTED = 10


@xla.in_32_bits
def compare_runs(
    first: Path,
    second: Path,
    data: str | None,
    out: Path | None,
    module: str | None = None,
    config: ConfigLike = None,
) -> Outline:
    """The images and labels are those that B held out, or ``data``. It writes the page."""
    old = RunFolder.finished(first)
    new = RunFolder.finished(second)
    settings = updated(new.read_config(), reading_fields(config, data))
    page = out or new.path / PAGE
    check_output(page, is_replaceable=page.suffix == ".html")
    before = old.read_model(module).remembering()
    after = new.read_model(module).remembering()
    is_alone = len(before.targets) == len(after.targets) == 1
    with terminal.silenced():
        if data is None:
            splits = own_splits(new, settings, is_whole=False).splits
            tested = splits.test or splits.calibration_split
            images = Dataset(splits.class_names, test=tested, targets=splits.targets)
        else:
            images = OtherImages.read(new, settings, after, data).dataset
    targets = []
    for at, target in enumerate(after.targets):
        if not (is_alone or target.name in [each.name for each in before.targets]):
            terminal.say(f"Note: {first} has no target {target.name}.")
            continue
        models = before if is_alone else before.target(target.name), after.with_targets([target])
        targets.append(
            _answered(old, new, *models, images.of_target(at).whole)
            | {"prefix": "" if is_alone else f"{target.name}: "}
        )
    if not targets:
        raise UserError(f"{first} and {second} have no target in common.")
    outline = Outline(
        "comparison.jinja", targets=targets, short_names=short_names, thumbnails=thumbnails
    )
    outline.write(page, f"A: {first.resolve().name}. B: {second.resolve().name}")
    return outline


def _answered(
    old: RunFolder, new: RunFolder, before: Ensemble, after: Ensemble, split: Split
) -> dict[str, Any]:
    if not set(before.class_names) & set(after.class_names):
        raise UserError(f"{old.path} and {new.path} have no class in common.")
    if not manifest_of(old).arrays:
        raise UserError(
            f"{old.path} has no record of its training images, and its data has changed."
        )
    was, is_known, was_folded = _said(old, before, _as_read_by(before, after, split))
    now, _, is_folded = _said(new, after, split)
    is_fair = ~is_known | (was_folded & (is_folded.any() or np.sum(~is_known) < _FEWEST_TESTED))
    if not is_fair.any():
        raise UserError(f"{old.path} learnt all of those images. Give others with --data.")
    split = split.take(is_fair)
    truth = np.array(after.class_names)[split.labels]
    is_shared = np.isin(truth, before.class_names)
    are_right = [(said[is_fair] == truth)[is_shared] for said in (was, now)]
    groups = None if split.groups is None else split.groups[is_shared]
    return {
        "tested": Dataset(after.class_names, test=split),
        "truth": truth,
        "before": was[is_fair],
        "after": now[is_fair],
        "is_shared": is_shared,
        "change": is_shared.any() and paired_change(are_right[0], are_right[1], groups),
        "is_folded": (was_folded | is_folded)[is_fair].any(),
        "left_out": int(np.sum(~is_fair)),
    }


def _said(
    folder: RunFolder, ensemble: Ensemble, images: Split
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each image's class, whether the run has seen it, and whether one member left it out.

    That member then answers alone.
    """
    manifest = manifest_of(folder)
    left_out_by = manifest.history.folds
    folds = np.array([left_out_by.get(digest, -1) for digest in images.digests().tolist()])
    alone = TrainingData(ensemble.class_names, train=images.take(slice(0)), test=images)
    held = answered(
        ensemble, encoded(alone, ensemble.network, folder.read_config().data).test, "Testing"
    )
    scores = np.where(
        folds[:, None] >= 0, held.logits[folds, np.arange(len(images))], held.log_probs
    )
    return (
        np.array(ensemble.class_names)[scores.argmax(axis=1)],
        manifest.has_seen(images),
        folds >= 0,
    )


def _as_read_by(ensemble: Ensemble, reader: Ensemble, split: Split) -> Split:
    """Of a split that was read for ``reader``. Files are read anew."""
    form = ensemble.network.preprocess.form
    if form == reader.network.preprocess.form:
        return split
    table = split.examples.copy()
    paths = split.examples["input"]
    table["digest"] = 0
    if all(Path(path).is_file() for path in paths):
        blocks = (read_image(path, form)[None] for path in paths)
    else:
        blocks = (conform_batch(block, form) for block in split.blocks())
    return dataclasses.replace(split.with_blocks(blocks), examples=table)

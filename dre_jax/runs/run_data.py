"""A run's own examples, made or found again, and the other images that it may be judged on."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dre_jax import migrations, terminal
from dre_jax.config.fields import ConfigLike, given_fields
from dre_jax.config.schema import Config, DataConfig
from dre_jax.data.dataset import Dataset, Split, TrainingData
from dre_jax.data.decoding.survey import ReadOptions
from dre_jax.data.loading import load_dataset, name_of, read_dataset
from dre_jax.data.named.catalogue import is_named
from dre_jax.data.splitting.groups import History, grouped, with_copies
from dre_jax.data.splitting.splits import make_splits, painted
from dre_jax.data.targets import MARKS, NO_YES, UNKNOWN, Target, numbered
from dre_jax.errors import UserError, abbreviated, counted
from dre_jax.inference.model_file import Model
from dre_jax.methods.table import folded_members
from dre_jax.runs.folder import OtherData, RunFolder
from dre_jax.runs.manifest import Manifest

_OF_READING = re.compile(r"dir|resample|pixel_range|stretch|skip_unreadable")
_OF_LAYOUT = re.compile(r"layout|label_pattern|images|.*_column|ordered|tag_separator")
_OF_NAMING = re.compile(r"(group|slice)_.*")


class RunData(NamedTuple):
    config: Config  # With how the data was read.
    splits: TrainingData
    manifest: Manifest
    source: str  # The fingerprint of the data before it was split.


def new_splits(
    config: Config, data: Any, history: History | None = None, srgb: bool = True
) -> RunData:
    history = history or History()
    config, dataset = load_dataset(config, data, srgb)
    dataset = dataset.identified()
    source = dataset.fingerprint
    # Public sets keep the splits that others compare on.
    if not (isinstance(data, Dataset) or is_named(config.data.name)):
        dataset = grouped(dataset, history.look_alikes)
        for split in dataset.splits().values():
            if history.learnt is not None:
                learnt = with_copies(history.learnt, history.sketches, split)
                history = history._replace(learnt=learnt)
    splits = make_splits(dataset, config.data, config.seed, folded_members(config), history)
    return RunData(
        config, painted(splits, config.data, config.seed), Manifest.of(splits, history), source
    )


def own_splits(
    folder: RunFolder, config: Config, data: Any = None, is_whole: bool = True
) -> RunData:
    """From ``data``, or from where the run's data was. Unless ``is_whole``, it may have changed."""
    manifest = folder.read_manifest()
    stored = folder.read_config_file()
    if manifest.lists_splits:
        config, dataset = load_dataset(config, data, stored["srgb"])
        dataset = dataset.identified()
        splits = painted(manifest.splits(dataset), config.data, config.seed)
        found = RunData(config, splits, manifest, dataset.fingerprint)
    else:
        found = new_splits(
            config,
            data,
            History(**migrations.split_history(stored, manifest.arrays)),
            stored["srgb"],
        )
    known_by = found.source if manifest.lists_splits else migrations.data_fingerprint(found.splits)
    if known_by != stored["fingerprints"]["data"] and (is_whole or not manifest.lists_splits):
        raise OtherData(
            f"{folder.path} holds a different run: the images, labels or splits of "
            f"{found.config.data.name} have changed since training."
        )
    return found


def own_test_split(folder: RunFolder, config: Config) -> Split:
    """Of the folder's target. Images that were added or relabelled since do not matter."""
    try:
        with terminal.silenced():
            found = own_splits(folder, config, is_whole=False)
        if len(found.splits.test) < len(found.manifest.arrays["tested"]):
            raise OtherData(f"Some test images in {config.data.name} have changed since training.")
    except OtherData as error:
        raise UserError(
            f"{error} So the run's test split is not known. Give other test images with --data."
        ) from None
    return found.splits.of_target(folder.part or 0).test


def manifest_of(folder: RunFolder) -> Manifest:
    """Whole if the run's data can still tell. Else it may lack copies, or be empty."""
    manifest = folder.read_manifest()
    if "sketches" not in manifest.arrays:
        with contextlib.suppress(UserError), terminal.silenced():
            return own_splits(folder, folder.read_config()).manifest
    if not manifest.arrays:
        terminal.say(
            f"Warning: {folder.path} has no record of its training images, and its data is gone or "
            "has changed. If some of them are among these, the metrics will be too good."
        )
    return manifest


def read_options(
    config: Config, model: Model, *patterns: re.Pattern[str], **fields: Any
) -> ReadOptions:
    """To read other data as the model's run read its own, by the fields that match a pattern."""
    form = model.network.preprocess.form
    own = vars(config.data) | form._asdict()
    taken = {n: v for n, v in own.items() if any(p.fullmatch(n) for p in (_OF_READING, *patterns))}
    return ReadOptions(
        DataConfig(**taken | fields), config.seed, form.shape, targets=model.targets, srgb=form.srgb
    )


def reading_fields(config: ConfigLike, data: Any) -> dict[str, Any]:
    """Those that the user gave, to read other data than the run's."""
    fields = given_fields(config)
    if fields and (data is None or not all(name.startswith("data.") for name in fields)):
        raise UserError("Only data's fields can be set here, to say how --data is read.")
    return fields


def read_labelled(config: Config, source: Any, model: Model, spares_test: bool = False) -> Dataset:
    """With the model's targets, and only the images that may test or calibrate.

    It is read with the run's settings. Other data need not have its groups, slices or layout.
    """
    readings = [
        read_options(config, model, _OF_LAYOUT, _OF_NAMING),
        read_options(config, model, _OF_LAYOUT),
    ]
    layouts = ("auto", "folders", "file_names") if isinstance(source, str) else ()
    readings += [read_options(config, model, layout=layout) for layout in layouts]
    errors: list[UserError] = []

    def read(reading: ReadOptions) -> Dataset:
        dataset = read_dataset(source, replace(reading, spares_test=spares_test))
        return _with_targets(dataset, model.targets, name_of(source))

    for reading in readings:
        try:
            if errors:  # Of the later readings, only one that works says what it read.
                with terminal.silenced():
                    read(reading)
            return read(reading)
        except UserError as error:
            errors.append(error)
    raise errors[1]


def unseen(split: Split, manifest: Manifest, name: str) -> Split:
    is_seen = manifest.has_seen(split)
    if is_seen.all():
        raise UserError(f"The run was trained or calibrated on every image of {name}. Give others.")
    if is_seen.any():
        terminal.say(
            f"Note: leaving out {counted(is_seen.sum(), 'image')} of {name} that the run was "
            f"trained or calibrated on, or copies of those. {np.sum(~is_seen):,} remain."
        )
    return split.take(~is_seen)


def with_groups(dataset: Dataset, source: Any) -> Dataset:
    return dataset if isinstance(source, str) and is_named(source) else grouped(dataset)


def _with_targets(dataset: Dataset, targets: Sequence[Target], source: str) -> Dataset:
    """Targets and classes are matched by name. A target that the data lacks is unknown."""
    ((side, split),) = dataset.splits().items()
    is_fair = ~split.examples["is_picked"]
    if not is_fair.any():
        raise UserError(
            f"Every label of {source} was picked or accepted in the page, and so cannot test."
        )
    if not is_fair.all():
        terminal.say(
            f"Note: leaving out {counted(np.sum(~is_fair), 'image')} that the page picked or "
            "guessed."
        )
    split = replace(split, weights=None).take(is_fair)
    is_alone = len(targets) == len(dataset.targets) == 1
    theirs = {
        "" if is_alone else t.name: (t, labels)
        for t, labels in zip(dataset.targets, split.label_columns, strict=True)
    }
    table = np.full((len(split), len(targets)), UNKNOWN, np.int32)
    for at, target in enumerate(targets):
        other, labels = theirs.get("" if is_alone else target.name, (target, table[:, at]))
        names = [*other.class_names, None]
        if is_alone and target.kind == "label":  # As a lone column, its marks were read as classes.
            names = [NO_YES[MARKS[n.lower()]] if n and n.lower() in MARKS else n for n in names]
        cells = [names[label] for label in labels]
        unknown = sorted(map(repr, set(cells) - {None, *target.class_names}))
        if unknown:
            raise UserError(
                f"{source} has classes that the model does not know: {abbreviated(unknown)}. It "
                f"knows {abbreviated(map(repr, target.class_names))}. Rename them, or use "
                "--open-set."
            )
        table[:, at] = numbered(cells, target.class_names)
    is_known = (table != UNKNOWN).any(axis=1)
    if not is_known.any():
        raise UserError(
            f"{source} gives none of the model's targets: {abbreviated(t.name for t in targets)}."
        )
    return Dataset.labelled({side: split.take(is_known)}, targets, table[is_known])

"""`explain`: why an ensemble gave its answer for a few images."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax import terminal
from dre_jax.data.dataset import Dataset
from dre_jax.data.decoding.inputs import named_batches
from dre_jax.data.targets import described
from dre_jax.errors import UserError, collected_warnings
from dre_jax.files import PathLike, make_writable, write_text
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.regions import decisive_regions
from dre_jax.jobs.load import load
from dre_jax.models.adapters import OwnModule
from dre_jax.report.explanations import (
    UNKNOWN,
    Explanation,
    Neighbour,
    answer_sentences,
    explanation_section,
)
from dre_jax.report.galleries import short_names, thumbnails
from dre_jax.report.page import render
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.own_data import own_splits
from dre_jax.runs.scoring import member_outputs
from dre_jax.training.encoding import encoded

MOST_IMAGES = 50
_NEIGHBOURS = 3
_INTRODUCTION = (
    "Each map comes from hiding one window of the image at a time. It shows what this model "
    "relies on, which need not be what makes the class."
)


def explain(
    model: Ensemble | PathLike,
    images: Any,
    out: PathLike | None = None,
    *,
    data: Any = None,
    module: OwnModule | None = None,
) -> list[Explanation]:
    """For each image: the regions that decided its answer, and the most similar training images.

    Args:
        model: An ensemble, a model file, or a run folder. Only the last gives similar images.
        images: As in `Ensemble.predict`; at most 50, since each costs about 40 predictions.
        out: A folder for ``explain.html``.
        data: The run's data, if it came from memory or has moved.
        module: The Flax module, if the ensemble was trained on your own.
    """
    ensemble = model if isinstance(model, Ensemble) else load(model, module=module)
    batches = named_batches(images, ensemble.network.preprocess.form, 1)
    named = [(n, image) for (n,), (image,) in itertools.islice(batches, MOST_IMAGES + 1)]
    if not 0 < len(named) <= MOST_IMAGES:
        raise UserError(f"explain takes 1 to {MOST_IMAGES} images at a time.")
    if out is not None:
        make_writable(Path(out).expanduser())
    pixels, neighbours = np.array([image for _, image in named]), None
    if (
        not isinstance(model, Ensemble)
        and (folder := RunFolder(Path(model).expanduser())).config.exists()
    ):
        try:
            neighbours = list(_neighbours(ensemble, folder, data, pixels))
        except UserError as error:
            if data is not None:
                raise
            terminal.say(f"Note: no similar images are shown. {error} Give its data with --data.")
    explanations = []
    for (name, image), similar in zip(named, neighbours or itertools.repeat([]), strict=False):
        alone = ensemble.remembering()
        for at, target in enumerate(ensemble.targets):
            title = name if len(ensemble.targets) == 1 else f"{name}, {target.name}"
            each = _explained(alone.with_targets([target]), title, image, [] if at else similar)
            explanations.append(each)
            terminal.say(f"{title}: {f'{UNKNOWN} ' * each.is_unknown}{answer_sentences(each)}")
    if out is not None:
        page = render(
            "Why it said so", [_INTRODUCTION], list(map(explanation_section, explanations))
        )
        write_text(Path(out).expanduser() / "explain.html", page)
    return explanations


def _explained(
    ensemble: Ensemble, name: str, image: np.ndarray, neighbours: list[Neighbour]
) -> Explanation:
    with collected_warnings():
        answer = ensemble.predict(image[None])
    votes = ensemble.member_logits(image[None])[:, 0].argmax(axis=-1)
    return Explanation(
        name,
        image,
        str(answer.label[0]),
        float(answer.confidence[0]),
        bool(ensemble.detector and answer.unknown[0]),
        [ensemble.class_names[vote] for vote in votes],
        decisive_regions(ensemble, image, ensemble.class_names.index(answer.label[0])),
        neighbours,
    )


def _neighbours(
    ensemble: Ensemble, folder: RunFolder, data: Any, images: np.ndarray
) -> Iterator[list[Neighbour]]:
    """By the first member's features."""
    splits = own_splits(folder, config := folder.read_config(), data)
    training_alone = dataclasses.replace(splits, val=None, test=splits.test.take(slice(0)))
    inputs = encoded(training_alone, ensemble.network, config.data).train
    known = member_outputs(ensemble, 0, inputs, "Training images")[1]
    centre = known.mean(axis=0)
    known -= centre
    known /= np.linalg.norm(known, axis=1, keepdims=True) + 1e-12
    learnt = Dataset(splits.class_names, splits.train)
    first = dataclasses.replace(ensemble, members=ensemble.members[:1])
    for features in first.features(images) - centre:
        likeness = known @ features / (np.linalg.norm(features) + 1e-12)
        rows = np.argsort(-likeness)[:_NEIGHBOURS]
        labels = (described(splits.specs, each) for each in splits.train.label_columns.T[rows])
        columns = (short_names(learnt)[rows], labels, likeness[rows].tolist())
        yield list(map(Neighbour, *columns, thumbnails(learnt, rows)))

"""`explain`: why an ensemble gave its answer for a few images."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.special import logsumexp

from dre_jax import terminal
from dre_jax.apps.report.outline import Outline
from dre_jax.apps.report.run import short_names, thumbnails
from dre_jax.data.dataset import Dataset
from dre_jax.data.decoding.inputs import named_batches
from dre_jax.data.targets import described
from dre_jax.errors import UserError, collected_warnings
from dre_jax.files import PathLike, make_writable
from dre_jax.inference.ensemble import Ensemble
from dre_jax.models.adapters import OwnModule
from dre_jax.runs.folder import RunFolder, load
from dre_jax.runs.run_data import own_splits
from dre_jax.runs.scoring import member_outputs
from dre_jax.training.batches import encoded

MOST_IMAGES = 50
_NEIGHBOURS = 3
_SHOWN_SIDE = 448
_MOST_TINT = 0.55
# Along each side.
_PLACES = 6
_WINDOW_SHARE = 1 / 3
HIDDEN_SHARE = 0.25
_RANDOM_DRAWS = 4


class Regions(NamedTuple):
    # (members, H, W): how far each member's log-odds of the answer fall when a pixel is hidden.
    maps: np.ndarray
    # The answer's probability with the marked pixels hidden, and with that shape hidden anywhere.
    without_marked: float
    without_random: float

    @property
    def evidence(self) -> np.ndarray:
        return self.maps.mean(axis=0)

    @property
    def dissent(self) -> np.ndarray:
        return self.maps.std(axis=0)


class Neighbour(NamedTuple):
    input: str
    label: str
    likeness: float  # The cosine of the centred features.
    image: np.ndarray


class Explanation(NamedTuple):
    input: str
    image: np.ndarray  # As the model reads it.
    label: str
    confidence: float
    is_unknown: bool
    member_labels: list[str]
    regions: Regions
    neighbours: list[Neighbour]  # Empty unless the run and its data are at hand.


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
    pixels = np.array([image for _, image in named])
    neighbours = None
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
    drawing: dict[str, Any] = {
        "tinted": _tinted,
        "outlined": _outlined,
        "hidden_share": HIDDEN_SHARE,
    }
    outline = Outline("explanations.jinja", explanations=explanations, **drawing)
    outline.show(slice(1, None))
    if out is not None:
        outline.write(Path(out).expanduser() / "explain.html", "Why it said so")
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
    config = folder.read_config()
    splits = own_splits(folder, config, data, is_whole=False).splits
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
        labels = (described(splits.targets, each) for each in splits.train.label_columns.T[rows])
        columns = (short_names(learnt)[rows], labels, likeness[rows].tolist())
        yield list(map(Neighbour, *columns, thumbnails(learnt, rows)))


def _enlarged(values: np.ndarray, smooth: bool = True) -> np.ndarray:
    size = [round(side * _SHOWN_SIDE / max(values.shape[:2])) for side in values.shape[1::-1]]
    resample = Image.Resampling.BICUBIC if smooth else Image.Resampling.NEAREST
    return np.asarray(Image.fromarray(values).resize((size[0], size[1]), resample))


def _tinted(image: np.ndarray, shares: np.ndarray, colour: tuple[int, ...]) -> np.ndarray:
    """On grey, so that the colour is the map's alone."""
    grey = _enlarged(np.float32(image.mean(axis=-1)), smooth=len(image) >= 64)[..., None]  # type: ignore[arg-type]
    tint = _MOST_TINT * _enlarged(shares.astype(np.float32)).clip(0, 1)[..., None]
    return ((1 - tint) * grey + tint * np.array(colour)).clip(0, 255).astype(np.uint8)


def _outlined(picture: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    inside = _enlarged(evidence.astype(np.float32)) >= np.quantile(evidence, 1 - HIDDEN_SHARE)
    for width, shade in ((4, 0), (2, 255)):
        edge = inside & ~ndimage.binary_erosion(inside, iterations=width)
        picture = np.where(edge[..., None], np.uint8(shade), picture)
    return picture


def decisive_regions(ensemble: Ensemble, image: np.ndarray, label: int) -> Regions:
    """``image`` is uint8 at the model's shape."""
    windows = _windows(image.shape[:2])
    logits = ensemble.member_logits(np.concatenate([image[None], _hidden(image, windows)]))
    # Unlike a probability, the log-odds still move where the model is sure.
    odds = logits[..., label] - logsumexp(np.delete(logits, label, axis=-1), axis=-1)
    maps = np.tensordot(odds[:, :1] - odds[:, 1:], windows, 1) / windows.sum(axis=0)
    maps = ndimage.gaussian_filter(maps, (0, *(side / 24 for side in image.shape[:2])))

    evidence = maps.mean(axis=0)
    marked = evidence >= np.quantile(evidence, 1 - HIDDEN_SHARE)
    shifts = np.random.default_rng(0).integers(marked.shape, size=(_RANDOM_DRAWS, 2))
    masks = np.array([marked, *(np.roll(marked, shift, (0, 1)) for shift in shifts)])
    left = ensemble.predict_proba(_hidden(image, masks))[:, label]
    return Regions(maps, float(left[0]), float(left[1:].mean()))


def _windows(shape: tuple[int, ...]) -> np.ndarray:
    def spans(side: int) -> list[np.ndarray]:
        length = int(np.ceil(_WINDOW_SHARE * side))
        pixels = np.arange(side)
        starts = np.unique(np.linspace(0, side - length, _PLACES).round())
        return [(start <= pixels) & (pixels < start + length) for start in starts]

    return np.array([np.outer(*pair) for pair in itertools.product(*map(spans, shape))])


def _hidden(image: np.ndarray, masks: np.ndarray) -> np.ndarray:
    return np.where(masks[..., None], np.median(image, axis=(0, 1)).astype(np.uint8), image)

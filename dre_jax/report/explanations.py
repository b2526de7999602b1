"""An explained image, and its section of explain.html."""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from dre_jax.inference.regions import HIDDEN_SHARE, Regions
from dre_jax.report.page import Section, photo

UNKNOWN = "Unknown: it is unlike the training images, so do not trust the answer."
_CLEAR_FALL = 0.01
_SHOWN_SIDE = 448
_ORANGE, _BLUE = (255, 120, 0), (0, 140, 255)
_MOST_TINT = 0.55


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


def answer_sentences(each: Explanation) -> str:
    marked, random = each.regions.without_marked, each.regions.without_random
    doubt = "" if marked < random - _CLEAR_FALL else " So no one region decides it."
    return (
        f"The answer is {each.label}, at {each.confidence:.1%}. Hiding the {HIDDEN_SHARE:.0%} of "
        f"the image that speaks most for it takes that to {marked:.1%}, and hiding as much at "
        f"random to {random:.1%}.{doubt}"
    )


def explanation_section(each: Explanation) -> Section:
    evidence, labels, image = each.regions.evidence, each.member_labels, each.image
    top, text = max(evidence.max(), 1e-6), answer_sentences(each)
    caption = f"Orange speaks for {each.label}. The outlined part was hidden."
    pictures = [
        photo("As the model reads it", image),
        photo(caption, _outlined(_tinted(image, evidence / top, _ORANGE), evidence)),
    ]
    if len(labels) > 1:
        dissent = each.regions.dissent
        caption = f"Blue: members differ, by up to {dissent.max() / top:.0%} of the evidence"
        pictures.append(photo(caption, _tinted(image, dissent / max(dissent.max(), 1e-6), _BLUE)))
        agree = set(labels) == {each.label}
        text += " All members agree." if agree else f" The members say {', '.join(labels)}."
    pictures += [
        photo(f"Similar ({n.likeness:.2f}): {n.label}\n{n.input}", n.image) for n in each.neighbours
    ]
    alert = UNKNOWN * each.is_unknown
    return Section(each.input, text, pictures=pictures, layout="maps", alert=alert)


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

"""Rendering sections into one self-contained HTML page."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from dre_jax.report.tables import Table
from dre_jax.terminal import printable

# Text stays text in the SVG, so the browser finds a font for any script.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "dre_jax", "font.size": 9}
_SMALLEST_JPEG = 64
_PIECES = re.compile(r"[^/_]+[/_]*|[/_]+")  # Where a file's name may be broken.
SMALL = (3.0, 2.2)  # A plot's inches in the small layout.


class Line(NamedTuple):
    """Of a verdict."""

    label: str
    text: str


class Picture(NamedTuple):
    caption: str
    source: str  # A data: address.
    kind: int | None = None
    is_blocky: bool = False


class Section(NamedTuple):
    title: str
    text: str = ""
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    layout: str = "plots"  # A class of the style sheet: plots, wide, small, photos or pairs.
    folded: tuple[str, Table] | None = None  # A long table behind a summary line.
    kinds: Mapping[int, str] = {}  # The reader can choose to see pictures of one of these.
    points: Sequence[str] = ()  # A list, below the text.
    links: Mapping[str, str] = {}  # Other pages, by their address.
    alert: str = ""  # A warning, above everything else.


def plotted(
    caption: str, draw: Callable[..., object], size: tuple[float, float] = (4.0, 3.0)
) -> Picture:
    """The picture that ``draw(ax=...)`` makes, whatever style the user's session has."""
    return Picture(caption, _data_address("image/svg+xml", _svg(draw, size)))


def _svg(draw: Callable[..., object], size: tuple[float, float]) -> io.BytesIO:
    content = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure(size, layout="constrained")
        draw(ax=figure.subplots())
        figure.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return content


def photo(caption: str, pixels: np.ndarray) -> Picture:
    content, is_small = io.BytesIO(), len(pixels) < _SMALLEST_JPEG
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image.save(content, kind := "png" if is_small else "jpeg", quality=80)
    return Picture(caption, _data_address(f"image/{kind}", content), is_blocky=is_small)


def render(title: str, verdict: Sequence[Line | str], sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dre_jax.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["pieces"] = _PIECES.findall
    template = environment.get_template("page.html")
    return template.render(title=title, verdict=verdict, sections=sections)


def _data_address(kind: str, content: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.getvalue()).decode()}"

"""A report's outline, which the templates fill in, and which the page and the terminal show.

The templates hold plain text. Only `page.html` makes HTML of it, and escapes it.
"""

import base64
import functools
import io
import math
import numbers
import re
import shlex
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from dre_jax import terminal
from dre_jax.apps.report import charts, plots
from dre_jax.errors import abbreviated, counted
from dre_jax.files import write_text
from dre_jax.terminal import printable

_SMALLEST_JPEG = 64
# Text stays text in the SVG, so the browser finds a font for any script.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "dre_jax", "font.size": 9}
_INCHES = {"plots": (4.0, 3.0), "small": (3.0, 2.2), "wide": (5.2, 4.0)}
_PIECES = re.compile(r"[^/_]+[/_]*|[/_]+")  # Where a file's name may be broken.


class Line(NamedTuple):
    """A paragraph. Those of a verdict have a label."""

    label: str
    text: str


class Table(NamedTuple):
    header: Sequence[str]
    rows: list[Sequence[str]]
    marked: list[int]  # The rows to stress.
    summary: str = ""  # If set, the page folds the table away behind this line.


class Picture(NamedTuple):
    caption: str
    source: str  # A data: address.
    kind: str = ""  # The reader can choose to see only one kind.
    is_blocky: bool = False


@dataclass
class Section:
    title: str = ""
    layout: str = "plots"  # A class of the style sheet: plots, wide, small, photos, pairs or maps.
    lines: list[Line] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)


class Outline:
    """Its first section is the verdict. Each method adds to the last section."""

    def __init__(self, template: str, draws: bool = True, **values: Any) -> None:
        self.sections = [Section()]
        self._draws = draws
        _environment().get_template(template).render(out=self, **values)

    def section(self, title: str, layout: str = "plots") -> None:
        self.sections.append(Section(title, layout))

    def say(self, label: str = "", *, caller: Callable[[], str]) -> str:
        """The body of a call block, with its white space closed up. An empty one is left out."""
        text = " ".join(caller().split())
        if text:
            self.sections[-1].lines.append(Line(label, text))
        return ""

    def table(self, *header: str, summary: str = "") -> None:
        self.sections[-1].tables.append(Table(header, [], [], summary))

    def row(self, *cells: Any, is_marked: bool = False) -> None:
        table = self.sections[-1].tables[-1]
        table.marked.extend([len(table.rows)] * is_marked)
        table.rows.append([*map(str, cells)])

    def link(self, address: str, name: str) -> None:
        self.sections[-1].links[address] = name

    def plot(self, caption: str, draw: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        if self._draws:
            content = _svg(
                functools.partial(draw, *arguments, **options), _INCHES[self.sections[-1].layout]
            )
            self.sections[-1].pictures.append(Picture(caption, _address("svg+xml", content)))

    def photo(self, caption: str, *images: np.ndarray, kind: str = "") -> None:
        """Several stand side by side."""
        gap = np.full_like(images[0][:, : max(1, images[0].shape[1] // 32)], 255)
        pixels = np.hstack([part for image in images for part in (gap, image)][1:])
        is_small = len(pixels) < _SMALLEST_JPEG
        encoding = "png" if is_small else "jpeg"
        content = io.BytesIO()
        Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(
            content, encoding, quality=80
        )
        self.sections[-1].pictures.append(
            Picture(str(caption), _address(encoding, content), kind, is_small)
        )

    def write(self, path: Path, title: str) -> None:
        """One self-contained page."""
        verdict, *sections = self.sections
        write_text(
            path,
            _environment()
            .get_template("page.html")
            .render(title=title, verdict=verdict.lines, sections=sections),
        )

    def show(self, sections: slice = slice(None)) -> None:
        """In the terminal, without pictures and folded tables."""
        for section in self.sections[sections]:
            terminal.say(f"\n{section.title}" if section.title else "")
            for table in (table for table in section.tables if not table.summary):
                rows = [
                    ["* " * (at in table.marked) + row[0], *row[1:]]
                    for at, row in enumerate(table.rows)
                ]
                terminal.show_table(
                    table.header, [[c.replace("\u2060", "") for c in row] for row in rows]
                )
            for label, text in section.lines:
                terminal.say(f"{label}: {text}" if label else text)


def number(value: Any, form: str = ",", scale: float = 1) -> str:
    return f"{scale * value:{form}}" if isinstance(value, numbers.Real) else "–"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dre_jax.apps.report"),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.ChainableUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        extensions=["jinja2.ext.do", "jinja2.ext.loopcontrols"],
        line_statement_prefix="%%",
    )
    environment.filters |= {
        "n": number,
        "pct": lambda share, form=".2f": number(share, form, 100),
        "pieces": _PIECES.findall,
        "few": abbreviated,
        "counted": counted,
        "quoted": lambda path: shlex.quote(str(path)),
    }
    environment.globals |= {"math": math, "np": np, "zip": zip, "plots": plots, "charts": charts}
    return environment


def _svg(draw: Callable[..., object], size: tuple[float, float]) -> io.BytesIO:
    content = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure(size, layout="constrained")
        draw(ax=figure.subplots())
        figure.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return content


def _address(kind: str, content: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"

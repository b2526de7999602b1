"""A published network as a backbone: its family and layout, where it is cut, and its weights."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from dre_jax.config.schema import ModelConfig
from dre_jax.data.transforms.preprocess import Preprocessing
from dre_jax.errors import UserError, abbreviated
from dre_jax.models.network import Network, Trunk, Variables
from dre_jax.models.pretrained.class_token import ClassToken, Context
from dre_jax.models.pretrained.family import HEAD, Family, Pixels
from dre_jax.models.pretrained.hub import Files
from dre_jax.models.pretrained.resnet import RESNET
from dre_jax.models.pretrained.transformer import TRANSFORMER, packing

FAMILIES: Mapping[str, Family] = {"transformer": TRANSFORMER, "resnet": RESNET}
_SUPPORTED = (
    "DINOv2 without registers or SwiGLU (facebook/dinov2-small, -base, -large), ViT "
    "(google/vit-base-patch16-224), SigLIP of a fixed size (google/siglip2-base-patch16-224), "
    "and timm's resnet18, 34, 50, 101 and 152 (timm/resnet50.a1_in1k)"
)


class Pretrained(NamedTuple):
    """Plain data, as a model file stores it."""

    name: str
    revision: str
    family: str
    layout: dict[str, Any]
    depth: int  # How many of the last blocks belong to the members.
    trunk_precision: str = "float32"
    tokens: str = "all"  # Those of a transformer that the members compute.

    def module(
        self, size: tuple[int, ...] = (), parts: range = range(0), classes: int | None = None
    ) -> Any:
        return FAMILIES[self.family].module(size, parts, classes, **self.layout)

    @property
    def blocks(self) -> int:
        return self.module().blocks

    def network(
        self, preprocess: Preprocessing, classes: int, trunk: Variables, is_exact: bool = False
    ) -> Network:
        size = preprocess.image_shape[:2]
        end = self.blocks + 2
        # With heads alone, the pooling is shared too.
        cut = end - 1 - self.depth if self.depth else end
        reading = (preprocess.image_shape, preprocess.mean, preprocess.std)
        is_packed = self.family == "transformer" and self.trunk_precision == "int16"
        pack = packing(self.module()) if is_packed else None
        rounding = "blocks in 16 bits" if pack else is_exact
        top = self.module(size, range(cut, end), classes)
        shared = self.module(size, range(cut))
        head_parts: tuple[int, ...] = ()
        if self.tokens == "class":
            top = ClassToken(size, range(0), classes, **self.layout)
            shared = Context(size, range(0), None, **self.layout)
            head_parts = top.head_parts
        identity = ascii((self.revision, self.layout, head_parts or self.depth, reading, rounding))
        return Network(
            top, preprocess, classes, Trunk(shared, trunk, identity, pack), head_parts=head_parts
        )


def configured(model: ModelConfig) -> Pretrained:
    """Of a config that leaves nothing of it open."""
    depth = 1 if model.tokens == "class" else model.depth
    published = describe(Files(str(model.pretrained), str(model.revision)), depth)
    return published._replace(trunk_precision=str(model.trunk_precision), tokens=str(model.tokens))


def describe(files: Files, depth: int) -> Pretrained:
    with _understood(files):
        config = files.json("config.json")
        layouts = {name: family.layout(config) for name, family in FAMILIES.items()}
    known = [Pretrained(*files, name, layout, depth) for name, layout in layouts.items() if layout]
    if not known:
        kind = config.get("model_type") or config.get("architecture") or "unnamed"
        raise UserError(
            f"{files.name} is a network of a kind ({kind}) that model.pretrained cannot read. It "
            f"reads {_SUPPORTED}."
        )
    if depth > known[0].blocks:
        raise UserError(f"model.depth is {depth}, but {files.name} has {known[0].blocks} blocks.")
    return known[0]


def published_preprocessing(backbone: Pretrained) -> Pixels:
    with _understood(files := Files(backbone.name, backbone.revision)):
        return FAMILIES[backbone.family].pixels(files.json)


def check_side(backbone: Pretrained, side: int) -> None:
    step = backbone.module().side_step
    if side % step:
        raise UserError(
            f"{backbone.name} reads patches of {step} pixels, so data.image_size and any "
            f"data.image_width must be a multiple of that, "
            f"such as {step * (side // step + 1)}; got {side}."
        )


def load_network(
    backbone: Pretrained, preprocess: Preprocessing, classes: int, *, is_exact: bool = False
) -> Network:
    """Unless ``is_exact``, matrices are rounded to float16, which halves the model file."""
    with _understood(files := Files(backbone.name, backbone.revision)):
        convert = FAMILIES[backbone.family].parameters
        size = preprocess.image_shape[:2]
        arrays = convert(files.tensors(), backbone.module(size))
    for path, array in arrays.items():
        kept = array if is_exact or array.ndim < 2 else array.astype(np.float16)
        arrays[path] = np.ascontiguousarray(kept, np.float32)

    def filled(network: Network) -> Variables:
        shapes = network.shapes.params
        head = {p: np.zeros(s.shape, s.dtype) for p, s in shapes.items() if p.startswith(HEAD)}
        known: dict[str, Any] = arrays | head
        unlike = [p for p in shapes if np.shape(known.get(p, ())) != shapes[p].shape]
        if unlike:
            raise UserError(
                f"The weights of {files.name} do not fit its config.json: {abbreviated(unlike, 3)}."
            )
        return Variables({path: known[path] for path in shapes}, {})

    bare = backbone.network(preprocess, classes, Variables({}, {})).trunk
    assert bare is not None
    trunk = filled(Network(bare.module, preprocess, classes))
    network = backbone.network(preprocess, classes, trunk, is_exact)
    return dataclasses.replace(network, pretrained=filled(network))


@contextmanager
def _understood(files: Files) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (KeyError, AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"The files of {files.name} are not as its makers' library saves them: {error!r}. "
            f"model.pretrained reads {_SUPPORTED}."
        ) from None

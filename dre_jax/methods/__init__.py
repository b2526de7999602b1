"""The training methods, and what a method of your own is made of. docs/own_code.md writes one."""

from dre_jax.methods.interface import Method, Phase, Setup
from dre_jax.methods.masks import edge_popup
from dre_jax.methods.pruning import dense, with_extras
from dre_jax.methods.table import Entry

__all__ = ["Entry", "Method", "Phase", "Setup", "dense", "edge_popup", "with_extras"]

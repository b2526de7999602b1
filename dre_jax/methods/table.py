"""The table of methods."""

from collections.abc import Mapping

from dre_jax.methods import edge_popup
from dre_jax.methods.dense import dense
from dre_jax.methods.interface import Entry

METHODS: Mapping[str, Entry] = {
    "dre": Entry(edge_popup.robust, lambda config: len(config.lams), trains_weights=False),
    "sne": Entry(edge_popup.plain, lambda config: 3, trains_weights=False),
    "edge_popup": Entry(edge_popup.plain, lambda config: 1, trains_weights=False),
    "dense": Entry(dense, lambda config: 1, trains_weights=True),
}

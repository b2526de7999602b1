"""When a run gets the preset ``auto`` or ``photos``. Programs rely on these rules."""

from collections.abc import Mapping
from typing import Any

from dre_jax import terminal
from dre_jax.config.fields import FIELDS, checked, differences
from dre_jax.config.loading import given_fields, read_config
from dre_jax.config.schema import Config

# Each of these asks for a method, or for the robust loss.
_CHOICES = ("method.name", "method.lams", "method.lam_schedule", "method.stop_gradient")
# Each of these says that the user has a network from scratch in mind.
_FROM_SCRATCH = (
    *(
        "model.",
        "method.",
        "data.image_size",
        "data.image_width",
        "data.channels",
        "data.mean",
        "data.std",
    ),
    *("augment.resized_crop", "train.optimizer", "train.learning_rate"),
)
_OF_ANY_NETWORK = (
    *("model.depth", "model.tokens", "model.revision", "model.trunk_precision"),
    *("method.members", "method.first_member", "method.robust_over", "method.balance"),
)
SMALLEST_PHOTO = 64


def recipe_fields(given: Mapping[str, Any], stored: Config | None = None) -> dict[str, Any]:
    """What the default recipe adds to the ``given`` fields: nothing, if they choose a method.

    ``stored`` is the run in the working folder. If it was begun without the recipe, it goes on so.
    """
    recipe = {name: value for name, value in given_fields("auto").items() if name not in given}
    listed = ", ".join(f"{name}={value}" for name, value in recipe.items())
    if not recipe:
        return {}
    if choice := next((name for name in _CHOICES if name in given), None):
        terminal.say(f"Recipe: the config sets {choice}, so it does not get the default's {listed}")
        return {}
    if stored and not differences(stored, read_config(given), ["training"]).keys() & recipe:
        return {}
    terminal.say(f"Recipe: the default, which sets {listed}")
    return recipe


def from_scratch_fields(given: Mapping[str, Any]) -> list[str]:
    """Those that keep photos from getting a pretrained network."""
    return [
        name for name in given if name.startswith(_FROM_SCRATCH) and name not in _OF_ANY_NETWORK
    ]


def photo_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """What a run on a pretrained network takes from the preset ``photos``.

    A config from `get_config` lists every field. If its optimiser is still the schema's, which
    would ruin the network, the fields at their defaults count as not given.
    """
    untouched = {name for name, value in given.items() if value == FIELDS[name].default}
    is_listing = untouched >= {"train.optimizer", "train.learning_rate"}
    taken = given.keys() - untouched if is_listing else given.keys()
    has_method = any(name in given for name in _CHOICES)
    recipe = {
        name: checked(name, value)
        for name, value in given_fields("photos").items()
        if name not in taken and not (has_method and name.startswith("method."))
    }
    if recipe:
        listed = ", ".join(f"{name}={value}" for name, value in recipe.items())
        terminal.say(f"Recipe: the default for photos, which sets {listed}")
    return recipe

"""When `fit` and ``dre-jax train`` use the preset ``auto``. Programs rely on this rule."""

from collections.abc import Mapping
from typing import Any

from dre_jax import terminal
from dre_jax.config.fields import differences
from dre_jax.config.loading import given_fields, read_config
from dre_jax.config.schema import Config

# Each of these asks for a method, or for the robust loss.
_CHOICES = ("method.name", "method.lams", "method.lam_schedule", "method.stop_gradient")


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

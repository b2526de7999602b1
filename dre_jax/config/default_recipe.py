"""When `fit` and ``dre-jax train`` use the preset ``auto``."""

from collections.abc import Mapping
from typing import Any

from dre_jax.config.fields import differences
from dre_jax.config.loading import given_fields, read_config
from dre_jax.config.schema import Config

# Each of these asks for a method, or for the robust loss.
_CHOICES = ("method.name", "method.lams", "method.lam_schedule", "method.stop_gradient")


def with_default_recipe(given: Mapping[str, Any], stored: Config | None = None) -> Config:
    """The config of the ``given`` fields, laid over the default recipe if they choose no method.

    ``stored`` is the run in the working folder. If it was begun without the recipe, as by an
    earlier release, it goes on without it.
    """
    plain, recipe = read_config(given), given_fields("auto")
    if given.keys() & _CHOICES or (stored and not differences(stored, plain).keys() & recipe):
        return plain
    return read_config(recipe, given)

"""Compiler settings that depend on the device."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

# XLA's CPU backend hands convolutions to YNNPACK, whose weight gradients run several times
# slower than Eigen's. This leaves it only matrix products and sums.
_CPU_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT,LIBRARY_FUSION_TYPE_REDUCE"
}


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def in_32_bits(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """With ``jax_enable_x64``, a run would draw other random numbers and miss our kernels."""

    @functools.wraps(function)
    def narrowed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.enable_x64(False):
            return function(*args, **kwargs)

    return narrowed


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def device_name() -> str:
    return jax.local_devices()[0].device_kind


@functools.cache
def cores() -> int:
    """How many CPU cores this process may use, by its affinity and any container's quota."""
    import joblib

    return joblib.cpu_count()


def is_out_of_memory(error: Exception) -> bool:
    return any(words in str(error) for words in ("RESOURCE_EXHAUSTED", "Out of memory"))


def tuned_jit(function: Callable[..., Any], for_cpu: bool, **jit_arguments: Any) -> Any:
    """`jax.jit` with our settings, which affect this function alone."""
    return jax.jit(function, compiler_options=_cpu_options() if for_cpu else None, **jit_arguments)


@functools.cache
def _cpu_options() -> dict[str, Any] | None:
    try:
        jax.jit(lambda: 0, compiler_options=_CPU_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:  # The option is experimental, so a JAX may lack it.
        return None
    return _CPU_OPTIONS

"""NumPy functions as XLA custom calls, through XLA's stable C interface (xla/ffi/api/c_api.h).

JAX's own callbacks would keep the step out of the persistent compilation cache.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import jax
import numpy as np

from dre_jax import xla
from dre_jax.cpu.compiling import works

_API_VERSION = (0, 1)
_METADATA_QUERY = 1
_INTERNAL_ERROR = 13
_DTYPES = {4: np.int32, 11: np.float32}
_handlers: list[Any] = []  # XLA holds bare pointers to them.


def _struct(**fields: Any) -> Any:
    header = [("struct_size", c_size_t), ("extension", c_void_p)]
    return type("Struct", (ctypes.Structure,), {"_fields_": [*header, *fields.items()]})


class _Extension(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("kind", c_int), ("next", c_void_p), ("metadata", c_void_p))


_Version = _struct(major=c_int, minor=c_int)
_Error = _struct(message=c_char_p, code=c_int)
_Api = _struct(
    version=_Version, internal=c_void_p, create_error=ctypes.CFUNCTYPE(c_void_p, POINTER(_Error))
)
_Buffer = _struct(dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64))
_Buffers = _struct(count=c_int64, kinds=c_void_p, items=POINTER(POINTER(_Buffer)))
_Frame = _struct(
    api=POINTER(_Api), context=c_void_p, stage=c_int, inputs=_Buffers, outputs=_Buffers
)


def custom_call(function: Callable[..., None]) -> Callable[..., Any]:
    """From ``function(*inputs, *outputs)``, which fills its outputs, to ``call(like, *inputs)``.

    ``like`` has the outputs' shapes and types. Under vmap the function runs once for each slice.
    """
    name = f"{function.__module__}.{function.__name__}"

    @ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))
    def handle(pointer: Any) -> int | None:
        frame = pointer.contents
        query = frame.extension and _Extension.from_address(frame.extension)
        if query and query.kind == _METADATA_QUERY:
            version = _Version.from_address(query.metadata + ctypes.sizeof(c_size_t))
            version.major, version.minor = _API_VERSION
            return None
        try:
            marker, *arrays = _arrays(frame.inputs) + _arrays(frame.outputs)
            for index in np.ndindex(marker.shape):
                function(*(array[*index, ...] for array in arrays))
        except BaseException as error:  # Nothing may be raised through C.
            message = f"{name}: {error!r}".encode()
            report = _Error(ctypes.sizeof(_Error), None, message, _INTERNAL_ERROR)
            return frame.api.contents.create_error(report)
        return None

    # Registered before JAX's backend starts, a call that XLA refuses would keep it from starting.
    @functools.cache
    def register() -> None:
        jax.devices("cpu")
        _handlers.append(handle)
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handle), platform="cpu")

    def call(like: Any, *inputs: Any) -> Any:
        register()
        # The scalar takes on exactly the axes that vmap adds.
        return jax.ffi.ffi_call(name, like, vmap_method="broadcast_all")(np.int32(0), *inputs)

    return call


@functools.cache
def is_available() -> bool:
    """Whether we run on a CPU, with an XLA that accepts these calls."""

    def probe(value: np.ndarray, out: np.ndarray) -> None:
        out[...] = value

    one = np.ones(1, np.float32)
    call = functools.partial(custom_call(probe), jax.ShapeDtypeStruct(one.shape, one.dtype))
    return xla.on_cpu() and works(
        lambda: jax.jit(call).lower(one).compile(), "XLA's call interface"
    )


def _arrays(buffers: Any) -> list[np.ndarray]:
    def view(buffer: Any) -> np.ndarray:
        shape = buffer.dims[: buffer.rank]
        dtype = np.dtype(_DTYPES[buffer.dtype])
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(buffer.data)
        return np.frombuffer(memoryview(memory), dtype).reshape(shape)

    return [view(buffers.items[index].contents) for index in range(buffers.count)]

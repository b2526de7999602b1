"""What prepares for a card, and needs none."""

import sys
import time
from subprocess import Popen

import jax
import jax.numpy as jnp
from numpy.testing import assert_array_equal

from benchmarks.borrowed.__main__ import outcome
from benchmarks.traffic import kernels
from dre_jax.models import layers

PROGRAM = """
%body (p: (f32[8])) -> (f32[8]) {
  %p = (f32[8]{0}) parameter(0)
  %x = f32[8]{0} get-tuple-element(%p), index=0
  %twice = f32[8]{0} fusion(%x, %x), kind=kLoop, calls=%unseen
  ROOT %t = (f32[8]{0}) tuple(%twice)
}

ENTRY %main (a: bf16[2,4]) -> (f32[8]) {
  %a = bf16[2,4]{1,0} parameter(0)
  %b = (f32[8]{0}, pred[]) custom-call(%a), custom_call_target="conv"
  ROOT %w = (f32[8]{0}) while(%b), body=%body, backend_config={"known_trip_count":{"n":"3"}}
}
"""


def test_kernels_are_counted_with_their_operands_and_once_a_trip():
    assert [kernel.bytes for kernel in kernels(PROGRAM)] == [16 + 32 + 1, 64, 64, 64]


def test_a_stage_that_fails_or_overruns_is_reported_and_ended():
    def run(code, seconds):
        process = Popen([sys.executable, "-c", code], start_new_session=True)
        return outcome([process], time.monotonic() + seconds), process.poll()

    assert run("raise SystemExit(3)", 60) == ("FAILED with status 3", 3)
    assert run("import time; time.sleep(60)", 0) == ("stopped at its time limit", -15)


def test_attention_falls_back_where_cudnn_refuses(monkeypatch):
    x = jax.random.normal(jax.random.key(0), (1, 3, 2, 5), jnp.bfloat16)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_array_equal(layers.attention(x, x, x), jax.nn.dot_product_attention(x, x, x))

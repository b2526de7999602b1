"""One way of taking the step, living in a process of its own."""

import functools
import os
import resource
import time

from benchmarks.measure import own_process, seconds
from dre_jax.cli.tuning import tune_for_training


class Contender:
    """``settings`` are config fields for ours, and the arguments of `Baseline` for PyTorch."""

    def __init__(self, is_ours, model, batch_size, settings, cache):
        self._process = own_process()
        self._first, self._steps = self._ask(_start, is_ours, model, batch_size, settings, cache)

    def compile_seconds(self, step_seconds):
        """How much longer the first dispatch took than a later one."""
        return max(self._first - self._steps * step_seconds, 0)

    def step_seconds(self):
        return self._ask(_step_seconds)

    def working_bytes(self):
        """What our compiled step needs besides its arguments and results."""
        return self._ask(_working_bytes)

    def finish(self):
        """End the process, and return the most bytes that it held on its device."""
        with self._process:
            return self._ask(_peak_bytes)

    def _ask(self, *job):
        return self._process.submit(*job).result()


_own = {}


def _start(is_ours, model, batch_size, settings, cache):
    os.environ |= {"XDG_CACHE_HOME": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
    tune_for_training()  # As the command does. Keeping freed memory speeds up PyTorch too.
    from benchmarks.our_step import Ours, setup
    from dre_jax import xla

    trainer, state = setup(model, batch_size, settings if is_ours else ())
    _own["steps"], started = trainer.steps_per_dispatch, time.perf_counter()
    if is_ours:
        _own["ours"] = Ours(trainer, state)
        _own["train"] = _own["ours"].train
    else:
        from benchmarks.torch_baseline import Baseline

        baseline = Baseline(trainer.config, state, "cpu" if xla.on_cpu() else "cuda", **settings)
        split, started = trainer.data.train, time.perf_counter()
        _own["train"] = functools.partial(baseline.train, split.images(), split.labels)
    _own["train"](_own["steps"])
    return time.perf_counter() - started, _own["steps"]


def _step_seconds():
    return seconds(lambda: _own["train"](_own["steps"])) / _own["steps"]


def _working_bytes():
    return _own["ours"].compiled().memory_analysis().temp_size_in_bytes


def _peak_bytes():
    import jax

    if jax.default_backend() == "cpu":
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if "ours" in _own:
        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
    import torch

    return torch.cuda.max_memory_allocated()

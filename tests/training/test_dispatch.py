import chex
import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dre_jax.errors import TrainingError
from dre_jax.training import dispatch
from dre_jax.training import dispatch as hardware
from dre_jax.training import trainer as trainer_module
from dre_jax.training.mesh import DeviceMesh
from tests.helpers import Perceptron, noise, trained, trainer


@given(st.integers(1, 200), st.integers(1, 20), st.integers(1, 16), st.integers(0, 200))
def test_dispatches_cover_the_rest_of_the_epoch_and_group_only_whole_batches(
    examples, batch_size, steps, first
):
    batches = range(0, examples, batch_size)
    groups = dispatch.dispatches(first % len(batches), examples, batch_size, steps)
    assert [at for group in groups for at in group] == list(range(len(batches)))[
        first % len(batches) :
    ]
    assert all(len(g) == 1 or (len(g) == steps and g.stop * batch_size <= examples) for g in groups)


@pytest.mark.parametrize(
    ("free", "fastest", "chunk"),
    [(1000, 12, 12), (70, 12, 6), (65, 12, 4), (1, 12, 1), (1000, 3, 3), (1000, 1, 1)],
)
def test_the_chunk_is_the_largest_that_fits_unless_a_smaller_is_faster(free, fastest, chunk):
    def try_size(size):
        return dispatch.Trial(10 * size, lambda: size * (1 + abs(size - fastest)))

    assert dispatch.choose_chunk([12, 6, 4, 3, 2, 1], try_size, free) == chunk


def test_a_chunk_that_runs_out_of_memory_while_it_compiles_does_not_fit():
    def try_size(size):
        if size > 2:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return dispatch.Trial(0, lambda: 1)

    assert dispatch.choose_chunk([4, 2, 1], try_size, 100) == 2


def test_running_out_of_memory_names_the_setting():
    def step(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: while trying to allocate 9 GiB")

    own = trainer({"train.member_chunk": 3})
    own.__dict__["step"] = step
    with pytest.raises(TrainingError, match=r"out of memory. Set train.member_chunk=1"):
        trained(own)


@pytest.mark.slow
def test_the_choices_for_an_accelerator_train_like_single_steps_of_single_members(monkeypatch):
    def result(settings):
        settings |= {"train.epochs": 1, "augment.pad": 1}
        own, records = trainer(settings, data=noise(43)), []
        return own, trained(own, epoch_done=records.append), records

    monkeypatch.setenv("DRE_CPU_KERNELS", "0")
    _, *expected = result({})
    monkeypatch.setattr(DeviceMesh, "is_cpu", False)
    monkeypatch.setattr(hardware, "memory", lambda: (1e9, 1e9))
    own, state, records = result({})
    assert own.steps_per_dispatch == 5
    chex.assert_trees_all_close(state, expected[0], rtol=1e-4, atol=1e-5)
    chex.assert_trees_all_close(records[0]["members"], expected[1][0]["members"], rtol=1e-4)


@pytest.mark.parametrize("module", [None, Perceptron()])
@pytest.mark.parametrize(("together", "chunk"), [(2.9, 3), (3.1, 1)])
def test_on_an_accelerator_timing_decides_if_members_run_together(
    monkeypatch, module, together, chunk
):
    def trial(self, state, size):
        return dispatch.Trial(0, lambda: together if size == 3 else 1)

    monkeypatch.setattr(DeviceMesh, "is_cpu", False)
    monkeypatch.setattr(hardware, "memory", lambda: (1e9, 1e9))
    monkeypatch.setattr(trainer_module.Trainer, "trial", trial)
    own = trainer({"model.width": 2}, module=module)
    assert own.member_chunk(own.initial_state()) == chunk

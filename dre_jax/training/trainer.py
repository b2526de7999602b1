"""What one run trains with: its algorithm, data and devices, and what follows from them."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from dre_jax.config.schema import Resolved
from dre_jax.core import masking
from dre_jax.core.algorithm import Algorithm, Losses, State, ensemble_algorithm
from dre_jax.core.draws import Stream, fold_in
from dre_jax.core.leaves import Arrays, Structure, take
from dre_jax.core.masks import joint_search
from dre_jax.data.dataset import Split, TrainingData
from dre_jax.data.slices import coarse_looks
from dre_jax.methods.interface import Method, Phase, Setup, learning_rate_schedule, with_group
from dre_jax.methods.table import member_lams, method_entry
from dre_jax.models.adapters import OwnModule
from dre_jax.models.network import Network, Variables
from dre_jax.models.pretrained.family import HEAD
from dre_jax.optional import cpu_kernels
from dre_jax.training import batch_norm, dispatch
from dre_jax.training.batches import Feeder, encoded, is_resident, make_feeder, with_class_weights
from dre_jax.training.dispatch import Timetable
from dre_jax.training.heads import Probe, member_probes, pretrained_features, with_heads
from dre_jax.training.mesh import TOTAL_NAMES, TOTALS, DeviceMesh
from dre_jax.training.slicing import Slices
from dre_jax.training.step import (
    Batch,
    ExampleLoss,
    classifier_losses,
    compiled_step,
    named_optimizer,
)

_MOST_PROBED = 10_000  # Unless the heads are all that is trained.


# An optimiser, or what makes one for a run of so many steps.
OwnOptimizer: TypeAlias = (
    optax.GradientTransformation | Callable[[int], optax.GradientTransformation]
)


CODE_FIELDS = ("model.name", "train.optimizer", "train.loss")  # That `OwnCode` stands in for.


class OwnCode(NamedTuple):
    """What a user hands to `fit` as code."""

    module: OwnModule | None = None
    optimizer: OwnOptimizer | None = None
    loss: ExampleLoss | None = None


@dataclass(frozen=True, eq=False)
class Trainer:
    config: Resolved
    data: TrainingData
    network: Network
    devices: Sequence[Any]
    code: OwnCode = OwnCode()
    # Gives probabilities (examples, classes) to learn in place of the training labels.
    soft_targets: Callable[[], np.ndarray] | None = None

    @functools.cached_property
    def method(self) -> Method:
        settings = self.config.method
        train = self.config.train
        phase = Phase(train.epochs, learning_rate_schedule(train.schedule, train.learning_rate))
        steps = self._timetable((phase,)).steps
        search = (self._cpu and self._cpu.threshold_search()) or joint_search
        lams = member_lams(settings)
        examples = len(self.data.train)
        setup = Setup(
            settings,
            lams,
            self.network,
            phase,
            steps,
            examples,
            search,
            self._units,
            len(self.data.targets),
        )
        entry = method_entry(settings)
        return ((self.network.pretrained and entry.adapt) or entry.build)(setup)

    @functools.cached_property
    def timetable(self) -> Timetable:
        return self._timetable(self.method.phases)

    @functools.cached_property
    def mesh(self) -> DeviceMesh:
        return DeviceMesh.of(
            1 if self.method.couples_members else self.timetable.fewest_members, self.devices
        )

    @property
    def precision(self) -> str:
        return dispatch.precision_used(self.config.train.precision, self.devices[0])

    @functools.cached_property
    def optimizer(self) -> optax.GradientTransformation:
        given = self.code.optimizer
        train = self.config.train
        if given is None:
            return named_optimizer(
                train.optimizer,
                train.momentum,
                train.nesterov,
                train.weight_decay,
                self.network.pretrained is not None,
            )
        return given(train.epochs * self.timetable.steps_per_epoch) if callable(given) else given

    def algorithm(self, ids: Any, offsets: Callable[[Batch], Array] | None = None) -> Algorithm:
        # The compiler could not split the CPU's kernels along the data axis.
        cpu = self._cpu if self.mesh.data_devices == 1 else None
        losses = classifier_losses(
            self.network,
            self.data.targets,
            self.code.loss,
            self.config.augment,
            self.config.train.label_smoothing,
            dispatch.compute_dtype(self.config.train.precision, self.devices[0]),
            [
                self.method.layers,
                cpu and cpu.training_layers(self.precision == dispatch.ROUNDED_PRODUCTS),
            ],
            self.mesh,
            offsets,
        )
        rule = self.method.rule
        return ensemble_algorithm(
            losses, self.optimizer, rule, ids, with_key=True, member_batches=True
        )

    @functools.cached_property
    def step(self) -> Any:
        def key() -> Array:
            return fold_in(jax.random.key(self.config.seed), Stream.STEP)

        structure = Structure.of(self.network.shapes.params)
        is_tuned = self.mesh.is_cpu and self.network.has_convolutions
        algorithm = self.algorithm(
            self._ids, self.slices.offsets if self.slices and self.is_sliced else None
        )
        return compiled_step(algorithm, structure, key, self.mesh, is_tuned)

    def init(self, ids: Any) -> State:
        key = jax.random.key(self.config.seed)
        state = self.algorithm(ids).init(key, *self.network.init(fold_in(key, Stream.FROZEN)))
        totals = dict.fromkeys(TOTAL_NAMES, jnp.zeros(len(ids), jnp.float32))
        return state._replace(members=with_group(state.members, TOTALS, totals))

    @property
    def state_shapes(self) -> State:
        return jax.eval_shape(self.init, self._ids)

    def initial_state(self, heads_of: State | None = None) -> State:
        """On the host. It is made a member at a time, since all may not fit on one device."""
        init = jax.jit(self.init)
        states = (jax.device_get(init(ids)) for ids in self._ids[:, None])
        first = next(states)
        members = [first.members, *(state.members for state in states)]
        state = first._replace(members=jax.tree.map(lambda *x: np.concatenate(x), *members))
        if self.network.pretrained is None:
            return state
        if heads_of:
            heads = {p: a for p, a in heads_of.members.trained.items() if p.startswith(HEAD)}
            return state._replace(
                members=state.members._replace(trained=state.members.trained | heads)
            )
        return with_heads(state, self.probes)

    @functools.cached_property
    def probes(self) -> list[Probe]:
        """Where the members' heads start, on a pretrained network."""
        count = len(self.data.train)
        is_alone = self.config.model.depth == 0
        folds = self.data.folds
        rows = np.arange(0, count, 1 if is_alone else math.ceil(count / _MOST_PROBED))
        return member_probes(
            self.head_inputs("train")[rows],
            self.network.head_parts,
            self.train_split.take(rows),
            None if folds is None else folds[rows],
            self.config.method.members,
            self.data.targets,
            self.slices and [each.take(rows) for each in self.slices.train],
        )

    @functools.cached_property
    def slices(self) -> Slices | None:
        def views(name: str) -> list[np.ndarray]:
            looks = coarse_looks(getattr(self.data, name))
            return [self.features(name), looks] if self.network.pretrained else [looks]

        is_sliced = self.config.method.robust_over != "examples"
        return Slices.of(self.data, self.config.method, views) if is_sliced else None

    def features(self, name: str) -> np.ndarray:
        """The pretrained network's, of a split by its name."""
        return self.head_inputs(name)[:, : self.network.feature_width]

    @functools.cached_property
    def head_inputs(self) -> Callable[[str], np.ndarray]:
        whole = replace(self.network, head_parts=()) if self.network.head_parts else self.network
        return functools.cache(lambda name: pretrained_features(whole, getattr(self.inputs, name)))

    def with_new_optimizer(self, state: State) -> State:
        fresh = jax.jit(jax.vmap(self.optimizer.init))(
            state.structure.for_optimizer(state.members.trained)
        )
        return state._replace(members=state.members._replace(optimizer_state=fresh))

    @functools.cached_property
    def inputs(self) -> TrainingData:
        """The data as the members read it."""
        return encoded(self.data, self.network, self.config.data)

    @functools.cached_property
    def train_split(self) -> Split:
        weights = self.config.train.class_weights
        return with_class_weights(self.inputs.train, weights, self.data.targets)

    @functools.cached_property
    def feeder(self) -> Feeder:
        labels = self.soft_targets() if self.soft_targets else self.train_split.label_columns.T
        return make_feeder(replace(self.train_split, labels=labels), self.mesh)

    @property
    def steps_per_dispatch(self) -> int:
        whole_batches = self.timetable.examples // self.timetable.batch_size
        # On a CPU, convolution gradients inside a compiled loop are very slow.
        if self.mesh.is_cpu or not is_resident(self.train_split):
            return 1
        return dispatch.steps_per_dispatch(whole_batches)

    @property
    def chunk_sizes(self) -> list[int]:
        """How many members a device could train at once, from the most down."""
        most = self.timetable.fewest_members // self.mesh.member_devices
        return [size for size in range(most, 0, -1) if most % size == 0]

    def member_chunk(self, state: State) -> int:
        """How many members each device trains at once."""
        if self.method.couples_members:
            return self.chunk_sizes[0]
        memory = dispatch.memory()
        if self.config.train.member_chunk or self.mesh.is_cpu or memory is None:
            return min(self.config.train.member_chunk or 1, self.chunk_sizes[0])
        # Beside its share of the members, a device holds a snapshot of them all.
        held = _bytes(state.frozen) + _bytes(state.members) * (1 + 1 / self.mesh.member_devices)
        held += len(self.train_split) * self.train_split.image_bytes * is_resident(self.train_split)
        trial = functools.partial(self.trial, state)
        return dispatch.choose_chunk(self.chunk_sizes, trial, memory[1] - held)

    def trial(self, state: State, size: int) -> dispatch.Trial:
        """A run's first dispatch for ``size`` members a device, on a copy of the state."""
        table = self.timetable
        slots = np.arange(size * self.mesh.member_devices)
        first = dispatch.dispatches(0, table.examples, table.batch_size, self.steps_per_dispatch)[0]
        orders = np.tile(np.arange(table.examples, dtype=np.int32), (len(slots), 1))
        return dispatch.trial(
            self.step,
            self.mesh.replicate(state.frozen),
            self.mesh.spread_members(take(state.members, slots)),
            next(self.feeder([dispatch.rows(orders, first, table.batch_size)])),
            table.clock(0, len(first)),
        )

    def variables(self, state: State) -> list[Variables]:
        """Each member as it predicts."""
        frozen, members = jax.device_put((state.frozen, state.members))
        return [self.member_variables(frozen, members, slot) for slot in range(len(members.id))]

    @functools.cached_property
    def member_variables(self) -> Any:
        def member_variables(frozen: Arrays, members: Any, slot: Array) -> Variables:
            member = take(members, slot)
            params = frozen | self.method.rule.weights(frozen, member, None)
            return Variables(params, member.model_state)

        return jax.jit(member_variables)

    def final_variables(self, state: State) -> list[Variables]:
        members = self.variables(state)
        train = self.config.train
        # In mid-run, BatchNorm's running statistics lag behind masks that still move fast.
        is_stopped = state.step < self.timetable.steps
        is_wanted = self.config.augment.mixup or self.method.averages_weights or is_stopped
        if is_wanted and self.network.shapes.batch_stats:
            members = batch_norm.recomputed(
                self.network, members, self.train_split, train.batch_size, self.config.seed
            )
        return jax.device_get(members)

    @property
    def is_sliced(self) -> bool:
        """A teacher's targets are balanced already."""
        return self.config.method.robust_over != "examples" and self.soft_targets is None

    def _units(self, losses: Losses, batch: Batch) -> tuple[Array, Array | None]:
        """The method is built while the run is planned, and finding slices must wait till later."""
        return (self.slices.units if self.slices and self.is_sliced else masking.examples)(
            losses, batch
        )

    @property
    def _ids(self) -> np.ndarray:
        return self.config.method.first_member + np.arange(
            self.config.method.members, dtype=np.int32
        )

    @property
    def _cpu(self) -> Any:
        return cpu_kernels() if self.devices[0].platform == "cpu" else None

    def _timetable(self, phases: tuple[Phase, ...]) -> Timetable:
        train = self.config.train
        examples = self.data.member_examples
        if train.epoch_steps:
            examples = min(examples, train.epoch_steps * train.batch_size)
        return Timetable(phases, self.config.method.members, examples, train.batch_size)


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))

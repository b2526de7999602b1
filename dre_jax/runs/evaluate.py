"""`evaluate`: a finished run on new data, under shift, and on unknown classes."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dre_jax import metrics, terminal, xla
from dre_jax.arrays import to_numpy
from dre_jax.calibration.stage import HeldOut
from dre_jax.config.fields import ConfigLike, checked, updated
from dre_jax.config.schema import Config
from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.decoding.files import decode_files
from dre_jax.data.listing.examples import Example, Listing, of_class
from dre_jax.data.listing.folders import image_files
from dre_jax.data.loading import locate, locate_shift, materialised, name_of, read_dataset
from dre_jax.data.named.catalogue import is_named
from dre_jax.data.splitting.splits import subset
from dre_jax.data.transforms.shifts import SYNTHETIC, Shift, stored_shift, synthetic_shift
from dre_jax.errors import UserError, abbreviated, unknown_name
from dre_jax.files import PathLike, to_plain
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.model_file import Model
from dre_jax.models.adapters import OwnModule
from dre_jax.optional import reports
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.manifest import Manifest
from dre_jax.runs.metrics import Metrics, all_metrics, split_metrics
from dre_jax.runs.predictions import read_predictions
from dre_jax.runs.run_data import (
    manifest_of,
    own_test_split,
    read_labelled,
    read_options,
    reading_fields,
    unseen,
    with_groups,
)
from dre_jax.runs.scoring import answered
from dre_jax.runs.shift_metrics import open_set_metrics, shift_metrics

# Each gives a group of results.json, an entry's name in it, and the entry.
Job = Callable[[], tuple[str, str, Metrics]]


class Options(NamedTuple):
    data: Any = None
    shift: Any = None
    open_set: Any = None
    open_set_classes: Sequence[str] = ()
    test_size: int | None = None
    open_set_share: float | None = None


@xla.in_32_bits
def evaluate(
    run: PathLike | Ensemble,
    *,
    data: Any = None,
    config: ConfigLike = None,
    shift: PathLike | None = None,
    open_set: Any = None,
    open_set_classes: Sequence[str] = (),
    open_set_share: float | None = None,
    bins: int | None = None,
    test_size: int | None = None,
    data_dir: PathLike | None = None,
    skip_unreadable: bool = False,
    module: OwnModule | None = None,
) -> dict[str, Any]:
    """Evaluate a finished run. The metrics join its results.json and report, and are returned.

    Args:
        run: The run folder; or an ensemble, for which nothing is written.
        data: Labelled data, as in `fit`, in place of the run's test split.
        config: Fields such as ``data.label_column``, if ``data`` is not laid out like the run's.
        shift: ``synthetic``, ``cifar10_c``, ``cifar100_c``, or a folder in their layout.
        open_set: Data of classes that the model does not know.
        open_set_classes: Use only these classes of ``open_set``.
        open_set_share: Use this many unknown examples for each test example.
        bins: The ECE's bins, by default the run's.
        test_size: Use a stratified subset of this many examples of each set.
        data_dir: Where named sets live, by default where the run found them.
        skip_unreadable: Leave out unreadable images instead of stopping.
        module: The Flax module, if the run was trained on your own.
    """
    if isinstance(run, Ensemble) and data is None:
        if not run.results or shift or open_set is not None:
            raise UserError("An ensemble holds no images. Give data=, or its run's folder.")
        tests = {
            each.get("name"): {"evaluations": {"test": each["test"]}}
            for each in run.results.get("targets", [run.results])
        }
        return tests if len(tests) > 1 else tests.popitem()[1]
    folder = None if isinstance(run, Ensemble) else RunFolder.finished(run)
    changes = {
        "eval.bins": bins,
        "data.dir": data_dir,
        "data.skip_unreadable": skip_unreadable or None,
    }
    settings = updated(
        folder.read_config() if folder else Config(),
        reading_fields(config, data) | {k: v for k, v in changes.items() if v is not None},
    )
    if isinstance(open_set_classes, str):
        open_set_classes = [open_set_classes]
    if checked("data.test_size", test_size) == 0:
        raise UserError("test_size must be 1 or more.")
    options = Options(
        data,
        shift,
        open_set,
        open_set_classes,
        checked("data.test_size", test_size),
        open_set_share,
    )
    ensemble: Any = folder.read_model(module) if folder else run
    other = (
        None if data is None else OtherImages.read(folder, settings, ensemble, materialised(data))
    )
    if len(ensemble.targets) == 1:
        return record(Evaluation(folder, ensemble, settings, options, other))
    ensemble = ensemble.remembering()
    added = {}
    for at, target in enumerate(ensemble.targets):
        terminal.say(f"\nTarget: {target.name}")
        own = other and other._replace(dataset=other.dataset.of_target(at))
        if own and not own.dataset.whole:
            terminal.say("Note: the data does not give it.")
            continue
        part = RunFolder(folder.path, at) if folder else None
        added[target.name] = record(
            Evaluation(part, ensemble.target(target.name), settings, options, own)
        )
    return added


class OtherImages(NamedTuple):
    """Labelled images that a run never saw."""

    dataset: Dataset
    left_out: int

    @classmethod
    def read(
        cls, folder: RunFolder | None, config: Config, model: Model, data: Any
    ) -> "OtherImages":
        source = locate(data)
        whole = read_labelled(config, source, model)
        manifest = manifest_of(folder) if folder else Manifest({})
        new = whole.changed(lambda _, split: unseen(split, manifest, name_of(source)))
        return cls(with_groups(new, source), len(whole.labels) - len(new.labels))


def record(evaluation: "Evaluation") -> dict[str, Any]:
    folder = evaluation.folder
    report = reports()
    added = {}
    with folder.locked() if folder else contextlib.nullcontext():
        for job in evaluation.jobs():
            group, name, entry = job()
            added[group] = {name: to_plain(entry)}
            if folder:
                results = folder.read_results()
                results[group] = _with_entry(results.get(group, {}), name, added[group][name])
                folder.write_results(results)
            if report:
                report.show_evaluations({group: added[group]})
        if report and folder:
            report.write_report(folder, results, evaluation.ensemble.calibrator)
    return added


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    folder: Any  # A `RunFolder`, or None if ``other`` stands in for its test split.
    ensemble: Ensemble
    config: Config
    options: Options
    other: OtherImages | None = None  # From ``options.data``.

    def jobs(self) -> list[Job]:
        """Read and check all data first, and give the long work that remains."""
        options = self.options
        jobs = []
        if options.open_set_classes and options.open_set is None:
            raise UserError("--open-set-classes chooses classes of --open-set, which is not given.")
        if options.data is not None or (options.shift is None and options.open_set is None):
            jobs.append(self._on_data)
        if options.shift is not None:
            source = locate_shift(options.shift)
            jobs.append(functools.partial(self._on_shift, source, self._shift(source)))
        if options.open_set is not None:
            source = locate(options.open_set)
            jobs.append(functools.partial(self._on_open_set, source, self.unknown(source)))
        return list(jobs)

    def _on_data(self) -> tuple[str, str, Metrics]:
        bins = self.config.eval.bins
        held = self._known
        pooled = all_metrics(held.log_probs, held.labels, bins, intervals=True, groups=held.groups)
        entry = split_metrics(held, pooled, self.ensemble.decision, bins, self.ensemble.class_names)
        entry["reliability"] = metrics.reliability(held.probs, held.labels, bins=bins)
        name = "test" if self.options.data is None else name_of(locate(self.options.data))
        entry["class_names"] = self.ensemble.class_names
        entry |= {"bins": bins, "left_out": self.other.left_out if self.other else 0}
        return "evaluations", self._entry_name(name, on_data=False), self._marked(entry)

    def _on_shift(self, source: str, shift: Shift) -> tuple[str, str, Metrics]:
        answer = functools.partial(answered, self.ensemble, label="")
        bins = self.config.eval.bins
        entry = shift_metrics(answer, shift, self._known, bins)
        return "shift", self._entry_name(source), self._marked(entry)

    def _on_open_set(self, source: Any, unknown: Split) -> tuple[str, str, Metrics]:
        answers = answered(self.ensemble, unknown, "Unknown classes")
        chosen = self.options.open_set_classes
        name = name_of(source) + (f" ({', '.join(chosen)})" if chosen else "")
        entry = open_set_metrics(self.ensemble.detector, self._known, answers)
        return "open_set", self._entry_name(name), self._marked(entry, unknown)

    @functools.cached_property
    def _known(self) -> HeldOut:
        if self.options.data is not None:
            return answered(self.ensemble, self.test_split, "Testing")
        test = read_predictions(self.folder.predictions).test
        # The subset depends on the labels alone, so these are the rows of `test_split`.
        rows = self._at_most(Split.of(test.labels, test.labels)).rows
        return self.ensemble.decision.apply(test.take(rows))

    @functools.cached_property
    def test_split(self) -> Split:
        split = self.other.dataset.whole if self.other else own_test_split(self.folder, self.config)
        if not split:
            raise UserError("The run has no test split. Give test images with --data.")
        return self._at_most(split)

    def _shift(self, source: str) -> Shift:
        if source == SYNTHETIC:
            return synthetic_shift(self.test_split, self.config.seed)
        reading = read_options(self.config, self.ensemble)
        shift = stored_shift(source, reading, len(self.ensemble.class_names))
        sets = [e._replace(load=lambda load=e.load: self._at_most(load())) for e in shift.sets]  # type: ignore[misc]
        return shift._replace(sets=sets)

    def unknown(self, source: Any) -> Split:
        """The chosen classes of an open set."""
        dataset = _read_unknown(locate(source), self.config, self.ensemble)
        split = dataset.whole
        names = np.array(dataset.class_names)
        present = names[np.unique(split.labels)].tolist()
        for name in self.options.open_set_classes:
            if name not in present:
                raise unknown_name("open-set class", name, present)
        chosen = self.options.open_set_classes or present
        shared = [name for name in chosen if name in self.ensemble.class_names]
        if shared:
            terminal.say(
                f"Note: the model has classes named {abbreviated(shared)} too. They count as "
                "unknown; choose others with --open-set-classes."
            )
        share = self.options.open_set_share
        size = share and max(1, round(share * len(self._known.labels)))
        split = split.take(np.isin(names, chosen)[split.labels])
        split = unseen(
            split,
            self.folder.read_manifest() if self.folder else Manifest({}),
            name_of(locate(source)),
        )
        return self._at_most(split, size)

    def _at_most(self, split: Split, size: float | None = None) -> Split:
        size = size or self.options.test_size
        return subset(split, size and min(size, len(split)), "test", self.config.seed)

    def _entry_name(self, name: str, on_data: bool = True) -> str:
        """Evaluations that differ in any option get different names, and so none is lost."""
        if on_data and self.options.data is not None:
            name += f" on {name_of(locate(self.options.data))}"
        if self.options.test_size:
            name += f", test size {self.options.test_size}"
        if self.folder and self.config.eval.bins != self.folder.read_config().eval.bins:
            name += f", {self.config.eval.bins} bins"
        return name

    def _marked(self, entry: Metrics, *others: Split) -> Metrics:
        """With a digest of the images that were given for it."""
        given = [*([] if self.options.data is None else [self.test_split]), *others]
        return entry | {"fingerprint": fingerprint(given)} if given else entry


def fingerprint(splits: Sequence[Split]) -> str:
    parts = (part.tobytes() for each in splits for part in (each.digests(), each.labels))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _with_entry(entries: Metrics, name: str, entry: Metrics) -> Metrics:
    """The newest has the name. An earlier one of other images stays, under a number."""
    if name in entries and entries[name].get("fingerprint") != entry.get("fingerprint"):
        free = (f"{name}, earlier {number}" for number in itertools.count(1))
        entries = entries | {next(each for each in free if each not in entries): entries[name]}
    return entries | {name: entry}


def _read_unknown(source: Any, config: Config, model: Model) -> Dataset:
    """Unknown images need no labels, so any folder or sequence of them will do."""
    reading = replace(read_options(config, model, layout="folders"), targets=())
    if isinstance(source, str):
        if not is_named(source) and Path(source).is_dir():
            paths = list(image_files(source))
            if any(Path(path).parent == Path(source) for path in paths):
                examples = [Example(path, of_class("unknown")) for path in paths]
                return decode_files(source, Listing(examples), reading)
    elif not (isinstance(source, Mapping) or _is_pair(source)):
        source = (source, np.full(len(source), "unknown"))
    return read_dataset(source, reading)


def _is_pair(source: Any) -> bool:
    """Of images and labels, and not two images."""
    return (
        isinstance(source, tuple | list) and len(source) == 2 and _are_labels(to_numpy(source[1]))
    )


def _are_labels(values: np.ndarray) -> bool:
    return values.ndim == 1 or (values.ndim == 2 and (values.shape[1] == 1 or values.max() <= 1))

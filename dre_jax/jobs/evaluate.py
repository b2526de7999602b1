"""`evaluate`: a finished run on new data, under shift, and on unknown classes."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dre_jax import metrics, terminal, xla
from dre_jax.arrays import to_numpy
from dre_jax.calibration.held_out import HeldOut
from dre_jax.config.fields import checked, updated
from dre_jax.config.schema import Config
from dre_jax.data.dataset import Dataset, Split, TrainingData
from dre_jax.data.decoding.files import decode_files
from dre_jax.data.listing.files import Files
from dre_jax.data.listing.folders import image_files
from dre_jax.data.locating import locate, locate_shift, name_of
from dre_jax.data.named.catalogue import is_named
from dre_jax.data.reading import read_dataset
from dre_jax.data.splitting.splits import subset
from dre_jax.data.transforms.shifts import SYNTHETIC, Shift, stored_shift, synthetic_shift
from dre_jax.errors import UserError, abbreviated, unknown_name
from dre_jax.evaluation.assessment import Metrics, all_metrics, split_metrics
from dre_jax.evaluation.open_set import open_set_metrics
from dre_jax.evaluation.predictions import read_predictions
from dre_jax.evaluation.shift import shift_metrics
from dre_jax.files import PathLike, to_plain
from dre_jax.inference.ensemble import Ensemble
from dre_jax.jobs.other_data import labelled_split, request_for, unseen
from dre_jax.models.adapters import OwnModule
from dre_jax.report.console import show_evaluations
from dre_jax.runs.folder import OtherData, RunFolder
from dre_jax.runs.own_data import own_splits
from dre_jax.runs.report_file import write_report
from dre_jax.runs.scoring import answered

# Each gives a group of results.json, an entry's name in it, and the entry.
Job = Callable[[], tuple[str, str, Metrics]]


class Options(NamedTuple):
    data: Any = None
    shift: Any = None
    open_set: Any = None
    open_set_classes: Sequence[str] = ()
    test_size: int | None = None


@xla.in_32_bits
def evaluate(
    run: PathLike,
    *,
    data: Any = None,
    shift: PathLike | None = None,
    open_set: Any = None,
    open_set_classes: Sequence[str] = (),
    bins: int | None = None,
    test_size: int | None = None,
    data_dir: PathLike | None = None,
    skip_unreadable: bool = False,
    module: OwnModule | None = None,
) -> dict[str, Any]:
    """Evaluate a finished run. The metrics join its results.json and report, and are returned.

    Args:
        run: The run folder.
        data: Labelled data, as in `fit`, in place of the run's test split.
        shift: ``synthetic``, ``cifar10_c``, ``cifar100_c``, or a folder in their layout.
        open_set: Data of classes that the model does not know.
        open_set_classes: Use only these classes of ``open_set``.
        bins: The ECE's bins, by default the run's.
        test_size: Use a stratified subset of this many examples of each set.
        data_dir: Where named sets live, by default where the run found them.
        skip_unreadable: Leave out unreadable images instead of stopping.
        module: The Flax module, if the run was trained on your own.
    """
    folder = RunFolder.finished(run)
    changes = {
        "eval.bins": bins,
        "data.dir": data_dir,
        "data.skip_unreadable": skip_unreadable or None,
    }
    config = updated(folder.read_config(), {k: v for k, v in changes.items() if v is not None})
    if isinstance(open_set_classes, str):
        open_set_classes = [open_set_classes]
    if checked("data.test_size", test_size) == 0:
        raise UserError("test_size must be 1 or more.")
    options = Options(data, shift, open_set, open_set_classes, checked("data.test_size", test_size))
    return record_all(folder, folder.read_model(module), config, options)


def record_all(
    folder: RunFolder,
    ensemble: Ensemble,
    config: Config,
    options: Options,
    data: TrainingData | None = None,
) -> dict[str, Any]:
    """For each target. ``data`` is the run's, if it is still at hand."""
    if len(ensemble.targets) == 1:
        return record(Evaluation(folder, ensemble, config, options, data.test if data else None))
    ensemble, added = ensemble.remembering(), {}
    for at, (part, target) in enumerate(zip(folder.parts(), ensemble.targets, strict=True)):
        terminal.say(f"\nTarget: {target.name}")
        test = data.of_target(at).test if data else None
        added[target.name] = record(
            Evaluation(part, ensemble.target(target.name), config, options, test)
        )
    return added


def record(evaluation: "Evaluation") -> dict[str, Any]:
    folder = evaluation.folder
    with folder.locked():
        jobs, added = evaluation.jobs(), {}
        for job in jobs:
            group, name, entry = job()
            added[group] = {name: to_plain(entry)}
            results = folder.read_results()
            results[group] = _with_entry(results.get(group, {}), name, added[group][name])
            folder.write_results(results)
            show_evaluations({group: added[group]})
        write_report(folder, results, evaluation.ensemble.calibrator)
    return added


def requested_by(config: Config, results: Metrics) -> Options:
    """The evaluations that a config asks for after training, and that ``results`` lacks."""
    if not (config.eval.shift or config.eval.open_set):
        raise UserError("eval.after_training needs eval.shift or eval.open_set to name a set.")
    shift = config.eval.shift and locate_shift(config.eval.shift)
    open_set = config.eval.open_set and locate(config.eval.open_set)
    return Options(
        shift=None if shift in results.get("shift", {}) else shift,
        open_set=None if open_set in results.get("open_set", {}) else open_set,
    )


def check_available(config: Config, shape: tuple[int, ...], classes: int) -> None:
    """Find or download the sets that the config asks for, so that no mistake waits for training."""
    options, request = requested_by(config, {}), request_for(config, shape)
    if options.shift not in (None, SYNTHETIC):
        stored_shift(options.shift, request, classes)
    if options.open_set is not None:
        _read_unknown(options.open_set, config, shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    folder: RunFolder
    ensemble: Ensemble
    config: Config
    options: Options
    runs_test: Split | None = None  # If the run's test split is still at hand.

    def jobs(self) -> list[Job]:
        """Read and check all data first, and give the long work that remains."""
        options, jobs = self.options, []
        if options.open_set_classes and options.open_set is None:
            raise UserError("--open-set-classes chooses classes of --open-set, which is not given.")
        if options.data is not None:
            self.test_split  # noqa: B018 (it is read now, for its errors)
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
        bins, held = self.config.eval.bins, self._known
        pooled = all_metrics(held.log_probs, held.labels, bins, intervals=True, groups=held.groups)
        entry = split_metrics(held, pooled, self.ensemble.decision, bins)
        entry["reliability"] = metrics.reliability(held.probs, held.labels, bins=bins)._asdict()
        name = "test" if self.options.data is None else name_of(locate(self.options.data))
        entry["class_names"] = self.ensemble.class_names
        entry |= {"bins": bins, "left_out": 0 if self.options.data is None else self._tested[1]}
        return "evaluations", self._entry_name(name, on_data=False), self._marked(entry)

    def _on_shift(self, source: str, shift: Shift) -> tuple[str, str, Metrics]:
        answer, bins = functools.partial(answered, self.ensemble, label=""), self.config.eval.bins
        entry = shift_metrics(
            answer, shift, self._known, bins, bool(self.ensemble.decision.softening)
        )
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

    @property
    def test_split(self) -> Split:
        return self._tested[0]

    @functools.cached_property
    def _tested(self) -> tuple[Split, int]:
        """With the number of images that are left out."""
        if self.options.data is not None:
            split, left_out = labelled_split(
                self.folder,
                self.config,
                locate(self.options.data),
                self._shape,
                self.ensemble.specs[0],
            )
            return self._at_most(split), left_out
        try:
            test = self.runs_test or own_splits(self.folder, self.config).test
        except OtherData as error:
            raise UserError(
                f"{error} So the run's test split is not known. Give other test images with --data."
            ) from None
        if not test:
            raise UserError("The run has no test split. Give test images with --data.")
        return self._at_most(test), 0

    def _shift(self, source: str) -> Shift:
        if source == SYNTHETIC:
            return synthetic_shift(self.test_split, self.config.seed)
        request = request_for(self.config, self._shape)
        shift = stored_shift(source, request, len(self.ensemble.class_names))
        sets = [e._replace(load=lambda load=e.load: self._at_most(load())) for e in shift.sets]  # type: ignore[misc]
        return shift._replace(sets=sets)

    def unknown(self, source: Any) -> Split:
        """The chosen classes of an open set."""
        dataset = _read_unknown(locate(source), self.config, self._shape)
        split, names = dataset.whole, np.array(dataset.class_names)
        present = names[np.unique(split.labels)].tolist()
        for name in self.options.open_set_classes:
            if name not in present:
                raise unknown_name("open-set class", name, present)
        chosen = self.options.open_set_classes or present
        if shared := [name for name in chosen if name in self.ensemble.class_names]:
            terminal.say(
                f"Note: the model has classes named {abbreviated(shared)} too. They count as "
                "unknown; choose others with --open-set-classes."
            )
        share = self.config.eval.open_set_share
        size = share and max(1, round(share * len(self._known.labels)))
        split = split.take(np.isin(names, chosen)[split.labels])
        if (seen := self.folder.learnt.read_seen()) is not None:
            split, _ = unseen(split, seen, name_of(locate(source)))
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
        if self.config.eval.bins != self.folder.read_config().eval.bins:
            name += f", {self.config.eval.bins} bins"
        return name

    def _marked(self, entry: Metrics, *others: Split) -> Metrics:
        """With a digest of the images that were given for it."""
        given = [*([] if self.options.data is None else [self.test_split]), *others]
        return entry | {"fingerprint": fingerprint(given)} if given else entry

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.ensemble.network.preprocess.image_shape


def fingerprint(splits: Sequence[Split]) -> str:
    parts = (part.tobytes() for each in splits for part in (each.digests(), each.labels))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _with_entry(entries: Metrics, name: str, entry: Metrics) -> Metrics:
    """The newest has the name. An earlier one of other images stays, under a number."""
    if name in entries and entries[name].get("fingerprint") != entry.get("fingerprint"):
        free = (f"{name}, earlier {number}" for number in itertools.count(1))
        entries = entries | {next(each for each in free if each not in entries): entries[name]}
    return entries | {name: entry}


def _read_unknown(source: Any, config: Config, shape: tuple[int, ...]) -> Dataset:
    """Unknown images need no labels, so any folder or sequence of them will do."""
    request = request_for(config, shape, layout="folders")
    if isinstance(source, str):
        if not is_named(source) and Path(source).is_dir():
            paths = list(image_files(source))
            if any(Path(path).parent == Path(source) for path in paths):
                files = Files(paths, ["unknown"] * len(paths))
                return decode_files(source, {"test": files}, request)
    elif not (isinstance(source, Mapping) or _is_pair(source)):
        source = (source, np.full(len(source), "unknown"))
    return read_dataset(source, request)


def _is_pair(source: Any) -> bool:
    """Of images and labels, and not two images."""
    return (
        isinstance(source, tuple | list) and len(source) == 2 and _are_labels(to_numpy(source[1]))
    )


def _are_labels(values: np.ndarray) -> bool:
    return values.ndim == 1 or (values.ndim == 2 and (values.shape[1] == 1 or values.max() <= 1))

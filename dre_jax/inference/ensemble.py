"""A trained ensemble."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax.arrays import to_numpy
from dre_jax.calibration import Calibrator, ConformalSets, load_calibrator
from dre_jax.calibration.class_shares import shares_by_name
from dre_jax.calibration.decision import Decision
from dre_jax.calibration.drift import Drift, appearance
from dre_jax.calibration.query import Numbers, Query, named_numbers
from dre_jax.calibration.stage import Answers, Settings
from dre_jax.calibration.subjects import by_subject
from dre_jax.calibration.unknown import Detector
from dre_jax.data.dataset import Split
from dre_jax.data.decoding.images import conform_batch
from dre_jax.data.decoding.inputs import NamedBatch, named_batches
from dre_jax.data.targets import as_numbers, rule_names
from dre_jax.errors import DreWarning, UserError, unknown_name
from dre_jax.files import PathLike, check_output
from dre_jax.inference.engines import Engine, make_engine, remembering
from dre_jax.inference.model_file import FORMAT, RUN_MODEL_NAME, Model, imported_model, save_model
from dre_jax.inference.prediction import FittedTarget, Prediction, each_answers, queries
from dre_jax.metrics.inputs import checked_labels
from dre_jax.metrics.sampling import numbered_groups
from dre_jax.models.adapters import OwnModule
from dre_jax.models.network import Outputs

_NOT_FOR_SUBJECTS = (
    "The confidence was calibrated for single images, and not for a subject's pooled answer. For "
    "that, train or calibrate with groups: at least 10 held-out subjects of one class each."
)


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble(Model):
    """What `fit` and `load` return. It never changes: methods that would, return a new one.

    Its methods take uint8 images (N, H, W, C); or a PIL image, an array, a tensor or the path of an
    image, a folder, a CSV or a .npy file; or any sequence of those. Images of another size or mode
    are changed as the training images were. Colours are in RGB order, so reverse OpenCV's BGR with
    ``image[..., ::-1]``.
    """

    results: dict[str, Any] | None = None  # As in results.json. A bare model file has none.
    engine: str = "auto"

    @classmethod
    def from_members(
        cls,
        module: OwnModule,
        params: Any,
        *,
        class_names: Sequence[Any],
        image_shape: Sequence[int],
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
    ) -> "Ensemble":
        """An uncalibrated ensemble of image classifiers that you trained, pooled by mean logit.

        Args:
            module: A Linen module as `fit` takes it, or `as_module` of any other model.
            params: What `masked_ensemble`'s ``params`` gives: the module's parameters with a
                leading member axis. With BatchNorm, ``{"params": ..., "batch_stats": ...}``.
            class_names: One for each logit.
            image_shape: (height, width, channels).
            mean: With ``std``: the module reads ``(pixels / 255 - mean) / std``.
            std: One value, or one for each channel.
        """
        return cls(**vars(imported_model(module, params, class_names, image_shape, mean, std)))

    @property
    def calibrator(self) -> Calibrator:
        return self.decision.calibrator

    @property
    def conformal(self) -> ConformalSets | None:
        return self.decision.conformal

    @property
    def detector(self) -> Detector | None:
        return self.targets[0].decision.detector

    def target(self, name: str) -> "Ensemble":
        """With only that one of several targets, and so like any model of one class."""
        names = [target.name for target in self.targets]
        if name not in names:
            raise unknown_name("target", name, names)
        return self.with_targets([self.targets[names.index(name)]])

    def calibrate(
        self,
        images: Any,
        labels: Any,
        *,
        coverage: float = 0.9,
        false_alarms: float = 0.05,
        groups: Any = None,
        **recipe: str,
    ) -> "Ensemble":
        """With the calibrator, the prediction sets and both flags fitted on held-out images.

        Args:
            images: That no member was trained on. An ensemble without a detector of unknown inputs
                learns one from half of them.
            labels: Their classes, as names or as places in ``class_names``.
            coverage: Of the prediction sets.
            false_alarms: The share of such images that may be called unknown.
            groups: Each image's subject, if some share one. A subject then counts once.
            **recipe: As in `calibration.fit_calibrator`. The default is the ensemble's own pooling,
                then ``shrunk_ts``, and ``keep`` for wrong labels.
        """
        defaults = {"pooling": self.calibrator.pooling, "calibrator": "shrunk_ts"}
        fields = defaults | {"wrong_labels": "keep"} | recipe
        settings = Settings.of(
            **fields, coverage=coverage, false_alarms=false_alarms, has_subjects=groups is not None
        )
        *outputs, looks = self._outputs(images)
        labels = as_numbers(to_numpy(labels), self.class_names)
        labels = checked_labels(labels, outputs[0], scores_name="images")
        columns = {"labels": labels, "groups": numbered_groups(groups, len(labels))}
        decision = self.decision.refitted(
            outputs[0], outputs[1], settings, appearance=looks, **columns
        )
        return self.with_decision(decision)

    def with_rule(
        self,
        *,
        risk: float | None = None,
        guarantee: float | None = None,
        catch: Numbers | None = None,
        costs: Numbers | None = None,
    ) -> "Ensemble":
        """With these arguments of `predict` stored in place of any earlier ones.

        Every prediction, saved file and export then follows them.
        """
        rules = queries(self.targets, risk=risk, guarantee=guarantee, catch=catch, costs=costs)
        pairs = zip(self.targets, rules, strict=True)
        return self.with_targets(
            [replace(t, decision=replace(t.decision, rule=r)) for t, r in pairs]
        )

    def with_class_shares(self, shares: Numbers | Sequence[float]) -> "Ensemble":
        """For images whose classes come in other shares than in training.

        Args:
            shares: Shares or counts for every class, by name or in the order of ``class_names``.
        """
        if isinstance(shares, Mapping | str):
            shares = shares_by_name(named_numbers(shares), self.class_names)
        calibrator = self.calibrator.with_class_shares(shares)
        return self.with_decision(
            replace(self.decision, calibrator=calibrator, thresholds=None, subjects=None)
        )

    def estimate_class_shares(
        self, images: Any, *, skip_unreadable: bool = False
    ) -> dict[str, float]:
        """The share of each class among unlabelled images, for `with_class_shares`.

        It is refused if the images have drifted or the model is weak, since it would be far off.
        """
        self.decision.check_share_estimate()
        found = self._joined(images, skip_unreadable)[1][0]
        warning = self.decision.warning(found.unknown, found.drift_scores)
        if warning:
            raise UserError(f"Class shares cannot be estimated. {warning}")
        shares = self.calibrator.estimate_class_shares(found.logits)
        return dict(zip(self.class_names, shares.tolist(), strict=True))

    def with_calibrator(self, calibrator: Calibrator | PathLike) -> "Ensemble":
        """With a `Calibrator`, or the one that ``dre-jax calibrate`` wrote to a file or folder.

        The results and the thresholds described the old one, and are dropped.
        """
        if not isinstance(calibrator, Calibrator):
            calibrator = load_calibrator(calibrator)
        if (calibrator.members, calibrator.classes) != (len(self.members), len(self.class_names)):
            raise UserError(
                f"The calibrator was fitted on {calibrator.members} members and "
                f"{calibrator.classes} classes, but this is an {self!r}."
            )
        outdated: dict[str, Any] = dict.fromkeys(("thresholds", "catching", "subjects"))
        return self.with_decision(replace(self.decision, calibrator=calibrator, **outdated))

    def with_decision(self, decision: Decision) -> "Ensemble":
        return self.with_targets([replace(self.targets[0], decision=decision)])

    def with_targets(self, targets: Sequence[FittedTarget]) -> "Ensemble":
        changed = replace(self, targets=targets, results=None)
        changed.checked_queries()  # Its rules must still hold.
        if "_engine" in vars(self):  # It takes seconds to build, and knows only the members.
            vars(changed)["_engine"] = self._engine
        return changed

    def remembering(self) -> "Ensemble":
        changed = replace(self)
        vars(changed)["_engine"] = remembering(self._engine)
        return changed

    def checked_queries(self, **asked: Any) -> list[Query]:
        """Each target's, from the arguments of `predict` and the stored rules."""
        parts = zip(
            self.targets, queries(self.targets, **asked), rule_names(self.targets), strict=True
        )
        return [target.decision.checked(query, names) for target, query, names in parts]

    def save(self, path: PathLike) -> None:
        """Write a model file for `load`. It replaces only a model file that is not a run's own."""
        path = Path(path).expanduser()
        if path.name == RUN_MODEL_NAME and path.with_name("config.json").exists():
            raise UserError(f"{path} belongs to a run, whose results describe it. Name another.")
        check_output(path, is_replaceable=path.is_file() and FORMAT.describes(path))
        save_model(self, path)

    def features(self, images: Any) -> np.ndarray:
        """What each member's last dense layer reads, side by side: shape (N, width)."""
        return np.hstack([*self._outputs(images)[1]])

    def predict_proba(self, images: Any) -> np.ndarray:
        """Pooled, calibrated probabilities, with a column for each of ``class_names``."""
        shown = [target.shown if len(self.targets) > 1 else slice(None) for target in self.targets]
        blocks = [
            np.hstack([a.probs[:, at] for a, at in zip(each, shown, strict=True)], dtype=np.float32)
            for _, each in self.answers(images)
        ]
        return np.concatenate([np.empty((0, len(self.class_names)), np.float32), *blocks])

    def member_logits(self, images: Any) -> np.ndarray:
        """Each member's logits as the calibrator reads them, shape (members, N, classes)."""
        blocks = (np.dstack([a.logits for a in each]) for _, each in self.answers(images))
        width = sum(len(target.class_names) for target in self.targets)
        return np.concatenate([np.empty((len(self.members), 0, width), np.float32), *blocks], 1)

    def predict(
        self,
        images: Any,
        *,
        risk: float | None = None,
        coverage: float | None = None,
        guarantee: float | None = None,
        set_kind: str | None = None,
        catch: Numbers | None = None,
        costs: Numbers | None = None,
        groups: Any = None,
        skip_unreadable: bool = False,
    ) -> Any:
        """Labels, confidences and everything else that is known about each input.

        It gives a `Prediction`, or with several targets a dictionary of one for each.

        A rule that the model stores fills in what is not given. A `DreWarning` says when far more
        inputs are unknown than expected, or the batch has drifted.

        Args:
            images: One or several, in any of the forms above.
            risk: Flag as unsure the unknown inputs, and those below the confidence at which the
                validation error rate of the rest was at most this.
            coverage: Or flag those below the confidence that this share of validation examples
                reached.
            guarantee: Make ``risk`` and ``catch`` hold with this confidence, such as 0.9.
            set_kind: ``threshold``, or ``by_class`` for sets that cover each class. That is the
                default with stated class shares.
            catch: Such as ``{"cracked": 0.95}``: set ``flagged`` for the unknown inputs, and for
                enough others to catch that share of the class, which is then their label.
            costs: Answer at the least expected cost. ``{"cracked": 20}`` prices any miss of a
                class, and ``{("cracked", "good"): 20}`` one wrong answer. Other mistakes cost 1.
            groups: Each image's subject, or a function from its path to that. There is then one
                answer for each subject. A `DreWarning` says if it was not calibrated as such.
            skip_unreadable: Leave out unreadable files instead of stopping.
        """
        options: dict[str, Any] = {"risk": risk, "coverage": coverage, "guarantee": guarantee}
        options |= {"set_kind": set_kind, "catch": catch, "costs": costs, "groups": groups}
        stream = self.predict_batches(images, skip_unreadable=skip_unreadable, **options)
        batches = list(stream)
        if not batches:
            raise UserError("There are no images to predict on.")
        if len(self.targets) == 1:
            return Prediction.joined(batches)
        return {name: Prediction.joined([each[name] for each in batches]) for name in batches[0]}

    def predict_batches(self, images: Any, **options: Any) -> Iterator[Any]:
        """`predict` a batch at a time, for more inputs than fit in memory."""
        names = [target.name for target in self.targets]
        batches = self.predictions(images, **options)
        return (b[0] if len(b) == 1 else dict(zip(names, b, strict=True)) for b in batches)

    def predictions(
        self, images: Any, skip_unreadable: bool = False, groups: Any = None, **asked: Any
    ) -> Iterator[list[Prediction]]:
        """For each batch, one for each target."""
        if groups is not None:
            yield self._of_subjects(images, skip_unreadable, groups, asked)
            return
        each_query = self.checked_queries(**asked)
        seen = []
        for names, each in self.answers(images, skip_unreadable, each_query):
            yield [*map(functools.partial(Prediction.of, names), each, self.targets, each_query)]
            seen.append(
                Answers(
                    np.zeros((0, 0)), unknown=each[0].unknown, drift_scores=each[0].drift_scores
                )
            )
        if seen:
            self._warn(Answers.joined(seen))

    def drift(self, images: Any) -> Drift:
        """Whether the images, as a batch of 20 or more, are unlike the held-out ones.

        Other class shares are no drift. It gives ``p_value``, and ``drifted`` if that is under 1%.
        """
        drift = self.targets[0].decision.drift_of(self._joined(images)[1][0].drift_scores)
        if drift is None:
            raise UserError(
                "Testing for drift takes 20 images, and a model that was calibrated on as many by "
                "this release. Give more, or use dre-jax calibrate MODEL --data PATH."
            )
        return drift

    @property
    def engine_name(self) -> str:
        """The engine in use: ``xla`` or ``sparse``."""
        return self._engine.name

    def split_outputs(self, split: Split) -> Iterator[Outputs]:
        form = self.network.preprocess.form
        for block in split.blocks(self.network.batch_size):
            # A split may hold a trunk's outputs already.
            is_pixels = block.dtype == np.uint8
            batch = conform_batch(block, form) if is_pixels else block
            yield self._own(self._engine.outputs(batch))

    def __getstate__(self) -> dict[str, Any]:
        """For pickle, without what is compiled."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        recipe = self.targets[0].decision.calibrator.recipe
        name = self.backbone.name if self.backbone else type(self.network.module).__name__
        return (
            f"Ensemble({len(self.members)} x {name}, {len(self.class_names)} classes, images "
            f"{self.network.preprocess.image_shape}, {recipe.name})"
        )

    def _outputs(self, images: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The logits, the features and the appearance."""
        blocks = [
            (*self._own(self._engine.outputs(batch)), appearance(batch)[None])
            for _, batch in self._batches(images)
        ]
        if not blocks:
            raise UserError("There are no images.")
        logits, features, looks = map(np.hstack, zip(*blocks, strict=True))
        return logits, features, looks[0]

    def _joined(
        self, images: Any, skip_unreadable: bool = False
    ) -> tuple[list[str], list[Answers]]:
        batches = list(self.answers(images, skip_unreadable))
        if not batches:
            raise UserError("There are no images.")
        names, by_batch = zip(*batches, strict=True)
        return [*itertools.chain(*names)], [*map(Answers.joined, zip(*by_batch, strict=True))]

    def _of_subjects(
        self, images: Any, skip_unreadable: bool, groups: Any, asked: Mapping[str, Any]
    ) -> list[Prediction]:
        whole = self.with_targets(
            [replace(t, decision=t.decision.for_subjects()) for t in self.targets]
        )
        each_query = whole.checked_queries(**asked)
        names, each = self._joined(images, skip_unreadable)
        self._warn(each[0])
        if not all(target.decision.subjects for target in self.targets):
            warnings.warn(_NOT_FOR_SUBJECTS, DreWarning, stacklevel=4)
        groups = [*map(groups, names)] if callable(groups) else groups
        subjects = numbered_groups(groups, len(names))
        return [
            Prediction.of(
                np.unique(groups).tolist(),
                t.decision.apply(by_subject(own, subjects), query),
                t,
                query,
            )
            for own, t, query in zip(each, whole.targets, each_query, strict=True)
        ]

    def _warn(self, seen: Answers) -> None:
        message = self.targets[0].decision.warning(seen.unknown, seen.drift_scores)
        if message:
            warnings.warn(message, DreWarning, stacklevel=5)

    def _own(self, outputs: Outputs) -> Outputs:
        """Without the logits of targets that `target` left out."""
        own = slice(self.targets[0].start, self.targets[-1].columns.stop)
        return outputs._replace(logits=outputs.logits[..., own])

    def answers(
        self, images: Any, skip_unreadable: bool = False, asked: Sequence[Query] = ()
    ) -> Iterator[tuple[list[str], list[Answers]]]:
        def answered(batch: np.ndarray) -> list[Answers]:
            logits, features = self._engine.outputs(batch)
            looks = appearance(batch) if self.targets[0].decision.drift else None
            return each_answers(self.targets, logits, features, asked, looks)

        return ((names, answered(batch)) for names, batch in self._batches(images, skip_unreadable))

    def _batches(self, images: Any, skip_unreadable: bool = False) -> Iterator[NamedBatch]:
        network = self.network
        return named_batches(images, network.preprocess.form, network.batch_size, skip_unreadable)

    @functools.cached_property
    def _engine(self) -> Engine:
        return make_engine(self.engine, self.network, self.members)

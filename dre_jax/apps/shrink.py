"""The small form of a model on a pretrained network: one member, with weights of 8 bits."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dre_jax import metrics, terminal, xla
from dre_jax.calibration.calibrator import Calibrator
from dre_jax.calibration.decision import Decision
from dre_jax.calibration.unknown import Clusters
from dre_jax.data.dataset import Split, TrainingData
from dre_jax.data.decoding.inputs import named_batches
from dre_jax.data.listing.csv_files import listed_images
from dre_jax.data.listing.folders import image_files
from dre_jax.data.listing.layout import is_listable
from dre_jax.errors import UserError
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.tensor_file import in_8_bits
from dre_jax.models.network import Outputs, Variables
from dre_jax.models.pretrained.backbone import Pretrained
from dre_jax.models.pretrained.family import HEAD
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.run_data import own_splits
from dre_jax.runs.scoring import answered, split_outputs
from dre_jax.training.batches import encoded

_FEWEST = 20
_MOST_FITTED = 200
_MOST_TESTED = 1000


@xla.in_32_bits
def shrink(ensemble: Ensemble, model: Path, data: str | None) -> Ensemble:
    """Calibrated on the run's training images, or on those in ``data``. It says what was lost."""
    if not isinstance(ensemble.backbone, Pretrained):
        raise UserError("--small is for a pretrained network. For another, use dre-jax distill.")
    folder = RunFolder(model)
    splits = None
    if data is not None:
        batches = named_batches(_sampled(data), ensemble.network.preprocess.form, 1)
        images = np.concatenate([each for _, each in itertools.islice(batches, 2 * _MOST_FITTED)])
        fitted, tested = (
            Split.of(each, np.zeros(len(each))) for each in (images[::2], images[1::2])
        )
    elif folder.config.is_file():
        with terminal.silenced():
            splits = own_splits(folder, folder.read_config(), is_whole=False).splits
        fitted = _spread(splits.train, _MOST_FITTED)
        tested = _spread(splits.test, _MOST_TESTED)
    else:
        raise UserError("--small calibrates on photos. Give the run's folder, or some with --data.")
    if len(fitted) < _FEWEST:
        raise UserError(f"--small needs at least {2 * _FEWEST} photos. Give them with --data.")
    inputs = TrainingData((), train=fitted, test=tested)
    if splits:  # The run has kept its trunk's outputs.
        inputs = encoded(inputs, ensemble.network, folder.read_config().data)
    small = _merged(ensemble)
    outputs = (
        split_outputs(*each, "Calibrating") for each in ((ensemble, inputs.train), (small, fitted))
    )
    small = _calibrated(ensemble, small, *outputs)
    if tested:
        names = [target.name for target in splits.targets] if splits else []
        _say_loss(ensemble.remembering(), small.remembering(), inputs.test, tested, names)
    return small


def _sampled(data: str) -> Any:
    """In a random order, since a folder's first files may all be of one class."""
    path = Path(data).expanduser()
    if not is_listable(path):
        return (
            np.random.RandomState(0).permutation(np.load(path)) if path.suffix == ".npy" else data
        )
    paths = [*image_files(path)] if path.is_dir() else listed_images(path)
    return np.random.RandomState(0).permutation(paths)[: 2 * _MOST_FITTED].tolist() or data


def _spread(split: Split, most: int) -> Split:
    return split.take(slice(None, None, max(1, -(-len(split) // most))))


def _merged(ensemble: Ensemble) -> Ensemble:
    """Members that start from one network stay near it, so their mean weights work as well."""
    trunk = ensemble.network.trunk
    backbone = ensemble.backbone
    assert trunk is not None
    assert isinstance(backbone, Pretrained)
    mean = jax.tree.map(lambda *arrays: np.mean(arrays, axis=0), *ensemble.members)
    trunk = trunk._replace(variables=_rounded(trunk.variables), identity=None, pack=None)
    network = replace(ensemble.network, trunk=trunk)
    backbone = backbone._replace(trunk_precision="float32")
    return replace(
        ensemble, network=network, backbone=backbone, members=[_rounded(mean)], engine="xla"
    )


def _rounded(variables: Variables) -> Variables:
    def rounded(path: str, array: np.ndarray) -> Any:
        is_wanted = path.endswith("kernel") and not path.startswith(HEAD)
        return np.multiply(*in_8_bits(array)) if is_wanted else array

    return variables._replace(
        params={p: rounded(p, np.asarray(a)) for p, a in variables.params.items()}
    )


def _calibrated(ensemble: Ensemble, small: Ensemble, full: Outputs, own: Outputs) -> Ensemble:
    """Each target's logits get the scale and shift that bring them nearest to the ensemble's."""
    params = dict[str, Any](small.members[0].params)
    first = ensemble.targets[0]
    kernel, bias = (np.array(params[f"{HEAD}/{name}"]) for name in ("kernel", "bias"))
    for target in ensemble.targets:
        at = slice(target.start - first.start, target.columns.stop - first.start)
        wanted, given = (_centred(each.logits[..., at].mean(axis=0)) for each in (full, own))
        scale = np.vdot(wanted, given - given.mean(axis=0)) / (
            given.var(axis=0).sum() * len(given) + 1e-9
        )
        shift = (wanted - scale * given).mean(axis=0)
        kernel[:, target.columns] *= scale
        bias[target.columns] = scale * bias[target.columns] + shift
        own.logits[..., at] = scale * own.logits[..., at] + shift
    params |= {f"{HEAD}/kernel": kernel, f"{HEAD}/bias": bias}
    moved = (own.features[0] - full.features[0]).mean(axis=0)
    lead = _for_one(first.decision)
    width = len(first.class_names)
    lead = replace(lead, clusters=[c._replace(means=c.means + moved) for c in lead.clusters])
    if lead.detector:  # The usual image keeps its score.
        before, after = (
            d.observe(o.logits[..., :width], o.features).signals
            for d, o in ((first.decision, full), (lead, own))
        )
        centre = lead.detector.centre + (after - before).mean(axis=0)
        lead = replace(lead, detector=lead.detector._replace(centre=centre.tolist()))
    shared: dict[str, Any] = {"clusters": lead.clusters, "detector": lead.detector}
    targets = [
        replace(t, decision=replace(_for_one(t.decision), **shared)) for t in ensemble.targets
    ]
    return replace(small, members=[small.members[0]._replace(params=params)], targets=targets)


def _centred(logits: np.ndarray) -> np.ndarray:
    return logits - logits.mean(axis=1, keepdims=True)


def _for_one(decision: Decision) -> Decision:
    def alone(calibrator: Calibrator) -> Calibrator:
        return replace(calibrator, members=1, before=calibrator.before[:1])

    sets = decision.conformal
    clusters = list[Clusters](decision.clusters[:1])
    sets = sets and replace(sets, calibrator=alone(sets.calibrator))
    return replace(
        decision,
        calibrator=alone(decision.calibrator),
        clusters=clusters,
        conformal=sets,
        subjects=None,
    )


def _say_loss(
    full: Ensemble, small: Ensemble, inputs: Split, images: Split, names: list[str]
) -> None:
    """``names`` are those of the images' targets, if they have labels."""
    for old, new in zip(full.targets, small.targets, strict=True):
        before = answered(full.with_targets([old]), inputs, "Testing")
        after = answered(small.with_targets([new]), images, "Testing")
        same = np.mean(before.likeliest == after.likeliest)
        text = f"On {len(images):,} other images, the small form agrees on {same:.1%}"
        text += f" of {old.name}." if old.name else "."
        if names:
            labels = images.label_columns[names.index(old.name)]
            for title, score in (("Accuracy", metrics.accuracy), ("ECE", metrics.ece)):
                scores = (
                    score(each.probs[labels >= 0], labels[labels >= 0]) for each in (before, after)
                )
                text += f" {title} {_change(scores)}."
        if before.unknown is not None:
            text += f" Unknown {_change([before.unknown.mean(), after.unknown.mean()])}."
        terminal.say(text)
    if any(
        target.decision.rule.guarantee or any(c.guarantee for c in target.decision.rule.catch)
        for target in full.targets
    ):
        terminal.say("Note: the rule's guarantee was for the full model, and is an estimate here.")


def _change(shares: Iterable[float]) -> str:
    return "goes from {:.1%} to {:.1%}".format(*shares)

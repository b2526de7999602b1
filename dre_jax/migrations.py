"""What earlier releases stored, turned into today's form as it is read.

Nothing else knows of old versions. Each function takes a file's plain contents, of any version.
"""

import copy
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from dre_jax.errors import FROM_PYTHON

# What runs did before they had these fields.
_EARLIER_FIELDS: dict[str, dict[str, Any]] = {
    "data": {"layout": "folders", "pixel_range": "full", "stretch": False},
    "model": {"tokens": "all", "trunk_precision": "float32"},
    "train": {"keep": "trained"},
}
_REMOVED_FIELDS = {
    "data": ("splitting", "keep_copies_together", "decoding", "cache_gigabytes"),
    "augment": ("patch_share", "cutout_fill"),
    "method": ("balance", "rounds", "rewind", "update_every", "random_drop"),
    "train": ("steps_per_dispatch", "cpu_kernels", "recompute_batch_norm"),
    "eval": ("soften_unfamiliar", "shift", "open_set", "open_set_share", "after_training"),
}
_ONCE_CHOSEN = (
    *("model.name", "data.mean", "method.name", "method.allocation", "method.learned_affine"),
    *("train.schedule", "train.nesterov", "eval.calibrator"),
)
_METHOD_OPTIONS = {"rounds": None, "rewind": 0.0, "update_every": None, "random_drop": 0.01}
_CHECKPOINT_GROUPS = {
    "shared": "frozen",
    "id": "members/id",
    "trained": "members/trained",
    "velocity": "members/optimizer_state/momentum/trace",
    "batch_stats": "members/model_state",
    "extras": "members/extras",
    "totals": "members/extras/totals",
}


def run_config(content: dict[str, Any]) -> dict[str, Any]:
    """Of config.json."""
    if content["format_version"] >= 3:
        return content
    config = {"data": {}, "model": {}, "method": {}, "train": {}} | copy.deepcopy(content["config"])
    srgb = config["data"].get("decoding") == 2
    splitting = {
        "splits_stay": config["data"].get("splitting") == 2,
        "keeps_copies": bool(config["data"].get("keep_copies_together")),
    }
    # Version 1 does not say what it chose. All else is derived again as it was then.
    chosen = content.get("chosen", _ONCE_CHOSEN)
    for section, fields in _EARLIER_FIELDS.items():
        lacking = {
            name: value for name, value in fields.items() if config[section].get(name) is None
        }
        config[section] |= lacking
        chosen = [*chosen, *(f"{section}.{name}" for name in lacking)]
    options = {name: config["method"].get(name, usual) for name, usual in _METHOD_OPTIONS.items()}
    changed = (
        f"{name}={value}" for name, value in options.items() if value != _METHOD_OPTIONS[name]
    )
    config["method"]["options"] = ",".join(changed) or None
    fingerprints = content.get("fingerprints", {})
    if fingerprints.get("module"):
        config["model"] |= {"name": FROM_PYTHON, "stem": None}
    config["train"] |= {
        name: FROM_PYTHON for name in ("loss", "optimizer") if fingerprints.get(name)
    }
    config["model"] = _without_int8(config["model"])
    for section, names in _REMOVED_FIELDS.items():
        config[section] = {n: v for n, v in config.get(section, {}).items() if n not in names}
    return content | {"config": config, "chosen": chosen, "srgb": srgb, "splitting": splitting}


def data_fingerprint(data: Any) -> str:
    """Of a run's splits. Until version 3 of learnt.npz they are made again, and known by this."""
    digest = hashlib.sha256(ascii(data.class_names).encode())
    for split in (data.train, data.val, data.test):
        digest.update(ascii(None if split is None else (len(split), *split.image_shape)).encode())
        if split is not None:
            digest.update(split.labels.astype("<i4").tobytes())
            for block in split.blocks():
                digest.update(block.tobytes())
    for split in data.splits().values() if len(data.targets) > 1 else ():
        digest.update(ascii(data.targets).replace("Target(", "Spec(").encode())
        digest.update(split.targets.astype("<i4").tobytes())
    groups = data.train.groups
    if data.folds is not None and groups is not None and len(set(groups)) < len(groups):
        digest.update(data.folds.astype("<i4").tobytes())
    if data.train.weights is not None:
        digest.update(data.train.weights.astype("<f4").tobytes())
    return digest.hexdigest()


def decision(record: dict[str, str]) -> dict[str, str]:
    """A row of labelled.csv. Version 1 also copied the source's labels, as "given"."""
    is_copy = record["decided"] == "given"
    return record | {"decided": "copied"} if is_copy else record


def split_history(content: Mapping[str, Any], learnt: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """By which those splits are made again. ``content`` is the run's config.json."""
    history = content.get("splitting", {}) | {"look_alikes": learnt.get("near_copies")}
    if len(learnt.get("inherited", ())):
        folds = learnt.get("own_folds", learnt["own"][:0])
        history |= {
            "learnt": learnt["inherited"],
            "folds": dict(zip(learnt["own"].tolist(), folds.tolist(), strict=False)),
        }
    return history


def checkpoint_path(parts: list[str], version: int) -> str:
    group = _CHECKPOINT_GROUPS.get(parts[0], parts[0]) if version == 1 else parts[0]
    return "/".join([group, *parts[1:]])


def with_wider_heads(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """A class token's head read eight rows of the trunk. The four spreads now follow them."""
    width = next((a.shape[-1] for path, a in arrays.items() if path.endswith("/mlp_gain")), 0)
    return dict(arrays) | {
        path: np.concatenate([array, np.zeros_like(array[..., : 4 * width, :])], axis=-2)
        for path, array in arrays.items()
        if path.endswith("classifier/kernel") and array.shape[-2:-1] == (8 * width,)
    }


def model_header(header: dict[str, Any]) -> dict[str, Any]:
    """Until version 4, the first target's parts were the header's own."""
    if "targets" in header:
        return header
    pixels = dict(header["preprocessing"])
    pixels["srgb"] = pixels.pop("decoding", 1) > 1
    return (
        {"logits": len(header["class_names"]), "module_outputs": None}
        | header
        | {
            "preprocessing": pixels,
            "pretrained": header.get("pretrained") and _without_int8(header["pretrained"]),
            "trunk_shapes": header.get("trunk_shapes") or {},
            "targets": [_target(each) for each in (header, *header.get("other_targets", ()))],
        }
    )


def results(content: dict[str, Any]) -> dict[str, Any]:
    """Of results.json, with what the reports read and earlier releases did not measure."""
    if "targets" in content:
        return content | {"targets": [*map(results, content["targets"])]}
    test = {"classes": [], "largest_class_share": 1} | content["test"]
    settings = {
        n: v for n, v in content.get("settings", {}).items() if n not in _REMOVED_FIELDS["eval"]
    }
    return {"out_of_fold": False, "thresholds": []} | content | {"test": test, "settings": settings}


def _target(header: dict[str, Any]) -> dict[str, Any]:
    detector = dict(header.get("detector") or {})
    softening = detector.pop("softening", None)
    curves = {"of_all": header["abstention"], "of_known": header.get("abstention_if_known")}
    return (
        {"name": "", "kind": "class", "start": 0}
        | header
        | {
            "detector": detector,
            "softening": softening and {"offset": softening[0], "slopes": softening[1]},
            "thresholds": header["abstention"] and curves,
        }
    )


def _without_int8(model: dict[str, Any]) -> dict[str, Any]:
    return model | {"trunk_precision": "int16"} if model.get("trunk_precision") == "int8" else model

"""The default recipe for photos beside a calibrated linear probe, and its time beside PyTorch's.

Each path is a folder with train and test folders of classes, or a CSV with a split. Several targets
give their mean. Finished runs in --out are kept, so a stopped benchmark goes on where it was.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from threadpoolctl import threadpool_limits

import dre_jax
from benchmarks.measure import own_process, seconds, usage
from dre_jax import metrics
from dre_jax.calibration import fit_temperature
from dre_jax.data.decoding.images import ImageForm, read_image
from dre_jax.data.listing.folders import image_files
from dre_jax.models.pretrained.hub import STRONG_NETWORK
from dre_jax.runs.metrics import all_metrics
from dre_jax.runs.planning.plan import make_plan
from dre_jax.runs.planning.resolve import requested_config

BINS = 10
TIMED_PHOTOS = 48
NETWORK = dre_jax.get_config("photos").model.pretrained
METRICS = ("accuracy", "ece", "ece_if_calibrated", "nll")
RIVALS = {
    "siglip": {"model.pretrained": STRONG_NETWORK},
    "all_tokens": {"model.tokens": "all"},
    "dense": {"model.pretrained": NETWORK, "method.name": "dense"},
}


def mean_metrics(by_target):
    return {name: np.mean([each[name] for each in by_target]) for name in METRICS}


def train(fields, workdir):
    command = [sys.executable, "-m", "dre_jax.main", "train", f"--workdir={workdir}"]
    used = usage([*command, *(f"--config.{name}={value}" for name, value in fields.items())])
    results = json.loads((workdir / "results.json").read_text())
    tests = [each["test"] for each in results.get("targets", [results])]
    return (
        mean_metrics([test["ensemble"] for test in tests])
        | {"kept": results["training"]["kept"]}
        | {"best_member_nll": np.mean([test["best_member_nll"] or np.nan for test in tests])}
        | {"file_megabytes": (workdir / "model.safetensors").stat().st_size / 1e6}
        | {"megabytes": sum(path.stat().st_size for path in workdir.rglob("*")) / 1e6}
        | used._asdict()
    )


def probe(fields):
    """On the whole network's features, with its scaling, penalty and temperature from folds."""
    trainer = make_plan(requested_config(fields | {"model.depth": 0})).trainer
    known, unknown = trainer.features("train"), trainer.features("test")
    folds = StratifiedKFold(5, shuffle=True, random_state=0)

    def columns(logits):
        return np.c_[0 * logits, logits] if logits.ndim == 1 else logits

    def judged(labels, scaler, inverse_penalty):
        model = make_pipeline(scaler, LogisticRegression(C=inverse_penalty, max_iter=1000))
        logits = cross_val_predict(model, known, labels, cv=folds, method="decision_function")
        temperature = fit_temperature(logits := columns(logits), labels)
        nll = metrics.nll(np.exp(log_softmax(logits / temperature, -1)), labels)
        return nll, temperature, model

    def tested(labels, test_labels):
        trials = [judged(labels, Normalizer(), c) for c in (10, 100, 1000, 10_000)]
        trials += [judged(labels, StandardScaler(), c) for c in (0.01, 0.1, 1)]
        _, temperature, model = min(trials, key=lambda trial: trial[0])
        logits = columns(model.fit(known, labels).decision_function(unknown)) / temperature
        return all_metrics(log_softmax(np.float64(logits), -1), test_labels, BINS)

    with threadpool_limits(1):
        pairs = trainer.data.train.label_columns, trainer.data.test.label_columns
        return mean_metrics([*map(tested, *pairs)])


def pytorch_pass(folder):
    """Seconds for all the photos, from a sample in the fastest batch size and precision."""
    import torch
    import transformers

    paths, model = list(image_files(folder)), transformers.AutoModel.from_pretrained(NETWORK).eval()
    sample = paths[:: len(paths) // TIMED_PHOTOS][:TIMED_PHOTOS]

    def run(paths, size):
        pixels = np.stack(
            [read_image(str(path), ImageForm((224, 224, 3), "bicubic")) for path in paths]
        )
        for batch in torch.tensor(pixels).permute(0, 3, 1, 2).split(size):
            model(batch.to(model.dtype) / 255)

    best = np.inf
    model.to(torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32)
    with torch.inference_mode():
        for size in (2, 8):
            run(sample[:size], size)
            best = min(best, seconds(lambda size=size: run(sample, size)))
    return best * len(paths) / len(sample)


def timed_training(fields, workdir):
    """With PyTorch's pass just before and after, since a shared machine's speed drifts."""
    path = fields["data.name"]
    before = pytorch_pass(folder := path if path.is_dir() else path.parent)
    return train(fields, workdir) | {"pytorch": (before + pytorch_pass(folder)) / 2}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/photos_benchmark"))
    parser.add_argument("--sizes", type=int, nargs="*", default=[100], help="of subsets")
    parser.add_argument("--also", nargs="*", default=[], choices=RIVALS)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    def measured(name, function, *arguments):
        if not (path := options.out / f"{name}.json").exists():
            with own_process() as process:
                found = process.submit(function, *arguments).result()
            path.write_text(json.dumps(found, default=float))
        found = json.loads(path.read_text())
        percents = (100 * found[key] for key in METRICS[:3])
        cells = "{:.1f} / {:.1f} ({:.1f})".format(*percents)
        print(f"{name}: {cells} / {found['nll']:.3f}", flush=True)
        if "seconds" in found:
            print(
                "  {kept} members, of which the best has an NLL of {best_member_nll:.3f}; "
                "{seconds:.0f} s; {peak_megabytes:.0f} MB of memory; a model of "
                "{file_megabytes:.0f} MB in a folder of {megabytes:.0f}".format(**found)
            )
        return found

    print("Accuracy % / ECE % (noise floor) / NLL")
    ratios = []
    for path in options.paths:
        name = (path if path.is_dir() else path.parent).name
        fields = {"data.name": path, "data.dir": options.out / f"{name}_cache", "eval.bins": BINS}
        ours = measured(name, timed_training, fields, options.out / name)
        print(f"  {ours['seconds'] / ours['pytorch']:.2f} x PyTorch's pass")
        rival = measured(f"{name}_probe", probe, fields)
        ratios.append((1 - ours["accuracy"]) / (1 - rival["accuracy"]))
        others = {other: RIVALS[other] for other in options.also}
        others |= {size: {"data.train_size": size} for size in options.sizes}
        for other, changes in others.items():
            measured(f"{name}_{other}", train, fields | changes, options.out / f"{name}_{other}")
    print(f"Errors against the probe's: {np.round(ratios, 2)}, on average {np.mean(ratios):.2f}")


if __name__ == "__main__":
    main()

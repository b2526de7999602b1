"""The default recipe for photos beside a calibrated linear probe and dense fine-tuning.

Each folder has train and test folders of classes. Finished runs in --out are kept, so a stopped
benchmark goes on where it was. The speed of the first folder's run is set beside PyTorch's.
"""

import argparse
import json
import sys
from pathlib import Path

import jax
import numpy as np
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

import dre_jax
from benchmarks.features import features_of
from benchmarks.measure import own_process, seconds, usage
from dre_jax import metrics
from dre_jax.calibration import fit_temperature
from dre_jax.data.decoding.images import Form, read_image
from dre_jax.data.listing.folders import image_files
from dre_jax.evaluation.assessment import all_metrics

BINS = 10
TIMED_PHOTOS = 48


def train(fields, workdir):
    command = [sys.executable, "-m", "dre_jax.main", "train", f"--workdir={workdir}"]
    used = usage([*command, *(f"--config.{name}={value}" for name, value in fields.items())])
    results = json.loads((workdir / "results.json").read_text())
    counts = {"train": results["training"]["examples"], "calibrate": results["val_examples"]}
    size = {"megabytes": results["cost"]["file_bytes"] / 1e6}
    return results["test"]["ensemble"] | counts | size | used._asdict()


def probe(folder, out):
    """On the same network's features, with its scaling, penalty and temperature from five folds."""
    known, labels, unknown, test_labels = features_of(folder, out)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)

    def judged(scaler, inverse_penalty):
        model = make_pipeline(scaler, LogisticRegression(C=inverse_penalty, max_iter=1000))
        logits = cross_val_predict(model, known, labels, cv=folds, method="decision_function")
        temperature = fit_temperature(logits, labels)
        nll = metrics.nll(np.exp(log_softmax(logits / temperature, -1)), labels)
        return nll, temperature, model

    trials = [judged(Normalizer(), c) for c in (10, 100, 1000, 10_000)]
    trials += [judged(StandardScaler(), c) for c in (0.01, 0.1, 1)]
    _, temperature, model = min(trials, key=lambda trial: trial[0])
    logits = model.fit(known, labels).decision_function(unknown) / temperature
    found = all_metrics(log_softmax(np.float64(logits), -1), test_labels, BINS)
    return found | {"train": len(labels), "calibrate": len(labels)}


def pytorch_pass(folder, name):
    """Seconds for all the photos, from a sample in the fastest batch size and precision."""
    import torch
    import transformers

    paths, model = list(image_files(folder)), transformers.AutoModel.from_pretrained(name).eval()
    sample = paths[:: len(paths) // TIMED_PHOTOS][:TIMED_PHOTOS]

    def run(paths, size):
        pixels = np.stack([read_image(str(path), Form((224, 224, 3), "bicubic")) for path in paths])
        for batch in torch.tensor(pixels).permute(0, 3, 1, 2).split(size):
            model(batch.to(model.dtype) / 255)

    best = np.inf
    has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    with torch.inference_mode():
        for dtype in [torch.float32, *[torch.bfloat16] * has_bfloat16]:
            model.to(dtype)
            for size in (2, 8):
                run(sample[:size], size)
                best = min(best, seconds(lambda size=size: run(sample, size)))
    return best * len(paths) / len(sample)


def prediction_ratio(workdir):
    """The ensemble's time over that of the trunk with one top."""
    ensemble = dre_jax.load(workdir)
    network, members = ensemble.network, jax.device_put(list(ensemble.members))
    images = np.zeros((network.batch_size, *network.preprocess.image_shape), np.uint8)
    calls = (
        lambda: ensemble.predict_proba(images),
        lambda: network.member_logits(members[:1], images),
    )
    whole, one = np.median([[seconds(call) for call in calls] for _ in range(15)], axis=0)
    return whole / one


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/photos_benchmark"))
    parser.add_argument("--sizes", type=int, nargs="*", default=[100, 400], help="of subsets")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    def measured(name, function, *arguments):
        if not (path := options.out / f"{name}.json").exists():
            with own_process() as process:
                found = process.submit(function, *arguments).result()
            path.write_text(json.dumps(found, default=float))
        return json.loads(path.read_text())

    def show(name, found):
        percents = (100 * found[key] for key in ("accuracy", "ece", "ece_if_calibrated"))
        cells = "{:.1f} | {:.1f} ({:.1f})".format(*percents)
        print(
            f"| {name} | {found['train']} / {found['calibrate']} | {cells} | {found['nll']:.3f} |"
        )
        sys.stdout.flush()

    def trained(name, fields):
        show(name, found := measured(name, train, fields, options.out / name))
        return found

    def fields_of(folder):
        return {"data.name": folder, "data.dir": options.out / folder.name, "eval.bins": BINS}

    print("| Run | Trained / calibrated on | Accuracy % | ECE % (floor) | NLL |")
    for folder in options.folders:
        ours, fields = trained(name := f"{folder.name}_masks", fields_of(folder)), fields_of(folder)
        if folder == options.folders[0]:
            network = dre_jax.get_config("photos").model.pretrained
            theirs = measured("pytorch", pytorch_pass, folder, network)
            ratio = measured("prediction", prediction_ratio, options.out / name)
            print(
                f"{ours['seconds']:.0f} s, {ours['seconds'] / theirs:.2f} x PyTorch's pass of "
                f"{theirs:.0f} s; {ours['peak_megabytes']:.0f} MB of memory; a file of "
                f"{ours['megabytes']:.1f} MB; prediction {ratio:.2f} x one network"
            )
        show(name := f"{folder.name}_probe", measured(name, probe, folder, options.out))
        trained(
            f"{folder.name}_dense", fields | {"model.pretrained": network, "method.name": "dense"}
        )
    for size in options.sizes:
        for folder in options.folders:
            if size < sum(1 for _ in image_files(folder / "train")):
                fields = fields_of(folder) | {"data.train_size": size}
                trained(f"{folder.name}_masks_{size}", fields)


if __name__ == "__main__":
    main()

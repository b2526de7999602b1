import json
import re
import shutil
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

import dre_jax
from dre_jax.config.fields import given_fields
from dre_jax.config.schema import DataConfig
from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.splitting.splits import make_splits
from dre_jax.errors import UserError
from dre_jax.main import main
from dre_jax.runs import stages
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.planning import budget
from dre_jax.runs.planning.plan import make_plan
from dre_jax.runs.planning.resolve import requested_config
from dre_jax.training import checkpoints, heads
from dre_jax.training import heads as probes
from tests import published
from tests.helpers import assert_trees_equal, picture, trained, write_image

COMMIT = "0123456789" * 4


def write_photos(folder, count, seed=0):
    for number, (image, label) in enumerate(
        zip(*published.tinted(count, 64, seed=seed), strict=True)
    ):
        write_image(folder / "abc"[label] / f"{seed}_{number}.png", image)
    return folder


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A tiny network, where the Hub's cache would hold the default one."""
    cache = tmp_path_factory.mktemp("hub")
    model = cache / "models--facebook--dinov2-small"
    (model / "refs").mkdir(parents=True)
    (model / "refs/main").write_text(COMMIT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
        patch.setattr("dre_jax.models.pretrained.hub._PINNED", {})
        yield published.transformer(model / "snapshots" / COMMIT, width=32)


@pytest.fixture(scope="module")
def run(weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    assert (
        main(
            [
                "train",
                f"--data={write_photos(folder / 'data', 201)}",
                f"--workdir={folder}/run",
                "--config.train.keep=trained",
            ]
        )
        == 0
    )
    return RunFolder(folder / "run")


def trainer_of(run, **fields):
    return make_plan(requested_config(given_fields(run.config) | fields)).trainer


def test_photos_get_masks_over_the_pretrained_network_and_none_is_held_out(run):
    config, results, ensemble = run.read_config(), run.read_results(), dre_jax.load(run.path)
    assert (config.model.revision, config.data.resample) == (COMMIT, "bicubic")
    assert config.data.mean == tuple(published.MEAN)
    assert results["training"]["examples"] == results["val_examples"] > 150
    assert results["test"]["ensemble"]["accuracy"] > 0.8
    assert "not proven" in run.report.read_text()
    start = trainer_of(run).network.pretrained.params
    for path in set(start) - {"classifier/kernel", "classifier/bias"}:
        own = np.stack([member.params[path] for member in ensemble.members])
        assert np.all((own == start[path]) | (own == 0))
        if own.ndim == 3:
            assert 0.5 < np.mean(own != 0) < 1
            assert (own[0] != own[1]).any()


def test_the_file_is_whole_and_holds_the_network_once(run, weights, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "nowhere")
    again = dre_jax.evaluate(shutil.copytree(run.path, run.path.with_name("copy")))
    nll = run.read_results()["test"]["ensemble"]["nll"]
    assert_allclose(again["evaluations"]["test"]["ensemble"]["nll"], nll, atol=2e-3)
    header = int.from_bytes(run.model.read_bytes()[:8], "little")
    # Half as many bytes for the network, and five members' heads and detectors.
    assert run.model.stat().st_size - header < (weights / "model.safetensors").stat().st_size


@pytest.mark.slow
def test_each_example_is_judged_by_the_member_that_never_saw_it(run):
    own, ensemble = trainer_of(run), dre_jax.load(run.path)
    folds, logits = own.data.folds, ensemble.member_logits(own.data.train.images())
    stored = np.load(run.predictions)["val_logits"]
    assert_allclose(stored[3], logits[folds, np.arange(len(folds))], atol=5e-3)

    # With the labels of a fold changed, its member ends the same, and the others do not.
    changed = trainer_of(run)
    changed.data.train.labels[folds == 2] = 0
    heads_now = trained(changed).members.trained["classifier/kernel"]
    before = [member.params["classifier/kernel"] for member in ensemble.members]
    assert [np.allclose(*pair, atol=1e-6) for pair in zip(heads_now, before, strict=True)] == [
        slot == 2 for slot in range(5)
    ]


@pytest.mark.slow
def test_a_study_calibrates_a_pretrained_network_out_of_fold(run, weights, tmp_path):
    config = {"model.pretrained": str(weights), "model.depth": 0, "train.epochs": 1}
    config |= {"data.name": run.read_config().data.name, "data.out_of_fold": True}
    study = {"rows": [{"name": "heads", "config": config | {"method.name": "sne"}}]}
    (tmp_path / "study.py").write_text(f"def get_config():\n    return {study!r}\n")
    assert main(["compare", f"--config={tmp_path}/study.py", f"--workdir={tmp_path}/out"]) == 0
    (path,) = tmp_path.rglob("results.json")
    results, table = (json.loads(p.read_text()) for p in (path, tmp_path / "out/table.json"))
    assert results["out_of_fold"]
    expected = results["test"]["ensemble"]["nll"]
    assert table["rows"]["heads"]["mean"]["nll"] == pytest.approx(expected, rel=1e-3)


def test_explain_reuses_the_trunks_outputs(run, capsys):
    (found,) = dre_jax.explain(run.path, picture(0, (1, 16, 16, 3)))
    assert len(found.neighbours) == 3
    assert "trunk" not in capsys.readouterr().out


def test_the_docs_lines_take_a_jpeg_through_onnx_as_predict_does(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = Image.fromarray(published.tinted(1, 9)[0][0]).resize((400, 300))
    photo.save("photo.jpg", exif=exif)
    assert main(["export", str(run.path), "--onnx", "model.onnx"]) == 0
    page = (Path(__file__).parents[2] / "docs/shipping.md").read_text()
    exec(re.search(r"```python\n(import json.*?)```", page, re.DOTALL)[1], names := {})
    expected = dre_jax.load(run.path).predict("photo.jpg")
    assert_allclose(names["probs"], expected.probs[0], atol=1e-5)
    assert names["label"] == expected.label[0]
    none = names["session"].run(None, {"images": np.zeros((0, 16, 16, 3), np.uint8)})
    assert [output.shape for output in none] == [(0, 3), (0,), (0,)]
    assert [node.op_type for node in onnx.load("model.onnx").graph.node].count("Erf") == 2 + 5


def test_an_accelerator_takes_the_stronger_network_and_a_resumed_run_keeps_its_own(
    run, weights, monkeypatch
):
    folder = published.siglip(weights.parents[2] / "siglip")
    monkeypatch.setattr("dre_jax.models.pretrained.hub.STRONG_NETWORK", str(folder))
    monkeypatch.setattr("dre_jax.xla.on_cpu", lambda: False)
    given = {"data.name": run.read_config().data.name}
    assert requested_config(given).config.model.pretrained == str(folder)
    for other in (
        requested_config(given, run.read_choices()),
        requested_config(given | given_fields("photos")),
    ):
        assert other.config.model.pretrained == "facebook/dinov2-small"


@pytest.mark.slow
def test_siglip_is_trained_explained_and_exported(run, tmp_path):
    given = {"model.pretrained": published.siglip(tmp_path / "siglip", 32), "train.keep": "trained"}
    data = Path(run.read_config().data.name)
    model = dre_jax.fit(given, tmp_path / "run", data=data)
    assert model.results["test"]["ensemble"]["accuracy"] > 0.8
    assert not [path for path in model.network.trunk.variables.params if "text" in path]
    photo = str(next(data.rglob("*.png")))
    assert main(["explain", str(tmp_path / "run"), photo, f"--out={tmp_path}"]) == 0
    assert main(["export", str(tmp_path / "run"), f"--onnx={tmp_path}/m.onnx"]) == 0
    images = trainer_of(run).data.test.images()[:4]
    found = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"images": images})
    assert_allclose(found[0], model.predict(images).probs, atol=1e-4)


@pytest.mark.slow
def test_folds_without_an_error_claim_no_more_than_so_few_photos_can_show(weights):
    def easy(count, seed):
        noise = np.random.default_rng(seed).normal(60, 20, (count, 64, 64, 3))
        labels = np.arange(count) % 3
        return np.uint8((noise + 130 * np.eye(3)[labels, None, None]).clip(0, 255)), labels

    (x, y), (x_test, y_test) = easy(60, 0), easy(300, 1)
    model = dre_jax.fit(data={"x_train": x, "y_train": y, "x_test": x_test, "y_test": y_test})
    found = model.predict(x_test)
    assert (found.label.astype(int) == y_test).all()
    assert 1 - found.confidence.mean() == pytest.approx(0.5 / 61, rel=0.4)


def test_added_photos_alone_are_decoded_and_passed_through_the_trunk(run, tmp_path, capsys):
    def output(folder):
        inputs = make_plan(requested_config({"data.name": str(folder)})).trainer.inputs
        return len(inputs.train) + len(inputs.test), capsys.readouterr().out

    assert "over 30 images" in output(write_photos(tmp_path, 30, seed=1))[1]
    count, said = output(write_photos(tmp_path, 4, seed=2))
    assert count == 34
    assert "Decoding 4 new images" in said
    assert "over 4 images; 30 more" in said


@pytest.mark.slow
def test_a_run_is_resumed_restaged_and_started_from(run, tmp_path, capsys):
    given, copy = {"data.name": run.read_config().data.name}, tmp_path / "run"
    given["train.keep"] = "trained"
    shutil.copytree(run.path, copy, ignore=shutil.ignore_patterns("results.json"))
    dre_jax.fit(given, copy)
    assert "Resuming" in capsys.readouterr().out
    assert_array_equal(*(np.load(f / "predictions.npz")["val_logits"] for f in (copy, run.path)))
    assert dre_jax.fit(given | {"eval.calibrator": "ets"}, copy).results["out_of_fold"]
    more = write_photos(shutil.copytree(given["data.name"], tmp_path / "more"), 90, seed=3)
    later = dre_jax.fit({"train.start_from": copy, "train.epochs": 1}, data=more).results
    assert later["out_of_fold"]
    assert later["test"]["ensemble"]["accuracy"] > 0.8


@pytest.mark.slow
def test_the_default_run_is_distilled_into_a_student_with_a_split_of_its_own(run, capsys):
    results = dre_jax.distill(run.path, config={"train.epochs": 1}).results
    assert (results["training"]["examples"], results["val_examples"]) == (124, 46)
    assert results["test"]["examples"] == run.read_results()["test"]["examples"]
    assert results["test"]["ensemble"]["accuracy"] > 0.8
    with pytest.raises(UserError, match="tested on images that the teacher learnt"):
        dre_jax.distill(run.path, config={"seed": 1})


@pytest.mark.parametrize(
    ("given", "side", "is_pretrained"),
    [
        ({}, 64, True),
        ({"train.epochs": 3, "model.depth": 0, "method.members": 7}, 64, True),
        ({}, 63, False),
        ({"model.pretrained": None}, 64, False),
        ({"model.name": "resnet8"}, 64, False),
        ({"method.name": "sne"}, 64, False),
        ({"data.image_size": 64}, 64, False),
        ({"train.learning_rate": 0.05}, 64, False),
    ],
)
def test_when_the_default_is_pretrained(weights, given, side, is_pretrained, capsys):
    config = requested_config(given, data=published.tinted(6, side)).config
    is_a_slip = side == 64 and not is_pretrained and not next(iter(given)).startswith("model.")
    assert ("add --config.model.pretrained=" in capsys.readouterr().out) == is_a_slip
    assert bool(config.model.pretrained) == is_pretrained
    assert config.train.optimizer == ("adamw" if is_pretrained else "sgd")


@pytest.mark.parametrize(
    ("given", "tokens"),
    [
        ({}, "class"),
        (dre_jax.get_config("photos"), "class"),
        ({"model.tokens": "all"}, "all"),
        ({"model.depth": 2}, "all"),
        (dre_jax.get_config({**given_fields("photos"), "model.depth": 3}), "all"),
        (given_fields("photos") | {"method.name": "dense"}, "all"),
    ],
)
def test_whoever_shapes_the_members_gets_whole_blocks(weights, given, tokens):
    config = requested_config(given_fields(given), data=published.tinted(6, 64)).config
    assert (config.model.tokens, config.model.trunk_precision) == (tokens, "int16")


@pytest.mark.parametrize("preset", [None, "photos", dre_jax.get_config("photos")])
def test_a_run_from_before_the_class_token_goes_on_with_whole_blocks(weights, tmp_path, preset):
    data = published.tinted(12, 64)
    then = given_fields(preset) | {"model.tokens": "all", "model.trunk_precision": "float32"}
    plan = make_plan(requested_config(then, data=data), data)
    (folder := RunFolder(tmp_path)).write_config(plan.config, plan.chosen, {}, "float32")
    stored = json.loads(folder.config.read_text())
    del stored["config"]["model"]["tokens"], stored["config"]["model"]["trunk_precision"]
    stored["format_version"] = 2
    folder.config.write_text(json.dumps(stored))
    folder.metrics.write_text('{"epoch": 1}\n')
    resumed = requested_config(given_fields(preset), folder.read_choices(), data)
    assert make_plan(resumed, data).config == plan.config


@pytest.mark.slow
def test_each_members_detector_knows_that_members_own_features(weights):
    images, labels = published.tinted(150, 64)
    fields = {
        "model.pretrained": str(weights),
        "train.keep": "trained",
        "train.learning_rate": 0.05,
    }
    ensemble = dre_jax.fit(fields, data=(images, labels))
    features = np.split(ensemble.features(images), 5, axis=1)
    centres = np.array([[own[labels == at].mean(axis=0) for at in range(3)] for own in features])
    for slot, clusters in enumerate(ensemble.decision.clusters):
        distances = np.linalg.norm(centres - clusters.means, axis=(1, 2))
        assert distances[slot] < np.delete(distances, slot).min() / 2


def test_a_finished_run_keeps_no_optimiser(run):
    assert not [path for path in checkpoints.read(run.checkpoints) if "optimizer" in path]


def test_offline_the_default_stops_and_says_how_to_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=r"Hugging Face Hub.*model\.pretrained=FOLDER"):
        dre_jax.fit(None, tmp_path / "run", data=published.tinted(12, 64))
    assert not (tmp_path / "run").exists()


def test_trunk_outputs_past_the_budget_are_refused(weights, monkeypatch):
    monkeypatch.setenv("DRE_CACHE_GIGABYTES", "1e-6")
    with pytest.raises(UserError, match="DRE_CACHE_GIGABYTES is 1e-06"):
        dre_jax.fit(data=published.tinted(12, 64))


@pytest.mark.parametrize(
    "fields",
    [
        {"method.name": "dre", "method.lams": (2.0, 10.0), "model.depth": 3},
        {"method.name": "dense", "model.depth": 1},
        {"method.name": "sne", "model.depth": 0, "data.val_size": 20},
    ],
)
@pytest.mark.slow
def test_each_method_and_depth_learns_from_a_config_that_lists_every_field(weights, fields):
    config = dre_jax.get_config(fields | {"model.pretrained": str(weights)})
    results = dre_jax.fit(config, data=published.tinted(200)).results
    assert results["test"]["ensemble"]["accuracy"] > 0.8
    assert results["out_of_fold"] == (fields["method.name"] == "dre")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"method.name": "rigl"}, "rigl trains from scratch"),
        ({"model.name": "resnet8"}, "Drop one"),
        ({"model.tokens": "class", "model.depth": 0}, "a transformer's last block"),
        ({"data.image_size": 18}, "such as 20"),
        ({"model.revision": "abc"}, "not those of model.revision"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(weights, tmp_path, fields, cause):
    with pytest.raises(UserError, match=cause):
        dre_jax.fit({"model.pretrained": weights} | fields, tmp_path, data=published.tinted(20))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("members", [2, 5, 8])
def test_folds_share_out_each_class_and_spare_a_lone_example(members):
    split = Split.of(np.zeros((62, 1, 1, 1), np.uint8), [0] * 41 + [1] * 20 + [2])
    dataset = Dataset(tuple("abc"), split, None, split)
    data = make_splits(dataset, DataConfig(out_of_fold=True), 0, members=members)
    counts = np.array([np.bincount(split.labels[data.folds == m], None, 3) for m in range(members)])
    assert np.all(np.abs(counts - np.array([[41, 20, 0]]) / max(members, 5)) < 1)
    assert data.member_examples == min(len(data.rows_of(m)) for m in range(members))
    with_val = Dataset(tuple("abc"), split, split, split)
    assert make_splits(with_val, DataConfig(out_of_fold=True), 0, members=members).folds is None


@pytest.mark.parametrize("classes", [2, 3])
def test_a_head_starts_at_scikit_learns_probe(classes):
    images, labels = published.tinted(90, classes=classes)
    features = images.mean(axis=(1, 2))
    kernel, bias = probes.linear_probe(features, labels, classes)
    scaled = (features - features.mean(0)) / np.sqrt(features.var(0).sum())
    expected = LogisticRegression(C=probes.INVERSE_PENALTY).fit(scaled, labels)
    assert_allclose(
        softmax(features @ kernel + bias, -1), expected.predict_proba(scaled), atol=0.01
    )


def test_summaries_count_alike_at_any_scale_and_not_at_all_if_constant():
    random = np.random.default_rng(0)
    features = random.normal(size=(4000, 10)) * np.repeat([3, 50, 0.01, 0], [4, 2, 2, 2]) + 1
    features[:, -1] += 1e-6 * random.normal(size=4000)

    def variances(members):
        views = heads.member_views(features, (4, 2, 2, 2), members)
        return np.add.reduceat(features.var(axis=0) * views**2, [0, 4, 6, 8], axis=1)

    assert_allclose(variances(1), [[1, 1 / 3, 1 / 3, 0]], rtol=1e-4)
    assert_allclose(variances(2), [[1, 1 / 2, 0, 0], [1, 0, 1, 0]], rtol=1e-4)
    assert_allclose(variances(4)[[0, 1, 3]], [[1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 0]], rtol=1e-4)
    few = features[:200] * heads.member_views(features[:200], (4, 2, 2, 2), 1)
    assert few[:, 4:6].var(axis=0).sum() == pytest.approx(few[:, :4].var(axis=0).sum() / 12)


@pytest.mark.slow
def test_a_budget_gives_no_more_epochs_than_the_recipe_and_scales_the_scores_for_its_steps(
    weights, monkeypatch
):
    def start(fields):
        monkeypatch.setattr(stages, "_train", lambda plan, _, state, __: (plan, state))
        plan = make_plan(requested_config(fields, data=data), data)
        return stages.run_stages(plan, None, time.monotonic())

    data = published.tinted(60, 64)
    plan, _ = start({"train.minutes": 10, "method.members": 2})
    assert (plan.config.train.epochs, plan.config.train.epoch_steps) == (10, 1)
    # One step an epoch cannot be cut, so a tight budget takes fewer epochs.
    assert budget._schedule(plan, 2 * 4.5, 1.0, 0) == {"train.epochs": 4}

    monkeypatch.setattr(stages, "fitted_to_budget", lambda p, *_: p.choosing({"train.epochs": 9}))
    plan, state = start({"train.minutes": 10, "method.members": 2, "train.epochs": 900})
    assert_trees_equal(state.members.trained, plan.trainer.initial_state().members.trained)


@pytest.mark.slow
def test_a_few_photos_are_all_learnt_and_judged_out_of_fold(weights, tmp_path, capsys):
    data, run = write_photos(tmp_path / "data", 21), tmp_path / "run"
    model = dre_jax.fit({"data.name": data, "model.depth": 0}, run)
    results = model.results
    assert results["training"]["examples"] == results["test"]["examples"] == 21
    assert "of 21 out-of-fold images" in capsys.readouterr().out
    stored = np.load(run / "predictions.npz")
    right = stored["val_logits"][0].argmax(axis=1) == stored["val_labels"]
    assert results["test"]["ensemble"]["accuracy"] == pytest.approx(right.mean())
    with pytest.raises(UserError, match="no test split"):
        dre_jax.evaluate(run, shift="synthetic")
    assert dre_jax.distill(run).results["test"]["examples"] == 5


def test_a_new_run_reads_whole_pictures_upright_in_their_usual_proportions(weights, tmp_path):
    turned = Image.Exif()
    turned[274] = 6
    for row in range(12):
        write_image(
            tmp_path / "ab"[row % 2] / f"{row}.jpg", picture(row, (64, 256, 3)), exif=turned
        )
    square = requested_config({"data.name": write_photos(tmp_path / ".square", 3)}).config.data
    data = requested_config({"data.name": tmp_path}).config.data
    assert (data.image_size, data.image_width) == (2 * square.image_size, square.image_size // 2)
    assert data.stretch
    given = {
        "data.name": tmp_path,
        "model.pretrained": weights,
        "data.image_size": square.image_size,
    }
    assert not requested_config(given).config.data.stretch

import csv

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dre_jax
from dre_jax import UserError
from dre_jax.data.decoding.survey import ReadOptions
from dre_jax.data.loading import read_dataset
from dre_jax.files import as_text
from dre_jax.inference.model_file import save_model
from dre_jax.main import main
from tests.helpers import TINY, Perceptron, curve_of, picture, refusal, splits_of, write_image

DATA = splits_of(TINY)


def test_files_folders_and_arrays_to_a_csv(finished_run, tmp_path, monkeypatch, capsys):
    folder, ensemble = finished_run
    monkeypatch.chdir(tmp_path)
    images = DATA.test.images()[:5]
    for name, image in zip(("=1+1.png", "more/a/é.BMP"), images, strict=False):
        write_image(tmp_path / name, image)
    np.save("many.npy", images[2:4, ..., 0])
    np.save("one.npy", images[4])
    command = f"predict {folder / 'model.safetensors'} =1+1.png more many.npy one.npy".split()
    options = "--out out.csv --probs --set --disagreement --coverage 0.5".split()  # noqa: SIM905
    assert main(command + options) == 0

    with (tmp_path / "out.csv").open(encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header.pop(1) == "decision"
    for row in rows:
        assert row.pop(1) == (
            "(unknown)" if row[6] == "true" else "(unsure)" if row[3] == "true" else row[1]
        )
    assert header[:7] == [
        "input",
        "label",
        "confidence",
        "unsure",
        "set",
        "disagreement",
        "unknown",
    ]
    inputs = ["'=1+1.png", "more/a/é.BMP", "many.npy[0]", "many.npy[1]", "one.npy[0]"]
    assert [row[0] for row in rows] == inputs
    logits = np.load(folder / "predictions.npz")["logits"][:, :5]
    probs = ensemble.calibrator.predict_proba(logits)
    assert_allclose(np.float64([row[8:] for row in rows]), probs, atol=1e-4)
    assert [int(row[1]) for row in rows] == probs.argmax(axis=1).tolist()
    sets = [set(map(str, np.flatnonzero(own))) for own in ensemble.conformal.predict_sets(logits)]
    assert [set(row[4].split("|")) - {""} for row in rows] == sets
    distinct = [len(set(votes)) for votes in logits.argmax(axis=-1).T]
    assert [row[5] for row in rows] == [{1: "0.000", 2: "0.667", 3: "1.000"}[n] for n in distinct]

    capsys.readouterr()
    assert main(command) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == ["=1+1.png", rows[0][1]]


def test_another_size_and_mode_is_preprocessed_as_in_training(finished_run, tmp_path):
    path = write_image(tmp_path / "a/big.png", picture(0, (40, 60, 4)))
    as_in_training = read_dataset(str(tmp_path), ReadOptions(model_shape=(8, 8, 1))).train.images()
    ensemble = finished_run[1]
    assert_array_equal(ensemble.predict(path).probs, ensemble.predict_proba(as_in_training))


def test_the_unsure_flag_holds_on_validation_data(finished_run):
    ensemble, images = finished_run[1], DATA.val.images()
    assert ensemble.predict(images).unsure is None
    assert abs(ensemble.predict(images, coverage=0.75).unsure.sum() - 16) <= 1
    found = ensemble.predict(images, risk=0.1)
    assert np.mean(found.label[~found.unsure] != DATA.val.labels[~found.unsure].astype(str)) <= 0.11
    with pytest.raises(UserError, match="calibrator saw none"):
        ensemble.with_calibrator(ensemble.calibrator).predict(images, risk=0.1)


def test_thresholds_by_hand():
    probs = np.array([[c, 1 - c] for c in (0.9, 0.8, 0.7, 0.6, 0.55)])
    curve = curve_of(probs, np.array([1, 0, 0, 0, 1]))
    assert [curve.least_confidence(risk, None) for risk in (0.1, 0.25, 0.5)] == [np.inf, 0.6, 0]
    assert [curve.least_confidence(None, share) for share in (0.4, 0.5, 1)] == [0.8, 0.7, 0]


@pytest.mark.parametrize("cell", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1"])
def test_formulas_stay_text(cell):
    assert (as_text(cell), as_text("-1"), as_text("a=b")) == ("'" + cell, "-1", "a=b")


def test_mistakes_lose_nothing(finished_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "in/a.png", picture(0))
    (tmp_path / "labels.csv").write_text("mine")
    np.save("floats.npy", np.zeros((2, 8, 8)))
    for flags, cause in {
        "in none.png": "no file or folder none.png",
        "floats.npy": "floats.npy: the array must be uint8",
        "in --out labels.csv": "no earlier output",
        "in --risk 5": "0.05 means 5%",
        "in --engine fast": "Unknown engine",
    }.items():
        assert cause in refusal(capsys, "predict", finished_run[0], *flags.split())
    model = finished_run[0] / "model.safetensors"
    assert "no earlier output" in refusal(capsys, "export", model, "--onnx", model)
    (tmp_path / "in/b.png").touch()
    command = ["predict", str(model), "in", "--out", "out.csv"]
    assert main(command) == 2
    assert not (tmp_path / "out.csv").exists()
    assert main([*command, "--skip-unreadable"]) == 0
    assert "in/b.png" in capsys.readouterr().out
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 2


@pytest.mark.slow
def test_a_student_learns_its_teachers_answers_and_not_the_labels(tmp_path, capsys):
    module, config = (
        Perceptron(10, 64),
        {"method.density": 0.9, "train.epochs": 6, "augment.pad": 0},
    )
    teacher = dre_jax.fit(config, tmp_path / "teacher", module=module)
    # This teacher calls every digit the next one.
    for member in teacher.members:
        member.params["Dense_1/kernel"] = np.roll(member.params["Dense_1/kernel"], 1, axis=1)
    save_model(teacher, tmp_path / "teacher/model.safetensors")
    changes = {"method.density": 0.5, "eval.order": "pool"}
    student = dre_jax.distill(
        tmp_path / "teacher", tmp_path / "student", config=changes, module=module
    )

    stored = np.load(tmp_path / "student/predictions.npz")
    assert len(student.members) == 1
    assert np.mean(stored["logits"][0].argmax(axis=1) == (stored["labels"] + 1) % 10) > 0.85
    assert student.results["teacher"]["ensemble"] == teacher.results["test"]["ensemble"]
    assert "Beside its teacher" in (tmp_path / "student/report.html").read_text(encoding="utf-8")
    assert " student " in capsys.readouterr().out


def test_a_student_needs_its_teachers_splits(finished_run, tmp_path, capsys):
    command = ("distill", finished_run[0], "--workdir")
    assert "teacher's data" in refusal(capsys, *command, tmp_path, "--config.seed=1")
    assert "folder of its own" in refusal(capsys, *command, finished_run[0])


@pytest.mark.parametrize(
    "table",
    [
        "b b.png\na.png\n",
        "```\nb b.png,\na.png,\n```",
        "id,note\nb b,x\na,\n",
        "Mine\nsize;file\n3;b b.png\n4;a.png",
    ],
)
def test_a_table_of_files_is_predicted_on(finished_run, tmp_path, table):
    paths = [
        str(write_image(tmp_path / name, DATA.test.images()[0])) for name in ("b b.png", "a.png")
    ]
    (tmp_path / "list.csv").write_text(table)
    assert finished_run[1].predict(tmp_path / "list.csv").input.tolist() == paths

import csv
import json
import re
import runpy

import jax
import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss

from dre_jax.config.fields import presets
from dre_jax.main import main
from dre_jax.runs.studies import compare as comparing
from dre_jax.runs.studies.file import read_study
from dre_jax.runs.studies.runs import distinct_runs
from dre_jax.runs.studies.table import latex, markdown
from tests.helpers import TINY, picture, plots, refusal

ONE = TINY | {"model.name": "mnist_net", "train.epochs": 1, "method.density": 0.4}
FIRST, SECOND = (ONE | {"method.lams": (5,), "method.first_member": slot} for slot in (0, 1))
ROWS = [
    {"name": "=a_1|<b>", "config": FIRST, "published": "90 / 1"},
    {"name": "joined", "configs": [FIRST, SECOND], "order": "pool", "cell": (1, 2), "panel": "<b>"},
    {"name": "drawn", "config": FIRST, "val_size": 30, "draws": 3, "point": ("TS", 30)},
    {"name": "one example", "config": FIRST, "val_size": 1, "draws": 12},
    {"name": "picked", "configs": [SECOND, FIRST], "members": [1]},
    {"name": "each", "configs": [FIRST, SECOND], "each_member": True, "order": "pool"},
    {"name": "diverges", "config": ONE | {"method.name": "dense", "train.learning_rate": 1e30}},
]


def write_study(path, rows, **settings):
    path.write_text(f"def get_config():\n    return {dict(rows=rows, **settings)!r}\n")
    return str(path)


@plots(are_drawn=True)
@pytest.mark.slow
def test_a_study_shares_runs_resumes_and_survives_a_failure(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("dre_jax.apps.report.run.write_report", lambda *arguments: None)
    settings = {"open_set": "digits", "open_set_classes": ("1",), "corrupted": 60}
    study = write_study(tmp_path / "study.py", ROWS, **settings)
    command = ["compare", "--config", study, "--workdir", str(out := tmp_path / "out")]
    assert main([*command, "--plan"]) == 0
    planned = capsys.readouterr().out
    assert "3 runs (--index 0 to 2) for 7 rows" in planned
    assert "Classes" not in planned  # They would be those of the blank stand-ins.
    assert not out.exists()
    assert main([*command, "--index", "1"]) == 0
    assert len(list(out.rglob("results.json"))) == 1
    capsys.readouterr()
    assert main(command) == 1
    shown = capsys.readouterr()
    assert ("Run 0 (" in shown.out, "Run 1 (" in shown.out) == (True, False)
    assert "2 (diverges, seed 0)" in shown.err
    assert "In one example: " in shown.out

    rows = json.loads((out / "table.json").read_text())["rows"]
    assert [row["seeds"] for row in rows.values()] == [1, 1, 1, 1, 1, 1, 0]
    runs = list(distinct_runs(read_study(study), out).values())[:2]
    stored, results = [np.load(r.folder.predictions) for r in runs], runs[0].folder.read_results()
    probs = softmax(np.float64(stored[0]["logits"][0] + stored[1]["logits"][0]) / 2, axis=1)
    joined, alone = rows["joined"]["mean"], rows["=a_1|<b>"]["mean"]
    assert joined["nll"] == pytest.approx(log_loss(stored[0]["labels"], probs), rel=1e-5)
    assert alone["ece"] == pytest.approx(results["test"]["ensemble"]["ece"], rel=1e-3)
    assert joined["parameters"] / 2 == alone["parameters"] == results["cost"]["parameters"]["kept"]
    assert alone["multiply_adds"] == results["cost"]["multiply_adds"]["kept"]
    assert rows["drawn"]["deviation"]["nll"] > 0
    singles = [
        log_loss(each["labels"], softmax(np.float64(each["logits"][0]), 1)) for each in stored
    ]
    assert rows["each"]["mean"]["nll"] == pytest.approx(np.mean(singles), rel=1e-4)
    assert rows["each"]["deviation"]["nll"] == pytest.approx(np.std(singles, ddof=1), abs=1e-4)
    assert rows["picked"]["mean"] == pytest.approx(alone)
    val_probs = softmax(np.float64(sum(each["val_logits"][0] for each in stored)) / 2, axis=1)
    assert joined["val_nll"] == pytest.approx(log_loss(stored[0]["val_labels"], val_probs), 1e-5)
    damaged = [np.load(run.folder.path / "corrupted_60.npz") for run in runs]
    said = sum(each["logits"][0] for each in damaged).argmax(axis=1)
    assert joined["corrupted_accuracy"] == np.mean(said == damaged[0]["labels"])

    with (out / "table.csv").open(encoding="utf-8") as file:
        first = next(csv.DictReader(file))
    assert (first["name"], first["published"]) == ("'=a_1|<b>", "90 / 1")
    page = (out / "study.html").read_text(encoding="utf-8")
    assert "<b>" not in page
    assert all(f"<h2>{t}" in page for t in ("Heat maps: &lt;b", "Curves", "Reliability", "Unknown"))


@pytest.mark.parametrize(
    ("asked", "cause"),
    [({"open_set": "cifar100"}, "cifar-100"), ({"shift": "cifar10_c"}, "CIFAR-10-C")],
)
def test_a_missing_set_stops_a_study_before_its_first_run(tmp_path, capsys, asked, cause):
    study = write_study(tmp_path / "study.py", ROWS[:1], **asked)
    assert cause in refusal(capsys, "compare", "--config", study, "--workdir", tmp_path / "o")
    assert not (tmp_path / "o").exists()


def test_rows_that_differ_only_in_their_corrections_or_images_share_no_run(tmp_path):
    changes = [{}, {"data.corrections": "audit.csv"}, {"data.images": "cropped"}]
    rows = [{"name": str(at), "config": ONE | each} for at, each in enumerate(changes)]
    runs = distinct_runs(read_study({"rows": rows}), tmp_path).values()
    assert len({run.folder.path for run in runs}) == 3


def test_names_stay_text_in_markdown_and_latex():
    table = [("", "ECE %"), ("[a]_1|$\\", "1 ± 2")]
    assert markdown(table).splitlines()[2] == r"| \[a\]\_1\|\$\\ | 1 ± 2 |"
    assert r"{[}a{]}\_1\textbar{}\$\textbackslash{} & 1 $\pm$ 2 \\" in latex(table)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([], "needs rows"),
        ([{"name": "a"}], "needs a name and a config"),
        ([ROWS[0], ROWS[0]], "twice"),
        ([ROWS[0] | {"sise": 2}], "Did you mean 'size'"),
        ([ROWS[0] | {"size": 2}], "more members than the 1"),
        ([ROWS[0] | {"members": (0, 1)}], "more members than the 1"),
        ([ROWS[0] | {"members": 3}], "members must be a list"),
        ([ROWS[0] | {"members": (0, 0)}], "distinct places"),
        ([ROWS[0] | {"members": (0,), "member": 0}], "beside member"),
        ([ROWS[0] | {"val_size": 99}], "larger validation split"),
        ([{"name": "a", "config": {"train.epoch": 1}}], "Row 'a': Unknown config field"),
        ([ROWS[0], {"name": "b", "config": {"method.name": "x"}}], "b, seed 0: Unknown method"),
    ],
)
def test_a_mistake_in_any_row_comes_before_the_first_run(rows, cause, tmp_path, capsys):
    study = write_study(tmp_path / "study.py", rows)
    assert cause in refusal(capsys, "compare", "--config", study, "--workdir", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_every_built_in_study_builds_its_configs_and_traces_its_models(tmp_path):
    for name in presets("studies"):
        for small in (False, True):
            study = read_study(name, small)
            comparing.check(study, distinct_runs(study, tmp_path))
            assert not (small and any(row.published for row in study.rows))
    study = read_study("dre_lambda")
    assert (len(study.rows), len(distinct_runs(study, tmp_path))) == (162, 28)


def test_the_multi_view_data():
    study = runpy.run_path(presets("studies")["multi_view"])
    model = study["Model"](noise=0, examples=2000)
    inputs, labels = map(np.asarray, study["sample"](jax.random.key(0), model, 0.25))
    shown = inputs.max(axis=1)[:, :12].reshape(-1, 4, 3) > 0
    own, borrowed = shown[range(2000), labels], shown[range(2000), (labels + 1) % 4]
    assert set(map(tuple, own.tolist())) == {(True, True, False), (False, False, True)}
    assert own[:, 2].mean() == pytest.approx(0.25, abs=0.03)
    assert set(map(tuple, borrowed.tolist())) == {(True, False, False)}


@pytest.mark.slow
def test_the_multi_view_study_finds_the_lemma_and_the_theorem(tmp_path):
    assert main(["compare", "--config", "multi_view", "--small", "--workdir", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "table.json").read_text())["rows"]
    plain, robust = rows["lam inf"]["mean"], rows["lam 2"]["mean"]
    assert robust["rare_alignment"] > plain["rare_alignment"]
    assert robust["spurious_probability"] < plain["spurious_probability"]


@pytest.mark.slow
def test_a_study_refuses_runs_of_data_that_has_changed(tmp_path, capsys):
    def save(name, seed):
        np.savez(tmp_path / name, x_train=picture(seed, (40, 8, 8, 1)), y_train=np.arange(40) % 2)

    config = {"data.name": str(tmp_path / "a.npz"), "model.width": 2, "train.epochs": 1}
    rows = [{"name": "a", "config": config | {"method.lams": (5,)}}]
    study = write_study(tmp_path / "study.py", rows, open_set=str(tmp_path / "b.npz"))
    command = ["compare", "--config", study, "--workdir", str(tmp_path / "out")]
    save("a.npz", 0)
    save("b.npz", 1)
    assert main(command) == main(command) == 0
    for name in ("b.npz", "a.npz"):
        save(name, 2)
        assert re.search(f"{name} ha(s|ve) changed", refusal(capsys, *command))

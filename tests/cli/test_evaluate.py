import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import dre_jax
from dre_jax.main import main
from dre_jax.runs.folder import RunFolder
from tests.helpers import TINY, picture, plots, refusal, splits_of, write_image

TEST = splits_of(TINY).test
NOISE = picture(0, (30, 8, 8, 1))


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run[0], tmp_path / "run")


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("dre_jax.apps.report.run.write_report", lambda *arguments: None)


@pytest.mark.slow
@plots(are_drawn=True)
def test_everything_joins_the_results_and_the_report(run, finished_run, tmp_path, capsys):
    chosen = np.flatnonzero(np.isin(TEST.labels, (3, 7)))
    for row in chosen:
        write_image(tmp_path / f"new/{TEST.labels[row]}/{row}.png", TEST.images(row))
    for index, image in enumerate(NOISE):
        write_image(tmp_path / f"odd/{index}.png", image)
    new, odd = tmp_path / "new", tmp_path / "odd"
    flags = f"--data {new} --shift synthetic --open-set {odd}"
    assert main(["evaluate", str(run), *flags.split()]) == 0

    results, ensemble = json.loads((run / "results.json").read_text()), finished_run[1]
    assert {key: results[key] for key in ensemble.results} == ensemble.results
    probs = ensemble.predict_proba(TEST.images(chosen))
    expected = log_loss(TEST.labels[chosen], probs, labels=range(10))
    assert results["evaluations"][str(new)]["ensemble"]["nll"] == pytest.approx(expected, rel=1e-4)

    shift = results["shift"][f"synthetic on {new}"]
    cells = [f for kind in shift["corruptions"].values() for f in kind["severities"].values()]
    assert len(cells) == 50
    assert shift["mean"]["ece"] == pytest.approx(np.mean([cell["ece"] for cell in cells]))
    assert shift["severities"]["5"]["nll"] > shift["clean"]["nll"] == pytest.approx(expected, 1e-4)

    confidence = np.concatenate([probs, ensemble.predict_proba(NOISE)]).max(axis=1)
    scores = results["open_set"][f"{odd} on {new}"]["scores"]
    truth = np.arange(len(confidence)) >= len(probs)
    assert scores["top_probability"]["auroc"] == pytest.approx(roc_auc_score(truth, -confidence))
    assert list(scores) == ["detector", "top_probability", "entropy", "mutual_information"]

    for text in ((run / "report.html").read_text(encoding="utf-8"), capsys.readouterr().out):
        assert all(title in text for title in ("Evaluation on", "Under shift", "Unknown classes"))
        assert "CIFAR-" not in text


def write_benchmark(folder):
    """Severity 1 is the clean test split, and the others are blank."""
    folder.mkdir()
    np.save(folder / "labels.npy", np.tile(TEST.labels, 5))
    np.save(folder / "fog.npy", np.pad(TEST.images(), ((0, 400), (0, 0), (0, 0), (0, 0))))
    np.save(folder / "spatter.npy", np.tile(TEST.images(), (5, 1, 1, 1)))


def test_a_benchmarks_severities_and_extras(run, tmp_path, no_report):
    write_benchmark(tmp_path / "CIFAR-10-C")
    added = dre_jax.evaluate(run, shift="cifar10_c", data_dir=tmp_path, test_size=50)
    shift = added["shift"]["cifar10_c, test size 50"]
    accuracies = [figures["accuracy"] for figures in shift["severities"].values()]
    assert accuracies == [shift["clean"]["accuracy"], *[pytest.approx(0.1)] * 4]
    assert not shift["corruptions"]["spatter"]["in_mean"]
    assert shift["title"] == "CIFAR-10-C (only 5 of its 75 sets)"


def test_chosen_classes_other_bins_and_the_runs_own_data(run, no_report):
    unknown = (NOISE, ["a", "b", "c"] * 10)
    added = dre_jax.evaluate(run, open_set=unknown, open_set_classes=["a", "c"])
    assert added["open_set"]["(arrays) (a, c)"]["unknown_examples"] == 20
    # Evaluating on the training source must not use its training images.
    unseen = dre_jax.evaluate(run, data="digits")["evaluations"]["digits"]
    assert (unseen["examples"], unseen["left_out"]) == (1797 - 512 - 64, 512 + 64)
    figures = dre_jax.evaluate(run, bins=1)["evaluations"]["test, 1 bins"]["ensemble"]
    assert figures["ece"] == pytest.approx(abs(figures["confidence_gap"]))
    assert len(dre_jax.load(run).results["evaluations"]) == 2


def test_the_open_set_can_be_a_share_of_the_test_split(finished_run, tmp_path, no_report):
    run = shutil.copytree(finished_run[0], tmp_path / "run")
    added = dre_jax.evaluate(run, open_set=picture(0, (50, 8, 8, 1)), open_set_share=0.2)
    assert added["open_set"]["(arrays)"]["unknown_examples"] == 20


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data new", "classes that the model does not know: 'cat'"),
        ("--data cifar10_c", "--shift cifar10_c"),
        ("--shift syntetic", "Did you mean 'synthetic'"),
        ("--shift cifar100_c", "100 classes and the model 10"),
        ("--shift new", "not laid out like"),
        ("--shift synthetic --open-set new --open-set-classes cta", "Did you mean 'cat'"),
        ("--open-set-classes cat", "which is not given"),
        ("--bins 0", "bins must be"),
    ],
)
def test_mistakes_come_before_any_work(run, tmp_path, monkeypatch, capsys, flags, cause):
    write_image(tmp_path / "new/cat/a.png", NOISE[0])
    monkeypatch.chdir(tmp_path)
    before = (run / "results.json").read_bytes()
    assert cause in refusal(capsys, "evaluate", "run", *flags.split())
    assert (run / "results.json").read_bytes() == before


def test_the_flag_that_a_table_asks_for_is_taken(run, tmp_path, capsys, no_report):
    for row in range(12):
        write_image(tmp_path / f"{row}.png", TEST.images(row))
    lines = [f"{row}.png,{TEST.labels[row]},site {row % 2}" for row in range(12)]
    (table := tmp_path / "t.csv").write_text("\n".join(["image,digit,site", *lines]))
    flag = "--config.data.label_column"
    for command in (["evaluate", run], ["compare", run, run]):
        assert flag in refusal(capsys, *command, "--data", table)
        assert main([*map(str, command), f"--data={table}", f"{flag}=digit"]) == 0
        assert "how --data is read" in refusal(capsys, *command, f"{flag}=digit")
    assert RunFolder(run).read_results()["evaluations"][str(table)]["examples"] == 12
    assert RunFolder(run).read_config().data.label_column is None

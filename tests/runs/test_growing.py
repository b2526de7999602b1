"""Data that grows: splits that stay, warm starts, and whether the new run is better."""

import numpy as np
import pytest
from scipy.stats import binom

import dre_jax
from dre_jax.config.fields import read_config, values_of
from dre_jax.main import main
from dre_jax.metrics.sampling import paired_change
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.run_data import own_splits
from tests.helpers import refusal, splits_of

STABLE = {"data.out_of_fold": True}
RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(3, size=900)
IMAGES = np.uint8(RANDOM.normal(100, 20, (900, 8, 8, 1)) + 30 * np.eye(8)[LABELS][..., None, None])


def places(splits):
    """By digest: a fold, -1 for none, or the split's name."""
    folds = np.full(len(splits.train), -1) if splits.folds is None else splits.folds
    found = dict(zip(splits.train.digests(), folds.tolist(), strict=True))
    for name in splits.splits().keys() - {"train"}:
        found |= dict.fromkeys(getattr(splits, name).digests(), name)
    return found


def split(rows, labels=LABELS, **fields):
    config = read_config(STABLE | {f"data.{name}": value for name, value in fields.items()})
    return splits_of(values_of(config), (IMAGES[rows], labels[rows]), members=5)


@pytest.mark.parametrize("fields", [{}, {"out_of_fold": False}])
def test_an_image_keeps_its_place_as_others_are_added_removed_or_relabelled(fields):
    first = places(split(slice(600), **fields))
    relabelled = np.where(np.arange(900) % 7, LABELS, (LABELS + 1) % 3)
    second = places(split(slice(100, 900), relabelled, **fields))
    assert [first[d] for d in first if d in second] == [second[d] for d in first if d in second]
    assert [*second.values()].count("test") == pytest.approx(160, abs=35)


def test_small_classes_are_tested_and_learnt_by_every_member():
    labels = np.r_[np.arange(3, 23).repeat(3), LABELS[60:]]
    splits = split(slice(300), labels)
    assert set(splits.test.labels) == set(labels)
    for slot in range(5):
        assert set(splits.train.labels[splits.rows_of(slot)]) == set(labels)


def test_a_paired_change_is_mcnemars_test_and_its_interval_holds():
    before, after = np.arange(50) < 30, np.arange(50) >= 3
    assert paired_change(before, after, None).p_value == pytest.approx(2 * binom.cdf(3, 23, 0.5))
    random, groups = np.random.default_rng(0), np.arange(60).repeat(4)
    draws = (random.random((2, 60))[:, groups] < [[0.8], [0.9]] for _ in range(300))
    changes = [paired_change(*each, groups) for each in draws]
    assert 0.92 < np.mean([each.low < 0.1 < each.high for each in changes]) < 0.99


@pytest.mark.slow
def test_a_warm_start_learns_what_was_added_and_is_compared_fairly(tmp_path, capsys):
    fields = {"data.out_of_fold": True, "train.epochs": 3, "model.width": 4, "method.density": 1.0}
    old_rows = np.flatnonzero(LABELS < 2)[:300]
    for name, rows in (("old", old_rows), ("new", slice(None))):
        np.savez(tmp_path / f"{name}.npz", x_train=IMAGES[rows], y_train=LABELS[rows])
    old, new = RunFolder(tmp_path / "a"), RunFolder(tmp_path / "b")
    dre_jax.fit(fields | {"data.name": tmp_path / "old.npz"}, old.path)
    warm = {"train.start_from": old.path, "train.epochs": 6, "data.name": tmp_path / "new.npz"}
    assert dre_jax.fit(warm, new.path).results["out_of_fold"]
    first, second = (own_splits(run, run.read_config()).splits for run in (old, new))
    assert places(first).items() <= places(second).items()
    assert len(second.train) > 650

    capsys.readouterr()
    assert main(["compare", str(old.path), str(new.path)]) == 0
    said, tested = capsys.readouterr().out, second.test.take(second.test.labels < 2)
    answers = (dre_jax.load(run.path).predict(tested.images()).label for run in (old, new))
    a, b = (np.mean(each.astype(int) == tested.labels) for each in answers)
    assert (
        f"On {len(tested)} images that neither learnt, A is right on {a:.1%} and B on {b:.1%}"
        in said
    )
    assert "Only B knows 2" in said
    assert "Mended (" in (new.path / "comparison.html").read_text(encoding="utf-8")
    assert "Give two runs" in refusal(capsys, "compare", old.path)

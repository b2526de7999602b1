import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from dre_jax import DreWarning, UserError, metrics
from dre_jax.calibration import fit_calibrator, fit_conformal, fit_temperature
from dre_jax.pooling import pool
from dre_jax.runs.predictions import read_predictions
from tests.helpers import ensemble_logits

BEST = 2 / np.log(3)
(LOGITS,), LABELS = ensemble_logits(members=1, examples=40, classes=3)
PROBS, NAMES = softmax(LOGITS, axis=1), np.array(["cat", "dog", "eel"])


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3, 1e6])
@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min, np.finfo(np.float64).min])
def test_a_masked_class_changes_nothing_at_any_scale(scale, mask):
    logits = np.array([[2 * scale, 0, mask]] * 4, np.result_type(mask))
    assert_allclose(fit_temperature(logits, [0, 0, 0, 1]), BEST * scale, rtol=1e-4)
    probs = fit_calibrator(logits, [0, 0, 0, 1]).predict_proba(logits)
    assert_allclose(probs[0], [0.75, 0.25, 0], atol=1e-4)


def test_one_column_is_class_one():
    assert_allclose(fit_temperature([[2]] * 4, [[1], [1], [1], [0]]), BEST, rtol=1e-5)
    assert_allclose(
        fit_calibrator([[2]] * 4, [1, 1, 1, 0]).predict_proba([[2]]), [[0.25, 0.75]], 1e-4
    )
    assert_allclose(metrics.nll([[0.75], [0.75]], [1, 0]), -np.log([0.75, 0.25]).mean(), rtol=1e-6)


def test_tensors_of_any_kind_are_read():
    torch = pytest.importorskip("torch")
    logits, labels = torch.tensor([[2.0, 0.0]] * 4, requires_grad=True), torch.tensor([0, 0, 0, 1])
    for own in (logits, logits.bfloat16()):
        assert_allclose(fit_temperature(own, labels), BEST, rtol=1e-5)
        assert_allclose(fit_calibrator([own, own], labels).temperature, BEST, rtol=1e-5)
        assert metrics.accuracy(own.softmax(1), labels) == 0.75
        assert metrics.auroc(own[:, 1], own[:, 0]) == 1


def test_probabilities_given_as_logits_are_named(tmp_path):
    np.savez(tmp_path / "a.npz", logits=PROBS, labels=LABELS)
    for call in (
        *(
            lambda fit=fit: fit(PROBS, LABELS)
            for fit in (fit_temperature, fit_calibrator, fit_conformal)
        ),
        lambda: pool(PROBS[None]),
        lambda: read_predictions(tmp_path / "a.npz"),
    ):
        with pytest.raises(UserError, match="logits holds probabilities"):
            call()
    with pytest.warns(DreWarning, match="logits holds probabilities"):
        fit_calibrator(LOGITS, LABELS).predict_proba(PROBS)


def read(tmp_path, header, *columns, mark=","):
    rows = (mark.join(map(str, row)) for row in zip(*columns, strict=True))
    text = "\n".join([header, *rows])
    (tmp_path / "a.csv").write_text(text.replace(".", ",") if mark == ";" else text)
    return read_predictions(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("header", "columns", "mark"),
    [
        ("label,cat,dog,eel", (NAMES[LABELS], *PROBS.T), ","),
        ("label;cat;dog;eel", (NAMES[LABELS], *LOGITS.T), ";"),
        (",cat,dog,eel,y_true,y_pred", (range(40), *LOGITS.T, LABELS * 1.0, LABELS[::-1]), ","),
        ("Label,P_Cat,P_Dog,P_Eel", (NAMES[LABELS], *PROBS.T), ","),
        ("age,logit_cat,logit_dog,logit_eel,target", (range(40), *LOGITS.T, LABELS), ","),
        (
            "input,label,confidence,p_cat,p_dog,p_eel,true_label",
            (range(40), NAMES[PROBS.argmax(1)], PROBS.max(1), *PROBS.T, NAMES[LABELS]),
            ",",
        ),
    ],
)
def test_predictions_in_a_table(tmp_path, header, columns, mark):
    found = read(tmp_path, header, *columns, mark=mark)
    assert (found.class_names, found.test.labels.tolist()) == (tuple(NAMES), LABELS.tolist())
    assert_allclose(softmax(found.test.logits[0], axis=1), PROBS, atol=1e-6)


def test_a_table_may_have_a_validation_split(tmp_path):
    found = read(tmp_path, "split,label,0,1,2", ["val"] * 30 + ["Test"] * 10, LABELS, *LOGITS.T)
    assert_allclose(found.val.logits[0], LOGITS[:30])
    assert found.test.labels.tolist() == LABELS[30:].tolist()


@pytest.mark.parametrize(
    ("header", "columns", "cause"),
    [
        ("label,age,cat,dog,eel", (NAMES[LABELS], range(40), *PROBS.T), "no label is age"),
        ("label,cat,dog,eel", (LABELS + 1, *PROBS.T), "the label '3', which is none of"),
        ("label,cat,dog,eel", (LABELS, *(100 * PROBS.T)), "not every row sums to 1"),
        ("label,cat,dog", (LABELS, LABELS, [""] * 40), "line 2 has '' under 'dog'"),
        ("input,label,confidence,p_0,p_1", [LABELS] * 5, "the model's own answer"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, header, columns, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, header, *columns)

import pytest


@pytest.mark.parametrize(
    ("model", "tuned"), [("resnet18", False), ("resnet18", True), ("resnet50", False)]
)
@pytest.mark.slow
def test_one_step_gives_pytorchs_loss_and_score_gradients(model, tuned, monkeypatch):
    torch = pytest.importorskip("torch")
    from benchmarks.our_step import setup
    from benchmarks.parity import first_step_errors

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    start = setup(model, 10, {"model.width": 8, "method.density": 0.9})
    loss_error, gradient_error = first_step_errors(*start, tuned=tuned)
    assert loss_error < 1e-4
    # Rounding flips a few ReLUs, and the deeper network magnifies that.
    assert gradient_error < {"resnet18": 1e-4, "resnet50": 3e-2}[model]

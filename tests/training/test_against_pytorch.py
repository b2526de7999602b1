import pytest


@pytest.mark.parametrize("model", ["resnet18", "resnet50"])
def test_one_step_gives_pytorchs_loss_and_score_gradients(model):
    pytest.importorskip("torch")
    from benchmarks.train_step import Contest

    contest = Contest(model, 10, **{"model.width": 8, "method.density": 0.9})
    loss_error, gradient_error = contest.first_step_errors()
    assert loss_error < 1e-4
    # Rounding flips a few ReLUs, and the deeper network magnifies that.
    assert gradient_error < {"resnet18": 1e-4, "resnet50": 3e-2}[model]

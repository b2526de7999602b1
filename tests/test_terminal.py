import pytest

from dre_jax import terminal


@pytest.mark.parametrize("resumed_at", [0, 5000])
def test_the_time_remaining_forgets_a_slow_start(monkeypatch, capsys, resumed_at):
    now = 0
    monkeypatch.setattr(terminal.time, "monotonic", lambda: now)
    with terminal.progress("Training", resumed_at + 700) as advance:
        for step in range(1, 101):
            now += 301 if step == 5 else 1  # A second shape compiles.
            advance(resumed_at + step)
    # The last line comes at step 65, and 635 steps of a second are left.
    assert capsys.readouterr().out.endswith("10.6 min left\n")

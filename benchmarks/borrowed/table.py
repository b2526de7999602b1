"""What the stages have left so far, as Markdown for docs/gpu.md."""

import json

PAPER = "| The paper's `cifar10` | 200 | 94.6 | 0.7 | | |"
WHOLE_STEPS = 78_200


def table(out, runs, machine, outcomes):
    """``runs`` has each training stage's folder, and ``outcomes`` how each stage ended."""
    lines = [machine, "", "| Run | Epochs | Accuracy % | ECE % | NLL | Training |"]
    lines += ["|---" + "|--:" * 5 + "|", *filter(None, map(_run_row, runs.items())), PAPER]
    if (out / "step.json").exists():
        lines += ["", *_step_rows(json.loads((out / "step.json").read_text()))]
    lines += ["", *(f"- {name}: {outcome}" for name, outcome in outcomes.items())]
    return "\n".join(lines) + "\n"


def _run_row(run):
    name, folder = run
    if not (folder / "results.json").exists():
        return None
    results = json.loads((folder / "results.json").read_text())
    test = results["test"]["ensemble"]
    training = results["training"]
    figures = f"{100 * test['accuracy']:.1f} | {100 * test['ece']:.1f} | {test['nll']:.3f}"
    return f"| `{name}` | {training['epochs']} | {figures} | {training['seconds'] / 60:.1f} min |"


def _step_rows(steps):
    rival = min((seconds for name, seconds in steps.items() if "ours" not in name), default=None)
    yield "| Three members' step | Time | Against the fastest PyTorch | 200 epochs, estimated |"
    yield "|---|--:|--:|--:|"
    for name, seconds in steps.items():
        ratio = f"{rival / seconds:.2f}" if rival else ""
        whole = WHOLE_STEPS * seconds / 60
        yield f"| {name} | {1000 * seconds:.1f} ms | {ratio} | {whole:.0f} min |"

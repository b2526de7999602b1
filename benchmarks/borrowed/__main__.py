"""Run the stages in order of worth, within a deadline. It needs no network and no install."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.borrowed import packing
from benchmarks.borrowed.table import table

# The most minutes that each may take. The first two run side by side.
STAGES = {"ahead": 4, "tests": 4, "step": 4, "cifar10": None, "fast": 3, "photos": 3}
TRAINING = {"cifar10": "cifar10", "fast": "cifar10_fast", "photos": "photos"}
CONTENDERS = (
    *("ours-bfloat16", "compiled-bfloat16", "tuned-bfloat16", "ours-together-bfloat16"),
    *("ours-float32", "paper"),
)
DESCRIBE = """import jax, torch
print(f"{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}, "
      f"PyTorch {torch.__version__}")"""


def parse():
    parser = argparse.ArgumentParser(".ci/gpu", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; default: all")
    add("--out", type=Path, default=Path("runs/gpu"), help="for table.md, logs and runs")
    add("--wheels", type=Path, default=Path("wheels"), help="what this machine lacks")
    add("--fetch-wheels", action="store_true", help="only fill that folder, with a network")
    add("--python-version", default="3.12", help="of the borrowed machine, for the wheels")
    add("--deadline", type=float, default=20, help="minutes for everything (default: 20)")
    add("--minutes", type=float, default=8, help="for cifar10 (default: 8); 0 is all 200 epochs")
    add("--data", help="part of CIFAR-10, in place of the whole set under DRE_DATA_DIR")
    add("--photos", help="labelled photos (default: 5,000 images of CIFAR-10, enlarged)")
    add("--tiny", action="store_true", help="try all this at a tiny size, without a GPU")
    parser.epilog = "A flag --config.FIELD=VALUE is passed to every run."
    options, flags = parser.parse_known_intermixed_args()
    unknown = [flag for flag in flags if not (flag.startswith("--config.") and "=" in flag)]
    if unknown := unknown + [name for name in options.stages if name not in STAGES]:
        parser.error(f"unknown: {' '.join(unknown)}")
    options.flags = flags
    return options


def run_flags(name, options):
    fields = {"data.name": options.data} if options.data else {}
    if name == "photos":
        enlarged = {"data.name": "cifar10", "data.image_size": 224}
        enlarged |= {"data.train_size": 5000, "data.test_size": 2000}
        fields = {"data.name": options.photos} if options.photos else enlarged | fields
        if (options.wheels / packing.NETWORK).is_dir():
            fields["model.pretrained"] = (options.wheels / packing.NETWORK).absolute()
    if name == "cifar10" and options.minutes:
        fields["train.minutes"] = options.minutes
    if options.tiny:
        fields |= {"train.epochs": 1, "data.train_size": 50, "data.test_size": 20}
        fields |= {"data.image_size": 28} if name == "photos" else {"model.width": 4}
        fields |= {"data.val_size": 50} if name == "fast" else {}
        fields |= {"model.name": "resnet8"} if name == "cifar10" else {}
    return [*(f"--config.{field}={value}" for field, value in fields.items()), *options.flags]


def commands(name, options):
    """The modules of a stage with their arguments. They run side by side."""
    size = ["resnet8", "--batch-size=4"] if options.tiny else ["resnet50", "--batch-size=128"]
    step = ["benchmarks.train_step", f"--cache={options.out / 'cache'}", "--models", *size]
    if name == "ahead":
        runs = [
            ["benchmarks.borrowed.ahead", TRAINING[run], *run_flags(run, options)]
            for run in ("cifar10", "fast")
        ]
        slowest = CONTENDERS[:1] if options.tiny else CONTENDERS[:2] + CONTENDERS[3:5]
        return runs + [[*step, "--repeats=1", "--only", each] for each in slowest]
    if name == "tests":
        chosen = ["-k", "largest or attention"] if options.tiny else []
        plain = "--override-ini=addopts=--import-mode=importlib"
        return [["pytest", "tests/gpu/test_gpu.py", "--verbose", plain, *chosen]]
    if name == "step":
        contenders = CONTENDERS[:3:2] if options.tiny else CONTENDERS
        return [[*step, f"--json={options.out / 'step.json'}", "--only", *contenders]]
    place = ["--config", TRAINING[name], f"--workdir={options.out / name}"]
    return [["dre_jax.main", *place, *run_flags(name, options)]]


def start(name, options):
    with (options.out / f"{name}.txt").open("a") as log:
        return [
            subprocess.Popen(
                [sys.executable, "-m", *command], stdout=log, stderr=log, start_new_session=True
            )
            for command in commands(name, options)
        ]


def outcome(processes, deadline):
    try:
        statuses = [process.wait(max(0, deadline - time.monotonic())) for process in processes]
    except subprocess.TimeoutExpired:
        return "stopped at its time limit"
    finally:
        for process in processes:
            stop(process)
    return f"FAILED with status {max(statuses, key=abs)}" if any(statuses) else "done"


def stop(process):
    for number in (signal.SIGTERM, signal.SIGKILL):  # The first lets a run save.
        try:
            os.killpg(process.pid, number)
            process.wait(30)
        except (ProcessLookupError, subprocess.TimeoutExpired):
            continue


def run_stages(options):
    deadline = time.monotonic() + 60 * options.deadline
    machine = subprocess.check_output([sys.executable, "-c", DESCRIBE], text=True).strip()
    print(machine)
    if " x cpu," in machine and not options.tiny:
        sys.exit("JAX sees no GPU. To try the stages without one, add --tiny.")
    wanted = [name for name in STAGES if name in options.stages or not options.stages]
    untimed = [name for name in wanted if name in ("ahead", "tests")]
    runs = {name: options.out / name for name in TRAINING}
    outcomes = {}
    for names in [untimed, *([name] for name in wanted if name not in untimed)]:
        began = time.monotonic()
        started = {name: start(name, options) if began < deadline else None for name in names}
        for name, processes in started.items():
            limit = began + 60 * STAGES[name] if STAGES[name] and not options.tiny else deadline
            ending = outcome(processes, min(limit, deadline)) if processes else "no time was left"
            outcomes[name] = f"{ending}, after {time.monotonic() - began:.0f} s"
            print(f"{name}: {outcomes[name]}", flush=True)
            (options.out / "table.md").write_text(table(options.out, runs, machine, outcomes))
    print((options.out / "table.md").read_text())
    return all(text.startswith("done") for text in outcomes.values())


def main():
    options = parse()
    if options.fetch_wheels:
        return packing.fetch(options.wheels, options.python_version)
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as unpacked:
        packing.unpack(options.wheels, unpacked)
        paths = [str(Path.cwd()), unpacked, os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        os.environ["PYTHONUNBUFFERED"] = "1"
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(options.out.absolute() / "cache/jax")
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the card.
        os.environ.setdefault("XLA_FLAGS", "")  # Unset, the tests would turn optimisation off.
        if options.tiny:
            os.environ["DRE_GPU_TESTS_ANYWHERE"] = "1"
        sys.exit(not run_stages(options))


if __name__ == "__main__":
    main()

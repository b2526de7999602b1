"""The long jobs behind the page's buttons. Each runs as the command that a user would type."""

import functools
import itertools
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dre_jax.apps.compare import PAGE, compare_runs
from dre_jax.apps.report.run import verdict
from dre_jax.data.corrections import Line, read_lines
from dre_jax.data.listing.decisions import source_and_decisions
from dre_jax.errors import UserError
from dre_jax.runs.folder import RunFolder


class Tasks:
    """One at a time."""

    def __init__(self, source: Path, fields: Mapping[str, Any], workdir: Path) -> None:
        self._source = source
        self._flags = ["--config=photos", f"--data={source}", "--skip-unreadable"]
        self._flags += [f"--config.{name}={value}" for name, value in fields.items()]
        self._workdir = workdir
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._status: dict[str, Any] = {"running": None, "verdict": []}
        self._training: RunFolder | None = None
        self.findings: list[Line] | None = None
        # Another folder of the same name has the same workdir.
        runs = sorted(
            (each for each in workdir.glob("[0-9]*") if each.name.isdecimal()),
            key=lambda each: -int(each.name),
        )
        self.last_run = next(filter(self._is_own, runs), None)

    def status(self) -> dict[str, Any]:
        run = self.last_run
        pages = {"run": run and str(run), "has_comparison": bool(run and (run / PAGE).exists())}
        share = 0.0
        if self._training and (done := len(self._training.read_epochs())):
            share = done / (self._training.read_config().train.epochs + 1)
        return self._status | pages | {"has_audit": self.findings is not None, "share": share}

    def start(self, name: str, compares: bool = True) -> None:
        if not self._lock.acquire(blocking=False):
            raise UserError("Another job is still running.")
        self._status = {"running": name, "verdict": []}
        job = functools.partial(self._train, compares) if name == "train" else self._audit
        threading.Thread(target=self._guarded, args=[job], daemon=True).start()

    def stop(self) -> None:
        if self._process:
            self._process.terminate()

    def _is_own(self, run: Path) -> bool:
        folder = RunFolder(run)
        return (
            folder.is_finished()
            and source_and_decisions(Path(folder.read_config().data.name))[0] == self._source
        )

    def _guarded(self, job: Callable[[], None]) -> None:
        try:
            job()
        except (UserError, OSError) as error:
            self._status["error"] = str(error)
        finally:
            self._status["running"] = None
            self._training = None
            self._lock.release()

    def _train(self, compares: bool) -> None:
        numbers = (self._workdir / str(number) for number in itertools.count(1))
        run = next(each for each in numbers if not each.exists())
        self._training = RunFolder(run)
        self._run("train", *self._flags, f"--workdir={run}")
        lines = [
            line
            for line in verdict(self._training.read_results())
            if line.label not in ("Data", "Next")
        ]
        if self.last_run and compares:
            try:
                lines = compare_runs(self.last_run, run, None, None).sections[0].lines + lines
            except UserError as error:
                self._status["verdict"].append(f"No comparison: {error}")
        self._status["verdict"] += map(": ".join, lines)
        self.last_run = run

    def _audit(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self._run("audit", *self._flags, f"--out={folder}")
            self.findings = [line for *_, line in read_lines(f"{folder}/audit.csv")]

    def _run(self, *arguments: str) -> None:
        command = [sys.executable, "-m", "dre_jax.main", *arguments]
        self._process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace"
        )
        errors = self._process.communicate()[1]
        if self._process.returncode:
            raise UserError(errors.rpartition("Error: ")[2].strip())

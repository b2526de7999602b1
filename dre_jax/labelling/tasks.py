"""The long jobs behind the page's buttons. Each runs as the command that a user would type."""

import itertools
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dre_jax.data.corrections import Line, read_lines
from dre_jax.errors import UserError
from dre_jax.jobs.compare import PAGE
from dre_jax.runs.folder import RunFolder

_VERDICT = re.compile(r"(Caution|Accuracy|Weakest \w+|Trust|Verdict|Evidence|New classes): ")


class Tasks:
    """One at a time."""

    def __init__(self, table: Path, fields: Mapping[str, Any], workdir: Path) -> None:
        self._flags = ["--config=photos", f"--data={table}", "--skip-unreadable"]
        self._flags += [f"--config.{name}={value}" for name, value in fields.items()]
        self._workdir, self._lock = workdir, threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self.findings: list[Line] | None = None
        self._status: dict[str, Any] = {"running": None, "line": "", "share": 0, "verdict": []}

    @property
    def last_run(self) -> Path | None:
        runs = [each for each in self._workdir.glob("[0-9]*") if each.name.isdecimal()]
        finished = [each for each in runs if RunFolder(each).is_finished()]
        return max(finished, key=lambda each: int(each.name), default=None)

    def status(self) -> dict[str, Any]:
        run = self.last_run
        pages = {"run": run and str(run), "has_comparison": bool(run and (run / PAGE).exists())}
        return self._status | pages | {"has_audit": self.findings is not None}

    def start(self, name: str) -> None:
        if not self._lock.acquire(blocking=False):
            raise UserError("Another job is still running.")
        self._status = {"running": name, "line": "Starting", "share": 0, "verdict": []}
        job = self._train if name == "train" else self._audit
        threading.Thread(target=self._guarded, args=[job], daemon=True).start()

    def stop(self) -> None:
        if self._process:
            self._process.terminate()

    def _guarded(self, job: Callable[[], None]) -> None:
        try:
            job()
        except (UserError, OSError) as error:
            self._status["error"] = str(error)
        finally:
            self._status["running"] = None
            self._lock.release()

    def _train(self) -> None:
        numbers = (self._workdir / str(number) for number in itertools.count(1))
        last, run = self.last_run, next(each for each in numbers if not each.exists())
        self._run("train", *self._flags, f"--workdir={run}")
        if last:
            try:
                self._run("compare", str(last), str(run))
            except UserError as error:
                self._status["verdict"].append(f"No comparison: {error}")

    def _audit(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self._run("audit", *self._flags, f"--out={folder}")
            self.findings = [line for *_, line in read_lines(f"{folder}/audit.csv")]

    def _run(self, *arguments: str) -> None:
        command, last = [sys.executable, "-u", "-m", "dre_jax.main", *arguments], ""
        options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, text=True, errors="replace", **options) as self._process:
            for line in filter(None, map(str.strip, self._process.stdout or ())):
                self._status["line"] = last = line
                if epoch := re.match(r"epoch +(\d+)/(\d+)", line):
                    self._status["share"] = int(epoch[1]) / (int(epoch[2]) + 1)
                    self._status["line"] = f"Trained {epoch[1]} of {epoch[2]} rounds"
                if _VERDICT.match(line):
                    self._status["verdict"].append(line)
        if self._process.returncode:
            raise UserError(last.removeprefix("Error: "))

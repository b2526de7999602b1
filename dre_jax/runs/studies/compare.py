"""Running a study and writing its table and page."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from dre_jax import terminal, xla
from dre_jax.config.schema import Config
from dre_jax.errors import TrainingError, UserError, abbreviated
from dre_jax.files import PathLike, make_writable
from dre_jax.runs.studies.file import Row, Study, read_study
from dre_jax.runs.studies.rows import check_row, draws
from dre_jax.runs.studies.runs import (
    Run,
    check_unchanged,
    complete,
    distinct_runs,
    dry_plan,
    fetch_other_sets,
    is_complete,
    show_plan,
)
from dre_jax.runs.studies.table import Summary, summarise, write_tables


def compare(study: Any, workdir: PathLike, *, small: bool = False) -> list[dict[str, Any]]:
    """Run a study, or resume it, and write its table as Markdown, LaTeX, CSV, JSON and a page.

    Args:
        study: A study's name or file, or a dictionary with ``rows`` and ``seeds``.
        workdir: For the runs and the tables.
        small: Take the study's version for a CPU.

    Returns:
        For each row its ``name`` and ``seeds``, and its metrics' ``mean`` and ``deviation``.
    """
    rows = run_study(read_study(study, small), Path(workdir).expanduser())
    return [{"name": name, **row} for name, row in rows.items()]


@xla.in_32_bits
def run_study(
    study: Study, workdir: Path, index: int | None = None, plan_only: bool = False
) -> dict[str, Any]:
    runs = distinct_runs(study, workdir)
    listed = list(runs.values())
    if index is not None and not 0 <= index < len(listed):
        raise UserError(f"--index is {index}, but the study has the runs 0 to {len(listed) - 1}.")
    check(study, runs)
    for run in listed if index is None else [listed[index]]:
        check_unchanged(study, run)
    if plan_only:
        show_plan(study, listed)
        return {}
    if not all(is_complete(study, run) for run in listed):
        fetch_other_sets(study, listed[0])
    make_writable(workdir)
    if index is not None:
        complete(study, listed[index])
        return {}

    failed = []
    for number, run in enumerate(listed):
        if is_complete(study, run):
            continue
        terminal.say(f"\nRun {number} ({number + 1} of {len(listed)}): {run.title}")
        try:
            complete(study, run)
        except Exception as error:  # Whatever ends one run, the others may still work.
            terminal.say(f"Run {number} failed: {error}")
            failed.append(f"{number} ({run.title})")
        jax.clear_caches()
    rows = _tabulate(study, runs, workdir)
    if failed:
        raise TrainingError(
            f"These runs failed and are left out of the table: {abbreviated(failed)}."
        )
    return rows


def check(study: Study, runs: Mapping[Config, Run]) -> None:
    """Build every config and trace every model, so that no mistake waits for its turn."""
    plans = {config: dry_plan(run) for config, run in runs.items() if config.seed == study.seeds[0]}
    for row in (row for row in study.rows if row.configs):
        check_row(row, [plans[config] for config in _seeded(row, study.seeds[0])])


def _seeded(row: Row, seed: int) -> list[Config]:
    return [dataclasses.replace(config, seed=seed) for config in row.configs]


def _tabulate(study: Study, runs: Mapping[Config, Run], workdir: Path) -> dict[str, Any]:
    summaries: list[Summary] = []
    first_draws = {}
    warned: dict[str, dict[str, None]] = {}  # Each warning's rows, in order.
    for row in study.rows:
        by_seed = ([runs[config] for config in _seeded(row, seed)] for seed in study.seeds)
        ready = [
            seed_runs for seed_runs in by_seed if all(is_complete(study, run) for run in seed_runs)
        ]
        samples = [jax.tree.map(float, row.measure(seed)) for seed in study.seeds if row.measure]
        for seed_runs in filter(None, ready):
            for draw in draws(study, row, seed_runs):
                if not (samples or row.cell or row.point):
                    first_draws[row.name] = draw
                samples.append(draw.measured)
                for warning in draw.warnings:
                    warned.setdefault(warning, {})[row.name] = None
        summaries.append(summarise(row, len(ready), samples))
    notes = [f"In {abbreviated(list(rows))}: {warning}" for warning, rows in warned.items()]
    return write_tables(study, workdir, summaries, first_draws=first_draws, notes=notes)

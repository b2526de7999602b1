"""Results in the terminal."""

from pathlib import Path

from dre_jax import terminal
from dre_jax.report.details import details
from dre_jax.report.evaluations import evaluation_sections
from dre_jax.report.page import Line
from dre_jax.report.rule_sentences import threshold_lines
from dre_jax.report.slices import slice_tables
from dre_jax.report.tables import Results, Table, main_table, teacher_table
from dre_jax.report.targets import joint_verdict, target_table
from dre_jax.report.verdict import verdict

_MOST_MEMBERS, _MOST_SLICES = 8, 10


def show_results(
    results: Results, run: Path | None = None, verbose: bool = False, every_method: bool = False
) -> None:
    if targets := results.get("targets"):
        for target in targets if verbose else ():
            terminal.say(f"\n{target['name']}")
            show_results(target, run, verbose, every_method)
        show(target_table(results))
        _show_lines(joint_verdict(results, run))
        return
    if verbose:
        _show_details(results, every_method)
    for table in slice_tables(results["test"], results["class_names"], _MOST_SLICES):
        show(table)
    if "teacher" in results:
        show(teacher_table(results))
    terminal.say()
    _show_lines(verdict(results, run))


def _show_lines(lines: list[Line]) -> None:
    for label, text in lines:
        terminal.say(f"{label}: {text}")


def show_evaluations(results: Results) -> None:
    for section in evaluation_sections(results, with_plots=False):
        terminal.say("\n".join(filter(None, [section.title, section.alert, section.text])))
        for table in section.tables:
            show(table)


def show(table: Table) -> None:
    rows = [
        [("* " if index == table.marked else "") + title, *(c.replace("\u2060", "") for c in cells)]
        for index, (title, *cells) in enumerate(table.rows)
    ]
    terminal.show_table(table.header, rows)


def _show_details(results: Results, every_method: bool) -> None:
    show(main_table(results, every_method, _MOST_MEMBERS))
    for paragraph in [*details(results), *threshold_lines(results)]:
        terminal.say(paragraph)

"""Results in the terminal."""

from dre_jax import terminal
from dre_jax.report.evaluations import evaluation_sections
from dre_jax.report.galleries import audit_sentences
from dre_jax.report.tables import (
    Results,
    Table,
    main_table,
    slice_table,
    teacher_table,
    threshold_table,
)
from dre_jax.report.verdict import threshold_sentences, verdict

_MOST_MEMBERS, _MOST_SLICES = 8, 10


def show_results(results: Results, every_method: bool = False) -> None:
    show(main_table(results, every_method, _MOST_MEMBERS))
    if (disagreement := results["test"]["disagreement"]) is not None:
        terminal.say(f"Two members disagree on {disagreement:.2%} of the test examples.")
    for paragraph in verdict(results):
        terminal.say(paragraph)
    if (audit := results.get("audit")) and (any(audit["counts"].values()) or audit["rare_classes"]):
        terminal.say(audit_sentences(audit))
    if slices := results["test"].get("slices"):
        show(slice_table(slices[:_MOST_SLICES]))
    if results.get("thresholds"):
        terminal.say(threshold_sentences(results))
        show(threshold_table(results))
    if "teacher" in results:
        show(teacher_table(results))


def show_evaluations(results: Results) -> None:
    for section in evaluation_sections(results, with_plots=False):
        terminal.say(f"{section.title}\n{section.text}")
        for table in section.tables:
            show(table)


def show(table: Table) -> None:
    rows = [
        [("* " if index == table.marked else "") + title, *cells]
        for index, (title, *cells) in enumerate(table.rows)
    ]
    terminal.show_table(table.header, rows)

"""labelled.csv beside a folder that changes."""

import shutil
from pathlib import Path

import pytest

import dre_jax
from dre_jax.apps.labelling.session import Answer, Session
from dre_jax.apps.labelling.table import Decisions
from dre_jax.config.schema import DataConfig
from dre_jax.data.listing.layout import list_images
from dre_jax.errors import UserError
from dre_jax.main import main
from tests.helpers import picture, write_image


@pytest.fixture
def root(tmp_path):
    for at, folder in enumerate(["cat", "cat", "dog", "dog"]):
        write_image(tmp_path / f"photos/{folder}/{at}.png", picture(at))
    return tmp_path / "photos"


def decide(source, name, label):
    session = Session(Decisions(source, DataConfig()), 2)
    at = [Path(path).stem for path in session.paths].index(name)
    version = session.decisions.of(session.paths[at])["step"]
    session.decide([Answer(id=at, action="label", labels=[label], version=version)])


def labels(source, **fields):
    found = list_images(source, DataConfig(**fields)).examples
    return {Path(each.path).stem: each.label for each in found}


def test_looking_changes_nothing(root):
    before = sorted(root.rglob("*"))
    Session(Decisions(root, DataConfig()), 2).state()
    assert sorted(root.rglob("*")) == before


def test_a_decision_hides_no_new_class_and_no_move_between_classes(root):
    decide(root, "0", "dog")
    write_image(root / "fox/4.png", picture(4))
    (root / "dog/2.png").rename(root / "cat/2.png")
    (root / "cat/deeper").mkdir()
    (root / "cat/0.png").rename(root / "cat/deeper/0.png")
    assert labels(root) == {"0": "dog", "1": "cat", "2": "cat", "3": "dog", "4": "fox"}


def test_a_rows_other_cells_stay_and_its_images_may_lie_elsewhere(root, tmp_path):
    (table := tmp_path / "tables/t.csv").parent.mkdir()
    table.write_text("image,label,split,patient\ncat/0.png,,test,p\ndog/2.png,dog,train,q\n")
    config = DataConfig(images=str(root), group_by="patient")
    Session(Decisions(table, config), 2).decide([Answer(id=0, action="label", labels=["dog"])])
    first = list_images(table, config).examples[0]
    assert (first.label, first.split, first.subject) == ("dog", "test", "p")


def test_one_bad_row_of_the_source_is_named(tmp_path):
    for at in range(4):
        write_image(tmp_path / f"{at}.png", picture(at))
    (tmp_path / "labels.csv").write_text("image,label\n0.png,a\n1.png,b,c\n2.png,a\n3.png,b\n")
    with pytest.raises(UserError, match="line 3"):
        Decisions(tmp_path, DataConfig())


def test_a_column_without_a_heading_stays(root):
    decide(root, "0", "dog")
    table = root / "labelled.csv"
    table.write_text(table.read_text().rstrip() + ",my note\n")
    decide(root, "1", "dog")
    assert "my note" in table.read_text()


def test_picked_labels_neither_test_nor_calibrate(finished_run, tmp_path, capsys):
    for at in range(12):
        write_image(tmp_path / f"new/{at}.png", picture(at))
    lines = [f"{at}.png,{at % 2},chosen,{'random' if at < 5 else 'picked'}" for at in range(12)]
    (tmp_path / "new/labelled.csv").write_text("\n".join(["image,label,decided,drawn", *lines]))
    run = shutil.copytree(finished_run[0], tmp_path / "run")
    (entry,) = dre_jax.evaluate(run, data=tmp_path / "new")["evaluations"].values()
    assert entry["examples"] == 5
    assert main(["calibrate", str(run), f"--data={tmp_path}/new", f"--out={tmp_path}/out"]) == 2
    assert "has 5." in capsys.readouterr().err


def test_an_added_column_outlives_any_order_of_decisions(root):
    decide(root, "0", "dog")
    table = root / "labelled.csv"
    header, row = table.read_text().splitlines()
    table.write_text(f"{header},patient\n{row},p17\n")
    session = Session(Decisions(root, DataConfig()), 2)
    for at in (1, 0, 2):
        version = session.decisions.of(session.paths[at])["step"]
        session.decide([Answer(id=at, action="label", labels=["fox"], version=version)])
    first = list_images(root, DataConfig(group_by="patient")).examples[0]
    assert (first.label, first.subject) == ("fox", "p17")


def test_a_journal_that_a_crash_cut_short_still_guards_later_decisions(root):
    decide(root, "0", "dog")
    older = (root / "labelled.csv").read_bytes()
    with (root / ".labelled.csv.journal").open("a") as journal:
        journal.write('{"step": 2, "undo')
    decide(root, "1", "dog")
    (root / "labelled.csv").write_bytes(older)
    assert labels(root)["1"] == "dog"


def test_a_class_with_a_bar_is_not_turned_into_tags(root):
    (root / "cat").rename(root / "cat|lynx")
    with pytest.raises(UserError, match=r"cat\|lynx"):
        Decisions(root, DataConfig())


@pytest.mark.parametrize(
    ("folder", "label", "note"),
    [("cat", "cat", "The source's counts"), ("done", "dog", "the decision counts")],
)
def test_a_move_into_a_folder_after_a_decision_is_never_silent(root, capsys, folder, label, note):
    write_image(root / "new.png", picture(9))
    decide(root, "new", "dog")
    (root / folder).mkdir(exist_ok=True)
    (root / "new.png").rename(root / folder / "new.png")
    assert labels(root)["new"] == label
    assert note in capsys.readouterr().out


def test_a_renamed_folder_renames_what_was_confirmed_and_keeps_what_was_corrected(root):
    decide(root, "0", "cat")
    decide(root, "1", "dog")
    (root / "cat").rename(root / "feline")
    assert labels(root) == {"0": "feline", "1": "dog", "2": "dog", "3": "dog"}

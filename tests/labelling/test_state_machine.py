"""Random work on labels, held against a plain dictionary of what the user meant."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from dre_jax.apps.labelling.session import Answer, Session
from dre_jax.apps.labelling.table import Decisions
from dre_jax.config.schema import DataConfig
from dre_jax.data.listing.layout import list_images
from tests.helpers import picture, write_image

PHOTOS = range(8)
photos, classes = st.sampled_from(PHOTOS), st.sampled_from(["cat", "dog", "é", "=1"])


class Labelling(RuleBasedStateMachine):
    """The source is a table with a patient for each photo, and labels for some."""

    untouched = ()  # The classes of any further photos.

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.names = {at: f"img/{at}.png" for at in PHOTOS}
        self.given = dict.fromkeys(PHOTOS, "") | {0: "cat", 1: "dog"}
        self.meant, self.earlier, self.roles, self.copies = dict(self.given), [], {}, []
        self.places = {at: self.place(at) for at in PHOTOS}
        self.notes = {}
        for at, place in self.places.items():
            write_image(self.root / place, picture(at))
        self.write_source()
        self.restart()

    def teardown(self):
        shutil.rmtree(self.root)

    @property
    def source(self):
        return self.root / "table.csv"

    def place(self, at):
        return self.names[at]

    def read(self):
        found = list_images(self.source, DataConfig(group_by="patient")).examples
        return {each.subject: each.label for each in found}

    def changed(self, at):
        """Bring the files in line with the photo's name and its label in the source."""
        path = self.root / self.place(at)
        path.parent.mkdir(exist_ok=True)
        (self.root / self.places[at]).rename(path)
        self.places[at] = self.place(at)
        self.write_source()
        self.restart()

    def write_source(self):
        rows = [f"{self.places[at]},{self.given[at]},p{at}" for at in PHOTOS]
        self.source.write_text("\n".join(["image,label,patient", *rows]), encoding="utf-8")

    def decide(self, at, action, *labels):
        self.session.state()
        path = str(self.root / self.places[at])
        version = self.session.decisions.of(path)["step"]
        place = self.session.paths.index(path)
        self.session.decide([Answer(id=place, action=action, labels=labels, version=version)])
        self.earlier.append(dict(self.meant))
        self.copies.append(self.session.decisions.path.read_bytes())

    @rule()
    def restart(self):
        self.session = Session(Decisions(self.source, DataConfig()), 4)
        self.session.add_features(np.arange(8), np.eye(8, 4))

    @rule(at=photos, name=classes)
    def label(self, at, name):
        self.decide(at, "label", name)
        self.meant[at] = name

    @rule(at=photos)
    def drop(self, at):
        self.decide(at, "drop")
        self.meant[at] = None

    @rule(old=classes, new=classes)
    def rename(self, old, new):
        if old in self.meant.values():
            self.session.rename(old, new)
            self.earlier.append(dict(self.meant))
            self.meant = {at: new if name == old else name for at, name in self.meant.items()}

    @precondition(lambda self: self.earlier)
    @rule()
    def undo(self):
        self.session.undo(self.session.state()["undo"])
        self.meant = self.earlier.pop()

    @rule(at=photos, folder=st.sampled_from(["img", "moved", "cafe\u0301"]), suffix=st.booleans())
    def move(self, at, folder, suffix):
        self.names[at] = f"{folder}/{at}{'_b' * suffix}.png"
        self.changed(at)

    @rule(at=photos)
    def correct_the_source(self, at):
        """To the other of its two classes. That is the later word, but for a dropped photo."""
        self.given[at] = "dog" if self.given[at] == "cat" else "cat"
        self.meant[at] = None if self.meant[at] is None else self.given[at]
        self.earlier = []
        self.changed(at)
        self.training_reads_what_was_meant()
        if self.meant[at] is not None:  # So that a second correction is not one back.
            self.label(at, self.given[at])
            self.earlier = []

    @precondition(lambda self: self.copies)
    @rule(data=st.data(), encoding=st.sampled_from(["utf-8-sig", "utf-16", "cp1252"]))
    def save_an_older_copy_from_a_spreadsheet(self, data, encoding):
        text = data.draw(st.sampled_from(self.copies)).decode().replace(",", ";")
        self.session.decisions.path.write_bytes(text.encode(encoding, "replace"))
        self.notes = {}

    @precondition(lambda self: self.copies)
    @rule(at=photos)
    def type_a_note_in_a_spreadsheet(self, at):
        self.label(at, "cat")
        table = pandas.read_csv(self.session.decisions.path, dtype=str)
        table.loc[table.image == self.places[at], "note"] = self.notes[at] = f"about {at}"
        table.to_csv(self.session.decisions.path, index=False)
        self.copies = []

    @invariant()
    def notes_stay(self):
        for note in self.notes.values():
            assert note.encode() in self.session.decisions.path.read_bytes()

    @invariant()
    def training_reads_what_was_meant(self):
        wanted = {f"p{at}": name for at, name in self.meant.items() if name}
        if wanted:
            assert self.read() == wanted
        assert self.session.state()["labelled"] == len(wanted) + len(self.untouched)

    @invariant()
    def a_role_is_fixed_once(self):
        for at, place in self.places.items():
            record = self.session.decisions.of(str(self.root / place))
            if record["step"]:
                assert self.roles.setdefault(at, record["drawn"]) == record["drawn"]


class LabellingFolders(Labelling):
    """The source is a folder for each class, beside the photos that have none."""

    untouched = ("cat", "dog")  # So that neither folder ever empties.

    @property
    def source(self):
        return self.root

    def place(self, at):
        return f"{self.given[at]}/{Path(self.names[at]).name}".lstrip("/")

    def write_source(self):
        for seed, name in enumerate(self.untouched, len(PHOTOS)):
            write_image(self.root / name / "kept.png", picture(seed))

    def read(self):
        found = list_images(self.source, DataConfig()).examples
        return {
            f"p{Path(each.path).name[0]}": each.label for each in found if "kept" not in each.path
        }


TestTables = Labelling.TestCase
TestFolders = LabellingFolders.TestCase
TestTables.settings = TestFolders.settings = settings(max_examples=20, stateful_step_count=20)

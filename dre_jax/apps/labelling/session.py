"""What the labelling page asks for, learns and is told."""

import collections
import itertools
import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel
from threadpoolctl import threadpool_limits

from dre_jax.apps.labelling.learner import FIRST, Learner, fitted, most_useful, normalised, quality
from dre_jax.apps.labelling.table import Conflict, Decisions
from dre_jax.data.cache import key_of
from dre_jax.data.findings import ISSUES
from dre_jax.data.listing.cells import label_names
from dre_jax.data.listing.decisions import (
    ACCEPTED,
    CHOSEN,
    DROPPED,
    NO_LABEL,
    PICKED,
    RANDOM,
    REJECTED,
    SEPARATOR,
    SKIPPED,
    Record,
    has_several,
    is_fair,
    labels_in,
    last_step,
)
from dre_jax.data.targets import tidy
from dre_jax.errors import UserError

BATCH = 10
RANDOM_IN_BATCH = 3
SURE = 0.9
FAIR_TO_COMPARE = 15  # Photos that were not picked, from which two runs are compared.
_GRID = 24
_PAGE = 60
_LONGEST_NAME = 100
_OUTCOMES = {
    "label": CHOSEN,
    "accept": ACCEPTED,
    "reject": REJECTED,
    "skip": SKIPPED,
    "drop": DROPPED,
}


class Answer(BaseModel):
    """What a person says of one photo."""

    id: int
    action: Literal["label", "accept", "reject", "skip", "keep", "drop"]
    labels: list[str] = []
    issue: str = ""  # Of the audit, if this reviews a finding.
    version: str = ""  # Of the photo, as the page showed it.


class Session:
    """Its methods may be called from any thread."""

    def __init__(self, decisions: Decisions, width: int) -> None:
        self.decisions = decisions
        self.paths = decisions.paths
        # The random draw goes down this order, which added photos do not change.
        self.order = np.argsort([key_of(decisions.name(path)) for path in self.paths])
        self._features = np.zeros((len(self.paths), width), np.float32)
        self._is_ready, self._is_broken = np.zeros((2, len(self.paths)), bool)
        self._asked: dict[int, str] = {}  # With how each was drawn.
        self._learner: Learner | None = None
        self._classes: tuple[str, ...] = ()
        self._quality: dict[str, Any] | None = None
        self._learnt_from = -1
        self._lock = threading.RLock()

    def add_features(self, places: np.ndarray, features: np.ndarray) -> None:
        with self._lock:
            self._features[places] = np.nan_to_num(features)
            self._is_ready[places] = np.isfinite(features).all(axis=1)
            self._is_broken[places] = ~self._is_ready[places]

    def state(self) -> dict[str, Any]:
        decisions = self.decisions
        with self._lock, decisions.current() as has_changed:
            self._asked = {at: how for at, how in self._asked.items() if self._is_open(at)}
            has_grown = self._is_ready.sum() > 1.5 * self._learnt_from
            if has_changed or has_grown or not self._asked or self._learner is None:
                self._learn()
            texts = collections.Counter(filter(None, decisions.labels.values()))
            counts = collections.Counter[str]()
            for text, count in texts.items():
                counts.update(dict.fromkeys(labels_in(text), count))
            outcomes = collections.Counter(decisions.of(path)["decided"] for path in self.paths)
            return {
                "photos": len(self.paths),
                "ready": int(np.sum(self._is_ready | self._is_broken)),
                "unreadable": int(self._is_broken.sum()),
                "labelled": texts.total(),
                **{name: outcomes[name] for name in (ACCEPTED, SKIPPED, DROPPED)},
                "classes": [{"name": name, "count": counts[name]} for name in decisions.classes],
                "has_several": has_several(texts),
                "queue": [self._shown(at) for at in self._asked],
                "quality": self._quality,
                "undo": decisions.last_step,
                "labels_to_compare": self.labels_to_compare(),
            }

    def labels_to_compare(self) -> int:
        """About how many more it takes until two runs can be compared."""
        labelled = [path for path, text in self.decisions.labels.items() if text]
        lacking = max(0, FAIR_TO_COMPARE - sum(map(self.decisions.is_fair, labelled)))
        return lacking and max(0, FIRST - len(labelled)) + math.ceil(
            lacking * BATCH / RANDOM_IN_BATCH
        )

    def sure_guesses(self) -> list[dict[str, Any]]:
        """Of the one answer that it is sure of most often."""
        with self._lock, self.decisions.current():
            if self._learn() < FIRST or self._learner is None:
                return []
            sure = np.flatnonzero(self._is_ready & (self._learner.confidence >= SURE)).tolist()
            rows: Any = np.array(
                [at for at in sure if self._is_new(at) and at not in self._asked], int
            )
            if not len(rows):
                return []
            _, kinds, sizes = np.unique(
                self._learner.guesses[rows], axis=0, return_inverse=True, return_counts=True
            )
            rows = rows[kinds.ravel() == sizes.argmax()]
            return [
                *map(
                    self._shown, rows[np.argsort(-self._learner.confidence[rows])][:_GRID].tolist()
                )
            ]

    def browse(self, name: str = "", decided: str = "", start: int = 0) -> dict[str, Any]:
        """The photos of a class, or those that were skipped or dropped, the latest first."""
        with self._lock, self.decisions.current():
            wanted = {
                text
                for text in set(self.decisions.labels.values())
                if name in (*labels_in(text), text)
            }
            rows = [
                at
                for at, path in enumerate(self.paths)
                if (
                    self.decisions.of(path)["decided"] == decided
                    if decided
                    else self.decisions.labels[path] in wanted
                )
            ]
            rows.sort(key=lambda at: -last_step([self.decisions.of(self.paths[at])]))
            return {"count": len(rows), "photos": [*map(self._shown, rows[start : start + _PAGE])]}

    def findings(self, found: Iterable[Any]) -> list[dict[str, Any]]:
        """Those of an audit's rows that are still open."""
        with self._lock, self.decisions.current():
            places = {path: at for at, path in enumerate(self.paths)}
            labels = self.decisions.labels
            shown = []
            for each in found:
                label = labels.get(each.input)
                is_settled = (
                    not label or each.issue in self.decisions.of(each.input)["reviewed"].split()
                )
                other = {"other": each.other}
                if each.other in places:
                    other = {"twin": self._shown(places[each.other])}
                    is_settled |= not labels[each.other] or (
                        each.issue == "conflicting_labels" and labels[each.other] == label
                    )
                if not (is_settled or (each.issue == "suspect_label" and each.other == label)):
                    shown.append(self._shown(places[each.input]) | {"issue": each.issue} | other)
            return shown

    def decide(self, answers: Sequence[Answer]) -> int:
        """Gives the number by which to undo them."""
        with self._lock, self.decisions.current():
            changes = {self.path(each.id): self._cells(each) for each in answers}
            step = self.decisions.write(changes)
            self._asked = {e.id: PICKED for e in answers if e.action == "reject"} | self._asked
            return step

    def rename(self, old: str, new: str) -> int:
        """To a name that is in use, that merges the two classes."""
        with self._lock, self.decisions.current():
            new = _joined([new])
            changes = {
                path: {"label": _joined([new if name == old else name for name in labels_in(text)])}
                | {
                    "decided": ACCEPTED
                    if self.decisions.of(path)["decided"] == ACCEPTED
                    else CHOSEN
                }
                for path, text in self.decisions.labels.items()
                if old in labels_in(text)
            }
            if not changes:
                raise UserError(f"No photo is labelled {old!r}.")
            classes = self.decisions.classes
            step = self.decisions.write(
                changes, classes if new in classes else [new if n == old else n for n in classes]
            )
            self._learn()
            return step

    def undo(self, step: int) -> None:
        with self._lock, self.decisions.current():
            path, *others = self.decisions.undo(step)
            if others:
                self._learn()
            else:
                self._asked = {
                    self.paths.index(path): self.decisions.of(path)["drawn"]
                } | self._asked

    def path(self, at: int) -> str:
        if not 0 <= at < len(self.paths):
            raise UserError(f"There is no photo {at}.")
        return self.paths[at]

    def _is_open(self, at: int) -> bool:
        return not self.decisions.labels[self.paths[at]] and self.decisions.of(self.paths[at])[
            "decided"
        ] not in (SKIPPED, DROPPED)

    def _is_new(self, at: int) -> bool:
        """Whether it has no label and no role yet."""
        return self._is_open(at) and not self.decisions.of(self.paths[at])["drawn"]

    def _cells(self, answer: Answer) -> Record:
        path = self.path(answer.id)
        record = self.decisions.of(path)
        if answer.issue not in ("", *ISSUES):
            raise UserError("That is no issue of an audit.")
        if answer.version != record["step"]:
            raise Conflict(
                f"{self.decisions.name(path)} was decided in another place, and stays as it is."
            )
        # The role is fixed here, once. A photo that came with a label has none.
        drawn = (
            PICKED if answer.action in ("accept", "reject") else self._asked.get(answer.id, PICKED)
        )
        is_given = self.decisions.labels[path] or record["decided"]
        cells = {
            "drawn": record["drawn"]
            or (PICKED if record["decided"] == ACCEPTED else "" if is_given else drawn)
        }
        cells["reviewed"] = f"{record['reviewed']} {answer.issue}".strip()
        if answer.action != "keep":
            cells["decided"] = _OUTCOMES[answer.action]
            cells["label"] = _joined(answer.labels) if answer.action in ("label", "accept") else ""
        return cells

    def _shown(self, at: int) -> dict[str, Any]:
        path = self.paths[at]
        shown = {
            "id": at,
            "name": self.decisions.name(path),
            "labels": labels_in(self.decisions.labels[path]),
            "version": self.decisions.of(path)["step"],
        }
        if self._learner is None or not self._is_ready[at]:
            return shown
        guess = list(itertools.compress(self._classes, self._learner.guesses[at]))
        return shown | {"guess": guess, "confidence": float(self._learner.confidence[at])}

    # Beside the trunk's pass or a run, BLAS threads would spin waiting for each other.
    @threadpool_limits.wrap(limits=1, user_api="blas")
    def _learn(self) -> int:
        """From labels that people gave, whose count it gives. Its own guesses teach it nothing."""
        self._learnt_from = int(self._is_ready.sum())
        points = np.zeros_like(self._features)
        if self._is_ready.any():
            points[self._is_ready] = normalised(self._features[self._is_ready])
        records = [*map(self.decisions.of, self.paths)]
        texts = [*map(self.decisions.labels.__getitem__, self.paths)]
        rows = np.flatnonzero(
            self._is_ready
            & [bool(t) and r["decided"] != ACCEPTED for t, r in zip(texts, records, strict=True)]
        )
        labels = [labels_in(texts[at]) for at in rows]
        self._learner, self._classes = fitted(points, rows, labels)
        self._quality = self._learner and quality(
            points, rows, labels, np.array([is_fair(records[at]) for at in rows], bool)
        )
        if not self._asked:
            self._asked = self._next_batch(points, rows)
        return len(rows)

    def _next_batch(self, points: np.ndarray, labelled: np.ndarray) -> dict[int, str]:
        order = self.order[~self._is_broken[self.order]].tolist()
        is_new = np.array([*map(self._is_new, range(len(self.paths)))])
        # Those that were rejected or undone have their role already.
        waiting = [at for at in order if not is_new[at] and self._is_open(at)]
        if waiting:
            return dict.fromkeys(waiting[:BATCH], PICKED)
        drawn = [at for at in order if is_new[at]][: RANDOM_IN_BATCH * (len(labelled) >= FIRST)]
        is_new[drawn] = False
        picked = most_useful(
            points, labelled, is_new & self._is_ready, self._learner, BATCH - len(drawn)
        )
        asked = dict.fromkeys(picked, PICKED) | dict.fromkeys(drawn, RANDOM)
        # Mixed, so that nobody labels the ones that test with more care.
        return {at: asked[at] for at in sorted(asked, key=key_of)} if drawn else asked


def _joined(labels: Sequence[str]) -> str:
    names = sorted({tidy(name) for name in labels})
    for name in names:
        is_plain = name.isprintable() and labels_in(name) == [name] and label_names({name})[name]
        if not is_plain or len(name) > _LONGEST_NAME:
            raise UserError(
                f"{name!r} cannot be a class: a name has up to {_LONGEST_NAME} characters, has no "
                f"{SEPARATOR}, and does not look like an empty cell."
            )
    return SEPARATOR.join(names) or NO_LABEL

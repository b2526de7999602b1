"""What the labelling page asks for, learns and is told."""

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from dre_jax.data.cache import key_of
from dre_jax.data.labels import class_order, tidy
from dre_jax.data.listing import labelled
from dre_jax.data.listing.csv_labels import missing
from dre_jax.data.listing.labelled import ACCEPTED, CHOSEN, DROPPED, GIVEN, PICKED, RANDOM, SKIPPED
from dre_jax.errors import UserError
from dre_jax.labelling.choice import fitted
from dre_jax.labelling.learner import FIRST, Learner, most_useful, normalised
from dre_jax.labelling.quality import quality
from dre_jax.labelling.table import Decisions, Record

BATCH, RANDOM_IN_BATCH = 10, 3
SURE, _GRID = 0.9, 24
_LONGEST_NAME = 100


class Conflict(UserError):
    """The photo was decided elsewhere, since the page showed it."""


class Decision(NamedTuple):
    id: int
    action: str  # label, accept, reject (a guess in the grid), skip, keep or drop
    labels: Sequence[str] = ()
    issue: str = ""  # Of the audit, if this reviews a finding.


class Session:
    """Its methods may be called from any thread."""

    def __init__(self, decisions: Decisions, width: int) -> None:
        self.decisions, self.paths = decisions, decisions.paths
        # The random draw goes down this order, which added photos do not change.
        self.order = np.argsort([key_of(self.name(at)) for at in range(len(self.paths))])
        self._features = np.zeros((len(self.paths), width), np.float32)
        self._is_ready, self._is_broken = np.zeros((2, len(self.paths)), bool)
        self._asked: dict[int, str] = {}  # With how each was drawn.
        self._undone: dict[int, tuple[dict[str, Record], dict[str, Record]]] = {}
        self._learner: Learner | None = None
        self._classes: tuple[str, ...] = ()
        self._quality: dict[str, Any] | None = None
        self._learnt_from, self._lock = -1, threading.RLock()

    def name(self, at: int) -> str:
        return (
            Path(self.paths[at].removeprefix(str(self.decisions.path.parent)))
            .as_posix()
            .lstrip("/")
        )

    def add_features(self, places: np.ndarray, features: np.ndarray) -> None:
        with self._lock:
            self._features[places] = np.nan_to_num(features)
            self._is_ready[places] = is_read = np.isfinite(features).all(axis=1)
            self._is_broken[places] = ~is_read

    def state(self) -> dict[str, Any]:
        with self._lock, self.decisions.current() as has_changed:
            records = self._records()
            self._asked = {at: how for at, how in self._asked.items() if _is_open(records[at], how)}
            has_grown = self._is_ready.sum() > 1.5 * self._learnt_from
            if has_changed or has_grown or not self._asked or self._learner is None:
                self._learn(records)
            labels = [labels_of(each) for each in records if labelled.has_label(each)]
            counts = dict.fromkeys(class_order(name for each in labels for name in each), 0)
            for name in (name for each in labels for name in each):
                counts[name] += 1
            return {
                "photos": len(self.paths),
                "ready": int(np.sum(self._is_ready | self._is_broken)),
                "unreadable": int(self._is_broken.sum()),
                "labelled": len(labels),
                "accepted": sum(each["decided"] == ACCEPTED for each in records),
                "classes": [{"name": name, "count": count} for name, count in counts.items()],
                "has_several": any(len(each) != 1 for each in labels),
                "queue": [self._shown(at) for at in self._asked],
                "quality": self._quality,
            }

    def sure_guesses(self) -> list[dict[str, Any]]:
        """Of the one answer that it is sure of most often."""
        with self._lock, self.decisions.current():
            self._learn(records := self._records())
            if self._learner is None or sum(map(_is_by_hand, records)) < FIRST:
                return []
            is_sure = self._is_ready & (self._learner.confidence >= SURE)
            rows = [
                at
                for at in np.flatnonzero(is_sure)
                if not records[at]["decided"] and at not in self._asked
            ]
            if not rows:
                return []
            _, kinds, sizes = np.unique(
                self._learner.guesses[rows], axis=0, return_inverse=True, return_counts=True
            )
            own = np.array(rows)[kinds.ravel() == sizes.argmax()]
            return [
                *map(self._shown, own[np.argsort(-self._learner.confidence[own])][:_GRID].tolist())
            ]

    def findings(self, found: Iterable[Any]) -> list[dict[str, Any]]:
        """Those of an audit's rows that are still open."""
        with self._lock, self.decisions.current():
            places, shown = {path: at for at, path in enumerate(self.paths)}, []
            for each in found:
                record, twin = self.decisions.of(each.input), places.get(each.other)
                is_settled = each.issue in record["reviewed"].split() or not labelled.has_label(
                    record
                )
                if twin is not None:
                    is_settled |= not labelled.has_label(self.decisions.of(each.other))
                if each.input in places and not is_settled:
                    other = {"other": each.other} if twin is None else {"twin": self._shown(twin)}
                    shown.append(self._shown(places[each.input]) | {"issue": each.issue} | other)
            return shown

    def decide(self, decisions: Sequence[Decision]) -> int:
        """Gives the number by which to undo them."""
        with self._lock, self.decisions.current():
            changed = {
                self._path(e.id): self._decided(e) for e in decisions if e.action != "reject"
            }
            self._asked |= {
                e.id: PICKED for e in decisions if e.action == "reject" and self._path(e.id)
            }
            old = {path: self.decisions.of(path) for path in changed}
            self.decisions.write(changed)
            self._undone[number := max(self._undone, default=0) + 1] = old, changed
            return number

    def undo(self, number: int) -> None:
        with self._lock, self.decisions.current():
            old, new = self._undone.get(number, ({}, {}))
            keys = ("label", "decided")
            if not old or any(self.decisions.of(p)[k] != new[p][k] for p in new for k in keys):
                raise Conflict("That has been changed since, and cannot be undone.")
            self.decisions.write(old)
            if len(new) == 1 and not old[path := next(iter(new))]["label"] and new[path]["drawn"]:
                self._asked = {self.paths.index(path): new[path]["drawn"]} | self._asked

    def _path(self, at: int) -> str:
        if not 0 <= at < len(self.paths):
            raise UserError(f"There is no photo {at}.")
        return self.paths[at]

    def _records(self) -> list[Record]:
        return [*map(self.decisions.of, self.paths)]

    def _decided(self, decision: Decision) -> Record:
        at, action, labels, issue = decision
        record, drawn = self.decisions.of(self._path(at)), self._asked.get(at, PICKED)
        if issue:
            record = record | {"reviewed": f"{record['reviewed']} {issue}".strip()}
        elif not _is_open(record, drawn):
            raise Conflict(f"{self.name(at)} was decided in another place, and stays as it is.")
        else:
            record = record | {"drawn": drawn}
        if action in ("label", "accept"):
            return record | {
                "label": _joined(labels),
                "decided": CHOSEN if action == "label" else ACCEPTED,
            }
        if action == "skip":
            return record | {"label": "", "decided": SKIPPED}
        return record | {"decided": DROPPED} if action == "drop" else record

    def _shown(self, at: int) -> dict[str, Any]:
        shown = {
            "id": at,
            "name": self.name(at),
            "labels": labels_of(self.decisions.of(self.paths[at])),
        }
        if self._learner is None or not self._is_ready[at]:
            return shown
        guess = [
            n for n, is_on in zip(self._classes, self._learner.guesses[at], strict=True) if is_on
        ]
        return shown | {"guess": guess, "confidence": float(self._learner.confidence[at])}

    # Beside the trunk's pass or a run, BLAS threads would spin waiting for each other.
    @threadpool_limits.wrap(limits=1, user_api="blas")
    def _learn(self, records: list[Record]) -> None:
        """From labels that people gave. Its own guesses would teach it nothing."""
        points, self._learnt_from = np.zeros_like(self._features), int(self._is_ready.sum())
        if self._is_ready.any():
            points[self._is_ready] = normalised(self._features[self._is_ready])
        rows = np.flatnonzero(self._is_ready & [*map(_is_by_hand, records)])
        labels = [labels_of(records[at]) for at in rows]
        self._learner, self._classes = fitted(points, rows, labels)
        drawn = self._random_draw(records) if len(rows) >= FIRST and not self._asked else []
        is_fair = np.array(
            [labelled.is_fair(self.decisions.of(self.paths[at])) for at in rows], bool
        )
        self._quality = self._learner and quality(points, rows, labels, is_fair)
        if self._asked:
            return
        is_open = self._is_ready & [not each["decided"] for each in records]
        is_open[drawn] = False
        picked = most_useful(points, rows, is_open, self._learner, BATCH - len(drawn))
        asked = dict.fromkeys(picked, PICKED) | dict.fromkeys(drawn, RANDOM)
        # Mixed, so that nobody labels the ones that test with more care.
        self._asked = (
            dict(sorted(asked.items(), key=lambda pair: key_of(pair[0]))) if drawn else asked
        )

    def _random_draw(self, records: list[Record]) -> list[int]:
        """The next few of the fixed order. One that was picked before joins the draw unasked."""
        drawn, joining = list[int](), {}
        for at in self.order[~self._is_broken[self.order]].tolist():
            if len(drawn) == RANDOM_IN_BATCH:
                break
            if _is_open(record := records[at], RANDOM):
                drawn.append(at)
            elif record["drawn"] == PICKED and record["decided"] == CHOSEN:
                joining[self.paths[at]] = record | {"drawn": RANDOM}
        if joining:
            self.decisions.write(joining)
        return drawn


def labels_of(record: Record) -> list[str]:
    names = (tidy(name) for name in record["label"].split(labelled.SEPARATOR))
    return [name for name in names if name not in ("", labelled.NO_LABEL)]


def _is_by_hand(record: Record) -> bool:
    return record["decided"] in (GIVEN, CHOSEN) and bool(record["label"])


def _is_open(record: Record, drawn: str) -> bool:
    """A guess that was accepted in bulk cannot test, so the random draw asks a person for it."""
    return not record["decided"] or (record["decided"] == ACCEPTED and drawn == RANDOM)


def _joined(labels: Sequence[str]) -> str:
    names = sorted({tidy(name) for name in labels})
    for name in names:
        is_plain = (
            name.isprintable() and labelled.SEPARATOR not in name and name != labelled.NO_LABEL
        )
        if not (is_plain and len(name) <= _LONGEST_NAME) or missing({name}):
            raise UserError(
                f"{name!r} cannot be a class: a name has up to {_LONGEST_NAME} characters, has no "
                f"{labelled.SEPARATOR}, and does not look like an empty cell."
            )
    return labelled.SEPARATOR.join(names) or labelled.NO_LABEL

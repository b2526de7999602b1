"""The page's choice of photos beside random ones, and whether its interval holds the accuracy.

    python -m benchmarks.labelling --out DIR FOLDER ...

The folders' own labels stand in for a person's. With --choose, half of the training photos stand
in for the test photos.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.features import features_of
from dre_jax.apps.labelling.learner import fitted, normalised
from dre_jax.apps.labelling.session import Answer, Session
from dre_jax.apps.labelling.table import Decisions
from dre_jax.config.schema import DataConfig
from dre_jax.training.heads import linear_probe

CHOSEN, RANDOM = (20, 50, 100), (20, 40, 50, 60, 80, 100, 150)


def session_on(features, seed):
    """Of files that are no images. Their names decide the random draw."""
    folder = Path(tempfile.mkdtemp())
    for row in range(len(features)):
        (folder / f"{row:06}_{seed}.jpg").write_text(str(row))
    session = Session(Decisions(folder, DataConfig()), features.shape[1])
    session.add_features(np.argsort(session.paths), features)
    return session, np.argsort(np.argsort(session.paths))


def answer(at, label):
    return Answer(id=at, action="label", labels=[str(label)])


def labelled_by(session, rows, labels, count):
    """The rows in the order asked, and the page's state after each batch."""
    asked, states = [], {}
    while len(asked) < count:
        queue = [each["id"] for each in session.state()["queue"]]
        session.decide([answer(at, labels[rows[at]]) for at in queue])
        asked += rows[queue].tolist()
        states[len(asked)] = session.state()
    shutil.rmtree(session.decisions.path.parent)
    return np.array(asked), states


def measure(train, labels, test, truth, draws):
    def accuracy(rows):
        return np.mean(
            linear_probe(train[rows], labels[rows], labels.max() + 1)(test).argmax(1) == truth
        )

    chosen, random, holds = [], [], []
    for seed in range(draws):
        order = np.random.default_rng(seed).permutation(len(labels))
        pool = order[: round(0.8 * len(order))]
        asked, states = labelled_by(*session_on(train[pool], seed), labels[pool], max(CHOSEN))
        chosen.append([accuracy(pool[asked[:count]]) for count in CHOSEN])
        random.append([accuracy(order[:count]) for count in RANDOM])
        points = normalised(np.vstack([train[pool], test]))
        for count in CHOSEN[1:]:
            learner, classes = fitted(
                points, asked[:count], [[str(n)] for n in labels[pool[asked[:count]]]]
            )
            actual = np.mean(np.array(classes, int)[learner.probs[len(pool) :].argmax(1)] == truth)
            low, high = states[count]["quality"]["interval"]
            holds.append(low <= actual <= high)
    means = [
        dict(zip(n, (100 * np.mean(a, 0)).round(1).tolist(), strict=True))
        for n, a in ((CHOSEN, chosen), (RANDOM, random))
    ]
    return f"chosen {means[0]}, random {means[1]}; interval held {sum(holds)} of {len(holds)}"


def milliseconds_a_decision(features, labels, photos=5000, known=1000):
    """The median and the most to save one, and likewise to then give the page its state."""
    rows = np.arange(photos) % len(labels)
    noise = np.random.default_rng(0).normal(0, 0.3, (photos, features.shape[1]))
    session, places = session_on(features[rows] + noise, 0)
    session.decide([answer(at, labels[rows[places[at]]]) for at in range(known)])
    saving, showing = [], []
    for _ in range(40):
        start = time.perf_counter()
        at = session.state()["queue"][0]["id"]
        showing.append(time.perf_counter() - start)
        session.decide([answer(at, labels[rows[places[at]]])])
        saving.append(time.perf_counter() - start - showing[-1])
    shutil.rmtree(session.decisions.path.parent)
    return 1000 * np.array([np.median(saving), max(saving), np.median(showing), max(showing)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=12)
    parser.add_argument("--choose", action="store_true")
    options = parser.parse_args()
    for folder in options.folders:
        own = features_of(folder, options.out)
        if options.choose:
            own = (own.train[::2], own.train_labels[::2], own.train[1::2], own.train_labels[1::2])
        print(f"{folder.name}: {measure(*own, options.draws)}", flush=True)
    print(
        "With 5,000 photos, 1,000 of them labelled, a decision takes {:.0f} ms ({:.0f} at most), "
        "and the page's state {:.0f} ms ({:.0f} when it learns).".format(
            *milliseconds_a_decision(*own[:2])
        )
    )


if __name__ == "__main__":
    main()

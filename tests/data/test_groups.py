"""Copies and named groups stay on one side of every split that we make."""

import io

import numpy as np
import pytest
from PIL import Image

from dre_jax import UserError
from dre_jax.config.fields import read_config
from dre_jax.data.splitting.copies import Thumbnails, is_one_picture, look_alikes
from dre_jax.data.splitting.groups import History
from dre_jax.runs.run_data import new_splits
from tests.helpers import picture, plan, scene, write_image


def splits(data, near=None, **fields):
    return loaded(data, near, **fields)[1]


def loaded(data, near=None, **fields):
    config = read_config({"method.name": "sne", "data": fields})
    return new_splits(config, data, History(look_alikes=near))


def saved_again(pixels, box=None):
    smaller = Image.fromarray(pixels).resize((40, 40), box=box)
    smaller.save(content := io.BytesIO(), "JPEG", quality=85)
    return np.asarray(Image.open(content).resize((64, 64)))


def test_scaled_and_cropped_copies_are_found_and_others_are_not():
    scenes = [scene(seed) for seed in range(40)]
    others = [scenes[2][:, ::-1], scenes[3] // 2, *[np.full_like(scenes[0], n) for n in (9, 10)]]
    planted = [saved_again(scenes[0]), saved_again(scenes[1], (4, 1, 63, 60))]
    found = look_alikes(Thumbnails.of([np.array(scenes), np.array(planted + others)]))
    assert found.tolist() == [[0, 40], [1, 41]]
    assert all(map(is_one_picture, scenes, planted))


@pytest.mark.parametrize("flaw", [np.s_[100:106, 60:66], np.s_[8:14, 200:206], np.s_[50:90, 120]])
def test_a_stain_or_a_hairline_crack_makes_another_picture(flaw):
    random, part = np.random.default_rng(0), 60 + scene(0, 224) // 2
    first, second, flawed = (np.uint8(part + random.normal(0, 3, part.shape)) for _ in range(3))
    flawed[flaw] -= 40
    assert len(look_alikes(Thumbnails.of([np.array([first, flawed])]))) == 1
    assert (is_one_picture(first, second), is_one_picture(first, flawed)) == (True, False)


@pytest.mark.parametrize("out_of_fold", [False, True])
def test_copies_share_a_split_and_a_fold(out_of_fold):
    scenes = [scene(seed) for seed in range(30)]
    data = (np.array([*scenes, *scenes, *map(saved_again, scenes)]), np.arange(90) % 30 % 3)

    def sides(made):
        places = [("test", made.test), *([("val", made.val)] if made.val else [])]
        folds = np.zeros(len(made.train)) if made.folds is None else made.folds
        places += [(fold, made.train.take(folds == fold)) for fold in set(folds)]
        return {
            (int(n[8:-1]) % 30, side) for side, split in places for n in split.examples["input"]
        }

    made = splits(data, out_of_fold=out_of_fold)
    assert len(sides(made)) == 30
    assert len(sides(splits(data, np.empty((0, 3), np.uint64), out_of_fold=out_of_fold))) > 30


def test_groups_by_a_column_a_pattern_or_an_array(tmp_path):
    images, labels, people = picture(0, (40, 8, 8, 3)), np.arange(40) % 2, np.arange(40) // 4
    lines = ["path,patient,diagnosis"]
    for row, (image, label, person) in enumerate(zip(images, labels, people, strict=True)):
        write_image(tmp_path / f"p7_all/{label}/p{person}_{row}.png", image)
        lines.append(f"p7_all/{label}/p{person}_{row}.png,{person}{'.0' * (row % 2)},{label}")
    (tmp_path / "t.csv").write_text("\n".join(lines))
    made = [
        splits(tmp_path / "t.csv", group_by="Patient"),
        splits(tmp_path / "p7_all", group_pattern=r"p(\d+)_"),
        splits({"x_train": images, "y_train": labels, "who": people}, group_by="who"),
    ]
    assert len({each.fingerprint for each in made}) == 1
    parts = (made[2].train, made[2].val, made[2].test)
    assert [len({people[int(n[8:-1])] for n in part.examples["input"]}) for part in parts] == [
        7,
        1,
        2,
    ]
    for fields, cause in (
        ({"group_by": "patient"}, "For a folder, use data.group_pattern"),
        ({"group_pattern": "p1_"}, "no group in 36 path"),
        ({"group_pattern": "("}, "not a regular expression"),
        ({"group_pattern": r"^\d"}, "No test split can be made"),
    ):
        with pytest.raises(UserError, match=cause):
            splits(tmp_path / "p7_all", **fields)


def test_a_fixed_camera_is_not_taken_for_one_picture(capsys):
    images = np.uint8(0.98 * scene(0) + picture(0, (60, 64, 64, 3)) % 3)
    assert len(set(splits((images, np.arange(60) % 2)).examples["group"])) == 60
    assert "60 images look nearly alike" in capsys.readouterr().out


def test_groups_that_are_spelt_in_two_ways_are_pointed_out(capsys):
    arrays = {"x_train": picture(0, (40, 4, 4, 1)), "y_train": np.arange(40) % 2}
    splits(arrays | {"who": [*range(38), "jones", "Jones"]}, group_by="who")
    assert "ones' are taken as two groups" in capsys.readouterr().out


def test_more_members_than_images_to_leave_out_are_refused():
    with pytest.raises(UserError, match=r"only 3. training images"):
        plan(
            {"method.name": "sne", "method.members": 10_000, "data.out_of_fold": True},
            (picture(0, (48, 4, 4, 1)), np.arange(48) % 2),
        )

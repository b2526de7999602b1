import os
import struct
import sys
import types
from importlib.machinery import ModuleSpec

import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from dre_jax import UserError
from dre_jax.config.schema import DataConfig
from dre_jax.data.decoding.survey import ReadOptions
from dre_jax.data.loading import read_dataset
from dre_jax.data.named import tfds as reader
from dre_jax.data.transforms.shifts import stored_shift
from tests.helpers import picture

tfds = pytest.importorskip("tensorflow_datasets")


class DrePictures(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "photo": tfds.features.Image(shape=(None, None, 3)),
            "kind": tfds.features.ClassLabel(names=[f"c{n}" for n in range(10)]),
            "coarse": tfds.features.ClassLabel(num_classes=2),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("photo", "kind"),
        )

    def _split_generators(self, manager):
        return {"train": self._generate_examples(10), "test": self._generate_examples(4)}

    def _generate_examples(self, count):
        for index in range(count):
            yield index, {"photo": Image.fromarray(picture(index)), "kind": index, "coarse": 0}


@pytest.fixture(autouse=True)
def _no_cloud(monkeypatch):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)


def read(name, root):
    return read_dataset(name, ReadOptions(DataConfig(dir=str(root))))


def assert_is_the_set(dataset):
    assert (len(dataset.train), len(dataset.test), dataset.class_names[2]) == (10, 4, "c2")
    assert_array_equal(dataset.train.images(), [picture(label) for label in dataset.train.labels])


def test_prepares_and_reads_and_a_prepared_copy_serves_a_named_set(tmp_path):
    assert_is_the_set(read("tfds:dre_pictures", tmp_path))
    (tmp_path / "dre_pictures").rename(tmp_path / "cifar10")
    assert_is_the_set(read("cifar10", tmp_path))
    assert_is_the_set(read("tfds:cifar10", tmp_path))

    (tmp_path / "cifar10_corrupted").mkdir()
    (tmp_path / "cifar10").rename(tmp_path / "cifar10_corrupted/gaussian_noise_2")
    shift = stored_shift("cifar10_c", ReadOptions(DataConfig(dir=str(tmp_path)), 0, (8, 8, 3)), 10)
    assert [(s.kind, s.severity, len(s.load())) for s in shift.sets] == [("gaussian_noise", 2, 4)]


def test_a_tfrecord_copy_needs_no_tensorflow(tmp_path):
    read("tfds:dre_pictures", tmp_path)
    folder = tmp_path / "dre_pictures/1.0.0"
    builder = tfds.builder_from_directory(folder)
    for split, count in (("train", 10), ("test", 4)):
        records = [builder.as_data_source(split).data_source[index] for index in range(count)]
        framed = (struct.pack("<QI", len(record), 0) + record + bytes(4) for record in records)
        (folder / f"dre_pictures-{split}.tfrecord-00000-of-00001").write_bytes(b"".join(framed))
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    assert_is_the_set(read("tfds:dre_pictures", tmp_path))
    os.truncate(folder / "dre_pictures-test.tfrecord-00000-of-00001", 500)
    with pytest.raises(UserError, match="truncated or damaged"):
        read("tfds:dre_pictures", tmp_path)


def test_without_array_record_a_set_is_prepared_as_tfrecord(tmp_path, monkeypatch):
    def prepare(builder, file_format):
        raise RuntimeError(f"as {file_format}.")

    monkeypatch.setitem(sys.modules, "array_record", None)
    monkeypatch.setattr(DrePictures, "download_and_prepare", prepare)
    with pytest.raises(UserError, match="as tfrecord"):
        read("tfds:dre_pictures", tmp_path)


def test_tensorflow_is_kept_off_the_gpu(monkeypatch):
    calls, tensorflow = [], types.ModuleType("tensorflow")
    tensorflow.__spec__ = ModuleSpec("tensorflow", None)
    tensorflow.config = types.SimpleNamespace(set_visible_devices=lambda *a: calls.append(a))
    monkeypatch.setitem(sys.modules, "tensorflow", tensorflow)
    reader._import_tfds()
    assert calls == [([], "GPU")]


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(UserError, match="needs the tfds extra"):
        read("tfds:mnist", tmp_path)

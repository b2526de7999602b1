import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from dre_jax.data.files import images
from dre_jax.data.files.images import UnreadableImage, conform_batch, read_image
from tests.helpers import picture, write_image


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.uint8([[0, 255]])).save(tmp_path / "a.png", exif=exif)
    assert read_image(tmp_path / "a.png", (2, 1, 1))[..., 0].tolist() == [[0], [255]]


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_sixteen_bits_are_scaled(tmp_path, suffix):
    Image.fromarray(np.uint16([[0, 32896, 65535]])).save(tmp_path / f"a.{suffix}")
    assert read_image(tmp_path / f"a.{suffix}", (1, 3, 3))[0].T.tolist() == [[0, 128, 255]] * 3


def palette():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("image", "name", "options", "colour"),
    [
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "a.jpg", {}, (255, 0, 0)),
        (Image.new("L", (20, 9), 77), "a.bmp", {}, (77, 77, 77)),
        (Image.new("1", (8, 8), 1), "a.png", {}, (255, 255, 255)),
        (Image.new("F", (8, 8), 0.2), "a.tiff", {}, (51, 51, 51)),
        (palette(), "a.gif", {}, (10, 20, 30)),
        (palette(), "a.png", {"transparency": 1}, (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (0, 0, 255, 51)), "a.png", {}, (204, 204, 255)),
        (Image.new("LA", (8, 8), (0, 0)), "a.png", {}, (255, 255, 255)),
        (Image.new("RGB", (300, 200), (9, 99, 199)), "png.jpg", {"format": "PNG"}, (9, 99, 199)),
    ],
)
def test_modes(tmp_path, image, name, options, colour):
    image.save(tmp_path / name, **options)
    assert np.all(read_image(tmp_path / name, (4, 4, 3)) == colour)


def test_heic_works_with_its_extra_and_names_it_without(tmp_path, monkeypatch):
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (64, 64), "red")).save(
        tmp_path / "phone.jpg"
    )
    assert_allclose(read_image(tmp_path / "phone.jpg", (4, 4, 3))[0, 0], (255, 0, 0), atol=3)
    monkeypatch.setattr(images, "_formats", lambda: ("JPEG", "PNG"))
    with pytest.raises(UnreadableImage, match="the heic extra"):
        read_image(tmp_path / "phone.jpg", (4, 4, 3))


def test_files_and_arrays_are_scaled_and_cropped_alike(tmp_path):
    pixels = picture(0, (30, 50, 4))
    from_file = read_image(write_image(tmp_path / "a.png", pixels), (8, 8, 3))
    assert_array_equal(conform_batch(pixels[None], (8, 8, 3))[0], from_file)
    stripes = np.uint8([0, 0, 255, 255, 255, 255, 0, 0]).reshape(1, 1, 8, 1).repeat(4, axis=1)
    assert np.all(conform_batch(stripes, (4, 4, 1)) == 255)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 100_000])
def test_a_decompression_bomb_is_refused_from_its_header(tmp_path, side):
    content = bytearray(write_image(tmp_path / "a.png", picture(0)).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(UnreadableImage, match="limit of 120 megapixels"):
        read_image(tmp_path / "a.png", (8, 8, 3))

import struct
import zlib

import imagecodecs
import jax.numpy as jnp
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from dre_jax import UserError
from dre_jax.config.schema import DataConfig
from dre_jax.data.decoding import formats
from dre_jax.data.decoding.formats import UnreadableImage
from dre_jax.data.decoding.images import ImageForm, conform_batch, read_image
from dre_jax.data.decoding.inputs import named_batches
from dre_jax.data.decoding.survey import ReadOptions
from dre_jax.data.loading import read_dataset
from tests.helpers import picture, scene, write_image


def read(path, shape, **form):
    return read_image(str(path), ImageForm(shape, **form))


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.uint8([[0, 255]])).save(tmp_path / "a.png", exif=exif)
    assert read(tmp_path / "a.png", (2, 1, 1))[..., 0].tolist() == [[0], [255]]


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_sixteen_bits_are_scaled(tmp_path, suffix):
    Image.fromarray(np.uint16([[0, 32896, 65535]])).save(tmp_path / f"a.{suffix}")
    assert read(tmp_path / f"a.{suffix}", (1, 3, 3))[0].T.tolist() == [[0, 128, 255]] * 3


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
    assert np.all(read(tmp_path / name, (4, 4, 3)) == colour)


def test_heic_works_with_its_extra_and_names_it_without(tmp_path, monkeypatch):
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (64, 64), "red")).save(
        tmp_path / "phone.jpg"
    )
    assert_allclose(read(tmp_path / "phone.jpg", (4, 4, 3))[0, 0], (255, 0, 0), atol=3)
    monkeypatch.setattr(formats, "_formats", lambda: ("JPEG", "PNG"))
    with pytest.raises(UnreadableImage, match="the heic extra"):
        read(tmp_path / "phone.jpg", (4, 4, 3))


def test_files_and_arrays_are_scaled_and_cropped_alike(tmp_path):
    pixels = picture(0, (30, 50, 4))
    from_file = read(write_image(tmp_path / "a.png", pixels), (8, 8, 3))
    assert_array_equal(conform_batch(pixels[None], ImageForm((8, 8, 3)))[0], from_file)
    stripes = np.uint8([0, 0, 255, 255, 255, 255, 0, 0]).reshape(1, 1, 8, 1).repeat(4, axis=1)
    assert np.all(conform_batch(stripes, ImageForm((4, 4, 1))) == 255)


def test_sixteen_bit_colour_gives_its_high_byte_in_any_layout(tmp_path):
    colour = np.broadcast_to(np.uint16([200, 100, 50]) * 256, (6, 8, 3)).copy()
    planes = {"photometric": "rgb", "planarconfig": "separate"}
    tifffile.imwrite(tmp_path / "a.tif", colour.transpose(2, 0, 1), **planes)
    tifffile.imwrite(tmp_path / "b.tif", colour, photometric="rgb", compression="lzw")
    tifffile.imwrite(tmp_path / "c.tif", np.float32(colour / 256 / 255), photometric="rgb")
    (tmp_path / "d.png").write_bytes(imagecodecs.png_encode(colour))
    for path in tmp_path.iterdir():
        assert np.all(read(path, (6, 8, 3)) == (200, 100, 50))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_as_pillow_has_it_despite_a_damaged_resolution(tmp_path, orientation):
    entries = struct.pack("<HHIIHHII", 0x112, 3, 1, orientation, 0x11A, 10, 1, 38)
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + struct.pack("<Iii", 0, -1, 0)
    sound = Image.Exif()
    sound[0x112] = orientation
    upright = ImageOps.exif_transpose(
        Image.open(write_image(tmp_path / "a.jpg", scene(0), exif=sound))
    )
    assert_array_equal(
        read(write_image(tmp_path / "b.jpg", scene(0), exif=exif), (64, 64, 3)), upright
    )


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_not_its_pixels(tmp_path, progressive):
    whole = write_image(tmp_path / "a.jpg", scene(0), progressive=progressive)
    (tmp_path / "b.jpg").write_bytes(whole.read_bytes()[:-2])
    assert_array_equal(read(tmp_path / "b.jpg", (64, 64, 3)), Image.open(whole))
    (tmp_path / "b.jpg").write_bytes(whole.read_bytes()[:-60])
    with pytest.raises(UnreadableImage, match="truncated"):
        read(tmp_path / "b.jpg", (64, 64, 3))


def test_a_large_colour_profile(tmp_path):
    path = write_image(tmp_path / "a.png", picture(0), icc_profile=bytes(1_200_000))
    assert_array_equal(read(path, (8, 8, 3)), picture(0))


@pytest.mark.filterwarnings("error")
def test_an_allowed_size_gives_no_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 60)
    assert_array_equal(pixels(write_image(tmp_path / "a.tif", picture(0))), [picture(0)])


def pixels(images, shape=(8, 8, 3), **form):
    return np.concatenate(
        [batch for _, batch in named_batches(images, ImageForm(shape, **form), 2)]
    )


def test_every_form_of_an_image_gives_the_same_pixels(tmp_path):
    image = Image.fromarray(picture(0, (12, 20, 3))).quantize(16)
    image.save(path := tmp_path / "a.png")
    array, expected = np.asarray(image.convert("RGB")), pixels(path)
    forms = [str(path), Image.open(path), image, array, jnp.asarray(array)]
    for form in forms:
        assert_array_equal(pixels(form), expected)
    forms += [path, array.transpose(2, 0, 1)]
    for sequence in (forms, tuple(forms), iter(forms), np.array([str(path)] * 7)):
        assert_array_equal(pixels(sequence), expected.repeat(7, axis=0))
    assert_array_equal(pixels(array.transpose(2, 0, 1)[None]), expected)
    trained_on = read_dataset((forms, range(7)), ReadOptions(DataConfig(image_size=8))).train
    assert_array_equal(trained_on.images(), expected.repeat(7, axis=0))


def test_tensors_have_their_channels_first():
    tensor = pytest.importorskip("torch").tensor(picture(0)).permute(2, 0, 1)
    for form in (tensor, [tensor], (tensor / 255).requires_grad_()[None]):
        assert_array_equal(pixels(form), [picture(0)])


def test_a_large_jpeg_is_the_same_by_path_and_opened(tmp_path):
    path = write_image(tmp_path / "a.jpg", scene(0, 256))
    small = Image.fromarray(scene(1, 20))
    assert_array_equal(pixels([Image.open(path), small])[:1], pixels(path))


def test_unclear_arrays_are_refused():
    with pytest.raises(UserError, match="one image with its channels first, or three grey"):
        pixels(picture(0, (3, 8, 8)))
    assert len(pixels(picture(0, (3, 8, 8)), (8, 8, 1))) == 3
    with pytest.raises(UserError, match="Reshape flat rows"):
        pixels(picture(0, (5, 64)), (8, 8, 1))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 100_000])
def test_a_decompression_bomb_is_refused_from_its_header(tmp_path, side):
    content = bytearray(write_image(tmp_path / "a.png", picture(0)).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(UnreadableImage, match="limit of 120 megapixels"):
        read(tmp_path / "a.png", (8, 8, 3))

"""The served page and the static site, in browsers, give `predict`'s answers."""

import contextlib
import functools
import http.server
import itertools
import json
import queue
import shutil
import subprocess
import threading

import numpy as np
import pandas
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from benchmarks.service import service
from dre_jax.apps.serving import site
from dre_jax.data.decoding.images import ImageForm, read_image
from dre_jax.errors import UserError
from dre_jax.files import to_json
from dre_jax.main import main
from tests import published
from tests.helpers import scene, write_image

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::dre_jax.DreWarning")]
api = pytest.importorskip("playwright.sync_api")


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"It needs {programs}.")


@contextlib.contextmanager
def hosted(folder, posted=None):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            posted.put(json.loads(self.rfile.read(int(self.headers["content-length"]))))

        def end_headers(self):
            self.send_header("cache-control", "max-age=600")
            super().end_headers()

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=folder)
    ) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{host.server_port}/"
        host.shutdown()


@pytest.fixture
def page():
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport={"width": 320, "height": 640})


@pytest.fixture
def day(tmp_path):
    for at, image in enumerate(published.tinted(40, 96, seed=5)[0]):
        write_image(tmp_path / f"day/{at % 2}/={at:02}.png", image[:64])
    write_image(tmp_path / "day/other.png", scene(0, 150))
    (tmp_path / "day/text.png").write_text("no image")
    (tmp_path / "day/notes.txt").touch()
    return tmp_path / "day"


def drop(page, folder):
    browser = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(folder)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": kind, "x": 99, "y": 99, "data": data})


def assert_downloads_predicts_table(page, model, day):
    api.expect(page.locator("#done")).to_contain_text("42 of 42", timeout=60_000)
    with page.expect_download() as download:
        page.click("#download")
    with contextlib.chdir(day.parent):
        assert main(["predict", str(model), "day", "--out=ours.csv", "--skip-unreadable"]) == 0
    theirs, ours = (
        pandas.read_csv(p, index_col="input")
        for p in (download.value.path(), day.parent / "ours.csv")
    )
    assert theirs.loc["day/text.png"].isna().all()
    pandas.testing.assert_frame_equal(theirs.loc[ours.index], ours, check_dtype=False, atol=0.03)


@needs("chromium")
def test_a_days_photos_on_the_served_page(pretrained, page, day):
    pretrained[1].with_rule(catch={"1": 0.8}, risk=0.2).save(
        model := day.parent / "ruled.safetensors"
    )
    with service(str(model)) as (address, _):
        page.goto(address)
        page.get_by_text("It knows").wait_for()
        page.route("**/predict", lambda route: route.abort(), times=1)
        drop(page, day)
        page.get_by_text("(failed) · 42").wait_for()
        page.click("#retry")
        page.get_by_text("(failed) · 1", exact=True).wait_for()
        assert_downloads_predicts_table(page, model, day)
        failed, unknown, *_ = page.locator(".said").all_inner_texts()
        assert "as an image" in failed
        assert unknown.startswith("Unknown")
        assert "% sure" not in unknown
        assert page.evaluate("document.documentElement.scrollWidth") <= 320
        page.locator(".answer img").nth(1).click()
        assert page.locator("#large").is_visible()
        page.reload()
        assert_downloads_predicts_table(page, model, day)


@needs("chromium", "npm")
def test_the_static_site_and_a_new_export_of_it(pretrained, page, day, tmp_path):
    run, model, _ = pretrained
    site.export_site(model, tmp_path / "site", "<tints>")
    with hosted(tmp_path) as address:
        page.route("**/model.onnx*", lambda route: route.abort(), times=1)
        page.goto(f"{address}site/")
        page.get_by_text("Try again").click()
        page.unroute_all()  # Routes turn the browser's cache off.
        page.get_by_text("It knows").wait_for()
        page.reload()
        page.set_input_files("#folder", day)
        assert_downloads_predicts_table(page, run, day)
        model = model.with_rule(catch={"1": 0.8}, risk=0.2)
        model.save(tmp_path / "ruled.safetensors")
        site.export_site(model, tmp_path / "site", "<tints>")
        page.reload()
        page.set_input_files("#folder", day)
        assert_downloads_predicts_table(page, tmp_path / "ruled.safetensors", day)
    (tmp_path / "model.onnx").touch()  # As export --onnx leaves it, beside pages of one's own.
    with pytest.raises(UserError, match="no earlier output"):
        site.export_site(model, tmp_path, "tints")


def profile(grey):
    """sRGB's, with a gamma of 1 and another name; or that as a profile of grey levels."""
    content = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    content = content.replace("sRGB".encode("utf-16-be"), "Line".encode("utf-16-be"))
    curve = content.index(b"para")
    content = content[:curve] + b"curv" + bytes(7) + b"\1\1\0" + content[curve + 14 :]
    return content.replace(b"RGB XYZ", b"GRAYXYZ").replace(b"rTRC", b"kTRC") if grey else content


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(
            "chromium --headless --no-sandbox --user-data-dir={}",
            marks=needs("chromium"),
            id="chromium",
        ),
        pytest.param(
            "firefox-esr --headless --profile {}", marks=needs("firefox-esr"), id="firefox"
        ),
    ],
)
def test_browsers_read_the_pixels_that_predict_reads(command, tmp_path):
    pixels, files = scene(0, 96)[:64], []
    for suffix, orientation in itertools.product(("jpg", "png", "webp"), range(1, 9)):
        (exif := Image.Exif())[274] = orientation
        files.append(
            write_image(tmp_path / f"{orientation}.{suffix}", pixels, exif=exif, quality=95)
        )
    for suffix in ("jpg", "png", "webp"):
        files.append(
            write_image(
                tmp_path / f"colour.{suffix}", pixels, icc_profile=profile(False), quality=95
            )
        )
    for suffix in ("jpg", "png"):
        files.append(
            write_image(tmp_path / f"grey.{suffix}", pixels[..., 0], icc_profile=profile(True))
        )
    (gamma := PngImagePlugin.PngInfo()).add(b"gAMA", (100_000).to_bytes(4))
    files.append(write_image(tmp_path / "gamma.png", pixels, pnginfo=gamma))
    form = ImageForm((24, 32, 3), "bicubic")
    assert (
        abs(np.diff([read_image(str(tmp_path / n), form).mean() for n in ("1.png", "colour.png")]))
        > 20
    )
    shutil.copy(site.PAGES / "pixels.js", tmp_path)
    (tmp_path / "index.html").write_text(f"""<script type="module">
        import {{ pixelsOf }} from "./pixels.js";
        const form = {to_json(form)};
        const read = async (name) => [...await pixelsOf(await (await fetch(name)).blob(), form)];
        const all = await Promise.all({[file.name for file in files]}.map(read)).catch(String);
        fetch("/", {{ method: "POST", body: JSON.stringify(all) }});</script>""")
    (tmp_path / "profile").mkdir()
    with (
        hosted(tmp_path, posted := queue.Queue()) as address,
        subprocess.Popen([*command.format(tmp_path / "profile").split(), address]) as browser,
    ):
        try:
            theirs = posted.get(timeout=120)
        finally:
            browser.terminate()
    gaps = {
        f.name: abs(own - read_image(str(f), form).ravel().astype(int)).mean()
        for f, own in zip(files, theirs, strict=True)
    }
    assert {name: gap for name, gap in gaps.items() if gap > 1.5} == {}

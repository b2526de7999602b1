"""The whole job in a browser, mistakes included."""

import csv
import re
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from tests import published
from tests.helpers import write_image

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="It needs Chromium."),
]
api = pytest.importorskip("playwright.sync_api")
NAMES = {"a": "dandelion", "b": "sunflower", "c": "tulip"}
GLANCE_MS = 550


@pytest.fixture
def page(tmp_path):
    for row, (image, label) in enumerate(zip(*published.tinted(110, 64), strict=True)):
        write_image(tmp_path / f"photos/{row}{'abc'[label]}{row}.png", image)
    Image.new("RGB", (64, 64)).save(tmp_path / "photos/999a999.png")
    network = published.transformer(tmp_path / "network", width=32)
    command = [sys.executable, "-u", "-m", "dre_jax.main", "label", "photos"]
    command += [f"--config.model.pretrained={network}", "--config.train.epochs=1"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as server,
        api.sync_playwright() as playwright,
    ):
        try:
            address = next(line.split()[1] for line in server.stdout if line.startswith("Open "))
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 320, "height": 568})
            page.set_default_timeout(240_000)
            api.expect.set_options(timeout=30_000)
            page.goto(address)
            yield page
        finally:
            server.terminate()


def look(page):
    page.wait_for_selector("body[aria-busy=false]")
    name = page.locator("figcaption").first.inner_text()
    page.wait_for_function("() => document.querySelector('#stage img').complete")
    page.wait_for_timeout(GLANCE_MS)
    return name, NAMES[re.search("[abc]", name)[0]]


def has(page, count):
    api.expect(page.locator("#count")).to_have_text(f"{count} of 111")


def enter(page, text):
    """On a busy machine the photo may count as seen later, and the text then waits in its field."""
    page.keyboard.type(text + "\n")
    for _ in range(20):
        if not page.input_value("#new-class"):
            return
        page.wait_for_timeout(GLANCE_MS)
        page.keyboard.press("Enter")


def label_up_to(page, first, last):
    for count in range(first, last + 1):
        enter(page, look(page)[1])
        has(page, count)


def train(page):
    page.click("#train")
    api.expect(page.locator("#train")).to_be_disabled()
    api.expect(page.locator("#train")).to_be_enabled(timeout=240_000)


def test_from_unlabelled_photos_to_a_second_run(page, tmp_path):
    label_up_to(page, 1, 6)
    for part in ("#stage img", "#classes", "#adding", "header nav"):
        box = page.locator(part).bounding_box()
        assert box["x"] + box["width"] <= 320
        assert box["y"] + box["height"] <= 568
    assert re.search(r"needs about \d+ more labels", page.inner_text("#lacking"))

    # A typing slip is undone after a reload, and keys keep their meaning.
    name, truth = look(page)
    classes = page.inner_text("#classes")
    enter(page, "aardvark")
    has(page, 7)
    page.reload()
    has(page, 7)
    look(page)
    page.keyboard.press("Backspace")
    api.expect(page.locator("figcaption")).to_have_text(name)
    assert page.inner_text("#classes") == classes

    # Another is merged away. A second press labels nothing unseen.
    look(page)
    enter(page, "typo")
    has(page, 7)
    page.keyboard.press("1")
    page.get_by_text("Browse", exact=True).click()
    api.expect(page.locator("#prompt")).to_contain_text("Choose a class to see its photos")
    page.get_by_text("typo · 1").click()
    page.on("dialog", lambda dialog: dialog.accept())
    page.fill("#new-name", truth)
    page.keyboard.press("Enter")
    api.expect(page.locator("#classes")).not_to_contain_text("typo")
    has(page, 7)

    page.get_by_text("Label", exact=True).click()
    api.expect(page.locator("[data-view=label]")).to_have_attribute("aria-selected", "true")
    name, truth = look(page)
    page.route("**/decide*", lambda route: route.abort(), times=1)
    enter(page, truth)
    api.expect(page.locator("#toast")).to_contain_text(f"Not saved: {name} as {truth}.")
    look(page)
    page.keyboard.press("ArrowRight")
    api.expect(page.locator("#looked")).to_contain_text("1 skipped")

    count = 7
    while page.inner_text("#lacking"):
        count += 1
        label_up_to(page, count, count)
    assert 60 < count < 90
    train(page)
    with page.expect_popup() as report:
        page.click("#report")
    assert "Accuracy:" in report.value.inner_text("body")

    page.get_by_text("Browse", exact=True).click()
    page.get_by_text("(skipped) · 1").click()
    api.expect(page.locator("#grid button")).to_have_count(1)
    page.locator("#grid button").click()
    enter(page, look(page)[1])
    has(page, count + 1)
    train(page)
    assert page.locator("#comparison").is_visible()
    assert "No comparison" not in page.inner_text("#task")
    with (tmp_path / "photos/labelled.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["label"] for row in rows] == [
        NAMES[re.search("[abc]", r["image"])[0]] for r in rows
    ]

"""The page in real Chromium, found on PATH or in the variable CHROMIUM."""

import os
import shutil
from pathlib import Path

import pytest

from tests.report.runs import HOSTILE, HOSTILE_NAME, write_hostile_runs

pytestmark = pytest.mark.browser
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "Install Chromium, or name it in the variable CHROMIUM."
    with sync_playwright() as playwright:
        # It looks up no host either, on its own account.
        flags = [*FLAGS, "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def opened(xb, browser):
    """Opens the hostile runs' page. Whatever a test does there, nothing is requested and nothing is complained of."""
    assert xb("report", *write_hostile_runs(), "--output", "page.html").status == 0
    address, requests, complaints = Path("page.html").absolute().as_uri(), [], []

    def open_page(**options):
        page = browser.new_context(**options).new_page()
        page.on("request", lambda request: requests.append(request.url))
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda message: complaints.append(str(message)))
        page.goto(address)
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert (complaints, [url for url in requests if not url.startswith("data:")]) == ([], [address])


def test_videos_play_and_images_show(opened):
    page = opened()
    play = """async (video) => {
        await video.play();
        await new Promise((done) => video.addEventListener("timeupdate", () => video.currentTime > 0.2 && done()));
        return [video.videoWidth, video.duration, video.error];
    }"""
    assert page.locator("video").evaluate(play) == [32, 1, None]
    image = page.locator("img")
    assert image.evaluate("(image) => image.naturalWidth") == 32
    image.click()
    assert image.bounding_box()["height"] > 400


@pytest.mark.parametrize("bypass_csp", [False, True])
def test_hostile_text_is_inert_even_without_the_policy(opened, bypass_csp):
    page = opened(bypass_csp=bypass_csp)
    page.locator(".chart svg").first.hover()
    assert page.locator("#reading").inner_text().startswith(f"{HOSTILE_NAME} 2.3333 at update 3")
    assert page.locator(".prompt").first.inner_text() == HOSTILE
    assert page.title().startswith(HOSTILE_NAME)
    assert page.evaluate("[window.hacked, document.scripts.length, document.images.length]") == [None, 1, 1]


def test_the_curves_need_no_script(opened):
    box = opened(java_script_enabled=False).locator("path.mean").first.bounding_box()
    assert (box["width"] > 300, box["height"] > 100) == (True, True)


def test_it_fits_a_phone(opened):
    assert opened(viewport={"width": 380, "height": 700}).evaluate("document.documentElement.scrollWidth") == 380

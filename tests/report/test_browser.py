"""The page works in real Chromium, which is found on PATH or in the variable CHROMIUM."""

import os
import shutil
from pathlib import Path

import pytest

from tests.report.runs import HOSTILE, HOSTILE_NAME, write_hostile_runs

pytestmark = pytest.mark.browser
#: With these flags the browser uses no network on its own account, and looks up no host.
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "Install Chromium, or name it in the variable CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture
def open_page(xb, browser):
    """A function that opens the hostile runs' page. Afterwards the page must have made no request or complaint."""
    assert xb("report", *write_hostile_runs(), "--output", "page.html").status == 0
    address = Path("page.html").absolute().as_uri()
    requests = []
    complaints = []

    def open_in_new_context(**options):
        page = browser.new_context(**options).new_page()
        page.on("request", lambda request: requests.append(request.url))
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda message: complaints.append(str(message)))
        page.goto(address)
        return page

    yield open_in_new_context

    for context in browser.contexts:
        context.close()
    assert complaints == []
    assert [url for url in requests if not url.startswith("data:")] == [address]


def test_videos_play_and_images_show(open_page):
    page = open_page()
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
def test_hostile_text_is_inert_even_without_the_policy(open_page, bypass_csp):
    page = open_page(bypass_csp=bypass_csp)
    page.locator(".chart svg").first.hover()
    assert page.locator("#reading").inner_text().startswith(f"{HOSTILE_NAME} 2.3333 at update 3")
    assert page.locator(".prompt").first.inner_text() == HOSTILE
    assert page.title().startswith(HOSTILE_NAME)
    assert page.evaluate("[window.hacked, document.scripts.length, document.images.length]") == [None, 1, 1]


def test_the_curves_need_no_script(open_page):
    box = open_page(java_script_enabled=False).locator("path.mean").first.bounding_box()
    assert box["width"] > 300
    assert box["height"] > 100


def test_the_page_fits_a_phone(open_page):
    page = open_page(viewport={"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 380

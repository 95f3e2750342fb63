import shutil

import pytest


@pytest.fixture(scope="module")
def chromium():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "Put chromium or google-chrome on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_page(chromium):
    """Opens a report. The test fails if the page logs anything, asks for another file, or runs a user's text."""
    pages, complaints = [], []

    def open_page(file, address="", **device):
        page = chromium.new_page(**device)
        pages.append(page)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: request.is_navigation_request() or complaints.append(request.url))
        page.goto(f"file://{file}{address}")
        assert complaints == []
        return page

    yield open_page
    for page in pages:
        assert page.evaluate("window.ran") is None
        page.close()
    assert complaints == []

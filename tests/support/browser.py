"""A page in Debian's Chromium."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def opened(chromium, file, *, width=960, scheme="light"):
    """Yields the page, and a list of its errors and of whatever else it asked for."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": width, "height": 720}, color_scheme=scheme, offline=True)
        complaints = []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", lambda request: request.url == file.as_uri() or complaints.append(request.url))
        page.goto(file.as_uri())
        yield page, complaints
        browser.close()

"""Open pages in a headless browser."""

import contextlib
import shutil

import pytest

requires_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
_OFFLINE_FLAGS = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextlib.contextmanager
def open_page(path, width=1280, color_scheme="light"):
    """Yield the page at `path`, opened offline. Assert that it causes no other request, script error or dialog."""
    from playwright.sync_api import sync_playwright

    unexpected_events = []

    def record_dialog(dialog):
        unexpected_events.append(dialog)
        dialog.dismiss()

    def record_external_request(request):
        if not request.url.startswith(("data:", path.as_uri())):
            unexpected_events.append(request.url)

    with sync_playwright() as playwright:
        instance = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE_FLAGS)
        viewport = {"width": width, "height": 900}
        page = instance.new_context(offline=True, viewport=viewport, color_scheme=color_scheme).new_page()
        page.on("pageerror", lambda error: unexpected_events.append(error))
        page.on("dialog", record_dialog)
        page.on("request", record_external_request)
        page.goto(path.as_uri())
        yield page
        assert not unexpected_events

"""Chromium, driven by Playwright, with no way to reach a host."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.installing import apt_install
from tests.support.skipping import skip_unless_ci

# Playwright turns off background networking, updates and sync. No name or address resolves either.
_OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--disable-quic"]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=_executable(),
            args=[*_OFFLINE, "--disable-gpu"],
            chromium_sandbox=os.geteuid() != 0,
        )
        try:
            yield browser
        finally:
            browser.close()


def _executable():
    if not shutil.which("chromium"):
        if os.geteuid() != 0 or not shutil.which("apt-get"):
            skip_unless_ci("the browser tests need `chromium` on PATH, or root and apt-get")
        apt_install(["chromium", "fonts-liberation"])
    return shutil.which("chromium")

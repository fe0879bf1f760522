"""A headless Chromium that talks to nothing but the test's own servers."""

import os
import shutil

import pytest


def chromium(profile):
    """Return Selenium's driver, for a `with` block. This skips the test if Chromium isn't installed."""
    from selenium import webdriver

    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-sync"
    flags += " disable-background-networking disable-component-update"
    for flag in [*flags.split(), f"user-data-dir={profile}"]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:  # Chromium won't start as root otherwise.
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))

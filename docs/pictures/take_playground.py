"""Take the README's screenshot of the playground. Requires the `dev` extra, and Chromium on PATH."""

import shutil
import subprocess
import sys

from playwright.sync_api import sync_playwright

command = [sys.executable, "-m", "minigrad", "play", "--no-browser", "--port", "0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
    try:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1720, "height": 840})
        page.goto(server.stdout.readline())
        page.wait_for_selector("body[data-state=paused]", timeout=120_000)
        page.click("#play")
        page.wait_for_function("() => document.getElementById('current-step').textContent > 450", timeout=120_000)
        page.click("#play")
        page.wait_for_selector("body[data-state=paused]")
        page.screenshot(path="playground.png")
    finally:
        server.terminate()

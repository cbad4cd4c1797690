"""JupyterLab on loopback, driven through Chromium."""

import json
import os
import runpy
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

CHROMIUM = os.environ.get("HOLDOVER_CHROMIUM") or next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
LAUNCHER = runpy.run_path(str(Path(__file__).parents[1] / "run.py"))
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def notebook(folder, cells, height=1500, width=1100):
    """A page on which a notebook of these cells is open."""
    home, token = folder / ".jupyter", secrets.token_hex(16)
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel),
        folder / "tune.ipynb",
    )
    places = {f"JUPYTER_{kind}_DIR": str(home / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    settings = home / "CONFIG/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    options = [
        *("--no-browser", "--port=0", "--expose-app-in-browser"),
        *(f"--IdentityProvider.token={token}", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    (settings.parent / "notebook-extension").mkdir()
    (settings.parent / "notebook-extension/tracker.jupyterlab-settings").write_text('{"windowingMode": "none"}')
    with (folder / "server.log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *LAUNCHER["lab_options"](options), *options]
        server = subprocess.Popen(command, cwd=folder, env=os.environ | places, stdout=log, stderr=log)
    try:
        deadline, found = time.monotonic() + 120, []
        while not found:
            assert server.poll() is None and time.monotonic() < deadline, (folder / "server.log").read_text()
            time.sleep(0.5)
            found = [text for path in (home / "RUNTIME").glob("jpserver-*.json") if (text := path.read_text())]
        assert json.loads(found[0])["hostname"] in ("127.0.0.1", "localhost")
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
            page = browser.new_page(viewport={"width": width, "height": height})
            page.set_default_timeout(180_000)
            page.goto(f"http://127.0.0.1:{json.loads(found[0])['port']}/lab/tree/tune.ipynb?token={token}")
            page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
            yield page
            browser.close()
    finally:
        server.terminate()
        server.wait(60)


def command(page, name, **arguments):
    page.evaluate("([name, args]) => { window.jupyterapp.commands.execute(name, args) }", [name, arguments])


def run_cell(page, index, source=None):
    """Run a cell, after typing `source` in place of its own."""
    editor = page.locator(".jp-Notebook .jp-Cell .cm-content").nth(index)
    editor.click()
    if source is not None:
        page.keyboard.press("Control+a")
        page.keyboard.insert_text(source)
    page.keyboard.press("Control+Enter")


def output(page, index):
    return page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea")

"""A real JupyterLab on a copy of the notebooks, driven as a person would."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time

import pytest
from helpers.studies import free_port
from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def notebook_in_lab(browser, folder, name):
    port, token = free_port(), secrets.token_hex(8)
    own = {f"JUPYTER_{kind}_DIR": str(folder / f".{kind}") for kind in ("CONFIG", "DATA", "RUNTIME")}
    options = ["--no-browser", "--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1", f"--port={port}"]
    options += ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    options += ["--LabApp.extension_manager=readonly"]
    command, environment = [sys.executable, "-m", "jupyterlab", *options], os.environ | own | {"JUPYTER_TOKEN": token}
    with subprocess.Popen(command, cwd=folder, env=environment) as lab:
        try:
            while lab.poll() is None and not _listens(port):
                time.sleep(0.3)
            page = browser.new_page(viewport={"width": 1400, "height": 12000})  # cells out of sight are not drawn
            page.set_default_timeout(180_000)
            page.goto(f"http://127.0.0.1:{port}/lab/tree/notebooks/{name}.ipynb?token={token}")
            page.get_by_text("| Idle").wait_for()
            yield page
        finally:
            lab.terminate()


def run_all(page):
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_text("Run All Cells", exact=True).click()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not program:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()

"""Runs a cell in JupyterLab, in the Chromium or Chrome that is on PATH."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

TIMEOUT_SECONDS = 180
_BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")
# The `LabApp` options keep the server from accessing the internet.
_SERVER_OPTIONS = (
    *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
    "--LabApp.extension_manager=readonly",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
)
_LAB_SETTINGS = Path("settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings")


@contextlib.contextmanager
def run_cell_in_browser(directory, source):
    """Yields the Playwright page of a notebook in `directory`, whose cell `source` is running."""
    from playwright.sync_api import sync_playwright

    executable = next(filter(None, map(shutil.which, _BROWSER_NAMES)), None)
    assert executable, f"none of {_BROWSER_NAMES} is on PATH"
    _write_notebook(directory / "test.ipynb", source)
    with _start_server(directory) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1200, "height": 1300})
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        page.goto(f"{server['url']}doc/tree/test.ipynb?token={server['token']}")
        page.get_by_text("| Idle").wait_for()  # the kernel's status, in the status bar
        page.locator(".jp-CodeCell .cm-content").click()
        page.keyboard.press("Control+Enter")
        try:
            output = page.locator(".jp-OutputArea-output").first
            assert "Traceback" not in output.inner_text()
            yield page
        finally:
            page.screenshot(path=directory / "last.png")


def _write_notebook(path, source):
    import nbformat

    kernel = {"name": "python3", "display_name": "Python 3"}
    cells = [nbformat.v4.new_code_cell(source)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)


@contextlib.contextmanager
def _start_server(directory):
    """Yields the server's `url` and `token`. It uses none of the user's Jupyter files."""
    home = directory / ".jupyter"
    (home / _LAB_SETTINGS).parent.mkdir(parents=True)
    (home / _LAB_SETTINGS).write_text(json.dumps({"fetchNews": "false"}))
    names = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | dict.fromkeys(names, str(home))
    environment |= {
        "JUPYTERLAB_SETTINGS_DIR": str(home / "settings"),
        "JUPYTER_TOKEN": secrets.token_hex(),
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    command = [sys.executable, "-m", "jupyterlab", *_SERVER_OPTIONS]
    with subprocess.Popen(command, cwd=directory, env=environment) as process:
        try:
            # The server writes its JSON file, and then the HTML file.
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not (home / f"jpserver-{process.pid}-open.html").exists():
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            yield json.loads((home / f"jpserver-{process.pid}.json").read_bytes())
        finally:
            process.terminate()

"""Real notebook servers on loopback, and a real browser to drive them."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


@contextlib.contextmanager
def browser():
    names = (os.environ.get("FXLAB_BROWSER", ""), "chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("NO BROWSER: install Chromium, or name one in FXLAB_BROWSER, to run the browser tests")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=QUIET_BROWSER)
        yield launched
        launched.close()


@contextlib.contextmanager
def server(folder: Path, python=sys.executable):
    """Serves JupyterLab and Notebook 7. Yields a function from a path to its address."""
    port = _free_port()
    private = folder / ".jupyter"
    settings = private / "config/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false", "checkForUpdates": false}')
    env = {f"JUPYTER_{kind.upper()}_DIR": str(private / kind) for kind in ("config", "data", "runtime")}
    env |= {"IPYTHONDIR": str(private / "ipython")}
    token = secrets.token_hex(8)
    options = ["--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}", "--no-browser", "--allow-root"]
    options += ["--LabApp.expose_app_in_browser=True", "--JupyterNotebookApp.expose_app_in_browser=True"]
    options += ["--LabApp.extension_manager=readonly"]
    with _serving([python, "-m", "jupyterlab", *options], folder, env, port):
        yield lambda path: f"http://127.0.0.1:{port}/{path}?token={token}"


@contextlib.contextmanager
def marimo_app(folder: Path, source: str):
    """Serves a marimo notebook of one cell. Yields its address."""
    cell = textwrap.indent(source, "    ")
    (folder / "app.py").write_text(
        f"import marimo\napp = marimo.App(width='full')\n@app.cell\ndef _():\n{cell}\n    return\n"
    )
    port, token = _free_port(), secrets.token_hex(8)
    options = ["--headless", "--host=127.0.0.1", f"--port={port}", "--token", f"--token-password={token}"]
    env = {f"XDG_{kind}_HOME": str(folder / ".marimo") for kind in ("CONFIG", "STATE")} | {
        "MARIMO_SKIP_UPDATE_CHECK": "1"
    }
    with _serving([sys.executable, "-m", "marimo", "run", "app.py", *options], folder, env, port):
        yield f"http://127.0.0.1:{port}/?access_token={token}"


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def _serving(command, folder, env, port):
    tests = Path(__file__).parents[1]
    env = os.environ | env | {"PYTHONPATH": os.pathsep.join([str(tests.parent), str(tests)])}
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 90
        while not _listening(port):
            assert process.poll() is None and time.monotonic() < deadline, (folder / "server.log").read_text()
            time.sleep(0.2)
        yield
    finally:
        process.terminate()
        process.wait(60)


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def write_notebook(path: Path, *sources):
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [cell | {"id": f"cell-{index}", "source": source} for index, source in enumerate(sources)]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    path.write_text(
        json.dumps({"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5})
    )


def command(page, name, **args):
    page.evaluate("([name, args]) => { window.jupyterapp.commands.execute(name, args) }", [name, args])


def open_notebook(page, address):
    page.goto(address)
    kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
    page.wait_for_function(f"{kernel}?.status === 'idle' && {kernel}.connectionStatus === 'connected'", timeout=120_000)
    page.evaluate("() => { window.jupyterapp.shell.collapseLeft?.() }")


def open_and_run(page, address):
    open_notebook(page, address)
    command(page, "notebook:run-all-cells")


def in_kernel(page, expression):
    """Its value as text. No cell runs, so IPython's history stays as it is."""
    return page.evaluate(
        """async (value) => {
            const { kernel } = window.jupyterapp.shell.currentWidget.sessionContext.session;
            const reply = await kernel.requestExecute({ code: "", silent: true, user_expressions: { value } }).done;
            return reply.content.user_expressions.value.data["text/plain"];
        }""",
        expression,
    )

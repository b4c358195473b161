"""Real JupyterLab in Chromium, on loopback."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import nbformat

NOTEBOOK = "jupyterapp.shell.currentWidget"
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


class Lab:
    def __init__(self, page, folder):
        self.page, self.folder = page, folder

    def ready(self):
        idle = f"window.{NOTEBOOK.replace('.', '?.')}?.sessionContext?.session?.kernel?.status === 'idle'"
        self.page.wait_for_function(idle)

    def start(self, index):
        """Run a cell without waiting for it, and return its output area."""
        self.page.evaluate(
            f"""index => {{
                {NOTEBOOK}.content.activeCellIndex = index;
                window.cellDone = false;
                jupyterapp.commands.execute('notebook:run-cell').finally(() => window.cellDone = true);
            }}""",
            index,
        )
        return self.output(index)

    def begin(self, code):
        """Add a cell at the end and run it without waiting. Returns its output area."""
        add = f"""source => {{
            const model = {NOTEBOOK}.model;
            model.sharedModel.addCell({{cell_type: 'code', source, metadata: {{trusted: true}}}});
            return model.cells.length - 1;
        }}"""
        return self.start(self.page.evaluate(add, code))

    def do(self, code):
        output = self.begin(code)
        self.finish()
        return output

    def clear(self):
        """Delete all cells but the first."""
        self.page.evaluate(f"(m => m.sharedModel.deleteCellRange(1, m.cells.length))({NOTEBOOK}.model)")

    def finish(self):
        self.page.wait_for_function("window.cellDone")

    def run(self, index):
        output = self.start(index)
        self.finish()
        return output

    def output(self, index):
        return self.page.locator(".jp-CodeCell").nth(index).locator(".jp-Cell-outputArea")

    def save(self):
        """Save the notebook, and return what is in its file."""
        self.page.evaluate(f"{NOTEBOOK}.context.save()")
        return nbformat.read(self.folder / "test.ipynb", 4)

    def save_and_reload(self):
        self.save()
        self.page.reload()
        self.page.wait_for_function(f"window.{NOTEBOOK.replace('.', '?.')}?.sessionContext?.session?.kernel")

    def reopen_with_a_new_kernel(self):
        self.page.evaluate(f"{NOTEBOOK}.context.save()")
        self.page.evaluate(f"{NOTEBOOK}.sessionContext.shutdown()")
        self.page.reload()
        self.ready()


@contextlib.contextmanager
def server(folder):
    """Yields the URL of a notebook called test.ipynb."""
    for name, values in SETTINGS.items():
        path = folder / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    token = secrets.token_hex(16)
    places = ("JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR", "JUPYTER_RUNTIME_DIR")
    env = (
        os.environ
        | dict.fromkeys(places, str(folder / "settings"))
        | {"JUPYTER_TOKEN": token, "NBKIT_LIVE": "1"}
    )
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    options += ["--LabApp.extension_manager=readonly", "--log-level=ERROR"]
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=folder, env=env) as process:
        try:
            info = folder / "settings" / f"jpserver-{process.pid}.json"
            while not (info.exists() and info.read_text().rstrip().endswith("}")):
                assert process.poll() is None, "JupyterLab did not start"
                time.sleep(0.1)
            yield f"http://127.0.0.1:{json.loads(info.read_text())['port']}/doc/tree/test.ipynb?token={token}"
        finally:
            process.terminate()


@contextlib.contextmanager
def open_lab(folder, cells, width=1100, height=1800):
    from playwright.sync_api import sync_playwright

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, folder / "test.ipynb")
    with server(folder) as url, sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(90_000)
        page.on(
            "dialog", lambda dialog: dialog.accept()
        )  # leaving a page that has changed since it was saved
        page.goto(url)
        lab = Lab(page, folder)
        lab.ready()
        yield lab
        browser.close()

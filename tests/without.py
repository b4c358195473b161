"""Running Python as if some packages were not installed."""

import os

NOTEBOOK_AND_MEDIA = [
    "anywidget",
    *("IPython", "ipykernel", "ipywidgets", "jupyter_client", "jupyterlab", "nbformat", "nbval", "traitlets"),
    *("av", "imageio", "matplotlib", "PIL", "playwright", "hypothesis", "transformers", "peft", "sklearn"),
]


def environment_without(packages, folder):
    """Variables under which every new Python process lacks the packages."""
    source = f"import sys\nsys.modules.update(dict.fromkeys({list(packages)!r}))\n"
    (folder / "sitecustomize.py").write_text(source)
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}

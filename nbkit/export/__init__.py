"""Turning a notebook into a torchrun script, for ``python -m nbkit export``.

``reading`` splits the cells into statements, ``placement`` decides where each runs, and ``writing`` lays out
the script. ``Notebook`` is what such a script imports.
"""

from nbkit.export.runtime import Notebook

__all__ = ["Notebook"]

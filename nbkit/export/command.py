"""``python -m nbkit export``."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import xxhash

from nbkit import storage
from nbkit.export.placement import Placer
from nbkit.export.reading import CellReader, read_cells
from nbkit.export.writing import ScriptWriter, problems, start_options, torchrun_command

_SEAL = re.compile(r"(?s)(.*\n)# Checksum of the export: (\w+)\n")


def export(notebook: Path, script: Path, *, force: bool = False) -> str:
    """Write a notebook as a torchrun script, and return a report that names what was not carried over.

    Args:
        notebook: The ``.ipynb`` file.
        script: The file to write. It may exist only if it is an earlier export that nobody has edited.
        force: Replace any other file as well.
    """
    cells = read_cells(notebook)
    if script.suffix == ".ipynb" or (script.exists() and script.samefile(notebook)):
        raise ValueError(f"{script} would be a notebook that holds a script. Give a name such as train.py.")
    if script.is_file() and not force and not _is_unedited(script):
        raise FileExistsError(
            f"{script} exists, and is not an unedited export, so nothing was written. Choose another name, "
            "or add --force to replace it."
        )
    reader = CellReader(notebook.parent)
    for cell in cells:
        reader.read(cell)
    placer = Placer(reader.statements, notebook.parent)
    placer.place()
    options = start_options(placer.starts)
    notes = problems(reader.statements) + _order_notes(cells)
    header = [f"Exported from {notebook.name} by nbkit. Run it in that notebook's folder:", ""]
    header.append(f"    {torchrun_command(script.name, options)}")
    warning = ["Not carried over, so the result may differ from the notebook's:"] * bool(notes)
    warning += [f"- {note}" for note in notes]
    text = ScriptWriter(reader.statements, options).script("\n".join([*header, "", *warning]))
    with storage.atomic_write(script) as file:
        file.write(f"{text}\n# Checksum of the export: {_checksum(text + chr(10))}\n".encode())
    return "\n".join([f"Wrote {script}. Run it with: {torchrun_command(str(script), options)}", *warning])


def _checksum(text: str) -> str:
    return xxhash.xxh32_hexdigest(text.encode())


def _is_unedited(script: Path) -> bool:
    text = script.read_text(encoding="utf-8", errors="replace")
    sealed = _SEAL.fullmatch(text)
    return not text or bool(sealed and _checksum(sealed[1]) == sealed[2])


def _order_notes(cells: list[dict[str, Any]]) -> list[str]:
    """Return a line if the saved counts show that the cells were not run once each, from the top."""
    code = [(n, c) for n, c in enumerate(cells, 1) if c.get("cell_type") == "code" and c["source"].strip()]
    counts = [(number, cell["execution_count"]) for number, cell in code if cell.get("execution_count")]
    for (earlier, before), (number, count) in pairwise(counts):
        if count <= before:
            return [
                f"Cell {earlier} was last run after cell {number}. The script runs each once, from the top."
            ]
    return []

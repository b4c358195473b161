"""Rules for the source as a whole."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import nbkit

PACKAGE = Path(nbkit.__file__).parent
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}


def classes():
    files = defaultdict(list)
    for file, text in SOURCES.items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(file)
    return files


def test_no_two_classes_have_one_name():
    assert {name: files for name, files in classes().items() if len(files) > 1} == {}


def test_one_file_hooks_all_optimizers():
    hooking = [file for file, text in SOURCES.items() if "register_optimizer_step_" in text]
    assert hooking == ["distributed/step_hooks.py"]


def test_the_architecture_page_names_only_files_and_classes_that_exist():
    page = (PACKAGE.parent / "docs/internals/architecture.md").read_text()
    paths = re.findall(r"`([\w/]+\.py)`", page)
    assert [path for path in paths if not {path, f"group/{path}"} & SOURCES.keys()] == []
    names = set(re.findall(r"`([A-Z][a-z]\w+)[`.]", page))
    assert names - classes().keys() == {"ProcessGroup"}

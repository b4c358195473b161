"""Gives the site a copy of each file outside docs/ that a page links to, such as a notebook."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
LINK = re.compile(r"(?<=\]\()(?:\.\./)+[\w./-]+")


def outside(page: File, link: str) -> Path | None:
    """Return a link's target as a path within the repository, unless it is within docs/."""
    target = (DOCS / page.src_uri).parent.joinpath(link).resolve()
    return None if target.is_relative_to(DOCS) else target.relative_to(DOCS.parent)


def copy_of(target: Path) -> str:
    """Anything but a notebook is served as text."""
    return f"repository/{target}" + ".txt" * (target.suffix != ".ipynb")


def on_files(files, config):
    pages = list(files.documentation_pages())
    targets = {outside(page, link) for page in pages for link in LINK.findall(page.content_string)}
    for target in filter(None, targets):
        files.append(File.generated(config, copy_of(target), abs_src_path=str(DOCS.parent / target)))
    return files


def on_page_markdown(markdown, page, **_):
    def to_copy(link):
        target = outside(page.file, link[0])
        return os.path.relpath(copy_of(target), Path(page.file.src_uri).parent) if target else link[0]

    return LINK.sub(to_copy, markdown)

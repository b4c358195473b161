"""The examples in the manual, for tests that run them."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def example(page, start):
    """The one block of Python on a page that begins with this text."""
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    (block,) = (each for each in blocks if each.startswith(start))
    return block

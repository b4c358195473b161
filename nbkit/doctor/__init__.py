"""``python -m nbkit doctor``: what this machine can do, and whether nbkit keeps its promises on it."""

"""A sink that keeps what it is sent, after the pickling that a rank's views go through."""

import contextlib
import pickle

from nbkit.display import end_cell, set_sink


class Capture:
    def __init__(self):
        self.shown = []
        self.frames = []
        self.outputs = {}

    def show(self, view):
        self.shown.append(pickle.loads(pickle.dumps(view)))

    def frame(self, key, view, *, final):
        view = self.outputs[key] = pickle.loads(pickle.dumps(view))
        self.frames.append((key, view, final))

    def end_cell(self):
        pass


@contextlib.contextmanager
def using(sink):
    previous = set_sink(sink)
    try:
        yield sink
    finally:
        end_cell()
        set_sink(previous)

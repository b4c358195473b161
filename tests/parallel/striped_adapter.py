"""The one file that teaches nbkit a made-up kind. It covers a subclass, so that the kind itself has none."""

from nbkit.parallel import Adapter
from tests.parallel import striped


class Striped(striped.Striped):
    pass


class Run(striped.Run):
    wrapper = Striped


class StripedAdapter(Adapter):
    label = "striped"

    def covers(self, cls):
        return issubclass(cls, Striped)

    def reset(self, wrapper):
        wrapper.pending.clear()
        wrapper.zero_grad()

    def wrapped_child(self, wrapper):
        return "inner"

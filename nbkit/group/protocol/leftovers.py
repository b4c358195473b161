"""What a rank tells the owner about the locals that it has kept from calls, and when those must give way."""

from collections.abc import Set

from nbkit.group.protocol.records import Record

SCOPE = "scope"
SCRIPT_WITH_VARIABLES = "%run -i"


class Mentions(Record):
    """What a call's code refers to."""

    code: str
    """The cell's source, or the function's name."""
    names: Set[str]
    """The names that it reads, each also with its attribute, as in ``lib.train``, and the scripts it runs."""


class Leftover(Record):
    """What one attempt has left on a rank."""

    call: int
    code: str
    entry_points: Set[str]
    """The functions, or the script, through which the attempt was run."""
    names: Set[str]
    """The names through which later code can use it. It does not give way to such code."""
    needs_saving: bool

    def is_run_again_by(self, call: Mentions) -> bool:
        return call.code == self.code or not self.entry_points.isdisjoint(call.names)


class ScopeSummary(Record):
    """A rank's kept locals, as far as the owner needs to know of them."""

    news: str
    """What the call that has just ended or paused leaves within reach, as a sentence, if anything."""
    names: list[str]
    """The bare names that they answer to, for Tab."""
    leftovers: list[Leftover]
    model: str
    """An expression for one of the rank's models, for use in advice, if it has any."""


def script_name(target: str) -> str:
    """What stands for a script among ``Mentions.names``.

    >>> script_name("jobs/train.py"), script_name("train")
    ('%run train', '%run train')
    """
    return f"%run {target.rpartition('/')[2].removesuffix('.py')}"

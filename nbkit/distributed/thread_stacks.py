"""Reading the stacks of other threads while they run.

Python makes a frame's object only when it is asked for. In Python 3.11 that allocation can start the garbage
collector, which gives up the GIL when it frees a large tensor or runs a finalizer. The other thread then
returns from that frame, and the object is tied to memory that has a new use, so the process crashes or a
variable is overwritten. So the collector is held off while a stack is read.
"""

import gc
import sys
import threading
from types import FrameType

_lock = threading.Lock()


def thread_stacks(only: int | None = None) -> dict[int, list[FrameType]]:
    """Each thread's frames, innermost first, by its ident. ``only`` names the one thread that is wanted."""
    with _lock:
        # gc.disable() would undo what the running program does with that switch meanwhile.
        thresholds = gc.get_threshold()
        gc.set_threshold(0)
        try:
            # In a variable, the frames would form a cycle with this one, and keep their locals alive.
            return {
                ident: _outwards(frame)
                for ident, frame in sys._current_frames().items()  # noqa: TID251
                if only in (None, ident)
            }
        finally:
            gc.set_threshold(*thresholds)


def _outwards(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames

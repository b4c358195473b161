import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch

from nbkit.distributed.thread_stacks import thread_stacks

# The stack has more frames than the allocations after which a collection starts. If one does start, the
# thread returns from all its frames meanwhile, as it can whenever the collector frees a large tensor.
RETURNS_DURING_A_COLLECTION = """
import gc, threading
from nbkit.distributed.thread_stacks import thread_stacks

arrived, may_return = threading.Event(), threading.Event()

def descend(depth):
    if depth > 1:
        return descend(depth - 1)
    arrived.set()
    may_return.wait()

thread = threading.Thread(target=descend, args=[900], daemon=True)
thread.start()
arrived.wait()
gc.collect()
gc.callbacks.append(lambda *_: (may_return.set(), thread.join()))
frames = thread_stacks(thread.ident)[thread.ident]
gc.callbacks.clear()
print(sum(frame.f_code.co_name == "descend" for frame in frames))
"""


def test_a_collection_cannot_let_a_thread_return_from_the_frame_that_is_being_read():
    ended = subprocess.run(
        [sys.executable, "-c", RETURNS_DURING_A_COLLECTION], capture_output=True, text=True
    )
    assert (ended.returncode, ended.stdout) == (0, "900\n"), ended.stderr


def test_a_look_from_the_side_keeps_no_variable_alive():
    def step(pool, ident):
        activations = torch.ones(3)
        assert pool.submit(lambda: len(thread_stacks(ident)[ident])).result() > 1
        return weakref.ref(activations)

    gc.disable()
    try:
        with ThreadPoolExecutor(1) as pool:
            assert step(pool, threading.get_ident())() is None
    finally:
        gc.enable()


def test_the_collector_is_left_as_it_was():
    before = gc.isenabled(), gc.get_threshold()
    assert sys._getframe() in thread_stacks()[threading.get_ident()]
    assert (gc.isenabled(), gc.get_threshold()) == before

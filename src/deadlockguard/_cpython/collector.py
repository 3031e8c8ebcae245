"""Pauses the garbage collector for what Python 3.10 and 3.11 cannot safely do while it may run.

Those versions may collect at any allocation, and so run any code and let any thread in.
"""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

#: Without this, one thread could turn the collector back on under another. A fork holds it too.
lock = threading.RLock()


@contextmanager
def paused() -> Iterator[None]:
    with lock:
        pause = sys.version_info < (3, 12) and gc.isenabled()
        try:
            if pause:
                gc.disable()
            yield
        finally:
            if pause:
                gc.enable()

"""What Python 3.11 cannot safely do while its garbage collector may run.

It may collect at any allocation, and so run any code and let any thread in.
"""

import ast
import gc
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from deadlockguard._core.runtime import mutex


@contextmanager
def paused() -> Iterator[None]:
    with mutex:  # or one thread could turn the collector back on under another
        pause = sys.version_info < (3, 12) and gc.isenabled()
        try:
            if pause:
                gc.disable()
            yield
        finally:
            if pause:
                gc.enable()


def parse(source: str) -> ast.Module:
    """`ast.parse` fails if another thread parses in the middle of it."""
    with paused(), warnings.catch_warnings(action="ignore"):  # the import has already warned
        return ast.parse(source)

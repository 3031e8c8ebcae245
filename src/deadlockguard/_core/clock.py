"""The one clock that every deadline reads. Tests replace `now`, so call it as `clock.now()`."""

import time
from collections.abc import Callable

now: Callable[[], float] = time.monotonic

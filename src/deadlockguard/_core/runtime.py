"""The state that all guarded calls in a process share."""

import threading

mutex = threading.RLock()

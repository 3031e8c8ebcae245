"""The former home of these searches."""

from deadlockguard._model.graphs import cycle_through, loops

__all__ = ["cycle_through", "loops"]

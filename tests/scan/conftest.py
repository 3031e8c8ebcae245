from tests.loops.conftest import model

__all__ = ["model"]

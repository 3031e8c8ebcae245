import os

import pytest

from deadlockguard._loops import embeddings


@pytest.fixture(scope="session")
def model():
    """The default embedding model, downloaded by name."""
    try:
        embeddings.load(True)
    except embeddings.ModelError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"the embedding model cannot be had: {error}")
    return embeddings.DEFAULT_MODEL

import pytest

from deadlockguard._cli import main
from deadlockguard._history import writer
from deadlockguard._history.store import store_incidents


@pytest.fixture
def path(tmp_path):
    """Where a test's store goes. Whatever it chose is forgotten afterwards."""
    yield tmp_path / "incidents.db"
    store_incidents(None)
    assert writer.current().flush(30)


@pytest.fixture
def report(capsys):
    """Run `deadlockguard report`, check its exit status, and return what it said."""

    def run(*words, status=0):
        assert main(["report", *map(str, words)]) == status
        out, err = capsys.readouterr()
        return err if status else out

    return run

import pytest

from tests.crewai.kit import Stuck


@pytest.fixture
def stuck():
    call = Stuck()
    yield call
    call.release()


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

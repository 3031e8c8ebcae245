import os

import pytest

from deadlockguard.demo.provider import Provider


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture
def litellm(monkeypatch):
    for name in ("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"):
        monkeypatch.setenv(name, "True")  # Otherwise it downloads these.
    return pytest.importorskip("litellm")


@pytest.fixture
def aws(provider, monkeypatch):
    """Points Amazon's clients at the provider, and keeps them from looking for credentials."""
    settings = {
        "ENDPOINT_URL": provider.root,
        "DEFAULT_REGION": "us-east-1",
        "ACCESS_KEY_ID": "none",
        "SECRET_ACCESS_KEY": "secret-key",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)

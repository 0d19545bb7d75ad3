import pytest


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    """A script in an example may name a model on the Hub, which is never fetched."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

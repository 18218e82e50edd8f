import pytest

from tests.config.conftest import load, refusal, write  # noqa: F401


@pytest.fixture(autouse=True)
def _no_domain(monkeypatch):
    for name in ("DOMAIN", "DEVLET_DOMAIN"):
        monkeypatch.delenv(name, raising=False)

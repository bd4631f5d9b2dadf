import pytest
from guard_pages import guard_allocations


@pytest.fixture(autouse=True)
def _guarded(monkeypatch):
    guard_allocations(monkeypatch)

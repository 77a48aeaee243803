import pytest

from sapwood.boosting.booster import CpuBackend


@pytest.fixture
def boosters(monkeypatch):
    """List the CPU boosters that a test creates."""
    created, create_booster = [], CpuBackend.create_booster
    monkeypatch.setattr(
        CpuBackend, "create_booster", lambda *arguments: created.append(create_booster(*arguments)) or created[-1]
    )
    return created

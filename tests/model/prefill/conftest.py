import pytest

from anpd.model.prefill.reader import Pace
from anpd.model.verify import reuse


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    """A tiny prompt then takes the paths that a long one does."""
    monkeypatch.setattr(reuse, "CPU", Pace(least=16, most=16, overhead=4))
